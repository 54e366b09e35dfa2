import time
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

from airflow_incload import Append, Upsert
from airflow_incload.core.cursor import Window
from airflow_incload.core.errors import ConfigError
from tests.support.databases import at, utc_now
from tests.support.harness import counts

BOTH_MODES = pytest.mark.parametrize("mode", [Upsert(), Append()], ids=["upsert", "append"])


@pytest.mark.parametrize(
    ("declared", "values", "watermark"),
    [
        ("bigint", ["9", "10", "100"], 10),
        ("decimal(30,20)", ["'9.5'", "'10.25'", "'100'"], Decimal("10.25")),
        ("date", ["'2024-01-01'", "'2024-02-01'", "'2024-03-01'"], date(2024, 2, 1)),
        ("varchar(9)", ["'a'", "'b''; --'", "'c'"], "b'; --"),
        (
            "<timestamp>",
            ["'2024-01-01 09:00:00'", "'2024-01-01 16:10:47.148758'", "'2024-01-02 00:00:00'"],
            datetime(2024, 1, 1, 16, 10, 47, 148758),
        ),
    ],
    ids=["integer", "decimal", "date", "text", "timestamp"],
)
def test_any_ordered_type_is_a_cursor(jobs, shop, warehouse, target, declared, values, watermark):
    shop.sql(
        f"create table t (id bigint primary key, c {declared})",
        f"insert into t values (1, {values[0]}), (2, {values[1]})",
    )
    source = shop.source("t", cursor="c")
    assert jobs.load(source, target).state.position.watermark == watermark
    shop.sql(f"insert into t values (3, {values[1]}), (4, {values[2]})")
    assert counts(jobs.load(source, target)) == {"read": 3, "inserted": 2, "unchanged": 1}


@BOTH_MODES
def test_rows_that_tie_with_the_watermark_arrive(jobs, shop, warehouse, target, mode):
    source = shop.source(cursor="updated_at", lookback=0)
    jobs.load(source, target, mode=mode)
    shop.insert("orders", (4, "tie", at(120)))
    shop.sql("update orders set status = 'tie' where id = 3")
    jobs.load(source, target, mode=mode)
    edited = (3, "new" if mode == Append() else "tie")  # an append has one row for each key and cursor
    assert warehouse.rows("orders", "id, status")[2:] == [edited, (4, "tie")]


@BOTH_MODES
def test_a_null_cursor_arrives_once_and_is_counted(jobs, shop, warehouse, source, target, mode):
    shop.insert("orders", (4, "first", None))
    assert jobs.load(source, target, mode=mode).counts.null_cursors == 1
    shop.insert("orders", (5, "later", None))
    second = jobs.load(source, target, mode=mode)
    assert (second.counts.inserted, second.counts.null_cursors) == (1, 2)
    assert jobs.load(source, target, mode=mode).load_id is None
    assert warehouse.rows("orders", "id") == [(1,), (2,), (3,), (4,), (5,)]


@BOTH_MODES
def test_a_row_from_the_future_hides_no_other(jobs, shop, warehouse, source, target, mode):
    shop.insert("orders", (4, "future", datetime(2999, 1, 1)))
    assert jobs.load(source, target, mode=mode).state.position.watermark == at(120)
    shop.insert("orders", (5, "ordinary", at(130)))
    assert jobs.load(source, target, mode=mode).state.position.watermark == at(130)
    assert warehouse.rows("orders", "id") == [(1,), (2,), (3,), (4,), (5,)]


def test_a_row_whose_cursor_goes_back_is_updated(jobs, shop, warehouse, source, target):
    shop.insert("orders", (4, "future", datetime(2999, 1, 1)))
    jobs.load(source, target)
    shop.sql(f"update orders set status = 'mended', updated_at = '{at(119, 30)}' where id > 2")
    assert jobs.load(source, target).counts.updated == 2


def test_the_lookback_is_one_minute_unless_set(jobs, shop, warehouse, target):
    source = shop.source(cursor="updated_at", recheck=False)
    jobs.load(source, target)
    shop.insert("orders", (4, "just in time", at(119)), (5, "too late", at(118, 59)))
    assert jobs.load(source, target).counts.inserted == 1
    assert jobs.load(shop.source(cursor="updated_at", lookback="5 minutes", recheck=False), target).counts.inserted == 1


def test_the_initial_value_is_inclusive_and_a_floor(jobs, shop, warehouse, target):
    shop.insert("orders", (4, "before", at(119, 59)))
    source = shop.source(cursor="updated_at", initial_value="2024-03-01T13:00:00+01:00")
    jobs.load(source, target)
    jobs.load(source, target)
    assert warehouse.rows("orders", "id") == [(3,)]


def test_a_bad_initial_value_is_named(jobs, shop, target):
    with pytest.raises(ConfigError, match="initial_value is 'soon'"):
        jobs.load(shop.source(cursor="updated_at", initial_value="soon"), target)


