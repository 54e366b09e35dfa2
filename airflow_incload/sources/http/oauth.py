"""OAuth 2 access tokens, by client credentials or by a refresh token. Authlib speaks the protocol."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal
from urllib.parse import SplitResult, urljoin

from authlib.integrations.requests_client.oauth2_session import OAuth2ClientAuth
from authlib.oauth2 import OAuth2Client
from requests import PreparedRequest

from airflow_incload.core.arguments import check_choice
from airflow_incload.core.errors import ConfigError, TransientError
from airflow_incload.core.run import log
from airflow_incload.sources.http.envelope import as_count
from airflow_incload.sources.http.masking import Secrets
from airflow_incload.sources.http.request import split, url_of
from airflow_incload.sources.http.token_store import Token, TokenStore
from airflow_incload.sources.http.transport import FailedTryError, Response, Transport

ClientAuth = Literal["basic", "post"]
_TYPES: dict[str, Any] = {"token_params": dict, "scope": str | list}
_EARLY = 60
"""A token is renewed this many seconds before it expires, or a tenth of its lifetime if that is less."""


@dataclass(frozen=True, repr=False)
class Grant:
    """A connection's OAuth settings."""

    conn_id: str
    client_id: str
    client_secret: str
    token_url: str
    scope: str | list[str] | None = None
    refresh_token: str | None = None
    token_params: dict[str, Any] = field(default_factory=dict)
    client_auth: ClientAuth | None = None
    token_store: str | None = None

    @classmethod
    def of(cls, conn_id: str, given: Any, login: tuple[str, str] | None, api: SplitResult) -> Grant:
        what = f"The connection {conn_id}"
        names = [setting.name for setting in fields(cls)[3:]]  # the first three come from the connection itself
        if not (isinstance(given, dict) and given.get("token_url")):
            raise ConfigError(f'{what} needs a token_url, as in {{"oauth2": {{"token_url": "https://..."}}}}.')
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            if name not in names:
                raise ConfigError(
                    f"{what}: oauth2 has no setting {name}. It has: {', '.join(names)}. The client's id and secret "
                    "are the connection's login and password."
                )
            if not isinstance(value, _TYPES.get(name, str)):
                raise ConfigError(f"{what}: oauth2's {name} must be {'an object' if 'params' in name else 'text'}.")
        if not login:
            raise ConfigError(f"{what} needs the OAuth client's id as its login, and its secret as its password.")
        if "client_auth" in given:
            check_choice(f"{what}: client_auth", given["client_auth"], ClientAuth)
        url = urljoin(url_of(api, ""), split(given["token_url"], f"{what}: token_url").geturl())
        if not url.startswith(("https://", f"{api.scheme}://")):
            raise ConfigError(f"{what}: token_url must begin with https://, or the secret would be sent unencrypted.")
        return cls(conn_id, *login, **{**given, "token_url": url})


class _RefusalError(Exception):
    def __init__(self, response: Response) -> None:
        self.response = response
        self.body = response.body if isinstance(response.body, dict) else {}


