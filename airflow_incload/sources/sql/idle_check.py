"""Asks a SQL source, in one query, whether a table is still as its last load left it."""

from __future__ import annotations

from datetime import datetime
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.ports import TargetFacts
from airflow_incload.core.schema import BIGINT, Kind
from airflow_incload.core.stored import in_utc
from airflow_incload.core.watermark import Position
from airflow_incload.engines.statements import Expr, Query, Sql
from airflow_incload.sources.sql.cursor_column import CursorColumn
from airflow_incload.sources.sql.recheck import summarised_columns

_EXACT_AS_TEXT = (Kind.INTEGER, Kind.DECIMAL, Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ)


def _any_row_meets(condition: Expr) -> Sql:
    return Sql("count(CASE WHEN ", condition, " THEN 1 END) > 0")


class IdleCheck:
    """One table's idle check. Creating it queues the query. The database must be able to compute checksums."""

    def __init__(self, column: CursorColumn, target_facts: TargetFacts, position: Position) -> None:
        self.column = column
        self.position = position
        self.watermark = column.cursor.parse(position.watermark, "The watermark")
        self._rechecked_columns = summarised_columns(column, target_facts)
        self._answer = column.db.sql.queue_read(self._scan() if position.lacks_index else self._query())

    def _query(self) -> Sql:
        """The check's query. It selects NULL, and computes no checksum, unless the watermark is the highest cursor."""
        column = self.column
        passed = self._has_rows(column.above(self.watermark))
        reached = self._has_rows(column.at_least(self.watermark))
        totals = column.db.dialect.joined(self._totals())
        return Sql("SELECT CASE WHEN ", passed, " THEN NULL WHEN ", reached, " THEN ", totals, " END")

    def _has_rows(self, condition: Expr) -> Sql:
        """A test for matching rows. It uses ORDER BY and LIMIT, so that the database takes the cursor's index.

        For EXISTS, PostgreSQL scans the table if many rows match, although the latest rows lie at its very end.
        """
        column = self.column
        first = column.relation.select([column.column.name], condition).order_by(column.value).limit(1)
        return Sql("(", first, ") IS NOT NULL")

    def _scan(self) -> Query:
        """The check for a cursor without an index.

        It gives the result of ``_query`` and the highest cursor in one scan.
        """
        column = self.column
        summaries = self.column.summaries
        dialect = self.column.db.dialect
        totals = [summaries.total_of(Sql("1"), column.is_null)]
        totals += summaries.as_aggregates(column.relation.schema.names, column.at_boundary(self.watermark))
        wanted = [column.read_from(column.start(self.watermark, column.floor))]
        if self.position.watched:
            latest = self.position.watched[-1]
            totals += summaries.as_aggregates(self._rechecked_columns, column.within(latest.span))
            wanted.append(column.within(latest.span))
        passed = _any_row_meets(column.above(self.watermark))
        reached = _any_row_meets(column.at_least(self.watermark))
        text = Sql("CASE WHEN ", passed, " THEN NULL WHEN ", reached, " THEN ", dialect.joined(totals), " END")
        top: Expr = Sql("NULL")
        if column.column.type.kind is column.kind and column.kind in _EXACT_AS_TEXT:
            top = dialect.as_text(sa.func.max(column.value), column.column.type)
        query = sa.select(text, top).select_from(column.relation.rows)
        return query.where(*column.relation.filters, sa.or_(*wanted))

    def highest(self, now: datetime) -> Any:
        """The candidate for the watermark, or None if the check did not find a usable one."""
        cursor = self.column.cursor
        [row] = self._answer.get()
        text = row[1] if len(row) > 1 else None  # only ``_scan`` selects it
        if not text or not text[-1].isdigit():  # such as NaN, infinity or a year BC
            return None
        try:
            value = in_utc(datetime.fromisoformat(text)) if cursor.kind is Kind.TIMESTAMPTZ else text
            top = cursor.parse(value, "A cursor")
            ceiling = cursor.ceiling(now)
        except ValueError:
            return None
        is_in_future = ceiling is not None and top >= ceiling
        return None if top < self.watermark or is_in_future else top

    def _totals(self) -> list[Expr]:
        column = self.column
        summaries = self.column.summaries
        totals = [
            column.db.dialect.as_text(Sql("(", column.counting_nulls(), ")"), BIGINT),
            summaries.as_subquery(column.relation.schema.names, column.at_boundary(self.watermark)),
        ]
        if self.position.watched:
            totals.append(summaries.as_subquery(self._rechecked_columns, column.within(self.position.watched[-1].span)))
        return totals

    def null_cursors_if_idle(self) -> int | None:
        """The count of NULL cursors, or None if the table has changed."""
        [(text, *_)] = self._answer.get()
        if text is None:
            return None
        column = self.column
        position = self.position
        nulls, count, checksum, *latest = text.split("|")
        summary = column.summaries.from_texts([count, checksum], column.relation.schema.names)
        if column.as_boundary(summary, self.watermark) != position.source_state["boundary"]:
            return None
        if latest and column.summaries.from_texts(latest, self._rechecked_columns) != position.watched[-1].summary:
            return None
        return int(nulls)
