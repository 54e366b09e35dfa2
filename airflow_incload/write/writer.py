"""Writes a plan to its table."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.batch import FILE
from airflow_incload.core.errors import PrivilegeError
from airflow_incload.core.modes import DELETED_AT, LOAD_NUMBER, LOADED_AT
from airflow_incload.core.ownership import STREAM
from airflow_incload.core.schema import BIGINT, TIMESTAMPTZ, Column, Schema
from airflow_incload.core.sweep import Aim
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Table, bind
from airflow_incload.ledger.tables import NAME
from airflow_incload.write import merging, verify
from airflow_incload.write.context import Context
from airflow_incload.write.one_statement import queue_merge
from airflow_incload.write.plan import Plan
from airflow_incload.write.swaps import TemporaryValues, values_for_swaps

_INDEXED = (FILE, LOAD_NUMBER)
"""The bookkeeping columns that get an index."""


def next_load_number(db: Database, table: Table | None) -> int:
    """Call it under the table's lock. The number is a time in microseconds, so it rises even in a recreated table."""
    last = None if table is None else db.sql.scalar(sa.select(sa.func.max(table.c[LOAD_NUMBER])))
    return max(int(db.sql.now().timestamp() * 1e6), (last or 0) + 1)


def _stamps(ctx: Context) -> dict[Column, Any]:
    """The bookkeeping columns that are set in every row that is written, with their values."""
    stamps: dict[Column, Any] = {}
    if ctx.is_shared:
        stamps[ctx.own_column(STREAM, NAME)] = ctx.ownership.owner
    if ctx.target.track_changes or ctx.has(LOAD_NUMBER):
        number = next_load_number(ctx.db, ctx.table if ctx.has(LOAD_NUMBER) else None)
        stamps[ctx.own_column(LOAD_NUMBER, BIGINT)] = number
    if ctx.target.loaded_at or ctx.has(LOADED_AT):
        stamps[ctx.own_column(LOADED_AT, TIMESTAMPTZ)] = ctx.db.sql.now()
    return stamps


