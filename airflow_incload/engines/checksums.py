"""Checksums of rows, computed in the database. They are equal on every engine for all ordinary values.

If two engines print a value differently, the checksums of its bucket differ. Its rows are then fetched and
compared exactly, so the cost is time and never a wrong answer.
"""

from __future__ import annotations

from collections.abc import Sequence

import sqlalchemy as sa

from airflow_incload.core.checksums import Checksum, Method
from airflow_incload.core.schema import BIGINT, ColumnType, Kind
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Query, Sql, case, nested

BUCKETS = 16_384
_SHORT_TEXT = 200
"""A longer text is hashed by itself, so that no row outgrows what a server can concatenate."""
Cell = tuple[Expr, ColumnType, Kind]
"""A stored value, its type there, and its kind in the source."""

_FRACTIONS = (Kind.DECIMAL, Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ)
_FREE_FORM = (Kind.TEXT, Kind.BINARY, Kind.JSON, Kind.OTHER)


def checksum(db: Database, cells: Sequence[Cell]) -> Expr:
    return _hash_texts(db, [_as_text(db, *cell) for cell in cells])


def _hash_texts(db: Database, texts: Sequence[Expr]) -> Expr:
    parts: list[Expr] = [Sql("coalesce(", text, ", '-')") for text in texts]
    return db.dialect.hash(nested(parts or [Sql("''")], db.dialect.joined))


def _as_text(db: Database, value: Expr, type_: ColumnType, kind: Kind) -> Expr:
    text = db.dialect.as_text(value, type_)
    if kind in _FREE_FORM:  # hashed, since the value could contain the separator
        return db.dialect.as_text(db.dialect.hash(text), ColumnType(Kind.INTEGER))
    if kind is Kind.FLOAT:  # an exponent's trailing zeros matter, so only a final .0 is removed
        return case(Sql(text, " LIKE '%.0'"), db.dialect.without_trailing_zeros(text), text)
    return db.dialect.without_trailing_zeros(text) if kind in _FRACTIONS else text


def bucket(db: Database, key: Sequence[Cell]) -> Expr:
    """A row's bucket. It comes from the key's hash, because engines disagree on the order of text."""
    return Sql("(", checksum(db, key), f" % {BUCKETS})")


def in_buckets(db: Database, key: Sequence[Cell], buckets: Sequence[int] | None) -> Expr:
    if buckets is None:
        return sa.true()
    if not buckets:
        return sa.false()
    return Sql("(", bucket(db, key), f" IN ({', '.join(map(str, buckets))}))")


def best_method(db: Database) -> Method | None:
    return db.dialect.best_hash if db.can.checksums else None


def total(db: Database, rows: Query, cells: Sequence[Cell], method: Method) -> Checksum:
    marks = sa.func.sum(_row_hash(db, cells, method))
    [(count, sum_)] = db.sql.rows(rows.with_only_columns(sa.func.count(), marks, maintain_column_froms=True))
    return Checksum(int(count), int(sum_ or 0))


def by_bucket(
    db: Database, rows: Query, key: Sequence[Cell], cells: Sequence[Cell], method: Method
) -> dict[int, Checksum]:
    """The checksum of each bucket that has rows."""
    mark = _row_hash(db, cells, method)
    marked = rows.with_only_columns(bucket(db, key).label("bucket"), mark.label("mark"), maintain_column_froms=True)
    marks = marked.subquery("marks")
    query = sa.select(marks.c.bucket, sa.func.count(), sa.func.sum(marks.c.mark)).group_by(marks.c.bucket)
    return {int(number): Checksum(int(count), int(sum_)) for number, count, sum_ in db.sql.rows(query)}


def _row_hash(db: Database, cells: Sequence[Cell], method: Method) -> Expr:
    if method is not Method.PORTABLE:
        return db.dialect.hash_row([value for value, _, _ in cells])
    return _hash_texts(db, [_as_short_text(db, *cell) for cell in cells])


def _as_short_text(db: Database, value: Expr, type_: ColumnType, kind: Kind) -> Expr:
    """Like ``_as_text``, but quicker: a short text goes in as it is, after its length."""
    if kind is not Kind.TEXT:
        return _as_text(db, value, type_, kind)
    text = db.dialect.as_text(value, type_)
    length = db.dialect.length(text)
    with_length = db.dialect.joined([db.dialect.as_text(length, BIGINT), text])
    return case(Sql(length, f" <= {_SHORT_TEXT}"), with_length, _as_text(db, value, type_, kind))
