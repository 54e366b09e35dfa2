"""Reads what is new in a source."""

from __future__ import annotations

import time
from collections.abc import Collection, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from airflow_incload.core.batch import Batch, Extraction, Header
from airflow_incload.core.changelog import PipelineLogs
from airflow_incload.core.cursor import Window
from airflow_incload.core.destination import Destination, StreamStatus, Target
from airflow_incload.core.errors import ConfigError, RefusedError
from airflow_incload.core.facts import Origin
from airflow_incload.core.ports import Reader, Source, TargetFacts
from airflow_incload.core.prefetch import prefetched
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import Run, log, new_id
from airflow_incload.core.start import Checkpoint, Start, choose_start
from airflow_incload.core.stream import Stream, digest
from airflow_incload.core.watermark import Position
from airflow_incload.engines.sharing import shared_connections
from airflow_incload.jobs import checkpoints, without_target
from airflow_incload.jobs.log_consumer import LogConsumer, slot_key
from airflow_incload.jobs.migrations import after_migrations, check_same_source, moved_from
from airflow_incload.jobs.new_columns import log_held_columns, source_after, source_for
from airflow_incload.jobs.retries import with_retries
from airflow_incload.jobs.slots import drop_abandoned
from airflow_incload.jobs.staging import Manifest, Staged, Staging


@dataclass(frozen=True)
class StreamConfig:
    """A stream as its author declares it."""

    source: Source
    target: Target | None
    name: str | None = None
    window: Window | None = None
    """Set for a backfill."""
    logs: PipelineLogs | None = None
    """Set for a table of a pipeline."""

    @property
    def default_slot(self) -> str:
        return self.logs.slot if self.logs else self.stream.name

    @property
    def slot_key(self) -> Hashable:
        """Equal for the streams that share a slot. None for a backfill, or if the source follows no change log."""
        return None if self.window else slot_key(self.source, self.default_slot)

    def drop_old_slots(self, run: Run, status: StreamStatus | None) -> None:
        if status and self.target and not self.window:
            in_use = self.logs.tables if self.logs else [self.slot_key]
            drop_abandoned(run, self.source, self.target, status, in_use)

    @cached_property
    def stream(self) -> Stream:
        return Stream.between(self.source.identity(), self.target.identity() if self.target else None, self.name)


@dataclass(frozen=True)
class OpenStream:
    """A source that is ready to be read."""

    config: StreamConfig
    reader: Reader
    start: Start
    checkpoint: Checkpoint | None = None
    recognised: tuple[str, ...] = ()
    status: StreamStatus | None = None
    session: Destination | None = None
    """The session on the target, if the target stays open."""
    idle: LoadResult | None = None
    """The load's result, set once it is known that there is nothing to load."""
    is_moved: bool = False
    """Whether its pipeline entry used to read another table or database."""


@dataclass(frozen=True)
class Stored:
    """What earlier loads have stored about a stream that has a target.

    Read the Variable before the ledger, so that it never comes from a later load than the ledger does.
    """

    checkpoint: Checkpoint | None
    status: StreamStatus


@contextmanager
def opened(
    run: Run,
    config: StreamConfig,
    session: Destination | None = None,
    stored: Stored | None = None,
    can_sweep: bool = False,
    **known: Any,
) -> Iterator[OpenStream]:
    """Open the source, describe the target to it, and choose where its next read starts.

    :param session: The target, if it is open. Otherwise it is opened only briefly, since an open DuckDB file locks out
        other processes.
    :param stored: The stream's Variable and ledger status, if they were already read with those of other streams.
    :param can_sweep: Whether a sweep can follow this load.
    :param known: Fields of ``TargetFacts`` that override what the target reports.
    """
    checkpoint = stored.checkpoint if stored else checkpoints.read(run, config.stream)
    target = config.target
    if config.source.child_tables and not (target and target.commits_together(run)):
        raise RefusedError(
            f"{config.stream.source.label} has child_tables, which need a SQL target that commits them with their "
            "parent. Load it into one, or leave child_tables out to keep the lists as JSON; nothing was loaded."
        )
    if target is None:
        with source_after(config.source, without_target.rules_of(checkpoint)).open(run) as reader:
            start = without_target.choose_start(checkpoint, reader.definition)
            yield OpenStream(config, reader, _restarted_if_invalid(start, reader), checkpoint)
        return
    if stored:
        status = stored.status
    else:
        with nullcontext(session) if session else target.open(run) as current:
            status = current.status(config.stream)
    facts = replace(_target_facts(run, target, session, status, can_sweep), **known)
    with source_for(config.source, config.stream, status).open(run) as reader:
        reader.target_facts = facts
        recognised = _recognised(reader, status)
        if moved := moved_from(run, config.source, status, reader.origin):
            recognised += (moved.stream.name,)
        if not recognised or moved:
            check_same_source(run, config.source, reader, status, moved)
        start = choose_start(status.state, checkpoint, reader.definition, status.loss)
        start = _restarted_if_invalid(start, reader)
        start = after_migrations(start, reader, status, recognised)
        yield OpenStream(config, reader, start, checkpoint, recognised, status, session, is_moved=moved is not None)


def _target_facts(
    run: Run, target: Target, session: Destination | None, status: StreamStatus, can_sweep: bool
) -> TargetFacts:
    """What the target has reported, plus the functions by which the source can ask it about rows."""
    state = status.state

    def free_session() -> AbstractContextManager[Destination]:
        if session and session.is_free:
            return nullcontext(session)
        return target.open(run, writable=False)

    def find_late(keys: Extraction) -> list[Any] | None:
        with free_session() as current:
            return current.find_late(state, keys) if state else None

    def may_have_children(column: str, parents: Collection[int]) -> bool:
        if state is None or status.others or status.target_facts.rejects:  # the target's rows may be out of date
            return True
        with free_session() as current:
            return current.may_have_children(state, column, parents)

    if state and state.verified_at is None:  # a sweep would also load rows that were skipped with no record of it
        can_sweep = False
    recheck = replace(status.target_facts.recheck, can_sweep=can_sweep)
    if recheck.keys is not None:
        recheck = replace(recheck, find_late=find_late)
    return replace(status.target_facts, recheck=recheck, may_have_children=may_have_children)


