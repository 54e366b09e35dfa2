"""Finds the header among the first rows of a CSV file or a sheet. A row is skipped only if it is clearly a title."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.errors import DataError
from airflow_incload.core.registry import MASK
from airflow_incload.core.run import log
from airflow_incload.sources.files.options import Options
from airflow_incload.sources.names import header_names
from airflow_incload.sources.records import Broken, Records, check_width

SAMPLE_ROWS = 100
_MOST_TITLE_ROWS = 20
_VALUE = re.compile(r"[-+]?\d[\d.,:/ TZ+-]*")
_DATUM = re.compile(rf"{_VALUE.pattern}|true|false|na|n/a|nan|null|none|#n/a|#\S+[!?]|-", re.IGNORECASE)
_PERIOD = re.compile(r"(19|20)\d\d\b.*")
_VALUE_PATTERNS = (
    re.compile(r"(19|20)\d\d"),
    re.compile(r"[-+$€£]?[\d,]*\.?\d+(e[-+]?\d+)?%?"),
    re.compile(r"\d\d?[ -][a-z]{3,9}[ -]\d+|[a-z]{3,9} \d\d?, \d{4}"),
    _VALUE,
    re.compile(r"true|false"),
    re.compile(r"\S+@\S+\.\w+|https?://\S+|[\da-f]{8}(-[\da-f]{4}){4}[\da-f]{8}"),
)
"""Patterns for kinds of values, in lower case. Years are separate, because a year often heads a column of numbers."""
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


class SheetRow(NamedTuple):
    number: int
    cells: Sequence[str]
    """The text of the cells. In a sheet they end at the last one that is filled."""
    values: Sequence[Any] = ()
    """The typed values of a sheet's cells. Empty for a CSV file."""

    @property
    def filled(self) -> dict[int, str]:
        return {at: text for at, cell in enumerate(self.cells) if (text := cell.strip())}


def find_header(file: str, rows: Sequence[SheetRow], options: Options) -> SheetRow | None:
    """The header row. For a file without a header, this is its first row."""
    rows = [row for row in rows if row.filled and row.number >= (options.header_line or 0)]
    if not rows or options.header_line or options.column_names:
        return next(iter(rows), None)
    at = _first_full(rows)
    above, row, below = rows[:at], rows[at], rows[at + 1 :]
    data = [text for text in row.filled.values() if _DATUM.fullmatch(text)]
    if not above:
        return row
    is_names = not data and _heads_values(row, below)
    # pandas and R leave the first cells blank, above the names of the rows.
    indexed = [r for r in above if min(r.filled) > min(row.filled) and max(r.filled) >= max(row.filled)]
    if indexed and not (is_names and len(indexed[-1].filled) < len(row.filled) - 1):
        return indexed[-1]
    is_apart = row.number - above[-1].number > (below[0].number - row.number if below else 1)
    is_line = not row.values and len(above[-1].cells) == 1 and len(row.cells) > 1 + bool(data)
    is_line &= len(above) > 1 or is_apart or bool(data)  # otherwise it may head one column of lists such as a;b
    has_periods = all(map(_PERIOD.fullmatch, data))
    if not indexed and (is_names or is_line or (is_apart and has_periods)):
        return row
    if len(above) == 1 and not (has_periods or is_apart):
        return above[0]
    raise DataError(
        f"{file}: the header may be line {above[-1].number}, with blank names, or line {row.number}, below a title. "
        "Set header to its line; nothing was loaded."
    )


def _first_full(rows: Sequence[SheetRow]) -> int:
    """The index of the first row that fills the table's width, if the rows above it are sparse like titles. Else 0."""
    widest_above = 0
    for at, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        width, filled, below = len(row.cells), list(row.filled.values()), rows[at + 1 :]
        fitting = sum(len(other.cells) <= width if row.values else len(other.cells) == width for other in below)
        under_titles = len(filled) > widest_above and widest_above <= max(2, len(filled) / 2) and bool(below)
        is_full = len(filled) > max(1, (width - min(row.filled)) / 2)
        # A caption such as "Exported: 2024-03-01" has a value, where a header has names.
        caption = len(filled) == 2 and _VALUE.fullmatch(filled[1]) and below and len(below[0].filled) > 2
        if len(filled) > 1 and _VALUE.fullmatch(filled[0]):
            break
        if under_titles and is_full and not caption and fitting * 2 >= len(below):
            return at
        widest_above = max(widest_above, len(filled))
    return 0


def _heads_values(row: SheetRow, below: Sequence[SheetRow]) -> bool:
    """Whether some column has a word in this row, and mostly numbers or dates below it."""
    columns = (_column(below, at) for at, name in row.filled.items() if not _DATUM.fullmatch(name))
    return any(sum(bool(_DATUM.fullmatch(text)) for text in texts) * 2 > len(texts) for texts in columns)


