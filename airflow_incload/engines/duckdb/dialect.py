"""DuckDB's dialect: its types, and how it compares and orders values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from airflow_incload.core.schema import MOMENTS, Column, ColumnType, Kind
from airflow_incload.engines.dialect import Dialect
from airflow_incload.engines.duckdb import lists, types
from airflow_incload.engines.statements import Expr, Sql, bind

_NATIVE_IN_ARROW = (Kind.BOOLEAN, Kind.INTEGER, Kind.FLOAT, Kind.BINARY)


class DuckDBDialect(Dialect):
    def store_type(self, type_: ColumnType, index_width: int = 0) -> ColumnType:
        return types.store(types.as_key(type_) if index_width else type_)

    def literals(self, type_: ColumnType) -> Sequence[str]:
        return ("infinity", "-infinity") if type_.kind in MOMENTS else ()

    def as_lists(self, text: pa.Array, type_: ColumnType) -> pa.ListArray | None:
        return lists.split(text, type_.element) if type_.element else None

    def readable(self, value: Expr, type_: ColumnType) -> Expr:
        """Most types are read as text. In Arrow, an infinite date would become an ordinary distant one."""
        is_plain_decimal = type_.kind is Kind.DECIMAL and type_.native.startswith("DECIMAL(")
        if type_.kind in _NATIVE_IN_ARROW or is_plain_decimal:
            return value
        return sa.cast(value, sa.Text)

    def constant(self, value: Any, type_: ColumnType) -> Expr:
        return Sql("CAST(", bind(value), f" AS {type_.native})")

    def exact(self, value: Expr, type_: ColumnType) -> Expr:
        loose = type_.kind in (Kind.TEXT, Kind.JSON, Kind.OTHER)
        return Sql("encode(", sa.cast(value, sa.Text), ")") if loose else value

    def null_cursor(self, value: Expr, column: Column, kind: Kind) -> Expr:
        """NULL or ``-infinity``. The year 1 is not tested, since it is out of range for a nanosecond timestamp."""
        if column.type.kind in MOMENTS:
            return sa.or_(value.is_(None), value == Sql("'-infinity'"))
        return value.is_(None)

    def as_text(self, value: Expr, type_: ColumnType) -> Expr:
        if type_.element:
            return lists.as_postgres_text(value, type_.element)
        return sa.func.hex(value) if type_.kind is Kind.BINARY else super().as_text(value, type_)

    def hash(self, text: Expr) -> Expr:
        return Sql("('0x' || substr(sha256(", text, "), 1, 10))::bigint")
