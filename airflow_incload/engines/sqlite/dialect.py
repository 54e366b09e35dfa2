"""SQLite's dialect: its types, and how it compares and orders values."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from airflow_incload.core import errors
from airflow_incload.core.fit import Misfits
from airflow_incload.core.lazy import pa
from airflow_incload.core.schema import MOMENTS, NUMBERS, Column, ColumnType, Kind
from airflow_incload.engines.dialect import Dialect
from airflow_incload.engines.sqlite import types
from airflow_incload.engines.statements import Expr, Query, Sql, bind

# Text that sorts between these two bounds starts with a year.
_YEARS = ("0001-", ":")


class SQLiteDialect(Dialect):
    def store_type(self, type_: ColumnType, index_width: int = 0) -> ColumnType:
        return types.store(type_)

    def literals(self, type_: ColumnType) -> Sequence[str]:
        if type_.kind in MOMENTS:
            return ("infinity", "-infinity")
        return ("NaN",) if type_.kind is Kind.DECIMAL else ()

    def misfits(self, array: pa.Array, type_: ColumnType) -> Misfits:
        return types.misfits(array, type_)

    def exact(self, value: Expr, type_: ColumnType) -> Expr:
        if type_.kind is Kind.DECIMAL and "TEXT" in type_.native.upper():
            return sa.func.incload_digits(value)
        return Sql("(", value, " COLLATE BINARY)") if type_.kind is Kind.TEXT else value

    def grouped(self, value: Expr, type_: ColumnType) -> Expr:
        if type_.kind in MOMENTS and (type_.scale or 0) <= 6:
            return _as_instant(value)
        return self.exact(value, type_)

    def key_prefilter(self, stored: Sequence[Expr], listed: Sequence[Expr]) -> Expr:
        return sa.tuple_(*stored).in_(sa.select(*listed).correlate(None))

    def among(self, value: Expr, others: Expr, type_: ColumnType) -> Expr:
        if type_.kind not in MOMENTS:
            return super().among(value, others, type_)
        dated = sa.select(sa.func.min(others)).where(others >= _YEARS[0]).scalar_subquery()
        recent = value >= sa.func.coalesce(sa.func.date(sa.func.substr(dated, 1, 10), "-2 days"), _YEARS[0])
        normalised = sa.and_(recent, sa.func.incload_instant(value).in_(sa.select(sa.func.incload_instant(others))))
        return sa.or_(super().among(value, others, type_), normalised)

    def cursor_kind(self, relation: sa.FromClause, column: Column) -> Kind:
        """Times are kept as text or as numbers, under any declared type."""
        kind = column.type.kind
        value = relation.c[column.name]
        if kind not in MOMENTS and kind is not Kind.TEXT:
            return kind
        dated = sa.select(value).where(value >= _YEARS[0], value < _YEARS[1]).order_by(value.desc()).limit(1)
        if types.instant(self.sql.scalar(dated)):
            return Kind.TIMESTAMP if kind is Kind.TEXT else kind
        if kind is Kind.TEXT:
            return kind
        highest = self.sql.scalar(sa.select(sa.func.max(value)))
        if highest in (None, ""):
            return kind
        if isinstance(highest, str):
            raise errors.ConfigError(
                f"{column.name} holds times such as {highest!r}, which SQLite cannot order. "
                "Turn them into the form 2026-03-01 10:00:00 in a query."
            )
        return Kind.INTEGER if isinstance(highest, int) else Kind.FLOAT

    def ordered(self, value: Expr, type_: ColumnType, kind: Kind) -> Expr:
        if kind in NUMBERS and "TEXT" in type_.native.upper():
            return sa.cast(value, sa.Numeric)
        return sa.func.incload_instant(value) if kind in MOMENTS else value

    def at_least(self, value: Expr, kind: Kind, bound: Any) -> Expr:
        if kind not in MOMENTS:
            return _rare(self._comparable(value, bound) >= bind(bound))
        # The comparison by day can use an index, and the comparison by instant is the exact one.
        return sa.and_(_rare(value >= _day(bound, -1)), sa.func.incload_instant(value) >= types.instant(str(bound)))

    def below(self, value: Expr, kind: Kind, bound: Any) -> Expr:
        if kind not in MOMENTS:
            return self._comparable(value, bound) < bind(bound)
        return sa.and_(value < _day(bound, 2), sa.func.incload_instant(value) < types.instant(str(bound)))

    def _comparable(self, value: Expr, bound: Any) -> Expr:
        return sa.cast(value, sa.Numeric) if isinstance(bound, Decimal) else value  # it may be kept as text

    def null_cursor(self, value: Expr, column: Column, kind: Kind) -> Expr:
        conditions: list[Expr] = [value.is_(None)]
        if kind in MOMENTS:
            conditions += [value < _YEARS[0], value >= _YEARS[1]]
        elif column.type.kind is Kind.INTEGER:
            conditions.append(value >= "")  # any text sorts above every number
        return sa.or_(*map(_rare, conditions))

    def top(self, query: Query, value: Expr, type_: ColumnType, kind: Kind) -> Query:
        if kind in MOMENTS:  # only the last days need the slow, exact order
            dated = query.with_only_columns(value).where(value < _YEARS[1])
            if last := types.instant(self.sql.scalar(dated.order_by(value.desc()).limit(1))):
                query = query.where(value >= _day(datetime.fromisoformat(last), -2))
        return super().top(query, value, type_, kind)

    def as_text(self, value: Expr, type_: ColumnType) -> Expr:
        if type_.kind in (Kind.TIMESTAMP, Kind.TIMESTAMPTZ) and (type_.scale or 0) <= 6:
            value = _as_instant(value)
        return sa.func.incload_spelling(value)

    def hash(self, text: Expr) -> Expr:
        return sa.func.incload_hash(text)


def _as_instant(value: Expr) -> Expr:
    """An ISO time in UTC and in one format. Any other value stays as it is."""
    return sa.func.coalesce(sa.func.incload_instant(value), value)


def _rare(condition: Expr) -> Expr:
    """Tell the planner that few rows match. It assumes a quarter do, and would scan the table for an OR of ranges."""
    return Sql("likelihood(", condition, ", 0.001)")


def _day(moment: date, days: int) -> str:
    try:
        return str(moment + timedelta(days))[:10]
    except OverflowError:
        return _YEARS[1] if days > 0 else _YEARS[0]
