"""Picks sentinel rows among those that a load has written. ``sentinels.py`` looks for them in later loads."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from airflow_incload.core.facts import Sentinel
from airflow_incload.core.fingerprints import is_ordered
from airflow_incload.core.stream_state import StreamState
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.statements import Table, bind
from airflow_incload.write.compare import NEW, RowIdentity
from airflow_incload.write.context import Context
from airflow_incload.write.plan import Plan
from airflow_incload.write.sentinels import FIRST_SENTINELS, SentinelCheck, usable

_MOST_SENTINELS = 30
"""How many a stream keeps. A restore to before the oldest of them makes the stream read everything again."""


@dataclass(frozen=True)
class Candidates:
    """The written rows that may become sentinels. Their queries are queued together with the writes."""

    rows: Table
    top: Answer[list[RowIdentity]]
    lowest: Answer[list[RowIdentity]]
    any_new: Answer[list[RowIdentity]]
    any_rows: Answer[list[RowIdentity]]


def queue_candidates(ctx: Context, plan: Plan) -> Candidates | None:
    """Queue the queries for candidates, after the writes have run or been queued. None if no row is written."""
    if not (plan.to_merge or plan.counts.inserted or plan.counts.updated):
        return None
    compare = ctx.compare
    rows = ctx.table if plan.direct or plan.adopts is not None else plan.rows.table
    has_sentinels = ctx.state is not None and bool(ctx.state.sentinels)
    top = compare.extremes(rows, 2)
    lowest = compare.extremes(rows, 1, highest=False) if has_sentinels else Answer.of([])
    count = 1 if has_sentinels or not ctx.layout.keys else FIRST_SENTINELS
    any_rows = compare.any_rows(rows, count)
    any_new = compare.any_rows(rows, count, plan.rows.is_insert) if NEW in rows.c else any_rows
    return Candidates(rows, top, lowest, any_new, any_rows)


def with_sentinels(
    ctx: Context, plan: Plan, state: StreamState, check: SentinelCheck, candidates: Candidates | None
) -> StreamState:
    """The state with sentinels for this load. Call it after the rows are written."""
    counts = plan.counts
    if ctx.replaces_all_rows:
        state = replace(state, sentinels=())
    if candidates and (counts.inserted or counts.updated):
        top = candidates.top.get()
        if top and is_ordered(ctx.cursor_kind) and top[0].cursor is not None:
            highest = ctx.compare.parse(state.highest)
            if highest is None or top[0].cursor > highest:
                highest = top[0].cursor
            state = replace(state, highest=highest)
            top = _below_ceiling(ctx, candidates.rows, top)
        latest = _sentinels(ctx, state, check, candidates, top)
        state = replace(state, sentinels=_capped([*latest, *state.sentinels]))
        # A check stops at the first conclusive sentinel, and a merge writes only to tables that keep rows as given.
        if plan.to_merge and latest and latest[0].conclusive and not counts.deleted:
            return state
    if counts.deleted or counts.updated or not state.sentinels:
        return check.renewed(state)
    return state


def with_inherited_sentinels(state: StreamState, retired: StreamState, check: SentinelCheck) -> StreamState:
    """A stream that takes over another's rows, as after a rename, also watches that stream's sentinels."""
    has_same_columns = retired.schema.keys == state.schema.keys and retired.schema.cursor == state.schema.cursor
    if not has_same_columns or retired.appends != state.appends:
        return state
    remaining, _ = check.check(retired)
    inherited = [replace(sentinel, resume=None) for sentinel in remaining.sentinels]
    return replace(state, sentinels=_capped([*state.sentinels, *inherited]))


def _below_ceiling(ctx: Context, rows: Table, top: list[RowIdentity]) -> list[RowIdentity]:
    """Prefer rows that are not dated in the future, since such a cursor does not show when a row was loaded."""
    reading = ctx.header.reading
    order = ctx.compare.order
    ceiling = reading.cursor.ceiling(reading.read_at) if reading.cursor else None
    if ceiling is None or top[0].cursor < ceiling:
        return top
    is_below = order(rows.c[ctx.layout.cursor or ""]) < order(bind(ceiling))
    return ctx.compare.extremes(rows, 2, is_below).get() or top


def _sentinels(
    ctx: Context, state: StreamState, check: SentinelCheck, candidates: Candidates, top: list[RowIdentity]
) -> list[Sentinel]:
    """Pick the two highest rows and the lowest, so that little is read again if only the highest is deleted."""
    lowest = candidates.lowest.get() if top and state.sentinels else []
    picks = [pick for pick in (*top, *lowest) if _is_conclusive(ctx, pick)]
    if not picks:
        anything = candidates.any_new.get() or candidates.any_rows.get()
        picks = [pick for pick in anything if _is_conclusive(ctx, pick)]
        if not picks:
            picks = (top or anything)[:1]
    if not state.sentinels:
        others = [pick for pick in candidates.any_rows.get() if pick not in picks]
        picks += others[: max(0, FIRST_SENTINELS - len(picks))]
    picks = [pick for place, pick in enumerate(picks) if pick not in picks[:place]]

    # If a sentinel is lost, the stream restarts from the next one's cursor, or else from the start of the load.
    load_start = _resume(ctx, state, lowest)
    has_order = is_ordered(ctx.cursor_kind) and not ctx.header.window
    resumes = [pick.cursor if has_order else load_start for pick in picks[1:]]
    resumes.append(load_start)
    sentinels = []
    for pick, resume in zip(picks, resumes, strict=True):
        sentinel = check.sentinel(state, _as_stored(ctx, state, pick))
        sentinels.append(replace(sentinel, resume=resume, conclusive=_is_conclusive(ctx, pick)))
    return sentinels


def _resume(ctx: Context, state: StreamState, lowest: list[RowIdentity]) -> Any:
    """Where to restart if this load's rows are lost."""
    header = ctx.header
    if header.window or not state.sentinels:
        return None
    if lowest and is_ordered(ctx.cursor_kind):
        return lowest[0].cursor
    if header.is_one_off or header.reading.look_back.late or header.reading.whole_files:
        return None
    return header.start.position.watermark


