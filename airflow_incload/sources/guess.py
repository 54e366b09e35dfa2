"""Settles the type of a column whose values came piece by piece."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from decimal import Decimal

import pyarrow as pa

from airflow_incload.core.schema import BIGINT, DOUBLE, NUMBERS, ColumnType, Kind
from airflow_incload.core.values import as_text
from airflow_incload.sources.cells import Cells, common_kind

_FLOAT_SCALE = 15
"""A number with this many digits after the point was most likely printed from a float, and the next has more."""
_MOST_DIGITS = 76


@dataclass
class Guess:
    name: str
    known: ColumnType | None = None
    """What an earlier read settled on. A type only ever widens from there."""
    seen: set[ColumnType] = field(default_factory=set)
    """The types of the pieces that had values."""
    hint: ColumnType | None = None
    """The type of a piece that had none."""
    whole: int = 0
    scale: int = 0
    floats: bool = True
    """Every number is written with the same digits as the nearest float."""

    def see(self, cells: Cells) -> None:
        if cells.type and cells.array.null_count < len(cells.array):
            self.seen.add(cells.type)
        else:
            self.hint = self.hint or cells.type

    @property
    def _types(self) -> Collection[ColumnType]:
        """A declared type stands whatever came before, and the target rules on the change."""
        declared = len(self.seen) == 1 and not any(each.inferred for each in self.seen)
        return self.seen if declared or self.known is None else {*self.seen, self.known}

    @property
    def is_blank(self) -> bool:
        return not self._types and (self.hint is None or self.hint.inferred)

    @property
    def needs_digits(self) -> bool:
        """Whether the values must be measured before ``type`` is asked for."""
        types = self._types
        unsettled = len(types) > 1 or any(t.inferred and (t.kind is Kind.DECIMAL or not t.size) for t in self.seen)
        return unsettled and all(each.kind in NUMBERS for each in types)

    def measure(self, array: pa.Array) -> None:
        self.floats = self.floats and not pa.types.is_decimal(array.type)
        for number in map(Decimal, as_text(array.drop_null().unique()).to_pylist()):
            if number.is_finite():
                self.whole = max(self.whole, number.adjusted() + 1)
                self.scale = max(self.scale, -int(number.as_tuple().exponent))
                self.floats = self.floats and Decimal(repr(float(number))) == number
            else:
                self.scale = max(self.scale, 1)

    @property
    def type(self) -> ColumnType | None:
        if self.needs_digits:
            return replace(self._number(), inferred=True)
        if len(types := self._types) <= 1:
            return next(iter(types), self.hint)
        kind = common_kind(self.name, {each.kind for each in types})
        if kind is Kind.JSON and self.known and self.known.kind is Kind.TEXT:
            kind = Kind.TEXT  # or text that was loaded as it is would come again in quotes
        scales = [each.scale for each in types if each.kind is kind and each.scale]
        return ColumnType(kind, scale=max(scales, default=None), inferred=True)

    def _number(self) -> ColumnType:
        """A decimal leaves room for any bigint, so that a target can widen one into the other."""
        types, known = self._types, self.known
        kinds = {each.kind for each in types}
        exact = known is not None and known.kind is not Kind.FLOAT
        if self.floats and not exact and (Kind.FLOAT in kinds or self.scale >= _FLOAT_SCALE):
            return DOUBLE
        if all(BIGINT.holds(t) or (t.kind is Kind.FLOAT and not self.scale and self.whole < 19) for t in types):
            return BIGINT
        before = known if known and exact else BIGINT
        whole = max(self.whole, before.whole_digits, BIGINT.whole_digits)
        scale = max(self.scale, before.scale or 0)
        bounded = before.size is not None and whole + scale <= _MOST_DIGITS
        return ColumnType(Kind.DECIMAL, whole + scale, scale) if bounded else ColumnType(Kind.DECIMAL)
