"""What a batch may do when it comes to be loaded. Much can happen between a read and its load."""

from __future__ import annotations

from dataclasses import dataclass, replace

from airflow_incload.core.batch import Header
from airflow_incload.core.modes import LoadOptions, mode_fields
from airflow_incload.core.results import Counts
from airflow_incload.core.run import Caller
from airflow_incload.core.watermark import Position, StreamState


@dataclass(frozen=True)
class Conflict:
    stale: bool = False
    """A later read has been loaded, so only rows with a higher cursor may replace stored ones."""
    fixed: Position | None = None
    """The position to save in place of the batch's own."""
    note: str | None = None


def check_conflict(header: Header, state: StreamState | None, intact: bool) -> Conflict:
    """Call this under the table's lock. ``intact`` says that the table still has what was loaded."""
    whole = header.start.at_beginning and not header.is_aside
    if state is None or not intact:
        if whole:
            return Conflict()
        if state is None and header.is_aside:
            return Conflict(fixed=Position())
        return Conflict(fixed=Position(), note="the target has lost rows, so the next run reads everything")
    overtaken = state.revision != header.start.revision
    if overtaken and state.read_at > header.reading.read_at:
        return Conflict(stale=True, fixed=state.position, note="a later read was loaded first")
    if header.is_aside:
        return Conflict(fixed=state.position)
    if overtaken and not whole and not _joins(header, state):
        return Conflict(fixed=state.position, note="the watermark was moved after this read, and stays there")
    return Conflict()


def _joins(header: Header, state: StreamState) -> bool:
    """Whether the batch starts at or before the saved watermark, leaving no gap."""
    start, saved = header.start.position.watermark, state.position.watermark
    if start is None or type(start) is not type(saved) or header.definition != state.definition:
        return False
    # Only the source knows how its text is ordered.
    return bool(start == saved if isinstance(start, str) else start <= saved)


def next_state(
    load_id: str,
    header: Header,
    options: LoadOptions,
    conflict: Conflict,
    before: StreamState | None,
    caller: Caller,
    counts: Counts,
) -> StreamState:
    """The stream's state once the batch is loaded. ``before`` is None unless the table was intact."""
    changed_by = header.receipt if counts.changed else before.changed_by if before else None
    reading, mode = header.reading, options.mode
    state = StreamState(
        stream=header.stream,
        definition=header.definition,
        revision=before.revision if before else "",
        load_id=load_id,
        position=conflict.fixed or reading.position,
        read_at=reading.newest,
        mode=mode.label,
        mode_fields=mode_fields(mode),
        deletes=options.deletes,
        transformed=reading.transformed,
        stores_rows=mode.stores_rows,
        cursor=reading.cursor.name if reading.cursor else None,
        cursor_kind=reading.cursor.kind if reading.cursor else None,
        columns={column.name: column.type for column in header.schema.columns},
        first_columns=tuple(header.schema.names),
        changed_by=changed_by,
        dag_id=caller.dag_id,
        task_id=caller.task_id,
        map_index=caller.map_index,
    )
    if before and not header.schema.columns:  # it says nothing of them, so what was known stands
        kept = ["mode", "mode_fields", "cursor", "cursor_kind", "columns", "first_columns", "keys"]
        kept += ["highest", "delivered"]
        state = replace(state, **{name: getattr(before, name) for name in kept})
    if before is None or conflict.fixed is None:
        return state
    # The position is another load's, and so is all that gives it meaning.
    if conflict.stale or header.replays:
        return replace(before, changed_by=changed_by)
    return replace(before, read_at=max(before.read_at, reading.newest), columns=state.columns, changed_by=changed_by)


def has_moved(before: StreamState, after: StreamState) -> bool:
    """Whether the state is worth a commit, when no row has changed."""
    incidental = {name: getattr(before, name) for name in ("load_id", "read_at", "dag_id", "task_id", "map_index")}
    return replace(after, **incidental) != before
