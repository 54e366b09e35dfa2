"""Plans the removal of rows whose keys are gone from the source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core.batch import DeletedKeys, Extraction, Reading
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.layout import Layout
from airflow_incload.core.ports import Reader
from airflow_incload.core.schema import Column, Schema
from airflow_incload.core.spool import Spool
from airflow_incload.engines import statements
from airflow_incload.engines.statements import Expr, Table, bind
from airflow_incload.write.context import Context
from airflow_incload.write.edits import Edits
from airflow_incload.write.plan import Deletes, Plan
from airflow_incload.write.stager import Stager


def _key_names(ctx: Context) -> list[str]:
    """The keys' names before any transform."""
    return [ctx.header.reading.renamed.get(name, name) for name in ctx.layout.source_names(ctx.layout.keys)]


def lists_all_deletes(ctx: Context, deleted: DeletedKeys) -> bool:
    """Whether the change log names rows by the load's keys, and earlier loads have applied its earlier deletes."""
    kept_rows = ctx.state is not None and ctx.state.keeps_deleted
    return {*deleted.schema.names} == {*_key_names(ctx)} and not kept_rows


def with_deleted_keys(ctx: Context, plan: Plan, deleted: DeletedKeys, staged: Table) -> Plan:
    """Plan to delete the keys that the change log lists. No other key of the source or the table is read."""
    names = _key_names(ctx)
    chunks = Spool(chunk.select(names) for chunk in deleted.chunks)
    if not chunks.rows:
        return replace(plan, deletes=Deletes(0))
    gone = stage_keys(ctx, DeletedKeys(Schema(tuple(deleted.schema.get(name, "") for name in names)), chunks))
    if ctx.layout.caseless_keys:  # a key that has changed its case is still the same row here
        keys = ctx.compare.only(ctx.layout.keys)
        gone = keys.derive(sa.select(*keys.values(gone)).where(~keys.has_key(staged, gone))).table
    ours = [ctx.is_ours, *ctx.live(plan.ended_at)]
    stored, listed = ([table.c[name] for name in ctx.layout.keys] for table in (ctx.table, gone))
    deletes = deleting(ctx, *ours, ctx.db.dialect.key_prefilter(stored, listed), ctx.compare.has_key(gone, ctx.table))
    if deletes.count and ctx.max_delete_share < 1:
        deletes = replace(deletes, among=ctx.db.sql.scalar(statements.count(ctx.table, *ours)))
    return _removing(ctx, plan, deletes)


def _removing(ctx: Context, plan: Plan, deletes: Deletes) -> Plan:
    orphans = Edits.of(ctx).of_rows(*deletes.condition) if ctx.edits and not plan.ended_at else ()
    return replace(plan, deletes=deletes, dropped_edits=orphans)


def with_deletes(ctx: Context, plan: Plan, source: Reader) -> Plan:
    """Plan to delete the rows whose keys the source no longer has.

    The source's keys are read under the table's lock, so they are newer than any row in the table or the batch.
    """
    ctx.db.run.doing("reading the source's keys")
    keys = source.read_keys(names := _key_names(ctx))
    if _masks(keys.reading, names) != _masks(ctx.header.reading, names):
        raise ConfigError(
            f"{ctx.name}: the source masks the keys differently than when this batch was read, so deletes would not "
            "find them. Give the load the extract's source, or extract again; nothing was loaded."
        )
    present = stage_keys(ctx, keys)
    deleted_since = ~ctx.compare.has_key(present, plan.rows.table)
    plan = plan.keeping(ctx.compare.without(plan.rows, deleted_since), "skipped")
    if ctx.existing is None:
        return plan
    if ctx.is_shared and (unclaimed := ctx.db.sql.scalar(statements.count(ctx.table, ctx.stored_owner.is_(None)))):
        plan = plan.noting(f"{unclaimed:,} rows have no recorded source, so deletes leave them alone")
    return without_keys_missing_from(ctx, plan, present, source, not ctx.db.sql.exists(present))


def _masks(reading: Reading, names: Sequence[str]) -> dict[str | None, tuple[str, str]]:
    if (rules := reading.rules) is None:
        return {}
    return {each.name: (each.mask, rules.key) for each in rules.columns.values() if each.mask and each.name in names}


def stage_keys(ctx: Context, keys: Extraction | DeletedKeys) -> Table:
    pairs = list(zip(keys.schema.columns, map(ctx.layout.column, ctx.layout.keys), strict=True))
    table, _ = Stager(ctx.db, Layout(pairs=pairs)).scratch(keys.chunks)
    ctx.db.catalog.add_index(table, ctx.layout.keys)
    return table


def in_scope(ctx: Context, ended_at: Column | None, source: Reader) -> list[Expr]:
    """The conditions for the live rows at or above the stream's initial value."""
    conditions = ctx.live(ended_at)
    if (name := ctx.ordering_cursor) and ctx.cursor_kind and (floor := source.scope.floor) is not None:
        stored = ctx.compare.stored(name)
        conditions.append(sa.or_(stored.is_(None), ctx.compare.order(stored) >= ctx.compare.order(bind(floor))))
    return conditions


def without_keys_missing_from(
    ctx: Context, plan: Plan, present: Table, source: Reader, source_is_empty: bool, *within: Expr
) -> Plan:
    """Plan to delete the stream's rows whose keys are not in ``present``."""
    db, ours = ctx.db, [ctx.is_ours, *in_scope(ctx, plan.ended_at, source)]
    filtered_by = _filtered_by(ctx, source)
    compare = ctx.compare.only(list(dict.fromkeys([*ctx.layout.keys, *filtered_by])))
    layout, missing = compare.layout, ~compare.has_key(present, ctx.table)
    gone = candidates = compare.derive(sa.select(*compare.values(ctx.table)).where(*ours, *within, missing))
    if gone.count and filtered_by:  # only the source knows how its filter compares text
        columns = list(map(layout.column, filtered_by))
        chunks = Spool(db.bulk.read(sa.select(*compare.values(gone.table)), layout.columns))
        table = db.catalog.scratch(layout.columns)
        passing = (chunk.filter(source.passes_filter(chunk.select(filtered_by), columns)) for chunk in chunks)
        gone = compare.rows(table, db.bulk.write(table, layout.columns, passing), ())
    if not gone.count:
        return replace(plan, deletes=Deletes(0))
    db.catalog.add_index(gone.table, layout.keys)
    deletes = deleting(ctx, *ours, compare.has_key(gone.table, ctx.table))
    among = db.sql.scalar(statements.count(ctx.table, *ours)) - (candidates.count - gone.count)
    return _removing(ctx, plan, replace(deletes, among=among, source_is_empty=source_is_empty))


def _filtered_by(ctx: Context, source: Reader) -> Sequence[str]:
    """The table's names for the columns of the source's filter, if it has them all as the source gave them."""
    untouched = [name for name in ctx.header.schema.names if name not in (*ctx.derived, *ctx.header.reading.renamed)]
    stored_as = {name: stored for name, stored in ctx.layout.stored_as.items() if name in untouched}
    names = [stored_as.get(name, "") for name in source.scope.filtered_by]
    return names if all(ctx.existing and ctx.existing.find(name) and name not in ctx.computed for name in names) else ()


def deleting(ctx: Context, *condition: Expr) -> Deletes:
    count = ctx.db.sql.scalar(statements.count(ctx.table, *condition)) if ctx.existing else 0
    return Deletes(int(count), condition)
