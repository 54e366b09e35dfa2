"""DuckDB's bulk I/O."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa

from airflow_incload.core.batch import Chunks
from airflow_incload.core.chunks import joined, split
from airflow_incload.core.schema import Column
from airflow_incload.core.values import as_text, chunk_of, from_engine
from airflow_incload.engines.bulk import Bulk
from airflow_incload.engines.duckdb import sizes, slices
from airflow_incload.engines.duckdb.connection import DuckDBConnection
from airflow_incload.engines.statements import Query, Sql, Table


class DuckDBBulk(Bulk):
    sql: DuckDBConnection

    def read(self, query: Query, columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
        readable = self._for_reading(query, columns)
        if (table := slices.sliceable(self.sql, query)) is not None:
            size = sizes.row_bytes(zip(query.selected_columns, (column.type for column in columns), strict=True))
            pieces: Chunks = slices.Slices(self.sql, table, readable, size)
        else:
            pieces = self.sql.batches(*self.sql.compile(readable))
        for chunk in split(joined(pieces)):
            arrays = zip(chunk.columns, columns, strict=True)
            yield chunk_of(columns, [from_engine(array, column.type) for array, column in arrays])

    def write(self, table: Table, columns: Sequence[Column], chunks: Chunks) -> int:
        written = 0
        size = 0
        for chunk in chunks:
            size += chunk.nbytes
            if sizes.is_bulky(written + chunk.num_rows, size):
                self.sql.limit_memory(sizes.MEMORY_FOR_WIDE_ROWS * self.sql.run.memory_factor)
            arrays = [as_text(array) if pa.types.is_decimal256(array.type) else array for array in chunk.columns]
            releasable = _ReleasableRows(pa.table(arrays, [f"c{n}" for n in range(len(arrays))]))
            self.sql.driver.register("_incload_chunk", releasable)
            written += self.insert_from(table, [column.name for column in columns], Sql("FROM _incload_chunk"))
            self.sql.driver.unregister("_incload_chunk")
            del releasable.rows
        return written


class _ReleasableRows:
    """Holds rows that can be freed early. DuckDB keeps every registered object until the transaction ends."""

    def __init__(self, rows: pa.Table) -> None:
        self.rows = rows

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.rows.__arrow_c_stream__(requested_schema)
