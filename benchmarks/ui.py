"""Times the UI's pages with 500 streams, 100,000 logged loads and a million-row table.

python -m benchmarks.ui [postgres | mysql | duckdb | sqlite]
"""

import json
import re
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import psutil

from airflow_incload import SqlSource, SqlTarget
from airflow_incload.bridge.announcements import Announcement, Roster
from airflow_incload.core import stored
from airflow_incload.core.cursor import now
from airflow_incload.ledger import tables as ledger_tables
from airflow_incload.ui.demo.local import LocalAirflow
from tests.support import servers
from tests.support.databases import Db
from tests.support.harness import Harness, LocalServices

DAGS, TASKS, RUNS, LOADS, ROWS, TRIES = 50, 10, 200, 100_000, 1_000_000, 7
DAG_FILE = f"""
from airflow.sdk import DAG

from airflow_incload import SqlSource, SqlTarget
from airflow_incload.operators import IncrementalLoadOperator

for d in range({DAGS}):
    with DAG(f"dag_{{d}}"):
        for n in range(d * {TASKS}, (d + 1) * {TASKS}):
            source = SqlSource(conn_id="shop", table="small" if n else "large", cursor="updated_at")
            target = SqlTarget(conn_id="warehouse", table=f"t{{n}}", show_rows=True)
            IncrementalLoadOperator(task_id=f"t{{n}}", stream=f"s{{n}}", source=source, target=target)
"""
STREAM = "dags/dag_0/streams/s0"
LIST = "?wait=1"
PAGES = {
    "All streams, again": LIST,
    "A DAG's streams": "dags/dag_7?wait=1",
    "A stream with 50,000 loads": STREAM,
    "The table": f"{STREAM}/table",
    "The table, page 10,000": f"{STREAM}/table?page=10000",
    "Sorted without an index": f"{STREAM}/table?sort=amount&desc=1",
    "Search, many matches": f"{STREAM}/table?q=shipped",
    "Search by key": f"{STREAM}/table?q=765432&column=id",
    "Search of all columns, no match": f"{STREAM}/table?q=absent",
}


def target(n):
    return SqlTarget(conn_id="warehouse", table=f"t{n}")


class Loads:
    """Real loads from a DuckDB file. Stream 0 has the large table."""

    def __init__(self, folder, warehouse):
        self.shop = shop = Db("duckdb", folder)
        shop.sql(
            "create table large "
            "(id bigint primary key, customer text, status text, amount double, updated_at timestamp)",
            "insert into large select n, 'Customer ' || n % 9973, ['paid', 'shipped'][1 + n % 2], "
            f"hash(n) % 50000 / 100, timestamp '2024-01-01' + to_seconds(n) from range({ROWS}) as numbers(n)",
            "create table small (id bigint primary key, updated_at timestamp)",
            "insert into small select id, updated_at from large limit 10",
        )

        class Named(LocalServices):
            def database(self, conn_id):
                return super().database({"shop": shop, "warehouse": warehouse}[conn_id].url)

        self.jobs = Harness(folder)
        self.jobs.services = Named(None, folder)

    def load(self, n):
        source = SqlSource(conn_id="shop", table="small" if n else "large", cursor="updated_at")
        return self.jobs.load(source, target(n), stream=f"s{n}").state

    def load_a_new_row(self):
        self.shop.sql("insert into small select max(id) + 1, max(updated_at) + interval 1 day from small")
        self.load(1)


