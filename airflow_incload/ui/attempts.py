"""Finds each stream's runs in Airflow's database."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, TypeAlias

import sqlalchemy as sa
from airflow.models import DagModel, DagRun, TaskInstance
from airflow.models.xcom import XComModel as XCom
from airflow.utils.session import create_session
from sqlalchemy.orm import Session

from airflow_incload.bridge.announcements import FAILURE
from airflow_incload.core.activity import BACKFILL_PARAMS, FAILED, Activity, Attempt
from airflow_incload.core.summary import Record
from airflow_incload.ui import declared, task_records
from airflow_incload.ui.assignments import Assignments, decoded
from airflow_incload.ui.catalog import Entry


@dataclass(frozen=True)
class TaskRun(Attempt):
    """One task instance."""

    try_number: int = 0
    """0 if it never started, as when a branch skipped it."""


Tasks: TypeAlias = dict[tuple[str, str], list[TaskRun]]
"""By DAG id and task id."""
_IS_BACKFILL = sa.or_(
    DagRun.run_type == "backfill",
    *(sa.func.coalesce(DagRun.conf[name].as_string(), "") != "" for name in BACKFILL_PARAMS),
)
"""One of Airflow's own backfills, or a run with a range from the trigger form."""


def activities(entries: Sequence[Entry]) -> list[Activity]:
    """Each entry's runs. The DAG's latest runs are included, since a task that fails early announces nothing."""
    latest = sa.select(sa.func.max(DagRun.id)).where(DagRun.dag_id == DagModel.dag_id, ~_IS_BACKFILL)
    ended = latest.where(DagRun.state.in_(["success", "failed"]))
    query = sa.select(
        DagModel.dag_id,
        DagModel.is_paused,
        DagModel.has_import_errors,
        DagModel.next_dagrun_create_after,
        DagModel.asset_expression,
        latest.scalar_subquery().label("latest"),
        ended.scalar_subquery().label("ended"),
    )
    with create_session(scoped=False) as session:
        dags = session.execute(query.where(DagModel.dag_id.in_({entry.dag_id for entry in entries}))).all()
        instances = _tasks(session, DagRun.id.in_({run for dag in dags for run in (dag.latest, dag.ended) if run}))
        announced = {(entry.dag_id, announcement.run_id) for entry in entries for announcement in entry.announcements}
        if older := announced - {(task.dag_id, task.run_id) for task in instances}:
            among = DagRun.dag_id.in_({dag_id for dag_id, _ in older})  # lets every database use its index
            instances += _tasks(session, among, sa.tuple_(DagRun.dag_id, DagRun.run_id).in_(older))
        run_ids = {task.run_id for task in instances}
        assignments = Assignments(session, entries, run_ids)
        failures = _failures(session, [dag.dag_id for dag in dags], run_ids)
    tasks: Tasks = defaultdict(list)
    for task in instances:
        failure = failures.get((task.dag_id, task.run_id, task.task_id, task.map_index))
        tasks[task.dag_id, task.task_id].append(replace(task, failure=failure) if failure else task)
    by_id = {dag.dag_id: dag for dag in dags}
    return [_activity(entry, by_id[entry.dag_id], tasks, assignments) for entry in entries]


def _activity(entry: Entry, dag: Any, tasks: Tasks, assignments: Assignments) -> Activity:
    attempts = list(_attempts(entry, tasks, assignments))
    ordinary = [attempt for attempt in attempts if attempt.has_ended and not attempt.is_backfill]
    last = max((attempt.run_after for attempt in ordinary), default=None)
    next_runs = [dag.next_dagrun_create_after]
    if last:
        next_runs.append(declared.run_after(entry.dag, last))
    return Activity(
        dag.is_paused,
        dag.has_import_errors,
        min(filter(None, next_runs), default=None),
        bool(dag.asset_expression),
        attempts,
        _last_maintenance(entry, tasks),
    )


