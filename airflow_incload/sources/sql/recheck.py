"""The recheck: looks again at ranges of the cursor that were read, for rows that have appeared there since."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from airflow_incload.core.batch import Extraction, Reading
from airflow_incload.core.facts import Span, Watched
from airflow_incload.core.fingerprints import fingerprints
from airflow_incload.core.ports import Destination
from airflow_incload.core.recheck import LATEST_ROWS, SOON, joined, rescheduled
from airflow_incload.core.schema import Schema
from airflow_incload.engines.database import QueryRows
from airflow_incload.sources.sql.cursor_column import CursorColumn


def _keys(column: CursorColumn, destination: Destination) -> list[str]:
    """A query has no primary key, but its target may have keys."""
    schema = column.relation.schema
    return list(schema.key) or [each.name for name in destination.late_keys or () if (each := schema.find(name))]


def summary_of(column: CursorColumn, destination: Destination, span: Span) -> str:
    """Changes when a row comes into the range or leaves it."""
    relation, names = column.relation, list(dict.fromkeys([*_keys(column, destination), column.column.name]))
    if relation.db.can.checksums:
        return relation.summary(names, column.within(span))
    schema, rows = relation.keys(names, *relation.filters, column.within(span), last=False)
    return str(sum(int(fingerprints(chunk, schema.columns).sum()) for chunk in rows) % 2**64)


class Recheck:
    """Works in the read's own snapshot, so what it records of a range is what the load delivers."""

    def __init__(self, column: CursorColumn, destination: Destination, horizon: timedelta, now: datetime) -> None:
        self.column, self.relation, self.destination = column, column.relation, destination
        self.horizon, self.now, self.has_keys = horizon, now, bool(_keys(column, destination))
        self.late: list[Span] = []
        """What the read must add."""

    def look_back(self, watched: Sequence[Watched], start: Any, next_start: Any, moved: bool) -> tuple[Watched, ...]:
        """Returns the ranges to watch from now on. ``start`` is this read's, and ``next_start`` the next one's."""
        *older, latest = watched or [Watched(Span(start, start))]
        ranges = [replace(self._checked(each), latest=each.latest and not moved) for each in older]
        summary = summary_of(self.column, self.destination, latest.span) if watched else ""
        if summary != latest.summary:
            self._compare(latest.span)
        low = latest.span.start
        if low is not None and not isinstance(low, str):
            low = min(low, next_start)
        if not watched or latest.span.end != next_start or summary != latest.summary:
            if (cut := self._cut(Span(low, next_start))) is not None:
                count = "" if self.has_keys else self._count(Span(low, cut))
                ranges.append(Watched(Span(low, cut), count, self.now + min(SOON, self.horizon), latest=True))
                low = cut
            summary = summary_of(self.column, self.destination, Span(low, next_start))
        return (*joined(ranges, self.horizon), Watched(Span(low, next_start), summary))

    def _checked(self, each: Watched) -> Watched:
        """With a key, a count proves little: one row may have moved on as another came late."""
        if each.due is None or each.due > self.now:
            return each
        is_counted = not self.has_keys or (each.latest and each.checks > 0)
        count = self._count(each.span) if is_counted else ""
        suspect = (not count or count != each.summary) and self._compare(each.span)
        return rescheduled(replace(each, summary=count, suspect=suspect), self.now, self.horizon)

    def _count(self, span: Span) -> str:
        return self.relation.summary((), self.column.within(span))

    def _cut(self, span: Span) -> Any:
        """Where the latest rows of a range begin, or None if it has no others."""
        column = self.column
        cursors = self.relation.select([column.column.name], column.within(span))
        if (too_old := column.first(cursors.order_by(column.value.desc()).offset(LATEST_ROWS))) is None:
            return None
        cut = column.first(cursors.where(column.above(too_old)).order_by(column.value))
        return span.end if cut is None else cut

    def _compare(self, span: Span) -> bool:
        """Have the target look at the range's keys and cursors. True if the read is to add some of its rows."""
        span = replace(span, start=self.column.floor) if span.start is None else span
        self.relation.db.run.doing(f"rechecking {self.relation.request.identity.label}")
        found = [
            self.relation.schema.find(name) for name in (*(self.destination.late_keys or ()), self.column.column.name)
        ]
        cursors = None
        if self.destination.find_late and all(found):
            schema = Schema(tuple(dict.fromkeys(filter(None, found))))
            schema = replace(
                schema, key=self.relation.schema.key if self.relation.schema.unique_on(schema.names) else ()
            )
            query = self.relation.select(schema.names, self.column.within(span))
            keys = QueryRows(self.relation.db, query, schema.columns, last=False)
            cursors = self.destination.find_late(Extraction(schema, keys, Reading(self.now, cursor=self.column.cursor)))
        spans = [span] if cursors is None else [Span(each, each, inclusive=True) for each in cursors]
        self.late += spans
        return bool(spans)
