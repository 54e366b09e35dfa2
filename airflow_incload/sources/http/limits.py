"""Rate limits: the source's ``rate_limit``, and the limits that the server states in its headers."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime

from airflow_incload.core.cursor import now
from airflow_incload.core.run import Run, log
from airflow_incload.core.stored import in_utc

_NUMBER = r"\d{1,18}(?:\.\d+)?"
_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3_600}
_SPELT_OUT = {"r": "remaining", "t": "reset"}
_EPOCH = 10**9
"""A number this large is a Unix time, and not a number of seconds to wait."""


class RateLimiter:
    def __init__(self, run: Run, per_second: float | None, max_wait: float) -> None:
        self.run = run
        self.max_wait = max_wait
        self._interval = 1 / per_second if per_second else 0
        self._next_at = 0.0
        self._reset = 0.0

    def wait(self, what: str) -> None:
        """Sleep until the next request may be sent."""
        if (pause := self._reset - time.monotonic()) > 0:
            log.info("%s: the API's rate limit is used up. Waiting %.0f s for its reset.", what, pause)
            self.run.sleep(pause)
        if (pause := self._next_at - time.monotonic()) > 0:
            self.run.sleep(pause)
        self._next_at = time.monotonic() + self._interval
        self._reset = 0

    def note(self, headers: Mapping[str, str]) -> None:
        """If a successful response says that no requests remain, make the next request wait for the reset."""
        if not is_used_up(headers):
            return
        pause = until_reset(headers) or 0
        if 0 < pause <= self.max_wait:
            self._reset = time.monotonic() + pause


def server_time(headers: Mapping[str, str]) -> datetime | None:
    return _moment(headers.get("Date", ""))


def retry_after(headers: Mapping[str, str]) -> float | None:
    return _wait(headers.get("Retry-After", ""), headers)


def is_used_up(headers: Mapping[str, str]) -> bool:
    return any(remaining == 0 for remaining, _ in _windows(headers))


def until_reset(headers: Mapping[str, str]) -> float | None:
    """Seconds until every limit that may be used up is reset."""
    waits = (_wait(reset, headers) for remaining, reset in _windows(headers) if not remaining)
    return max((wait for wait in waits if wait is not None), default=None)


def _windows(headers: Mapping[str, str]) -> Iterator[tuple[float | None, str]]:
    """The remaining requests and the reset of each limit. A server may have several, such as per minute and per day."""
    windows: dict[str, dict[str, str]] = {}
    for name, value in headers.items():
        if match := re.fullmatch(r"(.*rate-?limit.*)-(remaining|reset)(?:-after|-at)?(.*)", name.lower()):
            prefix, what, suffix = match.groups()
            is_wait_in_ms = suffix == "-ms" and re.fullmatch(r"\d{1,9}", value)
            window = windows.setdefault(prefix + suffix, {})
            window[what] = f"{value}ms" if is_wait_in_ms else value
    for number, policy in enumerate(re.split(r',\s*(?=")', headers.get("RateLimit", ""))):  # the IETF's drafts
        pairs = re.findall(r"\b(remaining|reset|r|t)=(\d+)", policy)
        windows[str(number)] = {_SPELT_OUT.get(name, name): value for name, value in pairs}
    for window in windows.values():
        remaining = re.fullmatch(_NUMBER, window.get("remaining", "").strip())
        yield float(remaining[0]) if remaining else None, window.get("reset", "")


def _wait(text: str, headers: Mapping[str, str]) -> float | None:
    """The seconds to wait, from a number of seconds, a duration such as 1m30s, or a point in time.

    A point in time is compared with the server's clock, because the worker's clock may differ.
    """
    text = text.strip()
    present = (server_time(headers) or now()).timestamp()
    if re.fullmatch(_NUMBER, text):
        number = float(text)
        if number < _EPOCH:
            return number
        unix_seconds = number / 1000 if number >= _EPOCH * 1000 else number
        return max(1, unix_seconds - present)
    if re.fullmatch(rf"({_NUMBER}(ms|s|m|h))+", text):
        return sum(float(number) * _SECONDS_IN[unit] for number, unit in re.findall(rf"({_NUMBER})(ms|s|m|h)", text))
    moment = _moment(text)
    return max(1, moment.timestamp() - present) if moment else None


def _moment(text: str) -> datetime | None:
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        with suppress(ValueError, OverflowError):
            return in_utc(parse(text))
    return None
