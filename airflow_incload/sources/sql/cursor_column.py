"""The conditions and queries on a SQL source's cursor column."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.cursor import Cursor
from airflow_incload.core.facts import Span
from airflow_incload.core.modes import LOAD_NUMBER
from airflow_incload.core.schema import MOMENTS, NUMBERS
from airflow_incload.core.stream import digest
from airflow_incload.engines import statements
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.statements import Expr, Query, bind
from airflow_incload.sources.sql.boundary import Boundary
from airflow_incload.sources.sql.relation import Relation
from airflow_incload.sources.sql.summaries import Summaries

MOST_LOCATED = 50_000
"""How many rows a query may select by their physical locations. With more rows, it scans the table again."""


class CursorColumn:
    def __init__(self, relation: Relation) -> None:
        request = relation.request
        self.relation = relation
        self.db = relation.db
        self.column = relation.available.get(request.cursor or "", "The cursor")
        self.kind = self.db.dialect.cursor_kind(relation.rows, self.column)
        self.cursor = Cursor(self.column.name, self.kind, request.lookback, request.cursor_timezone)
        self.floor = self.cursor.parse(request.initial_value, "initial_value")
        self.summaries = Summaries(relation)
        self._located: tuple[Any, Expr] | None = None
        """A cursor value, and a condition that needs no scan to select the rows from there on and NULL cursors."""

    def lacks_index(self) -> bool:
        table = self.relation.table
        return table is not None and self.column.name not in self.db.catalog.indexed_columns(table)

    @contextmanager
    def located_from(self, bound: Any) -> Iterator[None]:
        """Locate the rows from ``bound`` on in one scan, so that conditions built inside the block need no scan.

        Use those conditions only in the current snapshot.
        """
        table = self.relation.table
        locator = None if table is None else self.db.locator(table, self.relation.available)
        if locator is not None:
            query = sa.select(locator.place).select_from(self.relation.rows)
            query = query.where(*self.relation.filters, self.read_from(bound)).limit(MOST_LOCATED + 1)
            places = [place for (place,) in self.db.sql.rows(query)]
            if len(places) <= MOST_LOCATED:
                condition = locator.among(places) if places else sa.false()
                self._located = bound, condition
        try:
            yield
        finally:
            self._located = None

    @property
    def value(self) -> Expr:
        return self.relation.rows.c[self.column.name]

    @property
    def is_null(self) -> Expr:
        """True for NULL, and for values that cannot be ordered, such as a zero date."""
        return sa.and_(self._is_null, self._located[1]) if self._located else self._is_null

    @property
    def _is_null(self) -> Expr:
        return self.db.dialect.null_cursor(self.value, self.column, self.kind)

    def start(self, watermark: Any, floor: Any = None) -> Any:
        if self.column.name == LOAD_NUMBER and watermark not in (None, floor):
            return watermark + 1  # a load commits all of its rows at once, so none comes late
        return self.cursor.reread_from(watermark, floor)

    def at_least(self, bound: Any) -> Expr:
        if bound is None:
            return sa.true()
        condition = self.db.dialect.at_least(self.value, self.kind, bound)
        if self._located and bound >= self._located[0]:
            return sa.and_(condition, self._located[1])
        return condition

    def above(self, bound: Any) -> Expr:
        if self.kind in MOMENTS:
            return self.at_least(self.cursor.span(bound)[1])
        return sa.and_(self.at_least(bound), self.value != bind(bound))

    def within(self, span: Span) -> Expr:
        conditions = [sa.not_(self._is_null) if span.start is None else self.at_least(span.start)]
        if span.inclusive and self.kind not in MOMENTS:
            conditions.append(self.db.dialect.below(self.value, self.kind, span.end) | (self.value == bind(span.end)))
        elif span.end is not None:
            end = self.cursor.span(span.end)[1] if span.inclusive else span.end
            conditions.append(self.db.dialect.below(self.value, self.kind, end))
        return sa.and_(*conditions)

    def read_from(self, start: Any) -> Expr:
        return sa.or_(self.at_least(start), self.is_null)

    def candidates(self, start: Any, now: datetime) -> Query:
        """A query for the cursor values that may become the watermark: from ``start`` on, and not in the future."""
        within = self.within(Span(start, self.cursor.ceiling(now)))
        return self.relation.select([self.column.name], within, sa.not_(self._is_null))

    def queue_highest(self, query: Query) -> Answer[Any] | None:
        """Queue the query of ``highest`` before the snapshot begins.

        None if the engine must run it inside the snapshot.
        """
        answer = self.db.queue_candidate(self._top(query), self.column)
        if answer is None:
            return None
        return answer.then(lambda rows: self._finite(query, self._first_of(rows)))

    def highest(self, query: Query) -> Any:
        return self._finite(query, self.first(self._top(query)))

    def _top(self, query: Query) -> Query:
        return self.db.dialect.top(query, self.value, self.column.type, self.kind)

    def _finite(self, query: Query, top: Any) -> Any:
        if self._is_nan_or_infinite(top):  # NaN sorts above every number
            return self.highest(query.where(self.value < bind(top)))
        return top

    def _is_nan_or_infinite(self, value: Any) -> bool:
        return value is not None and self.kind in NUMBERS and not Decimal(value).is_finite()

    def first(self, query: Query) -> Any:
        return self._first_of(self.db.bulk.records(query.limit(1), [self.column]))

    def queue_first(self, query: Query) -> Answer[Any]:
        """Like ``first``. Call it in a snapshot."""
        return self.db.bulk.read_ahead(query.limit(1), [self.column]).then(self._first_of)

    def _first_of(self, rows: list[dict[str, Any]]) -> Any:
        value = rows[0][self.column.name] if rows else None
        if self._is_nan_or_infinite(value):
            return value
        return self.cursor.parse(value, f"A value of {self.column.name}")

    def queue_null_count(self) -> Answer[int]:
        return self.db.sql.queue_rows(self.counting_nulls()).then(lambda rows: int(rows[0][0]))

    def counting_nulls(self) -> Query:
        return statements.count(self.relation.rows, *self.relation.filters, self.is_null)

    def queue_boundary(self, watermark: Any) -> Answer[Boundary]:
        def as_boundary(summaries: tuple[str, list[str]]) -> Boundary:
            whole, parts = summaries
            basis = self.as_boundary("", watermark)
            return Boundary(whole + basis, tuple(digest(part, basis, length=12) for part in parts))

        return self.summaries.queue_in_parts(self.relation.schema.names, self.at_boundary(watermark)).then(as_boundary)

    def in_boundary_parts(self, watermark: Any, parts: Sequence[int]) -> Expr:
        return sa.and_(self.at_boundary(watermark), self.summaries.in_parts(self.relation.schema.names, parts))

    def at_boundary(self, watermark: Any) -> Expr:
        return sa.or_(self.within(self._lookback(watermark)), self.is_null)

    def as_boundary(self, summary: str, watermark: Any) -> str:
        """The summary with a digest of the lookback range and the column types, so that a change to either shows."""
        types = [(column.name, str(column.type)) for column in self.relation.schema.columns]
        return f"{summary}/{digest(self._lookback(watermark), types, length=8)}"

    def _lookback(self, watermark: Any) -> Span:
        return Span(self.start(watermark, self.floor), watermark, inclusive=True)
