"""Compares staged rows with each other and with the table, inside the database. It writes only scratch tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.batch import absent
from airflow_incload.core.cursor import Cursor
from airflow_incload.core.errors import DataError
from airflow_incload.core.layout import Layout
from airflow_incload.core.schema import BIGINT, MOMENTS, Column, Kind, Schema
from airflow_incload.core.spool import Spool
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Query, Sql, Table, bind, flag, nested
from airflow_incload.targets.sql.stager import FOLD, ROW, Rows, fold

NEW = "_incload_new"
"""1 for a row whose key the table lacks, 0 for one that replaces a stored row."""
_RANK = "_incload_rank"


@dataclass(frozen=True)
class Changes:
    rows: Rows
    new: int

    @property
    def changed(self) -> int:
        return self.rows.count - self.new


@dataclass
class Comparer:
    db: Database
    layout: Layout
    target: Table
    existing: Schema | None
    """The table as it is now, which may lack some of the layout's columns."""
    cursor: Cursor | None
    horizons: Mapping[str, datetime] = field(default_factory=dict)

    def derive(self, query: Query, extra: Sequence[Column] = ()) -> Rows:
        """Keep the result of a query that selects the layout's columns, then ``extra``."""
        columns = [*self.layout.columns, *extra]
        table = self.db.catalog.scratch(columns)
        return Rows(table, self.db.bulk.insert_from(table, [column.name for column in columns], query), extra)

    def values(self, rows: sa.FromClause, extra: Sequence[Column] = ()) -> list[Expr]:
        return [rows.c[column.name] for column in (*self.layout.columns, *extra)]

    def same_key(self, left: sa.FromClause, right: sa.FromClause, keys: Sequence[str] | None = None) -> Expr:
        """Plain equality lets an index serve. The exact one decides."""
        conditions = []
        for column in map(self.layout.column, self.layout.keys if keys is None else keys):
            ours, theirs = left.c[column.name], right.c[column.name]
            conditions.append(ours == theirs)
            if column.type.kind is Kind.TEXT:
                conditions.append(
                    self.db.dialect.exact(ours, column.type) == self.db.dialect.exact(theirs, column.type)
                )
        return sa.and_(sa.true(), *conditions)

    def order(self, value: Expr) -> Expr:
        """A value of the cursor, in a form that sorts rightly."""
        assert self.cursor and self.layout.cursor
        return self.db.dialect.ordered(value, self.layout.column(self.layout.cursor).type, self.cursor.kind)

    def latest(self, rows: Rows) -> Rows:
        """One row per key: the last by cursor, then by place in the batch."""
        table = rows.table
        folded = self.layout.text_keys if FOLD in table.c else []
        key = [self._grouped(table, name) for name in self.layout.keys if name not in folded]
        key += [table.c[FOLD]] if folded else []
        if not self.db.sql.rows(
            sa.select(Sql("1")).select_from(table).group_by(*key).having(sa.func.count() > 1).limit(1)
        ):
            return rows
        order: list[Expr] = [table.c[ROW].desc()]
        if self.layout.cursor:
            cursor = table.c[self.layout.cursor]
            order = [flag(cursor.is_(None)), self.order(cursor).desc(), *order]
        values: dict[str, Expr] = {column.name: column for column in table.c}
        for column in self.layout.columns:
            if (omitted := absent(column.name)) in values:  # the last record that has the field decides
                first = sa.func.first_value(table.c[column.name])
                values[column.name] = first.over(partition_by=key, order_by=[table.c[omitted], *order])
                values[omitted] = sa.func.min(table.c[omitted]).over(partition_by=key)
        rank = sa.func.row_number().over(partition_by=key, order_by=order).label(_RANK)
        ranked = sa.select(*(value.label(name) for name, value in values.items()), rank).subquery("ranked")
        return self.derive(sa.select(*self.values(ranked, rows.extra)).where(ranked.c[_RANK] == 1), rows.extra)

    def _grouped(self, rows: sa.FromClause, name: str) -> Expr:
        return self.db.dialect.grouped(rows.c[name], self.layout.column(name).type)

    def normalised(self, rows: Rows) -> Rows:
        """Spell each key as the table does, where the two differ only by case."""
        if FOLD not in rows.table.c or self.existing is None:
            return rows
        db, table, text_keys = self.db, rows.table, self.layout.text_keys
        keys = [self.layout.column(name) for name in self.layout.keys]
        stored = db.bulk.read(sa.select(*(self.target.c[key.name] for key in keys)), keys)
        columns = [*keys, next(column for column in rows.extra if column.name == FOLD)]
        spellings = db.catalog.scratch(columns)
        db.bulk.write(spellings, columns, Spool(chunk.append_column(FOLD, fold(chunk, text_keys)) for chunk in stored))
        db.catalog.add_index(spellings, [FOLD])
        others = [name for name in self.layout.keys if name not in text_keys]
        alike = sa.and_(spellings.c[FOLD] == table.c[FOLD], self.same_key(spellings, table, others))
        best = [flag(self.same_key(spellings, table)).desc(), *(self._grouped(spellings, name) for name in text_keys)]
        values = [sa.func.coalesce(spellings.c[c.name], c).label(c.name) if c.name in text_keys else c for c in table.c]
        rank = sa.func.row_number().over(partition_by=table.c[ROW], order_by=best).label(_RANK)
        ranked = sa.select(*values, rank).select_from(table.outerjoin(spellings, alike)).subquery("ranked")
        return self.derive(sa.select(*self.values(ranked, rows.extra)).where(ranked.c[_RANK] == 1), rows.extra)

    def stored(self, name: str) -> Expr:
        return self.target.c[name] if self.existing and self.existing.find(name) else sa.null()

    def differs(self, rows: sa.FromClause, *, but: str | None = None) -> Expr:
        conditions = []
        for column in self.layout.columns:
            if column.name in self.layout.keys or column.name == but:
                continue
            incoming, stored = rows.c[column.name], self.stored(column.name)
            missing = isinstance(stored, sa.Null)
            differs = incoming.is_not(None) if missing else self.db.dialect.differs(incoming, stored, column.type)
            omitted = rows.c.get(absent(column.name))
            conditions.append(differs if omitted is None else sa.and_(omitted == 0, differs))
        return nested(conditions, lambda group: sa.or_(*group)) if conditions else sa.false()

    def changes(self, rows: Rows, replaces: Expr, among: Expr | None = None) -> Changes:
        """The rows that are new, or that replace a stored row. Only stored rows ``among`` those count."""
        table, target = rows.table, self.target
        matches = sa.and_(self.same_key(target, table), sa.true() if among is None else among)
        if self.existing and not self.existing.unique_on(self.layout.keys):
            self._refuse_repeated_keys(table, matches)
        is_new = target.c[self.layout.keys[0]].is_(None)
        values = []
        for column in self.layout.columns:
            omitted = table.c.get(absent(column.name))
            value = table.c[column.name]
            values.append(value if omitted is None else sa.case((omitted == 1, self.stored(column.name)), else_=value))
        extra = [column for column in rows.extra if column.name == ROW]
        query = sa.select(*values, *(table.c[column.name] for column in extra), flag(is_new))
        query = query.select_from(table.outerjoin(target, matches)).where(sa.or_(is_new, replaces))
        found = self.derive(query, [*extra, Column(NEW, self.db.dialect.store_type(BIGINT))])
        new = self.db.sql.scalar(sa.select(sa.func.sum(found.table.c[NEW]))) if found.count else 0
        return Changes(found, int(new))

    def _refuse_repeated_keys(self, rows: Table, matches: Expr) -> None:
        keys = [self.layout.column(name) for name in self.layout.keys]
        values = [rows.c[key.name] for key in keys]
        query = sa.select(*values).select_from(rows.join(self.target, matches))
        query = query.group_by(*values, *(self._grouped(rows, key.name) for key in keys)).having(sa.func.count() > 1)
        if repeated := self.db.bulk.records(query.limit(1), keys):
            shown = ", ".join(f"{name} = {value}" for name, value in repeated[0].items())
            raise DataError(
                f"{self.target.name} has more than one row with {shown}, so it is unclear which to update. "
                "Remove the repeats or choose other keys; nothing was loaded."
            )

    def refuse_changes_to_fixed(self, changes: Changes) -> None:
        rows = changes.rows.table
        for column in self.layout.columns:
            if column.fixed and column.name not in self.layout.keys:
                differs = self.db.dialect.differs(rows.c[column.name], self.target.c[column.name], column.type)
                if self.db.sql.exists(rows.join(self.target, self.same_key(self.target, rows)), differs):
                    raise DataError(
                        f"{self.target.name}.{column.name} is GENERATED ALWAYS AS IDENTITY, so it cannot take the "
                        "source's new value. Make it GENERATED BY DEFAULT; nothing was loaded."
                    )

    def refuse_other_time_formats(self, rows: Rows) -> None:
        """Where times are text, someone else's 10:00:00 would not match our 10:00:00.000000."""
        for name in self.layout.keys:
            type_, stored = self.layout.column(name).type, self.stored(name)
            if self.db.can.times_are_text and type_.kind in MOMENTS and not isinstance(stored, sa.Null):
                alike = self.db.dialect.among(stored, rows.table.c[name], type_)
                if other := self.db.sql.scalar(
                    sa.select(stored).where(alike, stored.not_in(sa.select(rows.table.c[name]))).limit(1)
                ):
                    raise DataError(
                        f"{self.target.name}.{name} is a key, and spells its times as {other!r}, which the source's "
                        "would not match. Respell them as a load into a new table does; nothing was loaded."
                    )

    def unseen(self, rows: Rows) -> Rows:
        """The rows whose keys the table lacks."""
        if self.existing is None:
            return rows
        joined = rows.table.outerjoin(self.target, self.same_key(self.target, rows.table))
        query = sa.select(*self.values(rows.table, rows.extra)).select_from(joined)
        return self.derive(query.where(self.target.c[self.layout.keys[0]].is_(None)), rows.extra)

    def surplus(self, rows: Rows, compared: Sequence[str], *among: Expr) -> Rows:
        """The rows beyond those that the table has: of three equal rows, where it has one, two."""
        table, target = rows.table, self.target
        if not compared:
            return rows
        # Equal rows have equal cursors, which narrows the search to what an index finds.
        searches: list[Expr] = [sa.true()]
        if (name := self.layout.cursor) and name in compared:
            searches = [
                self.db.dialect.among(target.c[name], table.c[name], self.layout.column(name).type),
                target.c[name].is_(None),
            ]
        stored = [self.stored(column.name) for column in self.layout.columns]
        held = [self.derive(sa.select(*stored).select_from(target).where(search, *among)) for search in searches]
        if not any(part.count for part in held):
            return rows
        sides = [sa.select(*self.values(part.table), Sql("0").label(NEW)) for part in held]
        both = sa.union_all(sa.select(*self.values(table), Sql("1").label(NEW)), *sides).subquery("sides")
        # Among rows that are equal as compared, those that are equal throughout are the ones that the table has.
        names = [column.name for column in self.layout.columns]
        ranked = self._balanced(both, names)
        if len(compared) < len(names):
            ranked = self._balanced(ranked, compared, ranked.c[_RANK])
        return self.derive(sa.select(*self.values(ranked)).where(ranked.c[_RANK] > 0))

    def _balanced(self, sides: sa.FromClause, names: Sequence[str], *order: Expr) -> sa.FromClause:
        """Stored rows count down and incoming rows up, so the balance is positive from the first surplus row on."""
        equal = [self._grouped(sides, name) for name in names]
        balance = sa.func.sum(sides.c[NEW] * 2 - 1).over(
            partition_by=equal, order_by=[sides.c[NEW], *order], rows=(None, 0)
        )
        return sa.select(*self.values(sides), sides.c[NEW], balance.label(_RANK)).subquery()

    def expired(self, rows: sa.FromClause) -> Expr | None:
        """Rows that retention has deleted, or would."""
        conditions = []
        for column in self.layout.columns:
            if cutoff := self.horizons.get(column.name):
                conditions.append(older(self.db, rows.c[column.name], column, cutoff))
        return flag(sa.or_(*conditions)) == 1 if conditions else None

    def top(self, rows: sa.FromClause, columns: Sequence[Column], *conditions: Expr) -> dict[str, Any] | None:
        """Those columns of the row with the highest cursor."""
        if not (self.cursor and self.layout.cursor and columns):
            return None
        query = sa.select(*(rows.c[column.name] for column in columns)).where(*conditions)
        type_ = self.layout.column(self.layout.cursor).type
        found = self.db.bulk.records(
            self.db.dialect.top(query, rows.c[self.layout.cursor], type_, self.cursor.kind), columns
        )
        return found[0] if found else None

    def not_older(self, rows: sa.FromClause, *, stale: bool, reach: Any, only_after: datetime | None) -> Expr:
        """Whether an incoming row may replace the stored one.

        A lower cursor wins up to ``reach``: a transaction that began earlier can write a row last.
        """
        if not (name := self.layout.cursor) or isinstance(self.stored(name), sa.Null):
            return sa.false() if stale else sa.true()
        incoming, stored = self.order(rows.c[name]), self.order(self.target.c[name])
        if stale:
            return incoming > stored
        ours: Expr = sa.false() if reach is None else stored <= self.order(bind(reach))
        if only_after and self.cursor:
            ceiling = self.cursor.ceiling(only_after)
            ours &= (
                sa.false()
                if ceiling is None
                else self.db.dialect.at_least(self.target.c[name], self.cursor.kind, ceiling)
            )
        return sa.or_(incoming >= stored, incoming.is_(None), stored.is_(None), ours)


def older(db: Database, value: Expr, column: Column, cutoff: datetime) -> Expr:
    """Rows from before the cutoff. Those with no usable time are not."""
    kind = column.type.kind if column.type.kind in MOMENTS else Kind.TIMESTAMP
    before = db.dialect.below(value, kind, Cursor(column.name, kind).parse(cutoff, "The cutoff"))
    return sa.and_(before, sa.not_(db.dialect.null_cursor(value, column, kind)))
