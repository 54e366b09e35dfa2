"""Loads the tables that the target's foreign keys join: from one snapshot of each source, and in one commit."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import cast

from airflow_incload.core.batch import Header
from airflow_incload.core.errors import IncloadError
from airflow_incload.core.results import LoadResult, ReconcileResult
from airflow_incload.core.run import Run
from airflow_incload.core.schema import TableName
from airflow_incload.core.watermark import Start
from airflow_incload.engines.survey import ForeignKey
from airflow_incload.features.reconcile import plan_reconcile
from airflow_incload.jobs.extract import OpenStream
from airflow_incload.jobs.failures import failure_recorded
from airflow_incload.jobs.new_columns import source_for
from airflow_incload.jobs.retries import with_retries
from airflow_incload.jobs.table_load import TableLoad, finish
from airflow_incload.sources.sql.source import SqlSource
from airflow_incload.targets.sql.target import SqlTarget
from airflow_incload.write.load import plan_load
from airflow_incload.write.related import RelatedLoads, lock_together


def load_related(
    run: Run, loads: Sequence[TableLoad], keys: Sequence[ForeignKey], ready: Sequence[OpenStream | None]
) -> list[LoadResult]:
    """Load one group. ``loads`` lists parents first, and the run must share its connections."""
    began, given = time.monotonic(), iter([ready])

    def commit() -> tuple[list[LoadResult], int]:
        with failure_recorded(run, [(load.target, load.config.stream) for load in loads]):
            loaded, postponed = with_retries(
                run, loads[0].config.stream.name, lambda: _attempt(run, loads, keys, next(given, [None] * len(loads)))
            )
        results = []
        for load, (read, result) in zip(loads, loaded, strict=True):
            with load.as_caller(run):
                results.append(finish(run, read, result))
        return results, postponed

    results, postponed = commit()
    while postponed:
        later, postponed = commit()
        results = list(map(added_up, results, later))
    return [replace(result, seconds=time.monotonic() - began) for result in results]


def added_up(first: LoadResult, then: LoadResult) -> LoadResult:
    more = {name: getattr(then.counts, name) for name in ("inserted", "updated", "deleted")}
    return replace(first, counts=first.counts.plus(**more), state=then.state)


def cache_catalogs(run: Run, loads: Sequence[TableLoad], stack: ExitStack) -> None:
    """Read each database's catalog once, for all of these tables."""
    names: dict[tuple[object, bool], tuple[SqlSource | SqlTarget, list[TableName]]] = {}
    for end in (end for load in loads for end in (load.target, load.config.source)):
        if isinstance(end, SqlSource | SqlTarget) and end.table:
            key = (end.address, isinstance(end, SqlTarget))
            names.setdefault(key, (end, []))[1].append(TableName.parse(end.table, end.schema))
    for (_, writable), (end, tables) in names.items():
        stack.enter_context(stack.enter_context(end.connect(run, writable=writable)).catalog.cached(tables))


def open_together(run: Run, loads: Sequence[TableLoad], stack: ExitStack) -> list[OpenStream]:
    """Open the streams and, unless all of them are idle, prepare them for reading."""
    streams = []
    for load in loads:
        with turn_of(run, load, loads), load.target.open(run) as session:
            streams.append(stack.enter_context(load.opened(run, session)))
    if not all(stream.idle for stream in streams):
        for load, stream in zip(loads, streams, strict=True):
            with turn_of(run, load, loads):
                load.get_ready(stream)
    return streams


def _attempt(
    run: Run, loads: Sequence[TableLoad], keys: Sequence[ForeignKey], ready: Sequence[OpenStream | None]
) -> tuple[Sequence[tuple[Header | Start, LoadResult]], int]:
    """Load and commit once. Also returns how many deletes had to be left for a further commit."""
    with ExitStack() as stack:
        sessions = [stack.enter_context(cast("SqlTarget", load.target).open(run)) for load in loads]
        streams = list(filter(None, ready)) or open_together(run, loads, stack)
        if all(stream.idle for stream in streams):
            return [(stream.start, stream.idle) for stream in streams if stream.idle], 0
        for stream in streams:
            stream.reader.wait_for_writers()
        related = RelatedLoads([session.table for session in sessions], keys)
        # Lock before taking the snapshots, so that no target has a row that is newer than they are.
        lock_together(related.tables, [stream.reader.columns for stream in streams])
        headers = []
        with ExitStack() as snapshots:
            for stream in streams:
                snapshots.enter_context(stream.reader.snapshot())
            for load, table, stream in zip(loads, related.tables, streams, strict=True):
                with turn_of(run, load, loads):
                    headers.append((batch := load.begin(run, stream)).header)
                    related.add(*plan_load(table, batch, load.options, stream.reader))
        results = related.commit(lambda index: turn_of(run, loads[index], loads))
    targets = (replace(result, target=session.dataset) for result, session in zip(results, sessions, strict=True))
    return list(zip(headers, targets, strict=True)), related.postponed


def repair_related(run: Run, loads: Sequence[TableLoad], keys: Sequence[ForeignKey]) -> list[ReconcileResult]:
    """Make one group's tables equal to their sources, from one snapshot and in one commit."""

    def attempt() -> tuple[list[ReconcileResult], int]:
        return _repair(run, loads, keys)

    results, postponed = with_retries(run, loads[0].config.stream.name, attempt)
    while postponed:
        postponed = with_retries(run, loads[0].config.stream.name, attempt)[1]
    for load, result in zip(loads, results, strict=True):
        with load.target.open(run) as session:
            session.record("reconciliation", load.config.stream, result.as_json())
    return results


def _repair(run: Run, loads: Sequence[TableLoad], keys: Sequence[ForeignKey]) -> tuple[list[ReconcileResult], int]:
    with ExitStack() as stack:
        tables, readers = [], []
        for load in loads:
            session = stack.enter_context(cast("SqlTarget", load.target).open(run))
            source = source_for(load.config.source, load.config.stream, session.status(load.config.stream))
            tables.append(session.table)
            readers.append(stack.enter_context(source.open(run)))
        related, results = RelatedLoads(tables, keys), []
        lock_together(tables, [reader.columns for reader in readers])
        with ExitStack() as snapshots:
            for reader in readers:
                snapshots.enter_context(reader.snapshot())
            for load, table, reader in zip(loads, tables, readers, strict=True):
                with turn_of(run, load, loads):
                    check = plan_reconcile(table, load.config.stream, reader, load.options.max_delete_share)
                    check.check_repair()
                related.add(check.ctx, check.plan)
                results.append(check.repaired)
        related.commit(lambda index: turn_of(run, loads[index], loads))
    return results, related.postponed


@contextmanager
def turn_of(run: Run, load: TableLoad, loads: Sequence[TableLoad]) -> Iterator[None]:
    try:
        with load.as_caller(run):
            yield
    except IncloadError as error:
        if len(loads) == 1:
            raise
        raise type(error)(f"{load.name}, which commits with the tables that foreign keys join to it: {error}") from None
