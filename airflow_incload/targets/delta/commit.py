"""One Delta commit: its files, its schema and the name of its ledger."""

from __future__ import annotations

import json
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import (
    ColumnProperties,
    CommitProperties,
    DeltaTable,
    Schema,
    TableFeatures,
    Transaction,
    WriterProperties,
    write_deltalake,
)
from deltalake.exceptions import DeltaError
from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions

from airflow_incload.core.errors import ConflictError, DataError
from airflow_incload.core.run import log
from airflow_incload.core.schema import Column, Kind
from airflow_incload.targets.delta import durations, ledgers, statistics, types
from airflow_incload.targets.delta.storage import Storage
from airflow_incload.targets.lake.commit import peak_row_bytes, row_group_size, varied_columns
from airflow_incload.targets.lake.table import FILE_BYTES, Change, CommitContents, DataFile

CHECKED_FILE_PREFIX = "incload-"
"""Starts the name of each data file whose statistics were checked when it was written."""
NULL_IN_PARTITIONS = dict.fromkeys(
    ["", "__HIVE_DEFAULT_PARTITION__"], "would be read back as NULL, since the column partitions the Delta table"
)


def file_bytes(table: DeltaTable | None) -> int:
    asked = table.metadata().configuration.get("delta.targetFileSize", "") if table else ""
    return min(int(asked), FILE_BYTES) if asked.isdigit() else FILE_BYTES


def data_files(table: DeltaTable) -> list[DataFile]:
    """The table's files. The ``entry`` of each is its path exactly as the Delta log has it."""
    actions = pa.RecordBatchReader.from_stream(table.get_add_actions()).read_all()
    wanted = [name for name in ("path", "size_bytes", "num_records", "partition") if name in actions.column_names]
    files = []
    for action in actions.select(wanted).to_pylist():
        size = action["size_bytes"]
        partition = action.get("partition") or {}
        rows = action.get("num_records") or size // 10
        files.append(DataFile(unquote(action["path"]), size, rows, partition, entry=action["path"]))
    return files


