"""Reads what is new in a source."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from airflow_incload.core.batch import Batch, Header
from airflow_incload.core.cursor import Window
from airflow_incload.core.ports import Reader, Source, Target
from airflow_incload.core.prefetch import prefetched
from airflow_incload.core.run import Run, log, new_id
from airflow_incload.core.watermark import Checkpoint, Start, Stream, choose_start, digest
from airflow_incload.jobs import checkpoints, without_target
from airflow_incload.jobs.staging import Manifest, Staged, Staging


@dataclass(frozen=True)
class StreamConfig:
    """A stream as its author declares it."""

    source: Source
    target: Target | None
    name: str | None = None
    window: Window | None = None
    """Set for a backfill."""

    @property
    def stream(self) -> Stream:
        return Stream.between(self.source.identity(), self.target.identity() if self.target else None, self.name)


@contextmanager
def opened(run: Run, config: StreamConfig) -> Iterator[tuple[Reader, Start, Checkpoint | None]]:
    """The source, and where its next read starts. The target is closed again, since DuckDB's file locks others out."""
    # The Variable first, so that it is never from a later load than the ledger shows.
    checkpoint = checkpoints.read(run, config.stream)
    if config.target:
        with config.target.open(run) as session:
            state, intact = session.state(config.stream)
            destination = session.destination(state)
    with config.source.open(run) as reader:
        if config.target:
            reader.destination = destination
            yield reader, choose_start(state, checkpoint, reader.definition, intact), checkpoint
        else:
            yield reader, without_target.choose_start(checkpoint, reader.definition), checkpoint


def begin(run: Run, config: StreamConfig, reader: Reader, start: Start, everything: bool = False) -> Batch:
    """Start the read. Its rows come as the batch's chunks are taken."""
    stream, caller = config.stream, run.caller
    run.doing(f"reading {stream.source.label}")
    if config.window:
        start, extraction = Start(start.position, start.revision, start.load_id), reader.read_window(config.window)
    elif everything:
        start, extraction = Start(revision=start.revision, load_id=start.load_id), reader.read_all()
    else:
        if start.note:
            whence = "from the beginning" if start.at_beginning else "from there"
            log.warning("%s: %s. Reading %s.", stream.source.label, start.note, whence)
        extraction = reader.read(start.position)
    receipt = digest(stream.name, caller, length=32)
    header = Header(new_id(), stream, reader.definition, start, extraction.schema, extraction.reading, receipt)
    return Batch(replace(header, window=config.window, dataset=config.source.dataset(run.services)), extraction.chunks)


def log_hold(header: Header) -> None:
    position = header.reading.position
    if position.held and position.held_since:
        seconds = (header.reading.read_at - position.held_since).total_seconds()
        log.warning(
            "%s: the watermark is held at %s, for %.0f s so far: %s. The rows that were read are loaded all the same.",
            *(header.stream.source.label, position.watermark, seconds, position.held),
        )


def extract(run: Run, config: StreamConfig, everything: bool = False) -> Staged:
    began, stream, staging = time.monotonic(), config.stream, Staging(run)
    with opened(run, config) as (reader, start, checkpoint):
        batch = begin(run, config, reader, start, everything)
        repeats = (
            None if config.target or config.window or everything else without_target.repeats(batch.header, checkpoint)
        )
        folder = staging.new_folder()
        chunks = prefetched(batch.chunks)
        parts = staging.write(folder, repeats.filtered(chunks) if repeats else chunks)
    header = replace(batch.header, source=config.source.declaration())
    staged = staging.publish(folder, Manifest(header, parts, delivered=repeats.remembered() if repeats else ""))
    nulls = f", NULL cursors {header.reading.null_cursors:,}" if header.reading.null_cursors else ""
    log.info(
        "%s: %s: read %s%s in %.1f s",
        stream.source.label,
        header.reading.range,
        f"{staged.manifest.rows:,}",
        nulls,
        time.monotonic() - began,
    )
    log_hold(header)
    staging.sweep()
    return staged
