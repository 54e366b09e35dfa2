"""The first step of a load, for many tables at once: opens their streams, and finds those with nothing new."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from airflow_incload.core.ports import Connector, Turn
from airflow_incload.core.run import Run
from airflow_incload.jobs.extract import OpenStream
from airflow_incload.jobs.table_load import TableLoad


def inspect(run: Run, units: Sequence[Sequence[TableLoad]], stack: ExitStack, turn_of: Turn) -> list[OpenStream]:
    """Open the streams of all the units' tables, on ``stack``. Those of a unit with anything new get ready to read."""
    loads = [load for unit in units for load in unit]
    streams: list[OpenStream] = []
    with ExitStack() as catalogs:
        _cache_catalogs(run, loads, catalogs)
        for unit in units:
            first = len(streams)
            for place, load in enumerate(unit, first):
                with turn_of(place):
                    streams.append(_opened(run, load, stack, keeps_target=len(loads) == 1))
            is_idle = all(stream.idle for stream in streams[first:])
            for place, load in enumerate(unit, first):
                if not (is_idle or load.config.slot_key):
                    with turn_of(place):
                        load.get_ready(streams[place])
    return streams


def _cache_catalogs(run: Run, loads: Sequence[TableLoad], stack: ExitStack) -> None:
    """Read each database's catalog once, for all of these tables."""
    by_connection = defaultdict[Hashable, list[Connector]](list)
    for end in (end for load in loads for end in (load.target, load.config.source)):
        if end.connection_key:
            by_connection[end.connection_key].append(end)
    for first, *others in by_connection.values():
        stack.enter_context(first.inspecting(run, others))


def _opened(run: Run, load: TableLoad, stack: ExitStack, keeps_target: bool) -> OpenStream:
    """Of many targets, only those that share a connection stay open, since each lake table runs its own engine."""
    if keeps_target or load.target.connection_key:
        session = stack.enter_context(load.target.open(run))
        return stack.enter_context(load.opened(run, session))
    with load.target.open(run) as session:
        return replace(stack.enter_context(load.opened(run, session)), session=None)
