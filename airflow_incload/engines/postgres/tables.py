"""Reads the definitions of any number of PostgreSQL tables in one query."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from airflow_incload.core.schema import Column, ColumnType, Schema, TableName
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.catalog import TableIds
from airflow_incload.engines.postgres import types
from airflow_incload.engines.postgres.connection import PostgresConnection

_FIRST_USER_OID = 16_384
# A declared key or NOT NULL is not enforced on a foreign table, or across a table's inheritance children.
_TABLES = """SELECT place, nspname, c.oid, relkind <> 'f' AND NOT (relkind = 'r' AND relhassubclass
        AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid)), relkind = 'v', row_security_active(c.oid),
    CASE WHEN relkind = 'p' THEN '' ELSE relfilenode::text END,
    attname, NOT attnotnull {unproven}, attgenerated <> '', attidentity = 'a',
    (SELECT array_position((indkey::int2[])[:indnkeyatts - 1], attnum) FROM pg_index
        WHERE indrelid = c.oid AND indisprimary),
    attnum::text,
    CASE WHEN relkind = 'p' OR EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary
        AND attnum = ANY (indkey)) THEN pg_attribute.xmin::text END,
    atttypid, atttypmod
    FROM unnest(%s::name[], %s::name[]) WITH ORDINALITY asked(schema, name, place)
    JOIN pg_class c ON relname = name JOIN pg_namespace n ON n.oid = relnamespace
    JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    WHERE coalesce(nspname = schema, pg_table_is_visible(c.oid)) ORDER BY place, pg_attribute.attnum"""
_TABLE_FIELDS = 7
"""How many of each row's fields describe the table. The others describe one column."""
_UNVALIDATED_NOT_NULL = """OR attnum IN (
    SELECT conkey[1] FROM pg_constraint WHERE conrelid = c.oid AND contype = 'n' AND NOT convalidated)"""
# A domain is read as its base type. An array of enums has their labels too, so that the enum can be made.
_TYPES = """WITH RECURSIVE base(asked_oid, asked_typmod, oid, typmod) AS (
        SELECT oid, typmod, oid, typmod FROM {asked} asked(oid, typmod)
        UNION ALL SELECT asked_oid, asked_typmod, typbasetype, typtypmod FROM base JOIN pg_type t USING (oid)
        WHERE typtype = 'd')
    SELECT asked_oid, asked_typmod, format_type(oid, typmod),
        array(SELECT enumlabel::text FROM pg_enum WHERE enumtypid IN (t.oid, typelem) ORDER BY enumsortorder),
        scale(0::money::numeric), (SELECT CASE WHEN datctype IN ('C', 'POSIX') THEN 'ascii' ELSE 'unicode' END
            FROM pg_database WHERE datname = current_database())
    FROM base JOIN pg_type t USING (oid) WHERE typtype <> 'd'"""
_LISTED_TYPES = _TYPES.format(asked="unnest(%s::oid[], %s::int[])")
_BUILT_IN_TYPES_OF_TABLES = _TYPES.format(
    asked=f"""(SELECT DISTINCT atttypid, atttypmod FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
        WHERE relname = ANY (%s::name[]) AND attnum > 0 AND NOT attisdropped AND atttypid < {_FIRST_USER_OID})"""
)


@dataclass(frozen=True)
class TableDefinition:
    name: TableName
    oid: int
    schema: Schema
    is_enforced: bool
    """Whether the key and the NOT NULL constraints hold for every row that a SELECT returns."""
    is_view: bool
    has_row_security: bool
    """Whether the table's row-level security policies apply to this role."""
    ids: TableIds


class _ColumnRow(NamedTuple):
    """The fields of a row of ``_TABLES`` that describe one column."""

    name: str
    nullable: bool
    generated: bool
    fixed: bool
    place_in_key: int | None
    number: str
    version: str | None
    type_oid: int
    modifier: int


class TableDefinitions:
    def __init__(self, sql: PostgresConnection) -> None:
        self.sql = sql
        self._built_in: dict[tuple[int, int], ColumnType] = {}

    def of(self, names: Sequence[TableName]) -> dict[TableName, TableDefinition]:
        """The definitions of those tables that exist."""
        return self.queue(names).get()

    def queue(self, names: Sequence[TableName]) -> Answer[dict[TableName, TableDefinition]]:
        query = _TABLES.format(unproven=_UNVALIDATED_NOT_NULL if self.sql.version >= 18 else "")
        rows = self.sql.queue_ask(query, [name.schema for name in names], [name.name for name in names])
        built_in = Answer[list[Any]].of([])
        if not self._built_in:  # this saves a new connection a round trip
            built_in = self.sql.queue_ask(_BUILT_IN_TYPES_OF_TABLES, [name.name for name in names])

        def definitions(rows: list[Any]) -> dict[TableName, TableDefinition]:
            self._built_in |= _parsed(built_in.get())
            return self._definitions(names, rows)

        return rows.then(definitions)

    def _definitions(self, names: Sequence[TableName], rows: list[Any]) -> dict[TableName, TableDefinition]:
        typed = zip(rows, self.types([row[-2:] for row in rows]), strict=True)
        definitions = {}
        for table_fields, its_rows in groupby(typed, lambda pair: pair[0][:_TABLE_FIELDS]):
            place, schema, oid, is_enforced, is_view, has_row_security, file = table_fields
            name = names[place - 1]
            columns = [(_ColumnRow(*row[_TABLE_FIELDS:]), type_) for row, type_ in its_rows]
            ids = TableIds() if is_view else _ids(oid, file, [row for row, _ in columns])
            definitions[name] = TableDefinition(
                TableName(name.name, schema), oid, _schema(columns), is_enforced, is_view, has_row_security, ids
            )
        return definitions

    def types(self, asked: Sequence[tuple[int, int]]) -> list[ColumnType]:
        """The column type for each pair of type oid and modifier."""
        known = dict(self._built_in)
        if new := list(set(asked) - known.keys()):
            oids = [oid for oid, _ in new]
            modifiers = [modifier for _, modifier in new]
            known |= _parsed(self.sql.ask(_LISTED_TYPES, oids, modifiers))
            for oid, modifier in new:
                if oid < _FIRST_USER_OID:
                    self._built_in[oid, modifier] = known[oid, modifier]
        return [known[pair] for pair in asked]


def _parsed(rows: list[Any]) -> dict[tuple[int, int], ColumnType]:
    return {(oid, modifier): types.parse(*description) for oid, modifier, *description in rows}


def _ids(oid: int, file: str, rows: list[_ColumnRow]) -> TableIds:
    """The table's ids, with the versions of the catalog rows that can reveal a rewrite.

    A partitioned table has no data file, so only its columns' catalog rows show that it was rewritten. In any table,
    the key columns' catalog rows distinguish a migration of the key from a TRUNCATE or a VACUUM FULL.
    """
    numbers = {row.name: row.number for row in rows}
    versions = {row.name: row.version for row in rows if row.version}
    return TableIds(str(oid), file, numbers, versions)


def _schema(rows: list[tuple[_ColumnRow, ColumnType]]) -> Schema:
    columns = []
    key = []
    for row, type_ in rows:
        columns.append(Column(row.name, type_, row.nullable, row.generated, row.fixed))
        if row.place_in_key is not None:
            key.append((row.place_in_key, row.name))
    return Schema(tuple(columns), tuple(name for _, name in sorted(key)))
