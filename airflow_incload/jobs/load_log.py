"""Loads the tables that follow one change log, from one read and one snapshot. SQL targets get one commit.

If a table fails, the others are loaded without it, unless the target would then show only part of a source transaction.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import cast

from airflow_incload.core.batch import Header
from airflow_incload.core.errors import IncloadError, LockTimeoutError, PermanentError, TransientError
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import Run, log
from airflow_incload.core.watermark import Start
from airflow_incload.engines.sharing import shared_connections
from airflow_incload.engines.statements import Table
from airflow_incload.jobs.extract import OpenStream
from airflow_incload.jobs.failures import record_failures
from airflow_incload.jobs.feed import Feed
from airflow_incload.jobs.groups import Group
from airflow_incload.jobs.load_related import added_up, cache_catalogs, turn_of
from airflow_incload.jobs.retries import result_or_error, with_retries
from airflow_incload.jobs.table_load import TableLoad, finish
from airflow_incload.sources.sql.source import SqlSource
from airflow_incload.targets.sql.session import SqlSession
from airflow_incload.targets.sql.target import SqlTarget
from airflow_incload.write.load import plan_load
from airflow_incload.write.plan import Plan, StageResult
from airflow_incload.write.related import RelatedLoads, lock_together


def load_by_log(
    run: Run, loads: Sequence[TableLoad], groups: Sequence[Group]
) -> list[tuple[TableLoad, LoadResult | Exception]]:
    """Load the groups' tables. The results list children before parents, the order in which retention can delete."""
    with shared_connections(run):
        outcomes = _LogLoad(run, loads, groups).outcomes()
    return [(loads[index], outcomes[index]) for group in groups for index in reversed(group.members)]


