"""Loads the tables that follow one change log: from one read and one snapshot, and into SQL tables in one commit.

If a table fails, the others are loaded without it, unless that would show a part of one of the source's transactions.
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
from airflow_incload.jobs.attempts import outcome_of, patiently
from airflow_incload.jobs.extract import OpenStream
from airflow_incload.jobs.failures import record_failures
from airflow_incload.jobs.feed import Feed
from airflow_incload.jobs.groups import Group
from airflow_incload.jobs.load_related import added_up, remember, turn_of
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
    """Of the groups' members, in the order in which retention can delete."""
    with shared_connections(run):
        outcomes = _Job(run, loads, groups).outcomes()
    return [(loads[place], outcomes[place]) for group in groups for place in reversed(group.members)]


class _Job:
    """Tables go by their places among the loads. Those of a group commit or fail together."""

    def __init__(self, run: Run, loads: Sequence[TableLoad], groups: Sequence[Group]) -> None:
        self.run, self.began, self.pending = run, time.monotonic(), list(groups)
        self.groups = {place: group for group in groups for place in group.members}
        self.loads = {place: loads[place] for place in self.groups}
        self.feeds = _feeds(run, self.loads)
        self.results: dict[int, LoadResult] = {}
        self.errors: dict[int, Exception] = {}
        self._committed: list[tuple[int, Header | Start, LoadResult]] = []
        self._blamed: Sequence[Group] = ()

    def _name(self, place: int) -> str:
        return self.loads[place].config.stream.name

    def outcomes(self) -> dict[int, LoadResult | Exception]:
        try:
            while self.pending:
                subject = self._name(self.pending[0].members[0])
                error = outcome_of(self.run, partial(patiently, self.run, subject, self._attempt))
                self._finish()
                if error:
                    self._fail(self._blamed, error)
        finally:
            failed = list(map(self._name, self.errors))
            holds = {name: how for feed in {*self.feeds.values()} for name, how in feed.settle(failed).items()}
        for place, error in self.errors.items():
            if how := holds.get(self._name(place)):
                label = self.loads[place].config.stream.source.label
                log.warning("%s holds the log back, %s.", label, how)
                if isinstance(error, IncloadError):
                    self.errors[place] = type(error)(f"{error} Until it loads, it holds the log back, {how}.")
        if failures := [(self.loads[at].target, self.loads[at].config.stream, why) for at, why in self.errors.items()]:
            record_failures(self.run, failures)
        return {**self.results, **self.errors}

    def _finish(self) -> None:
        committed, self._committed = self._committed, []
        for place, read, result in committed:
            result = added_up(self.results[place], result) if place in self.results else result
            with self.loads[place].as_caller(self.run):
                result = replace(result, seconds=time.monotonic() - self.began)
                try:
                    self.results[place] = finish(self.run, read, result)
                except Exception as error:  # its Variable
                    self.errors[place] = error

    def _fail(self, groups: Sequence[Group], error: Exception, ask: bool = True) -> None:
        for group in (group for group in groups if group in self.pending):
            self.pending.remove(group)
            for place in group.members:
                self.errors[place] = error
                if ask and (feed := self.feeds.get(place)) and self._name(place) not in feed.positions:
                    feed.ask_ledger(self.loads[place].target, self.loads[place].config.stream)

    @contextmanager
    def _turn_of(self, place: int) -> Iterator[None]:
        """An error within it is that table's."""
        group, blamed = self.groups[place], self._blamed
        self._blamed = [group]
        with turn_of(self.run, self.loads[place], [self.loads[member] for member in group.members]):
            yield
        self._blamed = blamed

    def _attempt(self) -> None:
        self._blamed = list(self.pending)
        with shared_connections(self.run), ExitStack() as stack:
            for feed in {*self.feeds.values()}:
                stack.enter_context(feed.opened())
            sessions, streams = self._open(stack)
            self._blamed = groups = self._next_groups()
            places = [place for group in groups for place in group.members]
            feeds = {self.feeds[place] for place in places if place in self.feeds}
            for feed in feeds:
                feed.get_ready()
            for place in (place for place in places if place not in self.feeds):
                with self._turn_of(place):
                    self.loads[place].get_ready(streams[place])
                    streams[place].reader.wait_for_writers()
            snapshots = stack.enter_context(ExitStack())
            for feed in feeds:
                snapshots.enter_context(feed.snapshot())
            self._hold_back(groups)
            streams = {place: streams[place] for place in places if place not in self.errors}
            for place, stream in streams.items():
                snapshots.enter_context(stream.reader.snapshot())
                streams[place] = self._handed_over(place, stream, sessions.get(place))
            if streams and streams.keys() <= sessions.keys():
                self._commit_together(sessions, streams, snapshots)
            else:
                self._commit_each(streams)

    def _open(self, stack: ExitStack) -> tuple[dict[int, SqlSession], dict[int, OpenStream]]:
        """Only SQL targets stay open, since each of the others has an engine to itself."""
        sessions: dict[int, SqlSession] = {}
        streams: dict[int, OpenStream] = {}
        places = [place for group in self.pending for place in group.members]
        with ExitStack() as remembered:
            remember(self.run, [self.loads[place] for place in places], remembered)
            for place in places:
                with self._turn_of(place), ExitStack() as briefly:
                    if refusal := self.groups[place].refusal:
                        raise refusal
                    if place in self.feeds:
                        self.loads[place] = replace(
                            self.loads[place], options=self.loads[place].options.following_a_log()
                        )
                    load = self.loads[place]
                    if isinstance(load.target, SqlTarget):
                        sessions[place] = stack.enter_context(load.target.open(self.run))
                    session = sessions.get(place) or briefly.enter_context(load.target.open(self.run))
                    streams[place] = stack.enter_context(load.opened(self.run, session))
                if feed := self.feeds.get(place):
                    feed.positions[self._name(place)] = streams[place].start.position.log
        return sessions, streams

    def _next_groups(self) -> list[Group]:
        """A new table's first load comes after the others' changes, and two loads of one table take turns."""

        def is_new(group: Group) -> bool:
            return all(self.feeds[at].is_new(self._name(at)) for at in group.members if at in self.feeds)

        has_begun = any(position for feed in self.feeds.values() for position in feed.positions.values())
        groups = [group for group in self.pending if not (has_begun and is_new(group))] or self.pending
        targets = {self.loads[group.members[0]].target.identity().place: group for group in reversed(groups)}
        return [group for group in groups if targets[self.loads[group.members[0]].target.identity().place] is group]

    def _hold_back(self, groups: Sequence[Group]) -> None:
        """The tables that a transaction has changed along with a failed one wait for it."""
        failed = list(self.errors)
        for culprit in (place for place in failed if place in self.feeds):
            names, error = self.feeds[culprit].changed_with(self._name(culprit)), self.errors[culprit]
            waiting = [group for group in groups if group in self.pending and names & {*map(self._name, group.members)}]
            label = self.loads[culprit].name or self.loads[culprit].config.stream.source.label
            kind = PermanentError if isinstance(error, PermanentError) else TransientError
            why = f"It waits for {label}, which has failed: the source changed both in one transaction."
            self._fail(waiting, kind(why), ask=False)
            failed += [place for group in waiting for place in group.members]

    def _handed_over(self, place: int, stream: OpenStream, session: SqlSession | None) -> OpenStream:
        """What was found idle before the snapshot may not be so in it."""
        if (feed := self.feeds.get(place)) is None:
            return replace(stream, idle=None)
        stream = replace(stream, start=feed.hand_over(self._name(place), stream.reader, stream.start))
        return self.loads[place].unless_idle(session, stream) if session else stream

    def _note(self, place: int, read: Header | Start, result: LoadResult, is_done: bool = True) -> None:
        self._committed.append((place, read, result))
        if feed := self.feeds.get(place):
            feed.positions[self._name(place)] = result.state.position.log
        if is_done and self.groups[place] in self.pending:
            self.pending.remove(self.groups[place])

    def _commit_each(self, streams: Mapping[int, OpenStream]) -> None:
        for place, stream in streams.items():
            with self._turn_of(place), (load := self.loads[place]).target.open(self.run) as session:
                batch = load.begin(self.run, stream)
                self._note(place, batch.header, session.load(batch, load.options, stream.reader))

    def _commit_together(
        self, sessions: Mapping[int, SqlSession], streams: Mapping[int, OpenStream], snapshots: ExitStack
    ) -> None:
        tables = {place: sessions[place].table for place in streams}
        lock_together([*tables.values()], [None if each.idle else each.reader.columns for each in streams.values()])
        idle: dict[int, LoadResult] = {}
        for place, stream in streams.items():
            ledger, name = tables[place].ledger, self._name(place)
            if ((state := ledger.states().get(name)) and state.revision) != stream.start.revision:
                raise LockTimeoutError(f"Another run has loaded {tables[place].name.name} since this one began.")
            if stream.idle and state:  # it moves on all the same, or the source would keep its log for it
                position = replace(state.position, log=self.feeds[place].changes[name].position)
                moved = replace(state, position=position, read_at=self.feeds[place].log.db.sql.now())
                idle[place] = replace(stream.idle, state=ledger.save(moved, state))
        busy, headers, results, postponed = [place for place in streams if place not in idle], [], [], 0
        if busy:
            keys = [key for group in {self.groups[place] for place in busy} for key in group.keys]
            related, plans = RelatedLoads([tables[place] for place in busy], keys), []
            for place in busy:
                with self._turn_of(place):
                    load, stream = self.loads[place], streams[place]
                    headers.append((batch := load.begin(self.run, stream)).header)
                    plans.append(plan_load(tables[place], batch, load.options, stream.reader))
            for (ctx, _), plan in zip(plans, _ending(snapshots, [plan for _, plan in plans]), strict=True):
                related.add(ctx, plan)
            results, postponed = related.commit(lambda number: self._turn_of(busy[number])), related.postponed
        else:
            next(iter(tables.values())).ledger.db.sql.commit()
        for place, header, result in zip(busy, headers, results, strict=True):
            self._note(place, header, replace(result, target=sessions[place].dataset), is_done=not postponed)
        for place, result in idle.items():
            self._note(place, streams[place].start, result, is_done=not postponed)


