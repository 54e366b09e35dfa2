"""Rows that must stay, go or stay gone when another source, the choice of deletes or the source's columns change."""

from datetime import timedelta

import pytest

from airflow_incload import Append
from airflow_incload.core.cursor import now
from tests.support.databases import at


def test_a_shared_key_stays_until_its_last_source_deletes_it(jobs, shop, warehouse, source, target):
    shop.sql("create table more (id bigint primary key, status text, updated_at <timestamp>)")
    shop.insert("more", (1, "more", at(0)), (2, "more", at(90)), (8, "more", at(0)), (9, "more", at(0)))
    more = shop.source("more", cursor="updated_at")

    def load(each):
        jobs.load(each, target, deletes="hard", task=each.table)
        return warehouse.rows("orders", "id, status")

    load(source), load(more)
    shop.sql("delete from orders where id = 2", "delete from more where id in (1, 2)")
    load(source)
    assert load(more) == [(1, "more"), (3, "new"), (8, "more"), (9, "more")]
    assert load(source) == [(1, "new"), (3, "new"), (8, "more"), (9, "more")]
    shop.sql("delete from orders where id = 1")
    assert load(source) == [(3, "new"), (8, "more"), (9, "more")]


def test_marked_rows_go_when_deletes_turn_hard(jobs, shop, warehouse, source, target):
    shop.insert("orders", (4, "new", at(0)), (5, "new", at(0)))
    for gone in ("0", "1, 2", "4"):
        shop.sql(f"delete from orders where id in ({gone})")
        jobs.load(source, target, deletes="soft")
    shop.insert("orders", (1, "back", at(200)))
    shop.sql("delete from orders where id = 5")
    assert jobs.load(source, target, deletes="hard").counts.deleted == 3
    assert warehouse.rows("orders", "id, status") == [(1, "back"), (3, "new")]


def test_expired_rows_stay_gone_when_the_source_drops_a_column(jobs, shop, warehouse):
    source, target = shop.source(), warehouse.target(loaded_at=True)
    jobs.load(source, target)
    jobs.expire(target, "_incload_loaded_at", now() + timedelta(hours=1), allow_empty=True)
    shop.sql("alter table orders drop column updated_at", "insert into orders values (4, 'new')")
    jobs.load(source, target)
    assert warehouse.rows("orders", "id") == [(4,)]

    shop.sql("update orders set status = 'paid' where id = 2")
    jobs.load(source, target)
    assert warehouse.rows("orders", "id") == [(2,), (4,)]


@pytest.mark.parametrize("engine", ["sqlite"])
def test_expired_rows_without_a_key_stay_gone_too(jobs, shop, warehouse):
    shop.sql("create table hits as select * from orders")
    source, target = shop.source("hits", cursor="updated_at"), warehouse.target(loaded_at=True)
    jobs.load(source, target, mode=Append())
    jobs.expire(target, "_incload_loaded_at", now() + timedelta(hours=1), allow_empty=True)
    shop.sql("alter table hits drop column status", f"insert into hits values (4, '{at(200)}')")
    jobs.load(source, target, mode=Append())
    jobs.rewind(source, target)
    jobs.load(source, target, mode=Append())
    assert warehouse.rows("orders", "id") == [(4,)]


@pytest.mark.parametrize("engine", ["sqlite"])
def test_more_shared_keys_than_fit_in_the_tables_state(jobs, shop, warehouse, target):
    for table in ("east", "west"):
        shop.sql(f"create table {table} (id integer primary key)")
        shop.insert(table, *((id_,) for id_ in range(2000)))
    for deletes in ([], ["delete from west where id < 100", "delete from east where id < 10"]):
        shop.sql("select 1", *deletes)
        for table in ("east", "west"):
            jobs.load(shop.source(table), target, deletes="hard", task=table)
    assert warehouse.rows("orders", "id") == shop.rows("east")
    assert warehouse.one("select count(*) from _incload_pages") == 2
