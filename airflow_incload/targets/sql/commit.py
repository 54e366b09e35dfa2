"""Ends a load: its state, log entry and rejected rows join its rows in one commit."""

from __future__ import annotations

import time
from dataclasses import replace

from airflow_incload.core.conflicts import has_moved, next_state
from airflow_incload.core.results import LoadResult
from airflow_incload.core.watermark import Position, StreamState
from airflow_incload.targets.sql import sentinels
from airflow_incload.targets.sql.ledger_tables import STREAMS
from airflow_incload.targets.sql.load import Load


def commit(load: Load, began: float) -> LoadResult:
    """Rolls back instead when the load changed nothing."""
    counts, header, before = load.counts, load.header, load.state
    counts.check(load.name.name)
    confirmed = min(load.batch.set_aside, counts.unchanged)  # the dedupe has counted these
    counts.read, counts.unchanged = counts.read - confirmed, counts.unchanged - confirmed
    rejects_changed = load.reject_log.keep(load.id, counts.read, load.partition)
    state = _next_state(load)
    notes = (*filter(None, [header.start.note, load.conflict.note]), *load.notes, *load.layout.changes)
    result = LoadResult(load.name.name, header.reading.range, counts, state, 0, load.id, notes, before, load.partition)
    news = (
        counts.changed,
        rejects_changed,
        load.recorded,
        header.start.note,
        load.edits and load.edits.has_news,
    )
    if before and not (any(news) or has_moved(before, state)):
        load.db.sql.rollback()
        return replace(result, state=before, seconds=time.monotonic() - began, load_id=None, partition=None)
    load.ledger.ensure()
    for write in (*load.at_commit, *([load.edits.write] if load.edits else [])):
        write()
    _settle_neighbours(load)
    result = replace(result, state=load.ledger.save(state, before), seconds=time.monotonic() - began)
    load.ledger.log(result, "repair" if header.repairs else load.options.mode.label, load.layout.changes)
    load.db.sql.commit()
    return result


def _next_state(load: Load) -> StreamState:
    state = next_state(load.id, load.header, load.options, load.conflict, load.trusted, load.db.run.caller, load.counts)
    if not load.header.schema.columns:
        return replace(state, witness=load.witness)
    state = replace(
        state, keys=tuple(load.layout.keys), witness=load.witness, highest=load.highest, delivered=load.delivered
    )
    state = replace(state, cursor_rewritten=load.cursor_rewritten)
    if load.existing and not load.options.mode.reads_everything:
        state = replace(state, first_columns=load.neighbours.first_columns)
    if not state.stores_rows:
        return state
    unwitnessed = state.witness is None and load.counts.unchanged
    if unwitnessed or (load.counts.deleted and not sentinels.is_intact(load.db, load.target, load.schema_now, state)):
        state = replace(state, witness=sentinels.pick(load.db, load.target, load.witness_columns))
    return state


def _settle_neighbours(load: Load) -> None:
    for other in load.lost:
        load.ledger.delete(STREAMS, stream=other.stream.name)
    # If a changed query is changed back, it must not resume where it was.
    replaced = load.neighbours.predecessors(load.counts)
    for other in load.neighbours.live:
        if other in replaced:
            load.ledger.save(replace(other, retired=True), other)
        elif load.state and not load.trusted and other.stores_rows:  # what took our rows has taken theirs
            load.ledger.save(replace(other, load_id=load.id, position=Position()), other)
