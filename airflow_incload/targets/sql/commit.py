"""Ends a load: its state, log entry and rejected rows join its rows in one commit."""

from __future__ import annotations

import time
from dataclasses import replace

from airflow_incload.core.results import LoadResult
from airflow_incload.core.standing import has_moved, next_state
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
    result = LoadResult(load.name.name, header.reading.range, counts, state, 0, load.id, notes, before, load.partition)
    news = (
        counts.changed,
        new_rejects,
        load.recorded,
        header.start.note,
        header.replays,
        load.edits and load.edits.has_news,
    )
    if before and not (any(news) or has_moved(before, state)):
        load.db.rollback()
        return replace(result, state=before, seconds=time.monotonic() - began, load_id=None, partition=None)
    load.ledger.ensure()
    for write in (*load.at_commit, *([load.edits.write] if load.edits else [])):
        write()
    _retire_predecessors(load)
    result = replace(result, state=load.ledger.save(state, before), seconds=time.monotonic() - began)
    load.ledger.log(result, "repair" if header.repairs else load.options.mode.label, load.layout.changes)
    load.db.commit()
    return result


def _next_state(load: Load) -> StreamState:
    state = next_state(load.id, load.header, load.options, load.standing, load.trusted, load.db.run.caller, load.counts)
    if not load.header.schema.columns:
        return replace(state, witness=load.witness)
    state = replace(
        state, keys=tuple(load.layout.keys), witness=load.witness, highest=load.highest, delivered=load.delivered
    )
    if not state.stores_rows:
        return state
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
