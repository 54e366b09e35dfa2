"""Decides whether an append can tell new rows by its record of deliveries, or must look for them in the table."""

from __future__ import annotations

from airflow_incload.core.batch import FILE
from airflow_incload.core.deliveries import Deliveries, basis_of
from airflow_incload.core.facts import Delivered
from airflow_incload.core.schema import Column, Kind
from airflow_incload.write.context import Context


def identifying_columns(ctx: Context) -> list[Column]:
    """The batch's columns by which an append recognises a row that is read again."""
    columns = [source for source, _ in ctx.layout.pairs if source.name != FILE]
    stable = [column for column in columns if column.name not in ctx.derived] or columns
    cursor = ctx.header.reading.cursor
    key = ctx.header.schema.key
    if not (cursor and key):
        return stable
    names = {*key, cursor.name}
    version = [column for column in stable if column.name in names]
    return version if len(version) == len(names) else stable


def _keeps_record(ctx: Context) -> bool:
    mode = ctx.options.mode
    reading = ctx.header.reading
    # Without a key, rows may differ only in a transformed column. Only the table shows which of them it has.
    is_in_table = mode.stores_rows and (reading.files is not None or (ctx.derived and not ctx.header.schema.key))
    return mode.appends and reading.rereads and not (mode.reads_everything or is_in_table or ctx.header.is_one_off)


def usable_record(ctx: Context) -> Delivered | None:
    """The record of deliveries, if the batch continues directly from it. With None, rows are looked up in the table."""
    state = ctx.state
    start = ctx.header.start
    if not (_keeps_record(ctx) and state and state.delivered and start.continues):
        return None
    if not ctx.options.mode.stores_rows:
        return state.delivered
    goes_on = start.load_id == state.load_id and not (ctx.loss or ctx.conflict.fixed or ctx.ownership.same_source)
    has_same_columns = state.delivered.basis == basis_of(identifying_columns(ctx))
    is_usable = has_same_columns and ctx.ledger.has_pages(state.delivered.pages)
    can_place = not ctx.header.reading.look_back.late or _has_exact_bound(ctx, state.delivered)
    return state.delivered if goes_on and is_usable and can_place else None


def _has_exact_bound(ctx: Context, record: Delivered) -> bool:
    """Whether late rows are sure to sort below the record's lower bound.

    The bound is a float, so large or decimal cursor values may round to it.
    """
    return record.since is not None and abs(record.since) < 2**53 and ctx.cursor_kind is not Kind.DECIMAL


def deliveries_for(ctx: Context, record: Delivered | None) -> Deliveries | None:
    """The object that records this load's deliveries.

    None if no record is kept. A new record needs a batch with all the rows that the next read sees again.
    """
    is_whole = not (ctx.header.reading.look_back.skips_boundary or ctx.conflict.fixed)
    if record or (_keeps_record(ctx) and is_whole):
        stored = identifying_columns(ctx) if ctx.options.mode.stores_rows else ctx.header.schema.columns
        return Deliveries(ctx.header, stored, record, ctx.ledger.page)
    return None
