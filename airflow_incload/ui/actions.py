"""What people may change. Each action calls the job that the operators and the command call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, ConfigDict, Field

from airflow_incload.core.cursor import Cursor
from airflow_incload.core.edits import Edit
from airflow_incload.core.errors import ConfigError, RefusedError, TransientError
from airflow_incload.core.ports import Target
from airflow_incload.core.run import Run
from airflow_incload.jobs import checkpoints, maintain, repair
from airflow_incload.ui import words
from airflow_incload.ui.access import Caller, Editable, require_rows
from airflow_incload.ui.catalog import Entry
from airflow_incload.ui.frame import STREAM, read
from airflow_incload.ui.health import Report
from airflow_incload.ui.reach import SERVICES, WRITE_SECONDS, Visit
from airflow_incload.ui.survey import survey

router = APIRouter(prefix=STREAM)
T = TypeVar("T")
Short = Annotated[str, Field(max_length=500)]
Long = Annotated[str, Field(max_length=100_000)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Rewind(Body):
    confirmed: Literal[True]
    to: Short | None
    """None is the beginning."""


class LogDeletion(Body):
    confirmed: Literal[True]
    keep: Short


class Cell(Body):
    key: dict[Short, Long | None]
    column: Short
    seen: Short
    """The revision of the edit that the page showed, or "" for none."""


class NewValue(Cell):
    value: Long | None


def _loaded(entry: Entry) -> Report:
    """Looking first, without writing, keeps an action from creating a database file that has gone missing."""
    [report] = survey([entry])
    if report.trouble:
        raise (RefusedError if entry.obstacle else TransientError)(report.trouble)
    if report.position is None:
        raise RefusedError("This stream has not been loaded yet, so there is nothing to change.")
    return report


def _change(entry: Entry, job: Callable[[Run, Target], T], done: Callable[[T], None]) -> T:
    """``done`` runs beside the job, so that a change which outlasts the request is recorded all the same."""
    if (target := entry.target) is None:
        raise RefusedError("This stream has no target.")

    def work(run: Run) -> T:
        done(result := job(run, target))
        return result

    return Visit(target, work, WRITE_SECONDS).result()


@router.post("/rewind")
def rewind(visitor: Caller, entry: Editable, body: Rewind) -> dict[str, str]:
    report = _loaded(entry)
    assert report.position
    was = report.position.watermark
    to = None if body.to is None else _earlier(report, was, body.to)

    def record(_: object = None) -> None:
        visitor.audit("rewind", entry, **{"from": was, "to": to})

    if report.checkpoint:  # with no ledger, a rewind is an edit of the Variable
        if trouble := checkpoints.write(Run(SERVICES), entry.stream, replace(report.checkpoint, watermark=to)):
            raise ConfigError(trouble)
        record()
    else:
        _change(entry, lambda run, target: maintain.reset(run, target, entry.stream, to, visitor.name), record)
    return {"message": f"The next run reads from {'the beginning' if to is None else words.exact(to)}."}


def _earlier(report: Report, was: Any, typed: str) -> Any:
    if was is None or report.watermark_kind is None:
        raise ConfigError("This stream has no watermark, so it can only be rewound to the beginning.")
    to = Cursor(report.cursor or "", report.watermark_kind).parse(typed.strip(), "The new watermark")
    # Only the source knows how its text is ordered.
    if not isinstance(to, str) and (to != to or to > was):
        raise RefusedError(f"{typed} is after the watermark, {words.exact(was)}. Moving it forward would skip rows.")
    return to


@router.post("/delete-log")
def delete_log(visitor: Caller, entry: Editable, body: LogDeletion) -> dict[str, str]:
    retention = maintain.retention(None, None, keep_log=body.keep)
    _loaded(entry)
    if not all(map(visitor.may_edit, read(entry, lambda browser: browser.dags()))):
        raise HTTPException(403, "The log is the table's, and a DAG that you may not edit loads this table too.")

    def job(run: Run, target: Target) -> int:
        deleted = maintain.expire(run, target, retention).log_entries
        with target.open(run) as session:
            session.record(
                "log_deletion", None, {"by": visitor.name, "entries": deleted, "before": retention.log_cutoff}
            )
        return deleted

    deleted = _change(entry, job, lambda n: visitor.audit("delete_log", entry, entries=n, before=retention.log_cutoff))
    return {"message": f"Deleted {words.counted(deleted, 'log entry', 'log entries')}."}


def _edit(visitor: Caller, entry: Entry, event: str, job: Callable[..., Any], cell: Cell, value: str | None) -> None:
    require_rows(entry)
    _loaded(entry)
    edits = [Edit(cell.key, cell.column, value, visitor.name, seen=cell.seen)]
    _change(
        entry, lambda run, target: job(run, target, edits), lambda _: visitor.audit(event, entry, column=cell.column)
    )


@router.post("/edits")
def save_edit(visitor: Caller, entry: Editable, body: NewValue) -> dict[str, str]:
    _edit(visitor, entry, "edit", repair.save_edits, body, body.value)
    return {"message": f"Saved {body.column}. Later loads keep this value."}


@router.post("/edits/revert")
def revert_edit(visitor: Caller, entry: Editable, body: Cell) -> dict[str, str]:
    _edit(visitor, entry, "revert", repair.revert_edits, body, None)
    return {"message": f"{body.column} has the source's value again."}
