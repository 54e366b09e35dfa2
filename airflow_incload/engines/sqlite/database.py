"""The SQLite engine."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from urllib.parse import quote, urlencode

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.dialects.sqlite.base import SQLiteDialect

from airflow_incload.core import errors
from airflow_incload.core.batch import Chunks
from airflow_incload.core.fit import Misfits
from airflow_incload.core.schema import MOMENTS, NUMBERS, Column, ColumnType, Kind, Schema, TableName
from airflow_incload.engines import statements
from airflow_incload.engines.address import database_file
from airflow_incload.engines.database import SCRATCH_PREFIX, Database, Statement
from airflow_incload.engines.sqlite import types
from airflow_incload.engines.statements import Expr, Query, Sql, Table, bind

_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
_TRANSIENT = (*_BUSY, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL, sqlite3.SQLITE_INTERRUPT)
_LOCK_WAIT_SECONDS = 600
# Text from the first of these up to the second starts with a year.
_YEARS = ("0001-", ":")


class _BusyError(errors.TransientError):
    pass


class SQLite(Database):
    name = "SQLite"
    driver_error = sqlite3.Error
    dialect = SQLiteDialect(paramstyle="qmark")
    times_are_text = True
    loads_directly = False  # a large write locks out readers, and the source may be one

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
        if is_new:  # only an empty file can be told to give space back without a rewrite
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        return connection

    def _stream(self, query: Query) -> Any:
        self._streams.append(cursor := self._cursor(query))
        return cursor

    def close(self) -> None:
        for cursor in self._streams:  # an unfinished one would keep its lock, even past the connection
            cursor.close()
        self.connection.rollback()
        super().close()

    def cancel(self) -> None:
        self.connection.interrupt()

    def _explain(self, error: sqlite3.Error, sql: str) -> errors.IncloadError:
        code, message = getattr(error, "sqlite_errorcode", 0) & 0xFF, str(error)[:300]
        if code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM, sqlite3.SQLITE_CANTOPEN):
            return errors.PrivilegeError(f"{message}. It needs write access to {self.path} and its folder.")
        if code in _TRANSIENT:
            return (_BusyError if code in _BUSY else errors.TransientError)(message)
        return (
            errors.DataError(message) if isinstance(error, sqlite3.IntegrityError) else errors.PermanentError(message)
        )

    def _cursor(self, statement: Statement) -> Any:
        for _ in range(_LOCK_WAIT_SECONDS * 4):
            try:
                return super()._cursor(statement)
            except _BusyError:
                self.run.check()
        raise errors.TransientError(f"SQLite: {self.path} stayed locked for {_LOCK_WAIT_SECONDS} s.")

    def _adapt(self, value: Any) -> Any:
        if isinstance(value, datetime):
            return value.isoformat(" ", "microseconds")
        return str(value) if isinstance(value, date | time | Decimal) else value

    def begin_write(self, table: TableName) -> None:
        self._begin("BEGIN IMMEDIATE")

    def _end(self, sql: str) -> None:
        self.in_transaction &= self.connection.in_transaction  # some errors roll back by themselves
        super()._end(sql)

    def resolve(self, name: TableName) -> TableName:
        if name.schema not in (None, "main"):
            raise errors.ConfigError(f"SQLite has no schema {name.schema}. For a dot in a name, set schema='main'.")
        stored = self.scalar(Sql("SELECT name FROM sqlite_master WHERE name = ", bind(name.name), " COLLATE NOCASE"))
        return TableName(stored or name.name)

    def describe(self, name: TableName) -> Schema | None:
        about = Sql('SELECT name, type, "notnull", pk, hidden FROM pragma_table_xinfo(', bind(name.name), ")")
        rows = [row for row in self.rows(about) if row[4] != 1]
        columns = tuple(Column(row[0], types.parse(row[1]), not row[2], row[4] > 1) for row in rows)
        key = tuple(row[0] for row in sorted(rows, key=lambda row: row[3]) if row[3])
        return Schema(columns, key) if rows else None

    def describe_source(self, name: TableName) -> Schema | None:
        schema = self.describe(name)
        table = statements.table(name)
        return schema and replace(schema, columns=tuple(self._observed(table, each) for each in schema.columns))

    def _observed(self, table: Table, column: Column) -> Column:
        if not column.type.inferred:
            return column
        name = self.quote(column.name)
        first = Sql(f"SELECT typeof({name}) AS class FROM ", table, f" WHERE {name} IS NOT NULL LIMIT 1000")
        classes = {row[0] for row in self.rows(Sql("SELECT DISTINCT class FROM (", first, ")"))}
        return replace(column, type=types.observed(column.type, classes))

    def describe_query(self, query: Sql) -> list[Column]:
        """Only a view tells the declared types, and a view takes no parameters."""
        view = f"{SCRATCH_PREFIX}query"
        text = query.compile(dialect=self.dialect, compile_kwargs={"literal_binds": True})
        self.execute(f"CREATE TEMPORARY VIEW {view} AS {text}")
        try:
            # An expression is listed with its affinity, or as BLOB if it has none.
            schema = self.describe(TableName(view)) or Schema(())
            loose = types.parse("")
            columns = [replace(c, type=loose) if c.type.native == "BLOB" else c for c in schema.columns]
            return [self._observed(statements.table(TableName(view)), column) for column in columns]
        finally:
            self.execute(f"DROP VIEW {view}")

    def store_type(self, type_: ColumnType, index_width: int = 0) -> ColumnType:
        return types.store(type_)

    def literals(self, type_: ColumnType) -> Sequence[str]:
        return ("infinity", "-infinity") if type_.kind in MOMENTS else ("NaN",) * (type_.kind is Kind.DECIMAL)

    def misfits(self, array: pa.Array, type_: ColumnType) -> Misfits:
        return types.misfits(array, type_)

    def widen_column(self, table: Table, column: Column) -> None:
        """SQLite cannot change a type, so a new column takes the old one's values and name."""
        old, new = self.quote(column.name), self.quote(f"{SCRATCH_PREFIX}wider")
        about = Sql(
            'SELECT "notnull", dflt_value FROM pragma_table_info(',
            bind(table.name),
            ") WHERE name = ",
            bind(column.name),
        )
        [(required, default)] = self.rows(about)
        if required and default is None:
            raise errors.SchemaError(
                f"{table.name}.{column.name} must be widened to {column.type}, and SQLite cannot keep its NOT NULL "
                "while doing so. Make the table anew with that type; nothing was loaded."
            )
        rules = f"{' NOT NULL' * required}{'' if default is None else f' DEFAULT {default}'}"
        self.execute(Sql("ALTER TABLE ", table, f" ADD {new} {column.type.native}{rules}"))
        self.execute(Sql("UPDATE ", table, f" SET {new} = {old}"))
        self.execute(Sql("ALTER TABLE ", table, f" DROP {old}"))
        self.execute(Sql("ALTER TABLE ", table, f" RENAME {new} TO {old}"))

    def _array(self, values: Sequence[Any], type_: ColumnType) -> pa.Array:
        return types.from_cells(values, type_)

    def write(self, table: Table, columns: Sequence[Column], chunks: Chunks) -> int:
        names, marks = self.quote(*(each.name for each in columns)), ", ".join("?" * len(columns))
        sql, written = f"INSERT INTO {self.quote(table.name)} ({names}) VALUES ({marks})", 0
        for chunk in chunks:
            cells = [types.to_cells(array, each.type) for array, each in zip(chunk.columns, columns, strict=True)]
            with self.errors(sql):
                written += self.connection.executemany(sql, zip(*cells, strict=True)).rowcount
        return written

    def insert_from(self, table: Table, names: Sequence[str], query: Any) -> int:
        # ABORT overrides a table's own ON CONFLICT REPLACE, which would delete other rows unseen.
        return self.execute(Sql("INSERT OR ABORT INTO ", table, f" ({self.quote(*names)}) ", query))

    def exact(self, value: Expr, type_: ColumnType) -> Expr:
        if type_.kind is Kind.DECIMAL and "TEXT" in type_.native.upper():
            return sa.func.incload_digits(value)
        return Sql("(", value, " COLLATE BINARY)") if type_.kind is Kind.TEXT else value

    def grouped(self, value: Expr, type_: ColumnType) -> Expr:
        is_time = type_.kind in MOMENTS and (type_.scale or 0) <= 6
        return sa.func.coalesce(sa.func.incload_instant(value), value) if is_time else self.exact(value, type_)

    def among(self, value: Expr, others: Expr, type_: ColumnType) -> Expr:
        if type_.kind not in MOMENTS:
            return super().among(value, others, type_)
        dated = sa.select(sa.func.min(others)).where(others >= _YEARS[0]).scalar_subquery()
        recent = value >= sa.func.coalesce(sa.func.date(sa.func.substr(dated, 1, 10), "-2 days"), _YEARS[0])
        normalised = sa.and_(recent, sa.func.incload_instant(value).in_(sa.select(sa.func.incload_instant(others))))
        return sa.or_(super().among(value, others, type_), normalised)

    def cursor_kind(self, relation: sa.FromClause, column: Column) -> Kind:
        """Times are kept as text or as numbers, under any declared type."""
        kind, value = column.type.kind, relation.c[column.name]
        if kind not in MOMENTS and kind is not Kind.TEXT:
            return kind
        dated = sa.select(value).where(value >= _YEARS[0], value < _YEARS[1]).order_by(value.desc()).limit(1)
        if types.instant(self.scalar(dated)):
            return Kind.TIMESTAMP if kind is Kind.TEXT else kind
        if kind is Kind.TEXT or (some := self.scalar(sa.select(sa.func.max(value)))) in (None, ""):
            return kind
        if isinstance(some, str):
            raise errors.ConfigError(
                f"{column.name} holds times such as {some!r}, which SQLite cannot order. "
                "Turn them into the form 2026-03-01 10:00:00 in a query."
            )
        return Kind.INTEGER if isinstance(some, int) else Kind.FLOAT

    def ordered(self, value: Expr, type_: ColumnType, kind: Kind) -> Expr:
        if kind in NUMBERS and "TEXT" in type_.native.upper():
            return sa.cast(value, sa.Numeric)
        return sa.func.incload_instant(value) if kind in MOMENTS else value

    def at_least(self, value: Expr, kind: Kind, bound: Any) -> Expr:
        if kind not in MOMENTS:
            return self._comparable(value, bound) >= bind(bound)
        # The day lets an index serve. The instant decides.
        return sa.and_(value >= _day(bound, -1), sa.func.incload_instant(value) >= types.instant(str(bound)))

    def below(self, value: Expr, kind: Kind, bound: Any) -> Expr:
        if kind not in MOMENTS:
            return self._comparable(value, bound) < bind(bound)
        return sa.and_(value < _day(bound, 2), sa.func.incload_instant(value) < types.instant(str(bound)))

    def _comparable(self, value: Expr, bound: Any) -> Expr:
        return sa.cast(value, sa.Numeric) if isinstance(bound, Decimal) else value  # it may be kept as text

    def null_cursor(self, value: Expr, column: Column, kind: Kind) -> Expr:
        if kind in MOMENTS:
            return sa.or_(value.is_(None), value < _YEARS[0], value >= _YEARS[1])
        return sa.or_(value.is_(None), value >= "") if column.type.kind is Kind.INTEGER else value.is_(None)

    def top(self, query: Query, value: Expr, type_: ColumnType, kind: Kind) -> Query:
        if kind in MOMENTS:  # only the last days need the slow, exact order
            dated = query.with_only_columns(value).where(value < _YEARS[1])
            if last := types.instant(self.scalar(dated.order_by(value.desc()).limit(1))):
                query = query.where(value >= _day(datetime.fromisoformat(last), -2))
        return super().top(query, value, type_, kind)

    def as_text(self, value: Expr, type_: ColumnType) -> Expr:
        is_time = type_.kind in (Kind.TIMESTAMP, Kind.TIMESTAMPTZ) and (type_.scale or 0) <= 6
        return sa.func.incload_spelling(sa.func.coalesce(sa.func.incload_instant(value), value) if is_time else value)

    def hash(self, text: Expr) -> Expr:
        return sa.func.incload_hash(text)

    def delete_some(self, table: Table, column: Expr, condition: Expr, limit: int) -> int:
        without_rowid = self.scalar(Sql("SELECT wr FROM pragma_table_list(", bind(table.name), ")"))
        schema = self.describe(TableName(table.name))
        key = self.quote(*schema.key) if schema and without_rowid else "_rowid_"
        some = sa.select(Sql(key)).select_from(table).where(condition).limit(limit).correlate(None)
        return self.execute(sa.delete(table).where(Sql(f"({key}) IN (", some, ")")))

    def size(self, table: Table) -> int:
        """Of the whole file, since its tables share their free pages."""
        return int(self.scalar("PRAGMA page_count") * self.scalar("PRAGMA page_size"))

    def compact(self, table: Table, full: bool) -> str:
        if full or self.scalar("PRAGMA journal_mode") == "wal":
            self.execute("VACUUM")
            self.rows("PRAGMA wal_checkpoint(PASSIVE)")
            return "VACUUM"
        if self.scalar("PRAGMA auto_vacuum") != 2:
            self.execute(Sql("ANALYZE ", table))
            return "ANALYZE only (VACUUM would block this file's readers; full=True allows it)"
        while self.scalar("PRAGMA freelist_count"):
            with self.errors("VACUUM"):  # execute() would step it once, and free one page
                self.connection.executescript("PRAGMA incremental_vacuum(1000)")
        return "PRAGMA incremental_vacuum"


def _day(moment: date, days: int) -> str:
    try:
        return str(moment + timedelta(days))[:10]
    except OverflowError:
        return _YEARS[days > 0]
