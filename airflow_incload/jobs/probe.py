"""Looks at a stream without loading it."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_incload.core.modes import LoadOptions
from airflow_incload.core.ports import Target
from airflow_incload.core.run import Run
from airflow_incload.core.watermark import Position, Stream, StreamState
from airflow_incload.jobs.extract import Flow, begin, opened


def unread(run: Run, flow: Flow) -> tuple[bool, Position]:
    """Whether the source has rows that the stream has not loaded, and the position that says so."""
    with opened(run, flow) as (reader, start, _):
        return reader.has_new_rows(start.position), start.position


def state(run: Run, target: Target, stream: Stream) -> tuple[StreamState | None, bool]:
    with target.open(run) as store:
        return store.state(stream)


@dataclass(frozen=True)
class Preview:
    range: str
    note: str | None
    schema_changes: list[str]


def preview(run: Run, flow: Flow, options: LoadOptions) -> Preview:
    """What a load would read, and do to the table's schema."""
    assert flow.target
    with opened(run, flow) as (reader, start, _):
        header = begin(run, flow, reader, start, options.mode.reads_everything).header
    with flow.target.open(run) as store:
        return Preview(header.reading.range, header.start.note, store.preview(header, options))
