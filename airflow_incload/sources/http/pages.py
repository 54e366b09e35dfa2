"""Walks the pages of one list to its end, so that each record comes once even while the list changes."""

from __future__ import annotations

from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from airflow_incload.core.errors import ConfigError, DataError, TransientError
from airflow_incload.core.watermark import digest
from airflow_incload.sources.http.client import Client
from airflow_incload.sources.http.completeness import Progress, asked_size
from airflow_incload.sources.http.drift import PageDrift
from airflow_incload.sources.http.envelope import Envelope
from airflow_incload.sources.http.options import Query
from airflow_incload.sources.http.paging import Page
from airflow_incload.sources.http.paths import MISSING, dig, leaves
from airflow_incload.sources.http.request import Request, url_of
from airflow_incload.sources.http.transport import Answer

_GONE = (HTTPStatus.NOT_FOUND, HTTPStatus.GONE)
_OUT_OF_RANGE = (400, 416, 422)
_EMPTY_PAGES_AFTER_A_FLAG = 100
_EMPTY_PAGES_AFTER_A_POINTER = 3


class Pages:
    """Iterate once, for the records of each page. It ends only if they were all."""

    def __init__(self, client: Client, query: Query, request: Request, label: str) -> None:
        self.client, self.query, self.paging, self.label = client, query, query.paging, label
        self.request = self.paging.numbered(request, 0, 0) if self.paging.is_numbered else request
        self.drift = PageDrift(query.cursor)
        self.progress = Progress(self.paging, label)
        self.is_missing = False
        """The list itself was not found, which ``skip_missing`` allows."""
        self._asked: set[str] = set()

    def __iter__(self) -> Iterator[list[Any]]:
        page = self._first()
        self.progress.add(page)
        yield page.records
        while following := self._following(page):
            number = self.progress.pages
            before, page = page, self._next(following, page)
            rechecks = self.paging.recheck and self.paging.type != "scroll"
            may_shift = rechecks and before.records and following.counts_on_from(before.request)
            again = self._get(before.request, number) if may_shift else before
            marks = self.drift.marks
            if page.records and marks(page.records) == marks(before.records) == marks(again.records):
                if self.progress.is_known_last(again):  # some APIs answer with the last page for any beyond it
                    break
                raise self._loop(f"page {number + 1} has the same records as the one before")
            self._check_blank(page, again)
            self.progress.add(page)
            what = f"{self.label}, page {number}"
            yield self.drift.realigned(before.records, again.records, page.records, what) if may_shift else page.records
        self.progress.check_total(self.drift.seen)

    def _first(self) -> Page:
        self._asked.add(_mark(self.request))
        answer = self._send(self.request, 1)
        if answer.status_code in _GONE and self.query.parent:
            if not self.query.skip_missing:
                raise TransientError(
                    f"{self.label}: {self.client.trouble(answer)}. The parent may just have been deleted. Otherwise "
                    "check endpoint, or set skip_missing=True if that is how the API says 'none'; nothing was loaded."
                )
            self.is_missing = True
            return self._nothing(self.request, answer)
        page = self._page(self.request, answer, 1)
        if self.paging.type == "page" and self.paging.start is None and page.envelope.says_not_first:
            raise ConfigError(f"{self.label}: the API says that page 1 is not its first. Set paging's start to 0.")
        return page

    def _following(self, page: Page) -> Request | None:
        paging, progress = self.paging, self.progress
        if paging.type == "none" or self.query.one_record or paging.is_over(page, progress.pages, progress.records):
            return None
        if paging.is_numbered:
            goes_on = page.records or (paging.type == "page" and progress.empty_pages <= self._patience(page))
            following = paging.numbered(page.request, progress.pages, progress.records) if goes_on else None
        else:
            following = paging.pointed_to(page, url_of(self.client.base, paging.endpoint))
        stays = following == page.request
        if page.was_repeated and progress.pages > 1 and (paging.type == "scroll" or stays):
            raise self._lost_page()
        if following is None:
            progress.check_last(page)
            self._check_full(page)
            return None
        if not page.records and not progress.firm_sign(page) and (stays or page.envelope.says_last):
            return None  # an API's way to say that it has no more for now
        if _mark(following) in self._asked and not (stays and page.records and paging.type in ("token", "scroll")):
            if progress.is_known_last(page):
                return None
            raise self._loop(f"page {progress.pages} leads back to a page that was read")
        if progress.pages >= self.query.max_pages:
            raise DataError(
                f"{self.label}: there are more than {progress.pages:,} pages. Raise max_pages if that is right."
            )
        return following

    def _patience(self, page: Page) -> int:
        """An API that filters after it pages has empty pages before the end."""
        if self.progress.firm_sign(page):
            return _EMPTY_PAGES_AFTER_A_FLAG
        return _EMPTY_PAGES_AFTER_A_POINTER if self.progress.sign(page) else 0

    def _next(self, request: Request, before: Page) -> Page:
        self._asked.add(_mark(request))
        answer = self._send(request, number := self.progress.pages + 1)
        if answer.was_repeated and request == before.request:
            raise self._lost_page()
        is_beyond = answer.status_code in _OUT_OF_RANGE and self.progress.is_known_last(before)
        if self.paging.is_numbered and (answer.status_code == HTTPStatus.NOT_FOUND or is_beyond):
            return self._nothing(request, answer)
        return self._page(request, answer, number)

    def _check_blank(self, page: Page, before: Page) -> None:
        """A blank page is the end only if the one before promised no more. A pointer may lead to an empty page."""
        if not self.paging.is_blank(page):
            return
        progress, what = self.progress, f"{self.label}, page {self.progress.pages + 1}"
        is_gone = page.status == HTTPStatus.NOT_FOUND
        is_doubtful = is_gone or (page.envelope.has_message and not self.paging.is_numbered)
        if sign := progress.sign(before) if is_doubtful else progress.firm_sign(before):
            raise TransientError(
                f"{what} is {'not found' if is_gone else 'blank'}, although the page before has {sign.path}. If "
                "that is so at every end, list it in paging's ignore; nothing was loaded."
            )
        if is_gone and self.paging.type == "page" and not progress.is_known_last(before):
            beyond, number = self.paging.numbered(page.request, progress.pages + 1, 0), progress.pages + 2
            if (answer := self._send(beyond, number)).is_ok and self._page(beyond, answer, number).records:
                raise TransientError(f"{what} is not found, but the page after it has records; nothing was loaded.")

    def _check_full(self, page: Page) -> None:
        """A full first page may be all, or be cut off in silence. A smaller one shows whether the API would tell."""
        size = asked_size(page.request)
        if not (size and size.value == len(page.records) > 1 and self.progress.is_untried(page)):
            return
        smaller = page.request.having(size.path, size.value - 1)
        if (answer := self._send(smaller, 1)).is_ok:
            probe = self._page(smaller, answer, 1)
            count = probe.envelope.count
            points_on = self.paging.pointed_to(probe, "") or self.progress.sign(probe)
            if len(probe.records) < size.value and not (points_on or (count and count.value == size.value)):
                raise self.progress.full_page(size)

    def _loop(self, found: str) -> DataError:
        return DataError(f"{self.label}: the paging goes in a loop: {found}. Check paging; nothing was loaded.")

    def _lost_page(self) -> TransientError:
        return TransientError(
            f"{self.label}: a request failed in the middle of a scroll, which may have moved past a page. The read "
            "must begin again; nothing was loaded."
        )

    def _send(self, request: Request, number: int) -> Answer:
        def reported(answer: Answer) -> str | None:
            error = self._envelope(answer).error
            return self.client.quoted({error.path: error.value}) if error else None

        return self.client.get(request, f"{self.label}, page {number}", reported)

    def _get(self, request: Request, number: int) -> Page:
        return self._page(request, self._send(request, number), number)

    def _envelope(self, answer: Answer) -> Envelope:
        """A response that is itself the record has none, unless it is too short to be more than an error."""
        is_error = isinstance(body := answer.body, dict) and len(body) <= 3 and body.keys() & {"error", "errors"}
        is_record = self.query.one_record and not self.query.records and not (is_error and "id" not in body)
        return Envelope(
            None if is_record else answer.body, answer.headers, self.query.records or "", self.paging.ignore
        )

    def _nothing(self, request: Request, answer: Answer) -> Page:
        return Page(request, answer.url, Envelope(None, {}, ""), [], status=answer.status_code)

    def _page(self, request: Request, answer: Answer, number: int) -> Page:
        """Once the first page has come, the options are right and a bad answer may pass."""
        what, path, is_later = f"{self.label}, page {number}", self.query.records, self.progress.pages > 0
        if not answer.is_ok:
            advice = "the credentials" if answer.status_code in (401, 403) else "the endpoint and the parameters"
            raise (TransientError if is_later and answer.status_code in _GONE else ConfigError)(
                f"{what}: {self.client.trouble(answer)}. Check {advice}; nothing was loaded."
            )
        if answer.body is MISSING:
            kind = answer.headers.get("Content-Type", "no Content-Type")
            raise (TransientError if is_later else DataError)(f"{what} is not JSON ({kind}); nothing was loaded.")
        envelope = self._envelope(answer)
        found = dig(answer.body, path) if path else answer.body
        # Some APIs leave out a list that would be empty.
        is_left_out = envelope.is_about_paging if is_later else bool(envelope.total and not envelope.total.value)
        if found is None or answer.body in ({}, None) or (found is MISSING and is_left_out):
            return Page(request, answer.url, envelope, [], was_repeated=answer.was_repeated)
        found = [found] if self.query.one_record and isinstance(found, dict) else found
        if not isinstance(found, list):
            lists = ", ".join(where or "the top" for where, value in leaves(answer.body) if isinstance(value, list))
            raise (TransientError if is_later else ConfigError)(
                f"{what} has no list at {path or 'the top'}. Set records to the path of the records (lists in the "
                f"response: {lists or 'none'}), or one_record=True for a single object; nothing was loaded."
            )
        return Page(request, answer.url, envelope, found, was_repeated=answer.was_repeated)


def _mark(request: Request) -> str:
    return digest(request.url, request.body, request.headers)