def test_where_and_columns(jobs, shop, warehouse, target):
    where = "id = 1 or status like '%a:b%' -- a comment"
    shop.insert("orders", (4, "a:b", at(1)))
    jobs.load(shop.source(cursor="updated_at", where=where, columns=["id"]), target)
    assert [row[0] for row in warehouse.rows("orders")] == [1, 4]
    assert len(warehouse.rows("orders")[0]) == 2


def test_a_changed_cursor_starts_again(jobs, shop, source, target):
    jobs.load(source, target)
    result = jobs.load(shop.source(cursor="id"), target)
    assert (result.counts.read, result.state.position.watermark) == (3, 3)


def test_a_query_that_is_changed_and_changed_back_never_resumes(jobs, shop, warehouse):
    target = warehouse.target(keys=["id"])
    for factor in (1, 2, 1):
        jobs.load(
            shop.source(query=f"select id, id * {factor} as n, updated_at from orders;", cursor="updated_at"), target
        )
        assert warehouse.rows("orders", "n") == [(factor,), (2 * factor,), (3 * factor,)]


def test_two_filters_on_one_table_keep_their_own_watermarks(jobs, shop, target):
    low, high = (shop.source(cursor="updated_at", where=where) for where in ("id < 3", "id >= 3"))
    assert [jobs.load(source, target).state.position.watermark for source in (low, high) * 2] == [at(60), at(120)] * 2


def test_the_workers_zone_does_not_matter(jobs, shop, source, target, monkeypatch):
    shop.insert("orders", (4, "recent", recent := utc_now() - timedelta(minutes=5)))
    monkeypatch.setenv("TZ", "Pacific/Honolulu")
    time.tzset()
    try:
        assert jobs.load(source, target).state.position.watermark == recent
    finally:
        monkeypatch.undo()
        time.tzset()


def test_the_hour_that_local_clocks_repeat_loses_no_row(jobs, shop, warehouse, target):
    source = shop.source(cursor="updated_at", cursor_timezone="Europe/Paris")
    shop.insert("orders", (4, "summer time", datetime(2024, 10, 27, 2, 50)))
    jobs.load(source, target)
    shop.insert("orders", (5, "winter time", datetime(2024, 10, 27, 2, 5)))
    assert jobs.load(source, target).counts.inserted == 1


@BOTH_MODES
def test_a_backfill_leaves_the_watermark(jobs, shop, warehouse, target, mode):
    source = shop.source(cursor="updated_at", initial_value=at(120))
    before = jobs.load(source, target, mode=mode)
    checkpoints = dict(jobs.variables)
    for _ in range(2):
        after = jobs.load(source, target, mode=mode, window=Window(at(0), str(at(60))))
    assert (after.state.position, jobs.variables) == (before.state.position, checkpoints)
    assert warehouse.rows("orders", "id") == [(1,), (3,)]


def test_a_backfill_puts_no_old_version_over_a_new_one(jobs, shop, warehouse):
    shop.sql("create table log (id bigint, status text, updated_at <timestamp>)")
    shop.insert("log", (1, "old", at(0)), (1, "new", at(60)))
    source, target = shop.source("log", cursor="updated_at"), warehouse.target(keys=["id"])
    jobs.load(source, target)
    jobs.load(source, target, window=Window(at(0), at(1)))
    assert warehouse.rows("orders", "status") == [("new",)]


def test_a_backfill_before_the_first_load_skips_nothing(jobs, source, target):
    jobs.load(source, target, window=Window(at(100), at(200)))
    assert jobs.load(source, target).counts.inserted == 2


def test_an_empty_backfill_range_is_an_error(jobs, source, target):
    with pytest.raises(ConfigError, match="range of updated_at is empty"):
        jobs.load(source, target, window=Window(at(0), at(0)))


@BOTH_MODES
def test_last_run_date_keeps_the_rest_of_that_day(jobs, shop, warehouse, target, mode):
    today = datetime.now(UTC).date()
    shop.sql("create table t (id bigint primary key, modified date)")
    shop.sql(f"insert into t values (1, '2020-01-01'), (2, null), (3, '{today}')")
    source = shop.source("t", where="modified > $LastRunDate and '$LastRunDate' <> ''")
    assert jobs.load(source, target, mode=mode).counts.inserted == 3
    shop.sql(f"insert into t values (4, '{datetime.now(UTC).date()}')")
    second = jobs.load(source, target, mode=mode)
    assert (second.counts.read, second.counts.inserted) == (3, 1)


def test_last_run_time_moves_only_with_a_load(jobs, shop, warehouse):
    source = shop.source(query="select * from orders o where o.updated_at >= $LastRunTime", lookback=0)
    target = warehouse.target(keys=["id"])
    began = datetime.now(UTC)
    first = jobs.load(source, target)
    assert first.counts.inserted == 3
    assert began <= first.state.position.watermark <= datetime.now(UTC)

    shop.insert("orders", (4, "new", utc_now()))
    with pytest.raises(ConfigError):
        jobs.load(source, warehouse.target(keys=["nope"]))
    assert counts(jobs.load(source, target)) == {"read": 1, "inserted": 1}
