"""Sends requests to one server, and tries again where that may help.

The messages of ``requests`` quote URLs and headers, which may hold credentials, so none is passed on.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from threading import Thread
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import requests

from airflow_incload.core.cursor import now
from airflow_incload.core.errors import ConfigError, DataError, RefusedError, TransientError
from airflow_incload.core.run import Run, log
from airflow_incload.core.stored import in_utc
from airflow_incload.sources.cells import to_json
from airflow_incload.sources.http.options import ClientOptions, split
from airflow_incload.sources.http.paging import Page, Request

MOST_BYTES = 256 * 2**20
LONGEST_WAIT = 3_600
_TIMEOUT = 60
_TIMEOUTS_PER_PAGE = 10
"""A server that sends a byte now and then is never silent for long enough to time out."""
_RETRIED = {408, 425, 429, *range(500, 600)} - {501, 505}
_HOOK_OPTIONS = (
    *("stream", "cert", "proxies", "proxy", "timeout", "verify", "verify_ssl"),
    *("allow_redirects", "max_redirects", "trust_env", "check_response", "srv_lookup"),
)
"""The extras that Airflow's HttpHook takes as settings. It sends all others as headers."""


@contextmanager
def connect(source: ClientOptions, run: Run) -> Iterator[Client]:
    extras: dict[str, Any] = {}
    if source.conn_id:
        connection = run.services.connection(source.conn_id)
        extras, host = connection.extra_dejson, connection.host or ""
        what = f"The host of the connection {source.conn_id}"
        base = split(host if "://" in host else f"{connection.schema or 'http'}://{host}", what)
        base = base._replace(netloc=f"{base.netloc}:{connection.port}") if connection.port else base
        login = (connection.login, connection.password or "") if connection.login else None
    else:
        what, base, login = "url", source.address, None
    if base.scheme not in ("http", "https") or not base.hostname:
        raise ConfigError(f"{what} is not an address such as https://api.example.com/v1.")
    if str(extras.get("srv_lookup", False)).lower() == "true":
        raise RefusedError(f"The connection {source.conn_id} sets srv_lookup, which HttpSource cannot do.")
    if (endpoint := split(source.endpoint, "endpoint")).scheme or endpoint.netloc:
        raise ConfigError("endpoint must be a path, such as /orders. The host belongs in the connection or in url.")
    login = login or ((unquote(base.username), unquote(base.password or "")) if base.username else None)
    path = f"{base.path.rstrip('/')}/{endpoint.path.lstrip('/')}" if endpoint.path else base.path
    query = "&".join(filter(None, [base.query, endpoint.query]))
    url = base._replace(netloc=base.netloc.rpartition("@")[2], path=path, query=query).geturl()
    with requests.Session() as session:
        headers = {name: value for name, value in extras.items() if name not in _HOOK_OPTIONS} | source.headers
        session.headers["Accept"] = "application/json"
        session.headers.update({name: str(value) for name, value in headers.items() if value is not None})
        session.auth, session.trust_env = login, extras.get("trust_env", True)
        redirects = extras.get("max_redirects", session.max_redirects) if extras.get("allow_redirects", True) else 0
        options = {
            "timeout": source.timeout or _seconds(extras.get("timeout") or _TIMEOUT),
            "verify": extras.get("verify", extras.get("verify_ssl")),
            "cert": extras.get("cert"),
            "proxies": extras.get("proxies", extras.get("proxy")),
        }
        yield Client(run, session, url, options, source.retries, int(redirects))


def _seconds(timeout: Any) -> float:
    try:
        return max(map(float, timeout)) if isinstance(timeout, list) else float(timeout)
    except ValueError:
        raise ConfigError(f"The connection's timeout is {timeout!r}. Give a number of seconds.") from None


