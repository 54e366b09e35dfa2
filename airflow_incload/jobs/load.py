"""Loads a batch into a target, from a source directly or from staged files."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from airflow_incload.core.batch import Batch, Header
from airflow_incload.core.errors import ConfigError, IncloadError
from airflow_incload.core.modes import LoadOptions
from airflow_incload.core.ports import Source, Target, TargetSession
from airflow_incload.core.registry import rebuild
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import Run, log
from airflow_incload.core.watermark import Start, Stream
from airflow_incload.engines.sharing import shared_connections
from airflow_incload.jobs import checkpoints
from airflow_incload.jobs.attempts import patiently
from airflow_incload.jobs.extract import OpenStream, StreamConfig, begin, idempotency_key, log_hold, opened
from airflow_incload.jobs.staging import Manifest, Staging


@dataclass(frozen=True)
class TableLoad:
    """All that one table's load needs."""

    config: StreamConfig
    options: LoadOptions
    transform: Callable[[Any], Any] | None = None
    name: str = ""
    task_id: str | None = None
    """Among many tables of one task, what stands for this one's task. It stays the same from run to run."""

    @property
    def target(self) -> Target:
        assert self.config.target
        return self.config.target

    @contextmanager
    def as_caller(self, run: Run) -> Iterator[None]:
        run.subject, run.caller = self.config.stream.name, replace(run.task, task_id=self.task_id, map_index=-1)
        try:
            yield
        finally:
            run.caller = run.task

    @contextmanager
    def opened(self, run: Run, session: TargetSession) -> Iterator[OpenStream]:
        # What a transform makes of the rows says nothing of the source's types.
        untyped: dict[str, Any] = {"text_columns": frozenset(), "loaded": {}} if self.transform else {}
        with opened(run, self.config, session, mode=self.options.mode, **untyped) as stream:
            goes_on = not (self.transform or self.config.window or stream.start.note or stream.recognised)
            idle = (
                session.idle_result(stream.status, self.options, stream.reader) if stream.status and goes_on else None
            )
            yield replace(stream, idle=idle and replace(idle, source=stream.reader.dataset))

    def get_ready(self, stream: OpenStream) -> None:
        if not self.config.window:
            stream.reader.get_ready(None if self.options.mode.reads_everything else stream.start.position)

    def begin(self, run: Run, stream: OpenStream) -> Batch:
        batch = begin(run, stream, self.options.mode.reads_everything)
        if self.transform is None:
            return batch
        from airflow_incload.jobs.transform import transformed

        return transformed(run, batch, self.transform)


def load_source(
    run: Run,
    config: StreamConfig,
    options: LoadOptions,
    transform: Callable[[Any], Any] | None = None,
    ready: OpenStream | None = None,
) -> LoadResult:
    """Extract and load in one stream, with no files in between. ``ready`` is from ``TableLoad.get_ready``."""
    load, began, tries = TableLoad(config, options, transform), time.monotonic(), count()

    def attempt() -> tuple[Header | Start, LoadResult]:
        with load.target.open(run) as session:
            if is_retry := next(tries):  # it gave way, most likely to another load
                session.wait_for_turn()
            with nullcontext(ready) if ready and not is_retry else load.opened(run, session) as stream:
                if stream.idle:
                    return stream.start, stream.idle
                batch = load.begin(run, stream)
                return batch.header, session.load(batch, options, stream.reader)

    with failure_recorded(run, [(load.target, config.stream)]):
        read, result = patiently(run, config.stream.name, attempt)
    return finish(run, read, replace(result, seconds=time.monotonic() - began))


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

    with failure_recorded(run, [(target, header.stream)]):
        result = patiently(run, header.stream.name, attempt)
    return finish(run, header, result)


def _source_of(header: Header) -> Source:
    try:
        source: Source = rebuild("source", header.source)
    except ConfigError:
        raise ConfigError(
            "deletes must ask the source for its keys. Give the load the extract's source too: source=..."
        ) from None
    return source


def finish(run: Run, read: Header | Start, result: LoadResult) -> LoadResult:
    """``read`` is only a start where there was nothing to read."""
    header, start = (read, read.start) if isinstance(read, Header) else (None, read)
    key = header.idempotency_key if header else idempotency_key(run, result.state.stream)
    repeats = not result.counts.changed and result.state.changed_by == key
    result = replace(result, source=header.dataset if header else result.source, repeats=repeats)
    log.info("%s", result)
    for note in result.notes:
        log.info("%s: %s", result.table, note)
    if header:
        log_hold(header)
    checkpoints.publish(run, start, result)
    return result


@contextmanager
def failure_recorded(run: Run, streams: Sequence[tuple[Target, Stream]]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Only our own messages are known to hold no credential.
        reason = str(error) if isinstance(error, IncloadError) else type(error).__name__
        with suppress(IncloadError), run.briefly() as brief, shared_connections(brief):
            for target, stream in streams:
                with target.open(brief) as session:
                    session.record("failure", stream, {"error": reason, "class": type(error).__name__})
        raise
