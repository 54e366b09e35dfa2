"""Applies a plan. Its rows, the streams' states and the log entry commit together, or none of them does."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.batch import FILE
from airflow_incload.core.errors import PrivilegeError
from airflow_incload.core.modes import DELETED_AT, LOAD_NUMBER
from airflow_incload.core.ownership import STREAM
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import BIGINT, Column, Schema
from airflow_incload.core.watermark import StreamState
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Table, bind
from airflow_incload.ledger.edits import forget_edits, write_edits
from airflow_incload.ledger.partitions import Partitions
from airflow_incload.ledger.rejects import add_rejects
from airflow_incload.ledger.tables import NAME, RECEIPTS, REJECTS
from airflow_incload.write import verify
from airflow_incload.write.context import Context
from airflow_incload.write.plan import Plan
from airflow_incload.write.sentinels import SentinelCheck
from airflow_incload.write.state import has_moved, next_state, other_states, with_sentinels
from airflow_incload.write.swaps import parkings


def commit(ctx: Context, plan: Plan) -> LoadResult:
    """Rolls back instead when there is nothing to keep."""
    result = apply(ctx, plan)
    ctx.db.sql.rollback() if result.state is result.before else ctx.db.sql.commit()
    return result


def apply(ctx: Context, plan: Plan) -> LoadResult:
    """Write a plan in the open transaction, which may take the plans of other tables too."""
    load_id, before = new_id(), ctx.states.get(ctx.header.stream.name)
    writer = TableWriter(ctx, plan) if ctx.layout.pairs or plan.deletes else None
    if writer and ctx.options.mode.stores_rows:
        plan, computed = writer.write()
        state = next_state(ctx, plan, load_id, computed)
        if plan.counts.changed or (plan.counts.read and not state.sentinels):
            state = with_sentinels(ctx, plan, state, SentinelCheck(ctx.db, ctx.target.name, writer.schema))
    else:
        state = next_state(ctx, plan, load_id, ())
    others = other_states(ctx, plan, load_id)
    counts = plan.counts
    confirmed = min(plan.set_aside, counts.unchanged)  # the dedupe has counted these
    counts = counts.plus(read=-confirmed, unchanged=-confirmed)
    notes = (*filter(None, [ctx.header.start.note, ctx.conflict.note]), *plan.notes, *ctx.layout.changes)
    result = LoadResult(ctx.name, ctx.header.reading.range, counts, state, 0, load_id, notes, before)

    entries = (plan.staging.rejects.any, plan.edits, plan.dropped_edits, plan.partition, plan.lost_partitions)
    is_news = counts.changed or any(entries) or others or ctx.header.start.note or (writer and writer.altered)
    if before and not (is_news or has_moved(before, state, for_log=True)):
        quiet = replace(state, load_id=before.load_id)
        state = _save(ctx, quiet, before) if has_moved(before, quiet) else before
        return replace(result, state=state, load_id=None, seconds=time.monotonic() - ctx.began)
    state = _save(ctx, state, before)
    for other in others:
        ctx.ledger.save(other, ctx.states[other.stream.name])
    _write_lists(ctx, plan, load_id)
    result = replace(result, state=state, partition=plan.partition.name if plan.partition else None)
    result = replace(result, seconds=time.monotonic() - ctx.began)
    ctx.ledger.log(result, "repair" if ctx.header.repairs else ctx.options.mode.label, ctx.layout.changes)
    return result


def _save(ctx: Context, state: StreamState, before: StreamState | None) -> StreamState:
    ctx.ledger.ensure(state.delivered.pages if state.delivered else ())
    return ctx.ledger.save(state, before)


def _write_lists(ctx: Context, plan: Plan, load_id: str) -> None:
    ledger, stream, rejects = ctx.ledger, ctx.header.stream.name, plan.staging.rejects
    ledger.delete_each(REJECTS, [entry.id for entry in rejects.dropped])
    if rejects.adds:
        add_rejects(ledger, stream, load_id, rejects.added)
    write_edits(ledger, plan.edits)
    forget_edits(ledger, plan.dropped_edits)
    partitions = Partitions(ledger)
    for lost in plan.lost_partitions:
        partitions.shrink(lost, heir=ctx.partition)
    recounted = {entry.partition for entry in rejects.dropped if not plan.partition or entry.partition != ctx.partition}
    for partition in filter(None, [*map(partitions.find, filter(None, recounted)), plan.partition]):
        partitions.save(partition)
    if plan.idempotency_key and plan.counts.read:
        ledger.delete(RECEIPTS, receipt=plan.idempotency_key)
        ledger.insert(RECEIPTS, receipt=plan.idempotency_key, stream=stream)


def next_load_number(db: Database, table: Table | None) -> int:
    """Take it under the table's lock. Being a time in microseconds, it rises even if the table is made anew."""
    last = None if table is None else db.sql.scalar(sa.select(sa.func.max(table.c[LOAD_NUMBER])))
    return max(int(db.sql.now().timestamp() * 1e6), (last or 0) + 1)


