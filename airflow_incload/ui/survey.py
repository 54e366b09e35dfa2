"""Asks every target for its streams' latest news, all at once, and waits only so long."""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import sqlalchemy as sa
from airflow.models import Variable
from airflow.utils.session import create_session

from airflow_incload.core.errors import IncloadError
from airflow_incload.core.ports import Connector
from airflow_incload.core.run import Run
from airflow_incload.core.watermark import parse_checkpoint
from airflow_incload.jobs.feed import lag_of
from airflow_incload.targets.sql.summaries import summaries
from airflow_incload.ui.attempts import activities
from airflow_incload.ui.catalog import Entry
from airflow_incload.ui.reach import Visit, database_of
from airflow_incload.ui.report import Report

T = TypeVar("T")
SECONDS = 5
_MANY, _SECONDS_FOR_MANY = 20, 60
"""So many databases or lake tables take several requests, which share their answers for this long."""
_visits: dict[Hashable, Visit[Any]] = {}
"""A page that asks again joins the visit that it left behind."""
_lock = threading.Lock()


def survey(entries: Sequence[Entry], patience: float = SECONDS) -> list[Report]:
    """Streams whose target has not answered after ``patience`` seconds are left pending."""
    groups = defaultdict[Hashable, list[int]](list)
    names = Counter(name for name, _ in {(entry.stream.name, entry.stream.target) for entry in entries})
    for place, entry in enumerate(entries):
        if entry.target:  # summaries are by name, so streams of one name into different tables are asked for apart
            groups[database_of(entry.target), entry.stream.target if names[entry.stream.name] > 1 else None].append(
                place
            )
    visits = []
    for key, places in groups.items():
        targets = {entries[at].stream.name: target for at in places if (target := entries[at].target)}
        asked = (key, frozenset(entries[at].stream for at in places))
        visits.append(_visit(asked, next(iter(targets.values())), partial(summaries, targets=targets), len(groups)))
    reports = [
        Report(
            entry=each, activity=activity, trouble=each.obstacle, superseded=each.superseded, show_rows=each.show_rows
        )
        for each, activity in zip(entries, activities(entries), strict=True)
    ]
    _wait(visits, patience)
    for visit, places in zip(visits, groups.values(), strict=True):
        for report in (reports[at] for at in places):
            report.pending = visit.pending
            try:
                if not report.pending:
                    report.summary = visit.result().get(report.entry.stream.name, report.summary)
            except IncloadError as error:
                report.trouble = str(error)
    _read_variables([each for each in reports if not (each.summary.state or each.trouble or each.pending)])
    _ask_logs(reports, min(patience, 1))
    return reports


def _visit(key: Hashable, place: Connector, work: Callable[[Run], T], among: int = 1) -> Visit[T]:
    with _lock:
        for old in [each for each, visit in _visits.items() if time.monotonic() - visit.began > _SECONDS_FOR_MANY]:
            del _visits[old]
        if key not in _visits or not (_visits[key].pending or among > _MANY):
            _visits[key] = Visit(place, work, _SECONDS_FOR_MANY if among > _MANY else SECONDS)
        return _visits[key]


def _wait(visits: Sequence[Visit[Any]], patience: float) -> None:
    wait([visit.outcome for visit in visits if visit.pending], patience)


def _read_variables(reports: list[Report]) -> None:
    if not reports:
        return
    keys = [report.entry.stream.variable for report in reports]
    with create_session(scoped=False) as session:
        texts = {each.key: each.val for each in session.scalars(sa.select(Variable).where(Variable.key.in_(keys)))}
    for report, key in zip(reports, keys, strict=True):
        try:
            report.checkpoint = parse_checkpoint(report.entry.stream, texts[key] or "") if key in texts else None
        except IncloadError as error:
            report.trouble = str(error)


def _ask_logs(reports: Sequence[Report], patience: float) -> None:
    """Once for each position, which a pipeline's tables share unless one has failed."""
    visits: dict[Hashable, Visit[Any]] = {}
    asking = []
    for report in reports:
        if (source := report.entry.log_source) and (at := report.position and report.position.log):
            if (key := (source.address, at.slot, at.at)) not in visits:
                visits[key] = _visit(key, source, partial(lag_of, source=source, position=at))
            asking.append((report, visits[key]))
    _wait(list(visits.values()), patience)
    for report, visit in asking:
        with suppress(IncloadError):
            report.log_lag = None if visit.pending else visit.result()
