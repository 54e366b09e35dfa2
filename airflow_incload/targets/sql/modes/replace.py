"""Replace: the table becomes the source's full contents. It stays the same table, with its views and grants."""

from __future__ import annotations

import sqlalchemy as sa

from airflow_incload.core.errors import RefusedError
from airflow_incload.core.modes import Replace
from airflow_incload.targets.sql.deletes import MissingKeys
from airflow_incload.targets.sql.load import Load
from airflow_incload.targets.sql.modes import upsert


def replace_all(load: Load, mode: Replace) -> None:
    table, keys = load.name.name, load.layout.keys
    if not load.header.reading.complete:
        raise RefusedError(
            f"{table}: this batch is only a part of the source ({load.header.reading.range}), and replacing the "
            "table with it would lose the rest. Extract without a cursor or a dedupe, or use "
            "IncrementalLoadOperator; nothing was loaded."
        )
    edits, load.edits, load.overrules = load.edits, None, True
    if edits and not mode.discard_edits:
        raise RefusedError(
            f"{table} has edited cells, which replacing it would discard. Revert them or set discard_edits; "
            "nothing was loaded."
        )
    if edits and not load.conflict.stale:
        load.recorded = True
        load.at_commit.append(edits.discard)
    # No primary key, so that the table can go on in any other mode.
    if load.fill_new_table(index=keys):
        return
    by_key = load.existing is not None and bool(keys) and load.existing.unique_on(keys)
    rows = load.latest() if by_key else load.stage()
    if load.conflict.stale:
        load.counts.skipped = rows.count
        return
    if not rows.count and not mode.allow_empty and load.existing and load.db.sql.exists(load.target):
        raise RefusedError(f"{table}: the source has no rows. Set allow_empty to empty the table; nothing was loaded.")
    if by_key:  # rows that stay are not deleted, so nothing cascades from them
        changes = load.changes(rows, upsert.differs(load, rows.table))
        gone = MissingKeys(load, rows.table)
        load.prepare()
        gone.delete()
        upsert.write(load, changes)
    else:
        load.prepare(index=keys)
        load.counts.deleted = load.db.sql.execute(sa.delete(load.target))
        load.counts.inserted = load.insert(rows)
