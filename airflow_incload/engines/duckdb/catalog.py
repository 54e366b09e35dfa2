"""DuckDB's catalog: describing, creating, altering and compacting tables."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.errors import SchemaError
from airflow_incload.core.run import log
from airflow_incload.core.schema import Column, Kind, Schema, TableName
from airflow_incload.engines import statements
from airflow_incload.engines.catalog import TRIGGER, Catalog, UniqueIndex
from airflow_incload.engines.duckdb import types
from airflow_incload.engines.duckdb.version import SINCE_2
from airflow_incload.engines.rebuild import rebuild
from airflow_incload.engines.sql_text import names_in
from airflow_incload.engines.statements import Expr, Sql, Table, bind, literal

_MOST_STEPS = 10**9  # about half a minute of nextval


class DuckDBCatalog(Catalog):
    def _find(self, name: TableName) -> list[Any]:
        """Look for a table, and only then for a view. Listing views makes DuckDB define all its built-in ones."""
        return self._named("table", name.schema, [name.name]) or self._named("view", name.schema, [name.name])

    def _named(self, kind: str, schema: str | None, names: Sequence[str]) -> list[Any]:
        """The name and schema of each of these tables or views, as they are stored."""
        wanted = ", ".join(f"lower({literal(name)})" for name in names)
        return self.sql.rows(
            f"SELECT {kind}_name, schema_name FROM duckdb_{kind}s() WHERE database_name = current_database() "
            f"AND lower(schema_name) = lower({literal(schema or 'main')}) AND lower({kind}_name) IN ({wanted})"
        )

    def has_table(self, name: TableName) -> bool:
        return bool(self._find(name))

    def existing_tables(self, schema: str | None, needed: str, others: Sequence[str]) -> set[str]:
        found = {name.lower() for name, _ in self._named("table", schema, [needed, *others])}
        return {name for name in (needed, *others) if name.lower() in found}

    def resolve(self, name: TableName) -> TableName:
        if stored := self._find(name):
            return TableName(*stored[0])
        return TableName(name.name, name.schema or "main")

    def describe(self, name: TableName) -> Schema | None:
        if not self._find(name):
            return None
        rows = self.sql.rows(Sql("DESCRIBE ", statements.table(name)))
        # DuckDB 1 has no flag for a generated column, but only DESCRIBE leaves its expression out of the defaults.
        computed = self._listed("column_name", "duckdb_columns()", name, "column_default IS NOT NULL")
        columns = []
        key = []
        for column, native, null, role, default, *_ in rows:
            is_generated = column in computed and default is None
            columns.append(Column(column, types.parse(native), null == "YES", is_generated))
            if role == "PRI":
                key.append(column)
        return Schema(tuple(columns), tuple(key))

    def describe_query(self, query: Sql) -> list[Column]:
        return [Column(name, types.parse(native)) for name, native, *_ in self.sql.rows(Sql("DESCRIBE ", query))]

    def _listed(self, what: str, function: str, name: TableName, condition: str = "true") -> list[Any]:
        where = Sql("schema_name = ", bind(name.schema or "main"), " AND table_name = ", bind(name.name))
        listed = f"SELECT {what} FROM {function} WHERE database_name = current_database() AND {condition} AND "
        return [value for (value,) in self.sql.rows(Sql(listed, where))]

    def interceptors(self, name: TableName) -> list[str]:
        has_triggers = SINCE_2 and self._listed("1", "duckdb_triggers()", name)
        return [TRIGGER] if has_triggers else []

    def is_referenced(self, name: TableName) -> bool:
        """Whether a foreign key refers to the table."""
        listed = "SELECT 1 FROM duckdb_constraints() WHERE lower(referenced_table) = lower("
        return bool(self.sql.rows(Sql(listed, bind(name.name), ")")))

    def unique_indexes(self, name: TableName, columns: Sequence[str]) -> list[UniqueIndex]:
        is_unique = "constraint_type IN ('UNIQUE', 'PRIMARY KEY')"
        constraints = self._listed("constraint_column_names", "duckdb_constraints()", name, is_unique)
        indexes = self._listed("expressions", "duckdb_indexes()", name, "is_unique")
        unique = [UniqueIndex(tuple(names)) for names in constraints]
        unique += [UniqueIndex(names_in(text, columns), plain="(" not in text) for text in indexes]
        return unique

    def advance_sequences(self, table: Table, columns: Sequence[str]) -> list[str]:
        for name, type_, *_, default, _ in self.sql.rows(Sql("DESCRIBE ", table)):
            sequence = re.fullmatch(r"nextval\(('.*')\)", default or "")
            if sequence and name in columns and types.parse(type_).kind is Kind.INTEGER:
                top = self.sql.scalar(sa.select(sa.func.max(table.c[name])))
                # DuckDB cannot read a sequence without advancing it.
                following = self.sql.scalar(f"SELECT nextval({sequence[1]})")
                if top is not None and top > following:
                    self._advance(sequence[1], following, top)
        return []

    def _advance(self, sequence: str, value: int, top: int) -> None:
        if SINCE_2:
            self.sql.rows(f"SELECT setval({sequence}, {top:d})")
            return
        step = self.sql.scalar(f"SELECT nextval({sequence})") - value
        if step <= 0:
            return
        steps = (top - value) // step
        if steps <= _MOST_STEPS:
            self.sql.rows(f"SELECT max(nextval({sequence})) FROM range({max(steps - 1, 0):d})")
        else:
            log.warning("DuckDB 1 cannot advance the sequence %s as far as the loaded id %s.", sequence, top)

    def indexed_columns(self, table: Table) -> set[str]:
        """Every column, since DuckDB reads ranges by the lowest and highest values that each row group records."""
        return set(self._listed("column_name", "duckdb_columns()", TableName(table.name, table.schema)))

    def add_index(self, table: Table, names: Sequence[str]) -> None:
        """Do nothing: DuckDB's joins and range scans use no index, and an index would block ALTER TABLE."""

    def widen_column(self, table: Table, column: Column) -> None:
        """DuckDB cannot change the type of a key's column, so the table is made again."""
        if not self._is_in_key(table, column):
            super().widen_column(table, column)
            return
        if not self._can_rebuild(table):
            raise SchemaError(
                f"{table.name}.{column.name} must be changed to {column.type}, and DuckDB cannot alter a key. Make the "
                "table again with that type; nothing was loaded."
            )
        self._rebuild(table, [column])

    def empty_and_retype(self, table: Table, column: Column) -> None:
        """Do both in one statement. After an UPDATE in the same transaction, ALTER would still cast the old values."""
        if not column.nullable:
            super().empty_and_retype(table, column)
            return
        name = self.dialect.quote(column.name)
        native = column.type.native
        self.sql.execute(Sql("ALTER TABLE ", table, f" ALTER {name} TYPE {native} USING CAST(NULL AS {native})"))

    def type_statements(self, table: Table, column: Column) -> list[str]:
        return [] if self._is_in_key(table, column) else super().type_statements(table, column)

    def _is_in_key(self, table: Table, column: Column) -> bool:
        schema = self.describe(TableName(table.name, table.schema))
        return schema is not None and column.name in schema.key

    def change_key(self, table: Table, key: Sequence[Column], former: Sequence[Column], is_primary: bool) -> None:
        if not self._can_rebuild(table):
            super().change_key(table, key, former, is_primary)
            return
        names = [column.name for column in key]
        self._rebuild(table, [*key, *former], names if is_primary else None)

    def _can_rebuild(self, table: Table) -> bool:
        """Whether ``rebuild`` would keep everything that the table declares, and no foreign key refers to the table."""
        name = TableName(table.name, table.schema)
        others = self._listed("1", "duckdb_constraints()", name, "constraint_type NOT IN ('PRIMARY KEY', 'NOT NULL')")
        generated = [column for column in (self.describe(name) or Schema(())).columns if column.generated]
        return not (others or generated or self.interceptors(name) or self.is_referenced(name))

    def _rebuild(self, table: Table, changed: Sequence[Column], key: Sequence[str] | None = None) -> None:
        name = TableName(table.name, table.schema)
        defaults = self._listed("[column_name, column_default]", "duckdb_columns()", name, "column_default IS NOT NULL")
        afterwards = [*self._listed("sql", "duckdb_indexes()", name), *self._comment_statements(name)]
        rebuild(self, table, changed, key, dict(defaults), afterwards)

    def delete_some(self, table: Table, column: Expr, condition: Expr, limit: int) -> int:
        if any(each.name.lower() == "rowid" for each in table.c):  # such a column hides DuckDB's own rowid
            return self.sql.execute(sa.delete(table).where(condition))
        some = sa.select(Sql("rowid")).select_from(table).where(condition).limit(limit).correlate(None)
        return self.sql.execute(sa.delete(table).where(Sql("rowid IN (", some, ")"), condition))

    def size(self, table: Table) -> int | None:
        """The blocks in use in the whole file. DuckDB reuses free ones, but seldom shrinks the file."""
        used = "SELECT used_blocks * block_size FROM pragma_database_size() WHERE database_name = current_database()"
        return int(self.sql.scalar(used))

    def compact(self, table: Table, full: bool) -> str:
        """A checkpoint merges only row groups that have lost many rows, so a full compaction rewrites the table."""
        if full:
            self._rewrite(table)
        self.sql.execute("CHECKPOINT")
        return "rewrite and CHECKPOINT" if full else "CHECKPOINT"

    def _rewrite(self, table: Table) -> None:
        name = TableName(table.name, table.schema)
        self.sql.begin_write(name)
        columns = (self.describe(name) or Schema(())).columns
        stored = self.dialect.quote(*(column.name for column in columns if not column.generated))
        self.sql.execute(Sql(f"CREATE TEMPORARY TABLE _incload_copy AS SELECT {stored} FROM ", table))
        emptying = [sa.delete(table)] if SINCE_2 else self._recreate_statements(name)
        for statement in emptying:
            self.sql.execute(statement)
        self.sql.execute(Sql("INSERT INTO ", table, f" ({stored}) FROM _incload_copy"))
        self.sql.execute("DROP TABLE _incload_copy")
        self.sql.commit()

    def _recreate_statements(self, name: TableName) -> list[Sql]:
        """Statements that make the table anew. DuckDB 1 never frees the deleted rows of a table with an index."""
        table = statements.table(name)
        made = [*self._listed("sql", "duckdb_tables()", name), *self._listed("sql", "duckdb_indexes()", name)]
        return [Sql("DROP TABLE ", table), *map(Sql, made), *self._comment_statements(name)]

    def _comment_statements(self, name: TableName) -> list[Sql]:
        table = statements.table(name)
        steps = []
        for text in self._listed("comment", "duckdb_tables()", name, "comment IS NOT NULL"):
            steps.append(Sql("COMMENT ON TABLE ", table, f" IS {literal(text)}"))
        for column, text in self._listed("[column_name, comment]", "duckdb_columns()", name, "comment IS NOT NULL"):
            steps.append(Sql("COMMENT ON COLUMN ", table, f".{self.dialect.quote(column)} IS {literal(text)}"))
        return steps
