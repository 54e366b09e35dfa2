"""Whose rows a table holds: one source under several names, and several sources."""

import pytest

from airflow_incload import Append, History, SqlSource, Upsert
from airflow_incload.core.errors import RefusedError
from tests.support.databases import at

TODAY = at(0).date()


@pytest.fixture(params=["keyed", "keyless"])
def table(request, shop):
    if request.param == "keyless":
        shop.sql("create table copy as select * from orders union all select * from orders")
    return "orders" if request.param == "keyed" else "copy"


@pytest.fixture
def outlet(new_db, engine):
    """Another source with a table of the same name."""
    db = new_db(engine)
    db.sql("create table orders (id bigint primary key, status text, updated_at <timestamp>)")
    return db


@pytest.mark.parametrize("change", ["spelling", "table", "task", "stream", "filter"])
def test_an_append_under_another_name_makes_no_copy(jobs, shop, warehouse, target, table, change):
    jobs.load(shop.source(table, cursor="updated_at"), target, mode=Append())
    if change == "table":
        shop.sql(f"alter table {table} rename to renamed")
    table = {"spelling": f"{shop.schema}.{table}", "table": "renamed"}.get(change, table)
    source = shop.source(table, cursor="updated_at", where="id > 0" if change == "filter" else None)
    shop.insert(table, (4, "new", at(200)))
    for _ in range(2):
        jobs.load(source, target, mode=Append(), task="other", stream="named" if change == "stream" else None)
    assert warehouse.rows("orders", "id") == shop.rows(table, "id")


def test_an_append_by_another_connection_and_task_makes_no_copy(jobs, shop, warehouse, target, table):
    jobs.load(shop.source(table, cursor="updated_at"), target, mode=Append())
    by_id = SqlSource(conn_id=shop.url, table=table, cursor="updated_at", portable=shop.portable)
    assert jobs.load(by_id, target, mode=Append(), task="other").counts.inserted == 0
    assert warehouse.rows("orders", "id") == shop.rows(table, "id")


@pytest.mark.parametrize("lost", [0, 1])
def test_one_of_two_appends_loses_its_ledger_row(jobs, shop, warehouse, target, table, lost):
    shop.sql(f"create table more as select * from {table}")
    sources = [shop.source(name, cursor="updated_at") for name in (table, "more")]
    streams = [jobs.load(source, target, mode=Append()).state.stream.name for source in sources]
    warehouse.sql(f"delete from _incload_streams where stream = '{streams[lost]}'")
    for source in sources * 2:
        jobs.load(source, target, mode=Append())
    assert warehouse.rows("orders", "id") == sorted(shop.rows(table, "id") * 2)


def test_deletes_go_on_after_a_rename(jobs, shop, warehouse, source, target):
    jobs.load(source, target, deletes="hard")
    shop.sql("alter table orders rename to renamed", "delete from renamed where id = 1")
    jobs.load(shop.source("renamed", cursor="updated_at"), target, deletes="hard", task="other")
    assert warehouse.rows("orders", "id") == [(2,), (3,)]


@pytest.mark.parametrize("day", [TODAY, None])
def test_two_sources_each_append_an_equal_row_later(jobs, shop, warehouse, target, day):
    for name in ("east", "west"):
        shop.sql(f"create table {name} (what text, day date)", f"insert into {name} values ('{name}', '{TODAY}')")
    sources = [shop.source(name, cursor="day") for name in ("east", "west")]
    for source in sources:
        jobs.load(source, target, mode=Append())
    for source in sources:
        shop.insert(source.table, ("x", day and str(day)))
        jobs.load(source, target, mode=Append())
    for source in sources:
        jobs.rewind(source, target)
        jobs.load(source, target, mode=Append())
    assert warehouse.rows("orders", "what") == [("east",), ("west",), ("x",), ("x",)]


def test_a_reconcile_does_not_take_another_sources_row_for_its_own(jobs, shop, warehouse, source, target):
    shop.sql("create table more as select * from orders")
    jobs.load(source, target, mode=Append())
    stream = jobs.load(more := shop.source("more", cursor="updated_at"), target, mode=Append()).state.stream
    warehouse.sql(f"delete from orders where id = 1 and _incload_stream = '{stream.name}'")
    assert [jobs.reconcile(each, target).missing.rows for each in (source, more)] == [0, 1]


@pytest.mark.parametrize("deletes", ["hard", "soft"])
def test_each_source_deletes_only_its_own_rows(jobs, shop, outlet, warehouse, source, target, deletes):
    outlet.insert("orders", (11, "new", at(0)), (12, "new", at(1)), (13, "new", at(2)))
    streams = {"shop": source, "outlet": outlet.source(cursor="updated_at")}
    for gone in ("0", "1, 12"):
        for db in (shop, outlet):
            db.sql(f"delete from orders where id in ({gone})")
        for name, each in streams.items():
            jobs.load(each, target, stream=name, task=name, deletes=deletes)
    live = "orders" if deletes == "hard" else "orders where _incload_deleted_at is null"
    assert warehouse.rows(live, "id") == [(2,), (3,), (11,), (13,)]


def test_a_key_that_two_sources_deliver_is_counted(jobs, outlet, warehouse, source, target):
    outlet.insert("orders", (1, "later", at(30)), (2, "earlier", at(30)), (9, "new", at(30)))
    jobs.load(source, target)
    result = jobs.load(outlet.source(cursor="updated_at"), target, task="outlet")
    assert (result.counts.shared, result.counts.older) == (2, 1)
    assert "2 of the keys (id) were delivered by another source too" in result.notes[0]
    assert warehouse.rows("orders", "id, status") == [(1, "later"), (2, "new"), (3, "new"), (9, "new")]


