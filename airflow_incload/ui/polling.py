"""Builds the streams' reports. It asks all targets at once, and waits for them only for a limited time."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import wait
from functools import cache, partial
from typing import Any, TypeVar

import sqlalchemy as sa
from airflow.models import Variable
from airflow.utils.session import create_session

from airflow_incload.core.errors import IncloadError
from airflow_incload.core.ports import Connector
from airflow_incload.core.run import Run
from airflow_incload.core.start import parse_checkpoint
from airflow_incload.core.summary import Summary
from airflow_incload.jobs.log_status import LogStatus, log_status
from airflow_incload.ui.attempts import activities, last_success
from airflow_incload.ui.background import BackgroundCall, database_of
from airflow_incload.ui.catalog import Entry
from airflow_incload.ui.kept_summaries import summaries_unless_unchanged
from airflow_incload.ui.report import Report

T = TypeVar("T")
SECONDS = 5
_MANY_DATABASES = 20
_CACHE_SECONDS = 60
"""With more than ``_MANY_DATABASES``, each has this long to answer, and later requests reuse its answer."""
_calls: dict[Hashable, BackgroundCall[Any]] = {}
"""Kept between requests, so that a page which asks again waits for the call that is already running."""
_lock = threading.Lock()


def reports_for(entries: Sequence[Entry], seconds: float = SECONDS) -> list[Report]:
    """A report for each entry. Those whose target has not answered after ``seconds`` are left pending."""
    reports = [
        Report(
            entry=each,
            activity=activity,
            read_error=each.obstacle,
            superseded=each.superseded,
            show_rows=each.show_rows,
            hold=each.listed.hold if each.listed else None,
            gone=each.listed.gone if each.listed else None,
        )
        for each, activity in zip(entries, activities(entries), strict=True)
    ]
    _ask_targets(reports, seconds)
    _read_variables([report for report in reports if not (report.summary.state or report.read_error or report.pending)])
    _ask_logs(reports, seconds)
    return reports


def _ask_targets(reports: Sequence[Report], seconds: float) -> None:
    groups = _by_database(reports)
    calls = [_ask_target(group, reuse=len(groups) > _MANY_DATABASES) for group in groups]
    _wait(calls, seconds)
    for call, group in zip(calls, groups, strict=True):
        for report in group:
            report.pending = call.pending
            try:
                if not report.pending:
                    report.summary = call.result().get(report.entry.stream.name, report.summary)
            except IncloadError as error:
                report.read_error = str(error)


def _by_database(reports: Sequence[Report]) -> list[list[Report]]:
    """The groups of reports that one call can ask about.

    A call's answers are by stream name, so streams of one name into different tables need separate calls.
    """
    groups = defaultdict[Hashable, list[Report]](list)
    tables = {(report.entry.stream.name, report.entry.stream.target) for report in reports}
    tables_by_name = Counter(name for name, _ in tables)
    for report in reports:
        entry = report.entry
        if entry.target:
            own_table = entry.stream.target if tables_by_name[entry.stream.name] > 1 else None
            groups[database_of(entry.target, entry.team), own_table].append(report)
    return list(groups.values())


def _ask_target(reports: Sequence[Report], reuse: bool) -> BackgroundCall[dict[str, Summary]]:
    entries = [report.entry for report in reports]
    runs = [report.activity for report in reports]
    targets = {entry.stream.name: entry.target for entry in entries if entry.target}
    first = next(iter(targets.values()))
    team = entries[0].team
    key = (database_of(first, team), frozenset(entry.stream for entry in entries))
    return _call(key, first, team, partial(summaries_unless_unchanged, targets=targets, runs=runs), reuse)


def _call(
    key: Hashable, connector: Connector, team: str | None, work: Callable[[Run], T], reuse: bool = False
) -> BackgroundCall[T]:
    """Start the work unless it is running already or, with ``reuse``, has a recent answer."""
    with _lock:
        for old in [each for each, call in _calls.items() if time.monotonic() - call.began > _CACHE_SECONDS]:
            del _calls[old]
        if key not in _calls or not (_calls[key].pending or reuse):
            _calls[key] = BackgroundCall(connector, team, work, _CACHE_SECONDS if reuse else SECONDS)
        return _calls[key]


def _wait(calls: Sequence[BackgroundCall[Any]], seconds: float) -> None:
    wait([call.outcome for call in calls if call.pending], seconds)


def _read_variables(reports: list[Report]) -> None:
    if not reports:
        return
    keys = [report.entry.stream.variable for report in reports]
    with create_session(scoped=False) as session:
        variables = session.scalars(sa.select(Variable).where(Variable.key.in_(keys)))
        texts = {(variable.team_name, variable.key): variable.val or "" for variable in variables}
    for report, key in zip(reports, keys, strict=True):
        text = texts.get((report.entry.team, key), texts.get((None, key)))
        try:
            report.checkpoint = None if text is None else parse_checkpoint(report.entry.stream, text)
        except IncloadError as error:
            report.read_error = str(error)


def _ask_logs(reports: Sequence[Report], seconds: float) -> None:
    """Ask the sources about their change logs. Tables at the same position share one call."""
    calls: dict[Hashable, BackgroundCall[LogStatus]] = {}
    asking = []
    for report in reports:
        entry = report.entry
        at = report.position.log if report.position else None
        if (source := entry.log_source) is None or not (at or report.read_error):
            continue
        slot = entry.stream.name
        if entry.listed and entry.listed.slot:
            slot = entry.listed.slot
        question = (at.slot, at.slot_name, at.at) if at else source.slot or slot
        key = (database_of(source, entry.team), question)
        if key not in calls:
            calls[key] = _call(
                key, source, entry.team, partial(log_status, source=source, default_slot=slot, position=at)
            )
        asking.append((report, calls[key]))
    _wait(list(calls.values()), seconds)
    succeeded_at = cache(last_success)
    for report, call in asking:
        if report.read_error:
            report.last_success = succeeded_at(report.dag_id, report.entry.announcements[0].task_id)
        report.log_pending = call.pending
        try:
            if not report.log_pending:
                report.log_lag = call.result().lag
                report.held_bytes = call.result().held_bytes
        except IncloadError as error:
            report.log_error = str(error)
