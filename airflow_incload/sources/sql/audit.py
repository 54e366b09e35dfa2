"""A SQL source as reconcile reads it: in one snapshot, one range of keys at a time."""

from __future__ import annotations

from collections.abc import Sequence

from airflow_incload.core.batch import PENDING, Extraction, Reading
from airflow_incload.core.ports import Ranges
from airflow_incload.core.schema import BIGINT, Column
from airflow_incload.engines import checksums
from airflow_incload.engines.database import QueryRows
from airflow_incload.engines.statements import Expr, flag
from airflow_incload.sources.sql import row_filter
from airflow_incload.sources.sql.cursor_column import CursorColumn
from airflow_incload.sources.sql.relation import Relation


class SqlAudit:
    """Implements ``core.ports.Audit``. The caller has already begun the snapshot."""

    def __init__(self, relation: Relation, column: CursorColumn | None, is_pending: Expr) -> None:
        self.relation, self.db, self.schema, self._is_pending = relation, relation.db, relation.schema, is_pending
        self.reading = Reading(
            self.db.sql.now(), cursor=column.cursor if column else None, range="repair", current=True
        )
        self._in_scope = [column.read_from(column.floor)] if column else []

    def summary(self, by: Sequence[str], names: Sequence[str]) -> dict[int, tuple[int, int]] | None:
        if not self.db.can.checksums:
            return None
        rows = self.relation.select(names, *self._in_scope)
        return checksums.summary(self.db, rows, self.relation.cells(by), self.relation.cells(names))

    def rows(self, by: Sequence[str], ranges: Ranges) -> Extraction:
        query = self.relation.select(self.schema.names, *self._in_scope, self._within(by, ranges))
        query, columns = query.add_columns(flag(self._is_pending)), [*self.schema.columns, Column(PENDING, BIGINT)]
        return Extraction(self.schema, QueryRows(self.db, query, columns, last=False), self.reading)

    def keys(self, by: Sequence[str], ranges: Ranges) -> Extraction:
        return Extraction(*self.relation.keys(by, self._within(by, ranges), last=False), self.reading)

    def outside(self, by: Sequence[str], ranges: Ranges) -> Extraction:
        return self._outside(by, self._within(by, ranges))

    def _outside(self, by: Sequence[str], *conditions: Expr) -> Extraction:
        schema, query = row_filter.outside(self.relation, by, *conditions)
        return Extraction(schema, QueryRows(self.db, query, schema.columns, last=False), self.reading)

    def is_empty(self) -> bool:
        return not self.db.sql.exists(self.relation.rows)

    def close(self) -> None:
        self.db.sql.rollback()

    def _within(self, by: Sequence[str], ranges: Ranges) -> Expr:
        return checksums.in_ranges(self.db, self.relation.cells(by), ranges)