class TableWriter:
    """Some engines commit on DDL, so all of it comes before the first row is written."""

    def __init__(self, ctx: Context, plan: Plan) -> None:
        self.ctx, self.plan, self.db, self.table = ctx, plan, ctx.db, ctx.table
        self.on_every_write: dict[Column, Any] = {}
        if ctx.is_shared:
            self.on_every_write[ctx.own_column(STREAM, NAME)] = ctx.ownership.owner
        if ctx.target.track_changes or ctx.has(LOAD_NUMBER):
            number = next_load_number(ctx.db, ctx.table if ctx.has(LOAD_NUMBER) else None)
            self.on_every_write[ctx.own_column(LOAD_NUMBER, BIGINT)] = number
        own = [*plan.constants, *filter(None, [plan.ended_at]), *self.on_every_write]
        self.added = [*ctx.layout.added, *(each for each in own if not (ctx.existing and ctx.existing.find(each.name)))]
        known = (*(ctx.existing.columns if ctx.existing else ()), *ctx.layout.columns, *own)
        self.schema = Schema(tuple({column.name: column for column in known}.values()))
        self.altered = ctx.options.mode.stores_rows and bool(ctx.existing is None or self.added)

    def write(self) -> tuple[Plan, list[str]]:
        """Returns the plan with what became known in writing it, and the columns that the table computes."""
        ctx, plan, catalog = self.ctx, self.plan, self.db.catalog
        parked = [] if plan.keeps_versions else parkings(ctx, plan.rows)
        if not self.db.can.transactional_ddl and (self.altered or plan.counts.changed or ctx.layout.widened):
            ctx.ledger.ensure(plan.staging.delivered.pages if plan.staging.delivered else (), maybe=bool(plan.direct))
        key_after = self.db.can.keys_after_load and ctx.existing is None
        self._alter() if ctx.existing else self._create(with_keys=not key_after)
        self._delete()
        for parking in parked:
            values = {self.table.c[name]: parking.rows.c[name] for name in parking.columns}
            same_row = ctx.compare.same_key(self.table, parking.rows)
            self._set(values, same_row, ctx.matches)
        self._update()
        self._insert()
        if plan.direct:
            plan = replace(plan, staging=plan.direct(self.table))
        if key_after:
            self._index(plan.key)
        if any(column == plan.ended_at or column.name == STREAM for column in self.added):
            catalog.analyse(self.table)
        if ctx.existing and plan.rows.inserts:
            for name in catalog.advance_sequences(self.table, ctx.layout.names):
                plan = plan.noting(f"the sequence behind {name} may lag its values: the role needs UPDATE on it")
        computed = [*ctx.layout.generated, *verify.computed_columns(ctx, plan, self.schema)]
        if news := [name for name in computed if name not in ctx.computed]:
            plan = plan.noting(
                f"the target computes {', '.join(news)} itself, so the source's values there are not kept"
            )
        return plan, computed

    def _create(self, with_keys: bool) -> None:
        self.db.catalog.create_table(self.table, self.schema.columns, self.plan.key if with_keys else ())
        if with_keys:
            self._index(())

    def _index(self, key: Sequence[str]) -> None:
        if key:
            self.db.catalog.add_key(self.table, key)
        for names in filter(None, [*self.plan.indexes, *([name] for name in (FILE, LOAD_NUMBER) if self._owns(name))]):
            self.db.catalog.add_index(self.table, names)

    def _owns(self, name: str) -> bool:
        return name in self.schema.names and not self.ctx.header.schema.find(name)

    def _alter(self) -> None:
        catalog = self.db.catalog
        for column in self.added:
            try:
                catalog.add_column(
                    self.table, column, self.ctx.ownership.first_owner if column.name == STREAM else None
                )
            except PrivilegeError as error:
                raise PrivilegeError(
                    f"{self.ctx.name} needs a new column {column.name} {column.type}. {error}"
                ) from None
            if column.name in (FILE, LOAD_NUMBER) and self._owns(column.name):
                catalog.add_index(self.table, [column.name])
        for column in self.ctx.layout.widened:
            catalog.widen_column(self.table, column)
        if number := next((each for each in self.added if each.name == LOAD_NUMBER and self._owns(each.name)), None):
            self._set(self._bound({number: self.on_every_write[number]}))

    def _set(self, values: dict[Any, Any], *conditions: Expr) -> int:
        """A column that loads write, such as a key, keeps its value even if it is declared ON UPDATE."""
        written = [*self.ctx.layout.names, *(column.name for column in self.plan.constants)]
        kept = [self.table.c[name] for name in self.db.catalog.self_updating(self.ctx.target.name) if name in written]
        return self.db.sql.execute(sa.update(self.table).where(*conditions).values({c: c for c in kept} | values))

    def _bound(self, values: dict[Column, Any]) -> dict[Any, Any]:
        return {self.table.c[column.name]: bind(value) for column, value in values.items()}

    def _ending(self) -> dict[Any, Any]:
        assert self.plan.ended_at
        tracked = {column: value for column, value in self.on_every_write.items() if column.name == LOAD_NUMBER}
        return self._bound({self.plan.ended_at: self.ctx.moment, **tracked})

    def _delete(self) -> None:
        """First, so that a unique value can pass from a deleted row to another."""
        if not ((deletes := self.plan.deletes) and deletes.count):
            return
        if self.plan.ended_at:
            deleted = self._set(self._ending(), *deletes.condition)
        else:
            deleted = self.db.sql.execute(sa.delete(self.table).where(*deletes.condition))
        # A row that a cascade took first is not counted by every engine.
        if deleted != deletes.count and self.db.sql.exists(self.table, *deletes.condition):
            verify.expect(self.ctx, "deleted", deletes.count, deleted)

    def _update(self) -> None:
        ctx, plan, rows = self.ctx, self.plan, self.plan.rows
        if not rows.updates:
            return
        matches = [~rows.is_insert, ctx.compare.same_key(self.table, rows.table), *plan.among]
        if plan.keeps_versions:
            values = self._ending()
        else:
            names = [
                column.name for column in ctx.layout.columns if column.name not in ctx.layout.keys and not column.fixed
            ]
            values = {self.table.c[name]: rows.table.c[name] for name in names} | self._bound(self.on_every_write)
            values |= {self.table.c[DELETED_AT]: sa.null()} if ctx.has(DELETED_AT) else {}
        verify.expect(ctx, "updated", rows.updates, self._set(values, *matches))

    def _insert(self) -> None:
        rows, own = self.plan.rows, self._bound({**self.plan.constants, **self.on_every_write})
        if planned := rows.count if self.plan.keeps_versions else rows.inserts:
            query = sa.select(*self.ctx.compare.values(rows.table), *own.values())
            query = query if planned == rows.count else query.where(rows.is_insert)
            names = [*self.ctx.layout.names, *(column.name for column in own)]
            verify.expect(self.ctx, "inserted", planned, self.db.bulk.insert_from(self.table, names, query))
