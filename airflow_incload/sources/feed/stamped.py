"""Records together with their cursor: which of them are in range, and how far they reach."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import pyarrow as pa

from airflow_incload.core.batch import BROKEN
from airflow_incload.core.schema import MOMENTS, ColumnType, Kind
from airflow_incload.core.values import natural
from airflow_incload.core.watermark import Position
from airflow_incload.sources.feed.source import FeedSource
from airflow_incload.sources.feed.stamps import Stamps, kind_of, kind_of_texts
from airflow_incload.sources.records import Records

_FINER = re.compile(r":\d\d\.\d{6}0*[1-9]")


@dataclass
class Survey:
    lowest: Any = None
    highest: Any = None
    """Below the ceiling."""
    sure: Any = None
    """The highest that no change made during the read can be below.

    A record that changed after its page was read may have a lower cursor than one on a later page. With times the
    ceiling rules that out, and in the cursor's order such a record moves to the end.
    """
    unstamped: int = 0


class Stamped:
    """A cursor that spells times as text becomes a column of times, so that every target orders it rightly."""

    def __init__(self, source: FeedSource, records: Records, saved: Position, since: Any) -> None:
        self.records = records
        self.column = records.schema.get(source.cursor or "", "The cursor")
        self.types = dict(records.types)
        self._start = self._end = None
        self._keeps_unstamped = True
        name, kind = self.column.name, self.column.type.kind
        if kind is Kind.TEXT:
            before = None if saved.watermark is None else kind_of(saved.watermark)
            kind = kind_of_texts(source, self._values(), before)
        if self.types[name] is None and since is not None:
            kind = kind_of(since)
        self.stamps = Stamps(source, name, kind, chain([saved.watermark], self._values()))
        self.schema, self._respelt = records.schema, kind in MOMENTS and self.column.type.kind is Kind.TEXT
        if self._respelt:
            self.types[name] = type_ = ColumnType(kind, scale=self._scale(kind), inferred=True)
            columns = (replace(c, type=type_) if c.name == name else c for c in records.schema.columns)
            self.schema = replace(records.schema, columns=tuple(columns))

    def _values(self) -> Iterator[Any]:
        for chunk in self.records:
            yield from chunk[self.column.name].drop_null().to_pylist()

    def _scale(self, kind: Kind) -> int | None:
        if kind is Kind.DATE:
            return None
        known = self.records.known.get(self.column.name)
        return 9 if (known and known.scale == 9) or any(map(_FINER.search, self._values())) else 6

    def keep(self, start: Any, end: Any = None, *, unstamped: bool = True) -> None:
        self._start, self._end, self._keeps_unstamped = start, end, unstamped

    def _is_kept(self, stamp: Any) -> bool:
        if stamp is None:
            return self._keeps_unstamped
        return (self._start is None or stamp >= self._start) and (self._end is None or stamp < self._end)

    def _stamps(self, chunk: pa.RecordBatch) -> list[Any]:
        return list(map(self.stamps.of, chunk[self.column.name].to_pylist()))

    def survey(self, ceiling: Any, at_once: int | None) -> Survey:
        found, ascending = Survey(), True
        for row, stamp in enumerate(chain.from_iterable(map(self._stamps, self.records))):
            if stamp is None:
                found.unstamped += 1
            elif self._is_kept(stamp) and (ceiling is None or stamp < ceiling):
                found.lowest = stamp if found.lowest is None else min(found.lowest, stamp)
                found.highest = stamp if found.highest is None else max(found.highest, stamp)
                ascending = ascending and stamp == found.highest
                found.sure = found.highest if at_once is None or row < at_once else found.sure
        found.unstamped -= self.records.broken
        return replace(found, sure=found.highest) if ascending or ceiling is not None else found

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        bounded = self._start is not None or self._end is not None
        for chunk in self.records:
            stamps = self._stamps(chunk) if bounded or self._respelt else []
            if self._respelt:
                chunk = self._with_times(chunk, stamps)
            if bounded:
                broken = chunk[BROKEN].to_pylist() if BROKEN in chunk.schema.names else [None] * len(stamps)
                chunk = chunk.filter([bool(why) or self._is_kept(s) for s, why in zip(stamps, broken, strict=True)])
            if chunk.num_rows:
                yield chunk

    def _with_times(self, chunk: pa.RecordBatch, stamps: list[Any]) -> pa.RecordBatch:
        """Text that is no time stays, for the target to reject. So does text that is finer than Python's times."""
        name = self.column.name
        pairs = zip(chunk[name].to_pylist(), stamps, strict=True)
        texts = [text if stamp is None or _FINER.search(text) else str(stamp) for text, stamp in pairs]
        times = natural(pa.array(texts, pa.string()), self.schema.get(name, "The cursor").type)
        return chunk.set_column(chunk.schema.get_field_index(name), name, times)
