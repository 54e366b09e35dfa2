"""Detects a table that was emptied or restored without its ledger, by looking for a few rows of each load."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import sqlalchemy as sa

from airflow_incload.core.facts import Loss, Sentinel
from airflow_incload.core.ownership import STREAM
from airflow_incload.core.schema import Column, ColumnType, Kind, Schema, TableName
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.watermark import earlier
from airflow_incload.engines import statements
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Query, Sql, Table, bind
from airflow_incload.write.compare import owned_or_unclaimed

FIRST_SENTINELS = 3
"""How many sentinels a stream with keys starts with.

They identify a source that has moved, so one delete must not remove them all.
"""


def usable(columns: Sequence[Column]) -> list[Column]:
    """The columns whose values survive a round trip through Python unchanged."""
    return [column for column in columns if not (column.type.kind is Kind.JSON or _has_nanoseconds(column.type))]


def _has_nanoseconds(type_: ColumnType) -> bool:
    return type_.kind in (Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ) and (type_.scale or 0) > 6


def _was_converted(loaded: ColumnType | None, column: Column, value: object) -> bool:
    """Whether the column can no longer be compared with a value that it had."""
    stored = column.type
    if loaded is None or value is None or loaded.kind is stored.kind or stored.inferred:
        return False
    if stored.kind is Kind.TEXT:
        return stored.engine != "sqlite" and not isinstance(value, str)
    if stored.kind is Kind.UUID and isinstance(value, str) and len(value) != 36:
        return True
    return not (stored.accepts(loaded) or loaded.inferred)


def _as_written(sentinel: Sentinel) -> Sentinel:
    """The sentinel with an exact match on its cursor.

    A higher cursor shows that the row exists, but does not rule out a restore, since a backup may have the row with a
    cursor in the future.
    """
    return replace(sentinel, key=sentinel.key | sentinel.at_least, at_least={})


def _needed_sentinels(sentinels: Sequence[Sentinel]) -> list[Sentinel]:
    """The sentinels that rule out a loss if all of them are found."""
    enough: list[Sentinel] = []
    for sentinel in sentinels:
        if sentinel.conclusive:
            return [*enough, _as_written(sentinel)]
        enough.append(sentinel)
    return enough


@dataclass(frozen=True)
class SentinelCheck:
    db: Database
    name: TableName
    schema: Schema | None

    @cached_property
    def table(self) -> Table:
        return statements.table(self.name, self.schema.names if self.schema else ())

    def is_empty(self) -> bool:
        return self.schema is None or not self.db.sql.exists(self.table)

    def check(self, state: StreamState) -> tuple[StreamState, Loss | None]:
        """Return the state without its missing sentinels, and the loss if any. It usually takes one lookup by key."""
        if not state.mode.stores_rows:
            return state, None
        if self.schema is None:
            loss = Loss() if state.schema.columns else None
            return replace(state, sentinels=()), loss
        gone: list[Sentinel] = []
        doubtful: list[Sentinel] = []
        for sentinel in state.sentinels:
            if sentinel.conclusive and self._is_there(state, _as_written(sentinel)):
                break
            if not self._is_there(state, sentinel):
                gone.append(sentinel)
        else:  # the table may have been restored to before all of them
            doubtful += state.sentinels[-1:]
        if not gone:
            return state, None
        left = tuple(sentinel for sentinel in state.sentinels if sentinel not in gone)
        resume = reduce(earlier, (sentinel.resume for sentinel in reversed(gone + doubtful)))
        return replace(state, sentinels=left), Loss(resume)

    def _is_there(self, state: StreamState, sentinel: Sentinel) -> bool:
        return self.count(state, sentinel, sentinel.copies) >= sentinel.copies

    def rewound(self, state: StreamState) -> StreamState:
        """Rewind another stream's state, if it has lost rows, so that its next run reads them again."""
        state, loss = self.check(state)
        return replace(state, position=state.position.after(loss), delivered=None) if loss else state

    def queue_is_empty(self) -> Answer[bool]:
        if self.schema is None:
            return Answer.of(True)
        return self.db.sql.queue_read(sa.select(Sql("1")).select_from(self.table).limit(1)).then(lambda rows: not rows)

    def queue_is_intact(self, state: StreamState) -> Answer[bool]:
        """True if one query shows that nothing is lost. Otherwise call ``check``."""
        if not state.mode.stores_rows:
            return Answer.of(True)
        if self.schema is None:
            return Answer.of(not state.schema.columns)
        needed = _needed_sentinels(state.sentinels)
        if not needed:
            return Answer.of(True)
        counts = []
        for sentinel in needed:
            counting = self._counting(state, sentinel, sentinel.copies)
            if counting is None:
                return Answer.of(False)
            counts.append(counting.scalar_subquery())

        def has_all(rows: list[Any]) -> bool:
            return all(count >= sentinel.copies for count, sentinel in zip(rows[0], needed, strict=True))

        return self.db.sql.queue_read(sa.select(*counts)).then(has_all)

    def count(self, state: StreamState, sentinel: Sentinel, most: int | None = None) -> int:
        counting = self._counting(state, sentinel, most)
        return 0 if counting is None else int(self.db.sql.scalar(counting))

    def _counting(self, state: StreamState, sentinel: Sentinel, most: int | None) -> Query | None:
        """A query that counts the sentinel's rows.

        None if the table lacks one of the sentinel's columns, or has given it another kind of type.
        """
        assert self.schema
        conditions = self._of(state)
        for name, value in {**sentinel.key, **sentinel.at_least}.items():
            column = self.schema.find(name)
            if column is None or _was_converted(state.schema.columns.get(name), column, value):
                return None
            stored = self.table.c[column.name]
            type_ = column.type
            order = self.db.dialect.ordered
            matches = stored.is_(None) if value is None else stored == bind(value)
            if name in sentinel.at_least:
                matches |= order(stored, type_, type_.kind) >= order(bind(value), type_, type_.kind)
            conditions.append(matches)
        found = sa.select(Sql("1").label("one")).select_from(self.table).where(*conditions).limit(most)
        return statements.count(found.subquery("found"))

    def _of(self, state: StreamState) -> list[Expr]:
        """The conditions for the rows that can be the stream's sentinels.

        An append counts only its own rows, since another source may add equal ones. In a keyed mode, a row that another
        source has taken over is not lost.
        """
        return [owned_or_unclaimed(self.table, state.sharing.owner)] if state.appends and state.sharing.owner else []

    def renewed(self, state: StreamState) -> StreamState:
        """After a deliberate delete, replace the deleted sentinels with the highest rows that are left."""
        state, loss = self.check(state)
        if state.sentinels and not loss:
            return state
        top = [replace(each, conclusive=False) for each in self._top(state)]
        if not top:
            return state
        stand_in = replace(top[0], resume=loss.resume if loss and state.sentinels else None)
        keys = [each.key for each in state.sentinels]
        spares = [sentinel for sentinel in top[1:] if sentinel.key not in keys]
        wanted = max(0, FIRST_SENTINELS - 1 - len(keys))
        return replace(state, sentinels=(stand_in, *state.sentinels, *spares[:wanted]))

    def _top(self, state: StreamState) -> list[Sentinel]:
        if self.schema is None:
            return []
        saved = state.schema
        owner = state.sharing.owner
        names = [name for name in dict.fromkeys([*saved.keys, saved.cursor]) if name]
        columns = usable([column for column in map(self.schema.find, names) if column])
        is_own = [self.table.c[STREAM] == bind(owner)] if owner and STREAM in self.table.c else []
        if not columns:
            return [Sentinel()] if self.db.sql.exists(self.table, *is_own) else []
        query = sa.select(*(self.table.c[column.name] for column in columns)).where(*is_own)
        queries = [query]
        if (cursor := self.schema.find(saved.cursor or "")) and saved.cursor_kind:
            queries.insert(0, self.db.dialect.top(query, self.table.c[cursor.name], cursor.type, saved.cursor_kind))
        count = FIRST_SENTINELS if saved.keys else 1
        for query in queries:
            if rows := self.db.bulk.records(query.limit(count), columns):
                return [self.sentinel(state, row) for row in rows]
        return []

    def sentinel(self, state: StreamState, row: dict[str, object]) -> Sentinel:
        """Make a sentinel from a stored row's keys and cursor."""
        is_keyed = bool(state.schema.keys) and not state.appends
        key = {name: value for name, value in row.items() if name in state.schema.keys or not is_keyed}
        at_least = {name: value for name, value in row.items() if name not in key and value is not None}
        sentinel = Sentinel(key, at_least)
        if key and not state.schema.keys:  # other rows may have the same cursor
            return replace(sentinel, copies=self.count(state, sentinel))
        return sentinel


