"""Keeps a stream's Variable in step with the ledger."""

from __future__ import annotations

from dataclasses import replace

from airflow_incload.core import stored
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import Run, log
from airflow_incload.core.start import Checkpoint, Start, parse_checkpoint
from airflow_incload.core.stream import Stream
from airflow_incload.core.stream_state import StreamState


def read(run: Run, stream: Stream) -> Checkpoint | None:
    variables = run.services.variables
    text = variables.get(stream.variable) if variables else None
    return None if text is None else parse_checkpoint(stream, text)


def write(run: Run, stream: Stream, checkpoint: Checkpoint) -> str | None:
    """Write the Variable. Returns an error message if it does not read back the same."""
    if (variables := run.services.variables) is None:
        return None
    variables.set(stream.variable, stored.dump(checkpoint, indent=2))
    if read(run, stream) == checkpoint:
        return None
    return (
        f"The Variable {stream.variable} does not read back as it was written. "
        "Remove the environment variable or the secrets backend's entry that hides it."
    )


def publish(run: Run, start: Start, result: LoadResult) -> None:
    """Write the Variable after a commit. A manual change of its watermark is kept if the load did not apply it."""
    if run.services.variables is None:
        return
    stream = result.state.stream
    before = result.before
    current = read(run, stream)
    wanted = Checkpoint.of(result.state)
    if current and before and _was_edited(current, before):
        followed_edit = start.edited and start.edited_to == current.watermark and wanted.load_id != before.load_id
        if not followed_edit:  # someone edited it during this run, so keep the edit for the next
            wanted = replace(wanted, watermark=current.watermark)
    if current == wanted:
        return
    if before and (current is None or current.load_id != before.load_id):
        log.info("Repairing the Variable %s from the ledger", stream.variable)
    if problem := write(run, stream, wanted):
        log.warning("%s Loads continue from the ledger's watermark.", problem)


def _was_edited(checkpoint: Checkpoint, state: StreamState) -> bool:
    """Whether the same load wrote both, and yet their watermarks differ."""
    return checkpoint.load_id == state.load_id and checkpoint.watermark != state.position.watermark
