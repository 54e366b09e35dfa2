"""Parses dates and times in the formats that files use, such as ``25.03.2024`` and ``3/25/24 3:30 PM``."""

from __future__ import annotations

import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache, partial
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.cursor import now
from airflow_incload.core.schema import TIMESTAMP, ColumnType, Kind
from airflow_incload.core.values import each, misfits
from airflow_incload.sources.inference.rules import Conventions

_ISO_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
ISO = rf"^{_ISO_DATE}([T ]([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{{1,6}})?(Z|[+-]\d\d(:?\d\d)?)?)?$"
_ZONED = r":\d\d(\.\d+)?(Z|[+-]\d\d(:?\d\d)?)$"

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:end]: number for number, name in enumerate(_MONTHS.split(), 1) for end in (3, 4, None)}
_YEAR = r"(?P<year>\d{4}|\d\d)"
_DAY = r"(?P<day>\d\d?)(st|nd|rd|th)?"
_DATES = [
    re.compile(rf"((mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?{pattern}")
    for pattern in (
        r"(?P<year>\d{4})(?P<gap>[-/.])(?P<month>\d\d?)(?P=gap)(?P<day>\d\d?)",
        rf"(?P<one>\d\d?)(?P<gap>/)(?P<other>\d\d?)/{_YEAR}",
        r"(?P<one>\d\d?)(?P<gap>[-.])(?P<other>\d\d?)(?P=gap)(?P<year>\d{4})",
        r"(?P<one>\d\d)(?P<gap>\.)(?P<other>\d\d)\.(?P<year>\d\d)",
        rf"{_DAY}\.?[- /](?P<month>[a-z]+)[.,]?[- /]{_YEAR}",
        rf"(?P<month>[a-z]+)\.? {_DAY},? {_YEAR}",
        r"(?P<month>[a-z]+)-(?P<day>\d\d?)-(?P<year>\d{4})",
        r"(?P<year>\d{4})-(?P<month>[a-z]+)-(?P<day>\d\d?)",
        r"(?P<day>\d\d)(?P<month>[a-z]{3})(?P<year>\d{4})",
    )
]
_YEAR_FIRST = re.compile(r"(?P<year>\d\d)(?P<gap>[-/.])(?P<month>\d\d?)(?P=gap)(?P<day>\d\d?)")
_YEAR_LAST = r"^(?P<first>\d\d?)(?P<gap>[-/.])(?P<middle>\d\d?)[-/.](?P<last>\d+)"
_CLOCK = re.compile(
    r"(?:t|,?\s+)(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d)(?:[.,](?P<fraction>\d{1,9}))?)?"
    r"\s?(?P<half>[ap]m)?\s?(?:(?P<utc>z|utc|gmt)|(?P<offset>[+-]\d\d(?::?\d\d)?))?$"
)

DAY_FIRST = "day first"
MONTH_FIRST = "month first"
PLAIN = {DAY_FIRST: ISO, MONTH_FIRST: ISO}
_EARLIEST_YEAR = 1969  # the same default as strptime


def normalise(values: pa.Array, order: str, options: Conventions) -> pa.Array:
    """ISO 8601 text, and NULL for text that is not a date.

    The 30th of February is let through for the load to reject, so that it does not turn its column into text.
    """
    distinct = values.dictionary_encode()
    earliest = options.earliest_year or _EARLIEST_YEAR
    parse_date = partial(_date, order=order, earliest=earliest, year_first=bool(options.year_first))
    plain = each(distinct.dictionary, lambda text: _moment(text.lower(), parse_date), pa.string())
    return plain.take(distinct.indices)


class ShortYears:
    """Detects a column of dates such as 24/03/15, whose years may come first.

    The year is presumed to come last if the dates are written with points, or if the column was loaded before. Such a
    column is ambiguous only if its last number has more distinct values than its first.
    """

    def __init__(self, is_new_column: bool) -> None:
        self.comes_last = False
        """Whether a value proves that the year comes last."""
        self._presumes_last = not is_new_column
        self._firsts: set[str] = set()
        self._lasts: set[str] = set()

    def see(self, values: pa.Array, plain: pa.Array) -> int:
        """Returns the index of the first value that may have its year first, or -1. ``plain`` has them normalised."""
        if self.comes_last:
            return -1
        parts = pc.extract_regex(pc.if_else(plain.is_valid(), values, None), _YEAR_LAST)
        first, gap, middle, last = (set(field.drop_null().unique().to_pylist()) for field in parts.flatten())
        next_year = (now().year + 1) % 100
        self.comes_last = (
            any(len(year) < 2 or next_year < int(year) for year in first)
            or any(int(month) > 12 for month in middle)
            or any(len(day) > 2 or not 1 <= int(day) <= 31 for day in last)
        )
        self._presumes_last |= "." in gap
        self._firsts |= first
        self._lasts |= last
        return int(pc.index(parts.is_valid(), True).as_py())

    @property
    def may_come_first(self) -> bool:
        if self.comes_last or not self._firsts:
            return False
        return len(self._lasts) > len(self._firsts) or not self._presumes_last


