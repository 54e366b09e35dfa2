"""DuckDB's connection: statements, transactions, locks and errors."""

from __future__ import annotations

import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.base import PGDialect

from airflow_incload.core import errors
from airflow_incload.core.run import Run
from airflow_incload.core.schema import TableName
from airflow_incload.core.services import Endpoint
from airflow_incload.engines.connection import Connection, Statement
from airflow_incload.engines.duckdb import sizes, updates
from airflow_incload.engines.duckdb.settings import Settings
from airflow_incload.engines.duckdb.version import SINCE_2
from airflow_incload.engines.urls import database_file

T = TypeVar("T")
_FEW_ROWS = 64
_STREAM_ERRORS: dict[str, type[duckdb.Error]] = {
    "IO Error": duckdb.IOException,
    "Invalid Error": duckdb.Error,
    "INTERRUPT Error": duckdb.InterruptException,  # DuckDB 1 may report another thread's error so
}
"""Arrow passes on only the text of DuckDB's errors. These prefixes mean that no value of a row is the cause."""
_FULL_DISK = re.compile("No space left on device|Disk quota exceeded|failed to offload data block")
_OUT_OF_MEMORY = re.compile("Out of Memory Error|failed to (pin block|allocate data)|could not allocate block")
# DuckDB's file lock keeps other processes out. These locks make this process's threads take turns.
_WRITERS: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)
_OPENING = threading.Lock()


class _BusyError(Exception):
    """The database is locked. The message names the holder."""


