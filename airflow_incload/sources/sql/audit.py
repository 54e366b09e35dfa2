"""A SQL source as a reconciliation sees it: in one snapshot, range by range."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import sqlalchemy as sa

from airflow_incload.core.batch import Extraction, Reading
from airflow_incload.core.ports import Ranges
from airflow_incload.core.schema import Schema
from airflow_incload.core.watermark import Position
from airflow_incload.engines import checksums, statements
from airflow_incload.engines.database import QueryRows
from airflow_incload.engines.statements import Expr

if TYPE_CHECKING:
    from airflow_incload.sources.sql.reader import SqlReader


@dataclass
class SqlAudit:
    """Implements ``core.ports.Audit``."""

    reader: SqlReader
    saved: Position | None

    def __post_init__(self) -> None:
        reader, floor = self.reader, self.reader.scope.floor
        self.db, self.schema, self.scope = reader.db, reader.schema, reader.scope
        self.db.sql.begin_read()
        self._pending = statements.flag(reader.pending(self.saved) if self.saved else sa.false()) == 1
        self.reading = Reading(self.db.sql.now(), cursor=reader.cursor, range="repair", current=True)
        self._in_scope: list[Expr] = []
        if floor is not None and reader.cursor:
            value = reader.relation.c[reader.cursor.name]
            self._in_scope.append(sa.or_(value.is_(None), self.db.dialect.at_least(value, reader.cursor.kind, floor)))

    def summary(self, by: Sequence[str], names: Sequence[str]) -> dict[int, tuple[int, int]] | None:
        if not self.db.can.checksums:
            return None
        rows = self.reader.select(names, *self._in_scope)
        return checksums.summary(self.db, rows, self.reader.cells(by), self.reader.cells(names))

    def pending(self) -> int:
        return int(
            self.db.sql.scalar(
                statements.count(self.reader.relation, *self.reader.filters, *self._in_scope, self._pending)
            )
        )

    def rows(self, by: Sequence[str], ranges: Ranges) -> Extraction:
        query = self.reader.select(self.schema.names, *self._in_scope, sa.not_(self._pending), self._within(by, ranges))
        return Extraction(self.schema, QueryRows(self.db, query, self.schema.columns, last=False), self.reading)

    def keys(self, by: Sequence[str], ranges: Ranges) -> Extraction:
        schema = Schema(tuple(self.schema.get(name, "The key") for name in by))
        query = sa.select(*(self.reader.relation.c[name] for name in by)).where(self._within(by, ranges))
        return Extraction(schema, QueryRows(self.db, query, schema.columns, last=False), self.reading)

    def is_empty(self) -> bool:
        return not self.db.sql.exists(self.reader.relation)

    def close(self) -> None:
        self.db.sql.rollback()

    def _within(self, by: Sequence[str], ranges: Ranges) -> Expr:
        return checksums.in_ranges(self.db, self.reader.cells(by), ranges)
