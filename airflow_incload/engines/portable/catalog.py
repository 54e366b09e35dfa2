"""The portable engine's catalog: describing, creating, altering and compacting tables."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from airflow_incload.core import errors
from airflow_incload.core.lazy import pa
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import BIGINT, Column, ColumnType, Kind, Schema, TableName
from airflow_incload.core.values import type_of
from airflow_incload.engines import statements
from airflow_incload.engines.catalog import Catalog, UniqueIndex
from airflow_incload.engines.connection import SCRATCH_PREFIX
from airflow_incload.engines.portable import types
from airflow_incload.engines.portable.connection import PortableConnection
from airflow_incload.engines.portable.dialect import PortableDialect
from airflow_incload.engines.portable.row_security import RowSecurityGuard
from airflow_incload.engines.statements import Expr, Sql, Table


class PortableCatalog(Catalog):
    sql: PortableConnection
    dialect: PortableDialect
    _guard: RowSecurityGuard | None = None

    @property
    def default_schema(self) -> str:
        return self.sql.driver.dialect.default_schema_name or "main"

    def has_table(self, name: TableName) -> bool:
        with self.sql.inspecting() as inspector:
            return inspector.has_table(name.name, name.schema)

    def describe(self, name: TableName) -> Schema | None:
        with self.sql.inspecting() as inspector:
            if not inspector.has_table(name.name, name.schema):
                return None
            columns = []
            for reflected in inspector.get_columns(name.name, name.schema):
                type_ = types.parse(reflected["type"], self.sql.compiler)
                columns.append(Column(reflected["name"], type_, reflected["nullable"], "computed" in reflected))
            key = inspector.get_pk_constraint(name.name, name.schema)["constrained_columns"]
            return Schema(tuple(columns), tuple(key))

    @cached_property
    def _knows_row_security(self) -> bool:
        """Not every server that speaks PostgreSQL's protocol has the setting."""
        if self.sql.compiler.name != "postgresql":
            return False
        return bool(self.sql.rows("SELECT 1 FROM pg_settings WHERE name = 'row_security'"))

    def refuse_hidden_rows(self) -> None:
        if self._knows_row_security and self._guard is None:
            self._guard = RowSecurityGuard(self.sql.driver)

    def may_hide_rows(self, name: TableName | None) -> bool:
        if not self._knows_row_security:
            return False
        if name is None:
            return True
        quoted = statements.quote(name.name)
        if name.schema:
            quoted = f"{statements.quote(name.schema)}.{quoted}"
        may_hide = "SELECT relkind = 'v' OR row_security_active(oid) FROM pg_class WHERE oid = to_regclass("
        return bool(self.sql.scalar(Sql(may_hide, statements.bind(quoted), ")")))

    def indexed_columns(self, table: Table) -> set[str]:
        with self.sql.inspecting() as inspector:
            key = inspector.get_pk_constraint(table.name, table.schema)["constrained_columns"]
            indexes: list[Any] = [index["column_names"] for index in inspector.get_indexes(table.name, table.schema)]
        return {names[0] for names in (key, *indexes) if names and names[0]}

    def describe_query(self, query: Sql) -> list[Column]:
        """DB-API has no portable type names, so the types are inferred from the first rows."""
        result = self.sql.cursor(sa.select(sa.text("*")).select_from(statements.subquery(query, "q", [])).limit(1000))
        names = list(result.keys())
        rows = result.fetchall()
        columns = []
        for number, name in enumerate(names):
            try:
                type_ = type_of(pa.array([row[number] for row in rows]).type)
            except (pa.ArrowException, OverflowError):
                type_ = ColumnType(Kind.OTHER)
            if type_.kind is Kind.DECIMAL:  # later rows may have more digits
                type_ = ColumnType(Kind.DECIMAL)
            columns.append(Column(name, replace(type_, inferred=True)))
        return columns

    def unique_indexes(self, name: TableName, columns: Sequence[str]) -> list[UniqueIndex]:
        with self.sql.inspecting() as inspector:
            unique: list[Any] = [index for index in inspector.get_indexes(name.name, name.schema) if index["unique"]]
            with suppress(NotImplementedError):
                unique += inspector.get_unique_constraints(name.name, name.schema)
        return [UniqueIndex(tuple(filter(None, index["column_names"]))) for index in unique]

    def self_updating(self, name: TableName) -> list[str]:
        with self.sql.inspecting() as inspector:
            columns = inspector.get_columns(name.name, name.schema)
        return [column["name"] for column in columns if " ON UPDATE " in (column["default"] or "").upper()]

    def check_target(self, name: TableName) -> None:
        """Test for transactions by rolling a row back, since SQLAlchemy does not say whether a database has them."""
        self.sql.begin_scratch(name)
        probe = self.scratch([Column("n", self.dialect.store_type(BIGINT))])
        self.sql.commit()
        self.sql.execute(sa.insert(probe).values(n=1))
        self.sql.rollback()
        if self.sql.exists(probe):
            raise errors.RefusedError(
                f"This {self.sql.compiler.name} database kept a row that was rolled back, so a failed load could not "
                "be undone. Turn autocommit off, or load another database; nothing was loaded."
            )

    def scratch(self, columns: Sequence[Column]) -> Table:
        """An ordinary table, since temporary ones are declared differently everywhere."""
        name = TableName(SCRATCH_PREFIX + new_id()[:12], self.sql.scratch_schema)
        table = statements.table(name, [column.name for column in columns])
        self.sql.scratch_tables.append(table)
        self.create_table(table, [Column(column.name, column.type) for column in columns])
        return table

    def drop_scratch(self) -> None:
        self.sql.drop_scratch()

    def widen_column(self, table: Table, column: Column) -> None:
        raise errors.SchemaError(
            f"{table.name}.{column.name} must be changed to {column.type}, and there is no portable statement "
            "for that. Alter the column; nothing was loaded."
        )

    def type_statements(self, table: Table, column: Column) -> list[str]:
        return []

    def delete_some(self, table: Table, column: Expr, condition: Expr, limit: int) -> int:
        """Rows that tie with the last one are deleted too."""
        last = self.sql.scalar(sa.select(column).where(condition).order_by(column).offset(limit - 1).limit(1))
        up_to_last = sa.true() if last is None else column <= last
        return self.sql.execute(sa.delete(table).where(condition, up_to_last))
