"""The DuckDB engine. Its SQL is close enough to PostgreSQL's to be compiled as that."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.base import PGDialect

from airflow_incload.core import errors
from airflow_incload.core.batch import Chunks
from airflow_incload.core.schema import MOMENTS, Column, ColumnType, Kind, Schema, TableName
from airflow_incload.core.values import as_text, chunk_of, natural
from airflow_incload.engines import statements
from airflow_incload.engines.address import database_file
from airflow_incload.engines.database import Database, Statement
from airflow_incload.engines.duckdb import types
from airflow_incload.engines.statements import Expr, Query, Sql, Table, bind

_LOCK_WAIT_SECONDS = 600
_MEMORY_LIMIT = "1GB"  # beyond it DuckDB works on disk; its own default is most of the machine
_NATIVE_IN_ARROW = (Kind.BOOLEAN, Kind.INTEGER, Kind.FLOAT, Kind.BINARY)
# The file's lock keeps other processes out. These keep this process's threads in line.
_WRITERS: defaultdict[Path, threading.Lock] = defaultdict(threading.Lock)


class DuckDB(Database):
    name = "DuckDB"
    driver_error = duckdb.Error
    dialect = PGDialect(paramstyle="qmark")
    _writing = False

    def _connect(self) -> duckdb.DuckDBPyConnection:
        self.path = database_file(self.endpoint.url, must_exist=not self.writable)
        settings = dict(self.endpoint.url.query)
        read_only = str(settings.pop("read_only", "")).lower() == "true" or not self.writable
        connection = self._open(read_only)
        for name, value in {"memory_limit": _MEMORY_LIMIT, **settings, "TimeZone": "UTC"}.items():
            connection.execute(f"SET {self.quote(name)} = ?", [value])
        connection.execute("SET enable_progress_bar = false")
        return connection

    def _open(self, read_only: bool) -> duckdb.DuckDBPyConnection:
        for _ in range(_LOCK_WAIT_SECONDS * 4):
            try:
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
        self.connection.interrupt()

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

    def _cursor(self, statement: Statement) -> Any:
        """``cursor()`` would open another connection, outside the transaction."""
        sql, parameters = self.compile(statement)
        with self.errors(sql):
            return self.connection.execute(sql, parameters)

    def _adapt(self, value: Any) -> Any:
        return datetime.fromisoformat(value.isoformat()) if isinstance(value, datetime) else value

    def execute(self, statement: Statement) -> int:
        written = self.scalar(statement)
        return written if isinstance(written, int) else 0

    def begin_write(self, table: TableName) -> None:
        self.rollback()
        while not _WRITERS[self.path].acquire(timeout=0.25):
            self.run.check()
        self._writing = True
        self._begin("BEGIN")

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

    def _find(self, name: TableName) -> list[Any]:
        listed = "SELECT table_name, table_schema FROM information_schema.tables WHERE table_catalog = current_catalog"
        wanted = (bind(name.schema or "main"), ") AND lower(table_name) = lower(", bind(name.name), ")")
        return self.rows(Sql(listed, " AND lower(table_schema) = lower(", *wanted))

    def resolve(self, name: TableName) -> TableName:
        return next((TableName(*row) for row in self._find(name)), TableName(name.name, name.schema or "main"))

    def describe(self, name: TableName) -> Schema | None:
        if not self._find(name):
            return None
        rows = self.rows(Sql("DESCRIBE ", statements.table(name)))
        columns = tuple(Column(row[0], types.parse(row[1]), row[2] == "YES") for row in rows)
        return Schema(columns, tuple(row[0] for row in rows if row[3] == "PRI"))

    def describe_query(self, query: Sql) -> list[Column]:
        return [Column(row[0], types.parse(row[1])) for row in self.rows(Sql("DESCRIBE ", query))]

    def store_type(self, type_: ColumnType, index_width: int = 0) -> ColumnType:
        return types.store(type_)

    def literals(self, type_: ColumnType) -> Sequence[str]:
        return ("infinity", "-infinity") * (type_.kind in MOMENTS)

    def add_index(self, table: Table, names: Sequence[str]) -> None:
        """Joins and ranges do not use DuckDB's indexes, which would only stand in the way of ALTER."""

    def _readable(self, value: Expr, type_: ColumnType) -> Expr:
        """Arrow would get an infinite date as an ordinary, far one."""
        native = type_.kind in _NATIVE_IN_ARROW or (type_.native.startswith("DECIMAL(") and type_.kind is Kind.DECIMAL)
        return value if native else sa.cast(value, sa.Text)

    def read(self, query: Query, columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
        sql, parameters = self.compile(self._for_reading(query, columns))
        with self.errors(sql):
            reader = self.connection.sql(sql, params=parameters).to_arrow_reader(8192)
        while True:
            try:
                chunk = reader.read_next_batch()
            except StopIteration:
                return
            except (OSError, pa.ArrowException) as error:  # DuckDB's errors, as Arrow passes them on
                self.run.check()
                raise errors.DataError(f"DuckDB: {error}") from None
            yield chunk_of(columns, [natural(a, c.type) for a, c in zip(chunk.columns, columns, strict=True)])

    def write(self, table: Table, columns: Sequence[Column], chunks: Chunks) -> int:
        written = 0
        for chunk in chunks:
            arrays = [as_text(array) if pa.types.is_decimal256(array.type) else array for array in chunk.columns]
            self.connection.register("_incload_chunk", pa.table(arrays, [f"c{n}" for n in range(len(arrays))]))
            written += self.insert_from(table, [each.name for each in columns], Sql("FROM _incload_chunk"))
            self.connection.unregister("_incload_chunk")
        return written

    def exact(self, value: Expr, type_: ColumnType) -> Expr:
        loose = type_.kind in (Kind.TEXT, Kind.JSON, Kind.OTHER)
        return Sql("encode(", sa.cast(value, sa.Text), ")") if loose else value

    def null_cursor(self, value: Expr, column: Column, kind: Kind) -> Expr:
        """The year 1 is beyond a timestamp in nanoseconds."""
        return sa.or_(value.is_(None), value == Sql("'-infinity'")) if kind in MOMENTS else value.is_(None)

    def as_text(self, value: Expr, type_: ColumnType) -> Expr:
        return sa.func.hex(value) if type_.kind is Kind.BINARY else super().as_text(value, type_)

    def hash(self, text: Expr) -> Expr:
        return Sql("('0x' || substr(md5(", text, "), 1, 10))::bigint")

    def delete_some(self, table: Table, column: Expr, condition: Expr, limit: int) -> int:
        some = sa.select(Sql("rowid")).select_from(table).where(condition).limit(limit).correlate(None)
        return self.execute(sa.delete(table).where(Sql("rowid IN (", some, ")"), condition))

    def size(self, table: Table) -> int:
        """The blocks in use in the whole file. DuckDB reuses free ones, but seldom shrinks the file."""
        used = "SELECT used_blocks * block_size FROM pragma_database_size() WHERE database_name = current_database()"
        return int(self.scalar(used))

    def compact(self, table: Table, full: bool) -> str:
        """A checkpoint merges only row groups that have lost many rows."""
        if full:
            self.begin_write(TableName(table.name))
            self.execute(Sql("CREATE TEMPORARY TABLE _incload_copy AS FROM ", table))
            self.execute(sa.delete(table))
            self.execute(Sql("INSERT INTO ", table, " FROM _incload_copy"))
            self.commit()
        self.execute("CHECKPOINT")
        return "rewrite and CHECKPOINT" if full else "CHECKPOINT"
