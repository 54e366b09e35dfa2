"""The portable engine's bulk I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.batch import Chunks
from airflow_incload.core.errors import DataError
from airflow_incload.core.lazy import pa
from airflow_incload.core.schema import Column, ColumnType, Kind
from airflow_incload.core.values import from_engine, from_python, to_python
from airflow_incload.engines.bulk import Bulk
from airflow_incload.engines.connection import SCRATCH_PREFIX
from airflow_incload.engines.portable import types
from airflow_incload.engines.portable.connection import PortableConnection
from airflow_incload.engines.portable.dialect import AS_TEXT, PortableDialect
from airflow_incload.engines.statements import Expr, Table


class PortableBulk(Bulk):
    sql: PortableConnection
    dialect: PortableDialect

    def _array(self, values: Sequence[Any], type_: ColumnType) -> pa.Array:
        if type_.kind is Kind.UUID:
            values = [None if value is None else str(value) for value in values]
        elif type_.kind is Kind.TIME:
            values = list(map(_time_of_day, values))
        elif type_.kind is Kind.TIMESTAMPTZ and any(isinstance(value, str) for value in values):
            # the text may lack a zone
            return from_engine(from_python(values, replace(type_, kind=Kind.TIMESTAMP)), type_)
        return from_python(values, type_)

    def write(self, table: Table, columns: Sequence[Column], chunks: Chunks) -> int:
        names = [f"v{number}" for number in range(len(columns))]
        values: dict[Any, Expr] = {
            table.c[column.name]: sa.bindparam(name, type_=self._bound_as(column.type))
            for name, column in zip(names, columns, strict=True)
        }
        written = 0
        sent: Counter[str] = Counter()
        for chunk in chunks:
            arrays = zip(chunk.columns, columns, strict=True)
            cells = [to_python(from_engine(array, column.type)) for array, column in arrays]
            if rows := [dict(zip(names, row, strict=True)) for row in zip(*cells, strict=True)]:
                with self.sql.errors(""):
                    self.sql.driver.execute(sa.insert(table).values(values), rows)
            written += len(rows)
            for column, its_cells in zip(columns, cells, strict=True):
                sent[column.name] += _checksum(its_cells)
        if written and table.name.startswith(SCRATCH_PREFIX):
            self._read_back(table, [column for column in columns if _has_one_form(column.type)], sent)
        return written

    def _bound_as(self, type_: ColumnType) -> types.Declared:
        declared = types.declared(type_, self.sql.compiler)
        is_text = isinstance(declared, sa.String)  # the type of a new column; the existing one may be a long decimal
        is_loose = type_.kind in (Kind.UUID, *AS_TEXT)
        return sa.types.NullType() if is_text or is_loose else declared

    def _read_back(self, table: Table, columns: Sequence[Column], sent: Counter[str]) -> None:
        """Read the rows back and compare checksums, since an unknown database may alter values despite their type."""
        if not columns:
            return
        kept: Counter[str] = Counter()
        for chunk in self.read(sa.select(*(table.c[column.name] for column in columns)), columns):
            for column in columns:
                kept[column.name] += _checksum(to_python(chunk[column.name]))
        for column in columns:
            if kept[column.name] != sent[column.name]:
                raise DataError(
                    f"This {self.sql.compiler.name} database rounds, cuts or replaces some values of {column.name} as "
                    f"it stores them in {column.type}. Give that column a type that holds them; nothing was loaded."
                )

    def insert_from(self, table: Table, names: Sequence[str], query: Any) -> int:
        insert = sa.insert(table).from_select([table.c[name] for name in names], query)
        return self.sql.execute(insert.execution_options(preserve_rowcount=True))


def _time_of_day(value: Any) -> Any:
    """Some drivers give a time as a duration."""
    is_within_a_day = isinstance(value, timedelta) and value.days == 0
    return (datetime.min + value).time() if is_within_a_day else value


def _has_one_form(type_: ColumnType) -> bool:
    """False for types whose text a database may change harmlessly: CHAR, documents and numbers without a scale."""
    is_free_number = type_.kind is Kind.DECIMAL and type_.size is None
    return not (type_.kind in (Kind.UUID, *AS_TEXT) or is_free_number or types.is_padded(type_))


def _checksum(values: Sequence[Any]) -> int:
    """An order-independent checksum, valid only within one process. It skips NaN, whose hash varies by object."""
    return sum(hash((value,)) for value in values if value == value)
