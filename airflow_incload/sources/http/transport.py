"""Sends one request, within limits of time and size, and retries it where that may help.

The error messages of ``requests`` quote URLs and headers, which may hold credentials, so none is passed on.
"""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from http import HTTPStatus
from threading import Event, Thread
from typing import Any

import requests

from airflow_incload.core.errors import ConfigError, DataError, TransientError
from airflow_incload.core.run import Run, log
from airflow_incload.sources import json_limits
from airflow_incload.sources.cells import json_constant
from airflow_incload.sources.http import limits
from airflow_incload.sources.http.paths import MISSING
from airflow_incload.version import __version__

MOST_BYTES = 256 * 2**20
_TIMEOUTS_PER_PAGE = 10
"""The limit on a whole response. A server that sends a byte now and then would never reach the read timeout."""
_RETRIED = {202, 408, 425, *range(500, 600)} - {501, 505}
_JSON_START = re.compile(r"\s*[\[{]")
_LIMITED = re.compile(rb"(?i)rate.?limit|request.limit|too many requests|throttl")


@dataclass(repr=False)
class Response:
    url: str
    status_code: int
    headers: Mapping[str, str]
    content: bytes
    was_repeated: bool = False
    """The request was retried, and the server may have processed an earlier try whose response was lost."""

    @property
    def is_ok(self) -> bool:
        return self.status_code < 300

    @property
    def status(self) -> str:
        code = self.status_code
        return next((f"{code} {status.phrase}" for status in HTTPStatus if status == code), str(code))

    @cached_property
    def excess(self) -> str | None:
        """Which limit on JSON the content is over, if any."""
        text = self.content.decode(json.detect_encoding(self.content), "replace")
        return json_limits.excess(text) if _JSON_START.match(text) else None

    @cached_property
    def body(self) -> Any:
        """The parsed JSON, or ``MISSING`` if the content is not JSON or is over a limit."""
        if self.status_code == HTTPStatus.NO_CONTENT:
            return {}
        if self.excess:
            return MISSING
        try:
            return json.loads(self.content, parse_float=Decimal, parse_constant=json_constant)
        except (ValueError, ArithmeticError, RecursionError):
            return MISSING

    @property
    def has_result(self) -> bool:
        """Whether the request succeeded and gave JSON. A 202 without any means that the result is not ready."""
        return self.is_ok and self.body not in ({}, MISSING)

    @property
    def is_limited(self) -> bool:
        """Whether the request was refused by a rate limit. Some servers report that as 403 instead of 429."""
        if self.status_code != HTTPStatus.FORBIDDEN:
            return self.status_code == HTTPStatus.TOO_MANY_REQUESTS
        has_header = "Retry-After" in self.headers or limits.is_used_up(self.headers)
        return has_header or bool(_LIMITED.search(self.content[:2_000]))

    @property
    def asked_wait(self) -> float | None:
        asked = limits.retry_after(self.headers)
        if asked is None and (self.is_limited or limits.is_used_up(self.headers)):
            return limits.until_reset(self.headers)
        return asked


class FailedTryError(Exception):
    """A try failed in a way that a retry may fix. ``Transport.with_retries`` always catches this."""

    def __init__(self, trouble: str, response: Response | None = None, advice: str = "") -> None:
        self.trouble = trouble
        self.response = response
        self.advice = advice


class _NoRedirectSession(requests.Session):
    def get_redirect_target(self, resp: requests.Response) -> None:
        """Report no redirect. Otherwise ``requests`` reads a redirect's whole body, even if it does not follow it."""


@dataclass(repr=False)
class Transport:
    run: Run
    options: dict[str, Any]
    """For ``requests``: timeout, verify, cert and proxies."""
    trust_env: bool
    retries: int
    max_wait: float

    def session(self) -> requests.Session:
        session = _NoRedirectSession()
        session.trust_env = self.trust_env
        session.headers.update({"Accept": "application/json", "User-Agent": f"airflow-incload/{__version__}"})
        return session

    def with_retries(self, what: str, attempt: Callable[[], Response]) -> Response:
        was_repeated = False
        for tries in range(1, self.retries + 2):
            try:
                response = attempt()
            except FailedTryError as error:
                failure = error
            else:
                response.was_repeated = was_repeated
                return response
            was_only_limited = failure.response and failure.response.is_limited
            if not was_only_limited:
                was_repeated = True
            asked = failure.response.asked_wait if failure.response else None
            if asked and asked > self.max_wait:
                raise TransientError(
                    f"{what}: {failure.trouble} and asks for a wait of {asked:,.0f} s, which is over max_wait; "
                    "nothing was loaded."
                )
            if tries <= self.retries:
                pause = min(2 ** (tries - 1), 60) if asked is None else asked
                log.warning("%s: %s. Trying again in %.0f s.", what, failure.trouble, pause)
                self.run.sleep(pause)
        raise TransientError(
            f"{what}: {failure.trouble} on try {tries} of {tries}{failure.advice}; nothing was loaded."
        )

    def exchange(self, session: requests.Session, what: str, **request: Any) -> Response:
        """Send the request once, without following redirects."""
        try:
            response = self._interruptibly(lambda abandoned: self._download(session, what, request, abandoned))
        except requests.exceptions.SSLError as error:
            if "CERTIFICATE_VERIFY_FAILED" not in str(error):
                raise FailedTryError("TLS failed") from None
            raise ConfigError(
                f"{what}: the server's TLS certificate is not trusted, has expired or is for another host. For a "
                "private CA, set the connection's extra verify, or REQUESTS_CA_BUNDLE, to the CA's file."
            ) from None
        except (ValueError, requests.exceptions.InvalidSchema) as error:
            raise ConfigError(f"{what}: the URL or a header is not valid ({type(error).__name__}).") from None
        except (requests.RequestException, TimeoutError) as error:
            raise FailedTryError(f"the request failed ({type(error).__name__})") from None
        except OSError:
            raise ConfigError(
                f"{what}: a certificate file is missing. Check the paths in the connection's cert and verify."
            ) from None
        if response.is_limited:
            advice = ", because of its rate limit. Set rate_limit to send fewer requests"
            raise FailedTryError(f"the server answered {response.status}", response, advice)
        if response.status_code in _RETRIED and not response.has_result:
            raise FailedTryError(f"the server answered {response.status}", response)
        return response

    def _interruptibly(self, download: Callable[[Event], Response]) -> Response:
        """Download on a thread that can be abandoned, because a request that is waiting cannot be interrupted."""
        outcome: Future[Response] = Future()
        abandoned = Event()

        def work() -> None:
            try:
                outcome.set_result(download(abandoned))
            except Exception as error:
                outcome.set_exception(error)

        deadline = time.monotonic() + self.options["timeout"] * _TIMEOUTS_PER_PAGE
        self.run.check()
        Thread(target=work, name="incload-http", daemon=True).start()
        try:
            while not wait([outcome], 0.2).done:
                self.run.check()
                if time.monotonic() > deadline:
                    raise TimeoutError
        finally:
            abandoned.set()
        return outcome.result()

    def _download(self, session: requests.Session, what: str, request: dict[str, Any], abandoned: Event) -> Response:
        with session.request(**request, stream=True, allow_redirects=False, **self.options) as download:
            content = bytearray()
            for piece in download.iter_content(2**16):
                content += piece
                if abandoned.is_set():
                    raise TimeoutError
                if len(content) > MOST_BYTES:
                    raise DataError(f"{what} is over {MOST_BYTES // 2**20} MiB. Set a smaller page size in params.")
        return Response(request["url"], download.status_code, download.headers, bytes(content))