def _feeds(run: Run, loads: Mapping[int, TableLoad]) -> dict[int, Feed]:
    """For each table that follows a log."""
    logged = {place: load for place, load in loads.items() if load.config.slot_key}
    counts, feeds = Counter(load.config.slot_key for load in logged.values()), dict[Hashable, Feed]()
    for load in logged.values():
        config, source = load.config, cast("SqlSource", load.config.source)
        if (key := config.slot_key) not in feeds:
            is_whole = config.logs is None or config.logs.tables[key] == counts[key]
            feeds[key] = Feed(run, source, config.default_slot, is_whole)
        feeds[key].add(config.stream.name, source, load.options.mode.reads_everything)
    return {place: feeds[load.config.slot_key] for place, load in logged.items()}


def _ending(snapshots: ExitStack, plans: list[Plan]) -> list[Plan]:
    """End the snapshots now or, where first loads are yet to stream from them, after the last of those."""
    last = max((number for number, plan in enumerate(plans) if plan.direct), default=None)
    if last is None or (direct := plans[last].direct) is None:
        snapshots.close()
        return plans

    def stream(table: Table) -> StageResult:
        result = direct(table)
        snapshots.close()
        return result

    return [*plans[:last], replace(plans[last], direct=stream), *plans[last + 1 :]]
