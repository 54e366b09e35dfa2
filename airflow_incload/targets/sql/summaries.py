"""The status of many streams, read with a few queries per ledger. Nothing here writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import cast

import sqlalchemy as sa

from airflow_incload.core import stored
from airflow_incload.core.destination import Target, TargetSession
from airflow_incload.core.errors import NoDatabaseError, PermanentError
from airflow_incload.core.run import Run
from airflow_incload.core.schema import TableName
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.summary import Record, Summary
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Query, Sql, Table, bind
from airflow_incload.ledger.ledger import Ledger
from airflow_incload.ledger.tables import EVENTS, LOADS, REJECTS, STREAMS
from airflow_incload.targets.sql.browse import records
from airflow_incload.targets.sql.session import SqlSession
from airflow_incload.write.sentinels import SentinelCheck, SentinelLookup, lookups

_LOOKUPS_PER_QUERY = 100
_MOST_NAMES = 200
"""With more names than this, reading every stream's rows is quicker than sending the list."""
_states: dict[str, tuple[str, StreamState]] = {}
"""By stream name, the text that was last read and its state. Between two requests, few of them change."""


def summary_of(run: Run, target: Target, stream: str) -> Summary:
    with suppress(NoDatabaseError), target.open(run, writable=False) as session:
        return summaries_in(session, {stream: target}).get(stream, Summary())
    return Summary()


def summaries_in(session: TargetSession, targets: Mapping[str, Target]) -> dict[str, Summary]:
    """Summaries by stream name, for streams that load the session's table."""
    opened = cast("SqlSession", session)
    return LedgerReader(opened.ledger, targets, lambda _: opened).summaries()


