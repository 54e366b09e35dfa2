"""Streams with no target, whose watermark lives in their Variable alone."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterator

import pyarrow as pa

from airflow_incload.core.batch import Chunks, Header
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.run import Run, log
from airflow_incload.core.values import as_text
from airflow_incload.core.watermark import Checkpoint, SoleCheckpoint, Start, edited_start
from airflow_incload.jobs import checkpoints
from airflow_incload.jobs.staging import Manifest

MOST_REMEMBERED = 3_500
"""Rows. Their fingerprints fill most of the 64 KB that a Variable holds on MySQL, once it is encrypted."""
_DIGITS = 12


def choose_start(checkpoint: Checkpoint | None, definition: str) -> Start:
    if not isinstance(checkpoint, SoleCheckpoint):
        return Start()
    if checkpoint.definition not in ("", definition):
        return Start(revision=checkpoint.load_id, note="the cursor, the columns or the source database changed")
    return edited_start(checkpoint.saved, checkpoint, checkpoint.load_id)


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
    checkpoint = SoleCheckpoint(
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
    if not isinstance(current, SoleCheckpoint):
        return "the Variable was deleted after this read" if header.start.revision else None
    if current.load_id == header.start.revision:
        edited = current.watermark not in (header.start.position.watermark, current.saved.watermark)
        return "the Variable was edited after this read" if edited else None
    if current.read_at and current.read_at >= header.reading.read_at:
        return "this read or a later one has been committed"
    return None


class Repeats:
    """Every read starts a little before the last one ended. With no table to look in, the Variable remembers."""

    def __init__(self, header: Header, checkpoint: Checkpoint | None) -> None:
        goes_on = isinstance(checkpoint, SoleCheckpoint) and not header.start.note
        text = checkpoint.delivered if goes_on and isinstance(checkpoint, SoleCheckpoint) else ""
        self.known = Counter(text[at : at + _DIGITS] for at in range(0, len(text), _DIGITS))
        self.header = header
        self.next: list[str] = []

    def dropped(self, chunks: Chunks) -> Iterator[pa.RecordBatch]:
        reading = self.header.reading
        for chunk in chunks:
            if reading.cursor is None or not reading.rereads:
                yield chunk
                continue
            again = self._read_again(chunk[reading.cursor.name])
            marks = _fingerprints(chunk if +self.known else chunk.filter(again))
            self.next += [m for m, keep in zip(marks, again, strict=True) if keep] if +self.known else marks
            del self.next[MOST_REMEMBERED + 1 :]
            yield chunk.filter([self._is_new(mark) for mark in marks]) if +self.known else chunk

    def _is_new(self, mark: str) -> bool:
        if self.known[mark] <= 0:
            return True
        self.known[mark] -= 1
        return False

    def _read_again(self, cursors: pa.Array) -> list[bool]:
        reading = self.header.reading
        assert reading.cursor
        # A source that learns its position from the rows does not know it yet, so all of them may return.
        start = reading.cursor.reread_from(reading.position.watermark)

        def returns(value: object) -> bool:
            try:
                return (
                    value is None or start is None or bool(reading.cursor and reading.cursor.parse(value, "") >= start)
                )
            except ConfigError:
                return True

        return [returns(value) for value in cursors.to_pylist()]

    def remembered(self) -> str:
        if len(self.next) > MOST_REMEMBERED:
            log.warning(
                "%s: over %s rows lie at the watermark or in the lookback, so the next run hands some over again",
                *(self.header.stream.name, f"{MOST_REMEMBERED:,}"),
            )
        return "".join(self.next[:MOST_REMEMBERED])


def _fingerprints(chunk: pa.RecordBatch) -> list[str]:
    columns = [(array if pa.types.is_binary(array.type) else as_text(array)).to_pylist() for array in chunk.columns]
    rows = zip(*columns, strict=True)
    return [hashlib.blake2b(repr(row).encode(), digest_size=_DIGITS // 2).hexdigest() for row in rows]
