"""MySQL's tables and foreign keys."""

from __future__ import annotations

from typing import Any

from airflow_incload.core.ranges import TableSize
from airflow_incload.core.schema import ForeignKey, TableName
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.statements import Sql, bind
from airflow_incload.engines.survey import Comments, DatabaseSurvey, Index, comments_from, from_rows, indexes_from

_USER_SCHEMAS = "table_schema NOT IN ('mysql', 'sys', 'information_schema', 'performance_schema')"
_TABLES = """SELECT table_schema, table_name, data_length FROM information_schema.tables
    WHERE table_type IN ('BASE TABLE', 'SYSTEM VERSIONED') AND """
_FOREIGN_KEYS = """SELECT constraint_name, table_schema, table_name, referenced_table_schema, referenced_table_name,
        column_name, referenced_column_name
    FROM information_schema.key_column_usage WHERE referenced_table_name IS NOT NULL AND """
_TABLE_COMMENT = "SELECT NULL, table_comment FROM information_schema.tables WHERE table_type <> 'VIEW' AND "
_COLUMN_COMMENTS = "SELECT column_name, column_comment FROM information_schema.columns WHERE "
_INDEXES = "SELECT index_name, column_name FROM information_schema.statistics WHERE index_type = 'BTREE' AND "
_LONGEST_COMMENT = 1024


class MySQLSurvey(DatabaseSurvey):
    takes_comments = True

    def _rows(self, query: str, order: str = "") -> list[Any]:
        """MariaDB opens every table on the server unless it is asked for one schema."""
        schemas = [Sql("database()") if name is None else bind(name) for name in self.schemas]
        filters = [Sql("table_schema = ", schema) for schema in schemas] or [Sql(_USER_SCHEMAS)]
        return [row for each in filters for row in self.sql.rows(Sql(query, each, order))]

    def tables(self) -> dict[TableName, int]:
        return {TableName(name, schema): int(size or 0) for schema, name, size in self._rows(_TABLES)}

    def size_of(self, name: TableName) -> TableSize:
        sizes = self._about("table_rows, data_length", name)
        if not sizes:
            return TableSize()
        rows, size = sizes[0]
        return TableSize(int(rows or 0), int(size or 0))

    def is_view(self, name: TableName) -> bool:
        return any(kind == "VIEW" for (kind,) in self._about("table_type", name))

    def _about(self, what: str, name: TableName) -> list[Any]:
        where = Sql(" WHERE table_schema = ", bind(name.schema), " AND table_name = ", bind(name.name))
        return self.sql.rows(Sql(f"SELECT {what} FROM information_schema.tables", where))

    def foreign_keys(self) -> list[ForeignKey]:
        return from_rows(self._rows(_FOREIGN_KEYS, " ORDER BY table_name, constraint_name, ordinal_position"))

    def has_schema(self, name: str) -> bool:
        return bool(self.sql.rows(Sql("SELECT 1 FROM information_schema.schemata WHERE schema_name = ", bind(name))))

    def _of(self, name: TableName) -> Sql:
        schema = bind(name.schema) if name.schema else Sql("database()")
        return Sql("table_schema = ", schema, " AND table_name = ", bind(name.name))

    def queue_comments(self, name: TableName) -> Answer[Comments]:
        query = Sql(_TABLE_COMMENT, self._of(name), " UNION ALL ", _COLUMN_COMMENTS, self._of(name))
        return self.sql.queue_read(query).then(comments_from)

    def queue_indexes(self, name: TableName) -> Answer[list[Index]]:
        query = Sql(_INDEXES, self._of(name), " ORDER BY index_name, seq_in_index")
        return self.sql.queue_read(query).then(indexes_from)

    def set_comments(self, name: TableName, comments: Comments) -> None:
        """A column's comment can be set only with its whole definition, which is taken from the server's own text."""
        [(_, created)] = self.sql.rows(f"SHOW CREATE TABLE {self.quoted(name)}")
        lines = [line.strip().removesuffix(",") for line in created.split("\n")]
        changes = []
        if None in comments:
            changes.append(f"COMMENT = {self.text(comments[None])}")
        for column, comment in comments.items():
            if not column:
                continue
            for line in lines:
                if line.startswith(f"{self.dialect.quote(column)} "):
                    definition, check, condition = line.partition(" CHECK (")
                    changes.append(f"MODIFY {definition} COMMENT {self.text(comment)}{check}{condition}")
        self.sql.execute(f"ALTER TABLE {self.quoted(name)} {', '.join(changes)}")

    def text(self, value: str) -> str:
        """Escape backslashes too, since a writing session's sql_mode treats them as escape characters."""
        return super().text(value[:_LONGEST_COMMENT].replace("\\", "\\\\"))
