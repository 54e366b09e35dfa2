"""Compares staged rows with each other and with the table, inside the database. It writes only scratch tables."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.batch import FILE
from airflow_incload.core.cursor import Cursor
from airflow_incload.core.errors import ConfigError, DataError
from airflow_incload.core.layout import Layout
from airflow_incload.core.ownership import STREAM
from airflow_incload.core.schema import BIGINT, Column, Kind, Schema
from airflow_incload.core.spool import Spool
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Query, Sql, Table, bind, flag, nested
from airflow_incload.write.omissions import Omissions
from airflow_incload.write.stager import FOLD, ROW, extra_columns, fold

NEW = "_incload_new"
"""1 for a row whose key the table lacks, 0 for one that replaces a stored row."""
COPIES = "_incload_copies"
_RANK = "_incload_rank"


def owned_or_unclaimed(table: Table, owner: str) -> Expr:
    """The condition for stored rows that may be this owner's. In a table without an owner column, all of them may."""
    column = table.c.get(STREAM)
    return sa.true() if column is None else sa.or_(column == bind(owner), column.is_(None))


@dataclass(frozen=True)
class Rows:
    """Rows in a scratch table, under the target's column names."""

    table: Table
    count: int
    extra: Sequence[Column] = ()
    """The scratch table's columns other than the target's."""
    updates: int = 0

    @property
    def inserts(self) -> int:
        return self.count - self.updates

    @property
    def is_insert(self) -> Expr:
        return self.table.c[NEW] == 1 if NEW in self.table.c else sa.true()


@dataclass(frozen=True)
class RowIdentity:
    """One row's keys and cursor."""

    is_new: bool
    row: dict[str, Any]
    cursor: Any


