"""Filters the rows of files by their cursor and raises the watermark. The rows may come in any order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.batch import Chunks
from airflow_incload.core.cursor import Cursor
from airflow_incload.core.reading import Reading
from airflow_incload.core.schema import Column
from airflow_incload.core.values import as_text, convert_or_null, is_text


def track_cursor(chunks: Chunks, reading: Reading, column: Column, floor: Any) -> Iterator[pa.RecordBatch]:
    """Yield the rows that are not below ``floor``, and raise the reading's watermark to their highest cursor."""
    cursor = reading.cursor
    assert cursor
    for chunk in chunks:
        values = convert_or_null(chunk[column.name], column.type)
        if floor is not None:
            wanted = _at_least(values, floor, cursor)
            chunk = chunk.filter(wanted)
            values = values.filter(wanted)
        if (ceiling := cursor.ceiling(reading.read_at)) is not None:
            values = values.filter(pc.invert(_at_least(values, ceiling, cursor)))
        if values.null_count < len(values):
            highest = as_text(pa.array([pc.max(values)]))
            top = cursor.parse(highest[0].as_py(), "The cursor")
            saved = cursor.parse(reading.position.watermark, "The watermark")
            reading.position = replace(reading.position, watermark=top if saved is None else max(top, saved))
        yield chunk


def _at_least(values: pa.Array, bound: Any, cursor: Cursor) -> pa.Array:
    """Whether each value is at or above the bound. Rows without a usable cursor count as True."""
    if is_text(values) and not isinstance(bound, str):  # numbers too long for Arrow
        return pa.array([text is None or cursor.parse(text, "The cursor") >= bound for text in values.to_pylist()])
    return pc.greater_equal(values, bound).fill_null(True)
