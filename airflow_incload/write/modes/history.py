"""History: every version of a row, with the time from and until which it was current."""

from __future__ import annotations

from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core.modes import Mode
from airflow_incload.core.schema import TIMESTAMPTZ
from airflow_incload.write.context import Context
from airflow_incload.write.modes.upsert import changes_only, latest_per_key
from airflow_incload.write.plan import Plan


def history(ctx: Context, plan: Plan) -> Plan:
    """Plan the new versions. Expired rows are not filtered out, because retention never removes a current version."""
    return differences(ctx, latest_per_key(ctx, plan))


def differences(ctx: Context, plan: Plan) -> Plan:
    return new_versions(ctx, plan, ctx.options.mode)


def refusal(ctx: Context) -> str | None:
    for name in ctx.options.mode.own_columns:
        if taken := ctx.header.schema.find(name):
            return (
                f"{ctx.name}: the source has a column {taken.name} of its own. Give history's columns other names, "
                "with History(valid_from=..., valid_to=...)"
            )
    return None


def new_versions(ctx: Context, plan: Plan, mode: Mode) -> Plan:
    """The rows that add a version. ``mode`` keeps history, and its own columns are a version's start and end."""
    valid_from, valid_to = (ctx.own_column(name, TIMESTAMPTZ) for name in mode.own_columns)
    plan = replace(
        plan, indexes=[ctx.layout.keys], ended_at=valid_to, keeps_versions=True, constants={valid_from: ctx.moment}
    )
    compare = ctx.compare
    rows = plan.rows.table
    cursor = ctx.layout.cursor
    # A change to the cursor alone adds no version, so stored cursors cannot show which version is newer.
    if ctx.conflict.stale:
        return plan.keeping(compare.unseen(plan.rows, ctx.matches), "older")
    differs = compare.differs(rows, but=[cursor, *ctx.computed])
    # Only the cursor can show that the source changed a column that the target computes.
    if ctx.computed and ctx.ordering_cursor and not ctx.header.repairs:
        others = [name for name in ctx.layout.names if name != cursor]
        differs = sa.or_(differs, sa.and_(compare.differs(rows, but=[cursor]), compare.differs(rows, but=others)))
    if ctx.is_shared and not ctx.header.repairs:
        differs = sa.or_(differs, ~ctx.may_be_ours)
    return changes_only(ctx, plan, differs, compare.stored(valid_to.name).is_(None))
