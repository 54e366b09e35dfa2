"""Reads written rows back. A trigger, a rule or a policy may have changed, dropped or hidden them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import sqlalchemy as sa

from airflow_incload.core.batch import FILE
from airflow_incload.core.errors import RefusedError, TransientError
from airflow_incload.core.ownership import STREAM
from airflow_incload.core.schema import Schema
from airflow_incload.core.words import counted
from airflow_incload.engines.catalog import POLICY
from airflow_incload.engines.statements import Expr, bind, flag
from airflow_incload.write.compare import Comparer
from airflow_incload.write.context import Context
from airflow_incload.write.plan import Plan

_SAMPLE = 100
"""How many rows to read back if the catalog shows no trigger, rule or policy. Otherwise all are read back."""
_AT_ONCE = 500
"""How many columns one query compares. The join has two of each, and PostgreSQL allows 1,664."""


def expect(ctx: Context, verb: str, planned: int, written: int) -> None:
    if written == planned:
        return
    found = f"{ctx.name}: the database {verb} {counted(written, 'row')}, but the load planned {planned:,}"
    if causes := ctx.db.catalog.interceptors(ctx.target.name):
        raise RefusedError(f"{found}. Check {' and '.join(causes)} on the table; nothing was loaded.")
    raise TransientError(f"{found}. Another program changed them meanwhile; nothing was loaded.")


def computed_columns(ctx: Context, plan: Plan, schema: Schema) -> list[str]:
    """The columns whose stored values differ from those just written. ``schema`` is the table's after the write."""
    if not (ctx.existing and plan.rows.count and ctx.db.can.triggers):
        return []
    causes = ctx.db.catalog.interceptors(ctx.target.name)
    compare = replace(ctx.compare, existing=schema)
    ours = [ctx.table.c[STREAM] == bind(ctx.ownership.owner)] if ctx.is_shared else []
    if not ctx.options.mode.needs_keys:
        return _by_values(ctx, plan, compare, causes, ours) if causes else []
    computed = _by_key(ctx, plan, compare, causes, ours)
    cursor = ctx.layout.cursor
    others = [name for name in computed if name != cursor]
    lacks_usable_cursor = cursor in (None, *computed, *ctx.computed)
    if plan.keeps_versions and others and lacks_usable_cursor:
        raise RefusedError(
            f"{ctx.name} changes {others[0]} as it is written, and no cursor shows when the source changes it, so "
            "history cannot tell a new version from an old one. Drop that trigger; nothing was loaded."
        )
    return computed


def _by_key(ctx: Context, plan: Plan, compare: Comparer, causes: Sequence[str], among: list[Expr]) -> list[str]:
    if not plan.key and not plan.keeps_versions:  # keys may repeat, and nothing is compared with these rows later
        names = []
    else:
        names = [name for name in ctx.layout.names if name not in (*ctx.layout.keys, *ctx.computed)]
    if plan.keeps_versions and plan.ended_at:
        among = [*among, ctx.table.c[plan.ended_at.name].is_(None)]
    rows = sa.select(*compare.values(plan.rows.table)).limit(None if causes else _SAMPLE).subquery("written")
    tests = {}
    for name in names:
        differs = ctx.db.dialect.differs(rows.c[name], ctx.table.c[name], ctx.layout.column(name).type)
        if differs is not sa.true():  # which means that the engine cannot tell
            tests[name] = differs
    is_missing = ctx.table.c[ctx.layout.keys[0]].is_(None)
    sums = [sa.func.sum(flag(test)) for test in (is_missing, *tests.values())]
    joined = rows.outerjoin(ctx.table, sa.and_(compare.same_key(ctx.table, rows), *among))
    totals: list[int] = []
    for at in range(0, len(sums), _AT_ONCE):
        [row] = ctx.db.sql.rows(sa.select(*sums[at : at + _AT_ONCE]).select_from(joined))
        totals += map(int, row)
    missing, *differing = totals
    if missing:
        _refuse(ctx, causes)
    return [name for name, count in zip(tests, differing, strict=True) if count]


def _by_values(ctx: Context, plan: Plan, compare: Comparer, causes: Sequence[str], among: list[Expr]) -> list[str]:
    def is_missing(*names: str) -> bool:
        return compare.has_surplus(plan.rows, names, *among)

    names = [name for name in ctx.layout.names if name not in ctx.computed]
    if not is_missing(*names):
        return []
    identifying = [name for name in (FILE, *ctx.layout.keys, ctx.layout.cursor) if name and name in names]
    unchanged = [name for name in identifying if not is_missing(name)]
    computed = [name for name in names if name not in unchanged and is_missing(*unchanged, name)]
    rest = [name for name in names if name not in computed]
    if not rest or POLICY in causes or set(computed) & set(ctx.layout.keys) or is_missing(*rest):
        _refuse(ctx, causes)
    return computed


def _refuse(ctx: Context, causes: Sequence[str]) -> NoReturn:
    cause = " or ".join(causes) or "a trigger"
    raise RefusedError(
        f"{ctx.name}: rows that were just written cannot be found again, so later loads would add them once more. "
        f"{cause.capitalize()} changes their keys or hides them; nothing was loaded."
    )
