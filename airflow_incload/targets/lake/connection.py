"""Statements and transactions on a lake table, through a working copy of it in DuckDB."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import duckdb

from airflow_incload.core import errors
from airflow_incload.core.batch import Chunks
from airflow_incload.core.run import Run, log
from airflow_incload.core.schema import Column
from airflow_incload.engines.connection import Statement
from airflow_incload.targets.lake import ledger
from airflow_incload.targets.lake.commit import PendingCommit
from airflow_incload.targets.lake.copy import LakeCopy
from airflow_incload.targets.lake.scan import DataFiles
from airflow_incload.targets.lake.table import DataFile, LakeTable
from airflow_incload.targets.working_copy import types
from airflow_incload.targets.working_copy.connection import CopyConnection, start_duckdb

_TRACEBACK = re.compile(r"\n\nAt:(?s:.*)|Traceback \(most recent call last\):\n(  .*\n)*")
"""DuckDB 1 puts Python's traceback after the message of an error, and DuckDB 2 before it."""


class LakeConnection(CopyConnection):
    def __init__(self, table: LakeTable, run: Run, scratch: Path) -> None:
        self.table = table
        self._pending: PendingCommit | None = None
        self.incoming: Sequence[Column] = ()
        """The columns of the batch that is being loaded."""
        self._has_exposed_ledger = False
        super().__init__(table.format, table.name, run, scratch)

    def _connect(self) -> duckdb.DuckDBPyConnection:
        connection = start_duckdb(self.path)
        connection.register_filesystem(DataFiles(self.table))
        return connection

    def _explain(self, error: duckdb.Error, sql: str) -> errors.IncloadError:
        if type(error) is duckdb.Error:  # it came from our file system, while DuckDB was reading a data file
            return self.table.explain(OSError(_TRACEBACK.sub("", str(error))))
        return super()._explain(error, sql)

    @contextmanager
    def _working(self, sql: str) -> Iterator[None]:
        with self.errors(sql), self.table.errors():
            yield

    @property
    def pending(self) -> PendingCommit:
        while self._pending is None:
            with self._working("BEGIN"):
                if copy := self._open_copy():
                    self._pending = PendingCommit(copy, self)
        return self._pending

    @property
    def copy(self) -> LakeCopy:
        return self.pending.copy

    def _open_copy(self) -> LakeCopy | None:
        """Returns None if later commits deleted the version's ledger before it was read. The caller tries again."""
        self._drop_local_tables()
        version = self.table.latest()
        self.ledger_tables = []
        self._has_exposed_ledger = False
        ledgers = version.ledgers()
        for ledger_file in ledgers:
            with suppress(FileNotFoundError):
                self.ledger_tables = ledger.read(self.driver, self.table, ledger_file, self.path)
                self._has_exposed_ledger = ledger_file.is_exposed
                return LakeCopy(self.driver, self.table, version)
            if self.table.has_moved(version):
                return None
        if ledgers:
            log.warning("%s: its ledger file is missing, so its streams read everything again.", self.table_name)
        return LakeCopy(self.driver, self.table, version)

    def forget_copy(self) -> None:
        if self._pending:
            self._pending.discard()
        self._pending = None

    def compile(self, statement: Statement) -> tuple[str, object]:
        _ = self.copy  # open it now, since any statement may name the table
        return super().compile(statement)

    def begin_read(self) -> None:
        self.rollback()
        with self.table.errors():
            if self._pending and self.table.has_moved(self.copy.version):
                self.forget_copy()

    def _commit_copy(self, keeps_rows: bool = False) -> None:
        with self._working("COMMIT"):
            if self.incoming and not self.copy.columns:  # partitions that store no rows still need a log
                self.copy.create([Column(c.name, types.store(c.type, self.table.natives)) for c in self.incoming])
            save_ledger = partial(self._save_ledger, self.ledger_tables)
            if self.copy.columns or not self.table.note_empty_start(save_ledger):
                self.pending.make(save_ledger, keeps_rows)

    def _save_ledger(self, tables: list[str]) -> Path:
        file = ledger.write(self.driver, tables, self.path)
        self.run.check()
        return file

    def move_exposed_ledger(self) -> None:
        """If the ledger is where formats 1 and 2 stored it, commit it again where other engines' clean-up spares it."""
        _ = self.copy
        if self._has_exposed_ledger:
            self.begin_write(self.table_name)
            self.commit()

    def rewrite(self, files: Collection[DataFile]) -> None:
        """Rewrite these data files, as one commit that changes no row."""
        self.in_transaction = True
        self.copy.replaced.update(files)
        self._commit_copy(keeps_rows=True)
        self.rollback()

    def write_directly(self, chunks: Chunks) -> int:
        with self._working("INSERT"):
            return self.pending.write_directly(chunks)