class _LogLoad:
    """Tables are identified by their index in ``loads``. Those of one group commit or fail together."""

    def __init__(self, run: Run, loads: Sequence[TableLoad], groups: Sequence[Group]) -> None:
        self.run, self.began, self.pending = run, time.monotonic(), list(groups)
        self.groups = {index: group for group in groups for index in group.members}
        self.loads = {index: loads[index] for index in self.groups}
        self.feeds = _feeds(run, self.loads)
        self.results: dict[int, LoadResult] = {}
        self.errors: dict[int, Exception] = {}
        self._committed: list[tuple[int, Header | Start, LoadResult]] = []
        self._suspects: Sequence[Group] = ()

    def _name(self, index: int) -> str:
        return self.loads[index].config.stream.name

    def outcomes(self) -> dict[int, LoadResult | Exception]:
        try:
            while self.pending:
                subject = self._name(self.pending[0].members[0])
                error = result_or_error(self.run, partial(with_retries, self.run, subject, self._attempt))
                self._finish()
                if error:
                    self._fail(self._suspects, error)
        finally:
            failed = list(map(self._name, self.errors))
            holds = {name: how for feed in {*self.feeds.values()} for name, how in feed.release(failed).items()}
        for index, error in self.errors.items():
            if how := holds.get(self._name(index)):
                label = self.loads[index].config.stream.source.label
                log.warning("%s holds the log back, %s.", label, how)
                if isinstance(error, IncloadError):
                    self.errors[index] = type(error)(f"{error} Until it loads, it holds the log back, {how}.")
        if failures := [
            (self.loads[index].target, self.loads[index].config.stream, why) for index, why in self.errors.items()
        ]:
            record_failures(self.run, failures)
        return {**self.results, **self.errors}

    def _finish(self) -> None:
        committed, self._committed = self._committed, []
        for index, read, result in committed:
            result = added_up(self.results[index], result) if index in self.results else result
            with self.loads[index].as_caller(self.run):
                result = replace(result, seconds=time.monotonic() - self.began)
                try:
                    self.results[index] = finish(self.run, read, result)
                except Exception as error:  # writing its Variable failed
                    self.errors[index] = error

    def _fail(self, groups: Sequence[Group], error: Exception, ask: bool = True) -> None:
        for group in (group for group in groups if group in self.pending):
            self.pending.remove(group)
            for index in group.members:
                self.errors[index] = error
                if ask and (feed := self.feeds.get(index)) and self._name(index) not in feed.positions:
                    feed.read_position(self.loads[index].target, self.loads[index].config.stream)

    @contextmanager
    def _turn_of(self, index: int) -> Iterator[None]:
        """Work on one table. An error raised inside fails only that table's group."""
        group, suspects = self.groups[index], self._suspects
        self._suspects = [group]
        with turn_of(self.run, self.loads[index], [self.loads[member] for member in group.members]):
            yield
        self._suspects = suspects

    def _attempt(self) -> None:
        self._suspects = list(self.pending)
        with shared_connections(self.run), ExitStack() as stack:
            for feed in {*self.feeds.values()}:
                stack.enter_context(feed.opened())
            sessions, streams = self._open(stack)
            self._suspects = groups = self._next_groups()
            indexes = [index for group in groups for index in group.members]
            feeds = {index: self.feeds[index] for index in indexes if index in self.feeds}
            for feed in {*feeds.values()}:
                feed.get_ready()
            for index in (index for index in indexes if index not in self.feeds):
                with self._turn_of(index):
                    self.loads[index].get_ready(streams[index])
                    streams[index].reader.wait_for_writers()
            snapshots = stack.enter_context(ExitStack())
            self._read_logs(snapshots, feeds)
            self._hold_back(groups)
            streams = {index: streams[index] for index in indexes if index not in self.errors}
            for index, stream in streams.items():
                snapshots.enter_context(stream.reader.snapshot())
                streams[index] = self._attached(index, stream, sessions.get(index))
            if streams and streams.keys() <= sessions.keys():
                self._commit_together(sessions, streams, snapshots)
            else:
                self._commit_each(streams)

    def _read_logs(self, snapshots: ExitStack, feeds: Mapping[int, Feed]) -> None:
        for feed in {*feeds.values()}:
            snapshots.enter_context(feed.snapshot())
            for index in (index for index in feeds if feeds[index] is feed):
                with self._turn_of(index):
                    feed.pin(self._name(index))
            feed.read()

    def _open(self, stack: ExitStack) -> tuple[dict[int, SqlSession], dict[int, OpenStream]]:
        """Open the pending streams. Only SQL targets stay open, since each lake table runs an engine of its own."""
        sessions: dict[int, SqlSession] = {}
        streams: dict[int, OpenStream] = {}
        indexes = [index for group in self.pending for index in group.members]
        with ExitStack() as catalogs:
            cache_catalogs(self.run, [self.loads[index] for index in indexes], catalogs)
            for index in indexes:
                with self._turn_of(index), ExitStack() as briefly:
                    if refusal := self.groups[index].refusal:
                        raise refusal
                    if index in self.feeds:
                        self.loads[index] = replace(
                            self.loads[index], options=self.loads[index].options.following_a_log()
                        )
                    load = self.loads[index]
                    if isinstance(load.target, SqlTarget):
                        sessions[index] = stack.enter_context(load.target.open(self.run))
                    session = sessions.get(index) or briefly.enter_context(load.target.open(self.run))
                    streams[index] = stack.enter_context(load.opened(self.run, session))
                if feed := self.feeds.get(index):
                    feed.positions[self._name(index)] = streams[index].start.position.log
        return sessions, streams

    def _next_groups(self) -> list[Group]:
        """The groups for the next commit.

        A new table's first load waits until the other tables' changes are in, and two loads into one table take turns.
        """

        def is_new(group: Group) -> bool:
            return all(self.feeds[index].is_new(self._name(index)) for index in group.members if index in self.feeds)

        has_begun = any(position for feed in self.feeds.values() for position in feed.positions.values())
        groups = [group for group in self.pending if not (has_begun and is_new(group))] or self.pending
        targets = {self.loads[group.members[0]].target.identity().place: group for group in reversed(groups)}
        return [group for group in groups if targets[self.loads[group.members[0]].target.identity().place] is group]

    def _hold_back(self, groups: Sequence[Group]) -> None:
        """Fail the tables that the source changed in one transaction with a table that has failed."""
        failed = list(self.errors)
        for culprit in (index for index in failed if index in self.feeds):
            names, error = self.feeds[culprit].changed_with(self._name(culprit)), self.errors[culprit]
            waiting = [group for group in groups if group in self.pending and names & {*map(self._name, group.members)}]
            label = self.loads[culprit].name or self.loads[culprit].config.stream.source.label
            kind = PermanentError if isinstance(error, PermanentError) else TransientError
            why = f"It waits for {label}, which has failed: the source changed both in one transaction."
            self._fail(waiting, kind(why), ask=False)
            failed += [index for group in waiting for index in group.members]

    def _attached(self, index: int, stream: OpenStream, session: SqlSession | None) -> OpenStream:
        """Attach the stream to its feed. A stream that was idle before the snapshot may have changes in it."""
        if (feed := self.feeds.get(index)) is None:
            return replace(stream, idle=None)
        stream = replace(stream, start=feed.attach(self._name(index), stream.reader, stream.start))
        return self.loads[index].checked_for_idle(session, stream) if session else stream

    def _note_commit(self, index: int, read: Header | Start, result: LoadResult, is_done: bool = True) -> None:
        self._committed.append((index, read, result))
        if feed := self.feeds.get(index):
            feed.positions[self._name(index)] = result.state.position.log
        if is_done and self.groups[index] in self.pending:
            self.pending.remove(self.groups[index])

    def _commit_each(self, streams: Mapping[int, OpenStream]) -> None:
        for index, stream in streams.items():
            with self._turn_of(index), (load := self.loads[index]).target.open(self.run) as session:
                batch = load.begin(self.run, stream)
                self._note_commit(index, batch.header, session.load(batch, load.options, stream.reader))

    def _commit_together(
        self, sessions: Mapping[int, SqlSession], streams: Mapping[int, OpenStream], snapshots: ExitStack
    ) -> None:
        tables = {index: sessions[index].table for index in streams}
        for index, stream in streams.items():
            if not stream.idle:
                with self._turn_of(index):  # a type that cannot be made fails its own table alone
                    tables[index].create_enums(stream.reader.columns)
        lock_together([*tables.values()], [None] * len(tables))
        idle: dict[int, LoadResult] = {}
        for index, stream in streams.items():
            ledger, name = tables[index].ledger, self._name(index)
            if ((state := ledger.states().get(name)) and state.revision) != stream.start.revision:
                raise LockTimeoutError(f"Another run has loaded {tables[index].name.name} since this one began.")
            if stream.idle and state:  # advance its position, or the source would keep the log for it
                position = replace(state.position, log=self.feeds[index].changes[name].position)
                moved = replace(state, position=position, read_at=self.feeds[index].log.db.sql.now())
                idle[index] = replace(stream.idle, state=ledger.save(moved, state))
        busy, headers, results, postponed = [index for index in streams if index not in idle], [], [], 0
        if busy:
            keys = [key for group in {self.groups[index] for index in busy} for key in group.keys]
            related, plans = RelatedLoads([tables[index] for index in busy], keys), []
            for index in busy:
                with self._turn_of(index):
                    load, stream = self.loads[index], streams[index]
                    headers.append((batch := load.begin(self.run, stream)).header)
                    plans.append(plan_load(tables[index], batch, load.options, stream.reader))
            for (ctx, _), plan in zip(plans, _closing_snapshots(snapshots, [plan for _, plan in plans]), strict=True):
                related.add(ctx, plan)
            results, postponed = related.commit(lambda number: self._turn_of(busy[number])), related.postponed
        else:
            next(iter(tables.values())).ledger.db.sql.commit()
        for index, header, result in zip(busy, headers, results, strict=True):
            self._note_commit(index, header, replace(result, target=sessions[index].dataset), is_done=not postponed)
        for index, result in idle.items():
            self._note_commit(index, streams[index].start, result, is_done=not postponed)


