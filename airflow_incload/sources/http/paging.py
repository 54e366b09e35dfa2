"""A request, and the ways in which an API tells the next one."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from urllib.parse import parse_qsl, urlencode, urljoin, urlsplit

from airflow_incload.core.errors import ConfigError
from airflow_incload.core.modes import check_choice
from airflow_incload.sources.http.paths import MISSING, dig, leaves, planted
from airflow_incload.sources.record_source.source import may_be_credential

PagingType = Literal["header", "link", "token", "page", "offset", "none"]
_NEEDED = {"link": ["path"], "token": ["path", "param"], "page": ["param"], "offset": ["param"]}
_OPTIONAL = {"page": ["start", "total_pages"], "offset": ["start"]}
_SAYS_MORE = re.compile(
    r"(^|\.)(next([_-]?(page|link|url|uri|cursor|token|offset|records)\w*|\.\w+)?|has_?(more|next)\w*)$", re.IGNORECASE
)


@dataclass(frozen=True, repr=False)
class Request:
    url: str
    body: dict[str, Any] | None = None

    @property
    def query(self) -> list[tuple[str, str]]:
        return parse_qsl(urlsplit(self.url).query, keep_blank_values=True)

    def having(self, param: str, value: Any) -> Request:
        if param.startswith("body."):
            return replace(self, body=planted(self.body, param.removeprefix("body."), value))
        return self.asking({param: value})

    def asking(self, params: dict[str, Any]) -> Request:
        """The rest of the query stays as it was spelt, since a link may be signed."""
        parts = urlsplit(self.url)
        kept = [pair for pair in parts.query.split("&") if pair and not dict(parse_qsl(pair)).keys() & params.keys()]
        values = [(name, one) for name, v in params.items() for one in (v if isinstance(v, list | tuple) else [v])]
        added = [urlencode({n: str(v).lower() if isinstance(v, bool) else v}) for n, v in values if v is not None]
        return replace(self, url=parts._replace(query="&".join([*kept, *added])).geturl())

    def following(self, url: str) -> Request:
        """A link tends to leave out the key that the query had."""
        linked = replace(self, url=url)
        return linked.asking({n: v for n, v in self.query if may_be_credential(n) and n not in dict(linked.query)})

    def counts_on_from(self, other: Request) -> bool:
        """Whether a number tells the two apart, which is likely a place in a list that can shift."""
        return any(str(value).isdigit() for _, value in self._parts - other._parts)

    @property
    def _parts(self) -> set[tuple[object, str]]:
        inside = ((path, str(value)) for path, value in leaves(self.body))
        return {*enumerate(urlsplit(self.url).path.split("/")), *self.query, *inside}


@dataclass(frozen=True, repr=False)
class Page:
    request: Request
    url: str
    """After any redirect."""
    body: Any
    link: str | None
    """The Link header's next page."""
    records: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Paging:
    type: PagingType = "header"
    path: str = ""
    param: str = ""
    start: int | None = None
    total_pages: str = ""
    has_more: str = ""
    recheck: bool = True

    @classmethod
    def of(cls, options: dict[str, Any]) -> Paging:
        type_: Any = str(options.get("type", cls.type)).lower()
        check_choice("The paging's type", type_, PagingType)
        needed = _NEEDED.get(type_, [])
        allowed = ["type", *needed, *_OPTIONAL.get(type_, []), "has_more", "recheck"]
        for name, value in options.items():
            if name not in allowed:
                raise ConfigError(f"paging of type {type_} has no option {name}. It has: {', '.join(allowed)}.")
            if not isinstance(value, wanted := {"start": int, "recheck": bool}.get(name, str)):
                raise ConfigError(f"paging's {name} is {value!r}. Give a value of type {wanted.__name__}.")
        if missing := [name for name in needed if not options.get(name)]:
            raise ConfigError(f"paging of type {type_} needs {' and '.join(missing)}.")
        return cls(**{**options, "type": type_})

    @property
    def options(self) -> dict[str, Any]:
        """As ``of`` takes them."""
        return {name: value for name, value in vars(self).items() if value != getattr(Paging, name) or name == "type"}

    @property
    def _first_number(self) -> int:
        return int(self.type == "page") if self.start is None else self.start

    def first(self, request: Request) -> Request:
        return request.having(self.param, self._first_number) if self.type in ("page", "offset") else request

    def after(self, page: Page, pages: int, records: int) -> Request | None:
        """The next request, once that many pages and records have come."""
        if self.type == "none" or (self.has_more and not self._needed(page, self.has_more)):
            return None
        if self.type in ("page", "offset"):
            if not page.records or (self.total_pages and pages >= self._total(page)):
                return None
            return page.request.having(self.param, self._first_number + (pages if self.type == "page" else records))
        mark = (page.link or MISSING) if self.type == "header" else dig(page.body, self.path)
        if mark is MISSING or (self.has_more and mark in (None, "")):
            self._check_end(page)
        if mark is MISSING or mark is False or mark in (None, ""):
            return None
        if isinstance(mark, dict | list):
            raise ConfigError(f"paging's path {self.path} leads to more than one value. Name the one inside it.")
        if self.type == "token":
            return page.request.having(self.param, mark)
        return page.request.following(urljoin(page.url, str(mark)))

    def _needed(self, page: Page, path: str) -> Any:
        if (value := dig(page.body, path)) is MISSING:
            raise ConfigError(f"paging names {path}, which the response lacks.")
        return value

    def _total(self, page: Page) -> int:
        if not (total := str(self._needed(page, self.total_pages))).isdecimal():
            raise ConfigError(f"paging's total_pages, {self.total_pages}, is not a number in the response.")
        return int(total)

    def _check_end(self, page: Page) -> None:
        """A wrong path looks like the last page, and would lose all the others."""
        for path, value in leaves(page.body):
            if value and ((path and path == self.has_more) or _SAYS_MORE.search(path)):
                raise ConfigError(
                    f"The response has {path}, so more pages seem to follow, but paging={self} does not lead to "
                    "them. Set paging to match the API, or to {'type': 'none'} if this one page is all."
                )
