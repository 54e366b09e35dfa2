"""Loads a batch into a target, from a source directly or from staged files."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import count
from typing import Any, cast

from airflow_incload.core.batch import Header
from airflow_incload.core.errors import ConfigError, IncloadError
from airflow_incload.core.modes import LoadOptions
from airflow_incload.core.ports import Source, Target
from airflow_incload.core.registry import rebuild
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import Run, log
from airflow_incload.core.watermark import Stream
from airflow_incload.jobs import checkpoints
from airflow_incload.jobs.attempts import patiently
from airflow_incload.jobs.extract import StreamConfig, begin, log_hold, opened
from airflow_incload.jobs.staging import Manifest, Staging


def load_source(
    run: Run, config: StreamConfig, options: LoadOptions, transform: Callable[[Any], Any] | None = None
) -> LoadResult:
    """Extract and load in one stream, with no files in between."""
    target, began, tries = cast("Target", config.target), time.monotonic(), count()
    # What a transform makes of the rows says nothing of the source's types.
    untyped: dict[str, Any] = {"text_columns": frozenset(), "loaded": {}} if transform else {}

    def attempt() -> tuple[Header, LoadResult]:
        with target.open(run) as session:
            if next(tries):  # it gave way, most likely to another load
                session.wait_for_turn()
            with opened(run, config, session, mode=options.mode, **untyped) as stream_in:
                batch = begin(run, stream_in, options.mode.reads_everything)
                if transform:
                    from airflow_incload.jobs.transform import transformed

                    batch = transformed(run, batch, transform)
                return batch.header, session.load(batch, options, stream_in.reader)

    with _failure_recorded(run, target, config.stream):
        header, result = patiently(run, config.stream.name, attempt)
    return _finish(run, header, replace(result, seconds=time.monotonic() - began))


def load_staged(
    run: Run, manifest: Manifest, target: Target, options: LoadOptions, source: Source | None = None
) -> LoadResult:
    header = manifest.header
    if header.stream.target is None or header.stream.target.place != target.identity().place:
        meant_for = f"for {header.stream.target.label}" if header.stream.target else "without a target"
        raise ConfigError(
            f"This batch was extracted {meant_for}, so its watermark says nothing of {target.identity().label}. "
            "Give the extract and the load the same target; nothing was loaded."
        )
    source = (source or _source_of(header)) if options.deletes else None

    def attempt() -> LoadResult:
        with target.open(run) as session, source.open(run) if source else nullcontext() as reader:
            return session.load(Staging(run).batch(manifest), options, reader)

    with _failure_recorded(run, target, header.stream):
        result = patiently(run, header.stream.name, attempt)
    return _finish(run, header, result)


def _source_of(header: Header) -> Source:
    try:
        source: Source = rebuild("source", header.source)
    except ConfigError:
        raise ConfigError(
            "deletes must ask the source for its keys. Give the load the extract's source too: source=..."
        ) from None
    return source


def _finish(run: Run, header: Header, result: LoadResult) -> LoadResult:
    repeats = not result.counts.changed and result.state.changed_by == header.idempotency_key
    result = replace(result, source=header.dataset, repeats=repeats)
    log.info("%s", result)
    for note in result.notes:
        log.info("%s: %s", result.table, note)
    log_hold(header)
    checkpoints.publish(run, header.start, result)
    return result


@contextmanager
def _failure_recorded(run: Run, target: Target, stream: Stream) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Only our own messages are known to hold no credential.
        reason = str(error) if isinstance(error, IncloadError) else type(error).__name__
        with suppress(IncloadError), run.briefly() as brief, target.open(brief) as session:
            session.record("failure", stream, {"error": reason, "class": type(error).__name__})
        raise
