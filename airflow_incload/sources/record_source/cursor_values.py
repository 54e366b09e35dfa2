"""Infers whether a cursor holds times, numbers or text, and parses its values."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import islice
from typing import Any

from airflow_incload.core.cursor import DEFAULT_LOOKBACK, Cursor, now, parse_duration
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.schema import NUMBERS, Kind
from airflow_incload.sources.record_source.source import RecordSource

_ISO = re.compile(r"\d{4}-\d\d-\d\d(?P<clock>[T ].+)?")
_NUMERAL = re.compile(r"-?(0|[1-9]\d{0,75})(?P<fraction>\.\d+)?")
_OTHER_TIME = re.compile(r"^\d{1,4}[/.-](\d\d?|[A-Za-z]{3})[/.-]\d{1,4}\b|\b\d\d?:\d\d\b|^[A-Za-z]+ \d\d?, \d{4}")
_TICKS = {"s": 1, "ms": 10**3, "us": 10**6}
_EARLIEST = 10**9
"""September 2001, in Unix seconds. A smaller number is not taken for a time unless ``cursor_unit`` says so."""
_KINDS = {int: Kind.INTEGER, Decimal: Kind.DECIMAL, float: Kind.FLOAT, date: Kind.DATE}


def parse_text(value: Any, form: str | None) -> Any:
    """Parse text as a time or a number. Any other value is returned unchanged."""
    if not isinstance(value, str):
        return value
    if form:
        with suppress(ValueError):
            return datetime.strptime(value, form)
    if match := _ISO.fullmatch(value.strip()):
        with suppress(ValueError):
            return (datetime if match["clock"] else date).fromisoformat(match[0].removesuffix(" UTC"))
    if match := _NUMERAL.fullmatch(value):
        return Decimal(value) if match["fraction"] else int(value)
    return value


def just_below(value: Any) -> Any:
    """A slightly lower time or number, in a step that any API can take. None if there is none, as for text."""
    if isinstance(value, date):
        with suppress(OverflowError):
            return value - (timedelta(seconds=1) if isinstance(value, datetime) else timedelta(days=1))
        return None
    if isinstance(value, str) or 0 <= value < 1:  # an API may refuse a negative number
        return None
    return value - 1


def kind_of(value: Any) -> Kind:
    if isinstance(value, datetime):
        return Kind.TIMESTAMPTZ if value.tzinfo else Kind.TIMESTAMP
    return _KINDS.get(type(value), Kind.TEXT)


def kind_of_texts(source: RecordSource, texts: Iterable[str], before: Kind | None) -> Kind:
    """The widest kind that the texts parse as.

    :param before: The kind of the saved watermark. A stray value of an unrelated kind does not change it.
    """
    kinds = {before} if before else set()
    for text in texts:
        kind = kind_of(parse_text(text, source.cursor_format))
        kinds.add(kind)
        if kind is Kind.TEXT and _OTHER_TIME.search(text) and not text.startswith("0000-"):
            raise ConfigError(
                f"The cursor {source.cursor} holds {text[:60]!r}, a time that would sort wrongly as text. "
                "Set cursor_format, such as '%d/%m/%Y %H:%M:%S'."
            )
    times = [Kind.TIMESTAMPTZ, Kind.TIMESTAMP, Kind.DATE]
    numbers = [Kind.DECIMAL, Kind.FLOAT, Kind.INTEGER]
    for family in (times, [Kind.TEXT], numbers):
        if before is not None and before not in family:
            continue
        for kind in family:
            if kind in kinds:
                return kind
    return Kind.TEXT


class CursorValues:
    """Parses a cursor's values. Numbers that are Unix times get the lookback and the ceiling of other times."""

    def __init__(self, source: RecordSource, name: str, kind: Kind, samples: Iterable[Any]) -> None:
        self.form = source.cursor_format
        self.ticks = None
        self.cursor = Cursor(name, kind, source.lookback, source.cursor_timezone)
        if kind in NUMBERS:
            numbers = filter(None, map(self.of, islice(samples, 10_000)))
            self.ticks = _TICKS.get(source.cursor_unit) if source.cursor_unit else _ticks_per_second(numbers)
        if self.ticks:
            self.cursor = Cursor(name, kind, self._in_ticks(source.lookback, self.ticks))

    @staticmethod
    def _in_ticks(lookback: Any, ticks: int) -> Any:
        if not isinstance(parse_text(lookback, None), str | timedelta | None):
            return lookback
        duration = DEFAULT_LOOKBACK if lookback is None else parse_duration(lookback, "lookback")
        return math.ceil(duration.total_seconds() * ticks)

    def ceiling(self, moment: datetime) -> Any:
        return self._to_ticks(moment) + 1 if self.ticks else self.cursor.ceiling(moment)

    def _to_ticks(self, moment: datetime) -> int:
        return math.floor(moment.timestamp() * (self.ticks or 1))

    def parse(self, value: Any, what: str) -> Any:
        """Parse a value as the cursor's kind, or raise. A cursor of Unix times also accepts a date or a timestamp."""
        if self.cursor.kind is Kind.TEXT:
            return self.cursor.parse(value, what)
        value = parse_text(value, self.form)
        if self.ticks and isinstance(value, date):
            value = self._to_ticks(Cursor(self.cursor.name, Kind.TIMESTAMPTZ).parse(value, what))
        return self.cursor.parse(value, what)

    def of(self, value: Any) -> Any:
        """A record's cursor value, or None if it is unusable: NULL, NaN, or text such as a zero date."""
        try:
            cursor_value = self.parse(value, "")
        except ConfigError:
            return None
        if isinstance(cursor_value, float | Decimal) and not math.isfinite(cursor_value):
            return None
        return cursor_value


def _ticks_per_second(numbers: Iterable[Any]) -> int | None:
    latest = (now() + timedelta(days=1)).timestamp()
    for number in numbers:
        for ticks in _TICKS.values():
            if _EARLIEST * ticks <= number <= latest * ticks:
                return ticks
    return None
