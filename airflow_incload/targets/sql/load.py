"""One load in progress, under the table's lock, with the verbs that the modes are written in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.batch import Batch
from airflow_incload.core.conflicts import check_conflict
from airflow_incload.core.errors import RefusedError
from airflow_incload.core.layout import Layout, choose_keys, plan_layout
from airflow_incload.core.modes import LOAD_NUMBER, LoadOptions
from airflow_incload.core.neighbours import Neighbours
from airflow_incload.core.results import Counts
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import BIGINT, Column, ColumnType, Schema, TableName
from airflow_incload.core.stored import tag, untag
from airflow_incload.engines import statements
from airflow_incload.engines.statements import Expr, Sql, Table, bind, flag
from airflow_incload.targets.sql import sentinels
from airflow_incload.targets.sql.compare import NEW, Changes, Comparer
from airflow_incload.targets.sql.edits import KEEP_EDITS, Edits
from airflow_incload.targets.sql.ledger import Ledger
from airflow_incload.targets.sql.ledger_tables import EDITS
from airflow_incload.targets.sql.reject_log import RejectLog
from airflow_incload.targets.sql.stager import Rows, Stager
from airflow_incload.targets.sql.tracking import next_number


@dataclass(frozen=True)
class TargetTable:
    ledger: Ledger
    name: TableName
    keys: Sequence[str]
    track_changes: bool


class Load:
    """A mode stages and compares first, then writes. Some engines commit on DDL, so none may follow a write."""

    def __init__(self, table: TargetTable, batch: Batch, options: LoadOptions) -> None:
        self.id = new_id()
        self.db, self.ledger, self.name = table.ledger.db, table.ledger, table.name
        self.batch, self.header, self.options = batch, batch.header, options
        self.existing = self.db.catalog.describe(self.name)
        self.target = statements.table(self.name, self.existing.names if self.existing else ())

        states = self.ledger.states()
        self.state = states.pop(self.header.stream.name, None)
        intact = sentinels.is_intact(self.db, self.target, self.existing, self.state)
        self.conflict = check_conflict(self.header, self.state, intact)
        self.trusted = self.state if intact else None
        """The state, if the table still has the rows that it speaks of."""
        others = sentinels.still_there(self.db, self.target, self.existing, list(states.values()))
        self.lost = [state for state in states.values() if state not in others]
        """Other streams whose rows are all gone."""
        self.neighbours = Neighbours(self.header, self.db.run.caller, self.state, others)

        self.layout = self._plan(table.keys)
        for column in self.layout.added if self.existing else self.layout.columns:
            self.target.append_column(statements.column(column.name))
        if self.existing and self.layout.keys and not self.existing.unique_on(self.layout.keys):
            self.db.catalog.expect_joins(self.target, self.layout.keys)
        cursor, horizons = self.header.reading.cursor, self.ledger.table_state().horizons
        self.compare = Comparer(self.db, self.layout, self.target, self.existing, cursor, horizons)
        self.reject_log = RejectLog(self.ledger, self.header, options, self.layout.source_names(self.layout.keys))
        self.stager = Stager(self.db, self.layout, self.reject_log.rejects)
        if self.reject_log.awaits_keys and not self.conflict.stale:
            self.stager.on_accepted = self.reject_log.accepted
        self.edits = self._edits()
        self._own: list[Column] = []
        self.stamp = self._stamp(table.track_changes)
        """What to set on every row that is written."""
        self.cursor_rewritten = bool(self.trusted and self.trusted.cursor_rewritten)
        is_truth = self.header.reading.current and not self.conflict.stale and not self.neighbours.strangers
        self.overrules = is_truth and (self.cursor_rewritten or self.edits is not None)
        """Incoming rows replace stored ones whatever their cursors."""

        # For the commit
        self.counts = Counts(null_cursors=self.header.reading.null_cursors)
        self.notes: list[str] = []
        self.partition: str | None = None
        self.delivered = self.trusted.delivered if self.trusted else ""
        self.witness = self.trusted.witness if self.trusted else None
        same_cursor = self.trusted and self.trusted.cursor == (cursor and cursor.name)
        self.highest: Any = self.trusted.highest if self.trusted and same_cursor else None
        self._reach = self.highest if self.header.reading.current else None
        self.at_commit: list[Callable[[], object]] = []
        self.recorded = False
        """There is something to commit even if no row changed."""

    def _plan(self, declared_keys: Sequence[str]) -> Layout:
        schema, cursor = self.header.schema, self.header.reading.cursor
        if not schema.columns:
            return Layout()
        layout = plan_layout(
            self.name.name,
            schema,
            self.existing,
            keys=choose_keys(
                self.name.name,
                declared_keys or (self.state.keys if self.state and self.header.replays else ()),
                schema,
                self.existing,
            ),
            keys_required=self.options.mode.needs_keys,
            cursor=cursor.name if cursor else None,
            previous=self.state.columns if self.state and self.existing and not self.header.replays else {},
            store=self.db.dialect.store_type,
            on_change=self.options.on_schema_change,
        )
        if self.existing is None:
            narrowed = self.db.dialect.within_row_limit(layout.columns, {*layout.keys, layout.cursor})
            layout.pairs = [(source, column) for (source, _), column in zip(layout.pairs, narrowed, strict=True)]
        return layout

    def _edits(self) -> Edits | None:
        if not (self.layout.pairs and self.ledger.count(EDITS, target_table=self.ledger.target_table)):
            return None
        if self.options.mode.name not in KEEP_EDITS:
            raise RefusedError(
                f"{self.name.name} has edited cells, which {self.options.mode.name} cannot keep. Revert them first; "
                "nothing was loaded."
            )
        return Edits(self.ledger, self.target, Schema(tuple(self.layout.columns)), self.layout.keys)

    def _stamp(self, wanted: bool) -> dict[Expr, Expr]:
        tracked = bool(self.existing and self.existing.find(LOAD_NUMBER))
        if self.header.schema.find(LOAD_NUMBER):
            if wanted:
                raise RefusedError(f"{self.name.name} cannot track changes, since its source has {LOAD_NUMBER} too.")
            return {}
        if not (wanted or tracked):
            return {}
        return {self.own_column(LOAD_NUMBER, BIGINT): bind(next_number(self.db, self.target, tracked))}

    def own_column(self, name: str, type_: ColumnType) -> Expr:
        """A column that the mode keeps for itself, beside the source's."""
        found = self.existing.find(name) if self.existing else None
        if found is None:
            self._own.append(found := Column(name, self.db.dialect.store_type(type_)))
            self.target.append_column(statements.column(name))
        return self.target.c[found.name]

    # Taking the rows in

    @property
    def is_unique(self) -> bool:
        """Whether the batch is known to have each key once."""
        keys = self.layout.source_names(self.layout.keys)
        return self.header.schema.unique_on(keys) and not self._folds

    @property
    def _folds(self) -> bool:
        return self.options.ignore_case and bool(self.layout.text_keys)

    def stage(self, *, numbered: bool = False) -> Rows:
        rows = self.stager.stage(self.batch.chunks, numbered=numbered, folded=self._folds)
        self._received(rows.table)
        return rows

    def latest(self, rows: Rows | None = None) -> Rows:
        """The batch with one row per key, spelt as the table spells it."""
        rows = rows or self.stage(numbered=not self.is_unique)
        latest = rows if self.is_unique else self.compare.latest(rows)
        self.counts.duplicates = rows.count - latest.count
        latest = self.compare.normalised(latest)
        if self.existing and self.trusted is None:
            self.compare.refuse_other_time_formats(latest)
        if self.edits:
            outdated = (
                sa.select(Sql("1"))
                .select_from(self.target)
                .where(self.compare.same_key(self.target, latest.table), flag(self.may_replace(latest.table)) == 0)
            )
            self.edits.lay_over(latest.table, *([~sa.exists(outdated)] if self.existing else []))
        return latest

    @property
    def appended_columns(self) -> list[str]:
        """Those by which a row that is read again is known. Older rows hold NULL in a column added since."""
        always = self.neighbours.first_columns
        known = [source.name for source, _ in self.layout.pairs if source.name not in self.header.reading.derived]
        known = known or self.header.schema.names  # a transform has left nothing alone
        names = [target.name for source, target in self.layout.pairs if source.name in always and source.name in known]
        return [name for name in names if self.existing and self.existing.find(name)]

    def fill_new_table(self, *, key: Sequence[str] = (), index: Sequence[str] = ()) -> bool:
        """The short way for a first load: straight into the table. False if it is not open to this load."""
        plain = not (self.compare.horizons or self.edits or self.stamp) and (not key or self.is_unique)
        if self.existing or not self.db.can.direct_load or not plain:
            return False
        self.prepare(key=key, index=index)
        self.counts.inserted = self.stager.write(self.batch.chunks, self.target)
        self._received(self.target, written=True)
        return True

    def _received(self, rows: Table, written: bool = False) -> None:
        self.counts.read, self.counts.rejected = self.stager.read, self.stager.refused
        self.db.run.doing(f"merging {self.counts.read:,} rows into {self.name.name}")
        top = None
        if (name := self.layout.cursor) and self.counts.read:
            above = (
                []
                if self.highest is None
                else [self.compare.order(rows.c[name]) > self.compare.order(bind(self.highest))]
            )
            columns = list(dict.fromkeys([*self.witness_columns, self.layout.column(name)]))
            if top := self.compare.top(rows, columns, *above):
                self.highest = untag(tag(top[name]))  # as the ledger will give it back
        if written:
            self._wrote(rows, top=top)

    # Changing the table

    def prepare(self, *, key: Sequence[str] = (), index: Sequence[str] = ()) -> None:
        """Create the table, with that primary key or index, or bring its columns up to date."""
        db = self.db
        if db.can.transactional_ddl is False:
            self.ledger.ensure()
        if self.existing is None and db.can.keys_after_load:
            db.catalog.create_table(self.target, [*self.layout.columns, *self._own])
            self.at_commit += [
                partial(add, self.target, names)
                for add, names in ((db.catalog.add_key, key), (db.catalog.add_index, index))
                if names
            ]
        elif self.existing is None:
            db.catalog.create_table(self.target, [*self.layout.columns, *self._own], key)
            if index:
                db.catalog.add_index(self.target, index)
        else:
            for column in (*self.layout.added, *self._own):
                db.catalog.add_column(self.target, column)
            for column in self.layout.widened:
                db.catalog.widen_column(self.target, column)
            self.recorded |= bool(self.layout.added or self._own)
        if any(column.name == LOAD_NUMBER for column in self._own):
            db.catalog.add_index(self.target, [LOAD_NUMBER])
            db.sql.execute(sa.update(self.target).values(self.stamp))

    def may_replace(self, rows: sa.FromClause) -> Expr:
        if self.overrules:
            return sa.true()
        if self.conflict.stale and self.header.reading.current:
            return sa.false()  # the later read saw every row as it is, whatever its cursor says
        # Another source's row may be rightly newer, unless it is from the future.
        only_after = self.header.reading.read_at if self.neighbours.strangers else None
        return self.compare.not_older(rows, stale=self.conflict.stale, reach=self._reach, only_after=only_after)

    def changes(self, rows: Rows, differs: Expr, among: Expr | None = None) -> Changes:
        if self.existing is None:
            return Changes(rows, rows.count)
        found = self.compare.changes(rows, sa.and_(differs, self.may_replace(rows.table)), among)
        self.counts.unchanged += rows.count - found.rows.count
        return found

    def insert(
        self, rows: Rows, *conditions: Expr, also: dict[Expr, Any] | None = None, even_expired: bool = False
    ) -> int:
        """Add rows, but for those that retention has deleted. ``also`` gives values of the mode's own columns."""
        table, wanted, also = rows.table, list(conditions), {**(also or {}), **self.stamp}
        if not even_expired and (expired := self.compare.expired(table)) is not None:
            self.counts.skipped += self.db.sql.scalar(statements.count(table, *wanted, expired))
            wanted.append(sa.not_(expired))
        names = [*(column.name for column in self.layout.columns), *(str(column.key) for column in also)]
        query = sa.select(*self.compare.values(table), *also.values()).where(*wanted)
        inserted = self.db.bulk.insert_from(self.target, names, query) if rows.count else 0
        if inserted:
            self._wrote(table, *wanted)
        return inserted

    def insert_new(self, changes: Changes, also: dict[Expr, Any] | None = None) -> None:
        if changes.new:
            only_new = [changes.rows.table.c[NEW] == 1] if changes.changed else []
            self.counts.inserted += self.insert(changes.rows, *only_new, also=also)

    def update(self, changes: Changes, values: dict[Any, Any], *conditions: Expr) -> int:
        """Set values on the stored rows that the changes replace."""
        if not changes.changed:
            return 0
        table = changes.rows.table
        # The cursor is compared again, since the lock does not keep other programs out.
        matches = (table.c[NEW] == 0, self.compare.same_key(self.target, table), self.may_replace(table))
        updated = self.db.sql.execute(sa.update(self.target).where(*matches, *conditions).values(values | self.stamp))
        self._wrote(table, table.c[NEW] == 0)
        if self.witness and (name := self.layout.cursor) in self.witness and self.target.c[name] in values:
            self.cursor_rewritten |= not self.db.sql.exists(self.target, *sentinels.equal_to(self.target, self.witness))
        return updated

    # The witness

    @property
    def witness_columns(self) -> list[Column]:
        names = dict.fromkeys([*self.layout.keys, *filter(None, [self.layout.cursor])])
        return sentinels.usable([self.layout.column(name) for name in names])

    def _wrote(self, rows: Table, *conditions: Expr, top: dict[str, Any] | None = None) -> None:
        columns = self.witness_columns
        if top := top or self.compare.top(rows, columns, *conditions):
            self.witness = {column.name: top[column.name] for column in columns}
        else:
            self.witness = sentinels.pick(self.db, rows, columns, *conditions)

    @property
    def schema_now(self) -> Schema:
        return Schema((*self.layout.columns, *self._own))
