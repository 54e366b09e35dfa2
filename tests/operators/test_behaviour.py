"""What DAG authors expect of any operator."""

import asyncio
import json
import subprocess
import sys
import time
from datetime import UTC, datetime

import pytest

from airflow_incload.core import stored
from airflow_incload.core.watermark import Position
from tests.support import airflow as airflow_support
from tests.support import servers
from tests.support.airflow import EXAMPLES
from tests.support.databases import utc_now

pytestmark = pytest.mark.usefixtures("connected")
SOURCE = 'SqlSource(conn_id="shop", table="orders", cursor="updated_at")'
TARGET = 'SqlTarget(conn_id="warehouse", table="orders")'


def test_it_is_listed_as_a_provider():
    assert "airflow-incload" in airflow_support.cli("providers", "list", "-o", "plain")


def test_parsing_a_dag_imports_no_data_library():
    heavy = ("pandas", "pyarrow", "duckdb", "psycopg", "pymysql", "deltalake", "pyiceberg", "numpy")
    script = f"""
import runpy, sys, airflow.sdk
before = set(sys.modules)
for name in ("orders_step_by_step", "orders_checked", "orders_in_partitions", "from_pipeline_files", "dashboard", "whole_database"):
    runpy.run_path(f"{EXAMPLES}/{{name}}.py")
print([name for name in {heavy} if name in set(sys.modules) - before])
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.endswith(
        "[]\n"
    )


def test_fields_are_templated_anew_for_each_run(airflow, warehouse):
    (airflow.dags / "orders.sql").write_text("select * from orders where id <= {{ params.n }}")
    dag = airflow.dag(
        """
        target = SqlTarget(conn_id="warehouse", table="orders_{{ params.n }}", keys=["id"])
        IncrementalLoadOperator(task_id="load", source=SqlSource(conn_id="shop", query="orders.sql"), target=target)
        """,
        "params={'n': 1}",
    )
    for n in (1, 2):
        airflow.run(dag, run_conf={"n": n})
        assert len(warehouse.rows(f"orders_{n}")) == n


def test_the_one_task_load_takes_a_streams_arguments_from_anywhere(airflow, warehouse):
    dag = airflow.dag(
        """
        IncrementalLoadOperator(task_id="load", stream="{{ params.name }}")
        IncrementalLoadOperator.partial(task_id="backfill", stream="{{ params.name }}").expand(
            backfill=[("2020-01-01", "2021-01-01")]
        )
        """,
        f"params={{'name': 'named'}}, default_args={{'source': {SOURCE}, 'target': {TARGET}}}",
    )
    run = airflow.run(dag)
    assert [(each["stream"], each["read"]) for each in (run.xcom("load"), run.xcom("backfill", 0))] == [
        ("named", 3),
        ("named", 0),
    ]
    assert dag.get_task("load").template_fields == ("source", "target", "stream", "backfill")


def test_every_step_can_be_mapped(airflow, warehouse):
    dag = airflow.dag(f"""
        sources = [SqlSource(conn_id="shop", table="orders", cursor="id", where=f"id = {{n}}") for n in (1, 2)]
        extract = IncrementalExtractOperator.partial(task_id="extract", target={TARGET}).expand(source=sources)
        dedupe = AntiJoinDedupeOperator.partial(task_id="dedupe", target={TARGET}).expand(batch=extract.output)
        UpsertLoadOperator.partial(task_id="load", target={TARGET}, max_rejects=1).expand(batch=dedupe.output)
        IncrementalLoadOperator.partial(task_id="all", source={SOURCE}, mode=AppendHigher(["id"])).expand(
            target=[SqlTarget(conn_id="warehouse", table=name) for name in "ab"]
        )
        """)
    run = airflow.run(dag)
    assert [len(warehouse.rows(table)) for table in ("orders", "a", "b")] == [2, 3, 3]
    assert len(run.asset_events()) == 4


@pytest.mark.parametrize(("is_down", "tries"), [(False, 1), (True, 2)], ids=["permanent", "transient"])
def test_only_errors_that_may_pass_are_retried(airflow, is_down, tries):
    if is_down:
        airflow.connect("shop", conn_type="postgres", host="127.0.0.1", port=servers.free_port())
    source = 'SqlSource(conn_id="shop", table="nope")'
    dag = airflow.dag(
        f'IncrementalLoadOperator(task_id="load", source={source}, target={TARGET}, retries=1, retry_delay=0)'
    )
    assert airflow.run(dag, "failed").tasks["load"].try_number == tries


@pytest.mark.parametrize("engine", ["postgres"])
def test_a_timeout_cancels_the_query(airflow, shop, warehouse):
    source = 'SqlSource(conn_id="shop", query="select 1 as id, pg_sleep(600)::text")'
    target = 'SqlTarget(conn_id="warehouse", table="t", keys=["id"])'
    dag = airflow.dag(
        f'IncrementalLoadOperator(task_id="load", source={source}, target={target}, execution_timeout=timedelta(seconds=2))'
    )
    airflow.run(dag, "failed")
    servers.wait_until(lambda: not shop.sleepers(), "the query to end", seconds=5)
    assert warehouse.tables() == set()


def test_a_worker_that_cannot_see_the_batch_names_the_setting(airflow, tmp_path, capfd):
    dag = airflow.dag(f"""
        @task
        def move(batch):
            import os, shutil
            shutil.rmtree(os.environ["AIRFLOW_HOME"] + "/incload-staging")
            return batch

        extract = IncrementalExtractOperator(task_id="extract", source={SOURCE}, target={TARGET})
        UpsertLoadOperator(task_id="load", batch=move(extract.output), target={TARGET})
        """)
    airflow.run(dag, "failed")
    assert "Set [incload] staging_uri" in "".join(capfd.readouterr())


def test_old_batches_are_swept_from_a_private_folder(airflow, monkeypatch, tmp_path):
    dag = airflow.dag(f'IncrementalExtractOperator(task_id="extract", source={SOURCE}, target={TARGET})')
    airflow.run(dag)
    assert (airflow.home / "incload-staging").stat().st_mode & 0o077 == 0

    monkeypatch.setenv("AIRFLOW__INCLOAD__STAGING_URI", f"file://{tmp_path}/shared")
    for folder in ("incload-2020-01-01/batch", "2020-01-01"):
        (tmp_path / "shared" / folder).mkdir(parents=True)
    airflow.run(dag)
    assert sorted(path.name for path in (tmp_path / "shared").iterdir()) == [
        "2020-01-01",
        f"incload-{utc_now():%Y-%m-%d}",
    ]


def test_editing_the_variable_replays(airflow):
    dag = airflow.example("orders_one_task")
    airflow.run(dag)
    key, checkpoint = airflow.checkpoint()
    checkpoint["watermark"]["value"] = "2020-01-01"
    airflow.variables.set(key, json.dumps(checkpoint))
    assert [airflow.run(dag).xcom("orders")["read"] for _ in range(2)] == [3, 0]


def test_a_failed_task_leaves_the_watermark_of_an_extract_without_a_target(airflow):
    dag = airflow.dag(
        f"""
        @task
        def use(batch, dag_run=None):
            assert not dag_run.conf
            return [str(batch.to_pandas()["id"].dtype), batch["rows"]]

        extract = IncrementalExtractOperator(task_id="extract", source={SOURCE})
        use(extract.output) >> CommitWatermarkOperator(task_id="commit", batch=extract.output)
        """,
    )
    airflow.run(dag, "failed", run_conf={"fail": True})
    assert airflow.run(dag).xcom("use") == ["int64[pyarrow]", 3]


def test_a_variable_that_hides_writes_fails_a_stream_without_a_ledger(airflow, monkeypatch, shop, capfd):
    dag = airflow.example("orders_to_own_tasks")
    airflow.run(dag)
    key, checkpoint = airflow.checkpoint()
    monkeypatch.setenv(f"AIRFLOW_VAR_{key.upper()}", json.dumps(checkpoint))
    airflow.run(dag, "failed")
    assert "does not read back" in "".join(capfd.readouterr())


@pytest.mark.parametrize(("schedule", "found"), [(None, "no data interval"), ("'@daily'", "zero width")])
def test_a_backfill_needs_a_real_interval(airflow, capfd, schedule, found):
    dag = airflow.dag(
        f'IncrementalLoadOperator(task_id="load", source={SOURCE}, target={TARGET}, backfill="data_interval")',
        f"schedule={schedule}",
    )
    airflow.run(dag, "failed", logical_date=schedule and datetime(2024, 3, 1, tzinfo=UTC))
    assert found in "".join(capfd.readouterr())


@pytest.mark.parametrize("engine", ["postgres"])
def test_a_password_in_a_url_is_stored_nowhere(airflow, shop, warehouse, monkeypatch, capfd):
    for name, db in (("SHOP", shop), ("WAREHOUSE", warehouse)):
        monkeypatch.setenv(name, db.url.replace("postgres@", "postgres:hunter2x@"))
    dag = airflow.dag("""
        import os
        source = SqlSource(url=os.environ["SHOP"], table="orders", cursor="updated_at")
        target = SqlTarget(url=os.environ["WAREHOUSE"], table="orders")
        extract = IncrementalExtractOperator(task_id="extract", source=source, target=target)
        UpsertLoadOperator(task_id="load", batch=extract.output, target=target, source=source, deletes="hard")
        IncrementalLoadOperator.partial(task_id="mapped", target=target).expand(source=[source])
        """)
    airflow.run(dag)
    # In another process, since closing Airflow's SQLite file here would drop this process's locks on it.
    found = subprocess.run(["grep", "-rl", "hunter2x", airflow.home], capture_output=True, text=True)
    assert (found.returncode, found.stdout) == (1, "")
    assert (
        "hunter2x"
        not in f"{capfd.readouterr()} {[warehouse.rows(table) for table in ('_incload_streams', '_incload_loads')]}"
    )


def test_edits_come_from_a_list_or_a_batch(airflow, shop, warehouse):
    shop.sql("""create table fixes as select 2 as key, 'status' as "column", 'second' as value, 'ops' as who""")
    dag = airflow.dag(f"""
        load = IncrementalLoadOperator(task_id="load", source={SOURCE}, target={TARGET})
        fixes = IncrementalExtractOperator(task_id="fixes", source=SqlSource(conn_id="shop", table="fixes"))
        load >> SaveEditsOperator(task_id="list", target={TARGET}, edits=[dict(key=1, column="status", value="first")])
        load >> SaveEditsOperator(task_id="batch", target={TARGET}, edits=fixes.output)
        """)
    airflow.run(dag)
    assert warehouse.rows("orders", "status") == [("first",), ("new",), ("second",)]


@pytest.mark.parametrize("deferrable", [False, True])
def test_the_sensor_waits_until_there_is_something_new(airflow, shop, deferrable):
    airflow.run(airflow.example("orders_one_task"))
    options = f"deferrable={deferrable}, poke_interval=0.1, timeout=0.5, soft_fail=True"
    dag = airflow.dag(f'NewRowsSensor(task_id="wait", source={SOURCE}, target={TARGET}, {options})')
    assert airflow.run(dag).tasks["wait"].state == "skipped"
    shop.sql("insert into orders select 4, 'tie', max(updated_at) from orders")
    assert airflow.run(dag).tasks["wait"].state == "success"


def test_a_sensor_that_fails_softly_leaves_its_error_for_the_ui(airflow):
    source = 'SqlSource(conn_id="shop", table="absent")'
    run = airflow.run(airflow.dag(f'NewRowsSensor(task_id="wait", source={source}, soft_fail=True)'))
    assert run.tasks["wait"].state == "skipped"
    assert "no table absent" in run.xcom("wait", key="failure")["error"]


def test_airflow_stores_a_target_as_its_type_and_arguments(airflow):
    from airflow.models.renderedtifields import RenderedTaskInstanceFields
    from airflow.models.serialized_dag import SerializedDagModel

    target = 'SqlTarget(conn_id="warehouse", table="orders_{{ params.n }}")'
    dag = airflow.dag(f'IncrementalLoadOperator(task_id="load", source={SOURCE}, target={target})', "params={'n': 1}")
    rendered = RenderedTaskInstanceFields.get_templated_fields(airflow.run(dag).tasks["load"])
    [task] = SerializedDagModel.get(dag.dag_id).data["dag"]["tasks"]
    assert [fields["target"] for fields in (task["__var"], rendered)] == [
        {"type": "sql", "arguments": {"conn_id": "warehouse", "table": table}}
        for table in ("orders_{{ params.n }}", "orders_1")
    ]


def test_a_load_in_its_own_task_rebuilds_the_source_for_deletes(airflow, shop, warehouse):
    dag = airflow.dag(f"""
        source = SqlSource(conn_id="shop", table="orders", cursor="updated_at", lookback=timedelta(minutes=5))
        extract = IncrementalExtractOperator(task_id="extract", source=source, target={TARGET})
        UpsertLoadOperator(task_id="load", batch=extract.output, target={TARGET}, deletes="hard", max_delete_share=1)
        """)
    airflow.run(dag)
    shop.sql("delete from orders where id = 2")
    airflow.run(dag)
    assert warehouse.rows("orders", "id") == [(1,), (3,)]


@pytest.mark.parametrize(
    ("stored_as", "wakes"),
    [(lambda source: source, False), (lambda source: source["arguments"], True), (lambda source: None, True)],
    ids=["declaration", "bare arguments", "nothing"],
)
def test_the_trigger_wakes_the_task_early_only_if_it_cannot_poll(shop, stored_as, wakes):
    from airflow_incload.operators.sensor import NewRowsTrigger

    shop.sql("delete from orders")
    source, deadline = shop.source(cursor="id").declaration(), time.time() + 2
    trigger = NewRowsTrigger(stored_as(source), stored.dump(Position()), 0.1, deadline)

    async def events():
        return [event.payload async for event in trigger.run()]

    assert asyncio.run(events()) == [deadline]
    assert (time.time() < deadline) is wakes


def test_what_runs_before_a_sharded_extract_runs_before_its_shards(airflow):
    dag = airflow.dag(f"""
        extract = IncrementalExtractOperator(task_id="extract", source={SOURCE}, target={TARGET}, shards=2)
        CompactOperator(task_id="a", target={TARGET}) >> extract
        extract << CompactOperator(task_id="b", target={TARGET})
        """)
    assert dag.get_task("extract_plan").upstream_task_ids == {"a", "b"}
