"""Finds each stream's runs in Airflow's database."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, TypeAlias

import sqlalchemy as sa
from airflow.models import DagModel, DagRun, TaskInstance
from airflow.models.taskinstancehistory import TaskInstanceHistory
from airflow.models.xcom import XComModel as XCom
from airflow.utils.session import create_session
from sqlalchemy.orm import Session

from airflow_incload.bridge.announcements import FAILURE
from airflow_incload.core.activity import FAILED, Activity, Attempt
from airflow_incload.ui import declared
from airflow_incload.ui.catalog import Entry
from airflow_incload.ui.shares import Shares

Tasks: TypeAlias = dict[tuple[str, str], list[Attempt]]
"""By DAG and task."""


def activities(entries: Sequence[Entry]) -> list[Activity]:
    """For each entry. A task that fails before it begins announces nothing, so the DAG's latest runs count too."""
    latest = sa.select(sa.func.max(DagRun.id)).where(DagRun.dag_id == DagModel.dag_id, DagRun.run_type != "backfill")
    ended = latest.where(DagRun.state.in_(["success", "failed"]))
    query = sa.select(
        *(DagModel.dag_id, DagModel.is_paused, DagModel.has_import_errors, DagModel.next_dagrun_create_after),
        *(DagModel.asset_expression, latest.scalar_subquery().label("latest"), ended.scalar_subquery().label("ended")),
    )
    with create_session(scoped=False) as session:
        dags = session.execute(query.where(DagModel.dag_id.in_({entry.dag_id for entry in entries}))).all()
        found = _tasks(session, DagRun.id.in_({run for dag in dags for run in (dag.latest, dag.ended) if run}))
        announced = {(entry.dag_id, each.run_id) for entry in entries for each in entry.announcements}
        if older := announced - {(task.dag_id, task.run_id) for task in found}:
            among = DagRun.dag_id.in_({dag_id for dag_id, _ in older})  # lets every database use its index
            found += _tasks(session, among, sa.tuple_(DagRun.dag_id, DagRun.run_id).in_(older))
        shares = Shares(session, entries, {task.run_id for task in found})
        failures = _failures(session, [dag.dag_id for dag in dags], {task.run_id for task in found})
    tasks: Tasks = defaultdict(list)
    for task in found:
        failure = failures.get((task.dag_id, task.run_id, task.task_id, task.map_index))
        tasks[task.dag_id, task.task_id].append(replace(task, failure=failure) if failure else task)
    by_id = {dag.dag_id: dag for dag in dags}
    return [_activity(entry, by_id[entry.dag_id], tasks, shares) for entry in entries]


def _activity(entry: Entry, dag: Any, tasks: Tasks, shares: Shares) -> Activity:
    attempts = list(_attempts(entry, tasks, shares))
    last = max((each.run_after for each in attempts if each.has_ended), default=None)
    next_runs = [dag.next_dagrun_create_after, last and declared.run_after(entry.dag, last)]
    upkeep = (tasks.get((entry.dag_id, name), ()) for name in entry.dag.upkeep.get(entry.stream.target, ()))
    # One that could not run has no failure of its own.
    ran = ([each for each in tries if each.state in ("success", "failed", "up_for_retry")] for tries in upkeep)
    return Activity(
        dag.is_paused,
        dag.has_import_errors,
        min(filter(None, next_runs), default=None),
        bool(dag.asset_expression),
        attempts,
        [max(tries, key=lambda each: each.ended) for tries in ran if tries],
    )


def _tasks(session: Session, *runs: sa.ColumnElement[bool]) -> list[Attempt]:
    names = ("dag_id", "run_id", "task_id", "map_index", "state", "end_date")
    query = sa.select(*(getattr(TaskInstance, name) for name in names), DagRun.run_after).select_from(DagRun)
    return [Attempt(**row._asdict()) for row in session.execute(query.join(DagRun.task_instances).where(*runs))]


def _failures(session: Session, dag_ids: Collection[str], run_ids: Collection[str]) -> dict[tuple[Any, ...], Any]:
    """By task instance. Airflow forgets each when its task starts again."""
    query = sa.select(XCom.dag_id, XCom.run_id, XCom.task_id, XCom.map_index, XCom.value)
    rows = session.execute(query.where(XCom.key == FAILURE, XCom.dag_id.in_(dag_ids), XCom.run_id.in_(run_ids)))
    return {tuple(instance): _as_failure(value) for *instance, value in rows}


def _as_failure(value: Any) -> dict[str, str]:
    """A custom backend may keep only a reference here."""
    value = json.loads(value) if isinstance(value, str) and value.startswith("{") else value
    return value if isinstance(value, dict) and "class" in value else {"class": ""}


def _attempts(entry: Entry, tasks: Tasks, shares: Shares) -> Iterator[Attempt]:
    own_runs = {each.run_id for each in entry.announcements}
    by_run = defaultdict(list)
    for each in (each for task_id in entry.task_ids for each in tasks.get((entry.dag_id, task_id), ())):
        if (each.run_id in own_runs or not entry.superseded) and shares.has(entry, each.run_id, each.map_index):
            is_spared = each.failed and shares.spares(entry, each.run_id, each.map_index)
            by_run[each.run_id].append(replace(each, state="success", failure=None) if is_spared else each)
    return (_explained(entry, min(own, key=_weight), tasks) for own in by_run.values())


def _weight(task: Attempt) -> tuple[int, float]:
    """A failure, else a task that is still to end, else the last that did its work."""
    order = (*FAILED, "marked", "under way", "success")
    state = "marked" if task.failed and task.state not in FAILED else task.state if task.has_ended else "under way"
    return order.index(state) if state in order else len(order), -task.ended.timestamp()


def _explained(entry: Entry, task: Attempt, tasks: Tasks) -> Attempt:
    """A task that did not run gives way to the one that kept it from running."""
    for name in entry.dag.before(task.task_id) if task.state in ("upstream_failed", "skipped") else ():
        for earlier in (each for each in tasks.get((entry.dag_id, name), ()) if each.run_id == task.run_id):
            if (task.state, earlier.state) == ("upstream_failed", "failed"):
                return replace(earlier, blocked=task.task_id)
            if earlier.state == task.state == "skipped" and entry.dag.tasks[name].kind == declared.SENSOR:
                return replace(earlier, state="success")  # it found nothing new
    return task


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
        failures = {} if entry.listed else _failures(session, [entry.dag_id], {row.run_id for row in found})
    found = [row for row in found if shares.has(entry, row.run_id, row.map_index)]
    found = [row for row in found if not shares.spares(entry, row.run_id, row.map_index)]
    # A try that awaits its retry is in both tables.
    tries = {(row.run_id, row.task_id, row.start_date): row for row in found}
    return [
        # A failure in XCom is that of the last try.
        {**row._asdict(), "kind": "failure", "detail": failures.pop((*row[:2], row.task_id, row.map_index), {})}
        for row in sorted(tries.values(), key=lambda row: row.finished_at, reverse=True)
    ]
