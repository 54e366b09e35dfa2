"""A Delta table and its versions."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake.exceptions import DeltaError, DeltaProtocolError

from airflow_incload.core.errors import IncloadError, PermanentError, RefusedError, SchemaError, TransientError
from airflow_incload.core.schema import Column
from airflow_incload.targets.delta import durations, features, ledgers, maintenance, statistics, types
from airflow_incload.targets.delta.commit import (
    CHECKED_FILE_PREFIX,
    NULL_IN_PARTITIONS,
    DeltaChange,
    data_files,
    file_bytes,
)
from airflow_incload.targets.delta.storage import Storage
from airflow_incload.targets.lake.secrets import secret_values
from airflow_incload.targets.lake.table import LEDGER_FOLDER, Change, DataFile, LakeTable, LedgerFile, Version

_DELTALAKE = "delta-rs"
"""The start of ``created_by`` in the Parquet files that a load writes."""


class DeltaVersion(Version):
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.table = storage.latest()
        self.id = storage.id_of(self.table)
        self.file_bytes = file_bytes(self.table)

    @property
    def schema(self) -> pa.Schema:
        if self.table is None:
            return pa.schema([])
        features.check(self.storage.name, self.table)
        return pa.schema(self.table.schema().to_arrow())

    def files(self) -> list[DataFile]:
        return data_files(self.table) if self.table else []

    def ledgers(self) -> list[LedgerFile]:
        return ledgers.find(self.storage, self.table) if self.table else []

    def unstorable(self, column: str) -> Mapping[str, str]:
        return NULL_IN_PARTITIONS if column in self._partition_texts else {}

    @cached_property
    def _partition_texts(self) -> set[str]:
        if self.table is None:
            return set()
        texts = {field.name for field in self.table.schema().fields if field.type.type == "string"}
        return texts.intersection(self.table.metadata().partition_columns)

    def check_removable(self, files: Collection[DataFile], keeps_rows: bool) -> None:
        name = self.storage.name
        if files and self.table:
            if features.is_on(self.table, "delta.appendOnly") and not keeps_rows:
                raise RefusedError(f"{name} is appendOnly, so its rows cannot change; nothing was changed.")
            features.check_paths(name, files)

    def defects(self, file: DataFile) -> list[str]:
        bounded = self._bounded_float_columns.get(file.entry)
        if not bounded or PurePosixPath(file.path).name.startswith(CHECKED_FILE_PREFIX):
            return []
        parquet = pq.ParquetFile(self.storage.open(file.path))
        if not parquet.metadata.created_by.startswith(_DELTALAKE):
            return []
        return [f"false statistics for {name}" for name in statistics.columns_with_nan(parquet, bounded)]

    @cached_property
    def _bounded_float_columns(self) -> dict[str, list[str]]:
        assert self.table
        return statistics.bounded_float_columns(self.table)

    def can_rename(self, name: str) -> bool:
        """Always False: keeping the files would need column mapping, which deltalake cannot write."""
        if self.table and name in self.table.metadata().partition_columns:
            raise SchemaError(
                f"{self.storage.name}.{name} partitions the table, so it cannot take its new name in the source. "
                f"Give the source a rename from that name to {name}; nothing was loaded."
            )
        return False

    def change(self, columns: Sequence[Column], widened: Mapping[str, bool], renamed: Mapping[str, str]) -> Change:
        return DeltaChange(self.storage, self.table, columns, widened)


class DeltaLake(LakeTable):
    format = "Delta"
    natives = tuple(types.IN_DELTA)
    library_errors = (DeltaError, OSError)

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage.name, storage.uri, secret_values(storage.options))
        self.storage = storage

    def latest(self) -> DeltaVersion:
        return DeltaVersion(self.storage)

    def names_beside(self) -> Sequence[str]:
        return self.storage.names_beside()

    def read_rows(self) -> pa.Table | None:
        table = self.storage.latest()
        return pa.table(table.scan()) if table else None

    def open(self, path: str) -> Any:
        return self.storage.open(path)

    def local_path(self, path: str) -> Path | None:
        return self.storage.local / path if self.storage.local else None

    def copy_ledger(self, path: str, copy: BinaryIO) -> None:
        self.storage.download(path, copy)

    def delete(self, path: str) -> None:
        self.storage.delete(path)

    def note_empty_start(self, save_ledger: Callable[[], Path]) -> bool:
        self.storage.upload(save_ledger(), ledgers.EMPTY_START)
        return True

    def had_empty_start(self) -> bool:
        return ledgers.EMPTY_START in self.storage.list(LEDGER_FOLDER)

    def checkpoint(self) -> None:
        if table := self.storage.latest():
            durations.normalise(table)
            table.create_checkpoint()

    def vacuum(self) -> int:
        table = self.storage.latest()
        return maintenance.vacuum(table) if table else 0

    def _text(self, error: Exception) -> str:
        return re.sub(r"\x1b\[\d+m|↳", "", str(error))  # deltalake draws a coloured tree

    def _kind(self, error: Exception) -> type[IncloadError]:
        if isinstance(error, DeltaProtocolError):
            return RefusedError
        unreachable = not isinstance(error, DeltaError) or re.search("object ?store", str(error), re.I)
        return TransientError if unreachable else PermanentError
