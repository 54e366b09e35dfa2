"""Compares rows to decide whether a new stream is an earlier one whose source was renamed."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import sqlalchemy as sa

from airflow_incload.core.batch import FILE
from airflow_incload.core.errors import RefusedError
from airflow_incload.core.ownership import STREAM, Ownership
from airflow_incload.core.stream_state import StreamState, last_read
from airflow_incload.engines import statements
from airflow_incload.write.compare import Rows, owned_or_unclaimed
from airflow_incload.write.context import Context

_SUSPICIOUS_OVERLAP = 100
"""If a task's old and new source share this many rows, the author must say whether they are the same source."""


class _Overlap(NamedTuple):
    rows: int
    is_most: bool
    """They are at least half of the batch, or of the other stream's rows."""


def with_predecessors(ctx: Context, rows: Rows) -> Context:
    """Accept that a vanished source table was renamed to this one only if most of their rows match."""
    header = ctx.header
    if ctx.state or ctx.existing is None or not ctx.layout.pairs or header.is_moved:
        return ctx
    gone = [other for other in ctx.others if other.origin and other.stream.name in header.recognised]
    if dropped := [other for other in gone if not _overlap(ctx, rows, other).is_most]:
        header = replace(header, recognised=tuple({*header.recognised} - {other.stream.name for other in dropped}))
        ctx = replace(ctx, header=header, ownership=Ownership.of(header, ctx.db.run.caller, None, ctx.others))
    reading = header.reading
    if ctx.options.mode.appends and reading.rereads and not (reading.whole_files or header.stream.is_named):
        _refuse_if_uncertain(ctx, rows, [*ctx.ownership.uncertain, *dropped])
    return ctx


def _refuse_if_uncertain(ctx: Context, rows: Rows, suspects: list[StreamState]) -> None:
    of_this_task = [other for other in ctx.others if other.was_loaded_by(ctx.db.run.caller)]
    previous = last_read(of_this_task)
    for other in ctx.ownership.other_sources:
        if other not in (*suspects, previous):
            continue
        equal, is_most = _overlap(ctx, rows, other)
        if equal and (other in suspects or (is_most and equal >= _SUSPICIOUS_OVERLAP)):
            raise RefusedError(
                f"{ctx.name} has rows from the stream {other.stream.name} that equal {equal:,} of these. If this is "
                f"that stream, edited or moved, set stream='{other.stream.name}'. If these are other rows, set "
                "stream to a new name; nothing was loaded."
            )


def _overlap(ctx: Context, rows: Rows, other: StreamState) -> _Overlap:
    """Count the rows that the other stream has already loaded, matching by key or else by value."""
    theirs = owned_or_unclaimed(ctx.table, other.owner_name) if ctx.has(STREAM) else sa.true()
    pairs = [(name, stored) for name, stored in ctx.layout.stored_as.items() if name in other.schema.first_columns]
    names = [stored for name, stored in pairs if name not in (FILE, *ctx.derived) and stored not in ctx.computed]
    if ctx.options.mode.needs_keys:
        lacking = ctx.compare.unseen(rows, theirs)
    else:
        lacking = ctx.compare.surplus(rows, names, theirs)
    equal = rows.count - lacking.count
    stored = int(ctx.db.sql.scalar(statements.count(ctx.table, theirs)))
    return _Overlap(equal, equal * 2 >= min(stored, rows.count))
