"""Plans the removal of rows whose keys are gone from the source, or that have left its filter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core.batch import OUTSIDE, DeletedKeys, Extraction
from airflow_incload.core.edits import typed_array, typed_type
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.layout import Layout
from airflow_incload.core.lazy import pa
from airflow_incload.core.modes import DELETED_AT
from airflow_incload.core.ports import Reader
from airflow_incload.core.reading import Reading
from airflow_incload.core.schema import Schema
from airflow_incload.core.spool import Spool
from airflow_incload.core.words import counted
from airflow_incload.engines import statements
from airflow_incload.engines.statements import Expr, Table
from airflow_incload.write import shared_keys
from airflow_incload.write.compare import Rows
from airflow_incload.write.context import Context
from airflow_incload.write.edits import Edits
from airflow_incload.write.plan import Deletes, Plan
from airflow_incload.write.scope import OutsideRows, in_scope, key_names, refusal_to_delete, within_filter
from airflow_incload.write.stager import Stager


def lists_all_deletes(ctx: Context, deleted: DeletedKeys) -> bool:
    """Whether the change log names rows by the load's keys, and earlier loads have applied its earlier deletes."""
    kept_rows = ctx.state is not None and ctx.state.deletes.keeps_rows
    return {*deleted.key} == {*key_names(ctx)} and not kept_rows


def with_deleted_keys(ctx: Context, plan: Plan, deleted: DeletedKeys, staged: Table, source: Reader | None) -> Plan:
    """Plan to delete the keys that the change log lists. No other key of the source or the table is read."""
    names = key_names(ctx)
    absent = Spool()
    outside = Spool()
    for chunk in deleted.chunks:
        if OUTSIDE in chunk.schema.names:
            outside.add(chunk)
        else:
            absent.add(chunk.select(names))
    left = None
    if source and outside.rows:
        changed = OutsideRows(ctx, source, deleted.schema, outside, from_log=True)
        left = changed.that_left(plan)
        plan = shared_keys.without_claims_on(ctx, plan, changed.table)
    if source and source.scope.has_filter and ctx.may_hold_left_rows:
        _refuse_if_more_have_left(ctx, _outside_rows(ctx, source).that_left(plan), left)
    if not (absent.rows or (left and left.count)):
        return replace(plan, deletes=Deletes(0))
    key_columns = tuple(deleted.schema.get(name, "") for name in names)
    gone = stage_keys(ctx, DeletedKeys(Schema(key_columns), absent))
    gone = _without_respelt_keys(ctx, gone, staged)
    _add_keys(ctx, gone, left)
    plan = shared_keys.without_claims_on(ctx, plan, gone)
    ours = [ctx.is_ours, *ctx.live(plan.ended_at)]
    deletes = deleting(ctx, *ours, *ctx.compare.listed_in(gone, ctx.layout.keys))
    if deletes.count and ctx.max_delete_share < 1:
        deletes = replace(deletes, among=ctx.db.sql.scalar(statements.count(ctx.table, *ours)))
    return _removing(ctx, plan, deletes)


def _without_respelt_keys(ctx: Context, gone: Table, staged: Table) -> Table:
    """The deleted keys, without those whose spelling alone has changed.

    The log lists 1.0 as deleted when it becomes 1.00. If the table takes both for one key, that row stays.
    """
    keys = ctx.compare.only(ctx.layout.keys)
    is_respelt = keys.has_key(gone, staged)
    if not ctx.db.sql.exists(staged, is_respelt):
        return gone
    respelt = keys.derive(sa.select(*keys.values(staged)).where(is_respelt)).table
    ctx.db.catalog.add_index(respelt, ctx.layout.keys)
    others = keys.derive(sa.select(*keys.values(gone)).where(~keys.has_key(respelt, gone))).table
    ctx.db.catalog.add_index(others, ctx.layout.keys)
    return others


