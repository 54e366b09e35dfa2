"""What jobs report. ``str`` gives the line for the log, ``as_json`` the value for XCom and scripts."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

from airflow_incload.core.changelog import Lag
from airflow_incload.core.stored import tag
from airflow_incload.core.stream import Dataset
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.sweep import Progress
from airflow_incload.core.words import counted

SAMPLE_KEYS = 10


@dataclass(frozen=True)
class Counts:
    read: int = 0
    inserted: int = 0
    updated: int = 0
    unchanged: int = 0
    duplicates: int = 0
    rejected: int = 0
    skipped: int = 0
    """Left out by a rule, such as retention."""
    older: int = 0
    """Left out because the table has a newer version."""
    deleted: int = 0
    null_cursors: int = 0
    late: int = 0
    """The inserted or updated rows that the recheck found below the watermark."""
    shared: int = 0
    """The rows whose key another source has delivered too."""
    repaired: int = 0
    """The inserted, updated or deleted rows that the audit found."""

    @property
    def matched(self) -> int:
        """The rows that matched a stored row."""
        return self.updated + self.unchanged + self.older

    def plus(self, **more: int) -> Counts:
        return replace(self, **{name: getattr(self, name) + count for name, count in more.items()})

    @property
    def changed(self) -> int:
        return self.inserted + self.updated + self.deleted

    def __str__(self) -> str:
        always = ("read", "inserted", "updated", "unchanged")
        shown = {name: count for name, count in asdict(self).items() if count or name in always}
        return ", ".join(f"{name.replace('null_', 'NULL ')} {count:,}" for name, count in shown.items())


@dataclass(frozen=True)
class LoadResult:
    table: str
    range: str
    counts: Counts
    state: StreamState
    seconds: float
    load_id: str | None
    """The id of the entry in the load log. None if there was nothing to log."""
    notes: tuple[str, ...] = ()
    before: StreamState | None = None
    partition: str | None = None
    source: Dataset | None = None
    target: Dataset | None = None
    """Set if opening the target gives a more exact name than its declaration does."""
    lag: Lag | None = None
    """How far behind its change log the stream was."""
    children: tuple[LoadResult, ...] = ()
    """The results of its child tables."""

    @property
    def has_changed_rows(self) -> bool:
        return any(result.counts.changed for result in (self, *self.children))

    def followed_by(self, later: LoadResult) -> LoadResult:
        """The result of a load that took a second commit for its deletes."""
        written = {name: getattr(later.counts, name) for name in ("inserted", "updated", "deleted")}
        return replace(self, counts=self.counts.plus(**written), state=later.state)

    def plus(self, later: LoadResult) -> LoadResult:
        """The combined result of a load that took more than one commit."""
        counts = replace(self.counts.plus(**asdict(later.counts)), null_cursors=self.counts.null_cursors)
        notes = tuple(dict.fromkeys([*self.notes, *later.notes]))
        return replace(self, counts=counts, state=later.state, load_id=later.load_id or self.load_id, notes=notes)

    def as_json(self) -> dict[str, Any]:
        result: dict[str, Any] = {
            "stream": self.state.stream.name,
            "table": self.table,
            "load_id": self.load_id,
            "partition": self.partition,
            **asdict(self.counts),
            "watermark": tag(self.state.position.watermark),
            "held": self.state.position.held,
            "notes": list(self.notes),
            "seconds": round(self.seconds, 3),
        }
        if self.state.rules and self.state.rules.held:
            result["held_columns"] = list(self.state.rules.held)
        if self.children:
            result["child_tables"] = {child.table: asdict(child.counts) for child in self.children}
        if self.state.position.log:
            result["log_position"] = self.state.position.log.at
        if self.lag:
            result |= self.lag.as_json()
        return result

    def __str__(self) -> str:
        partition = f", partition {self.partition}" if self.partition else ""
        lag = f", after a lag of {self.lag}" if self.lag else ""
        return f"{self.table}{partition}: {self.range}: {self.counts} in {self.seconds:.1f} s{lag}"


@dataclass(frozen=True)
class RangeResult:
    """The result of one step of a sweep, or of a first load in ranges."""

    state: StreamState | None
    progress: Progress | None = None
    """None if the step had nothing to do."""
    result: LoadResult | None = None
    """Set if the step committed to the target table itself, and not to a hidden one."""
    must_load: bool = False
    """The step ended a first load, and an ordinary load must follow at once.

    This happens, for example, if the source was migrated during the first load.
    """


@dataclass(frozen=True)
class Difference:
    rows: int = 0
    keys: tuple[dict[str, Any], ...] = ()
    """The keys of the first few rows."""

    def plus(self, other: Difference) -> Difference:
        return Difference(self.rows + other.rows, (*self.keys, *other.keys)[:SAMPLE_KEYS])


@dataclass(frozen=True)
class ReconcileResult:
    table: str
    missing: Difference
    extra: Difference
    different: Difference
    pending: int
    """Rows that differ too, but that the next load reads anyway."""
    fetched: int
    extra_checked: bool = True
    left_out: tuple[str, ...] = ()
    """The columns and kinds of rows that the reconcile could not compare, in words."""
    rejected: int = 0
    repeats: int = 0
    """The source's rows that repeat the declared keys."""
    repaired: bool = False

    @property
    def not_compared(self) -> tuple[str, ...]:
        rows = []
        if self.rejected:
            rows.append(counted(self.rejected, "rejected row"))
        if self.repeats:
            rows.append(f"{counted(self.repeats, 'row that repeats', 'rows that repeat')} the declared keys")
        return (*rows, *self.left_out)

    def plus(self, other: ReconcileResult) -> ReconcileResult:
        """The result for this range and the other together."""
        return replace(
            self,
            missing=self.missing.plus(other.missing),
            extra=self.extra.plus(other.extra),
            different=self.different.plus(other.different),
            pending=self.pending + other.pending,
            fetched=self.fetched + other.fetched,
            rejected=self.rejected + other.rejected,
            repeats=self.repeats + other.repeats,
            repaired=(self.repaired or other.repaired) and self.agrees and other.agrees,
        )

    @property
    def differences(self) -> dict[str, Difference]:
        return {"missing": self.missing, "extra": self.extra, "different": self.different}

    @property
    def agrees(self) -> bool:
        return self.repaired or not any(difference.rows for difference in self.differences.values())

    def as_json(self) -> dict[str, Any]:
        counts = {name: difference.rows for name, difference in self.differences.items()}
        samples = {name: list(difference.keys) for name, difference in self.differences.items()}
        return {
            "table": self.table,
            **counts,
            "pending": self.pending,
            "fetched": self.fetched,
            "extra_checked": self.extra_checked,
            "repaired": self.repaired,
            "sample_keys": samples,
            "not_compared": list(self.not_compared),
            "agrees": self.agrees,
        }

    def __str__(self) -> str:
        parts = []
        for name, difference in self.differences.items():
            if difference.rows:
                parts.append(f"{difference.rows:,} {name}{_first_keys(difference)}")
        limits = []
        if self.pending:
            limits.append(f"{self.pending:,} left to the next load")
        if not self.extra_checked:
            limits.append("extra rows not looked for")
        limits += [f"{what} not compared" for what in self.not_compared]
        if parts:
            verb = "repaired " if self.repaired else ""
            return f"{self.table}: {verb}{', '.join([*parts, *limits])}"
        return f"{self.table}: {', '.join(limits)}; the rest agrees" if limits else f"{self.table}: no difference"


