"""Statements and transactions on a warehouse's table, through a working copy of it in DuckDB."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import duckdb
import sqlalchemy as sa

from airflow_incload.core.batch import Chunks
from airflow_incload.core.errors import RefusedError
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import TableName
from airflow_incload.engines import statements
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.connection import Statement
from airflow_incload.engines.statements import Expr, Table, quote
from airflow_incload.ledger.tables import ALL
from airflow_incload.targets.warehouse.changes import ChangeBuilder
from airflow_incload.targets.warehouse.compiler import GapDialect, Gaps
from airflow_incload.targets.warehouse.copy import WarehouseCopy
from airflow_incload.targets.warehouse.filters import EVERYTHING
from airflow_incload.targets.warehouse.requests import Arrangement
from airflow_incload.targets.warehouse.schema import OpenSchema
from airflow_incload.targets.working_copy.connection import CopyConnection
from airflow_incload.targets.working_copy.copy import FILE

_WITH_GAPS = GapDialect(paramstyle="qmark")


class WarehouseConnection(CopyConnection):
    def __init__(self, schema: OpenSchema, table: str, arrangement: Arrangement) -> None:
        self.schema = schema
        self.warehouse = schema.warehouse
        self.arrangement = arrangement
        self._database = f"copy_{new_id()[:12]}"
        self._copy: WarehouseCopy | None = None
        self._has_local_tables = False
        self._reads_whole_log = True
        super().__init__(self.warehouse.name, table, self.warehouse.run, self.warehouse.scratch)

    def _connect(self) -> duckdb.DuckDBPyConnection:
        connection = self.schema.duckdb.cursor()
        connection.execute(f"ATTACH ':memory:' AS {self._database}; USE {self._database}; SET TimeZone = 'UTC'")
        return connection

    def close(self) -> None:
        super().close()
        self.schema.detach(self._database)

    def log(self, sql: str) -> None:
        """Do not log the local DuckDB statements. Only those sent to the warehouse are logged."""

    @property
    def copy(self) -> WarehouseCopy:
        if self._copy is None:
            with self.errors("BEGIN"):
                if self._has_local_tables:
                    self._drop_local_tables()
                self._has_local_tables = True
                self._copy = WarehouseCopy(self.driver, self._database, self.schema, self.table_name.name)
            self.ledger_tables = [which.name for which in ALL] if self._copy.table.ledger else []
        return self._copy

    def forget_copy(self) -> None:
        if self._copy and self._copy.first_rows:
            self._copy.first_rows.discard()
        self._copy = None

    def start_over(self) -> None:
        super().start_over()
        self.schema.forget(self.warehouse.stored_name(self.table_name.name))

    def begin_write(self, table: TableName) -> None:
        self.schema.forget_old_counts(self.warehouse.stored_name(self.table_name.name))
        super().begin_write(table)

    def has_moved(self) -> bool:
        """Whether another commit has followed the inspection, so that the rows read since may be newer than it."""
        name = self.warehouse.stored_name(self.table_name.name)
        inspected = self.schema.table(name)
        self.start_over()
        return self.schema.table(name) != inspected

    @contextmanager
    def newest_entries_only(self) -> Iterator[None]:
        """Within the block, the log may show only each stream's last entry of each kind. That saves a request."""
        self._reads_whole_log = False
        try:
            yield
        finally:
            self._reads_whole_log = True

    def _with_gaps(self, statement: Statement) -> tuple[str, list[Any], Gaps]:
        gaps = Gaps(self.copy.need_finder())
        if isinstance(statement, str):
            return statement, [], gaps
        sql, values = statements.compiled(statement, _WITH_GAPS, gaps=gaps)
        return sql, [self._adapt(value) for value in values], gaps

    def compile(self, statement: Statement) -> tuple[str, object]:
        """Compile the statement, and fetch from the warehouse the rows that it needs."""
        copy = self.copy
        sql, values, gaps = self._with_gaps(statement)
        names = [column.name for column in copy.columns if quote(column.name) in sql]
        with self.errors("SELECT"):
            copy.ledger.prepare_for(sql, self._reads_whole_log and not isinstance(statement, sa.Insert))
            if re.search(rf"(FROM|JOIN) {re.escape(quote(copy.name))}(?!\.)", sql):  # written as text, with no gap
                copy.hold(EVERYTHING)
            rows = {}
            for gap, need in gaps.needs.items():
                is_loads_batch = self.in_transaction and need.lookup is not None
                rows[gap] = copy.rows_for(need, names, may_change=FILE in sql or is_loads_batch)
        return re.sub(r"gap_\w+", lambda match: rows.get(match[0], match[0]), sql), values

    def _read_alone(self, query: Statement) -> Answer[list[Any]]:
        _, _, gaps = self._with_gaps(query)
        for need in gaps.needs.values():
            if need.is_count:
                self.copy.fetched.queue_count(need.where)
        return super()._read_alone(query)

    def _delete(self, table: Table, condition: Expr | None) -> int:
        where = None if condition is None else self.copy.need_finder().exact(condition)
        if condition is None or where is None:
            return super()._delete(table, condition)
        count = int(self.scalar(statements.count(table, condition)))
        if count:
            self.copy.drop(where)
        return count

    def write_directly(self, chunks: Chunks) -> int:
        with self.errors("INSERT"):
            return self.copy.write_directly(chunks)

    def check_loadable(self) -> None:
        if refusal := self.copy.table.refusal:
            raise RefusedError(f"{self.name}: {refusal} Nothing was changed.")

    def _commit_copy(self) -> None:
        builder = ChangeBuilder(self.copy, self.batches, self.arrangement)
        try:
            with self.errors("COMMIT"):
                change = builder.change()
            if change.changes_table:
                self.check_loadable()
                self.run.doing(f"writing to {self.table_name.name}")
            self.warehouse.commit(change)
        finally:
            builder.files.discard()
            self.schema.forget(self.copy.table.name)
            self.schema.age_counts()