class TableWriter:
    """Runs all DDL before it writes the first row, because some engines commit on DDL."""

    def __init__(self, ctx: Context, plan: Plan) -> None:
        self.ctx = ctx
        self.plan = plan
        self.db = ctx.db
        self.table = ctx.table
        self.on_every_write = _stamps(ctx)

        own = list(plan.constants)
        if plan.ended_at:
            own.append(plan.ended_at)
        own += self.on_every_write
        stored = ctx.existing or Schema(())
        self.added = [*ctx.layout.added, *(column for column in own if not stored.find(column.name))]
        by_name = {column.name: column for column in (*stored.columns, *ctx.layout.columns, *own)}
        self.schema = Schema(tuple(by_name.values()))

        has_work = bool(ctx.layout.pairs or plan.deletes)
        self.writes = has_work and ctx.options.mode.stores_rows and not plan.first_load
        self.altered = self.writes and bool(ctx.existing is None or self.added)
        self.pages = plan.staging.delivered.pages if plan.staging.delivered else ()
        if plan.table_state:
            self.pages += tuple(plan.table_state.pages)
        self._keys_after = self.db.can.keys_after_load and ctx.existing is None
        self.temporary_values: list[TemporaryValues] = []
        self.to_delete = plan.deletes.count if plan.deletes and self.writes else 0
        self._to_insert = plan.rows.count if plan.keeps_versions else plan.rows.inserts
        self._merged: Answer[Plan] | None = None

    def prepare(self) -> None:
        """Create or alter the table.

        The caller then deletes before it writes, so that written rows can reuse the unique values of deleted ones.
        """
        ctx = self.ctx
        plan = self.plan
        if not self.writes:
            return
        if not plan.keeps_versions:
            self.temporary_values += values_for_swaps(ctx, plan.rows)
        changes_table = self.altered or plan.counts.changed or ctx.layout.widened
        if changes_table and not self.db.can.transactional_ddl:
            ctx.ledger.ensure(self.pages, expects_pages=bool(plan.direct))
        if ctx.existing:
            self._alter()
        elif plan.adopts is None:
            self._create(with_keys=not self._keys_after)
        else:
            self._adopt(plan.adopts)

    def create_hidden(self) -> None:
        """Create the table that a first load in ranges fills. Its indexes are built after it gets its final name."""
        self.db.catalog.create_table(self.table, self.schema.columns, () if self._keys_after else self.plan.key)

    def fill_hidden(self) -> Plan:
        """Insert one range. Returns the plan with its final counts."""
        self.insert()
        if self.plan.direct:
            return replace(self.plan, staging=self.plan.direct(self.table))
        return self.plan

    def _adopt(self, hidden: Table) -> None:
        self.db.catalog.reveal_table(hidden, self.ctx.name)
        if not self._keys_after:
            self._index(())

    def write(self, leaving: Collection[str] = ()) -> None:
        """Update and insert. Updates skip the columns in ``leaving``, which no row changes."""
        ctx = self.ctx
        if not self.writes:
            return
        for temporary in self.temporary_values:
            values = {self.table.c[name]: temporary.rows.c[name] for name in temporary.columns}
            self._set(values, ctx.compare.same_key(self.table, temporary.rows), ctx.matches)
        for owner, keys in self.plan.handovers.items():
            is_handed_over = [ctx.compare.has_key(keys, self.table), ctx.is_ours, *ctx.live(self.plan.ended_at)]
            self._set({self.table.c[STREAM]: bind(owner)}, *is_handed_over)
        if self.plan.to_merge:
            own_values = {column.name: value for column, value in self.on_every_write.items()}
            self._merged = queue_merge(ctx, self.plan, own_values)
            return
        self._update(leaving)
        self.insert()
        if self.plan.direct:
            self.plan = replace(self.plan, staging=self.plan.direct(self.table))
        if self._keys_after:
            self._index(self.plan.key)

    def verified(self) -> tuple[Plan, list[str]]:
        """Read the rows back.

        Returns the plan with its final counts and notes, and the columns that the table computes.
        """
        ctx = self.ctx
        plan = self.plan
        catalog = self.db.catalog
        if not self.writes:
            return plan, []
        if any(column == plan.ended_at or column.name == STREAM for column in self.added):
            catalog.analyse(self.table)
        if self._merged:  # a table that allows a merge has no sequence, and nothing that could change a row
            return self._merged.get(), []
        if ctx.existing and plan.rows.inserts:
            for name in catalog.advance_sequences(self.table, ctx.layout.names):
                plan = plan.noting(
                    f"the sequence of {name} may be behind the loaded values: the role needs UPDATE on it"
                )
        computed = [*ctx.layout.generated, *verify.computed_columns(ctx, plan, self.schema)]
        if newly_computed := [name for name in computed if name not in ctx.computed]:
            plan = plan.noting(
                f"the target computes {', '.join(newly_computed)} itself, so the source's values there are not kept"
            )
        return plan, computed

    def _create(self, with_keys: bool) -> None:
        self.db.catalog.create_table(self.table, self.schema.columns, self.plan.key if with_keys else ())
        if with_keys:
            self._index(())

    def _index(self, key: Sequence[str]) -> None:
        if key:
            self.db.catalog.add_key(self.table, key)
        for names in self.plan.indexes:
            if names:
                self.db.catalog.add_index(self.table, names)
        for name in _INDEXED:
            if self._owns(name):
                self.db.catalog.add_index(self.table, [name])

    def _owns(self, name: str) -> bool:
        return name in self.schema.names and not self.ctx.header.schema.find(name)

    def _alter(self) -> None:
        catalog = self.db.catalog
        for column in self.added:
            in_stored_rows = self.ctx.ownership.first_owner if column.name == STREAM else None
            try:
                catalog.add_column(self.table, column, in_stored_rows)
            except PrivilegeError as error:
                raise PrivilegeError(
                    f"{self.ctx.name} needs a new column {column.name} {column.type}. {error}"
                ) from None
            if column.name in _INDEXED and self._owns(column.name):
                catalog.add_index(self.table, [column.name])
        for column in self.ctx.layout.widened:
            catalog.widen_column(self.table, column)
        for column in self.added:
            if column.name == LOAD_NUMBER and self._owns(LOAD_NUMBER):  # the stored rows count as this load's
                self._set(self._bound({column: self.on_every_write[column]}))

    def _set(self, values: dict[Any, Any], *conditions: Expr) -> int:
        """Run an UPDATE. Loaded columns that it does not set keep their values, even if they are declared ON UPDATE."""
        written = [*self.ctx.layout.names, *(column.name for column in self.plan.constants)]
        self_updating = self.db.catalog.self_updating(self.ctx.target.name)
        kept = {self.table.c[name]: self.table.c[name] for name in self_updating if name in written}
        return self.db.sql.execute(sa.update(self.table).where(*conditions).values(kept | values))

    def _bound(self, values: dict[Column, Any]) -> dict[Any, Any]:
        return {self.table.c[column.name]: bind(value) for column, value in values.items()}

    def _ending(self) -> dict[Any, Any]:
        assert self.plan.ended_at
        tracked = {column: value for column, value in self.on_every_write.items() if column.name != STREAM}
        return self._bound({self.plan.ended_at: self.ctx.moment, **tracked})

    @property
    def deletes_by_key(self) -> bool:
        """Whether the deleted rows and the written rows have different keys, so that the deletes can come last."""
        mode = self.ctx.options.mode
        existing = self.ctx.existing
        is_merged = mode.replaces_table and existing and existing.unique_on(self.ctx.layout.keys)
        return bool(mode.needs_keys or is_merged) and not self.plan.ended_at

    def delete(self, *conditions: Expr) -> int:
        """Delete those of the planned rows that meet the conditions. Returns how many."""
        if not (self.to_delete and self.plan.deletes):
            return 0
        conditions = (*self.plan.deletes.condition, *conditions)
        if self.plan.ended_at:
            deleted = self._set(self._ending(), *conditions)
        else:
            deleted = self.db.sql.execute(self.db.dialect.delete(self.table, *conditions))
        self.to_delete -= deleted
        return deleted

    def postpone_deletes(self) -> int:
        left = self.to_delete
        self.to_delete = 0
        if deletes := self.plan.deletes:
            self.plan = replace(self.plan, deletes=replace(deletes, count=deletes.count - left))
        if left and self.ctx.header.reading.log:  # otherwise the next read would miss these deletes
            self.plan = replace(self.plan, holds_position=True)
        return left

    def finish_deletes(self) -> None:
        self.delete()
        # Some engines do not count a row that a cascade deleted first, so look for rows that are really left.
        if self.to_delete and (deletes := self.plan.deletes) and self.db.sql.exists(self.table, *deletes.condition):
            verify.expect(self.ctx, "deleted", deletes.count, deletes.count - self.to_delete)
        self.to_delete = 0

    @property
    def _reads_again(self) -> bool:
        """Whether rows may be written that the source has not updated. Those keep their values in a dropped column."""
        is_catching_up = self.plan.sweep is not None and self.plan.sweep.aim is Aim.CATCH_UP
        return is_catching_up or self.ctx.header.rereads_table

    def _update(self, leaving: Collection[str]) -> None:
        ctx = self.ctx
        plan = self.plan
        rows = self.plan.rows
        if not rows.updates:
            return
        matches = [~rows.is_insert, ctx.compare.same_key(self.table, rows.table), *plan.among]
        if plan.keeps_versions:
            values = self._ending()
        else:
            kept = {*ctx.compare.exact_keys, *leaving}
            names = [column.name for column in ctx.layout.columns if column.name not in kept and not column.fixed]
            values = {self.table.c[name]: rows.table.c[name] for name in names} | self._bound(self.on_every_write)
            if ctx.has(DELETED_AT):
                values[self.table.c[DELETED_AT]] = sa.null()
            emptied = {self.table.c[name]: sa.null() for name in ctx.lost_columns if name not in leaving}
            if not self._reads_again:
                values |= emptied
            elif emptied and (cursor := ctx.ordering_cursor):
                order = ctx.compare.order
                self._set(emptied, *matches, order(rows.table.c[cursor]) > order(self.table.c[cursor]))
        verify.expect(ctx, "updated", rows.updates, self._set(values, *matches))

    def insert(self, *is_ready: Expr) -> None:
        """Insert the new rows. With ``is_ready``, first insert those that meet it, repeatedly, until no more do."""
        planned = self._to_insert
        if not (self.writes and planned):
            return
        rows = self.plan.rows
        own = self._bound({**self.plan.constants, **self.on_every_write})
        query = sa.select(*self.ctx.compare.values(rows.table), *own.values())
        if planned != rows.count:
            query = query.where(rows.is_insert)
        names = [*self.ctx.layout.names, *(column.name for column in own)]
        inserted = 0
        if is_ready and self.ctx.layout.keys:
            query = query.where(~self.ctx.compare.has_key(self.table, rows.table))
            while inserted < planned:
                wave = self.db.bulk.insert_from(self.table, names, query.where(*is_ready))
                if not wave:
                    break
                inserted += wave
        if inserted < planned:
            with merging.explaining_collisions(self.ctx):
                inserted += self.db.bulk.insert_from(self.table, names, query)
        verify.expect(self.ctx, "inserted", planned, inserted)
        self._to_insert = 0
