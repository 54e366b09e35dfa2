"""A repair of a table that follows its log."""

import pytest

from airflow_incload import History, Upsert
from airflow_incload.core.errors import RefusedError


@pytest.mark.parametrize(
    ("mode", "source_rows", "reason"),
    [(Upsert(), 0, "no rows at all"), (History(), 1, "lost 3 of 4 rows")],
    ids=["empty", "most"],
)
def test_a_repair_limits_the_deletes_that_the_log_did_not_show(
    jobs, shop, warehouse, source, target, mode, source_rows, reason
):
    shop.sql(f"delete from orders where id > {source_rows}")
    jobs.load(source, target, mode=mode)
    warehouse.sql("insert into orders (id) values (7), (8), (9)")
    with pytest.raises(RefusedError, match=reason):
        jobs.reconcile(source, target, repair=True)
    live = "orders where valid_to is null" if mode == History() else "orders"
    assert len(warehouse.rows(live, "id")) == source_rows + 3
    jobs.reconcile(source, target, repair=True, max_delete_share=1)
    assert warehouse.rows(live, "id") == shop.rows("orders", "id")


def test_neither_a_load_nor_a_repair_deletes_what_the_author_keeps(jobs, shop, warehouse, source, target):
    jobs.load(source, target, deletes="hard")
    jobs.load(source, target, deletes="keep")
    shop.sql("delete from orders where id = 1")
    assert jobs.reconcile(source, target).agrees
    jobs.load(source, target, deletes="keep")
    found = jobs.reconcile(source, target, repair=True)
    assert (found.extra.rows, found.extra_checked, len(warehouse.rows("orders"))) == (0, False, 3)

    jobs.load(source, target, deletes="hard")
    assert warehouse.rows("orders") == shop.rows("orders")
