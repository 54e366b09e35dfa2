"""Wrote format1/. It must be run on commit d92d4a8, the release that stores format 1, and no test runs it.

Copy this folder into a checkout of that commit, and there run ``python -m tests.formats.write_format1``.
"""

import json
import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from airflow_incload.bridge.registry import announce

from airflow_incload import Edit, IncloadError, IntoPartition, save_edits
from airflow_incload.core import stored
from airflow_incload.core.ports import Retention
from airflow_incload.jobs import dedupe, extract, maintain
from airflow_incload.operators.reference import BatchRef
from tests.formats.installation import DROP, FEEDS, FROZEN, Site, feeds_of
from tests.support import servers
from tests.support.databases import ENGINES, Db, at

FIRST = [(1, "new", at(0)), (2, "new", at(60))]
SECOND = [(3, "new", at(120)), (4, "tie", at(120)), (5, "in the lookback", at(119, 30)), (6, "undated", None)]
TWINS = [(2, "new", at(60)), (3, "new", at(120)), (6, "undated", None)]


def create(site, name):
    key = " primary key" * FEEDS[name].keyed
    site.change(name, f"create table {FEEDS[name].table} (id bigint{key}, status text, updated_at <timestamp>)")


def load_twice(site, name, first=FIRST):
    """Leaves the watermark at 12:00."""
    feed = FEEDS[name]
    create(site, name)
    for day, rows in (("monday", first), ("tuesday", SECOND if feed.keyed else SECOND + TWINS)):
        site.add(name, *rows)
        if name == "targetless":
            site.hand_over()
        elif name in ("managed", "registered"):
            site.load(name, mode=IntoPartition(action="new", partition=day, level=feed.options["mode"].level))
        else:
            site.load(name, run_id=day)


def upsert(site, name):
    """Two edits, one of them in conflict. Two rejected rows, one of them at the watermark. One failure."""
    site.warehouse.sql("create table orders (id bigint primary key, status text not null, updated_at <timestamp>)")
    load_twice(site, name, [*FIRST, (7, None, at(30))])
    save_edits(site.by_url(name), [Edit(1, "status", "geändert", "ada"), Edit(3, "status", "mine", "ada")])
    site.change(name, "update orders set status = 'paid' where id = 3")
    site.add(name, (8, None, at(120)))
    with suppress(IncloadError):
        site.load(name, max_rejects=0)
    site.load(name)


def second_of_two(site, name):
    """The same rows as the first source's. In one load, since a second would take some of those for its own."""
    create(site, name)
    site.add(name, *FIRST, *SECOND, *TWINS)
    site.load(name)


def managed(site, name):
    load_twice(site, name)
    site.add(name, (7, "tie", at(120)))
    site.load(name, mode=IntoPartition(action="new", partition="wednesday"))
    maintain.expire(site.jobs.run(), site.target(name), Retention(partitions=2))


def history(site, name):
    load_twice(site, name)
    site.change(name, f"update prices set status = 'raised', updated_at = '{at(120)}' where id = 2")
    site.load(name)


def retained(site, name):
    load_twice(site, name)
    site.jobs.expire(site.target(name), "updated_at", at(30))


def held(site, name):
    """Row 7 commits after row 8 was loaded."""
    load_twice(site, name)
    with closing(site.sources["bank"].connect()) as connection:
        connection.cursor().execute(f"begin; insert into payments values (7, 'late', '{at(150)}')")
        site.add(name, (8, "early", at(200)))
        assert site.load(name).state.position.held
        connection.cursor().execute("commit")


def files(site, name):
    """Each file has equal rows, and shares one with the other."""
    for file, ids in (("monday.csv", [1, 2, 2]), ("tuesday.csv", [2, 3, 3])):
        (DROP / file).write_text("id,status,updated_at\n" + "".join(f"{id_},new,{at(id_)}\n" for id_ in ids))
        site.load(name)


def staged(site, name):
    """Returns the XCom of an extract or, for deletes, of the dedupe that follows it."""
    load_twice(site, name)
    site.add(name, (7, "staged", at(120)), (8, "staged", at(130)))
    if name == "staged_deletes":
        site.change(name, "delete from stock where id = 1")
    batch = extract.extract(site.jobs.run(), extract.Flow(site.source(name), site.target(name)))
    if name == "staged_deletes":
        batch = dedupe.dedupe(site.jobs.run(), batch.manifest, site.target(name))
    return {"version": BatchRef.__version__, "data": BatchRef.of(batch).serialize()}


