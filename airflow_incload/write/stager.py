"""Writes rows to a table in the target's database, checking each value."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa

from airflow_incload.core.batch import FILE, ORIGIN, Chunks
from airflow_incload.core.deliveries import Deliveries
from airflow_incload.core.fit import Reject, fit
from airflow_incload.core.layout import Layout
from airflow_incload.core.lazy import pa, pc
from airflow_incload.core.prefetch import prefetched
from airflow_incload.core.rejects import Rejected, rejected_rows
from airflow_incload.core.schema import BIGINT, TEXT, Column, ColumnType, Kind
from airflow_incload.engines.database import Database, QueryRows
from airflow_incload.engines.statements import Table
from airflow_incload.write.omissions import Omissions

ROW = "_incload_row"
"""A row's place in its batch, from 0."""
FOLD = "_incload_fold"
"""A digest of the text keys with their case folded."""
UNSURE = "_incload_unsure"
"""1 for a row that the record of deliveries does not cover, so that it must be looked for in the table."""
_TYPES = {FOLD: ColumnType(Kind.TEXT, 32), ORIGIN: TEXT}

OnRejected = Callable[["pa.RecordBatch", dict[int, Rejected]], None]


@dataclass(frozen=True)
class Checked:
    """A chunk whose values have been checked against the table's columns."""

    source: pa.RecordBatch
    fitted: pa.RecordBatch
    """The same rows, in the table's types."""
    ugly: Sequence[Reject]
    rejected: dict[int, Rejected]
    dismissed: Collection[int] = ()
    """The rows that someone has decided to leave out."""


def extra_columns(db: Database, names: Sequence[str]) -> list[Column]:
    return [Column(name, db.dialect.store_type(_TYPES.get(name, BIGINT))) for name in names]


