import pytest

from airflow_incload import Append, Edit, Replace, list_edits, revert_edits, save_edits
from airflow_incload.core.errors import DataError, RefusedError
from tests.support.databases import at


@pytest.fixture(autouse=True)
def edited(jobs, shop, source, target):
    shop.sql("alter table orders add column amount bigint default 5")
    jobs.load(source, target)
    return save_edits(target, [{"key": {"id": "1"}, "column": "status", "value": "fixed", "who": "ops"}])


def change(shop, assignment, minute):
    shop.sql(f"update orders set {assignment}, updated_at = '{at(minute)}' where id = 1")


def first_row(warehouse):
    return warehouse.rows("orders", "id, status, amount")[0][1:]


@pytest.mark.parametrize("how", ["load", "in_steps"])
def test_an_upsert_updates_the_other_columns_and_keeps_the_cell(jobs, shop, warehouse, source, target, how):
    load = getattr(jobs, how)
    assert first_row(warehouse) == ("fixed", 5)
    change(shop, "amount = 6", 200)
    load(source, target)
    assert first_row(warehouse) == ("fixed", 6)
    assert [(edit.key, edit.by, edit.conflict) for edit in list_edits(target)] == [({"id": "1"}, "ops", False)]
    assert load(source, target).load_id is None


@pytest.mark.parametrize("how", ["load", "in_steps"])
def test_a_change_to_the_same_cell_is_a_conflict_and_can_be_reverted(jobs, shop, warehouse, source, target, how):
    change(shop, "status = 'paid'", 200)
    getattr(jobs, how)(source, target)
    [edit] = list_edits(target)
    assert (first_row(warehouse)[0], edit.conflict, edit.value, edit.source_value) == ("fixed", True, "fixed", "paid")
    revert_edits(target, [{"key": 1, "column": "status"}])
    assert (first_row(warehouse)[0], list_edits(target)) == ("paid", [])


def test_edits_outlive_the_table(jobs, warehouse, source, target):
    warehouse.sql("drop table orders")
    jobs.load(source, target)
    assert first_row(warehouse) == ("fixed", 5)


def test_editing_twice_still_reverts_to_the_source(warehouse, target):
    save_edits(target, [Edit(1, "status", None), Edit(1, "amount", "7")])
    assert first_row(warehouse) == (None, 7)
    revert_edits(target, [Edit(1, "status"), Edit(1, "amount")])
    assert first_row(warehouse) == ("new", 5)


def test_saving_over_a_newer_edit_is_refused(warehouse, target, edited):
    with pytest.raises(RefusedError, match="was edited by ops"):
        save_edits(target, [Edit(1, "status", "mine", seen="")])
    save_edits(target, [Edit(1, "status", "mine", seen=edited[0].revision)])
    assert first_row(warehouse)[0] == "mine"


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (Edit(99, "status", "x"), "no row with id = 99"),
        (Edit(2, "amount", "1.5"), "id = 2, column amount: '1.5'"),
        (Edit(2, "id", 7), "cannot be edited"),
        (Edit(2, "updated_at", at(0)), "cannot be edited"),
    ],
)
def test_one_bad_edit_saves_none(warehouse, target, edit, reason):
    with pytest.raises((DataError, RefusedError), match=reason):
        save_edits(target, [Edit(3, "status", "fine"), edit])
    assert (len(list_edits(target)), warehouse.one("select status from orders where id = 3")) == (1, "new")


def test_replace_discards_edits_only_when_told(jobs, warehouse, source, target):
    for mode in (Replace(), Append()):
        with pytest.raises(RefusedError, match="has edited cells"):
            jobs.load(source, target, mode=mode)
    jobs.load(source, target, mode=Replace(discard_edits=True))
    assert (first_row(warehouse)[0], list_edits(target)) == ("new", [])


def test_retention_takes_a_rows_edits_with_it(jobs, target):
    jobs.expire(target, "updated_at", at(1))
    assert list_edits(target) == []
