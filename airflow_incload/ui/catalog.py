"""Which streams there are, and what their targets are, from Airflow's own database."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from airflow.models import DagModel, Variable
from airflow.models.renderedtifields import RenderedTaskInstanceFields as Rendered
from airflow.models.serialized_dag import SerializedDagModel as Serialized
from airflow.utils.session import create_session
from sqlalchemy.orm import Session

from airflow_incload.bridge.announcements import MANY, PREFIX, Announcement, Listed, Roster, prefix_of
from airflow_incload.core import stored
from airflow_incload.core.errors import IncloadError
from airflow_incload.core.ports import Target
from airflow_incload.core.registry import MASK, rebuild
from airflow_incload.core.watermark import Identity, Stream
from airflow_incload.ui import paths

_PRIVATE = (
    "The target has a login or options in the DAG's own code. Airflow keeps no copy of those, so these pages "
    "cannot open it. Put them in a connection, and give the target its conn_id."
)
_UNREADABLE = (
    "These pages cannot read Airflow's copy of the target. If airflow-incload was upgraded since the last run, the "
    "next run renews it. Otherwise the target is of a class of your own, or over [core] max_templated_field_length."
)
_FORGOTTEN = "Airflow has no copy of the target any more. It can be shown after the next run that lists the tables."
_MOVED = (
    "The DAG no longer names the target that this stream loaded, or names it by a relative path. "
    "It can be shown after the next run, given a conn_id or an absolute path."
)


@dataclass(frozen=True)
class Task:
    """As the DAG's latest version declares it."""

    target: str | None
    """Its declaration as JSON text, before templates are rendered."""
    commits: str = ""
    """For a task that commits a watermark, the template that pulls its batch."""

    @property
    def is_fixed(self) -> bool:
        return self.target is not None and "{{" not in self.target and "{%" not in self.target


@dataclass
class Entry:
    """A stream of a DAG."""

    announcements: list[Announcement]
    """One for each task, the latest first."""
    superseded: bool
    """Its tasks have gone on to another stream."""
    task_ids: set[str] = field(default_factory=set)
    target: Target | None = None
    obstacle: str | None = None
    """Why the stream's target cannot be opened."""
    show_rows: bool = False

    @property
    def stream(self) -> Stream:
        return self.announcements[0].stream

    @property
    def dag_id(self) -> str:
        return self.announcements[0].dag_id

    @property
    def map_index(self) -> int:
        return self.announcements[0].map_index

    @property
    def listed(self) -> Listed | None:
        """Set for one of a pipeline's tables, which shares its task with others."""
        return self.announcements[0].listed

    def url(self, *parts: str, **query: object) -> str:
        return paths.page("dags", self.dag_id, "streams", self.stream.name, *parts, **query)


_tasks: dict[str, tuple[str, dict[str, Task]]] = {}
"""By DAG, with the hash of the version that they were read from."""


def entries(dag_ids: Collection[str]) -> list[Entry]:
    with create_session(scoped=False) as session:
        announced = sorted(_announcements(session, dag_ids), key=lambda each: each.at, reverse=True)
        tasks = _declared(session, {each.dag_id for each in announced})
        latest: dict[tuple[str, str, int, Listed | None], Announcement] = {}
        streams = defaultdict(list)
        for each in announced:
            if each.task_id in tasks.get(each.dag_id, ()):
                latest.setdefault((each.dag_id, each.task_id, each.map_index, each.listed), each)
                streams[each.dag_id, each.stream.name].append(each)
        current = {(each.dag_id, each.stream.name) for each in latest.values()}
        found = [Entry(announcements, key not in current) for key, announcements in streams.items()]
        unsettled = [each for each in found if each.superseded or not _task(each, tasks).is_fixed]
        rendered = _rendered_targets(session, [each.announcements[0] for each in unsettled])
    return [entry for entry in found if _settle(entry, tasks[entry.dag_id], rendered)]


def declared_target(dag_id: str, task_id: str) -> Identity | None:
    with create_session(scoped=False) as session:
        task = _declared(session, {dag_id}).get(dag_id, {}).get(task_id)
    return _identity_of(task.target) if task and task.is_fixed else None


def _task(entry: Entry, tasks: dict[str, dict[str, Task]]) -> Task:
    return tasks[entry.dag_id][entry.announcements[0].task_id]


def _announcements(session: Session, dag_ids: Collection[str]) -> Iterator[Announcement]:
    prefix = prefix_of(*dag_ids) if len(dag_ids) == 1 else PREFIX
    for variable in session.scalars(sa.select(Variable).where(Variable.key.startswith(prefix, autoescape=True))):
        with suppress(ValueError, IncloadError):  # the next run writes it again
            text, is_roster = variable.val or "", variable.key.endswith(MANY)
            found = stored.parse(Roster, text).announcements if is_roster else [stored.parse(Announcement, text)]
            yield from (each for each in found if each.dag_id in dag_ids)


