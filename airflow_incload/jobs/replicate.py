"""Loads many tables on one connection to each database. One table's failure does not stop the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import groupby

from airflow_incload.core.errors import IncloadError
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import Run
from airflow_incload.core.schema import TableName
from airflow_incload.core.watermark import Identity
from airflow_incload.engines.sharing import shared_connections
from airflow_incload.jobs.extract import OpenStream
from airflow_incload.jobs.failures import record_failures
from airflow_incload.jobs.groups import Group, groups_of, units_of
from airflow_incload.jobs.load import load_source
from airflow_incload.jobs.load_log import load_by_log
from airflow_incload.jobs.load_related import cache_catalogs, load_related, open_together
from airflow_incload.jobs.retries import result_or_error
from airflow_incload.jobs.table_load import TableLoad
from airflow_incload.sources.sql.source import SqlSource
from airflow_incload.targets.sql.target import SqlTarget

_AT_ONCE = 200
"""How many groups are opened at once. They share one read of the catalog, and one wait for open transactions."""


def load_tables(run: Run, loads: Sequence[TableLoad]) -> Iterator[tuple[TableLoad, LoadResult | Exception]]:
    """Yield each table's result, or its error, as soon as it is known."""
    with shared_connections(run):
        make_schemas(run, loads)
        units = units_of(groups_of(run, [load.target for load in loads]), [load.config.slot_key for load in loads])
        for is_logged, some in groupby(units, lambda unit: unit.is_logged):
            if is_logged:
                yield from (each for unit in some for each in load_by_log(run, loads, unit.groups))
            else:
                yield from _load_groups(run, loads, [group for unit in some for group in unit.groups])


def _load_groups(
    run: Run, loads: Sequence[TableLoad], groups: Sequence[Group]
) -> Iterator[tuple[TableLoad, LoadResult | Exception]]:
    with shared_connections(run) as shared, ExitStack() as opened:
        ready: dict[int, OpenStream | None] = {}
        closings = shared.closings
        for number, group in enumerate(groups):
            if group.members[0] not in ready or closings != shared.closings:
                opened.close()
                ready = _get_ready(run, loads, groups[number : number + _AT_ONCE], opened)
                closings = shared.closings
            members = [loads[index] for index in group.members]
            streams = [ready.get(index) for index in group.members]
            results = result_or_error(run, lambda: _load(run, group, members, streams))  # noqa: B023
            for index, member in reversed(list(enumerate(members))):  # children first, so that retention can delete
                yield member, results if isinstance(results, Exception) else results[index]


def _load(run: Run, group: Group, members: list[TableLoad], ready: list[OpenStream | None]) -> list[LoadResult]:
    if group.refusal:
        record_failures(run, [(load.target, load.config.stream, group.refusal) for load in members])
        raise group.refusal
    if group.keys:
        return load_related(run, members, group.keys, ready)
    [load] = members
    with load.as_caller(run):
        return [load_source(run, load.config, load.options, load.transform, ready[0])]


def make_schemas(run: Run, loads: Sequence[TableLoad]) -> None:
    targets = [load.target for load in loads if isinstance(load.target, SqlTarget)]
    wanted = {
        (target.address, schema): target
        for target in targets
        for schema in filter(None, [TableName.parse(target.table, target.schema).schema, target.ledger_schema])
    }
    for (_, schema), target in wanted.items():
        # Another task may have just created it. If it cannot be created, each table's load reports that.
        with suppress(IncloadError), target.connect(run, writable=True) as db:
            if not (survey := db.survey([schema])).has_schema(schema):
                survey.create_schema(schema)
                db.sql.commit()
        run.check()


def _get_ready(
    run: Run, loads: Sequence[TableLoad], groups: Sequence[Group], opened: ExitStack
) -> dict[int, OpenStream | None]:
    """Open as many of the groups' streams as possible. The rest are opened by their own loads, which report errors."""
    groups = _independent(loads, groups)
    while groups:
        ready: dict[int, OpenStream | None] = {}
        done = 0
        try:
            with run.giving_way(), ExitStack() as catalogs:  # a locked table waits later, in its own load
                cache_catalogs(run, [loads[index] for group in groups for index in group.members], catalogs)
                for group in groups:
                    ready |= _opened(run, loads, group, opened)
                    done += 1
            return ready
        except Exception:
            run.check()
            opened.close()
            groups = groups[:done] if done < len(groups) else ()
    return {}


def _independent(loads: Sequence[TableLoad], groups: Sequence[Group]) -> Sequence[Group]:
    """The groups before the first that reads or writes a table which an earlier one writes.

    That group must be opened after the earlier load has committed, in order to see its rows.
    """
    written: set[tuple[str, str]] = set()
    for number, group in enumerate(groups):
        members = [loads[index] for index in group.members]
        sources = [load.config.source.identity() for load in members]
        databases = {database for database, _ in written} if any(each.is_query for each in sources) else set()
        targets = {_table(load.target.identity()) for load in members}
        if written & {*targets, *map(_table, sources)} or any(each.database in databases for each in sources):
            return groups[:number]
        written |= targets
    return groups


def _table(identity: Identity) -> tuple[str, str]:
    """The database and the table's name. The schema is left out, since the search path may supply it."""
    return identity.database, identity.place.removeprefix(f"{identity.database}/").rpartition(".")[2].lower()


def _opened(run: Run, loads: Sequence[TableLoad], group: Group, stack: ExitStack) -> dict[int, OpenStream | None]:
    if not all(isinstance(loads[index].config.source, SqlSource) for index in group.members):
        return dict.fromkeys(group.members)
    return dict(zip(group.members, open_together(run, [loads[index] for index in group.members], stack), strict=True))