def test_a_table_that_nobody_named_takes_one_source(jobs, outlet, warehouse, source):
    outlet.insert("orders", (1, "other", at(500)))
    jobs.load(source, target := warehouse.target(exclusive=True))
    with pytest.raises(RefusedError, match="set this table as the target of both"):
        jobs.load(outlet.source(cursor="updated_at"), target, task="outlet")
    assert warehouse.rows("orders", "status") == [("new",)] * 3


@pytest.mark.parametrize("mode", [Upsert(), Append()], ids=lambda mode: mode.name)
def test_one_stream_name_for_two_databases_is_refused(jobs, outlet, warehouse, source, target, mode):
    outlet.insert("orders", (11, "new", at(0)))
    jobs.load(source, target, mode=mode, stream="orders")
    with pytest.raises(RefusedError, match="its own stream name"):
        jobs.load(outlet.source(cursor="updated_at"), target, mode=mode, stream="orders", task="outlet")
    assert len(warehouse.rows("orders")) == 3


def test_a_batch_from_before_a_rename_puts_back_no_old_version(jobs, shop, warehouse, source, target):
    batch = jobs.extract(source, target)
    shop.sql("update orders set status = 'paid' where id = 1")
    jobs.load(shop.source(f"{shop.schema}.orders", cursor="updated_at"), target)
    jobs.commit(batch, target)
    assert warehouse.rows("orders", "id, status") == shop.rows("orders", "id, status")


def test_an_append_has_one_row_for_each_key_and_cursor(jobs, shop, warehouse, source, target):
    jobs.load(source, target, mode=Append())
    for status in ("paid", "sent"):
        shop.sql(f"update orders set status = '{status}' where id = 3")
        jobs.load(source, target, mode=Append())
    jobs.rewind(source, target)
    shop.sql(f"update orders set updated_at = '{at(130)}' where id = 2")
    jobs.load(source, target, mode=Append())
    assert warehouse.rows("orders", "id") == [(1,), (2,), (2,), (3,)]


@pytest.mark.parametrize("options", [{"mode": Append()}, {"deletes": "hard"}], ids=["append", "deletes"])
def test_a_new_table_does_not_inherit_the_rows_of_a_dropped_one(jobs, shop, warehouse, target, options):
    for name, first in (("january", 1), ("february", 1 if "mode" in options else 11)):
        shop.sql(f"create table {name} (id bigint primary key, month text)")
        shop.insert(name, (first, name), (first + 1, name))
        for _ in range(2):
            jobs.load(shop.source(name, cursor="id"), target, **options)
        shop.sql(f"drop table {name}")
    assert warehouse.rows("orders", "month") == [("february",)] * 2 + [("january",)] * 2


def test_a_task_that_turns_to_a_view_of_its_table_is_asked_before_it_appends(jobs, shop, warehouse, source, target):
    shop.sql("insert into orders values " + ", ".join(f"({id_}, 'new', '{at(0)}')" for id_ in range(4, 101)))
    shop.sql("create view latest as select * from orders")
    name = jobs.load(source, target, mode=Append()).state.stream.name
    with pytest.raises(RefusedError, match=f"set stream='{name}'"):
        jobs.load(view := shop.source("latest", cursor="updated_at"), target, mode=Append())
    jobs.load(view, target, mode=Append(), stream=name)
    assert len(warehouse.rows("orders")) == 100


def test_a_table_that_had_two_sources_rows_gives_neither_the_others(jobs, shop, outlet, warehouse, source, target):
    outlet.insert("orders", (11, "new", at(0)))
    warehouse.sql("create table orders (id bigint, status text, updated_at <timestamp>)")
    warehouse.insert("orders", (1, "new", at(0)), (11, "new", at(0)))
    jobs.load(source, target, mode=Append())
    jobs.load(outlet.source(cursor="updated_at"), target, mode=Append(), task="outlet")
    assert warehouse.rows("orders", "id") == [(1,), (2,), (3,), (11,)]


@pytest.mark.parametrize("mode", [Upsert(), History()], ids=lambda mode: mode.name)
@pytest.mark.parametrize("leaves", ["orders", "archive"])
def test_a_key_stays_while_either_source_has_it(jobs, shop, warehouse, target, mode, leaves):
    shop.sql("create table archive (id bigint primary key, status text, updated_at <timestamp>)")
    shop.insert("archive", (1, "new", at(0)), (8, "old", at(0)), (9, "old", at(90)))
    for gone in (0, 1, 0):
        shop.sql(f"delete from {leaves} where id = {gone}")
        for name in ("orders", "archive"):
            jobs.load(shop.source(name, cursor="updated_at"), target, mode=mode, deletes="hard", task=name)
    live = "orders where valid_to is null" if mode == History() else "orders"
    assert warehouse.rows(live, "id") == [(1,), (2,), (3,), (8,), (9,)]


def test_an_append_in_steps_takes_a_third_version(jobs, shop, warehouse, source, target):
    for minute in (200, 300, 400):
        jobs.in_steps(source, target, mode=Append())
        shop.sql(f"update orders set updated_at = '{at(minute)}' where id = 1")
    assert jobs.in_steps(source, target, mode=Append()).counts.inserted == 1