def doubtful_year(values: pa.Array, plain: pa.Array) -> int:
    """The index of the first two-digit year that was read as later than next year, or -1."""
    years = pc.utf8_slice_codeunits(plain, 0, 4)
    late = pc.indices_nonzero(pc.greater(years, str(now().year + 1)))
    rows = zip(late.to_pylist(), years.take(late).to_pylist(), values.take(late).to_pylist(), strict=True)
    return next((row for row, year, value in rows if year not in value), -1)


def beyond_shapes(values: pa.Array, shapes: pa.Array) -> pa.Array:
    """The values that need a full check: all if any is out of range, such as a 13th month, and otherwise none."""
    try:
        values.cast(pa.timestamp("us", "UTC" if pc.match_substring_regex(shapes, _ZONED).true_count else None))
    except misfits():
        return values
    return values[:0]


def are_iso(text: pa.Array) -> bool:
    if pc.match_substring_regex(text, ISO).false_count:
        return False
    try:
        return bool(pc.min(pc.utf8_slice_codeunits(text, 0, 10).cast(pa.date32())).as_py())
    except misfits():  # the 30th of February, or the year 0
        return False


def _moment(text: str, parse_date: Callable[[str], str | None]) -> str | None:
    if ":" not in text:
        return parse_date(text)
    clock = _CLOCK.search(text)
    if not clock:
        return None
    date = parse_date(text[: clock.start()])
    if not date:
        return None
    hour = int(clock["hour"])
    if hour > (12 if clock["half"] else 23):
        return None
    if clock["half"]:
        hour %= 12
    if clock["half"] == "pm":
        hour += 12
    fraction = f".{clock['fraction'] or ''}".rstrip("0").rstrip(".")
    zone = "Z" if clock["utc"] else clock["offset"] or ""
    return f"{date} {hour:02}:{clock['minute']}:{clock['second'] or '00'}{fraction}{zone}"


def _match_date(text: str, year_first: bool) -> re.Match[str] | None:
    patterns = [_YEAR_FIRST, *_DATES] if year_first else _DATES
    for pattern in patterns:
        if match := pattern.fullmatch(text):
            return match
    return None


@lru_cache(8192)
def _date(text: str, order: str, earliest: int, year_first: bool) -> str | None:
    match = _match_date(text, year_first)
    if not match:
        return None
    parts = match.groupdict()
    if "one" in parts:
        day_first = order == DAY_FIRST or parts["gap"] == "."  # nobody writes the month first with points
        parts["day"] = parts["one"] if day_first else parts["other"]
        parts["month"] = parts["other"] if day_first else parts["one"]
    year = int(parts["year"])
    day = int(parts["day"])
    month = int(parts["month"]) if parts["month"].isdigit() else _MONTH_NUMBERS.get(parts["month"], 0)
    if len(parts["year"]) == 2:
        year = earliest + (year - earliest) % 100
    return f"{year:04}-{month:02}-{day:02}" if 1 <= month <= 12 and 1 <= day <= 31 else None


def measure(moments: pa.Array) -> set[ColumnType]:
    """The types of these ISO times. There are two if only some of the times have a zone."""
    if (longest := pc.max(pc.binary_length(moments)).as_py()) is None:
        return set()
    if longest <= len("2024-03-01 10:00:00"):
        return {ColumnType(Kind.DATE) if longest == len("2024-03-01") else TIMESTAMP}
    zoned = pc.match_substring_regex(moments, _ZONED)
    finer = longest > len("2024-03-01 10:00:00.123456") and pc.match_substring_regex(moments, r"\.\d{7}").true_count
    counts = {Kind.TIMESTAMPTZ: zoned.true_count, Kind.TIMESTAMP: zoned.false_count}
    return {ColumnType(kind, scale=9 if finer else 6) for kind, count in counts.items() if count}


def without_padding(moments: pa.Array) -> pa.Array:
    """Drop nanosecond digits that are all zero, which a column of microseconds would refuse."""
    return pc.replace_substring_regex(moments, r"(:\d\d\.\d{6})000\b", r"\1")


def in_zone(moments: pa.Array, name: str) -> pa.Array:
    """Add the zone's offset to times without one. In the hour that repeats in autumn, the earlier time is taken."""
    is_moment = pc.match_substring_regex(moments, f"^{_ISO_DATE}")
    has_zone = pc.match_substring_regex(moments, _ZONED)
    local = pc.and_(is_moment, pc.invert(has_zone)).fill_null(False)
    zone = ZoneInfo(name)

    def with_offset(text: str) -> str:
        try:
            offset = datetime.fromisoformat(text).replace(tzinfo=zone).strftime("%z")
        except ValueError:
            return text
        midnight = "" if ":" in text else " 00:00:00"
        return f"{text}{midnight}{offset}"

    return pc.replace_with_mask(moments, local, each(moments.filter(local), with_offset, pa.string()))
