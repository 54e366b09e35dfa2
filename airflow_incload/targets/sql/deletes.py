"""Finds the rows that are gone from the source, by comparing keys."""

from __future__ import annotations

from collections.abc import Sequence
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
from airflow_incload.targets.sql.intake import Intake
from airflow_incload.targets.sql.load import Load


def filter_on_target(db: Database, name: TableName, scope: Scope) -> Expr | None:
    """The source's filter, if the target understands it too. Ask outside a transaction, which an error ends."""
    if not scope.where:
        return None
    condition = Sql(f"({scope.where.strip().rstrip(';')}\n)")
    try:
        db.exists(statements.table(name), condition, Sql("1 = 0"))
    except (PermanentError, TransientError):
        db.run.check()
        db.rollback()
        return None
    return condition


def in_scope(load: Load, source_filter: Expr | None, scope: Scope) -> list[Expr]:
    """Picks the table's rows that the stream answers for."""
    conditions = [] if source_filter is None else [source_filter]
    if (cursor := load.header.reading.cursor) and load.layout.cursor and scope.floor is not None:
        stored = load.compare.stored(load.layout.cursor)
        conditions.append(sa.or_(stored.is_(None), load.db.at_least(stored, cursor.kind, scope.floor)))
    return conditions


def other_feeders(load: Load) -> list[str]:
    """The streams whose rows in the table this stream's source may never have had."""
    ours = load.header.stream.source
    return [other.stream.name for other in load.others if ours.is_query or other.stream.source.place != ours.place]


def stage_keys(load: Load, keys: Extraction) -> Table:
    pairs = list(zip(keys.schema.columns, map(load.layout.column, load.layout.keys), strict=True))
    return Intake(load.db, Layout(pairs=pairs), None).stage(keys.chunks).table


class Deletes:
    def __init__(self, db: Database, name: TableName, source: Reader) -> None:
        self.source = source
        self.filter = filter_on_target(db, name, source.scope)

    def find(self, load: Load) -> Gone:
        """Read the source's keys. Under the lock, they are newer than any row in the table."""
        if others := other_feeders(load):
            raise RefusedError(
                f"{load.name.name} is also fed by the stream {others[0]}, whose rows would look deleted. Load each "
                "into a table of its own or, if that stream is no more, delete its row from _incload_streams; "
                "nothing was loaded."
            )
        load.db.run.doing("reading the source's keys")
        present = stage_keys(load, self.source.read_keys(load.layout.source_names(load.layout.keys)))
        scope = in_scope(load, self.filter, self.source.scope)
        return Gone(load, present, scope, load.options.max_delete_share, source_is_empty=not load.db.exists(present))


class Gone:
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
        load.db.add_index(present, load.layout.keys)
        found = sa.select(Sql("1")).select_from(present).where(load.compare.same_key(present, load.target))
        self.missing = sa.and_(sa.true() if within is None else within, ~sa.exists(found))

    def delete(self) -> None:
        self._apply(sa.delete(self.load.target), self.scope)

    def mark(self, column: Expr, value: Expr) -> None:
        values: dict[Any, Any] = {column: value, **self.load.stamp}
        self._apply(sa.update(self.load.target).values(values), [*self.scope, column.is_(None)])

    def _apply(self, statement: sa.Delete | sa.Update, live: Sequence[Expr]) -> None:
        load, db = self.load, self.load.db
        load.counts.deleted = gone = db.execute(statement.where(*live, self.missing))
        if not gone or self.max_share >= 1:
            return
        before = gone + db.scalar(statements.count(load.target, *live)) - load.counts.inserted
        if self.source_is_empty or gone > self.max_share * before:
            found = "no rows at all" if self.source_is_empty else f"lost {gone:,} of {before:,} rows"
            raise RefusedError(
                f"{load.name.name}: the source has {found}, and max_delete_share is {self.max_share}. "
                "If that is right, run once with max_delete_share=1; nothing was changed."
            )
