"""The publication that a slot is read through. Either a load maintains its tables, or an administrator does."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from airflow_incload.core.stream import digest
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.postgres.connection import PostgresConnection
from airflow_incload.engines.postgres.log.slot import retryable_races
from airflow_incload.engines.postgres.log.tables import PostgresTable
from airflow_incload.engines.statements import literal, quote

MARK = "Made by airflow-incload, which keeps its tables in step. incload drop removes it."
"""The comment that distinguishes a publication that a load created from an administrator's."""
_TABLES_AT_ONCE = 200
_PUBLICATION = """SELECT oid::int8, xmin::text, pubinsert AND pubupdate AND pubdelete AND pubtruncate,
    obj_description(oid, 'pg_publication') = %s AND pg_has_role(pubowner, 'USAGE')
    FROM pg_publication WHERE pubname = %s"""
_OID = "(SELECT oid FROM pg_publication WHERE pubname = %s)"
_ENTRIES = f"""SELECT prrelid::int8, r.oid::int8, format('%%I.%%I', nspname, relname), pg_has_role(relowner, 'USAGE')
    FROM pg_publication_rel r JOIN pg_class c ON c.oid = prrelid JOIN pg_namespace n ON n.oid = relnamespace
    WHERE prpubid = {_OID}"""
_SCHEMAS = f"SELECT pnnspid::int8, oid::int8 FROM pg_publication_namespace WHERE pnpubid = {_OID}"
# SET SCHEMA writes a new version of this row. The table's row in pg_class would change with every GRANT too.
_ARRIVALS = f"""SELECT objid::int8, xmin::text FROM pg_depend
    WHERE (classid, refclassid) = ('pg_class'::regclass, 'pg_namespace'::regclass)
        AND refobjid = ANY (array(SELECT pnnspid FROM pg_publication_namespace WHERE pnpubid = {_OID}))"""
_COVERED = """SELECT c.oid::int8 FROM pg_publication_tables JOIN pg_namespace n ON nspname = schemaname
    JOIN pg_class c ON (relnamespace, relname) = (n.oid, tablename) WHERE pubname = %s"""


def _in_batches(tables: list[str]) -> list[str]:
    """Split the tables into one list for each transaction, since a transaction locks every table that it names."""
    return [", ".join(tables[at : at + _TABLES_AT_ONCE]) for at in range(0, len(tables), _TABLES_AT_ONCE)]


class _Entry(NamedTuple):
    """A table that the publication names."""

    oid: int
    """The oid of the entry itself, which changes if the table is taken out and added again."""
    quoted: str
    is_owned: bool


class Publication:
    """A publication's state at the time when this object was created."""

    def __init__(self, sql: PostgresConnection, name: str, own_name: str) -> None:
        """Only the publication named ``own_name`` can be ours. One that another pipeline's load created is not."""
        self.sql = sql
        self.name = name
        self.quoted = quote(name)
        found = sql.queue_ask(_PUBLICATION, MARK, name)
        entries = sql.queue_ask(_ENTRIES, name)
        if sql.version >= 15:
            schemas = sql.queue_ask(_SCHEMAS, name)
            arrivals = sql.queue_ask(_ARRIVALS, name)
            covered = sql.queue_ask(f"{_COVERED} AND rowfilter IS NULL", name)
        else:
            schemas = Answer[list[Any]].of([])
            arrivals = schemas
            covered = sql.queue_ask(_COVERED, name)
        [(self.oid, self._version, self.has_all_changes, is_marked)] = found.get() or [(None, "", True, False)]
        self.is_ours = bool(is_marked) and name == own_name
        self._entries = {oid: _Entry(*fields) for oid, *fields in entries.get()}
        self._schemas = dict(schemas.get())
        self._arrivals = dict(arrivals.get())
        self._covered = {oid for (oid,) in covered.get()}

    def covers(self, table: PostgresTable) -> bool:
        has_leaves = all(self._covered.intersection(leaf.line) for leaf in table.leaves)
        return bool(self.oid) and has_leaves

    def membership(self, table: PostgresTable) -> str:
        """A digest of the catalog rows that publish the table. It changes if the table was ever taken out."""
        through = [*((part.oid, part.namespace) for part in table.parts), *table.ancestors]
        entries = []
        for oid, schema, *_ in through:
            entry_oid = self._entries[oid].oid if oid in self._entries else 0
            entries.append((oid, entry_oid, self._schemas.get(schema)))
        return digest(self.oid, self._version, entries)

    def arrivals(self, table: PostgresTable) -> str:
        """A digest of when the table, its partitions and its parents came into a published schema.

        A table that moves out and back is not published in between, and the publication shows no trace of that.
        """
        oids = [*(part.oid for part in table.parts), *(oid for oid, *_ in table.ancestors)]
        return digest([self._arrivals[oid] for oid in oids if oid in self._arrivals])

    def _missing(self, tables: Iterable[PostgresTable]) -> list[str]:
        """The unpublished tables, as SQL. A row filter or a column list could make the application's UPDATEs fail."""
        parts = (part for table in tables for part in table.publishable if part.oid not in self._entries)
        return list(dict.fromkeys(f"ONLY {part.quoted}" for part in parts))

    def adding(self, tables: Iterable[PostgresTable]) -> str:
        parts = ", ".join(self._missing(tables))
        if self.oid:
            return f"ALTER PUBLICATION {self.quoted} ADD TABLE {parts}" if parts else ""
        create = f"CREATE PUBLICATION {self.quoted}"
        return f"{create} FOR TABLE {parts}" if parts else create

    def sync_tables(
        self, add: Collection[PostgresTable], keep: Collection[int] | None, harmful: Collection[int]
    ) -> bool:
        """Add and drop tables. Returns whether the publication changed.

        :param keep: The oids of all the tables that are read through it, if they are known.
        :param harmful: The oids of tables to drop even if ``keep`` is not known.
        """
        unwanted = []
        for oid, entry in self._entries.items():
            is_unread = keep is not None and oid not in keep
            if entry.is_owned and (oid in harmful or is_unread):
                unwanted.append(f"ONLY {entry.quoted}")
        changes = [f"ADD TABLE {batch}" for batch in _in_batches(self._missing(add))]
        changes += [f"DROP TABLE {batch}" for batch in _in_batches(unwanted)]
        statements = [f"ALTER PUBLICATION {self.quoted} {change}" for change in changes]
        if add and not self.oid:
            comment = f"COMMENT ON PUBLICATION {self.quoted} IS {literal(MARK)}"
            first_transaction = [f"CREATE PUBLICATION {self.quoted}", comment, *statements[:1]]
            statements = ["; ".join(first_transaction), *statements[1:]]
        for statement in statements:
            self._commit(statement)
        return bool(statements)

    def drop(self) -> bool:
        if self.is_ours:
            self._commit(f"DROP PUBLICATION IF EXISTS {self.quoted}")
        return self.is_ours

    def _commit(self, statement: str) -> None:
        self.sql.begin("BEGIN READ WRITE")
        with retryable_races():
            self.sql.execute(statement)
        self.sql.commit()
