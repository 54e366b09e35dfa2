"""The list of streams, and one stream's loads."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Depends, Query
from starlette.responses import RedirectResponse, Response

from airflow_incload.core.stored import in_utc
from airflow_incload.targets.sql.browse import Browser, Record
from airflow_incload.ui import catalog, chart, paths
from airflow_incload.ui.access import Caller, Readable
from airflow_incload.ui.attempts import failed_tries
from airflow_incload.ui.catalog import Entry
from airflow_incload.ui.frame import STREAM, Frame, PageNumber, Pager, Text
from airflow_incload.ui.health import Report, Status
from airflow_incload.ui.render import html
from airflow_incload.ui.survey import survey

router = APIRouter()
_PATIENCE = 0.3
"""Seconds. The page's script then asks again with ``wait``, for the targets that were slower."""
_LOG_ROWS = 20
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass
class Listing:
    visitor: Caller
    q: Text = ""
    status: Status | None = None
    page: PageNumber = 1
    wait: bool = False

    def of(self, dag_id: str | None) -> Response:
        entries = self.visitor.entries(dag_id)
        reports = survey([entry for entry in entries if self._matches(entry)], None if self.wait else _PATIENCE)
        shown = sorted((each for each in reports if self.status in (None, each.status)), key=lambda each: each.rank)
        tally, paging = Counter(report.status for report in reports), Pager(self.page, 100)
        return html(
            "streams.html",
            listing=self,
            dag_id=dag_id,
            here=("dags", dag_id) if dag_id else (),
            has_streams=bool(entries),
            pending=any(report.pending for report in reports),
            tally={status: tally[status] for status in Status if tally[status]},
            reports=paging.cut(shown),
            paging=paging,
        )

    def _matches(self, entry: Entry) -> bool:
        stream = entry.stream
        names = (stream.name, entry.dag_id, stream.source.label, stream.target.label if stream.target else "")
        return any(self.q.strip().casefold() in name.casefold() for name in names)


@router.get("/")
def streams(listing: Annotated[Listing, Depends()]) -> Response:
    return listing.of(None)


@router.get("/dags/{dag_id}")
def streams_of_dag(listing: Annotated[Listing, Depends()], dag_id: str) -> Response:
    return listing.of(dag_id)


@router.get("/dags/{dag_id}/tasks/{task_id}")
def stream_of_task(visitor: Caller, dag_id: str, task_id: str, run: Text = "", map_index: int = -1) -> Response:
    """Where a task's link leads: to its stream or, if that is not just one, to the DAG's."""
    entries = visitor.entries(dag_id)
    own = [entry for entry in entries if task_id in entry.task_ids and entry.map_index == map_index]
    found = [entry for entry in own if any(each.run_id == run for each in entry.announcements)]
    found = found or [entry for entry in own if not entry.superseded]
    if not found and (target := catalog.declared_target(dag_id, task_id)):
        found = [entry for entry in entries if entry.stream.target == target and not entry.superseded]
    found = found or entries
    return RedirectResponse(found[0].url(run=run) if len(found) == 1 else paths.page("dags", dag_id), 303)


@dataclass
class LoadHistory:
    recent: list[Record] = field(default_factory=list)
    log: list[Record] = field(default_factory=list)
    schema_changes: list[Record] = field(default_factory=list)
    retentions: list[Record] = field(default_factory=list)
    compactions: list[Record] = field(default_factory=list)


@router.get(STREAM)
def loads(
    visitor: Caller, entry: Readable, run: Text = "", before: Annotated[datetime | None, Query(gt=_EPOCH)] = None
) -> Response:
    frame, before = Frame(visitor, entry), before and in_utc(before)
    history = frame.read(lambda browser: _history(browser, frame.report, run, before)) or LoadHistory()
    tries = [each for each in failed_tries(entry, _LOG_ROWS + 1, before, run) if not _is_logged(each, history.log)]
    log = sorted([*history.log, *tries], key=lambda each: each["finished_at"], reverse=True)
    return frame.page(
        "loads.html",
        history=history,
        charts=chart.of_loads(history.recent[::-1]),
        log=log[:_LOG_ROWS],
        older=log[_LOG_ROWS - 1]["finished_at"].isoformat() if len(log) > _LOG_ROWS else None,
        before=before,
        run=run,
    )


def _history(browser: Browser, report: Report, run: str, before: datetime | None) -> LoadHistory:
    if report.summary.state:
        report.intact = browser.session.status(report.entry.stream).loss is None
    events = browser.events(["failure", "reset", "log_deletion"], _LOG_ROWS + 1, before, run)
    return LoadHistory(
        recent=browser.loads(chart.BARS),
        log=[*({**load, "kind": "load"} for load in browser.loads(_LOG_ROWS + 1, before, run_id=run)), *events],
        schema_changes=browser.schema_changes(10),
        retentions=browser.events(["retention"], 3),
        compactions=browser.events(["compaction"], 3),
    )


def _is_logged(failed: Record, log: list[Record]) -> bool:
    began = failed["start_date"] or failed["finished_at"]
    return any(
        (each["kind"], each["run_id"], each["task_id"]) == ("failure", failed["run_id"], failed["task_id"])
        and began <= each["finished_at"] <= failed["finished_at"]
        for each in log
    )