def _column(rows: Sequence[SheetRow], at: int) -> list[str]:
    return [text for row in rows if at < len(row.cells) and (text := row.cells[at].strip())]


def _pattern_of(text: str) -> re.Pattern[str] | None:
    return next((pattern for pattern in _VALUE_PATTERNS if pattern.fullmatch(text.lower())), None)


def _value_in(row: SheetRow, below: Sequence[SheetRow]) -> str | None:
    """A cell that suggests the row is data: a number or date in the first column, or a value like those below it."""
    names = list(row.filled.values())
    is_counted = all(map(_PERIOD.fullmatch, names)) or names == list(map(str, range(len(names))))
    if is_counted and 0 not in row.filled and all(_column([other], 0) for other in below):  # a pivot, with its index
        return None
    if _VALUE.fullmatch(names[0]):
        return names[0]
    patterns = {at: pattern for at, name in row.filled.items() if (pattern := _pattern_of(name))}
    found = {at: [*map(_pattern_of, _column(below, at))] for at in patterns}
    # Among amounts a few may look like years.
    least = {at: len(found[at]) / 2 if pattern is _VALUE_PATTERNS[0] else 0 for at, pattern in patterns.items()}
    alike = [row.filled[at] for at, pattern in patterns.items() if found[at].count(pattern) > least[at]]
    words = SheetRow(row.number, ["" if at in patterns else cell for at, cell in enumerate(row.cells)])
    return alike[0] if alike and not _heads_values(words, below) else None


class HeaderRow:
    def __init__(self, file: str, row: SheetRow, sample: Sequence[SheetRow], options: Options) -> None:
        self.file, self.cells = file, [cell.strip() for cell in options.column_names or row.cells]
        self.number = 0 if options.column_names else row.number
        """The header's line number, or 0 if the file has no header."""
        self._names: dict[int, str] = {}
        self.widen(0)
        if options.column_names or options.header_line:
            return
        if value := _value_in(row, [other for other in sample if other.number > row.number and other.filled]):
            value = MASK if options.columns.hidden else value
            raise DataError(
                f"{file} line {row.number} has {value!r}, which looks like a value and not a column's name. "
                "Set header to the header's line, or to a list of names if there is none; nothing was loaded."
            )
        if any(above.filled for above in sample if above.number < row.number):
            log.info("%s: the header is on line %s, and the lines above it are left out", file, row.number)

    def widen(self, width: int) -> None:
        self.cells += [""] * (width - len(self.cells))
        check_width(len(self.cells))

    def data_rows(
        self, records: Records, origins: pa.Array, texts: Sequence[pa.Array], *more: pa.Array
    ) -> list[pa.Array]:
        """Drop blank rows, repeats of the header and a closing row of totals.

        Returns what is left of ``origins``, ``more`` and ``texts``, in that order.
        """
        arrays, skip = [origins, *more, *texts], 1 + len(more)
        for expected in ([""] * len(texts), self.cells):
            if (unwanted := _rows_equal_to(expected, arrays[skip:])) is not None:
                arrays = [array.filter(pc.invert(unwanted)) for array in arrays]
        if len(arrays[0]) > 1:  # totals would turn the first column, of ids or dates, into text
            above, label = (cell or "" for cell in arrays[skip][-2:].to_pylist())
            if _TOTAL.fullmatch(label.strip()) and _VALUE.fullmatch(above.strip()):
                raw = ",".join(array[-1].as_py() or "" for array in arrays[skip:])
                records.add(Broken("is a row of totals", raw), arrays[0][-1].as_py())
                arrays = [array[:-1] for array in arrays]
        return arrays

    def named(self, texts: Sequence[pa.Array]) -> dict[int, str]:
        """The column names by index, without columns that have had neither a name nor a value so far."""
        places = {at for at, cell in enumerate(self.cells) if cell or _rows_with("", texts[at]).false_count}
        if not places <= self._names.keys():
            self._names = header_names(self.file, self.cells, places | self._names.keys())
        return self._names


def _rows_with(text: str, array: pa.Array) -> pa.Array:
    return pc.equal(pc.ascii_trim_whitespace(array), text).fill_null(not text)


def _rows_equal_to(cells: Sequence[str], arrays: Sequence[pa.Array]) -> pa.Array | None:
    if len(cells) == 1 and cells[0]:  # one word that equals the header may well be a value
        return None
    equal = pa.scalar(True)
    for cell, array in zip(cells, arrays, strict=True):
        if not (equal := pc.and_(equal, _rows_with(cell, array))).true_count:
            return None
    return equal
