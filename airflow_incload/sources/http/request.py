"""An HTTP request, and the ways to derive the next page's request from it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import SplitResult, parse_qsl, urlencode, urljoin, urlsplit

from airflow_incload.core.errors import ConfigError
from airflow_incload.sources.http.paths import leaves, with_value_at
from airflow_incload.sources.record_source.source import may_be_credential


@dataclass(frozen=True, repr=False)
class Request:
    """This class has no repr, because the URL, the body and the headers may all hold credentials."""

    url: str
    body: dict[str, Any] | None = None
    headers: dict[str, Any] = field(default_factory=dict)

    @property
    def query(self) -> list[tuple[str, str]]:
        return parse_qsl(urlsplit(self.url).query, keep_blank_values=True)

    @property
    def params(self) -> list[tuple[str, Any]]:
        """The parameters of the query and the body, named as ``with_param`` takes them."""
        return [*self.query, *leaves(self.body or {}, "body")]

    def with_param(self, param: str, value: Any) -> Request:
        if param.startswith("body."):
            return replace(self, body=with_value_at(self.body, param.removeprefix("body."), value))
        if param.startswith("header."):
            return replace(self, headers={**self.headers, param.removeprefix("header."): value})
        return self.with_query({param: value})

    def with_query(self, params: dict[str, Any]) -> Request:
        """Set query parameters. The others keep their exact encoding, because a link may be signed."""
        parts = urlsplit(self.url)
        pairs = [pair for pair in parts.query.split("&") if pair and params.keys().isdisjoint(dict(parse_qsl(pair)))]
        for name, value in params.items():
            pairs += _encoded(name, value)
        return replace(self, url=parts._replace(query="&".join(pairs)).geturl())

    def for_link(self, link: str, found_at: str) -> Request:
        """The request for a link that was found in the response from ``found_at``.

        A server behind a proxy often links to itself by ``http``. Such a link is requested by ``https``.
        """
        here = urlsplit(found_at)
        try:
            there = urlsplit(urljoin(found_at, link))
        except ValueError:
            raise ConfigError("The link to the next page is not a valid URL. Check paging.") from None
        if (here.scheme, there.scheme, here.netloc) == ("https", "http", there.netloc):
            there = there._replace(scheme="https")
        return replace(self, url=there.geturl()).with_credentials_of(self)

    def with_credentials_of(self, other: Request) -> Request:
        """Add the credentials from the other request's query, which a server's links often leave out."""
        ours = dict(self.query)
        lacking = {name: value for name, value in other.query if may_be_credential(name) and name not in ours}
        return self.with_query(lacking)

    def differs_by_a_number(self, other: Request) -> bool:
        """Whether the requests differ in a number. That is probably a page or an offset, so the pages can drift."""
        return any(value.isdigit() for _, value in self._parts - other._parts)

    @property
    def _parts(self) -> set[tuple[object, str]]:
        named = ((name, str(value)) for name, value in (*self.params, *self.headers.items()))
        return {*enumerate(urlsplit(self.url).path.split("/")), *named}


def _encoded(name: str, given: Any) -> list[str]:
    """A parameter as ``name=value`` pairs: one for each item of a list, and none for None."""
    values = given if isinstance(given, list | tuple) else [given]
    pairs = []
    for value in values:
        if isinstance(value, bool):
            pairs.append(urlencode({name: str(value).lower()}))
        elif value is not None:
            pairs.append(urlencode({name: value}))
    return pairs


def split(url: str, what: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018  this raises if a slash in the password has cut the host short
    except ValueError:  # the URL is not quoted, because a password may be anywhere in it
        raise ConfigError(f"{what} is not a valid URL. Percent-encode any '[', '/' or '@' in a password.") from None
    return parts


def url_of(base: SplitResult, endpoint: str) -> str:
    """The URL of an endpoint under a base URL, without the base's login and password."""
    under = split(endpoint, "endpoint")
    if under.scheme or under.netloc:
        raise ConfigError("endpoint must be a path, such as /orders. The host belongs in the connection or in url.")
    path = f"{base.path.rstrip('/')}/{under.path.lstrip('/')}" if under.path else base.path
    query = "&".join(filter(None, [base.query, under.query]))
    return base._replace(netloc=base.netloc.rpartition("@")[2], path=path, query=query).geturl()
