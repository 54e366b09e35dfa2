"""A working copy and its ledger as a database, so that every SQL mode works on them unchanged."""

from __future__ import annotations

from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy.sql.expression import ClauseElement

from airflow_incload.core.batch import Chunks
from airflow_incload.core.schema import Column, ColumnType, Schema, TableName
from airflow_incload.engines import statements
from airflow_incload.engines.catalog import UniqueIndex
from airflow_incload.engines.database import Database
from airflow_incload.engines.duckdb.bulk import DuckDBBulk
from airflow_incload.engines.duckdb.catalog import DuckDBCatalog
from airflow_incload.engines.duckdb.dialect import DuckDBDialect
from airflow_incload.engines.statements import Expr, Sql, Table, quote
from airflow_incload.targets.working_copy.connection import CopyConnection


class CopyDialect(DuckDBDialect):
    def literals(self, type_: ColumnType) -> Sequence[str]:
        return ()


class CopyCatalog(DuckDBCatalog):
    sql: CopyConnection

    def resolve(self, name: TableName) -> TableName:
        return name

    def describe(self, name: TableName) -> Schema | None:
        return Schema(tuple(self.sql.copy.columns)) if self.sql.copy.columns else None

    def has_table(self, name: TableName) -> bool:
        exists = bool(self.sql.copy.columns)
        return exists if name == self.sql.table_name else name.name in self.sql.ledger_tables

    def existing_tables(self, schema: str | None, needed: str, others: Sequence[str]) -> set[str]:
        return {needed} if self.has_table(TableName(needed, schema)) else set()

    def create_table(self, table: Table, columns: Sequence[Column], key: Sequence[str] = ()) -> None:
        if self.sql.is_target(table):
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
            self.sql.copy.add(column)
        if default is not None:  # a working copy has no column defaults, so the existing rows are updated
            self.sql.execute(sa.update(table).values({table.c[column.name]: statements.bind(default)}))

    def widen_column(self, table: Table, column: Column) -> None:
        with self.sql.copy.drafting():
            super().widen_column(table, column)
            self.sql.copy.widen(column)

    def rename_column(self, table: Table, old: str, new: str) -> None:
        with self.sql.copy.drafting():
            super().rename_column(table, old, new)
            self.sql.copy.rename(old, new)

    def empty_and_retype(self, table: Table, column: Column) -> None:
        self.sql.copy.forget_values(column.name)
        self.widen_column(table, column)

    def change_key(self, table: Table, key: Sequence[Column], former: Sequence[Column], is_primary: bool) -> None:
        """Only the ledger knows the table's key. Its old columns must no longer be required."""
        for column in former:
            if column in self.sql.copy.columns:
                continue
            with self.sql.copy.drafting():
                self.sql.execute(Sql("ALTER TABLE ", table, f" ALTER {quote(column.name)} DROP NOT NULL"))
                self.sql.copy.widen(column)

    def delete_some(self, table: Table, column: Expr, condition: Expr, limit: int) -> int:
        """Ignores ``limit``: there is no lock to release between chunks, and each would rewrite the same files."""
        return self.sql.execute(sa.delete(table).where(condition))


class CopyBulk(DuckDBBulk):
    sql: CopyConnection

    def write(self, table: Table, columns: Sequence[Column], chunks: Chunks) -> int:
        if not (self.sql.is_target(table) and list(columns) == self.sql.copy.columns):
            return super().write(table, columns, chunks)
        return self.sql.write_directly(chunks)

    def insert_from(self, table: Table, names: Sequence[str], query: ClauseElement) -> int:
        if not self.sql.is_target(table):
            return super().insert_from(table, names, query)
        return self.sql.execute(Sql(f"INSERT INTO {self.sql.copy.draft} ({quote(*names)}) ", query))


class CopyDatabase(Database):
    sql: CopyConnection
