"""Finds which tables are safe to publish, and what can change their rows without being logged."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from airflow_incload.core.schema import TableName
from airflow_incload.core.stream import digest
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.changes import LogTable
from airflow_incload.engines.postgres.connection import PostgresConnection

# pg_relation_filenode returns the current file, whatever the snapshot.
_PARTS = """WITH RECURSIVE parts(place, line, oid, attached) AS (
        SELECT place, ARRAY[c.oid], c.oid, '' FROM unnest(%s::name[], %s::name[]) WITH ORDINALITY asked(s, name, place)
        JOIN pg_class c ON relname = name JOIN pg_namespace n ON n.oid = relnamespace AND nspname = s
        UNION ALL SELECT place, line || inhrelid, inhrelid, i.xmin::text
        FROM pg_inherits i JOIN parts ON inhparent = oid)
    SELECT place, line::int8[], format('%%I.%%I', nspname, relname), relnamespace::int8, relkind::text,
        relpersistence = 'p', relreplident::text, nullif(relfilenode, 0)::int8, attached,
        pg_has_role(relowner, 'USAGE'), has_any_column_privilege(c.oid, 'SELECT'),
        array(SELECT quote_ident(s.nspname) FROM pg_namespace s WHERE attached = ''
            AND NOT has_schema_privilege(s.oid, 'USAGE') AND s.oid IN (SELECT relnamespace UNION ALL
                SELECT typnamespace FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey)
                JOIN pg_type t ON t.oid = atttypid WHERE indrelid = c.oid AND (indisprimary OR indisreplident))),
        array(SELECT ARRAY[inhparent::int8, p.relnamespace::int8, i.xmin::text::int8] FROM pg_partition_ancestors(c.oid)
            JOIN pg_inherits i ON inhrelid = relid JOIN pg_class p ON p.oid = inhparent WHERE attached = '' ORDER BY 1),
        array(SELECT attname::text FROM pg_index JOIN pg_attribute ON attrelid = indrelid
            AND attnum = ANY ((indkey::int2[])[:indnkeyatts - 1]) WHERE indrelid = c.oid AND indimmediate AND indisvalid
            AND CASE relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END ORDER BY 1),
        array(SELECT attname::text FROM pg_attribute
            WHERE attrelid = c.oid AND attgenerated <> '' AND NOT attisdropped),
        array(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND atthasmissing),
        pg_relation_filenode(c.oid)::int8, txid_snapshot_xmin(txid_current_snapshot()),
        CASE WHEN attached = '' THEN (SELECT json_agg(json_build_array(
                concat_ws(' ', attnum, attname, atttypid, atttypmod, formula, labels, fields),
                attnum, attname, atttypid::int8, concat(formula, nullif(fields, '{}')), label_ids, labels)
                ORDER BY attnum)
            FROM pg_attribute a JOIN pg_type t ON t.oid = atttypid,
                LATERAL (SELECT CASE WHEN attgenerated <> '' THEN a.xmin END,
                    array(SELECT f.attname FROM pg_type e JOIN pg_attribute f ON f.attrelid = e.typrelid
                        WHERE e.oid IN (t.oid, t.typelem, t.typbasetype) ORDER BY f.attnum)) makeup(formula, fields),
                LATERAL (SELECT coalesce(array_agg(oid ORDER BY enumsortorder), '{}'),
                        coalesce(array_agg(enumlabel ORDER BY enumsortorder), '{}')
                    FROM pg_enum WHERE enumtypid IN (t.oid, typelem, typbasetype)) enum(label_ids, labels)
            WHERE attrelid = c.oid AND attnum > 0) END,
        CASE WHEN attached = '' AND row_security_active(c.oid) THEN array(
            SELECT xmin::text FROM pg_policy
            WHERE polrelid = c.oid AND polcmd IN ('r', '*') AND EXISTS (SELECT FROM unnest(polroles) role
                WHERE CASE role WHEN 0 THEN true ELSE pg_has_role(role, 'USAGE') END) ORDER BY 1) END
    FROM parts JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace ORDER BY place, line"""


class Attribute(NamedTuple):
    number: int
    name: str
    type: int
    makeup: str
    """The version of a generated column's expression, and the fields of a composite type."""
    labels: list[str]
    """A digest of each label of an enum."""


