"""Numbers, sizes and times as people read them."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import Any

from airflow_incload.core.cursor import now
from airflow_incload.core.stored import in_utc

_UNITS = (("d", 86_400, 2), ("h", 3600, 2), ("min", 60, 1))


def span(length: timedelta) -> str:
    seconds = max(0, int(length.total_seconds()))
    for unit, unit_seconds, least in _UNITS:
        if seconds >= unit_seconds * least:
            return f"{seconds // unit_seconds:,} {unit}"
    return f"{seconds} s"


def ago(moment: datetime) -> str:
    return f"{span(now() - moment)} ago"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds:.2f} s"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return span(timedelta(seconds=seconds))


def number(count: int) -> str:
    return f"{count:,}"


def size(count: int) -> str:
    for unit, unit_bytes in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= unit_bytes:
            return f"{count / unit_bytes:,.1f} {unit}"
    return counted(count, "byte")


def counted(count: int, noun: str, plural: str | None = None) -> str:
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


def utc(moment: datetime) -> str:
    return f"{in_utc(moment):%Y-%m-%d %H:%M:%S} UTC"


def exact(value: Any) -> str:
    """A watermark in a form that can be typed back in."""
    return str(value).replace("+00:00", "Z") if isinstance(value, datetime) else str(value)


def rows_from(cursor: str | None, watermark: Any) -> str:
    return "every row" if watermark is None else f"the rows whose {cursor or 'cursor'} is {exact(watermark)} or later"
