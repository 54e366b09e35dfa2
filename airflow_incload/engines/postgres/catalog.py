"""PostgreSQL's catalog: describing, creating, altering and compacting tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import sqlalchemy as sa

from airflow_incload.core import errors
from airflow_incload.core.schema import Column, ColumnType, Schema, TableName
from airflow_incload.engines import statements
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.catalog import POLICY, TRIGGER, BlockingView, Catalog, TableIds, UniqueIndex
from airflow_incload.engines.dialect import Dialect
from airflow_incload.engines.postgres import types
from airflow_incload.engines.postgres.connection import PostgresConnection
from airflow_incload.engines.postgres.enums import Enums
from airflow_incload.engines.postgres.tables import TableDefinition, TableDefinitions
from airflow_incload.engines.sql_text import names_in
from airflow_incload.engines.statements import Expr, Sql, Table, bind

_PARTS = """WITH RECURSIVE parts(oid) AS (
    SELECT to_regclass(%s)::oid UNION SELECT inhrelid FROM pg_inherits JOIN parts ON inhparent = oid)"""
# UPDATE and DELETE fail on a published table that has no replica identity.
_KEYLESS = f"""{_PARTS} SELECT oid::regclass::text FROM parts JOIN pg_class c USING (oid)
    WHERE relkind = 'r' AND relreplident = 'd' AND pg_has_role(relowner, 'USAGE')
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)"""
_IS_PUBLISHED = f"""{_PARTS} SELECT FROM parts JOIN pg_class USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
    JOIN pg_publication_tables ON (schemaname, tablename) = (nspname, relname) JOIN pg_publication USING (pubname)
    WHERE pubupdate OR pubdelete"""
# Asked of the catalog, since to_regclass may answer from a cache that predates a wait for a lock.
_EXISTING = """SELECT relname::text FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = %s AND relname = ANY (%s::name[])"""
# Foreign keys are internal triggers. A partition's triggers fire for rows that are written to its parent.
_INTERCEPTORS = """SELECT EXISTS (SELECT FROM pg_trigger WHERE NOT tgisinternal AND tgenabled <> 'D'
        AND tgrelid IN (SELECT relid FROM pg_partition_tree(c.oid) UNION SELECT c.oid)),
    relhasrules, row_security_active(c.oid) FROM pg_class c WHERE c.oid = """

_UNIQUE = """SELECT array(SELECT attname::text FROM pg_attribute
        WHERE attrelid = indrelid AND attnum = ANY ((indkey::int2[])[:indnkeyatts - 1])),
    pg_get_expr(indexprs, indrelid), pg_get_expr(indpred, indrelid)
    FROM pg_index WHERE indisunique AND indimmediate AND indrelid = """

# An identity's sequence depends on its column, and a default depends on its sequence.
_SEQUENCES = """SELECT attname, seqrelid::bigint,
        has_sequence_privilege(seqrelid, 'UPDATE') AND has_sequence_privilege(seqrelid, 'SELECT, USAGE')
    FROM pg_attribute, LATERAL (
        SELECT objid FROM pg_depend WHERE (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)
            AND deptype = 'i'
        UNION SELECT refobjid FROM pg_attrdef d JOIN pg_depend ON (classid, objid) = ('pg_attrdef'::regclass, d.oid)
            WHERE (adrelid, adnum) = (attrelid, attnum)) behind
    JOIN pg_sequence ON seqrelid = behind.objid
    WHERE (attidentity <> '' OR atthasdef) AND atttypid IN (20, 21, 23) AND attrelid = """

# INSERT ... ON CONFLICT first treats each row as a new one: it fires insert triggers, checks constraints that stored
# rows need not meet, and needs the rights to insert and to update. It matches keys by the index's own equality.
# Before version 15, the triggers that a partition has from its parent pass for internal ones.
_CAN_MERGE = """SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    JOIN pg_index key ON indrelid = c.oid AND indisprimary AND indimmediate
    WHERE (nspname, relname) = (%s, %s) AND relname <> 'excluded'
        AND relkind = 'r' AND relam = (SELECT oid FROM pg_am WHERE amname = 'heap')
        AND NOT (relhassubclass OR relispartition OR relhasrules OR relrowsecurity) AND relreplident <> 'n'
        AND has_table_privilege(c.oid, 'SELECT') AND has_table_privilege(c.oid, 'INSERT')
        AND has_table_privilege(c.oid, 'UPDATE')
        AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal AND tgenabled <> 'D')
        AND NOT EXISTS (SELECT FROM pg_index other
            WHERE other.indrelid = c.oid AND (other.indisexclusion OR other.indisunique AND NOT other.indisprimary))
        AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = c.oid AND NOT convalidated)
        AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND NOT attisdropped
            AND (attidentity <> '' OR atthasdef AND atttypid IN (20, 21, 23)))
        AND NOT EXISTS (SELECT FROM unnest(key.indclass::oid[], key.indcollation::oid[]) part(class, collation_id)
            JOIN pg_opclass o ON o.oid = class JOIN pg_collation co ON co.oid = collation_id
            WHERE opcname <> 'text_ops' OR NOT collisdeterministic)"""

_PRIMARY_KEY = "SELECT conname::text FROM pg_constraint WHERE conrelid = to_regclass(%s) AND contype = 'p'"
# A view depends on a column through its rule. Views that read such a view must be dropped before it.
_VIEWS = """WITH RECURSIVE readers(oid, depth) AS (
        SELECT ev_class, 1 FROM pg_depend JOIN pg_rewrite r ON (classid, objid) = ('pg_rewrite'::regclass, r.oid)
            JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
        WHERE refclassid = 'pg_class'::regclass AND attrelid = to_regclass(%s) AND attname = %s AND ev_type = '1'
        UNION SELECT ev_class, depth + 1 FROM readers JOIN pg_depend ON refobjid = readers.oid
            JOIN pg_rewrite r ON (classid, objid) = ('pg_rewrite'::regclass, r.oid)
        WHERE refclassid = 'pg_class'::regclass AND ev_class <> readers.oid AND ev_type = '1' AND depth < 100)
    SELECT name, kind, coalesce(' WITH (' || array_to_string(reloptions, ', ') || ')', ''), pg_get_viewdef(c.oid),
        format('ALTER %%s %%s OWNER TO %%s', kind, name, relowner::regrole) || array(
            SELECT format('GRANT %%s ON %%s TO %%s', privilege_type, name,
                CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
            FROM aclexplode(relacl) WHERE grantee <> relowner)
            || array(SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = c.oid)
    FROM (SELECT oid, max(depth) AS depth FROM readers GROUP BY oid) deepest
    JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace,
    LATERAL (SELECT format('%%I.%%I', nspname, relname),
        CASE relkind WHEN 'm' THEN 'MATERIALIZED VIEW' ELSE 'VIEW' END) described(name, kind)
    ORDER BY depth, name"""


class PostgresCatalog(Catalog):
    sql: PostgresConnection
    scratch_suffix = " ON COMMIT DROP"

    def __init__(self, sql: PostgresConnection, dialect: Dialect) -> None:
        super().__init__(sql, dialect)
        self._reader = TableDefinitions(sql)
        self._remembered: dict[TableName, TableDefinition | None] = {}

    @contextmanager
    def cached(self, names: Sequence[TableName]) -> Iterator[None]:
        before = self._remembered
        if not before.keys() >= set(names):
            self._remembered = self._look_up(names)
        try:
            yield
        finally:
            self._remembered = before

    def _look_up(self, names: Sequence[TableName]) -> dict[TableName, TableDefinition | None]:
        """Each table's definition, or None if it is missing, under both the given name and the qualified one."""
        existing = self._reader.of(names)
        definitions: dict[TableName, TableDefinition | None] = {}
        for name in names:
            if name not in existing:
                definitions[name] = None
                definitions[self._in_schema(name)] = None
        definitions.update(existing)
        for definition in existing.values():
            definitions[definition.name] = definition
        return definitions

    def _definition(self, name: TableName) -> TableDefinition | None:
        return self._remembered[name] if name in self._remembered else self._reader.of([name]).get(name)

    def _in_schema(self, name: TableName) -> TableName:
        """The name, qualified with the schema in which it would be created."""
        return name if name.schema else TableName(name.name, self._current_schema)

    @cached_property
    def _current_schema(self) -> str | None:
        return self.sql.scalar("SELECT current_schema()")  # type: ignore[no-any-return]

    def _name(self, table: Table) -> Expr:
        return bind(self.quoted(table))

    def resolve(self, name: TableName) -> TableName:
        if len(name.name.encode()) > 63:
            raise errors.ConfigError(f"PostgreSQL would cut the table name {name.name} to 63 bytes.")
        found = None if name.schema else self._definition(name)
        return found.name if found else self._in_schema(name)

    def has_table(self, name: TableName) -> bool:
        return bool(self._remembered.get(name) or self.existing_tables(name.schema, name.name, ()))

    def existing_tables(self, schema: str | None, needed: str, others: Sequence[str]) -> set[str]:
        return {name for (name,) in self.sql.ask(_EXISTING, schema, [needed, *others])}

    def describe(self, name: TableName) -> Schema | None:
        return self.queue_describe(name).get()

    def describe_again(self, name: TableName) -> Schema | None:
        return self._as_target(self._reader.of([name]).get(name))

    def queue_describe(self, name: TableName) -> Answer[Schema | None]:
        if name in self._remembered:
            return Answer.of(self._as_target(self._remembered[name]))
        return self._reader.queue([name]).then(lambda found: self._as_target(found.get(name)))

    def _as_target(self, found: TableDefinition | None) -> Schema | None:
        if found is None:
            return None
        version = self.sql.version
        if version >= 14:
            return found.schema
        columns = tuple(replace(column, type=types.as_on(version, column.type)) for column in found.schema.columns)
        return replace(found.schema, columns=columns)

    def describe_source(self, name: TableName) -> Schema | None:
        found = self._definition(name)
        if found is None:
            return None
        if found.is_enforced:
            return found.schema
        columns = tuple(replace(column, nullable=True) for column in found.schema.columns)
        return Schema(columns, found.schema.key, unique=False)

    def refuse_hidden_rows(self) -> None:
        self.sql.refuses_hidden_rows = True

    def has_row_security(self, name: TableName) -> bool:
        found = self._definition(name)
        return found is not None and found.has_row_security

    def may_hide_rows(self, name: TableName | None) -> bool:
        found = self._definition(name) if name else None
        return found is None or found.is_view or found.has_row_security

    def parts(self, table: Table) -> list[int]:
        """The oids of the table, its partitions and its children."""
        return [oid for (oid,) in self.sql.ask(f"{_PARTS} SELECT oid FROM parts ORDER BY 1", self.quoted(table))]

    def check_target(self, name: TableName) -> None:
        self._ensure_replica_identity(statements.table(name))

    def create_table(self, table: Table, columns: Sequence[Column], key: Sequence[str] = ()) -> None:
        super().create_table(table, columns, key)
        if not key:
            self._ensure_replica_identity(table)

    def add_key(self, table: Table, key: Sequence[str]) -> None:
        super().add_key(table, key)
        if self._has_publications:
            self.sql.queue(Sql("ALTER TABLE ", table, " REPLICA IDENTITY DEFAULT"))

    @cached_property
    def _has_publications(self) -> bool:
        return bool(self.sql.ask("SELECT FROM pg_publication LIMIT 1"))

    def _ensure_replica_identity(self, table: Table) -> None:
        if not self._has_publications:
            return
        name = self.quoted(table)
        keyless = self.sql.ask(_KEYLESS, name)
        if keyless and self.sql.ask(_IS_PUBLISHED, name):
            for (part,) in keyless:
                self.sql.execute(f"ALTER TABLE {part} REPLICA IDENTITY FULL")

    def describe_query(self, query: Sql) -> list[Column]:
        cursor = self.sql.cursor(Sql("SELECT * FROM (", query, "\n) q LIMIT 0"))
        result = cursor.pgresult
        kinds = self._reader.types([(result.ftype(n), result.fmod(n)) for n in range(result.nfields)])
        return [Column(field.name, type_) for field, type_ in zip(cursor.description, kinds, strict=True)]

    def drop_scratch(self) -> None:
        self._scratch.clear()  # ON COMMIT DROP has already dropped them

    def analyse(self, table: Table) -> None:
        self.sql.execute(Sql("ANALYZE ", table))

    def table_id(self, name: TableName) -> str:
        found = self._definition(name)
        return str(found.oid) if found else ""

    def ids(self, name: TableName) -> TableIds:
        found = self._definition(name)
        return found.ids if found else TableIds()

    def pinned_ids(self, table: Table, columns: Sequence[str]) -> tuple[str, list[str]]:
        """Take the ids from a query result, which names each column's origin.

        The catalog would show the ids as of the snapshot, not the current ones.
        """
        result = self.sql.cursor(sa.select(*(table.c[name] for name in columns)).where(sa.false())).pgresult
        return str(result.ftable(0)), [str(result.ftablecol(place)) for place in range(result.nfields)]

    def empty_and_retype(self, table: Table, column: Column) -> None:
        name = self.dialect.quote(column.name)
        self.sql.execute(Sql("ALTER TABLE ", table, f" ALTER {name} TYPE {column.type.native} USING NULL"))

    def widen_column(self, table: Table, column: Column) -> None:
        """Without USING, a longer varchar or numeric needs no rewrite."""
        existing = self.describe_again(TableName(table.name, table.schema))
        if existing and existing.get(column.name, "The column").type.kind is not column.type.kind:
            super().widen_column(table, column)
            return
        name = self.dialect.quote(column.name)
        self.sql.execute(Sql("ALTER TABLE ", table, f" ALTER {name} TYPE {column.type.native}"))

    def blocking_views(self, table: Table, column: str) -> list[BlockingView]:
        views = []
        for name, kind, options, query, rest in self.sql.ask(_VIEWS, self.quoted(table), column):
            create = f"CREATE {kind} {name}{options} AS {query.strip().removesuffix(';')}"
            views.append(BlockingView(name, f"DROP {kind} {name}", [create, *rest]))
        return views

    def change_key(self, table: Table, key: Sequence[Column], former: Sequence[Column], is_primary: bool) -> None:
        names = [column.name for column in key]
        quote = self.dialect.quote
        if is_primary:
            [(constraint,)] = self.sql.ask(_PRIMARY_KEY, self.quoted(table))
            change = f" DROP CONSTRAINT {quote(constraint)}, ADD PRIMARY KEY ({quote(*names)})"
            self.sql.execute(Sql("ALTER TABLE ", table, change))
        elif names[0] not in self.indexed_columns(table):
            self.add_index(table, names)
        for column in former:
            self.sql.execute(Sql("ALTER TABLE ", table, f" ALTER {quote(column.name)} DROP NOT NULL"))

    def interceptors(self, name: TableName) -> list[str]:
        [found] = self.sql.rows(Sql(_INTERCEPTORS, self._name(statements.table(name)), "::regclass"))
        return [what for what, is_there in zip((TRIGGER, "a rule", POLICY), found, strict=True) if is_there]

    def queue_can_merge(self, name: TableName) -> Answer[bool]:
        return self.sql.queue_ask(_CAN_MERGE, name.schema, name.name).then(bool)

    def unique_indexes(self, name: TableName, columns: Sequence[str]) -> list[UniqueIndex]:
        rows = self.sql.rows(Sql(_UNIQUE, self._name(statements.table(name)), "::regclass"))
        indexes = []
        for plain_columns, expressions, where in rows:
            mentioned = (*plain_columns, *names_in(expressions or "", columns))
            indexes.append(UniqueIndex(mentioned, plain=not expressions, where=where))
        return indexes

    def indexed_columns(self, table: Table) -> set[str]:
        first = "pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[0]"
        usable = f"SELECT attname FROM {first} WHERE indisvalid AND indpred IS NULL AND indrelid = "
        return {name for (name,) in self.sql.rows(Sql(usable, self._name(table), "::regclass"))}

    def advance_sequences(self, table: Table, columns: Sequence[str]) -> list[str]:
        denied = []
        for name, sequence, allowed in self.sql.rows(Sql(_SEQUENCES, self._name(table), "::regclass")):
            if name not in columns:
                continue
            if allowed:
                self._advance(sequence, table, name)
            else:
                denied.append(name)
        return denied

    def _advance(self, sequence: int, table: Table, column: str) -> None:
        top = Sql("(SELECT max(", table.c[column], ") FROM ", table, ") highest(top)")
        is_behind = Sql("top > coalesce(pg_sequence_last_value(seqrelid), seqstart - 1) AND top <= seqmax")
        ours = Sql("seqincrement > 0 AND seqrelid = ", bind(sequence), "::oid")
        advance = Sql("SELECT setval(seqrelid, top) FROM pg_sequence, ", top, " WHERE ", ours, " AND ", is_behind)
        self.sql.execute(advance)

    def ensure_enums(self, name: TableName, columns: Sequence[Column]) -> None:
        if any(column.type.labels for column in columns):
            Enums(self.sql, name, self.describe(name)).ensure(columns)

    def enum_types(
        self, name: TableName, existing: Schema | None, columns: Sequence[Column]
    ) -> dict[ColumnType, ColumnType]:
        return Enums(self.sql, name, existing).stored_types(columns)

    def is_plain_table(self, table: Table) -> bool:
        kind = Sql("SELECT relkind IN ('r', 'p') FROM pg_class WHERE oid = ", self._name(table), "::regclass")
        return bool(self.sql.scalar(kind))

    def delete_some(self, table: Table, column: Expr, condition: Expr, limit: int) -> int:
        some = sa.select(Sql("ctid")).select_from(table).where(condition).limit(limit).correlate(None)
        # A ctid is unique only within a partition, so the condition is checked again.
        return self.sql.execute(sa.delete(table).where(Sql("ctid = ANY(ARRAY(", some, "))"), condition))

    def size(self, table: Table) -> int:
        name = self._name(table)
        parts = Sql("SELECT relid FROM pg_partition_tree(", name, ") UNION SELECT ", name, "::regclass")
        return int(self.sql.scalar(Sql("SELECT sum(pg_total_relation_size(relid)) FROM (", parts, ") parts")))

    def compact(self, table: Table, full: bool) -> str:
        # Without the privilege, VACUUM only warns.
        notices: list[str] = []
        self.sql.driver.add_notice_handler(lambda notice: notices.append(notice.message_primary or ""))
        method = "VACUUM (FULL, ANALYZE)" if full else "VACUUM (ANALYZE)"
        self.sql.execute_alone(Sql(f"{method} ", table))
        for text in notices:
            if "skipping" in text:
                raise errors.PrivilegeError(f"PostgreSQL: {text}. The role needs to own the table, or MAINTAIN.")
        return method
