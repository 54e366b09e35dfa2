"""Rows that leave ``where``, in a table that follows its log."""

import pytest

from airflow_incload.core.errors import RefusedError
from tests.sources.sql.test_filters import as_released, ids
from tests.support.harness import counts

REFUND = "update orders set status = 'refunded' where id = 1"


@pytest.mark.parametrize(
    ("how", "reading"),
    [("load", {}), ("in_steps", {"rename": {"status": "state"}}), ("in_steps", {"columns": ["id"]})],
    ids=["direct", "renamed", "not read"],
)
def test_a_changed_row_leaves_and_an_unchanged_one_stays(jobs, shop, warehouse, target, how, reading):
    shop.sql("create table oldest (n bigint)", "insert into oldest values (0)")
    source = shop.logged(where="status = 'new' and id <> (select n from oldest)", **reading)
    load = getattr(jobs, how)
    load(source, target)
    shop.sql(REFUND, "update oldest set n = 2", "insert into orders values (4, 'draft')")
    assert jobs.reconcile(source, target).agrees
    assert counts(load(source, target)) == {"deleted": 1}
    assert ids(warehouse) == [2, 3]
    assert jobs.reconcile(source, target).agrees


def test_a_full_comparison_finds_the_row_too(jobs, shop, warehouse, target):
    jobs.load(source := shop.logged(where="status = 'new'"), target, deletes="soft")
    shop.sql(REFUND, "alter table orders add note text default 'none'")
    assert jobs.load(source, target, deletes="soft").range == "all rows"
    assert warehouse.sql("select id from orders where _incload_deleted_at is not null") == [(1,)]


def test_a_stream_that_already_holds_such_rows_asks_once(jobs, shop, warehouse, target):
    source = shop.logged(where="status = 'new'")
    shop.sql(REFUND, "insert into orders values (4, 'new')")
    jobs.load(source, target)
    warehouse.insert("orders", (1, "new"))
    as_released(warehouse)
    with pytest.raises(RefusedError, match="has 1 row that no longer matches where"):
        jobs.load(source, target)
    shop.sql("update orders set status = 'lost' where id = 2")
    assert jobs.reconcile(source, target, repair=True).extra.keys == ({"id": "1"},)
    jobs.load(source, target)
    assert ids(warehouse) == [3, 4]


def test_a_row_that_left_since_the_last_load_needs_no_question(jobs, shop, warehouse, target):
    jobs.load(source := shop.logged(where="status = 'new'"), target)
    as_released(warehouse)
    shop.sql(REFUND)
    assert counts(jobs.load(source, target)) == {"deleted": 1}