class DeltaChange(Change):
    def __init__(
        self, storage: Storage, table: DeltaTable | None, columns: Sequence[Column], widened: Mapping[str, bool]
    ) -> None:
        self.storage = storage
        self.table = table
        self.columns = columns
        self.widened = widened
        self.file_bytes = file_bytes(table)
        self.partitioned_by = table.metadata().partition_columns if table else []
        self.stored = {field.name: field for field in table.schema().fields} if table else {}
        unchanged = {name: field for name, field in self.stored.items() if name not in widened}
        self.schema = Schema([unchanged.get(column.name) or types.field(column) for column in columns])

    def write(self, rows: pa.Table) -> list[DataFile]:
        """deltalake cannot write files without a commit, so it writes a temporary table whose files are uploaded."""
        self._refuse_null_lookalikes(rows)
        rows = rows.cast(pa.schema(self.schema.to_arrow()))
        properties = WriterProperties(
            compression="SNAPPY",
            max_row_group_size=row_group_size(peak_row_bytes(rows)),
            column_properties=_column_properties(rows),
        )
        with tempfile.TemporaryDirectory(prefix="incload-delta-") as folder:
            write_deltalake(folder, rows, partition_by=list(self.partitioned_by), writer_properties=properties)
            [entry] = Path(folder).glob("_delta_log/*.json")
            actions = map(json.loads, entry.read_bytes().splitlines())
            return [self._upload(Path(folder), action["add"]) for action in actions if "add" in action]

    def _upload(self, folder: Path, add: Mapping[str, Any]) -> DataFile:
        written = PurePosixPath(unquote(add["path"]))
        stats = statistics.without_false_bounds(add["stats"], folder / written)
        path = str(written.with_name(CHECKED_FILE_PREFIX + written.name))
        self.storage.upload(folder / written, path)
        action = AddAction(path, add["size"], add["partitionValues"], _now(), True, stats)
        return DataFile(path, add["size"], json.loads(stats)["numRecords"], entry=action)

    def _refuse_null_lookalikes(self, rows: pa.Table) -> None:
        """Refuse partition values that would be read back as NULL. Only edits and defaults can still have them."""
        for column in self.columns:
            if column.name not in self.partitioned_by or column.type.kind is not Kind.TEXT:
                continue
            for text, reason in NULL_IN_PARTITIONS.items():
                if pc.any(pc.equal(rows[column.name], text)).as_py():
                    raise DataError(f"{self.storage.name}.{column.name}: {text!r} {reason}; nothing was loaded.")

    def commit(self, contents: CommitContents) -> None:
        before = ledgers.number_in(self.table)
        number = None
        try:
            self._prepare_metadata()
            number = ledgers.new_number(self.table.version() + 1 if self.table else 0)
            self.storage.upload(contents.save_ledger(), ledgers.path_of(number))
            transaction = Transaction(ledgers.APP_ID, number, _now())
            metadata = {ledgers.PREVIOUS: str(before or 0)}
            self._commit(contents, _without_retries(app_transactions=[transaction], custom_metadata=metadata))
        except (DeltaError, OSError):
            # The commit may have succeeded even so: the response can be lost, or the checkpoint after it can fail.
            latest = self.storage.latest()
            if ledgers.number_in(latest) != number or number is None:
                if self.storage.id_of(latest) == self.storage.id_of(self.table):
                    raise
                if number is not None:
                    self.storage.delete(ledgers.path_of(number))
                raise ConflictError(f"{self.storage.name}: another writer committed first.") from None
        try:
            ledgers.tidy(self.storage, before or 0, number)
        except (DeltaError, OSError):
            log.warning("%s: could not delete old ledger files.", self.storage.name)

    def _prepare_metadata(self) -> None:
        """Metadata changes need commits of their own. They change no value, so a crash after them does no harm."""
        if self.table is None:
            return
        durations.normalise(self.table, _without_retries())
        added = [field for field in self.schema.fields if field.name not in (*self.stored, *self.widened)]
        if added:
            self.table.alter.add_columns(added, commit_properties=_without_retries())
        widened = [column for column in self.columns if column.name in self.widened]
        if any(types.has_naive_timestamps(column.type) for column in widened):
            # An overwrite would not declare the feature, and would leave a table that nothing can open.
            self.table.alter.add_feature(
                TableFeatures.TimestampWithoutTimezone, True, commit_properties=_without_retries()
            )

    def _commit(self, contents: CommitContents, properties: CommitProperties) -> None:
        changes_data = not contents.keeps_rows  # a streaming reader skips a commit that changes none
        added = [replace(file.entry, data_change=changes_data) for file in contents.added]
        if self.table is None:
            uri = self.storage.uri
            options = self.storage.options
            create_table_with_add_actions(
                uri, self.schema, added, storage_options=options, commit_properties=properties
            )
            return
        mode = "overwrite" if self.widened else "append"  # only an overwrite can change a column's type
        removed = []
        if mode == "append":
            removed = [RemoveAction(file.path, changes_data, _now(), file.size) for file in contents.removed]
        self.table.create_write_transaction(
            [*removed, *added], mode, self.schema, list(self.partitioned_by), commit_properties=properties
        )


def _column_properties(rows: pa.Table) -> dict[str, ColumnProperties]:
    """A column with NaN gets no statistics in the file itself, since readers skip row groups by them."""
    varied = varied_columns(rows)
    return {
        name: ColumnProperties(
            dictionary_enabled=name not in varied,
            statistics_enabled="NONE" if statistics.has_nan(rows[name]) else None,
        )
        for name in rows.column_names
    }


def _without_retries(**properties: Any) -> CommitProperties:
    """With retries, deltalake would commit on top of newer commits that touch other files."""
    return CommitProperties(max_commit_retries=0, **properties)


def _now() -> int:
    return time.time_ns() // 10**6
