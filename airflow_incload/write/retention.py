"""Stops a load from inserting rows that retention has removed. Updates of stored rows still apply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

import sqlalchemy as sa

from airflow_incload.core.batch import FILE, Chunks
from airflow_incload.core.cursor import Cursor
from airflow_incload.core.errors import RefusedError
from airflow_incload.core.facts import FingerprintPage, Tombstones
from airflow_incload.core.fingerprints import Multiset, fingerprints, is_ordered, order_of, with_page
from airflow_incload.core.lazy import np
from airflow_incload.core.reading import FileIds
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
    cutoffs = ctx.table_state.cutoffs
    rows = plan.rows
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
        if tombstones.owner not in ("", ctx.ownership.owner):
            continue
        if dropped := [name for name in tombstones.columns if name not in (*ctx.layout.names, FILE)]:
            plan = _after_dropped_columns(ctx, plan, tombstones, dropped)
            continue
        forms = {tombstones.columns}
        if ctx.header.reading.file_ids is not FileIds.ALL:  # the row may have been stored without its file
            forms.add(tuple(name for name in tombstones.columns if name != FILE))
        for columns in sorted(forms, key=len, reverse=True):
            if {*columns} <= {*ctx.layout.names} and plan.rows.inserts:
                removed = _fingerprints_to_match(ctx, plan.rows, tombstones.pages)
                kept, _ = _not_among(ctx, plan.rows, removed, columns)
                plan = plan.keeping(kept, "skipped")
    return plan


def _after_dropped_columns(ctx: Context, plan: Plan, tombstones: Tombstones, dropped: Sequence[str]) -> Plan:
    """Leave out expired rows after a column has been dropped.

    The fingerprints of whole rows no longer match, so find the expired rows by their keys or cursors.
    """
    reading = ctx.header.reading
    key_columns = tombstones.key_columns
    has_every_row = ctx.header.repairs or (reading.complete and reading.current)
    if not (key_columns and {*key_columns} <= {*ctx.layout.names}):
        if has_every_row and plan.rows.inserts:
            _refuse_unless_reset(ctx, dropped)
        return plan
    is_by_cursor = key_columns == (ctx.layout.cursor,)
    is_from_sql = reading.key_check is not None  # a record of a file or an API may just omit the field
    # An incremental batch has a key only if its row has changed, and a changed row is loaded again.
    if not (has_every_row or (is_by_cursor and is_from_sql)):
        return plan
    removed = _fingerprints_to_match(ctx, plan.rows, tombstones.key_pages)
    rows, skipped = _not_among(ctx, plan.rows, removed, key_columns)
    plan = plan.keeping(rows, "skipped")
    if is_by_cursor or not reading.complete or ctx.conflict.stale:
        return plan
    renewed = [_of_remaining_columns(ctx, tombstones, skipped)]
    if ctx.ownership.same_source:  # the other keys may be within another stream's filter
        renewed.append(replace(tombstones, key_pages=with_page((), removed.left(), None)))
    before = plan.table_state or ctx.table_state
    others = [each for each in before.tombstones if each is not tombstones]
    after = (*others, *(each for each in renewed if each.key_pages))
    if after == before.tombstones:
        return plan
    return replace(plan, table_state=replace(before, tombstones=after))


def _refuse_unless_reset(ctx: Context, dropped: Sequence[str]) -> None:
    """Refuse the first load after the column was dropped. The author accepts the change by resetting the stream."""
    state = ctx.state
    if state is None or state.position.undo:
        return
    last_loaded = {name.lower() for name in state.schema.columns}
    if name := next((name for name in dropped if name.lower() in last_loaded), None):
        raise RefusedError(
            f"{ctx.name}: the source no longer has {name}, by which the ledger knows the rows that retention removed, "
            "so they would be loaded again. To let them return until they expire again, reset the stream. To keep "
            "them out, exclude them with where; nothing was loaded."
        )


def _of_remaining_columns(ctx: Context, tombstones: Tombstones, rows: Chunks) -> Tombstones:
    """New tombstones from the remaining columns, so that an expired row is still loaded again if it changes."""
    stored_as = ctx.layout.stored_as
    as_read = [stored_as[name] for name in ctx.first_columns if name in stored_as and name not in ctx.derived]
    names = tuple(name for name in dict.fromkeys([*tombstones.key_columns, *as_read]) if name not in ctx.computed)
    columns = list(map(ctx.layout.column, names))
    key_columns = list(map(ctx.layout.column, tombstones.key_columns))
    pages: tuple[FingerprintPage, ...] = ()
    key_pages: tuple[FingerprintPage, ...] = ()
    for chunk in rows:
        pages += with_page((), fingerprints(chunk, columns), None)
        key_pages += with_page((), fingerprints(chunk, key_columns), None)
    return replace(tombstones, columns=names, pages=pages, key_pages=key_pages)


def _fingerprints_to_match(ctx: Context, rows: Rows, pages: Sequence[FingerprintPage]) -> Multiset:
    """The fingerprints of those pages that are not wholly below the new rows' cursors."""
    lowest = ctx.compare.extremes(rows.table, 1, rows.is_insert, highest=False).get()
    floor = order_of(lowest[0].cursor) if lowest and is_ordered(ctx.cursor_kind) else None
    wanted = [page for page in pages if page.highest is None or floor is None or page.highest >= floor]
    return Multiset(wanted, ctx.ledger.page)


def _not_among(ctx: Context, rows: Rows, removed: Multiset, names: Sequence[str]) -> tuple[Rows, Chunks]:
    """Split off the new rows whose fingerprints, over the named columns, are in ``removed``.

    Returns the rows that are kept, and those that are skipped.
    """
    if not (len(removed) and rows.inserts):
        return rows, ()
    known_by = list(map(ctx.layout.column, names))
    columns = [*ctx.layout.columns, *rows.extra]
    kept = Spool()
    skipped = Spool()
    for chunk in ctx.db.bulk.read(sa.select(*ctx.compare.values(rows.table, rows.extra)), columns):
        is_gone = chunk[NEW].to_numpy() == 1 if NEW in rows.table.c else np.ones(len(chunk), bool)
        is_gone[is_gone] = removed.take(fingerprints(chunk.filter(is_gone), known_by))
        kept.add(chunk.filter(~is_gone))
        if is_gone.any():
            skipped.add(chunk.filter(is_gone))
    if not skipped.rows:
        return rows, ()
    table = ctx.db.catalog.scratch(columns)
    return ctx.compare.rows(table, ctx.db.bulk.write(table, columns, kept), rows.extra), skipped
