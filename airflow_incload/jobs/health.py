"""Decides a stream's status and the reasons for it, for both the UI and ``incload status``."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from airflow_incload.core.activity import Activity, Attempt
from airflow_incload.core.changelog import Lag
from airflow_incload.core.cursor import now
from airflow_incload.core.errors import DifferenceError, headline_of, may_quote_rows
from airflow_incload.core.start import Checkpoint, StandaloneCheckpoint
from airflow_incload.core.summary import Record, Summary
from airflow_incload.core.sweep import Aim, Progress
from airflow_incload.core.watermark import Position
from airflow_incload.core.words import span

GRACE = timedelta(minutes=30)
"""A stream is stale once a run is overdue by this much."""
MAINTENANCE_JOBS = ("reconciliation", "retention", "compaction")

_STATES = {"up_for_retry": "failed and will be retried", "upstream_failed": "did not run, as a task before it failed"}


class Status(StrEnum):
    """In order from worst to best."""

    FAILING = "failing"
    MISSING = "missing"
    DIFFERS = "differs"
    STALE = "stale"
    GONE = "gone"
    CATCHING_UP = "catching up"
    HELD = "held"
    UNREACHABLE = "unreachable"
    CHECKING = "checking"
    WAITING = "waiting"
    FRESH = "fresh"
    RETIRED = "retired"

    @cached_property
    def rank(self) -> int:
        return list(Status).index(self)


class Finding(NamedTuple):
    status: Status
    reason: str
    task: Record | Attempt | None = None
    """The ledger event or task instance whose log has the details."""


def failure_text(detail: Mapping[str, Any] | None, show_rows: bool) -> str:
    if not detail:
        return "The task failed. Its log says why."
    if "error" in detail and (show_rows or not may_quote_rows(detail["class"])):
        return str(detail["error"])
    return f"{headline_of(detail['class'])} The task's log has the details."


@dataclass(kw_only=True)
class Health:
    """What is known about a stream, and the status that follows from it."""

    summary: Summary = field(default_factory=Summary)
    activity: Activity | None = None
    """The stream's runs in Airflow. None outside Airflow, where the ledger is the only record of runs."""
    checkpoint: Checkpoint | None = None
    """The stream's Variable, which is read only if no ledger has a record of the stream."""
    read_error: str | None = None
    """Why the target or the Variable could not be read."""
    pending: bool = False
    """Whether the target has not answered yet."""
    log_lag: Lag | None = None
    """How far the stream is behind its source's change log."""
    log_error: str | None = None
    """Why the source could not be asked for that lag."""
    gone: str | None = None
    """The notice that its pipeline's source no longer has the table."""
    hold: str | None = None
    """Why the pipeline holds the table back and does not copy it."""
    superseded: bool = False
    show_rows: bool = False

    @property
    def position(self) -> Position | None:
        checkpoint = self.checkpoint
        if isinstance(checkpoint, StandaloneCheckpoint):
            saved = checkpoint.saved
            was_edited = saved.watermark != checkpoint.watermark
            return replace(saved, watermark=checkpoint.watermark, undo=saved if was_edited else None)
        return self.summary.state.position if self.summary.state else None

    @property
    def catching_up(self) -> Progress | None:
        return self.summary.state.catching_up if self.summary.state else None

    @property
    def verified_at(self) -> datetime | None:
        """When every row was last known to agree with the source."""
        state = self.summary.state
        check = self.summary.events.get("reconciliation")
        times = [state.verified_at if state else None]
        if check and check["detail"]["agrees"]:
            times.append(check["finished_at"])
        return max(filter(None, times), default=None)

    @property
    def repaired_by_audit(self) -> int | None:
        """How many rows the audit's last whole pass repaired. None if it has made none, or only reports."""
        last = self.summary.state.audit.last_pass if self.summary.state else None
        if last is None or last.aim is not Aim.AUDIT or self.not_audited:
            return None
        return last.found.total - last.unrepaired.total

    @property
    def not_audited(self) -> str | None:
        """Why the audit is off. None if it is on, or if every run reads every row anyway."""
        state = self.summary.state
        return state.audit.obstacle if state and not state.position.is_unset else None

    @cached_property
    def findings(self) -> list[Finding]:
        """Worst first, and never empty. A fresh stream has one finding, with no reason."""
        if self.superseded or (self.summary.state and self.summary.state.retired):
            return [Finding(Status.RETIRED, "Its tasks have since loaded another source, filter or target.")]
        if self.gone:
            return [Finding(Status.GONE, self.gone)]
        if self.hold:
            return [Finding(Status.HELD, self.hold)]
        findings = [
            *self._of_loads(),
            *self._of_maintenance(),
            *self._of_the_table(),
            *self._of_reconciliation(),
            *self._of_the_log(),
            *self._of_holds(),
            *self._of_sweeps(),
            *self._of_the_schedule(),
        ]
        if not findings:
            return [self._fresh_or_waiting()]
        return sorted(findings, key=lambda finding: finding.status.rank)

    @property
    def status(self) -> Status:
        return self.findings[0].status

    @property
    def reason(self) -> str:
        return self.findings[0].reason

    def _fresh_or_waiting(self) -> Finding:
        """The finding when nothing is wrong. Fresh needs a committed position and, in Airflow, a run that has ended."""
        if self.position is None:
            return Finding(Status.WAITING, "Nothing has been loaded yet.")
        if self.activity and self.activity.last is None:
            return Finding(Status.WAITING, "Airflow knows of no run that has ended.")
        return Finding(Status.FRESH, "")

    def _of_loads(self) -> Iterator[Finding]:
        last = self.activity.last if self.activity else None
        event = self.summary.events.get("failure")
        if event and self.summary.load and event["finished_at"] < self.summary.load["finished_at"]:
            event = None
        if last and last.failed:
            if event and (event["run_id"], event["task_id"]) == (last.run_id, last.task_id):
                last = replace(last, failure=event["detail"])
            yield self._failed(last)
        elif event and not (last and last.ended > event["finished_at"]):
            unknown = "" if self.activity else " A later run may have succeeded without finding new rows."
            yield Finding(Status.FAILING, failure_text(event["detail"], self.show_rows) + unknown, event)

    def _failed(self, task: Attempt, is_named: bool = False) -> Finding:
        if task.state == "success":
            what = "failed, and was then marked as a success"
        else:
            what = _STATES.get(str(task.state), "failed")
            if task.blocked:
                what += f", so {task.blocked} did not run"
        sentences = []
        if is_named or not task.failure or what != "failed":
            sentences.append(f"The task {task.task_id} {what}.")
        if task.failure:
            sentences.append(failure_text(task.failure, self.show_rows))
        return Finding(Status.FAILING, " ".join(sentences), task)

    def _of_maintenance(self) -> Iterator[Finding]:
        events = self.summary.events
        reported = set()
        for job in MAINTENANCE_JOBS:
            failure = events.get(f"{job}_failure")
            success = events.get(job)
            if failure and not (success and success["finished_at"] > failure["finished_at"]):
                reported.add((failure["dag_id"], failure["task_id"]))
                reason = f"The last {job} failed. {failure_text(failure['detail'], self.show_rows)}"
                yield Finding(Status.FAILING, reason, failure)
        if self.activity:
            for task in self.activity.maintenance:
                found_differences = task.failure and task.failure["class"] == DifferenceError.__name__
                if task.failed and not found_differences and (task.dag_id, task.task_id) not in reported:
                    yield self._failed(task, is_named=True)

    def _of_the_table(self) -> Iterator[Finding]:
        summary = self.summary
        if self.read_error:
            yield Finding(Status.UNREACHABLE, self.read_error)
        elif self.pending:
            yield Finding(Status.CHECKING, "Waiting for the target to answer.")
        elif self.checkpoint and self.position is None:
            lost = "This stream was loaded, but the target has no record of it. It may have been replaced or restored"
            yield Finding(Status.MISSING, f"{lost}. The next run reads everything again.")
        if summary.has_lost_rows and not (summary.state and summary.state.first_load):
            what = "has lost rows that were loaded" if summary.has_table else "is gone"
            yield Finding(Status.MISSING, f"The table {what}. The next run reads its rows again.")

    def _of_reconciliation(self) -> Iterator[Finding]:
        reconciliation = self.summary.events.get("reconciliation")
        if reconciliation and self._still_differs(reconciliation):
            result = reconciliation["detail"]
            counts = ", ".join(f"{result[name]:,} {name}" for name in ("missing", "extra", "different") if result[name])
            reason = f"The last reconciliation found rows that disagree with the source: {counts}."
            yield Finding(Status.DIFFERS, reason, reconciliation)

    def _of_the_log(self) -> Iterator[Finding]:
        if self.log_error:
            yield Finding(Status.UNREACHABLE, f"The source could not be asked about its change log. {self.log_error}")
        if self.log_lag and self.log_lag.gap:
            yield Finding(Status.STALE, f"The next run compares in full, since {self.log_lag.gap}.")

    def _of_holds(self) -> Iterator[Finding]:
        position = self.position
        if position and position.held:
            since = f" for {span(now() - position.held_since)}" if position.held_since else ""
            reason = f"The watermark has been held{since}: {position.held}. New rows are loaded all the same."
            yield Finding(Status.HELD, reason)
        if (state := self.summary.state) is None:
            return
        for change in state.blocked_changes:
            yield Finding(Status.HELD, change)
        if state.rules and (notice := state.rules.held_notice):
            yield Finding(Status.HELD, notice)

    def _still_differs(self, reconciliation: Record) -> bool:
        """Whether the differences that a reconciliation found are still there.

        A later pass over every row repairs them, except that extra rows remain in a table that does not apply deletes.
        """
        result = reconciliation["detail"]
        state = self.summary.state
        if result["agrees"]:
            return False
        if state is None or state.verified_at is None:
            return True
        keeps_extra_rows = bool(result["extra"]) and not state.deletes.how
        return keeps_extra_rows or state.verified_at < reconciliation["finished_at"]

    def _of_sweeps(self) -> Iterator[Finding]:
        if (state := self.summary.state) is None:
            return
        if state.first_load:
            reason = f"The first load has copied {state.first_load}. The table appears when it is whole."
            yield Finding(Status.CATCHING_UP, reason)
        elif self.catching_up and state.sweep:
            why = f", since {state.sweep.reason}" if state.sweep.reason else ""
            yield Finding(Status.CATCHING_UP, f"The table is being compared with its source{why}: {state.sweep}.")
        if notice := state.audit.notice:
            yield Finding(Status.DIFFERS, notice)
        failure = self.summary.events.get("audit_failure")
        since = max(filter(None, [state.audit.worked_at, state.verified_at]), default=None)
        if failure and not state.audit.off and (since is None or since < failure["finished_at"]):
            reason = f"The last audit failed. {failure_text(failure['detail'], self.show_rows)}"
            yield Finding(Status.FAILING, reason, failure)

    def _of_the_schedule(self) -> Iterator[Finding]:
        if (activity := self.activity) is None:
            return
        last = activity.last
        due = activity.due
        late = now() - due if due else timedelta(0)
        if activity.broken:
            yield Finding(Status.STALE, "The DAG's file does not import, so no run can start.")
        elif late >= GRACE and activity.paused:
            yield Finding(Status.STALE, f"The DAG is paused. A run was due {span(late)} ago.")
        elif late >= GRACE:
            yield Finding(Status.STALE, f"A run was due {span(late)} ago, and has not loaded this stream yet.")
        elif activity.paused and activity.follows_assets:
            yield Finding(Status.STALE, "The DAG is paused, so asset events do not start it.")
        elif last and not last.failed and last.state != "success":
            yield Finding(
                Status.STALE, "The last run skipped the load, so the source may have rows that are not loaded.", last
            )
