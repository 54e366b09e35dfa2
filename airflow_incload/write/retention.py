"""Stops a load from inserting rows that retention has removed. Updates of stored rows still apply."""

from __future__ import annotations

from dataclasses import replace
from datetime import datetime

import numpy as np
import sqlalchemy as sa

from airflow_incload.core.batch import FILE
from airflow_incload.core.cursor import Cursor
from airflow_incload.core.facts import Tombstones
from airflow_incload.core.fingerprints import Multiset, fingerprints, is_ordered, order_of
from airflow_incload.core.schema import MOMENTS, Column, Kind
from airflow_incload.core.spool import Spool
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr
from airflow_incload.write.compare import NEW, Rows
from airflow_incload.write.context import Context
from airflow_incload.write.plan import Plan


def without_expired(ctx: Context, plan: Plan) -> Plan:
    return without_tombstoned(ctx, without_aged(ctx, plan))


def without_aged(ctx: Context, plan: Plan) -> Plan:
    """Leaves out rows from before a cutoff."""
    cutoffs, rows = ctx.table_state.cutoffs, plan.rows
    columns = [column for column in ctx.layout.columns if column.name in cutoffs and column.name not in ctx.computed]
    if not (columns and rows.inserts):
        return plan
    is_aged = sa.or_(*(older(ctx.db, rows.table.c[column.name], column, cutoffs[column.name]) for column in columns))
    return plan.keeping(ctx.compare.without(rows, sa.and_(rows.is_insert, is_aged)), "skipped")


def older(db: Database, value: Expr, column: Column, cutoff: datetime) -> Expr:
    """The condition for rows from before the cutoff. Rows with no usable time do not meet it."""
    kind = column.type.kind if column.type.kind in MOMENTS else Kind.TIMESTAMP
    before = db.dialect.below(value, kind, Cursor(column.name, kind).parse(cutoff, "The cutoff"))
    return sa.and_(before, sa.not_(db.dialect.null_cursor(value, column, kind)))


def without_tombstoned(ctx: Context, plan: Plan) -> Plan:
    """Leaves out rows that were dropped with a partition, or that expired by a column that the source lacks."""
    for tombstones in ctx.table_state.tombstones:
        forms = {tombstones.columns}
        if not ctx.header.reading.by_file:  # the row may have been stored without its file
            forms.add(tuple(name for name in tombstones.columns if name != FILE))
        for columns in sorted(forms, key=len, reverse=True):
            if (
                tombstones.owner in ("", ctx.ownership.owner)
                and {*columns} <= {*ctx.layout.names}
                and plan.rows.inserts
            ):
                plan = plan.keeping(_not_among(ctx, plan.rows, replace(tombstones, columns=columns)), "skipped")
    return plan


def _not_among(ctx: Context, rows: Rows, tombstones: Tombstones) -> Rows:
    lowest = ctx.compare.extremes(rows.table, 1, rows.is_insert, highest=False)
    floor = order_of(lowest[0].cursor) if lowest and is_ordered(ctx.cursor_kind) else None
    pages = [page for page in tombstones.pages if page.highest is None or floor is None or page.highest >= floor]
    if not pages:
        return rows
    removed, known_by = Multiset(pages, ctx.ledger.page), list(map(ctx.layout.column, tombstones.columns))
    columns, kept = [*ctx.layout.columns, *rows.extra], Spool()
    for chunk in ctx.db.bulk.read(sa.select(*ctx.compare.values(rows.table, rows.extra)), columns):
        is_gone = chunk[NEW].to_numpy() == 1 if NEW in rows.table.c else np.ones(len(chunk), bool)
        is_gone[is_gone] = removed.take(fingerprints(chunk.filter(is_gone), known_by))
        kept.add(chunk.filter(~is_gone))
    if kept.rows == rows.count:
        return rows
    table = ctx.db.catalog.scratch(columns)
    return ctx.compare.rows(table, ctx.db.bulk.write(table, columns, kept), rows.extra)
