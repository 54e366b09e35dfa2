"""A batch: the rows of one read, and what a load must know about how they were read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from airflow_incload.core.cursor import Window
from airflow_incload.core.facts import Origin
from airflow_incload.core.reading import Reading
from airflow_incload.core.registry import Declaration
from airflow_incload.core.schema import Schema
from airflow_incload.core.source_table import SourceTable
from airflow_incload.core.start import Start
from airflow_incload.core.stored import Value
from airflow_incload.core.stream import Dataset, Stream, digest
from airflow_incload.core.sweep import Earlier

if TYPE_CHECKING:
    import pyarrow as pa

Chunks: TypeAlias = "Iterable[pa.RecordBatch]"
"""Rows in pieces of about ``CHUNK_BYTES``, to be iterated once.

A chunk has the schema's columns in order. Each is an array of its column's Arrow type or, when some value
does not fit that (NaN in a decimal, an infinite or zero date), of text. ``core.values`` converts both.
After those it may have the columns named below.
"""

CHUNK_BYTES = 4 * 2**20

ORIGIN = "_incload_origin"
"""Text: where each row came from, such as ``orders.csv line 7``."""
BROKEN = "_incload_broken"
"""Text: why a record could not be split into fields, and NULL for the others. Its columns are all NULL."""
RAW = "_incload_raw"
"""Text: a broken record as it was read."""
FILE = "_incload_file"
"""Text: the id of the row's file, which survives a rename. An append stores it in the table."""
PENDING = "_incload_pending"
"""In a reconcile, 1 for a row that the next load will read anyway."""
OUTSIDE = "_incload_outside"
"""Marks a chunk of ``DeletedKeys`` whose rows are still in the source, but outside the stream's filter."""


def absent(column: str) -> str:
    """The name of the boolean column that is true where a record omits the sparse ``column``."""
    return f"_incload_absent_{digest(column, length=8)}"


@dataclass(frozen=True)
class DeletedKeys:
    """The keys of all the rows that the source has deleted since the read's start.

    For a stream with a filter, it also lists the changed rows that the filter now keeps out. It then has the columns
    that ``Reader.read_outside`` gives, and those other than the keys are NULL for a deleted row.
    """

    schema: Schema
    chunks: Chunks

    @property
    def key(self) -> Sequence[str]:
        return self.schema.key or self.schema.names


@dataclass(frozen=True)
class Extraction:
    """What a source's read returns."""

    schema: Schema
    chunks: Chunks
    reading: Reading
    deleted: DeletedKeys | None = None


@dataclass(frozen=True)
class Shard:
    """The rows of a read from ``low`` up to but not including ``high``. None means no bound."""

    column: str
    low: Value
    high: Value


@dataclass(frozen=True)
class Header:
    """Everything in a batch except its rows. A staged batch stores it beside them."""

    id: str
    stream: Stream
    definition: str
    start: Start
    schema: Schema
    reading: Reading
    idempotency_key: str
    """The same on every try of a task in a run. It detects a retried batch whose rows have no key to match by."""
    window: Window | None = None
    """Set for a backfill."""
    replays: tuple[str, ...] = ()
    """The ids of the rejected rows that this batch loads again."""
    repairs: bool = False
    origin: Origin | None = None
    recognised: tuple[str, ...] = ()
    """Streams that the source recognises as having read it, although their origins differ, as after a rename."""
    dataset: Dataset | None = None
    source: Declaration | None = None
    """The source's declaration, for a later task that must query it. None if that would store a credential."""
    source_table: SourceTable | None = None
    is_moved: bool = False
    """The pipeline entry used to read another table or database. That earlier stream is listed in ``recognised``."""

    @property
    def is_one_off(self) -> bool:
        """Whether this is a backfill, a repair or a replay. None of them moves the watermark."""
        return bool(self.window or self.replays or self.repairs)

    @property
    def rereads_table(self) -> bool:
        """Whether this is a repair or a restart, which brings rows whether or not the source has updated them."""
        skips_log = self.reading.complete and self.reading.position.log is not None
        return self.repairs or skips_log or not self.start.continues


@dataclass(frozen=True)
class Batch:
    header: Header
    chunks: Chunks
    set_aside: int = 0
    """How many of the rows a dedupe found unchanged. They are included, since the table may have changed since."""
    deleted: DeletedKeys | None = None
    may_take_several_commits: bool = False
    """The rows are not fetched yet, so the load may begin a sweep instead, which the job then finishes."""
    earlier: Earlier = field(default_factory=Earlier)
