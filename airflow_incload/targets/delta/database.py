"""A Delta table and its ledger as a database, so that every SQL mode works on them unchanged."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.sql.expression import ClauseElement

from airflow_incload.core.run import Run
from airflow_incload.core.schema import Column, ColumnType, Schema, TableName
from airflow_incload.engines import statements
from airflow_incload.engines.capabilities import Capabilities
from airflow_incload.engines.catalog import UniqueIndex
from airflow_incload.engines.database import Database
from airflow_incload.engines.duckdb.bulk import DuckDBBulk
from airflow_incload.engines.duckdb.catalog import DuckDBCatalog
from airflow_incload.engines.duckdb.dialect import DuckDBDialect
from airflow_incload.engines.statements import Expr, Sql, Table, quote
from airflow_incload.targets.delta import maintenance, types
from airflow_incload.targets.delta.connection import DeltaConnection
from airflow_incload.targets.delta.storage import Storage


class DeltaDialect(DuckDBDialect):
    def store_type(self, type_: ColumnType, index_width: int = 0) -> ColumnType:
        return types.store(type_)

    def literals(self, type_: ColumnType) -> Sequence[str]:
        return ()


class DeltaCatalog(DuckDBCatalog):
    sql: DeltaConnection

    def describe(self, name: TableName) -> Schema | None:
        return Schema(tuple(self.sql.copy.columns)) if self.sql.copy.columns else None

    def has_table(self, name: TableName) -> bool:
        exists = bool(self.sql.copy.columns)
        return exists if name == self.sql.table_name else name.name in self.sql.ledger_tables

    def create_table(self, table: Table, columns: Sequence[Column], key: Sequence[str] = ()) -> None:
        if self.sql.is_ours(table):
            with self.sql.errors("CREATE"):
                self.sql.copy.create(columns)
        else:
            super().create_table(table, columns)
            self.sql.ledger_tables.append(table.name)

    def interceptors(self, name: TableName) -> list[str]:
        return []

    def unique_indexes(self, name: TableName, columns: Sequence[str]) -> list[UniqueIndex]:
        return []

    def advance_sequences(self, table: Table, columns: Sequence[str]) -> list[str]:
        return []

    def add_column(self, table: Table, column: Column, default: str | None = None) -> None:
        with self.sql.copy.drafting():
            super().add_column(table, column)
            self.sql.copy.columns.append(column)
        if default is not None:  # Delta has no defaults for rows that are already written
            self.sql.execute(sa.update(table).values({table.c[column.name]: statements.bind(default)}))

    def widen_column(self, table: Table, column: Column) -> None:
        with self.sql.errors("ALTER"):  # deltalake changes a column's type only along with all the files
            self.sql.copy.check_out(range(len(self.sql.copy.kept)))
        with self.sql.copy.drafting():
            super().widen_column(table, column)
            self.sql.copy.widen(column)

    def delete_some(self, table: Table, column: Expr, condition: Expr, limit: int) -> int:
        """All at once: there is no lock to give up between chunks, and each would rewrite the same files."""
        return self.sql.execute(sa.delete(table).where(condition))

    def size(self, table: Table) -> int:
        return sum(file.size for file in self.sql.copy.kept)

    def compact(self, table: Table, full: bool) -> str:
        assert self.sql.copy.table
        table_now = self.sql.copy.table
        self.sql.forget_copy()
        with self.sql.storage.errors():
            return maintenance.optimize(table_now)


class DeltaBulk(DuckDBBulk):
    sql: DeltaConnection

    def insert_from(self, table: Table, names: Sequence[str], query: ClauseElement) -> int:
        if not self.sql.is_ours(table):
            return super().insert_from(table, names, query)
        return self.sql.execute(Sql(f"INSERT INTO {self.sql.copy.draft} ({quote(*names)}) ", query))


class DeltaDatabase(Database):
    can = Capabilities(triggers=False, runs_sql=False)
    parts = (DeltaConnection, DeltaDialect, DeltaCatalog, DeltaBulk)
    sql: DeltaConnection


@contextmanager
def connect(storage: Storage, run: Run) -> Iterator[DeltaDatabase]:
    with (
        tempfile.TemporaryDirectory(prefix="incload-delta-") as scratch,
        closing(DeltaConnection(storage, run, Path(scratch))) as sql,
        run.interruptible(sql.cancel),
    ):
        yield DeltaDatabase(sql)
