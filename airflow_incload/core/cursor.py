"""Cursor values: parsing what people type, and working out where a read starts and ends."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from airflow_incload.core.errors import ConfigError
from airflow_incload.core.schema import MOMENTS, NUMBERS, Kind
from airflow_incload.core.stored import Value, in_utc

DEFAULT_LOOKBACK = timedelta(minutes=1)
CURSOR_KINDS = MOMENTS | NUMBERS | {Kind.TEXT, Kind.UUID}
Lookback = timedelta | int | float | str

_SECONDS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86_400),
    **dict.fromkeys(["w", "week", "weeks"], 7 * 86_400),
    **dict.fromkeys(["mo", "month", "months"], 31 * 86_400),  # the longest, so that retention never keeps too little
    **dict.fromkeys(["y", "yr", "yrs", "year", "years"], 365 * 86_400),
}
_LONGEST_SECONDS = 1000 * _SECONDS["years"]


def parse_duration(value: object, what: str, ambiguous: Collection[str] = ("M",)) -> timedelta:
    """A timedelta, or text such as ``90s``, ``10 minutes`` or ``365d``. A bare number has no unit.

    :param ambiguous: Units that are refused, because they could mean minutes or months.
    """
    if isinstance(value, timedelta) and value >= timedelta(0):
        return value
    if str(value).strip() == "0":
        return timedelta(0)
    if match := re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*([A-Za-z]+)\s*", str(value)):
        number, unit = match.groups()
        if unit in ambiguous:
            raise ConfigError(
                f"{what} is {value!r}, which could be minutes or months. Write '{number} minutes' or '{number} months'."
            )
        if unit.lower() in _SECONDS:
            seconds = float(number) * _SECONDS[unit.lower()]
            if seconds <= _LONGEST_SECONDS:
                return timedelta(seconds=seconds)
    raise ConfigError(f"{what} is {value!r}, which is not a duration such as '90s', '12 hours', '365d' or '6 months'.")


def parse_interval(value: object, what: str, default: timedelta) -> timedelta | None:
    """A duration, or a word that turns something on or off. None means off; on and unset give the default."""
    word = str(value).strip().lower()
    if word in ("false", "off", "no"):
        return None
    if value is None or word in ("true", "on", "yes"):
        return default
    return parse_duration(value, what)


def parse_zone(name: str | None, what: str = "cursor_timezone") -> ZoneInfo:
    try:
        return ZoneInfo(name or "UTC")
    except (ZoneInfoNotFoundError, ValueError, IsADirectoryError):
        raise ConfigError(f"{what} is {name!r}, which is not a time zone such as 'Europe/Paris'.") from None


@dataclass(frozen=True)
class Window:
    """The cursor range of a backfill: from ``start`` up to but not including ``end``."""

    start: Value = None
    end: Value = None

    def __post_init__(self) -> None:
        if self.start is None and self.end is None:
            raise ConfigError("A backfill needs a start, an end or both.")


def backfill_label(cursor: str, start: object, end: object) -> str:
    """A backfill's range as the log shows it."""
    sides = []
    if start is not None:
        sides.append(f"{cursor} >= {start}")
    if end is not None:
        sides.append(f"{cursor} < {end}")
    return f"backfill of {' and '.join(sides)}"


