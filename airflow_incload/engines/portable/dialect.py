"""The portable engine's dialect: its types, and how it compares and orders values."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from airflow_incload.core import errors
from airflow_incload.core.fit import Misfits
from airflow_incload.core.lazy import pa
from airflow_incload.core.schema import MOMENTS, Column, ColumnType, Kind
from airflow_incload.engines import statements
from airflow_incload.engines.dialect import Dialect
from airflow_incload.engines.portable import types
from airflow_incload.engines.statements import Expr, Sql, bind, literal

AS_TEXT = (Kind.JSON, Kind.OTHER)
_LOOKALIKES = (("a", "A"), ("a", "a "), ("e", "é"))


class PortableDialect(Dialect):
    def _cast_to_text(self, value: Expr) -> Expr:
        return sa.cast(value, sa.Text)

    def store_type(self, type_: ColumnType, index_width: int = 0) -> ColumnType:
        stored = types.parse(types.declared(type_, self.sql.compiler, index_width), self.sql.compiler)
        if stored.kind is Kind.TEXT and index_width and self._exact_text is None:
            raise errors.RefusedError(
                "This database compares text without regard to case or trailing spaces, so different text "
                "keys could be merged. Use a key of another type; nothing was loaded."
            )
        return stored

    def misfits(self, array: pa.Array, type_: ColumnType) -> Misfits:
        return types.misfits(array, type_, self.sql.compiler)

    @cached_property
    def _exact_text(self) -> Callable[[Expr], Expr] | None:
        """A conversion under which this database compares text exactly, or None if there is none."""
        forms: list[Callable[[Expr], Expr]] = [
            lambda text: text,
            lambda text: sa.cast(sa.cast(text, sa.UnicodeText), sa.LargeBinary),
        ]
        for form in forms:
            alike = (form(Sql(literal(one))) == form(Sql(literal(other))) for one, other in _LOOKALIKES)
            with suppress(errors.PermanentError):
                if not self.sql.scalar(sa.select(statements.flag(sa.or_(*alike)))):
                    return form
        return None

    def quote(self, *names: str) -> str:
        quoted = ", ".join(map(self.sql.compiler.identifier_preparer.quote_identifier, names))
        return quoted.replace("%%", "%") if self.sql.compiler.paramstyle in ("format", "pyformat") else quoted

    def readable(self, value: Expr, type_: ColumnType) -> Expr:
        if type_.kind is Kind.FLOAT and types.prints_floats_short(type_, self.sql.compiler):
            return sa.cast(value, sa.Double)
        return sa.cast(value, sa.UnicodeText) if type_.kind in AS_TEXT else value

    def exact(self, value: Expr, type_: ColumnType) -> Expr:
        value = self.readable(value, type_)
        if type_.kind in (Kind.TEXT, *AS_TEXT) and self._exact_text:
            return self._exact_text(value)
        return value

    def differs(self, left: Expr, right: Expr, type_: ColumnType) -> Expr:
        if type_.kind in (Kind.TEXT, *AS_TEXT) and self._exact_text is None:
            return sa.true()  # a needless rewrite is better than a missed one
        left = self.exact(left, type_)
        right = self.exact(right, type_)
        return sa.or_(left != right, statements.flag(left.is_(None)) != statements.flag(right.is_(None)))

    def null_cursor(self, value: Expr, column: Column, kind: Kind) -> Expr:
        return value.is_(None)

    def at_least(self, value: Expr, kind: Kind, bound: Any) -> Expr:
        # Where times are kept as text, 10:00:00 sorts below the bound 10:00:00.000000.
        if kind in MOMENTS and isinstance(bound, datetime) and bound.year > 1:
            return value > bind(bound - datetime.resolution)
        return value >= bind(bound)

    def below(self, value: Expr, kind: Kind, bound: Any) -> Expr:
        return sa.not_(self.at_least(value, kind, bound))
