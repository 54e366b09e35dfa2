"""Walks an API's pages, so that each record comes once even while the list changes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from typing import Any
from urllib.parse import SplitResult

from airflow_incload.core.errors import ConfigError, DataError
from airflow_incload.core.facts import Origin
from airflow_incload.core.run import Run
from airflow_incload.core.watermark import digest
from airflow_incload.sources.cells import to_json
from airflow_incload.sources.http.client import Client
from airflow_incload.sources.http.drift import PageDrift
from airflow_incload.sources.http.options import Query
from airflow_incload.sources.http.paging import Page, Request
from airflow_incload.sources.http.paths import MISSING, dig, leaves
from airflow_incload.sources.record_source.reader import Fetched, RecordReader
from airflow_incload.sources.record_source.source import RecordSource
from airflow_incload.sources.records import Broken, Records


class HttpReader(RecordReader):
    def __init__(self, source: RecordSource, query: Query, address: SplitResult, client: Client, run: Run) -> None:
        super().__init__(source, run)
        self.query, self.client, self.label = query, client, source.identity().label
        self.is_told = bool(query.cursor_param)
        # A connection names an API wherever it moves. Another host in a URL may as well be another API.
        self.server = address.netloc.rpartition("@")[2]

    @property
    def origin(self) -> Origin:
        return Origin(digest(self.client.url))

    def fetch(self, records: Records, since: Any, until: Any) -> Fetched:
        query, at_once, drift = self.query, None, PageDrift(self.options.cursor)
        request = Request(self.client.url, query.body).asking(query.params)
        for param, bound in ((query.cursor_param, since), (query.end_param, until)):
            if param and bound is not None:
                request = request.having(param, self._as_text(bound))
        for number, found in enumerate(self._pages(query.paging.first(request), drift), 1):
            for record in found:
                if isinstance(record, dict):
                    records.add(self._with_cursor(record))
                else:
                    records.add(Broken("it is not a JSON object", to_json(record)), f"page {number}")
            at_once = records.rows if at_once is None else at_once
            self.run.advance(len(found))
        return Fetched(self.client.clock, at_once, drift.seen)

    def _as_text(self, bound: Any) -> Any:
        if not isinstance(bound, date):
            return bound
        form = self.options.cursor_format
        return bound.strftime(form) if form else bound.isoformat().replace("+00:00", "Z")

    def _with_cursor(self, record: dict[str, Any]) -> dict[str, Any]:
        """A cursor inside a nested object gets a column of its own."""
        if (name := self.options.cursor) and name not in record and (value := dig(record, name)) is not MISSING:
            return {**record, name: value}
        return record

    def _pages(self, request: Request, drift: PageDrift) -> Iterator[list[Any]]:
        paging, asked = self.query.paging, {digest(request.url, request.body)}
        page = self._get(request, 1)
        yield page.records
        count = len(page.records)
        while following := paging.after(page, number := len(asked), count):
            if following == page.request and not page.records:  # an API's way to say that it has no more for now
                return
            if (mark := digest(following.url, following.body)) in asked:
                raise self._loop(f"page {number} leads back to a page that was read")
            if number >= self.query.max_pages:
                raise DataError(
                    f"{self.label}: there are more than {number:,} pages. Raise max_pages if that is right."
                )
            asked.add(mark)
            before, page = page, self._get(following, number + 1)
            count += len(page.records)
            may_shift = paging.recheck and before.records and following.counts_on_from(before.request)
            again = self._get(before.request, number) if may_shift else before
            if page.records and drift.marks(page.records) == drift.marks(before.records) == drift.marks(again.records):
                raise self._loop(f"page {number + 1} has the same records as the one before")
            what = f"{self.label}, page {number}"
            yield drift.realigned(before.records, again.records, page.records, what) if may_shift else page.records

    def _loop(self, found: str) -> DataError:
        return DataError(f"{self.label}: the paging goes in a loop: {found}. Check paging; nothing was loaded.")

    def _get(self, request: Request, number: int) -> Page:
        what, path = f"{self.label}, page {number}", self.query.records
        page = self.client.get(request, what)
        found = dig(page.body, path) if path else page.body
        if found is None or page.body == {}:
            return page
        if not isinstance(found, list):
            lists = ", ".join(where or "the top" for where, value in leaves(page.body) if isinstance(value, list))
            raise ConfigError(
                f"{what} has no list at {path or 'the top'}. Set records to the path of the records "
                f"(lists in the response: {lists or 'none'}); nothing was loaded."
            )
        return replace(page, records=found)
