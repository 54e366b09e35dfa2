"""DuckDB's connection: statements, transactions, locks and errors."""

from __future__ import annotations

import threading
from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import Any

import duckdb
from sqlalchemy.dialects.postgresql.base import PGDialect

from airflow_incload.core import errors
from airflow_incload.core.schema import TableName
from airflow_incload.engines.connection import Connection, Statement
from airflow_incload.engines.duckdb.settings import Settings
from airflow_incload.engines.urls import database_file

_LOCK_WAIT_SECONDS = 600
# The file's lock keeps other processes out. These keep this process's threads in line.
_WRITERS: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)
_OPENING = threading.Lock()


class DuckDBConnection(Connection):
    name = "DuckDB"
    driver_error = duckdb.Error
    compiler = PGDialect(paramstyle="qmark")
    _writing = False

    def _connect(self) -> duckdb.DuckDBPyConnection:
        self.path = database_file(self.endpoint.url, must_exist=not self.writable)
        settings = Settings.of(self.endpoint.url)
        connection = self._open(settings.read_only or not self.writable, settings.file_format)
        try:
            settings.apply(connection)
        except BaseException:
            connection.close()  # or the file would stay locked for as long as the error is kept
            raise
        return connection

    def _open(self, read_only: bool, file_format: str) -> duckdb.DuckDBPyConnection:
        for _ in range(_LOCK_WAIT_SECONDS * 4):
            try:
                with _OPENING:
                    if not (read_only or self.path.exists()):
                        duckdb.connect(self.path, config={"storage_compatibility_version": file_format}).close()
                    return duckdb.connect(self.path, read_only=read_only)
            except duckdb.ConnectionException:
                if not read_only or self.writable:
                    raise
                read_only = False  # this process already has the file open for writing
            except duckdb.IOException as error:
                if "lock" not in str(error):
                    raise
                self.run.doing(f"waiting for another process to close {self.path}")
                self.run.sleep(0.25)
        raise errors.TransientError(f"DuckDB: another process kept {self.path} open for {_LOCK_WAIT_SECONDS} s.")

    def close(self) -> None:
        super().close()
        self._release()

    def cancel(self) -> None:
        self.driver.interrupt()

    def _explain(self, error: duckdb.Error, sql: str) -> errors.IncloadError:
        message = str(error).partition("\n")[0]
        if "read-only" in message or "Permission denied" in message:
            return errors.PrivilegeError(f"{message}. It needs write access to {self.path}.")
        if isinstance(error, duckdb.OutOfMemoryException):
            return errors.PermanentError(f"{message}. Raise memory_limit in the URL or the connection's extras.")
        if isinstance(error, duckdb.OperationalError | duckdb.InterruptException) and "not a valid" not in message:
            return errors.TransientError(message)
        bad_data = isinstance(error, duckdb.DataError | duckdb.IntegrityError)
        return errors.DataError(message) if bad_data else errors.PermanentError(message)

    def cursor(self, statement: Statement) -> Any:
        """``cursor()`` would open another connection, outside the transaction."""
        sql, parameters = self.compile(statement)
        with self.errors(sql):
            return self.driver.execute(sql, parameters)

    def _adapt(self, value: Any) -> Any:
        return datetime.fromisoformat(value.isoformat()) if isinstance(value, datetime) else value

    def execute(self, statement: Statement) -> int:
        written = self.scalar(statement)
        return written if isinstance(written, int) else 0

    def database_id(self) -> str:
        return self.path.resolve().as_uri()

    def begin_write(self, table: TableName) -> None:
        self.rollback()
        while not _WRITERS[self.path].acquire(timeout=0.25):
            self.run.check()
        self._writing = True
        self.begin("BEGIN")

    def _end(self, sql: str) -> None:
        if self.in_transaction:
            try:
                super()._end(sql)
            finally:
                self._release()

    def _release(self) -> None:
        if self._writing:
            self._writing = False
            _WRITERS[self.path].release()
