"""The portable engine's bulk I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from airflow_incload.core.batch import Chunks
from airflow_incload.core.schema import Column, ColumnType, Kind
from airflow_incload.core.values import from_python, natural
from airflow_incload.engines.bulk import Bulk
from airflow_incload.engines.portable.dialect import AS_TEXT, PortableDialect
from airflow_incload.engines.statements import Expr, Table


class PortableBulk(Bulk):
    dialect: PortableDialect

    def _array(self, values: Sequence[Any], type_: ColumnType) -> pa.Array:
        return from_python(
            [None if v is None else str(v) for v in values] if type_.kind is Kind.UUID else values, type_
        )

    def write(self, table: Table, columns: Sequence[Column], chunks: Chunks) -> int:
        loose = (Kind.UUID, Kind.TEXT, *AS_TEXT)
        values: dict[Any, Expr] = {
            table.c[each.name]: sa.bindparam(
                f"v{number}", type_=sa.types.NullType() if each.type.kind in loose else self.dialect.declared(each.type)
            )
            for number, each in enumerate(columns)
        }
        written = 0
        for chunk in chunks:
            arrays = [natural(array, each.type) for array, each in zip(chunk.columns, columns, strict=True)]
            rows = pa.RecordBatch.from_arrays(arrays, [f"v{number}" for number in range(len(columns))]).to_pylist()
            if rows:
                with self.sql.errors(""):
                    self.sql.driver.execute(sa.insert(table).values(values), rows)
            written += len(rows)
        return written

    def insert_from(self, table: Table, names: Sequence[str], query: Any) -> int:
        insert = sa.insert(table).from_select([table.c[name] for name in names], query)
        return self.sql.execute(insert.execution_options(preserve_rowcount=True))
