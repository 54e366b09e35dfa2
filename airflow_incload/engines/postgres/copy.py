"""COPY in both directions. Its CSV form is exact for every type, and Arrow reads and writes it in bulk."""

from __future__ import annotations

import select
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import psycopg
import pyarrow as pa
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn
from pyarrow import csv

from airflow_incload.core.values import as_text, each

OUT_FORMAT = r"(FORMAT csv, NULL '\N')"
IN_FORMAT = "(FORMAT csv)"
BINARY = "(FORMAT binary)"
_PIECE_BYTES = 2**17


def start_copy_out(connection: psycopg.Connection[Any], sql: str) -> None:
    result = connection.pgconn.exec_(sql.encode())
    if result.status != ExecStatus.COPY_OUT:
        raise psycopg.errors.error_from_result(result)


def copy_out(connection: psycopg.Connection[Any], size: int) -> Iterator[tuple[bytearray, int]]:
    """Whole rows and their count, about ``size`` bytes at a time. psycopg's own loop is four times slower."""
    raw, block, rows = connection.pgconn, bytearray(), 0
    next_row, wait = raw.get_copy_data, _waiter(raw, select.POLLIN)
    while True:
        length, row = next_row(1)
        if length > 0:
            block += row
            rows += 1
            if len(block) >= size:
                yield block, rows
                block, rows = bytearray(), 0
        elif length == 0:
            wait()
        else:
            break
    while raw.is_busy():
        wait()
    for ending in list(iter(raw.get_result, None)):
        if ending.status != ExecStatus.COMMAND_OK:
            raise psycopg.errors.error_from_result(ending)
    if block:
        yield block, rows


def send(connection: psycopg.Connection[Any], blocks: Iterable[Any]) -> None:
    """Send the data of a COPY that has begun, no faster than the server takes it: libpq would buffer the rest."""
    raw = connection.pgconn
    wait = _waiter(raw, select.POLLIN | select.POLLOUT)
    for block in blocks:
        for start in range(0, len(block), _PIECE_BYTES):
            while not raw.put_copy_data(memoryview(block)[start : start + _PIECE_BYTES]):
                wait()
            while raw.flush():
                wait()


def _waiter(raw: PGconn, events: int) -> Callable[[], None]:
    """libpq's own waits hold Python's global lock, so that no signal handler and no other thread could run."""
    poller = select.poll()
    poller.register(raw.socket, events)

    def wait() -> None:
        poller.poll(100)  # TLS may have read ahead, and then the socket stays silent
        raw.consume_input()

    return wait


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