class LedgerReader:
    """Reads summaries from one ledger. ``session_of`` costs a query per table, so it is called only when needed."""

    def __init__(
        self, ledger: Ledger, targets: Mapping[str, Target], session_of: Callable[[Target], SqlSession]
    ) -> None:
        self.ledger = ledger
        self.targets = targets
        self.session_of = session_of
        self.found = {name: Summary() for name in targets}
        self.tables: dict[str, str] = {}
        """Each stream's table, as the ledger names it."""

    def summaries(self) -> dict[str, Summary]:
        self._add_states()
        if self.tables:
            self._add_last_loads()
        self._add_reject_counts()
        self._add_events()
        self.found = {name: each for name, each in self.found.items() if self._belongs_to(self.targets[name], each)}
        self._check_tables()
        return self.found

    def _add_states(self) -> None:
        streams = self.ledger.table(STREAMS)
        query = sa.select(streams).where(streams.c.stream.in_(list(self.targets)))
        for row in records(self.ledger, STREAMS, query):
            self.tables[row["stream"]] = row["target_table"]
            self.found[row["stream"]].state = _parsed(row["stream"], row["state"])

    def _add_last_loads(self) -> None:
        streams = self.ledger.table(STREAMS)
        loads = self.ledger.table(LOADS)
        newest = sa.select(sa.func.max(loads.c.finished_at)).where(loads.c.stream == streams.c.stream).scalar_subquery()
        last = sa.select(streams.c.stream, newest.label("finished_at")).where(_among(streams.c.stream, self.targets))
        for row in records(self.ledger, LOADS, _matching(loads, last)):
            if row["stream"] in self.found:
                is_correction = "corrected_by" in row["detail"]
                self.found[row["stream"]].load = self._last_run(row) if is_correction else row

    def _add_reject_counts(self) -> None:
        if not self.ledger.has(REJECTS):
            return
        rejects = self.ledger.table(REJECTS)
        counts = sa.select(rejects.c.stream, sa.func.count()).where(_among(rejects.c.stream, self.targets))
        for name, count in self.ledger.db.sql.rows(counts.group_by(rejects.c.stream)):
            if name in self.found:
                self.found[name].rejects = count

    def _last_run(self, correction: Record) -> Record | None:
        """The stream's last load by a run. Manual corrections are skipped, since they say nothing about its runs."""
        loads = self.ledger.table(LOADS)
        is_run = loads.c.detail.not_like(bind('%"corrected_by": "%'))
        query = sa.select(loads).where(loads.c.stream == correction["stream"], is_run)
        return next(iter(records(self.ledger, LOADS, query.order_by(loads.c.finished_at.desc()).limit(1))), None)

    def _add_events(self) -> None:
        events = self.ledger.table(EVENTS)

        def latest(by: Expr, *conditions: Expr) -> list[Record]:
            query = sa.select(by, events.c.kind, sa.func.max(events.c.finished_at).label("finished_at"))
            return records(self.ledger, EVENTS, _matching(events, query.where(*conditions).group_by(by, events.c.kind)))

        for row in latest(events.c.stream, _among(events.c.stream, self.targets)):
            # Another table may have a stream of this name.
            is_of_its_table = self.tables.get(row["stream"], row["target_table"]) == row["target_table"]
            if row["stream"] in self.found and is_of_its_table:
                self.found[row["stream"]].events[row["kind"]] = row
        by_table: dict[str, dict[str, Record]] = {table: {} for table in self.tables.values()}
        for row in latest(events.c.target_table, events.c.stream.is_(None), _among(events.c.target_table, by_table)):
            if row["target_table"] in by_table:
                by_table[row["target_table"]][row["kind"]] = row
        for name, table in self.tables.items():
            self.found[name].events |= by_table[table]

    def _belongs_to(self, target: Target, summary: Summary) -> bool:
        """Whether the summary is of this target. Another table's stream may have the same name."""
        if summary.state:
            return bool(summary.state.stream.target and summary.state.stream.target.place == target.identity().place)
        failure = summary.events.get("failure")
        return bool(failure and failure["target_table"] == self.session_of(target).ledger.target_table)

    def _check_tables(self) -> None:
        states = {}
        for name, summary in self.found.items():
            if summary.state and summary.state.mode.stores_rows:
                states[name] = summary.state
        for name in self._suspects(states):
            session = self.session_of(self.targets[name])
            summary = self.found[name]
            schema = session.db.catalog.describe(session.name)
            _, loss = SentinelCheck(session.db, session.name, schema).check(states[name])
            summary.has_lost_rows = loss is not None
            summary.has_table = schema is not None

    def _suspects(self, states: Mapping[str, StreamState]) -> set[str]:
        """The streams whose tables a few shared queries cannot show to be intact."""
        if self.ledger.db.can.charges_for_reads:
            return set(states)
        streams_by_table = Counter(self.tables.values())
        suspects = set()
        wanted: list[tuple[str, SentinelLookup]] = []
        for name, state in states.items():
            table = self.tables[name]
            if streams_by_table[table] == 1 and "." not in table:
                wanted += [(name, lookup) for lookup in lookups(TableName(table, self.ledger.schema), state)]
            else:
                suspects.add(name)
        for start in range(0, len(wanted), _LOOKUPS_PER_QUERY):
            suspects |= _not_found(self.ledger.db, wanted[start : start + _LOOKUPS_PER_QUERY])
        return suspects


def _among(column: Expr, names: Collection[str]) -> Expr:
    """A condition that the column is one of the names. With many names, it also matches other rows."""
    return column.in_(list(names)) if len(names) <= _MOST_NAMES else column.is_not(None)


def _parsed(stream: str, text: str) -> StreamState:
    known = _states.get(stream)
    if known is None or known[0] != text:
        known = (text, stored.parse(StreamState, text))
        _states[stream] = known
    return known[1]


def _not_found(db: Database, wanted: Sequence[tuple[str, SentinelLookup]]) -> set[str]:
    """The streams for which a lookup finds too few rows, or fails."""
    parts: list[Sql] = []
    for place, (_, lookup) in enumerate(wanted):
        parts.append(Sql(" UNION ALL " if parts else "", f"SELECT {place} AS place, ", lookup.hits))
    try:
        hits = dict(db.sql.rows(Sql(*parts)))
    except PermanentError:  # a table or a column is gone
        db.sql.rollback()
        if len(wanted) == 1:
            return {name for name, _ in wanted}
        half = len(wanted) // 2
        return _not_found(db, wanted[:half]) | _not_found(db, wanted[half:])
    return {name for place, (name, lookup) in enumerate(wanted) if hits[place] < lookup.expected}


def _matching(table: Table, wanted: Query) -> Query:
    these = wanted.subquery("wanted")
    return sa.select(table).join(these, sa.and_(*(table.c[name] == value for name, value in these.c.items())))
