"""Streams with no target, whose watermark lives in their Variable alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow_incload.core.batch import Header
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.repeats import Repeats
from airflow_incload.core.run import Run, log
from airflow_incload.core.watermark import Checkpoint, StandaloneCheckpoint, Start, with_edit
from airflow_incload.jobs import checkpoints

if TYPE_CHECKING:
    from airflow_incload.jobs.staging import Manifest

MOST_REMEMBERED = 3_500
"""Rows. Their fingerprints fill most of the 64 KB that a Variable holds on MySQL, once it is encrypted."""


def choose_start(checkpoint: Checkpoint | None, definition: str) -> Start:
    if not isinstance(checkpoint, StandaloneCheckpoint):
        return Start()
    if checkpoint.definition not in ("", definition):
        return Start(revision=checkpoint.load_id, note="the cursor, the columns or the source database changed")
    return with_edit(Start(checkpoint.saved, checkpoint.load_id), checkpoint)


def commit_watermark(run: Run, manifest: Manifest) -> Checkpoint | None:
    header = manifest.header
    stream, reading = header.stream, header.reading
    if stream.target:
        raise ConfigError(
            f"This batch was extracted for {stream.target.label}, and its load commits the watermark with the "
            "rows. CommitWatermarkOperator is for an extract without a target."
        )
    current = checkpoints.read(run, stream)
    if reason := _superseded(header, current):
        log.info("%s: the watermark stays where it is: %s", stream.name, reason)
        return current
    position, cursor = reading.position, reading.cursor.name if reading.cursor else None
    checkpoint = StandaloneCheckpoint(
        position.watermark,
        header.id,
        cursor,
        position.held,
        header.definition,
        reading.read_at,
        position,
        manifest.delivered,
    )
    if trouble := checkpoints.write(run, stream, checkpoint):
        raise ConfigError(trouble)
    log.info("%s: the watermark is now %s", stream.name, position.watermark)
    return checkpoint


def _superseded(header: Header, current: Checkpoint | None) -> str | None:
    if header.window:
        return "this is a backfill"
    if not isinstance(current, StandaloneCheckpoint):
        return "the Variable was deleted after this read" if header.start.revision else None
    if current.load_id == header.start.revision:
        edited = current.watermark not in (header.start.position.watermark, current.saved.watermark)
        return "the Variable was edited after this read" if edited else None
    if current.read_at and current.read_at >= header.reading.read_at:
        return "this read or a later one has been committed"
    return None


def repeats(header: Header, checkpoint: Checkpoint | None) -> Repeats:
    remembered = checkpoint.delivered if isinstance(checkpoint, StandaloneCheckpoint) and not header.start.note else ""
    return Repeats(header, remembered, MOST_REMEMBERED)
