"""SQLite's catalog: describing, creating, altering and compacting tables."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core import errors
from airflow_incload.core.schema import Column, Schema, TableName
from airflow_incload.engines import statements
from airflow_incload.engines.catalog import TRIGGER, Catalog, UniqueIndex
from airflow_incload.engines.connection import SCRATCH_PREFIX
from airflow_incload.engines.rebuild import rebuild
from airflow_incload.engines.sql_text import names_in
from airflow_incload.engines.sqlite import types
from airflow_incload.engines.statements import Expr, Sql, Table, bind

_LOST_IN_A_REBUILD = re.compile(
    r"\b(CHECK|UNIQUE|REFERENCES|COLLATE|AS|AUTOINCREMENT|CONFLICT|WITHOUT\s+ROWID|STRICT|VIRTUAL)\b", re.IGNORECASE
)


class SQLiteCatalog(Catalog):
    def resolve(self, name: TableName) -> TableName:
        if name.schema not in (None, "main"):
            raise errors.ConfigError(f"SQLite has no schema {name.schema}. For a dot in a name, set schema='main'.")
        stored = self.sql.scalar(
            Sql("SELECT name FROM sqlite_master WHERE name = ", bind(name.name), " COLLATE NOCASE")
        )
        return TableName(stored or name.name)

    def describe(self, name: TableName) -> Schema | None:
        about = Sql('SELECT name, type, "notnull", pk, hidden FROM pragma_table_xinfo(', bind(name.name), ")")
        columns = []
        key = []
        for column, native, is_required, place_in_key, hidden in self.sql.rows(about):
            if hidden == 1:  # a hidden column of a virtual table
                continue
            columns.append(Column(column, types.parse(native), nullable=not is_required, generated=hidden > 1))
            if place_in_key:
                key.append((place_in_key, column))
        if not columns:
            return None
        return Schema(tuple(columns), tuple(column for _, column in sorted(key)))

    def describe_source(self, name: TableName) -> Schema | None:
        schema = self.describe(name)
        if schema is None:
            return None
        table = statements.table(name)
        return replace(schema, columns=tuple(self._observed(table, column) for column in schema.columns))

    def _observed(self, table: Table, column: Column) -> Column:
        if not column.type.inferred:
            return column
        name = self.dialect.quote(column.name)
        first = Sql(f"SELECT typeof({name}) AS class FROM ", table, f" WHERE {name} IS NOT NULL LIMIT 1000")
        classes = {row[0] for row in self.sql.rows(Sql("SELECT DISTINCT class FROM (", first, ")"))}
        return replace(column, type=types.observed(column.type, classes))

    def reveal_table(self, table: Table, name: str) -> None:
        """Rename in SQLite's legacy way. The newer way checks every view, and fails on one that needs this table."""
        self.sql.execute("PRAGMA legacy_alter_table = ON")
        self.rename_table(table, name)
        self.sql.execute("PRAGMA legacy_alter_table = OFF")

    def describe_query(self, query: Sql) -> list[Column]:
        """Only a view reports a query's declared types. A view takes no parameters, so the values are inlined."""
        view = f"{SCRATCH_PREFIX}query"
        text, _ = statements.compiled(query, self.sql.compiler, literal_binds=True)
        self.sql.execute(f"CREATE TEMPORARY VIEW {view} AS {text}")
        try:
            schema = self.describe(TableName(view)) or Schema(())
            table = statements.table(TableName(view))
            columns = []
            for column in schema.columns:
                if column.type.native == "BLOB":  # an expression is listed with its affinity, or as BLOB if it has none
                    column = replace(column, type=types.parse(""))
                columns.append(self._observed(table, column))
            return columns
        finally:
            self.sql.execute(f"DROP VIEW {view}")

    def interceptors(self, name: TableName) -> list[str]:
        listed = "SELECT 1 FROM sqlite_master WHERE type = 'trigger' AND tbl_name = "
        found = self.sql.rows(Sql(listed, bind(name.name), " COLLATE NOCASE"))
        return [TRIGGER] if found else []

    def unique_indexes(self, name: TableName, columns: Sequence[str]) -> list[UniqueIndex]:
        listed = Sql("SELECT i.name, m.sql FROM pragma_index_list(", bind(name.name), ") i")
        indexes = []
        for index, text in self.sql.rows(Sql(listed, ' LEFT JOIN sqlite_master m USING (name) WHERE "unique"')):
            names = [part for (part,) in self.sql.rows(Sql("SELECT name FROM pragma_index_info(", bind(index), ")"))]
            plain = all(names) and "COLLATE" not in (text or "").upper()
            mentioned = tuple(names) if plain else names_in(text.partition("(")[2], columns)
            where = re.search(r"\)\s*where\b(.*)", text or "", re.IGNORECASE | re.DOTALL)
            indexes.append(UniqueIndex(mentioned, plain, where[1] if where else None))
        return indexes

    def indexed_columns(self, table: Table) -> set[str]:
        indexes = Sql("pragma_index_list(", bind(table.name), ") i, pragma_index_info(i.name) c")
        first = Sql("SELECT c.name FROM ", indexes, " WHERE c.seqno = 0 AND NOT i.partial")
        key = Sql("SELECT name FROM pragma_table_info(", bind(table.name), ") WHERE pk = 1")
        return {name for (name,) in self.sql.rows(Sql(first, " UNION ", key))}

    def widen_column(self, table: Table, column: Column) -> None:
        """SQLite cannot change a type, so the table is made again, or else a new column takes the old one's place."""
        if self._can_rebuild(table):
            self._rebuild(table, [column])
        else:
            self._replace_column(table, column)

    def _replace_column(self, table: Table, column: Column) -> None:
        old = self.dialect.quote(column.name)
        new = self.dialect.quote(f"{SCRATCH_PREFIX}wider")
        about = Sql(
            'SELECT "notnull", dflt_value FROM pragma_table_info(',
            bind(table.name),
            ") WHERE name = ",
            bind(column.name),
        )
        [(required, default)] = self.sql.rows(about)
        if required and default is None:
            raise errors.SchemaError(
                f"{table.name}.{column.name} must be widened to {column.type}, and SQLite cannot keep its NOT NULL "
                "while doing so. Recreate the table with that type; nothing was loaded."
            )
        rules = " NOT NULL" if required else ""
        if default is not None:
            rules += f" DEFAULT {default}"
        self.sql.execute(Sql("ALTER TABLE ", table, f" ADD {new} {column.type.native}{rules}"))
        self.sql.execute(Sql("UPDATE ", table, f" SET {new} = {old}"))
        self.sql.execute(Sql("ALTER TABLE ", table, f" DROP {old}"))
        self.sql.execute(Sql("ALTER TABLE ", table, f" RENAME {new} TO {old}"))

    def type_statements(self, table: Table, column: Column) -> list[str]:
        return []

    def change_key(self, table: Table, key: Sequence[Column], former: Sequence[Column], is_primary: bool) -> None:
        if not self._can_rebuild(table):
            super().change_key(table, key, former, is_primary)
            return
        names = [column.name for column in key]
        self._rebuild(table, [*key, *former], names if is_primary else None)
        if names[0] not in self.indexed_columns(table):
            self.add_index(table, names)

    def _can_rebuild(self, table: Table) -> bool:
        """Whether ``rebuild`` would keep everything that the table declares, and no foreign key refers to the table."""
        declaration = self.sql.scalar(Sql("SELECT sql FROM sqlite_master WHERE name = ", bind(table.name)))
        referring = 'SELECT 1 FROM sqlite_master m, pragma_foreign_key_list(m.name) k WHERE k."table" = '
        if self.sql.rows(Sql(referring, bind(table.name), " COLLATE NOCASE")):
            return False
        return not _LOST_IN_A_REBUILD.search(re.sub(r'"[^"]*"', "", declaration))

    def _rebuild(self, table: Table, changed: Sequence[Column], key: Sequence[str] | None = None) -> None:
        about = Sql("SELECT name, dflt_value FROM pragma_table_info(", bind(table.name), ") WHERE dflt_value NOT NULL")
        attached = "SELECT sql FROM sqlite_master WHERE type IN ('index', 'trigger') AND sql NOT NULL AND tbl_name = "
        afterwards = [text for (text,) in self.sql.rows(Sql(attached, bind(table.name)))]
        rebuild(self, table, changed, key, dict(self.sql.rows(about)), afterwards)

    def delete_some(self, table: Table, column: Expr, condition: Expr, limit: int) -> int:
        without_rowid = self.sql.scalar(Sql("SELECT wr FROM pragma_table_list(", bind(table.name), ")"))
        schema = self.describe(TableName(table.name))
        key = self.dialect.quote(*schema.key) if schema and without_rowid else "_rowid_"
        some = sa.select(Sql(key)).select_from(table).where(condition).limit(limit).correlate(None)
        return self.sql.execute(sa.delete(table).where(Sql(f"({key}) IN (", some, ")")))

    def size(self, table: Table) -> int:
        """The size of the whole file, since its tables share their free pages."""
        return int(self.sql.scalar("PRAGMA page_count") * self.sql.scalar("PRAGMA page_size"))

    def compact(self, table: Table, full: bool) -> str:
        if full or self.sql.scalar("PRAGMA journal_mode") == "wal":
            self.sql.execute("VACUUM")
            self.sql.rows("PRAGMA wal_checkpoint(PASSIVE)")
            return "VACUUM"
        if self.sql.scalar("PRAGMA auto_vacuum") != 2:
            self.sql.execute(Sql("ANALYZE ", table))
            return "ANALYZE only (VACUUM would block this file's readers; full=True allows it)"
        while self.sql.scalar("PRAGMA freelist_count"):
            with self.sql.errors("VACUUM"):  # execute() would step it once, and free one page
                self.sql.driver.executescript("PRAGMA incremental_vacuum(1000)")
        return "PRAGMA incremental_vacuum"
