"""Lets DuckDB read a lake table's files where they are, without its extensions, which need a download."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from fsspec import AbstractFileSystem

from airflow_incload.core.schema import Column
from airflow_incload.engines.statements import literal, quote
from airflow_incload.targets.lake.table import DataFile, LakeTable
from airflow_incload.targets.working_copy.copy import FILE, ROW

PROTOCOL = "incload"


class Field(NamedTuple):
    """How a column is found in the files."""

    id: int | str
    native: str


def _url(table: LakeTable, file: DataFile) -> str:
    """The file's name for DuckDB.

    DuckDB treats a path as a glob. So remote files, and paths with glob characters, are read through ``DataFiles``.
    """
    path = table.local_path(file.path)
    if path and set(str(path)).isdisjoint("*?[\\"):
        return str(path)
    return f"{PROTOCOL}://{file.size}-{file.path.encode().hex()}"


class DataFiles(AbstractFileSystem):  # type: ignore[misc]
    """Reads the files through the format's own client, so that DuckDB needs no credentials."""

    protocol = PROTOCOL
    cachable = False

    def __init__(self, table: LakeTable) -> None:
        super().__init__()
        self.table = table

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": path, "size": int(self._strip_protocol(path).partition("-")[0]), "type": "file"}

    def modified(self, path: str) -> datetime:
        """A data file never changes, so DuckDB may keep what it has read of one."""
        return datetime(2000, 1, 1, tzinfo=UTC)

    def _open(self, path: str, *_: Any, **__: Any) -> _SharedFile:
        return _SharedFile(self.table, bytes.fromhex(path.partition("-")[2]).decode())


class _SharedFile:
    """DuckDB's threads seek and read in one file at the same time, so each has a position of its own."""

    def __init__(self, table: LakeTable, path: str) -> None:
        self._table = table
        self._path = path
        self._positions: Counter[int] = Counter()
        self._reading = threading.Lock()
        self._file: Any = None  # opening costs a request, and DuckDB often has all that it needs already

    def tell(self) -> int:
        return self._positions[threading.get_ident()]

    def seek(self, position: int) -> None:
        self._positions[threading.get_ident()] = position

    def read(self, size: int) -> bytes:
        with self._reading:
            if not self._file:
                self._file = self._table.open(self._path)
            self._file.seek(self.tell())
            data: bytes = self._file.read(size)
        self.seek(self.tell() + len(data))
        return data

    def close(self) -> None:
        self._file = None


def select(table: LakeTable, files: Sequence[DataFile], columns: Sequence[Column], fields: Mapping[str, Field]) -> str:
    """A query for the files' rows: ``columns``, ``FILE`` and ``ROW``. A file gives NULL for a column that it lacks."""
    values = []
    stored = []
    for n, column in enumerate(columns):
        value = "NULL"
        field = fields.get(column.name)
        if field and column.name in files[0].partition:
            by_file = ", ".join(literal(file.partition[column.name]) for file in files)
            value = f"CAST([{by_file}][stored.file_index::BIGINT + 1] AS {field.native})"
        elif field:
            value = f"stored.c{n}"
            key = field.id if isinstance(field.id, int) else literal(field.id)
            stored.append(f"{key}: {{name: 'c{n}', type: {literal(field.native)}, default_value: NULL}}")
        values.append(f"CAST({value} AS {column.type.native}) AS {quote(column.name)}")
    urls = ", ".join(literal(_url(table, file)) for file in files)
    settings = [
        f"schema = MAP {{{', '.join(stored)}}}",
        "hive_partitioning = false",
        "can_have_nan = true",  # Parquet's statistics ignore NaN
        f"explicit_cardinality = {sum(file.rows for file in files)}",  # so that a join hashes the batch, not the table
    ]
    places = f"stored.file_index::BIGINT AS {FILE}, stored.file_row_number AS {ROW}"
    return f"SELECT {', '.join(values)}, {places} FROM read_parquet([{urls}], {', '.join(settings)}) stored"
