import json
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from airflow_incload import Append, History, Replace
from airflow_incload.core.cursor import Window
from airflow_incload.core.errors import DataError, RefusedError
from airflow_incload.core.schema import Kind
from airflow_incload.jobs.without_target import commit_watermark
from airflow_incload.sources import records as module
from airflow_incload.sources.records import Records
from tests.support.harness import counts


def numbers(warehouse, column):
    return [value and Decimal(str(value)) for _, value in warehouse.rows("orders", f"id, {column}")]


def test_values_are_exact(jobs, feed, warehouse, target):
    first = {"id": 1, "at": 1, "long": 1582218195625938945, "huge": 10**22 + 1, "code": "007", "tags": [1, {"a": None}]}
    second = {"id": 2, "at": 2, "long": None, "huge": 1, "code": 7, "price": Decimal("1234567890.1234567891")}
    jobs.load(feed.source(first, second), target)
    assert warehouse.rows("orders", "id, code") == [(1, "007"), (2, "7")]
    assert numbers(warehouse, "`long`" if warehouse.engine == "mysql" else "long") == [1582218195625938945, None]
    assert numbers(warehouse, "huge") == [10**22 + 1, 1]
    assert numbers(warehouse, "price") == [None, Decimal("1234567890.1234567891")]
    tags = warehouse.one("select tags from orders where id = 1")
    assert (json.loads(tags) if isinstance(tags, str) else tags) == [1, {"a": None}]


def test_an_omitted_field_is_kept_and_a_null_clears(jobs, feed, warehouse, target):
    jobs.load(feed.source(*({"id": id, "at": 1, "n": 5} for id in (1, 2, 3))), target)
    jobs.load(feed.source({"id": 1, "at": 2}, {"id": 2, "at": 2, "n": None}), target, on_schema_change="fail")
    jobs.load(feed.source({"id": 3, "at": 3}), target, on_schema_change="fail")
    assert warehouse.rows("orders", "id, n") == [(1, 5), (2, None), (3, 5)]


def test_history_keeps_a_field_that_no_record_has(jobs, feed, warehouse, target):
    jobs.load(feed.source({"id": 1, "at": 1, "a": "x", "n": 5}), target, mode=History())
    jobs.load(feed.source({"id": 1, "at": 2, "a": "y"}), target, mode=History())
    assert warehouse.rows("orders", "a, n") == [("x", 5), ("y", 5)]


@pytest.mark.parametrize("engine", ["sqlite", "duckdb", "postgres", "mysql"])
def test_numbers_widen_from_run_to_run_and_double_no_row(jobs, feed, warehouse):
    rows = []
    for id, price in enumerate([10, 10.5, Decimal("0.125"), 3]):
        rows.append({"id": id, "at": 1, "price": price})
        assert jobs.load(feed.source(*rows), warehouse.target(), mode=Append()).counts.inserted == 1
    assert numbers(warehouse, "price") == [10, Decimal("10.5"), Decimal("0.125"), 3]
    assert jobs.load(feed.source(rows[0]), warehouse.target(), mode=Append()).counts.inserted == 0


@pytest.mark.parametrize("engine", ["sqlite", "duckdb", "postgres", "mysql"])
def test_integers_widen_without_a_cursor_too(jobs, feed, warehouse, target):
    values = [2**62 + 1, 2.5, 0.1 + 0.2, 3]
    for id, (value, load) in enumerate(zip(values, [jobs.load, jobs.in_steps] * 2, strict=True)):
        load(feed.source({"id": id, "n": value}, cursor=None), target)
    assert numbers(warehouse, "n") == [Decimal(str(value)) for value in values]


@pytest.mark.parametrize("engine", ["sqlite", "duckdb", "postgres", "mysql"])
def test_integers_widen_in_a_backfill_and_a_replacement(jobs, feed, warehouse, target):
    jobs.load(feed.source({"id": 1, "at": 5, "a": 1, "b": 1}), target)
    jobs.load(feed.source({"id": 2, "at": 1, "a": 0.5, "b": 1}), target, window=Window(1, 2))
    assert numbers(warehouse, "a") == [1, Decimal("0.5")]
    jobs.load(feed.source({"id": 3, "at": 6, "a": 1, "b": 0.5}), target, mode=Replace())
    assert numbers(warehouse, "b") == [Decimal("0.5")]


def test_text_is_never_read_as_a_number(jobs, feed, target):
    jobs.load(feed.source({"id": 1, "at": 1, "code": 7}), target)
    with pytest.raises(DataError, match="code: '007'"):
        jobs.load(feed.source({"id": 2, "at": 2, "code": "007"}), target)


def test_an_empty_read_changes_nothing(jobs, feed, target):
    first = jobs.load(feed.source({"id": 1, "at": "2024-03-01T10:00:00Z", "a": 1.5, "b": None}), target)
    for load in (jobs.load, jobs.in_steps):
        result = load(feed.source(), target, on_schema_change="fail")
        assert (counts(result), result.load_id, result.state) == ({}, None, first.state)


