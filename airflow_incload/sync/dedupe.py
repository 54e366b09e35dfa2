"""Finds the rows of a batch that a load would not write. It only reads the table."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core.batch import Batch
from airflow_incload.core.destination import DedupeResult
from airflow_incload.core.lazy import pa, pc
from airflow_incload.core.load_options import DedupeOn, LoadOptions
from airflow_incload.core.modes import Upsert
from airflow_incload.core.results import Counts
from airflow_incload.core.schema import BIGINT, Column
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Sql
from airflow_incload.write import merging
from airflow_incload.write.compare import Rows
from airflow_incload.write.migrations.pending import Pending
from airflow_incload.write.modes.history import new_versions
from airflow_incload.write.modes.upsert import changes_only, differs, latest_per_key, with_edits
from airflow_incload.write.plan import Plan, StageResult
from airflow_incload.write.read_context import read_context, read_records
from airflow_incload.write.stage import stage_rows
from airflow_incload.write.stager import ROW, Stager
from airflow_incload.write.target_table import TargetTable


def dedupe(target: TargetTable, batch: Batch, on: DedupeOn, ignore_case: bool) -> DedupeResult:
    header = batch.header
    schema = batch.header.schema
    target.create_enums(header.schema.columns)
    target.lock()
    options = LoadOptions(mode=Upsert(ignore_case=ignore_case))
    records = read_records(target, header.stream.name)
    pending = Pending.of(target, header, options, records)
    if pending and pending.lines:  # the rows cannot be compared until the load has migrated the table
        return DedupeResult(schema, iter(()))
    ctx = read_context(target, header, options, records)
    if not schema.columns or (ctx.existing is None and ctx.is_unique):
        return DedupeResult(schema, iter(()))
    merging.check_source_keys(ctx)
    stager = Stager(ctx.db, ctx.layout)  # rows that do not fit stay in the batch, for the load to reject
    staged = stage_rows(ctx, stager, batch.chunks, [ROW])
    plan = Plan(staging=StageResult(Counts()), rows=staged)
    # Sparse records for one key are combined, so the load needs all of them. Child rows are compared only by the load.
    sparse = bool(header.reading.nested.children) or any(column.sparse for column in schema.columns)
    if sparse:
        plan = replace(plan, rows=ctx.compare.normalised(staged))
    else:
        plan = with_edits(ctx, latest_per_key(ctx, plan))
    last = ctx.state or next(iter(ctx.others), None)  # a new stream most likely loads as the table's others do
    mode = last.mode.recall() if last else None
    if on == "keys":
        wanted = ctx.compare.unseen(plan.rows, ctx.matches)
    elif sparse or (last and last.appends):  # an append may hold a key many times, so only its load can tell
        wanted = plan.rows
    elif mode and mode.keeps_history:
        wanted = new_versions(ctx, plan, mode).rows
    else:
        wanted = changes_only(ctx, plan, differs(ctx, plan.rows.table)).rows
    # In a range below the watermark, the latest row for a key may not be the source's latest.
    if not (stager.rejected or sparse or header.window or header.reading.look_back.late):
        schema = replace(schema, key=tuple(ctx.layout.source_names(ctx.layout.keys)), unique=True)
    dropped = _dropped(ctx.db, staged, plan.rows, wanted) if wanted.count < staged.count else iter(())
    return DedupeResult(schema, dropped, tuple(plan.notes))


def _dropped(db: Database, staged: Rows, latest: Rows, wanted: Rows) -> Iterator[pa.RecordBatch]:
    """List the dropped rows.

    Each step keeps a subset of the step before, so the last step that has a row shows why it was dropped.
    """
    steps = {rows.table.name: (step, rows.table) for step, rows in enumerate((staged, latest, wanted))}
    reached = sa.union_all(*(sa.select(table.c[ROW], Sql(str(step)).label("step")) for step, table in steps.values()))
    fate = reached.subquery("fate")
    last = sa.func.max(fate.c.step)
    query = sa.select(fate.c[ROW], last).group_by(fate.c[ROW]).having(last < 2).order_by(fate.c[ROW])
    for chunk in db.bulk.read(query, [Column("row", BIGINT), Column("step", BIGINT)]):
        yield pa.record_batch({"row": chunk["row"], "duplicate": pc.equal(chunk["step"], 0)})
