"""What the ledger records of work that takes several commits: a first load in ranges, a sweep, and the audit."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from enum import StrEnum

from airflow_incload.core.facts import Span
from airflow_incload.core.ranges import KeyRange, RangePair
from airflow_incload.core.words import counted

_MOST_LISTED_RANGES = 100


class Aim(StrEnum):
    """What a sweep is for."""

    CATCH_UP = "catch_up"
    """Do what a read of every row would."""
    RECHECK = "recheck"
    """Load the rows whose key and cursor the table lacks, and follow deletes."""
    DELETES = "deletes"
    """Follow deletes without a change log."""
    AUDIT = "audit"
    """Correct the differences that no load has detected."""
    REPORT = "report"
    """An audit that only counts the differences."""
    CHECK = "check"
    """A reconcile. Its progress is not stored."""

    @property
    def is_audit(self) -> bool:
        return self in (Aim.AUDIT, Aim.REPORT)

    def covers(self, other: Aim) -> bool:
        """Whether a sweep with this aim does the other's work too."""
        order = [Aim.DELETES, Aim.RECHECK, Aim.CATCH_UP]
        return order.index(self) >= order.index(other)


@dataclass(frozen=True)
class Differences:
    missing: int = 0
    extra: int = 0
    different: int = 0

    @property
    def total(self) -> int:
        return self.missing + self.extra + self.different

    def plus(self, other: Differences) -> Differences:
        return Differences(self.missing + other.missing, self.extra + other.extra, self.different + other.different)

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in vars(self).items() if count)


@dataclass(frozen=True, kw_only=True)
class Progress:
    began_at: datetime
    range_rows: int = 0
    """The size of the next range. 0 until the table has been measured."""
    estimate: int = 0
    """The catalog's guess at the source's rows, or 0."""
    rows: int = 0
    """The source's rows in the ranges that are done."""
    rejected: int = 0
    """How many of those rows were newly rejected."""
    seconds: float = 0
    """The time that those ranges took."""

    @property
    def table_rows(self) -> int:
        return max(self.estimate, self.rows)

    @property
    def share(self) -> float | None:
        """How much is done, if the table's size is known."""
        return self.rows / self.estimate if self.rows < self.estimate else None

    @property
    def time_left(self) -> timedelta | None:
        """The working time that is left, at the pace so far. It does not count the waits between runs."""
        return timedelta(seconds=self.seconds * (1 / self.share - 1)) if self.share else None

    def __str__(self) -> str:
        if self.share is None:
            return f"{counted(self.rows, 'row')} so far"
        return f"{self.rows:,} of about {self.estimate:,} rows ({int(self.share * 100)}%)"


@dataclass(frozen=True, kw_only=True)
class FirstLoad(Progress):
    """A first load that fills a hidden table, range by range.

    The stream's position was taken before any range was read.
    """

    id: str
    basis: str = ""
    """A digest of the hidden table's columns, once it exists. The load starts over if it changes."""
    unclaimed: KeyRange | None
    """The rows that no worker has started on."""
    claimed: tuple[KeyRange, ...] = ()
    """The ranges that a worker is copying, or was when it died."""
    inserted: int = 0


@dataclass(frozen=True, kw_only=True)
class Sweep(Progress):
    """One pass over a table. Each range's changes are committed as the range is compared.

    If deletes have a limit, the sweep counts all of them before it commits any.
    """

    aim: Aim
    reason: str = ""
    rest: RangePair | None = None
    """What is still to be compared. None before the first range."""
    stored: int = 0
    """The stream's rows in the target's ranges that are done."""
    found: Differences = field(default_factory=Differences)
    with_extras: tuple[RangePair, ...] = ()
    """The ranges that have extra rows. The sweep returns to them to delete those rows."""
    is_deleting: bool = False
    deleted: int = 0
    spared: int = 0
    """The extra rows that an audit leaves, since other rows refer to them."""
    refusal: str | None = None
    """Why the sweep's deletes were refused, or why an audit cannot be made. A refusal ends the sweep."""
    log_has_no_gap: bool = False
    """The sweep catches up with a change log that has no gap, so by default its deletes have no limit."""
    next_aim: Aim | None = None
    """A load has asked for a sweep since this one passed its first ranges, so another pass must follow."""

    @property
    def is_done(self) -> bool:
        if self.refusal:
            return True
        return self.rest is not None and self.rest.is_empty and not self.with_extras

    @property
    def is_counted(self) -> bool:
        """Every range has been compared, and the deletes are next."""
        return self.rest is not None and self.rest.is_empty and not self.is_deleting

    @property
    def unrepaired(self) -> Differences:
        if self.aim is Aim.REPORT:
            return self.found
        if self.refusal:
            return Differences(extra=self.found.extra - self.deleted)
        return Differences(extra=self.spared)

    def restarted(self, now: datetime) -> Sweep:
        return Sweep(aim=self.aim, reason=self.reason, log_has_no_gap=self.log_has_no_gap, began_at=now)

    def followed_by(self, aim: Aim) -> Sweep:
        if self.rest is None or (self.next_aim and self.next_aim.covers(aim)):
            return self
        return replace(self, next_aim=aim)

    def coming_back_to(self, ranges: RangePair) -> Sweep:
        """Remember the first range of ``rest`` for its deletes.

        Once the list is full, its last entry covers all remaining ranges.
        """
        assert self.rest
        if len(self.with_extras) < _MOST_LISTED_RANGES:
            return replace(self, with_extras=(*self.with_extras, ranges))
        if len(self.with_extras) == _MOST_LISTED_RANGES:
            return replace(self, with_extras=(*self.with_extras, self.rest))
        return self


@dataclass(frozen=True)
class AuditState:
    repairs: bool = False
    """False while the table may have rows that someone corrected by hand. The audit then only reports."""
    off: str | None = None
    """Why the stream is not audited, as the last load found: the audit is turned off, or does not suit the stream."""
    skipped: tuple[Span, ...] = ()
    """The cursor values that a reset has skipped on purpose."""
    sweep: Sweep | None = None
    """The pass that is under way."""
    worked_at: datetime | None = None
    """When the audit last compared a range."""
    last_pass: Sweep | None = None
    unrepaired: Differences = field(default_factory=Differences)
    """The differences that the last pass found and did not repair."""
    is_costly: bool = False
    """The target charges for what is read."""

    @property
    def notice(self) -> str | None:
        """A message for the author about the differences that were not repaired."""
        if not (self.unrepaired.total and self.last_pass):
            return None
        found = f"The audit found rows that disagree with the source: {self.unrepaired}."
        if self.last_pass.refusal:
            return f"{found} {self.last_pass.refusal}"
        if self.last_pass.aim is Aim.AUDIT:
            return f"{found} Other rows of the target still refer to them."
        return (
            f"{found} It left them, since someone may have changed them on purpose. To overwrite them, resync the "
            "table or set audit."
        )

    @property
    def obstacle(self) -> str | None:
        """Why the stream is not audited."""
        if self.off or self.last_pass is None or self.unrepaired.total:
            return self.off
        return self.last_pass.refusal

    @property
    def seconds_for_a_pass(self) -> float:
        if self.sweep and self.sweep.share:
            return self.sweep.seconds / self.sweep.share
        return self.last_pass.seconds if self.last_pass and not self.off else 0


@dataclass(frozen=True)
class Earlier:
    """The totals of a load's earlier ranges, so that ``max_rejects`` applies to the whole load."""

    rejected: int = 0
    table_rows: int = 0
    is_judged_later: bool = False
    """Whether a ``max_rejects`` share is checked only after the whole table has been read."""
