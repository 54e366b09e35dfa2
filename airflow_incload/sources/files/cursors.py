"""Follows the cursor through the rows of files, which come in no order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.batch import Chunks, Reading
from airflow_incload.core.cursor import Cursor
from airflow_incload.core.schema import Column
from airflow_incload.core.values import as_text, convert_or_null, is_text


def followed(chunks: Chunks, reading: Reading, column: Column, floor: Any) -> Iterator[pa.RecordBatch]:
    """The rows that are not below ``floor``. The reading's watermark rises with them."""
    cursor = reading.cursor
    assert cursor
    for chunk in chunks:
        values = convert_or_null(chunk[column.name], column.type)
        if floor is not None:
            wanted = _at_least(values, floor, cursor)
            chunk, values = chunk.filter(wanted), values.filter(wanted)
        if (ceiling := cursor.ceiling(reading.read_at)) is not None:
            values = values.filter(pc.invert(_at_least(values, ceiling, cursor)))
        if values.null_count < len(values):
            top = cursor.parse(as_text(pa.array([pc.max(values)]))[0].as_py(), "The cursor")
            saved = cursor.parse(reading.position.watermark, "The watermark")
            reading.position = replace(reading.position, watermark=top if saved is None else max(top, saved))
        yield chunk


def _at_least(values: pa.Array, bound: Any, cursor: Cursor) -> pa.Array:
    """True too for rows without a usable cursor."""
    if is_text(values) and not isinstance(bound, str):  # numbers too long for Arrow
        return pa.array([text is None or cursor.parse(text, "The cursor") >= bound for text in values.to_pylist()])
    return pc.greater_equal(values, bound).fill_null(True)
