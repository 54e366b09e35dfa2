"""Numbered pages shift when a record comes or goes while they are read.

A record that slides back onto a page that was read would be missed, and one that is pushed off it would come twice.
Reading that page once more, after the next, shows both.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from airflow_incload.core.errors import TransientError
from airflow_incload.sources.http.paths import dig

_PAGES_REMEMBERED = 4


class PageDrift:
    def __init__(self, cursor: str | None) -> None:
        self.cursor = cursor or "id"
        self.seen = False
        self._taken: deque[Counter[int]] = deque(maxlen=_PAGES_REMEMBERED)

    def marks(self, records: Sequence[Any]) -> list[int]:
        """An id and a cursor tell a version of a record, whose other fields may differ with every request."""
        named = ((r["id"], dig(r, self.cursor)) if isinstance(r, dict) and "id" in r else r for r in records)
        return [hash(repr(mark)) for mark in named]

    def realigned(self, before: Sequence[Any], again: Sequence[Any], following: list[Any], what: str) -> list[Any]:
        """The records to take, now that a page, the next and the first again have been read."""
        had, has = self.marks(before), self.marks(again)
        self._taken.append(Counter(had))
        # Two shifts that cancel out leave the page as it was. Equal records without an id may be rightly there.
        pushed = any(isinstance(first, dict) and "id" in first and first in before for first in following[:1])
        self.seen = self.seen or had != has or pushed
        if not self.seen:
            return following
        if has and not any(mark in page for page in self._taken for mark in has):
            raise TransientError(
                f"{what} changed entirely while the next was read, so records may have been missed; nothing was "
                "loaded. If records differ with every request, set paging's recheck to false."
            )
        return self._untaken(again) + self._untaken(following)

    def _untaken(self, records: Sequence[Any]) -> list[Any]:
        found, counts = [], Counter[int]()
        for record, mark in zip(records, self.marks(records), strict=True):
            counts[mark] += 1
            if all(counts[mark] > page[mark] for page in self._taken):
                found.append(record)
        self._taken[-1] |= counts
        return found