class Stager:
    """Writes one batch, leaving out the rows that do not fit and those that were already delivered.

    :param on_rejected: Called with each chunk and its rejected rows.
    :param correct: Mends the rejected rows that someone has corrected, before ``on_rejected`` sees them.
    :param sees_all: Every chunk must pass through this process, even if none of its rows can be rejected.
    """

    def __init__(
        self,
        db: Database,
        layout: Layout,
        on_rejected: OnRejected | None = None,
        *,
        correct: Callable[[Checked], Checked] = lambda rows: rows,
        sees_all: bool = False,
        deliveries: Deliveries | None = None,
        may_omit: Collection[str] = (),
    ) -> None:
        self.db = db
        self.layout = layout
        self.on_rejected = on_rejected
        self.sees_all = sees_all
        self.correct = correct
        self.deliveries = deliveries
        self.may_omit = may_omit
        self.omissions = Omissions(layout)
        self.read = 0
        self.rejected = 0
        self.dismissed = 0
        self.delivered = 0

    def scratch(self, chunks: Chunks, extra: Sequence[Column] = ()) -> tuple[Table, int]:
        table = self.db.catalog.scratch([*self.layout.columns, *extra])
        return table, self.write(chunks, table, extra)

    def write(self, chunks: Chunks, table: Table, extra: Sequence[Column] = ()) -> int:
        names = [column.name for column in extra]
        if isinstance(chunks, QueryRows) and (moved := self._move(chunks, table, names)) is not None:
            self.read = moved
            return moved
        with prefetched(chunks) as fetched:
            fitted = (self._fit(chunk, names) for chunk in fetched)
            return self.db.bulk.write(table, [*self.layout.columns, *extra], fitted)

    def _move(self, rows: QueryRows, table: Table, extra: Sequence[str]) -> int | None:
        """Copy rows directly between the databases if their types are equal and need no checks. None if it cannot."""
        pairs = self.layout.pairs
        query = rows.query
        if self.sees_all or set(extra) - {ROW} or len(pairs) != len(rows.columns):
            return None
        if not all(source.type.same_as(target.type) for source, target in pairs):
            return None
        values = zip(query.selected_columns, pairs, strict=True)
        nulls = [value.is_(None) for value, (source, target) in values if source.nullable and not target.nullable]
        if not self.db.sql.is_same(rows.db.sql):
            return None if nulls or extra else self._pipe(rows, table)
        if self.deliveries or not rows.last:  # these must be read in the source's own snapshot
            return None
        if nulls and rows.db.sql.exists(query.where(sa.or_(*nulls)).subquery("nulls")):
            return None
        rows.done()  # otherwise this session could queue behind an ALTER TABLE that waits for the snapshot
        if extra:
            query = query.add_columns(sa.func.row_number().over())
        return self.db.bulk.insert_from(table, [*self.layout.names, *extra], query)

    def _pipe(self, rows: QueryRows, table: Table) -> int | None:
        rows.begin()
        moved = self.db.bulk.pipe(rows.db.bulk, rows.query, table, self.layout.columns)
        if moved is None:
            return None
        if self.deliveries:  # nothing to look up, so fetch only the rows that the next read sees again
            read_again = rows.from_cursor(self.deliveries.cursor, self.deliveries.next_start)
            for chunk in replace(read_again, last=False):
                self.deliveries.classify(chunk)
        rows.done()
        return moved

    def _fit(self, chunk: pa.RecordBatch, extra: Sequence[str]) -> pa.RecordBatch:
        if FILE in self.layout.names and FILE not in chunk.schema.names:
            chunk = chunk.append_column(FILE, pa.nulls(len(chunk), pa.string()))
        fitted, ugly = fit(chunk, self.layout.pairs, self.db.dialect, self.may_omit)
        rejected = rejected_rows(chunk, [source for source, _ in self.layout.pairs], ugly, self.read)
        checked = self.correct(Checked(chunk, fitted, ugly, rejected))
        chunk = checked.source
        fitted = checked.fitted
        rejected = checked.rejected
        for name, array in self._extras(chunk, fitted, extra):
            fitted = fitted.append_column(name, array)
        if self.on_rejected:
            self.on_rejected(chunk, rejected)
        self.read += len(chunk)
        self.rejected += len(rejected)
        self.dismissed += len(checked.dismissed)
        self.db.run.advance(len(chunk))
        if left_out := [*rejected, *checked.dismissed]:
            good = pc.invert(pc.is_in(pa.array(range(len(chunk))), pa.array(left_out)))
            chunk = chunk.filter(good)
            fitted = fitted.filter(good)
        if self.deliveries:
            delivered, unsure = self.deliveries.classify(chunk)
            self.delivered += int(delivered.sum())
            if UNSURE in extra:
                fitted = fitted.append_column(UNSURE, pa.array(unsure.astype("i8")))
            fitted = fitted.filter(~delivered)
        return fitted

    def _extras(
        self, chunk: pa.RecordBatch, fitted: pa.RecordBatch, extra: Sequence[str]
    ) -> Iterator[tuple[str, pa.Array]]:
        for name in extra:
            if name == ROW:
                yield ROW, pc.cumulative_sum(pa.repeat(1, len(chunk)), start=self.read - 1)
            elif name == FOLD:
                yield FOLD, fold(fitted, self.layout.text_keys)
            elif name == ORIGIN:
                yield ORIGIN, chunk[ORIGIN] if ORIGIN in chunk.schema.names else pa.nulls(len(chunk), pa.string())
            elif name in self.omissions.words:
                yield name, self.omissions.packed(chunk, name)
            elif name != UNSURE:  # ``_fit`` adds that one last
                yield name, chunk[name].cast(pa.int64())


def fold(chunk: pa.RecordBatch, names: Sequence[str]) -> pa.Array:
    """Digest the keys with their case folded. Python does it, because each engine's lower() folds different letters."""
    rows = zip(*(chunk[name].to_pylist() for name in names), strict=True)
    folded = (repr([text and text.casefold() for text in row]).encode() for row in rows)
    return pa.array([hashlib.blake2b(key, digest_size=16).hexdigest() for key in folded], pa.string())