def _last_maintenance(entry: Entry, tasks: Tasks) -> list[TaskRun]:
    """The last run of each task that works on the stream's table without loading it."""
    last_runs = []
    for task_id in entry.dag.maintainers.get(entry.stream.target, ()):
        instances = tasks.get((entry.dag_id, task_id), ())
        # A task that an upstream failure kept from running has not failed itself.
        if ran := [task for task in instances if task.state in ("success", "failed", "up_for_retry")]:
            last_runs.append(max(ran, key=lambda task: task.ended))
    return last_runs


def _tasks(session: Session, *runs: sa.ColumnElement[bool]) -> list[TaskRun]:
    names = ("dag_id", "run_id", "task_id", "map_index", "state", "end_date", "try_number")
    columns = [getattr(TaskInstance, name) for name in names]
    query = sa.select(*columns, DagRun.run_after, _IS_BACKFILL.label("is_backfill")).select_from(DagRun)
    return [TaskRun(**row._asdict()) for row in session.execute(query.join(DagRun.task_instances).where(*runs))]


def _failures(session: Session, dag_ids: Collection[str], run_ids: Collection[str]) -> dict[tuple[Any, ...], Any]:
    """The failures that tasks pushed to XCom, by task instance. Airflow clears one when its task starts again."""
    query = task_records.xcoms(XCom.dag_id, XCom.run_id, XCom.task_id, XCom.map_index, XCom.value)
    rows = session.execute(query.where(XCom.key == FAILURE, XCom.dag_id.in_(dag_ids), XCom.run_id.in_(run_ids)))
    return {tuple(instance): _as_failure(value) for *instance, value in rows}


def _as_failure(stored: Any) -> dict[str, str]:
    """The value may be a custom XCom backend's reference, or anything that an author's task pushed under that key."""
    value = decoded(stored)
    return value if isinstance(value, dict) and isinstance(value.get("class"), str) else {"class": ""}


def _attempts(entry: Entry, tasks: Tasks, assignments: Assignments) -> Iterator[Attempt]:
    """For each DAG run, the task instance that decides the stream's outcome."""
    own_runs = {announcement.run_id for announcement in entry.announcements}
    by_run = defaultdict(list)
    for task_id in entry.task_ids:
        for task in tasks.get((entry.dag_id, task_id), ()):
            if entry.superseded and task.run_id not in own_runs:
                continue
            if not assignments.has(entry, task.run_id, task.map_index):
                continue
            if task.failed and assignments.failed_for_others(entry, task.run_id, task.map_index):
                task = replace(task, state="success", failure=None)
            by_run[task.run_id].append(task)
    for own in by_run.values():
        decisive = min(own, key=lambda task: (_precedence(entry, task), -task.ended.timestamp()))
        yield _traced_upstream(entry, decisive, tasks)


def _precedence(entry: Entry, task: Attempt) -> int:
    """Rank a stream's tasks within one run. The task with the lowest rank decides the run's outcome.

    The success of a task that only prepares a load does not show that the load succeeded, so it ranks late.
    """
    only_prepares = task.task_id in entry.dag.preparers
    tests = (
        *(task.state == state for state in FAILED),
        task.failed,  # and was then marked as a success
        not task.has_ended,
        task.state == "success" and not only_prepares,
        task.state == "skipped",
        task.state == "success",
        True,
    )
    return tests.index(True)


def _traced_upstream(entry: Entry, task: Attempt, tasks: Tasks) -> Attempt:
    """If the task did not run, return the upstream task that kept it from running."""
    if task.state not in ("upstream_failed", "skipped"):
        return task
    for name in entry.dag.upstream_of(task.task_id):
        for earlier in tasks.get((entry.dag_id, name), ()):
            if earlier.run_id != task.run_id:
                continue
            if (task.state, earlier.state) == ("upstream_failed", "failed"):
                return replace(earlier, blocked=task.task_id)
            if earlier.state == task.state == "skipped" and entry.dag.tasks[name].kind == declared.SENSOR:
                if earlier.failure:  # soft_fail turns an error into a skip too
                    return replace(earlier, blocked=task.task_id)
                if earlier.try_number and entry.dag.tasks[name].may_read(entry.stream.source):
                    return replace(earlier, state="success")  # it ran, and found nothing new
    return task


