"""The modes that only add rows."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import sqlalchemy as sa

from airflow_incload.core.batch import FILE
from airflow_incload.core.errors import DataError, RefusedError, TransientError
from airflow_incload.core.modes import AppendHigher
from airflow_incload.core.reading import FileIds
from airflow_incload.core.schema import Kind
from airflow_incload.core.stream_state import StreamState, last_read
from airflow_incload.core.watermark import Position
from airflow_incload.engines.statements import Expr, Sql, Table, bind
from airflow_incload.ledger.tables import RECEIPTS
from airflow_incload.write.compare import Rows
from airflow_incload.write.context import Context
from airflow_incload.write.deliveries import identifying_columns
from airflow_incload.write.modes.rewritten_files import check_rewrites, replaces_files, stays, without_replaced_files
from airflow_incload.write.modes.upsert import latest_per_key, with_edits
from airflow_incload.write.plan import Plan
from airflow_incload.write.rejects import RejectChanges
from airflow_incload.write.retention import without_aged, without_expired, without_tombstoned
from airflow_incload.write.stager import UNSURE

_SUSPICIOUS_REUSE = 100
"""From this many rows with seemingly reused ids, a migration is suspected, if they are also most of the matches."""


def append(ctx: Context, plan: Plan) -> Plan:
    plan = replace(plan, indexes=[[ctx.layout.cursor]] if ctx.layout.cursor else [])
    return without_aged(ctx, not_yet_appended(ctx, plan))


def missing_rows(ctx: Context, plan: Plan) -> Plan:
    """The rows that the table lacks, comparing all of their values."""
    rows = ctx.compare.surplus(plan.rows, compared_columns(ctx, every_value=True), ctx.may_be_ours)
    return without_expired(ctx, plan.keeping(rows, "unchanged"))


def not_yet_appended(ctx: Context, plan: Plan) -> Plan:
    """Leave out rows that were appended before. Staging has dropped those on record; this checks the rest."""
    header = ctx.header
    mode = ctx.options.mode
    if replaces_files(ctx):
        plan = without_replaced_files(ctx, plan)
    is_retry = False
    if not (header.replays or (header.reading.rereads and mode.stores_rows)):
        plan, is_retry = _with_idempotency_key(ctx, plan)
    if is_retry and not ctx.loss:
        plan = replace(plan, staging=replace(plan.staging, rejects=RejectChanges()))
        plan = plan.keeping(ctx.compare.none_of(plan.rows), "unchanged")
        return plan.noting("these rows were already loaded")
    is_recount = header.start.position.rewound or (header.reading.rereads and header.reading.files is not None)
    if is_recount and ctx.state and plan.rows.count and not mode.stores_rows:
        plan = plan.noting("this stream stores no rows, so rows that it read before are counted again")
    # A table that Replace or someone else filled may have any of the rows.
    takes_over = not any(state.appends and not state.retired for state in ctx.states.values())
    may_be_stored = header.reading.rereads or takes_over or is_retry
    if not (mode.stores_rows and plan.rows.count and may_be_stored):
        return plan
    if UNSURE in plan.rows.table.c:
        return _with_unsure_rows_checked(ctx, plan)
    return _missing_from_table(ctx, plan)


def _with_unsure_rows_checked(ctx: Context, plan: Plan) -> Plan:
    """Look in the table only for the rows that the record of deliveries does not cover."""
    staged = plan.rows.table
    values = sa.select(*ctx.compare.values(staged))
    is_unsure = staged.c[UNSURE] == 1
    if not ctx.db.sql.exists(staged, is_unsure):
        return plan
    plan = _missing_from_table(ctx, replace(plan, rows=ctx.compare.derive(values.where(is_unsure))))
    added = ctx.db.bulk.insert_from(plan.rows.table, ctx.layout.names, values.where(~is_unsure))
    return replace(plan, rows=Rows(plan.rows.table, plan.rows.count + added))


def _with_idempotency_key(ctx: Context, plan: Plan) -> tuple[Plan, bool]:
    """Detect a retried batch by its idempotency key. Also returns whether it was loaded already."""
    header = ctx.header
    # A source without a position gives all its rows again on a retry, in a new batch.
    key = header.idempotency_key if header.reading.position == Position() else header.id
    if ctx.state and ctx.ledger.count(RECEIPTS, receipt=key):
        return plan, True
    if key == header.id and ctx.state and ctx.state.load_id != header.start.load_id:
        raise TransientError(
            f"{ctx.name}: another load of this source was committed after this batch was read, so some of its rows "
            "may be there already. Run the extraction again; nothing was loaded."
        )
    return replace(plan, idempotency_key=key), False


def _missing_from_table(ctx: Context, plan: Plan) -> Plan:
    """Keep the rows that the table lacks. If the batch has three equal rows and the table has one, two are added."""
    rows = plan.rows
    names = compared_columns(ctx)
    fresh = ctx.compare.surplus(rows, names, _may_be_delivered(ctx), stays(ctx))
    check_rewrites(ctx, rows, fresh)
    if may_have_reused_ids(ctx):
        fresh = _with_reused_ids(ctx, rows, fresh, names)
    if ctx.header.reading.look_back.late and not ctx.layout.keys:
        fresh = _without_edited(ctx, rows, fresh, names)
    files = ctx.header.reading.files
    why = files.why_equal_rows_may_be_new if files else None
    if why and fresh.count < rows.count and ctx.existing and not ctx.existing.key:
        raise RefusedError(f"{ctx.name} has rows equal to some that were read. {why}")
    return without_tombstoned(ctx, plan.keeping(fresh, "unchanged"))


def may_have_reused_ids(ctx: Context) -> bool:
    """Whether the source may have reused ids after a restore or a failover, and the table allows repeated keys."""
    names = compared_columns(ctx)
    state = _last_state(ctx)
    before = state and state.position.server
    now = ctx.header.reading.position.server
    if not (before and now and ctx.header.start.at_beginning and ctx.ordering_cursor in names):
        return False
    has_unique_keys = ctx.existing is not None and ctx.existing.unique_on(names)
    return (now.timeline != before.timeline or now.is_behind(before)) and not has_unique_keys


def _last_state(ctx: Context) -> StreamState | None:
    """The stream's state or, if its filter was just edited, that of the earlier filter."""
    place = ctx.header.stream.source.place
    earlier = [other for other in ctx.ownership.same_source if other.stream.source.place == place]
    return ctx.state or last_read(earlier)


