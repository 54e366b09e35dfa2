"""Numbers, sizes and times as people read them."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import Any

from airflow_incload.core.cursor import now
from airflow_incload.core.stored import in_utc

_UNITS = (("d", 86_400, 2), ("h", 3600, 2), ("min", 60, 1))


def span(length: timedelta) -> str:
    seconds = max(0, int(length.total_seconds()))
    return next(
        (f"{seconds // size:,} {unit}" for unit, size, least in _UNITS if seconds >= size * least), f"{seconds} s"
    )


def ago(moment: datetime) -> str:
    return f"{span(now() - moment)} ago"


def duration(seconds: float) -> str:
    return f"{seconds:.{1 if seconds >= 1 else 2}f} s" if seconds < 120 else span(timedelta(seconds=seconds))


def number(count: int) -> str:
    return f"{count:,}"


def size(count: int) -> str:
    units = (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3))
    return next((f"{count / each:,.1f} {unit}" for unit, each in units if count >= each), counted(count, "byte"))


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def utc(moment: datetime) -> str:
    return f"{in_utc(moment):%Y-%m-%d %H:%M:%S} UTC"


def exact(value: Any) -> str:
    """A watermark in a form that can be typed back in."""
    return str(value).replace("+00:00", "Z") if isinstance(value, datetime) else str(value)


def rows_from(cursor: str | None, watermark: Any) -> str:
    return "every row" if watermark is None else f"the rows whose {cursor or 'cursor'} is {exact(watermark)} or later"