def last_success(dag_id: str, task_id: str) -> datetime | None:
    """When the task last began a try that succeeded."""
    is_task = (TaskInstance.dag_id == dag_id, TaskInstance.task_id == task_id, TaskInstance.state == "success")
    with create_session(scoped=False) as session:
        began: datetime | None = session.scalar(sa.select(sa.func.max(TaskInstance.start_date)).where(*is_task))
    return began


def with_try_numbers(entries: Sequence[Record]) -> list[Record]:
    """Give each of the ledger's entries the number of the try that wrote it, which is the last to begin before it."""
    dag_ids, run_ids, task_ids = ({entry[name] for entry in entries} for name in ("dag_id", "run_id", "task_id"))
    starts = defaultdict(list)
    with create_session(scoped=False) as session:
        for model in task_records.tables_of_tries():
            columns = (model.dag_id, model.run_id, model.task_id, model.map_index, model.start_date, model.try_number)
            among = (model.dag_id.in_(dag_ids), model.run_id.in_(run_ids), model.task_id.in_(task_ids))
            query = sa.select(*columns).where(*among, model.start_date.is_not(None))
            for *instance, began, number in session.execute(query.execution_options(**task_records.ALL_TRIES)):
                starts[tuple(instance)].append((began, number))

    def try_of(entry: Record) -> int | None:
        tries = starts[entry["dag_id"], entry["run_id"], entry["task_id"], entry["map_index"]]
        earlier = [began for began, _ in tries if began <= entry["finished_at"]]
        if not earlier:
            return None
        last_start = max(earlier)
        # A try that awaits its start keeps the date of the one before.
        number: int = min(number for began, number in tries if began == last_start)
        return number

    return [{**entry, "try_number": try_of(entry)} for entry in entries]


def failed_tries(entry: Entry, limit: int, before: datetime | None, run_id: str | None) -> list[dict[str, Any]]:
    """Failed tries from Airflow's database, shaped like the ledger's events.

    The ledger has no record of a failed extract, a killed worker or its own outage.
    """
    rows: list[Any] = []
    with create_session(scoped=False) as session:
        for model in task_records.tables_of_tries():
            rows += session.execute(_failed_tries_in(model, entry, before, run_id).limit(limit)).all()
        run_ids = {row.run_id for row in rows}
        assignments = Assignments(session, [entry], run_ids)
        failures = {} if entry.listed else _failures(session, [entry.dag_id], run_ids)
    tries = {}
    for row in rows:
        is_own = assignments.has(entry, row.run_id, row.map_index)
        if is_own and not assignments.failed_for_others(entry, row.run_id, row.map_index):
            tries[row.run_id, row.task_id, row.start_date] = row  # a try that awaits its retry is in both tables
    events = []
    for row in sorted(tries.values(), key=lambda row: row.finished_at, reverse=True):
        # XCom holds only the last try's failure, so the first match takes it.
        detail = failures.pop((row.dag_id, row.run_id, row.task_id, row.map_index), {})
        events.append({**row._asdict(), "kind": "failure", "detail": detail})
    return events


def _failed_tries_in(model: Any, entry: Entry, before: datetime | None, run_id: str | None) -> sa.Select[Any]:
    """A query for the failed tries of the stream's tasks in one of Airflow's tables, the latest first."""
    ended = model.end_date.label("finished_at")
    instance = (model.dag_id, model.run_id, model.task_id, model.map_index)
    query = sa.select(*instance, model.start_date, ended, model.try_number)
    query = query.where(model.dag_id == entry.dag_id, model.task_id.in_(entry.task_ids))
    if not entry.listed:
        query = query.where(model.map_index == entry.map_index)
    query = query.where(model.state.in_(["failed", "up_for_retry"]))
    query = query.where(model.end_date < before if before else model.end_date.is_not(None))
    if run_id:
        query = query.where(model.run_id == run_id)
    return query.order_by(ended.desc()).execution_options(**task_records.ALL_TRIES)
