"""Reads a stream's status from a SQL target, for one table or for many tables in two round trips."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_incload.core.errors import IncloadError
from airflow_incload.core.facts import Loss
from airflow_incload.core.schema import Schema
from airflow_incload.core.stream import Stream
from airflow_incload.core.stream_state import StreamState
from airflow_incload.engines.answers import Answer
from airflow_incload.ledger.overview import TableEntry, entries_of
from airflow_incload.ledger.rejects import listed_rejects
from airflow_incload.write.child_tables import has_lost_children
from airflow_incload.write.sentinels import SentinelCheck
from airflow_incload.write.target_table import TargetTable


@dataclass(frozen=True)
class Findings:
    """What the catalog, the ledger and the table itself show of one stream."""

    schema: Schema | None
    states: Mapping[str, StreamState]
    """The states of all the table's streams, by name."""
    is_empty: bool
    loss: Loss | None = None
    rejects: Mapping[str, Mapping[str, str | None]] = field(default_factory=dict)


def examine(table: TargetTable, stream: Stream) -> Findings:
    """Read everything from one snapshot, so that a load which commits meanwhile cannot look like a loss."""
    db = table.ledger.db
    db.sql.begin_read()
    states = table.ledger.states()
    schema = db.catalog.describe_again(table.name)
    state = states.get(stream.name)
    sentinels = SentinelCheck(db, table.name, schema)
    loss = sentinels.check(state)[1] if state else None
    has_found_rows = _has_sentinels(state) and not loss
    is_empty = not has_found_rows and sentinels.is_empty()
    if state and has_lost_children(table, state):
        loss = Loss()
    rejects = _rejected_rows(table, state) if state else {}
    db.sql.rollback()
    return Findings(schema, states, is_empty, loss, rejects)


def examine_together(streams: Sequence[tuple[TargetTable, Stream]]) -> Iterator[Findings]:
    """Examine many tables with one read of the ledger and one search for all their sentinels.

    Tables that need more, such as those with lost or rejected rows, are then examined one by one. An error about a
    table is raised only when the iterator reaches that table.
    """
    entries = entries_of([table.ledger for table, _ in streams])
    asked: list[Answer[Findings | None]] = []
    for (table, stream), entry in zip(streams, entries, strict=True):
        try:
            asked.append(_queue_findings(table, stream, entry))
        except (IncloadError, ValueError):  # examine() raises it again when it reaches this table
            asked.append(Answer.of(None))
    for (table, stream), findings in zip(streams, asked, strict=True):
        yield findings.get() or examine(table, stream)


def _queue_findings(table: TargetTable, stream: Stream, entry: TableEntry) -> Answer[Findings | None]:
    """The answer is None if the table must be examined by itself."""
    db = table.ledger.db
    states = entry.states()
    schema = db.catalog.describe(table.name)
    state = states.get(stream.name)
    sentinels = SentinelCheck(db, table.name, schema)
    is_taken_over = schema is not None and not states
    has_children = state and state.schema.children
    if is_taken_over or has_children or stream.name in entry.streams_with_rejects:
        return Answer.of(None)
    is_intact = sentinels.queue_is_intact(state) if state else Answer.of(True)
    is_empty = Answer.of(False) if _has_sentinels(state) else sentinels.queue_is_empty()
    return is_intact.then(lambda intact: Findings(schema, states, is_empty.get()) if intact else None)


def _has_sentinels(state: StreamState | None) -> bool:
    return bool(state and state.mode.stores_rows and state.sentinels)


def _rejected_rows(table: TargetTable, state: StreamState) -> dict[str, dict[str, str | None]]:
    """The key or fields of each rejected row. Corrected rows are left out: they no longer match the source."""
    rows: dict[str, dict[str, Any]] = {}
    for entry in listed_rejects(table.ledger, state.stream.name):
        if entry.is_corrected(state.stream.name):
            continue
        fields = {name: value for name, value in entry.fields.items() if name not in state.transform.derived}
        key = {name: value for name, value in fields.items() if name in state.schema.keys and value is not None}
        has_whole_key = key and len(key) == len(state.schema.keys)
        rows[entry.id] = key if has_whole_key else fields
    return rows
