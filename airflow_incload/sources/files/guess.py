"""Works out what one column of one file holds, from all of its values."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.errors import DataError
from airflow_incload.core.run import log
from airflow_incload.core.schema import MOMENTS, NUMBERS, TEXT, ColumnType, Kind
from airflow_incload.sources.files import moments, numbers
from airflow_incload.sources.files.options import Options
from airflow_incload.sources.files.piece import Written

_NOTHING = ["", "-", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None", r"\N"]
_MISSING = pa.array(_NOTHING)
_TRUTHS = pa.array(["true", "t", "yes", "y", "1", "false", "f", "no", "n", "0"])
_GLANCE = 32
_BOOLEAN = ColumnType(Kind.BOOLEAN)


@dataclass(frozen=True)
class Family:
    """Values of some kinds, and the conventions by which a file may write them."""

    kinds: frozenset[Kind]
    plain: Mapping[str, str]
    """For each convention, a pattern of the values that need no respelling. The last is the strictest."""
    respell: Callable[[pa.Array, str], pa.Array]
    measure: Callable[[pa.Array], ColumnType]
    advice: str = ""

    def is_plain(self, values: pa.Array, convention: str) -> bool:
        return not pc.match_substring_regex(values, self.plain[convention]).false_count

    def read(self, values: pa.Array, convention: str) -> pa.Array:
        """Plain text, and NULL for a value of another family. The same array if all of it is plain."""
        return values if self.is_plain(values, convention) else self.respell(values, convention)


def _respell_booleans(values: pa.Array, _: str) -> pa.Array:
    return pc.if_else(pc.less(pc.index_in(pc.ascii_lower(values), _TRUTHS), len(_TRUTHS) // 2), "true", "false")


NUMBER = Family(NUMBERS, numbers.PLAIN, numbers.respell, numbers.measure, "decimal to '.' or ','")
MOMENT = Family(MOMENTS, moments.PLAIN, moments.respell, moments.measure, "day_first to true or false")
BOOLEAN = Family(frozenset({Kind.BOOLEAN}), {"": "^(true|false)$"}, _respell_booleans, lambda _: _BOOLEAN)


def wider(one: ColumnType, other: ColumnType) -> ColumnType | None:
    """A type for the values of both, if they are alike enough to have one."""
    if one.holds(other) or other.holds(one):
        return one if one.holds(other) else other
    kinds, scale = {one.kind, other.kind}, max(one.scale or 0, other.scale or 0)
    if kinds <= MOMENTS:
        return ColumnType(Kind.TIMESTAMPTZ if Kind.TIMESTAMPTZ in kinds else Kind.TIMESTAMP, scale=scale)
    if kinds <= NUMBERS and Kind.FLOAT in kinds:
        return ColumnType(Kind.FLOAT, 64)
    if kinds <= NUMBERS:
        return numbers.decimal(max(one.whole_digits, other.whole_digits), scale)
    return None


def _present(text: pa.Array) -> pa.Array:
    """Without space around the values, and with NULL for ``NA`` and its like. The same array if it has neither."""
    trimmed = pc.utf8_trim_whitespace(text)
    missing = pc.is_in(trimmed, _MISSING)
    if missing.true_count:
        return pc.if_else(missing, None, trimmed)
    return text if trimmed.equals(text) else trimmed


def _family_of(value: pa.Array) -> Family | None:
    text = value[0].as_py()
    if text.lower() in ("true", "false"):
        return BOOLEAN
    families = (NUMBER, MOMENT) if any(map(str.isdigit, text)) else ()
    # Plain patterns first, since Arrow compiles the long ones anew for each call.
    plain = (f for f in families if any(re.match(pattern, text) for pattern in f.plain.values()))
    spelt = (f for f in families if any(not f.respell(value, convention).null_count for convention in f.plain))
    return next(chain(plain, spelt), None)


@dataclass(frozen=True)
class Spelling:
    """How a column's text becomes the plain text of its type. It is not applied to a column that stays text."""

    family: Family | None = None
    convention: str = ""

    def plain(self, text: pa.Array) -> pa.Array:
        """A value of another family is left as it is, for the target's column to rule on."""
        values = _present(text)
        return pc.coalesce(self.family.read(values, self.convention), values) if self.family else values


