"""One load in progress, under the table's lock, with the verbs that the modes are written in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.batch import Batch
from airflow_incload.core.layout import choose_keys, plan_layout
from airflow_incload.core.modes import LoadOptions
from airflow_incload.core.results import Counts
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import Column, ColumnType, Schema, TableName
from airflow_incload.core.standing import judge
from airflow_incload.engines import statements
from airflow_incload.engines.statements import Expr, Table, bind
from airflow_incload.targets.sql import witness
from airflow_incload.targets.sql.compare import NEW, Changes, Comparer
from airflow_incload.targets.sql.intake import Intake, Rows
from airflow_incload.targets.sql.ledger import Ledger
from airflow_incload.targets.sql.ledger_tables import REJECTS, LedgerTable
from airflow_incload.targets.sql.reject_log import RejectLog


class Load:
    """A mode stages and compares first, then writes. Some engines commit on DDL, so none may follow a write."""

    def __init__(
        self, ledger: Ledger, name: TableName, keys: Sequence[str], batch: Batch, options: LoadOptions
    ) -> None:
        self.id = new_id()
        self.db, self.ledger, self.name = ledger.db, ledger, name
        self.batch, self.header, self.options = batch, batch.header, options
        self.existing = self.db.describe(name)
        self.counts = Counts(null_cursors=self.header.reading.null_cursors)
        self.notes: list[str] = []
        self.partition: str | None = None
        self.recorded = False
        """The mode wrote to the ledger, so there is something to commit even if no row changed."""
        self.ledger_tables: list[LedgerTable] = [REJECTS] if options.max_rejects else []

        states = ledger.states()
        self.state = states.pop(self.header.stream.name, None)
        self.others = [state for state in states.values() if not state.retired]
        stored = statements.table(name, self.existing.names if self.existing else ())
        intact = witness.is_intact(self.db, stored, self.existing, self.state)
        self.standing = judge(self.header, self.state, intact)
        self.trusted = self.state if intact else None
        """The state, if the table still has the rows that it speaks of."""
        self.witness = self.trusted.witness if self.trusted else None

        schema, cursor = self.header.schema, self.header.reading.cursor
        self.layout = plan_layout(
            name.name,
            schema,
            self.existing,
            keys=choose_keys(name.name, keys, schema, self.existing),
            keys_required=options.mode.needs_keys,
            cursor=cursor.name if cursor else None,
            previous=self.state.columns if self.state and self.existing else {},
            store=self.db.store_type,
            on_change=options.on_schema_change,
        )
        same_cursor = self.trusted and self.trusted.cursor == (cursor and cursor.name)
        self.highest: Any = self.trusted.highest if self.trusted and same_cursor else None
        self._reach = self.highest if self.header.reading.current and not self.others else None
        self._own: list[Column] = []
        self.target = statements.table(name, {*stored.c.keys(), *(column.name for column in self.layout.columns)})
        self.compare = Comparer(self.db, self.layout, self.target, self.existing, cursor, ledger.table_state().horizons)
        self.reject_log = RejectLog(ledger, self.header.stream.name, options.max_rejects)
        self.intake = Intake(self.db, self.layout, self.reject_log.rejects)

    def own_column(self, name: str, type_: ColumnType) -> Expr:
        """A column that the mode keeps for itself, beside the source's."""
        found = self.existing.find(name) if self.existing else None
        if found is None:
            self._own.append(found := Column(name, self.db.store_type(type_)))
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
        rows = self.intake.stage(self.batch.chunks, numbered=numbered, folded=self._folds)
        self._received(rows.table)
        return rows

    def latest(self, rows: Rows | None = None) -> Rows:
        """The batch with one row per key, spelt as the table spells it."""
        rows = rows or self.stage(numbered=not self.is_unique)
        latest = rows if self.is_unique else self.compare.latest(rows)
        self.counts.duplicates = rows.count - latest.count
        return self.compare.respelt(latest)

    def fill_new_table(self, *, key: Sequence[str] = (), index: Sequence[str] = ()) -> bool:
        """The short way for a first load: straight into the table. False if it is not open to this load."""
        if self.existing or not self.db.loads_directly or self.compare.horizons or (key and not self.is_unique):
            return False
        late = self.db.keys_after_load
        self.prepare(key=() if late else key, index=() if late else index)
        self.counts.inserted = self.intake.write(self.batch.chunks, self.target)
        self._received(self.target, written=True)
        if late and key:
            self.db.add_key(self.target, key)
        if late and index:
            self.db.add_index(self.target, index)
        return True

    def _received(self, rows: Table, written: bool = False) -> None:
        self.counts.read, self.counts.rejected = self.intake.read, self.intake.refused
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
                self.highest = top[name]
        if written:
            self._wrote(rows, top=top)

    # Changing the table

    def prepare(self, *, key: Sequence[str] = (), index: Sequence[str] = ()) -> None:
        """Create the table, with that primary key or index, or bring its columns up to date."""
        db = self.db
        if db.commits_on_ddl:
            self.ledger.ensure(*self.ledger_tables)
        if self.existing is None:
            db.create_table(self.target, [*self.layout.columns, *self._own], key)
            if index:
                db.add_index(self.target, index)
            return
        for column in (*self.layout.added, *self._own):
            db.add_column(self.target, column)
        for column in self.layout.widened:
            db.widen_column(self.target, column)

    def may_replace(self, rows: sa.FromClause) -> Expr:
        if self.options.mode.reads_everything:
            return sa.true()
        return self.compare.not_older(rows, stale=self.standing.stale, reach=self._reach)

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
        table, wanted, also = rows.table, list(conditions), also or {}
        if not even_expired and (expired := self.compare.expired(table)) is not None:
            self.counts.skipped += self.db.scalar(statements.count(table, *wanted, expired))
            wanted.append(sa.not_(expired))
        names = [*(column.name for column in self.layout.columns), *(str(column.key) for column in also)]
        query = sa.select(*self.compare.values(table), *map(bind, also.values())).where(*wanted)
        inserted = self.db.insert_from(self.target, names, query) if rows.count else 0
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
        updated = self.db.execute(sa.update(self.target).where(*matches, *conditions).values(values))
        self._wrote(table, table.c[NEW] == 0)
        return updated

    def incoming(self, changes: Changes) -> dict[Any, Any]:
        """For ``update``: every column but the keys takes the incoming value."""
        names = [column.name for column in self.layout.columns if column.name not in self.layout.keys]
        return {self.target.c[name]: changes.rows.table.c[name] for name in names}

    # The witness

    @property
    def witness_columns(self) -> list[Column]:
        names = dict.fromkeys([*self.layout.keys, *filter(None, [self.layout.cursor])])
        return witness.usable([self.layout.column(name) for name in names])

    def _wrote(self, rows: Table, *conditions: Expr, top: dict[str, Any] | None = None) -> None:
        columns = self.witness_columns
        if top := top or self.compare.top(rows, columns, *conditions):
            self.witness = {column.name: top[column.name] for column in columns}
        else:
            self.witness = witness.pick(self.db, rows, columns, *conditions)

    @property
    def schema_now(self) -> Schema:
        return Schema((*self.layout.columns, *self._own))
