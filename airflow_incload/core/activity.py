"""What Airflow knows of a stream's runs. The ledger has no record of a run that finds nothing new."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

BACKFILL_PARAMS = ("backfill_start", "backfill_end")
"""The fields of a DAG's trigger form that make a run a backfill."""
FAILED = ("failed", "up_for_retry", "upstream_failed")
_DONE = ("success", "skipped", "removed")


@dataclass(frozen=True)
class Attempt:
    """A stream's outcome in one DAG run: the task instance that decides it."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    state: str | None
    end_date: datetime | None
    run_after: datetime
    failure: Mapping[str, str] | None = None
    """The error that the task pushed to XCom, which stays if the task is then marked as a success."""
    blocked: str | None = None
    """If this is an upstream task that failed, the id of the stream's own task, which could not run."""
    is_backfill: bool = False

    @property
    def failed(self) -> bool:
        return self.state in FAILED or (self.state in _DONE and self.failure is not None)

    @property
    def has_ended(self) -> bool:
        return self.state in (*FAILED, *_DONE)

    @property
    def ended(self) -> datetime:
        return self.end_date or self.run_after


@dataclass(frozen=True)
class Activity:
    paused: bool = False
    broken: bool = False
    """The DAG's file does not import."""
    next_run: datetime | None = None
    """When the next scheduled run is due. It may be in the past."""
    follows_assets: bool = False
    attempts: Sequence[Attempt] = ()
    maintenance: Sequence[Attempt] = ()
    """The last ended try of each task that reconciles, expires or compacts the table."""

    @property
    def last(self) -> Attempt | None:
        """The latest attempt that ended. A successful backfill counts only if no regular run has ended."""
        ended = [attempt for attempt in self.attempts if attempt.has_ended]
        usual = [attempt for attempt in ended if attempt.failed or not attempt.is_backfill]
        return max(usual or ended, key=lambda attempt: attempt.ended, default=None)

    @property
    def under_way(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if not attempt.has_ended]

    @property
    def due(self) -> datetime | None:
        """When the earliest run that has not ended was due to start."""
        last = self.last
        times = [attempt.run_after for attempt in self.under_way if not last or attempt.run_after > last.run_after]
        if self.next_run:
            times.append(self.next_run)
        return min(times, default=None)
