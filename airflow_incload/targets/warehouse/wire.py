"""Rows on their way to and from a warehouse."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_incload.core.batch import CHUNK_BYTES
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import Column, ColumnType, Kind
from airflow_incload.core.values import arrow_type
from airflow_incload.targets.warehouse import plain_arrays
from airflow_incload.targets.warehouse.requests import OPERATION

_FILE_BYTES = 256 * 2**20
"""The most rows in one file, in bytes of Arrow. Parquet takes about a quarter, and a client may hold a whole file."""


def wire_type(type_: ColumnType) -> pa.DataType:
    """UUIDs and JSON travel as text."""
    return pa.list_(wire_type(type_.element)) if type_.element else arrow_type(type_)


def wire_value(value: str, type_: ColumnType) -> str:
    """DuckDB's expression for a value in a form that casts to its ``wire_type``."""
    if (type_.element or type_).kind not in (Kind.UUID, Kind.JSON):
        return value
    return f"CAST({value} AS VARCHAR{'[]' if type_.element else ''})"


def wire_schema(columns: Sequence[Column]) -> pa.Schema:
    return pa.schema([(f"c{place}", wire_type(column.type)) for place, column in enumerate(columns)])


def as_wire_rows(arrays: Sequence[pa.Array], schema: pa.Schema) -> pa.RecordBatch:
    return pa.record_batch([array.cast(field.type) for array, field in zip(arrays, schema, strict=True)], schema)


class ChangeFiles:
    """Writes ``TableChange.files``."""

    def __init__(self, columns: Sequence[Column], folder: Path) -> None:
        self.schema = wire_schema(columns).append(pa.field(OPERATION, pa.int32()))
        self.paths: list[Path] = []
        self._folder = folder
        self._writer: pq.ParquetWriter | None = None
        self._file_bytes = 0
        self._group: list[pa.RecordBatch] = []
        self._group_bytes = 0

    def write(self, arrays: Sequence[pa.Array], operation: int) -> int:
        """Returns the number of rows."""
        count = len(arrays[0])
        operations = pa.repeat(plain_arrays.integers([operation])[0], count)
        rows = as_wire_rows([*arrays, operations], self.schema)
        self._group.append(rows)
        self._group_bytes += rows.nbytes
        if self._group_bytes >= CHUNK_BYTES:
            self._write_group()
        return count

    def _write_group(self) -> None:
        rows = pa.Table.from_batches(self._group, self.schema)
        self._group = []
        self._group_bytes = 0
        if not rows.num_rows:
            return
        if self._writer is None or self._file_bytes >= _FILE_BYTES:
            self._end_file()
            self.paths.append(self._folder / f"{new_id()}.parquet")
            self._writer = pq.ParquetWriter(self.paths[-1], self.schema, use_dictionary=False, write_statistics=False)
        self._writer.write_table(rows)
        self._file_bytes += rows.nbytes

    def _end_file(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None
        self._file_bytes = 0

    def finish(self) -> list[Path]:
        self._write_group()
        self._end_file()
        return self.paths

    def discard(self) -> None:
        self._end_file()
        for path in self.paths:
            path.unlink(missing_ok=True)
