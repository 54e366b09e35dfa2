"""Sends requests, with their credentials, to one server and to no other."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, urljoin, urlsplit

import requests
from requests.structures import CaseInsensitiveDict

from airflow_incload.core.errors import ConfigError, RefusedError
from airflow_incload.sources.cells import to_json
from airflow_incload.sources.http.limits import RateLimiter, server_time
from airflow_incload.sources.http.masking import Secrets
from airflow_incload.sources.http.paths import MISSING
from airflow_incload.sources.http.request import Request, url_of
from airflow_incload.sources.http.transport import FailedTryError, Response, Transport

if TYPE_CHECKING:
    from airflow_incload.sources.http.oauth import Tokens

ErrorFinder = Callable[[Response], str | None]
"""Returns the error that the body of a successful response reports, if there is one."""

_REDIRECTS = (301, 302, 303, 307, 308)
_TOKEN_REFUSED = re.compile(r"(?i)token.{0,20}expired|expired.{0,20}token|invalid.(token|auth)|unauthenticated")


@dataclass(repr=False)
class Client:
    transport: Transport
    session: requests.Session
    base: SplitResult
    limiter: RateLimiter
    secrets: Secrets
    redirects: int
    account: str
    """A digest of the server and the credentials. If it changes, the records may belong to another account."""
    tokens: Tokens | None = None
    clock: datetime | None = None
    """The server's time at its first response, rounded up to the next second."""

    def __post_init__(self) -> None:
        self._server = url_of(self.base, "")

    def get(self, request: Request, what: str, find_error: ErrorFinder) -> Response:
        """The response after any redirects and retries. It may have an error status that a retry would not change."""
        was_repeated = False
        for _ in range(self.redirects + 1):
            self._check_server(request.url, what)
            response = self.transport.with_retries(what, partial(self._try, request, what, find_error))
            was_repeated = was_repeated or response.was_repeated
            response.was_repeated = was_repeated
            if response.status_code not in _REDIRECTS or "Location" not in response.headers:
                return response
            try:
                url = urljoin(request.url, response.headers["Location"].encode("latin1").decode())
            except ValueError:
                raise ConfigError(f"{what}: the server redirects to an invalid URL.") from None
            request = replace(request, url=url, body=None if response.status_code == 303 else request.body)
        raise ConfigError(f"{what}: the server redirects more than {self.redirects} times.")

    def describe(self, response: Response) -> str:
        answered = f"the server answered {response.status}"
        if response.body is MISSING or not response.body:
            return answered
        return f"{answered} ({self.secrets.quoted(response.body)})"

    def _try(self, request: Request, what: str, find_error: ErrorFinder) -> Response:
        response = self._send(request, what)
        error = find_error(response) if response.is_ok else None
        if self.tokens and _refuses_token(response, error):
            self.tokens.renew()
            response = self._send(request, what)
            error = find_error(response) if response.is_ok else None
        if error:
            advice = ". If that field does not mean a failure, list it in paging's ignore"
            raise FailedTryError(f"the server answered {response.status} with an error ({error})", response, advice)
        self.limiter.note(response.headers)
        return response

    def _send(self, request: Request, what: str) -> Response:
        texts = {name: None if value is None else str(value) for name, value in request.headers.items()}
        headers = CaseInsensitiveDict(texts)
        method = "GET" if request.body is None else "POST"
        data = None if request.body is None else to_json(request.body).encode()
        if data:
            headers.setdefault("Content-Type", str(self.session.headers.get("Content-Type", "application/json")))
        self.limiter.wait(what)
        auth = self.tokens.auth() if self.tokens else None
        sent = {"method": method, "url": request.url, "data": data, "headers": headers, "auth": auth}
        response = self.transport.exchange(self.session, what, **sent)
        if self.clock is None and (date := server_time(response.headers)):
            self.clock = date + timedelta(seconds=1)
        return response

    def _check_server(self, url: str, what: str) -> None:
        """Refuse a URL on another server. URLs are compared as they would be sent, since parsers differ on odd ones."""
        try:
            ours = _as_sent(self._server)
            theirs = _as_sent(url)
            is_other = self.session.should_strip_auth(ours, theirs)
        except ValueError as error:
            raise ConfigError(f"{what}: the URL is not valid ({type(error).__name__}).") from None
        if is_other:
            there = urlsplit(theirs)
            raise RefusedError(
                f"{what}: a link or redirect leads to another server, {there.scheme}://"
                f"{self.secrets.quoted(there.netloc.rpartition('@')[2])}, and nothing was sent there. If that is "
                "the API's right address, put it in the connection or in url."
            )
        self._server = theirs  # once a redirect has led to https, http is refused


def _as_sent(url: str) -> str:
    return str(requests.Request("GET", url).prepare().url)


def _refuses_token(response: Response, error: str | None) -> bool:
    if response.status_code == HTTPStatus.FORBIDDEN:
        error = response.headers.get("WWW-Authenticate", "") + response.content[:2_000].decode(errors="replace")
    return response.status_code == HTTPStatus.UNAUTHORIZED or bool(error and _TOKEN_REFUSED.search(error))
