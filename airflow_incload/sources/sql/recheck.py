"""The recheck: looks again at cursor ranges that were already read, for rows that have appeared in them since."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from airflow_incload.core import ranges as sizes
from airflow_incload.core.batch import Extraction
from airflow_incload.core.facts import Span, Watched
from airflow_incload.core.ports import TargetFacts
from airflow_incload.core.reading import Reading
from airflow_incload.core.recheck import LATEST_ROWS, SOON, joined, rescheduled
from airflow_incload.core.schema import Schema
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.database import QueryRows
from airflow_incload.engines.statements import Query
from airflow_incload.sources.sql.cursor_column import CursorColumn


def _keys(column: CursorColumn, target_facts: TargetFacts) -> list[str]:
    """The source's primary key. A query has none, so the target's keys are used instead."""
    schema = column.relation.schema
    if schema.key:
        return list(schema.key)
    columns = map(schema.find, target_facts.recheck.keys or ())
    return [column.name for column in columns if column]


def summarised_columns(column: CursorColumn, target_facts: TargetFacts) -> list[str]:
    return list(dict.fromkeys([*_keys(column, target_facts), column.column.name]))


def queue_summary(column: CursorColumn, target_facts: TargetFacts, span: Span) -> Answer[str]:
    """A checksum of the keys and cursors in a range. It changes when a row enters or leaves the range."""
    names = summarised_columns(column, target_facts)
    if column.db.can.checksums:
        return column.summaries.queue(names, column.within(span))
    return Answer.of(column.summaries.of_fetched(names, column.within(span)))


class Recheck:
    """One read's recheck. It runs in the read's snapshot, so the summaries that it records match the loaded rows.

    Creating it queues its first queries.

    :param start: The cursor value at which this read starts.
    :param next_start: The cursor value at which the next read will start.
    """

    def __init__(
        self,
        column: CursorColumn,
        target_facts: TargetFacts,
        horizon: timedelta,
        watched: Sequence[Watched],
        start: Any,
        next_start: Any,
    ) -> None:
        self.column = column
        self.relation = column.relation
        self.target_facts = target_facts
        self.horizon = horizon
        self.has_keys = bool(_keys(column, target_facts))
        self.late: list[Span] = []
        """The ranges with late rows, which the read must include."""
        self.is_left_to_a_sweep = False
        *self._older, self._latest = watched or [Watched(Span(start, start))]
        self._has_moved = not watched or self._latest.span.end != next_start
        low = self._latest.span.start
        if low is not None and not isinstance(low, str):
            low = min(low, next_start)
        self._extended = Span(low, next_start)
        """The latest range, up to where the next read starts."""
        self._summary = queue_summary(column, target_facts, self._latest.span) if watched else Answer.of("")
        self._too_old = self._queue_too_old() if self._has_moved else None

    def look_back(self, now: datetime, moves_watermark: bool) -> tuple[Watched, ...]:
        """Recheck the ranges that are due, and return the ranges to watch from now on."""
        self.now = now
        ranges = []
        for older in self._older:
            is_latest = older.latest and not moves_watermark
            ranges.append(replace(self._check_if_due(older), latest=is_latest))
        span = self._extended
        summary = self._summary
        has_changed = summary.get() != self._latest.summary
        if self._has_moved or has_changed:
            cut = self._start_of_latest_rows()
            if cut is not None:
                ranges.append(self._watch_as_older(Span(span.start, cut)))
                span = Span(cut, span.end)
            summary = queue_summary(self.column, self.target_facts, span)
        if has_changed:
            self._compare(self._latest.span)
        return (*joined(ranges, self.horizon), Watched(span, summary.get()))

    def _watch_as_older(self, span: Span) -> Watched:
        """Schedule the first check of a range whose rows are no longer among the last ``LATEST_ROWS``."""
        count = "" if self.has_keys else self._count(span)
        return Watched(span, count, self.now + min(SOON, self.horizon), latest=True)

    def _check_if_due(self, watched: Watched) -> Watched:
        """Recheck a range if it is due.

        Where rows have keys, an equal count proves little: an update may have moved one row out of the range while a
        late row entered it.
        """
        if watched.due is None or watched.due > self.now:
            return watched
        if self._needs_sweep(watched.span):
            self.is_left_to_a_sweep = True
            return rescheduled(replace(watched, summary="", latest=False), self.now, self.horizon)
        is_counted = not self.has_keys or (watched.latest and watched.checks > 0)
        count = self._count(watched.span) if is_counted else ""
        suspect = False
        if not count or count != watched.summary:
            suspect = self._compare(watched.span)
        return rescheduled(replace(watched, summary=count, suspect=suspect), self.now, self.horizon)

    def _needs_sweep(self, span: Span) -> bool:
        """Whether the span has more rows than one statement should read."""
        recheck = self.target_facts.recheck
        if not (recheck.can_sweep and recheck.keys and self.relation.schema.key):
            return False
        rows = self.relation.db.run.limit_range(sizes.RANGE_ROWS)
        in_span = self.relation.select([self.column.column.name], self.column.within(span))
        return bool(self.relation.db.sql.rows(in_span.order_by(self.column.value).offset(rows).limit(1)))

    def _count(self, span: Span) -> str:
        return self.column.summaries.of((), self.column.within(span))

    def _cursors(self) -> Query:
        return self.relation.select([self.column.column.name], self.column.within(self._extended))

    def _queue_too_old(self) -> Answer[Any]:
        """The highest cursor value that is not among the last ``LATEST_ROWS`` rows, if there is one."""
        return self.column.queue_first(self._cursors().order_by(self.column.value.desc()).offset(LATEST_ROWS))

    def _start_of_latest_rows(self) -> Any:
        """The cursor value at which the last ``LATEST_ROWS`` rows begin, or None if the range has no more rows."""
        too_old = (self._too_old or self._queue_too_old()).get()
        if too_old is None:
            return None
        cut = self.column.first(self._cursors().where(self.column.above(too_old)).order_by(self.column.value))
        return self._extended.end if cut is None else cut

    def _compare(self, span: Span) -> bool:
        """Compare a range with the target, and add the missing rows' cursors to ``late``.

        True if any rows are missing.
        """
        if span.start is None:
            span = replace(span, start=self.column.floor)
        self.relation.db.run.doing(f"rechecking {self.relation.request.identity.label}")
        cursors = self._late_cursors(span)
        spans = [span] if cursors is None else [Span(value, value, inclusive=True) for value in cursors]
        self.late += spans
        return bool(spans)

    def _late_cursors(self, span: Span) -> list[Any] | None:
        """The cursors of the rows that the target lacks, or None if the whole range must be read again."""
        relation = self.relation
        find_late = self.target_facts.recheck.find_late
        names = [*(self.target_facts.recheck.keys or ()), self.column.column.name]
        columns = [relation.schema.find(name) for name in names]
        if not (find_late and all(columns)):
            return None
        schema = Schema(tuple(dict.fromkeys(filter(None, columns))))
        if relation.schema.unique_on(schema.names):
            schema = replace(schema, key=relation.schema.key)
        query = relation.select(schema.names, self.column.within(span))
        keys = QueryRows(relation.db, query, schema.columns, last=False)
        return find_late(Extraction(schema, keys, Reading(self.now, cursor=self.column.cursor)))
