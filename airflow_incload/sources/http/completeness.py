"""Checks that all pages were read. Paging options that do not match the API would look like an early end."""

from __future__ import annotations

from array import array
from typing import Any

import numpy as np

from airflow_incload.core.errors import ConfigError, IncloadError, TransientError
from airflow_incload.core.words import counted
from airflow_incload.sources.http.envelope import PAGE_SIZE, EnvelopeField, as_count, folded
from airflow_incload.sources.http.paging import Page, Paging
from airflow_incload.sources.http.paths import MISSING
from airflow_incload.sources.http.request import Request

NUMBERED = "{'type': 'page', 'param': ...} or {'type': 'offset', 'param': ...}"


def asked_size(request: Request) -> EnvelopeField | None:
    """The parameter that sets the page size."""
    for path, value in request.params:
        size = EnvelopeField(path, folded(path.rpartition(".")[2]), as_count(value))
        if size.value and PAGE_SIZE.fullmatch(size.name):
            return size
    return None


class Completeness:
    """Counts one list's pages and records, and compares them with what the API states."""

    def __init__(self, paging: Paging, label: str) -> None:
        self.paging = paging
        self.label = label
        self.pages = 0
        self.records = 0
        self.empty_pages = 0
        """The number of consecutive empty pages, up to the latest page."""
        self._total: EnvelopeField | None = None
        """The lowest total that any page stated, because records may be added or removed during the read."""
        self._hashes = array("q")

    def add(self, page: Page) -> None:
        self.pages += 1
        self.records += len(page.records)
        self.empty_pages = 0 if page.records else self.empty_pages + 1
        # Past the end, some APIs state a total of 0.
        if (page.records or self.pages == 1) and (total := self._total_on(page)):
            self._total = min(total, self._total or total, key=lambda stated: stated.value)
            with_ids = (record for record in page.records if isinstance(record, dict) and "id" in record)
            self._hashes.extend({hash(repr(record)) for record in with_ids})

    def _total_on(self, page: Page) -> EnvelopeField | None:
        envelope = page.envelope
        path = self.paging.total
        if self.paging.skipped:
            return None
        if path:
            # Some APIs state the total only on the first page.
            is_stated = envelope.at(path) is not MISSING or (self.pages == 1 and page.records)
            return EnvelopeField(path, "total", self.paging.count(page, path)) if is_stated else None
        if total := envelope.total:
            return total
        count = envelope.count
        if not count:
            return None
        size = asked_size(page.request)
        repeats_the_request = size and (size.name, size.value) == (count.name, count.value)
        return None if repeats_the_request else count

    def _has_total(self, page: Page) -> bool:
        total = page.envelope.total
        return total is not None and self.records >= total.value

    def is_known_last(self, page: Page) -> bool:
        """Whether the page's own fields say that it is the last."""
        envelope = page.envelope
        if self.firm_sign(page):
            return False
        if envelope.says_last:
            return True
        if envelope.pointer:
            return False
        pages = envelope.pages
        has_all_pages = pages is not None and self.pages >= pages.value
        return self._has_total(page) or has_all_pages or envelope.has_empty_pointer

    def firm_sign(self, page: Page) -> EnvelopeField | None:
        """A flag or a page count that says that more follows."""
        envelope = page.envelope
        paging = self.paging
        if paging.is_blank(page):
            return None
        for path, more in ((paging.has_more, True), (paging.is_last, False)):
            if path and paging.flag(page, path) is more:
                return EnvelopeField(path, "", more)
        pages = envelope.pages
        if paging.total_pages:
            pages = EnvelopeField(paging.total_pages, "pages", paging.count(page, paging.total_pages))
        has_pages_left = pages and self.pages + paging.skipped < pages.value
        if has_pages_left and not self._has_total(page) and not envelope.says_last:
            return envelope.more or pages
        return envelope.more

    def sign(self, page: Page) -> EnvelopeField | None:
        """Any sign that more follows: a ``firm_sign``, or a link or token for the next page."""
        if firm := self.firm_sign(page):
            return firm
        return None if page.envelope.says_last else page.envelope.pointer

    def is_unproven(self, page: Page) -> bool:
        """Whether this is the first page, and nothing shows that it is the last or that the paging fits the API."""
        paging = self.paging
        is_absent = paging.type == "header" or (paging.type == "token" and page.envelope.at(paging.path) is MISSING)
        return self.pages == 1 and is_absent and not self.is_known_last(page)

    def check_last(self, page: Page) -> None:
        """Fail if the paging ends at this page although the page shows that more follow."""
        # Some APIs link to a next page from every page, so with numbered pages a link alone proves nothing.
        sign = self.firm_sign(page) if self.paging.is_numbered else self.sign(page)
        if not sign and self.is_unproven(page):
            sign = page.envelope.token or self._filled_size(page)
        if sign:
            found = f"page {self.pages} has {sign.path}, so more pages seem to follow"
            raise self._incomplete(found, sign, page.envelope.pointer or page.envelope.token)

    def _filled_size(self, page: Page) -> EnvelopeField | None:
        """The stated page size, if the page is full and neither a Link header nor a total shows where the list ends."""
        if self.paging.type != "header" or page.envelope.total:
            return None
        size = page.envelope.page_size
        is_full = size and page.records and size.value == len(page.records)
        return size if is_full else None

    def check_total(self, shifted: bool) -> None:
        """Fail if fewer records came than the API stated.

        Unless the pages drifted, a record that came twice took the place of another, so it counts once.
        """
        if self._total is None:
            return
        repeats = 0 if shifted else len(self._hashes) - len(np.unique(self._hashes))
        if (distinct := self.records - repeats) < self._total.value:
            found = f"{self._total.path} states {counted(self._total.value, 'record')}, but {distinct:,} came"
            if repeats:
                found += f" and {repeats:,} came twice (ask the API to sort by a unique field)"
            raise self._incomplete(found, self._total, None)

    def _incomplete(self, found: str, sign: EnvelopeField, pointer: EnvelopeField | None) -> IncloadError:
        ignore = f"If {sign.path} means something else, list it in paging's ignore"
        from_zero = " If pages count from 0, set paging's start to 0." if self.paging.type == "page" else ""
        if self.pages > 1:
            return TransientError(
                f"{self.label}: {found}. If that happens again, check paging, and whether the API limits how much one "
                f"query may return.{from_zero} {ignore}; nothing was loaded."
            )
        return ConfigError(
            f"{self.label}: {found}, and paging={self.paging.options} finds no next page. Set paging to match the API, "
            f"as in {_suggestion(pointer)}.{from_zero} {ignore}; nothing was loaded."
        )

    def full_page(self, size: EnvelopeField) -> ConfigError:
        return ConfigError(
            f"{self.label}: the page is full, at {size.path}={size.value}, and the API does not say whether more "
            f"follow. Set paging, as in {NUMBERED}, or to {{'type': 'none'}} if one page is all that you want; "
            "nothing was loaded."
        )


def _suggestion(pointer: EnvelopeField | None) -> Any:
    if pointer is None:
        return NUMBERED
    if pointer.path == "header.Link":
        return {"type": "header"}
    if str(pointer.value).startswith(("http://", "https://", "/", "?")):
        return {"type": "link", "path": pointer.path}
    type_ = "scroll" if "scroll" in pointer.name else "token"
    return f"{{'type': '{type_}', 'path': {pointer.path!r}, 'param': ...}}"
