"""A database's catalog: describing, creating, altering and compacting tables."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import sqlalchemy as sa

from airflow_incload.core.errors import RefusedError, SchemaError
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import Column, ColumnType, Schema, TableName
from airflow_incload.engines import statements
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.connection import SCRATCH_PREFIX, Connection
from airflow_incload.engines.dialect import Dialect
from airflow_incload.engines.statements import Expr, Sql, Table

TRIGGER = "a trigger"
POLICY = "a row-level security policy"


class UniqueIndex(NamedTuple):
    columns: tuple[str, ...]
    plain: bool = True
    """False for an index on an expression of those columns."""
    where: str | None = None
    """The condition of a partial index."""


@dataclass(frozen=True)
class TableIds:
    """The ids by which a server identifies a table and its columns. See ``SourceTable`` and ``SourceColumn``."""

    table: str = ""
    storage: str = ""
    columns: Mapping[str, str] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)


class BlockingView(NamedTuple):
    name: str
    drop: str
    create: Sequence[str]
    """The statements that recreate the view, with its grants and indexes."""


class Check(NamedTuple):
    name: str
    condition: str
    """The SQL condition, with its parentheses."""
    columns: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.name} CHECK {self.condition}".lstrip()


class Catalog(ABC):
    scratch_suffix: ClassVar[str] = ""
    scratch_kind: ClassVar[str] = "TABLE"

    def __init__(self, sql: Connection, dialect: Dialect) -> None:
        self.sql = sql
        self.dialect = dialect
        self._scratch: list[Table] = []

    def cached(self, names: Sequence[TableName]) -> AbstractContextManager[None]:
        """Within the block, these tables may be described from a cache that is filled at its start."""
        return nullcontext()

    @property
    def default_schema(self) -> str:
        """The schema of a name that ``resolve`` returns without one."""
        return "main"

    def resolve(self, name: TableName) -> TableName:
        """The name with its schema, spelt as the database spells it."""
        return name

    @abstractmethod
    def describe(self, name: TableName) -> Schema | None: ...

    def describe_again(self, name: TableName) -> Schema | None:
        """Like ``describe``, but finds a table that was created after the cache was filled."""
        return self.describe(name)

    def queue_describe(self, name: TableName) -> Answer[Schema | None]:
        return Answer.of(self.describe(name))

    @abstractmethod
    def describe_query(self, query: Sql) -> list[Column]: ...

    def has_table(self, name: TableName) -> bool:
        return self.describe(name) is not None

    def existing_tables(self, schema: str | None, needed: str, others: Sequence[str]) -> set[str]:
        """Which of these tables exist.

        ``needed`` is always looked up, and ``others`` only if that costs nothing more.
        """
        return {needed} if self.has_table(TableName(needed, schema)) else set()

    def describe_source(self, name: TableName) -> Schema | None:
        return self.describe(name)

    def refuse_hidden_rows(self) -> None:  # noqa: B027
        """From now on, fail any statement that row-level security would filter, unless it has opted in to policies."""

    def has_row_security(self, name: TableName) -> bool:
        """Whether the table's own policies are known to apply to this user."""
        return False

    def may_hide_rows(self, name: TableName | None) -> bool:
        """Whether row-level security cannot be ruled out for the table or view. None stands for a query."""
        return False

    def table_id(self, name: TableName) -> str:
        """The server's id for the table, if it has one that survives a rename."""
        return ""

    def ids(self, name: TableName) -> TableIds:
        return TableIds()

    def pinned_ids(self, table: Table, columns: Sequence[str]) -> tuple[str, list[str]]:
        """The ids that the table and these columns have now, and keep until the transaction ends."""
        raise NotImplementedError

    def interceptors(self, name: TableName) -> list[str]:
        """The triggers, rules and policies that may change, drop or hide written rows, as far as the user can see."""
        return [TRIGGER]

    def queue_can_merge(self, name: TableName) -> Answer[bool]:
        """Whether a ``Merge`` of whole rows by the primary key does just what an UPDATE and an INSERT would.

        If so, the table also stores each row as it is given, and has no sequence.
        """
        return Answer.of(False)

    @abstractmethod
    def unique_indexes(self, name: TableName, columns: Sequence[str]) -> list[UniqueIndex]:
        """``columns`` must list all of the table's columns."""

    def checks(self, name: TableName, columns: Sequence[str]) -> list[Check]:
        """The table's CHECK constraints, on engines whose error does not name the row that breaks one."""
        return []

    def self_updating(self, name: TableName) -> list[str]:
        """The columns that are set to the current time by any UPDATE that does not assign them."""
        return []

    def advance_sequences(self, table: Table, columns: Sequence[str]) -> list[str]:
        """Advance these columns' sequences past their highest values.

        Returns the columns for which the user lacks the privilege to do so.
        """
        return []

    def check_target(self, name: TableName) -> None:  # noqa: B027
        """Refuse an existing table that cannot be loaded atomically."""

    def ensure_enums(self, name: TableName, columns: Sequence[Column]) -> None:  # noqa: B027
        """Before the transaction, create the enums that the table needs for these source columns, or add labels."""

    def enum_types(
        self, name: TableName, existing: Schema | None, columns: Sequence[Column]
    ) -> dict[ColumnType, ColumnType]:
        """The type in which the table stores each of the source's enums, on an engine where enums have names."""
        return {}

    def create_table(self, table: Table, columns: Sequence[Column], key: Sequence[str] = ()) -> None:
        self.sql.queue(Sql("CREATE TABLE ", table, f" ({', '.join(self._definitions(columns, key))})"))

    def drop_table(self, table: Table) -> None:
        self.sql.execute(Sql("DROP TABLE IF EXISTS ", table))

    def _definitions(self, columns: Sequence[Column], key: Sequence[str] = ()) -> list[str]:
        definitions = [self.dialect.declare(column) for column in columns]
        if key:
            definitions.append(f"PRIMARY KEY ({self.dialect.quote(*key)})")
        return definitions

    def scratch(self, columns: Sequence[Column]) -> Table:
        """An empty table that only this connection sees."""
        table = statements.table(TableName(SCRATCH_PREFIX + new_id()[:12]), [column.name for column in columns])
        parts = ", ".join(self._definitions([Column(column.name, column.type) for column in columns]))
        self.sql.queue(Sql("CREATE TEMPORARY TABLE ", table, f" ({parts}){self.scratch_suffix}"))
        self._scratch.append(table)
        return table

    def drop_scratch(self) -> None:
        """Drop the scratch tables, so that they do not pile up on a shared connection."""
        while self._scratch:
            self.sql.execute(Sql(f"DROP {self.scratch_kind} IF EXISTS ", self._scratch.pop()))

    def add_key(self, table: Table, key: Sequence[str]) -> None:
        self.sql.queue(Sql("ALTER TABLE ", table, f" ADD PRIMARY KEY ({self.dialect.quote(*key)})"))

    def add_index(self, table: Table, names: Sequence[str]) -> None:
        index = self.dialect.quote(f"_incload_{new_id()[:16]}")  # a renamed table keeps its indexes' names
        self.sql.queue(Sql(f"CREATE INDEX {index} ON ", table, f" ({self._indexed(table, names)})"))

    def _indexed(self, table: Table, names: Sequence[str]) -> str:
        return self.dialect.quote(*names)

    def indexed_columns(self, table: Table) -> set[str]:
        """The columns that come first in an index, as far as the engine can tell."""
        return set()

    def expect_joins(self, table: Table, keys: Sequence[str]) -> None:  # noqa: B027
        """Prepare to join rows to the table on these columns, which may have no index."""

    def analyse(self, table: Table) -> None:  # noqa: B027
        """Update the planner's statistics, because the table has a new column that loads filter by."""

    def add_column(self, table: Table, column: Column, default: str | None = None) -> None:
        """Add a column. ``default`` gives the existing rows a value without rewriting them."""
        filled = "" if default is None else f" DEFAULT {statements.literal(default)}"
        self.sql.execute(Sql("ALTER TABLE ", table, f" ADD {self.dialect.declare(column)}{filled}"))

    def quoted(self, table: Table) -> str:
        return self.dialect.qualified(table)

    def rename_table(self, table: Table, name: str) -> None:
        self.sql.execute(Sql("ALTER TABLE ", table, f" RENAME TO {self.dialect.quote(name)}"))

    def reveal_table(self, table: Table, name: str) -> None:
        """Rename a hidden table, which nothing refers to."""
        self.rename_table(table, name)

    def rename_column(self, table: Table, old: str, new: str) -> None:
        self.sql.execute(Sql(self.rename_statement(table, old, new)))

    def rename_statement(self, table: Table, old: str, new: str) -> str:
        quote = self.dialect.quote
        return f"ALTER TABLE {self.quoted(table)} RENAME COLUMN {quote(old)} TO {quote(new)}"

    def widen_column(self, table: Table, column: Column) -> None:
        """Give the column its new type, by a plain cast of its values."""
        for statement in self.type_statements(table, column):
            self.sql.execute(statement)

    def empty_and_retype(self, table: Table, column: Column) -> None:
        """Set the column to NULL in every row, and give it its new type."""
        name = table.c[column.name]
        self.sql.execute(sa.update(table).where(name.is_not(None)).values({name: sa.null()}))
        self.widen_column(table, column)

    def type_statements(self, table: Table, column: Column) -> list[str]:
        """The statements for ``widen_column``. Empty if the engine has none that a person could run."""
        name = self.dialect.quote(column.name)
        native = column.type.native
        return [f"ALTER TABLE {self.quoted(table)} ALTER {name} TYPE {native} USING CAST({name} AS {native})"]

    def blocking_views(self, table: Table, column: str) -> list[BlockingView]:
        """The views that prevent a change of the column's type. Each view is listed after the views that it reads."""
        return []

    def change_key(self, table: Table, key: Sequence[Column], former: Sequence[Column], is_primary: bool) -> None:
        """Make these columns the table's key, and let the ``former`` ones be NULL.

        :param is_primary: The table has a primary key. Otherwise it only gets an index.
        """
        raise SchemaError(
            f"{table.name} must take the key {', '.join(column.name for column in key)}, and there is no portable "
            "statement for that. Give it that key, and set keys; nothing was loaded."
        )

    @abstractmethod
    def delete_some(self, table: Table, column: Expr, condition: Expr, limit: int) -> int:
        """Delete about ``limit`` of the rows that meet a condition on ``column``."""

    def size(self, table: Table) -> int | None:
        return None

    def compact(self, table: Table, full: bool) -> str:
        """Reclaim space, and return the name of the method. It may block readers only if ``full`` is set."""
        raise RefusedError(f"There is no portable way to compact a table of {self.sql.compiler.name}.")
