"""Sends one request, within limits of time and size, and tries again where that may help.

The messages of ``requests`` quote URLs and headers, which may hold credentials, so none is passed on.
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
from airflow_incload.sources.cells import json_constant
from airflow_incload.sources.http import limits
from airflow_incload.sources.http.paths import MISSING
from airflow_incload.version import __version__

MOST_BYTES = 256 * 2**20
_TIMEOUTS_PER_PAGE = 10
"""A server that sends a byte now and then is never silent for long enough to time out."""
_RETRIED = {202, 408, 425, *range(500, 600)} - {501, 505}
_LIMITED = re.compile(rb"(?i)rate.?limit|request.limit|too many requests|throttl")


@dataclass(repr=False)
class Answer:
    url: str
    status_code: int
    headers: Mapping[str, str]
    content: bytes
    was_repeated: bool = False
    """The server may have answered the request before, and that answer was lost."""

    @property
    def is_ok(self) -> bool:
        return self.status_code < 300

    @property
    def status(self) -> str:
        code = self.status_code
        return next((f"{code} {status.phrase}" for status in HTTPStatus if status == code), str(code))

    @cached_property
    def body(self) -> Any:
        """``MISSING`` if it is not JSON."""
        if self.status_code == HTTPStatus.NO_CONTENT:
            return {}
        try:
            return json.loads(self.content, parse_float=Decimal, parse_constant=json_constant)
        except (ValueError, ArithmeticError, RecursionError):
            return MISSING

    @property
    def is_limited(self) -> bool:
        """Whether a rate limit turned the request away. Some servers say so with 403."""
        if self.status_code != HTTPStatus.FORBIDDEN:
            return self.status_code == HTTPStatus.TOO_MANY_REQUESTS
        is_told = "Retry-After" in self.headers or limits.is_used_up(self.headers)
        return is_told or bool(_LIMITED.search(self.content[:2_000]))

    @property
    def asked_wait(self) -> float | None:
        asked = limits.retry_after(self.headers)
        if asked is None and (self.is_limited or limits.is_used_up(self.headers)):
            return limits.until_reset(self.headers)
        return asked


class FailedTryError(Exception):
    """One try failed, and another may not. It never leaves ``Transport.with_retries``."""

    def __init__(self, trouble: str, answer: Answer | None = None, advice: str = "") -> None:
        self.trouble, self.answer, self.advice = trouble, answer, advice


class _Session(requests.Session):
    def get_redirect_target(self, resp: requests.Response) -> None:
        """Or ``requests`` would read a redirect's whole body, even when told not to follow it."""


@dataclass(repr=False)
class Transport:
    run: Run
    options: dict[str, Any]
    """For ``requests``: timeout, verify, cert and proxies."""
    trust_env: bool
    retries: int
    max_wait: float

    def session(self) -> requests.Session:
        session = _Session()
        session.trust_env = self.trust_env
        session.headers.update({"Accept": "application/json", "User-Agent": f"airflow-incload/{__version__}"})
        return session

    def with_retries(self, what: str, attempt: Callable[[], Answer]) -> Answer:
        was_repeated = False
        for tries in range(1, self.retries + 2):
            try:
                answer = attempt()
            except FailedTryError as error:
                failure = error
            else:
                answer.was_repeated = was_repeated
                return answer
            was_repeated = was_repeated or not (failure.answer and failure.answer.is_limited)
            asked = failure.answer.asked_wait if failure.answer else None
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

    def exchange(self, session: requests.Session, what: str, **request: Any) -> Answer:
        """One try, which follows no redirect."""
        try:
            answer = self._interruptibly(lambda left: self._download(session, what, request, left))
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
            raise ConfigError(f"{what}: a file that the connection's cert or verify names is missing.") from None
        if answer.is_limited:
            raise FailedTryError(f"the server answered {answer.status}", answer, ", for its rate limit. Set rate_limit")
        if answer.status_code in _RETRIED and not (answer.is_ok and answer.body not in ({}, MISSING)):
            raise FailedTryError(f"the server answered {answer.status}", answer)
        return answer

    def _interruptibly(self, download: Callable[[Event], Answer]) -> Answer:
        """On a thread that can be left behind, since nothing interrupts a request that waits for its answer."""
        outcome: Future[Answer] = Future()
        left = Event()

        def work() -> None:
            try:
                outcome.set_result(download(left))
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
            left.set()
        return outcome.result()

    def _download(self, session: requests.Session, what: str, request: dict[str, Any], left: Event) -> Answer:
        with session.request(**request, stream=True, allow_redirects=False, **self.options) as response:
            content = bytearray()
            for piece in response.iter_content(2**16):
                content += piece
                if left.is_set():
                    raise TimeoutError
                if len(content) > MOST_BYTES:
                    raise DataError(f"{what} is over {MOST_BYTES // 2**20} MiB. Ask for smaller pages, in params.")
        return Answer(request["url"], response.status_code, response.headers, bytes(content))
