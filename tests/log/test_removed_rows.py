"""Rows that must stay, go or stay gone, in a table that follows its log."""

import pytest

from airflow_incload import History
from tests.support.harness import counts


@pytest.fixture
def more(shop):
    shop.sql("create table more (id bigint primary key, status text)")
    shop.insert("more", (1, "more"), (2, "more"), (8, "more"), (9, "more"))
    return shop.logged("more")


@pytest.mark.parametrize(
    ("options", "live"),
    [({}, "orders"), ({"mode": History()}, "orders where valid_to is null")],
    ids=["upsert", "history"],
)
def test_a_shared_key_stays_until_its_last_source_deletes_it(
    jobs, shop, warehouse, source, more, target, options, live
):
    def load(each):
        jobs.load(each, target, task=each.table, **options)
        return dict(warehouse.rows(live, "id, status"))

    load(source), load(more)
    shop.sql("delete from orders where id = 2", "delete from more where id in (1, 2, 8)")
    load(source)
    assert load(more) == {1: "more", 3: "new", 9: "more"}
    assert load(source) == {1: "new", 3: "new", 9: "more"}
    shop.sql("delete from orders where id = 1")
    assert load(source) == {3: "new", 9: "more"}
    assert jobs.load(more, target, task="more", **options).range.startswith("changes")


def test_a_shared_key_in_one_pipeline(incload, pipeline, shop, warehouse, more):
    file = pipeline("- {name: orders, target_table: both}\n- {name: more, target_table: both}")
    incload("run", file)
    shop.sql("delete from more where id = 1", "delete from orders where id = 2")
    incload("run", file)
    assert warehouse.rows('"both"', "id") == [(1,), (2,), (3,), (8,), (9,)]
    incload("run", file)
    assert warehouse.rows('"both"', "id, status")[:2] == [(1, "new"), (2, "more")]
    incload("check", file)


def test_a_key_that_was_shared_before_that_was_recorded_returns(jobs, shop, warehouse, source, more, target):
    for each in (source, more):
        jobs.load(each, target, task=each.table)
    warehouse.sql(
        "update _incload_streams set state = json_remove(state, '$.knows_shared_keys')", "delete from _incload_tables"
    )
    shop.sql("delete from more where id = 1")
    for each in (more, source):
        jobs.load(each, target, task=each.table)
    assert warehouse.rows("orders", "id, status")[0] == (1, "new")


@pytest.mark.parametrize("hard_before", [False, True], ids=["now", "under an earlier release"])
def test_marked_rows_go_when_deletes_turn_hard(jobs, shop, warehouse, source, target, hard_before):
    jobs.load(source, target, deletes="soft")
    shop.sql("delete from orders where id < 3")
    jobs.load(source, target, deletes="soft")
    if hard_before:
        warehouse.sql(
            "update _incload_streams"
            " set state = json_set(json_remove(state, '$.may_have_marked_rows'), '$.deletes', 'hard')"
        )
    assert counts(jobs.load(source, target)) == {"deleted": 2}
    warehouse.sql("insert into orders (id) values (9)")
    jobs.reconcile(source, target, repair=True)
    assert warehouse.rows("orders", "id") == [(3,)]
