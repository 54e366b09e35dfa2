from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import partial

import pytest

from airflow_incload import Append, PythonSource, Replace
from airflow_incload.core.cursor import Window
from airflow_incload.core.errors import ConfigError, DataError
from tests.support.databases import at
from tests.support.harness import counts

TEN = at(0).replace(tzinfo=UTC)
EPOCH = int(TEN.timestamp())
MINUTE = timedelta(minutes=1)


@pytest.fixture
def engine():
    return "duckdb"


def stamped(*values):
    return [{"id": id, "at": value} for id, value in enumerate(values)]


@pytest.mark.parametrize(
    ("values", "options", "since"),
    [
        (["2024-03-01T10:00:00Z", "2024-03-01T11:30:00+02:00", "2999-01-01T00:00:00Z", None], {}, TEN - MINUTE),
        ([TEN, datetime(2999, 1, 1, tzinfo=UTC)], {"lookback": "1h"}, TEN - 60 * MINUTE),
        (["2024-03-01 10:00:00.148758"], {"lookback": 0}, at(0, 0, 148758)),
        (["2024-03-01T10:00:00.1234567Z"], {"lookback": 0}, TEN.replace(microsecond=123456)),
        (["2024-03-01", "2999-01-01"], {}, date(2024, 2, 29)),
        (["02/01/2024 10:00", "01/03/2024 10:00"], {"cursor_format": "%d/%m/%Y %H:%M"}, at(0) - MINUTE),
        ([32_000_000_000, EPOCH], {}, EPOCH - 60),
        ([EPOCH * 1000, 32_000_000_000_000], {"lookback": "2s"}, EPOCH * 1000 - 2000),
        ([f"{EPOCH}.000100"], {}, Decimal(f"{EPOCH - 60}.000100")),
        ([EPOCH + 0.5, float("nan")], {}, EPOCH - 59.5),
        ([EPOCH, 32_000_000_000], {"cursor_unit": "count"}, 32_000_000_000),
        ([9, 10], {}, 10),
        (["9", "10"], {"lookback": 3}, 7),
        (["a9", "a10"], {}, "a9"),
    ],
)
def test_where_the_next_read_starts(jobs, feed, warehouse, values, options, since):
    source = feed.source(*stamped(*values), **options)
    assert jobs.load(source, warehouse.target(), mode=Append()).counts.inserted == len(values)
    assert jobs.load(source, warehouse.target(), mode=Append()).load_id is None
    assert feed.asked == [None, since]
    assert type(feed.asked[1]) is type(since)


def test_a_time_that_sorts_wrongly_is_refused(jobs, feed, target):
    with pytest.raises(ConfigError, match="Set cursor_format"):
        jobs.load(feed.source(*stamped("Fri, 01 Mar 2024 10:00:00 GMT")), target)


def test_a_cursor_that_no_record_has(jobs, feed, target):
    with pytest.raises(ConfigError, match="The cursor when is not among the columns: id, at"):
        jobs.load(feed.source(*stamped(1), cursor="when"), target)


def test_null_cursors_arrive_once_and_are_counted(jobs, feed, warehouse):
    source = feed.source(*stamped(TEN, None))
    assert jobs.load(source, warehouse.target(), mode=Append()).counts.null_cursors == 1
    assert counts(jobs.load(source, warehouse.target(), mode=Append())) == {
        "read": 2,
        "unchanged": 2,
        "null_cursors": 1,
    }


def test_append_keeps_equal_rows_and_doubles_none(jobs, feed, warehouse):
    row = {"what": "click", "at": "2024-03-01T10:00:00Z"}
    for rows in (2, 2, 3):
        jobs.load(feed.source(*[row] * rows), warehouse.target(), mode=Append())
        assert warehouse.one("select count(*) from orders") == rows


def test_without_a_cursor_a_retry_appends_nothing(jobs, feed, warehouse):
    for run_id in ("a", "a", "b"):
        jobs.load(feed.source({"n": 1}, cursor=None), warehouse.target(), mode=Append(), run_id=run_id)
    assert warehouse.rows("orders") == [(1,), (1,)]


def test_a_late_record_arrives_but_replaces_no_newer_version(jobs, feed, warehouse, target):
    jobs.load(feed.source({"id": 1, "at": 5}), target)
    jobs.load(feed.source({"id": 1, "at": 2}, {"id": 2, "at": 1}), target)
    assert warehouse.rows("orders") == [(1, 5), (2, 1)]


def test_a_record_from_the_future_can_be_corrected(jobs, feed, warehouse, target):
    jobs.load(feed.source(*stamped(datetime(2999, 1, 1), at(0))), target)
    jobs.load(feed.source(*stamped(at(5))), target)
    assert warehouse.rows("orders") == [(0, at(5)), (1, at(0))]


@pytest.mark.parametrize(
    ("values", "unit"), [((at(0), at(10), at(20)), None), ((EPOCH, EPOCH + 600, EPOCH + 900), "s")]
)
def test_the_initial_value_is_inclusive_and_replace_ignores_it(jobs, feed, warehouse, target, values, unit):
    source = feed.source(*stamped(*values), initial_value="2024-03-01 10:10:00", cursor_unit=unit)
    jobs.load(source, target)
    assert (feed.asked, warehouse.rows("orders", "id")) == ([values[1]], [(1,), (2,)])
    assert jobs.load(source, target, mode=Replace()).counts.inserted == 1


def test_a_backfill_gives_the_function_its_end(jobs, warehouse, target):
    def orders(since, until, shop):
        asked.append((since, until, shop))
        return stamped(1, 2, 3, 4, None)

    asked, source = [], PythonSource(function=orders, name="orders", kwargs={"shop": "eu"}, cursor="at")
    assert jobs.load(source, target, window=Window("2", "4")).state.position.watermark is None
    assert (asked, warehouse.rows("orders")) == ([(2, 4, "eu")], [(1, 2), (2, 3)])


def test_a_function_that_fails_loads_nothing(jobs, warehouse, target):
    def orders(since):
        yield {"id": 1, "at": 1}
        raise ConnectionError

    with pytest.raises(ConnectionError):
        jobs.load(PythonSource(function=orders, name="orders", cursor="at"), target)
    with pytest.raises(DataError, match="returned NoneType"):
        jobs.load(PythonSource(function=lambda since: None, name="orders"), target)
    assert "orders" not in warehouse.tables()


def test_credentials_are_no_part_of_the_repr_or_the_identity():
    one, other = (PythonSource(function=partial(print, w), name="x", kwargs={"token": w}) for w in ("hush", "other"))
    assert ("hush" in repr(one), one.secrets(), one.identity()) == (False, ["hush"], other.identity())


def test_the_example(airflow, warehouse):
    airflow.connect("warehouse", warehouse)
    dag = airflow.example("orders_from_python")
    assert airflow.run(dag).xcom("orders")["inserted"] == 2
    again = airflow.run(dag).xcom("orders")
    assert (again["read"], again["load_id"]) == (1, None)
    assert warehouse.rows("orders", "id, total") == [(1, Decimal("19.90")), (2, Decimal("5.00"))]
