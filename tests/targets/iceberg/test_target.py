"""The target as it is declared, its catalogs and stores, and what another engine reads."""

import json
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyiceberg.catalog import load_catalog

from airflow_incload import Append, IcebergTarget
from airflow_incload.core.errors import ConfigError, RefusedError, TransientError
from airflow_incload.jobs import maintain
from airflow_incload.targets.iceberg import properties
from tests.pipeline.conftest import incload  # noqa: F401
from tests.support.databases import at
from tests.support.harness import counts
from tests.support.servers import free_port
from tests.targets.delta.test_target import connection


def test_another_engine_reads_the_same_rows(jobs, duck, warehouse):
    duck.sql(
        "create table t (id int primary key, n int, amount decimal(9,2), note text, day date, stamp timestamp)",
        "insert into t select range, 1, range / 4, 'é' || range, date '2024-01-01' + range::int, '2024-03-01' from range(90)",
    )
    source, target = duck.source("t"), warehouse.target(partition_by=["month(day)"])
    jobs.load(source, target)
    duck.sql(
        "alter table t alter n type bigint",
        "alter table t alter amount type decimal(12,4)",
        "alter table t add more text",
    )
    duck.sql("update t set n = 2 ** 40, more = 'x' where id % 40 = 0", "delete from t where id = 5")
    jobs.load(source, target, deletes="hard")
    duck.sql("insert into t (id, day) values (100, '2024-01-05')")
    jobs.load(source, target)
    maintain.compact(jobs.run(), target)
    query = (
        "select id, n::text, (amount * 100)::int, note, day::text, more from {} where day >= '2024-01-02' order by id"
    )
    found = warehouse.in_clickhouse(
        query.format("<table>").replace("::text", "::Nullable(text)").replace("::int", "::Nullable(int)")
    )
    assert found == duck.sql(query.format("t"))


def test_the_example(airflow, shop, warehouse):
    airflow.connect("shop", shop)
    airflow.connect("lake", conn_type="iceberg", extra={"type": "sql", "name": "default", **warehouse.properties})
    run = airflow.run(airflow.example("database_to_iceberg"))
    assert (run.xcom("load")["inserted"], len(warehouse.rows("orders"))) == (3, 3)
    assert str(warehouse.catalog.load_table("sales.orders").spec().fields[0].transform) == "month"


def test_a_pipeline_file(incload, shop, warehouse, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(warehouse.path)
    target = {"iceberg": {"uri": "sqlite:///catalog.db", "warehouse": "."}, "schema": "raw"}
    tables = ["*", {"name": "orders", "partition_by": "day(updated_at)", "deletes": "hard", "compact": True}]
    (path := tmp_path / "lake.yaml").write_text(
        json.dumps({"name": "lake", "source": shop.block, "target": target, "tables": tables})
    )
    shop.sql("create table notes (text text)", "insert into notes values ('a'), ('a')")
    incload("run", path)
    warehouse.sql("update orders set status = 'wrong' where id = 1")
    assert "1 different" in incload("check", path, status=1)
    incload("check", path, "--repair")
    assert (warehouse.rows("notes"), warehouse.rows("orders", "status")) == ([("a",)] * 2, [("new",)] * 3)
    assert warehouse.table().location() == f"file://{warehouse.path}/raw/orders"


def test_on_s3_with_a_catalog_in_postgres(jobs, shop, source, new_db, s3_port):
    catalog = {
        "uri": new_db("postgres").url.replace("postgresql:", "postgresql+psycopg:"),
        "warehouse": f"s3://lake/{uuid.uuid4().hex}",
        "s3.endpoint": f"http://127.0.0.1:{s3_port}",
        "s3.access-key-id": "dummy-id",
        "s3.secret-access-key": "dummy-secret",
        "s3.region": "us-east-1",
    }
    target = IcebergTarget(catalog=catalog, table="orders", schema="my.raw")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: jobs.load(source, target), range(3)))
    shop.insert("orders", (4, "new", at(200)))
    jobs.in_steps(source, target)
    shop.sql(f"update orders set status = 'paid', updated_at = '{at(201)}' where id = 1")
    assert counts(jobs.load(source, target)) == {"read": 1, "updated": 1}
    assert maintain.compact(jobs.run(), target).method == "OPTIMIZE from 2 to 1 file"
    assert jobs.expire(target, "updated_at", at(61)).expired == 1
    with load_catalog("default", **catalog) as theirs:
        assert sorted(theirs.load_table("my.raw.orders").scan().to_arrow()["id"].to_pylist()) == [1, 3, 4]


def test_a_catalog_that_is_down_is_not_an_empty_one(jobs, source):
    catalog = {"uri": f"http://127.0.0.1:{free_port()}", "token": "hunter2"}
    with pytest.raises(TransientError, match=r"Iceberg table default\.t") as raised:
        jobs.extract(source, IcebergTarget(catalog=catalog, table="t"))
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("catalog", "problem"),
    [({}, "URI missing"), ({"uri": "sqlite:///:memory:"}, "names no file"), ({"warehouse": None}, "warehouse")],
)
def test_a_catalog_that_is_not_set_up_says_what_it_lacks(jobs, source, warehouse, catalog, problem):
    catalog = {"uri": warehouse.properties["uri"]} if "warehouse" in catalog else catalog
    with pytest.raises(ConfigError, match=problem):
        jobs.load(source, IcebergTarget(catalog=catalog, table="t"))


@pytest.mark.parametrize("table", ["", "a/b", "a#b", "_incload_loads"])
def test_names_that_pyiceberg_cannot_write_to(jobs, source, warehouse, table):
    with pytest.raises(ConfigError, match="cannot be named"):
        jobs.load(source, warehouse.target(table))


def test_statements_are_refused_before_any_write(jobs, source, warehouse, target):
    with pytest.raises(RefusedError, match="pre_sql"):
        jobs.load(source, target, mode=Append(), post_sql=["select 1"])
    assert warehouse.tables() == set()


def test_declaring_it_imports_nothing_heavy():
    code = (
        "import sys; from airflow_incload import IcebergTarget; IcebergTarget(conn_id='lake', table='t').identity(); "
        "print({'pyiceberg', 'pyarrow', 'duckdb', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_a_missing_extra_gives_the_install_command(jobs, source, target, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyiceberg", None)
    with pytest.raises(ConfigError, match=r"airflow-incload\[iceberg\]"):
        jobs.load(source, target)


def test_credentials_are_masked_and_name_no_stream():
    catalog = {"uri": "postgresql://me:hunter1@db/lake", "credential": "id:hunter2", "s3.secret-access-key": "hunter3"}
    target = IcebergTarget(catalog={**catalog, "warehouse": "abfss://hunter4@account"}, table="orders")
    assert "hunter" not in f"{target!r} {target.identity()} {target.dataset(None)}"
    assert set(target.secrets()) == {"hunter1", "id:hunter2", "hunter2", "hunter3"}


def test_a_connection_is_read_as_airflows_own_hook_reads_it():
    rest = connection("iceberg", {"warehouse": "shop"}, host="https://catalog.invalid/api/", login="id", password="key")
    assert properties.gather(rest, {"scope": "all"}) == {
        "name": "lake",
        "type": "rest",
        "uri": "https://catalog.invalid/api",
        "credential": "id:key",
        "warehouse": "shop",
        "scope": "all",
    }
    with pytest.raises(ConfigError, match="of type http"):
        properties.gather(connection("http", {}), {})
