"""Finds the rows that are gone from the source, by comparing keys."""

from __future__ import annotations

import sqlalchemy as sa

from airflow_incload.core.errors import PermanentError, RefusedError, TransientError
from airflow_incload.core.layout import Layout
from airflow_incload.core.ports import Reader, Scope
from airflow_incload.core.schema import TableName
from airflow_incload.core.watermark import StreamState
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


def shares_table(state: StreamState, place: str, is_query: bool) -> bool:
    """Whether another stream's rows can be missing from a source at ``place``."""
    return not state.retired and (is_query or state.stream.source.place != place)


class Deletes:
    def __init__(self, db: Database, name: TableName, source: Reader) -> None:
        self.source = source
        self.filter = filter_on_target(db, name, source.scope)

    def find(self, load: Load) -> Gone:
        """Read the source's keys. Under the lock, they are newer than any row in the table."""
        identity = load.header.stream.source
        if others := [o.stream.name for o in load.others if shares_table(o, identity.place, identity.is_query)]:
            raise RefusedError(
                f"{load.name.name} is also fed by the stream {others[0]}, whose rows would look deleted. Load each "
                "into a table of its own or, if that stream is no more, delete its row from _incload_streams; "
                "nothing was loaded."
            )
        load.db.run.doing("reading the source's keys")
        keys = self.source.read_keys(load.layout.source_names(load.layout.keys))
        pairs = [
            (source, load.layout.column(name))
            for source, name in zip(keys.schema.columns, load.layout.keys, strict=True)
        ]
        present = Intake(load.db, Layout(pairs=pairs), None).stage(keys.chunks)
        scope = [] if self.filter is None else [self.filter]
        cursor, floor = load.header.reading.cursor, self.source.scope.floor
        if cursor and load.layout.cursor and floor is not None:
            stored = load.target.c[load.layout.cursor]
            scope.append(sa.or_(stored.is_(None), load.db.at_least(stored, cursor.kind, floor)))
        return Gone(load, present.table, scope, load.options.max_delete_share)


class Gone:
    """The table's rows whose keys are not in ``present``."""

    def __init__(self, load: Load, present: Table, scope: list[Expr] | None = None, max_share: float = 1) -> None:
        self.load, self.present, self.scope, self.max_share = load, present, scope or [], max_share
        load.db.add_index(present, load.layout.keys)
        self.missing = ~sa.exists(
            sa.select(Sql("1")).select_from(present).where(load.compare.same_key(present, load.target))
        )

    def delete(self) -> None:
        self._apply(sa.delete(self.load.target), self.scope)

    def mark(self, column: Expr, value: Expr) -> None:
        self._apply(sa.update(self.load.target).values({column: value}), [*self.scope, column.is_(None)])

    def _apply(self, statement: sa.Delete | sa.Update, live: list[Expr]) -> None:
        load, db = self.load, self.load.db
        load.counts.deleted = gone = db.execute(statement.where(*live, self.missing))
        if not gone or self.max_share >= 1:
            return
        before = gone + db.scalar(statements.count(load.target, *live)) - load.counts.inserted
        empty = not db.exists(self.present)
        if empty or gone > self.max_share * before:
            found = (
                "the source has no rows at all" if empty else f"{gone:,} of {before:,} rows are gone from the source"
            )
            raise RefusedError(
                f"{load.name.name}: {found}, and max_delete_share is {self.max_share}. If that is right, "
                "run once with max_delete_share=1; nothing was loaded."
            )
