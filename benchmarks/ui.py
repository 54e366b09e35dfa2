"""Times the UI's pages with 500 streams, 100,000 logged loads and a million-row table.

python -m benchmarks.ui [postgres | mysql | duckdb | sqlite]
"""

import json
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path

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
PAGES = {
    "All streams": "?wait=1",
    "A DAG's streams": "dags/dag_7?wait=1",
    "A stream with 50,000 loads": STREAM,
    "The table": f"{STREAM}/table",
    "The table, page 10,000": f"{STREAM}/table?page=10000",
    "Sorted without an index": f"{STREAM}/table?sort=amount&desc=1",
    "Search, many matches": f"{STREAM}/table?q=shipped",
    "Search by key": f"{STREAM}/table?q=765432&column=id",
    "Search of all columns, no match": f"{STREAM}/table?q=absent",
}


def fill_warehouse(folder, warehouse):
    """A real first load of each stream, then copies of its log entry. Returns the streams."""
    shop = Db("duckdb", folder)
    shop.sql(
        "create table large (id bigint primary key, customer text, status text, amount double, updated_at timestamp)",
        "insert into large select n, 'Customer ' || n % 9973, ['paid', 'shipped'][1 + n % 2], hash(n) % 50000 / 100, "
        f"timestamp '2024-01-01' + to_seconds(n) from range({ROWS}) as numbers(n)",
        "create table small (id bigint primary key, updated_at timestamp)",
        "insert into small select id, updated_at from large limit 10",
    )

    class Named(LocalServices):
        def database(self, conn_id):
            return super().database({"shop": shop, "warehouse": warehouse}[conn_id].url)

    jobs, streams = Harness(folder), []
    jobs.services = Named(None, folder)
    for n in range(DAGS * TASKS):
        source = SqlSource(conn_id="shop", table="small" if n else "large", cursor="updated_at")
        streams.append(jobs.load(source, SqlTarget(conn_id="warehouse", table=f"t{n}"), stream=f"s{n}").state.stream)

    warehouse.sql("create table turns (n integer, earlier <timestamp>)")
    start = now().replace(tzinfo=None)
    warehouse.insert("turns", *((n, start - timedelta(minutes=n)) for n in range(1, LOADS // 2 + 100)))
    joined = "concat(load_id, n)" if warehouse.engine == "mysql" else "load_id || n"
    values = {
        **{name: name for name in [*ledger_tables.LOADS.columns, "format"]},
        "load_id": joined,
        "finished_at": "earlier",
    }
    warehouse.sql(
        f"insert into _incload_loads ({', '.join(values)}) select {', '.join(values.values())} "
        f"from _incload_loads, turns where stream = 's0' or n < {LOADS // 2 // len(streams)}"
    )
    if warehouse.engine == "postgres":  # as autovacuum would within a minute
        warehouse.sql("vacuum analyze")
    return streams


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


def seconds(airflow, path):
    began = time.perf_counter()
    page = airflow.api.get(f"incload/{path}").raise_for_status().text
    took = time.perf_counter() - began
    assert "badge fresh" in page and 'class="alert' not in page.partition("<dialog")[0], page
    return took


def main(engine="postgres"):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        kind = {"postgres": servers.Postgres, "mysql": servers.MariaDB}.get(engine)
        warehouse = Db(engine, folder, kind and stack.enter_context(servers.running(kind)))
        streams = fill_warehouse(folder, warehouse)
        airflow = LocalAirflow(folder / "airflow", {"AIRFLOW_CONN_WAREHOUSE": json.dumps(connection(warehouse))})
        (airflow.dags / "streams.py").write_text(DAG_FILE)
        stack.enter_context(airflow.running(["api-server"]))
        airflow.cli("dags", "reserialize")
        fill_airflow(airflow, streams)
        print(f"{engine}: {len(streams)} streams, {warehouse.loads():,} loads. Milliseconds, of {TRIES} tries:")
        print(f"{'The first request after a start':34}{seconds(airflow, '?wait=1') * 1000:6.0f}")
        for name, path in PAGES.items():
            took = [seconds(airflow, path) * 1000 for _ in range(TRIES)]
            print(f"{name:34}{statistics.median(took):6.0f} median {max(took):6.0f} slowest")


if __name__ == "__main__":
    main(*sys.argv[1:])
