"""Drops rows that are read again, where there is no table to find them in."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator
from itertools import compress

import pyarrow as pa

from airflow_incload.core.batch import RAW, Chunks, Header
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.run import log
from airflow_incload.core.values import cells_to_text

_DIGITS = 12


class Repeats:
    """Every read starts a little before the last one ended. Fingerprints of the rows there tell them from new ones."""

    def __init__(self, header: Header, remembered: str, most: int) -> None:
        self.header, self.most = header, most
        self.dropped = 0
        self._known = Counter(remembered[at : at + _DIGITS] for at in range(0, len(remembered), _DIGITS))
        self._next: list[str] = []

    def filtered(self, chunks: Chunks) -> Iterator[pa.RecordBatch]:
        for chunk in chunks:
            if not self.header.reading.rereads:
                yield chunk
                continue
            again = self._read_again(chunk)
            if self._known:
                marks = _fingerprints(chunk)
                self._next += compress(marks, again)
                new = pa.array(map(self._is_new, marks), pa.bool_())
                self.dropped += new.false_count
                chunk = chunk.filter(new)
            else:
                self._next += _fingerprints(chunk.filter(pa.array(again, pa.bool_()))[-self.most - 1 :])
            del self._next[: -self.most - 1]
            yield chunk

    def _is_new(self, mark: str) -> bool:
        if self._known[mark] <= 0:
            return True
        self._known[mark] -= 1
        return False

    def _read_again(self, chunk: pa.RecordBatch) -> list[bool]:
        cursor = self.header.reading.cursor
        if cursor is None or (start := cursor.reread_from(self.header.reading.position.watermark)) is None:
            return [True] * chunk.num_rows

        def returns(value: object) -> bool:
            try:
                return value is None or bool(cursor.parse(value, "") >= start)
            except (ConfigError, ArithmeticError):
                return True

        return [returns(value) for value in chunk[cursor.name].to_pylist()]

    def remembered(self) -> str:
        """For the next read."""
        if len(self._next) > self.most:
            log.warning(
                "%s: over %s rows lie at the watermark or in the lookback, so the next run takes some for new",
                *(self.header.stream.name, f"{self.most:,}"),
            )
        return "".join(sorted(self._next[-self.most :]))


def _fingerprints(chunk: pa.RecordBatch) -> list[str]:
    """Of the values alone: which columns a batch of records has depends on its other rows."""
    named = cells_to_text(
        chunk.select([name for name in chunk.schema.names if name == RAW or not name.startswith("_incload_")])
    )
    rows = (sorted(item for item in row.items() if item[1] is not None) for row in named.to_pylist())
    return [hashlib.blake2b(repr(row).encode(), digest_size=_DIGITS // 2).hexdigest() for row in rows]
