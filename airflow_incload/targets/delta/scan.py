"""Lets DuckDB read a Delta table's files where they are, without its extensions, which need a download."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from deltalake import DeltaTable
from fsspec import AbstractFileSystem

from airflow_incload.core.schema import Column
from airflow_incload.engines.statements import literal
from airflow_incload.targets.delta.storage import Storage

PROTOCOL = "incload"


@dataclass(frozen=True)
class DataFile:
    path: str
    size: int
    rows: int
    """A guess, where the log does not say."""
    partition: dict[str, Any] = field(compare=False)
    """The values of the columns that the table is partitioned by, which the file itself lacks."""

    @property
    def url(self) -> str:
        """In hex, since DuckDB would read a path as a pattern."""
        return f"{PROTOCOL}://{self.size}-{self.path.encode().hex()}"


def data_files(table: DeltaTable) -> list[DataFile]:
    actions = pa.table(table.get_add_actions())
    wanted = [name for name in ("path", "size_bytes", "num_records", "partition") if name in actions.column_names]
    files = []
    for action in actions.select(wanted).to_pylist():
        size, partition = action["size_bytes"], action.get("partition") or {}
        files.append(DataFile(unquote(action["path"]), size, action.get("num_records") or size // 10, partition))
    return files


class DataFiles(AbstractFileSystem):  # type: ignore[misc]
    """Serves ``DataFile.url``."""

    protocol = PROTOCOL
    cachable = False

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self.storage = storage

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": path, "size": int(self._strip_protocol(path).partition("-")[0]), "type": "file"}

    def modified(self, path: str) -> datetime:
        """A data file never changes, so DuckDB may keep what it has read of one."""
        return datetime(2000, 1, 1, tzinfo=UTC)

    def _open(self, path: str, *_: Any, **__: Any) -> _SharedFile:
        return _SharedFile(self.storage, bytes.fromhex(path.partition("-")[2]).decode())


class _SharedFile:
    """DuckDB's threads seek and read in one file at the same time, so each has a position of its own."""

    def __init__(self, storage: Storage, path: str) -> None:
        self._storage, self._path = storage, path
        self._positions: Counter[int] = Counter()
        self._reading = threading.Lock()
        self._file: Any = None  # opening costs a request, and DuckDB often has all that it needs already

    def tell(self) -> int:
        return self._positions[threading.get_ident()]

    def seek(self, position: int) -> None:
        self._positions[threading.get_ident()] = position

    def read(self, size: int) -> bytes:
        with self._reading:
            self._file = self._file or self._storage.open(self._path)
            self._file.seek(self.tell())
            data: bytes = self._file.read(size)
        self.seek(self.tell() + len(data))
        return data

    def close(self) -> None:
        self._file = None


def select(files: Sequence[DataFile], columns: Sequence[Column]) -> str:
    """A query for the files' rows: ``columns``, then the file's place in ``files``.

    A file from before a column was added gives NULL for it.
    """
    values, stored = [], []
    for n, column in enumerate(columns):
        name, type_ = column.name, column.type.native
        if name in files[0].partition:
            by_file = ", ".join(literal(file.partition[name]) for file in files)
            values.append(f"CAST([{by_file}][file_index::BIGINT + 1] AS {type_})")
        else:
            values.append(f"c{n}")
            stored.append(f"{literal(name)}: {{name: 'c{n}', type: {literal(type_)}, default_value: NULL}}")
    urls = ", ".join(literal(file.url) for file in files)
    settings = [
        f"schema = MAP {{{', '.join(stored)}}}",
        "can_have_nan = true",  # a file's maximum leaves NaN out
        f"explicit_cardinality = {sum(file.rows for file in files)}",  # or a join would hash the table, not the batch
    ]
    return f"SELECT {', '.join(values)}, file_index FROM read_parquet([{urls}], {', '.join(settings)})"
