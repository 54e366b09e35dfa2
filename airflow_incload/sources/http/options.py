"""An HTTP source's arguments, as the client and the reader take them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult, urlsplit

from airflow_incload.core.errors import ConfigError
from airflow_incload.sources.http.paging import Paging


@dataclass(frozen=True, kw_only=True, repr=False)
class ClientOptions:
    """How to reach the API. It has no repr, since the address and the headers may hold credentials."""

    conn_id: str | None
    address: SplitResult
    endpoint: str
    headers: dict[str, Any]
    timeout: float | None
    retries: int


@dataclass(frozen=True, kw_only=True, repr=False)
class Query:
    """What to ask the API for, and where its answers have the records."""

    params: dict[str, Any]
    body: dict[str, Any] | None
    cursor_param: str | None
    end_param: str | None
    records: str | None
    paging: Paging
    max_pages: int


def split(url: str, what: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018  it raises where a password was cut at a slash
    except ValueError:  # the text is not shown, since a password may be anywhere in it
        raise ConfigError(f"{what} is not a valid URL. Percent-encode any '[', '/' or '@' in a password.") from None
    return parts
