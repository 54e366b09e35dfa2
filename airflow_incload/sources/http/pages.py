"""Reads the pages of one list to its end, so that each record comes once even while the list changes."""

from __future__ import annotations

from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from airflow_incload.core.errors import ConfigError, DataError, IncloadError, TransientError
from airflow_incload.core.stream import digest
from airflow_incload.sources.http.client import Client
from airflow_incload.sources.http.completeness import Completeness, asked_size
from airflow_incload.sources.http.drift import IdlePages, PageDrift
from airflow_incload.sources.http.envelope import Envelope
from airflow_incload.sources.http.options import Query
from airflow_incload.sources.http.paging import Page
from airflow_incload.sources.http.paths import MISSING, leaves, value_at
from airflow_incload.sources.http.request import Request, url_of
from airflow_incload.sources.http.transport import Response

_GONE = (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
_OUT_OF_RANGE = (400, 416, 422)
_EMPTY_PAGES_AFTER_A_FLAG = 100
_EMPTY_PAGES_AFTER_A_POINTER = 3


class Pages:
    """Yields the records of each page, and raises if the read was incomplete. It can be iterated only once."""

    def __init__(self, client: Client, query: Query, request: Request, label: str) -> None:
        self.client = client
        self.query = query
        self.paging = query.paging
        self.label = label
        self.request = self.paging.numbered(request, 0, 0) if self.paging.is_numbered else request
        self.drift = PageDrift(query.cursor)
        self.progress = Completeness(self.paging, label)
        self.is_missing = False
        """Whether the endpoint was not found, which ``skip_missing`` allows."""
        self.unproven_length: int | None = None
        """The number of records on the only page, if no paging was set and nothing showed that the page is the last."""
        self._request_digests: set[str] = set()
        self._idle = IdlePages()

    def __iter__(self) -> Iterator[list[Any]]:
        page = self._first_page()
        self._count(page)
        yield page.records
        while following := self._next_request(page):
            number = self.progress.pages
            before = page
            page = self._next_page(following, page)
            may_shift = self._may_shift(before, following)
            again = self._get(before.request, number) if may_shift else before
            hashes = self.drift.hashes
            if page.records and hashes(page.records) == hashes(before.records) == hashes(again.records):
                if self.progress.is_known_last(again):  # some APIs repeat the last page for any number beyond it
                    break
                raise self._loop(f"page {number + 1} has the same records as the one before")
            self._check_blank(page, again)
            self._count(page)
            if may_shift:
                yield self.drift.realigned(before.records, again.records, page.records, f"{self.label}, page {number}")
            else:
                yield page.records
        self.progress.check_total(self.drift.seen)

    def _may_shift(self, page: Page, following: Request) -> bool:
        """Whether records may slide between this page and the next, so that this one must be fetched again."""
        if not self.paging.recheck or self.paging.type == "scroll" or not page.records:
            return False
        return following.differs_by_a_number(page.request)

    def _count(self, page: Page) -> None:
        self.progress.add(page)
        self._idle.add(self.drift.hashes(page.records))

    def _first_page(self) -> Page:
        self._request_digests.add(_digest_of(self.request))
        response = self._send(self.request, 1)
        if response.status_code in _GONE and self.query.parent:
            if not self.query.skip_missing:
                raise TransientError(
                    f"{self.label}: {self.client.describe(response)}. The parent may just have been deleted. Otherwise "
                    "check endpoint, or set skip_missing=True if this is how the API says that a parent has no "
                    "children; nothing was loaded."
                )
            self.is_missing = True
            return self._empty_page(self.request, response)
        page = self._parse(self.request, response, 1)
        if self.paging.type == "page" and self.paging.start is None and page.envelope.says_not_first:
            raise ConfigError(f"{self.label}: the API says that page 1 is not its first. Set paging's start to 0.")
        return page

    def _next_request(self, page: Page) -> Request | None:
        """The request for the page after this one, or None if this one is the last."""
        paging = self.paging
        progress = self.progress
        if paging.type == "none" or self.query.one_record or paging.is_over(page, progress.pages, progress.records):
            return None
        following = self._request_after(page)
        is_same_request = following == page.request
        if page.was_repeated and progress.pages > 1 and (paging.type == "scroll" or is_same_request):
            raise self._lost_page()
        if following is None:
            progress.check_last(page)
            self._check_full(page)
            self._note_if_unproven(page)
            return None
        if not page.records and not progress.firm_sign(page) and (is_same_request or page.envelope.says_last):
            return None  # the API has no more records for now
        may_reuse_token = is_same_request and page.records and paging.type in ("token", "scroll")
        if _digest_of(following) in self._request_digests and not may_reuse_token:
            if progress.is_known_last(page):
                return None
            raise self._loop(f"page {progress.pages} leads back to a page that was read")
        self._check_page_limits()
        return following

    def _request_after(self, page: Page) -> Request | None:
        """The request that the paging gives after this page, before it is checked for loops."""
        paging = self.paging
        progress = self.progress
        if not paging.is_numbered:
            return paging.pointed_to(page, url_of(self.client.base, paging.endpoint))
        if not page.records:
            may_be_gap = paging.type == "page" and progress.empty_pages <= self._empty_pages_allowed(page)
            if not may_be_gap:
                return None
        return paging.numbered(page.request, progress.pages, progress.records)

    def _check_page_limits(self) -> None:
        if self._idle.count > self.paging.max_idle_pages:
            raise DataError(
                f"{self.label}: {self._idle.count:,} pages in a row had no new record, and the API still offers more. "
                "Check paging: has_more or is_last can end it. If the API really has such gaps, raise paging's "
                "max_idle_pages; nothing was loaded."
            )
        if self.progress.pages >= self.query.max_pages:
            raise DataError(
                f"{self.label}: there are more than {self.progress.pages:,} pages. Raise max_pages if that is expected."
            )

    def _empty_pages_allowed(self, page: Page) -> int:
        """How many empty pages in a row to read past.

        An API that filters after paging can return some before the end.
        """
        if self.progress.firm_sign(page):
            return _EMPTY_PAGES_AFTER_A_FLAG
        return _EMPTY_PAGES_AFTER_A_POINTER if self.progress.sign(page) else 0

    def _next_page(self, request: Request, before: Page) -> Page:
        self._request_digests.add(_digest_of(request))
        number = self.progress.pages + 1
        response = self._send(request, number)
        if response.was_repeated and request == before.request:
            raise self._lost_page()
        is_beyond = response.status_code in _OUT_OF_RANGE and self.progress.is_known_last(before)
        if self.paging.is_numbered and (response.status_code == HTTPStatus.NOT_FOUND or is_beyond):
            return self._empty_page(request, response)
        return self._parse(request, response, number)

    def _check_blank(self, page: Page, before: Page) -> None:
        """Fail if a page is blank although the page before promised more.

        A link or token alone is no such promise, because it may lead to an empty last page.
        """
        if not self.paging.is_blank(page):
            return
        progress = self.progress
        what = f"{self.label}, page {self.progress.pages + 1}"
        is_gone = page.status == HTTPStatus.NOT_FOUND
        is_doubtful = is_gone or (page.envelope.has_message and not self.paging.is_numbered)
        sign = progress.sign(before) if is_doubtful else progress.firm_sign(before)
        if sign:
            raise TransientError(
                f"{what} is {'not found' if is_gone else 'blank'}, although the page before has {sign.path}. If "
                "the last page always has that field, list it in paging's ignore; nothing was loaded."
            )
        if is_gone and self.paging.type == "page" and not progress.is_known_last(before):
            beyond = self.paging.numbered(page.request, progress.pages + 1, 0)
            number = progress.pages + 2
            response = self._send(beyond, number)
            if response.is_ok and self._parse(beyond, response, number).records:
                raise TransientError(f"{what} is not found, but the page after it has records; nothing was loaded.")

    def _check_full(self, page: Page) -> None:
        """Fail if a full first page may have been cut off silently.

        A request for a smaller page shows whether this API says when more records follow.
        """
        size = asked_size(page.request)
        if size is None or size.value != len(page.records):
            return
        if size.value <= 1 or not self.progress.is_unproven(page):
            return
        smaller = page.request.with_param(size.path, size.value - 1)
        response = self._send(smaller, 1)
        if not response.is_ok:
            return
        probe = self._parse(smaller, response, 1)
        count = probe.envelope.count
        counts_them_all = count and count.value == size.value
        points_on = self.paging.pointed_to(probe, "") or self.progress.sign(probe)
        if len(probe.records) < size.value and not points_on and not counts_them_all:
            raise self.progress.full_page(size)

    def _note_if_unproven(self, page: Page) -> None:
        asked = asked_size(page.request)
        stated = page.envelope.page_size
        was_probed = asked is not None and asked.value == len(page.records)
        has_room = stated is not None and stated.value > len(page.records)
        if self.progress.is_unproven(page) and not (self.query.is_paging_chosen or was_probed or has_room):
            self.unproven_length = len(page.records)

    def _loop(self, found: str) -> DataError:
        return DataError(f"{self.label}: the paging goes in a loop: {found}. Check paging; nothing was loaded.")

    def _lost_page(self) -> TransientError:
        return TransientError(
            f"{self.label}: a request failed in the middle of a scroll, which may have moved past a page. The read "
            "must begin again; nothing was loaded."
        )

    def _send(self, request: Request, number: int) -> Response:
        def reported(response: Response) -> str | None:
            error = self._envelope(response).error
            return self.client.secrets.quoted({error.path: error.value}) if error else None

        return self.client.get(request, f"{self.label}, page {number}", reported)

    def _get(self, request: Request, number: int) -> Page:
        return self._parse(request, self._send(request, number), number)

    def _envelope(self, response: Response) -> Envelope:
        """A response that is itself the record has no envelope, unless it holds little more than an error."""
        body = response.body
        is_record = self.query.one_record and not self.query.records and not _is_only_an_error(body)
        return Envelope(None if is_record else body, response.headers, self.query.records or "", self.paging.ignore)

    def _empty_page(self, request: Request, response: Response) -> Page:
        return Page(request, response.url, Envelope(None, {}, ""), [], status=response.status_code)

    def _parse(self, request: Request, response: Response, number: int) -> Page:
        """Parse a response. After a good first page the options are known to be right, so errors are retryable."""
        what = f"{self.label}, page {number}"
        path = self.query.records
        is_later = self.progress.pages > 0
        self._check_is_json(response, what, is_later)
        envelope = self._envelope(response)
        records = value_at(response.body, path) if path else response.body
        # Some APIs leave out a list that would be empty.
        is_left_out = envelope.is_about_paging if is_later else bool(envelope.total and not envelope.total.value)
        if records is None or response.body in ({}, None) or (records is MISSING and is_left_out):
            records = []
        elif self.query.one_record and isinstance(records, dict):
            records = [records]
        if not isinstance(records, list):
            lists = ", ".join(where or "the top" for where, value in leaves(response.body) if isinstance(value, list))
            error = TransientError if is_later else ConfigError
            raise error(
                f"{what} has no list at {path or 'the top'}. Set records to the path of the records (lists in the "
                f"response: {lists or 'none'}), or one_record=True for a single object; nothing was loaded."
            )
        return Page(request, response.url, envelope, records, was_repeated=response.was_repeated)

    def _check_is_json(self, response: Response, what: str, is_later: bool) -> None:
        """Fail unless the request succeeded and its body is JSON within the limits."""
        error: type[IncloadError]
        if not response.is_ok:
            advice = "the credentials" if response.status_code in (401, 403) else "the endpoint and the parameters"
            error = TransientError if is_later and response.status_code in _GONE else ConfigError
            raise error(f"{what}: {self.client.describe(response)}. Check {advice}; nothing was loaded.")
        if response.excess:
            raise DataError(f"{what} {response.excess}. Ask for fewer records or fields in params; nothing was loaded.")
        if response.body is MISSING:
            kind = response.headers.get("Content-Type", "no Content-Type")
            error = TransientError if is_later else DataError
            raise error(f"{what} is not JSON ({kind}); nothing was loaded.")


def _is_only_an_error(body: Any) -> bool:
    if not isinstance(body, dict) or len(body) > 3 or "id" in body:
        return False
    return "error" in body or "errors" in body


def _digest_of(request: Request) -> str:
    return digest(request.url, request.body, request.headers)
