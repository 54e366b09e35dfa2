"""Asks every target for its streams' latest news, all at once, and waits only so long."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any

import sqlalchemy as sa
from airflow.models import Variable
from airflow.utils.session import create_session

from airflow_incload.core.errors import IncloadError
from airflow_incload.core.run import Run
from airflow_incload.core.watermark import StandaloneCheckpoint, parse_checkpoint
from airflow_incload.targets.sql import browse
from airflow_incload.targets.sql.browse import Summary
from airflow_incload.targets.sql.target import SqlTarget
from airflow_incload.ui.attempts import activities
from airflow_incload.ui.catalog import Entry
from airflow_incload.ui.health import Report
from airflow_incload.ui.reach import Visit, database_of

_SECONDS = 5
_under_way: dict[Hashable, Visit[dict[str, Summary]]] = {}
"""A page that asks again joins the visit that it left behind."""
_lock = threading.Lock()


def survey(entries: Sequence[Entry], patience: float | None = None) -> list[Report]:
    """Streams whose target has not answered after ``patience`` seconds are left pending."""
    groups = defaultdict(list)
    names = Counter(name for name, _ in {(entry.stream.name, entry.stream.target) for entry in entries})

    def group_of(entry: Entry) -> Hashable:
        """Summaries are by name, so streams of one name into different tables are asked for apart."""
        assert entry.target
        return database_of(entry.target), entry.stream.target if names[entry.stream.name] > 1 else None

    for entry in entries:
        if entry.target:
            groups[group_of(entry)].append(entry)
    visits = {database: _visit(database, group) for database, group in groups.items()}
    reports = [Report(*pair, trouble=pair[0].obstacle) for pair in zip(entries, activities(entries), strict=True)]
    _read_variables([report for report in reports if report.entry.stream.target is None])
    if patience is not None:
        wait([visit.outcome for visit in visits.values() if visit.pending], patience)
    for report in reports:
        if report.entry.target:
            visit = visits[group_of(report.entry)]
            report.pending = patience is not None and visit.pending
            try:
                if not report.pending:
                    report.summary = visit.result().get(report.entry.stream.name, report.summary)
            except IncloadError as error:
                report.trouble = str(error)
    return reports


def _visit(database: Hashable, entries: list[Entry]) -> Visit[dict[str, Summary]]:
    key = database, frozenset((entry.stream.name, entry.stream.target) for entry in entries)
    with _lock:
        for over in [each for each, visit in _under_way.items() if not visit.pending]:
            del _under_way[over]
        if key not in _under_way:
            assert entries[0].target
            _under_way[key] = Visit(entries[0].target, partial(_summaries, entries), _SECONDS)
        return _under_way[key]


def _summaries(entries: list[Entry], run: Run) -> dict[str, Summary]:
    target: Any = entries[0].target
    if isinstance(target, SqlTarget):
        return browse.summaries(run, {each.stream.name: each.target for each in entries})  # type: ignore[misc]
    with target.open(run) as session:
        return {each.stream.name: Summary(session.status(each.stream).state) for each in entries}


def _read_variables(reports: list[Report]) -> None:
    if not reports:
        return
    keys = [report.entry.stream.variable for report in reports]
    with create_session(scoped=False) as session:
        texts = {each.key: each.val for each in session.scalars(sa.select(Variable).where(Variable.key.in_(keys)))}
    for report, key in zip(reports, keys, strict=True):
        try:
            checkpoint = parse_checkpoint(report.entry.stream, texts[key] or "") if key in texts else None
            report.checkpoint = checkpoint if isinstance(checkpoint, StandaloneCheckpoint) else None
        except IncloadError as error:
            report.trouble = str(error)
