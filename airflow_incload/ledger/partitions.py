"""The partitions of a table, as its ledger lists them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core import stored
from airflow_incload.core.cursor import Cursor, Window
from airflow_incload.core.partition import PARTITION, Partition, Slice
from airflow_incload.core.schema import Kind, Schema
from airflow_incload.engines import statements
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Table, bind
from airflow_incload.ledger.ledger import Ledger
from airflow_incload.ledger.tables import LOADS, PARTITIONS, REJECTS


class Partitions:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.db = ledger.db
        self.ours = {"target_table": ledger.target_table}

    def list(self, limit: int | None = None, **equal: str) -> list[Partition]:
        """The table's partitions, the latest first."""
        rows = self.ledger.select(PARTITIONS, newest="created_at", limit=limit, **self.ours, **equal)
        return [stored.parse(Partition, row["state"]) for row in rows]

    def find(self, name: str) -> Partition | None:
        return next(iter(self.list(partition_name=name)), None)

    def save(self, partition: Partition) -> None:
        which = {**self.ours, "partition_name": partition.name}
        bad = self.ledger.count(REJECTS, kind="bad", **which)
        ugly = self.ledger.count(REJECTS, kind="ugly", **which)
        values = {"record_count": partition.rows, "state": stored.dump(replace(partition, bad=bad, ugly=ugly))}
        if not self.ledger.update(PARTITIONS, values, **which):
            self.ledger.insert(PARTITIONS, created_at=partition.created_at, **which, **values)

    def forget(self, name: str) -> None:
        for which in (PARTITIONS, REJECTS):
            self.ledger.delete(which, **self.ours, partition_name=name)

    def miscounted(self, table: Table, schema: Schema | None) -> Sequence[tuple[Partition, int]]:
        """The partitions whose recorded count differs from the table's, each with its actual count."""
        miscounted = []
        for partition in self.list():
            if partition.level != "managed":
                continue
            rows = 0
            if schema:
                rows = int(self.db.sql.scalar(statements.count(table, member(self.db, table, schema, partition))))
            if rows != partition.rows:
                miscounted.append((partition, rows))
        return miscounted

    def shrink(self, partition: Partition, heir: str | None) -> None:
        """Save a partition that lost rows.

        One that is now empty is deleted. Its loads are detached, and its rejected rows move to the partition ``heir``.
        """
        if partition.rows:
            self.save(partition)
            return
        which = {**self.ours, "partition_name": partition.name}
        self.ledger.update(LOADS, {"partition_name": None}, **which)
        self.ledger.update(REJECTS, {"partition_name": heir}, **which)
        self.ledger.delete(PARTITIONS, **which)


def member(db: Database, table: sa.FromClause, schema: Schema, partition: Partition) -> Expr:
    if partition.slice:
        return within(db, table, schema, partition.slice)
    return table.c[PARTITION] == bind(partition.name) if schema.find(PARTITION) else sa.false()


def within(db: Database, table: sa.FromClause, schema: Schema, part: Slice) -> Expr:
    column = schema.get(part.column, "The partition's column")
    value = table.c[column.name]
    kind = column.type.kind
    if part.value is not None and kind in (Kind.TEXT, Kind.UUID):
        return sa.and_(value == bind(str(part.value)), db.dialect.exact(value, column.type) == bind(str(part.value)))
    cursor = Cursor(column.name, db.dialect.cursor_kind(table, column))
    if part.value is None:
        start, end = cursor.bounds(Window(part.start, part.end))
    else:
        start, end = cursor.span(part.value)
    if end is None:
        return value == bind(start)
    return sa.and_(db.dialect.at_least(value, cursor.kind, start), db.dialect.below(value, cursor.kind, end))
