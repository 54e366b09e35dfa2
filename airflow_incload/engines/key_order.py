"""Cuts a table into ranges of its key, in its own database's order."""

from __future__ import annotations

from collections.abc import Sequence
from operator import ge, gt, lt

import sqlalchemy as sa

from airflow_incload.core.ranges import Bound, KeyRange
from airflow_incload.core.schema import Column, Kind
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Sql, untyped

_PLAIN = frozenset({Kind.INTEGER, Kind.TEXT})
_TYPED = frozenset({Kind.UUID, Kind.BINARY, Kind.DECIMAL, Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMPTZ})
_MICROSECONDS = 6
_COMPARISONS = {"<": lt, ">": gt, ">=": ge}


def is_exact(db: Database, column: Column) -> bool:
    """Whether a value of this column, once read and bound again, is sure to find its row."""
    type_ = column.type
    if type_.inferred or type_.amount:
        return False
    if type_.kind in _PLAIN:
        return True
    is_too_fine = type_.kind is not Kind.DECIMAL and (type_.scale or 0) > _MICROSECONDS
    has_strict_types = db.can.checksums and not db.can.times_are_text
    return type_.kind in _TYPED and has_strict_types and not is_too_fine


class KeyOrder:
    """A table's rows in key order. Only the first column may have NULLs. ``is_unique`` says that no key repeats."""

    def __init__(self, db: Database, rows: sa.FromClause, columns: Sequence[Column], is_unique: bool) -> None:
        self.db = db
        self.rows = rows
        self.columns = columns
        self.is_unique = is_unique
        self.values: list[Expr] = [rows.c[column.name] for column in columns]

    def within(self, keys: KeyRange | None) -> Expr:
        if keys is None:
            return sa.false()
        conditions = []
        if keys.low:
            conditions.append(self._compared(">=", keys.low))
        if keys.high:
            below = self._compared("<", keys.high)
            if not keys.low and self.columns[0].nullable:  # the first range also has the NULLs
                below = sa.or_(below, self.values[0].is_(None))
            conditions.append(below)
        return sa.and_(sa.true(), *conditions)

    def has_rows(self, keys: KeyRange) -> bool:
        return self.db.sql.exists(self.rows, self.within(keys))

    def bound(self, keys: KeyRange, rows: int, *conditions: Expr) -> Bound:
        """Where to split the range, so that about ``rows`` rows come first. Empty if it has no more than that."""
        if not self.columns or self._has_fewer_integers(keys, rows):
            return ()
        if keys.low:
            after = self._compared(">", keys.low)
            skipped = rows - 1
        else:
            after = self.values[0].is_not(None)
            skipped = rows
        query = sa.select(*self.values).where(after, self.within(KeyRange(high=keys.high)), *conditions)
        found = self.db.bulk.records(query.order_by(*self.values).offset(skipped).limit(1), self.columns)
        if not found:
            return ()
        bound = tuple(found[0].values())
        return bound if self._is_stored(bound) else ()

    def _has_fewer_integers(self, keys: KeyRange, rows: int) -> bool:
        """Whether an integer key's range is too narrow to split. The ends of its index show that without a scan."""
        if not self.is_unique or [column.type.kind for column in self.columns] != [Kind.INTEGER]:
            return False
        value = self.values[0]
        ends = [sa.select(end(value)).where(self.within(keys)).scalar_subquery() for end in (sa.func.min, sa.func.max)]
        [(lowest, highest)] = self.db.sql.rows(sa.select(*ends))
        if isinstance(lowest, int) and isinstance(highest, int):
            return highest - lowest < rows
        return lowest is None

    def _is_stored(self, bound: Bound) -> bool:
        """Whether a row has exactly this key. A bound that was altered by reading it could make ranges overlap."""
        is_equal = [value == untyped(part) for value, part in zip(self.values, bound, strict=True)]
        return None not in bound and self.db.sql.exists(self.rows, *is_equal)

    def _compared(self, operator: str, bound: Bound) -> Expr:
        limits = [untyped(part) for part in bound]
        pairs = list(zip(self.values, limits, strict=True))
        if len(pairs) > 1 and self.db.can.seeks_by_row:
            return Sql("(", sa.tuple_(*self.values), f" {operator} ", sa.tuple_(*limits), ")")
        value, limit = pairs.pop()
        condition: Expr = _COMPARISONS[operator](value, limit)
        strictly = _COMPARISONS[operator[0]]
        for value, limit in reversed(pairs):
            condition = sa.or_(strictly(value, limit), sa.and_(value == limit, condition))
        return condition
