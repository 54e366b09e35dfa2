"""Which source each row of a table belongs to. Streams that read the same source count as one owner."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from airflow_incload.core.batch import Header
from airflow_incload.core.run import Caller
from airflow_incload.core.stream_state import StreamState

STREAM = "_incload_stream"
"""The column that names a row's owner. It is added when a second source first loads the table."""


@dataclass(frozen=True)
class Ownership:
    owner: str
    """The name of the first stream that loaded this source."""
    same_source: tuple[StreamState, ...]
    """The owner's other streams that are not retired: other filters on its table, or other names for it."""
    other_sources: tuple[StreamState, ...]
    """The streams of other owners, if they have rows in the table."""
    uncertain: tuple[StreamState, ...]
    """The ``other_sources`` that may be the same source: they read the same tables with another query and task."""
    first_owner: str | None
    """The owner of all the table's rows, if there is only one."""
    read_since: bool
    """This stream, under another name or filter, has already loaded a later read than this batch."""

    @classmethod
    def of(cls, header: Header, caller: Caller, own: StreamState | None, others: Sequence[StreamState]) -> Ownership:
        def overlaps(other: StreamState) -> bool:
            if other.stream.name in header.recognised:
                return True
            if header.origin and other.origin:
                return header.origin.overlaps(other.origin)
            return header.stream.source.place == other.stream.source.place

        def is_same(other: StreamState) -> bool:
            if own and own.sharing.owner and other.sharing.owner:
                return own.sharing.owner == other.sharing.owner
            whole_rows = header.origin and header.origin.whole_rows and other.reads_whole_rows
            return overlaps(other) and bool(whole_rows or follows(header, caller, other))

        same = [other for other in others if is_same(other)]
        owners_so_far = (state.sharing.owner for state in (own, *same) if state and state.sharing.owner)
        owner = next(owners_so_far, header.stream.name)
        same = [other for other in others if other in same or other.sharing.owner == owner]
        apart = tuple(other for other in others if other not in same and other.sentinels)
        owners_with_rows = {other.owner_name for other in apart}
        if any(state.sentinels for state in (own, *same) if state):
            owners_with_rows.add(owner)
        has_unknown_rows = any(state.sharing.found_rows for state in (own, *others) if state)
        has_one_owner = len(owners_with_rows) == 1 and not has_unknown_rows
        read_since = any(follows(header, caller, other) and other.read_at > header.reading.read_at for other in same)
        return cls(
            owner=owner,
            same_source=tuple(other for other in same if not other.retired),
            other_sources=apart,
            uncertain=tuple(filter(overlaps, apart)),
            first_owner=owners_with_rows.pop() if has_one_owner else None,
            read_since=read_since,
        )


def follows(header: Header, caller: Caller, other: StreamState) -> bool:
    """Whether the batch's stream may be the other one, renamed or with its filter edited."""
    return other.was_loaded_by(caller) or other.stream.source.scope == header.stream.source.scope
