"""What a response says besides its records: whether more follow, how many there are, and whether it failed.

No standard defines these fields, so they are recognised by the names that APIs commonly use, in lower case and without
punctuation. These fields can fail a read, but they never supply the values of a request.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from airflow_incload.sources.http.paths import MISSING, leaves, value_at

_THINGS = "count|size|results?|records?|items?|entries|elements|rows|hits|docs|objects|matches|data|found|available"
_TOTAL = re.compile(
    rf"total(num|number|numberof)?({_THINGS})?(count)?|({_THINGS})(total|totalcount)"
    r"|odatacount|numfound|nbhits|numbermatched|contentrange"
)
_COUNT = re.compile(r"(num|results?|records?|items?)?count|num(results|records|items)")
_PAGES = re.compile(r"(total|num|nb|numberof)?pages|(total)?pages?count|pages?total|totalpage|(last|max)page")
_MORE = re.compile(
    r"has(more|next).*|more(results?|records|items.*|pages|data|available)?|(is)?truncated|exceededtransferlimit"
)
_LAST = re.compile(r"(is)?last(page|batch)?|done|eof|endof(stream|list|results)")
_NEXT = re.compile(
    r"(page|link|url|cursor)?next(id|batch|start(at|index)?)?|(?!has).*next"
    r"(page|link|url|uri|href|cursor|token|offset|record|result|marker|key|range|continuation|partition|max).*"
)
_TOKEN = re.compile(
    r"(?!prev|before|start|first|current)"
    r"(.*(cursors?|cursormark|continuation.*|scroll(id|token)|(page|paging|pagination|skip|resumption)token)"
    r"|continue|lastevaluatedkey|marker|bookmark|.*locator|(search)?after|after(url|key))"
)
_ABOUT_PAGING = re.compile(
    r".*(pag(e|ing|inat)|meta|cursor|link|navigation).*|(result|search|list)?info(rmation)?|resultset"
)
_HEADER_PREFIX = re.compile(r"(?i)^(x-)?((wp|api|pagination|paging)-|\w+-(?=total-(count|pages)|has-more))?")
_OTHER_HEADER = re.compile(r"(?i)rate-?limit|quota|retry|reset|^access-control")
_MONEY = re.compile(r"currency(code)?|subtotal|tax")
_ERROR = re.compile(
    r"(is|has)?errors?|error(messages?|code|msg|description)|errcode|fault|exception|timedout"
    r"|incomplete(results|search)|(is)?partial(results?)?"
)
_NO_ERROR = re.compile(r"(?i)0*|200|false|no?|none|no.?errors?|null|ok|success")
_FAILED = re.compile(r"(?i)(\w+_)?(error|denied|exceeded)|fail(ed|ure)?|false|partial|over_\w+_limit")
_FLAGS = dict.fromkeys(("true", "1", "yes", "y"), True) | dict.fromkeys(("false", "0", "no", "n"), False)
PAGE_SIZE = re.compile(r"limit|perpage|(page)?size|pagelimit|max(results|records|items)|top|take|first|count")

_QUOTED = r'"(?:\\.|[^"\\])*"'
_LINK = re.compile(rf'(?:<([^>]*)>|([^\s;,<]+))\s*((?:;(?:{_QUOTED}|[^;,"])*)*)')
_LINK_PARAMETER = re.compile(rf";\s*([\w*-]+)\s*=\s*({_QUOTED}|[^;]*)")


@dataclass(frozen=True, repr=False)
class EnvelopeField:
    path: str
    """The field's path, written as in the ``paging`` option."""
    name: str
    value: Any
    is_near: bool = True
    """Whether the field is beside the records or in an object such as ``meta``. Only there does a total count."""


def folded(name: str) -> str:
    return re.sub(r"^hydra:|[^a-z0-9]", "", name.lower())


def as_flag(value: Any) -> bool | None:
    return _FLAGS.get(str(value).lower())


def as_count(value: Any) -> int | None:
    match = re.fullmatch(r"([0-9]{1,18})(\.0)?", str(value))
    return int(match[1]) if match else None


def means_no_next_page(pointer: Any) -> bool:
    """Whether this value of a link or token means that there is no next page."""
    return pointer is MISSING or not pointer or str(pointer).lower() in ("0", "-1", "null", "none", "false")


def next_link(header: str) -> str | None:
    """The target of a Link header's ``next`` relation, by RFC 8288."""
    for bracketed, bare, rest in _LINK.findall(header):
        given = {name.lower(): value.strip("\"' \t").lower() for name, value in _LINK_PARAMETER.findall(rest)[::-1]}
        # Sentry links to a next page even from the last one, but marks that link with results=false.
        if "next" in given.get("rel", "").split() and given.get("results") != "false":
            return str(bracketed or bare).strip()
    return None


