"""Keeps a row whose key several sources deliver, until the last of them has deleted it.

Such a row names only one owner. The table's state has fingerprints of the keys that the other owners claim too.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core.fingerprints import Multiset, fingerprints, with_page
from airflow_incload.core.lazy import np, pa
from airflow_incload.core.schema import Column
from airflow_incload.core.spool import Spool
from airflow_incload.core.words import counted
from airflow_incload.engines import statements
from airflow_incload.engines.statements import Expr, Table, bind
from airflow_incload.write.context import Context
from airflow_incload.write.plan import Plan


def with_claims(ctx: Context, plan: Plan) -> Plan:
    """Record that both this source and the stored row's owner have delivered the staged rows' keys."""
    ended_at = ctx.options.mode.end_column
    meets = [ctx.compare.same_key(ctx.table, plan.rows.table), ctx.matches]
    if ctx.has(ended_at):
        meets.append(ctx.table.c[ended_at].is_(None))
    for other in sorted({state.owner_name for state in ctx.ownership.other_sources}):
        shared = _fingerprints(ctx, ctx.table, *meets, ctx.stored_owner == bind(other))
        for owner in (ctx.ownership.owner, other):
            plan = _claiming(ctx, plan, owner, np.union1d(_claims(ctx, plan, owner), shared))
    return plan


def without_claims_on(ctx: Context, plan: Plan, gone: Table) -> Plan:
    """Give up this source's claims on the keys in ``gone``."""
    owner = ctx.ownership.owner
    claims = _claims(ctx, plan, owner)
    if not len(claims):
        return plan
    return _claiming(ctx, plan, owner, np.setdiff1d(claims, _fingerprints(ctx, gone)))


def with_claims_only_on(ctx: Context, plan: Plan, present: Table) -> Plan:
    """Give up this source's claims on the keys that are not in ``present``. Its own rows need no claim."""
    owner = ctx.ownership.owner
    claims = _claims(ctx, plan, owner)
    if not len(claims):
        return plan
    still_shared = _fingerprints(ctx, ctx.table, ~ctx.may_be_ours, ctx.compare.has_key(present, ctx.table))
    return _claiming(ctx, plan, owner, np.intersect1d(claims, still_shared))


def handing_over(ctx: Context, plan: Plan) -> Plan:
    """Where another source claims a row that the plan deletes, make that source its owner instead."""
    for other in sorted({state.owner_name for state in ctx.ownership.other_sources}):
        deletes = plan.deletes
        if not (deletes and deletes.count):
            break
        claims = _claims(ctx, plan, other)
        if not len(claims):
            continue
        keys = _keys(ctx)
        doomed = _read_keys(ctx, ctx.table, *deletes.condition)
        claimed = Spool(chunk.filter(np.isin(fingerprints(chunk, keys), claims)) for chunk in doomed)
        if not claimed.rows:
            continue
        table = ctx.db.catalog.scratch(keys)
        ctx.db.bulk.write(table, keys, claimed)
        ctx.db.catalog.add_index(table, ctx.layout.keys)
        rest = [*deletes.condition, ~ctx.compare.has_key(table, ctx.table)]
        deletes = replace(deletes, count=ctx.db.sql.scalar(statements.count(ctx.table, *rest)), condition=rest)
        plan = replace(plan, deletes=deletes, handovers={**plan.handovers, other: table})
        plan = plan.noting(f"kept {counted(claimed.rows, 'deleted key')} that {other} has delivered too")
    return plan


def _keys(ctx: Context) -> list[Column]:
    return [ctx.layout.column(name) for name in ctx.layout.keys]


def _read_keys(ctx: Context, table: Table, *conditions: Expr) -> Iterator[pa.RecordBatch]:
    query = sa.select(*(table.c[name] for name in ctx.layout.keys)).where(*conditions)
    return ctx.db.bulk.read(query, _keys(ctx))


def _fingerprints(ctx: Context, table: Table, *conditions: Expr) -> np.ndarray:
    parts = [fingerprints(chunk, _keys(ctx)) for chunk in _read_keys(ctx, table, *conditions)]
    return np.concatenate([np.empty(0, "<u8"), *parts])


def _claims(ctx: Context, plan: Plan, owner: str) -> np.ndarray:
    pages = (plan.table_state or ctx.table_state).shared_keys.get(owner, ())
    return Multiset(pages, ctx.ledger.page).left()


def _claiming(ctx: Context, plan: Plan, owner: str, claims: np.ndarray) -> Plan:
    if np.array_equal(claims, _claims(ctx, plan, owner)):
        return plan
    before = plan.table_state or ctx.table_state
    shared_keys = {**before.shared_keys, owner: with_page((), claims, None)}
    return replace(plan, table_state=replace(before, shared_keys=shared_keys))