def _feeds(run: Run, loads: Mapping[int, TableLoad]) -> dict[int, Feed]:
    """The feed of each table that follows a change log, by the table's index."""
    logged = {index: load for index, load in loads.items() if load.config.slot_key}
    counts, feeds = Counter(load.config.slot_key for load in logged.values()), dict[Hashable, Feed]()
    for load in logged.values():
        config, source = load.config, cast("SqlSource", load.config.source)
        if (key := config.slot_key) not in feeds:
            has_all_tables = config.logs is None or config.logs.tables[key] == counts[key]
            targets = [each.target for each in logged.values() if each.config.slot_key == key]
            if config.logs and not has_all_tables:
                targets += config.logs.targets
            feeds[key] = Feed(run, source, config.default_slot, targets, has_all_tables)
        feeds[key].add(config.stream.name, source, load.options.mode.reads_everything)
    return {index: feeds[load.config.slot_key] for index, load in logged.items()}


def _closing_snapshots(snapshots: ExitStack, plans: list[Plan]) -> list[Plan]:
    """Close the snapshots now or, if first loads have still to stream from them, after the last of those."""
    last = max((number for number, plan in enumerate(plans) if plan.direct), default=None)
    if last is None or (direct := plans[last].direct) is None:
        snapshots.close()
        return plans

    def stream(table: Table) -> StageResult:
        result = direct(table)
        snapshots.close()
        return result

    return [*plans[:last], replace(plans[last], direct=stream), *plans[last + 1 :]]
