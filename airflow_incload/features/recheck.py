"""The target's side of the recheck: which of a range's keys and cursors it lacks, or has older."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

from airflow_incload.core.batch import Extraction
from airflow_incload.core.layout import Layout
from airflow_incload.core.modes import DELETED_AT, AppendHigher, AppendNew, History
from airflow_incload.core.ownership import STREAM
from airflow_incload.core.watermark import StreamState
from airflow_incload.engines import statements
from airflow_incload.engines.statements import Expr, bind, flag
from airflow_incload.write.compare import Comparer, Rows
from airflow_incload.write.context import TargetTable
from airflow_incload.write.retention import older
from airflow_incload.write.stager import Stager

_MOST_LISTED = 300
"""Cursor values. Beyond that, the source reads the whole range again."""


def can_compare(state: StreamState) -> bool:
    """Whether the table has the source's keys and cursors as the source gives them."""
    changed = {name.lower() for name in (*state.derived, *state.computed)}
    names = [*state.keys, state.cursor or ""]
    return all(name and name.lower() not in changed for name in names) and not state.mode_fields.get("ignore_case")


def find_late(target: TargetTable, state: StreamState, keys: Extraction) -> list[Any] | None:
    if state.mode == AppendHigher.name:  # it takes no row from below its maximum
        return []
    db, cursor = target.ledger.db, keys.reading.cursor
    db.sql.begin_scratch(target.name)
    schema = db.catalog.describe(target.name)
    pairs = [(column, stored) for column in keys.schema.columns if schema and (stored := schema.find(column.name))]
    if not (schema and cursor and len(pairs) == len(keys.schema.columns)):
        db.sql.rollback()
        return None
    column = schema.get(cursor.name, "The cursor")
    layout = Layout([schema.get(name, "The key").name for name in state.keys], column.name, pairs)
    compare = Comparer(db, layout, statements.table(target.name, schema.names), schema, cursor)
    if layout.keys and not schema.unique_on(layout.keys):
        db.catalog.expect_joins(compare.target, layout.keys)
    late = _lacking(compare, state, Rows(*Stager(db, layout).scratch(keys.chunks)))
    value = late.table.c[column.name]
    cutoff = None if state.mode == History.name else target.ledger.table_state().cutoffs.get(column.name)
    query = sa.select(value).where(flag(older(db, value, column, cutoff)) == 0 if cutoff else sa.true())
    found = db.bulk.records(query.distinct().limit(_MOST_LISTED + 1), [column]) if late.count else []
    db.sql.rollback()
    cursors = [compare.parse(row[column.name]) for row in found]
    return None if len(cursors) > _MOST_LISTED or None in cursors else cursors


def _lacking(compare: Comparer, state: StreamState, rows: Rows) -> Rows:
    table, name = compare.target, compare.layout.cursor or ""
    if state.appends or not state.keys:
        ours = [sa.or_(table.c[STREAM] == bind(state.owner), table.c[STREAM].is_(None))] if STREAM in table.c else []
        return compare.surplus(rows, compare.layout.names, *ours)
    if state.mode == AppendNew.name:
        return compare.unseen(rows)
    ended = state.mode_fields.get("valid_to", DELETED_AT)
    is_live: list[Expr] = [compare.stored(ended).is_(None)] if ended in table.c and ended not in state.columns else []
    return compare.unseen(rows, *is_live, compare.order(table.c[name]) >= compare.order(rows.table.c[name]))
