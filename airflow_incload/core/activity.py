"""What a scheduler knows of a stream's runs. One that finds nothing new leaves no trace in the ledger."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

FAILED = ("failed", "up_for_retry", "upstream_failed")
_DONE = ("success", "skipped", "removed")


@dataclass(frozen=True)
class Attempt:
    """A stream's tasks in one DAG run, told by the one that matters most."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    state: str | None
    end_date: datetime | None
    run_after: datetime
    failure: Mapping[str, str] | None = None
    """What the task itself has told of it. It outlasts being marked as a success."""
    blocked: str | None = None
    """The stream's task that could not run, where this one is before it."""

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
    """When the first run after the last real one was due, or will be."""
    follows_assets: bool = False
    attempts: Sequence[Attempt] = ()
    upkeep: Sequence[Attempt] = ()
    """Of each other task that works on the table, the last that ended."""

    @property
    def last(self) -> Attempt | None:
        return max((each for each in self.attempts if each.has_ended), key=lambda each: each.ended, default=None)

    @property
    def under_way(self) -> list[Attempt]:
        return [each for each in self.attempts if not each.has_ended]

    @property
    def due(self) -> datetime | None:
        """When the first run that is still to bring news was meant to start."""
        last = self.last
        waiting = [each.run_after for each in self.under_way if not last or each.run_after > last.run_after]
        return min([*waiting, *filter(None, [self.next_run])], default=None)
