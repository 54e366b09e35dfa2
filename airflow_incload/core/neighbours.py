"""The other streams that feed a table, and what they are to the one that is loading."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from airflow_incload.core.batch import Header
from airflow_incload.core.results import Counts
from airflow_incload.core.run import Caller
from airflow_incload.core.watermark import StreamState


@dataclass(frozen=True)
class Neighbours:
    header: Header
    caller: Caller
    own: StreamState | None
    all: Sequence[StreamState]

    @property
    def live(self) -> list[StreamState]:
        return [other for other in self.all if not other.retired]

    def _same_task(self, other: StreamState) -> bool:
        caller = self.caller
        return (other.dag_id, other.task_id, other.map_index) == (caller.dag_id, caller.task_id, caller.map_index)

    def _is_kin(self, other: StreamState) -> bool:
        """Whether it may have read the same rows: through another filter or query, or a renamed connection."""
        ours, theirs = self.header.stream.source, other.stream.source
        if ours.place == theirs.place or not (ours.database and theirs.database):
            return ours.place == theirs.place
        same_table = ours.place.removeprefix(ours.database) == theirs.place.removeprefix(theirs.database)
        reachable = ours.database == theirs.database or self._same_task(other)
        return reachable and (same_table or ours.is_query or theirs.is_query)

    @property
    def kin(self) -> list[StreamState]:
        return [other for other in self.all if self._is_kin(other)]

    @property
    def strangers(self) -> list[StreamState]:
        return [other for other in self.live if not self._is_kin(other)]

    def predecessors(self, counts: Counts) -> list[StreamState]:
        """What this task loaded before its query or filter was changed, if this load has met those rows."""
        met = counts.updated + counts.unchanged if self.own is None else self.own.retired and counts.updated
        if not (met and self.header.start.at_beginning):
            return []
        return [other for other in self.live if self._is_kin(other) and self._same_task(other)]

    def feeders(self, counts: Counts) -> list[StreamState]:
        """Those whose rows in the table this stream's source may never have had."""
        ours, replaced = self.header.stream.source, self.predecessors(counts)
        apart = (other for other in self.live if ours.is_query or other.stream.source.place != ours.place)
        return [other for other in apart if other not in replaced]

    @property
    def first_columns(self) -> tuple[str, ...]:
        """The columns that all the rows from this source were loaded with."""
        known = [state.first_columns for state in (self.own, *self.kin) if state and state.first_columns]
        return tuple(name for name in self.header.schema.names if all(name in columns for columns in known))
