"""Lets rows swap UNIQUE values in one load. Most engines check each row as it is updated, not the final result."""

from __future__ import annotations

import secrets
import uuid
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import count, repeat
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.cursor import Cursor
from airflow_incload.core.schema import MOMENTS, NUMBERS, Column, Kind, Schema
from airflow_incload.core.spool import Spool
from airflow_incload.core.values import from_python
from airflow_incload.engines.catalog import UniqueIndex
from airflow_incload.engines.sql_text import names_in
from airflow_incload.engines.statements import Expr, Sql, Table, flag
from airflow_incload.write.compare import Rows
from airflow_incload.write.context import Context


@dataclass(frozen=True)
class TemporaryValues:
    """Temporary values that some rows take before the update, which frees their unique values for other rows."""

    columns: Sequence[str]
    rows: Table


def values_for_swaps(ctx: Context, rows: Rows) -> list[TemporaryValues]:
    if ctx.existing is None or rows.updates < 2:
        return []
    indexes = ctx.db.catalog.unique_indexes(ctx.target.name, ctx.existing.names)
    others = [index for index in indexes if not set(ctx.layout.keys) <= set(index.columns)]
    return [temporary for index in others for temporary in _for_index(ctx, rows, index, ctx.existing)]


def values_for_deletes(
    ctx: Context, rows: Rows, doomed: Sequence[Expr], referred: Collection[str]
) -> Iterator[TemporaryValues]:
    """Temporary unique values for rows that await deletion. The ``referred`` columns must not change."""
    assert ctx.existing
    compare = ctx.compare.only(ctx.layout.keys)
    for index in ctx.db.catalog.unique_indexes(ctx.target.name, ctx.existing.names):
        names = [name for name in index.columns if name in ctx.layout.names]
        free = [ctx.layout.column(name) for name in names if name not in (*ctx.layout.keys, *referred)]
        if column := next(filter(_has_unused_values, free), None):
            alike = sa.and_(*(ctx.compare.stored(name) == rows.table.c[name] for name in names))
            gone = compare.derive(sa.select(*compare.values(ctx.table)).where(*doomed)).table
            joined = rows.table.join(ctx.table, alike).join(gone, compare.same_key(gone, ctx.table))
            blockers = compare.derive(sa.select(*compare.values(gone)).select_from(joined).distinct())
            if blockers.count:
                yield _with_unused_values(ctx, rows, blockers, column)


def _for_index(ctx: Context, rows: Rows, index: UniqueIndex, existing: Schema) -> Iterator[TemporaryValues]:
    layout = ctx.layout
    columns = [layout.column(name) for name in index.columns if name in layout.names]
    if not columns:
        return
    if index.where and set(names_in(index.where, existing.names)) <= set(layout.names):
        is_inside = flag(Sql("(", index.where, "\n)"))
        leaving = ctx.compare.subset(rows, ~rows.is_insert, is_inside == 0)
        rows = ctx.compare.subset(rows, ~rows.is_insert, is_inside == 1)
        if _blockers(ctx, rows, leaving, index).count:  # these leave the partial index, so update them first
            updated = [column.name for column in layout.columns if column.name not in layout.keys and not column.fixed]
            yield TemporaryValues(updated, leaving.table)
    free = [column for column in reversed(columns) if column.name not in layout.keys and _has_unused_values(column)]
    if not free:
        return
    blockers = _blockers(ctx, rows, rows, index)
    if blockers.count:
        yield _with_unused_values(ctx, rows, blockers, max(free, key=lambda column: column.nullable))


def _has_unused_values(column: Column) -> bool:
    kinds = (*NUMBERS, *MOMENTS, Kind.TEXT, Kind.UUID, Kind.BINARY)
    return not column.fixed and (column.nullable or (column.type.kind in kinds and not column.type.labels))


def _blockers(ctx: Context, rows: Rows, among: Rows, index: UniqueIndex) -> Rows:
    """The keys of the rows in ``among`` that hold a unique value which another of ``rows`` is about to take."""
    compare = ctx.compare.only(ctx.layout.keys)
    alike = []
    for column in (ctx.layout.column(name) for name in index.columns if name in ctx.layout.names):
        stored = ctx.compare.stored(column.name)
        incoming = rows.table.c[column.name]
        folds = not index.plain and column.type.kind is Kind.TEXT  # an expression index is usually on lower()
        alike.append(sa.func.lower(stored) == sa.func.lower(incoming) if folds else stored == incoming)
    query = sa.select(*compare.values(ctx.table)).select_from(rows.table.join(ctx.table, sa.and_(*alike))).distinct()
    holders = compare.derive(query.where(~rows.is_insert, ~compare.same_key(ctx.table, rows.table), ctx.matches))
    if not holders.count:
        return holders
    updated = holders.table.join(among.table, compare.same_key(holders.table, among.table))
    return compare.derive(sa.select(*compare.values(holders.table)).select_from(updated))


def _with_unused_values(ctx: Context, rows: Rows, blockers: Rows, column: Column) -> TemporaryValues:
    db = ctx.db
    keys = ctx.layout.only(ctx.layout.keys).columns
    values = _unused(ctx, rows, column)
    keys_and_values = Spool()
    for chunk in db.bulk.read(sa.select(*blockers.table.c), keys):
        array = from_python([next(values) for _ in range(len(chunk))], column.type)
        keys_and_values.add(chunk.append_column(column.name, array))
    table = db.catalog.scratch([*keys, column])
    db.bulk.write(table, [*keys, column], keys_and_values)
    return TemporaryValues([column.name], table)


def _unused(ctx: Context, rows: Rows, column: Column) -> Iterator[Any]:
    kind = column.type.kind
    size = min(column.type.size or 32, 32)
    if column.nullable:
        return repeat(None)
    if kind is Kind.UUID:
        return (str(uuid.uuid4()) for _ in count())
    if kind is Kind.BINARY:
        return (secrets.token_bytes(size) for _ in count())
    if kind not in (*NUMBERS, *MOMENTS):
        return (secrets.token_hex(size)[:size] for _ in count())
    tops = (sa.select(sa.func.max(table.c[column.name])) for table in (ctx.table, rows.table))
    highest = max(_typed(ctx.db.bulk.records(top, [column])[0][column.name], column) for top in tops)
    unit = timedelta(days=1) if kind in MOMENTS else 1
    return (highest + unit * steps for steps in count(1))


def _typed(value: Any, column: Column) -> Any:
    return Cursor(column.name, column.type.kind).parse(value, column.name)
