"""Converts a sheet's cells to values. A number's format tells whether it is a date, or a code such as 007."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from airflow_incload.sources.cells import Digits, plain
from airflow_incload.sources.files.formats.workbook import (
    LONGEST_ROW,
    MOST_EXPANSION,
    Sheet,
    Workbook,
    text_of,
    too_large,
    unescaped,
)
from airflow_incload.sources.files.table.rows import Row

ALWAYS_ALLOWED_TEXT = 2**30
"""Many cells may share one string, so a sheet's text can be far longer than its XML."""
_MOST_COLUMNS = 16_384
_MOST_STYLES = 65_490
_LONGEST_FORMAT = 255
_EXACT_DIGITS = 15
_SHORTEST = re.compile(r"-?[1-9][0-9]*(?:\.[0-9]*[1-9])?")
_FIRST_REGULAR_DAY = 61
"""Excel takes 1900 for a leap year, so the days before this are counted differently."""
_DAY_ZERO = (date(1899, 12, 30), date(1899, 12, 31))


class SheetRow(NamedTuple):
    number: int
    values: dict[int, Any]
    """By the column's index, without empty cells."""
    size: int
    """The length of its text."""
    uncomputed: str | None
    """The first cell, such as B3, with a formula whose result was not saved."""

    def as_text(self) -> Row:
        cells = [str(self.values.get(at, "")) for at in range(max(self.values) + 1)]
        return Row(self.number, cells, self.number, is_broken=bool(self.uncomputed))


class SheetReader:
    def __init__(self, workbook: Workbook) -> None:
        self.workbook = workbook
        self._styles: dict[str | None, _Style] = {}
        self._of_format = cache(partial(_Style, from_1904=workbook.counts_from_1904))

    def rows(self, sheet: Sheet) -> Iterator[SheetRow]:
        """The rows that are not empty."""
        number = 0
        size = 0
        allowed = max(ALWAYS_ALLOWED_TEXT, MOST_EXPANSION * self.workbook.size)
        for element in self.workbook.rows(sheet):
            number = int(float(element.get("r") or number + 1))
            row = self._row(number, element)
            size += row.size
            if size > allowed:
                raise too_large(self.workbook.content, f"has text of over {MOST_EXPANSION} times its size")
            if row.values:
                yield row

    def _row(self, number: int, row: Element) -> SheetRow:
        """Read one row. Its loop runs for every cell, so the usual kinds of cell come first."""
        values: dict[int, Any] = {}
        at = -1
        size = 0
        uncomputed = None
        saved_tag = row.tag.removesuffix("row") + "v"
        styles = self._styles
        for cell in row:
            place = cell.get("r")
            kind = cell.get("t", "n")
            saved = cell.findtext(saved_tag)
            at = _index(place.rstrip("0123456789")) if place else at + 1
            if kind == "n" and saved:
                style = cell.get("s")
                values[at] = (styles.get(style) or self._style(style)).number(saved)
                continue
            if kind == "s" and saved:
                value = self.workbook.shared_strings[int(saved)]
            elif saved or kind in ("inlineStr", "str"):
                value = self._other_value(cell, kind, saved or "")
            elif len(cell) and (formula := cell.findtext("{*}f")) is not None:
                value = f"={formula}"
                uncomputed = uncomputed or place or f"{_letters(at)}{number}"
            else:
                continue
            if value != "":
                values[at] = value
            if type(value) is str:
                size += len(value)
                if size > LONGEST_ROW:
                    raise too_large(self.workbook.content, f"has a row or a text of over {LONGEST_ROW >> 20} MiB")
        if len(row) > _MOST_COLUMNS:
            raise ValueError(f"row {number} has over {_MOST_COLUMNS:,} cells")
        return SheetRow(number, values, size, uncomputed)

    def _other_value(self, cell: Element, kind: str, saved: str) -> Any:
        if kind == "b":
            return saved.strip() not in ("0", "false")
        if kind == "d":
            return self._style(cell.get("s")).iso_moment(saved)
        if kind == "inlineStr":
            return next((text_of(child) for child in cell if child.tag.endswith("}is")), saved)
        return unescaped(saved)

    def _style(self, index: str | None) -> _Style:
        formats = self.workbook.number_formats
        at = int(index or 0)
        # Some writers name styles that they do not define.
        style = self._of_format(formats[at] if 0 <= at < len(formats) else 0)
        if len(self._styles) < _MOST_STYLES:
            self._styles[index] = style
        return style


@lru_cache(_MOST_COLUMNS)
def _index(letters: str) -> int:
    from openpyxl.utils import column_index_from_string

    return column_index_from_string(letters.replace("$", "")) - 1


def _letters(index: int) -> str:
    from openpyxl.utils import get_column_letter

    return get_column_letter(index + 1)


class _Style:
    """A number format. Its ``number`` function converts the text of a numeric cell to the cell's value."""

    def __init__(self, number_format: str | int, from_1904: bool) -> None:
        from openpyxl.styles import numbers
        from openpyxl.utils import datetime as serials

        code = number_format if isinstance(number_format, str) else numbers.BUILTIN_FORMATS.get(number_format, "")
        self._code = code[:_LONGEST_FORMAT]
        self._serials = serials
        self._epoch = serials.MAC_EPOCH if from_1904 else serials.WINDOWS_EPOCH
        self._is_duration = numbers.is_timedelta_format(self._code)
        self._shows_time = "h" in self._code.lower()
        self.number: Callable[[str], Any] = _number
        if numbers.is_date_format(self._code):
            self.number = self._serial_moment if self._shows_time else lru_cache(4096)(self._serial_moment)
        elif re.fullmatch("00+", self._code):
            self.number = self._with_zeros

    def _with_zeros(self, text: str) -> str:
        number = _number(text)
        return f"{int(number):0{len(self._code)}}" if number.lstrip("-").isdigit() else number

    def _serial_moment(self, text: str) -> Any:
        serial = float(text)
        try:
            if self._shows_time and serial >= _FIRST_REGULAR_DAY and not self._is_duration:
                days, fraction = divmod(serial, 1)
                return self._epoch + timedelta(days=days, milliseconds=round(fraction * 86_400 * 1000))
            return self._shown(self._serials.from_excel(serial, self._epoch, timedelta=self._is_duration))
        except (OverflowError, ValueError):
            return "#VALUE!"

    def iso_moment(self, text: str) -> Any:
        """Parse an ISO 8601 cell of a Strict Open XML file, and round it to the milliseconds that a sheet keeps."""
        if text.startswith("P"):
            return plain(self._serials.from_ISO8601(text))
        is_time = "-" not in text[:5]
        with_date = f"{_DAY_ZERO[0]}T{text.lstrip('T')}" if is_time else text
        exact = datetime.fromisoformat(with_date).replace(tzinfo=None)
        moment = exact.replace(microsecond=0) + timedelta(milliseconds=round(exact.microsecond / 1000))
        if moment.date() in _DAY_ZERO:
            return moment.time()
        return self._shown(moment) if ":" in text else moment.date()

    def _shown(self, moment: Any) -> Any:
        if isinstance(moment, datetime) and not self._shows_time and moment.time() == time():
            return moment.date()
        return plain(moment)


def _number(text: str) -> Digits:
    """Excel writes 17 digits, of which the last may be noise. This is the shortest text of the same float."""
    if len(text) <= _EXACT_DIGITS and _SHORTEST.fullmatch(text):
        return Digits(text)
    if "." not in text and "e" not in text and "E" not in text:
        return Digits(int(text))
    number = float(text)
    return Digits(int(number) if number.is_integer() and abs(number) < 1e16 else number)
