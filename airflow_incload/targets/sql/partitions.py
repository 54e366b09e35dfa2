"""The partitions of a SQL table, as its ledger lists them."""

from __future__ import annotations

from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core import stored
from airflow_incload.core.cursor import Cursor, Window
from airflow_incload.core.partition import PARTITION, Partition, Slice
from airflow_incload.core.schema import Kind, Schema
from airflow_incload.engines import statements
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Table, bind
from airflow_incload.targets.sql.ledger import Ledger
from airflow_incload.targets.sql.ledger_tables import PARTITIONS, REJECTS


class Partitions:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.db = ledger, ledger.db
        self.ours = {"target_table": ledger.target_table}

    def list(self, limit: int | None = None, **equal: str) -> list[Partition]:
        """The latest first."""
        rows = self.ledger.select(PARTITIONS, newest="created_at", limit=limit, **self.ours, **equal)
        return [stored.parse(Partition, row["state"]) for row in rows]

    def find(self, name: str) -> Partition | None:
        return next(iter(self.list(partition_name=name)), None)

    def save(self, partition: Partition) -> None:
        which = {**self.ours, "partition_name": partition.name}
        rejects = {kind: self.ledger.count(REJECTS, kind=kind, **which) for kind in ("bad", "ugly")}
        values = {"record_count": partition.rows, "state": stored.dump(replace(partition, **rejects))}  # type: ignore[arg-type]
        if not self.ledger.update(PARTITIONS, values, **which):
            self.ledger.insert(PARTITIONS, created_at=partition.created_at, **which, **values)

    def forget(self, name: str) -> None:
        for which in (PARTITIONS, REJECTS):
            self.ledger.delete(which, **self.ours, partition_name=name)

    def recount(self, table: Table, schema: Schema) -> None:
        """After rows went other than by a load. Profiles stay those of the rows that were loaded."""
        for partition in self.list():
            if partition.level == "managed":
                rows = self.db.sql.scalar(statements.count(table, member(self.db, table, schema, partition)))
                if not rows and partition.rows:
                    self.forget(partition.name)
                elif rows != partition.rows:
                    self.save(replace(partition, rows=rows))


def member(db: Database, table: sa.FromClause, schema: Schema, partition: Partition) -> Expr:
    if partition.slice:
        return within(db, table, schema, partition.slice)
    return table.c[PARTITION] == bind(partition.name) if PARTITION in table.c else sa.false()


def within(db: Database, table: sa.FromClause, schema: Schema, part: Slice) -> Expr:
    column = schema.get(part.column, "The partition's column")
    value, kind = table.c[column.name], column.type.kind
    if part.value is not None and kind in (Kind.TEXT, Kind.UUID):
        return sa.and_(value == bind(str(part.value)), db.dialect.exact(value, column.type) == bind(str(part.value)))
    cursor = Cursor(column.name, db.dialect.cursor_kind(table, column))
    start, end = cursor.bounds(Window(part.start, part.end)) if part.value is None else cursor.span(part.value)
    if end is None:
        return value == bind(start)
    return sa.and_(db.dialect.at_least(value, cursor.kind, start), db.dialect.below(value, cursor.kind, end))
