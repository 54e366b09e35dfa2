"""The routes that change something. Each calls the same job as the operators and the command."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, ConfigDict, Field

from airflow_incload.core import words
from airflow_incload.core.cursor import Cursor
from airflow_incload.core.destination import Target
from airflow_incload.core.edits import Edit
from airflow_incload.core.errors import ConfigError, RefusedError, TransientError
from airflow_incload.core.run import Run
from airflow_incload.jobs import checkpoints, maintain, repair
from airflow_incload.jobs.resync import resync
from airflow_incload.ui.access import CurrentVisitor, Editable, require_rows
from airflow_incload.ui.background import WRITE_SECONDS, BackgroundCall, run_for
from airflow_incload.ui.catalog import Entry
from airflow_incload.ui.frame import LONGEST_VALUE, STREAM, read, takes_corrections
from airflow_incload.ui.kept_summaries import forget_summaries
from airflow_incload.ui.polling import reports_for
from airflow_incload.ui.report import Report

router = APIRouter(prefix=STREAM)
T = TypeVar("T")
Short = Annotated[str, Field(max_length=500)]
Long = Annotated[str, Field(max_length=100_000)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Confirmed(Body):
    confirmed: Literal[True]


class Rewind(Confirmed):
    to: Short | None
    """None means the beginning."""


class LogDeletion(Confirmed):
    keep: Short


class Cell(Body):
    key: dict[Short, Long | None]
    column: Short
    seen: Short
    """The revision of the edit that the page showed, or "" for none."""


class NewValue(Cell):
    value: Long | None
    source_value: Long | None
    """The source's value, as the page showed it."""


class RejectBody(Body):
    id: Short


class CorrectionBody(RejectBody):
    fields: dict[Short, Long | None]


def _loaded(entry: Entry) -> Report:
    """Check read-only that the stream is loaded, so that an action never creates a database file that has gone."""
    [report] = reports_for([entry])
    if report.read_error:
        kind = RefusedError if entry.obstacle else TransientError
        raise kind(report.read_error)
    if report.pending:
        raise TransientError("The target has not answered yet. Try again in a moment.")
    if report.position is None:
        raise RefusedError("This stream has not been loaded yet, so there is nothing to change.")
    return report


def _change(entry: Entry, job: Callable[[Run, Target], T], done: Callable[[T], None]) -> T:
    """Run the job. ``done`` is called on its thread, so a change is audited even if the request has timed out."""
    if (target := entry.target) is None:
        raise RefusedError("This stream has no target.")

    def work(run: Run) -> T:
        result = job(run, target)
        done(result)
        return result

    try:
        return BackgroundCall(target, entry.team, work, WRITE_SECONDS).result()
    finally:
        forget_summaries()


def _move(visitor: CurrentVisitor, report: Report, event: str, to: Any, job: Callable[[Run, Target], object]) -> None:
    assert report.position
    entry = report.entry
    detail = {"from": report.position.watermark, "to": to}
    if report.standalone:  # it has no ledger, so only its Variable changes
        rewound = replace(report.standalone, watermark=to)
        if problem := checkpoints.write(run_for(entry.team), entry.stream, rewound):
            raise ConfigError(problem)
        visitor.audit(event, entry, **detail)
    else:
        _change(entry, job, lambda _: visitor.audit(event, entry, **detail))


@router.post("/rewind")
def rewind(visitor: CurrentVisitor, entry: Editable, body: Rewind) -> dict[str, str]:
    report = _loaded(entry)
    to = None if body.to is None else _earlier(report, body.to.strip())
    job = partial(maintain.reset, stream=entry.stream, to=to, by=visitor.name)
    _move(visitor, report, "rewind", to, job)
    return {"message": f"The next run reads {words.rows_from(report.cursor, to)}."}


@router.post("/rewind/undo")
def undo_rewind(visitor: CurrentVisitor, entry: Editable, body: Confirmed) -> dict[str, str]:
    report = _loaded(entry)
    before = report.position.undo if report.position else None
    if not before:
        raise RefusedError("The stream has run since the rewind, so it can no longer be undone.")
    job = partial(maintain.undo_reset, stream=entry.stream, by=visitor.name)
    _move(visitor, report, "undo_rewind", before.watermark, job)
    return {"message": "The next run continues from the last load."}


@router.post("/resync")
def resync_table(visitor: CurrentVisitor, entry: Editable, body: Confirmed) -> dict[str, str]:
    _loaded(entry)
    _change(entry, partial(resync, stream=entry.stream, by=visitor.name), lambda _: visitor.audit("resync", entry))
    return {"message": "The next run compares every row with the source."}


