"""History: every version of a row, with the time from and until which it was current."""

from __future__ import annotations

from airflow_incload.core.errors import RefusedError
from airflow_incload.core.modes import History
from airflow_incload.core.schema import TIMESTAMPTZ
from airflow_incload.engines.statements import bind
from airflow_incload.targets.sql.compare import NEW, Changes
from airflow_incload.targets.sql.deletes import Deletes
from airflow_incload.targets.sql.load import Load
from airflow_incload.targets.sql.stager import Rows


def history(load: Load, mode: History, deletes: Deletes | None) -> None:
    _check(load, mode)
    _, valid_to = (load.own_column(name, TIMESTAMPTZ) for name in (mode.valid_from, mode.valid_to))
    rows = load.latest()
    if load.conflict.stale:
        # A touched row keeps its old cursor here, so the cursor cannot tell which of two versions is newer.
        unseen = load.compare.unseen(rows)
        load.counts.unchanged, found = rows.count - unseen.count, Changes(unseen, unseen.count)
    else:
        found = changes(load, mode, rows)
    gone = deletes.find(load, found) if deletes and load.existing and not load.conflict.stale else None
    found = gone.without(found) if gone else found
    load.prepare(index=load.layout.keys)
    if gone:
        gone.mark(valid_to, bind(load.header.reading.read_at))
    write(load, mode, found)


def changes(load: Load, mode: History, rows: Rows) -> Changes:
    current = load.compare.stored(mode.valid_to).is_(None)
    return load.changes(rows, load.compare.differs(rows.table, but=load.layout.cursor), among=current)


def write(load: Load, mode: History, found: Changes) -> None:
    valid_from, valid_to = load.target.c[mode.valid_from], load.target.c[mode.valid_to]
    at = bind(load.header.reading.read_at)
    load.counts.updated = load.update(found, {valid_to: at}, valid_to.is_(None))
    load.insert_new(found, also={valid_from: at})
    if found.changed:
        load.insert(found.rows, found.rows.table.c[NEW] == 0, also={valid_from: at}, even_expired=True)


def _check(load: Load, mode: History) -> None:
    table = load.name.name
    for name in (mode.valid_from, mode.valid_to):
        if load.header.schema.find(name):
            raise RefusedError(
                f"{table}: the source has a column {name} of its own. Name history's columns otherwise, "
                "with History(valid_from=..., valid_to=...); nothing was loaded."
            )
    if load.existing and load.existing.unique_on(load.layout.keys):
        raise RefusedError(
            f"{table} has a primary key on {', '.join(load.existing.key)}, so it cannot hold two versions of "
            "a row. Drop that key or load another table; nothing was loaded."
        )
