"""The questions that are asked of a source's cursor column."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from airflow_incload.core.cursor import Cursor
from airflow_incload.core.modes import LOAD_NUMBER
from airflow_incload.core.schema import MOMENTS, NUMBERS, Column
from airflow_incload.core.watermark import Position
from airflow_incload.engines import checksums, statements
from airflow_incload.engines.statements import Expr, Query, bind

if TYPE_CHECKING:
    from airflow_incload.sources.sql.reader import SqlReader

_MOST_TIES = 1000


@dataclass
class CursorColumn:
    reader: SqlReader
    column: Column
    cursor: Cursor

    def __post_init__(self) -> None:
        self.db, self.kind = self.reader.db, self.cursor.kind

    @property
    def value(self) -> Expr:
        return self.reader.relation.c[self.column.name]

    @property
    def null_cursor(self) -> Expr:
        return self.db.dialect.null_cursor(self.value, self.column, self.kind)

    def start(self, watermark: Any, floor: Any = None) -> Any:
        if self.column.name == LOAD_NUMBER and watermark not in (None, floor):
            return watermark + 1  # a load's rows commit together, so none can follow with its number
        return self.cursor.reread_from(watermark, floor)

    def _at_least(self, bound: Any) -> Expr:
        return sa.true() if bound is None else self.db.dialect.at_least(self.value, self.kind, bound)

    def _above(self, bound: Any) -> Expr:
        if self.kind in MOMENTS:
            return self._at_least(self.cursor.span(bound)[1])
        return sa.and_(self._at_least(bound), self.value != bind(bound))

    def read_from(self, start: Any) -> Expr:
        """A row with no usable cursor is read every time."""
        return sa.or_(self._at_least(start), self.null_cursor)

    def present(self, start: Any, now: datetime) -> Query:
        """The cursors that may become the watermark."""
        query = self.reader.select([self.column.name], self._at_least(start), sa.not_(self.null_cursor))
        ceiling = self.cursor.ceiling(now)
        return query if ceiling is None else query.where(self.db.dialect.below(self.value, self.kind, ceiling))

    def highest(self, present: Query, lowest: Any) -> Any:
        if not (
            rows := self.db.bulk.records(
                self.db.dialect.top(present, self.value, self.column.type, self.kind), [self.column]
            )
        ):
            return lowest
        top = rows[0][self.column.name]
        if self.kind in NUMBERS and not Decimal(top).is_finite():  # NaN sorts above every number
            return self.highest(present.where(self.value < bind(top)), lowest)
        top = self.cursor.parse(top, f"A value of {self.column.name}")
        return top if lowest is None or isinstance(top, str) else max(top, lowest)

    def edge(self, watermark: Any) -> dict[str, Any]:
        """What the next read will see again, in brief. While it stays the same, all of that has been loaded."""
        again = self.null_cursor if watermark is None else self.read_from(self.start(watermark))
        counts = statements.count(self.reader.relation, *self.reader.filters, again)
        [(reread, null_cursor)] = self.db.sql.rows(counts.add_columns(sa.func.sum(statements.flag(self.null_cursor))))
        edge = {"unstamped": int(null_cursor)} if null_cursor else {}
        return edge if watermark is None else {**edge, "reread": reread, "ties": self._ties(watermark)}

    def _ties(self, watermark: Any) -> int | None:
        """A checksum of the rows at the watermark, if they are few."""
        if not self.db.can.checksums:
            return None
        tied = self.reader.select(self.reader.schema.names, self._at_least(watermark), sa.not_(self._above(watermark)))
        mark = checksums.checksum(self.db, self.reader.cells(self.reader.schema.names))
        found = self.db.sql.rows(tied.with_only_columns(mark, maintain_column_froms=True).limit(_MOST_TIES + 1))
        return sum(int(mark or 0) for (mark,) in found) if len(found) <= _MOST_TIES else None

    def pending(self, saved: Position) -> Expr:
        watermark = self.cursor.parse(saved.watermark, "The watermark")
        settled = not saved.held and saved.memo.get("ties") is not None and saved.memo["ties"] == self._ties(watermark)
        return sa.or_(self._above(watermark) if settled else self._at_least(watermark), self.null_cursor)

    def has_new_rows(self, saved: Position, floor: Any) -> bool:
        watermark = self.cursor.parse(saved.watermark, "The watermark")
        if "reread" not in saved.memo or saved.held:
            return self.db.sql.exists(
                self.reader.relation, *self.reader.filters, self.read_from(self.start(watermark, floor))
            )
        later = self.present(watermark, self.db.sql.now()).where(self._above(watermark))
        return self.db.sql.exists(later.subquery("later")) or not self.edge(watermark).items() <= saved.memo.items()
