"""COPY in both directions. Its CSV form is exact for every type, and Arrow reads and writes it in bulk."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import Any

import psycopg
import pyarrow as pa
from psycopg.pq import ExecStatus
from pyarrow import csv

from airflow_incload.core.values import as_text, each

OUT_FORMAT = r"(FORMAT csv, NULL '\N')"
IN_FORMAT = "(FORMAT csv)"
BINARY = "(FORMAT binary)"


def copy_out(connection: psycopg.Connection[Any], sql: str, size: int) -> Iterator[tuple[bytearray, int]]:
    """Whole rows and their count, about ``size`` bytes at a time. psycopg's own loop is four times slower."""
    raw = connection.pgconn
    result = raw.exec_(sql.encode())
    if result.status != ExecStatus.COPY_OUT:
        raise psycopg.errors.error_from_result(result)
    next_row, length = raw.get_copy_data, 0
    while length >= 0:
        block = bytearray()
        for rows in count():  # noqa: B007
            length, row = next_row(0)
            if length < 0:
                break
            block += row
            if len(block) >= size:
                break
        if length >= 0:
            yield block, rows + 1
    for ending in list(iter(raw.get_result, None)):
        if ending.status != ExecStatus.COMMAND_OK:
            raise psycopg.errors.error_from_result(ending)
    if block:
        yield block, rows


def encode(chunk: pa.RecordBatch) -> memoryview:
    """Arrow quotes all text and leaves NULL bare, which is how COPY tells them apart."""
    sink = pa.BufferOutputStream()
    writable = pa.RecordBatch.from_arrays([_writable(array) for array in chunk.columns], chunk.schema.names)
    csv.write_csv(writable, sink, csv.WriteOptions(include_header=False, batch_size=8192))
    return memoryview(sink.getvalue())


def _writable(array: pa.Array) -> pa.Array:
    if pa.types.is_binary(array.type):
        return each(array, lambda value: rf"\x{value.hex()}", pa.string())
    return as_text(array) if pa.types.is_timestamp(array.type) else array
