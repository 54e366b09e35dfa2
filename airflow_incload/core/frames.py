"""Chunks as pandas DataFrames. Their types are Arrow's, so a NULL never turns integers into floats."""

from __future__ import annotations

from contextlib import suppress
from decimal import Decimal

import pandas as pd
import pyarrow as pa

from airflow_incload.core.batch import BROKEN, Chunks
from airflow_incload.core.schema import Column, Kind, Schema
from airflow_incload.core.values import arrow_type, as_text, from_engine, is_text, misfits

_MOST_DIGITS_TO_MULTIPLY = 18
"""A decimal with more digits than this must be a decimal256, or Arrow cannot multiply it by an integer."""


def to_frame(schema: Schema, chunks: Chunks) -> pd.DataFrame:
    """A column is text if any of its values has no Arrow form, such as an infinite date. Broken rows are left out."""
    return to_table(schema, chunks).to_pandas(types_mapper=pd.ArrowDtype)


def to_table(schema: Schema, chunks: Chunks) -> pa.Table:
    pieces = [chunk.filter(chunk[BROKEN].is_null()) if BROKEN in chunk.schema.names else chunk for chunk in chunks]
    return pa.table({column.name: _values(column, pieces) for column in schema.columns})


def _values(column: Column, pieces: list[pa.RecordBatch]) -> pa.ChunkedArray:
    arrays = [from_engine(chunk[column.name], column.type) for chunk in pieces]
    if any(map(is_text, arrays)):
        values = pa.chunked_array(map(as_text, arrays), pa.string())
    else:
        values = pa.chunked_array(arrays, arrow_type(column.type))
    return _for_arithmetic(values) if column.type.kind is Kind.DECIMAL else values


def _for_arithmetic(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Make decimals usable in arithmetic. An unbounded decimal travels as text, which ``* 2`` would repeat."""
    if is_text(values):
        with suppress(*misfits()):
            numbers = pa.array([None if text is None else Decimal(text) for text in values.to_pylist()])
            if pa.types.is_null(numbers.type):
                numbers = numbers.cast(pa.decimal128(1))
            values = pa.chunked_array([numbers])
    if pa.types.is_decimal(values.type) and values.type.precision > _MOST_DIGITS_TO_MULTIPLY:
        return values.cast(pa.decimal256(values.type.precision, values.type.scale))
    return values
