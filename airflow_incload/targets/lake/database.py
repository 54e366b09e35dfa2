"""A lake table and its ledger as a database."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.fit import Refusals
from airflow_incload.core.run import Run
from airflow_incload.core.schema import Column, ColumnType
from airflow_incload.core.words import counted
from airflow_incload.engines.capabilities import Capabilities
from airflow_incload.engines.duckdb.types import as_key
from airflow_incload.engines.statements import Table
from airflow_incload.targets.lake import compaction
from airflow_incload.targets.lake.connection import LakeConnection
from airflow_incload.targets.lake.table import LakeTable
from airflow_incload.targets.working_copy import types
from airflow_incload.targets.working_copy.database import CopyBulk, CopyCatalog, CopyDatabase, CopyDialect


class LakeDialect(CopyDialect):
    sql: LakeConnection

    def store_type(self, type_: ColumnType, index_width: int = 0) -> ColumnType:
        return types.store(as_key(type_) if index_width else type_, self.sql.table.natives)

    def refusals(self, rows: pa.RecordBatch, columns: Sequence[Column]) -> Refusals:
        for column in columns:
            for text, reason in self.sql.copy.version.unstorable(column.name).items():
                yield column.name, pc.equal(rows[column.name], text), reason


class LakeCatalog(CopyCatalog):
    sql: LakeConnection

    def size(self, table: Table) -> int:
        return sum(file.size for file in self.sql.copy.files)

    def compact(self, table: Table, full: bool) -> str:
        lake = self.sql.table
        version = self.sql.copy.version
        with lake.errors():
            if files := compaction.worth_rewriting(version, self.sql.run):
                self.sql.rewrite(files)
            lake.checkpoint()
            files_before = len(version.files())
            files_after = len(lake.latest().files())
        self.sql.forget_copy()
        return f"OPTIMIZE from {files_before:,} to {counted(files_after, 'file')}"


class LakeDatabase(CopyDatabase):
    can = Capabilities(
        triggers=False, foreign_keys=False, runs_sql=False, keeps_versions=True, is_folder=True, renames_tables=False
    )
    parts = (LakeConnection, LakeDialect, LakeCatalog, CopyBulk)
    sql: LakeConnection


@contextmanager
def connect(table: LakeTable, run: Run) -> Iterator[LakeDatabase]:
    with (
        tempfile.TemporaryDirectory(prefix="incload-lake-") as scratch,
        closing(LakeConnection(table, run, Path(scratch))) as sql,
        run.interruptible(sql.cancel),
    ):
        yield LakeDatabase(sql)
