"""What the latest version of each DAG declares, from Airflow's serialized copy."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

import pendulum
import sqlalchemy as sa
from airflow.models import DagModel
from airflow.models.serialized_dag import SerializedDagModel as Serialized
from airflow.serialization.decoders import decode_timetable
from airflow.timetables.base import DataInterval, TimeRestriction
from sqlalchemy.orm import Session

from airflow_incload.core.errors import IncloadError
from airflow_incload.core.registry import Category, is_template, rebuild
from airflow_incload.core.run import log
from airflow_incload.core.stream import Identity

PREPARERS = ("IncrementalExtractOperator", "ReplicateOperator", "PipelineOperator")
"""The operators that begin a stream's run, but leave the commit to a later task."""
STARTERS = (*PREPARERS, "IncrementalLoadOperator")
"""The operators with which a stream's run begins."""
SENSOR = "NewRowsSensor"
_MAINTAINERS = ("ReconcileOperator", "RetentionOperator", "CompactOperator", "ReplayRejectsOperator")


@dataclass(frozen=True)
class Task:
    """A serialized task. Its source and target are JSON text, with templates not yet rendered."""

    kind: str
    source: str | None
    target: str | None
    stream: str | None
    commits: str
    """For a task that commits a watermark, the template that pulls its batch."""
    downstream: Collection[str]

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Task:
        kind = fields["task_type"]
        stream = fields.get("stream")
        source = _as_json(fields.get("source"))
        target = _as_json(fields.get("target"))
        commits = str(fields.get("batch")) if kind == "CommitWatermarkOperator" else ""
        return cls(kind, source, target, stream, commits, fields.get("downstream_task_ids") or ())

    @property
    def is_fixed(self) -> bool:
        return self.target is not None and not is_template(self.target)

    def may_read(self, source: Identity) -> bool:
        """False only if the task is known to have another source."""
        own = None if is_template(self.source or "") else identity_of("source", self.source)
        return own is None or own.place == source.place


def _as_json(value: Any) -> str | None:
    return None if value is None else json.dumps(value)


@dataclass(eq=False)
class Dag:
    hash: str
    tasks: dict[str, Task]
    _timetable: dict[str, Any]
    _start: float | None
    _end: float | None

    @cached_property
    def maintainers(self) -> dict[Identity | None, set[str]]:
        """By target, the tasks that work on a table without loading it."""
        by_target = defaultdict[Identity | None, set[str]](set)
        for name, task in self.tasks.items():
            if task.kind in _MAINTAINERS and task.is_fixed and (identity := identity_of("target", task.target)):
                by_target[identity].add(name)
        return by_target

    @cached_property
    def preparers(self) -> set[str]:
        return {name for name, task in self.tasks.items() if task.kind in PREPARERS}

    @cached_property
    def _upstream(self) -> dict[str, list[str]]:
        upstream = defaultdict(list)
        for name, task in self.tasks.items():
            for later in task.downstream:
                upstream[later].append(name)
        return upstream

    def upstream_of(self, task_id: str) -> list[str]:
        """All the tasks that this one waits for, the nearest first."""
        reached = [task_id]
        for task in reached:
            reached += [name for name in self._upstream.get(task, ()) if name not in reached]
        return reached[1:]


@lru_cache(maxsize=4096)
def run_after(dag: Dag, last: datetime) -> datetime | None:
    """When the first run after ``last`` is due. Airflow's own date keeps advancing while a DAG is paused."""
    start = pendulum.from_timestamp(dag._start) if dag._start else None
    end = pendulum.from_timestamp(dag._end) if dag._end else None
    try:
        next_run = decode_timetable(dag._timetable).next_dagrun_info(
            last_automated_data_interval=DataInterval.exact(pendulum.instance(last)),
            restriction=TimeRestriction(start or pendulum.instance(last), end, catchup=True),
        )
    except Exception as error:  # an author's own timetable
        log.debug("Could not ask the timetable: %s", error)
        return None
    return next_run.run_after if next_run and next_run.run_after > last else None


_dags: dict[str, Dag] = {}


def dags(session: Session, dag_ids: Collection[str]) -> dict[str, Dag]:
    """The latest version of each of these DAGs whose file still exists."""
    latest = sa.select(Serialized.dag_id, sa.func.max(Serialized.created_at).label("at"))
    newest = latest.where(Serialized.dag_id.in_(dag_ids)).group_by(Serialized.dag_id).subquery()
    versions = session.execute(
        sa.select(Serialized.id, Serialized.dag_id, Serialized.dag_hash)
        .join(newest, sa.and_(Serialized.dag_id == newest.c.dag_id, Serialized.created_at == newest.c.at))
        .join(DagModel, DagModel.dag_id == Serialized.dag_id)
        .where(sa.or_(~DagModel.is_stale, DagModel.has_import_errors == sa.true()))
    ).all()
    changed = [id_ for id_, dag_id, hash_ in versions if dag_id not in _dags or _dags[dag_id].hash != hash_]
    if changed:
        for version in session.scalars(sa.select(Serialized).where(Serialized.id.in_(changed))):
            fields = (version.data or {})["dag"]
            tasks = {task["__var"]["task_id"]: Task.of(task["__var"]) for task in fields["tasks"]}
            schedule = fields.get("timetable"), fields.get("start_date"), fields.get("end_date")
            _dags[version.dag_id] = Dag(version.dag_hash, tasks, *schedule)
    return {dag_id: _dags[dag_id] for _, dag_id, _ in versions}


@lru_cache(maxsize=8192)
def rebuilt(category: Category, text: str | None) -> Any:
    """The source or target, or None if the text does not declare one."""
    try:
        return rebuild(category, json.loads(text)) if text else None
    except IncloadError:
        return None


@lru_cache(maxsize=8192)
def identity_of(category: Category, text: str | None) -> Identity | None:
    try:
        connector = rebuilt(category, text)
        return connector.identity() if connector else None
    except IncloadError:
        return None
