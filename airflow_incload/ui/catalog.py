"""Finds the streams of DAGs, and their targets, in Airflow's own database."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import sqlalchemy as sa
from airflow.models import TaskInstance, Variable
from airflow.utils.session import create_session
from sqlalchemy.orm import Session

from airflow_incload.bridge.announcements import PREFIX, ROSTER, Announcement, Listed, Roster, prefix_of
from airflow_incload.bridge.teams import team_of
from airflow_incload.core import stored
from airflow_incload.core.cursor import now
from airflow_incload.core.destination import Target
from airflow_incload.core.errors import IncloadError
from airflow_incload.core.registry import MASK, is_template
from airflow_incload.core.stream import Identity, Stream
from airflow_incload.sources.sql.source import SqlSource
from airflow_incload.ui import declared, paths, task_records
from airflow_incload.ui.declared import Dag, identity_of, rebuilt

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
_NOT_BEGUN = "The target is not known yet, since the stream's task has never started a load."


@dataclass
class Entry:
    """A stream of a DAG."""

    announcements: list[Announcement]
    """One announcement for each task that has loaded the stream, the latest first."""
    superseded: bool
    """Whether its tasks have since loaded another stream instead."""
    dag: Dag
    task_ids: set[str] = field(default_factory=set)
    team: str | None = None
    target: Target | None = None
    obstacle: str | None = None
    """Why the stream's target cannot be opened."""
    show_rows: bool = False
    log_source: SqlSource | None = None
    """Its source, if that follows a change log and the API server can open it."""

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

    @property
    def pipeline(self) -> tuple[str, str] | None:
        return (self.dag_id, self.listed.by) if self.listed else None

    @property
    def label(self) -> str:
        return (self.stream.target or self.stream.source).label

    def url(self, *parts: str, **query: object) -> str:
        return paths.page("dags", self.dag_id, "streams", self.stream.name, *parts, **query)


def entries(dag_ids: Collection[str]) -> list[Entry]:
    with create_session(scoped=False) as session:
        announced = _announcements(session, dag_ids)
        stalled = _failed_starters(session, dag_ids)
        dags = declared.dags(session, {each.dag_id for each in (*announced, *stalled)})
        announced = [each for each in announced if each.dag_id in dags and each.task_id in dags[each.dag_id].tasks]
        known = {(each.dag_id, _rendering_task(each)) for each in announced}
        unknown = [each for each in stalled if (each.dag_id, each.task_id) not in known]
        announced.sort(key=lambda each: each.at, reverse=True)
        announced += _with_declared_streams(unknown, dags)
        streams = _by_stream(announced, dags)
        need_rendering = [entry for entry in streams if entry.superseded or not _task(entry).is_fixed]
        rendered = _rendered_fields(session, [entry.announcements[0] for entry in need_rendering])
    return [entry for entry in streams if _fill_in(entry, rendered)]


def _by_stream(announcements: list[Announcement], dags: dict[str, Dag]) -> list[Entry]:
    """An entry for each stream of each DAG. ``announcements`` has the latest first."""
    latest: dict[tuple[str, str, int, Listed | None], Announcement] = {}
    by_stream = defaultdict(list)
    for each in announcements:
        latest.setdefault((each.dag_id, each.task_id, each.map_index, each.listed), each)
        by_stream[each.dag_id, each.stream.name].append(each)
    current = {(each.dag_id, each.stream.name) for each in latest.values()}
    teams = {dag_id: team_of(dag_id) for dag_id in dags}
    return [
        Entry(own, superseded=(dag_id, name) not in current, dag=dags[dag_id], team=teams[dag_id])
        for (dag_id, name), own in by_stream.items()
    ]


def _rendering_task(announcement: Announcement) -> str:
    """The task whose rendered fields hold the target. For a pipeline's table, that is the task that listed it."""
    return announcement.listed.by if announcement.listed else announcement.task_id


def declared_target(dag_id: str, task_id: str) -> Identity | None:
    with create_session(scoped=False) as session:
        dag = declared.dags(session, {dag_id}).get(dag_id)
    task = dag.tasks.get(task_id) if dag else None
    return identity_of("target", task.target) if task and task.is_fixed else None


def _task(entry: Entry) -> declared.Task:
    return entry.dag.tasks[entry.announcements[0].task_id]


def _announcements(session: Session, dag_ids: Collection[str]) -> list[Announcement]:
    """Read the DAGs' rosters.

    A Variable of format 1 is deleted here once its task has a roster, since only the API server can list Variables.
    """
    prefix = prefix_of(*dag_ids) if len(dag_ids) == 1 else PREFIX
    announcements = []
    variables = session.scalars(sa.select(Variable).where(Variable.key.startswith(prefix, autoescape=True))).all()
    keys = {variable.key for variable in variables}
    for variable in variables:
        with suppress(ValueError, IncloadError):  # the next run writes it again
            if variable.key.endswith(ROSTER):
                announcements += stored.parse(Roster, variable.val or "").announcements
                continue
            old = stored.parse(Announcement, variable.val or "")
            if old.variable in keys:
                session.execute(sa.delete(Variable).where(Variable.key == variable.key))
            else:
                announcements.append(old)
    return [announcement for announcement in announcements if announcement.dag_id in dag_ids]


