"""The rows of one extraction, with all that a load must know of how they were read."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, TypeAlias

from airflow_incload.core.changelog import Lag
from airflow_incload.core.cursor import Cursor, Window
from airflow_incload.core.facts import Origin, Span
from airflow_incload.core.registry import Declaration
from airflow_incload.core.schema import Schema
from airflow_incload.core.stored import Value
from airflow_incload.core.treatments import Treatments
from airflow_incload.core.watermark import Dataset, Position, Start, Stream, digest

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
"""Text: an id of the row's file that outlives a rename. An append stores it."""
PENDING = "_incload_pending"
"""1 for a row that the next load reads anyway, in a reconciliation."""


def absent(column: str) -> str:
    """The name of a sparse column's boolean companion, which is true where a record omits it."""
    return f"_incload_absent_{digest(column, length=8)}"


@dataclass
class Reading:
    """The facts of one read. A source may update them until its last chunk is taken."""

    read_at: datetime
    """When the read began, by the source's clock. It orders overlapping runs."""
    position: Position = field(default_factory=Position)
    """Where the next read starts once these rows are loaded."""
    cursor: Cursor | None = None
    """The column of these rows that orders the versions of a key."""
    range: str = "all rows"
    """What was asked for, for the log."""
    start: Value = None
    """The lowest cursor that was asked for."""
    skips_boundary: bool = False
    """The rows up to the last watermark, and those with a NULL cursor, are unchanged and were left out."""
    late: tuple[Span, ...] = ()
    """Ranges below ``start`` that the recheck has added."""
    files: dict[str, str] | None = None
    """For a source of files, the ids of those that were read from their beginning, by name."""
    carries_file: bool = False
    """An append is to store the rows' column ``FILE``."""
    by_file: bool = False
    """Any of them that an append has loaded before has it in the table too."""
    gone_rejects: tuple[str, ...] = ()
    """The ids of listed rejects whose rows the source no longer has."""
    complete: bool = False
    """These are all the rows that the source has."""
    deduped: bool = False
    """A dedupe may have dropped some of them since, but none that would be rejected."""
    current: bool = False
    """The rows show the source as it is now, so a row is right even where its cursor went back."""
    rereads: bool = True
    """Rows of earlier loads may be among them, and an append must look for those."""
    doubt: str | None = None
    """Why a row that equals a stored one may be new all the same. An append that meets one refuses."""
    null_cursors: int = 0
    by_row_version: bool = False
    transformed: bool = False
    untried: bool = False
    """The transform had no rows, so what it does to the columns is a guess."""
    derived: tuple[str, ...] = ()
    """Columns that a transform made. They may come out differently when a row is read again."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The source's names for columns that a transform has only renamed."""
    rules: Treatments | None = None
    """What column rules did to the rows, before any transform."""
    last_shard_at: datetime | None = None
    """When the last of its shards began to read."""
    by_log: bool = False
    """The source follows a change log, so the load follows deletes."""
    unbroken: bool = False
    """That log reached back to the last load, so whatever is gone from the source was removed there."""
    lag: Lag | None = None
    """How far behind the log the stream was."""

    @property
    def newest(self) -> datetime:
        """No row is from a later snapshot. A read that began before this may hold older versions."""
        return self.last_shard_at or self.read_at


@dataclass(frozen=True)
class DeletedKeys:
    """The keys of all the rows that the source has deleted since the read's start."""

    schema: Schema
    chunks: Chunks


@dataclass(frozen=True)
class Extraction:
    """What a source hands over."""

    schema: Schema
    chunks: Chunks
    reading: Reading
    deleted: DeletedKeys | None = None


@dataclass(frozen=True)
class Shard:
    """The rows of a read from ``low`` up to but not including ``high``. None is no bound."""

    column: str
    low: Value
    high: Value


@dataclass(frozen=True)
class Header:
    """All of a batch but its rows. A staged batch stores it beside them."""

    id: str
    stream: Stream
    definition: str
    start: Start
    schema: Schema
    reading: Reading
    idempotency_key: str
    """The same on every try of a task in a run. It guards loads that cannot recognise their own rows."""
    window: Window | None = None
    """Set for a backfill."""
    replays: tuple[str, ...] = ()
    """The ids of the rejected rows that this batch loads again."""
    repairs: bool = False
    origin: Origin | None = None
    recognised: tuple[str, ...] = ()
    """Streams whose tables the source knows for its own, although their origins do not show it."""
    dataset: Dataset | None = None
    source: Declaration | None = None
    """The source, if it holds no credential, for a later task that must ask it again."""

    @property
    def is_aside(self) -> bool:
        """A backfill, a repair or a replay, which leaves the stream's position alone."""
        return bool(self.window or self.replays or self.repairs)


@dataclass(frozen=True)
class Batch:
    header: Header
    chunks: Chunks
    set_aside: int = 0
    """How many of the rows a dedupe found unchanged. The table may have changed since, so they come along."""
    deleted: DeletedKeys | None = None