def _with_reused_ids(ctx: Context, rows: Rows, fresh: Rows, names: list[str]) -> Rows:
    """Add the rows that reuse the ids of lost rows.

    If there are suspiciously many, refuse or, in a resync, skip them.
    """
    with_reused = _fresh_or_reused(ctx, rows, fresh, names)
    reused = with_reused.count - fresh.count
    if reused < _SUSPICIOUS_REUSE or reused * 2 <= rows.count - fresh.count:
        return with_reused
    if (state := _last_state(ctx)) and state.position.is_resync:
        return fresh
    raise RefusedError(
        f"{ctx.name}: the source has failed over or was restored, and {reused:,} of its rows now differ from the "
        "stored ones of the same key and cursor. If they are the same rows, as after a migration, run incload resync "
        "on this table, or reset its stream. If other rows took their ids, load into a new table; nothing was loaded."
    )


def _fresh_or_reused(ctx: Context, rows: Rows, fresh: Rows, names: list[str]) -> Rows:
    """The fresh rows, and those that have the key and the cursor of a stored row, but other values.

    A restore or a failover loses only the latest rows. So a differing row whose cursor is not above that of the last
    unchanged row was merely updated, and is left out.
    """
    differing = ctx.compare.surplus(rows, compared_columns(ctx, every_value=True), _may_be_delivered(ctx))
    if differing.count == fresh.count:
        return fresh

    def is_among(some: Rows, others: Rows) -> Expr:
        ctx.db.catalog.add_index(others.table, names)
        is_same = ctx.compare.same_key(others.table, some.table, names)
        return sa.exists(sa.select(Sql("1")).where(is_same).correlate(some.table))

    cursor = ctx.ordering_cursor or ""
    intact = ctx.compare.without(rows, is_among(rows, differing))
    if not intact.count:
        return differing
    top = sa.select(sa.func.max(ctx.compare.order(intact.table.c[cursor]))).scalar_subquery()
    is_older = ctx.compare.order(differing.table.c[cursor]) <= top
    return ctx.compare.without(differing, sa.and_(is_older, ~is_among(differing, fresh)))


def compared_columns(ctx: Context, every_value: bool = False) -> list[str]:
    """The table's columns by which a row that is read again is found there."""
    stored_as = ctx.layout.stored_as
    known = [column.name for column in identifying_columns(ctx)]
    if every_value or any(stored_as[name] in ctx.computed for name in known):
        known = [name for name in stored_as if name not in ctx.derived]
    names = [stored_as[name] for name in known if name in ctx.first_columns and stored_as[name] not in ctx.computed]
    names = [name for name in names if ctx.existing and ctx.existing.find(name)]
    if ctx.header.reading.file_ids is FileIds.ALL and FILE in stored_as:
        names.append(FILE)
    return names


