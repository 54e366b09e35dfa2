"""Ends a load: its state, log entry and rejected rows join its rows in one commit."""

from __future__ import annotations

import time
from dataclasses import replace

from airflow_incload.core.results import LoadResult
from airflow_incload.core.watermark import StreamState
from airflow_incload.targets.sql import witness
from airflow_incload.targets.sql.load import Load


def commit(load: Load, began: float) -> LoadResult:
    """Rolls back instead when the load changed nothing."""
    counts, header, before = load.counts, load.header, load.state
    counts.check(load.name.name)
    confirmed = min(load.batch.set_aside, counts.unchanged)  # the dedupe has counted these
    counts.read, counts.unchanged = counts.read - confirmed, counts.unchanged - confirmed
    new_rejects = load.reject_log.keep(load.id, counts.read, load.partition)
    state = _next_state(load)
    notes = (*filter(None, [header.start.note, load.standing.note]), *load.notes, *load.layout.changes)
    result = LoadResult(
        load.name.name, header.reading.range, counts, state, time.monotonic() - began, load.id, notes, before
    )
    if before and not (counts.changed or new_rejects or load.recorded or header.start.note or _moved(before, state)):
        load.db.rollback()
        return replace(result, state=before, load_id=None)
    load.ledger.ensure()
    _retire_predecessors(load)
    result = replace(result, state=load.ledger.save(state, before))
    load.ledger.log(result, load.layout.changes, load.partition)
    load.db.commit()
    return result


def _moved(before: StreamState, after: StreamState) -> bool:
    incidental = {name: getattr(before, name) for name in ("load_id", "read_at", "dag_id", "task_id")}
    return replace(after, **incidental) != before


def _next_state(load: Load) -> StreamState:
    header, before, caller = load.header, load.state, load.db.run.caller
    reading, trusted = header.reading, load.trusted
    state = StreamState(
        stream=header.stream,
        definition=header.definition,
        revision=before.revision if before else "",
        load_id=load.id,
        position=load.standing.position(header),
        read_at=reading.read_at,
        mode=load.options.mode.name,
        cursor=reading.cursor.name if reading.cursor else None,
        cursor_kind=reading.cursor.kind if reading.cursor else None,
        columns={column.name: column.type for column in header.schema.columns},
        first_columns=trusted.first_columns
        if trusted and not load.options.mode.reads_everything
        else tuple(header.schema.names),
        keys=tuple(load.layout.keys),
        witness=load.witness,
        highest=load.highest,
        dag_id=caller.dag_id or (before.dag_id if before else None),
        task_id=caller.task_id or (before.task_id if before else None),
    )
    if trusted and load.standing.fixed is not None:
        # The position is another load's, and so is all that gives it meaning.
        kept = (
            "definition",
            "load_id",
            "retired",
            "dag_id",
            "task_id",
            *(("read_at", "columns") if load.standing.stale else ()),
        )
        state = replace(state, **{name: getattr(trusted, name) for name in kept})
    unwitnessed = state.witness is None and load.counts.unchanged
    if unwitnessed or (load.counts.deleted and not witness.is_intact(load.db, load.target, load.schema_now, state)):
        state = replace(state, witness=witness.pick(load.db, load.target, load.witness_columns))
    return state


def _retire_predecessors(load: Load) -> None:
    """A changed query is a new stream. If it is changed back, the old one must not resume where it was."""
    counts = load.counts
    if load.header.start.at_beginning and (counts.updated or (counts.unchanged and load.state is None)):
        for other in load.others:
            if other.stream.source.place == load.header.stream.source.place:
                load.ledger.save(replace(other, retired=True), other)
