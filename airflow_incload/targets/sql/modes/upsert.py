"""Upsert: insert new keys, update changed rows and leave the rest alone."""

from __future__ import annotations

import sqlalchemy as sa

from airflow_incload.core.modes import DELETED_AT, Upsert
from airflow_incload.core.schema import TIMESTAMPTZ
from airflow_incload.engines.statements import Expr, bind
from airflow_incload.targets.sql.deletes import Deletes
from airflow_incload.targets.sql.load import Load


def upsert(load: Load, mode: Upsert, deletes: Deletes | None) -> None:
    was_marked = bool(load.existing and load.existing.find(DELETED_AT))
    soft = load.options.deletes == "soft"
    mark = load.own_column(DELETED_AT, TIMESTAMPTZ) if soft or was_marked else None
    if load.fill_new_table(key=load.layout.keys):
        return
    rows = load.latest()
    changes = load.changes(rows, differs(load, rows.table))
    gone = deletes.find(load) if deletes and load.existing else None
    load.prepare(key=load.layout.keys)
    if changes.changed:
        unmark = {} if mark is None else {mark: sa.null()}
        load.counts.updated = load.update(changes, load.incoming(changes) | unmark)
    load.insert_new(changes)
    if gone and soft and mark is not None:
        gone.mark(mark, bind(load.header.reading.read_at))
    elif gone:
        gone.delete()


def differs(load: Load, rows: sa.FromClause) -> Expr:
    """A row that was marked as deleted and comes back differs too."""
    marked = load.existing and load.existing.find(DELETED_AT)
    return sa.or_(load.compare.differs(rows), load.target.c[DELETED_AT].is_not(None) if marked else sa.false())
