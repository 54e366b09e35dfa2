"""SQLite's connection: statements, transactions, locks and errors."""

from __future__ import annotations

import sqlite3
import time as clock
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any
from urllib.parse import quote, urlencode

from sqlalchemy.dialects.sqlite.base import SQLiteDialect

from airflow_incload.core import errors
from airflow_incload.core.schema import TableName
from airflow_incload.engines.connection import Connection, Statement
from airflow_incload.engines.sqlite import types
from airflow_incload.engines.statements import Query
from airflow_incload.engines.urls import database_file

_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
_TRANSIENT = (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL, sqlite3.SQLITE_INTERRUPT)


class SQLiteConnection(Connection):
    name = "SQLite"
    driver_error = sqlite3.Error
    compiler = SQLiteDialect(paramstyle="qmark")

    def _connect(self) -> sqlite3.Connection:
        self.path = database_file(self.endpoint.url, must_exist=not self.writable)
        self._streams: list[sqlite3.Cursor] = []
        options = {name: value for name, value in self.endpoint.url.query.items() if name not in ("uri", "timeout")}
        is_new = self.writable and not (self.path.exists() and self.path.stat().st_size)
        uri = f"file:{quote(str(self.path))}?{urlencode(options)}"
        # The wait is short, and repeated, because SQLite cannot be interrupted while it waits.
        connection = sqlite3.connect(uri, timeout=0.25, uri=True, isolation_level=None, check_same_thread=False)
        for name, function in types.FUNCTIONS.items():
            connection.create_function(name, 1, function, deterministic=True)
        if is_new:  # auto_vacuum can be turned on without a rewrite only in an empty file
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        return connection

    def stream(self, query: Query) -> Any:
        cursor = self.cursor(query)
        self._streams.append(cursor)
        return cursor

    def close(self) -> None:
        for cursor in self._streams:  # an unfinished one would keep its lock, even past the connection
            cursor.close()
        self.driver.rollback()
        super().close()

    def cancel(self) -> None:
        self.driver.interrupt()

    def _explain(self, error: sqlite3.Error, sql: str) -> errors.IncloadError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        message = str(error)[:300]
        if code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM, sqlite3.SQLITE_CANTOPEN):
            return errors.PrivilegeError(f"{message}. It needs write access to {self.path} and its folder.")
        if code in _BUSY:
            return errors.LockTimeoutError(f"another connection keeps {self.path} locked")
        if code in _TRANSIENT:
            return errors.TransientError(f"{message}, in {self.path} or a temporary file")
        if isinstance(error, sqlite3.IntegrityError):
            return errors.data_error(message)
        return errors.PermanentError(message)

    def cursor(self, statement: Statement) -> Any:
        deadline = clock.monotonic() + self.lock_wait
        tries = 0
        while True:
            try:
                return super().cursor(statement)
            except errors.LockTimeoutError:
                if clock.monotonic() > deadline:
                    raise
                tries += 1
                if tries == 4:
                    self.waits_for(f"another connection's lock on {self.path}")

    def _adapt(self, value: Any) -> Any:
        if isinstance(value, datetime):
            return value.isoformat(" ", "microseconds")
        return str(value) if isinstance(value, date | time | Decimal) else value

    def database_id(self) -> str:
        return self.path.resolve().as_uri()

    def begin_write(self, table: TableName) -> None:
        self.begin("BEGIN IMMEDIATE")

    def _end(self, sql: str) -> None:
        self.in_transaction &= self.driver.in_transaction  # some errors roll back by themselves
        super()._end(sql)
