"""One connection to a database, and the verbs that sources and load modes are written in."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.sql.expression import ClauseElement

from airflow_incload.core import cursor as cursors
from airflow_incload.core.batch import CHUNK_BYTES, Chunks
from airflow_incload.core.errors import DataError, IncloadError, PermanentError, RefusedError
from airflow_incload.core.fit import Misfits
from airflow_incload.core.ports import Endpoint
from airflow_incload.core.run import Run, new_id
from airflow_incload.core.schema import MOMENTS, NUMBERS, Column, ColumnType, Kind, Schema, TableName
from airflow_incload.core.values import chunk_of, from_python, to_python
from airflow_incload.core.watermark import digest
from airflow_incload.engines import statements
from airflow_incload.engines.address import secrets_in
from airflow_incload.engines.fence import Fence, RowVersions, Scan
from airflow_incload.engines.statements import Expr, Query, Sql, Table, bind

Statement = ClauseElement | str
SCRATCH_PREFIX = "_incload_tmp_"
GIVE_WAY_SECONDS = 2


@dataclass(frozen=True)
class QueryRows:
    """Chunks that are still a query, so that a target of the same engine may take them undecoded."""

    db: Database
    query: Query
    columns: Sequence[Column]
    last: bool = True
    """The snapshot ends with these rows."""

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        chunks = self.db.read(self.query, self.columns)
        while True:
            with self.db.reading:
                if (chunk := next(chunks, None)) is None:
                    return self.done()
            yield chunk

    def done(self) -> None:
        if self.last:  # the snapshot may hold a lock that the load is about to need
            self.db.rollback()


class Database(ABC):
    """Outside ``begin_read`` and ``begin_write``, each statement stands alone."""

    name: ClassVar[str]
    driver_error: ClassVar[type[Exception]]
    dialect: sa.Dialect
    keys_after_load: ClassVar[bool] = False
    """A key can be added to a filled table in the same transaction, which is faster."""
    commits_on_ddl: ClassVar[bool] = False
    loads_directly: ClassVar[bool] = True
    """Rows may stream into a new table while the source is being read."""
    has_locks: ClassVar[bool] = True
    has_checksums: ClassVar[bool] = True
    times_are_text: ClassVar[bool] = False
    longest_name: ClassVar[int | None] = None
    scratch_suffix: ClassVar[str] = ""

    def __init__(self, endpoint: Endpoint, run: Run, writable: bool) -> None:
        self.endpoint, self.run, self.writable = endpoint, run, writable
        self.in_transaction = False
        self.reading = threading.Lock()
        """Held while a thread reads ahead. The connection must not be closed under it."""
        with self.errors("connect"):
            self.connection = self._connect()

    # Connection and statements

    @abstractmethod
    def _connect(self) -> Any: ...

    @abstractmethod
    def cancel(self) -> None:
        """Stop the running statement. Called from another thread."""

    @abstractmethod
    def _explain(self, error: Any, sql: str) -> IncloadError:
        """A driver's error as one of ours, of the class that says whether a retry may help."""

    def close(self) -> None:
        self.connection.close()

    @contextmanager
    def errors(self, sql: str) -> Iterator[None]:
        self.run.check()
        try:
            yield
        except self.driver_error as error:
            self.run.check()
            ours = self._explain(error, sql)
            message = f"{self.name}: {ours}"
            if sql == "connect":  # a driver may quote the settings that it could not use
                for secret in secrets_in(self.endpoint.url.render_as_string(hide_password=False)):
                    message = message.replace(secret, "***")
            raise type(ours)(message) from None

    def compile(self, statement: Statement) -> tuple[str, Any]:
        statement = Sql(statement) if isinstance(statement, str) else statement
        state = statement.compile(dialect=self.dialect).construct_expanded_state()  # type: ignore[attr-defined]
        return state.statement, [self._adapt(value) for value in state.positional_parameters]

    def _adapt(self, value: Any) -> Any:
        return value

    def _cursor(self, statement: Statement) -> Any:
        sql, parameters = self.compile(statement)
        with self.errors(sql):
            cursor = self.connection.cursor()
            cursor.execute(sql, parameters)
        return cursor

    def execute(self, statement: Statement) -> int:
        """Returns how many rows it wrote."""
        return int(self._cursor(statement).rowcount)

    def rows(self, statement: Statement) -> list[Any]:
        """A small result, as the driver gives it."""
        with self.errors("SELECT"):
            return list(self._cursor(statement).fetchall())

    def scalar(self, statement: Statement) -> Any:
        return next((row[0] for row in self.rows(statement)), None)

    def exists(self, relation: sa.FromClause, *conditions: Expr) -> bool:
        return bool(self.rows(sa.select(Sql("1")).select_from(relation).where(*conditions).limit(1)))

    # Transactions

    def begin_read(self) -> None:
        """Start a snapshot."""
        self._begin("BEGIN")

    def begin_write(self, table: TableName) -> None:
        """Start a transaction, once no other of ours is writing to the table."""
        self._begin("BEGIN")
        self.lock(str(table))

    def lock(self, name: str) -> None:  # noqa: B027
        """Wait for a lock that lasts as long as the transaction, where transactions can overlap."""

    def give_way(self) -> None:  # noqa: B027
        """Make this snapshot fail after ``GIVE_WAY_SECONDS`` of waiting for a table, rather than wait on.

        A second session needs this while our first holds the table: it would queue behind an ALTER TABLE that
        waits for the first, and the server does not see that as a deadlock.
        """

    def _begin(self, sql: str) -> None:
        self.rollback()
        self.execute(sql)
        self.in_transaction = True

    def commit(self) -> None:
        self._end("COMMIT")

    def rollback(self) -> None:
        self._end("ROLLBACK")

    def _end(self, sql: str) -> None:
        if self.in_transaction:
            self.in_transaction = False
            self.execute(sql)

    # Catalog

    def resolve(self, name: TableName) -> TableName:
        """The name with its schema, spelt as the database spells it."""
        return name

    @abstractmethod
    def describe(self, name: TableName) -> Schema | None: ...

    @abstractmethod
    def describe_query(self, query: Sql) -> list[Column]: ...

    def has_table(self, name: TableName) -> bool:
        return self.describe(name) is not None

    def describe_source(self, name: TableName) -> Schema | None:
        return self.describe(name)

    def check_target(self, name: TableName) -> None:  # noqa: B027
        """Refuse an existing table that cannot be loaded atomically."""

    def is_same(self, other: Database) -> bool:
        """Whether the other connection's queries would give the same rows on this one."""
        return type(self) is type(other) and self.endpoint.url == other.endpoint.url

    def fingerprint(self) -> str:
        """Tells this database from another of the same name, whatever host name leads to it."""
        return ""

    def now(self) -> datetime:
        return cursors.now()

    # Types and tables

    @abstractmethod
    def store_type(self, type_: ColumnType, index_width: int = 0) -> ColumnType:
        """The type that holds values of ``type_`` here."""

    def within_row_limit(self, columns: Sequence[Column], indexed: Collection[str | None]) -> Sequence[Column]:
        """A new table's columns, with roomier types if the engine would refuse a row of these."""
        return columns

    def admit(self, columns: Sequence[Column]) -> None:  # noqa: B027
        """Before the transaction, create the enums that these source columns use, or add their labels."""

    def literals(self, type_: ColumnType) -> Sequence[str]:
        return ()

    def misfits(self, array: pa.Array, type_: ColumnType) -> Misfits:
        yield from ()

    def quote(self, *names: str) -> str:
        return ", ".join('"{}"'.format(name.replace('"', '""')) for name in names)

    def declare(self, column: Column) -> str:
        if self.longest_name and len(column.name.encode()) > self.longest_name:
            raise PermanentError(
                f"{self.name} would cut the name {column.name} to {self.longest_name} bytes. "
                "Give the column a shorter name in the query."
            )
        return f"{self.quote(column.name)} {column.type.native}{'' if column.nullable else ' NOT NULL'}"

    def create_table(self, table: Table, columns: Sequence[Column], key: Sequence[str] = ()) -> None:
        parts = [*map(self.declare, columns), *([f"PRIMARY KEY ({self.quote(*key)})"] if key else [])]
        self.execute(Sql("CREATE TABLE ", table, f" ({', '.join(parts)})"))

    def scratch(self, columns: Sequence[Column]) -> Table:
        """An empty table that only this connection sees."""
        table = statements.table(TableName(SCRATCH_PREFIX + new_id()[:12]), [each.name for each in columns])
        parts = ", ".join(self.declare(Column(each.name, each.type)) for each in columns)
        self.execute(Sql("CREATE TEMPORARY TABLE ", table, f" ({parts}){self.scratch_suffix}"))
        return table

    def add_key(self, table: Table, key: Sequence[str]) -> None:
        self.execute(Sql("ALTER TABLE ", table, f" ADD PRIMARY KEY ({self.quote(*key)})"))

    def add_index(self, table: Table, names: Sequence[str]) -> None:
        index = self.quote(f"_incload_{digest(table.name, names)}")
        self.execute(Sql(f"CREATE INDEX {index} ON ", table, f" ({self._indexed(table, names)})"))

    def _indexed(self, table: Table, names: Sequence[str]) -> str:
        return self.quote(*names)

    def expect_joins(self, table: Table, keys: Sequence[str]) -> None:  # noqa: B027
        """Rows are about to be matched with the table's by these columns, which may have no index."""

    def add_column(self, table: Table, column: Column) -> None:
        self.execute(Sql("ALTER TABLE ", table, f" ADD {self.declare(column)}"))

    def widen_column(self, table: Table, column: Column) -> None:
        self.execute(Sql("ALTER TABLE ", table, f" ALTER {self.quote(column.name)} TYPE {column.type.native}"))

    # Rows in bulk

    def _readable(self, value: Expr, type_: ColumnType) -> Expr:
        """The value in a form that reaches the client unchanged."""
        return value

    def _for_reading(self, query: Query, columns: Sequence[Column]) -> Query:
        pairs = enumerate(zip(query.selected_columns, columns, strict=True))
        readable = [self._readable(value, each.type).label(f"_incload_{n}") for n, (value, each) in pairs]
        return query.with_only_columns(*readable, maintain_column_froms=True)

    def _stream(self, query: Query) -> Any:
        """A cursor that fetches rows as they are asked for."""
        return self._cursor(query)

    def _array(self, values: Sequence[Any], type_: ColumnType) -> pa.Array:
        return from_python(values, type_)

    def read(self, query: Query, columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
        """Stream a query whose selected values are those of ``columns``."""
        cursor, size = self._stream(self._for_reading(query, columns)), 16
        while True:
            with self.errors("SELECT"):
                rows = cursor.fetchmany(size)
            if not rows:
                return
            arrays = []
            for column, values in zip(columns, zip(*rows, strict=True), strict=True):
                try:
                    arrays.append(self._array(values, column.type))
                except TypeError as error:
                    raise DataError(f"Cannot read {column.name}: {error}. Cast it in the query.") from None
            yield (chunk := chunk_of(columns, arrays))
            size = max(1, min(size * 8, 20_000, size * CHUNK_BYTES // (chunk.nbytes + 1)))

    def records(self, query: Query, columns: Sequence[Column]) -> list[dict[str, Any]]:
        """A small result, with values that are typed alike on every engine."""
        chunks = self.read(query, columns)
        rows = (row for chunk in chunks for row in zip(*map(to_python, chunk.columns), strict=True))
        return [dict(zip((column.name for column in columns), row, strict=True)) for row in rows]

    @abstractmethod
    def write(self, table: Table, columns: Sequence[Column], chunks: Chunks) -> int:
        """Add rows that ``core.fit`` has passed. Returns how many the database took."""

    def pipe(self, rows: QueryRows, table: Table, columns: Sequence[Column]) -> int | None:
        """Move rows between equal types without decoding them, or return None if there is no such way."""
        return None

    def insert_from(self, table: Table, names: Sequence[str], query: ClauseElement) -> int:
        return self.execute(Sql("INSERT INTO ", table, f" ({self.quote(*names)}) ", query))

    # Comparisons

    def exact(self, value: Expr, type_: ColumnType) -> Expr:
        """The value in a form that equals only itself, whatever the column's collation."""
        return value

    def grouped(self, value: Expr, type_: ColumnType) -> Expr:
        """Like ``exact``, for PARTITION BY and GROUP BY."""
        return self.exact(value, type_)

    def differs(self, left: Expr, right: Expr, type_: ColumnType) -> Expr:
        return self.exact(left, type_).is_distinct_from(self.exact(right, type_))

    def among(self, value: Expr, others: Expr, type_: ColumnType) -> Expr:
        """Whether the value is one of those in another table's column."""
        return value.in_(sa.select(others))

    def cursor_kind(self, relation: sa.FromClause, column: Column) -> Kind:
        return column.type.kind

    def ordered(self, value: Expr, type_: ColumnType, kind: Kind) -> Expr:
        """A stored value in a form that sorts as a cursor of ``kind`` does."""
        return sa.cast(value, sa.Double) if kind in NUMBERS and type_.kind is Kind.TEXT else value

    def at_least(self, value: Expr, kind: Kind, bound: Any) -> Expr:
        return value >= bind(bound)

    def below(self, value: Expr, kind: Kind, bound: Any) -> Expr:
        return value < bind(bound)

    def null_cursor(self, value: Expr, column: Column, kind: Kind) -> Expr:
        """Rows whose cursor says nothing: NULL, a zero date, minus infinity."""
        zero = [self.below(value, kind, datetime.min.date())] if kind in MOMENTS else []
        return sa.or_(sa.false(), *([value.is_(None)] if column.nullable else []), *zero)

    def top(self, query: Query, value: Expr, type_: ColumnType, kind: Kind) -> Query:
        """The query's row with the highest ``value``."""
        return query.where(value.is_not(None)).order_by(self.ordered(value, type_, kind).desc()).limit(1)

    # Checksums

    def as_text(self, value: Expr, type_: ColumnType) -> Expr:
        """A value as text: bytes in capital hex, booleans as digits, times in UTC with no zone."""
        plain = {Kind.BOOLEAN: "integer", Kind.FLOAT: "double precision", Kind.TIMESTAMPTZ: "timestamp"}
        return sa.cast(Sql("CAST(", value, f" AS {plain[type_.kind]})") if type_.kind in plain else value, sa.Text)

    def without_trailing_zeros(self, text: Expr) -> Expr:
        return sa.case((text.like(Sql("'%.%'")), Sql("rtrim(rtrim(", text, ", '0'), '.')")), else_=text)

    def hash(self, text: Expr) -> Expr:
        """The first 40 bits of the text's MD5, as an integer."""
        raise NotImplementedError

    # Late commits

    def fence(self, scan: Scan) -> Fence:
        """Start the snapshot, and say how far the watermark may move. With one writer, that is all the way."""
        self.begin_read()
        return Fence(scan.highest())

    def is_row_version(self, table: Table | None, cursor: str) -> bool:
        """Whether ``cursor`` names a version that the engine keeps of each row."""
        return False

    def row_versions(self) -> RowVersions:
        """Start the snapshot for a read by such a cursor."""
        raise NotImplementedError

    # Upkeep

    @abstractmethod
    def delete_some(self, table: Table, column: Expr, condition: Expr, limit: int) -> int:
        """Delete about ``limit`` of the rows that meet a condition on ``column``."""

    def size(self, table: Table) -> int | None:
        return None

    def compact(self, table: Table, full: bool) -> str:
        """Reclaim space, and name the method. Only ``full`` may block readers."""
        raise RefusedError(f"There is no portable way to compact a table of {self.dialect.name}.")
