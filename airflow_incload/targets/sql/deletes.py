"""Finds the rows that are gone from the source, by comparing keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.batch import Extraction
from airflow_incload.core.errors import PermanentError, RefusedError, TransientError
from airflow_incload.core.layout import Layout
from airflow_incload.core.ports import Reader, Scope
from airflow_incload.core.schema import TableName
from airflow_incload.engines import statements
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Sql, Table
from airflow_incload.targets.sql.compare import NEW, Changes
from airflow_incload.targets.sql.load import Load
from airflow_incload.targets.sql.stager import Stager


def filter_on_target(db: Database, name: TableName, scope: Scope) -> Expr | None:
    """The source's filter, if the target understands it too. Ask outside a transaction, which an error ends."""
    if not scope.where:
        return None
    condition = Sql(f"({scope.where.strip().rstrip(';')}\n)")
    try:
        db.sql.exists(statements.table(name), condition, Sql("1 = 0"))
    except (PermanentError, TransientError):
        db.run.check()
        db.sql.rollback()
        return None
    return condition


def in_scope(load: Load, source_filter: Expr | None, scope: Scope) -> list[Expr]:
    """Picks the table's rows that the stream answers for."""
    conditions = [] if source_filter is None else [source_filter]
    if (cursor := load.header.reading.cursor) and load.layout.cursor and scope.floor is not None:
        stored = load.compare.stored(load.layout.cursor)
        conditions.append(sa.or_(stored.is_(None), load.db.dialect.at_least(stored, cursor.kind, scope.floor)))
    return conditions


def stage_keys(load: Load, keys: Extraction) -> Table:
    pairs = list(zip(keys.schema.columns, map(load.layout.column, load.layout.keys), strict=True))
    return Stager(load.db, Layout(pairs=pairs), None).stage(keys.chunks).table


class Deletes:
    def __init__(self, db: Database, name: TableName, source: Reader) -> None:
        self.source = source
        self.filter = filter_on_target(db, name, source.scope)

    def find(self, load: Load, changes: Changes) -> MissingKeys:
        """Read the source's keys. Under the lock, they are newer than any row in the table."""
        if others := load.neighbours.feeders(replace(load.counts, updated=changes.changed)):
            raise RefusedError(
                f"{load.name.name} is also fed by the stream {others[0].stream.name}, whose rows would look deleted. "
                "Load each into a table of its own or, if that stream is no more, delete its row from "
                "_incload_streams; nothing was loaded."
            )
        load.db.run.doing("reading the source's keys")
        present = stage_keys(load, self.source.read_keys(load.layout.source_names(load.layout.keys)))
        scope = in_scope(load, self.filter, self.source.scope)
        return MissingKeys(
            load, present, scope, load.options.max_delete_share, source_is_empty=not load.db.sql.exists(present)
        )


class MissingKeys:
    """The table's rows, in ``scope`` and ``within`` some key ranges, whose keys are not in ``present``."""

    def __init__(
        self,
        load: Load,
        present: Table,
        scope: Sequence[Expr] = (),
        max_share: float = 1,
        within: Expr | None = None,
        source_is_empty: bool = False,
    ) -> None:
        self.load, self.scope, self.max_share, self.source_is_empty = load, scope, max_share, source_is_empty
        load.db.catalog.add_index(present, load.layout.keys)
        self._present = present
        self.missing = sa.and_(sa.true() if within is None else within, ~self._is_present(load.target))

    def _is_present(self, rows: Table) -> Expr:
        return sa.exists(
            sa.select(Sql("1")).select_from(self._present).where(self.load.compare.same_key(self._present, rows))
        )

    def without(self, changes: Changes) -> Changes:
        """The changes, less the rows that were deleted after they were read."""
        load, rows = self.load, changes.rows
        if not load.db.sql.exists(rows.table, ~self._is_present(rows.table)):
            return changes
        left = load.compare.derive(
            sa.select(*load.compare.values(rows.table, rows.extra)).where(self._is_present(rows.table)), rows.extra
        )
        load.counts.skipped += rows.count - left.count
        return Changes(left, load.db.sql.scalar(statements.count(left.table, left.table.c[NEW] == 1)))

    def delete(self) -> None:
        """Before any other write, so that a unique value can pass from a deleted row to a new one."""
        self._apply(sa.delete(self.load.target), self.scope)
        if self.load.counts.deleted and self.load.edits:  # or they would be laid over another row with that key
            self.load.at_commit.append(self.load.edits.forget_orphans)

    def mark(self, column: Expr, value: Expr) -> None:
        values: dict[Any, Any] = {column: value, **self.load.stamp}
        self._apply(sa.update(self.load.target).values(values), [*self.scope, column.is_(None)])

    def _apply(self, statement: sa.Delete | sa.Update, live: Sequence[Expr]) -> None:
        load, db = self.load, self.load.db
        load.counts.deleted = gone = db.sql.execute(statement.where(*live, self.missing))
        if not gone or self.max_share >= 1:
            return
        before = gone + db.sql.scalar(statements.count(load.target, *live))
        if self.source_is_empty or gone > self.max_share * before:
            found = "no rows at all" if self.source_is_empty else f"lost {gone:,} of {before:,} rows"
            raise RefusedError(
                f"{load.name.name}: the source has {found}, and max_delete_share is {self.max_share}. "
                "If that is right, run once with max_delete_share=1; nothing was changed."
            )
