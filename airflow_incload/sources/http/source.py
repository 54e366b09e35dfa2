"""An HTTP source, as a DAG author declares it."""

from __future__ import annotations

import copy
import inspect
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any, Unpack
from urllib.parse import SplitResult, parse_qs, parse_qsl, unquote

from airflow_incload.core.arguments import mapping
from airflow_incload.core.cursor import Lookback
from airflow_incload.core.errors import ConfigError, require
from airflow_incload.core.ports import Reader
from airflow_incload.core.registry import MASK, arguments_of
from airflow_incload.core.run import Run
from airflow_incload.core.stream import Identity, digest
from airflow_incload.sources.column_rules.rules import ColumnRules
from airflow_incload.sources.column_rules.source import RuleArguments, takes_column_rules
from airflow_incload.sources.flatten import Flatten, FlattenOption
from airflow_incload.sources.http.children import placeholders
from airflow_incload.sources.http.masking import Secrets
from airflow_incload.sources.http.options import ClientOptions, Query
from airflow_incload.sources.http.paging import Paging
from airflow_incload.sources.http.request import split
from airflow_incload.sources.nesting import parse_child_tables
from airflow_incload.sources.record_source.source import (
    CURSOR_FIELDS,
    CursorUnit,
    RecordSource,
    credentials,
    without_credentials,
)

CURSOR_ARGUMENTS = (*CURSOR_FIELDS, "cursor_unit", "cursor_param", "end_param")
"""The arguments that a child endpoint leaves to its parent."""
CHILD_ARGUMENTS = ("parent", "parent_prefix", "skip_missing")
_CLIENT_ARGUMENTS = ("timeout", "retries", "rate_limit", "max_wait")


