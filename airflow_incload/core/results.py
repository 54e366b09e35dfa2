"""What jobs report. ``str`` gives the line for the log, ``as_json`` the value for XCom and scripts."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

from airflow_incload.core.errors import TransientError
from airflow_incload.core.stored import tag
from airflow_incload.core.watermark import StreamState


@dataclass
class Counts:
    read: int = 0
    inserted: int = 0
    updated: int = 0
    unchanged: int = 0
    duplicates: int = 0
    rejected: int = 0
    skipped: int = 0
    """Left out by a rule, such as retention."""
    deleted: int = 0
    null_cursors: int = 0

    @property
    def changed(self) -> int:
        return self.inserted + self.updated + self.deleted

    def check(self, table: str) -> None:
        placed = self.inserted + self.updated + self.unchanged + self.duplicates + self.rejected + self.skipped
        if placed != self.read:
            raise TransientError(
                f"{table}: the counts do not add up ({self}). A trigger, a rule or another writer changed "
                "what the load did; nothing was loaded."
            )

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
    """Of the log entry. None when there was nothing to commit."""
    notes: tuple[str, ...] = ()
    before: StreamState | None = None

    def as_json(self) -> dict[str, Any]:
        return {
            "stream": self.state.stream.name,
            "table": self.table,
            "load_id": self.load_id,
            **asdict(self.counts),
            "watermark": tag(self.state.position.watermark),
            "held": self.state.position.held,
            "notes": list(self.notes),
            "seconds": round(self.seconds, 3),
        }

    def __str__(self) -> str:
        return f"{self.table}: {self.range}: {self.counts} in {self.seconds:.1f} s"


@dataclass(frozen=True)
class RetentionResult:
    table: str
    column: str
    cutoff: datetime
    expired: int
    dry_run: bool
    log_entries: int = 0

    def as_json(self) -> dict[str, Any]:
        return {**asdict(self), "cutoff": self.cutoff.isoformat(), "deleted": 0 if self.dry_run else self.expired}

    def __str__(self) -> str:
        verb = "would delete" if self.dry_run else "deleted"
        log = f" and {self.log_entries:,} log entries" if self.log_entries else ""
        return f"{self.table}: {self.column} < {self.cutoff:%Y-%m-%d %H:%M:%SZ}: {verb} {self.expired:,} rows{log}"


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
