"""Works out what the text in one column of one file spells, from all of its values and in any order."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.errors import DataError
from airflow_incload.core.schema import MOMENTS, NUMBERS, TEXT, ColumnType, Kind
from airflow_incload.sources.cells import Written
from airflow_incload.sources.inference import moments, numbers
from airflow_incload.sources.inference.rules import Conventions

_MISSING = ["", "-", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None", r"\N"]
_ONES = bytes.maketrans(b"0123456789", b"1" * 10)
_GLANCE = 32
_HOPELESS = 1000
"""A convention that fails on this many more values than another is no longer tried."""


@dataclass(frozen=True)
class Family:
    """Values of some kinds, and the conventions by which a file may write them."""

    kinds: frozenset[Kind]
    plain: Mapping[str, str]
    """For each convention, a pattern of the values that need no respelling. The last is the strictest."""
    respell: Callable[[pa.Array, str, Conventions], pa.Array]
    measure: Callable[[pa.Array], set[ColumnType]]
    hidden: Callable[[pa.Array, pa.Array], pa.Array] = lambda values, _: values[:0]
    """Of some values and their shapes, the values whose digits tell more than their shapes do."""
    advice: str = ""

    def is_plain(self, values: pa.Array, convention: str) -> bool:
        return not pc.match_substring_regex(values, self.plain[convention]).false_count

    def read(self, values: pa.Array, convention: str, options: Conventions) -> pa.Array:
        """Plain text, and NULL for a value of another family. The same array if all of it is plain."""
        return values if self.is_plain(values, convention) else self.respell(values, convention, options)


def _booleans(*words: str) -> Family:
    """The words for true come first."""

    def respell(values: pa.Array, *_: object) -> pa.Array:
        places = pc.index_in(pc.ascii_lower(values), pa.array(words))
        return pc.if_else(pc.less(places, len(words) // 2), "true", "false")

    return Family(frozenset({Kind.BOOLEAN}), {"": "^(true|false)$"}, respell, lambda _: {ColumnType(Kind.BOOLEAN)})


NUMBER = Family(NUMBERS, numbers.PLAIN, numbers.respell, numbers.measure, numbers.hidden, "decimal to '.' or ','")
MOMENT = Family(MOMENTS, moments.PLAIN, moments.respell, moments.measure, moments.hidden, "day_first to true or false")
BOOLEAN = _booleans("true", "false")
YES_OR_NO = _booleans("true", "t", "yes", "y", "1", "false", "f", "no", "n", "0")
"""For a column that is known to be one of booleans."""


def present(text: pa.Array) -> pa.Array:
    """Without space around the values, and with NULL for ``NA`` and its like. The same array if it has neither."""
    trimmed = pc.utf8_trim_whitespace(text)
    if (missing := pc.is_in(trimmed, pa.array(_MISSING))).true_count:
        return pc.if_else(missing, None, trimmed)
    return text if trimmed.equals(text) else trimmed


def _shapes(text: pa.Array) -> pa.Array:
    """The distinct values once every digit is a 1. They are few, so patterns are tried on them far sooner."""
    validity, offsets, data = text.buffers()
    buffers = [validity, offsets, pa.py_buffer(data.to_pybytes().translate(_ONES))]
    return pa.Array.from_buffers(text.type, len(text), buffers, offset=text.offset).unique()


def _family_of(value: pa.Array, options: Conventions) -> Family | None:
    if (text := value[0].as_py()).lower() in ("true", "false"):
        return BOOLEAN
    families = (NUMBER, MOMENT) if any(map(str.isdigit, text)) else ()
    # Plain patterns first, since Arrow compiles the long ones anew for each call.
    plain = (f for f in families if any(re.match(pattern, text) for pattern in f.plain.values()))
    spelt = (f for f in families if any(not f.respell(value, way, options).null_count for way in f.plain))
    return next(chain(plain, spelt), None)


class IsoScan:
    """For strings, in a format that has numbers and booleans too. It lacks times, so ISO 8601 stands for those."""

    def __init__(self, expected: ColumnType | None) -> None:
        self.expected, self.types = expected, set[ColumnType]()
        self.respells = bool(expected and expected.kind in MOMENTS)

    def see(self, text: pa.Array, origins: pa.Array | None) -> None:
        if self.expected:
            text = text.filter(pc.match_substring_regex(text, moments.ISO))
        if len(text) and TEXT not in self.types:
            self.types |= moments.measure(text) if self.expected or moments.are_iso(text) else {TEXT}

    def settle(self, neighbours: object) -> set[ColumnType]:
        return self.types

    def plain(self, text: pa.Array) -> pa.Array:
        return pc.if_else(pc.equal(text, ""), None, text)


class TextScan:
    """An ``expected`` type stands, whatever the values. Otherwise a single value that is unlike the rest means text.

    :param beside: The kinds of the column's other cells, which state their types.
    """

    def __init__(
        self, column: str, written: Written, expected: ColumnType | None, beside: set[Kind], options: Conventions
    ) -> None:
        self.column, self.written, self.expected, self.beside, self.options = column, written, expected, beside, options
        self.family: Family | None = None
        self.is_text, self.is_plain, self._way = False, True, ""
        self._types: dict[str, set[ColumnType]] = {}
        """The conventions that are still in question, each with the types that it makes of the values."""
        self._misses, self._counts = Counter[str](), Counter[str]()
        self._doubts: dict[str, str] = {}
        """For each sort of doubt, the first value that raises it."""
        self._versions = numbers.Versions()
        self._take(next((f for f in (NUMBER, MOMENT, YES_OR_NO) if expected and expected.kind in f.kinds), None))

    def _take(self, family: Family | None) -> None:
        told = {True: moments.DAY_FIRST, False: moments.MONTH_FIRST, None: None}[self.options.day_first]
        self.family, ways = family, family.plain if family else {}
        self._types = {way: set() for way in [way for way in ways if way in (told, self.options.decimal)] or ways}

    def see(self, text: pa.Array, origins: pa.Array) -> None:
        if self.is_text or (self.expected and not self.family):
            self.is_plain = False
            return
        self._counts["values"] += len(text) - text.null_count
        if self.family and self.written is not Written.CELL:
            shapes = _shapes(text)
            sample = pa.concat_arrays([shapes, self.family.hidden(text, shapes)])
            if self.family.is_plain(sample, [*self._types][-1]):
                self._see_versions(text, shapes)
                self._record(self.family, sample, dict.fromkeys(self._types, sample), origins)
                return
        values = present(text)
        self.is_plain &= values is text
        if not len(first := values.drop_null()[:_GLANCE]):
            return
        if self.family is None:
            self._take(_family_of(first[:1], self.options))
        if self.family and len(values) > _GLANCE and not self.expected:
            self._weigh(self.family, first)  # mostly rules a convention out, at little cost
        if self.family and not self.is_text:
            self._see_versions(values, values)
            self._record(self.family, values, self._weigh(self.family, values), origins)
        self.is_text |= self.family is None

    def _see_versions(self, values: pa.Array, shapes: pa.Array) -> None:
        if self.family is NUMBER and not (self.expected or self.options.decimal):
            self._versions.see(values, shapes)

    def _weigh(self, family: Family, values: pa.Array) -> dict[str, pa.Array]:
        """Drop the conventions that fail. Returns what the others read."""
        readings = {way: family.read(values, way, self.options) for way in self._types}
        self._misses.update({way: reading.null_count - values.null_count for way, reading in readings.items()})
        self.is_text = not self.expected and all(self._misses[way] for way in self._types)
        self._keep_best(_HOPELESS if self.expected else 0)
        return {way: readings[way] for way in self._types}

    def _keep_best(self, margin: int) -> None:
        fewest = min((self._misses[way] for way in self._types), default=0)
        self._types = {way: types for way, types in self._types.items() if self._misses[way] <= fewest + margin}

    def _record(self, family: Family, values: pa.Array, readings: dict[str, pa.Array], origins: pa.Array) -> None:
        one, *others = readings.values()
        measured = family.measure(one)
        for way, reading in readings.items():
            self._types[way] |= measured if reading is one else family.measure(reading)

        def doubt(sort: str, row: int, meanings: Callable[[str], str]) -> None:
            if row >= 0 and sort not in self._doubts:
                value, reading = values[row].as_py(), one[row].as_py() or ""
                self._doubts[sort] = f"{origins[row]}: {value!r} may mean {meanings(reading)}"

        if family is NUMBER and self.written is Written.CELL and not self.expected:
            self.is_text |= bool(pc.match_substring_regex(values, numbers.AS_TYPED).true_count)
        if all(reading is values for reading in readings.values()):
            return
        self.is_plain = False
        if others:
            row = pc.index(pc.not_equal(one, others[0]), True).as_py()
            doubt("convention", row, lambda reading: f"{reading} or {others[0][row]}")
        if family is NUMBER:
            marked = pc.match_substring_regex(values, "[.,]" if self.options.decimal == "," else ",")
            sure = pc.match_substring_regex(values, numbers.NO_LIST)
            self._counts.update(marked=marked.true_count, sure=sure.true_count)
            doubt("list", pc.index(marked, True).as_py(), lambda _: "a number with a decimal comma or a list")
            doubt("points", pc.index(pc.match_substring(values, "."), True).as_py(), lambda _: "a number or a code")
        elif family is MOMENT and self.options.earliest_year is None:
            row = max(moments.doubtful_year(values, reading) for reading in readings.values())
            doubt("century", row, lambda _: "a year of this century or of the last")

    @property
    def shown(self) -> str | None:
        """The convention that the values leave no doubt of, if any."""
        self._keep_best(0)
        if self.is_text or len(self._types) != 1:
            return None
        [way], counts = self._types, self._counts
        is_usual = self.written is Written.FIELD and counts["marked"] * 2 > counts["values"]
        is_fraction = self.expected and self.expected.kind is not Kind.INTEGER
        is_sure = counts["sure"] or self.options.decimal or self.written is Written.AMID_SEMICOLONS
        return way if way != "," or is_sure or is_usual or is_fraction else None

    def settle(self, neighbours: Iterable[object]) -> set[ColumnType]:
        """The types that the values have. The file's other columns may show a convention that these do not."""
        self.is_text |= self._is_stated_text()
        if self.is_text:
            return {TEXT}
        if self.family is None:
            return set()
        way = self.shown or next(iter(self._types))
        sorts = ["convention"] if len(self._types) > 1 else ["list", "points"]
        if not self.shown and (doubt := next(filter(None, map(self._doubts.get, sorts)), None)):
            shown = {o.shown for o in neighbours if isinstance(o, TextScan) and o.family is self.family} - {None}
            if not (way := (shown.pop() if len(shown) == 1 else self._usual()) or ""):
                raise self._ask(doubt, self.family.advice)
            if way not in self._types:
                return {TEXT}
        if doubt := self._doubts.get("century"):
            raise self._ask(doubt, "earliest_year, such as 1930")
        if twin := self._versions.twin:
            raise self._ask(f"'{twin}' and '{twin}0' may mean one number or two versions", "decimal to '.'")
        self._way = way
        return self._types[way]

    def _is_stated_text(self) -> bool:
        """Text that could have been a number or a boolean is not one, unless its sheet had another language."""
        if self.written not in (Written.CELL, Written.STRING) or self.expected or self.family in (None, MOMENT):
            return False
        is_foreign = self._counts["marked"] and (self._counts["sure"] or self.options.decimal)
        return self.written is Written.STRING or not (self.beside or is_foreign)

    def _usual(self) -> str | None:
        has_commas = self._counts["marked"]
        is_english = self.written is Written.AMID_COMMAS or (self.written is Written.FIELD and not has_commas)
        return "." if self.family is NUMBER and len(self._types) > 1 and is_english else None

    def _ask(self, doubt: str, advice: str) -> DataError:
        return DataError(
            f"{doubt}, and nothing else in the file tells which. Set {advice}, or set types to keep {self.column} "
            "as text; nothing was loaded."
        )

    @property
    def respells(self) -> bool:
        return not (self.is_plain or self.is_text)

    def plain(self, text: pa.Array) -> pa.Array:
        """The plain text of the column's type. A value of another is left as it is, for the target to rule on."""
        values = present(text)
        return pc.coalesce(self.family.read(values, self._way, self.options), values) if self.family else values