def _is_conclusive(ctx: Context, pick: RowIdentity) -> bool:
    """Whether finding this row rules out a restore from an older backup.

    A backup may have a reloaded row, or one that was updated without a higher cursor.
    """
    cursor = ctx.header.reading.cursor
    start = ctx.header.start.position
    if ctx.header.is_one_off or start.rewound or ctx.conflict.stale:
        return False
    if pick.is_new or cursor is None or pick.cursor is None or not is_ordered(cursor.kind):
        return pick.is_new
    saved = ctx.compare.parse(start.watermark)
    ceiling = cursor.ceiling(ctx.header.reading.read_at)
    return saved is not None and pick.cursor > saved and (ceiling is None or pick.cursor < ceiling)


def _as_stored(ctx: Context, state: StreamState, pick: RowIdentity) -> dict[str, Any]:
    columns = usable([ctx.layout.column(name) for name in pick.row])
    row = {column.name: pick.row[column.name] for column in columns if column.name not in state.computed}
    cursor = ctx.layout.cursor
    if cursor and cursor in state.computed and row and not state.appends:
        same_row = [ctx.table.c[name] == bind(value) for name, value in row.items()]
        for stored in ctx.compare.extremes(ctx.table, 1, *same_row).get():
            row[cursor] = stored.row[cursor]
    return row


def _capped(sentinels: list[Sentinel]) -> tuple[Sentinel, ...]:
    """Drop the oldest sentinels. The last one kept stands in for them, so losing it causes a full read."""
    if len(sentinels) <= _MOST_SENTINELS:
        return tuple(sentinels)
    return (*sentinels[: _MOST_SENTINELS - 1], replace(sentinels[_MOST_SENTINELS - 1], resume=None))
