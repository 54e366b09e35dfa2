"""Measures rows. DuckDB sizes its work by row count, so wide rows need a memory limit of their own."""

from __future__ import annotations

from collections.abc import Iterable

import sqlalchemy as sa

from airflow_incload.core.chunks import LONG_KINDS
from airflow_incload.core.schema import ColumnType, Kind
from airflow_incload.engines.connection import Connection
from airflow_incload.engines.duckdb import types
from airflow_incload.engines.statements import Expr, Sql, Table, column, nested

VECTOR_ROWS = 2048
"""The number of rows that DuckDB holds at once in each step of a query."""
MEMORY_FOR_WIDE_ROWS = 320 * 10**6
"""A low limit is enough for wide rows, which spill to disk well.

It would not be for the index of very many narrow rows, which does not.
"""
_NARROW_ROW_BYTES = 256
_BULKY_BYTES = 32 * 2**20


def row_bytes(values: Iterable[tuple[Expr, ColumnType]]) -> Expr:
    """The total size of a row's variable-length values."""
    terms: list[Expr] = [Sql("0")]
    for value, type_ in values:
        if type_.kind not in LONG_KINDS:
            continue
        if type_.kind is Kind.BINARY:
            length = sa.func.octet_length(value)
        else:
            length = sa.func.strlen(sa.cast(value, sa.Text))
        terms.append(sa.func.coalesce(length, Sql("0")))
    return nested(terms, lambda group: sum(group[1:], group[0]))


def is_bulky(rows: int, size: int) -> bool:
    """Whether the rows take much memory because they are wide, and not because they are many."""
    return size - rows * _NARROW_ROW_BYTES > _BULKY_BYTES


def holds_bulky_rows(sql: Connection, table: Table | Sql) -> bool:
    columns = [(column(name), types.parse(native)) for name, native, *_ in sql.rows(Sql("DESCRIBE ", table))]
    [(rows, size)] = sql.rows(Sql("SELECT count(*), sum(", row_bytes(columns), ") FROM ", table))
    return is_bulky(rows, size or 0)
