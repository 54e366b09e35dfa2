"""Lets DuckDB read a Delta table's files where they are, without its extensions, which need a download."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from deltalake import DeltaTable
from fsspec import AbstractFileSystem

from airflow_incload.core.schema import Column
from airflow_incload.targets.delta.storage import Storage

PROTOCOL = "incload"


@dataclass(frozen=True)
class DataFile:
    path: str
    size: int
    partition: dict[str, Any] = field(compare=False)
    """The values of the columns that the table is partitioned by, which the file itself lacks."""

    @property
    def url(self) -> str:
        """In hex, since DuckDB would read a path as a pattern."""
        return f"{PROTOCOL}://{self.size}-{self.path.encode().hex()}"


def data_files(table: DeltaTable) -> list[DataFile]:
    actions = pa.table(table.get_add_actions())
    wanted = [name for name in ("path", "size_bytes", "partition") if name in actions.column_names]
    rows = actions.select(wanted).to_pylist()
    return [DataFile(unquote(row["path"]), row["size_bytes"], row.get("partition") or {}) for row in rows]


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

    def _open(self, path: str, *_: Any, **__: Any) -> Any:
        return self.storage.open(bytes.fromhex(path.partition("-")[2]).decode())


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
    return f"SELECT {', '.join(values)}, file_index FROM read_parquet([{urls}], schema = MAP {{{', '.join(stored)}}})"


def quote(*names: str) -> str:
    return ", ".join('"{}"'.format(name.replace('"', '""')) for name in names)


def literal(value: object) -> str:
    """A view takes no parameters."""
    return "NULL" if value is None else "'{}'".format(str(value).replace("'", "''"))
