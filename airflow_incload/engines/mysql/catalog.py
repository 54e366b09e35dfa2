"""MySQL's catalog: describing, creating, altering and compacting tables."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from airflow_incload.core import errors
from airflow_incload.core.schema import Column, ColumnType, Schema, TableName
from airflow_incload.engines import statements
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.catalog import TRIGGER, Catalog, Check, TableIds, UniqueIndex
from airflow_incload.engines.dialect import Dialect
from airflow_incload.engines.mysql import types
from airflow_incload.engines.mysql.connection import MySQLConnection
from airflow_incload.engines.statements import Expr, Sql, Table, bind

_NO_SUCH_TABLE = 1146
_OF_PRIMARY_KEY = " WHERE Key_name = 'PRIMARY'"
_KEY_NAME = 2
_PLACE_IN_KEY = 3
_COLUMN_IN_KEY = 4
"""These three are the places of fields in a row of SHOW KEYS."""
_ROW_ID = "_incload_id"
"""The invisible primary key that a keyless table gets on a server that requires one."""
_KEY_SETTINGS = ("sql_require_primary_key", "sql_generate_invisible_primary_key", "innodb_force_primary_key")
_HASH_JOINS = {"join_cache_level": 4, "join_buffer_size": 2**26, "join_buffer_space_limit": 2**27}
# MariaDB prints a column's constraint on the column's line. A constraint that is not enforced ends in a comment.
_CHECK = re.compile(r"^  (?:CONSTRAINT `(.*?)`|`.*) CHECK (\(.*\)),?$", re.MULTILINE)
_PREFIX = "(100)"
_LONGEST_INDEXED = 255
"""The longest varchar that is indexed whole. Three columns of this length still fit in one index."""
_PLAIN_INDEX = re.compile(r"^ +KEY (`(?:[^`]|``)+`) (\(`.*?),?$", re.MULTILINE)


class MySQLCatalog(Catalog):
    sql: MySQLConnection
    scratch_kind = "TEMPORARY TABLE"

    def __init__(self, sql: MySQLConnection, dialect: Dialect) -> None:
        super().__init__(sql, dialect)
        self._remembered: Answer[dict[TableName, Answer[Schema]]] = Answer.of({})
        self._created: dict[TableName, str] = {}

    @contextmanager
    def cached(self, names: Sequence[TableName]) -> Iterator[None]:
        before = self._remembered
        created = self._created
        if len(names) > 1:
            self._created = {}
            self._remembered = Answer.later(lambda: self._queue_descriptions(names))
        try:
            yield
        finally:
            self._remembered = before
            self._created = created

    def _queue_descriptions(self, names: Sequence[TableName]) -> dict[TableName, Answer[Schema]]:
        """Missing tables are left out, since the server would stop at each of them."""
        wanted = list(dict.fromkeys(map(self.resolve, names)))
        for schema in {name.schema for name in wanted}:
            self._created |= self._creation_times(schema, [name.name for name in wanted if name.schema == schema])
        return {name: self._queue_description(name) for name in wanted if name in self._created}

    def _creation_times(self, schema: str | None, names: Sequence[str]) -> dict[TableName, str]:
        """When each table was created, for those on which the user has any privilege. A view's time is empty."""
        listing = "SELECT table_name, IF(table_type = 'VIEW', NULL, create_time) FROM information_schema.tables"
        is_wanted = sa.column("table_name").in_(names) if len(names) > 1 else sa.column("table_name") == names[0]
        rows = self.sql.rows(Sql(listing, " WHERE table_schema = ", bind(schema), " AND ", is_wanted))
        return {TableName(name, schema): str(time or "") for name, time in rows}

    def _queue_description(self, name: TableName) -> Answer[Schema]:
        table = statements.table(name)
        columns = self.sql.queue_read(Sql("SHOW FULL COLUMNS FROM ", table))
        key = self.sql.queue_read(Sql("SHOW KEYS FROM ", table, _OF_PRIMARY_KEY))
        return columns.then(lambda rows: self._schema(rows, key.get()))

    def _describe_alone(self, name: TableName) -> Schema:
        table = statements.table(name)
        columns = self.sql.rows(Sql("SHOW FULL COLUMNS FROM ", table))
        return self._schema(columns, self.sql.rows(Sql("SHOW KEYS FROM ", table, _OF_PRIMARY_KEY)))

    def _listed(self, schema: str | None) -> set[str]:
        """The tables on which the user has any privilege."""
        listing = Sql("SELECT table_name FROM information_schema.tables WHERE table_schema = ", bind(schema))
        return {table for (table,) in self.sql.rows(listing)}

    def existing_tables(self, schema: str | None, needed: str, others: Sequence[str]) -> set[str]:
        listed = self._listed(schema) & {needed, *others}
        if needed in listed:
            return listed
        return listed | super().existing_tables(schema, needed, others)  # it raises if the table is only hidden

    def resolve(self, name: TableName) -> TableName:
        return TableName(name.name, name.schema or self.sql.database)

    def describe(self, name: TableName) -> Schema | None:
        try:
            remembered = self._remembered.get().get(name)
            return remembered.get() if remembered else self._describe_alone(name)
        except errors.PermanentError as error:
            if str(error).endswith(f"({_NO_SUCH_TABLE})"):
                return None
            raise

    def _schema(self, rows: list[Any], key: list[Any]) -> Schema:
        columns = []
        for field, native, collation, null, _, _, extra, *_ in rows:
            if field == _ROW_ID:
                continue
            if isinstance(native, bytes):
                native = native.decode()
            is_generated = bool(re.search("(VIRTUAL|STORED) GEN", extra))
            columns.append(Column(field, types.parse(native, collation or ""), null == "YES", is_generated))
        key_names = [row[_COLUMN_IN_KEY] for row in key]
        return Schema(tuple(columns), tuple(name for name in key_names if name != _ROW_ID))

    def describe_query(self, query: Sql) -> list[Column]:
        # The DB-API description says neither what is unsigned nor what is binary.
        fields = self.sql.cursor(Sql("SELECT * FROM (", query, "\n) q LIMIT 0"))._result.fields
        return [Column(field.name, types.of_field(field)) for field in fields]

    def ids(self, name: TableName) -> TableIds:
        """Identify the table by its creation time, since a user who has only SELECT sees no table id.

        Most migrations reset that time. It is precise to the second.
        """
        if name in self._remembered.get() and name in self._created:
            return TableIds(storage=self._created[name])
        return TableIds(storage="".join(self._creation_times(name.schema, [name.name]).values()))

    def _about(self, what: str, schema: str | None, name: str) -> Any:
        where = Sql(" WHERE table_schema = ", bind(schema), " AND table_name = ", bind(name))
        return self.sql.scalar(Sql(f"SELECT {what} FROM information_schema.tables t", where))

    def interceptors(self, name: TableName) -> list[str]:
        """MySQL shows triggers only to a user who may create them."""
        listed = "SELECT 1 FROM information_schema.triggers WHERE event_object_schema = "
        found = self.sql.rows(Sql(listed, bind(name.schema), " AND event_object_table = ", bind(name.name)))
        return [TRIGGER] if found else []

    def unique_indexes(self, name: TableName, columns: Sequence[str]) -> list[UniqueIndex]:
        parts = defaultdict[str, list[str]](list)
        for row in self.sql.rows(Sql("SHOW KEYS FROM ", statements.table(name), " WHERE Non_unique = 0")):
            index_parts = parts[row[_KEY_NAME]]  # an index on expressions alone is listed too, with no column
            if column := row[_COLUMN_IN_KEY]:
                index_parts.append(column)
        return [UniqueIndex(tuple(names)) for names in parts.values()]

    def checks(self, name: TableName, columns: Sequence[str]) -> list[Check]:
        constraints = []
        for label, condition in _CHECK.findall(self._definition(statements.table(name))):
            places = {column: condition.find(self.dialect.quote(column)) for column in columns}
            named = sorted((column for column in columns if places[column] >= 0), key=places.__getitem__)
            constraints.append(Check(label, condition, tuple(named)))
        return constraints

    def _definition(self, table: Table) -> str:
        """The table's CREATE TABLE statement. Empty for a user who has privileges only on some of its columns."""
        try:
            return str(self.sql.rows(Sql("SHOW CREATE TABLE ", table))[0][1])
        except errors.PrivilegeError:
            return ""

    def self_updating(self, name: TableName) -> list[str]:
        rows = self.sql.rows(Sql("SHOW COLUMNS FROM ", statements.table(name)))
        return [field for field, _, _, _, _, extra, *_ in rows if "on update" in extra.lower()]

    def check_target(self, name: TableName) -> None:
        atomic = "(SELECT transactions FROM information_schema.engines e WHERE e.engine = t.engine)"
        if self._about(atomic, name.schema, name.name) == "NO":
            raise errors.RefusedError(
                f"{name} has a storage engine without transactions, so a failed load could not be undone. "
                f"Run ALTER TABLE {self.quoted(statements.table(name))} ENGINE=InnoDB; nothing was loaded."
            )

    def expect_joins(self, table: Table, keys: Sequence[str]) -> None:
        """MariaDB uses a hash join only when that is enabled, and then prefers it to any index."""
        if self.sql.is_mariadb:
            is_hashed = self.indexed_columns(table).isdisjoint(keys)
            values = (f"{name} = {value if is_hashed else 'DEFAULT'}" for name, value in _HASH_JOINS.items())
            self.sql.execute(f"SET {', '.join(values)}")

    def indexed_columns(self, table: Table) -> set[str]:
        rows = self.sql.rows(Sql("SHOW KEYS FROM ", table))
        return {row[_COLUMN_IN_KEY] for row in rows if int(row[_PLACE_IN_KEY]) == 1}

    def _indexed(self, table: Table, names: Sequence[str]) -> str:
        """Text and blobs can be indexed only by a prefix."""
        declared = {row[0]: str(row[1]) for row in self.sql.rows(Sql("SHOW COLUMNS FROM ", table))}
        parts = []
        for name in names:
            prefix = _PREFIX if re.search("(text|blob)$", declared[name]) else ""
            parts.append(self.dialect.quote(name) + prefix)
        return ", ".join(parts)

    def create_table(self, table: Table, columns: Sequence[Column], key: Sequence[str] = ()) -> None:
        self.sql.execute("SET default_storage_engine = InnoDB")
        super().create_table(table, columns, key)

    def rename_table(self, table: Table, name: str) -> None:
        """Qualify the new name, or the table would move to the default schema."""
        self.sql.execute(Sql("RENAME TABLE ", table, " TO ", statements.table(TableName(name, table.schema))))

    def _definitions(self, columns: Sequence[Column], key: Sequence[str] = ()) -> list[str]:
        parts = super()._definitions(columns, key)
        if key or not self._requires_primary_key:
            return parts
        # The server's own generated key would clash with a source's, which is also named my_row_id.
        hidden = "INVISIBLE" if self.sql.is_mariadb else "/*!80023 INVISIBLE */"
        return [*parts, f"{_ROW_ID} bigint unsigned NOT NULL AUTO_INCREMENT {hidden} PRIMARY KEY"]

    @cached_property
    def _requires_primary_key(self) -> bool:
        """Whether the server demands a primary key. Turning that off takes a privilege that hosts withhold."""
        settings = self.sql.rows(f"SHOW VARIABLES WHERE Variable_name IN {_KEY_SETTINGS}")
        return any(value == "ON" for _, value in settings)

    def type_statements(self, table: Table, column: Column) -> list[str]:
        """MODIFY restates the whole column, so its default, comment and the rest are copied over."""
        definition = self.sql.rows(Sql("SHOW CREATE TABLE ", table))[0][1]
        name = self.dialect.quote(column.name)
        line = next(line for line in map(str.strip, definition.splitlines()) if line.startswith(f"{name} "))
        rest = re.sub(r"^\w+(\((?:'(?:[^']|'')*'|[^)])*\))?( unsigned)?( zerofill)?", "", line[len(name) + 1 :])
        if not column.type.collation:
            rest = re.sub(r"^( CHARACTER SET \w+)?( COLLATE \w+)?", "", rest)
        elif not re.match(" (CHARACTER SET|COLLATE) ", rest):
            rest = f" COLLATE {column.type.collation}{rest}"
        actions = [f"MODIFY {name} {column.type.native}{rest.removesuffix(',')}"]
        if _is_long(column.type):
            actions += _indexes_by_prefix(definition, name)
        return [f"ALTER TABLE {self.quoted(table)} {', '.join(actions)}"]

    def change_key(self, table: Table, key: Sequence[Column], former: Sequence[Column], is_primary: bool) -> None:
        """Change the key in one statement, so that the table never lacks one.

        The new key's columns may need types that can be indexed.
        """
        names = [column.name for column in key]
        actions = [f"MODIFY {self.dialect.declare(column)}" for column in (*key, *former)]
        if is_primary:
            actions = ["DROP PRIMARY KEY", *actions, f"ADD PRIMARY KEY ({self.dialect.quote(*names)})"]
        self.sql.execute(Sql("ALTER TABLE ", table, f" {', '.join(actions)}"))
        if names[0] not in self.indexed_columns(table):
            self.add_index(table, names)

    def delete_some(self, table: Table, column: Expr, condition: Expr, limit: int) -> int:
        return self.sql.execute(Sql(sa.delete(table).where(condition), f" LIMIT {limit:d}"))

    def size(self, table: Table) -> int:
        self.sql.rows(Sql("ANALYZE TABLE ", table))
        return int(self._about("data_length + index_length + data_free", table.schema, table.name))

    def compact(self, table: Table, full: bool) -> str:
        """Rebuild with ALTER TABLE, which fails if it cannot work online.

        OPTIMIZE TABLE would lock the table instead.
        """
        method = "FORCE" if full else "FORCE, ALGORITHM=INPLACE, LOCK=NONE"
        self.sql.execute(Sql("ALTER TABLE ", table, f" {method}"))
        return f"ALTER TABLE {method}"


def _is_long(type_: ColumnType) -> bool:
    if type_.native.startswith(("varchar", "varbinary")):
        return (type_.size or 0) > _LONGEST_INDEXED
    return type_.native.endswith(("text", "blob"))


def _indexes_by_prefix(definition: str, quoted: str) -> list[str]:
    """The ALTER TABLE actions that limit plain indexes to a prefix of a column that becomes too long to index whole."""
    whole_column = re.compile(rf"((?:^\(|,){re.escape(quoted)})(?!\()")
    actions = []
    for index, parts in _PLAIN_INDEX.findall(definition):
        if whole_column.search(parts) and ",(" not in parts:  # ",(" starts an expression
            shortened = whole_column.sub(rf"\1{_PREFIX}", parts)
            actions += [f"DROP INDEX {index}", f"ADD INDEX {index} {shortened}"]
    return actions
