"""Lists a database's tables, the foreign keys between them, and their comments and indexes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from airflow_incload.core.ranges import TableSize
from airflow_incload.core.schema import ForeignKey, TableName
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.connection import Connection
from airflow_incload.engines.dialect import Dialect
from airflow_incload.engines.statements import literal

Comments: TypeAlias = dict[str | None, str]
"""Comments by column name. The table's own comment has the key None."""
Index: TypeAlias = tuple[str, ...]


class DatabaseSurvey(ABC):
    takes_comments = False
    takes_indexes = True

    def __init__(self, sql: Connection, dialect: Dialect, schemas: Collection[str | None]) -> None:
        """Covers at least ``schemas``, in which None is the default schema. With no schemas, it covers all it can."""
        self.sql = sql
        self.dialect = dialect
        self.schemas = schemas

    @abstractmethod
    def tables(self) -> dict[TableName, int]:
        """Each table, with its rough size in bytes. Views, partitions and system tables are left out."""

    def size_of(self, name: TableName) -> TableSize:
        return TableSize()

    @abstractmethod
    def is_view(self, name: TableName) -> bool:
        """Whether the relation's rows are computed or fetched for each query, as in a view or a foreign table."""

    @abstractmethod
    def foreign_keys(self) -> list[ForeignKey]:
        """The foreign keys that apply to this connection's writes."""

    def parents(self) -> dict[TableName, list[TableName]]:
        """For each table that is a partition or inherits from others, all the tables above it, the highest first."""
        return {}

    @abstractmethod
    def has_schema(self, name: str) -> bool: ...

    def create_schema(self, name: str) -> None:
        self.sql.execute(f"CREATE SCHEMA IF NOT EXISTS {self.dialect.quote(name)}")

    def queue_comments(self, name: TableName) -> Answer[Comments]:
        return Answer.of({})

    def set_comments(self, name: TableName, comments: Comments) -> None:
        for column, text in comments.items():
            table = self.quoted(name)
            subject = f"TABLE {table}" if column is None else f"COLUMN {table}.{self.dialect.quote(column)}"
            self.sql.queue(f"COMMENT ON {subject} IS {self.text(text)}")

    def queue_indexes(self, name: TableName) -> Answer[list[Index]]:
        """The table's ordered indexes on columns alone, without a condition. That includes its keys."""
        return Answer.of([])

    def quoted(self, name: TableName) -> str:
        return self.dialect.qualified(name)

    def text(self, value: str) -> str:
        """A literal, for a statement that takes no parameters."""
        return literal(value)

    def defer_constraints(self) -> None:  # noqa: B027
        """Defer the deferrable constraints until this transaction commits."""


def from_rows(rows: Iterable[Sequence[Any]]) -> list[ForeignKey]:
    """Build keys from one row per column: the key's name, schema, table, parent schema, parent, and both columns."""
    keys = []
    for (name, schema, table, parent_schema, parent), parts in groupby(rows, lambda row: tuple(row[:5])):
        columns, parent_columns = zip(*(part[5:7] for part in parts), strict=True)
        keys.append(
            ForeignKey(name, TableName(table, schema), columns, TableName(parent, parent_schema), parent_columns)
        )
    return keys


def comments_from(rows: Iterable[Sequence[Any]]) -> Comments:
    return {column: text for column, text in rows if text}


def indexes_from(rows: Iterable[Sequence[Any]]) -> list[Index]:
    """From one row per column: the index's name, and the column's, which is NULL for an expression."""
    indexes = [tuple(column for _, column in parts) for _, parts in groupby(rows, lambda row: row[0])]
    return [index for index in indexes if None not in index]
