"""An open schema of a warehouse, which remembers its answers so that a job's tables can share requests."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from duckdb import ConnectionException, DuckDBPyConnection

from airflow_incload.core.errors import PermanentError
from airflow_incload.core.run import Run
from airflow_incload.core.services import Endpoint
from airflow_incload.targets.warehouse.filters import Filter
from airflow_incload.targets.warehouse.requests import StoredTable
from airflow_incload.targets.warehouse.warehouse import Warehouse
from airflow_incload.targets.working_copy.connection import start_duckdb

_COUNTS_IN_A_REQUEST = 500


class OpenSchema:
    """Its cache may be out of date. A commit then raises ConflictError, and the table is inspected again."""

    is_file = False

    def __init__(self, warehouse: Warehouse, stack: ExitStack) -> None:
        self.warehouse = warehouse
        self._stack = stack
        self._tables: dict[str, StoredTable] = {}
        self._has_every_ledger = False
        self._counts: dict[tuple[str, Filter], int] = {}
        self._queued: dict[tuple[str, Filter], None] = {}
        self._old_counts: set[tuple[str, Filter]] = set()

    @cached_property
    def duckdb(self) -> DuckDBPyConnection:
        """One engine serves the working copies of all the tables."""
        return self._stack.enter_context(closing(start_duckdb(self.warehouse.scratch)))

    def detach(self, database: str) -> None:
        """Drop a session's database, unless the engine has been closed."""
        with suppress(ConnectionException):
            self.duckdb.execute(f"DETACH {database}")

    def tidy(self) -> None:
        """Called between tables. There is nothing to do, since each session cleans up after itself."""

    def inspect(self, names: Sequence[str]) -> None:
        missing = [name for name in dict.fromkeys(names) if name not in self._tables]
        if missing:
            found = {table.name: table for table in self.warehouse.inspect(missing)}
            self._tables |= {name: found.get(name, StoredTable(name)) for name in missing}

    def table(self, name: str) -> StoredTable:
        self.inspect([name])
        return self._tables[name]

    def tables(self) -> list[StoredTable]:
        """Every table that has a ledger."""
        if not self._has_every_ledger:
            self._tables = {table.name: table for table in self.warehouse.inspect(None)} | self._tables
            self._has_every_ledger = True
        return [table for table in self._tables.values() if table.ledger]

    def forget(self, name: str) -> None:
        self._tables.pop(name, None)
        self._has_every_ledger = False
        self._counts = {key: count for key, count in self._counts.items() if key[0] != name}
        self._queued = {key: None for key in self._queued if key[0] != name}

    def age_counts(self) -> None:
        """Mark the cached counts as old. Call it after a commit, since they may date from the start of the job."""
        self._old_counts = set(self._counts)

    def forget_old_counts(self, name: str) -> None:
        """Drop the table's old counts before a load.

        With a stale count, the load would miss that the table was emptied, and its new sentinels would hide that for
        good.
        """
        for key in [key for key in self._old_counts if key[0] == name]:
            self._old_counts.remove(key)
            self._counts.pop(key, None)

    def queue_count(self, name: str, filter_: Filter) -> None:
        """Queue a count, to be sent in the same request as the next count that is needed."""
        if (name, filter_) not in self._counts:
            self._queued[name, filter_] = None

    def count(self, name: str, filter_: Filter) -> int:
        wanted = (name, filter_)
        if wanted not in self._counts:
            self._queued.pop(wanted, None)
            others = list(self._queued)[: _COUNTS_IN_A_REQUEST - 1]
            for key in others:
                del self._queued[key]
            if others:
                with suppress(PermanentError):  # another table may be at fault, and will fail when it is counted
                    self._ask([wanted, *others])
        if wanted not in self._counts:
            self._ask([wanted])
        return self._counts[wanted]

    def _ask(self, keys: Sequence[tuple[str, Filter]]) -> None:
        counts = self.warehouse.count([(self.table(name), filter_) for name, filter_ in keys])
        self._counts |= zip(keys, counts, strict=True)


@contextmanager
def open_schema(kind: type[Warehouse], endpoint: Endpoint, schema: str | None, run: Run) -> Iterator[OpenSchema]:
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="incload-warehouse-"))
        warehouse = stack.enter_context(closing(kind(endpoint, schema, run, Path(scratch))))
        stack.enter_context(run.interruptible(warehouse.cancel))
        yield OpenSchema(warehouse, stack)
