"""Keeps a NULL array apart from an empty one, in a warehouse whose arrays cannot be NULL.

Such a column holds an empty array for NULL. A second column beside it is true where the array is not NULL.
"""

from __future__ import annotations

from dataclasses import replace

import pyarrow as pa

from airflow_incload.core.schema import Column
from airflow_incload.engines.statements import quote
from airflow_incload.targets.warehouse.requests import StoredTable
from airflow_incload.targets.warehouse.warehouse import Warehouse
from airflow_incload.targets.working_copy import types

_FLAG_PREFIX = "_incload_has_"


def without_flags(table: StoredTable) -> list[Column]:
    """The table's columns as loads see them."""
    names = {column.name for column in table.columns}
    shown = []
    for column in table.columns:
        if column.name.startswith(_FLAG_PREFIX):
            continue
        has_flag = _FLAG_PREFIX + column.name in names
        shown.append(replace(column, nullable=True) if has_flag else column)
    return shown


def as_stored(column: Column, warehouse: Warehouse) -> list[Column]:
    """The one or two columns that hold its values."""
    if warehouse.has_null_arrays or not (column.type.element and column.nullable):
        return [column]
    return [replace(column, nullable=False), Column(_FLAG_PREFIX + column.name, types.parse("BOOLEAN"))]


def joined_value(stored: list[Column]) -> str:
    """DuckDB's expression for the value that the result of ``as_stored`` holds."""
    value, *flags = (quote(column.name) for column in stored)
    return f"CASE WHEN {flags[0]} OR len({value}) > 0 THEN {value} END" if flags else value


def split_values(values: pa.Array, stored: list[Column]) -> list[pa.Array]:
    if len(stored) == 1:
        return [values]
    return [values.fill_null(pa.scalar([], values.type)), values.is_valid()]