def _may_be_delivered(ctx: Context) -> Expr:
    """The stored rows that this stream may have loaded. Unclaimed rows above its highest cursor are not among them."""
    name = ctx.ordering_cursor
    highest = ctx.state and ctx.state.highest
    if not (ctx.is_shared and name and ctx.existing) or highest is None or ctx.ownership.same_source:
        return ctx.may_be_ours
    stored = ctx.compare.stored(name)
    order = ctx.compare.order
    return sa.and_(ctx.may_be_ours, sa.or_(ctx.is_ours, stored.is_(None), order(stored) <= order(bind(highest))))


def _without_edited(ctx: Context, rows: Rows, fresh: Rows, names: list[str]) -> Rows:
    """Drop rows below the watermark that only look new because they changed in the source.

    Without a key, such a row counts as late only if the table has too few rows with its cursor value.
    """
    key_columns = map(ctx.layout.schema.find, ctx.target.keys)
    declared = [column.name for column in key_columns if column]
    counted = [name for name in dict.fromkeys([*declared, ctx.ordering_cursor]) if name and name in names]
    if not (fresh.count and ctx.ordering_cursor in counted):
        return fresh
    short = ctx.compare.surplus(rows, counted, _may_be_delivered(ctx)).table
    ctx.db.catalog.add_index(short, counted)
    is_same = ctx.compare.same_key(short, fresh.table, counted)
    is_short = sa.exists(sa.select(Sql("1")).where(is_same).correlate(fresh.table))
    has_keys = [fresh.table.c[name].is_not(None) for name in counted]
    return ctx.compare.without(fresh, sa.and_(ctx.is_late(fresh.table), *has_keys, ~is_short))


def append_new(ctx: Context, plan: Plan) -> Plan:
    if ctx.options.mode.keeps_duplicates:
        plan = replace(plan, indexes=[ctx.layout.keys], rows=ctx.compare.normalised(plan.rows))
    else:
        plan = with_edits(ctx, latest_per_key(ctx, replace(plan, key=ctx.layout.keys)))
    return missing_keys(ctx, plan)


def missing_keys(ctx: Context, plan: Plan) -> Plan:
    """The rows whose keys the table lacks."""
    return without_expired(ctx, plan.keeping(ctx.compare.unseen(plan.rows, ctx.matches), "unchanged"))


def append_higher(ctx: Context, plan: Plan) -> Plan:
    names = cast("AppendHigher", ctx.options.mode).fields
    fields = [ctx.header.schema.get(name, f"{ctx.name}: the field") for name in names]
    stored_as = ctx.layout.stored_as
    above = [_above_maximum(ctx, plan.rows, stored_as.get(each.name, each.name), each.type.kind) for each in fields]
    if indexed := stored_as.get(fields[0].name):
        plan = replace(plan, indexes=[[indexed]])
    return without_expired(ctx, plan.keeping(ctx.compare.subset(plan.rows, *above), "skipped"))


def _has_values(ctx: Context, table: Table, column: Expr) -> bool:
    return ctx.db.sql.exists(table, column.is_not(None))


def _above_maximum(ctx: Context, rows: Rows, name: str, kind: Kind) -> Expr:
    dialect = ctx.db.dialect
    stored = ctx.compare.stored(name)
    is_staged = name in rows.table.c
    is_comparable = is_staged and not isinstance(stored, sa.Null)
    if not (is_comparable and _has_values(ctx, ctx.table, stored)):
        if rows.count and not (is_staged and _has_values(ctx, rows.table, rows.table.c[name])):
            raise DataError(
                f"{ctx.name}: the field {name} is NULL in every row, so append_higher cannot tell which rows are "
                "new. Choose a field that has values; nothing was loaded."
            )
        return sa.true()
    incoming = rows.table.c[name]
    column = ctx.layout.column(name)
    if kind is Kind.TEXT:  # by code point, on every engine
        highest = sa.select(sa.func.max(dialect.exact(stored, column.type))).scalar_subquery()
        return dialect.exact(incoming, column.type) > highest
    top = ctx.db.bulk.records(dialect.top(sa.select(stored), stored, column.type, kind), [column])
    if not top:
        return sa.true()
    return dialect.ordered(incoming, column.type, kind) > dialect.ordered(bind(top[0][name]), column.type, kind)
