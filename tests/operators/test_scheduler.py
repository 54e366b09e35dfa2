"""Under a real scheduler, API server and triggerer."""

import json
import os
import signal

import pytest

from tests.support.airflow import EXAMPLES
from tests.support.cluster import cluster
from tests.support.databases import Db, utc_now
from tests.support.servers import wait_until

pytestmark = pytest.mark.xdist_group("scheduler")
SLOW = """
from airflow.sdk import DAG
from airflow_incload import SqlSource, SqlTarget
from airflow_incload.operators import IncrementalLoadOperator

with DAG("slow"):
    source = SqlSource(conn_id="shop", query="select 1 as id, pg_sleep(600)::text")
    IncrementalLoadOperator(task_id="load", source=source, target=SqlTarget(conn_id="warehouse", table="slow", keys=["id"]))
"""


@pytest.fixture(scope="module")
def world(postgres_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    shop, warehouse = Db("postgres", folder, postgres_server), Db("sqlite", folder)
    shop.sql("create table orders (id bigint primary key, status text, updated_at timestamp)")
    env = {
        "AIRFLOW_CONN_SHOP": shop.url.replace("postgresql:", "postgres:"),
        "AIRFLOW_CONN_WAREHOUSE": f"sqlite://{warehouse.path}",
        "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "False",
        "AIRFLOW__OPENLINEAGE__DISABLED": "False",
        "AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps(
            {"type": "file", "log_file_path": str(folder / "lineage"), "append": True}
        ),
    }
    dags = {f"{name}.py": (EXAMPLES / f"{name}.py").read_text() for name in ("orders_step_by_step", "orders_checked")}
    with cluster({**dags, "slow.py": SLOW}, env, triggerer=True) as airflow:
        yield airflow, shop, warehouse, folder / "lineage"
    shop.drop()


def test_the_step_by_step_dag(world):
    airflow, shop, warehouse, lineage = world
    shop.insert("orders", (1, "new", utc_now()), (2, "new", utc_now()))
    run_id = airflow.run("orders_step_by_step")

    assert warehouse.rows("orders", "id") == [(1,), (2,)]
    assert "orders: all rows: read 2, inserted 2, updated 0, unchanged 0" in airflow.log(
        "orders_step_by_step", run_id, "load"
    )
    [variable] = [each for each in airflow.rest("GET", "variables")["variables"] if each["key"].startswith("incload.")]
    assert variable["key"].startswith("incload.shop.orders.to.warehouse.orders-")
    assert (
        json.loads(variable["value"])["watermark"]["value"]
        == shop.one("select max(updated_at) from orders").isoformat()
    )
    assert airflow.rest("GET", "assets/events")["asset_events"][0]["extra"]["inserted"] == 2

    events = map(json.loads, lineage.read_text().splitlines())
    [event] = [event for event in events if event["eventType"] == "COMPLETE" and event["job"]["name"].endswith(".load")]
    [read], [written] = event["inputs"], event["outputs"]
    assert (read["name"], written["outputFacets"]["outputStatistics"]["rowCount"]) == (f"{shop.name}.public.orders", 2)
    assert [field["name"] for field in written["facets"]["schema"]["fields"]] == ["id", "status", "updated_at"]


def test_the_sensor_waits_in_the_triggerer(world):
    airflow, shop, _, _ = world
    run_id = airflow.trigger("orders_checked")
    wait_until(lambda: airflow.tasks("orders_checked", run_id).get("wait", {}).get("state") == "deferred", "the sensor")
    shop.insert("orders", (3, "new", utc_now()))
    assert airflow.outcome("orders_checked", run_id) == "success"


def test_sigterm_cancels_the_query_and_fails_the_task(world):
    airflow, shop, warehouse, _ = world
    run_id = airflow.trigger("slow")
    wait_until(shop.sleepers, "the query")
    os.kill(airflow.tasks("slow", run_id)["load"]["pid"], signal.SIGTERM)
    assert airflow.outcome("slow", run_id) == "failed"
    assert (shop.sleepers(), "slow" in warehouse.tables()) == ([], False)