class TreeMember(NamedTuple):
    """A table, or one of its partitions."""

    line: list[int]
    """The oids from the table down to this part."""
    quoted: str
    namespace: int
    kind: str
    is_logged: bool
    identity: str
    file: int | None
    attached: str
    is_owned: bool
    is_readable: bool
    closed_schemas: list[str]
    """The schemas of the table and of its key's types on which the role lacks USAGE."""
    ancestors: list[list[int]]
    """For a table that is itself a partition: the oid and schema of each table above it, and when it was attached."""
    key: list[str]
    generated: list[str]
    filled: list[str]
    """The columns that were added with a default, which the older rows show without storing it."""
    current_file: int | None
    horizon: int
    columns: list[list[Any]] | None
    """For each column of the table itself: its whole description as text, and the fields of its ``Attribute``."""
    policies: list[str] | None
    """The versions of the policies that filter this role's reads. None if row-level security does not apply."""

    @property
    def oid(self) -> int:
        return self.line[-1]


@dataclass(frozen=True)
class PostgresTable:
    name: TableName
    parts: Sequence[TreeMember]
    """The table itself, and then its partitions. Empty if it is missing."""
    version: int

    @property
    def leaves(self) -> list[TreeMember]:
        return [part for part in self.parts if part.kind != "p"]

    @property
    def publishable(self) -> Sequence[TreeMember]:
        """The parts to publish: the table itself where that is safe, and otherwise its leaves.

        From version 13, publishing a partitioned table publishes later partitions too, so they must inherit its key.
        """
        if not self.parts:
            return []
        root = self.parts[0]
        partitions_inherit_key = root.identity in "df" and root.key == self.key
        return [root] if self.version >= 13 and partitions_inherit_key else self.leaves

    @property
    def ancestors(self) -> list[list[int]]:
        return self.parts[0].ancestors if self.parts else []

    @property
    def key(self) -> list[str]:
        return (self.leaves or self.parts)[0].key if self.parts else []

    @property
    def _described_columns(self) -> list[list[Any]]:
        return (self.parts[0].columns or []) if self.parts else []

    @property
    def columns(self) -> list[Attribute]:
        columns = []
        for _, number, name, type_, makeup, label_ids, labels in self._described_columns:
            digests = [digest(label, length=12) for label in zip(label_ids, labels, strict=True)]
            columns.append(Attribute(number, name, type_, makeup, digests))
        return columns

    @property
    def columns_digest(self) -> str:
        return digest([[text for text, *_ in self._described_columns]], self.key)

    def is_still(self, described: PostgresTable) -> bool:
        """Whether the table still has the columns (in this snapshot) and the data files (now) of ``described``."""
        has_same_files = [part.current_file for part in self.parts] == [part.file for part in described.parts]
        return has_same_files and self.columns_digest == described.columns_digest

    @property
    def unsupported_reason(self) -> str | None:
        """Why the table cannot be published. UPDATE and DELETE fail on a published table without a replica identity."""
        if not self.parts or any(part.kind not in "rp" for part in self.parts):
            return "it is missing, or is not a base table"
        if self.parts[0].kind == "r" and len(self.parts) > 1:
            return "other tables inherit from it"
        if not all(part.is_logged for part in self.leaves):
            return "it is unlogged"
        if any(part.identity == "n" for part in self.leaves):
            return "its REPLICA IDENTITY is NOTHING"
        if not self.key or any(part.key != self.key for part in self.leaves):
            return "it has no primary key to identify its rows in the log, or only a deferrable one"
        for part in self.leaves:
            has_generated_key = not set(part.generated).isdisjoint(part.key)
            identity_has_every_column = part.identity == "f" and self.version >= 18
            if has_generated_key or (part.generated and identity_has_every_column):
                return "its replica identity has a generated column"
        return None

    def as_log_table(self, published: str, arrivals: str, unsupported_reason: str | None) -> LogTable:
        shape = {
            "parts": digest([(part.oid, part.attached) for part in self.parts], self.ancestors),
            "columns": self.columns_digest,
            "files": digest([part.file for part in self.parts]),
            "published": published,
            "arrivals": arrivals,
            "policies": digest([part.policies for part in self.parts[:1]]),
        }
        return LogTable(self.name, tuple(self.key), shape, self.unsupported_reason or unsupported_reason)


def queue_tables(sql: PostgresConnection, names: Sequence[TableName]) -> Answer[dict[TableName, PostgresTable]]:
    def tables(rows: list[Any]) -> dict[TableName, PostgresTable]:
        parts: dict[int, list[TreeMember]] = {}
        for place, *fields in rows:
            parts.setdefault(place, []).append(TreeMember(*fields))
        return {name: PostgresTable(name, parts.get(place, []), sql.version) for place, name in enumerate(names, 1)}

    return sql.queue_ask(_PARTS, [name.schema for name in names], [name.name for name in names]).then(tables)
