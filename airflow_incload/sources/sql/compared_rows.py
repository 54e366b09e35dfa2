"""A SQL source as a sweep reads it: one part at a time, in one snapshot."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain

import sqlalchemy as sa

from airflow_incload.core.batch import PENDING, Extraction
from airflow_incload.core.checksums import Checksum, Method
from airflow_incload.core.ranges import Part
from airflow_incload.core.reading import Reading
from airflow_incload.core.schema import BIGINT, Column, Schema
from airflow_incload.engines import checksums
from airflow_incload.engines.database import QueryRows
from airflow_incload.engines.statements import Expr, Query, flag
from airflow_incload.sources.sql import lookups, row_filter
from airflow_incload.sources.sql.cursor_column import CursorColumn
from airflow_incload.sources.sql.key_ranges import order_of
from airflow_incload.sources.sql.relation import Relation


class SqlComparedRows:
    """Implements ``core.comparing.ComparedRows``. The caller has already begun the snapshot."""

    unknown_pending: str | None = None

    def __init__(self, relation: Relation, column: CursorColumn | None, is_pending: Expr) -> None:
        self.relation = relation
        self.db = relation.db
        self.schema = relation.schema
        self._is_pending = is_pending
        cursor = column.cursor if column else None
        now = self.db.sql.now()
        self.reading = Reading(now, cursor=cursor, range="repair", current=True, why_no_audit=relation.why_no_audit)
        self._in_scope = [column.read_from(column.floor)] if column else []

    def method(self, names: Sequence[str]) -> Method | None:
        return checksums.best_method(self.db)

    def total(self, part: Part, names: Sequence[str], method: Method) -> Checksum:
        return checksums.total(self.db, self._select(names, part), self.relation.cells(names), method)

    def buckets(self, part: Part, names: Sequence[str], method: Method) -> dict[int, Checksum]:
        cells = self.relation.cells
        return checksums.by_bucket(self.db, self._select(names, part), cells(part.keys), cells(names), method)

    def rows(self, part: Part) -> Extraction:
        query = self._select(self.schema.names, part).add_columns(flag(self._is_pending))
        columns = [*self.schema.columns, Column(PENDING, BIGINT)]
        return Extraction(self.schema, QueryRows(self.db, query, columns, last=False), self.reading)

    def settled_rows(self, part: Part) -> Extraction:
        query = self._select(self.schema.names, part)
        if self._is_pending is not sa.false():
            query = query.where(flag(self._is_pending) == 0)
        return Extraction(self.schema, QueryRows(self.db, query, self.schema.columns, last=False), self.reading)

    def keys(self, part: Part) -> Extraction:
        schema = Schema(tuple(self.relation.available.get(name, "The key") for name in part.keys))
        return self._read(schema, sa.select(*(self.relation.rows.c[name] for name in schema.names)), part)

    def keys_in_filter(self, part: Part) -> Extraction:
        schema = Schema(tuple(self.relation.available.get(name, "The key") for name in part.keys))
        return self._read(schema, self.relation.select(schema.names), part)

    def outside(self, part: Part) -> Extraction:
        return self._outside(part)

    def _outside(self, part: Part, *conditions: Expr) -> Extraction:
        schema, query = row_filter.outside(self.relation, part.keys, *conditions)
        return self._read(schema, query, part)

    def is_empty(self) -> bool:
        return not self.db.sql.exists(self.relation.rows)

    def close(self) -> None:
        self.db.sql.rollback()

    def _select(self, names: Sequence[str], part: Part) -> Query:
        return self.relation.select(names, *self._in_scope, self._within(part))

    def _read(self, schema: Schema, query: Query, part: Part) -> Extraction:
        def rows(condition: Expr) -> QueryRows:
            return QueryRows(self.db, query.where(condition), schema.columns, last=False)

        if part.listed is None:
            return Extraction(schema, rows(self._within(part)), self.reading)
        conditions: Iterator[Expr] = lookups.having_keys(self.relation, part.keys, part.listed)
        return Extraction(schema, chain.from_iterable(map(rows, conditions)), self.reading)

    def _within(self, part: Part) -> Expr:
        in_range = order_of(self.relation, part.range.columns if part.range else ()).within(part.range)
        return sa.and_(in_range, checksums.in_buckets(self.db, self.relation.cells(part.keys), part.buckets))