class ColumnGuess:
    def __init__(self, column: str, known: ColumnType | None, options: Options) -> None:
        """A ``known`` type stands, whatever the values. Otherwise a single value that is unlike the rest means text."""
        self.column, self.known, self.options = column, known, options
        self.family = next((f for f in (NUMBER, MOMENT, BOOLEAN) if known and known.kind in f.kinds), None)
        self.is_text = bool(known and known.kind is Kind.TEXT)
        self.is_plain = True
        self._types: dict[str, ColumnType | None] = dict.fromkeys(self._conventions(self.family))
        """The conventions that are still in question, each with the type that it makes of the values."""
        self._doubt = ""
        """The first value that they read differently."""
        self._usual = ""
        self._is_native = False

    def _conventions(self, family: Family | None) -> tuple[str, ...]:
        if family is NUMBER and self.options.decimal:
            return (self.options.decimal,)
        if family is MOMENT and self.options.day_first is not None:
            return (moments.DAY_FIRST if self.options.day_first else moments.MONTH_FIRST,)
        return tuple(family.plain) if family else ()

    def see(self, text: pa.Array, written: Written, origins: pa.Array) -> None:
        if self.is_text or (self.known and not self.family):
            self.is_plain = self.known is None or self.known.kind in (Kind.TEXT, Kind.JSON)
            return
        if text.null_count == len(text):
            return
        if written is Written.NUMBERS and self.family in (None, NUMBER):
            self.family, self._types, self._is_native = NUMBER, {".": self._types.get(".")}, True
        if self.family and written is not Written.STRINGS and self.family.is_plain(text, [*self._types][-1]):
            self._record(self.family, text, dict.fromkeys(self._types, text), written, origins)
        else:
            self._examine(text, written, origins)

    def _examine(self, text: pa.Array, written: Written, origins: pa.Array) -> None:
        values = _present(text)
        self.is_plain &= values is text
        if values.null_count == len(values):
            return
        first = values.drop_null()[:_GLANCE]
        if self.family is None:
            self.family = _family_of(first[:1])
            self._types = dict.fromkeys(self._conventions(self.family))
        quoted = written is Written.STRINGS and self.family is not MOMENT and not self.known
        if self.family is None or quoted:
            self.is_text = True
            return
        if len(values) > _GLANCE:
            self._weigh(self.family, first)  # mostly rules a convention out, at little cost
        self._record(self.family, values, self._weigh(self.family, values), written, origins)

    def _weigh(self, family: Family, values: pa.Array) -> dict[str, pa.Array]:
        """Keep the conventions that read the most values. Returns what they read."""
        readings = {convention: family.read(values, convention) for convention in self._types}
        fewest = min(reading.null_count for reading in readings.values())
        self._types = {name: type_ for name, type_ in self._types.items() if readings[name].null_count == fewest}
        return {name: readings[name] for name in self._types}

    def _record(
        self, family: Family, values: pa.Array, readings: dict[str, pa.Array], written: Written, origins: pa.Array
    ) -> None:
        one, *others = readings.values()
        if one.null_count > values.null_count and not self.known:
            row = pc.index(pc.and_(one.is_null(), values.is_valid()), True).as_py()
            log.warning("%s: the value there is unlike others, so %s is text", origins[row], self.column)
            self.is_text = True
            return
        self.is_plain &= all(reading is values for reading in readings.values())
        measured = None
        for convention, reading in readings.items():
            if reading.null_count < len(reading):
                measured = measured if measured and reading is one else family.measure(reading)
                self._types[convention] = wider(self._types[convention] or measured, measured)
        if others and others[0] is not one and not self._doubt:
            row = pc.index(pc.not_equal(one, others[0]), True).as_py()
            if row >= 0:
                value, meanings = values[row].as_py(), (one[row].as_py(), others[0][row].as_py())
                self._doubt = f"{origins[row]}: {value!r} may mean {' or '.join(meanings)}"
                if family is NUMBER and "," not in value and written is not Written.AMID_SEMICOLONS:
                    self._usual = "."

    def settle(self, neighbours: Iterable[ColumnGuess]) -> tuple[ColumnType | None, Spelling | None]:
        """The type, if there was a value, and the spelling, unless the text is plain already."""
        if self.is_text:
            return TEXT, None
        if self.family is None:
            return None, None if self.is_plain else Spelling()
        convention = next(iter(self._types))
        if len(self._types) > 1 and self._doubt:
            shown = {name for other in neighbours if other.family is self.family for name in other.shown}
            if not (convention := shown.pop() if len(shown) == 1 else self._usual):
                raise DataError(
                    f"{self._doubt}, and nothing else in the file tells which. Set {self.family.advice}, or set types "
                    f"to keep {self.column} as text; nothing was loaded."
                )
        return self._types[convention], None if self.is_plain else Spelling(self.family, convention)

    @property
    def shown(self) -> list[str]:
        """The convention that the values leave no doubt of, if any."""
        return list(self._types) if len(self._types) == 1 and not self.is_text and not self._is_native else []
