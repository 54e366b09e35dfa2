"""Asks the source about single rows, because only it can compare values by its own types and collations."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any, TypeVar

import sqlalchemy as sa

from airflow_incload.core.errors import ConfigError, PermanentError
from airflow_incload.core.facts import Span
from airflow_incload.core.fit import fit
from airflow_incload.core.lazy import pa
from airflow_incload.core.ranges import ListedKeys
from airflow_incload.core.schema import Column, Kind
from airflow_incload.core.values import to_python
from airflow_incload.engines import statements
from airflow_incload.engines.statements import Expr, Sql, bind, flag, nested
from airflow_incload.sources.sql.cursor_column import CursorColumn
from airflow_incload.sources.sql.relation import Relation
from airflow_incload.sources.sql.row_filter import testable_columns

T = TypeVar("T")
_PER_QUERY = 100
_KEYS_PER_QUERY = 500
_ROW = "_incload_row"


def _batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + _PER_QUERY] for start in range(0, len(items), _PER_QUERY))


def missing_rows(
    relation: Relation, cursor: CursorColumn | None, rows: Mapping[str, Mapping[str, str | None]]
) -> tuple[str, ...]:
    """The ids of the rows that the source no longer has. ``rows`` gives some values of each row, as text."""
    missing: list[str] = []
    for ids in _batches(list(rows)):
        tests = [sa.and_(sa.true(), *_equalities(relation, cursor, rows[id_])) for id_ in ids]
        query = sa.select(*(sa.func.max(flag(test)) for test in tests)).select_from(relation.rows)
        [found] = relation.db.sql.rows(query.where(nested(tests, lambda group: sa.or_(*group))))
        missing += [id_ for id_, is_there in zip(ids, found, strict=True) if not is_there]
    return tuple(missing)


def _equalities(relation: Relation, cursor: CursorColumn | None, values: Mapping[str, str | None]) -> Iterator[Expr]:
    """Conditions that match a row by its values.

    Only types whose text compares the same on every engine are used. Leaving a column out is safe, because it can only
    make a missing row look present.
    """
    for name, text in values.items():
        if (column := relation.available.find(name)) is None:
            continue
        value = relation.rows.c[column.name]
        with suppress(ConfigError, ValueError, ArithmeticError):
            if text is None:
                yield value.is_(None)
            elif cursor and column.name == cursor.column.name and cursor.kind is not Kind.FLOAT:
                moment = cursor.cursor.parse(text, "")
                yield cursor.within(Span(moment, moment, inclusive=True)) | cursor.is_null
            elif column.type.kind is Kind.INTEGER:
                yield value == bind(int(text))
            elif column.type.kind in (Kind.TEXT, Kind.UUID) and r"\u0000" not in text:
                yield value == statements.untyped(text)
            elif column.name in relation.available.key:
                yield from _key_equalities(relation, column, text)


def _key_equalities(relation: Relation, column: Column, text: str) -> Iterator[Expr]:
    """The condition for a column of the primary key that holds bytes or a decimal."""
    value = relation.rows.c[column.name]
    type_ = column.type
    is_sqlite = type_.engine == "sqlite"
    if type_.kind is Kind.BINARY:
        raw = bytes.fromhex(text)
        matches = value == bind(raw)
        if is_sqlite:  # a blob column may hold text, which is read as bytes
            matches |= value == bind(raw.decode(errors="replace"))
        yield matches
    elif type_.kind is Kind.DECIMAL:
        number = Decimal(text)
        ordered = relation.db.dialect.ordered
        if not is_sqlite or len(number.as_tuple().digits) <= sys.float_info.dig:  # SQLite compares floats
            yield ordered(value, type_, type_.kind) == ordered(bind(number), type_, type_.kind)


def having_keys(relation: Relation, names: Sequence[str], listed: ListedKeys) -> Iterator[Expr]:
    """Conditions that together find the rows with these keys. A key that does not fit its column has no row."""
    columns = [relation.available.get(name, "The key") for name in names]
    values = [relation.rows.c[column.name] for column in columns]
    for chunk in listed.chunks:
        fitted, misfits = fit(chunk, list(zip(listed.columns, columns, strict=True)), relation.db.dialect)
        unfit = {misfit.row for misfit in misfits}
        every_key = zip(*map(to_python, fitted.columns), strict=True)
        keys = [key for row, key in enumerate(every_key) if row not in unfit]
        for start in range(0, len(keys), _KEYS_PER_QUERY):
            yield _is_one_of(values, keys[start : start + _KEYS_PER_QUERY])


def _is_one_of(values: Sequence[Expr], keys: Sequence[tuple[Any, ...]]) -> Expr:
    if len(values) == 1:
        return values[0].in_([statements.untyped(key[0]) for key in keys])
    tests = []
    for key in keys:
        equalities = [value == statements.untyped(part) for value, part in zip(values, key, strict=True)]
        tests.append(sa.and_(*equalities))
    return Sql("(", nested(tests, lambda group: sa.or_(*group)), ")")


def passing(relation: Relation, rows: pa.RecordBatch, stored: Sequence[Column]) -> list[bool]:
    """Whether each of the rows satisfies ``where``. The rows need not be in the source table."""
    columns = [replace(relation.available.get(name, ""), nullable=True) for name in testable_columns(relation)]
    fitted, misfits = fit(rows, list(zip(stored, columns, strict=True)), relation.db.dialect)
    values = list(zip(*map(to_python, fitted.columns), strict=True))
    unfit = {misfit.row for misfit in misfits}
    distinct = list(dict.fromkeys(row for index, row in enumerate(values) if index not in unfit))
    relation.db.sql.begin_read()
    passed: set[tuple[Any, ...]] = set()
    try:
        for batch in _batches(distinct):
            passed.update(batch[index] for index in _passing(relation, columns, batch))
    except PermanentError:  # the filter qualifies the table's name in a way that an alias cannot match
        passed = set(distinct)
    relation.db.sql.rollback()
    return [index not in unfit and row in passed for index, row in enumerate(values)]


def _passing(relation: Relation, columns: Sequence[Column], rows: Sequence[tuple[Any, ...]]) -> list[int]:
    """The indexes of the rows that pass. A union with an empty select gives the values the columns' collations."""
    typed = sa.select(Sql("0").label(_ROW), *(relation.rows.c[column.name] for column in columns)).where(Sql("1 = 0"))
    constant = relation.db.dialect.constant
    given = []
    for index, row in enumerate(rows):
        constants = [constant(value, column.type) for value, column in zip(row, columns, strict=True)]
        given.append(sa.select(Sql(f"{index:d}"), *constants))
    alias = relation.name.name if relation.name else "query"
    both = sa.union_all(typed, *given).subquery(sa.quoted_name(alias, True))
    return [int(index) for (index,) in relation.db.sql.rows(sa.select(both.c[_ROW]).where(relation.filters[0]))]