def _outside_rows(ctx: Context, source: Reader) -> OutsideRows:
    ctx.db.run.doing("reading the keys outside the source's filter")
    outside = source.read_outside(key_names(ctx))
    return OutsideRows(ctx, source, outside.schema, outside.chunks)


def _refuse_if_more_have_left(ctx: Context, left: Rows, since_last_load: Rows | None) -> None:
    """Refuse to delete rows that left the filter before the last load, when an older release still kept such rows."""
    if not left.count:
        return
    is_older = []
    if since_last_load:
        is_older.append(~ctx.compare.has_key(since_last_load.table, left.table))
    if older := ctx.db.sql.scalar(statements.count(left.table, *is_older)):
        raise refusal_to_delete(ctx, older)


def _add_keys(ctx: Context, table: Table, rows: Rows | None) -> None:
    if rows and rows.count:
        keys = ctx.layout.keys
        ctx.db.bulk.insert_from(table, keys, sa.select(*(rows.table.c[name] for name in keys)))


def _removing(ctx: Context, plan: Plan, deletes: Deletes) -> Plan:
    return _dropping_edits(ctx, shared_keys.handing_over(ctx, replace(plan, deletes=deletes)))


def _dropping_edits(ctx: Context, plan: Plan) -> Plan:
    if plan.deletes and ctx.edits and not plan.ended_at:
        return replace(plan, dropped_edits=Edits.of(ctx).of_rows(*plan.deletes.condition))
    return plan


def with_deletes(ctx: Context, plan: Plan, source: Reader) -> Plan:
    """Plan to delete the rows whose keys the source no longer has.

    The source's keys are read under the table's lock, so they are newer than any row in the table or the batch.
    """
    ctx.db.run.doing("reading the source's keys")
    names = key_names(ctx)
    keys = source.read_keys(names)
    if _masks(keys.reading, names) != _masks(ctx.header.reading, names):
        raise ConfigError(
            f"{ctx.name}: the source masks the keys differently than when this batch was read, so deletes would not "
            "find them. Give the load the extract's source, or extract again; nothing was loaded."
        )
    present = stage_keys(ctx, keys)
    deleted_since = ~ctx.compare.has_key(present, plan.rows.table)
    plan = plan.keeping(ctx.compare.without(plan.rows, deleted_since), "skipped")
    outside = _outside_rows(ctx, source) if source.scope.has_filter else None
    if outside and ctx.conflict.stale:  # a later load may have deleted such a row already
        has_left = ctx.compare.has_key(outside.table, plan.rows.table)
        plan = plan.keeping(ctx.compare.without(plan.rows, has_left), "skipped")
    if ctx.existing is None:
        return plan
    plan = shared_keys.with_claims_only_on(ctx, plan, present)
    left = outside.that_left(plan) if outside else None
    if left and ctx.may_hold_left_rows:
        _refuse_if_more_have_left(ctx, left, None)
    if ctx.is_shared and (unclaimed := ctx.db.sql.scalar(statements.count(ctx.table, ctx.stored_owner.is_(None)))):
        plan = plan.noting(f"deletes leave alone {counted(unclaimed, 'row')} with no recorded source")
    return without_keys_missing_from(ctx, plan, present, left, source, not ctx.db.sql.exists(present))


def _masks(reading: Reading, names: Sequence[str]) -> dict[str | None, tuple[str, str]]:
    if (rules := reading.rules) is None:
        return {}
    return {each.name: (each.mask, rules.key) for each in rules.columns.values() if each.mask and each.name in names}


def stage_keys(ctx: Context, keys: Extraction | DeletedKeys) -> Table:
    table, _ = _key_stager(ctx, keys.schema).scratch(keys.chunks)
    ctx.db.catalog.add_index(table, ctx.layout.keys)
    return table


def add_present_keys(ctx: Context, present: Table, keys: Extraction) -> None:
    _key_stager(ctx, keys.schema).write(keys.chunks, present)


