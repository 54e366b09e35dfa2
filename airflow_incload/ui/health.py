"""Whether a stream's data is fresh and whole and, if not, why."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from enum import StrEnum
from functools import cached_property
from typing import Any

from airflow_incload.bridge.signals import lag
from airflow_incload.core.cursor import now
from airflow_incload.core.schema import Kind
from airflow_incload.core.stored import tag
from airflow_incload.core.watermark import Position, StandaloneCheckpoint
from airflow_incload.targets.sql.browse import Record, Summary
from airflow_incload.ui.attempts import Activity, Attempt
from airflow_incload.ui.catalog import Entry
from airflow_incload.ui.words import span

GRACE = timedelta(minutes=30)
"""How long after a run was due its stream counts as stale."""

_CAUSES = {
    "CancelledError": "The load was stopped.",
    "ConfigError": "A setting is wrong.",
    "DataError": "Some rows could not be loaded.",
    "PrivilegeError": "The database role lacks a privilege.",
    "RefusedError": "The load was refused as unsafe.",
    "TransientError": "A connection was lost, or a lock was not granted.",
}
_STATES = {"up_for_retry": "failed and will be retried", "upstream_failed": "did not run, as a task before it failed"}


class Status(StrEnum):
    """The worst first."""

    FAILING = "failing"
    DIFFERS = "differs"
    STALE = "stale"
    HELD = "held"
    UNREACHABLE = "unreachable"
    CHECKING = "checking"
    WAITING = "waiting"
    FRESH = "fresh"
    RETIRED = "retired"


def failure_text(detail: dict[str, Any], show_rows: bool) -> str:
    """Any message may quote row values, but for a schema error's."""
    if not detail:
        return "The task failed. Its log says why."
    if show_rows or detail["class"] == "SchemaError":
        return str(detail["error"])
    return f"{_CAUSES.get(detail['class'], 'The load failed.')} The task's log has the details."


@dataclass
class Report:
    entry: Entry
    activity: Activity
    summary: Summary = field(default_factory=Summary)
    checkpoint: StandaloneCheckpoint | None = None
    trouble: str | None = None
    """Why the target or the Variable could not be read."""
    pending: bool = False
    intact: bool = True

    @property
    def position(self) -> Position | None:
        if self.checkpoint:
            return replace(self.checkpoint.saved, watermark=self.checkpoint.watermark)
        return self.summary.state.position if self.summary.state else None

    @property
    def cursor(self) -> str | None:
        saved = self.checkpoint or self.summary.state
        return saved.cursor if saved else None

    @property
    def watermark_kind(self) -> Kind | None:
        if self.checkpoint and (tagged := tag(self.checkpoint.saved.watermark)):
            return Kind(tagged["type"])
        return self.summary.state.watermark_kind if self.summary.state else None

    @property
    def lag(self) -> timedelta | None:
        if (position := self.position) is None:
            return None
        return lag(position.log.time if position.log else position.watermark)

    @property
    def loaded_at(self) -> datetime | None:
        if self.summary.load:
            finished: datetime = self.summary.load["finished_at"]
            return finished
        saved = self.checkpoint or self.summary.state
        return saved.read_at if saved else None

    @property
    def status(self) -> Status:
        return self._verdict[0]

    @property
    def reason(self) -> str:
        return self._verdict[1]

    @property
    def rank(self) -> tuple[int, str, str]:
        stream = self.entry.stream
        return list(Status).index(self.status), (stream.target or stream.source).label, self.entry.dag_id

    @cached_property
    def _verdict(self) -> tuple[Status, str]:
        state, position = self.summary.state, self.position
        if self.entry.superseded or (state and state.retired):
            return Status.RETIRED, "Its tasks have since loaded another source, filter or target."
        reasons = {
            Status.FAILING: self._failure(),
            Status.DIFFERS: self._difference(),
            Status.STALE: self._delay(),
            Status.HELD: position and position.held and _hold(position),
            Status.UNREACHABLE: self.trouble,
            Status.CHECKING: self.pending and "Waiting for the target to answer.",
            Status.WAITING: position is None and "Nothing has been loaded yet.",
        }
        return next(((status, reason) for status, reason in reasons.items() if reason), (Status.FRESH, ""))

    def _failure(self) -> str | None:
        last, event = self.activity.last, self.summary.failure
        if event and self.summary.load and event["finished_at"] < self.summary.load["finished_at"]:
            event = None
        if last and last.failed:
            if event and _is_of(event, last):
                return failure_text(event["detail"], self.entry.show_rows)
            return f"The task {last.task_id} {_STATES.get(str(last.state), 'failed')}."
        if event and not (last and last.ended > event["finished_at"]):
            return failure_text(event["detail"], self.entry.show_rows)
        return None

    def _difference(self) -> str | None:
        if not self.intact:
            return "The table has lost rows that were loaded. The next run reads them again."
        found = self.summary.reconciliation
        if not found or found["detail"]["agrees"]:
            return None
        counts = [f"{count:,} {name}" for name in ("missing", "extra", "different") if (count := found["detail"][name])]
        return f"The last reconciliation found rows that disagree with the source: {', '.join(counts)}."

    def _delay(self) -> str | None:
        activity = self.activity
        if activity.broken:
            return "The DAG's file does not import, so no run can start."
        if activity.due is None or (late := now() - activity.due) < GRACE:
            return None
        if activity.paused:
            return f"The DAG is paused. A run was due {span(late)} ago."
        return f"A run was due {span(late)} ago and has not loaded this stream yet."


def _is_of(event: Record, attempt: Attempt) -> bool:
    return (event["run_id"], event["task_id"]) == (attempt.run_id, attempt.task_id)


def _hold(position: Position) -> str:
    since = f" for {span(now() - position.held_since)}" if position.held_since else ""
    return f"The watermark has been held{since}: {position.held}. New rows are loaded all the same."
