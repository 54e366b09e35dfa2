"""Turns a working copy into one Delta commit: the files that it dropped, its draft as new files, and its ledger."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from deltalake import (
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

from airflow_incload.core.batch import CHUNK_BYTES
from airflow_incload.core.chunks import joined, split
from airflow_incload.core.errors import DataError
from airflow_incload.core.run import log
from airflow_incload.core.schema import Kind
from airflow_incload.engines.duckdb import sizes
from airflow_incload.engines.duckdb.connection import DuckDBConnection
from airflow_incload.engines.statements import Sql, quote
from airflow_incload.targets.delta import durations, ledger, types
from airflow_incload.targets.delta.storage import ConflictError, Storage
from airflow_incload.targets.delta.working_copy import WorkingCopy

_GROUP_ROWS, _GROUP_BYTES = 2**17, 2 * CHUNK_BYTES


def writer(row_bytes: float) -> WriterProperties:
    """A writer holds a few copies of a row group in memory, and a lookup by key reads one."""
    rows = min(_GROUP_ROWS, int(_GROUP_BYTES / (row_bytes + 1)) + 1)
    return WriterProperties(compression="SNAPPY", max_row_group_size=rows)


def file_bytes(table: DeltaTable | None) -> int:
    """Smaller than Delta's default, since a change to one row rewrites its whole file."""
    asked = table.metadata().configuration.get("delta.targetFileSize", "") if table else ""
    return int(asked) if asked.isdigit() else 32 * 2**20


class Commit:
    """It is made on the very version that the working copy was read from, or not at all."""

    def __init__(self, copy: WorkingCopy, storage: Storage, sql: DuckDBConnection, scratch: Path) -> None:
        self.copy, self.table, self.storage, self.scratch = copy, copy.table, storage, scratch
        self.sql, self.run = sql, sql.run
        self.partition_by = self.table.metadata().partition_columns if self.table else []
        self.stored = {field.name: field for field in self.table.schema().fields} if self.table else {}
        unchanged = {name: field for name, field in self.stored.items() if name not in [c.name for c in copy.widened]}
        self.schema = Schema([unchanged.get(column.name) or types.field(column) for column in copy.columns])

    def make(self, ledger_tables: list[str]) -> None:
        files = self._write_draft()
        self._check_unmoved()  # an upload is costly, and deltalake does not notice a table that was made anew
        self.storage.create()
        for file in files:
            self.run.check()
            self.storage.upload(self.scratch / file.path, file.path)
        before, number = ledger.number_in(self.table), None
        try:
            self._prepare_metadata()
            number = ledger.new_number(self.table.version() + 1 if self.table else 0)
            ledger.write(self.copy.connection, self.storage, ledger_tables, number, self.scratch)
            self.run.check()
            self._commit(files, _exclusive(app_transactions=[Transaction(ledger.APP_ID, number, _now())]))
        except (DeltaError, OSError):
            # The answer can be lost, or the checkpoint that follows can fail, when the commit itself was made.
            if number is None or ledger.number_in(self.storage.latest()) != number:
                self._check_unmoved()
                raise
        try:
            ledger.sweep(self.storage, before or 0)  # the last one stays, for readers that have just opened the table
        except (DeltaError, OSError) as error:
            log.warning("Could not delete old ledger files. %s", self.storage.explain(error))

    def _check_unmoved(self) -> None:
        if self.storage.has_moved(self.table):
            raise ConflictError(f"{self.copy.name}: another writer committed first; nothing was changed.")

    def _write_draft(self) -> list[AddAction]:
        """deltalake cannot write files without committing them, so it writes a table of their own in scratch."""
        self._refuse_empty_partition_values()
        if sizes.holds_bulky_rows(self.sql, Sql(self.copy.draft)):
            # DuckDB has only to scan now, and deltalake needs the room.
            self.sql.limit_memory(sizes.MEMORY_FOR_WIDE_ROWS * self.run.memory_factor // 2)
        for query in self.copy.parts():
            for rows in self._filefuls(query, 2 * file_bytes(self.table)):  # Parquet takes about half of Arrow's space
                properties = writer(max(chunk.nbytes / chunk.num_rows for chunk in rows.to_batches()))
                write_deltalake(
                    self.scratch, rows, mode="append", partition_by=self.partition_by, writer_properties=properties
                )
        lines = (line for entry in self.scratch.glob("_delta_log/*.json") for line in entry.read_bytes().splitlines())
        return [
            AddAction(unquote(add["path"]), add["size"], add["partitionValues"], _now(), True, add["stats"])
            for line in lines
            if (add := json.loads(line).get("add"))
        ]

    def _filefuls(self, query: str, size: int) -> Iterator[pa.Table]:
        """Given a stream, deltalake would queue it by the row count, which is gigabytes where rows are wide."""
        schema, held = pa.schema(self.schema.to_arrow()), 0
        chunks: list[pa.RecordBatch] = []
        for chunk in split(joined(self.sql.batches(query))):
            self.run.check()
            chunks.append(chunk.cast(schema))
            if (held := held + chunk.nbytes) >= size:
                yield pa.Table.from_batches(chunks)
                chunks, held = [], 0
        if chunks:
            yield pa.Table.from_batches(chunks)

    def _refuse_empty_partition_values(self) -> None:
        for column in self.copy.columns:
            if column.name in self.partition_by and column.type.kind is Kind.TEXT:
                empty = f"SELECT 1 FROM {self.copy.draft} WHERE {quote(column.name)} = '' LIMIT 1"
                if self.copy.connection.execute(empty).fetchall():
                    raise DataError(
                        f"{self.copy.name}.{column.name} partitions the table, so Delta would read '' back as NULL. "
                        "Give those rows another value in the query; nothing was loaded."
                    )

    def _prepare_metadata(self) -> None:
        """These need commits of their own. They change no value, so a crash after them does no harm."""
        if self.table is None:
            return
        durations.respell(self.table, _exclusive())
        if added := [field for field in self.schema.fields if field.name not in self.stored]:
            self.table.alter.add_columns(added, commit_properties=_exclusive())
        if any(column.type.native == types.NAIVE_TIMESTAMP for column in self.copy.widened):
            # An overwrite would not declare the feature, and would leave a table that nothing can open.
            self.table.alter.add_feature(TableFeatures.TimestampWithoutTimezone, True, commit_properties=_exclusive())

    def _commit(self, files: list[AddAction], properties: CommitProperties) -> None:
        if self.table is None:
            uri, options = self.storage.uri, self.storage.options
            create_table_with_add_actions(
                uri, self.schema, files, storage_options=options, commit_properties=properties
            )
            return
        mode = "overwrite" if self.copy.widened else "append"
        removed = [RemoveAction(file.path, True, _now(), file.size) for file in self.copy.dropped if mode == "append"]
        self.table.create_write_transaction(
            [*removed, *files], mode, self.schema, self.partition_by, commit_properties=properties
        )


def _exclusive(**properties: Any) -> CommitProperties:
    """Left to itself, deltalake would lay the commit over later ones whose files it does not touch."""
    return CommitProperties(max_commit_retries=0, **properties)


def _now() -> int:
    return time.time_ns() // 10**6
