"""Rows that appear below the watermark, for whatever cause, and rows that tie with it."""

import pytest

from airflow_incload import Append, AppendNew, History, Upsert
from airflow_incload.core import recheck
from airflow_incload.jobs import maintain
from airflow_incload.sources.sql import recheck as sql_recheck
from tests.support.databases import at
from tests.support.harness import counts

MODES = pytest.mark.parametrize("mode", [Upsert(), Append(), AppendNew(), History()], ids=lambda mode: mode.name)


@MODES
@pytest.mark.parametrize("how", ["load", "in_steps"])
def test_a_row_below_the_watermark_arrives_once(jobs, shop, warehouse, source, target, mode, how):
    jobs.load(source, target, mode=mode)
    shop.insert("orders", (4, "slow clock", at(30)), (5, "new", at(200)))
    result = getattr(jobs, how)(source, target, mode=mode)
    assert (result.counts.inserted, result.counts.late) == (2, 1)
    assert "1 of the rows appeared below the watermark" in result.notes[-1]
    assert jobs.load(source, target, mode=mode).load_id is None
    assert warehouse.rows("orders", "id") == shop.rows("orders", "id")


def test_an_update_dated_below_the_watermark_arrives(jobs, shop, warehouse, source, target):
    jobs.load(source, target)
    shop.sql(f"update orders set status = 'paid', updated_at = '{at(70)}' where id = 1")
    assert jobs.load(source, target).counts.updated == 1


def test_an_equal_row_below_the_watermark_is_appended(jobs, shop, warehouse, target):
    shop.sql("create table events as select status, updated_at from orders")
    jobs.load(source := shop.source("events", cursor="updated_at"), target, mode=Append())
    shop.insert("events", ("new", at(0)))
    assert [jobs.load(source, target, mode=Append()).counts.inserted for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("mode", [Upsert(), Append()], ids=lambda mode: mode.name)
def test_one_id_far_above_the_rest_hides_none(jobs, shop, warehouse, target, mode):
    source = shop.source(cursor="id")
    for id_ in (999_999_999, 4, 5):
        shop.insert("orders", (id_, "new", at(0)))
        jobs.load(source, target, mode=mode)
        assert warehouse.rows("orders", "id") == shop.rows("orders", "id")
    shop.sql("delete from orders where id > 5")
    assert jobs.load(source, target, mode=mode).state.position.watermark == 5


def test_older_ranges_are_rechecked_when_they_are_due(jobs, shop, warehouse, target, monkeypatch):
    monkeypatch.setattr(sql_recheck, "LATEST_ROWS", 1)
    for module in (recheck, sql_recheck):
        monkeypatch.setattr(module, "SOON", recheck.SOON / 10**8)
    source = shop.source(cursor="updated_at")
    jobs.load(source, target)
    shop.insert("orders", (4, "late", at(1)))
    assert jobs.load(source, target).counts.late == 1
    assert warehouse.rows("orders", "id") == shop.rows("orders", "id")


def test_the_recheck_brings_back_no_expired_row(jobs, shop, warehouse, source, target):
    jobs.load(source, target)
    jobs.expire(target, "updated_at", at(30))
    shop.insert("orders", (4, "late", at(10)), (5, "late", at(40)))
    jobs.load(source, target)
    assert warehouse.rows("orders", "id") == [(2,), (3,), (5,)]


@pytest.mark.parametrize("mode", [Upsert(), Append()], ids=lambda mode: mode.name)
def test_many_rows_at_the_watermark_are_read_once_and_checked(jobs, shop, warehouse, source, target, mode):
    shop.sql("insert into orders values " + ", ".join(f"({id_}, 'tie', '{at(120)}')" for id_ in range(10, 510)))
    jobs.load(source, target, mode=mode)
    assert counts(jobs.load(source, target, mode=mode)) == ({"read": 501, "unchanged": 501} if shop.portable else {})
    warehouse.sql("delete from orders where id >= 100 and id < 120")
    result = jobs.reconcile(source, target)
    assert (result.missing.rows, result.pending) == ((0, 20) if shop.portable else (20, 0))
    assert "no difference" not in str(result)


def test_an_append_whose_record_was_deleted_doubles_no_row(jobs, shop, warehouse, source, target):
    shop.sql("insert into orders values " + ", ".join(f"({id_}, 'tie', '{at(120)}')" for id_ in range(10, 3010)))
    jobs.load(source, target, mode=Append())
    for id_, statement in enumerate(["select count(*) from _incload_pages", "delete from _incload_pages"], 4):
        warehouse.sql(statement)
        shop.insert("orders", (id_, "tie", at(120)))
        assert jobs.load(source, target, mode=Append()).counts.inserted == 1


@pytest.mark.parametrize("mode", [Upsert(), History()], ids=lambda mode: mode.name)
def test_an_update_that_lowers_its_rows_cursor_arrives(jobs, shop, source, target, mode):
    jobs.load(source, target, mode=mode)
    shop.sql(f"update orders set status = 'paid', updated_at = '{at(30)}' where id = 2")
    assert jobs.load(source, target, mode=mode).counts.updated == 1


@pytest.mark.parametrize("mode", [Upsert(), Append()], ids=lambda mode: mode.name)
def test_a_query_is_rechecked_by_the_targets_keys(jobs, shop, warehouse, mode):
    source, target = shop.source(query="select * from orders", cursor="updated_at"), warehouse.target(keys=["id"])
    shop.insert("orders", (4, "new", at(0)))
    jobs.load(source, target, mode=mode)
    shop.sql("update orders set id = 5 where id = 4", "update orders set status = 'paid' where id = 1")
    jobs.load(source, target, mode=mode)
    assert warehouse.rows("orders", "id") == [(1,), (2,), (3,), (4,), (5,)]


@pytest.mark.parametrize(
    ("declared", "low", "high"),
    [("bigint", 2**60, 2**60 + 1), ("decimal(30,9)", "'1700000000.000000001'", "'1700000000.000000002'")],
    ids=["integer", "decimal"],
)
def test_a_late_row_doubles_none_where_cursors_are_equal_as_floats(jobs, shop, warehouse, target, declared, low, high):
    shop.sql(f"create table events (what text, n {declared})", f"insert into events values ('a', {low}), ('b', {high})")
    state = jobs.load(source := shop.source("events", cursor="n"), target, mode=Append()).state
    maintain.reset(jobs.run(), target, state.stream, state.position.watermark)  # the record now has only the last row
    jobs.load(source, target, mode=Append())
    shop.sql(f"insert into events values ('late', {low})")
    for _ in range(2):
        jobs.load(source, target, mode=Append())
    assert warehouse.rows("orders", "what") == [("a",), ("b",), ("late",)]