@dataclass
class Client:
    run: Run
    session: requests.Session
    url: str
    options: dict[str, Any]
    retries: int
    redirects: int
    clock: datetime | None = None
    """The latest that the server's clock can have shown at the first response."""

    def get(self, request: Request, what: str) -> Page:
        sent = request
        for _ in range(self.redirects + 1):
            response, content = self._with_retries(sent, what)
            if not (location := self.session.get_redirect_target(response)):
                link = response.links.get("next", {}).get("url")
                return Page(request, sent.url, _parse(response, content, what), link)
            sent = Request(urljoin(sent.url, location), None if response.status_code == 303 else sent.body)
        raise ConfigError(f"{what}: the server redirects more than {self.redirects} times.")

    def _with_retries(self, request: Request, what: str) -> tuple[requests.Response, bytes]:
        for tries in range(1, self.retries + 2):
            asked = None
            try:
                response, content = self._exchange(request, what)
            except requests.exceptions.SSLError:
                trouble = "TLS failed (the connection's verify can name a CA file)"
            except (ValueError, requests.exceptions.InvalidSchema) as error:
                raise ConfigError(f"{what}: the URL or a header is not valid ({type(error).__name__}).") from None
            except (requests.RequestException, TimeoutError) as error:
                trouble = f"the request failed ({type(error).__name__})"
            except OSError:
                raise ConfigError(f"{what}: a file that the connection's cert or verify names is missing.") from None
            else:
                status, asked = response.status_code, _retry_after(response)
                if status not in _RETRIED and not (status == HTTPStatus.FORBIDDEN and asked is not None):
                    return response, content
                trouble = f"the server answered {_status(status)}"
            pause = min(2 ** (tries - 1), 60) if asked is None else asked
            if pause > LONGEST_WAIT:
                raise TransientError(f"{what}: {trouble} and asks for a wait of {pause:,.0f} s; nothing was loaded.")
            if tries <= self.retries:
                log.warning("%s: %s. Trying again in %.0f s.", what, trouble, pause)
                self.run.sleep(pause)
        raise TransientError(f"{what}: {trouble} on try {tries} of {tries}; nothing was loaded.")

    def _exchange(self, request: Request, what: str) -> tuple[requests.Response, bytes]:
        """On a thread that can be left behind, since nothing interrupts a request that waits for its answer."""
        self._check_server(request.url, what)
        outcome: Future[tuple[requests.Response, bytes]] = Future()

        def work() -> None:
            try:
                outcome.set_result(self._download(request, what))
            except Exception as error:
                outcome.set_exception(error)

        deadline = time.monotonic() + self.options["timeout"] * _TIMEOUTS_PER_PAGE
        self.run.check()
        Thread(target=work, name="incload-http", daemon=True).start()
        while not wait([outcome], 0.2).done:
            self.run.check()
            if time.monotonic() > deadline:
                raise TimeoutError
        response, content = outcome.result()
        if self.clock is None and (date := _date(response.headers.get("Date"))):
            self.clock = date + timedelta(seconds=1)
        return response, content

    def _check_server(self, url: str, what: str) -> None:
        """Compares the URLs as they would be sent, since parsers differ on odd ones."""
        ours, theirs = (str(requests.Request("GET", each).prepare().url) for each in (self.url, url))
        if self.session.should_strip_auth(ours, theirs):
            there = urlsplit(theirs)
            raise RefusedError(
                f"{what}: a link or redirect leads to another server, {there.scheme}://"
                f"{there.netloc.rpartition('@')[2]}, and nothing was sent there. If that is the API's right "
                "address, put it in the connection or in url."
            )

    def _download(self, request: Request, what: str) -> tuple[requests.Response, bytes]:
        method, data, headers = "GET", None, {}
        if request.body is not None:
            method, data = "POST", to_json(request.body).encode()
            headers = {"Content-Type": self.session.headers.get("Content-Type", "application/json")}
        with self.session.request(
            method, request.url, data=data, headers=headers, stream=True, allow_redirects=False, **self.options
        ) as response:
            content = bytearray()
            for piece in response.iter_content(2**16):
                content += piece
                if len(content) > MOST_BYTES:
                    raise DataError(f"{what} is over {MOST_BYTES // 2**20} MiB. Ask for smaller pages, in params.")
        return response, bytes(content)


def _parse(response: requests.Response, content: bytes, what: str) -> Any:
    if (status := response.status_code) == HTTPStatus.NO_CONTENT:
        return {}
    if status >= 300:
        advice = "the credentials" if status in (401, 403) else "the endpoint and the parameters"
        raise ConfigError(f"{what}: the server answered {_status(status)}. Check {advice}; nothing was loaded.")
    try:
        return json.loads(content, parse_float=Decimal)
    except (ValueError, ArithmeticError, RecursionError) as error:
        kind = response.headers.get("Content-Type", "no Content-Type")
        raise DataError(f"{what} is not JSON ({kind}): {error}; nothing was loaded.") from None


def _status(code: int) -> str:
    return next((f"{code} {status.phrase}" for status in HTTPStatus if status == code), str(code))


def _date(text: str | None) -> datetime | None:
    with suppress(ValueError, OverflowError):
        return in_utc(parsedate_to_datetime(text or ""))
    return None


def _retry_after(response: requests.Response) -> float | None:
    text = response.headers.get("Retry-After", "").strip()
    if text.replace(".", "", 1).isdecimal():
        return float(text)
    if moment := _date(text):
        return max(0, (moment - (_date(response.headers.get("Date")) or now())).total_seconds())
    return None
