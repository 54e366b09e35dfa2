"""The ``paging`` option: how to request the next page, and how to recognise the last."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal
from urllib.parse import urlsplit

from airflow_incload.core.arguments import check_choice
from airflow_incload.core.errors import ConfigError
from airflow_incload.sources.http.envelope import Envelope, as_count, as_flag, means_no_next_page
from airflow_incload.sources.http.paths import MISSING
from airflow_incload.sources.http.request import Request

PagingType = Literal["header", "link", "token", "scroll", "page", "offset", "none"]
_NEEDED = {
    "link": ["path"],
    "token": ["path", "param"],
    "scroll": ["path", "param"],
    "page": ["param"],
    "offset": ["param"],
}
_OPTIONAL = {"page": ["start", "total_pages"], "offset": ["start"], "scroll": ["endpoint"]}
_FOR_EVERY_TYPE = ("total", "has_more", "is_last", "recheck", "ignore", "max_idle_pages")
_TYPES = {"start": int, "recheck": bool, "max_idle_pages": int, "ignore": list}


@dataclass(frozen=True, repr=False)
class Page:
    request: Request
    url: str
    """The URL that answered, after any redirects."""
    envelope: Envelope
    records: list[Any]
    status: int = 200
    was_repeated: bool = False
    """The request was retried, and the server may have processed an earlier try whose response was lost."""


@dataclass(frozen=True)
class Paging:
    type: PagingType = "header"
    path: str = ""
    param: str = ""
    endpoint: str = ""
    start: int | None = None
    total: str = ""
    total_pages: str = ""
    has_more: str = ""
    is_last: str = ""
    recheck: bool = True
    ignore: tuple[str, ...] = ()
    max_idle_pages: int = 1_000

    @classmethod
    def of(cls, options: dict[str, Any]) -> Paging:
        type_: Any = str(options.get("type", cls.type)).lower()
        check_choice("The paging's type", type_, PagingType)
        needed = _NEEDED.get(type_, [])
        allowed = ["type", *needed, *_OPTIONAL.get(type_, []), *_FOR_EVERY_TYPE]
        ignore = options.get("ignore", [])
        options = {**options, "ignore": [ignore] if isinstance(ignore, str) else ignore}
        for name, value in options.items():
            if name not in allowed:
                raise ConfigError(f"paging of type {type_} has no option {name}. It has: {', '.join(allowed)}.")
            wanted = _TYPES.get(name, str)
            if not isinstance(value, wanted):
                raise ConfigError(f"paging's {name} is {value!r}. Give a value of type {wanted.__name__}.")
        if missing := [name for name in needed if not options.get(name)]:
            raise ConfigError(f"paging of type {type_} needs {' and '.join(missing)}.")
        return cls(**{**options, "type": type_, "ignore": tuple(map(str, options["ignore"]))})

    @property
    def options(self) -> dict[str, Any]:
        """The options that differ from the defaults, in the form that ``of`` takes."""
        given = {name: value for name, value in vars(self).items() if value != getattr(Paging, name) or name == "type"}
        if self.ignore:
            given["ignore"] = list(self.ignore)
        return given

    @property
    def is_numbered(self) -> bool:
        return self.type in ("page", "offset")

    @property
    def skipped(self) -> int:
        """The least number of pages or records that ``start`` skips, whether the API counts from 0 or from 1."""
        return max((self.start or 0) - 1, 0)

    def numbered(self, request: Request, pages: int, records: int) -> Request:
        """The request for the next page, after this many pages and records were read."""
        if self.type == "page":
            first_page = 1 if self.start is None else self.start
            return request.with_param(self.param, first_page + pages)
        first_offset = 0 if self.start is None else self.start
        return request.with_param(self.param, first_offset + records)

    def is_blank(self, page: Page) -> bool:
        """Whether the page has neither records nor any field about paging."""
        named = filter(None, (self.path, self.has_more, self.is_last, self.total, self.total_pages))
        is_silent = all(page.envelope.at(path) in (None, MISSING) for path in named)
        return not page.records and is_silent and not page.envelope.is_about_paging

    def is_over(self, page: Page, pages: int, records: int) -> bool:
        """Whether one of the fields named in the options says that this page is the last."""
        if self.is_blank(page):
            return False
        if self.has_more and not self.flag(page, self.has_more):
            return True
        if self.is_last and self.flag(page, self.is_last):
            return True
        if self.total_pages and pages + self.skipped >= self.count(page, self.total_pages):
            return True
        total = as_count(page.envelope.at(self.total)) if self.total and self.is_numbered else None
        return total is not None and records >= total

    def pointed_to(self, page: Page, scroll_url: str) -> Request | None:
        """The request that the page's link or token leads to."""
        pointer = page.envelope.link if self.type == "header" else page.envelope.at(self.path)
        is_id = self.has_more or ".-1." in f".{self.path}"  # the token is a record's id, so 0 does not mean the end
        is_empty = pointer is MISSING or pointer is False or pointer in (None, "")
        is_end = is_empty if is_id else means_no_next_page(pointer)
        if is_end or (self.type == "scroll" and not page.records):
            return None
        if isinstance(pointer, dict | list) and not self.param.startswith("body."):
            raise ConfigError(f"paging's path {self.path} leads to more than one value. Name the one inside it.")
        if self.type in ("header", "link"):
            return page.request.for_link(str(pointer), page.url)
        request = page.request
        if self.endpoint:
            url = urlsplit(scroll_url)._replace(query=urlsplit(request.url).query).geturl()
            request = replace(request, url=url, body=None)
        return request.with_param(self.param, pointer)

    def flag(self, page: Page, path: str) -> bool:
        value = self._needed(page, path)
        return bool(value) and as_flag(value) is not False

    def count(self, page: Page, path: str) -> int:
        if (count := as_count(self._needed(page, path))) is None:
            raise ConfigError(f"paging names {path}, which is not a whole number in the response. Check that path.")
        return count

    @staticmethod
    def _needed(page: Page, path: str) -> Any:
        if (value := page.envelope.at(path)) is MISSING:
            raise ConfigError(f"paging names {path}, which the response lacks. Check that path.")
        return value