class Envelope:
    """The fields of one response's body and headers, apart from its records.

    :param records: The path to the records in the body.
    :param ignore: Paths that mean something else in this API.
    """

    def __init__(self, body: Any, headers: Mapping[str, str], records: str, ignore: Collection[str] = ()) -> None:
        self.body = body
        self.headers = headers
        self.link = next_link(headers.get("Link", ""))
        self._ignored = tuple(f"{path}.".lower() for path in ignore)
        self._steps = records.split(".")
        in_body = _fields(body, "", self._steps) if isinstance(body, dict) else ()
        self._fields = [field for field in chain(in_body, self._header_fields()) if self._is_considered(field.path)]

    def _is_considered(self, path: str) -> bool:
        return not f"{path}.".lower().startswith(self._ignored)

    def _header_fields(self) -> Iterator[EnvelopeField]:
        if self.link:
            yield EnvelopeField("header.Link", "next", self.link)
        for name, text in self.headers.items():
            value = _header_value(name, text)
            if isinstance(value, dict) and _ABOUT_PAGING.fullmatch(folded(name)):
                yield from (EnvelopeField(f"header.{name}.{path}", folded(path), item) for path, item in leaves(value))
            elif not _OTHER_HEADER.search(name):
                yield EnvelopeField(f"header.{name}", folded(_HEADER_PREFIX.sub("", name)), value)

    def at(self, path: str) -> Any:
        """The value at a path of the body, or at ``header.<name>``."""
        if (value := value_at(self.body, path)) is not MISSING or not path.startswith("header."):
            return value
        name, _, rest = path.removeprefix("header.").partition(".")
        value = _header_value(name, self.headers[name]) if name in self.headers else MISSING
        return value_at(value, rest) if rest else value

    def _named(self, pattern: re.Pattern[str], *, near: bool = True) -> list[EnvelopeField]:
        """The fields whose names fit the pattern. With ``near``, only those that are near the records."""
        named = [field for field in self._fields if pattern.fullmatch(field.name)]
        return [field for field in named if field.is_near] if near else named

    def _flag(self, more: bool) -> EnvelopeField | None:
        """The first flag that says that more follows or, if ``more`` is false, that nothing does."""
        for field in self._named(_MORE, near=not more):
            if as_flag(field.value) is more:
                return field
        is_last = "false" if more else "true"
        for field in self._named(_LAST):
            if str(field.value).lower() == is_last:
                return field
        return None

    @property
    def more(self) -> EnvelopeField | None:
        """A flag that says that more follows, such as ``has_more: true`` or ``done: false``."""
        return self._flag(True)

    @property
    def says_last(self) -> bool:
        return bool(self._flag(False))

    @property
    def says_not_first(self) -> bool:
        flags = {field.name: field.value for field in self._fields if field.is_near}
        has_previous = flags.get("hasprevious") is True or flags.get("haspreviouspage") is True
        return has_previous or flags.get("first") is False

    @property
    def pointer(self) -> EnvelopeField | None:
        """A link or token whose name says that it leads to the next page."""
        return next((field for field in self._named(_NEXT, near=False) if not means_no_next_page(field.value)), None)

    @property
    def has_empty_pointer(self) -> bool:
        """Whether the response has a field for the next page's link or token, and that field is empty."""
        return bool(self._named(_NEXT)) and not self.pointer

    @property
    def token(self) -> EnvelopeField | None:
        """A field that looks like a paging token. Unlike a ``pointer``, it may also be set on the last page."""
        for field in self._fields:
            has_value = not means_no_next_page(field.value) and field.value is not True
            if field.is_near and has_value and _is_token(field):
                return field
        return None

    def _highest(self, pattern: re.Pattern[str]) -> EnvelopeField | None:
        is_about_money = bool(self._named(_MONEY))
        counts = []
        for field in self._named(pattern):
            count = as_count(field.value)
            is_amount = is_about_money and field.name == "total"
            if count is not None and not is_amount:
                counts.append(EnvelopeField(field.path, field.name, count))
        return max(counts, key=lambda field: field.value, default=None)

    @property
    def total(self) -> EnvelopeField | None:
        """How many records there are on all pages."""
        things = folded(self._steps[-1]) or "records"  # as in total_orders beside orders
        return self._highest(_TOTAL) or self._highest(re.compile(f"total{things}(count)?|{things}(total)?count"))

    @property
    def count(self) -> EnvelopeField | None:
        """A field such as ``count``. Depending on the API it is the total, the page's length or the page size."""
        is_size = any(field.name == "start" for field in self._fields) and not self.page_size  # as in start=0&count=10
        return None if is_size else self._highest(_COUNT)

    @property
    def pages(self) -> EnvelopeField | None:
        return self._highest(_PAGES)

    @property
    def page_size(self) -> EnvelopeField | None:
        size = self._highest(PAGE_SIZE)
        return size if size and size.name not in ("count", "size", "first") else None

    @property
    def is_about_paging(self) -> bool:
        return any((self.more, self.says_last, self.pointer, self.has_empty_pointer, self.total, self.pages))

    @property
    def has_message(self) -> bool:
        said = self.body.items() if isinstance(self.body, dict) else ()
        return any(folded(name) in ("message", "msg", "detail") and _is_failure("error", text) for name, text in said)

    @property
    def error(self) -> EnvelopeField | None:
        """A failure that the body reports, whatever the HTTP status."""
        failures = []
        for field in self._possible_errors():
            if field.value is not MISSING and self._is_considered(field.path) and _is_failure(field.name, field.value):
                failures.append(field)
        return max(failures, key=lambda field: field.name.startswith("err"), default=None)

    def _possible_errors(self) -> Iterator[EnvelopeField]:
        """The fields that may report a failure.

        A nested ``status`` or ``error`` may describe the object that the records belong to, so nested fields count only
        if the response has no records.
        """
        places = [""]
        if value_at(self.body, ".".join(self._steps)) in (None, MISSING, []):
            places += ["meta", *(".".join(self._steps[:depth]) for depth in range(1, len(self._steps)))]
        yield EnvelopeField("_shards.failed", "error", value_at(self.body, "_shards.failed"))
        for place in places:
            within = value_at(self.body, place) if place else self.body
            if not isinstance(within, dict):
                continue
            for name, value in within.items():
                if name not in self._steps:
                    yield EnvelopeField(f"{place}.{name}".lstrip("."), folded(name), value)


