"""What a batch may do when it comes to be loaded. Much can happen between a read and its load."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_incload.core.batch import Header
from airflow_incload.core.watermark import Position, StreamState


@dataclass(frozen=True)
class Standing:
    stale: bool = False
    """A later read has been loaded, so only rows with a higher cursor may replace stored ones."""
    fixed: Position | None = None
    """The position to save in place of the batch's own."""
    note: str | None = None

    def position(self, header: Header) -> Position:
        return self.fixed or header.reading.position


def judge(header: Header, state: StreamState | None, intact: bool) -> Standing:
    """Call this under the table's lock. ``intact`` says that the table still has what was loaded."""
    whole = header.start.at_beginning and header.window is None
    if state is None or not intact:
        if whole:
            return Standing()
        if state is None and header.window:
            return Standing(fixed=Position())
        return Standing(fixed=Position(), note="the target has lost rows, so the next run reads everything")
    overtaken = state.revision != header.start.revision
    if overtaken and state.read_at > header.reading.read_at:
        return Standing(stale=True, fixed=state.position, note="a later read was loaded first")
    if header.window:
        return Standing(fixed=state.position)
    if overtaken and not whole and not _joins(header, state):
        return Standing(fixed=state.position, note="the watermark was moved after this read, and stays there")
    return Standing()


def _joins(header: Header, state: StreamState) -> bool:
    """Whether the batch starts at or before the saved watermark, leaving no gap."""
    start, saved = header.start.position.watermark, state.position.watermark
    if start is None or type(start) is not type(saved) or header.definition != state.definition:
        return False
    # Only the source knows how its text is ordered.
    return bool(start == saved if isinstance(start, str) else start <= saved)
