"""Checksums of rows, computed in the database. They are equal on every engine for all ordinary values.

If two engines print a value differently, the checksums of its range differ. Its rows are then fetched and
compared exactly, so the cost is time and never a wrong answer.
"""

from __future__ import annotations

from collections.abc import Sequence

import sqlalchemy as sa

from airflow_incload.core.schema import ColumnType, Kind
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Query, Sql, case, nested

RANGES = 16_384
Cell = tuple[Expr, ColumnType, Kind]
"""A stored value, its type there, and its kind in the source."""

_FRACTIONS = (Kind.DECIMAL, Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ)
_FREE_FORM = (Kind.TEXT, Kind.BINARY, Kind.JSON, Kind.OTHER)


def checksum(db: Database, cells: Sequence[Cell]) -> Expr:
    parts: list[Expr] = [Sql("coalesce(", _as_text(db, *cell), ", '-')") for cell in cells]
    return db.dialect.hash(nested(parts or [Sql("''")], db.dialect.joined))


def _as_text(db: Database, value: Expr, type_: ColumnType, kind: Kind) -> Expr:
    text = db.dialect.as_text(value, type_)
    if kind in _FREE_FORM:  # it could hold the separator
        return db.dialect.as_text(db.dialect.hash(text), ColumnType(Kind.INTEGER))
    if kind is Kind.FLOAT:  # an exponent's trailing zeros matter, so only a final .0 is removed
        return case(Sql(text, " LIKE '%.0'"), db.dialect.without_trailing_zeros(text), text)
    return db.dialect.without_trailing_zeros(text) if kind in _FRACTIONS else text


def key_range(db: Database, key: Sequence[Cell]) -> Expr:
    """A row's range. It comes from the key's hash, because engines disagree on the order of text."""
    return Sql("(", checksum(db, key), f" % {RANGES})")


def in_ranges(db: Database, key: Sequence[Cell], ranges: Sequence[int] | None) -> Expr:
    if ranges is None:
        return sa.true()
    return Sql("(", key_range(db, key), f" IN ({', '.join(map(str, ranges))}))") if ranges else sa.false()


def summary(db: Database, rows: Query, key: Sequence[Cell], cells: Sequence[Cell]) -> dict[int, tuple[int, int]]:
    """The count and checksum of each range that has rows."""
    each = rows.with_only_columns(
        key_range(db, key).label("part"), checksum(db, cells).label("mark"), maintain_column_froms=True
    ).subquery("marks")
    query = sa.select(each.c.part, sa.func.count(), sa.func.sum(each.c.mark)).group_by(each.c.part)
    return {int(part): (int(count), int(total)) for part, count, total in db.sql.rows(query)}
