"""Compares a SQL source with what the ledger has recorded of it, and decides whether its rows must be swept."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from airflow_incload.core.destination import StreamStatus
from airflow_incload.core.errors import RefusedError
from airflow_incload.core.facts import Origin
from airflow_incload.core.ports import Reader, Source
from airflow_incload.core.run import Run
from airflow_incload.core.source_table import ChangeKind, SchemaChange, SourceTable, changes_between
from airflow_incload.core.start import Start
from airflow_incload.core.stream_state import StreamState, last_read
from airflow_incload.core.watermark import Position

_SEEN_BY_A_LOG = (ChangeKind.ADDED, ChangeKind.WIDENED, ChangeKind.NARROWED, ChangeKind.REWRITTEN, ChangeKind.SWAPPED)
"""The schema changes that need no sweep in a table loaded by log, since the log's reader detects any changed rows."""


def moved_from(run: Run, source: Source, status: StreamStatus, origin: Origin | None = None) -> StreamState | None:
    """The stream that this pipeline entry loaded until it was pointed at another table or database.

    :param origin: The source's origin, if it is open. It reveals a different server behind unchanged names.
    """
    if status.state and not status.state.retired:
        return None
    if not source.replaces_earlier_source:
        return None
    ours = [other for other in status.others if other.was_loaded_by(run.caller) and not other.retired]
    latest = last_read(ours)
    if latest is None:
        return None
    is_on_another_server = origin and latest.origin and latest.origin.database != origin.database
    if is_on_another_server or latest.stream.source.place != source.identity().place:
        return latest
    return None


def check_same_source(
    run: Run, source: Source, reader: Reader, status: StreamStatus, moved: StreamState | None
) -> None:
    """Refuse a source that is now a different table or database, and has none of the most recently loaded rows."""
    own = status.state
    state = moved
    if state is None and own and own.was_loaded_by(run.caller) and own.stream.source.place == source.identity().place:
        state = own
    if state is None or state.origin is None or reader.origin is None:
        return
    if state.origin.overlaps(reader.origin):
        return
    if state.position.is_resync or (own and own.position.is_resync) or reader.may_have_any(state):
        return
    raise RefusedError(
        f"{source.identity().label} is not the table that was loaded before, and has none of the rows that the last "
        "loads wrote. It may be the wrong database. If it is the right one, run incload resync on this table, or "
        "reset its stream; nothing was loaded."
    )


def after_migrations(start: Start, reader: Reader, status: StreamStatus, recognised: Sequence[str]) -> Start:
    """The start of the read: the beginning, if a migration may have changed rows that were loaded."""
    table = reader.source_table
    state = _state_to_compare(reader, status, recognised)
    if table is None or state is None or not state.mode.stores_rows or not status.target_facts.columns:
        return start
    changes = changes_between(state.recorded_table(table), table)
    wanting_sweep = [change for change in changes if _needs_sweep(change, table, state, reader)]
    wanting_all = [change for change in changes if _needs_all_rows(change, table, state, reader)]
    if state.position.is_resync and _had_missed_a_new_key(table, state, reader):
        start = replace(start, needs_all_rows=True)
    notes = [change.text for change in wanting_sweep + wanting_all]
    notes += _lost_columns(reader, state)
    if not notes:
        return start
    if start.note:  # such as a restore, after which the table looks rewritten too
        notes.insert(0, start.note)
    note = "; ".join(dict.fromkeys(notes))
    needs_all_rows = start.needs_all_rows or bool(wanting_all)
    return replace(start, position=Position(), note=note, needs_all_rows=needs_all_rows)


def _state_to_compare(reader: Reader, status: StreamStatus, recognised: Sequence[str]) -> StreamState | None:
    """The stream's own state or, for a new stream, the latest one of the same source."""
    if status.state:
        return status.state
    origin = reader.origin
    same_source = [
        other
        for other in status.others
        if other.stream.name in recognised or (origin and other.origin and other.origin.overlaps(origin))
    ]
    return last_read(same_source)


def _needs_sweep(change: SchemaChange, table: SourceTable, state: StreamState, reader: Reader) -> bool:
    event = change.event
    facts = reader.target_facts
    if state.position.log and event in _SEEN_BY_A_LOG:
        return False
    if state.appends or state.mode_class.only_adds:
        # Its rows are never updated. Without a key, one whose values were rewritten would pass for a new row.
        return event is ChangeKind.SWAPPED or (event is ChangeKind.REWRITTEN and bool(table.key))
    if event is ChangeKind.RENAMED:
        return bool(facts.rejects) or state.transformed or _has_unloaded_column(reader, state)
    if event is ChangeKind.WIDENED:
        return not table.id  # a server that has ids also shows whether the table was rewritten
    return event not in (ChangeKind.DROPPED, ChangeKind.REKEYED)


def _lost_columns(reader: Reader, state: StreamState) -> list[str]:
    """A note for each loaded column that was dropped from the target. The load adds it again, but without values."""
    if not state.mode_class.follows_changes:
        return []
    stored = {name.lower() for name in reader.target_facts.columns}
    loaded = (column.name for column in reader.columns if column.name in state.schema.columns)
    return [f"the target has lost its column {name}" for name in loaded if name.lower() not in stored]


def _has_unloaded_column(reader: Reader, state: StreamState) -> bool:
    """Whether the target has a source column that the last load did not write, as when a column's name is reused."""
    stored = {name.lower() for name in reader.target_facts.columns}
    loaded = {name.lower() for name in state.schema.columns}
    return any(column.name.lower() in stored - loaded for column in reader.columns)


def _needs_all_rows(change: SchemaChange, table: SourceTable, state: StreamState, reader: Reader) -> bool:
    if change.event is ChangeKind.REKEYED:
        return not state.appends and reader.target_facts.assumed_keys is not None
    is_new_column = change.event in (ChangeKind.ADDED, ChangeKind.INCLUDED)
    if is_new_column and table.key and state.mode_class.adds_every_row():
        return reader.has_loaded_values(change.column, state.position)  # no sweep updates an appended row
    if change.event is ChangeKind.CONVERTED:
        return True
    if not _may_strand_rows(change, table, state):
        return False
    return bool(table.unmatchable_keys(state.recorded_table(table))) or not reader.has_kept_keys(state)


def _may_strand_rows(change: SchemaChange, table: SourceTable, state: StreamState) -> bool:
    """Whether a migration may have changed key values, in a target that would keep the rows with the old keys."""
    column = table.by_name.get(change.column)
    if column is None or not change.may_change_values:
        return False
    if not state.mode_class.follows_changes or state.deletes.how:
        return False
    return any(state.stored_name(name) in state.schema.keys for name in (column.name, *table.gone_names(column)))


def _had_missed_a_new_key(table: SourceTable, state: StreamState, reader: Reader) -> bool:
    """Whether the source's key changed before the ledger began to record source tables."""
    if state.source_table or state.appends or reader.target_facts.assumed_keys is None:
        return False
    return bool(table.key) and {state.stored_name(name) for name in table.key} != set(state.schema.keys)
