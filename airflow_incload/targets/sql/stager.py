"""Gets a batch's rows into a table of the target's database, each value checked on its way."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa

from airflow_incload.core.batch import Chunks, absent
from airflow_incload.core.fit import fit
from airflow_incload.core.layout import Layout
from airflow_incload.core.prefetch import prefetched
from airflow_incload.core.rejects import Rejects
from airflow_incload.core.schema import BIGINT, Column, ColumnType, Kind
from airflow_incload.engines.database import Database, QueryRows
from airflow_incload.engines.statements import Table

ROW = "_incload_row"
"""A row's place in its batch, from 0."""
FOLD = "_incload_fold"
"""A digest of the text keys with their case folded."""
FOLD_TYPE = ColumnType(Kind.TEXT, 32)


@dataclass(frozen=True)
class Rows:
    """Rows in a table, under the target's column names."""

    table: Table
    count: int
    extra: Sequence[Column] = ()
    """Its columns beyond the target's."""


class Stager:
    def __init__(self, db: Database, layout: Layout, rejects: Rejects | None) -> None:
        """Without ``rejects``, rows that do not fit are left out."""
        self.db, self.layout, self.rejects = db, layout, rejects
        self.read = 0
        self.refused = 0
        self.tap: Callable[[pa.RecordBatch], None] | None = None
        """Sees each chunk of good rows."""
        self.on_accepted: Callable[[pa.RecordBatch], None] | None = None
        """Sees them too, as the source gave them."""

    def stage(self, chunks: Chunks, *, numbered: bool = False, folded: bool = False) -> Rows:
        number = self.db.dialect.store_type(BIGINT)
        sparse = [absent(target.name) for source, target in self.layout.pairs if source.sparse]
        extra = [Column(name, number) for name in [ROW] * (numbered or folded) + sparse]
        extra += [Column(FOLD, self.db.dialect.store_type(FOLD_TYPE))] * folded
        table = self.db.catalog.scratch([*self.layout.columns, *extra])
        return Rows(table, self.write(chunks, table, extra), extra)

    def write(self, chunks: Chunks, table: Table, extra: Sequence[Column] = ()) -> int:
        names = [column.name for column in extra]
        if isinstance(chunks, QueryRows) and (moved := self._move(chunks, table, names)) is not None:
            chunks.done()
            self.read = moved
            return moved
        return self.db.bulk.write(table, [*self.layout.columns, *extra], self.fitted(chunks, names))

    def _move(self, rows: QueryRows, table: Table, extra: Sequence[str]) -> int | None:
        """Rows of equal types need no checks, and so need not pass through this process."""
        pairs, query = self.layout.pairs, rows.query
        if self.tap or self.on_accepted or set(extra) - {ROW} or len(pairs) != len(rows.columns):
            return None
        if not all(source.type.same_as(target.type) for source, target in pairs):
            return None
        values = zip(query.selected_columns, pairs, strict=True)
        nulls = [value.is_(None) for value, (source, target) in values if source.nullable and not target.nullable]
        if not self.db.sql.is_same(rows.db.sql):
            return None if nulls or extra else self.db.bulk.pipe(rows.db.bulk, rows.query, table, self.layout.columns)
        if not rows.last or (nulls and rows.db.sql.exists(query.where(sa.or_(*nulls)).subquery("nulls"))):
            return None
        rows.done()  # or this session could queue behind an ALTER TABLE that waits for the snapshot
        query = query.add_columns(sa.func.row_number().over()) if extra else query
        return self.db.bulk.insert_from(table, [*(column.name for column in self.layout.columns), *extra], query)

    def fitted(self, chunks: Chunks, extra: Sequence[str] = ()) -> Iterator[pa.RecordBatch]:
        return (self._fit(chunk, extra) for chunk in prefetched(chunks))

    def _fit(self, chunk: pa.RecordBatch, extra: Sequence[str]) -> pa.RecordBatch:
        fitted, ugly = fit(chunk, self.layout.pairs, self.db.dialect)
        for name, array in self._extras(chunk, fitted, extra):
            fitted = fitted.append_column(name, array)
        rejects = self.rejects or Rejects("", limit=1.0)
        good = rejects.take(chunk, [source.name for source, _ in self.layout.pairs], ugly, self.read)
        fitted = fitted if good is None else fitted.filter(good)
        self.read += chunk.num_rows
        self.refused += chunk.num_rows - fitted.num_rows
        self.db.run.advance(chunk.num_rows)
        if self.on_accepted:
            self.on_accepted(chunk if good is None else chunk.filter(good))
        if self.tap:
            self.tap(fitted)
        return fitted

    def _extras(
        self, chunk: pa.RecordBatch, fitted: pa.RecordBatch, extra: Sequence[str]
    ) -> Iterator[tuple[str, pa.Array]]:
        if ROW in extra:
            yield ROW, pc.cumulative_sum(pa.repeat(1, chunk.num_rows), start=self.read - 1)
        for source, target in self.layout.pairs:
            if absent(target.name) in extra:
                yield absent(target.name), chunk[absent(source.name)].cast(pa.int64())
        if FOLD in extra:
            yield FOLD, fold(fitted, self.layout.text_keys)


def fold(chunk: pa.RecordBatch, names: Sequence[str]) -> pa.Array:
    """Each engine's own lower() knows other letters, so Python folds the case for all of them."""
    rows = zip(*(chunk[name].to_pylist() for name in names), strict=True)
    folded = (repr([text and text.casefold() for text in row]).encode() for row in rows)
    return pa.array([hashlib.blake2b(key, digest_size=16).hexdigest() for key in folded], pa.string())
