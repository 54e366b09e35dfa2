"""Against moto's S3 server, on loopback."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from deltalake import DeltaTable

from airflow_incload import Append, DeltaTarget
from airflow_incload.core.errors import TransientError
from airflow_incload.jobs import maintain
from tests.support.databases import at
from tests.support.harness import counts
from tests.support.lakes import read
from tests.support.servers import free_port


def settings(port):
    return {
        "AWS_ACCESS_KEY_ID": "dummy-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ALLOW_HTTP": "true",
    }


@pytest.fixture
def target(s3_port):
    return DeltaTarget(uri=f"s3://lake/{uuid.uuid4().hex}", table="my orders", storage_options=settings(s3_port))


def ids(target):
    table = DeltaTable(f"{target.uri}/{target.table}", storage_options=target.storage_options)
    return sorted(read(table)["id"].to_pylist())


def test_load_change_compact_and_expire(jobs, shop, source, target):
    jobs.load(source, target)
    shop.insert("orders", (4, "new", at(200)))
    jobs.in_steps(source, target)
    shop.sql(f"update orders set status = 'paid', updated_at = '{at(201)}' where id = 1")
    assert counts(jobs.load(source, target)) == {"read": 1, "updated": 1}
    assert maintain.compact(jobs.run(), target).method == "OPTIMIZE from 2 to 1 file"
    assert jobs.expire(target, "updated_at", at(61)).expired == 1
    assert jobs.load(source, target).load_id is None
    assert ids(target) == [1, 3, 4]


def test_a_scratch_folder_is_removed_and_its_neighbour_is_kept(jobs, source, target):
    jobs.load(source, target)
    run = jobs.run()
    with target.scratch(run, "my") as target_for:
        jobs.load(source, target_for("orders"))
        assert target_for("orders").read_rows(run).num_rows == 3
    assert [each.table for each in target.beside(run)] == ["my orders"]
    assert ids(target) == [1, 2, 3]


def test_a_file_of_several_parts(jobs, new_db, target):
    duck = new_db("duckdb")
    duck.sql("create table t as select range as id, sha256(range::text) as digest from range(200000)")
    jobs.load(duck.source("t"), target, mode=Append())
    assert ids(target) == list(range(200_000))


def test_runs_at_the_same_time(jobs, source, target):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: jobs.load(source, target, mode=Append()), range(3)))
    assert ids(target) == [1, 2, 3]


def test_through_a_connection(airflow, shop, target, s3_port):
    extra = {"region_name": "us-east-1", "endpoint_url": f"http://127.0.0.1:{s3_port}"}
    airflow.connect("lake", conn_type="aws", login="dummy-id", password="dummy-secret", extra=extra)
    dag = airflow.dag(f"""
        from airflow_incload import DeltaTarget
        target = DeltaTarget(uri={target.uri!r}, table={target.table!r}, conn_id="lake")
        IncrementalLoadOperator(task_id="load", source=SqlSource(url={shop.url!r}, table="orders"), target=target)
    """)
    airflow.run(dag)
    assert ids(target) == [1, 2, 3]


def test_a_store_that_is_down_is_not_an_empty_one(jobs, source):
    target = DeltaTarget(uri="s3://lake", table="t", storage_options={**settings(free_port()), "max_retries": 0})
    with pytest.raises(TransientError, match="s3://lake/t") as raised:
        jobs.extract(source, target)
    assert "dummy" not in str(raised.value)
