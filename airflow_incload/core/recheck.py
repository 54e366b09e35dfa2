"""The recheck's schedule: when each range that a stream has read is searched again for late rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from airflow_incload.core.cursor import parse_interval
from airflow_incload.core.facts import Span, Watched
from airflow_incload.core.reading import Reading
from airflow_incload.core.schema import MOMENTS, Kind
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.watermark import Position

LATEST_ROWS = 10_000
"""About this many rows, just below the start of the read, are rechecked on every run."""
SOON = timedelta(minutes=10)
HORIZON = timedelta(days=1)
_LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)
_DONE = datetime.min
"""The due time of a range that needs no further check, unless this load finds late rows in it."""


def parse_horizon(recheck: object) -> timedelta | None:
    """The time between a range's first and second check, or None if the recheck is turned off."""
    return parse_interval(recheck, "recheck", HORIZON) or None


def can_compare(state: StreamState) -> bool:
    """Whether the table has the source's keys and cursors as the source gives them."""
    changed = {name.lower() for name in (*state.transform.derived, *state.computed)}
    names = [*state.schema.keys, state.schema.cursor or ""]
    return all(name and name.lower() not in changed for name in names) and not state.mode.fields.get("ignore_case")


def rescheduled(checked: Watched, now: datetime, horizon: timedelta) -> Watched:
    """Schedule a range's next check. After its second check, a range is kept only if it is the latest one."""
    stays = checked.checks == 0 or checked.latest
    due = now + horizon if stays else _DONE.replace(tzinfo=now.tzinfo)
    return replace(checked, checks=checked.checks + 1, due=due)


def with_full_recheck(position: Position) -> Position:
    """Return the position with everything up to its watermark due for one recheck."""
    everything = Watched(Span(None, position.watermark, inclusive=True), due=_LONG_AGO, checks=1)
    if not position.watched or everything in position.watched:
        return position
    return replace(position, watched=(everything, *position.watched))


def settled(reading: Reading, found_late: bool) -> tuple[Watched, ...]:
    """The ranges that the next run must watch. If this load found late rows, the suspect ranges start over."""
    ranges = []
    for watched in reading.position.watched:
        if watched.due and watched.suspect and found_late:
            watched = replace(watched, checks=0, due=reading.read_at + SOON)
        if watched.due is None or watched.due.year > _DONE.year:
            ranges.append(replace(watched, suspect=False))
    return tuple(ranges)


def joined(ranges: Sequence[Watched], horizon: timedelta) -> list[Watched]:
    """Merge adjacent ranges that are due at about the same time, so that frequent runs keep the list short."""
    result: list[Watched] = []
    for watched in ranges:
        if result and _can_merge(result[-1], watched, horizon):
            result[-1] = _merged(result[-1], watched)
        else:
            result.append(watched)
    return result


def _can_merge(lower: Watched, upper: Watched, horizon: timedelta) -> bool:
    if lower.due is None or upper.due is None or lower.suspect or upper.suspect:
        return False
    if lower.span.end != upper.span.start or lower.checks != upper.checks:
        return False
    return _time_bucket(lower.due, lower.checks, horizon) == _time_bucket(upper.due, upper.checks, horizon)


def _merged(lower: Watched, upper: Watched) -> Watched:
    count = ""
    if lower.summary and upper.summary:
        count = str(int(lower.summary) + int(upper.summary))
    return replace(upper, span=Span(lower.span.start, upper.span.end), summary=count)


def _time_bucket(due: datetime, checks: int, horizon: timedelta) -> float:
    width = horizon / 24 if checks else min(SOON, horizon) / 2
    return due.timestamp() // width.total_seconds()


def likely_cause(kind: Kind | None) -> str:
    if kind in MOMENTS:
        return (
            "probably because of a slow clock, local time without cursor_timezone, a long statement or backdated rows"
        )
    return "probably because of a cached sequence, reused ids or one value far above the rest"
