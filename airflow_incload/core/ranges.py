"""Ranges of a table's key, and how many rows each should have."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeAlias

from airflow_incload.core.schema import Column
from airflow_incload.core.stored import Value

if TYPE_CHECKING:
    import pyarrow as pa

RANGE_ROWS = 1_000_000
"""A table with no more rows than this fits in one range."""
RANGE_BYTES = 512 * 2**20
"""The approximate size limit of a range. A table with wide rows has fewer rows in each range."""
FEW_ROWS = 50_000
"""Up to this many rows are cheaper to move than to compare first."""
_QUICK_SECONDS = 2.5
_FEWEST_RANGES = 10
"""With at least this many ranges, an interruption loses no more than a tenth of the work."""

Bound: TypeAlias = tuple[Value, ...]
"""A value for each column of a range. Empty for no bound."""


@dataclass(frozen=True)
class KeyRange:
    """The rows from ``low`` up to, but not including, ``high``. The first range of a table has the NULLs too."""

    columns: tuple[str, ...] = ()
    low: Bound = ()
    high: Bound = ()

    @property
    def is_whole(self) -> bool:
        return not (self.low or self.high)

    def split(self, bound: Bound) -> tuple[KeyRange, KeyRange | None]:
        """The range before the bound, and the rest."""
        if not bound:
            return self, None
        return replace(self, high=bound), replace(self, low=bound)


@dataclass(frozen=True)
class RangePair:
    """A range of the source and one of the target. A side that is None has no rows.

    Two engines may order keys differently, so even equal bounds need not hold the same rows.
    """

    source: KeyRange | None = None
    target: KeyRange | None = None

    @property
    def is_empty(self) -> bool:
        return self.source is None and self.target is None

    @property
    def is_whole(self) -> bool:
        return all(side is not None and side.is_whole for side in (self.source, self.target))


WHOLE_TABLE = RangePair(KeyRange(), KeyRange())
"""One range that holds every row. It has no columns, so it cannot be split."""


@dataclass(frozen=True)
class ListedKeys:
    """Keys as the target stores them."""

    columns: Sequence[Column]
    chunks: Iterable[pa.RecordBatch]


@dataclass(frozen=True)
class Part:
    """A selection of a source's rows. A row must meet every field that is set."""

    keys: Sequence[str]
    """The columns that identify a row. Their hash decides its bucket."""
    range: KeyRange | None = field(default_factory=KeyRange)
    buckets: Sequence[int] | None = None
    listed: ListedKeys | None = None


@dataclass(frozen=True)
class TableSize:
    """The catalog's estimates. Either is 0 if it has none."""

    rows: int = 0
    bytes: int = 0

    @property
    def range_rows(self) -> int:
        """How many of these rows fit in one range."""
        if self.bytes <= RANGE_BYTES:
            return RANGE_ROWS
        if not self.rows:
            return FEW_ROWS
        return max(1, min(RANGE_ROWS, self.rows * RANGE_BYTES // self.bytes))


def first_range_rows(one_range: int, estimate: int) -> int:
    """The size at which a first load starts, for a table that does not fit in ``one_range`` rows."""
    return max(1, min(one_range, max(estimate, one_range) // _FEWEST_RANGES))


def next_range_rows(rows: int, seconds: float, table_rows: int) -> int:
    """The size of the next range, which grows, at most to double, if the last one was quick.

    A slow range does not reduce it, since the time may be fixed overhead. Only a time-out does.
    """
    if seconds > _QUICK_SECONDS:
        return rows
    return max(rows, min(2 * rows, table_rows // _FEWEST_RANGES))
