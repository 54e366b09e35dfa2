"""Asks a SQL source whether the keys that a load assumes, because the author declared none, are unique."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import sqlalchemy as sa

from airflow_incload.core.reading import KeyCheck
from airflow_incload.engines.statements import Expr, Query, Sql
from airflow_incload.sources.sql import last_run
from airflow_incload.sources.sql.cursor_column import CursorColumn
from airflow_incload.sources.sql.relation import Relation


def key_columns(relation: Relation, assumed: Sequence[str]) -> list[str]:
    """The source's names for the assumed keys. If the source lacks any of them, its primary key is returned instead."""
    rules = relation.request.column_rules
    schema = relation.schema
    columns = [schema.find(rules.source_name(name, relation.available.names)) for name in assumed]
    if columns and all(columns):
        return [column.name for column in columns if column]
    return list(schema.key)


def check_keys(relation: Relation, keys: Sequence[str], rows_to_read: Query | None) -> KeyCheck:
    """Find out whether the keys repeat in the source. Call it in the read's snapshot.

    :param rows_to_read: The rows whose keys to look for in the rest of the source. None if there is no need, as when
        the batch has every row and the load sees any repeats itself.
    """
    schema = relation.schema
    if not keys or schema.unique_on(keys):
        return KeyCheck.NO_REPEATS
    if rows_to_read is not None and _has_repeats(relation, keys, rows_to_read):
        return KeyCheck.REPEATS
    if _has_other_key(relation, keys) and _has_unique_index(relation, keys):
        return KeyCheck.UNIQUE_INDEX
    return KeyCheck.NO_REPEATS


def is_outdated(relation: Relation, assumed: Sequence[str] | None) -> bool:
    """Whether the source's catalog shows that the assumed keys may not identify its rows."""
    if assumed is None:
        return False
    keys = key_columns(relation, assumed)
    return _has_other_key(relation, keys) and not _has_unique_index(relation, keys)


def _has_other_key(relation: Relation, keys: Sequence[str]) -> bool:
    return not set(relation.schema.key) <= set(keys)


def _has_unique_index(relation: Relation, keys: Sequence[str]) -> bool:
    assert relation.name
    indexes = relation.db.catalog.unique_indexes(relation.name, relation.available.names)
    whole = [index for index in indexes if index.columns and index.plain and not index.where]
    return any(set(index.columns) <= set(keys) for index in whole)


def _has_repeats(relation: Relation, keys: Sequence[str], rows_to_read: Query) -> bool:
    """Whether a row that is about to be read has the keys of any other row of the stream, new or old."""
    labelled = [relation.rows.c[name].label(f"_incload_key_{place}") for place, name in enumerate(keys)]
    wanted = rows_to_read.with_only_columns(*labelled).distinct().subquery("_incload_wanted")

    whole = copy.copy(relation)
    whole.bind(last_run.BEGINNING)
    same_keys = [whole.rows.c[name] == value for name, value in zip(keys, wanted.c, strict=True)]
    exact_keys = [whole.db.dialect.grouped(value, type_) for value, type_, _ in whole.cells(keys)]
    query = sa.select(Sql("1")).select_from(whole.rows.join(wanted, sa.and_(*same_keys)))
    query = query.where(*whole.filters, *_from_initial_value(whole))
    return bool(whole.db.sql.rows(query.group_by(*exact_keys).having(sa.func.count() > 1).limit(1)))


def _from_initial_value(relation: Relation) -> list[Expr]:
    if relation.request.initial_value is None or relation.by_row_version:
        return []
    cursor = CursorColumn(relation)
    return [cursor.read_from(cursor.floor)]
