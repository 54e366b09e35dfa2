"""What loads write down, so that later ones need not guess: whose rows these are, and what became of them."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime

from airflow_incload.core.stored import Value


@dataclass(frozen=True)
class Origin:
    """What a source is, by its server's word and not by the names that lead to it."""

    database: str
    tables: tuple[str, ...] = ()
    """In full. For a query, the tables that it names."""
    table_id: str = ""
    """The server's own, where it has one that outlives a rename."""
    whole_rows: bool = False
    """Two rows that look equal are the same row, whichever filter they were read through."""

    def overlaps(self, other: Origin) -> bool:
        ours, theirs = set(self.tables), set(other.tables)
        same_id = bool(self.table_id) and self.table_id == other.table_id
        return self.database == other.database and (same_id or ours <= theirs or theirs <= ours)


@dataclass(frozen=True)
class Sentinel:
    """A row that a load wrote. If it is gone, the table has lost rows."""

    key: dict[str, Value] = field(default_factory=dict)
    at_least: dict[str, Value] = field(default_factory=dict)
    """Its cursor, which later loads may have raised."""
    copies: int = 1
    """How many rows matched, where there is no key to tell one."""
    resume: Value = None
    """The watermark from which a read brings it back. None is the beginning."""
    conclusive: bool = True
    """No earlier state of the table had it, so while it is there, the table was not restored to one."""


@dataclass(frozen=True)
class Loss:
    """The table lacks rows that were loaded."""

    resume: Value = None


@dataclass(frozen=True)
class FingerprintPage:
    """The fingerprints of some rows."""

    highest: float | None
    """Of their cursors, as ``fingerprints.order`` gives them. None where they have no place in that order."""
    text: str = ""
    id: str = ""
    """Set in place of ``text`` for a page that is stored apart."""


@dataclass(frozen=True)
class Delivered:
    """The rows that a stream has delivered and that its next read may see again."""

    basis: str
    """A digest of the columns that were fingerprinted."""
    since: float | None = None
    """It has every delivered row with this cursor or a higher one, or with none."""
    pages: tuple[FingerprintPage, ...] = ()
    format_1: str = ""
    """Fingerprints as format 1 made them, until the first read that replaces them."""


@dataclass(frozen=True)
class Tombstones:
    """Rows that retention removed, where no cutoff on the source's values tells which they were."""

    owner: str
    columns: tuple[str, ...]
    pages: tuple[FingerprintPage, ...] = ()
    aged_by: str | None = None
    """The column that they expired by. None for dropped partitions."""
    cutoff: datetime | None = None


@dataclass(frozen=True)
class Span:
    """The cursor values from ``start`` up to ``end``. None is no bound."""

    start: Value = None
    end: Value = None
    inclusive: bool = False
    """Whether ``end`` is one of them."""


@dataclass(frozen=True)
class Watched:
    """A range of the cursor that was read, and that the recheck will look at again."""

    span: Span
    summary: str = ""
    """What the source had in it then. Empty where that was not worth asking."""
    due: datetime | None = None
    """None for the latest rows, which are rechecked on every run."""
    checks: int = 0
    """How many times in a row it had no late rows."""
    latest: bool = False
    """The watermark has not moved since it was read."""
    suspect: bool = False
    """Some of its rows are being read again."""