def test_frames_and_arrow_batches(jobs, feed, warehouse, target):
    frame = pd.DataFrame({"id": [1, 2], "at": [1, 2], "n": [7, np.nan], "s": ["a", None]}).set_index("id")
    batch = pa.record_batch({"id": [3], "at": [3], "n": [2**62], "s": pa.array(["c"]).dictionary_encode()})
    jobs.in_steps(feed.source(frame, batch, [{"id": np.int64(4), "at": 4, "n": pd.NA}]), target)
    assert warehouse.rows("orders", "id, s") == [(1, "a"), (2, None), (3, "c"), (4, None)]
    assert numbers(warehouse, "n") == [7, None, 2**62, None]


@pytest.mark.parametrize("chunk_bytes", [1, 2**20])
@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([1, 2.5], Kind.FLOAT, [1.0, 2.5]),
        ([2**60 + 1, 2.5], Kind.DECIMAL, [str(2**60 + 1), "2.5"]),
        ([Decimal("0.30000000000000004"), 1], Kind.FLOAT, [0.30000000000000004, 1.0]),
        ([Decimal("1E+999"), 1], Kind.DECIMAL, ["1E+999", "1"]),
        ([True, 1, "x"], Kind.TEXT, ["true", "1", "x"]),
        (["x", {"a": Decimal("1.10")}, 1], Kind.JSON, ['"x"', '{"a":1.10}', "1"]),
        ([UUID(int=1), None], Kind.UUID, [str(UUID(int=1)), None]),
        ([None, date(2024, 3, 1)], Kind.DATE, [None, date(2024, 3, 1)]),
        ([b"", b"\0"], Kind.BINARY, [b"", b"\0"]),
        (
            [datetime(2024, 3, 1), datetime(2024, 3, 1, tzinfo=UTC)],
            Kind.TEXT,
            ["2024-03-01 00:00:00.000000", "2024-03-01 00:00:00.000000+00:00"],
        ),
    ],
)
def test_a_type_does_not_depend_on_where_chunks_end(monkeypatch, chunk_bytes, values, kind, expected):
    monkeypatch.setattr(module, "CHUNK_BYTES", chunk_bytes)
    (records := Records()).add([{"v": value} for value in values])
    [column] = records.schema.columns
    assert (column.type.kind, column.type.inferred, column.sparse) == (kind, True, False)
    assert [value for chunk in records for value in chunk["v"].to_pylist()] == expected


def test_chunks_are_small_and_the_last_record_may_bring_a_field():
    records, record = Records(), {"text": "x" * 10_000}
    for record["id"] in range(2_000):  # one dict, changed in place
        records.add(record)
    records.add({"id": "last", "late": True})
    assert [(c.name, c.sparse) for c in records.schema.columns] == [("text", True), ("id", False), ("late", True)]
    assert max(chunk.nbytes for chunk in records) < 2 * module.CHUNK_BYTES
    assert [id for chunk in records for id in chunk["id"].to_pylist()] == [*map(str, range(2_000)), "last"]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ((1, 2), "got tuple"),
        ({"a": object()}, "type object has no column type"),
        ([{"a": b"x"}, {"a": "x"}], "mixes binary and text"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "More than one column is named a"),
        ([{str(n): 1} for n in range(5_000)], "over 4,096 different fields"),
    ],
)
def test_what_has_no_table_form(item, message):
    with pytest.raises(DataError, match=message):
        (records := Records()).add(item)
        list(records)


@pytest.mark.parametrize("nothing", [(), (pd.DataFrame(columns=["id", "at"]),)])
def test_the_first_read_may_be_empty(jobs, feed, warehouse, target, nothing):
    for load in (jobs.in_steps, jobs.load):
        assert counts(load(feed.source(*nothing), target)) == {}
    assert "orders" not in warehouse.tables()
    for _ in range(2):
        jobs.load(feed.source({"id": 1, "at": 1}), target, mode=Append())
    assert warehouse.rows("orders") == [(1, 1)]


def test_an_empty_backfill_changes_nothing(jobs, feed, target):
    first = jobs.load(feed.source({"id": 1, "at": 1}), target)
    result = jobs.load(feed.source(), target, window=Window(5, 6), on_schema_change="fail")
    assert (result.load_id, result.state) == (None, first.state)


def test_no_records_replace_a_table_only_if_allowed(jobs, feed, warehouse, target):
    jobs.load(feed.source({"id": 1}, cursor=None), target, mode=Replace())
    with pytest.raises(RefusedError, match="allow_empty"):
        jobs.load(feed.source(cursor=None), target, mode=Replace())
    jobs.load(feed.source(cursor=None), target, mode=Replace(allow_empty=True))
    assert warehouse.rows("orders") == []


def test_a_column_gets_its_type_from_its_first_value(jobs, feed, warehouse):
    rows = [{"id": 1, "at": 1, "n": None}, {"id": 2, "at": 1, "n": 5}]
    for count in (1, 2, 2):
        jobs.load(feed.source(*rows[:count]), warehouse.target(), mode=Append())
    assert warehouse.rows("orders", "id, n") == [(1, None), (2, 5)]


def test_without_a_target_a_record_is_handed_over_once(jobs, feed):
    first = {"id": 1, "at": 1, "n": 1}
    commit_watermark(jobs.run(), jobs.extract(feed.source(first)))
    assert jobs.extract(feed.source(first, {"id": 2, "at": 1, "other": 1})).rows == 1
