"""The first step of a load, for many tables at once: opens their streams, and finds those with nothing new.

Each query is queued for all the tables before any result is read, so it costs one round trip to each database.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

from airflow_incload.core.destination import Destination, Turn
from airflow_incload.core.ports import Connector, Deferred
from airflow_incload.core.run import Run
from airflow_incload.core.start import Checkpoint
from airflow_incload.jobs import checkpoints
from airflow_incload.jobs.extract import OpenStream, Stored
from airflow_incload.jobs.table_load import TableLoad

T = TypeVar("T")


def inspect(run: Run, units: Sequence[Sequence[TableLoad]], stack: ExitStack, turn_of: Turn) -> list[OpenStream]:
    """Open the streams of all the units' tables, on ``stack``.

    If any table of a unit has something new, all of that unit's streams are also prepared for reading.
    """
    return _Inspection(run, units, stack, turn_of).streams()


class _Inspection:
    """Inspects the tables of several units. A table's ``place`` is its index in ``loads``."""

    def __init__(self, run: Run, units: Sequence[Sequence[TableLoad]], stack: ExitStack, turn_of: Turn) -> None:
        self.run = run
        self.stack = stack
        self.turn_of = turn_of
        self.loads = [load for unit in units for load in unit]
        self._unit_of = [number for number, unit in enumerate(units) for _ in unit]
        self._sessions: dict[int, Destination] = {}
        self._stored: dict[int, Stored] = {}

    def streams(self) -> list[OpenStream]:
        places = range(len(self.loads))
        with ExitStack() as catalogs:
            self._cache_catalogs(catalogs)
            self._read_ledgers()
            streams = self._for_all(places, self._queue_idle_check)
            busy_units = {self._unit_of[place] for place in places if not streams[place].idle}
            busy = [place for place in places if self._unit_of[place] in busy_units]
            self._for_all(busy, lambda place: self.loads[place].queue_look_ahead(streams[place]))
        return streams

    def _for_all(self, places: Sequence[int], queue: Callable[[int], Deferred[T]]) -> list[T]:
        """Queue a step for each of these tables, and then finish it for each."""
        queued = self._for_each(places, queue)
        by_place = dict(zip(places, queued, strict=True))
        return self._for_each(places, lambda place: by_place[place]())

    def _for_each(self, places: Iterable[int], work: Callable[[int], T]) -> list[T]:
        results = []
        for place in places:
            with self.turn_of(place):
                results.append(work(place))
        return results

    def _cache_catalogs(self, stack: ExitStack) -> None:
        """Read each database's catalog once, for all of these tables."""
        by_connection = defaultdict[Hashable, list[Connector]](list)
        for load in self.loads:
            for connector in (load.target, load.config.source):
                if connector.connection_key:
                    by_connection[connector.connection_key].append(connector)
        for first, *others in by_connection.values():
            stack.enter_context(first.inspecting(self.run, others))

    def _read_ledgers(self) -> None:
        """Open the targets that share a connection, and read what is stored about their streams.

        Each schema has a ledger of its own, and one that cannot be read must fail only its own tables.
        """
        by_ledger = defaultdict[Hashable, list[int]](list)
        for place, load in enumerate(self.loads):
            if load.target.connection_key:
                by_ledger[load.target.connection_key, load.target.schema_key].append(place)
        for places in by_ledger.values():
            sessions = self._for_each(places, self._open_target)
            streams = [self.loads[place].config.stream for place in places]
            variables = self._for_each(places, self._read_variable)
            statuses = sessions[0].statuses(list(zip(sessions, streams, strict=True)))
            for place, session, checkpoint in zip(places, sessions, variables, strict=True):
                with self.turn_of(place):
                    self._sessions[place] = session
                    self._stored[place] = Stored(checkpoint, next(statuses))

    def _read_variable(self, place: int) -> Checkpoint | None:
        return checkpoints.read(self.run, self.loads[place].config.stream)

    def _open_target(self, place: int) -> Destination:
        return self.stack.enter_context(self.loads[place].target.open(self.run))

    def _queue_idle_check(self, place: int) -> Deferred[OpenStream]:
        """Open the stream, and queue the check for whether it has anything to load.

        Each lake table runs an engine of its own, so such a target stays open only if it is the only table.
        """
        load = self.loads[place]
        session = self._sessions.get(place)
        if session is None and len(self.loads) == 1:
            session = self._open_target(place)
        with ExitStack() as briefly:
            asked = session or briefly.enter_context(load.target.open(self.run))
            stream = self.stack.enter_context(load.opened(self.run, asked, self._stored.get(place)))
            stream = replace(stream, session=session)
            if load.config.slot_key:  # its log is read later
                return lambda: stream
            return load.queue_idle_check(asked, stream)
