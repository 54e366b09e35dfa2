"""Rewinds a stream, so that its next load compares every row with the source."""

from __future__ import annotations

from airflow_incload.core.destination import Target, TargetSession
from airflow_incload.core.run import Run, log
from airflow_incload.core.start import Checkpoint
from airflow_incload.core.stream import Stream
from airflow_incload.core.stream_state import StreamState
from airflow_incload.jobs import checkpoints
from airflow_incload.jobs.retries import on_target


def resync(run: Run, target: Target, stream: Stream, by: str | None = None) -> StreamState | None:
    """Rewind the stream, and let its audit repair from now on. None if the stream has never been loaded."""
    state = on_target(run, target, stream.name, lambda session: session.resync(_recorded(session, stream), by))
    if state:
        checkpoints.write(run, state.stream, Checkpoint.of(state))
        log.info("%s: the next load compares every row", stream.name)
    return state


def _recorded(session: TargetSession, stream: Stream) -> Stream:
    """The stream to rewind.

    If the filter was just edited, the stream has no state yet, so the one with the earlier filter is rewound.
    """
    status = session.status(stream)
    if status.state:
        return stream
    place = stream.source.place
    earlier = [other for other in status.others if other.stream.source.place == place and not other.retired]
    if not earlier:
        return stream
    return max(earlier, key=lambda other: other.read_at).stream
