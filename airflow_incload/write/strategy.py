"""Chooses a load's strategy from its context. The only queries are for the size of the source."""

from __future__ import annotations

from airflow_incload.core import ranges as sizes
from airflow_incload.core.audit import why_no_sweep
from airflow_incload.core.batch import Batch
from airflow_incload.core.comparing import KeyRanges
from airflow_incload.core.ports import Reader
from airflow_incload.core.strategy import DeletesBy, Reads, Strategy
from airflow_incload.core.sweep import Aim
from airflow_incload.write import fallbacks
from airflow_incload.write.context import Context
from airflow_incload.write.deletes import lists_all_deletes
from airflow_incload.write.modes.append import may_have_reused_ids
from airflow_incload.write.modes.upsert import version_rule
from airflow_incload.write.next_range import whole_source


def choose_strategy(ctx: Context, batch: Batch, source: Reader | None) -> Strategy:
    ranges = source.key_ranges if source and batch.may_take_several_commits and _can_sweep(ctx) else None
    reads = _reads(ctx, ranges) if ranges else Reads.BATCH
    deletes = _deletes(ctx, batch, source)
    if deletes is DeletesBy.ALL_KEYS and ranges:
        needs_ranges = reads is Reads.DIFFERENCES or _is_large(ctx, ranges)
        if needs_ranges and ctx.db.run.try_to_split():
            deletes = DeletesBy.SWEEP
    mode = ctx.options.mode
    return Strategy(
        schema_changes=_schema_changes(ctx),
        mode=mode.label,
        keys=tuple(ctx.layout.keys),
        version_rule=version_rule(ctx) if ctx.existing and mode.follows_changes else None,
        reads=reads,
        deletes=deletes,
        sweep=_sweep(ctx, reads, deletes),
        max_delete_share=ctx.max_delete_share,
        max_rejects=ctx.options.max_rejects,
        expected_revision=ctx.state.revision if ctx.state else None,
        next_position=ctx.conflict.fixed or ctx.header.reading.position,
    )


def _schema_changes(ctx: Context) -> tuple[str, ...]:
    if ctx.existing:
        return (*ctx.layout.changes, *ctx.layout.blocked.values())
    columns = ", ".join(f"{column.name} {column.type}" for column in ctx.layout.columns)
    return (f"new table ({columns})",)


def _can_sweep(ctx: Context) -> bool:
    """Whether the load can run range by range. It cannot if one of its steps must see all rows at once."""
    header = ctx.header
    if why_no_sweep(ctx.options, header.reading.transformed) or ctx.conflict.fixed or not ctx.layout.pairs:
        return False
    if header.start.needs_all_rows:
        return False
    if ctx.options.mode.appends and not header.reading.rereads:  # each run appends all rows anew
        return False
    if ctx.is_shared or ctx.ownership.other_sources or (header.recognised and ctx.state is None):
        return False
    if ctx.existing is None:
        return True
    if ctx.options.mode.appends and may_have_reused_ids(ctx):
        return False
    is_new_to_a_wider_key = ctx.state is None and set(ctx.layout.keys) < set(ctx.existing.key)
    settles_old_deletes = ctx.removes_marked_rows or ctx.may_hold_left_rows or fallbacks.guards_kept_rows(ctx)
    return not (is_new_to_a_wider_key or settles_old_deletes)


def _reads(ctx: Context, ranges: KeyRanges) -> Reads:
    reading = ctx.header.reading
    starts_at_initial_value = reading.cursor is not None and ctx.header.start.at_beginning
    if not (reading.complete or starts_at_initial_value):
        return Reads.BATCH
    if ctx.existing is None:
        return Reads.RANGES if ctx.db.can.renames_tables and _is_large(ctx, ranges) else Reads.BATCH
    has_position = bool(reading.cursor or reading.position.log or reading.by_row_version)
    if not has_position:  # every run reads all rows, and many of them may have changed
        return Reads.DIFFERENCES if _is_large(ctx, ranges) else Reads.BATCH
    few = ctx.db.run.limit_range(sizes.FEW_ROWS)
    return Reads.DIFFERENCES if ranges.bound(whole_source(ctx, ranges), few) else Reads.BATCH


def _is_large(ctx: Context, ranges: KeyRanges) -> bool:
    """Whether the source has ranges, and does not fit in one."""
    whole = whole_source(ctx, ranges)
    if not whole.columns:
        return False
    range_rows = ctx.db.run.limit_range(ranges.size().range_rows)
    return bool(ranges.bound(whole, range_rows))


def _deletes(ctx: Context, batch: Batch, source: Reader | None) -> DeletesBy:
    if not ctx.options.deletes:
        return DeletesBy.NOTHING
    if batch.deleted and ctx.existing and lists_all_deletes(ctx, batch.deleted):
        return DeletesBy.LOG
    if source and ctx.layout.pairs and (ctx.existing or ctx.conflict.stale):
        return DeletesBy.ALL_KEYS
    return DeletesBy.NOTHING


def _sweep(ctx: Context, reads: Reads, deletes: DeletesBy) -> Aim | None:
    if reads is Reads.DIFFERENCES:
        return Aim.CATCH_UP
    if ctx.header.reading.look_back.needs_sweep:
        return Aim.RECHECK
    return Aim.DELETES if deletes is DeletesBy.SWEEP else None
