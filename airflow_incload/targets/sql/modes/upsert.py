"""Upsert: insert new keys, update changed rows and leave the rest alone."""

from __future__ import annotations

import sqlalchemy as sa

from airflow_incload.core.modes import DELETED_AT
from airflow_incload.core.schema import TIMESTAMPTZ
from airflow_incload.engines.statements import Expr, bind
from airflow_incload.targets.sql.compare import Changes
from airflow_incload.targets.sql.deletes import Deletes
from airflow_incload.targets.sql.load import Load


def upsert(load: Load, deletes: Deletes | None) -> None:
    mark = load.own_column(DELETED_AT, TIMESTAMPTZ) if load.options.deletes == "soft" else None
    if load.layout.cursor in load.layout.keys and len(load.layout.keys) > 1:
        load.notes.append(
            f"the keys include the cursor {load.layout.cursor}, so each version of a row is a row of its own"
        )
    if load.fill_new_table(key=load.layout.keys):
        return
    rows = load.latest()
    changes = load.changes(rows, differs(load, rows.table))
    gone = deletes.find(load, changes) if deletes and load.existing else None
    changes = gone.without(changes) if gone else changes
    load.prepare(key=load.layout.keys)
    if gone and mark is not None:
        gone.mark(mark, bind(load.header.reading.read_at))
    elif gone:
        gone.delete()
    write(load, changes)


def differs(load: Load, rows: sa.FromClause) -> Expr:
    """A row that was marked as deleted and comes back differs too."""
    return sa.or_(load.compare.differs(rows), load.target.c[DELETED_AT].is_not(None) if _marks(load) else sa.false())


def write(load: Load, changes: Changes) -> None:
    if changes.changed:
        names = [
            column.name for column in load.layout.columns if column.name not in load.layout.keys and not column.fixed
        ]
        load.compare.refuse_changes_to_fixed(changes)
        values = {load.target.c[name]: changes.rows.table.c[name] for name in names}
        load.counts.updated = load.update(
            changes, values | ({load.target.c[DELETED_AT]: sa.null()} if _marks(load) else {})
        )
    load.insert_new(changes)


def _marks(load: Load) -> bool:
    """Whether the table has marks of its own, rather than those of a source that is itself a target."""
    return bool(load.existing and load.existing.find(DELETED_AT) and not load.header.schema.find(DELETED_AT))