class Tokens:
    """Provides a valid access token, and renews it as often as a read needs."""

    def __init__(self, grant: Grant, transport: Transport, secrets: Secrets) -> None:
        self.grant = grant
        self.transport = transport
        self.secrets = secrets
        self.what = f"The token request of the connection {grant.conn_id}"
        self._token = Token(refresh=grant.refresh_token)
        # Servers expect the client's secret either in a header or in the body, and do not say which.
        ways = [grant.client_auth] if grant.client_auth else ["basic", "post"]
        self._methods = [f"client_secret_{way}" for way in ways] if grant.client_secret else ["none"]
        self._store = None
        if grant.token_store and grant.refresh_token:
            self._store = TokenStore(transport.run, grant.token_store, grant.refresh_token)
        secrets.add(grant.refresh_token)
        secrets.add_possible(*grant.token_params.values())

    def auth(self) -> Callable[[PreparedRequest], PreparedRequest]:
        if not self._token.is_fresh:
            self.renew()
        header = f"Bearer {self._token.access}"

        def sign(request: PreparedRequest) -> PreparedRequest:
            request.headers["Authorization"] = header
            return request

        return sign

    def renew(self) -> None:
        if self._store is None:
            self._token = self._fetch()
            return
        with self._store.locked():
            ours = self._token
            self._token = self._store.read() or ours
            self.secrets.add(self._token.access, self._token.refresh)
            if self._token.access == ours.access or not self._token.is_fresh:  # no other task has renewed it
                # Write first, so that an unwritable store fails before the refresh token is used up.
                self._store.write(self._token)
                self._token = self._fetch()
                self._store.write(self._token)

    def _fetch(self) -> Token:
        refusals = []
        for method in self._methods:
            try:
                given = self._request_token(method)
            except _RefusalError as refusal:
                refusals.append(refusal)
                if refusal.body.get("error") == "invalid_grant" or 300 <= refusal.response.status_code < 400:
                    break
            else:
                self._methods = [method]
                return self._accept(given)
        # Report the last refusal that got past client authentication, because it tells the most.
        past_login = [refused for refused in refusals if refused.body.get("error") != "invalid_client"]
        raise self._refused((past_login or refusals)[-1])

    def _request_token(self, method: str) -> dict[str, Any]:
        grant = self.grant
        client = OAuth2Client(_TokenServer(self), grant.client_id, scope=grant.scope)
        auth = OAuth2ClientAuth(grant.client_id, grant.client_secret, method)
        if self._token.refresh:
            return dict(client.refresh_token(grant.token_url, self._token.refresh, auth=auth, **grant.token_params))
        params = {"grant_type": "client_credentials", **grant.token_params}
        return dict(client.fetch_token(grant.token_url, auth=auth, **params))

    def _accept(self, given: dict[str, Any]) -> Token:
        access = given["access_token"]
        refresh = given.get("refresh_token") if self._token.refresh else None
        self.secrets.add(access, refresh)
        had_original = self._token.refresh == self.grant.refresh_token
        is_replaced = refresh and refresh != self._token.refresh
        if had_original and is_replaced and self._store is None:
            log.warning(
                "The server has replaced the refresh token of the connection %s, and may refuse the old one in the "
                "next run. Set oauth2's token_store, so that the new one is kept.",
                self.grant.conn_id,
            )
        life = given.get("expires_in")
        renew_at = time.time() + life - min(_EARLY, life / 10) if life else None
        return Token(access, refresh or self._token.refresh, renew_at)

    def _refused(self, refusal: _RefusalError) -> Exception:
        said = {name: refusal.body[name] for name in ("error", "error_description", "message") if name in refusal.body}
        found = f"{self.what}: the server answered {refusal.response.status}"
        if said:
            found += f" ({self.secrets.quoted(said)})"
        else:
            found += " and gave no access token"
        if not (self._token.refresh and said.get("error") == "invalid_grant"):
            return ConfigError(f"{found}. Check the login, the password and oauth2's settings; nothing was loaded.")
        if self._store and self._store.read() != self._token:
            return TransientError(f"{found}. Another task renewed the token at the same time; nothing was loaded.")
        keep = "" if self._store else " If the server replaces it at each use, also set oauth2's token_store."
        return ConfigError(f"{found}. Put a new refresh_token into the connection.{keep} Nothing was loaded.")


class _TokenServer:
    """Stands in for Authlib's session, so that token requests have the same limits and retries as other requests."""

    def __init__(self, tokens: Tokens) -> None:
        self.transport = tokens.transport
        self.what = tokens.what

    def post(self, url: str, **request: Any) -> _TokenResponse:
        with self.transport.session() as session:  # a separate session, so the API's headers are not sent

            def attempt() -> Response:
                response = self.transport.exchange(session, self.what, method="POST", url=url, **request)
                if isinstance(response.body, dict) and response.body.get("error") == "temporarily_unavailable":
                    raise FailedTryError("the server is temporarily unavailable", response)
                return response

            response = self.transport.with_retries(self.what, attempt)
        body = response.body if response.is_ok and isinstance(response.body, dict) else {}
        access = body.get("access_token")
        if not (isinstance(access, str) and access.isprintable() and access):
            raise _RefusalError(response)
        life = as_count(str(body.get("expires_in")).partition(".")[0])  # some servers send text or a fraction
        token = {"access_token": access, "refresh_token": body.get("refresh_token"), "expires_in": life}
        return _TokenResponse({name: value for name, value in token.items() if value})


@dataclass(frozen=True, repr=False)
class _TokenResponse:
    token: dict[str, Any]
    status_code: int = 200

    def json(self) -> dict[str, Any]:
        return self.token
