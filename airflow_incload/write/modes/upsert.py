"""Upsert: insert new keys, update changed rows and leave the rest alone. The other modes with keys use its steps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core.modes import DELETED_AT
from airflow_incload.core.schema import TIMESTAMPTZ
from airflow_incload.core.strategy import VersionRule
from airflow_incload.core.words import counted
from airflow_incload.engines.statements import Expr, Sql, Table, flag
from airflow_incload.write import merging
from airflow_incload.write.compare import Rows
from airflow_incload.write.context import Context
from airflow_incload.write.edits import Edits
from airflow_incload.write.plan import Plan
from airflow_incload.write.retention import without_expired
from airflow_incload.write.shared_keys import with_claims


def upsert(ctx: Context, plan: Plan) -> Plan:
    plan = current_rows(ctx, plan)
    plan = changes_only(ctx, plan, differs(ctx, plan.rows.table))
    return without_expired(ctx, plan)


def differences(ctx: Context, plan: Plan) -> Plan:
    plan = replace(plan, key=ctx.layout.keys)
    plan = changes_only(ctx, plan, differs(ctx, plan.rows.table))
    return without_expired(ctx, plan)


def current_rows(ctx: Context, plan: Plan) -> Plan:
    """Each key's latest row, with its edits."""
    mark = ctx.own_column(DELETED_AT, TIMESTAMPTZ) if ctx.options.deletes == "soft" else None
    plan = replace(plan, key=ctx.layout.keys, ended_at=mark, notes=(*plan.notes, *_key_notes(ctx)))
    return with_edits(ctx, latest_per_key(ctx, plan))


def _key_notes(ctx: Context) -> Iterator[str]:
    keys = ctx.layout.keys
    source_key = ctx.header.schema.key
    if not ctx.target.keys and ctx.is_unique and len(source_key) < len(keys):
        yield (
            "the target's primary key is wider than the source's, so a change in its extra columns adds a row. "
            f"To update the row instead, set keys to {', '.join(source_key)}"
        )
    elif ctx.layout.cursor in keys and len(keys) > 1:
        yield f"the keys include the cursor {ctx.layout.cursor}, so each version of a row is a row of its own"


def latest_per_key(ctx: Context, plan: Plan) -> Plan:
    """Keep one row for each key, with the key in the letter case that the table has."""
    compare = ctx.compare
    keys = ", ".join(ctx.layout.keys)
    latest = plan.rows if ctx.is_unique else compare.latest(plan.rows)
    if latest.count < plan.rows.count:
        merging.check_no_repeats(ctx, plan.rows)
    plan = plan.keeping(compare.normalised(latest), "duplicates")
    if _has_other_key(ctx) and (folded := plan.left_out.duplicates + _takeovers(ctx, plan)):
        plan = plan.noting(
            f"folded {counted(folded, 'distinct row')} of the source into others, because the keys ({keys}) are not "
            f"its primary key ({', '.join(ctx.header.schema.key)})"
        )
    if not (ctx.existing and ctx.is_shared):
        return plan
    if shared := compare.count_matches(plan.rows, ~ctx.may_be_ours, ctx.matches):
        plan = with_claims(ctx, replace(plan, left_out=plan.left_out.plus(shared=shared)))
        plan = plan.noting(f"{shared:,} of the keys ({keys}) were delivered by another source too, and share one row")
    return plan


def _has_other_key(ctx: Context) -> bool:
    schema = ctx.header.schema
    return schema.unique and not set(schema.key) <= set(ctx.layout.source_names(ctx.layout.keys))


def _takeovers(ctx: Context, plan: Plan) -> int:
    """How many rows would overwrite a different source row that has the same keys."""
    if ctx.existing is None:
        return 0
    others = [target.name for source, target in ctx.layout.pairs if source.name not in ctx.header.schema.key]
    return ctx.compare.count_matches(plan.rows, ctx.compare.differs(plan.rows.table, but=others))