def _earlier(report: Report, typed: str) -> Any:
    was = report.watermark
    if was is None or report.watermark_kind is None:
        raise ConfigError("This stream has no watermark, so it can only be rewound to the beginning.")
    if not typed:
        raise ConfigError("Type the value to read from, or choose the beginning.")
    to = Cursor(report.cursor or "", report.watermark_kind).parse(typed, "The new watermark")
    is_nan = to != to
    if is_nan or any(sort_key(to) > sort_key(was) for sort_key in _sort_keys(to)):
        raise RefusedError(f"{typed} is after the watermark, {words.exact(was)}. Moving it forward would skip rows.")
    return to


def _sort_keys(value: Any) -> list[Callable[[Any], Any]]:
    """Sort keys under all of which the new value must not be later.

    The source's collation is unknown, so text is compared in each of the usual ways.
    """
    if not isinstance(value, str):
        return [lambda same: same]
    return [
        str,
        str.casefold,
        lambda text: "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text.casefold()))),
    ]


@router.post("/delete-log")
def delete_log(visitor: CurrentVisitor, entry: Editable, body: LogDeletion) -> dict[str, str]:
    before = maintain.cutoff(body.keep, "keep")
    _loaded(entry)
    if not all(map(visitor.may_edit, read(entry, lambda browser: browser.dags()))):
        raise HTTPException(403, "You may not delete this log, since a DAG that you may not edit loads this table too.")
    job = partial(maintain.delete_log, before=before, by=visitor.name)
    deleted = _change(entry, job, lambda n: visitor.audit("delete_log", entry, entries=n, before=before))
    return {"message": f"Deleted {words.counted(deleted, 'log entry', 'log entries')}."}


def _correct(
    visitor: CurrentVisitor,
    entry: Entry,
    event: str,
    job: Callable[[Run, Target], T],
    typed: Iterable[str | None] = (),
    **detail: Any,
) -> T:
    """Run a job that changes rows, and audit it unless it returns an empty list."""
    require_rows(entry)
    _loaded(entry)
    if not takes_corrections(entry):
        raise RefusedError("A lake table is read-only here. Use SaveEditsOperator or ReplayRejectsOperator.")
    length = max((len(text or "") for text in typed), default=0)
    if length > LONGEST_VALUE:
        raise ConfigError(f"The value has {length:,} characters. Up to {LONGEST_VALUE:,} can be saved here.")

    def audit(result: T) -> None:
        if result != []:
            visitor.audit(event, entry, **detail)

    return _change(entry, job, audit)


@router.post("/edits")
def save_edit(visitor: CurrentVisitor, entry: Editable, body: NewValue) -> dict[str, str]:
    edit = Edit(body.key, body.column, body.value, visitor.name, seen=body.seen, source_value=body.source_value)
    if _correct(visitor, entry, "edit", partial(repair.save_edits, edits=[edit]), [body.value], column=body.column):
        return {"message": f"Saved {body.column}. Later loads keep this value."}
    return {"message": f"{body.column} has that value already, so nothing was saved."}


@router.post("/edits/revert")
def revert_edit(visitor: CurrentVisitor, entry: Editable, body: Cell) -> dict[str, str]:
    edit = Edit(body.key, body.column, seen=body.seen)
    _correct(visitor, entry, "revert", partial(repair.revert_edits, edits=[edit]), column=body.column)
    return {"message": f"{body.column} has the source's value again."}


@router.post("/rejects/correct")
def correct_reject(visitor: CurrentVisitor, entry: Editable, body: CorrectionBody) -> dict[str, str]:
    job = partial(repair.correct_reject, stream=entry.stream, reject_id=body.id, fields=body.fields, by=visitor.name)
    result = _correct(visitor, entry, "correct", job, body.fields.values(), columns=list(body.fields))
    return {"message": "The row is loaded." if result.counts.changed else "The table has that row, or a later version."}


@router.post("/rejects/dismiss")
def dismiss_reject(visitor: CurrentVisitor, entry: Editable, body: RejectBody) -> dict[str, str]:
    job = partial(repair.dismiss_reject, stream=entry.stream, reject_id=body.id, by=visitor.name)
    _correct(visitor, entry, "dismiss", job)
    return {"message": "The row is dismissed, and not loaded."}


@router.post("/rejects/reopen")
def reopen_reject(visitor: CurrentVisitor, entry: Editable, body: RejectBody) -> dict[str, str]:
    job = partial(repair.reopen_reject, stream=entry.stream, reject_id=body.id, by=visitor.name)
    _correct(visitor, entry, "reopen", job)
    return {"message": "The row is among the rejected ones again."}
