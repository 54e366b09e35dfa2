"""Cuts a SQL source into ranges that an index can find."""

from __future__ import annotations

from collections.abc import Sequence

from airflow_incload.core.ranges import Bound, KeyRange, TableSize
from airflow_incload.engines.key_order import KeyOrder, is_exact
from airflow_incload.engines.statements import Sql
from airflow_incload.sources.sql.cursor_column import CursorColumn
from airflow_incload.sources.sql.relation import Relation


def order_of(relation: Relation, names: Sequence[str]) -> KeyOrder:
    columns = [relation.available.get(name, "The key") for name in names]
    return KeyOrder(relation.db, relation.rows, columns, relation.available.unique_on(names))


class SqlKeyRanges:
    """Implements ``core.comparing.KeyRanges``. Its queries run in whichever snapshot is open."""

    def __init__(self, relation: Relation, column: CursorColumn | None) -> None:
        self.relation = relation
        self.db = relation.db
        self._in_scope = list(relation.filters)
        if column:
            self._in_scope.append(column.read_from(column.floor))

    def whole(self, keys: Sequence[str]) -> KeyRange:
        return KeyRange(self._columns(keys))

    def _columns(self, keys: Sequence[str]) -> tuple[str, ...]:
        relation = self.relation
        columns = [relation.available.get(name, "The key") for name in keys]
        if relation.table is None or relation.uses_last_run or not columns:
            return ()
        if not all(is_exact(self.db, column) for column in columns):
            return ()
        names = [column.name for column in columns]
        primary = relation.available.key
        if primary and set(primary) <= set(names):
            has_nulls = any(relation.available.get(name, "").nullable for name in primary)
            return primary[:1] if has_nulls else primary
        indexed = {*primary[:1], *self.db.catalog.indexed_columns(relation.table)}
        for name in names:
            if name in indexed:
                return (name,)
        return ()

    def bound(self, keys: KeyRange, rows: int) -> Bound:
        return order_of(self.relation, keys.columns).bound(keys, rows, *self._in_scope)

    def has_more_rows_than(self, rows: int) -> bool:
        query = self.relation.select(()).add_columns(Sql("1")).select_from(self.relation.rows).where(*self._in_scope)
        return bool(self.db.sql.rows(query.order_by(Sql("(SELECT 1)")).offset(rows).limit(1)))

    def size(self) -> TableSize:
        return self.db.survey().size_of(self.relation.name) if self.relation.name else TableSize()
