"""An HTTP source, as a DAG author declares it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import SplitResult, parse_qs, parse_qsl, unquote

from airflow_incload.core.cursor import Lookback
from airflow_incload.core.errors import ConfigError, require
from airflow_incload.core.ports import Reader
from airflow_incload.core.registry import MASK
from airflow_incload.core.run import Run
from airflow_incload.core.watermark import Identity, digest
from airflow_incload.sources.http.options import ClientOptions, Query, split
from airflow_incload.sources.http.paging import Paging
from airflow_incload.sources.record_source.source import (
    CURSOR_FIELDS,
    CursorUnit,
    RecordSource,
    credentials,
    mapping,
    without_credentials,
)


class HttpSource(RecordSource):
    """The records of a JSON API. The cursor's arguments are ``RecordSource``'s.

    :param conn_id: An Airflow HTTP connection. Give this or ``url``.
    :param url: The API's address.
    :param endpoint: The path under that.
    :param params: Query parameters.
    :param headers: Headers, beyond the connection's.
    :param body: A JSON object to POST.
    :param records: The path to the list of records, as ``data.items``. By default the response is that list.
    :param paging: How to get the next page, as ``{"type": "token", "path": "meta.next", "param": "after"}``.
        By default a Link header is followed.
    :param cursor_param: The parameter that takes the watermark. ``body.since`` puts it into the body.
    :param end_param: The parameter that takes a backfill's end.
    :param timeout: Seconds that the server may be silent: the connection's setting, or else 60.
    :param retries: How often one request is tried again.
    :param max_pages: A read fails rather than go on for longer.
    """

    template_fields = ("conn_id", "url", "endpoint", "params", "headers", "body", "records", *CURSOR_FIELDS)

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
        paging: Mapping[str, Any] | None = None,
        cursor: str | None = None,
        cursor_param: str | None = None,
        end_param: str | None = None,
        initial_value: Any = None,
        lookback: Lookback | None = None,
        cursor_timezone: str | None = None,
        cursor_format: str | None = None,
        cursor_unit: CursorUnit | None = None,
        timeout: float | None = None,
        retries: int = 5,
        max_pages: int = 100_000,
    ) -> None:
        if (conn_id is None) == (url is None):
            raise ConfigError("HttpSource needs either conn_id or url.")
        if cursor is None and (cursor_param or end_param):
            raise ConfigError("cursor_param and end_param take values of the cursor, but no cursor is set.")
        for what, value, least in (("retries", retries, 0), ("max_pages", max_pages, 1)):
            if not isinstance(value, int) or value < least:
                raise ConfigError(f"{what} is {value!r}. Give a whole number from {least} up.")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise ConfigError(f"timeout is {timeout!r}. Give a number of seconds above 0.")
        self.conn_id = conn_id
        self.url = url
        self.endpoint = endpoint
        self.params = mapping(params, "params")
        self.headers = mapping(headers, "headers")
        self.body = None if body is None else mapping(body, "body")
        self.records = records
        self.paging = Paging.of(mapping(paging, "paging"))
        super().__init__(cursor, initial_value, lookback, cursor_timezone, cursor_format, cursor_unit)
        self.cursor_param = cursor_param
        self.end_param = end_param
        self.timeout = timeout
        self.retries = retries
        self.max_pages = max_pages

    @property
    def address(self) -> SplitResult:
        return split(self.url or "", "url")

    @property
    def path(self) -> str:
        """Under the connection, or under the URL's host."""
        parts = (self.address.path, split(self.endpoint, "endpoint").path)
        return "/".join(filter(None, (part.strip("/") for part in parts)))

    @property
    def _query_string(self) -> str:
        return "&".join(text.partition("?")[2] for text in (self.url or "", self.endpoint))

    def identity(self) -> Identity:
        selection = [
            without_credentials(o) for o in (parse_qs(self._query_string), self.params, self.headers, self.body or {})
        ]
        scope = digest(selection, self.records) if any(selection) or self.records else ""
        origin = self.conn_id or "http"
        return Identity(".".join(filter(None, [origin, self.path])), f"{origin}/{self.path}", scope)

    def secrets(self) -> list[str]:
        """Asked for before the fields are rendered, when ``url`` need not be a URL yet."""
        options = (dict(parse_qsl(self._query_string)), self.params, self.headers, self.body or {})
        # A login without a password is a key.
        logins = re.findall(r"^\w+://(?:[^:/@]*:(?!@))?([^/]+?):?@", self.url or "")
        return [*(secret for each in options for secret in credentials(each)), *logins, *map(unquote, logins)]

    def shown(self) -> dict[str, Any]:
        shown = {**super().shown(), "endpoint": self.endpoint.partition("?")[0], "paging": self.paging.options}
        if self.url:
            address, _, query = self.url.partition("?")
            shown["url"] = MASK if "@" in query else re.sub(r"(?s)(^|(?<=://))(?!\w+://).*@", f"{MASK}@", address)
        return shown

    @contextmanager
    def open(self, run: Run) -> Iterator[Reader]:
        require("requests", "http")
        from airflow_incload.sources.http.client import connect
        from airflow_incload.sources.http.reader import HttpReader

        options = ClientOptions(
            conn_id=self.conn_id,
            address=self.address,
            endpoint=self.endpoint,
            headers=self.headers,
            timeout=self.timeout,
            retries=self.retries,
        )
        query = Query(
            params=self.params,
            body=self.body,
            cursor_param=self.cursor_param,
            end_param=self.end_param,
            records=self.records,
            paging=self.paging,
            max_pages=self.max_pages,
        )
        with connect(options, run) as client:
            yield HttpReader(self, query, options.address, client, run)
