"""What Airflow knows of a stream's runs. One that finds nothing new leaves no trace in the ledger."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from airflow.models import DagModel, DagRun, TaskInstance
from airflow.models.taskinstancehistory import TaskInstanceHistory
from airflow.utils.session import create_session
from sqlalchemy.orm import Session

from airflow_incload.ui.catalog import Entry
from airflow_incload.ui.shares import Shares

_FAILED = ("failed", "up_for_retry", "upstream_failed")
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

    @property
    def failed(self) -> bool:
        return self.state in _FAILED

    @property
    def succeeded(self) -> bool:
        return self.state in _DONE

    @property
    def ended(self) -> datetime:
        return self.end_date or self.run_after


@dataclass(frozen=True)
class Activity:
    paused: bool = False
    broken: bool = False
    """The DAG's file does not import."""
    next_run: datetime | None = None
    attempts: list[Attempt] = field(default_factory=list)

    @property
    def last(self) -> Attempt | None:
        """The last to have an outcome."""
        ended = [each for each in self.attempts if each.failed or each.succeeded]
        return max(ended, key=lambda each: each.ended, default=None)

    @property
    def under_way(self) -> list[Attempt]:
        return [each for each in self.attempts if not (each.failed or each.succeeded)]

    @property
    def due(self) -> datetime | None:
        """When the first run that is still to bring news was meant to start."""
        last = self.last
        waiting = [each.run_after for each in self.under_way if not last or each.run_after > last.run_after]
        return min([*waiting, *filter(None, [self.next_run])], default=None)


def activities(entries: Sequence[Entry]) -> list[Activity]:
    """For each entry. A task that fails before it begins announces nothing, so the DAG's latest runs count too."""
    latest = sa.select(sa.func.max(DagRun.id)).where(DagRun.dag_id == DagModel.dag_id, DagRun.run_type != "backfill")
    ended = latest.where(DagRun.state.in_(["success", "failed"]))
    query = sa.select(
        *(DagModel.dag_id, DagModel.is_paused, DagModel.has_import_errors, DagModel.next_dagrun_create_after),
        *(latest.scalar_subquery().label("latest"), ended.scalar_subquery().label("ended")),
    )
    with create_session(scoped=False) as session:
        dags = session.execute(query.where(DagModel.dag_id.in_({entry.dag_id for entry in entries}))).all()
        tasks = _tasks(session, DagRun.id.in_({run for dag in dags for run in (dag.latest, dag.ended) if run}))
        announced = {(entry.dag_id, each.run_id) for entry in entries for each in entry.announcements}
        if older := announced - {(task.dag_id, task.run_id) for task in tasks}:
            among = DagRun.dag_id.in_({dag_id for dag_id, _ in older})  # lets every database use its index
            tasks += _tasks(session, among, sa.tuple_(DagRun.dag_id, DagRun.run_id).in_(older))
        shares = Shares(session, entries, {task.run_id for task in tasks})
    by_task = defaultdict(list)
    for task in tasks:
        by_task[task.dag_id, task.task_id, task.map_index].append(task)
    idle = {dag.dag_id: Activity(dag.is_paused, dag.has_import_errors, dag.next_dagrun_create_after) for dag in dags}
    return [
        replace(idle.get(entry.dag_id, Activity()), attempts=_attempts(entry, by_task, shares)) for entry in entries
    ]


def _tasks(session: Session, *runs: sa.ColumnElement[bool]) -> list[Attempt]:
    names = ("dag_id", "run_id", "task_id", "map_index", "state", "end_date")
    query = sa.select(*(getattr(TaskInstance, name) for name in names), DagRun.run_after).select_from(DagRun)
    return [Attempt(**row._asdict()) for row in session.execute(query.join(DagRun.task_instances).where(*runs))]


def _attempts(entry: Entry, by_task: dict[tuple[str, str, int], list[Attempt]], shares: Shares) -> list[Attempt]:
    own_runs = {each.run_id for each in entry.announcements}
    by_run = defaultdict(list)
    for task_id in entry.task_ids:
        for index in shares.indexes(entry):
            for each in by_task.get((entry.dag_id, task_id, index), ()):
                if (each.run_id in own_runs or not entry.superseded) and shares.has(entry, each.run_id, index):
                    is_spared = each.failed and shares.spares(entry, each.run_id, index)
                    by_run[each.run_id].append(replace(each, state="success") if is_spared else each)
    return [min(tasks, key=_weight) for tasks in by_run.values()]


def _weight(task: Attempt) -> tuple[int, float]:
    """A failure, else a task that is still to end, else the last to end."""
    rank = _FAILED.index(str(task.state)) if task.failed else len(_FAILED) + task.succeeded
    return rank, -task.ended.timestamp()


def failed_tries(entry: Entry, limit: int, before: datetime | None, run_id: str | None) -> list[dict[str, Any]]:
    """In the form of the ledger's events. The ledger misses a failed extract, a killed worker and its own outage."""
    found: list[Any] = []
    with create_session(scoped=False) as session:
        for model in (TaskInstance, TaskInstanceHistory):
            ended = model.end_date.label("finished_at")
            query = sa.select(model.dag_id, model.run_id, model.task_id, model.map_index, model.start_date, ended)
            query = query.where(
                model.dag_id == entry.dag_id,
                model.task_id.in_(entry.task_ids),
                sa.true() if entry.listed else model.map_index == entry.map_index,
                model.state.in_(["failed", "up_for_retry"]),
                model.end_date < before if before else model.end_date.is_not(None),
                model.run_id == run_id if run_id else sa.true(),
            )
            found += session.execute(query.order_by(ended.desc()).limit(limit)).all()
        shares = Shares(session, [entry], {row.run_id for row in found})
    found = [row for row in found if shares.has(entry, row.run_id, row.map_index)]
    found = [row for row in found if not shares.spares(entry, row.run_id, row.map_index)]
    # A try that awaits its retry is in both tables.
    tries = {(row.run_id, row.task_id, row.start_date): row for row in found}
    return [{**row._asdict(), "kind": "failure", "detail": {}} for row in tries.values()]
