"""DuckDB's catalog: describing, creating, altering and compacting tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.schema import Column, Schema, TableName
from airflow_incload.engines import statements
from airflow_incload.engines.catalog import Catalog
from airflow_incload.engines.duckdb import types
from airflow_incload.engines.statements import Expr, Sql, Table, bind


class DuckDBCatalog(Catalog):
    def _find(self, name: TableName) -> list[Any]:
        listed = "SELECT table_name, table_schema FROM information_schema.tables WHERE table_catalog = current_catalog"
        wanted = (bind(name.schema or "main"), ") AND lower(table_name) = lower(", bind(name.name), ")")
        return self.sql.rows(Sql(listed, " AND lower(table_schema) = lower(", *wanted))

    def resolve(self, name: TableName) -> TableName:
        return next((TableName(*row) for row in self._find(name)), TableName(name.name, name.schema or "main"))

    def describe(self, name: TableName) -> Schema | None:
        if not self._find(name):
            return None
        rows = self.sql.rows(Sql("DESCRIBE ", statements.table(name)))
        columns = tuple(Column(row[0], types.parse(row[1]), row[2] == "YES") for row in rows)
        return Schema(columns, tuple(row[0] for row in rows if row[3] == "PRI"))

    def describe_query(self, query: Sql) -> list[Column]:
        return [Column(row[0], types.parse(row[1])) for row in self.sql.rows(Sql("DESCRIBE ", query))]

    def add_index(self, table: Table, names: Sequence[str]) -> None:
        """Joins and ranges do not use DuckDB's indexes, which would only stand in the way of ALTER."""

    def delete_some(self, table: Table, column: Expr, condition: Expr, limit: int) -> int:
        some = sa.select(Sql("rowid")).select_from(table).where(condition).limit(limit).correlate(None)
        return self.sql.execute(sa.delete(table).where(Sql("rowid IN (", some, ")"), condition))

    def size(self, table: Table) -> int:
        """The blocks in use in the whole file. DuckDB reuses free ones, but seldom shrinks the file."""
        used = "SELECT used_blocks * block_size FROM pragma_database_size() WHERE database_name = current_database()"
        return int(self.sql.scalar(used))

    def compact(self, table: Table, full: bool) -> str:
        """A checkpoint merges only row groups that have lost many rows."""
        if full:
            self.sql.begin_write(TableName(table.name))
            self.sql.execute(Sql("CREATE TEMPORARY TABLE _incload_copy AS FROM ", table))
            self.sql.execute(sa.delete(table))
            self.sql.execute(Sql("INSERT INTO ", table, " FROM _incload_copy"))
            self.sql.commit()
        self.sql.execute("CHECKPOINT")
        return "rewrite and CHECKPOINT" if full else "CHECKPOINT"
