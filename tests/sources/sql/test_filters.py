"""Which rows outside ``where`` have left it, for the kinds of filter that need different evidence."""

import json

import pytest

from airflow_incload import History, Upsert
from airflow_incload.core.errors import RefusedError
from tests.support.databases import ENGINES, at

REFUND = f"update orders set status = 'refunded', updated_at = '{at(200)}' where id = 1"
QUIET_REFUND = "update orders set status = 'refunded' where id = 1"
IN_SUBQUERY = "status in (select 'new')"


@pytest.fixture
def engine():
    return "sqlite"


def ids(warehouse):
    return [id_ for (id_,) in warehouse.rows("orders", "id")]


def as_released(warehouse):
    """Makes the ledger what it was before loads followed rows out of a filter."""
    for name, text in warehouse.sql("select stream, state from _incload_streams"):
        state = json.loads(text)
        del state["deletes"]["follows_filter"], state["deletes"]["has_one_filter"]
        quoted = json.dumps(state).replace("'", "''")
        warehouse.sql(f"update _incload_streams set state = '{quoted}' where stream = '{name}'")


@pytest.mark.parametrize(
    ("reading", "change"),
    [
        ({"where": IN_SUBQUERY}, QUIET_REFUND),
        ({"where": IN_SUBQUERY, "mask": {"status": "hash"}, "mask_key": "k" * 32}, QUIET_REFUND),
        ({"where": IN_SUBQUERY, "mask": {"status": "redact"}, "cursor": "updated_at"}, REFUND),
        ({"where": IN_SUBQUERY, "columns": ["id"], "cursor": "updated_at"}, REFUND),
        ({"exclude_columns": ["status"]}, QUIET_REFUND),
        ({"rename": {"status": "state"}}, QUIET_REFUND),
        ({"where": "status = 'new' and updated_at >= $LastRunTime"}, REFUND),
    ],
    ids=["subquery", "hashed", "redacted", "not read", "excluded", "renamed", "last run"],
)
def test_a_row_leaves_whatever_the_table_keeps_of_the_filter(jobs, shop, warehouse, target, reading, change):
    source = shop.source(**{"where": "status = 'new'", **reading})
    jobs.load(source, target, deletes="hard")
    shop.sql(change)
    jobs.load(source, target, deletes="hard")
    assert ids(warehouse) == [2, 3]


@pytest.mark.parametrize("change", [{"columns": {"status": "state"}}, {"status": "changed"}], ids=["rename", "assign"])
def test_a_row_leaves_through_a_transform(jobs, shop, warehouse, target, change):
    def transform(frame):
        return frame.rename(**change) if "columns" in change else frame.assign(**change)

    source = shop.source(cursor="updated_at", where=IN_SUBQUERY)
    jobs.load(source, target, deletes="hard", transform=transform)
    shop.sql(REFUND)
    jobs.load(source, target, deletes="hard", transform=transform)
    assert ids(warehouse) == [2, 3]


def test_a_row_leaves_with_a_value_that_the_table_cannot_hold(jobs, shop, new_db):
    warehouse = new_db("postgres")
    warehouse.sql("create table orders (id bigint primary key, status varchar(3) not null, updated_at timestamp)")
    source, target = shop.source(where="status = 'new'"), warehouse.target()
    jobs.load(source, target, deletes="hard")
    shop.sql(REFUND)
    jobs.load(source, target, deletes="hard")
    assert ids(warehouse) == [2, 3]


@pytest.mark.parametrize("engine", ["postgres"])
@pytest.mark.parametrize("columns", [None, ["id"]], ids=["loaded", "not loaded"])
def test_a_row_that_ages_out_stays(jobs, shop, warehouse, target, columns):
    today = "create or replace function today() returns int language sql as 'select {}'"
    shop.sql("alter table orders add day int", "update orders set day = id", today.format(1))
    source = shop.source(cursor="updated_at", where="day >= today()", columns=columns)
    jobs.load(source, target, deletes="hard")
    shop.sql(today.format(3))
    assert jobs.load(source, target, deletes="hard").counts.deleted == 0
    shop.sql(f"update orders set day = 0, updated_at = '{at(200)}' where id = 3")
    if not columns:  # the table shows that this row was outside the filter before it changed
        shop.sql(f"update orders set day = 0, updated_at = '{at(200)}' where id = 1")
    jobs.load(source, target, deletes="hard", max_delete_share=1)
    assert ids(warehouse) == [1, 2]
    assert jobs.reconcile(source, target).agrees


@pytest.mark.parametrize("stream", [None, "named"])
@pytest.mark.parametrize("columns", [None, ["id"]], ids=["loaded", "not loaded"])
def test_narrowing_the_filter_deletes_nothing(jobs, shop, warehouse, target, columns, stream):
    shop.sql(QUIET_REFUND)
    for where in ("status <> 'draft'", "status = 'new'", "status = 'new'"):
        jobs.load(shop.source(where=where, columns=columns), target, deletes="hard", stream=stream)
    assert ids(warehouse) == [1, 2, 3]


@pytest.mark.parametrize("order", [("new", "refunded"), ("refunded", "new")])
@pytest.mark.parametrize("columns", [None, ["id"]], ids=["loaded", "not loaded"])
def test_a_row_that_moves_to_another_streams_filter_stays(jobs, shop, warehouse, target, order, columns):
    for change in ("select 1", REFUND, "select 1"):
        shop.sql(change)
        for status in order:
            source = shop.source(cursor="updated_at", where=f"status = '{status}'", columns=columns)
            jobs.load(source, target, deletes="hard", task=status)
        assert ids(warehouse) == [1, 2, 3]


