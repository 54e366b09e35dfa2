"""MySQL's tables and foreign keys."""

from __future__ import annotations

from typing import Any

from airflow_incload.core.schema import ForeignKey, TableName
from airflow_incload.engines.statements import Sql, bind
from airflow_incload.engines.survey import DatabaseSurvey, from_rows

_USER_SCHEMAS = "table_schema NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema')"
_TABLES = """SELECT table_schema, table_name, data_length FROM information_schema.tables
    WHERE table_type IN ('BASE TABLE', 'SYSTEM VERSIONED') AND """
_FOREIGN_KEYS = """SELECT constraint_name, table_schema, table_name, referenced_table_schema, referenced_table_name,
        column_name, referenced_column_name
    FROM information_schema.key_column_usage WHERE referenced_table_name IS NOT NULL AND """


class MySQLSurvey(DatabaseSurvey):
    def _rows(self, query: str, order: str = "") -> list[Any]:
        """MariaDB opens every table on the server unless it is asked for one schema."""
        schemas = [Sql("database()") if name is None else bind(name) for name in self.schemas]
        filters = [Sql("table_schema = ", schema) for schema in schemas] or [Sql(_USER_SCHEMAS)]
        return [row for each in filters for row in self.sql.rows(Sql(query, each, order))]

    def tables(self) -> dict[TableName, int]:
        return {TableName(name, schema): int(size or 0) for schema, name, size in self._rows(_TABLES)}

    def foreign_keys(self) -> list[ForeignKey]:
        return from_rows(self._rows(_FOREIGN_KEYS, " ORDER BY table_name, constraint_name, ordinal_position"))

    def has_schema(self, name: str) -> bool:
        return bool(self.sql.rows(Sql("SELECT 1 FROM information_schema.schemata WHERE schema_name = ", bind(name))))
