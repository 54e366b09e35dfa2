"""SQLite's bulk I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from airflow_incload.core.batch import Chunks
from airflow_incload.core.lazy import pa
from airflow_incload.core.schema import Column, ColumnType
from airflow_incload.engines.bulk import Bulk
from airflow_incload.engines.sqlite import types
from airflow_incload.engines.statements import Sql, Table


class SQLiteBulk(Bulk):
    def _array(self, values: Sequence[Any], type_: ColumnType) -> pa.Array:
        return types.from_cells(values, type_)

    def write(self, table: Table, columns: Sequence[Column], chunks: Chunks) -> int:
        names = self.dialect.quote(*(column.name for column in columns))
        marks = ", ".join("?" * len(columns))
        sql = f"INSERT INTO {self.dialect.quote(table.name)} ({names}) VALUES ({marks})"
        written = 0
        self.sql.log(sql)
        for chunk in chunks:
            cells = [types.to_cells(array, column.type) for array, column in zip(chunk.columns, columns, strict=True)]
            with self.sql.errors(sql):
                written += self.sql.driver.executemany(sql, zip(*cells, strict=True)).rowcount
        return written

    def insert_from(self, table: Table, names: Sequence[str], query: Any) -> int:
        # ABORT overrides a table's own ON CONFLICT REPLACE, which would delete other rows unseen.
        return self.sql.execute(Sql("INSERT OR ABORT INTO ", table, f" ({self.dialect.quote(*names)}) ", query))
