"""Finds the rows of a batch that a load would have no use for. The table is only read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from airflow_incload.core.modes import DedupeOn, History, recall_mode
from airflow_incload.core.ports import DedupeResult
from airflow_incload.core.schema import BIGINT, Column
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Sql
from airflow_incload.targets.sql.load import Load
from airflow_incload.targets.sql.modes import history
from airflow_incload.targets.sql.modes.upsert import differs
from airflow_incload.targets.sql.stager import ROW, Rows


def dedupe(load: Load, on: DedupeOn) -> DedupeResult:
    schema = load.header.schema
    if not schema.columns or (load.existing is None and load.is_unique):
        return DedupeResult(schema, iter(()))
    load.stager.rejects = None  # rows that do not fit stay in the batch, for the load to rule on
    staged = load.stage(numbered=True)
    # Records that omit fields add up, so the load needs them all.
    sparse = any(column.sparse for column in schema.columns)
    latest = load.compare.normalised(staged) if sparse else load.latest(staged)
    if on == "keys":
        wanted = load.compare.unseen(latest)
    elif (
        not sparse and load.state and isinstance(mode := recall_mode(load.state.mode, load.state.mode_fields), History)
    ):
        wanted = history.changes(load, mode, latest).rows
    else:
        wanted = latest if sparse else load.changes(latest, differs(load, latest.table)).rows
    if not (load.counts.rejected or sparse):
        schema = replace(schema, key=tuple(load.layout.source_names(load.layout.keys)), unique=True)
    return DedupeResult(schema, _dropped(load.db, staged, latest, wanted) if wanted.count < staged.count else iter(()))


def _dropped(db: Database, staged: Rows, latest: Rows, wanted: Rows) -> Iterator[pa.RecordBatch]:
    """Each step keeps some rows of the one before, so the last step that has a row tells its fate."""
    steps = {rows.table.name: (step, rows.table) for step, rows in enumerate((staged, latest, wanted))}
    reached = sa.union_all(*(sa.select(table.c[ROW], Sql(str(step)).label("step")) for step, table in steps.values()))
    fate = reached.subquery("fate")
    last = sa.func.max(fate.c.step)
    query = sa.select(fate.c[ROW], last).group_by(fate.c[ROW]).having(last < 2).order_by(fate.c[ROW])
    for chunk in db.bulk.read(query, [Column("row", BIGINT), Column("step", BIGINT)]):
        yield pa.record_batch({"row": chunk["row"], "duplicate": pc.equal(chunk["step"], 0)})