@dataclass(frozen=True)
class Cursor:
    name: str
    kind: Kind
    lookback: Lookback | None = None
    timezone: str | None = None
    """The zone of a column that stores local time. UTC when not given."""

    def __post_init__(self) -> None:
        if self.kind not in CURSOR_KINDS:
            raise ConfigError(
                f"The cursor {self.name} is of type {self.kind}. "
                "Choose a timestamp, date, integer, decimal or text column."
            )

    def parse(self, value: Any, what: str) -> Any:
        """Convert a typed or saved value to this cursor's type. ``what`` names the value in an error."""
        if value is None:
            return None
        try:
            if self.kind in MOMENTS:
                return self._moment(value)
            if self.kind is Kind.FLOAT:
                return float(value)
            if self.kind in NUMBERS:
                number = Decimal(str(value))
                return int(number) if self.kind is Kind.INTEGER and number == int(number) else number
        except (ValueError, ArithmeticError):
            example = "'2026-03-01 10:00:00'" if self.kind in MOMENTS else "1000"
            raise ConfigError(
                f"{what} is {str(value)!r}, but the cursor {self.name} is of type {self.kind}. "
                f"Give a value such as {example}."
            ) from None
        return str(value)

    def bounds(self, window: Window) -> tuple[Any, Any]:
        start = self.parse(window.start, "The backfill's start")
        end = self.parse(window.end, "The backfill's end")
        if start is not None and end is not None and start >= end:
            raise ConfigError(f"The backfill's range of {self.name} is empty: from {start} up to {end}.")
        return start, end

    def span(self, value: Any) -> tuple[Any, Any]:
        """The range that one partition value covers. A date covers its whole day. For a number, the end is None."""
        start = self.parse(value, "The partition's value")
        if self.kind not in MOMENTS:
            return start, None
        whole_day = self.kind is Kind.DATE or len(str(value).strip()) <= len("2026-03-01")
        return start, start + (timedelta(days=1) if whole_day else datetime.resolution)

    def ceiling(self, now: datetime) -> Any:
        """The limit that the watermark stays below, so that a row dated in the future cannot make loads skip rows."""
        if self.kind not in MOMENTS:
            return None
        return self._moment(now) + (timedelta(days=1) if self.kind is Kind.DATE else datetime.resolution)

    def reread_from(self, watermark: Any, floor: Any = None) -> Any:
        """Where a read starts, inclusive: the watermark less the lookback, but not below ``floor``."""
        if watermark is None:
            return floor
        start = self._step_back(watermark)
        if floor is not None and start != watermark and start < floor <= watermark:
            return floor
        return start

    def _step_back(self, watermark: Any) -> Any:
        if self.kind not in MOMENTS:
            if not self.lookback:
                return watermark
            if self.kind not in NUMBERS or isinstance(self.lookback, timedelta):
                raise ConfigError(
                    f"lookback={self.lookback} does not suit the {self.kind} cursor {self.name}. "
                    f"{'Give a number.' if self.kind in NUMBERS else 'Remove it.'}"
                )
            return watermark - abs(self.parse(self.lookback, "lookback"))
        lookback = DEFAULT_LOOKBACK if self.lookback is None else parse_duration(self.lookback, "lookback")
        moment = watermark if isinstance(watermark, datetime) else datetime.combine(watermark, time())
        try:
            return self._moment(moment - lookback - self._clock_change(moment, lookback))
        except OverflowError:
            return watermark

    def _clock_change(self, moment: datetime, lookback: timedelta) -> timedelta:
        """How far local clocks jump around ``moment``. Local times repeat or skip by as much."""
        if self.kind is not Kind.TIMESTAMP:
            return timedelta(0)
        zone = parse_zone(self.timezone)
        margin = timedelta(hours=2)
        before = zone.utcoffset(moment - lookback - margin)
        after = zone.utcoffset(moment + margin)
        return abs((after or timedelta(0)) - (before or timedelta(0)))

    def _moment(self, value: Any) -> date:
        if not isinstance(value, datetime):
            value = datetime.fromisoformat(str(value).strip().removesuffix(" UTC"))
        zone = parse_zone(self.timezone)
        if self.kind is Kind.TIMESTAMPTZ:
            return in_utc(value if value.tzinfo else value.replace(tzinfo=zone))
        local: datetime = in_utc(value).astimezone(zone) if value.tzinfo else value
        return local.date() if self.kind is Kind.DATE else datetime.combine(local.date(), local.time())


def now() -> datetime:
    return datetime.now(UTC)
