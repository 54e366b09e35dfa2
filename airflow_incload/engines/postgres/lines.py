"""Rows that a server has written as CSV lines, which Arrow splits far faster than a driver makes objects."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from airflow_incload.core.schema import Column, ColumnType, Kind
from airflow_incload.core.values import chunk_of, each, natural


def decode(block: bytes | bytearray, columns: Sequence[Column]) -> pa.RecordBatch:
    r"""NULL is a bare ``\N``, and bytes are ``\x`` and hex."""
    names = [str(number) for number in range(len(columns))]
    data = b"\n" + block  # or Arrow would drop a byte-order mark that begins the first value
    table = csv.read_csv(
        pa.BufferReader(data),
        csv.ReadOptions(column_names=names, skip_rows=1, use_threads=False, block_size=len(data) + 1),
        csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
        csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[r"\N"],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    pairs = zip(table.columns, columns, strict=True)
    return chunk_of(columns, [_typed(text.combine_chunks(), column.type) for text, column in pairs])


def _typed(text: pa.Array, type_: ColumnType) -> pa.Array:
    if type_.kind is Kind.BOOLEAN:
        return pc.starts_with(text, "t")
    if type_.kind is Kind.BINARY:
        return each(text, lambda value: bytes.fromhex(value[2:]), pa.binary())
    return natural(text, type_)
