"""The recheck: looks again at cursor ranges that were already read, for rows that have appeared in them since."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from airflow_incload.core.batch import Extraction, Reading
from airflow_incload.core.facts import Span, Watched
from airflow_incload.core.ports import Destination
from airflow_incload.core.recheck import LATEST_ROWS, SOON, joined, rescheduled
from airflow_incload.core.schema import Schema
from airflow_incload.engines.database import QueryRows
from airflow_incload.sources.sql.cursor_column import CursorColumn


def _keys(column: CursorColumn, destination: Destination) -> list[str]:
    """The source's primary key. A query has none, so the target's keys are used instead."""
    schema = column.relation.schema
    return list(schema.key) or [each.name for name in destination.late_keys or () if (each := schema.find(name))]


def summary_of(column: CursorColumn, destination: Destination, span: Span) -> str:
    """A checksum of the keys and cursors in a range. It changes when a row enters or leaves the range."""
    names = list(dict.fromkeys([*_keys(column, destination), column.column.name]))
    if column.db.can.checksums:
        return column.summaries.of(names, column.within(span))
    return column.summaries.of_fetched(names, column.within(span))


class Recheck:
    """Runs in the read's own snapshot, so the summaries that it records match the rows that are loaded."""

    def __init__(self, column: CursorColumn, destination: Destination, horizon: timedelta, now: datetime) -> None:
        self.column, self.relation, self.destination = column, column.relation, destination
        self.horizon, self.now, self.has_keys = horizon, now, bool(_keys(column, destination))
        self.late: list[Span] = []
        """The ranges with late rows, which the read must include."""

    def look_back(self, watched: Sequence[Watched], start: Any, next_start: Any, moved: bool) -> tuple[Watched, ...]:
        """Recheck the ranges that are due, and return the ranges to watch from now on.

        :param start: The cursor value at which this read starts.
        :param next_start: The cursor value at which the next read will start.
        :param moved: Whether this read moves the watermark.
        """
        *older, latest = watched or [Watched(Span(start, start))]
        ranges = [replace(self._check_if_due(each), latest=each.latest and not moved) for each in older]
        summary = summary_of(self.column, self.destination, latest.span) if watched else ""
        if summary != latest.summary:
            self._compare(latest.span)
        low = latest.span.start
        if low is not None and not isinstance(low, str):
            low = min(low, next_start)
        if not watched or latest.span.end != next_start or summary != latest.summary:
            if (cut := self._start_of_latest_rows(Span(low, next_start))) is not None:
                count = "" if self.has_keys else self._count(Span(low, cut))
                ranges.append(Watched(Span(low, cut), count, self.now + min(SOON, self.horizon), latest=True))
                low = cut
            summary = summary_of(self.column, self.destination, Span(low, next_start))
        return (*joined(ranges, self.horizon), Watched(Span(low, next_start), summary))

    def _check_if_due(self, each: Watched) -> Watched:
        """Recheck a range if it is due.

        Where rows have keys, an equal count proves little: an update may have moved one row out of the range while a
        late row entered it.
        """
        if each.due is None or each.due > self.now:
            return each
        is_counted = not self.has_keys or (each.latest and each.checks > 0)
        count = self._count(each.span) if is_counted else ""
        suspect = (not count or count != each.summary) and self._compare(each.span)
        return rescheduled(replace(each, summary=count, suspect=suspect), self.now, self.horizon)

    def _count(self, span: Span) -> str:
        return self.column.summaries.of((), self.column.within(span))

    def _start_of_latest_rows(self, span: Span) -> Any:
        """The cursor value at which the last ``LATEST_ROWS`` rows of a range begin, or None if it has no more rows."""
        column = self.column
        cursors = self.relation.select([column.column.name], column.within(span))
        if (too_old := column.first(cursors.order_by(column.value.desc()).offset(LATEST_ROWS))) is None:
            return None
        cut = column.first(cursors.where(column.above(too_old)).order_by(column.value))
        return span.end if cut is None else cut

    def _compare(self, span: Span) -> bool:
        """Compare a range with the target, and add what the target lacks to ``late``. True if it lacks any rows."""
        span = replace(span, start=self.column.floor) if span.start is None else span
        self.relation.db.run.doing(f"rechecking {self.relation.request.identity.label}")
        cursors = self._late_cursors(span)
        spans = [span] if cursors is None else [Span(each, each, inclusive=True) for each in cursors]
        self.late += spans
        return bool(spans)

    def _late_cursors(self, span: Span) -> list[Any] | None:
        """The cursors of the rows that the target lacks, or None if the whole range must be read again."""
        relation, find_late = self.relation, self.destination.find_late
        columns = [
            relation.schema.find(name) for name in (*(self.destination.late_keys or ()), self.column.column.name)
        ]
        if not (find_late and all(columns)):
            return None
        schema = Schema(tuple(dict.fromkeys(filter(None, columns))))
        if relation.schema.unique_on(schema.names):
            schema = replace(schema, key=relation.schema.key)
        query = relation.select(schema.names, self.column.within(span))
        keys = QueryRows(relation.db, query, schema.columns, last=False)
        return find_late(Extraction(schema, keys, Reading(self.now, cursor=self.column.cursor)))
