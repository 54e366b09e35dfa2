"""The first step of a load: puts the batch's good rows into a scratch table, and plans to insert them all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core.batch import ORIGIN, Batch, Chunks, absent
from airflow_incload.core.children import has_list_column
from airflow_incload.core.fit import REQUIRED, Reject
from airflow_incload.core.lazy import pa
from airflow_incload.core.partition import IntoPartition
from airflow_incload.core.rejects import rejected_rows
from airflow_incload.core.results import Counts
from airflow_incload.core.spool import Spool
from airflow_incload.core.words import counted
from airflow_incload.engines.statements import Table
from airflow_incload.write.checks import with_violations
from airflow_incload.write.compare import Rows
from airflow_incload.write.context import Context
from airflow_incload.write.deliveries import deliveries_for, usable_record
from airflow_incload.write.plan import Plan, StageResult
from airflow_incload.write.rejects import RejectList
from airflow_incload.write.stager import FOLD, ROW, UNSURE, Stager, extra_columns


def stage(ctx: Context, batch: Batch) -> Plan:
    ctx.db.run.doing(f"reading rows for {ctx.name}")
    mode = ctx.options.mode
    layout = ctx.layout
    if not layout.pairs or (isinstance(mode, IntoPartition) and mode.level == "addressed"):
        as_before = StageResult(Counts(), delivered=ctx.state.delivered if ctx.state else None)
        return Plan(staging=as_before, rows=Rows(ctx.table, 0))
    rejects = RejectList(ctx, batch.earlier)
    record = usable_record(ctx)
    deliveries = deliveries_for(ctx, record)
    required = _may_omit(ctx)
    sees_all = bool(rejects.listed or record)
    correct = rejects.corrections.apply_to
    stager = Stager(
        ctx.db, layout, rejects.see, correct=correct, sees_all=sees_all, deliveries=deliveries, may_omit=required
    )

    def staging(inserted: int = 0, incomplete: int = 0) -> StageResult:
        counts = Counts(read=stager.read, inserted=inserted, unchanged=stager.delivered, skipped=stager.dismissed)
        counts = counts.plus(rejected=stager.rejected + incomplete, null_cursors=ctx.header.reading.null_cursors)
        return StageResult(counts, rejects.changes(stager.read), deliveries.record() if deliveries else None)

    def directly(table: Table) -> StageResult:
        return staging(inserted=stager.write(batch.chunks, table))

    if _loads_directly(ctx):
        return Plan(staging=StageResult(Counts()), rows=stage_rows(ctx, Stager(ctx.db, layout), ()), direct=directly)
    also = []
    if required:
        also.append(ORIGIN)
    if record:
        also.append(UNSURE)
    if children := ctx.header.reading.nested.children:
        also += [ROW, *(has_list_column(child.path) for child in children)]
    rows = stage_rows(ctx, stager, batch.chunks, also)
    ctx.db.run.doing(f"merging {counted(stager.read, 'row')} into {ctx.name}")
    complete = _without_incomplete(ctx, rows, required, rejects) if required else rows
    return Plan(staging=staging(incomplete=rows.count - complete.count), rows=complete, set_aside=batch.set_aside)


def stage_rows(ctx: Context, stager: Stager, chunks: Chunks, also: Sequence[str] = ()) -> Rows:
    """Stage the rows with the extra columns that comparing by key needs, and those named in ``also``."""
    is_ranked = bool(ctx.layout.keys) and not ctx.is_unique and not ctx.options.mode.appends
    names = []
    if is_ranked or ORIGIN in also:
        names.append(ROW)
    names += stager.omissions.words
    if ctx.folds_case:
        names.append(FOLD)
    names += also
    extra = extra_columns(ctx.db, list(dict.fromkeys(names)))
    return Rows(*stager.scratch(with_violations(ctx, chunks), extra), extra)


def _may_omit(ctx: Context) -> list[str]:
    """The required columns that some records lack, and for which a stored row may have a value."""
    if ctx.existing is None or not ctx.options.mode.needs_keys:
        return []
    required = [target.name for source, target in ctx.layout.pairs if source.sparse and not target.nullable]
    return [name for name in required if name not in ctx.layout.keys]


def _loads_directly(ctx: Context) -> bool:
    """Whether a first load can skip staging, and stream its rows straight into the new table."""
    mode = ctx.options.mode
    kept = ctx.table_state
    if ctx.existing or not ctx.db.can.direct_load or not mode.can_skip_staging:
        return False
    has_own_columns = ctx.is_shared or ctx.target.track_changes or ctx.target.loaded_at
    if ctx.conflict.stale or has_own_columns or kept.cutoffs or kept.tombstones or ctx.header.reading.nested.children:
        return False
    return not ctx.edits and (ctx.is_unique or not mode.needs_keys)


def _without_incomplete(ctx: Context, rows: Rows, required: Sequence[str], rejects: RejectList) -> Rows:
    """Reject the records that omit a required column, where no stored row has a value for it."""
    compare = ctx.compare
    table = rows.table
    new = compare.unseen(compare.normalised(compare.latest(rows)), ctx.matches)
    lacking = compare.subset(new, sa.or_(*(compare.omissions.of(new.table, name) != 0 for name in required)))
    if not lacking.count:
        return rows
    is_lacking = compare.has_key(lacking.table, table)
    sources = [replace(source, type=target.type) for source, target in ctx.layout.pairs]
    flags = {target.name: absent(source.name) for source, target in ctx.layout.pairs}
    query = sa.select(*compare.values(table, rows.extra)).where(is_lacking).order_by(table.c[ROW])
    for chunk in Spool(ctx.db.bulk.read(query, [*sources, *rows.extra])):
        for name, flag in compare.omissions.unpacked(chunk):
            chunk = chunk.append_column(name, flag)
        found = chunk.to_pylist()
        origins = [row[ORIGIN] or f"row {row[ROW] + 1:,}" for row in found]
        chunk = chunk.set_column(chunk.schema.get_field_index(ORIGIN), ORIGIN, pa.array(origins))
        omitted = [max(required, key=lambda name: row[flags[name]]) for row in found]  # each row's first
        ugly = [Reject(row, name, f"NULL {REQUIRED}") for row, name in enumerate(omitted)]
        rejects.see(chunk, rejected_rows(chunk, sources, ugly, 0))
    return compare.subset(rows, ~is_lacking)
