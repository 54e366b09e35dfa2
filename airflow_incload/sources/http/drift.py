"""Page drift: numbered pages shift when a record is added or removed during a read.

A record that slides back onto a page that was already read would be missed, and a record that is pushed off that page
would be read twice. Fetching the page again after the next one reveals both.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from airflow_incload.core.errors import TransientError
from airflow_incload.sources.http.paths import value_at

_PAGES_REMEMBERED = 4
_RECORDS_REMEMBERED = 200_000


class IdlePages:
    """Counts the pages in a row that bring no new record."""

    def __init__(self) -> None:
        self.count = 0
        self._recent: set[int] = set()
        self._earlier: set[int] = set()

    def add(self, hashes: Sequence[int]) -> None:
        new = set(hashes) - self._recent - self._earlier
        self.count = 0 if new else self.count + 1
        self._recent |= new
        if len(self._recent) > _RECORDS_REMEMBERED:
            self._earlier = self._recent
            self._recent = set()


class PageDrift:
    def __init__(self, cursor: str | None) -> None:
        self.cursor = cursor or "id"
        self.seen = False
        self._taken: deque[Counter[int]] = deque(maxlen=_PAGES_REMEMBERED)

    def hashes(self, records: Sequence[Any]) -> list[int]:
        """A hash for each record. It covers only the id and the cursor, as other fields may differ in every request."""
        hashes = []
        for record in records:
            has_id = isinstance(record, dict) and "id" in record
            version = (record["id"], value_at(record, self.cursor)) if has_id else record
            hashes.append(hash(repr(version)))
        return hashes

    def realigned(self, before: Sequence[Any], again: Sequence[Any], following: list[Any], what: str) -> list[Any]:
        """The records not yet yielded, given a page (``before``), its refetch (``again``) and the next page."""
        old_hashes = self.hashes(before)
        new_hashes = self.hashes(again)
        self._taken.append(Counter(old_hashes))
        # Two shifts can cancel out and leave the page unchanged, so also look for a record on both pages. Only records
        # with an id count, because equal records without one may be real duplicates.
        first = following[0] if following else None
        pushed = isinstance(first, dict) and "id" in first and first in before
        self.seen = self.seen or old_hashes != new_hashes or pushed
        if not self.seen:
            return following
        if new_hashes and not any(version in page for page in self._taken for version in new_hashes):
            raise TransientError(
                f"{what} changed entirely while the next was read, so records may have been missed; nothing was "
                "loaded. If records differ with every request, set paging's recheck to false."
            )
        return self._untaken(again) + self._untaken(following)

    def _untaken(self, records: Sequence[Any]) -> list[Any]:
        untaken = []
        counts: Counter[int] = Counter()
        for record, version in zip(records, self.hashes(records), strict=True):
            counts[version] += 1
            if all(counts[version] > page[version] for page in self._taken):
                untaken.append(record)
        self._taken[-1] |= counts
        return untaken
