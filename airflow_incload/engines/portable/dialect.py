"""The portable engine's dialect: its types, and how it compares and orders values."""

from __future__ import annotations

from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from airflow_incload.core import errors
from airflow_incload.core.schema import MOMENTS, Column, ColumnType, Kind
from airflow_incload.engines import statements
from airflow_incload.engines.dialect import Dialect
from airflow_incload.engines.statements import Expr, Sql, bind

# Subclasses come before their bases.
_KINDS: dict[type[Any], ColumnType] = {
    sa.Boolean: ColumnType(Kind.BOOLEAN),
    sa.SmallInteger: ColumnType(Kind.INTEGER, 16),
    sa.BigInteger: ColumnType(Kind.INTEGER, 64),
    sa.Integer: ColumnType(Kind.INTEGER, 64),  # its width is the engine's to check
    sa.Float: ColumnType(Kind.FLOAT, 64),
    sa.Numeric: ColumnType(Kind.DECIMAL),
    sa.String: ColumnType(Kind.TEXT),
    sa.LargeBinary: ColumnType(Kind.BINARY),
    sa.VARBINARY: ColumnType(Kind.BINARY),
    sa.Date: ColumnType(Kind.DATE),
    sa.Time: ColumnType(Kind.TIME, scale=6),
    sa.DateTime: ColumnType(Kind.TIMESTAMP, scale=6),
    sa.Uuid: ColumnType(Kind.UUID),
    sa.JSON: ColumnType(Kind.JSON),
}
AS_TEXT = (Kind.JSON, Kind.OTHER)
_INDEX_CHARACTERS = 400


class PortableDialect(Dialect):
    def parse(self, declared: Any) -> ColumnType:
        type_ = next((ours for base, ours in _KINDS.items() if isinstance(declared, base)), ColumnType(Kind.OTHER))
        if type_.kind is Kind.DECIMAL and declared.precision:
            type_ = replace(type_, size=declared.precision, scale=declared.scale or 0)
        elif type_.kind is Kind.TEXT:
            type_ = replace(type_, size=declared.length)
        elif type_.kind is Kind.TIMESTAMP and declared.timezone:
            type_ = replace(type_, kind=Kind.TIMESTAMPTZ)
        if type_.kind in (Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ):
            digits = getattr(declared, "precision", None)
            digits = (getattr(declared, "fsp", 6) or 0) if digits is None else digits
            type_ = replace(type_, scale=min(digits, 6))
        known = not isinstance(declared, sa.types.NullType)
        return replace(type_, native=declared.compile(self.sql.compiler) if known else "TEXT")

    def declared(self, type_: ColumnType, index_width: int = 0) -> sa.types.TypeEngine[Any]:
        match type_.kind:
            case Kind.INTEGER:
                return sa.BigInteger() if _KINDS[sa.BigInteger].holds(type_) else sa.Numeric(20, 0)
            case Kind.FLOAT:
                return sa.Double()
            case Kind.DECIMAL if type_.size and type_.size <= (38 if self.sql.compiler.supports_native_decimal else 15):
                return sa.Numeric(type_.size, type_.scale)
            case Kind.TIMESTAMP | Kind.TIMESTAMPTZ if (type_.scale or 0) <= 6:
                return sa.DateTime(timezone=type_.kind is Kind.TIMESTAMPTZ)
            case Kind.BOOLEAN | Kind.BINARY | Kind.DATE | Kind.TIME:
                return next(base() for base, ours in _KINDS.items() if ours.kind is type_.kind)  # type: ignore[no-any-return]
            case Kind.TEXT if type_.size and type_.size <= _INDEX_CHARACTERS:
                return sa.Unicode(type_.size)
        return sa.Unicode(_INDEX_CHARACTERS // index_width) if index_width else sa.UnicodeText()

    def store_type(self, type_: ColumnType, index_width: int = 0) -> ColumnType:
        stored = self.parse(self.declared(type_, index_width))
        if stored.kind is Kind.TEXT and index_width and not self._text_is_exact:
            raise errors.RefusedError(
                "This database compares text without regard to case or trailing spaces, so different text "
                "keys could be merged. Use a key of another type; nothing was loaded."
            )
        return stored

    @cached_property
    def _text_is_exact(self) -> bool:
        return not self.sql.scalar(sa.select(statements.flag(Sql("'a' = 'A' OR 'a' = 'a '"))))

    def quote(self, *names: str) -> str:
        quoted = ", ".join(map(self.sql.compiler.identifier_preparer.quote_identifier, names))
        return quoted.replace("%%", "%") if self.sql.compiler.paramstyle in ("format", "pyformat") else quoted

    def readable(self, value: Expr, type_: ColumnType) -> Expr:
        return sa.cast(value, sa.UnicodeText) if type_.kind in AS_TEXT else value

    def exact(self, value: Expr, type_: ColumnType) -> Expr:
        return self.readable(value, type_)

    def differs(self, left: Expr, right: Expr, type_: ColumnType) -> Expr:
        if type_.kind in (Kind.TEXT, *AS_TEXT) and not self._text_is_exact:
            return sa.true()  # a needless rewrite is better than a missed one
        left, right = self.exact(left, type_), self.exact(right, type_)
        return sa.or_(left != right, statements.flag(left.is_(None)) != statements.flag(right.is_(None)))

    def null_cursor(self, value: Expr, column: Column, kind: Kind) -> Expr:
        return value.is_(None)

    def at_least(self, value: Expr, kind: Kind, bound: Any) -> Expr:
        # Where times are kept as text, 10:00:00 sorts below the bound 10:00:00.000000.
        just_before = kind in MOMENTS and isinstance(bound, datetime) and bound.year > 1
        return value > bind(bound - datetime.resolution) if just_before else value >= bind(bound)

    def below(self, value: Expr, kind: Kind, bound: Any) -> Expr:
        return sa.not_(self.at_least(value, kind, bound))