def fill_warehouse(loads, warehouse):
    """Two real loads. The other tables, their states and all older log entries are copies. Returns the streams."""
    large, small = loads.load(0), loads.load(1)
    numbers = range(2, DAGS * TASKS)
    statements = []
    for n in numbers:
        statements.append(f"create table t{n} (id bigint primary key, updated_at <timestamp>)")
        statements.append(f"insert into t{n} select id, updated_at from t1")
        if warehouse.engine == "duckdb":  # as each load does, which gives its table blocks of its own
            statements.append("checkpoint")
    warehouse.sql(*statements, "create table copies (s varchar(9), t varchar(9), state_text text)")
    streams = [replace(small.stream, name=f"s{n}", target=target(n).identity()) for n in numbers]
    states = [
        stored.dump(replace(small, stream=each, sharing=replace(small.sharing, owner=each.name))) for each in streams
    ]
    warehouse.insert("copies", *((f"s{n}", f"t{n}", state) for n, state in zip(numbers, states, strict=True)))
    names = {"stream": "s", "target_table": "t"}
    copy_rows(warehouse, ledger_tables.STREAMS, "copies where stream = 's1'", **names, state="state_text")
    copy_rows(warehouse, ledger_tables.LOADS, "copies where stream = 's1'", **names, load_id="load_id || s || '-'")

    warehouse.sql("create table turns (n integer, earlier <timestamp>)")
    start = now().replace(tzinfo=None)
    turns = [f"({n}, '{start - timedelta(minutes=n)}')" for n in range(1, LOADS // 2 + 100)]
    warehouse.sql(f"insert into turns values {', '.join(turns)}")
    wanted = f"turns where stream = 's0' or n < {LOADS // 2 // (DAGS * TASKS)}"
    copy_rows(warehouse, ledger_tables.LOADS, wanted, load_id="load_id || n", finished_at="earlier")
    if warehouse.engine == "postgres":  # as autovacuum would within a minute
        warehouse.sql("vacuum analyze")
    return [large.stream, small.stream, *streams]


def copy_rows(warehouse, table, for_each, **changes):
    values = {name: name for name in table.with_format} | changes
    warehouse.sql(
        f"insert into {table.name} ({', '.join(values)}) select {', '.join(values.values())} "
        f"from {table.name}, {for_each}"
    )


def fill_airflow(airflow, streams):
    """What running the tasks would leave behind, which would take hours."""
    runs = [airflow.trigger(f"dag_{d}") for d in range(DAGS)]
    found = [
        Announcement(each, f"dag_{n // TASKS}", f"t{n}", runs[n // TASKS], -1, now()) for n, each in enumerate(streams)
    ]
    variables = [{"key": each.variable, "value": stored.dump(Roster([each]))} for each in found]
    airflow.rest("PATCH", "variables", json={"actions": [{"action": "create", "entities": variables}]})
    turns = f"with recursive turns(n) as (select 1 union all select n + 1 from turns where n < {RUNS - 1})"
    with closing(sqlite3.connect(airflow.home / "airflow.db", timeout=60)) as db, db:
        for table, new_id in {"dag_run": "-id * 1000 - n", "task_instance": "lower(hex(randomblob(16)))"}.items():
            db.execute(f"update {table} set state = 'success', end_date = updated_at")
            values = {row[1]: f'"{row[1]}"' for row in db.execute(f"pragma table_info({table})")}
            values |= {"id": new_id, "run_id": "'earlier_' || n"}
            db.execute(f"{turns} insert into {table} select {', '.join(values.values())} from {table}, turns")


def connection(db):
    if not db.server:
        return {"conn_type": db.engine, "host": str(db.path)}
    login = {"postgres": "postgres", "mysql": "root"}[db.engine]
    return {"conn_type": db.engine, "host": "127.0.0.1", "port": db.server.port, "login": login, "schema": db.name}


def cpu_seconds():
    """Of the API server and the database server, with their processes that have ended."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def timed(airflow, path):
    """The request's wall time and CPU time, in milliseconds."""
    cpu_before = cpu_seconds()
    began = time.perf_counter()
    page = airflow.api.get(f"incload/{path}").raise_for_status().text
    wall = time.perf_counter() - began
    cpu = cpu_seconds() - cpu_before
    assert "badge fresh" in page and 'class="alert' not in page.partition("<dialog")[0], page
    assert not re.search("badge (checking|missing|unreachable)", page), page
    return wall * 1000, cpu * 1000


def show(name, tries):
    wall, cpu = zip(*tries, strict=True)
    print(f"{name:34}{statistics.median(wall):6.0f} median {max(wall):6.0f} slowest {statistics.median(cpu):6.0f} CPU")


def time_pages(airflow, loads):
    show("The first request after a start", [timed(airflow, LIST)])
    tries = []
    for _ in range(TRIES):
        loads.load_a_new_row()
        tries.append(timed(airflow, LIST))
    show("All streams, after a load", tries)
    for name, path in PAGES.items():
        show(name, [timed(airflow, path) for _ in range(TRIES)])


def main(engine="postgres"):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        kind = {"postgres": servers.Postgres, "mysql": servers.MariaDB}.get(engine)
        warehouse = Db(engine, folder, kind and stack.enter_context(servers.running(kind)))
        loads = Loads(folder, warehouse)
        streams = fill_warehouse(loads, warehouse)
        airflow = LocalAirflow(folder / "airflow", {"AIRFLOW_CONN_WAREHOUSE": json.dumps(connection(warehouse))})
        (airflow.dags / "streams.py").write_text(DAG_FILE)
        stack.enter_context(airflow.running(["api-server"]))
        airflow.cli("dags", "reserialize")
        fill_airflow(airflow, streams)
        print(f"{engine}: {len(streams)} streams, {warehouse.loads():,} loads. Milliseconds, of {TRIES} tries:")
        time_pages(airflow, loads)


if __name__ == "__main__":
    main(*sys.argv[1:])
