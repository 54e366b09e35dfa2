"""Works out from a query's conditions which stored rows it can touch. A condition that is not understood is ignored."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy.sql import functions, operators
from sqlalchemy.sql.elements import AsBoolean, False_, Grouping, True_

from airflow_incload.core.schema import MOMENTS, Column, ColumnType, Kind
from airflow_incload.engines.connection import SCRATCH_PREFIX
from airflow_incload.engines.statements import Sql, flagged_condition
from airflow_incload.targets.warehouse import filters
from airflow_incload.targets.warehouse.filters import EVERYTHING, NOTHING, Filter, IsTrue, Not, Operator, Test
from airflow_incload.targets.warehouse.requests import SortKey

COMPARABLE = frozenset({Kind.BOOLEAN, Kind.INTEGER, Kind.DECIMAL, Kind.TEXT, Kind.BINARY, Kind.UUID, *MOMENTS})
"""The kinds of value that DuckDB and every warehouse compare and sort alike."""
_COMPARISONS: dict[object, Operator] = {
    operators.eq: "=",
    operators.ne: "<>",
    operators.lt: "<",
    operators.le: "<=",
    operators.gt: ">",
    operators.ge: ">=",
}
_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)")
_PYTHON_TYPES = {Kind.BOOLEAN: bool, Kind.TEXT: str, Kind.BINARY: bytes}


@dataclass(frozen=True)
class Lookup:
    """The rows whose values in ``key`` are among those of a scratch table."""

    key: tuple[Column, ...]
    table: str
    names: tuple[str, ...]
    """The scratch table's column for each of ``key``."""


@dataclass(frozen=True)
class Need:
    """The rows that one mention of the table can touch, and perhaps more."""

    where: Filter = EVERYTHING
    lookup: Lookup | None = None
    order: tuple[SortKey, ...] = ()
    limit: int | None = None
    """If set, no more than this many of the rows matter, the first by ``order``."""
    is_count: bool = False
    """All that matters is how many rows meet ``where``."""


class _UntranslatableError(Exception):
    pass


