"""Single rows of a CSV file or a sheet, and what their cells look like."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from itertools import pairwise
from statistics import median_low

SAMPLE_ROWS = 100
CURRENCY = r"[$€£¥₹]|\b(?:eur|usd|gbp|chf|cad|aud|jpy|sek|nok|dkk|pln|czk|inr|brl|kr)\b"
_LONGEST_VALUE = 200
_LONGEST_SHOWN = 80
_CLOCK = r"\d\d?:\d\d[\d:.,]* ?([ap]m)? ?(z|utc|gmt|[+-][\d:]+)?"
_DAY = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?\.?[ /-][a-z]{3,9}\.?[ /-]\d+|[a-z]{3,9}\.? \d\d?, \d{4}"
_DIGITS = r"(\d[\d.,']*(\s\d{3}[\d.,]*)*|\.\d+)(e[-+]?\d+)?"


class Look(Enum):
    """What a cell looks like, with its pattern in lower case. The first that matches counts."""

    YEAR = r"(19|20)\d\d"
    MOMENT = rf"({_DAY})([t, ]+{_CLOCK})?|{_CLOCK}"
    NUMBER = rf"[-+(\u2212]?(({CURRENCY})\s?-?)?{_DIGITS}(\s?(%|{CURRENCY}))?[)-]?"
    CODE = r"[-+]?\d[\d.,:/ tz+-]*"
    BOOLEAN = r"true|false"
    ADDRESS = r"[^\s@]+@\S+\.\w+|https?://\S+|[\da-f]{8}(-[\da-f]{4}){4}[\da-f]{8}"
    MISSING = r"n/?a|nan|null|none|\\n|#n/a|#\S+[!?]|-+|\.+|\?+|unknown|missing|pending|tb[acd]"
    WORD = r"(?s:.*)"


_LOOKS = re.compile("|".join(f"(?P<{look.name}>{look.value})" for look in Look))


def look_of(text: str) -> Look:
    match = _LOOKS.fullmatch(text.lower()) if len(text) <= _LONGEST_VALUE else None
    return Look[match.lastgroup] if match and match.lastgroup else Look.WORD


@dataclass(frozen=True)
class Row:
    number: int
    cells: Sequence[str]
    last_line: int
    """The line on which the row ends. It is higher than ``number`` if a CSV record has line breaks in its values."""
    fields: int | None = None
    """How many fields a CSV record has. None in a sheet, whose rows have no length."""
    is_broken: bool = False

    @cached_property
    def filled(self) -> dict[int, str]:
        texts = (cell.strip() for cell in self.cells)
        return {at: text for at, text in enumerate(texts) if text}

    @cached_property
    def looks(self) -> dict[int, Look]:
        return {at: look_of(text) for at, text in self.filled.items()}

    @property
    def first(self) -> str:
        return next(iter(self.filled.values()), "")

    @property
    def words(self) -> dict[int, str]:
        return {at: text for at, text in self.filled.items() if self.looks[at] is Look.WORD}

    def within(self, columns: Collection[int]) -> Row:
        return replace(self, cells=[cell if at in columns else "" for at, cell in enumerate(self.cells)])

    def lines_up_with(self, other: Row) -> bool:
        """Whether the two have the same number of fields, apart from empty ones at their ends."""
        if self.fields is None or other.fields is None or self.fields == other.fields:
            return True
        return max([*self.filled, *other.filled], default=0) < min(self.fields, other.fields)

    @property
    def excerpt(self) -> str:
        text = " | ".join(self.filled.values())
        return repr(text[:_LONGEST_SHOWN] + "..." if len(text) > _LONGEST_SHOWN else text)

    def shown(self, with_text: bool) -> str:
        """Describe the row for a message. Pass ``with_text=False`` if it may hold a hidden value."""
        return f"line {self.number} ({self.excerpt})" if with_text else f"line {self.number}"


def usual_columns(rows: Sequence[Row]) -> set[int]:
    """The columns that most of the rows fill."""
    counts = Counter(at for row in rows for at in row.filled)
    return {at for at, count in counts.items() if count * 2 > len(rows)}


def looks_in(rows: Sequence[Row], column: int) -> list[Look]:
    return [row.looks[column] for row in rows if column in row.filled]


def holds_values(rows: Sequence[Row], column: int) -> bool:
    """Whether the column has mostly numbers, dates and the like in these rows."""
    looks = [look for look in looks_in(rows, column) if look is not Look.MISSING]
    return looks.count(Look.WORD) * 2 < len(looks)


def usual_step(rows: Sequence[Row]) -> int:
    """The usual distance from one row to the next, in lines. It is 2 if a blank line follows every row."""
    steps = [below.number - above.last_line for above, below in pairwise(rows)]
    return median_low(steps) if steps else 1


def has_gap(above: Row, below: Row, step: int) -> bool:
    """Whether the rows are further apart than ``step``, the file's usual distance between rows."""
    return below.number - above.last_line > step
