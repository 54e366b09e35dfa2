"""Works out the rows and the next position of a read that must wait for open transactions at a fence."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.cursor import Cursor
from airflow_incload.core.facts import Span
from airflow_incload.core.ports import TargetFacts
from airflow_incload.core.reading import Reading
from airflow_incload.core.schema import Kind
from airflow_incload.core.stored import tag, untag
from airflow_incload.core.watermark import Position
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.fence import PASSED, CursorScan, Fence, Scan
from airflow_incload.engines.statements import Expr, nested
from airflow_incload.sources.sql.cursor_column import CursorColumn
from airflow_incload.sources.sql.look_back import LookBack
from airflow_incload.sources.sql.relation import Relation


@dataclass(frozen=True)
class PreparedRead:
    """What a read has worked out before the fence, which waits for open transactions."""

    scan: Scan
    began: datetime
    since: datetime | None
    """The value of ``$LastRunTime``, or None before the first load."""


def _lowest_to_look_at(column: CursorColumn, saved: Position, floor: Any) -> Any:
    """If the cursor has no index, the lowest cursor value that this run's queries will need. Otherwise None."""
    bounds = [column.start(saved.watermark, floor)]
    if saved.watched:
        bounds.append(saved.watched[-1].span.start)
    if not saved.lacks_index or saved.watermark is None or None in bounds:
        return None
    if isinstance(saved.watermark, str):  # only the source knows how its text sorts
        return None
    return min(bounds)


def reading_up_to(fence: Fence, saved: Position, name: str, start: Any, now: datetime) -> Reading:
    """A reading from ``start`` on, which proposes the fence's watermark.

    ``name`` is the cursor's name in the task log.
    """
    held_since = None
    if fence.held:
        was_held_here = saved.held_since is not None and fence.watermark == saved.watermark
        held_since = saved.held_since if was_held_here else now
    position = Position(fence.watermark, fence.held, held_since, fence.source_state)
    range_ = "all rows" if start is None else f"{name} >= {start}"
    return Reading(now, position, range=range_, complete=start is None, current=True)


def _rows_to_read(column: CursorColumn, saved: Position, reading: Reading, fence: Fence) -> Expr:
    look_back = reading.look_back
    new = column.above(saved.watermark) if look_back.skips_boundary else column.read_from(reading.start)
    if look_back.boundary_parts:
        new = sa.or_(new, column.in_boundary_parts(saved.watermark, look_back.boundary_parts))
    also = [column.within(span) for span in look_back.late]
    if fence.also is not None:
        also.append(fence.also)
    return nested([new, *also], lambda group: sa.or_(*group))