class HttpSource(RecordSource):
    """The records of a JSON API. It needs the ``http`` extra.

    :param conn_id: An Airflow HTTP connection. Give this or ``url``.
    :param url: The API's address.
    :param endpoint: The path under that address.
    :param params: Query parameters, sent with each request.
    :param headers: Headers, beyond the connection's. The ``User-Agent`` is ``airflow-incload/<version>`` unless you set
        one.
    :param body: A JSON object. With it, requests are POSTs.
    :param records: The path to the list of records, such as ``data.items``. By default the response is that list.
    :param one_record: The response, or what is at ``records``, is one record and not a list.
    :param flatten: How many levels of nested objects become columns, or True for all.
    :param child_tables: Fields whose lists become tables of their own, such as ``["line_items"]``. A path such as
        ``line_items.discounts`` leads to a list inside another, or inside an object.
    :param paging: How to get the next page, such as ``{"type": "token", "path": "meta.next", "param": "after"}``. By
        default a ``Link`` header is followed.
    :param cursor_param: The parameter that takes the watermark less the lookback. Without it every page is read, and
        old records are dropped.
    :param end_param: The parameter that takes a backfill's end. Without it later records are read and dropped.
    :param parent: Another HttpSource, or its arguments. This source is then read once for each parent record, whose
        fields fill placeholders such as ``/orders/{id}/items``.
    :param parent_prefix: The prefix under which each row gets those fields and the parent's cursor.
    :param skip_missing: Take a 404 to mean that a parent has no children.
    :param rate_limit: The most requests to send in a second.
    :param max_wait: The most seconds to wait when the server asks for a pause.
    :param timeout: The seconds that the server may be silent: by default the connection's setting, or 60. A whole page
        may take ten times that.
    :param retries: How many more times a failed request is tried.
    :param max_pages: The read fails beyond this many pages.
    """

    template_fields = ("conn_id", "url", "endpoint", "params", "headers", "body", "records", "parent", *CURSOR_FIELDS)

    @takes_column_rules
    def __init__(
        self,
        *,
        conn_id: str | None = None,
        url: str | None = None,
        endpoint: str = "",
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, Any] | None = None,
        body: Mapping[str, Any] | None = None,
        records: str | None = None,
        one_record: bool = False,
        flatten: FlattenOption = None,
        child_tables: Sequence[str] | None = None,
        paging: Mapping[str, Any] | None = None,
        cursor: str | None = None,
        cursor_param: str | None = None,
        end_param: str | None = None,
        initial_value: Any = None,
        lookback: Lookback | None = None,
        cursor_timezone: str | None = None,
        cursor_format: str | None = None,
        cursor_unit: CursorUnit | None = None,
        parent: HttpSource | Mapping[str, Any] | None = None,
        parent_prefix: str = "parent_",
        skip_missing: bool = False,
        rate_limit: float | None = None,
        max_wait: float = 3_600,
        timeout: float | None = None,
        retries: int = 5,
        max_pages: int = 100_000,
        **rules: Unpack[RuleArguments],
    ) -> None:
        self.parent = _as_source(parent, conn_id, url)
        if self.parent and conn_id is None and url is None:
            conn_id = self.parent.conn_id
            url = self.parent.url
        self.conn_id: str | None = conn_id
        self.url: str | None = url
        self.endpoint = endpoint
        self.params = mapping(params, "params")
        self.headers = mapping(headers, "headers")
        self.body = None if body is None else mapping(body, "body")
        self.records = records
        self.one_record = one_record
        self.flatten = flatten
        self.child_tables = parse_child_tables(child_tables)
        self.paging = Paging.of(mapping(paging, "paging"))
        self._is_paging_chosen = "type" in (paging or {})
        super().__init__(cursor, initial_value, lookback, cursor_timezone, cursor_format, cursor_unit)
        self.cursor_param = cursor_param
        self.end_param = end_param
        self.parent_prefix = parent_prefix
        self.skip_missing = skip_missing
        self.rate_limit = rate_limit
        self.max_wait = max_wait
        self.timeout = timeout
        self.retries = retries
        self.max_pages = max_pages
        self._set_rules(rules)
        self._check()

    def _check(self) -> None:
        if (self.conn_id is None) == (self.url is None):
            raise ConfigError("HttpSource needs either conn_id or url.")
        if self.parent:
            self._check_child(self.parent)
        elif self.skip_missing or re.match(r"[^?]*/\{[A-Za-z_][\w.]*\}", self.endpoint):
            raise ConfigError("skip_missing and placeholders such as {id} are for a child endpoint. Set its parent.")
        if self.cursor is None and (self.cursor_param or self.end_param):
            raise ConfigError("cursor_param and end_param take values of the cursor, but no cursor is set.")
        for what, least in (("retries", 0), ("max_pages", 1)):
            value = getattr(self, what)
            if not isinstance(value, int) or value < least:
                raise ConfigError(f"{what} is {value!r}. Give a whole number from {least} up.")
        for what, unit in (("timeout", "seconds"), ("max_wait", "seconds"), ("rate_limit", "requests a second")):
            value = getattr(self, what)
            is_unset = value is None and what != "max_wait"
            if not (is_unset or (isinstance(value, int | float) and 0 < value < math.inf)):
                raise ConfigError(f"{what} is {value!r}. Give a number of {unit} above 0.")
        Flatten.of(self.flatten)

    def _check_child(self, parent: HttpSource) -> None:
        if self.conn_id != parent.conn_id:
            raise ConfigError("A child endpoint uses its parent's connection. Leave out its conn_id and url.")
        if own := next((name for name in CURSOR_ARGUMENTS if getattr(self, name) is not None), None):
            raise ConfigError(
                f"A child endpoint has no {own} of its own, since a new parent may bring old children. Set it on the "
                "parent, or leave it out to read all children on every run."
            )
        if not (fields := placeholders(f"{self.url or ''} {self.endpoint}", self.params, self.body)):
            raise ConfigError("A child endpoint must name a field of its parent, as in /orders/{id}/items.")
        if not (isinstance(self.parent_prefix, str) and self.parent_prefix):
            raise ConfigError(f"parent_prefix is {self.parent_prefix!r}. Give text, such as 'order_'.")
        for name in filter(None, [*fields, parent._query().cursor_column]):
            column = self._query().column_for(name)
            if parent.column_rules().hides(name) and not self.column_rules().hides(column):
                raise ConfigError(f"The parent hides {name}, which its children get as {column}. Mask that one too.")

    @property
    def _lineage(self) -> list[HttpSource]:
        """The outermost parent first, and this source last."""
        return [*self.parent._lineage, self] if self.parent else [self]

    @property
    def address(self) -> SplitResult:
        return split(self.url or "", "url")

    @property
    def path(self) -> str:
        """The endpoint's path under the connection, or under the URL's host."""
        parts = (self.address.path, split(self.endpoint, "endpoint").path)
        return "/".join(filter(None, (part.strip("/") for part in parts)))

    @property
    def _query_string(self) -> str:
        return "&".join(text.partition("?")[2] for text in (self.url or "", self.endpoint))

    def identity(self) -> Identity:
        options = (parse_qs(self._query_string), self.params, self.headers, self.body or {})
        selection = list(map(without_credentials, options))
        scope = digest(selection, self.records) if any(selection) or self.records else ""
        if self.parent:
            parent = self.parent.identity()
            scope = digest(scope, parent.place, parent.scope)
        origin = self.conn_id or "http"
        return Identity(".".join(filter(None, [origin, self.path])), f"{origin}/{self.path}", scope)

    def column_rules(self) -> ColumnRules:
        flatten = Flatten.of(self.flatten)
        return replace(super().column_rules(), separator=flatten.separator if flatten else None)

    def secrets(self) -> list[str]:
        secrets = []
        for source in self._lineage:
            secrets += source._credentials()
            secrets += RecordSource.secrets(source)
        return secrets

    def _credentials(self) -> list[str]:
        """The credentials in the arguments. It is called before they are rendered, so ``url`` may be a template."""
        options = (dict(parse_qsl(self._query_string)), self.params, self.headers, self.body or {})
        # A login without a password is a key.
        logins = re.findall(r"^\w+://(?:[^:/@]*:(?!@))?([^/]+?):?@", self.url or "")
        return [*chain.from_iterable(map(credentials, options)), *logins, *map(unquote, logins)]

    def shown(self) -> dict[str, Any]:
        shown = {**super().shown(), "endpoint": self.endpoint.partition("?")[0], "paging": self.paging.options}
        if self.parent:
            shown["parent"] = self.parent.shown()
        if isinstance(self.flatten, Mapping):
            shown["flatten"] = dict(self.flatten)
        if self.url:
            address, _, query = self.url.partition("?")
            shown["url"] = MASK if "@" in query else re.sub(r"(?s)(^|(?<=://))(?!\w+://).*@", f"{MASK}@", address)
        return shown

    @contextmanager
    def open(self, run: Run) -> Iterator[Reader]:
        require("requests", "http")
        from airflow_incload.sources.http.connection import connect
        from airflow_incload.sources.http.reader import HttpReader

        query = self._query()
        root = self._lineage[0]
        source = copy.copy(self)
        vars(source).update({name: getattr(root, name) for name in CURSOR_ARGUMENTS}, cursor=query.cursor_column)
        with connect(self._client_options(), run) as client:
            self._mask_in_errors(client.secrets)
            yield source._with_rules(HttpReader(source, query, client, run), run)

    def _client_options(self) -> ClientOptions:
        """A child's own setting counts if it has one, and otherwise its parent's."""
        given: dict[str, Any] = {}
        sent = []
        for source in self._lineage:
            given |= arguments_of(source)
            sent += source._credentials()
        limits = {name: given.get(name, getattr(self, name)) for name in _CLIENT_ARGUMENTS}
        address = self._lineage[0].address
        return ClientOptions(conn_id=self.conn_id, address=address, secrets=self.secrets(), credentials=sent, **limits)

    def _mask_in_errors(self, secrets: Secrets) -> None:
        """Keep the hidden fields and possible credentials of this source and its parents out of quoted responses."""
        every_rules = [source.column_rules() for source in self._lineage]
        secrets.hides_field = lambda name: any(rules.may_hide(name) for rules in every_rules)
        for source in self._lineage:
            in_url = (value for _, value in parse_qsl(source._query_string))
            secrets.add_possible(*source.headers.values(), *source.params.values(), *in_url)

    def _query(self) -> Query:
        parent = self.parent._query() if self.parent else None
        return Query(
            label=self.identity().label,
            address=self.address if self.url else None,
            endpoint=self.endpoint,
            params=self.params,
            headers={**(parent.headers if parent else {}), **self.headers},
            body=self.body,
            cursor=self.cursor,
            cursor_param=self.cursor_param,
            end_param=self.end_param,
            records=self.records,
            one_record=self.one_record,
            flatten=Flatten.of(self.flatten),
            paging=self.paging,
            is_paging_chosen=self._is_paging_chosen,
            max_pages=self.max_pages,
            parent=parent,
            parent_prefix=self.parent_prefix,
            skip_missing=self.skip_missing,
        )


def _as_source(parent: Any, conn_id: str | None, url: str | None) -> HttpSource | None:
    """The parent as a source. One that is given as a mapping uses its child's connection, unless it names its own."""
    if parent is None or isinstance(parent, HttpSource):
        return parent
    arguments = mapping(parent, "parent")
    if unknown := next((name for name in arguments if name not in inspect.signature(HttpSource).parameters), None):
        raise ConfigError(f"parent takes no {unknown}. It takes the arguments of an HTTP source.")
    place: dict[str, Any] = {} if arguments.keys() & {"conn_id", "url"} else {"conn_id": conn_id, "url": url}
    return HttpSource(**place, **arguments)
