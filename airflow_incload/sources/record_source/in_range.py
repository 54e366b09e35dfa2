"""Filters records by their cursor, and finds the range of cursor values that they cover."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import pyarrow as pa

from airflow_incload.core.batch import BROKEN
from airflow_incload.core.schema import MOMENTS, ColumnType, Kind
from airflow_incload.core.values import from_engine
from airflow_incload.core.watermark import Position
from airflow_incload.sources.column_rules.checksums import keyed, visible_fingerprints
from airflow_incload.sources.record_source.cursor_values import CursorValues, kind_of, kind_of_texts
from airflow_incload.sources.record_source.source import RecordSource
from airflow_incload.sources.records import Records

_NANOSECONDS = re.compile(r":\d\d\.\d{6}0*[1-9]")


@dataclass
class CursorRange:
    lowest: Any = None
    highest: Any = None
    """The highest value that is not in the future."""
    safe: Any = None
    """The highest value that is safe as the watermark.

    A record that changed after its page was read may have a lower cursor than a record on a later page, and the next
    read would miss it. That cannot happen with times, which are capped at the start of the read, or with records in
    ascending order, where a changed record moves to the end.
    """
    null_cursors: int = 0


def _is_within(value: Any, start: Any, end: Any) -> bool:
    return (start is None or value >= start) and (end is None or value < end)


class RecordsInRange:
    """The records within the bounds that ``keep`` sets.

    A cursor that holds times as text becomes a column of times, so that every target sorts it correctly.
    """

    def __init__(self, source: RecordSource, records: Records, saved: Position, since: Any) -> None:
        self.records = records
        self.column = records.schema.get(records.column_of(source.cursor or ""), "The cursor")
        self.types = dict(records.types)
        self._start = None
        self._end = None
        self._keeps_null_cursors = True
        self._skipped: tuple[Any, Any] | None = None
        name = self.column.name
        kind = self.column.type.kind
        if kind is Kind.TEXT:
            before = None if saved.watermark is None else kind_of(saved.watermark)
            kind = kind_of_texts(source, self._values(), before)
        if self.types[name] is None and since is not None:
            kind = kind_of(since)
        self.cursors = CursorValues(source, name, kind, chain([saved.watermark], self._values()))
        self.schema = records.schema
        self._normalises = kind in MOMENTS and self.column.type.kind is Kind.TEXT
        if self._normalises:
            type_ = ColumnType(kind, scale=self._scale(kind), inferred=True)
            self.types[name] = type_
            columns = [replace(column, type=type_) if column.name == name else column for column in self.schema.columns]
            self.schema = replace(records.schema, columns=tuple(columns))

    def _values(self) -> Iterator[Any]:
        for chunk in self.records.chunks([self.column]):
            yield from chunk[self.column.name].drop_null().to_pylist()

    def _scale(self, kind: Kind) -> int | None:
        if kind is Kind.DATE:
            return None
        known = self.records.known.get(self.column.name)
        if known and known.scale == 9:
            return 9
        return 9 if any(map(_NANOSECONDS.search, self._values())) else 6

    def keep(self, start: Any, end: Any = None, *, null_cursors: bool = True) -> None:
        self._start = start
        self._end = end
        self._keeps_null_cursors = null_cursors

    def skip(self, start: Any, end: Any) -> None:
        """Also drop the records from ``start`` up to but not including ``end``."""
        self._skipped = start, end

    def _is_kept(self, cursor_value: Any) -> bool:
        if cursor_value is None:
            return self._keeps_null_cursors
        if self._skipped and _is_within(cursor_value, *self._skipped):
            return False
        return _is_within(cursor_value, self._start, self._end)

    def highest_below(self, watermark: str, *known: str | None) -> str | None:
        """The highest text cursor below the watermark, among the records' values and those in ``known``."""
        values = chain(filter(None, known), map(str, self._values()))
        return max((value for value in values if value < watermark), default=None)

    def _cursors(self, chunk: pa.RecordBatch) -> list[Any]:
        return list(map(self.cursors.of, chunk[self.column.name].to_pylist()))

    def cursor_range(self, ceiling: Any, snapshot_rows: int | None) -> CursorRange:
        covered = CursorRange()
        ascending = True
        cursors = chain.from_iterable(map(self._cursors, self.records.chunks([self.column])))
        for row, cursor_value in enumerate(cursors):
            if cursor_value is None:
                covered.null_cursors += 1
            elif self._is_kept(cursor_value) and (ceiling is None or cursor_value < ceiling):
                if covered.lowest is None or cursor_value < covered.lowest:
                    covered.lowest = cursor_value
                if covered.highest is None or cursor_value > covered.highest:
                    covered.highest = cursor_value
                if cursor_value != covered.highest:
                    ascending = False
                if snapshot_rows is None or row < snapshot_rows:
                    covered.safe = covered.highest
        covered.null_cursors -= self.records.broken
        if ascending or ceiling is not None:
            covered.safe = covered.highest
        return covered

    def boundary(self, watermark: Any, key: bytes) -> str:
        """The count and checksum of the records that a read from the watermark sees again. ``key`` is the mask key."""
        return self._summary(watermark, None, key)[1]

    def has_boundary(self, boundary: str | None, watermark: Any, key: bytes) -> bool:
        """Whether these records include those of an earlier read's ``boundary``, unchanged."""
        count, summary = self._summary(watermark, watermark, key)
        return count > 0 and summary == boundary

    def _summary(self, watermark: Any, highest: Any, key: bytes) -> tuple[int, str]:
        treatments = self.records.treatments
        columns = {column: treatments[column.name] for column in self.records.schema.columns}
        start = self.cursors.cursor.reread_from(watermark)
        count = 0
        total = 0

        def is_read_again(value: Any) -> bool:
            return value is None or (_is_within(value, start, None) and (highest is None or value <= highest))

        for chunk in self.records.chunks(self.records.schema.columns):
            again = chunk.filter(list(map(is_read_again, self._cursors(chunk))))
            count += len(again)
            total += int(visible_fingerprints(again, columns).sum())
        return count, keyed(f"{count}/{total % 2**64}", key)

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        bounded = self._start is not None or self._end is not None or self._skipped
        for chunk in self.records:
            cursors = self._cursors(chunk) if bounded or self._normalises else []
            if self._normalises:
                chunk = self._with_times(chunk, cursors)
            if bounded:
                chunk = self._filtered(chunk, cursors)
            if chunk.num_rows:
                yield chunk

    def _filtered(self, chunk: pa.RecordBatch, cursors: list[Any]) -> pa.RecordBatch:
        """The rows within the bounds, and the broken ones, whose cursors are unknown."""
        reasons = chunk[BROKEN].to_pylist() if BROKEN in chunk.schema.names else [None] * len(cursors)
        pairs = zip(cursors, reasons, strict=True)
        return chunk.filter([bool(why_broken) or self._is_kept(value) for value, why_broken in pairs])

    def _with_times(self, chunk: pa.RecordBatch, cursors: list[Any]) -> pa.RecordBatch:
        """Convert the cursor column to times.

        Text that is not a time is left for the target to reject. Text with nanoseconds does not go through Python's
        times, which would drop them.
        """
        name = self.column.name
        pairs = zip(chunk[name].to_pylist(), cursors, strict=True)
        texts = [
            text if cursor_value is None or _NANOSECONDS.search(text) else str(cursor_value)
            for text, cursor_value in pairs
        ]
        times = from_engine(pa.array(texts, pa.string()), self.schema.get(name, "The cursor").type)
        return chunk.set_column(chunk.schema.get_field_index(name), name, times)
