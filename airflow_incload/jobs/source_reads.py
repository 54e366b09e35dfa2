"""Supplies the loader from a unit's sources: inspects them, takes their snapshot and reads their change logs.

Tables that foreign keys join, or that follow one change log, are read from one snapshot. If one of a log's tables
fails, the others are loaded without it, unless the target would then show only a part of a source transaction.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from airflow_incload.core.batch import Header
from airflow_incload.core.destination import Commit, Destination
from airflow_incload.core.errors import IncloadError, PermanentError, TransientError
from airflow_incload.core.run import Run, log
from airflow_incload.jobs.extract import OpenStream
from airflow_incload.jobs.groups import Group
from airflow_incload.jobs.inspection import inspect
from airflow_incload.jobs.loader import CommitPart, Supply
from airflow_incload.jobs.table_load import TableLoad, consumers_of
from airflow_incload.jobs.unit_state import Member, UnitState


class SourceReads(Supply):
    """Reads what is new in the sources of one unit.

    :param loads: All the tables of the job, of which ``groups`` pick some.
    :param inspected: The unit's streams, if they were opened along with other units'. A retry opens them again.
    """

    def __init__(
        self, run: Run, loads: Sequence[TableLoad], groups: Sequence[Group], inspected: Sequence[OpenStream] = ()
    ) -> None:
        consumers = consumers_of(run, [loads[index] for group in groups for index in group.members])
        super().__init__(UnitState(run, loads, groups, consumers))
        self._inspected = inspected
        self._is_retry = False

    def open(self, stack: ExitStack, snapshots: ExitStack) -> dict[Member, CommitPart]:
        """Open as many of the pending tables as one snapshot can serve."""
        for consumer in self.unit.consumers:
            stack.enter_context(consumer.opened())
        streams = self._without_skipped(self._inspect(stack))
        if not streams:
            return {}
        if not self.unit.consumers and all(stream.idle for stream in streams.values()):
            for table, stream in streams.items():
                assert stream.idle
                self.unit.note_commit(table, stream.start, stream.idle)
            return {}
        tables = self._next_tables()
        self.unit.suspects = tables
        streams = self._take_snapshot({table: streams[table] for table in tables}, snapshots)
        return {table: self._part(table, stream) for table, stream in streams.items()}

    def _inspect(self, stack: ExitStack) -> dict[Member, OpenStream]:
        tables = self.unit.pending
        inspected = self._inspected
        is_retry = self._is_retry
        self._is_retry = True
        self._inspected = ()
        for table in tables:
            with self.unit.turn_of(table):
                if table.group.refusal:
                    raise table.group.refusal
                if table.consumer:
                    table.load = table.load.with_log_defaults()
                elif is_retry:  # the last try most likely timed out on another load's lock
                    with table.load.target.open(self.run) as session:
                        session.wait_for_turn()
        if not inspected:
            loads = [table.load for table in tables]
            inspected = inspect(self.run, [loads], stack, lambda place: self.unit.turn_of(tables[place]))
        streams = dict(zip(tables, inspected, strict=True))
        for table, stream in streams.items():
            if table.consumer:
                table.consumer.positions[table.name] = stream.start.position.log
        return streams

    def _without_skipped(self, streams: dict[Member, OpenStream]) -> dict[Member, OpenStream]:
        """Leave out the tables whose first load goes on in ranges, and those that have ``sits_out`` set."""
        for table, stream in streams.items():
            if skipped := table.load.result_if_skipped(stream):
                self.unit.note_commit(table, stream.start, skipped)
        return {table: stream for table, stream in streams.items() if table.is_pending}

    def _next_tables(self) -> list[Member]:
        """The tables for the next snapshot.

        A new table's first load waits until the other tables' changes are in, and two loads into one table take turns.
        """

        def is_new(members: list[Member]) -> bool:
            return all(table.consumer.is_new(table.name) for table in members if table.consumer)

        groups = [members for members in self.unit.groups.values() if members[0].is_pending]
        if any(position for consumer in self.unit.consumers for position in consumer.positions.values()):
            groups = [members for members in groups if not is_new(members)] or groups
        first_into: dict[str, list[Member]] = {}
        for members in groups:
            first_into.setdefault(members[0].load.target.identity().place, members)
        return [table for members in first_into.values() for table in members]

    @property
    def _shares_snapshot(self) -> bool:
        """Whether the tables are read from a shared snapshot. A table loaded alone takes its own as it reads."""
        return bool(self.unit.consumers) or any(group.keys for group in self.unit.groups)

    def _take_snapshot(self, streams: dict[Member, OpenStream], snapshots: ExitStack) -> dict[Member, OpenStream]:
        """Take one snapshot of each source, and read the change logs up to it. Returns the streams to load from it."""
        if not self._shares_snapshot:
            return streams
        in_use = {table.consumer for table in streams}
        consumers = [consumer for consumer in self.unit.consumers if consumer in in_use]
        for consumer in consumers:
            consumer.get_ready()
        for table, stream in streams.items():
            if table.consumer is None:
                with self.unit.turn_of(table):
                    stream.reader.wait_for_writers()
        for consumer in consumers:
            snapshots.enter_context(consumer.snapshot())
            for table in streams:
                if table.consumer is consumer:
                    with self.unit.turn_of(table):
                        consumer.pin(table.name)
            consumer.read()
        self._hold_back(list(streams))
        attached = {}
        for table in self.unit.size.limit([table for table in streams if table.is_pending]):
            snapshots.enter_context(streams[table].reader.snapshot())
            attached[table] = self._attached(table, streams[table])
        return attached

    def _hold_back(self, tables: Sequence[Member]) -> None:
        """Fail the tables that the source changed in one transaction with a table that has failed."""
        failed = self.unit.failed
        for culprit in failed:  # the list grows, as each table that waits may hold back others
            if culprit.consumer is None:
                continue
            names = culprit.consumer.changed_with(culprit.name)
            changed = {table.group for table in tables if table.is_pending and table.name in names}
            if not changed or culprit.consumer.leave_behind(culprit.name):
                continue
            waiting = [table for table in tables if table.group in changed]
            label = culprit.load.name or culprit.load.config.stream.source.label
            kind = PermanentError if isinstance(culprit.error, PermanentError) else TransientError
            why = f"It waits for {label}, which has failed: the source changed both in one transaction."
            self.unit.fail(waiting, kind(why))
            failed += waiting

    def _attached(self, table: Member, stream: OpenStream) -> OpenStream:
        """Give the stream its changes from the log, if any.

        A stream that was idle before the snapshot may have new rows now, so ``idle`` is cleared or checked again.
        """
        stream = replace(stream, idle=None)
        if table.consumer is None:
            return stream
        stream = replace(stream, start=table.consumer.attach(table.name, stream.reader, stream.start))
        if stream.session and stream.session.moves_positions:
            return table.load.queue_idle_check(stream.session, stream)()
        return stream

    def _part(self, table: Member, stream: OpenStream) -> CommitPart:
        inspected = stream if self._shares_snapshot else None
        return CommitPart(partial(self._plan, table, stream), stream.session, inspected)

    def _plan(self, table: Member, stream: OpenStream, commit: Commit, session: Destination) -> Header:
        batch = table.load.begin(self.run, stream, is_joined=bool(table.group.keys))
        commit.plan(session, batch, table.load.options, stream.reader)
        return batch.header

    def acknowledge(self) -> None:
        """Let each source discard the log that has been loaded, and report the failed tables that hold it back."""
        failed = self.unit.failed
        for consumer in self.unit.consumers:
            holds = consumer.acknowledge([table.name for table in failed])
            for table in failed:
                if table.name not in holds:
                    continue
                log.warning("%s has failed. %s", table.load.config.stream.source.label, holds[table.name])
                if isinstance(table.error, IncloadError):
                    gap = "\n" if "\n" in str(table.error) else " "  # its last line may be a statement to run
                    table.error = type(table.error)(f"{table.error}{gap}{holds[table.name]}")
