"""Detects a table that was emptied or restored without its ledger, by looking for a few rows of each load."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.facts import Loss, Sentinel
from airflow_incload.core.ownership import STREAM
from airflow_incload.core.schema import Column, Kind, Schema, TableName
from airflow_incload.core.watermark import StreamState, earlier
from airflow_incload.engines import statements
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Sql, Table, bind
from airflow_incload.write.compare import owned_or_unclaimed


def usable(columns: Sequence[Column]) -> list[Column]:
    """The columns whose values survive a round trip through Python unchanged."""
    finer = (Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ)
    return [
        c for c in columns if c.type.kind is not Kind.JSON and not (c.type.kind in finer and (c.type.scale or 0) > 6)
    ]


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
        if not state.stores_rows:
            return state, None
        if self.schema is None:
            return replace(state, sentinels=()), Loss() if state.columns else None
        gone: list[Sentinel] = []
        doubtful: list[Sentinel] = []
        for sentinel in state.sentinels:
            # A higher cursor shows that the row is there, but a backup may have it too: dated in the future.
            as_written = replace(sentinel, key=sentinel.key | sentinel.at_least, at_least={})
            if sentinel.conclusive and self._is_there(state, as_written):
                break
            if not self._is_there(state, sentinel):
                gone.append(sentinel)
        else:  # the table may have been restored to before all of them
            doubtful += state.sentinels[-1:]
        if not gone:
            return state, None
        left = tuple(sentinel for sentinel in state.sentinels if sentinel not in gone)
        return replace(state, sentinels=left), Loss(
            reduce(earlier, (each.resume for each in reversed(gone + doubtful)))
        )

    def _is_there(self, state: StreamState, sentinel: Sentinel) -> bool:
        return self.count(state, sentinel, sentinel.copies) >= sentinel.copies

    def rewound(self, state: StreamState) -> StreamState:
        """Rewind another stream's state, if it has lost rows, so that its next run reads them again."""
        state, loss = self.check(state)
        return replace(state, position=state.position.after(loss), delivered=None) if loss else state

    def count(self, state: StreamState, sentinel: Sentinel, most: int | None = None) -> int:
        assert self.schema
        conditions = self._of(state)
        for name, value in {**sentinel.key, **sentinel.at_least}.items():
            if (column := self.schema.find(name)) is None:
                return 0
            stored, type_, order = self.table.c[column.name], column.type, self.db.dialect.ordered
            matches = stored.is_(None) if value is None else stored == bind(value)
            if name in sentinel.at_least:
                matches |= order(stored, type_, type_.kind) >= order(bind(value), type_, type_.kind)
            conditions.append(matches)
        found = sa.select(Sql("1").label("one")).select_from(self.table).where(*conditions).limit(most)
        return int(self.db.sql.scalar(statements.count(found.subquery("found"))))

    def _of(self, state: StreamState) -> list[Expr]:
        """The conditions for the rows that can be the stream's sentinels.

        An append counts only its own rows, since another source may add equal ones. In a keyed mode, a row that another
        source has taken over is not lost.
        """
        return [owned_or_unclaimed(self.table, state.owner)] if state.appends and state.owner else []

    def renewed(self, state: StreamState) -> StreamState:
        """After a deliberate delete, replace the deleted sentinels with the highest row that is left."""
        state, loss = self.check(state)
        if (loss or not state.sentinels) and (top := self._top(state)):
            stand_in = replace(top, resume=loss.resume if loss and state.sentinels else None, conclusive=False)
            return replace(state, sentinels=(stand_in, *state.sentinels))
        return state

    def _top(self, state: StreamState) -> Sentinel | None:
        if self.schema is None:
            return None
        found = (self.schema.find(name) for name in dict.fromkeys([*state.keys, *filter(None, [state.cursor])]))
        columns = usable(list(filter(None, found)))
        is_own = [self.table.c[STREAM] == bind(state.owner)] if state.owner and STREAM in self.table.c else []
        if not columns:
            return Sentinel() if self.db.sql.exists(self.table, *is_own) else None
        query = sa.select(*(self.table.c[column.name] for column in columns)).where(*is_own)
        queries = [query.limit(1)]
        if (cursor := self.schema.find(state.cursor or "")) and state.cursor_kind:
            queries.insert(0, self.db.dialect.top(query, self.table.c[cursor.name], cursor.type, state.cursor_kind))
        row = next((row for each in queries for row in self.db.bulk.records(each, columns)), None)
        return None if row is None else self.sentinel(state, row)

    def sentinel(self, state: StreamState, row: dict[str, object]) -> Sentinel:
        """Make a sentinel from a stored row's keys and cursor."""
        is_keyed = bool(state.keys) and not state.appends
        key = {name: value for name, value in row.items() if name in state.keys or not is_keyed}
        found = Sentinel(key, {name: value for name, value in row.items() if name not in key and value is not None})
        return found if state.keys or not key else replace(found, copies=self.count(state, found))


def is_intact_expr(name: TableName, state: StreamState) -> Expr | None:
    """An expression that is 1 if the table exists and has lost none of the stream's rows. Otherwise call ``check``.

    It needs no description of the table, so one query can cover many tables.
    """
    enough = next((place for place, each in enumerate(state.sentinels, 1) if each.conclusive), None)
    found: list[Any] = ["CASE WHEN 1 = 1"]
    for sentinel in state.sentinels[:enough] or [Sentinel()]:  # without any, this only finds out that the table exists
        if sentinel.copies > 1:
            return None
        found += [" AND EXISTS (SELECT 1 FROM ", statements.table(name), " WHERE 1 = 1"]
        for column, value in {**sentinel.key, **sentinel.at_least}.items():
            found += [" AND ", statements.column(column), *([" IS NULL"] if value is None else [" = ", bind(value)])]
        found.append(")")
    return Sql(*found, f" THEN 1 ELSE {int(not state.sentinels)} END")
