"""Corrections to a loaded table: saving and reverting edits, and replaying, correcting or dismissing rejected rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from airflow_incload.core.destination import Target
from airflow_incload.core.edits import Edit, SavedEdit
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import Run, log
from airflow_incload.core.stream import Stream
from airflow_incload.core.words import counted
from airflow_incload.jobs.retries import on_target

Edits = Iterable[Edit | Mapping[str, Any]]
Fields = Mapping[str, str | None]


def save_edits(
    run: Run, target: Target, edits: Edits, by: str | None = None, mask_key: str | None = None
) -> list[SavedEdit]:
    if not (wanted := [Edit.of(edit, by) for edit in edits]):
        return []
    with target.open(run) as session:
        saved = session.save_edits(wanted, mask_key)
    log.info("%s: saved %s", target.identity().label, counted(len(saved), "edit"))
    return saved


def revert_edits(run: Run, target: Target, edits: Edits) -> list[SavedEdit]:
    cells = [edit if isinstance(edit, Edit) else Edit.of({"value": None, **edit}) for edit in edits]
    with target.open(run) as session:
        reverted = session.revert_edits(cells)
    log.info("%s: reverted %s", target.identity().label, counted(len(reverted), "edit"))
    return reverted


def replay_rejects(run: Run, target: Target, stream: Stream) -> list[LoadResult]:
    results = on_target(run, target, stream.name, lambda session: session.replay(stream))
    for result in results:
        log.info("%s", result)
    return results


def correct_reject(
    run: Run, target: Target, stream: Stream, reject_id: str, fields: Fields, by: str | None = None
) -> LoadResult:
    """Load one rejected row with these values in place of its own. If it still does not fit, nothing changes."""
    return on_target(run, target, stream.name, lambda session: session.correct_reject(stream, reject_id, fields, by))


def dismiss_reject(run: Run, target: Target, stream: Stream, reject_id: str, by: str) -> None:
    on_target(run, target, stream.name, lambda session: session.dismiss_reject(stream, reject_id, by))


def reopen_reject(run: Run, target: Target, stream: Stream, reject_id: str, by: str) -> None:
    """Undo a correction or a dismissal."""
    on_target(run, target, stream.name, lambda session: session.reopen_reject(stream, reject_id, by))
