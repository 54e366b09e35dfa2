"""Replace: the table becomes the source's full contents. It stays the same table, with its views and grants."""

from __future__ import annotations

from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.write.context import Context
from airflow_incload.write.deletes import deleting
from airflow_incload.write.modes.upsert import differs, latest_per_key
from airflow_incload.write.plan import Plan
from airflow_incload.write.retention import without_aged


def replace_all(ctx: Context, plan: Plan) -> Plan:
    keys = ctx.layout.keys
    plan = replace(plan, indexes=[keys])  # no primary key, so that the table can go on in any other mode
    if ctx.conflict.stale:
        return plan.keeping(ctx.compare.none_of(plan.rows), "older") if plan.rows.count else plan
    plan = replace(plan, dropped_edits=ctx.edits)
    if not (ctx.existing and ctx.existing.unique_on(keys)):
        return without_aged(ctx, replace(plan, deletes=deleting(ctx)))
    plan = latest_per_key(ctx, plan)  # rows that stay are updated in place, so no delete cascades from them
    staged = plan.rows
    ctx.db.catalog.add_index(staged.table, keys)
    plan = plan.keeping(ctx.compare.changes(staged, differs(ctx, staged.table), sa.true()), "unchanged")
    return without_aged(ctx, replace(plan, deletes=deleting(ctx, ~ctx.compare.has_key(staged.table, ctx.table))))