@dataclass(frozen=True)
class Comparer:
    db: Database
    layout: Layout
    target: Table
    existing: Schema | None
    """The table as it is now, which may lack some of the layout's columns."""
    cursor: Cursor | None

    @cached_property
    def omissions(self) -> Omissions:
        return Omissions(self.layout)

    def only(self, names: Sequence[str]) -> Comparer:
        """A comparer for rows that have only the named columns."""
        return replace(self, layout=self.layout.only(names))

    def derive(self, query: Query | sa.CompoundSelect[Any], extra: Sequence[Column] = ()) -> Rows:
        """Store a query's result in a new scratch table. It must select the layout's columns, then ``extra``."""
        columns = [*self.layout.columns, *extra]
        table = self.db.catalog.scratch(columns)
        return self.rows(table, self.db.bulk.insert_from(table, [column.name for column in columns], query), extra)

    def rows(self, table: Table, count: int, extra: Sequence[Column]) -> Rows:
        if not (count and NEW in table.c):
            return Rows(table, count, extra)
        inserts = self.db.sql.scalar(sa.select(sa.func.sum(table.c[NEW])))
        return Rows(table, count, extra, updates=count - int(inserts))

    def subset(self, rows: Rows, *conditions: Expr) -> Rows:
        return self.derive(sa.select(*self.values(rows.table, rows.extra)).where(*conditions), rows.extra)

    def none_of(self, rows: Rows) -> Rows:
        return self.subset(rows, sa.false())

    def without(self, rows: Rows, condition: Expr) -> Rows:
        """Leave out the rows for which the condition is true, not NULL. The rows are copied only if there are any."""
        return self.subset(rows, flag(condition) == 0) if self.db.sql.exists(rows.table, condition) else rows

    def values(self, rows: sa.FromClause, extra: Sequence[Column] = ()) -> list[Expr]:
        return [rows.c[column.name] for column in (*self.layout.columns, *extra)]

    def same_key(self, left: sa.FromClause, right: sa.FromClause, keys: Sequence[str] | None = None) -> Expr:
        """Match on the keys. Text is compared twice: plainly, so that an index is used, and exactly, to decide."""
        conditions = []
        exact = self.db.dialect.exact
        if keys is None:
            keys = self.layout.keys
        for column in map(self.layout.column, keys):
            ours = left.c[column.name]
            theirs = right.c[column.name]
            conditions.append(ours == theirs)
            if column.type.kind is Kind.TEXT and column.name not in self.layout.loose_text_keys:
                conditions.append(exact(ours, column.type) == exact(theirs, column.type))
        return sa.and_(sa.true(), *conditions)

    @property
    def exact_keys(self) -> set[str]:
        """The key columns that match only identical values.

        An update must also write the other key columns, as when 1.0 becomes 1.00.
        """
        exact = set(self.layout.text_keys) - set(self.layout.loose_text_keys)
        for column in map(self.layout.column, self.layout.keys):
            value: Expr = sa.column(column.name)
            if column.type.kind is not Kind.TEXT and self.db.dialect.exact(value, column.type) is value:
                exact.add(column.name)
        return exact

    def has_key(self, among: Table, row: sa.FromClause) -> Expr:
        return sa.exists(sa.select(Sql("1")).select_from(among).where(self.same_key(among, row)).correlate(row))

    def listed_in(self, keys: Table, names: Sequence[str]) -> list[Expr]:
        """The conditions for the stored rows whose keys are in ``keys``. The first only lets an index be used."""
        stored = [self.target.c[name] for name in names]
        listed = [keys.c[name] for name in names]
        return [self.db.dialect.key_prefilter(stored, listed), self.has_key(keys, self.target)]

    def order(self, value: Expr) -> Expr:
        """A cursor value in a form that sorts correctly."""
        assert self.cursor and self.layout.cursor
        return self.db.dialect.ordered(value, self.layout.column(self.layout.cursor).type, self.cursor.kind)

    def latest(self, rows: Rows) -> Rows:
        """One row per key: the last by cursor, then by place in the batch."""
        table = rows.table
        extra = rows.extra
        repeats = sa.select(Sql("1")).select_from(table).group_by(*self._key(table)).having(sa.func.count() > 1)
        if not self.db.sql.rows(repeats.limit(1)):
            return rows
        words = list(self.omissions.words)
        if not words:
            return self.derive(self._last(rows, None), extra)
        # Each sparse column costs a sort, so only the repeated keys take part, and a few columns at a time.
        counted = sa.select(*table.c, sa.func.count().over(partition_by=self._key(table)).label(_RANK)).subquery()
        every = sa.select(*self.values(counted, extra))
        repeated = self.derive(every.where(counted.c[_RANK] > 1), extra)
        for word in words[:-1]:
            repeated = self.derive(sa.select(*self._filled(repeated, word)), extra)
        return self.derive(sa.union_all(every.where(counted.c[_RANK] == 1), self._last(repeated, words[-1])), extra)

    def repeated_keys(self, rows: Rows) -> sa.Subquery:
        """Each key that the rows have more than once, matched exactly, and its number of ``COPIES``."""
        keys = [rows.table.c[name] for name in self.layout.keys]
        exact_keys = [self._grouped(rows.table, name) for name in self.layout.keys]
        query = sa.select(*keys, sa.func.count().label(COPIES)).group_by(*keys, *exact_keys)
        return query.having(sa.func.count() > 1).subquery("repeated")

    def _key(self, table: Table) -> list[Expr]:
        folded = self.layout.text_keys if FOLD in table.c else []
        key = [self._grouped(table, name) for name in self.layout.keys if name not in folded]
        return [*key, table.c[FOLD]] if folded else key

    def _latest_first(self, table: Table) -> list[Expr]:
        if not self.layout.cursor:
            return [table.c[ROW].desc()]
        cursor = table.c[self.layout.cursor]
        return [flag(cursor.is_(None)), self.order(cursor).desc(), table.c[ROW].desc()]

    def _last(self, rows: Rows, word: str | None) -> sa.Select[Any]:
        values = self._filled(rows, word) if word else self.values(rows.table, rows.extra)
        rank = sa.func.row_number().over(partition_by=self._key(rows.table), order_by=self._latest_first(rows.table))
        ranked = sa.select(*values, rank.label(_RANK)).subquery("ranked")
        return sa.select(*self.values(ranked, rows.extra)).where(ranked.c[_RANK] == 1)

    def _filled(self, rows: Rows, word: str) -> list[Expr]:
        """Each row's values. Each sparse column of ``word`` comes from the key's last record that has the field."""
        table = rows.table
        bits = []
        values: dict[str, Expr] = {column.name: table.c[column.name] for column in (*self.layout.columns, *rows.extra)}
        key = self._key(table)
        order = self._latest_first(table)
        for name in self.omissions.words[word]:
            omitted = self.omissions.of(table, name)
            values[name] = sa.func.first_value(table.c[name]).over(partition_by=key, order_by=[omitted, *order])
            bits.append(sa.func.min(omitted).over(partition_by=key))
        values[word] = sum(bits[1:], bits[0])
        return [value.label(name) for name, value in values.items()]

    def _grouped(self, rows: sa.FromClause, name: str) -> Expr:
        return self.db.dialect.grouped(rows.c[name], self.layout.column(name).type)

    def normalised(self, rows: Rows) -> Rows:
        """Give each key the letter case that it has in the table, if the two differ only by case."""
        if FOLD not in rows.table.c or self.existing is None:
            return rows
        db = self.db
        table = rows.table
        text_keys = self.layout.text_keys
        keys = [self.layout.column(name) for name in self.layout.keys]
        stored = db.bulk.read(sa.select(*(self.target.c[key.name] for key in keys)), keys)
        columns = [*keys, next(column for column in rows.extra if column.name == FOLD)]
        spellings = db.catalog.scratch(columns)
        db.bulk.write(spellings, columns, Spool(chunk.append_column(FOLD, fold(chunk, text_keys)) for chunk in stored))
        db.catalog.add_index(spellings, [FOLD])
        others = [name for name in self.layout.keys if name not in text_keys]
        alike = sa.and_(spellings.c[FOLD] == table.c[FOLD], self.same_key(spellings, table, others))
        best = [flag(self.same_key(spellings, table)).desc(), *(self._grouped(spellings, name) for name in text_keys)]
        values: list[Expr] = []
        for value in table.c:
            if value.name in text_keys:
                values.append(sa.func.coalesce(spellings.c[value.name], value).label(value.name))
            else:
                values.append(value)
        rank = sa.func.row_number().over(partition_by=table.c[ROW], order_by=best).label(_RANK)
        ranked = sa.select(*values, rank).select_from(table.outerjoin(spellings, alike)).subquery("ranked")
        return self.derive(sa.select(*self.values(ranked, rows.extra)).where(ranked.c[_RANK] == 1), rows.extra)

    def stored(self, name: str) -> Expr:
        return self.target.c[name] if self.existing and self.existing.find(name) else sa.null()

    def differs(self, rows: sa.FromClause, *, but: Collection[str | None] = ()) -> Expr:
        conditions = []
        matched = self.exact_keys
        for column in self.layout.columns:
            if column.name in matched or column.name in but:
                continue
            incoming = rows.c[column.name]
            stored = self.stored(column.name)
            differs: Expr
            if isinstance(stored, sa.Null):
                differs = incoming.is_not(None)
            else:
                differs = self.db.dialect.differs(incoming, stored, column.type)
            if self.omissions.covers(rows, column.name):
                differs = sa.and_(self.omissions.of(rows, column.name) == 0, differs)
            conditions.append(differs)
        return nested(conditions, lambda group: sa.or_(*group)) if conditions else sa.false()

    def count_matches(self, rows: Rows, *conditions: Expr) -> int:
        """Count the rows whose keys are in the table, and that meet the conditions."""
        joined = rows.table.join(self.target, self.same_key(self.target, rows.table))
        return int(self.db.sql.scalar(sa.select(sa.func.count()).select_from(joined).where(*conditions)))

    def changes(self, rows: Rows, replaces: Expr, among: Expr) -> Rows:
        """The rows that are new, or for which ``replaces`` is true.

        Only stored rows that meet ``among`` are matched.
        """
        table = rows.table
        target = self.target
        matches = sa.and_(self.same_key(target, table), among)
        if self.existing and not self.existing.unique_on(self.layout.keys):
            self._refuse_repeated_keys(table, matches)
        is_new = target.c[self.layout.keys[0]].is_(None)
        values = []
        for column in self.layout.columns:
            value: Expr = table.c[column.name]
            if self.omissions.covers(table, column.name):
                value = sa.case((self.omissions.of(table, column.name) == 0, value), else_=self.stored(column.name))
            values.append(value)
        extra = [column for column in rows.extra if column.name == ROW]
        query = sa.select(*values, *(table.c[column.name] for column in extra), flag(is_new))
        query = query.select_from(table.outerjoin(target, matches)).where(sa.or_(is_new, replaces))
        return self.derive(query, [*extra, *extra_columns(self.db, [NEW])])

    def _refuse_repeated_keys(self, rows: Table, matches: Expr) -> None:
        keys = [self.layout.column(name) for name in self.layout.keys]
        values = [rows.c[key.name] for key in keys]
        query = sa.select(*values).select_from(rows.join(self.target, matches))
        query = query.group_by(*values, *(self._grouped(rows, key.name) for key in keys)).having(sa.func.count() > 1)
        if repeated := self.db.bulk.records(query.limit(1), keys):
            shown = ", ".join(f"{name} = {value}" for name, value in repeated[0].items())
            raise DataError(
                f"{self.target.name} has more than one row with {shown}, so it is unclear which to update. "
                "Remove the repeats, or set keys to the columns that tell them apart; nothing was loaded."
            )

    def unseen(self, rows: Rows, *among: Expr) -> Rows:
        """The rows whose keys the table lacks."""
        if self.existing is None:
            return rows
        joined = rows.table.outerjoin(self.target, sa.and_(self.same_key(self.target, rows.table), *among))
        query = sa.select(*self.values(rows.table, rows.extra)).select_from(joined)
        return self.derive(query.where(self.target.c[self.layout.keys[0]].is_(None)), rows.extra)

    def surplus(self, rows: Rows, compared: Sequence[str], *among: Expr) -> Rows:
        """The rows that the table lacks. If there are three identical rows and the table has one, it lacks two."""
        if not (compared and rows.count and self.existing):
            return rows
        stored = [self.derive(query) for query in self._maybe_equal(rows.table, compared, among)]
        if not any(part.count for part in stored):
            return rows
        return self.derive(self._surplus_query(rows.table, [part.table for part in stored], compared))

    def has_surplus(self, rows: Rows, compared: Sequence[str], *among: Expr) -> bool:
        """Whether ``surplus`` would find rows. It creates no ordinary table, which could commit the load's writes."""
        if self.db.can.temporary_tables:  # scratch copies, since MySQL cannot open a temporary table twice in a query
            return bool(self.surplus(rows, compared, *among).count)
        stored = [query.subquery() for query in self._maybe_equal(rows.table, compared, among)]
        if not (compared and stored):
            return True
        return self.db.sql.exists(self._surplus_query(rows.table, stored, compared).subquery())

    def _maybe_equal(self, rows: Table, compared: Sequence[str], among: Sequence[Expr]) -> list[Query]:
        """Queries for the stored rows that might equal these. They search by file, cursor or key, to use an index."""
        searches: list[Expr] = [sa.true()]
        search_columns = [each for each in (FILE, self.layout.cursor, *self.layout.keys) if each and each in compared]
        if search_columns:
            indexed = self.db.catalog.indexed_columns(self.target)
            name = next((name for name in search_columns if name in indexed), search_columns[0])
            self.db.catalog.expect_joins(self.target, [name])
            stored = self.stored(name)
            searches = []
            if not isinstance(stored, sa.Null):
                searches.append(self.db.dialect.among(stored, rows.c[name], self.layout.column(name).type))
            if self.db.sql.exists(rows, rows.c[name].is_(None)):
                searches.append(stored.is_(None))
        values = [self.stored(name).label(name) for name in self.layout.names]
        return [sa.select(*values).select_from(self.target).where(search, *among) for search in searches]

    def _surplus_query(self, rows: Table, stored: Sequence[sa.FromClause], compared: Sequence[str]) -> Query:
        sides = [sa.select(*self.values(part), Sql("0").label(NEW)) for part in stored]
        both = sa.union_all(sa.select(*self.values(rows), Sql("1").label(NEW)), *sides).subquery("sides")
        # If several rows are equal in the compared columns, match first those that are equal in every column.
        ranked = self._with_running_balance(both, self.layout.names)
        if len(compared) < len(self.layout.names):
            ranked = self._with_running_balance(ranked, compared, ranked.c[_RANK])
        return sa.select(*self.values(ranked)).where(ranked.c[_RANK] > 0)

    def _with_running_balance(self, sides: sa.FromClause, names: Sequence[str], *order: Expr) -> sa.FromClause:
        """Add a running balance: -1 for each stored row, then +1 for each incoming row.

        It is positive on surplus rows.
        """
        equal = [self._grouped(sides, name) for name in names]
        balance = sa.func.sum(sides.c[NEW] * 2 - 1).over(
            partition_by=equal, order_by=[sides.c[NEW], *order], rows=(None, 0)
        )
        return sa.select(*self.values(sides), sides.c[NEW], balance.label(_RANK)).subquery()

    def extremes(self, rows: Table, count: int, *conditions: Expr, highest: bool = True) -> Answer[list[RowIdentity]]:
        """The rows with the highest cursors, or with the lowest."""
        name = self.layout.cursor
        if not (self.cursor and name):
            return Answer.of([])
        value = rows.c[name]
        query = self._identifying(rows).where(*conditions)
        if highest:
            query = self.db.dialect.top(query, value, self.layout.column(name).type, self.cursor.kind)
        else:
            query = query.where(~self.db.dialect.null_cursor(value, self.layout.column(name), self.cursor.kind))
            query = query.order_by(self.order(value))
        return self._found(query.limit(count))

    def any_rows(self, rows: Table, count: int, *conditions: Expr) -> Answer[list[RowIdentity]]:
        return self._found(self._identifying(rows).where(*conditions).limit(count))

    def for_identities(self) -> Rows:
        """An empty scratch table with just the columns that ``extremes`` and ``any_rows`` read."""
        extra = extra_columns(self.db, [NEW])
        return Rows(self.db.catalog.scratch([*self._identity, *extra]), 0, extra)

    @property
    def _identity(self) -> list[Column]:
        names = [*self.layout.keys, self.layout.cursor, FILE]
        return [column for column in self.layout.columns if column.name in names]

    def _identifying(self, rows: Table) -> Query:
        is_new = rows.c[NEW] if NEW in rows.c else Sql("1")
        return sa.select(*(rows.c[column.name] for column in self._identity), is_new.label(NEW)).select_from(rows)

    def _found(self, query: Query) -> Answer[list[RowIdentity]]:
        def identity(row: dict[str, Any]) -> RowIdentity:
            is_new = bool(row.pop(NEW))
            return RowIdentity(is_new, row, self.parse(row.get(self.layout.cursor or "")))

        records = self.db.bulk.read_ahead(query, [*self._identity, Column(NEW, BIGINT)])
        return records.then(lambda rows: list(map(identity, rows)))

    def parse(self, value: Any) -> Any:
        """Convert a stored cursor value to the source's type. None if it does not sort, as with NaN."""
        if self.cursor is None:
            return None
        try:
            parsed = Cursor(self.cursor.name, self.cursor.kind).parse(value, "")
        except ConfigError:
            return None
        if isinstance(parsed, float | Decimal) and not math.isfinite(parsed):
            return None
        return parsed
