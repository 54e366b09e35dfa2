"""Turns the text that someone searches for in Airflow's UI into a condition on a table's rows."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from itertools import product

import sqlalchemy as sa

from airflow_incload.core import stored
from airflow_incload.core.errors import DataError
from airflow_incload.core.schema import MOMENTS, ColumnType, Kind, Schema
from airflow_incload.core.values import convert, from_text, misfits, to_python
from airflow_incload.engines.dialect import Dialect
from airflow_incload.engines.statements import Expr, Table, bind

_MOST_ACCENTS = 5
_NUMBER = re.compile(r"(?P<sign>-?)(?=\.?[0-9])(?P<whole>[0-9]*)\.?(?P<fraction>[0-9]*)")
_TRUTHS = {"true": sa.true(), "false": sa.false()}


@dataclass(frozen=True)
class RowSearch:
    dialect: Dialect
    text: str
    column: str
    """The column to search, or empty for all of them."""

    def condition(self, table: Table, schema: Schema) -> Expr:
        tests: list[Expr] = []
        searched = [schema.get(self.column, "The column to search")] if self.column else schema.columns
        for column in searched:
            tests += self._tests(table.c[column.name], column.type)
        return sa.or_(sa.false(), *tests)

    def _tests(self, value: Expr, type_: ColumnType) -> list[Expr]:
        """The SQL conditions under which a cell of this type matches the search."""
        kind = type_.kind
        if kind is Kind.BOOLEAN:
            truth = _TRUTHS.get(self.text.lower())
            return [] if truth is None else [value == truth]
        if kind in (Kind.INTEGER, Kind.DECIMAL):
            # As a literal, a number takes the column's type on every engine.
            number = _as_number(self.text, type_)
            return [self.dialect.ordered(value, type_, kind) == sa.literal_column(number)] if number else []
        tests = self._equals_as_shown(value, type_)
        if kind in (Kind.TEXT, Kind.UUID) or (self.column and kind is not Kind.FLOAT):
            tests += self._contains(value, type_)
        return tests

    def _contains(self, value: Expr, type_: ColumnType) -> list[Expr]:
        written = self.dialect.as_text(value, type_) if type_.kind is Kind.BINARY else sa.cast(value, sa.Text)
        escaped = self.text.replace("/", "//").replace("%", "/%").replace("_", "/_")
        return [written.ilike(bind(f"%{spelling}%"), escape="/") for spelling in _spellings(escaped)]

    def _equals_as_shown(self, value: Expr, type_: ColumnType) -> list[Expr]:
        """Match a whole value as the page shows it, for the types that the database prints in another way."""
        if type_.kind not in (Kind.FLOAT, Kind.BINARY, Kind.TIME, *MOMENTS):
            return []
        unfit: tuple[type[Exception], ...] = (DataError, *misfits())
        is_zoned = type_.kind is Kind.TIMESTAMPTZ
        read_as = replace(type_, kind=Kind.TIMESTAMP) if is_zoned else type_  # MySQL's are shown without an offset
        try:
            [parsed] = to_python(convert(from_text([self.text], type_), read_as))
        except unfit:
            return []
        if is_zoned:
            parsed = stored.in_utc(parsed)
        if type_.kind is Kind.BINARY:
            return [value == bind(parsed)]
        if type_.kind is Kind.FLOAT:
            return [value == self.dialect.constant(parsed, type_)] if math.isfinite(parsed) else []
        if type_.keeps_spelling or (type_.scale or 0) > 6:  # a driver would drop the nanoseconds
            return [value == bind(self.text)]
        return [value == self.dialect.constant(parsed, type_)]


def _spellings(text: str) -> set[str]:
    """The letter cases to search for, since some databases ignore the case of ASCII letters only.

    A text with many other letters is tried only in the usual cases.
    """
    cases = [{letter} if letter.isascii() else {letter, letter.lower(), letter.upper()} for letter in text]
    if sum(len(each) > 1 for each in cases) <= _MOST_ACCENTS:
        return set(map("".join, product(*cases)))
    return {text, text.lower(), text.upper(), text.title(), text.capitalize()}


def _as_number(text: str, type_: ColumnType) -> str | None:
    """The number without needless zeros, or None if the text is no number that the type has digits for."""
    number = _NUMBER.fullmatch(text)
    if not number:
        return None
    whole = number["whole"].lstrip("0")
    fraction = number["fraction"].rstrip("0")
    is_bounded = type_.kind is Kind.INTEGER or type_.size
    if is_bounded and (len(whole) > type_.whole_digits or len(fraction) > max(type_.scale or 0, 0)):
        return None
    return f"{number['sign']}{whole or 0}.{fraction}".removesuffix(".")