@dataclass(frozen=True)
class NeedFinder:
    table: str
    columns: Mapping[str, Column]
    """By the name that statements use, the stored column, if it still has its stored type and values."""
    moments: tuple[datetime, datetime]

    def is_target(self, table: object) -> bool:
        return isinstance(table, sa.TableClause) and table.name == self.table

    def count_need(self, select: Any) -> Need | None:
        """None unless the query only counts rows of the table, or asks whether there are any."""
        if select._order_by_clauses or not all(map(_needs_no_column, select.selected_columns)):
            return None
        where = self._whole_condition(select)
        return None if where is None else Need(where, is_count=True)

    def need(self, select: Any) -> Need:
        """The rows needed by a query that has the table in its FROM."""
        conditions = self._conditions(select)
        need = Need(filters.all_of(map(self._superset, conditions)), self._lookup(conditions))
        if select._limit is None or not all(map(_is_plain_value, select.selected_columns)):
            return need
        with suppress(_UntranslatableError):
            if self._whole_condition(select) is not None:
                order = tuple(map(self._sort_key, select._order_by_clauses))
                return Need(need.where, order=order, limit=select._limit + (select._offset or 0))
        return need

    def exact(self, condition: Any) -> Filter | None:
        """The filter that selects just the rows that the condition does, if there is one."""
        try:
            return filters.all_of(_without_is_true(self._translated(each)) for each in _conjuncts(condition))
        except _UntranslatableError:
            return None

    def _whole_condition(self, select: Any) -> Filter | None:
        """The query's filter, if it reads the table alone, without grouping."""
        tables = list(select._from_obj)
        for value in select.selected_columns:
            tables += value._from_objects
        reads_table_alone = tables and all(map(self.is_target, tables)) and not select._setup_joins
        is_grouped = select._group_by_clauses or select._having_criteria or select._distinct
        if is_grouped or not reads_table_alone:
            return None
        return self.exact(select.whereclause)

    def _conditions(self, select: Any) -> list[Any]:
        """The conditions that a row of the table must meet to affect the result."""
        where = list(_conjuncts(select.whereclause))
        joins = [each for each in select._from_obj if isinstance(each, sa.Join)]
        if select._setup_joins or len(joins) > 1:
            return []
        if not joins:
            return where
        [join] = joins
        if join.full or not (self.is_target(join.left) or self.is_target(join.right)):
            return []
        on = list(_conjuncts(join.onclause))
        if not join.isouter:
            return [*on, *where]
        return on if self.is_target(join.right) else where

    def _lookup(self, conditions: Sequence[Any]) -> Lookup | None:
        """The longest key by which the conditions join the table to a scratch table, if there is one.

        Two subqueries may find different rows of one scratch table, so their columns are never combined into one key.
        """
        by_listing = defaultdict[tuple[object, str], dict[Column, str]](dict)
        for condition in conditions:
            for subquery, ours, theirs in self._equated(condition, None):
                listing: Any = theirs.table if isinstance(theirs, sa.ColumnClause) else None
                if not _is_scratch(listing):
                    continue
                with suppress(_UntranslatableError):
                    column = self._column(ours)
                    if column.type.kind in COMPARABLE:
                        by_listing[subquery, listing.name][column] = theirs.name
        if not by_listing:
            return None
        (_, table), pairs = max(by_listing.items(), key=lambda item: len(item[1]))
        key = tuple(sorted(pairs, key=lambda column: column.name))
        return Lookup(key, table, tuple(pairs[column] for column in key))

    def _equated(self, condition: Any, subquery: object) -> Iterator[tuple[object, Any, Any]]:
        """Yield (subquery, value, value) for each pair of values that must be equal for the condition to be true."""
        if isinstance(condition, sa.Exists):
            inner: Any = _ungrouped(condition.element)
            if self._lists_scratch_rows(inner):
                for part in _conjuncts(inner.whereclause):
                    yield from self._equated(part, inner)
        elif _has_operator(condition, operators.eq):
            yield subquery, condition.left, condition.right
            yield subquery, condition.right, condition.left
        elif _has_operator(condition, operators.in_op):
            listed = _ungrouped(condition.right)
            if isinstance(listed, sa.Select):
                yield listed, condition.left, listed.selected_columns[0]

    def _lists_scratch_rows(self, subquery: Any) -> bool:
        """Whether the subquery is correlated with the table, and lists rows of scratch tables with no aggregate."""
        is_correlated = subquery._auto_correlate or any(map(self.is_target, subquery._correlate))
        lists_rows = all(map(_is_plain_value, subquery.selected_columns))
        reads_only_scratch = subquery._from_obj and all(map(_is_scratch, subquery._from_obj))
        return bool(is_correlated and lists_rows and reads_only_scratch)

    def _superset(self, condition: Any) -> Filter:
        condition = _ungrouped(condition)
        if isinstance(condition, sa.BooleanClauseList):
            combined = filters.all_of if condition.operator is operators.and_ else filters.any_of
            return combined(map(self._superset, condition.clauses))
        if _has_operator(condition, operators.ilike_op):
            with suppress(_UntranslatableError):
                return self._search(condition)
        if _has_operator(condition, operators.eq):
            with suppress(_UntranslatableError):
                return self._search_for_value(condition)
        exact = self.exact(condition)
        return EVERYTHING if exact is None else exact

    def _search_for_value(self, condition: Any) -> Filter:
        """Translate an equality with a numeric literal, or with a value that is cast to the column's type."""
        column = self._column(condition.left)
        kind = column.type.kind
        sought = _ungrouped(condition.right)
        if isinstance(sought, Sql) and sought.parts[::2] == ["CAST(", f" AS {column.type.native})"]:
            value = _bound(sought.parts[1])
            if kind is Kind.FLOAT and type(value) is float and math.isfinite(value):
                return Test(column, "=", value)
            return self._test(column, "=", value)
        is_written_out = isinstance(sought, sa.ColumnClause) and sought.is_literal and _NUMBER.fullmatch(sought.name)
        if not (is_written_out and kind in (Kind.INTEGER, Kind.DECIMAL)):
            raise _UntranslatableError
        number = Decimal(sought.name)
        try:
            return self._test(column, "=", int(number) if number == int(number) else number)
        except _UntranslatableError:  # the column cannot hold it
            return NOTHING

    def _search(self, condition: Any) -> Filter:
        """Look for the longest plain part of an ILIKE pattern."""
        searched = condition.left.clause if isinstance(condition.left, sa.Cast) else condition.left
        column = self._column(searched)
        if column.type.kind not in (Kind.TEXT, Kind.UUID):
            raise _UntranslatableError
        pattern = _bound(condition.right)
        for special in ("_", condition.modifiers.get("escape") or "\\"):
            pattern = pattern.replace(special, "%")
        return Test(column, "CONTAINS", max(pattern.split("%"), key=len))

    def _translated(self, condition: Any) -> Filter:
        condition = _ungrouped(condition)
        if isinstance(condition, True_ | False_):
            return EVERYTHING if isinstance(condition, True_) else NOTHING
        if isinstance(condition, sa.BooleanClauseList):
            combined = filters.all_of if condition.operator is operators.and_ else filters.any_of
            return combined(map(self._translated, condition.clauses))
        if isinstance(condition, sa.BinaryExpression):
            return self._comparison(condition)
        if isinstance(condition, sa.UnaryExpression) and condition.operator is operators.inv:
            return Not(self._translated(condition.element))
        raise _UntranslatableError

    def _comparison(self, condition: Any) -> Filter:
        left = _ungrouped(condition.left)
        operator = condition.operator
        right = _ungrouped(condition.right)
        if flagged_condition(left) is not None and operator in (operators.eq, operators.ne):
            flagged = self._translated(flagged_condition(left))
            is_wanted = (operator is operators.eq) == (_bound(right) == 1)
            return IsTrue(flagged) if is_wanted else filters.others_than(flagged)
        if isinstance(left, sa.BindParameter) and isinstance(left.value, str):
            return EVERYTHING if _is_true_of_text(left.value, operator, right) else NOTHING
        column = self._column(left)
        if operator in (operators.is_, operators.is_not) and isinstance(right, sa.Null):
            is_null = Test(column, "IS NULL")
            return is_null if operator is operators.is_ else Not(is_null)
        if operator in (operators.in_op, operators.not_in_op):
            is_listed = filters.any_of(self._test(column, "=", value) for value in _bound(right))
            return is_listed if operator is operators.in_op else Not(is_listed)
        if operator not in _COMPARISONS:
            raise _UntranslatableError
        return self._test(column, _COMPARISONS[operator], _bound(right))

    def _test(self, column: Column, operator: Operator, value: Any) -> Test:
        return Test(column, operator, _of_type(value, column.type, self.moments))

    def _column(self, value: Any) -> Column:
        if isinstance(value, sa.ColumnClause) and self.is_target(value.table) and value.name in self.columns:
            return self.columns[value.name]
        raise _UntranslatableError

    def _sort_key(self, value: Any) -> SortKey:
        is_descending = isinstance(value, sa.UnaryExpression) and value.modifier is operators.desc_op
        column = self._column(value.element if is_descending else value)
        if column.type.kind not in COMPARABLE:
            raise _UntranslatableError
        return SortKey(column, is_descending)