STORIES = {story.__name__: story for story in (upsert, second_of_two, managed, history, retained, held, files)}
STORIES |= {"staged_append": staged, "staged_deletes": staged}


def ddl(db, table):
    if db.engine == "postgres":
        command = [servers.program("pg_dump"), "--schema-only", "--no-owner", "--table", table, db.url]
        script = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return re.findall(r"^(?:CREATE|ALTER|COMMENT) [^;]+", script, re.MULTILINE)
    queries = {
        "sqlite": [f"select sql from sqlite_master where tbl_name = '{table}' and sql is not null order by rowid"],
        "duckdb": [f"select sql from duckdb_{what}() where table_name = '{table}'" for what in ("tables", "indexes")],
        "mysql": [f"show create table {table}"],
    }
    return [row[-1] for query in queries[db.engine] for row in db.sql(query)]


def dump(db):
    """As JSON, with a line for each statement and each row."""

    def lines(items):
        return ",".join(f"\n  {json.dumps(item, default=str)}" for item in items)

    def table(name):
        statements = (" ".join(statement.split()) for statement in ddl(db, name))
        return f'"{name}": {{\n "ddl": [{lines(statements)}],\n "rows": [{lines(db.sql(f"select * from {name}"))}]}}'

    return "{\n" + ",\n".join(map(table, sorted(db.tables()))) + "\n}\n"


def freeze(site, xcoms):
    folder, sources = FROZEN / site.engine, FROZEN / "sources"
    shutil.copytree(site.staging, folder / "staging", ignore=lambda _, names: unwanted(site, xcoms, names))
    (folder / "variables.json").write_text(json.dumps(site.variables, indent=1, sort_keys=True) + "\n")
    (folder / "xcoms.json").write_text(json.dumps(xcoms, indent=1) + "\n")
    if site.engine == "delta":
        shutil.copytree(site.warehouse.path, folder / "lake")
    else:
        (folder / "warehouse.json").write_text(dump(site.warehouse))
        sources.mkdir(exist_ok=True)  # they come out the same for every engine
        for conn_id, db in site.sources.items():
            (sources / f"{conn_id}.json").write_text(dump(db))
        for file in DROP.iterdir():
            (sources / file.name).write_bytes(file.read_bytes())
    # A Delta log notes where its table was made, and nothing reads that.
    places = site.placeholders | ({"/lake": str(site.warehouse.path)} if site.engine == "delta" else {})
    for file in folder.rglob("*.json"):
        text = file.read_text()
        for placeholder, value in places.items():
            text = text.replace(value, placeholder)
        assert str(site.staging.parent) not in text, file
        file.write_text(text)


def unwanted(site, xcoms, names):
    """The batches among ``names`` that no XCom leads to."""
    texts = [xcom["data"]["folder"] for xcom in xcoms.values()]
    texts += [(site.staging / folder / "batch.json").read_text() for folder in texts]
    return [name for name in names if re.fullmatch("[0-9a-f]{32}", name) and not any(f"/{name}" in t for t in texts)]


def write(engine, running, folder):
    site = Site(engine, lambda kind: Db(kind, folder, running.get(kind)), folder, feeds_of(engine))
    xcoms = {}
    for name in site.names:
        if xcom := STORIES.get(name, load_twice)(site, name):
            xcoms[name] = xcom
        task = SimpleNamespace(dag_id="dag", task_id=name, run_id="tuesday", map_index=-1)
        with mock.patch("airflow.sdk.Variable.set", lambda key, text, **_: site.variables.set(key, text)):
            announce({"ti": task}, site.stream(name), site.target(name))
    freeze(site, xcoms)


def main():
    assert stored.FORMAT == 1, "run this on commit d92d4a8"
    shutil.rmtree(FROZEN, ignore_errors=True)
    with ExitStack() as stack:
        kinds = {"postgres": servers.Postgres, "mysql": servers.MariaDB}
        running = {engine: stack.enter_context(servers.running(kind)) for engine, kind in kinds.items()}
        for engine in [*ENGINES, "delta"]:
            write(engine, running, Path(stack.enter_context(tempfile.TemporaryDirectory())).resolve())


if __name__ == "__main__":
    main()
