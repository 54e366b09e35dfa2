"""Chunks parked in a temporary file, for when one connection would have to read and write at once."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator

import pyarrow as pa

from airflow_incload.core.batch import Chunks


class Spool:
    def __init__(self, chunks: Chunks = ()) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115  it has no name, and goes with this object
        self._chunks = 0
        self.rows = 0
        for chunk in chunks:
            self.add(chunk)

    def add(self, chunk: pa.RecordBatch) -> None:
        with pa.ipc.new_stream(self._file, chunk.schema) as writer:
            writer.write_batch(chunk)
        self._chunks += 1
        self.rows += chunk.num_rows

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        self._file.seek(0)
        for _ in range(self._chunks):
            yield from pa.ipc.open_stream(self._file)

    def __del__(self) -> None:
        self._file.close()
