"""Makes a client from an Airflow HTTP connection, or from a URL."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote

from airflow_incload.core.errors import ConfigError, RefusedError, require
from airflow_incload.core.run import Run
from airflow_incload.sources.http.client import Client
from airflow_incload.sources.http.limits import RateLimiter
from airflow_incload.sources.http.masking import Secrets
from airflow_incload.sources.http.options import ClientOptions
from airflow_incload.sources.http.request import split
from airflow_incload.sources.http.transport import Transport

_TIMEOUT = 60
_SETTINGS = (
    *("stream", "cert", "proxies", "proxy", "timeout", "verify", "verify_ssl"),
    *("allow_redirects", "max_redirects", "trust_env", "check_response", "srv_lookup", "oauth2"),
)
"""The extras that Airflow's HttpHook takes as settings, and ``oauth2``. All other extras are sent as headers."""


@contextmanager
def connect(source: ClientOptions, run: Run) -> Iterator[Client]:
    base, login, extras = _address_of(source, run)
    headers = _headers(extras, source.conn_id)
    secrets = Secrets()
    secrets.add(*source.secrets)
    secrets.add_possible(*headers.values(), *(value for _, value in parse_qsl(base.query)))
    if login:
        secrets.add_login(*login)
    options = {
        "timeout": source.timeout or _seconds(extras.get("timeout") or _TIMEOUT),
        "verify": extras.get("verify", extras.get("verify_ssl")),
        "cert": extras.get("cert"),
        "proxies": extras.get("proxies", extras.get("proxy")),
    }
    transport = Transport(run, options, extras.get("trust_env", True), source.retries, source.max_wait)
    with transport.session() as session:
        session.headers.update(headers)
        redirects = extras.get("max_redirects", session.max_redirects) if extras.get("allow_redirects", True) else 0
        limiter = RateLimiter(run, source.rate_limit, source.max_wait)
        account = _fingerprint(base.geturl(), login, headers, extras.get("oauth2"), sorted(source.credentials))
        client = Client(transport, session, base, limiter, secrets, int(redirects), account)
        if "oauth2" in extras:
            require("authlib", "http")
            from airflow_incload.sources.http.oauth import Grant, Tokens

            client.tokens = Tokens(Grant.of(str(source.conn_id), extras["oauth2"], login, base), transport, secrets)
        else:
            session.auth = login
        yield client


def _fingerprint(*credentials: Any) -> str:
    """A digest of the credentials. It is stored in the ledger, so it is too slow and too short to test guesses with."""
    text = json.dumps(credentials, sort_keys=True, default=str)
    return hashlib.pbkdf2_hmac("sha256", text.encode(), b"airflow-incload account", 20_000, 3).hex()


def _address_of(source: ClientOptions, run: Run) -> tuple[SplitResult, tuple[str, str] | None, dict[str, Any]]:
    """The address, the login and password, and the extras."""
    what = "url"
    base = source.address
    login = None
    extras = {}
    if source.conn_id:
        connection = run.services.connection(source.conn_id)
        extras = connection.extra_dejson
        host = connection.host or ""
        what = f"The host of the connection {source.conn_id}"
        base = split(host if "://" in host else f"{connection.schema or 'http'}://{host}", what)
        if connection.port:
            base = base._replace(netloc=f"{base.netloc}:{connection.port}")
        if connection.login:
            login = (connection.login, connection.password or "")
    if base.scheme not in ("http", "https") or not base.hostname:
        raise ConfigError(f"{what} is not an address such as https://api.example.com/v1.")
    if str(extras.get("srv_lookup", False)).lower() == "true":
        raise RefusedError(
            f"The connection {source.conn_id} sets srv_lookup, which HttpSource does not support. Remove it."
        )
    if not login and base.username:
        login = (unquote(base.username), unquote(base.password or ""))
    return base, login, extras


def _headers(extras: dict[str, Any], conn_id: str | None) -> dict[str, str]:
    headers = {name: value for name, value in extras.items() if name not in _SETTINGS and value is not None}
    for name, value in headers.items():
        if isinstance(value, dict) or name in ("token_url", "token_endpoint", "refresh_token"):
            raise ConfigError(
                f"The connection {conn_id} has the extra {name}, which would be sent to the API as a header. OAuth "
                'settings belong under oauth2, as in {"oauth2": {"token_url": "https://..."}}.'
            )
    return {name: str(value) for name, value in headers.items()}


def _seconds(timeout: Any) -> float:
    try:
        return max(map(float, timeout)) if isinstance(timeout, list) else float(timeout)
    except (TypeError, ValueError):
        raise ConfigError(f"The connection's timeout is {timeout!r}. Give a number of seconds.") from None
