"""The portable path keeps a value exactly, or refuses it, on a database whose generic types are narrow."""

from datetime import time, timedelta

import pyarrow as pa
import pytest
from sqlalchemy.dialects import mssql, oracle

from airflow_incload import Append, History, SqlTarget
from airflow_incload.core.errors import DataError
from airflow_incload.core.schema import TEXT, TIMESTAMP, TIMESTAMPTZ, ColumnType, Kind
from airflow_incload.engines.portable import types
from tests.support.databases import PORTABLE, PORTABLE_MYSQL, at


@pytest.fixture
def engine():
    return PORTABLE_MYSQL


def test_a_new_table_holds_fractions_of_seconds_and_long_values(jobs, new_db, warehouse):
    shop, back = new_db("duckdb"), new_db("duckdb")
    shop.sql("create table t (id int primary key, moment timestamp, clock time, words text, bytes blob)")
    shop.insert("t", (1, at(0, 0, 700_000), time(1, 2, 3, 700_000), "é" * 70_000, b"\xff" * 70_000))
    jobs.load(shop.source("t"), warehouse.target("t"))
    assert warehouse.rows("t", "moment, clock") == [(at(0, 0, 700_000), timedelta(seconds=3723.7))]
    jobs.load(warehouse.source("t"), back.target("t"))
    assert back.rows("t") == shop.rows("t")


@pytest.mark.parametrize(
    ("to", "declared", "good", "ugly"),
    [
        (PORTABLE_MYSQL, "datetime", "timestamp '2024-03-01 10:00:00'", "timestamp '2024-03-01 10:00:00.7'"),
        (PORTABLE_MYSQL, "time(1)", "time '10:00:00.7'", "time '10:00:00.75'"),
        (PORTABLE_MYSQL, "float", "0.5::double", "0.123456789::double"),
        (PORTABLE_MYSQL, "char(3)", "'a'", "'a '"),
        (PORTABLE_MYSQL, "smallint unsigned", "65535", "-1"),
        (PORTABLE, "timestamp(0)", "timestamp '2024-03-01 10:00:00'", "timestamp '2024-03-01 10:00:00.7'"),
        (PORTABLE, "real", "0.1::double", "0.123456789::double"),
    ],
)
def test_what_an_existing_column_would_round_is_rejected_by_row(jobs, new_db, to, declared, good, ugly):
    warehouse = new_db(to)
    warehouse.sql(f"create table t (id int primary key, v {declared})")
    source = new_db("duckdb").source(query=f"select 1 as id, {good} as v union all select 2, {ugly}")
    result = jobs.load(source, warehouse.target("t"), max_rejects=1)
    assert (result.counts.rejected, warehouse.rows("t", "id")) == (1, [(1,)])


@pytest.mark.parametrize(
    ("declared", "value"),
    [("double(8,2)", "0.125::double"), ("text character set latin1", "'日本'"), ("tinyint", "300")],
)
def test_a_change_that_no_type_declares_fails_the_load(jobs, new_db, warehouse, declared, value):
    warehouse.sql(f"create table t (id int primary key, v {declared})")
    warehouse.url += f"{'&' if '?' in warehouse.url else '?'}sql_mode=NO_ENGINE_SUBSTITUTION"
    with pytest.raises(DataError, match="some values of v"):
        jobs.load(new_db("duckdb").source(query=f"select 1 as id, {value} as v"), warehouse.target("t"))
    assert warehouse.rows("t") == []


def test_a_loose_collation_neither_hides_a_change_nor_invents_one(jobs, shop, warehouse, target):
    for status in ("new", "new", "NEW", "NEW ", "NÉW "):
        shop.sql(f"update orders set status = '{status}' where id = 1")
        jobs.load(shop.source(), target, mode=History())
    assert warehouse.rows("orders", "id") == [(1,)] * 4 + [(2,), (3,)]


def test_an_append_tells_rows_apart_by_case(jobs, shop, warehouse, target):
    warehouse.sql("create table orders (what text, at datetime)")
    shop.sql("create table events (what text, at datetime)")
    warehouse.insert("orders", ("a", at(0)))
    shop.insert("events", ("A", at(0)))
    jobs.load(shop.source("events", cursor="at"), target, mode=Append())
    assert warehouse.rows("orders", "what") == [("A",), ("a",)]


def test_keys_that_the_database_takes_for_one_are_not_merged(jobs, shop, warehouse, target):
    shop.sql("create table words (word <key> primary key)", "insert into words values ('a'), ('A')")
    with pytest.raises(DataError, match="Duplicate entry"):
        jobs.load(shop.source("words"), target)
    assert warehouse.rows("orders") == []


def test_on_update_does_not_rewrite_a_key(jobs, shop, warehouse):
    warehouse.sql("create table orders (id bigint, status text, updated_at datetime default now() on update now())")
    for status in ("paid", "sent"):
        shop.sql(f"update orders set status = '{status}'")
        jobs.load(shop.source(), warehouse.target(keys=["id", "updated_at"]))
    assert warehouse.rows("orders") == shop.rows("orders")


@pytest.mark.parametrize(
    ("database", "new", "narrow"),
    [
        (mssql, ["DATETIME2(6)", "DATETIMEOFFSET", "TIME(6)"], {mssql.DATETIME: 2, mssql.SMALLDATETIME: 0}),
        (oracle, ["TIMESTAMP", "TIMESTAMP WITH TIME ZONE", "VARCHAR2(15 CHAR)"], {oracle.DATE: 0}),
    ],
    ids=["mssql", "oracle"],
)
def test_the_times_of_databases_that_no_test_starts(database, new, narrow):
    dialect, times = database.dialect(), [TIMESTAMP, TIMESTAMPTZ, ColumnType(Kind.TIME, scale=6)]
    assert [types.parse(types.declared(each, dialect), dialect).native for each in times] == new
    assert {declared: types.parse(declared(), dialect).scale for declared in narrow} == narrow


def test_oracle_is_not_left_to_turn_empty_text_into_null():
    [(mask, _)] = types.misfits(pa.array(["", " ", None]), TEXT, oracle.dialect())
    assert mask.to_pylist() == [True, False, None]


def test_a_database_that_keeps_times_as_text_passes_the_read_back(jobs, new_db):
    values = "timestamptz '2024-03-01 12:00:00.7+02' as moment, date '2024-03-01' as day, time '10:00:00.7' as clock"
    source, warehouse = (
        new_db("duckdb").source(query=f"select 1 as id, 0.10 as n, true as b, {values}"),
        new_db("sqlite"),
    )
    for _ in range(2):
        jobs.load(source, SqlTarget(url=warehouse.url, table="t", keys=["id"], portable=True))
    assert warehouse.rows("t") == [(1, 0.1, 1, "2024-03-01 10:00:00.700000", "2024-03-01", "10:00:00.700000")]
