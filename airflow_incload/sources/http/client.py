"""Sends requests, with their credentials, to one server and to no other."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult, urljoin, urlsplit

import requests
from requests.structures import CaseInsensitiveDict

from airflow_incload.core.errors import ConfigError, RefusedError
from airflow_incload.sources.cells import to_json
from airflow_incload.sources.http.limits import Pace, server_time
from airflow_incload.sources.http.masking import Secrets
from airflow_incload.sources.http.paths import MISSING
from airflow_incload.sources.http.request import Request, url_of
from airflow_incload.sources.http.transport import Answer, FailedTryError, Transport

if TYPE_CHECKING:
    from airflow_incload.sources.http.oauth import Tokens

ErrorFinder = Callable[[Answer], str | None]
"""Gives the error that the body of a successful answer reports."""

_REDIRECTS = (301, 302, 303, 307, 308)
_TOKEN_REFUSED = re.compile(r"(?i)token.{0,20}expired|expired.{0,20}token|invalid.(token|auth)|unauthenticated")


@dataclass(repr=False)
class Client:
    transport: Transport
    session: requests.Session
    base: SplitResult
    pace: Pace
    secrets: Secrets
    redirects: int
    tokens: Tokens | None = None
    clock: datetime | None = None
    """The latest that the server's clock can have shown at the first response."""

    def __post_init__(self) -> None:
        self._server = url_of(self.base, "")

    def get(self, request: Request, what: str, find_error: ErrorFinder) -> Answer:
        """The answer after any redirects and retries. Its status may be one that no retry would change."""
        was_repeated = False
        for _ in range(self.redirects + 1):
            self._check_server(request.url, what)
            answer = self.transport.with_retries(what, partial(self._try, request, what, find_error))
            answer.was_repeated = was_repeated = was_repeated or answer.was_repeated
            if answer.status_code not in _REDIRECTS or "Location" not in answer.headers:
                return answer
            try:
                url = urljoin(request.url, answer.headers["Location"].encode("latin1").decode())
            except ValueError:
                raise ConfigError(f"{what}: the server redirects to what is not a valid URL.") from None
            request = replace(request, url=url, body=None if answer.status_code == 303 else request.body)
        raise ConfigError(f"{what}: the server redirects more than {self.redirects} times.")

    def quoted(self, said: Any) -> str:
        return self.secrets.quoted(said)

    def trouble(self, answer: Answer) -> str:
        said = "" if answer.body is MISSING or not answer.body else f" ({self.quoted(answer.body)})"
        return f"the server answered {answer.status}{said}"

    def _try(self, request: Request, what: str, find_error: ErrorFinder) -> Answer:
        answer = self._send(request, what)
        error = find_error(answer) if answer.is_ok else None
        if self.tokens and _refuses_token(answer, error):
            self.tokens.renew()
            answer = self._send(request, what)
            error = find_error(answer) if answer.is_ok else None
        if error:
            advice = ". If that is no failure, list the field in paging's ignore"
            raise FailedTryError(f"the server answered {answer.status} with an error ({error})", answer, advice)
        self.pace.note(answer.headers)
        return answer

    def _send(self, request: Request, what: str) -> Answer:
        headers = CaseInsensitiveDict({name: v if v is None else str(v) for name, v in request.headers.items()})
        method, data = ("GET", None) if request.body is None else ("POST", to_json(request.body).encode())
        if data:
            headers.setdefault("Content-Type", str(self.session.headers.get("Content-Type", "application/json")))
        self.pace.wait(what)
        auth = self.tokens.auth() if self.tokens else None
        sent = {"method": method, "url": request.url, "data": data, "headers": headers, "auth": auth}
        answer = self.transport.exchange(self.session, what, **sent)
        if self.clock is None and (date := server_time(answer.headers)):
            self.clock = date + timedelta(seconds=1)
        return answer

    def _check_server(self, url: str, what: str) -> None:
        """Compares the URLs as they would be sent, since parsers differ on odd ones."""
        try:
            ours, theirs = (str(requests.Request("GET", each).prepare().url) for each in (self._server, url))
            is_other = self.session.should_strip_auth(ours, theirs)
        except ValueError as error:
            raise ConfigError(f"{what}: the URL is not valid ({type(error).__name__}).") from None
        if is_other:
            there = urlsplit(theirs)
            raise RefusedError(
                f"{what}: a link or redirect leads to another server, {there.scheme}://"
                f"{self.quoted(there.netloc.rpartition('@')[2])}, and nothing was sent there. If that is the API's "
                "right address, put it in the connection or in url."
            )
        self._server = theirs  # after a step up to https there is no way back


def _refuses_token(answer: Answer, error: str | None) -> bool:
    if answer.status_code == HTTPStatus.FORBIDDEN:
        error = answer.headers.get("WWW-Authenticate", "") + answer.content[:2_000].decode(errors="replace")
    return answer.status_code == HTTPStatus.UNAUTHORIZED or bool(error and _TOKEN_REFUSED.search(error))