def _restarted_if_invalid(start: Start, reader: Reader) -> Start:
    reason = reader.why_cannot_resume(start.position)
    return replace(start, position=Position(), note=reason) if reason else start


def _recognised(reader: Reader, status: StreamStatus) -> tuple[str, ...]:
    """The streams that may have read this source under another name.

    The source is asked about a stream only if the stream's recorded origin and owner do not settle the question.
    """
    state = status.state
    origin = reader.origin
    is_known = origin and any(other.origin and other.origin.overlaps(origin) for other in status.others)
    if state and state.sharing.owner:
        asked = [other for other in status.others if not other.sharing.owner]
        if state.origin != origin:
            asked.append(state)
    else:
        asked = [other for other in status.others if not (other.origin and (is_known or other.retired))]
    return tuple(other.stream.name for other in asked if reader.recognises(other))


def begin(run: Run, opened: OpenStream, everything: bool = False) -> Batch:
    """Start the read. Rows are fetched as the batch's chunks are consumed."""
    config = opened.config
    reader = opened.reader
    start = opened.start
    stream = config.stream
    run.doing(f"reading {stream.source.label}")
    origin = reader.origin or Origin(stream.source.place)
    if config.window:
        start = Start(start.position, start.revision, start.load_id)
        extraction = reader.read_window(config.window)
    elif everything:
        start = Start(revision=start.revision, load_id=start.load_id)
        extraction = reader.read_all()
    else:
        if start.note:
            where = "the beginning" if start.at_beginning else start.position.watermark
            log.warning("%s: %s. Reading from %s.", stream.source.label, start.note, where)
        extraction = reader.read(start.position)
    run.doing(f"reading {stream.source.label} ({extraction.reading.range})")
    header = Header(
        new_id(),
        stream,
        reader.definition,
        start,
        extraction.schema,
        extraction.reading,
        idempotency_key=idempotency_key(run, stream),
        window=config.window,
        origin=origin,
        recognised=opened.recognised,
        dataset=reader.dataset or config.source.dataset(run.services),
        source_table=reader.source_table,
        is_moved=opened.is_moved,
    )
    return Batch(header, extraction.chunks, deleted=extraction.deleted)


def idempotency_key(run: Run, stream: Stream) -> str:
    return digest(stream.name, run.caller, length=32)


def log_hold(header: Header) -> None:
    position = header.reading.position
    if position.held and position.held_since:
        seconds = (header.reading.read_at - position.held_since).total_seconds()
        if header.reading.log:
            what = "the log's position is held"
        else:
            what = f"the watermark is held at {position.watermark}"
        log.warning(
            "%s: %s, for %.0f s so far: %s. The rows that were read are loaded all the same.",
            header.stream.source.label,
            what,
            seconds,
            position.held,
        )


def extract(run: Run, config: StreamConfig, everything: bool = False) -> Staged:
    return with_retries(run, config.stream.name, lambda: _extract(run, config, everything))


def consumer_of(run: Run, config: StreamConfig) -> LogConsumer:
    """The consumer of a stream that shares its slot with no other."""
    assert config.target
    consumer = LogConsumer(run, config.source, config.default_slot, [config.target])
    consumer.add(config.stream.name, config.source)
    return consumer


@contextmanager
def _to_be_staged(run: Run, config: StreamConfig, everything: bool) -> Iterator[OpenStream]:
    if everything or not config.slot_key:
        with opened(run, config) as stream:
            config.drop_old_slots(run, stream.status)
            yield stream
        return
    if config.target is None:
        raise ConfigError("LOG_BASED needs a target, to apply deletes and store the position. Give the extract one.")
    consumer = consumer_of(run, config)
    name = config.stream.name
    try:
        with shared_connections(run), consumer.opened(), opened(run, config) as stream:
            config.drop_old_slots(run, stream.status)
            consumer.positions[name] = stream.start.position.log
            consumer.get_ready()
            with consumer.snapshot():
                consumer.pin(name)
                consumer.read()
                yield replace(stream, start=consumer.attach(name, stream.reader, stream.start))
    except Exception:
        consumer.acknowledge()
        raise


def _extract(run: Run, config: StreamConfig, everything: bool) -> Staged:
    began = time.monotonic()
    stream = config.stream
    staging = Staging(run)
    with _to_be_staged(run, config, everything) as stream_in:
        batch = begin(run, stream_in, everything)
        folder = staging.new_folder()
        without_target.check_mask_key(batch.header, stream_in.checkpoint)
        deliveries = None
        if not (config.target or everything):
            deliveries = without_target.deliveries(run, batch.header, stream_in.checkpoint)
        with prefetched(batch.chunks) as chunks:
            if deliveries:
                chunks = (chunk.filter(~deliveries.classify(chunk)[0]) for chunk in chunks)
            parts = staging.write(folder, chunks)
    header = replace(batch.header, source=config.source.declaration())
    manifest = Manifest(header, parts, delivered=deliveries.record() if deliveries else None)
    if batch.deleted:
        deleted = staging.write(folder, batch.deleted.chunks, "deleted")
        manifest = replace(manifest, deleted_keys=batch.deleted.schema, deleted=deleted)
    staged = staging.publish(folder, manifest)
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
    log_held_columns(stream.source.label, header.reading.rules)
    staging.sweep()
    return staged