class DuckDBConnection(Connection):
    name = "DuckDB"
    driver_error = duckdb.Error
    compiler = PGDialect(paramstyle="qmark")
    default_memory = 10**9
    """The memory limit in bytes, beyond which DuckDB spills to disk. DuckDB's own default is most of the RAM."""
    memory_advice = "Raise memory_limit in the URL or the connection's extras."
    read_only = False
    _writing = False
    _sets_memory = False
    _memory: int | None = None

    def __init__(self, endpoint: Endpoint, run: Run, writable: bool) -> None:
        super().__init__(endpoint, run, writable)
        self.limit_memory(self.usual_memory)

    def _connect(self) -> duckdb.DuckDBPyConnection:
        self.path = database_file(self.endpoint.url, must_exist=not self.writable)
        settings = Settings.of(self.endpoint.url)
        self.read_only = settings.read_only or not self.writable
        self._sets_memory = settings.sets_memory
        connection = self._retry_while_busy(lambda: self._open(settings.file_format))
        try:
            settings.apply(connection)
        except BaseException:
            connection.close()  # or the file would stay locked for as long as the error is kept
            raise
        return connection

    def _open(self, file_format: str) -> duckdb.DuckDBPyConnection:
        try:
            with _OPENING:
                if not (self.read_only or self.path.exists()):
                    duckdb.connect(self.path, config={"storage_compatibility_version": file_format}).close()
                return duckdb.connect(self.path, read_only=self.read_only)
        except duckdb.ConnectionException:
            if not self.read_only or self.writable:
                raise
            self.read_only = False  # this process already has the file open for writing
            return self._open(file_format)
        except duckdb.IOException as error:
            if "Could not set lock" not in str(error):
                raise
            process = re.search(r"held in (.*?\(PID \d+\))", str(error))
            raise _BusyError(process[1] if process else "another process") from None

    def _retry_while_busy(self, attempt: Callable[[], T]) -> T:
        deadline = time.monotonic() + self.lock_wait
        self.holder = None
        while True:
            try:
                return attempt()
            except _BusyError as holder:
                if time.monotonic() > deadline:
                    raise errors.LockTimeoutError(f"{self.name}: {holder} keeps {self.path} locked.") from None
                if self.holder is None:
                    self.waits_for(f"{holder} to unlock {self.path}")
            self.run.sleep(0.1)

    @property
    def usual_memory(self) -> int:
        return self.default_memory * self.run.memory_factor

    def limit_memory(self, size: int) -> None:
        """Set DuckDB's memory limit, unless the connection's settings have one."""
        if self._sets_memory or size == self._memory:
            return
        with self.errors("SET"):
            if size < self.usual_memory:  # otherwise the allocator holds on to as much freed memory again
                for name in ("allocator_flush_threshold", "allocator_bulk_deallocation_flush_threshold"):
                    self.driver.execute(f"SET {name} = '{size // 16:d}B'")
            self.driver.execute(f"SET memory_limit = '{size:d}B'")
        self._memory = size

    def close(self) -> None:
        super().close()
        self._release()

    def cancel(self) -> None:
        self.driver.interrupt()

    def _explain(self, error: duckdb.Error, sql: str) -> errors.IncloadError:
        message = str(error).partition("\n")[0]
        if "read-only" in message or "Permission denied" in message:
            return errors.PrivilegeError(f"{message}. It needs write access to {self.path}.")
        # A failed commit reports these two errors under other classes, and DuckDB 1 puts them on a later line.
        if _FULL_DISK.search(str(error)):
            return errors.TransientError(f"the disk is full. Free some space for {self.path}. {message}")
        if _OUT_OF_MEMORY.search(str(error)):
            kind = errors.PermanentError if self._sets_memory else errors.OutOfMemoryError
            return kind(f"{message}. {self.memory_advice}")
        if isinstance(error, duckdb.OperationalError | duckdb.InterruptException) and "not a valid" not in message:
            return errors.TransientError(message)
        bad_data = isinstance(error, duckdb.DataError | duckdb.IntegrityError)
        return errors.data_error(message) if bad_data else errors.PermanentError(message)

    def cursor(self, statement: Statement) -> Any:
        """Run the statement on the connection itself.

        The driver's ``cursor()`` would open another connection, outside the transaction.
        """
        sql, parameters = self.compile(statement)
        self.log(sql)
        with self.errors(sql):
            return self.driver.execute(sql, parameters)

    def arrow_result(self, sql: str, parameters: Any) -> Any:
        """A query's result, to be fetched as Arrow. Each version of DuckDB streams it through only one method.

        Given parameters, DuckDB 1's ``sql`` fetches every row while it holds the GIL. That deadlocks with the threads
        that read a lake's files through Python. DuckDB 2's ``execute`` makes a copy of the rows.
        """
        if SINCE_2:
            return self.driver.sql(sql, params=parameters)
        return self.driver.execute(sql, parameters)

    def batches(self, sql: str, parameters: Any = None) -> Iterator[pa.RecordBatch]:
        """Stream a query's result. Batches are small once wide rows have changed the memory limit."""
        rows = sizes.VECTOR_ROWS if self._memory in (None, self.default_memory) else _FEW_ROWS
        self.log(sql)
        with self.errors(sql):
            reader = self.arrow_result(sql, parameters).to_arrow_reader(rows)
            try:
                yield from reader
            except (OSError, pa.ArrowException) as error:
                kind = _STREAM_ERRORS.get(str(error).partition(":")[0], duckdb.DataError)
                raise kind(str(error)) from None

    def _adapt(self, value: Any) -> Any:
        return datetime.fromisoformat(value.isoformat()) if isinstance(value, datetime) else value

    def execute(self, statement: Statement) -> int:
        if isinstance(statement, sa.Update) and (replaced := updates.by_replacing(self, statement)) is not None:
            return replaced
        written = self.scalar(statement)
        return written if isinstance(written, int) else 0

    def database_id(self) -> str:
        return self.path.resolve().as_uri()

    def begin_write(self, table: TableName) -> None:
        self.rollback()
        self._retry_while_busy(self._acquire)
        self.begin("BEGIN")

    def _acquire(self) -> None:
        if not _WRITERS[self.path].acquire(timeout=0.25):
            raise _BusyError("another thread of this process")
        self._writing = True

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