def with_edits(ctx: Context, plan: Plan) -> Plan:
    if not ctx.edits:
        return plan
    table = plan.rows.table
    is_outdated = sa.and_(ctx.compare.same_key(ctx.table, table), flag(is_newer(ctx, table)) == 0)
    is_current = ~sa.exists(sa.select(Sql("1")).select_from(ctx.table).where(is_outdated))
    return replace(plan, edits=Edits.of(ctx).apply_to(table, is_current if ctx.existing else sa.true()))


def differs(ctx: Context, rows: Table) -> Expr:
    """A row also differs if it was marked as deleted, or last came from another source."""
    ignored = list(ctx.computed)
    if not (ctx.ordering_cursor or ctx.header.repairs):
        # Without a cursor to show a change, a needless rewrite of a computed column is better than a missed one.
        ignored = [name for name in ignored if name == ctx.layout.cursor]
    returns = ctx.table.c[DELETED_AT].is_not(None) if ctx.has(DELETED_AT) else sa.false()
    changes_owner = sa.false() if ctx.header.repairs or not ctx.is_shared else flag(ctx.is_ours) == 0
    return sa.or_(ctx.compare.differs(rows, but=ignored), returns, changes_owner)


def changes_only(ctx: Context, plan: Plan, differs: Expr, *among: Expr) -> Plan:
    """The rows that are new, or that differ from the stored one and are newer."""
    if ctx.existing is None:
        return plan
    stored = sa.and_(ctx.matches, *among)
    newer = is_newer(ctx, plan.rows.table)
    older = count_older(ctx, plan.rows, stored, differs)
    plan = plan.keeping(ctx.compare.changes(plan.rows, sa.and_(differs, newer), stored), "unchanged")
    return replace(plan, among=[stored], left_out=plan.left_out.plus(unchanged=-older, older=older))


def count_older(ctx: Context, rows: Rows, *conditions: Expr) -> int:
    """How many of the rows meet the conditions, but may not replace their stored row."""
    newer = is_newer(ctx, rows.table)
    if newer is sa.true():
        return 0
    return ctx.compare.count_matches(rows, *conditions, flag(newer) == 0)


def version_rule(ctx: Context) -> VersionRule:
    """Which of two versions of a row wins. Normally the later read wins.

    Cursors decide only if the source also returns old versions, or if it is not known whether the stored row came from
    an earlier read or a later one.
    """
    header = ctx.header
    reading = ctx.header.reading
    name = ctx.ordering_cursor
    has_cursor = name is not None and not isinstance(ctx.compare.stored(name), sa.Null)
    if ctx.conflict.stale:  # the later read saw the current state of every changed row, whatever its cursor
        saw_every_change = reading.current and not header.window
        return VersionRule.HIGHER_CURSOR if has_cursor and not saw_every_change else VersionRule.STORED_ROW
    if header.repairs or not has_cursor:
        return VersionRule.LATER_READ
    overlaps = any(other.read_at > reading.read_at for other in ctx.ownership.same_source)
    if not reading.current or overlaps or (header.window and not ctx.is_unique):
        return VersionRule.HIGHER_CURSOR
    return VersionRule.LATER_READ


def is_newer(ctx: Context, rows: Table) -> Expr:
    """Whether an incoming row may replace the stored one."""
    rule = version_rule(ctx)
    name = ctx.ordering_cursor
    order = ctx.compare.order
    if rule is VersionRule.STORED_ROW:
        return sa.false()
    if name is None or isinstance(ctx.compare.stored(name), sa.Null):
        return sa.true()
    incoming = order(rows.c[name])
    stored = order(ctx.table.c[name])
    by_cursor = sa.or_(incoming >= stored, incoming.is_(None), stored.is_(None))
    if rule is VersionRule.HIGHER_CURSOR:
        return incoming > stored if ctx.conflict.stale else by_cursor
    if ctx.header.repairs:
        return sa.true()
    trusts_source = ctx.may_be_ours
    if ctx.header.reading.look_back.late and not ctx.is_unique:  # a late row may be an old version of its key
        trusts_source &= flag(ctx.is_late(rows)) == 0
    return trusts_source if trusts_source is sa.true() else sa.or_(trusts_source, by_cursor)
