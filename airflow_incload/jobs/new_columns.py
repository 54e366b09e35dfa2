"""Tells a source which columns earlier loads had, so that it can hold the new ones and follow renames."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from airflow_incload.core.destination import StreamStatus
from airflow_incload.core.ports import Source
from airflow_incload.core.run import log
from airflow_incload.core.source_table import SourceTable
from airflow_incload.core.stream import Stream
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.treatments import Treatments
from airflow_incload.sources.column_rules.source import RuledSource


def source_after(source: Source, earlier: Treatments | None, table: SourceTable | None = None) -> Source:
    if (earlier or table) and isinstance(source, RuledSource):
        return source.after(earlier or Treatments(), table)
    return source


def source_for(source: Source, stream: Stream, status: StreamStatus) -> Source:
    """The source, told which columns the table's earlier loads had."""
    states = [status.state, *status.others] if status.state else status.others
    earlier = earlier_columns(stream, states)
    table = _earlier_table(stream, states)
    if earlier is None:
        return source_after(source, None, table)
    named = list(status.target_facts.keys)
    if not (status.state and status.state.rules and status.state.rules.seen):
        named += status.target_facts.columns  # nothing recorded which fields the records before the last load had
    seen = tuple(dict.fromkeys([*earlier.seen, *named]))
    return source_after(source, replace(earlier, seen=seen), table)


def _earlier_table(stream: Stream, states: Sequence[StreamState]) -> SourceTable | None:
    """The source table as it was at the last load.

    If the target also has rows from elsewhere, its columns keep their names when the source renames them.
    """
    state = _nearest(stream, states)
    if state is None or state.source_table is None:
        return None
    is_shared = any(other.owner_name != state.owner_name and not other.retired for other in states)
    if not (state.sharing.took_over or state.sharing.found_rows or is_shared):
        return state.source_table
    rules = state.rules or Treatments()
    names = {column: rules.of(column).name for column in state.source_table.by_name}
    return state.source_table.keeping_names({column: name for column, name in names.items() if name})


def _nearest(stream: Stream, states: Sequence[StreamState]) -> StreamState | None:
    """The stream's own state. For a new stream, as after an edit of its filter, the one that loaded the table last."""

    def nearness(state: StreamState) -> tuple[object, ...]:
        return state.stream.name == stream.name, state.stream.source.place == stream.source.place, state.read_at

    return max(states, key=nearness, default=None)


def earlier_columns(stream: Stream, states: Sequence[StreamState]) -> Treatments | None:
    """The stream's earlier columns and their rules, from the ledger. None if the ledger records no columns."""
    state = _nearest(stream, states)
    if state is None:
        return None
    rules = state.rules or Treatments()
    if rules.seen:
        return rules
    if state.transformed or not state.schema.columns:  # the transform may have dropped any of the source's columns
        return None
    source_names = rules.source_names
    loaded = [source_names.get(name, name) for name in state.schema.columns]
    return replace(rules, seen=tuple(dict.fromkeys([*loaded, *rules.columns])))


def log_held_columns(table: str, rules: Treatments | None) -> None:
    if rules and rules.held:
        log.warning("%s: %s", table, rules.held_notice)