def _is_true_of_text(text: str, operator: object, right: Any) -> bool:
    """Evaluate a comparison with a constant text, which stands in for an owner column that the table lacks so far."""
    if operator in (operators.is_, operators.is_not) and isinstance(right, sa.Null):
        return operator is operators.is_not
    if operator in (operators.eq, operators.ne) and isinstance(_bound(right), str):
        return (text == _bound(right)) is (operator is operators.eq)
    if operator is operators.not_in_op and None not in _bound(right):
        return text not in _bound(right)
    raise _UntranslatableError


def _of_type(value: Any, type_: ColumnType, moments: tuple[datetime, datetime]) -> Any:
    """The value as the column would hold it, if no engine would have to convert or round it."""
    kind = type_.kind
    if kind is Kind.INTEGER:
        lowest, highest = type_.integer_range
        if type(value) is int and lowest <= value <= highest:
            return value
    elif type(value) is _PYTHON_TYPES.get(kind):
        return value
    elif kind is Kind.UUID and isinstance(value, str | UUID):
        with suppress(ValueError):
            return str(UUID(str(value)))
    elif kind is Kind.DECIMAL and type(value) in (int, Decimal) and math.isfinite(value):
        whole, _, fraction = format(Decimal(value).copy_abs(), "f").partition(".")
        if len(whole.lstrip("0")) <= type_.whole_digits and len(fraction.rstrip("0")) <= (type_.scale or 0):
            return Decimal(value)
    elif kind in MOMENTS and isinstance(value, date) and _is_exact_moment(value, type_, moments):
        return value
    raise _UntranslatableError


