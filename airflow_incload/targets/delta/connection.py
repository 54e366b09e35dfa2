"""Statements and transactions on a Delta table, through a working copy of it in DuckDB."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb
import sqlalchemy as sa

from airflow_incload.core import errors
from airflow_incload.core.run import Run, log
from airflow_incload.core.schema import Column, TableName
from airflow_incload.core.services import Endpoint
from airflow_incload.engines import statements
from airflow_incload.engines.connection import Statement
from airflow_incload.engines.duckdb.connection import DuckDBConnection
from airflow_incload.engines.statements import Sql, quote
from airflow_incload.targets.delta import ledger, types
from airflow_incload.targets.delta.commit import Commit
from airflow_incload.targets.delta.scan import DataFiles
from airflow_incload.targets.delta.storage import Storage
from airflow_incload.targets.delta.working_copy import FILE, WorkingCopy

_SETTINGS = {
    "threads": min(os.cpu_count() or 1, 4),  # each needs its share of the memory
    "parquet_metadata_cache": True,
    "autoinstall_known_extensions": False,
    "enable_progress_bar": False,
    "TimeZone": "UTC",
}


class DeltaConnection(DuckDBConnection):
    """A transaction is a working copy of the latest version. It takes no lock: its commit may raise ConflictError."""

    name = "Delta"
    default_memory = 512 * 10**6
    memory_advice = "Load the rows a range at a time, or leave out the widest columns; nothing was changed."

    def __init__(self, storage: Storage, run: Run, scratch: Path) -> None:
        self.storage, self.path = storage, scratch
        self.table_name = TableName(storage.name)
        self._copy: WorkingCopy | None = None
        self.ledger_tables: list[str] = []
        self.incoming: Sequence[Column] = ()
        """The columns of the batch that is being loaded."""
        self._held = False
        super().__init__(Endpoint(sa.URL.create("delta")), run, writable=True)

    def _connect(self) -> duckdb.DuckDBPyConnection:
        connection = duckdb.connect()
        for name, value in {**_SETTINGS, "temp_directory": str(self.path / "spill")}.items():
            connection.execute(f"SET {name} = ?", [value])
        connection.register_filesystem(DataFiles(self.storage))
        return connection

    def _explain(self, error: duckdb.Error, sql: str) -> errors.IncloadError:
        if type(error) is duckdb.Error:  # raised in Python, while a file was being read
            return self.storage.explain(OSError(str(error).partition("\n\nAt:")[0]))
        return super()._explain(error, sql)

    @property
    def copy(self) -> WorkingCopy:
        while self._copy is None:
            with self.errors("BEGIN"), self.storage.errors():
                self._copy = self._open_copy()
        return self._copy

    def _open_copy(self) -> WorkingCopy | None:
        """None if other commits have swept away the ledger of the version that was opened."""
        objects = "SELECT table_type = 'VIEW', table_catalog, table_name FROM information_schema.tables ORDER BY 1 DESC"
        for is_view, catalog, name in self.driver.execute(objects).fetchall():
            self.driver.execute(f"DROP {'VIEW' if is_view else 'TABLE'} {catalog}.main.{quote(name)}")
        table, self.ledger_tables = self.storage.latest(), []
        try:
            self.ledger_tables = ledger.read(self.driver, self.storage, table, self.path) if table else []
        except FileNotFoundError:
            if ledger.number_in(self.storage.latest()) != ledger.number_in(table):
                return None
            log.warning("%s: its ledger has been deleted, so its streams start anew.", self.table_name)
        return WorkingCopy(self.driver, self.table_name.name, table)

    def forget_copy(self) -> None:
        self._copy = None

    def compile(self, statement: Statement) -> tuple[str, object]:
        _ = self.copy  # any statement may name the table
        return super().compile(statement)

    def begin_read(self) -> None:
        self.rollback()
        with self.storage.errors():
            if self._copy and self.storage.has_moved(self._copy.table):
                self._copy = None

    def begin_scratch(self, table: TableName) -> None:
        self.begin_read()

    def begin_write(self, table: TableName) -> None:
        if not self._held:
            self.begin_read()
            self.in_transaction = True

    def rollback(self) -> None:
        if self.in_transaction and not self._held:
            self._copy, self.in_transaction = None, False

    def commit(self) -> None:
        if self._held:
            return
        with self.errors("COMMIT"), self.storage.errors():
            if self.incoming and not self.copy.columns:  # partitions that store no rows still need a log
                self.copy.create([Column(each.name, types.store(each.type)) for each in self.incoming])
            if self.copy.columns:
                with tempfile.TemporaryDirectory(dir=self.path) as scratch:
                    Commit(self.copy, self.storage, self, Path(scratch)).make(self.ledger_tables)
            else:  # a table needs a column, and a source that has had no record yet has no position to lose
                ledger.note_empty_start(self.driver, self.storage, self.ledger_tables, self.path)
        self.rollback()

    @contextmanager
    def as_one_commit(self) -> Iterator[None]:
        """Join the transactions of this block, which the caller then commits or leaves."""
        self.begin_write(self.table_name)
        self._held = True
        try:
            yield
        finally:
            self._held = False

    def is_ours(self, table: object) -> bool:
        return isinstance(table, sa.TableClause) and table.name == self.table_name.name

    def execute(self, statement: Statement) -> int:
        if not (isinstance(statement, sa.Update | sa.Delete) and self.is_ours(statement.table)):
            return super().execute(statement)
        copy, table, condition, unread = self.copy, statement.table, statement.whereclause, 0
        in_a_file = Sql(f"{FILE} IS NOT NULL")
        with self.errors("SELECT"):
            if isinstance(statement, sa.Delete) and condition is None:
                unread = self.scalar(statements.count(table, in_a_file))
                copy.drop(copy.kept)
            else:
                touched = sa.select(Sql(FILE)).select_from(table).where(in_a_file).distinct()
                rows = self.rows(touched if condition is None else touched.where(condition))
                copy.check_out(place for (place,) in rows)
        with copy.drafting():
            return unread + super().execute(statement)