def _failed_starters(session: Session, dag_ids: Collection[str]) -> list[Announcement]:
    """Stand-in announcements for tasks that failed or could not run, and so may never have announced a stream."""
    task = (TaskInstance.dag_id, TaskInstance.task_id)
    query = sa.select(*task, sa.func.max(TaskInstance.run_id)).group_by(*task)
    is_stalled = TaskInstance.state.in_(["failed", "upstream_failed", "up_for_retry"])
    query = query.where(is_stalled, TaskInstance.operator.in_(declared.STARTERS), TaskInstance.map_index == -1)
    return [
        Announcement(Stream(task_id, Identity(task_id, ""), None), dag_id, task_id, run_id, -1, now())
        for dag_id, task_id, run_id in session.execute(query)
        if dag_id in dag_ids
    ]


def _with_declared_streams(stalled: list[Announcement], dags: dict[str, Dag]) -> Iterator[Announcement]:
    """Give each stand-in its real stream, if the DAG declares it without templates.

    Otherwise it keeps the task's id.
    """
    for stand_in in stalled:
        dag = dags.get(stand_in.dag_id)
        task = dag.tasks.get(stand_in.task_id) if dag else None
        if task is None:
            continue
        source = identity_of("source", task.source)
        target = identity_of("target", task.target)
        if source and target and not is_template(f"{task.source} {task.target} {task.stream}"):
            with suppress(IncloadError):
                stand_in = replace(stand_in, stream=Stream.between(source, target, task.stream))
        yield stand_in


def _rendered_at(each: Announcement) -> tuple[str, str, str, int, str]:
    """The task instance and the field that hold its target."""
    if each.listed:
        return each.dag_id, each.run_id, each.listed.by, -1, each.listed.field
    return each.dag_id, each.run_id, each.task_id, each.map_index, "target"


def _rendered_fields(session: Session, announcements: list[Announcement]) -> dict[tuple[Any, ...], str]:
    """Airflow keeps the rendered fields of a DAG's last 30 runs."""
    if not announcements:
        return {}
    query = task_records.rendered_fields(
        dag_ids={announcement.dag_id for announcement in announcements},
        task_ids=set(map(_rendering_task, announcements)),
        run_ids={announcement.run_id for announcement in announcements},
    )
    return {
        (*instance, name): json.dumps(value)
        for *instance, fields in session.execute(query)
        for name, value in fields.items()
        if name.partition("_")[0] in ("source", "target")
    }


def _fill_in(entry: Entry, rendered: dict[tuple[Any, ...], str]) -> bool:
    """Fill in the entry's tasks, target and source. Returns whether it is still worth listing."""
    last = entry.announcements[0]
    task = _task(entry)
    as_run = rendered.get(_rendered_at(last))
    entry.task_ids = {announcement.task_id for announcement in entry.announcements}
    if last.listed:
        entry.task_ids.add(last.listed.by)
    if last.listed and last.listed.gone:
        entry.obstacle = last.listed.gone
        return True
    if entry.superseded and as_run is None:
        return False
    if entry.stream.target is None:
        entry.task_ids |= {name for name, other in entry.dag.tasks.items() if repr(last.task_id) in other.commits}
        entry.obstacle = None if entry.stream.source.place else _NOT_BEGUN
        return True
    text = task.target if task.is_fixed else as_run
    if text is None:
        entry.obstacle = _FORGOTTEN
        return last.listed is not None  # keep it, as the pipeline's first task may have failed in every run since
    target = rebuilt("target", text)
    identity = identity_of("target", text)
    if target is None:
        entry.obstacle = _UNREADABLE
    elif MASK in text:
        entry.obstacle = _PRIVATE
    elif identity is None or identity.place != entry.stream.target.place:
        entry.obstacle = _MOVED
        return not entry.superseded
    else:
        entry.target = target
        entry.log_source = _log_source(last, task, rendered)
        latest = rebuilt("target", task.target) if task.target else target
        entry.show_rows = all(each and each.show_rows is True for each in (target, latest))
        # A mapped task's old target may have had show_rows turned off since, and nothing would say so.
        entry.show_rows &= not (entry.superseded and task.target is None)
    return True


def _log_source(last: Announcement, task: declared.Task, rendered: dict[tuple[Any, ...], str]) -> SqlSource | None:
    name = last.listed.source_field if last.listed else "source"
    text = rendered.get((*_rendered_at(last)[:-1], name), task.source) or ""
    if "LOG_BASED" not in text or is_template(text):
        return None
    source = rebuilt("source", text)
    if isinstance(source, SqlSource) and source.is_log_based and MASK not in (source.url or ""):
        return source
    return None
