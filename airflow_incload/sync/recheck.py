"""The target's side of the recheck: finds the rows of a range that are missing or outdated in the table."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from airflow_incload.core.batch import Extraction
from airflow_incload.core.layout import Layout
from airflow_incload.core.schema import Schema
from airflow_incload.core.stream_state import StreamState
from airflow_incload.engines import statements
from airflow_incload.engines.statements import Expr, flag
from airflow_incload.write.compare import Comparer, Rows, owned_or_unclaimed
from airflow_incload.write.retention import older
from airflow_incload.write.stager import Stager
from airflow_incload.write.target_table import TargetTable

_MOST_LISTED = 300
"""With more late cursor values than this, the source reads the whole range again."""


def find_late(target: TargetTable, state: StreamState, keys: Extraction) -> list[Any] | None:
    mode = state.mode_class
    if mode.skips_rows():
        return []
    db = target.ledger.db
    cursor = keys.reading.cursor
    db.sql.begin_scratch(target.name)
    described = db.catalog.queue_describe(target.name)
    table_state = target.ledger.queue_table_state()
    schema = described.get()
    pairs = []
    for source_column in keys.schema.columns:
        if schema and (stored := schema.find(source_column.name)):
            pairs.append((source_column, stored))
    if not (schema and cursor and len(pairs) == len(keys.schema.columns)):
        db.sql.rollback()
        return None
    column = schema.get(cursor.name, "The cursor")
    layout = Layout([schema.get(name, "The key").name for name in state.schema.keys], column.name, pairs)
    compare = Comparer(db, layout, statements.table(target.name, schema.names), schema, cursor)
    if layout.keys and not schema.unique_on(layout.keys):
        db.catalog.expect_joins(compare.target, layout.keys)
    is_unique = keys.schema.unique_on([column.name for column, stored in pairs if stored.name in layout.keys])
    late = _lacking(compare, state, schema, Rows(*Stager(db, layout).scratch(keys.chunks)), is_unique)
    value = late.table.c[column.name]
    cutoff = None if mode.keeps_history else table_state.get().cutoffs.get(column.name)
    query = sa.select(value).where(flag(older(db, value, column, cutoff)) == 0 if cutoff else sa.true())
    found = db.bulk.records(query.distinct().limit(_MOST_LISTED + 1), [column]) if late.count else []
    db.sql.rollback()
    cursors = [compare.parse(row[column.name]) for row in found]
    return None if len(cursors) > _MOST_LISTED or None in cursors else cursors


def _lacking(compare: Comparer, state: StreamState, schema: Schema, rows: Rows, is_unique: bool) -> Rows:
    table = compare.target
    name = compare.layout.cursor or ""
    is_ours = owned_or_unclaimed(table, state.sharing.owner)
    if state.appends or not state.schema.keys:
        return compare.surplus(rows, compare.layout.names, is_ours)
    among: list[Expr] = [is_ours] if set(compare.layout.keys) < set(schema.key) else []  # as Context.matches
    if state.mode_class.only_adds:
        return compare.unseen(rows, *among)
    ended = state.mode.end_column
    if ended in table.c and ended not in state.schema.columns:
        among.append(compare.stored(ended).is_(None))
    stored = compare.order(table.c[name])
    incoming = compare.order(rows.table.c[name])
    # If the source has each key once, its row is the current one, even if the cursor went back.
    is_later = sa.and_(stored > incoming, ~is_ours if is_unique else sa.true())
    return compare.unseen(rows, *among, sa.or_(stored == incoming, is_later))
