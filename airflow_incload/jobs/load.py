"""Loads a batch into a target, from a source directly or from staged files."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import count
from typing import Any

from airflow_incload.core.batch import Header
from airflow_incload.core.errors import ConfigError, PermanentError
from airflow_incload.core.modes import LoadOptions
from airflow_incload.core.ports import Source, Target
from airflow_incload.core.registry import rebuild
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import Run
from airflow_incload.core.watermark import Start
from airflow_incload.jobs.extract import OpenStream, StreamConfig, feed_of
from airflow_incload.jobs.failures import failure_recorded
from airflow_incload.jobs.groups import Group
from airflow_incload.jobs.load_log import load_by_log
from airflow_incload.jobs.retries import with_retries
from airflow_incload.jobs.staging import Manifest, Staging
from airflow_incload.jobs.table_load import TableLoad, finish


def load_source(
    run: Run,
    config: StreamConfig,
    options: LoadOptions,
    transform: Callable[[Any], Any] | None = None,
    ready: OpenStream | None = None,
) -> LoadResult:
    """Extract and load in one pass, with no staged files.

    :param ready: The stream, if the caller has opened it already. A retry opens it again.
    """
    load, began, tries = TableLoad(config, options, transform), time.monotonic(), count()
    if config.slot_key:
        [(_, outcome)] = load_by_log(run, [load], [Group((0,))])
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def attempt() -> tuple[Header | Start, LoadResult]:
        with load.target.open(run) as session:
            if is_retry := next(tries):  # the last try timed out on a lock, most likely another load's
                session.wait_for_turn()
            with nullcontext(ready) if ready and not is_retry else load.opened(run, session) as stream:
                if stream.idle:
                    return stream.start, stream.idle
                batch = load.begin(run, stream)
                return batch.header, session.load(batch, options, stream.reader)

    with failure_recorded(run, [(load.target, config.stream)]):
        read, result = with_retries(run, config.stream.name, attempt)
    return finish(run, read, replace(result, seconds=time.monotonic() - began))


def load_staged(
    run: Run, manifest: Manifest, target: Target, options: LoadOptions, source: Source | None = None
) -> LoadResult:
    header = manifest.header
    if header.stream.target is None or header.stream.target.place != target.identity().place:
        meant_for = f"for {header.stream.target.label}" if header.stream.target else "without a target"
        raise ConfigError(
            f"This batch was extracted {meant_for}, so its watermark does not apply to {target.identity().label}. "
            "Give the extract and the load the same target; nothing was loaded."
        )
    options = options.following_a_log() if header.reading.by_log else options
    source = (source or _source_of(header)) if options.deletes else None

    def attempt() -> LoadResult:
        with target.open(run) as session, source.open(run) if source else nullcontext() as reader:
            return session.load(Staging(run).batch(manifest), options, reader)

    with failure_recorded(run, [(target, header.stream)]), _releasing_log(run, header, source, target):
        result = with_retries(run, header.stream.name, attempt)
    return finish(run, header, result)


@contextmanager
def _releasing_log(run: Run, header: Header, source: Source | None, target: Target) -> Iterator[None]:
    """Release the change log after a staged load. A load that may still be retried keeps its slot."""

    def release() -> None:
        if source and (config := StreamConfig(source, target, header.stream.name)).slot_key and header.reading.by_log:
            (feed := feed_of(run, config)).read_position(target, header.stream)
            feed.release()

    try:
        yield
    except PermanentError:
        release()
        raise
    release()


def _source_of(header: Header) -> Source:
    try:
        source: Source = rebuild("source", header.source)
    except ConfigError:
        raise ConfigError(
            "A load with deletes or LOG_BASED must reach the source. Give the load the extract's source too: source=..."
        ) from None
    return source
