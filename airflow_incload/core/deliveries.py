"""Separates new rows from those already delivered, since each read overlaps the previous one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from airflow_incload.core.batch import FILE, RAW, Header
from airflow_incload.core.facts import Delivered, FingerprintPage
from airflow_incload.core.fingerprints import FetchPage, Multiset, fingerprints, is_ordered, order, order_of, with_page
from airflow_incload.core.format_1_fingerprints import Format1Fingerprints
from airflow_incload.core.lazy import np, pa
from airflow_incload.core.schema import TEXT, Column, Kind
from airflow_incload.core.stream import digest


def basis_of(columns: Sequence[Column]) -> str:
    return digest(sorted((column.name.lower(), column.type.kind) for column in columns))


class Deliveries:
    """Checks one batch against the last load's record of deliveries, and builds the record for the next load.

    :param columns: The columns that identify a row.
    """

    def __init__(self, header: Header, columns: Sequence[Column], before: Delivered | None, fetch: FetchPage) -> None:
        reading = header.reading
        cursor = reading.cursor
        self.columns = columns
        self.before = before or Delivered("")
        self._is_keyed = bool(header.schema.key)
        self._cursor: Column | None = None
        self._kind: Kind | None = None
        # Files come in no order, and their watermark is known only after the last row.
        if cursor and reading.files is None:
            self._cursor = header.schema.get(cursor.name, "The cursor")
            if is_ordered(cursor.kind):
                self._kind = cursor.kind
        self.cursor = cursor
        self.next_start = None
        self.since = None
        self._ceiling = math.inf
        if cursor and self._kind:
            self.next_start = cursor.reread_from(reading.position.watermark)
            self.since = order_of(self.next_start)
            self._ceiling = order_of(cursor.ceiling(reading.read_at)) or math.inf
            self._starts_over = before is None or _bound(self.since) < _bound(before.since)
        else:  # the next read can repeat only rows that this read has
            self._starts_over = cursor is None or reading.position.watermark != header.start.position.watermark
        # Without a target, a row that changes and changes back must be handed over again.
        self._keeps_only_this_batch = header.stream.target is None and not reading.look_back.skips_boundary
        self._starts_over |= self._keeps_only_this_batch
        self._known = Multiset(self.before.pages, fetch)
        self._format_1 = Format1Fingerprints(self.before.format_1)
        self._ordered: list[np.ndarray] = []
        self._unordered: list[np.ndarray] = []
        self._highest = -math.inf

    def classify(self, chunk: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return two masks: the rows already delivered, and the rows that the record does not cover."""
        places = self._places(chunk)
        below = places < _bound(self.before.since)
        is_reread = ~(places < _bound(self.since))
        looked_up = ~below if len(self._known) else np.zeros(len(chunk), bool)
        marks = np.zeros(len(chunk), "<u8")
        delivered = np.zeros(len(chunk), bool)
        notes = [Column(name, TEXT) for name in (RAW, FILE) if name in chunk.schema.names]
        needed = looked_up | is_reread
        if needed.any():
            marks[needed] = fingerprints(chunk.filter(needed), [*self.columns, *notes])
        delivered[looked_up] = self._known.take(marks[looked_up])
        has_order = places < self._ceiling
        recorded = is_reread & has_order & (~delivered | self._starts_over)
        self._ordered.append(marks[recorded])
        self._unordered.append(marks[~has_order & (~delivered | self._keeps_only_this_batch)])
        self._highest = places[recorded].max(initial=self._highest)
        # A keyed row with no usable cursor may have been loaded and deleted before the record began, and have come
        # back.
        return delivered | self._format_1.take(chunk), below | (~has_order & self._is_keyed)

    def _places(self, chunk: pa.RecordBatch) -> np.ndarray:
        if self._cursor is None:
            return np.zeros(len(chunk))
        values = chunk[self._cursor.name]
        if self._kind:
            return order(values, self._cursor.type, self._kind)
        return np.where(values.is_null().to_numpy(zero_copy_only=False), np.nan, 0)

    def record(self) -> Delivered:
        """The record for the next read. Call it after every chunk has been through ``classify``."""
        pages = tuple(page for page in self.before.pages if not self._is_obsolete(page))
        pages = with_page(pages, _joined(self._ordered), float(self._highest))
        pages = with_page(pages, _joined(self._unordered), None)
        # The pages are sorted, so that an unchanged record compares equal to the last one.
        return Delivered(basis_of(self.columns), self.since, tuple(sorted(pages, key=repr)))

    def _is_obsolete(self, page: FingerprintPage) -> bool:
        if page.highest is None:
            return self._keeps_only_this_batch
        return self._starts_over or page.highest < _bound(self.since)


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, "<u8"), *parts])


def _bound(since: float | None) -> float:
    return -math.inf if since is None else since