def _fields(value: dict[str, Any], above: str, to_records: list[str], is_near: bool = True) -> Iterator[EnvelopeField]:
    """The fields of a body, without the records and without objects that hold another list with its own paging."""
    for key, item in value.items():
        path = f"{above}{key}"
        name = folded(key)
        if [key] == to_records[:1]:
            if isinstance(item, dict) and to_records[1:]:
                yield from _fields(item, f"{path}.", to_records[1:])
        elif isinstance(item, list):
            yield from _listed_links(item, path)
        elif not isinstance(item, dict):
            yield EnvelopeField(path, name, item, is_near)
        elif _NEXT.fullmatch(name) or name in ("continue", "lastevaluatedkey"):
            yield from (EnvelopeField(where, name, inner, is_near) for where, inner in leaves(item, path))
        elif name == "total" and "relation" in item:  # Elasticsearch
            yield EnvelopeField(f"{path}.value", name, item.get("value"), is_near)
        elif _ABOUT_PAGING.fullmatch(name):
            yield from _fields(item, f"{path}.", [], is_near)
        elif not any(isinstance(inner, list) for inner in item.values()):
            yield from _fields(item, f"{path}.", [], False)


def _is_token(field: EnvelopeField) -> bool:
    if field.name == "offset":
        return as_count(field.value) is None
    return bool(_TOKEN.fullmatch(field.name)) or (field.name == "token" and "pag" in field.path.lower())


def _listed_links(items: list[Any], path: str) -> Iterator[EnvelopeField]:
    for place in ("rel=next.href", "rel=Next.href", "rel=next.url", "rel=next.uri", "relation=next.url"):
        if (link := value_at(items, place)) is not MISSING:
            yield EnvelopeField(f"{path}.{place}", "next", link)


def _header_value(name: str, text: str) -> Any:
    if name.lower() == "content-range":
        return None if text.startswith("bytes") else text.rpartition("/")[2]
    if text.startswith("{") and re.fullmatch(r"(?i)(x-)?pag(ing|ination)", name):
        with suppress(ValueError):
            return json.loads(text)
    return text


def _is_failure(name: str, value: Any) -> bool:
    if name in ("ok", "success", "issuccess", "succeeded", "successful"):
        return as_flag(value) is False
    if name == "status" and isinstance(value, dict):
        return any(_is_failure(folded(inner), item) for inner, item in value.items())
    if name in ("status", "stat", "statuscode", "code", "result"):
        return bool(_FAILED.fullmatch(str(value))) or 400 <= (as_count(value) or 0) < 600
    if not _ERROR.fullmatch(name) or (name == "errors" and type(value) is int):  # a count of errors is a statistic
        return False
    if isinstance(value, dict):
        return _is_failure(name, value["code"]) if value.get("code") is not None else any(value.values())
    return bool(value) and not _NO_ERROR.fullmatch(str(value))