def _is_exact_moment(value: date, type_: ColumnType, moments: tuple[datetime, datetime]) -> bool:
    if isinstance(value, datetime) == (type_.kind is Kind.DATE):
        return False
    moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    if moment.tzinfo:
        moment = moment.astimezone(UTC).replace(tzinfo=None)
    smallest_step = 10 ** max(6 - (type_.scale or 0), 0)  # in microseconds
    first, last = moments
    return first <= moment <= last and moment.microsecond % smallest_step == 0


def _bound(value: Any) -> Any:
    if isinstance(value, True_ | False_):
        return isinstance(value, True_)
    if not isinstance(value, sa.BindParameter):
        raise _UntranslatableError
    return value.value


def _without_is_true(filter_: Filter) -> Filter:
    """Remove an outer ``IsTrue``, which WHERE does not need. A warehouse prunes only by plain conditions."""
    return filter_.part if isinstance(filter_, IsTrue) else filter_


def _has_operator(condition: Any, operator: object) -> bool:
    return isinstance(condition, sa.BinaryExpression) and condition.operator is operator


def _is_scratch(table: object) -> bool:
    return isinstance(table, sa.TableClause) and table.name.startswith(SCRATCH_PREFIX)


def _needs_no_column(value: Any) -> bool:
    """Whether it is ``count(*)`` or a constant."""
    if isinstance(value, sa.Label):
        return _needs_no_column(value.element)
    if isinstance(value, Sql):
        return value.parts == ["1"]
    return isinstance(value, functions.count) and not value._from_objects


def _is_plain_value(value: Any) -> bool:
    """Whether it is sure to be no aggregate and no window function."""
    if isinstance(value, sa.Label):
        return _is_plain_value(value.element)
    if isinstance(value, sa.Cast):
        return _is_plain_value(value.clause)
    return isinstance(value, sa.ColumnClause) or (isinstance(value, Sql) and _needs_no_column(value))


def _ungrouped(value: Any) -> Any:
    while isinstance(value, Grouping | sa.ScalarSelect) or _is_boolean_wrapper(value):
        value = value.element
    return value


def _is_boolean_wrapper(value: Any) -> bool:
    return isinstance(value, AsBoolean) and value.operator is operators.is_true


def _conjuncts(condition: Any) -> Iterator[Any]:
    condition = _ungrouped(condition)
    if isinstance(condition, sa.BooleanClauseList) and condition.operator is operators.and_:
        for part in condition.clauses:
            yield from _conjuncts(part)
    elif condition is not None:
        yield condition
