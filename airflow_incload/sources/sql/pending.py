"""Tells which rows the next load will read, without reading them."""

from __future__ import annotations

import sqlalchemy as sa

from airflow_incload.core.errors import RefusedError
from airflow_incload.core.ports import TargetFacts
from airflow_incload.core.watermark import Position
from airflow_incload.engines.fence import PASSED
from airflow_incload.engines.statements import Expr
from airflow_incload.sources.sql import last_run
from airflow_incload.sources.sql.cursor_column import CursorColumn
from airflow_incload.sources.sql.recheck import queue_summary
from airflow_incload.sources.sql.relation import Relation


def by_cursor(column: CursorColumn, saved: Position) -> Expr:
    """A condition that is true for the rows that a read from this watermark will get."""
    watermark = column.cursor.parse(saved.watermark, "The watermark")
    if column.db.can.checksums and _has_same_boundary(column, saved):
        return column.above(watermark)
    return column.read_from(column.start(watermark, column.floor))


def since_last_run(relation: Relation, saved: Position) -> Expr:
    """Like ``by_cursor``, for a source that has no cursor and filters by ``$LastRunTime``."""
    if last_run.mentioned(relation.db, relation.request.query):
        raise RefusedError(
            "A check cannot tell which rows a query with $LastRun has yet to load. Move that condition from "
            "query to where."
        )
    relation.bind_last_run(saved.watermark, None)
    since = sa.and_(*relation.filters)
    relation.bind(last_run.BEGINNING)
    return since


def has_rows(column: CursorColumn, target_facts: TargetFacts, position: Position) -> bool:
    """Whether any row lies above the watermark, or has changed at or below it."""
    sql = column.db.sql
    watermark = column.cursor.parse(position.watermark, "The watermark")
    state = position.source_state
    if position.held or position.rewound or PASSED in state or "boundary" not in state:
        return column.relation.exists(column.read_from(column.start(watermark, column.floor)))
    later = column.candidates(watermark, sql.now()).where(column.above(watermark))
    return sql.exists(later.subquery("later")) or _has_changed_below(column, target_facts, position)


def _has_changed_below(column: CursorColumn, target_facts: TargetFacts, position: Position) -> bool:
    if not _has_same_boundary(column, position):
        return True
    if not position.watched:
        return False
    latest = position.watched[-1]
    return queue_summary(column, target_facts, latest.span).get() != latest.summary


def _has_same_boundary(column: CursorColumn, saved: Position) -> bool:
    known = None if saved.rewound else saved.source_state.get("boundary")
    if known is None:
        return False
    watermark = column.cursor.parse(saved.watermark, "The watermark")
    return bool(known == column.queue_boundary(watermark).get().summary)
