"""Lists a database's tables, and the foreign keys between them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from typing import Any

from airflow_incload.core.schema import ForeignKey, TableName
from airflow_incload.engines.connection import Connection
from airflow_incload.engines.dialect import Dialect


class DatabaseSurvey(ABC):
    def __init__(self, sql: Connection, dialect: Dialect, schemas: Collection[str | None]) -> None:
        """Covers at least ``schemas``, in which None is the default schema. With no schemas, it covers all it can."""
        self.sql, self.dialect, self.schemas = sql, dialect, schemas

    @abstractmethod
    def tables(self) -> dict[TableName, int]:
        """Each table, with its rough size in bytes. Views, partitions and system tables are left out."""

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