def _add_corrected_keys(ctx: Context, present: Table) -> None:
    """Add the corrected keys to ``present``.

    The source lacks the keys that someone has typed in, but their rows are not to be deleted.
    """
    names = ctx.layout.source_names(ctx.layout.keys)
    rows = [each.fields for each in ctx.corrections if each.changes_key(names)]
    if not rows:
        return
    columns = [ctx.header.schema.get(name, "The key") for name in names]
    typed = {each.name: typed_array([row.get(each.name) for row in rows], each.type) for each in columns}
    schema = Schema(tuple(replace(each, type=typed_type(each.type)) for each in columns))
    _key_stager(ctx, schema).write([pa.record_batch(typed)], present)


def _key_stager(ctx: Context, schema: Schema) -> Stager:
    pairs = list(zip(schema.columns, map(ctx.layout.column, ctx.layout.keys), strict=True))
    return Stager(ctx.db, Layout(pairs=pairs))


def sparing(ctx: Context, plan: Plan, *conditions: Expr) -> Plan:
    """The plan with only those of its deletes that meet the conditions."""
    if not (plan.deletes and plan.deletes.count and conditions):
        return plan
    return _dropping_edits(ctx, replace(plan, deletes=deleting(ctx, *plan.deletes.condition, *conditions)))


def without_keys_missing_from(
    ctx: Context,
    plan: Plan,
    present: Table,
    left: Rows | None,
    source: Reader,
    source_is_empty: bool,
    *within: Expr,
    is_judged: bool = True,
) -> Plan:
    """Plan to delete the stream's rows whose keys are not in ``present``, and those that have ``left`` its filter.

    :param is_judged: Count the stream's rows for ``max_delete_share``. It is False for one range of several.
    """
    _add_corrected_keys(ctx, present)
    ours = [ctx.is_ours, *in_scope(ctx, plan.ended_at, source)]
    gone, spared = within_filter(ctx, source, *ours, *within, ~ctx.compare.has_key(present, ctx.table))
    if not (gone.count or (left and left.count)):
        return replace(plan, deletes=Deletes(0))
    _add_keys(ctx, gone.table, left)
    ctx.db.catalog.add_index(gone.table, ctx.layout.keys)
    deletes = deleting(ctx, *ours, *ctx.compare.listed_in(gone.table, ctx.layout.keys))
    if not is_judged:
        return _removing(ctx, plan, replace(deletes, source_is_empty=source_is_empty))
    among = ctx.db.sql.scalar(statements.count(ctx.table, *ours)) - spared
    if ctx.is_shared:  # a key that two sources deliver counts for both, whichever one owns the row
        is_shared = [~ctx.may_be_ours, *ctx.live(plan.ended_at), ctx.compare.has_key(present, ctx.table)]
        among += ctx.db.sql.scalar(statements.count(ctx.table, *is_shared))
    return _removing(ctx, plan, replace(deletes, among=among, source_is_empty=source_is_empty))


def without_marked_rows(ctx: Context, plan: Plan) -> Plan:
    """Plan to delete the rows that soft deletes have marked too, except those that the plan brings back."""
    is_marked = [ctx.table.c[DELETED_AT].is_not(None), ctx.is_ours, ~ctx.compare.has_key(plan.rows.table, ctx.table)]
    marked = deleting(ctx, *is_marked)
    if not marked.count:
        return plan
    if plan.deletes and plan.deletes.count:
        either = sa.or_(sa.and_(*plan.deletes.condition), sa.and_(*is_marked))
        marked = Deletes(marked.count + plan.deletes.count, [either])
    return _dropping_edits(ctx, replace(plan, deletes=marked))


def deleting(ctx: Context, *condition: Expr) -> Deletes:
    count = ctx.db.sql.scalar(statements.count(ctx.table, *condition)) if ctx.existing else 0
    return Deletes(int(count), condition)