def _declared(session: Session, dag_ids: set[str]) -> dict[str, dict[str, Task]]:
    """The tasks of those DAGs that still have a file."""
    latest = sa.select(Serialized.dag_id, sa.func.max(Serialized.created_at).label("at"))
    newest = latest.where(Serialized.dag_id.in_(dag_ids)).group_by(Serialized.dag_id).subquery()
    versions = session.execute(
        sa.select(Serialized.id, Serialized.dag_id, Serialized.dag_hash)
        .join(newest, sa.and_(Serialized.dag_id == newest.c.dag_id, Serialized.created_at == newest.c.at))
        .join(DagModel, DagModel.dag_id == Serialized.dag_id)
        .where(sa.or_(~DagModel.is_stale, DagModel.has_import_errors == sa.true()))
    ).all()
    changed = [id_ for id_, dag_id, hash_ in versions if _tasks.get(dag_id, [None])[0] != hash_]
    for version in session.scalars(sa.select(Serialized).where(Serialized.id.in_(changed))) if changed else ():
        tasks = [task["__var"] for task in (version.data or {})["dag"]["tasks"]]
        _tasks[version.dag_id] = version.dag_hash, {task["task_id"]: _read_task(task) for task in tasks}
    return {dag_id: _tasks[dag_id][1] for _, dag_id, _ in versions}


def _read_task(fields: dict[str, Any]) -> Task:
    target = fields.get("target")
    commits = fields["task_type"] == "CommitWatermarkOperator"
    return Task(None if target is None else json.dumps(target), str(fields.get("batch")) if commits else "")


def _rendered_at(each: Announcement) -> tuple[str, str, str, int, str]:
    """The task instance and the field that hold its target."""
    if each.listed:
        return each.dag_id, each.run_id, each.listed.by, -1, each.listed.field
    return each.dag_id, each.run_id, each.task_id, each.map_index, "target"


def _rendered_targets(session: Session, announcements: list[Announcement]) -> dict[tuple[Any, ...], str]:
    """Airflow keeps the rendered fields of a DAG's last 30 runs."""
    if not announcements:
        return {}
    query = sa.select(Rendered.dag_id, Rendered.run_id, Rendered.task_id, Rendered.map_index, Rendered.rendered_fields)
    query = query.where(
        Rendered.dag_id.in_({each.dag_id for each in announcements}),
        Rendered.task_id.in_({each.listed.by if each.listed else each.task_id for each in announcements}),
        Rendered.run_id.in_({each.run_id for each in announcements}),
    )
    return {
        (*instance, name): json.dumps(value)
        for *instance, fields in session.execute(query)
        for name, value in fields.items()
        if name.partition("_")[0] == "target"
    }


def _settle(entry: Entry, tasks: dict[str, Task], rendered: dict[tuple[Any, ...], str]) -> bool:
    """Fill in the entry's tasks and target. Returns whether it is still worth listing."""
    last = entry.announcements[0]
    task, as_run = tasks[last.task_id], rendered.get(_rendered_at(last))
    entry.task_ids = {each.task_id for each in entry.announcements} | ({last.listed.by} if last.listed else set())
    if entry.superseded and as_run is None:
        return False
    if entry.stream.target is None:
        entry.task_ids |= {name for name, other in tasks.items() if repr(last.task_id) in other.commits}
        return True
    if (text := task.target if task.is_fixed else as_run) is None:
        entry.obstacle = _FORGOTTEN
        return last.listed is not None  # its pipeline's first task may have been failing ever since
    target, identity = _target_from(text), _identity_of(text)
    if target is None:
        entry.obstacle = _UNREADABLE
    elif MASK in text:
        entry.obstacle = _PRIVATE
    elif identity is None or identity.place != entry.stream.target.place:
        entry.obstacle = _MOVED
        return not entry.superseded
    else:
        entry.target = target
        declared = _target_from(task.target) if task.target else target
        entry.show_rows = all(getattr(each, "show_rows", False) is True for each in (target, declared))
        entry.show_rows &= not (entry.superseded and task.target is None)  # its author's present word is unknown
    return True


@lru_cache(maxsize=4096)
def _target_from(text: str) -> Target | None:
    try:
        target: Target = rebuild("target", json.loads(text))
    except IncloadError:
        return None
    return target


@lru_cache(maxsize=4096)
def _identity_of(text: str) -> Identity | None:
    try:
        return target.identity() if (target := _target_from(text)) else None
    except IncloadError:
        return None