class SentinelLookup(NamedTuple):
    """A search for one sentinel. It needs no description of the table, so one query can hold those of many tables."""

    hits: Sql
    """The query's text after SELECT, which counts the matching rows."""
    expected: int


def lookups(name: TableName, state: StreamState) -> list[SentinelLookup]:
    """The lookups for a stream's sentinels.

    If each finds what it expects, the table has lost none of the stream's rows. Otherwise call ``check``.
    """
    table = statements.table(name)
    if not state.sentinels:  # this only finds out that the table exists
        return [SentinelLookup(Sql("count(*) AS hits FROM ", table, " WHERE 1 = 0"), 0)]
    return [_lookup(table, sentinel, bool(state.schema.keys)) for sentinel in _needed_sentinels(state.sentinels)]


def _lookup(table: Table, sentinel: Sentinel, has_keys: bool) -> SentinelLookup:
    values = {**sentinel.key, **sentinel.at_least}
    matching: list[Any] = ["FROM ", table, " WHERE 1 = 1"]
    for column, value in values.items():
        matching += [" AND ", statements.column(column)]
        matching += [" IS NULL"] if value is None else [" = ", bind(value)]
    if (has_keys and values) or sentinel.copies > 1:  # DuckDB takes twice as long over an EXISTS
        return SentinelLookup(Sql("count(*) AS hits ", *matching), sentinel.copies)
    return SentinelLookup(Sql("CASE WHEN EXISTS (SELECT 1 ", *matching, ") THEN 1 ELSE 0 END AS hits"), 1)