def test_an_old_batch_does_not_bring_the_row_back(jobs, shop, warehouse, target):
    source = shop.source(cursor="updated_at", where="status = 'new'")
    old = jobs.extract(source, target)
    jobs.load(source, target, deletes="hard")
    shop.sql(REFUND)
    jobs.load(source, target, deletes="hard")
    jobs.commit(old, target, deletes="hard")
    assert ids(warehouse) == [2, 3]


def test_a_row_that_leaves_after_it_was_read_goes_with_the_next_load(jobs, shop, warehouse, target):
    source = shop.source(cursor="updated_at", where="status = 'new'")
    jobs.load(source, target, deletes="hard")
    shop.sql(f"update orders set updated_at = '{at(130)}' where id = 1")
    batch = jobs.extract(source, target)
    shop.sql(REFUND)
    assert jobs.commit(batch, target, deletes="hard").counts.updated == 1
    assert jobs.load(source, target, deletes="hard").counts.deleted == 1


@pytest.mark.parametrize("way_out", ["repair", "keep", "widen"])
def test_a_stream_that_already_holds_such_rows_asks_once(jobs, shop, warehouse, target, way_out):
    source = shop.source(cursor="updated_at", where="status = 'new'")
    jobs.load(source, target, deletes="hard")
    shop.sql(REFUND)
    as_released(warehouse)
    with pytest.raises(RefusedError, match=r"has 1 row that no longer matches where.*check --repair"):
        jobs.load(source, target, deletes="hard")
    assert (ids(warehouse), jobs.reconcile(source, target).extra.rows) == ([1, 2, 3], 1)

    if way_out == "repair":
        jobs.reconcile(source, target, repair=True)
    elif way_out == "widen":
        source = shop.source(cursor="updated_at", where="status in ('new', 'refunded')")
    shop.sql("update orders set status = 'lost' where id = 2" if way_out != "widen" else "select 1")
    jobs.load(source, target, deletes="keep" if way_out == "keep" else "hard")
    assert ids(warehouse) == ([3] if way_out == "repair" else [1, 2, 3])


def test_a_stream_that_cannot_be_repaired_has_another_way_out(jobs, shop, warehouse, target):
    def load(deletes):
        jobs.load(shop.source(where="status = 'new'"), target, deletes=deletes, transform=lambda frame: frame)

    load("hard")
    shop.sql(REFUND)
    as_released(warehouse)
    with pytest.raises(RefusedError, match="load it once with deletes set to keep, and then set deletes back"):
        load("hard")
    load("keep")
    load("hard")
    assert ids(warehouse) == [2, 3]


def test_a_stream_that_holds_no_such_rows_is_never_asked(jobs, shop, warehouse, target):
    source = shop.source(cursor="updated_at", where="status = 'new'")
    jobs.load(source, target, deletes="hard")
    as_released(warehouse)
    assert jobs.load(source, target, deletes="hard").load_id is None
    shop.sql(REFUND)
    assert jobs.load(source, target, deletes="hard").counts.deleted == 1


@pytest.mark.parametrize("engine", ENGINES)
def test_a_key_with_several_source_rows_leaves_only_with_its_last(jobs, shop, warehouse):
    shop.sql("create table versions (id bigint, version bigint)", "create table wanted (version bigint)")
    shop.insert("versions", (1, 1), (1, 2), (2, 1), (2, 3), (3, 1), (3, 4))
    shop.insert("wanted", (2,), (3,), (4,))
    source = shop.source("versions", where="version in (select version from wanted)")
    target = warehouse.target(keys=["id"])
    jobs.load(source, target, deletes="hard")
    shop.sql("delete from wanted where version = 3", "update versions set version = 0 where version = 4")
    jobs.load(source, target, deletes="hard")
    assert warehouse.rows("orders") == [(1, 2), (2, 3)]
    assert jobs.reconcile(source, target).agrees


@pytest.mark.parametrize(("mode", "ended_at"), [(Upsert(), "_incload_deleted_at"), (History(), "valid_to")])
def test_a_row_that_leaves_is_marked_or_closed_once(jobs, shop, warehouse, target, mode, ended_at):
    source = shop.source(cursor="updated_at", where="status = 'new'")
    jobs.in_steps(source, target, mode=mode, deletes="soft")
    shop.sql(REFUND)
    assert [jobs.in_steps(source, target, mode=mode, deletes="soft").counts.deleted for _ in range(2)] == [1, 0]
    assert warehouse.rows("orders", f"id, {ended_at} is null") == [(1, 0), (2, 1), (3, 1)]


@pytest.mark.parametrize(
    ("engine", "sql_mode", "condition"),
    [
        ("postgres", None, "status <> $$it's$$"),
        ("postgres", None, r"status <> E'it\'s'"),
        ("postgres", None, "id # 8 > 0"),
        ("sqlite", None, "exists (select 1 as [Owner's id])"),
        ("mysql", None, r"status <> 'it\'s'"),
        ("mysql", None, "id > 0 # it's any order\n"),
        ("mysql", None, "id > 0--0"),
        ("mysql", "NO_BACKSLASH_ESCAPES", r"status <> 'C:\'"),
    ],
)
def test_last_run_is_found_after_the_engines_own_strings_and_comments(
    jobs, shop, warehouse, target, sql_mode, condition
):
    if sql_mode:
        shop.url += f"{'&' if '?' in shop.url else '?'}sql_mode={sql_mode}"
    source = shop.source(where=f"{condition} and updated_at > $LastRunTime and status = 'new'")
    jobs.load(source, target)
    assert ids(warehouse) == [1, 2, 3]
    assert jobs.load(source, target).counts.read == 0
