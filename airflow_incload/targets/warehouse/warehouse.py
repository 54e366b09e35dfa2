"""What a warehouse must provide: to inspect tables, read some of their rows and commit a change."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import ClassVar

import pyarrow as pa

from airflow_incload.core.fit import Misfits
from airflow_incload.core.run import Run
from airflow_incload.core.schema import ColumnType
from airflow_incload.core.services import Endpoint
from airflow_incload.engines.sql_log import sql_log, without_values
from airflow_incload.engines.sql_syntax import MYSQL, Syntax
from airflow_incload.targets.warehouse.filters import Filter
from airflow_incload.targets.warehouse.requests import Read, StoredTable, TableChange
from airflow_incload.targets.working_copy import types

LEDGER = "_incload_ledger"
"""The table that holds the ledgers of all the tables in its schema."""


class Warehouse(ABC):
    """A connection to one schema. Each method makes as few requests as it can, and raises only our errors.

    Call ``run.check()`` before each request, and tag it with ``run.subject``.
    """

    name: ClassVar[str]
    natives: ClassVar[Sequence[str]]
    """DuckDB's names for the types that new columns may get, besides decimals and lists."""
    has_null_arrays: ClassVar[bool] = True
    """Whether an array can be NULL. If not, a second column distinguishes NULL from an empty array."""
    has_null_elements: ClassVar[bool] = True
    """Whether an array can contain NULL. If not, a row with such an array is rejected."""
    syntax: ClassVar[Syntax] = MYSQL
    """How the log tells values from names. ClickHouse and BigQuery quote as MySQL does."""
    moments = (datetime.min, datetime.max)
    """The range of its dates and times. It is read after the first inspection."""

    def __init__(self, endpoint: Endpoint, schema: str | None, run: Run, scratch: Path) -> None:
        """Connect. Without a ``schema``, the endpoint's is used. ``scratch`` is a folder for temporary files."""
        self.endpoint = endpoint
        self.run = run
        self.scratch = scratch
        self.schema = schema or self.default_schema()

    @abstractmethod
    def default_schema(self) -> str:
        """The schema that the endpoint names. It makes no request."""

    @abstractmethod
    def close(self) -> None: ...

    def cancel(self) -> None:  # noqa: B027
        """Stop the running request. Called from another thread."""

    def log(self, sql: str) -> None:
        """Log a statement. Call this for each statement that is sent."""
        if self.run.logs_sql:
            sql_log.info("%s writer: %s", self.name, without_values(sql, self.syntax))

    def stored_name(self, name: str) -> str:
        """The name that a table or a column gets here. Raises SchemaError if it cannot have one."""
        return name

    def usual_name(self, stored: str) -> str:
        """How a source would spell a stored name. ``stored_name`` must undo it."""
        return stored

    def store_type(self, type_: ColumnType) -> ColumnType:
        """The type of a new column. An inspection must then find that same type."""
        return types.store(type_, self.natives)

    def misfits(self, array: pa.Array, type_: ColumnType) -> Misfits:
        """The values that the warehouse would refuse or change, though they are of the column's type."""
        yield from ()

    @abstractmethod
    def inspect(self, names: Sequence[str] | None) -> list[StoredTable]:
        """Inspect the named tables that exist or have a ledger, in one request. None means all that have a ledger.

        With None it may list the schema's other tables too. A schema or a ledger table that is missing is no error.
        """

    @abstractmethod
    def count(self, filters: Sequence[tuple[StoredTable, Filter]]) -> list[int]:
        """How many rows each filter selects, in one request."""

    @abstractmethod
    def read(self, table: StoredTable, read: Read) -> Iterator[pa.RecordBatch]:
        """The rows, in one request. Each column must cast without loss to the Arrow type of its ``ColumnType``."""

    @abstractmethod
    def read_log(self, table: StoredTable) -> list[str]:
        """The entries that commits have archived, and not forgotten."""

    @abstractmethod
    def commit(self, change: TableChange) -> None:
        """Make the rows and the ledger change together, or not at all. Create the schema and the ledger if missing.

        Raises ConflictError if another commit has followed the table's revision. After a lost answer it finds out what
        happened, or raises another TransientError.
        """

    @abstractmethod
    def amend(self, ledgers: Sequence[tuple[StoredTable, str]]) -> None:
        """Replace the ledger of each table's revision, in one request, and without making a new revision.

        The new ledgers only move change log positions, so it is safe if a commit that began earlier overwrites them.
        Raises ConflictError if a commit has followed any of the revisions. The others may then be amended or not.
        """

    @abstractmethod
    def rename(self, table: StoredTable, name: str) -> None:
        """Rename the table alone, and not its ledger."""

    @abstractmethod
    def compact(self, table: StoredTable, full: bool) -> str:
        """Reclaim space, and return the name of the method."""

    @abstractmethod
    def create_schema(self) -> None:
        """Create the schema for the selftest. Raises RefusedError if it exists."""

    @abstractmethod
    def drop_schema(self) -> None:
        """Drop the schema that ``create_schema`` made, with all its tables."""
