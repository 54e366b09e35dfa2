"""Infers a column's type from all of its values, in any order, and converts them to that type.

A type that the source states is kept. Text becomes another type only if every value is of that type.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.errors import DataError
from airflow_incload.core.run import log
from airflow_incload.core.schema import BIGINT, DOUBLE, MOMENTS, NUMBERS, TEXT, ColumnType, Kind
from airflow_incload.core.treatments import Treatment
from airflow_incload.core.values import arrow_type, as_text, convert, each, is_text, misfits
from airflow_incload.sources.cells import Cells, Sort, Written, to_json
from airflow_incload.sources.inference import moments, numbers
from airflow_incload.sources.inference.rules import Conventions, Rules
from airflow_incload.sources.inference.text import IsoScan, TextScan, cleaned

_FLOAT_SCALE = 15
"""A number with this many decimals was probably printed from a float, so later values may have even more."""
_PARSED_HERE = (Kind.INTEGER, Kind.FLOAT, Kind.BOOLEAN, Kind.DATE)
"""Other kinds are passed on as text, so that a text column in the target gets ``1.5`` and not ``1.50``."""
_LOOKS_TYPED = r"^([-+(]?(0|[1-9]\d*)([.,]\d+)*\)?|\d+[-/.]\d+[-/.]\d+([ T][\d:.Z+-]+)?|(?i:true|false))$"
_MOST_STRAYS = 1000
_QUOTED = (Written.TYPED, Written.STRING)
"""Text from these sources must be quoted to go into a JSON column. Other text is taken to be JSON already."""


def wider(one: ColumnType, other: ColumnType) -> ColumnType | None:
    """A type that holds the values of both types, or None if there is none."""
    if one.holds(other):
        return one
    if other.holds(one):
        return other
    kinds = {one.kind, other.kind}
    scale = max(one.scale or 0, other.scale or 0)
    if kinds <= MOMENTS:
        return ColumnType(Kind.TIMESTAMPTZ if Kind.TIMESTAMPTZ in kinds else Kind.TIMESTAMP, scale=scale)
    if kinds <= NUMBERS:
        return DOUBLE if Kind.FLOAT in kinds else numbers.decimal(max(one.whole_digits, other.whole_digits), scale)
    return None


class Guess:
    """Infers one column's type. Call ``see`` for its values and ``settle`` after each file, then ``settled``.

    :param sorts: The types that the source gives its values, each with how those values are written.
    :param hint: The type that the source states for the column even if it has no values.
    """

    def __init__(self, name: str, sorts: set[Sort], hint: ColumnType | None, rules: Rules, treatment: Treatment):
        if treatment.hides:  # the target's type is that of the masked values, not of the source's
            rules = replace(rules, loaded={}, texts=())
        self.name = name
        self.sorts = sorts
        self.hint = hint
        self.rules = rules
        self.options = rules.conventions or Conventions()
        self.declared = treatment.type
        self.is_hidden = treatment.hides
        self.is_cursor = (rules.cursor or "").lower() == name.lower()
        is_text_in_table = (treatment.name or name).lower() in rules.texts
        self.stated = {type_ for type_, written in sorts if written is Written.TYPED}
        self._has_text = len(self.stated) < len(sorts)
        known = rules.known.get(name) or rules.loaded.get(name)
        self.known = replace(known, inferred=False) if known else None
        """The type from earlier loads. The target has that column, so the type may widen but not change its kind."""
        if rules.conventions is None:  # a record source parses its cursor's text itself
            is_verbatim = self.is_cursor or is_text_in_table
            if is_verbatim and self._has_text:
                self.known = TEXT
        elif is_text_in_table and not self.is_cursor:  # a text cursor would sort 10 before 9
            self.declared = self.declared or TEXT
        if self.is_hidden and self._has_text:  # a hash must not depend on what the other values look like
            self.declared = self.declared or TEXT
        self.expected = self.declared or self.known
        self.scans: dict[int, IsoScan | TextScan] = {}
        """The scan of the column's text in each file. A settled scan is kept only if it has text to normalise."""
        self._found = {replace(type_, inferred=False) for type_ in self.stated}
        self._measures = not self.declared and self._needs_digits()
        if self._measures:
            self._found -= {type_ for type_ in self._found if _is_measured(type_)}
        self._fits_floats = True
        """Whether every typed number so far survives a round trip through a float."""
        self._typed_count = 0
        self._stray_count = 0
        self._first_stray = ""

    def _needs_digits(self) -> bool:
        number_types = {type_ for type_ in (*self._found, self.known) if type_ and type_.kind in NUMBERS}
        if len(number_types) > 1:
            return True
        return any(type_.inferred and _is_unsized_decimal(type_) for type_ in self.stated)

    def see(self, cells: Cells, file: int, origins: pa.Array | None) -> None:
        array = cells.array
        if cells.type is None or array.null_count == len(array) or self.expected == TEXT:
            return
        if cells.written is not Written.TYPED:
            if file not in self.scans:
                self.scans[file] = self._scan(cells.written)
            scan = self.scans[file]
            scan.see(array, origins)
            if isinstance(scan, TextScan) and not self.expected and self._stray_count <= _MOST_STRAYS:
                self._count_strays(array, scan, origins)
        elif self._measures and _is_measured(cells.type):
            types, self._fits_floats = numbers.measure_stated(as_text(array), self._fits_floats)
            self._found |= types

    def _scan(self, written: Written) -> IsoScan | TextScan:
        has_hint = self.expected or self.is_cursor or self.options.day_first is not None
        if written is Written.STRING and not (self.rules.conventions and has_hint):
            return IsoScan(self.expected)
        cell_kinds = {type_.kind for type_ in self.stated}
        is_new = self.name not in self.rules.loaded_before
        return TextScan(self.name, written, self.expected, cell_kinds, self.options, is_new)

    def settle(self, file: int, other_columns: Collection[object]) -> None:
        """Finish a file. ``other_columns`` are the scans of all of its columns."""
        if scan := self.scans.get(file):
            try:
                self._found |= scan.settle(other_columns)
            except DataError:
                if not self.is_hidden:
                    raise
                raise DataError(
                    f"The masked column {self.name} can be read as {self.declared} in more than one way. Set "
                    "day_first, decimal or earliest_year; nothing was loaded."
                ) from None
            if not scan.normalises:  # there may be many thousands of files
                del self.scans[file]

    def settled(self) -> ColumnType | None:
        """The column's type, or None if it has no values and no type is known for it."""
        if len(self.sorts) == len(self.stated) == 1 and not (self.rules.conventions or self.declared):
            [stated] = self.stated
            if not stated.inferred:  # a stated type overrides earlier ones, and the target checks the change
                return stated
        if not (self.sorts or self.declared):
            hint = self.hint if self.hint and not self.hint.inferred else None
            return self.rules.known.get(self.name) or self.rules.loaded.get(self.name) or hint
        kinds = {type_.kind for type_ in (self.expected, *(type_ for type_, _ in self.sorts)) if type_}
        if Kind.BINARY in kinds and len(kinds) > 1:
            raise DataError(f"The column {self.name} mixes {' and '.join(sorted(kinds))} values; nothing was loaded.")
        type_ = self.declared or self._common()
        if type_.kind is Kind.TIMESTAMP and self.options.timezone and not self.declared:
            type_ = replace(type_, kind=Kind.TIMESTAMPTZ)
        if BIGINT.holds(type_) and (self._measures or self._has_text):
            type_ = BIGINT
        if type_ == TEXT:
            self._warn_of_strays()
        return replace(type_, inferred=True)

    def _warn_of_strays(self) -> None:
        """Warn if a few values have made a column text, although most look like numbers, dates or booleans."""
        if not self._typed_count or self._stray_count > min(self._typed_count, _MOST_STRAYS):
            return
        why = "it has text cells or mixed forms"
        if self._first_stray:
            why = f"the value in {self._first_stray} has another type than the rest"
        log.warning("The column %s is text, since %s. Set types to choose another type.", self.name, why)

    def _common(self) -> ColumnType:
        types = sorted(self._found, key=repr)
        if self.known:
            return reduce(lambda one, other: wider(one, other) or one, types, self.known)
        if not types:  # every value is a placeholder, such as NaN or NA
            return DOUBLE if self.stated else TEXT
        kinds = {type_.kind for type_ in types}
        if kinds <= NUMBERS and self._are_floats(types):
            return DOUBLE
        if Kind.JSON in kinds and all(written in _QUOTED for _, written in self.sorts):
            return ColumnType(Kind.JSON)
        if Kind.TIMESTAMPTZ in kinds and len(kinds) > 1 and not self.options.timezone:
            return TEXT  # times without a zone cannot be compared with times that have one
        return reduce(lambda one, other: wider(one, other) or TEXT, types)

    def _are_floats(self, types: Collection[ColumnType]) -> bool:
        """Whether numbers of these types are floats or were printed from floats, and a float holds each exactly."""
        if not self._measures or not self._fits_floats or self._has_text:
            return False
        has_floats = any(type_.kind is Kind.FLOAT for type_ in self.stated)
        is_long = any((type_.scale or 0) >= _FLOAT_SCALE or _is_unsized_decimal(type_) for type_ in types)
        return (has_floats or is_long) and all(map(_is_measured, self.stated))

    def _count_strays(self, text: pa.Array, scan: TextScan, origins: pa.Array) -> None:
        """Count the values that do and do not look like numbers, dates or booleans, for a warning."""
        values = text if scan.is_plain and not scan.is_text else cleaned(text)
        like = pc.match_substring_regex(values, _LOOKS_TYPED) if scan.is_text else None
        strays = 0 if like is None else like.false_count
        self._typed_count += len(values) - values.null_count - strays
        self._stray_count += strays
        if strays and not self._first_stray:
            row = pc.index(like, False).as_py()
            self._first_stray = origins[row].as_py()

    def typed(self, cells: Cells, file: int, type_: ColumnType) -> pa.Array:
        """Convert the values to the type. If some do not fit, they are returned as text for the target to check."""
        array = cells.array
        stated = cells.type
        if stated is None or array.null_count == len(array):
            return pa.nulls(len(array), arrow_type(type_))
        if type_.kind is Kind.JSON and stated.kind is not Kind.JSON and not (self.declared and is_text(array)):
            is_json = is_text(array) and (stated.kind in NUMBERS or cells.written not in _QUOTED)
            return array if is_json else each(array, to_json, pa.string())
        if cells.written is not Written.TYPED:
            if type_.kind is not Kind.TEXT and file in self.scans:
                array = self.scans[file].normalised(array)
        elif stated == type_:
            return array
        elif not _can_cast(stated.kind, type_.kind):
            array = as_text(array)
        return _converted(array, type_, self.options.timezone)


def _can_cast(given: Kind, wanted: Kind) -> bool:
    """False if the values must go through text. A cast would take a time without a zone as UTC, and true as 1."""
    return given is wanted or {given, wanted} <= NUMBERS - {Kind.DECIMAL}


def _is_unsized_decimal(type_: ColumnType) -> bool:
    return type_.kind is Kind.DECIMAL and not type_.size


def _is_measured(type_: ColumnType) -> bool:
    """Whether the digits that a number type needs must be counted from its values. A sized decimal states them."""
    return type_.kind in NUMBERS and not (type_.kind is Kind.DECIMAL and type_.size)


def _converted(array: pa.Array, type_: ColumnType, timezone: str | None) -> pa.Array:
    if is_text(array) and timezone and type_.kind is Kind.TIMESTAMPTZ:
        return moments.in_zone(moments.without_padding(array), timezone)
    if is_text(array) and type_.kind not in _PARSED_HERE:
        return array
    try:
        return convert(array, type_)
    except misfits():
        text = as_text(array)
        return numbers.whole(text) if type_.kind is Kind.INTEGER else moments.without_padding(text)
