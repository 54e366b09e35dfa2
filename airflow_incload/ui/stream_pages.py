"""A stream's Loads tab, and the redirect to it from a task's link."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query
from starlette.responses import RedirectResponse, Response

from airflow_incload.core.stored import in_utc
from airflow_incload.core.summary import Record
from airflow_incload.jobs.health import MAINTENANCE_JOBS
from airflow_incload.targets.sql.browse import Browser
from airflow_incload.ui import catalog, chart, paths
from airflow_incload.ui.access import CurrentVisitor, Readable
from airflow_incload.ui.attempts import failed_tries, with_try_numbers
from airflow_incload.ui.catalog import Entry
from airflow_incload.ui.frame import STREAM, Frame, Text

router = APIRouter()
_LOG_ROWS = 20
_LOGGED = ("failure", "reset", "reset_undone", "resync", "rename", "dismissal", "reopening", "log_deletion")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@router.get("/dags/{dag_id}/tasks/{task_id}")
def stream_of_task(visitor: CurrentVisitor, dag_id: str, task_id: str, run: Text = "", map_index: int = -1) -> Response:
    """Redirect to the task's stream or, if there is not exactly one, to the DAG's list."""
    likely = _likely_streams(visitor.entries(dag_id), dag_id, task_id, run, map_index)
    address = likely[0].url(run=run) if len(likely) == 1 else paths.page("dags", dag_id)
    return RedirectResponse(address, 303)


def _likely_streams(entries: list[Entry], dag_id: str, task_id: str, run: str, map_index: int) -> list[Entry]:
    """The task's streams in that run, or else its current ones, those of its target, or all of the DAG's."""
    own = [entry for entry in entries if task_id in entry.task_ids and entry.map_index == map_index]
    if in_run := [entry for entry in own if any(each.run_id == run for each in entry.announcements)]:
        return in_run
    if current := [entry for entry in own if not entry.superseded]:
        return current
    if target := catalog.declared_target(dag_id, task_id):
        return [entry for entry in entries if entry.stream.target == target and not entry.superseded] or entries
    return entries


@dataclass
class LoadHistory:
    recent: list[Record] = field(default_factory=list)
    log: list[Record] = field(default_factory=list)
    schema_changes: list[Record] = field(default_factory=list)
    retentions: list[Record] = field(default_factory=list)
    compactions: list[Record] = field(default_factory=list)


@router.get(STREAM)
def loads(
    visitor: CurrentVisitor,
    entry: Readable,
    run: Text = "",
    before: Annotated[datetime | None, Query(gt=_EPOCH)] = None,
) -> Response:
    frame = Frame(visitor, entry)
    if before:
        before = in_utc(before)
    history = frame.read(lambda browser: _history(browser, run, before)) or LoadHistory()
    log = _with_tries(history.log, failed_tries(entry, _LOG_ROWS + 1, before, run))
    if (last := frame.report.activity.last) and last.blocked and run in ("", last.run_id) and not before:
        log.append({**vars(last), "kind": "failure", "finished_at": last.ended, "detail": last.failure})
    log.sort(key=lambda record: record["finished_at"], reverse=True)
    return frame.page(
        "loads.html",
        history=history,
        charts=chart.of_loads(history.recent[::-1]),
        log=log[:_LOG_ROWS],
        older=log[_LOG_ROWS - 1]["finished_at"].isoformat() if len(log) > _LOG_ROWS else None,
        before=before,
        run=run,
    )


def _history(browser: Browser, run: str, before: datetime | None) -> LoadHistory:
    kinds = [*_LOGGED, *(f"{job}_failure" for job in (*MAINTENANCE_JOBS, "audit"))]
    if run:
        kinds += MAINTENANCE_JOBS
    else:
        kinds.append("reconciliation")
    events = browser.events(kinds, _LOG_ROWS + 1, before, run)
    return LoadHistory(
        recent=browser.loads(chart.BARS),
        log=[*({**load, "kind": "load"} for load in browser.loads(_LOG_ROWS + 1, before, run_id=run)), *events],
        schema_changes=browser.schema_changes(10),
        retentions=browser.events(["retention"], 3),
        compactions=browser.events(["compaction"], 3),
    )


def _with_tries(log: list[Record], tries: list[Record]) -> list[Record]:
    """The ledger's log, plus the failed tries from Airflow that the ledger has no record of."""
    unrecorded = [failed for failed in tries if not any(_is_failure_of(record, failed) for record in log)]
    return [*with_try_numbers(log), *unrecorded]


def _is_failure_of(entry: Record, failed: Record) -> bool:
    began = failed["start_date"] or failed["finished_at"]
    is_same_task = (entry["run_id"], entry["task_id"]) == (failed["run_id"], failed["task_id"])
    return entry["kind"] == "failure" and is_same_task and began <= entry["finished_at"] <= failed["finished_at"]
