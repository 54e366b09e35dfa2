"""The steps of one table's load that are the same whether it commits alone or with other tables."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from airflow_incload.core.audit import gives_up_sweep, why_no_sweep
from airflow_incload.core.batch import Batch, Header
from airflow_incload.core.destination import Destination, Target
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.core.ports import Deferred
from airflow_incload.core.results import Counts, LoadResult
from airflow_incload.core.run import Run, log
from airflow_incload.core.start import Start
from airflow_incload.core.stream_state import StreamState
from airflow_incload.jobs import checkpoints
from airflow_incload.jobs.extract import OpenStream, Stored, StreamConfig, begin, log_hold, opened
from airflow_incload.jobs.log_consumer import LogConsumer
from airflow_incload.jobs.new_columns import log_held_columns


@dataclass(frozen=True)
class TableLoad:
    """What a job is asked to do for one table."""

    config: StreamConfig
    options: LoadOptions
    transform: Callable[[Any], Any] | None = None
    name: str = ""
    task_id: str | None = None
    """Where one task loads many tables, the task id recorded for this one. It is the same in every run."""
    sits_out: bool = False
    """Whether to skip it while the other tables of its change log are loaded again."""

    @property
    def target(self) -> Target:
        assert self.config.target
        return self.config.target

    @property
    def can_sweep(self) -> bool:
        """Whether it can be copied in ranges: its mode mirrors the source, and it has no transform or own SQL."""
        return why_no_sweep(self.options, self.transform is not None) is None

    def with_log_defaults(self) -> TableLoad:
        """The load, with the defaults for a change log if it follows one."""
        return replace(self, options=self.options.following_a_log()) if self.config.slot_key else self

    @contextmanager
    def as_caller(self, run: Run) -> Iterator[None]:
        """Make the run work under this table's stream name and task id, for the length of the block."""
        run.subject = self.config.stream.name
        run.caller = replace(run.task, task_id=self.task_id, map_index=-1) if self.task_id else run.task
        try:
            yield
        finally:
            run.caller = run.task

    @contextmanager
    def opened(self, run: Run, session: Destination, stored: Stored | None = None) -> Iterator[OpenStream]:
        # After a transform, the target's column types say nothing about the source's.
        untyped: dict[str, Any] = {"text_columns": frozenset(), "loaded": {}} if self.transform else {}
        with opened(run, self.config, session, stored, self.can_sweep, mode=self.options.mode, **untyped) as stream:
            self.config.drop_old_slots(run, stream.status)
            state = stream.status.state if stream.status else None
            if state and self._gives_up_sweep(run, state):
                note = "a sweep is unfinished, and this load cannot go on with it"
                start = replace(stream.start, position=stream.start.position.read_again(), note=note)
                stream = replace(stream, start=start)
            yield stream

    def _gives_up_sweep(self, run: Run, state: StreamState) -> bool:
        """Whether to abandon an unfinished sweep and read the table again.

        That happens if the load's options rule out a sweep, or if its rows may need unique values that the rest of the
        sweep would free.
        """
        if gives_up_sweep(state, self.options, self.transform is not None):
            return True
        return state.sweep is not None and not run.try_to_split()

    def result_if_skipped(self, stream: OpenStream) -> LoadResult | None:
        """The result for a table that is not to be read, as while its first load goes on in ranges."""
        state = stream.status.state if stream.status else None
        if not state or self.config.window:
            return None
        if not (self.sits_out or (state.first_load and self.can_sweep)):
            return None
        table = self.target.identity().place.rpartition("/")[2].rpartition(".")[2]
        return LoadResult(table, "all rows", Counts(), state, 0, None, before=state, source=stream.reader.dataset)

    def queue_idle_check(self, session: Destination, stream: OpenStream) -> Deferred[OpenStream]:
        """Queue the check for new rows. Its result is the stream, with ``idle`` set if there is nothing to load."""
        must_read = self.transform or self.config.window or stream.start.note or stream.recognised
        if must_read or stream.status is None:
            return lambda: stream
        idle_result = session.queue_idle_check(stream.status, self.options, stream.reader)

        def checked() -> OpenStream:
            idle = idle_result()
            if idle:
                idle = replace(idle, source=stream.reader.dataset)
            return replace(stream, idle=idle)

        return checked

    def queue_look_ahead(self, stream: OpenStream) -> Deferred[None]:
        if self.config.window or self.config.slot_key:
            return lambda: None
        return stream.reader.queue_look_ahead(None if self.options.mode.reads_everything else stream.start.position)

    def begin(self, run: Run, stream: OpenStream, is_joined: bool = False) -> Batch:
        """Start the read, and apply any transform.

        :param is_joined: Foreign keys join the table to others, so it must change in one commit with them.
        """
        batch = begin(run, stream, self.options.mode.reads_everything)
        if self.transform is None:
            return replace(batch, may_take_several_commits=not is_joined)
        from airflow_incload.jobs.transform import transformed

        return transformed(run, batch, self.transform)


def consumers_of(run: Run, loads: Sequence[TableLoad]) -> dict[Hashable, LogConsumer]:
    """A consumer for each slot that these tables are read through, by its key."""
    by_slot = defaultdict[Hashable, list[TableLoad]](list)
    for load in loads:
        if load.config.slot_key:
            by_slot[load.config.slot_key].append(load)
    consumers = {}
    for key, logged in by_slot.items():
        config = logged[0].config
        has_all_tables = config.logs is None or config.logs.tables[key] == len(logged)
        targets = [load.target for load in logged]
        if config.logs and not has_all_tables:
            targets += config.logs.targets
        consumers[key] = LogConsumer(run, config.source, config.default_slot, targets, has_all_tables)
        for load in logged:
            consumers[key].add(load.config.stream.name, load.config.source, load.options.mode.reads_everything)
    return consumers


def publish_result(run: Run, read: Header | Start, result: LoadResult) -> LoadResult:
    """Log the result and update the Variable. ``read`` is the batch's header, or the start if nothing was read."""
    header = read if isinstance(read, Header) else None
    start = read.start if isinstance(read, Header) else read
    if header:
        result = replace(result, source=header.dataset)
    log_result(result)
    log_held_columns(result.table, result.state.rules)
    if header:
        log_hold(header)
    checkpoints.publish(run, start, result)
    return result


def log_result(result: LoadResult) -> None:
    for table_result in (result, *result.children):
        log.info("%s", table_result)
        for note in table_result.notes:
            log.info("%s: %s", table_result.table, note)