def _first_keys(difference: Difference) -> str:
    """Up to three of the rows' keys, in brackets after a space. Empty if none is known."""
    keys = [", ".join(f"{name}={value}" for name, value in key.items()) for key in difference.keys[:3]]
    shown = "; ".join(keys)
    more = "; ..." if difference.rows > 3 else ""
    return f" ({shown}{more})" if shown else ""


@dataclass(frozen=True)
class RetentionResult:
    table: str
    rule: str
    dry_run: bool
    expired: int = 0
    partitions: tuple[str, ...] = ()
    log_entries: int = 0

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "partitions": list(self.partitions), "deleted": 0 if self.dry_run else self.expired}

    def __str__(self) -> str:
        partitions = f" in {counted(len(self.partitions), 'partition')}" if self.partitions else ""
        log = f" and {counted(self.log_entries, 'log entry', 'log entries')}" if self.log_entries else ""
        verb = "would delete" if self.dry_run else "deleted"
        return f"{self.table}: {self.rule}: {verb} {counted(self.expired, 'row')}{partitions}{log}"


@dataclass(frozen=True)
class CompactResult:
    table: str
    method: str | None = None
    bytes_before: int | None = None
    bytes_after: int | None = None
    skipped: str | None = None
    """Why nothing was done."""

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        if self.skipped:
            return f"{self.table}: not compacted: {self.skipped}"
        return f"{self.table}: {self.method}: {self.bytes_before:,} bytes before, {self.bytes_after:,} after"
