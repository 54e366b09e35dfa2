"""Reads a table that has long values a few rows at a time. DuckDB would otherwise return 2,048 at once."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa
import sqlalchemy as sa

from airflow_incload.core.errors import OutOfMemoryError
from airflow_incload.engines.duckdb import sizes
from airflow_incload.engines.duckdb.connection import DuckDBConnection
from airflow_incload.engines.statements import Expr, Query, Sql, Table, bind

_LONG_VALUE_BYTES = 2**14
_WINDOW_ROWS = 2**19
_LEAST_MEMORY = 2**26
_MOST_MEMORY = 2**33
_SLICES_IN_MEMORY = 16
_CELL_BYTES = 16
_ROWID = Sql("rowid")


def sliceable(sql: DuckDBConnection, query: Query) -> Table | None:
    """The query's table, if the query only filters that table and its values may be long.

    The connection must be read-only. Running out of memory ends the snapshot, which is safe only if nobody can write.
    """
    table = next(iter(query.get_final_froms()), None)
    if not (sql.read_only and isinstance(table, sa.TableClause) and _only_filters(query, table)):
        return None
    name = bind(sql.compile(Sql(table))[0])
    where = ("schema_name = ", bind(table.schema or "main"), " AND table_name = ", bind(table.name))
    if "rowid" in map(str.lower, table.c.keys()) or not sql.rows(Sql("FROM duckdb_tables() WHERE ", *where)):
        return None
    longest = r"TRY_CAST(regexp_extract(stats::VARCHAR, 'max.string.length\D*(\d+)', 1, 'i') AS BIGINT)"
    longest_bytes = sql.scalar(Sql(f"SELECT max({longest}) FROM pragma_storage_info(", name, ")")) or 0
    return table if longest_bytes > _LONG_VALUE_BYTES else None


def _only_filters(query: Query, table: Table) -> bool:
    if not all(isinstance(value, sa.ColumnClause) and value.table is table for value in query.selected_columns):
        return False
    plain = sa.select(*query.selected_columns)
    if query.whereclause is not None:
        plain = plain.where(query.whereclause)
    return str(query) == str(plain)


class Slices:
    """Measures the rows of a window, then reads it in ranges of about equal bytes.

    DuckDB caches what it reads up to its memory limit, so the limit is kept low.
    """

    def __init__(self, sql: DuckDBConnection, table: Table, query: Query, size: Expr) -> None:
        self.sql = sql
        self.table = table
        self.query = query
        self.size = size
        self.memory = _LEAST_MEMORY
        self.window = _WINDOW_ROWS

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        start = 0
        last = self.sql.scalar(sa.select(sa.func.max(_ROWID)).select_from(self.table)) or 0
        self.sql.limit_memory(self.memory)
        while start <= last:
            try:
                ends = self._ends(start, start + self.window)
                for end in ends:
                    yield from self._fetch(self.query, start, end).to_batches()
                    start = end
                if len(ends) <= _SLICES_IN_MEMORY // 4:
                    self.window = min(2 * self.window, _WINDOW_ROWS)
            except OutOfMemoryError:
                if self.memory >= _MOST_MEMORY:
                    raise
                self._recover_from_out_of_memory()
        self.sql.limit_memory(self.sql.usual_memory)

    def _recover_from_out_of_memory(self) -> None:
        """Shrink the window after running out of memory.

        If it cannot shrink further, raise the memory limit, since DuckDB unpacks ZSTD values 2,048 at a time.
        """
        if self.sql.in_transaction:
            self.sql.begin_read()
        self.window //= 8
        if not self.window:
            self.memory = 2 * self.memory
            self.window = sizes.VECTOR_ROWS
            self.sql.limit_memory(self.memory)

    def _ends(self, start: int, end: int) -> list[int]:
        """The rowid at which each slice of the window ends."""
        rows = self._fetch(self.query.with_only_columns(_ROWID, self.size, maintain_column_froms=True), start, end)
        places, lengths = (column.to_numpy() for column in rows.sort_by(rows.column_names[0]).columns)
        totals = (lengths + _CELL_BYTES * len(self.query.selected_columns)).cumsum()
        numbers = totals // (self.memory // _SLICES_IN_MEMORY)
        starts_a_slice = numbers[1:] != numbers[:-1]
        return [*places[1:][starts_a_slice].tolist(), end]

    def _fetch(self, query: Query, start: int, end: int) -> pa.Table:
        sql, parameters = self.sql.compile(query.where(Sql(f"rowid >= {start:d} AND rowid < {end:d}")))
        self.sql.log(sql)
        with self.sql.errors(sql):
            return self.sql.arrow_result(sql, parameters).to_arrow_table()
