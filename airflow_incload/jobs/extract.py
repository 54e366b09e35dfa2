"""Reads what is new in a source."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

from airflow_incload.core.batch import Batch, Header
from airflow_incload.core.cursor import Window
from airflow_incload.core.ports import Reader, Source, Target
from airflow_incload.core.prefetch import prefetched
from airflow_incload.core.run import Run, log, new_id
from airflow_incload.core.watermark import Start, Stream, choose_start, digest
from airflow_incload.jobs import checkpoints, sole
from airflow_incload.jobs.staging import Manifest, Staged, Staging


@dataclass(frozen=True)
class Flow:
    """A stream as its author declares it."""

    source: Source
    target: Target | None
    name: str | None = None
    window: Window | None = None
    """Set for a backfill."""

    @property
    def stream(self) -> Stream:
        return Stream.between(self.source.identity(), self.target.identity() if self.target else None, self.name)


def begin(run: Run, flow: Flow, reader: Reader, start: Start, everything: bool = False) -> Batch:
    """Start the read. Its rows come as the batch's chunks are taken."""
    stream, caller = flow.stream, run.caller
    run.doing(f"reading {stream.source.label}")
    if flow.window:
        start, extraction = Start(start.position, start.revision), reader.read_window(flow.window)
    elif everything:
        start, extraction = Start(revision=start.revision), reader.read_all()
    else:
        if start.note:
            whence = "from the beginning" if start.at_beginning else "from there"
            log.warning("%s: %s. Reading %s.", stream.source.label, start.note, whence)
        extraction = reader.read(start.position)
    receipt = digest(stream.name, caller, length=32)
    header = Header(
        new_id(), stream, reader.definition, start, extraction.schema, extraction.reading, receipt, flow.window
    )
    return Batch(header, extraction.chunks)


def log_hold(header: Header) -> None:
    position = header.reading.position
    if position.held and position.held_since:
        seconds = (header.reading.read_at - position.held_since).total_seconds()
        log.warning(
            "%s: the watermark is held at %s, for %.0f s so far: %s. The rows that were read are loaded all the same.",
            *(header.stream.source.label, position.watermark, seconds, position.held),
        )


def extract(run: Run, flow: Flow) -> Staged:
    began, stream, staging = time.monotonic(), flow.stream, Staging(run)
    checkpoint = checkpoints.read(run, stream)
    if flow.target:  # closed again before the read, since an open DuckDB file locks other tasks out
        with flow.target.open(run) as store:
            state, intact = store.state(stream)
    with flow.source.open(run) as reader:
        if flow.target:
            start = choose_start(state, checkpoint, reader.definition, intact)
        else:
            start = sole.choose_start(checkpoint, reader.definition)
        batch = begin(run, flow, reader, start)
        repeats = None if flow.target or flow.window else sole.Repeats(batch.header, checkpoint)
        folder = staging.new_folder()
        chunks = prefetched(batch.chunks)
        parts = staging.write(folder, repeats.dropped(chunks) if repeats else chunks)
    header = replace(batch.header, source=flow.source.arguments())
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