class FencedReader:
    """Reads by a cursor column or, without one, by ``$LastRunTime``."""

    def __init__(
        self, relation: Relation, column: CursorColumn | None, target_facts: TargetFacts, horizon: timedelta | None
    ) -> None:
        self.relation = relation
        self.db = relation.db
        self.column = column
        self.target_facts = target_facts
        self.horizon = horizon

    def prepare(self, saved: Position, floor: Any, began: datetime, is_ahead: bool, known_top: Any) -> PreparedRead:
        """Prepare the fence.

        :param is_ahead: The read comes later, so the query for the highest cursor is queued now.
        :param known_top: The highest cursor if it is known already, which spares that query.
        """
        column = self.column
        relation = self.relation
        kept = {key: value for key, value in saved.source_state.items() if key == PASSED or not saved.rewound}
        cursor = column.cursor if column else Cursor("$LastRunTime", Kind.TIMESTAMPTZ)
        saved = replace(saved, watermark=cursor.parse(saved.watermark, "The watermark"), source_state=kept)
        if column is None:
            scan = self._scan(saved, lambda: began)
            return PreparedRead(scan, began, relation.bind_last_run(saved.watermark, None))
        since = relation.bind_last_run(untag(saved.source_state.get("last_run")), cursor)
        candidates = column.candidates(column.start(saved.watermark, floor), began)
        queued_top = None
        if is_ahead and known_top is not None:
            queued_top = Answer.of(known_top)
        elif is_ahead:
            queued_top = column.queue_highest(candidates)

        def highest() -> Any:
            """The candidate for the watermark. A saved watermark above all of the source's rows is lowered to them."""
            top = queued_top.get() if queued_top else column.highest(candidates)
            if top is None and saved.watermark is not None and not relation.uses_last_run:
                top = column.highest(column.candidates(floor, began))
            if top is not None:
                return top
            return floor if saved.watermark is None else saved.watermark

        key = [relation.rows.c[name] for name in relation.available.key]
        scan = self._scan(saved, highest, CursorScan(cursor, column.column, candidates, key))
        return PreparedRead(scan, began, since)

    def _scan(self, saved: Position, highest: Callable[[], Any], cursors: CursorScan | None = None) -> Scan:
        conn_id = self.relation.request.primary_conn_id
        tunnel = self.db.sql.endpoint.tunnel
        primary = replace(self.db.run.services.database(conn_id), tunnel=tunnel) if conn_id else None
        can_go_back = cursors is not None and self.target_facts.recheck.has_table and not self.relation.uses_last_run
        return Scan(saved, highest, self.relation.table, cursors, primary, can_go_back)

    def read(self, prepared: PreparedRead, floor: Any) -> tuple[Reading, list[Expr]]:
        """Wait at the fence. Returns what is known of the read, and the conditions that select its rows."""
        column = self.column
        saved = prepared.scan.saved
        fence = self.db.fence(prepared.scan)
        if column is None:  # the watermark is the time at which the last load began to read
            return reading_up_to(fence, saved, "$LastRunTime", prepared.since, self.db.sql.now()), []
        bound = _lowest_to_look_at(column, saved, floor)
        with nullcontext() if bound is None else column.located_from(bound):
            reading, condition = self._behind_fence(column, prepared, floor, fence)
        return reading, [condition]

    def _behind_fence(
        self, column: CursorColumn, prepared: PreparedRead, floor: Any, fence: Fence
    ) -> tuple[Reading, Expr]:
        saved = prepared.scan.saved
        cursor = column.cursor
        relation = self.relation
        start = column.start(saved.watermark, floor)
        lowest = floor if saved.watermark is None else saved.watermark
        watermark = lowest if fence.watermark is None else fence.watermark
        has_moved = saved.watermark not in (None, watermark)
        was_lowered = has_moved and not self._is_above(column, watermark, saved.watermark)
        if was_lowered and not saved.rewound:  # a watermark that was set by hand may be above the last row
            start = column.start(watermark, floor)
        clock = self.db.sql.queue_now()
        null_count = column.queue_null_count()
        planned = self.target_facts.planned
        look_back = None
        has_ranges = watermark is not None and not relation.uses_last_run  # a last-run filter changes with every run
        if has_ranges and not planned:
            look_back = LookBack(column, self.target_facts, self.horizon, saved, start, watermark)
        reading = reading_up_to(replace(fence, watermark=watermark), saved, cursor.name, start, clock.get())
        reading.cursor = cursor
        reading.start = start
        reading.null_cursors = null_count.get()
        reading.position = replace(reading.position, server=self.db.sql.mark())
        reading.complete &= prepared.since is None
        if relation.uses_last_run:
            last = saved.source_state.get("last_run") if fence.held else tag(prepared.began)
            reading.position = replace(reading.position, source_state={**fence.source_state, "last_run": last})
        if has_ranges and planned:
            reading.look_back = replace(planned.look_back, needs_sweep=False)
        if look_back:
            look_back.complete(reading, was_lowered)
            if fence.overdue and start is not None:
                overdue = Span(column.start(fence.overdue.start, floor), start)
                reading.look_back = replace(reading.look_back, late=(*reading.look_back.late, overdue))
            reading.position = self._with_index_noted(column, reading.position)
        return reading, _rows_to_read(column, saved, reading, fence)

    def _with_index_noted(self, column: CursorColumn, position: Position) -> Position:
        """Record whether the cursor lacks an index. For a small table that does not matter, so it is not asked."""
        may_be_large = not position.watched or position.watched[-1].span.start is not None
        if may_be_large and self.db.can.checksums:
            return replace(position, lacks_index=column.lacks_index())
        return position

    def _is_above(self, column: CursorColumn, one: Any, other: Any) -> bool:
        if isinstance(one, str):  # only the source knows how its text sorts
            return self.relation.exists(column.within(Span(one, one, inclusive=True)), column.above(other))
        return bool(one > other)
