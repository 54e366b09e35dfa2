"""Infers the type of the text in one column of one file, from all of its values and in any order.

A convention is one way to write values: the decimal mark of numbers, or the order of day and month in dates. To
normalise text is to rewrite it as plain digits, ISO 8601, or ``true`` and ``false``.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.errors import DataError
from airflow_incload.core.schema import MOMENTS, NUMBERS, TEXT, ColumnType, Kind
from airflow_incload.sources.cells import Written
from airflow_incload.sources.inference import moments, numbers
from airflow_incload.sources.inference.rules import Conventions

_MISSING = ["", "-", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None", r"\N"]
_ONES = bytes.maketrans(b"0123456789", b"1" * 10)
_SAMPLE_SIZE = 32
_MOST_EXTRA_MISSES = 1000
"""A convention is dropped once it has failed on this many more values than the best one."""


@dataclass(frozen=True)
class Family:
    """Numbers, times or booleans, with the conventions in which a file may write them."""

    kinds: frozenset[Kind]
    plain: Mapping[str, str]
    """For each convention, a pattern of the values that are already normalised. The last is the strictest."""
    normalise: Callable[[pa.Array, str, Conventions], pa.Array]
    measure: Callable[[pa.Array], set[ColumnType]]
    beyond_shapes: Callable[[pa.Array, pa.Array], pa.Array] = lambda values, _: values[:0]
    """Given values and their ``_shapes``, the values whose actual digits must be checked too."""
    advice: str = ""

    def is_plain(self, values: pa.Array, convention: str) -> bool:
        return not pc.match_substring_regex(values, self.plain[convention]).false_count

    def read(self, values: pa.Array, convention: str, options: Conventions) -> pa.Array:
        """The normalised text, with NULL for values of another family. Returns ``values`` itself if none changes."""
        return values if self.is_plain(values, convention) else self.normalise(values, convention, options)


def _booleans(*words: str) -> Family:
    """A family of booleans. The first half of ``words`` mean true, and the second half false."""

    def normalise(values: pa.Array, *_: object) -> pa.Array:
        places = pc.index_in(pc.ascii_lower(values), pa.array(words))
        return pc.if_else(pc.less(places, len(words) // 2), "true", "false")

    return Family(frozenset({Kind.BOOLEAN}), {"": "^(true|false)$"}, normalise, lambda _: {ColumnType(Kind.BOOLEAN)})


NUMBER = Family(
    NUMBERS, numbers.PLAIN, numbers.normalise, numbers.measure, numbers.beyond_shapes, "decimal to '.' or ','"
)
MOMENT = Family(
    MOMENTS, moments.PLAIN, moments.normalise, moments.measure, moments.beyond_shapes, "day_first to true or false"
)
BOOLEAN = _booleans("true", "false")
YES_OR_NO = _booleans("true", "t", "yes", "y", "1", "false", "f", "no", "n", "0")
"""Used only for a column that is already known to be boolean."""


def cleaned(text: pa.Array) -> pa.Array:
    """The text trimmed, with NULL for placeholders such as ``NA``. Returns ``text`` itself if nothing changes."""
    trimmed = pc.utf8_trim_whitespace(text)
    missing = pc.is_in(trimmed, pa.array(_MISSING))
    if missing.true_count:
        return pc.if_else(missing, None, trimmed)
    return text if trimmed.equals(text) else trimmed


def _shapes(text: pa.Array) -> pa.Array:
    """The distinct values after every digit is replaced by 1. There are few, so matching patterns on them is fast."""
    validity, offsets, data = text.buffers()
    buffers = [validity, offsets, pa.py_buffer(data.to_pybytes().translate(_ONES))]
    return pa.Array.from_buffers(text.type, len(text), buffers, offset=text.offset).unique()


def _family_of(value: pa.Array, options: Conventions) -> Family | None:
    text = value[0].as_py()
    if text.lower() in ("true", "false"):
        return BOOLEAN
    if not any(map(str.isdigit, text)):
        return None
    # Try the short patterns first, because Arrow compiles the long ones again on every call.
    for family in (NUMBER, MOMENT):
        if any(re.match(pattern, text) for pattern in family.plain.values()):
            return family
    for family in (NUMBER, MOMENT):
        if any(not family.normalise(value, convention, options).null_count for convention in family.plain):
            return family
    return None


def _family_for(type_: ColumnType) -> Family | None:
    for family in (NUMBER, MOMENT, YES_OR_NO):
        if type_.kind in family.kinds:
            return family
    return None


class IsoScan:
    """Scans strings from JSON or a dict. Those have their own numbers and booleans, so only ISO 8601 is parsed."""

    def __init__(self, expected: ColumnType | None) -> None:
        self.expected = expected
        self.types: set[ColumnType] = set()
        self.normalises = bool(expected and expected.kind in MOMENTS)

    def see(self, text: pa.Array, origins: pa.Array | None) -> None:
        if self.expected:
            text = text.filter(pc.match_substring_regex(text, moments.ISO))
        if len(text) and TEXT not in self.types:
            self.types |= moments.measure(text) if self.expected or moments.are_iso(text) else {TEXT}

    def settle(self, other_columns: object) -> set[ColumnType]:
        return self.types

    def normalised(self, text: pa.Array) -> pa.Array:
        return pc.if_else(pc.equal(text, ""), None, text)


class TextScan:
    """Scans untyped text. Unless a type is ``expected``, one value that does not fit makes the column text.

    :param cell_kinds: The kinds of the column's other cells, which have their own types.
    :param is_new: Whether no earlier load had the column.
    """

    def __init__(
        self,
        column: str,
        written: Written,
        expected: ColumnType | None,
        cell_kinds: set[Kind],
        options: Conventions,
        is_new: bool,
    ) -> None:
        self.column = column
        self.written = written
        self.expected = expected
        self.cell_kinds = cell_kinds
        self.options = options
        self.family: Family | None = None
        self.is_text = False
        self.is_plain = True
        self._convention = ""
        self._types: dict[str, set[ColumnType]] = {}
        """The conventions that are still possible, each with the types that the values have under it."""
        self._misses: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._ambiguities: dict[str, str] = {}
        """For each kind of ambiguity, a description of the first value that has it."""
        self._versions = numbers.Versions()
        self._short_years = moments.ShortYears(is_new)
        self._set_family(_family_for(expected) if expected else None)

    def _set_family(self, family: Family | None) -> None:
        day_order = {True: moments.DAY_FIRST, False: moments.MONTH_FIRST, None: None}[self.options.day_first]
        self.family = family
        conventions = family.plain if family else {}
        chosen = [convention for convention in conventions if convention in (day_order, self.options.decimal)]
        self._types = {convention: set() for convention in chosen or conventions}

    def see(self, text: pa.Array, origins: pa.Array) -> None:
        if self.is_text or (self.expected and not self.family):
            self.is_plain = False
            return
        self._counts["values"] += len(text) - text.null_count
        if self.family and self.written is not Written.CELL:
            shapes = _shapes(text)
            sample = pa.concat_arrays([shapes, self.family.beyond_shapes(text, shapes)])
            if self.family.is_plain(sample, [*self._types][-1]):
                self._see_versions(text, shapes)
                self._record(self.family, sample, dict.fromkeys(self._types, sample), origins)
                return
        values = cleaned(text)
        self.is_plain &= values is text
        first = values.drop_null()[:_SAMPLE_SIZE]
        if not len(first):
            return
        if self.family is None:
            self._set_family(_family_of(first[:1], self.options))
        if self.family and len(values) > _SAMPLE_SIZE and not self.expected:
            self._try_conventions(self.family, first)  # a small sample usually rules out a convention cheaply
        if self.family and not self.is_text:
            self._see_versions(values, values)
            self._record(self.family, values, self._try_conventions(self.family, values), origins)
        self.is_text |= self.family is None

    def _see_versions(self, values: pa.Array, shapes: pa.Array) -> None:
        if self.family is NUMBER and not (self.expected or self.options.decimal):
            self._versions.see(values, shapes)

    def _try_conventions(self, family: Family, values: pa.Array) -> dict[str, pa.Array]:
        """Drop the conventions that fail on these values. Returns the values as each remaining one reads them."""
        readings = {convention: family.read(values, convention, self.options) for convention in self._types}
        self._misses.update(
            {convention: reading.null_count - values.null_count for convention, reading in readings.items()}
        )
        self.is_text = not self.expected and all(self._misses[convention] for convention in self._types)
        self._keep_best(_MOST_EXTRA_MISSES if self.expected else 0)
        return {convention: readings[convention] for convention in self._types}

    def _keep_best(self, margin: int) -> None:
        fewest = min((self._misses[convention] for convention in self._types), default=0)
        self._types = {
            convention: types
            for convention, types in self._types.items()
            if self._misses[convention] <= fewest + margin
        }

    def _record(self, family: Family, values: pa.Array, readings: dict[str, pa.Array], origins: pa.Array) -> None:
        """Note the types of the values under each convention, and any value that is ambiguous."""
        first = next(iter(readings.values()))
        measured = family.measure(first)
        for convention, reading in readings.items():
            self._types[convention] |= measured if reading is first else family.measure(reading)
        if family is NUMBER and self.written is Written.CELL and not self.expected:
            self.is_text |= bool(pc.match_substring_regex(values, numbers.AS_TYPED).true_count)
        if any(reading is not values for reading in readings.values()):
            self.is_plain = False
            self._note_ambiguities(family, values, list(readings.values()), origins)

    def _note_ambiguities(self, family: Family, values: pa.Array, readings: list[pa.Array], origins: pa.Array) -> None:
        one, *others = readings

        def note(sort: str, row: int, meanings: Callable[[str], str]) -> None:
            if row >= 0 and sort not in self._ambiguities:
                value = values[row].as_py()
                reading = one[row].as_py() or ""
                self._ambiguities[sort] = f"{origins[row]}: {value!r} may mean {meanings(reading)}"

        if others:
            row = pc.index(pc.not_equal(one, others[0]), True).as_py()
            note("convention", row, lambda reading: f"{reading} or {others[0][row]}")
        if family is NUMBER:
            marked = pc.match_substring_regex(values, "[.,]" if self.options.decimal == "," else ",")
            sure = pc.match_substring_regex(values, numbers.NO_LIST)
            self._counts.update(marked=marked.true_count, sure=sure.true_count)
            note("list", pc.index(marked, True).as_py(), lambda _: "a number with a decimal comma or a list")
            row = pc.index(pc.match_substring(values, "."), True).as_py()
            note("points", row, lambda _: "a number or a code")
        if family is MOMENT and self.options.earliest_year is None:
            row = max(moments.doubtful_year(values, reading) for reading in readings)
            note("century", row, lambda _: "a year of this century or of the last")
        if family is MOMENT and self.options.day_first is None and self.options.year_first is None:
            row = self._short_years.see(values, pc.coalesce(*readings))
            note("year", row, lambda reading: f"{reading[:10]} or a date that begins with its year")

    @property
    def proven(self) -> str | None:
        """The convention that this column's values prove, if they prove one."""
        self._keep_best(0)
        if self.is_text or len(self._types) != 1:
            return None
        [convention] = self._types
        if convention == "," and not self._proves_decimal_comma():
            return None
        return convention

    def _proves_decimal_comma(self) -> bool:
        """Whether anything shows that values such as 2,2 are numbers, and not lists."""
        counts = self._counts
        is_usual = self.written is Written.FIELD and counts["marked"] * 2 > counts["values"]
        is_fraction = self.expected and self.expected.kind is not Kind.INTEGER
        is_sure = counts["sure"] or self.options.decimal or self.written is Written.AMID_SEMICOLONS
        return bool(is_sure or is_usual or is_fraction)

    def settle(self, other_columns: Iterable[object]) -> set[ColumnType]:
        """The types of the values. If their convention is ambiguous, the file's other columns may decide it."""
        self.is_text |= self._is_stated_text()
        if self.is_text:
            return {TEXT}
        if self.family is None:
            return set()
        scans = [other for other in other_columns if isinstance(other, TextScan) and other.family is self.family]
        if self._short_years.may_come_first and not any(scan._ends_with_year for scan in scans):
            raise self._ambiguity_error(self._ambiguities["year"], "year_first to true or false")
        convention = self.proven or next(iter(self._types))
        if not self.proven and (ambiguity := self._ambiguity_of_convention()):
            proven = {scan.proven for scan in scans} - {None}
            chosen = proven.pop() if len(proven) == 1 else self._default_convention()
            if not chosen:
                raise self._ambiguity_error(ambiguity, self.family.advice)
            convention = chosen
            if convention not in self._types:
                return {TEXT}
        if ambiguity := self._ambiguities.get("century"):
            raise self._ambiguity_error(ambiguity, "earliest_year, such as 1930")
        if twin := self._versions.twin:
            raise self._ambiguity_error(f"'{twin}' and '{twin}0' may mean one number or two versions", "decimal to '.'")
        self._convention = convention
        return self._types[convention]

    def _ambiguity_of_convention(self) -> str | None:
        if len(self._types) > 1:
            return self._ambiguities.get("convention")
        return self._ambiguities.get("list") or self._ambiguities.get("points")

    @property
    def _ends_with_year(self) -> bool:
        return self._short_years.comes_last and not self.is_text

    def _is_stated_text(self) -> bool:
        """Whether numbers or booleans were stored as text on purpose, in a format that has types for them.

        A spreadsheet may also keep numbers as text because it failed to parse them. Typed cells in the same column, or
        numbers in another locale's format, are signs of that.
        """
        if self.written not in (Written.CELL, Written.STRING) or self.expected or self.family in (None, MOMENT):
            return False
        is_foreign = self._counts["marked"] and (self._counts["sure"] or self.options.decimal)
        return self.written is Written.STRING or not (self.cell_kinds or is_foreign)

    def _default_convention(self) -> str | None:
        has_commas = self._counts["marked"]
        is_english = self.written is Written.AMID_COMMAS or (self.written is Written.FIELD and not has_commas)
        return "." if self.family is NUMBER and len(self._types) > 1 and is_english else None

    def _ambiguity_error(self, ambiguity: str, advice: str) -> DataError:
        return DataError(
            f"{ambiguity}, and nothing else in the file tells which. Set {advice}, or set types to keep {self.column} "
            "as text; nothing was loaded."
        )

    @property
    def normalises(self) -> bool:
        return not (self.is_plain or self.is_text)

    def normalised(self, text: pa.Array) -> pa.Array:
        """The normalised text. A value that does not fit the column's type is left for the target to check."""
        values = cleaned(text)
        if not self.family:
            return values
        return pc.coalesce(self.family.read(values, self._convention, self.options), values)
