"""The conflict check. Between a batch's read and its load, another run may commit, or the target may lose rows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from airflow_incload.core.batch import Header
from airflow_incload.core.facts import Loss
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.watermark import Position

_LATER = "a batch that was read later has been loaded already"


@dataclass(frozen=True)
class Conflict:
    stale: bool = False
    """A later read has been loaded."""
    fixed: Position | None = None
    """The position to save in place of the batch's own."""
    note: str | None = None


def check_conflict(header: Header, state: StreamState | None, loss: Loss | None, read_since: bool) -> Conflict:
    """Decide whether the batch is stale, and whether it may move the watermark. Call it under the table's lock.

    :param read_since: See ``Ownership.read_since``.
    """
    start = header.start.position
    whole = header.start.at_beginning and not header.is_one_off
    if state is None:
        if read_since:
            return Conflict(stale=True, fixed=Position(), note=_LATER)
        if whole:
            return Conflict()
        if header.is_one_off:
            return Conflict(fixed=Position())
        note = "the ledger has no state for this stream, so the next run reads everything"
        return Conflict(fixed=Position(), note=note)
    overtaken = state.revision != header.start.revision
    stale = read_since or (overtaken and state.read_at > header.reading.read_at)
    if loss:
        back = state.position.after(loss)
        rereads_lost_rows = start.rewound and _is_at_or_before(start.watermark, back.watermark)
        covered = whole or (rereads_lost_rows and not header.is_one_off)
        if stale or not covered:
            return Conflict(stale, back, "the target has lost rows, so the next run reads them again")
    if stale:
        return Conflict(True, state.position, _LATER)
    if header.is_one_off:
        return Conflict(fixed=state.position)
    if overtaken and not whole and not _leaves_no_gap(header, state):
        return Conflict(
            fixed=state.position, note="the watermark was moved after this batch was read, so this load leaves it alone"
        )
    return Conflict()


def _leaves_no_gap(header: Header, state: StreamState) -> bool:
    """Whether the batch starts at or before the saved position, leaving no gap."""
    start = header.start.position
    saved = state.position
    if header.definition != state.definition:
        return False
    if saved.rewound and not start.rewound:
        return False
    if start.log and saved.log:
        return start.log.time <= saved.log.time
    return _is_at_or_before(start.watermark, saved.watermark)


def _is_at_or_before(start: Any, wanted: Any) -> bool:
    if start is None or type(start) is not type(wanted):
        return False
    if isinstance(start, str):  # only the source knows the order of text
        return bool(start == wanted)
    return bool(start <= wanted)
