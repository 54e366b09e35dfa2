"""What is particular to DuckDB: its versions, and the fields of Airflow's connection."""

import pytest

from airflow_incload import SqlTarget
from airflow_incload.core.errors import ConfigError
from airflow_incload.jobs import maintain
from tests.operators.test_connections import ask


@pytest.fixture
def engine():
    return "duckdb"


def test_a_new_file_opens_in_the_oldest_duckdb(jobs, source, warehouse):
    warehouse.path.unlink()
    jobs.load(source, SqlTarget(url=warehouse.url, table="orders"))
    assert warehouse.one("select tags from duckdb_databases() where path is not null") == {"storage_version": "v1.5.0+"}
    assert warehouse.one("select count(*) from orders") == 3


def test_a_rewrite_keeps_all_that_is_declared(jobs, source, warehouse):
    warehouse.sql(
        "create schema sales",
        "create table sales.orders (id bigint primary key, twice as (id * 2), status text default 'x' check (status <> ''), updated_at timestamp)",
        "comment on table sales.orders is 'it''s ours'",
        "comment on column sales.orders.status is '100%'",
        "create index by_status on sales.orders (status)",
        "create view everything as from sales.orders",
    )
    jobs.load(source, target := warehouse.target("sales.orders"))
    listed = [
        f"select sql, comment from duckdb_{what}() where schema_name = 'sales' and table_name = 'orders'"
        for what in ("tables", "indexes")
    ]
    queries = [
        *listed,
        "select comment from duckdb_columns() where table_name = 'orders'",
        "from everything order by id",
    ]
    before = [warehouse.sql(query) for query in queries]
    maintain.compact(jobs.run(), target, full=True)
    assert [warehouse.sql(query) for query in queries] == before


@pytest.mark.parametrize("step", [1, 2, 7])
def test_a_sequence_passes_the_loaded_ids(jobs, source, warehouse, target, step):
    warehouse.sql(f"create sequence ids increment {step}", "create table orders (id bigint default nextval('ids'))")
    jobs.load(source, target)
    assert 3 < warehouse.one("select nextval('ids')") <= 3 + 2 * step


def test_every_field_of_the_providers_connection_is_taken(airflow, shop, tmp_path):
    extra = {
        "extensions": ["json", "icu"],
        "extension_directory": str(tmp_path),
        "autoinstall_extensions": False,
        "autoload_extensions": False,
        "allow_community_extensions": True,
        "memory_limit": "300MB",
        "threads": 1,
        "temp_directory": str(tmp_path / "spill"),
        "read_only": True,
        "dialect": "duckdb",
        "settings": {"default_order": "desc"},
    }
    airflow.connect("shop", shop, extra=extra)
    settings = ", ".join(
        f"current_setting('{name}')" for name in ("threads", "autoload_known_extensions", "temp_directory")
    )
    assert ask(f"select concat_ws(' ', {settings}) as answer") == [f"1 false {tmp_path}/spill"]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"extensions": ["json", "httpfs"]}, "extension httpfs is not installed"),
        ({"motherduck_token": "x"}, "MotherDuck"),
    ],
)
def test_what_a_connection_cannot_have_is_named(airflow, shop, tmp_path, extra, message):
    airflow.connect("shop", shop, extra={"extension_directory": str(tmp_path), **extra})
    with pytest.raises(ConfigError, match=message):
        ask("select 1 as answer")
    shop.sql("delete from orders")  # the file is free again
