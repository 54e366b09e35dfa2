"""A database's dialect: its types, and how it compares and orders values."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any, ClassVar

import sqlalchemy as sa

from airflow_incload.core.checksums import Method
from airflow_incload.core.errors import PermanentError
from airflow_incload.core.fit import Misfits, Refusals
from airflow_incload.core.lazy import pa
from airflow_incload.core.schema import MOMENTS, NUMBERS, Column, ColumnType, Kind, TableName
from airflow_incload.engines import statements
from airflow_incload.engines.connection import Connection
from airflow_incload.engines.statements import Expr, Query, Sql, Table, bind, case, separated


class Dialect(ABC):
    longest_name: ClassVar[int | None] = None
    best_hash: ClassVar[Method] = Method.PORTABLE
    largest_row: int | None = None
    """The largest row that the server accepts, in bytes as sent. None if there is no limit."""

    def __init__(self, sql: Connection) -> None:
        self.sql = sql

    @abstractmethod
    def store_type(self, type_: ColumnType, index_width: int = 0) -> ColumnType:
        """The type that holds values of ``type_`` here."""

    def within_row_limit(self, columns: Sequence[Column], indexed: Collection[str | None]) -> Sequence[Column]:
        """A new table's columns, with some types replaced if a row of them would exceed the engine's size limit."""
        return columns

    def literals(self, type_: ColumnType) -> Sequence[str]:
        return ()

    def as_lists(self, text: pa.Array, type_: ColumnType) -> pa.ListArray | None:
        return None

    def misfits(self, array: pa.Array, type_: ColumnType) -> Misfits:
        yield from ()

    def refusals(self, rows: pa.RecordBatch, columns: Sequence[Column]) -> Refusals:
        yield from ()

    def quote(self, *names: str) -> str:
        return statements.quote(*names)

    def qualified(self, table: Table | TableName) -> str:
        """The table's quoted name, after its schema if it has one."""
        return ".".join(self.quote(part) for part in (table.schema, table.name) if part)

    def declare(self, column: Column) -> str:
        if self.longest_name and len(column.name.encode()) > self.longest_name:
            raise PermanentError(
                f"{self.sql.name} would cut the name {column.name} to {self.longest_name} bytes. "
                "Give the column a shorter name in the query."
            )
        rule = "" if column.nullable else " NOT NULL"
        return f"{self.quote(column.name)} {column.type.native}{rule}"

    def readable(self, value: Expr, type_: ColumnType) -> Expr:
        """The value in a form that reaches the client unchanged."""
        return value

    def exact(self, value: Expr, type_: ColumnType) -> Expr:
        """The value in a form that is compared exactly, whatever the column's collation."""
        return value

    def grouped(self, value: Expr, type_: ColumnType) -> Expr:
        """Like ``exact``, for PARTITION BY and GROUP BY."""
        return self.exact(value, type_)

    def differs(self, left: Expr, right: Expr, type_: ColumnType) -> Expr:
        return self.exact(left, type_).is_distinct_from(self.exact(right, type_))

    def constant(self, value: Any, type_: ColumnType) -> Expr:
        """A bound value with the given type, for a statement in which no column implies the type."""
        return bind(value)

    def among(self, value: Expr, others: Expr, type_: ColumnType) -> Expr:
        """Whether the value is one of those in another table's column."""
        return value.in_(sa.select(others))

    def key_prefilter(self, stored: Sequence[Expr], listed: Sequence[Expr]) -> Expr:
        """A condition that lets the planner start from the short list of keys. It may also match other rows."""
        return sa.true()

    def delete(self, table: Table, *conditions: Expr) -> sa.Delete:
        return sa.delete(table).where(*conditions)

    def cursor_kind(self, relation: sa.FromClause, column: Column) -> Kind:
        return column.type.kind

    def ordered(self, value: Expr, type_: ColumnType, kind: Kind) -> Expr:
        """A stored value in a form that sorts as a cursor of ``kind`` does."""
        if kind in MOMENTS and type_.kind is Kind.TEXT:  # a cast to a time would fail on any other text
            return sa.func.replace(self.as_text(value, type_), Sql("'T'"), Sql("' '"))
        if kind in NUMBERS and type_.kind is Kind.TEXT:
            return sa.cast(value, sa.Double)
        return value

    def at_least(self, value: Expr, kind: Kind, bound: Any) -> Expr:
        return value >= bind(bound)

    def below(self, value: Expr, kind: Kind, bound: Any) -> Expr:
        return value < bind(bound)

    def null_cursor(self, value: Expr, column: Column, kind: Kind) -> Expr:
        """The condition for rows without a usable cursor: NULL, a zero date or minus infinity."""
        conditions: list[Expr] = []
        if column.nullable:
            conditions.append(value.is_(None))
        if column.type.kind in MOMENTS:
            conditions.append(self.below(value, kind, datetime.min.date()))
        return sa.or_(sa.false(), *conditions)

    def top(self, query: Query, value: Expr, type_: ColumnType, kind: Kind) -> Query:
        """The query's row with the highest ``value``."""
        return query.where(value.is_not(None)).order_by(self.ordered(value, type_, kind).desc()).limit(1)

    def as_text(self, value: Expr, type_: ColumnType) -> Expr:
        """A value as text: bytes in capital hex, booleans as digits, times in UTC with no zone."""
        plain = {Kind.BOOLEAN: "integer", Kind.FLOAT: "double precision", Kind.TIMESTAMPTZ: "timestamp"}
        if type_.kind in plain:
            value = Sql("CAST(", value, f" AS {plain[type_.kind]})")
        return self._cast_to_text(value)

    def _cast_to_text(self, value: Expr) -> Expr:
        return Sql("CAST(", value, " AS TEXT)")

    def without_trailing_zeros(self, text: Expr) -> Expr:
        return case(Sql(text, " LIKE '%.%'"), Sql("rtrim(rtrim(", text, ", '0'), '.')"), text)

    def joined(self, texts: Sequence[Expr]) -> Expr:
        """Concatenate the texts, with ``|`` between them."""
        return separated(" || '|' || ", texts)

    def length(self, text: Expr) -> Expr:
        """The text's length in characters."""
        return Sql("length(", text, ")")

    def hash_row(self, values: Sequence[Expr]) -> Expr:
        """Hash a row by the engine's own method, ``best_hash``. Only engines that have such a method implement this."""
        raise NotImplementedError

    def hash(self, text: Expr) -> Expr:
        """The first 40 bits of the SHA-256 of the text in UTF-8, as an integer.

        MD5 is not used, because MySQL 9.6 and servers in FIPS mode lack it.
        """
        raise NotImplementedError
