"""Handles a key whose letter case changes in a source that ignores case. It is still the same row."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.spool import Spool
from airflow_incload.write.context import Context
from airflow_incload.write.deletes import deleting
from airflow_incload.write.plan import Plan


def without_recased_keys(ctx: Context, plan: Plan) -> Plan:
    """If the target tells the two cases apart, plan to delete the row with the old one. This scans the table's keys."""
    layout = ctx.layout.only(ctx.layout.keys)
    folds = {stored.name: source.type.folds_case for source, stored in layout.pairs if not stored.type.folds_case}
    if not (ctx.existing and ctx.is_unique and plan.rows.inserts and any(folds.values())):
        return plan
    compare, rows, db = ctx.compare.only(layout.keys), plan.rows.table, ctx.db

    def lowered(table: sa.FromClause) -> list[Any]:
        return [sa.func.lower(table.c[name]) if folds.get(name) else table.c[name] for name in layout.keys]

    def folded(row: dict[str, Any]) -> tuple[Any, ...]:
        return tuple(_folded(value, folds.get(name, "")) for name, value in row.items())

    new = compare.derive(sa.select(*lowered(rows)).where(plan.rows.is_insert)).table
    db.catalog.add_index(new, layout.keys)
    is_alike = sa.and_(*(ours == theirs for ours, theirs in zip(new.c, lowered(ctx.table), strict=True)))
    live = ctx.live(plan.ended_at)
    stored = sa.select(*compare.values(ctx.table)).where(sa.exists().where(is_alike), ctx.is_ours, *live)
    if not (suspects := Spool(db.bulk.read(stored, layout.columns))).rows:
        return plan
    # The target's lower() may fold more letters than the source does, so confirm each match here.
    wanted = {folded(row) for chunk in suspects for row in chunk.to_pylist()}
    incoming = db.bulk.read(sa.select(*compare.values(rows)).where(plan.rows.is_insert), layout.columns)
    recased = {key for chunk in incoming for key in map(folded, chunk.to_pylist()) if key in wanted}
    old = (chunk.filter([folded(row) in recased for row in chunk.to_pylist()]) for chunk in suspects)
    db.bulk.write(gone := db.catalog.scratch(layout.columns), layout.columns, old)
    return replace(plan, deletes=deleting(ctx, ctx.is_ours, *live, compare.has_key(gone, ctx.table)))


def _folded(value: Any, letters: str) -> Any:
    return value.encode().lower() if letters == "ascii" else value.lower() if letters else value
