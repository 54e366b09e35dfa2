"""DuckDB's bulk I/O."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa

from airflow_incload.core import errors
from airflow_incload.core.batch import Chunks
from airflow_incload.core.schema import Column
from airflow_incload.core.values import as_text, chunk_of, natural
from airflow_incload.engines.bulk import Bulk
from airflow_incload.engines.statements import Query, Sql, Table


class DuckDBBulk(Bulk):
    def read(self, query: Query, columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
        sql, parameters = self.sql.compile(self._for_reading(query, columns))
        with self.sql.errors(sql):
            reader = self.sql.driver.sql(sql, params=parameters).to_arrow_reader(8192)
        while True:
            try:
                chunk = reader.read_next_batch()
            except StopIteration:
                return
            except (OSError, pa.ArrowException) as error:  # DuckDB's errors, as Arrow passes them on
                self.sql.run.check()
                raise errors.DataError(f"DuckDB: {error}") from None
            yield chunk_of(columns, [natural(a, c.type) for a, c in zip(chunk.columns, columns, strict=True)])

    def write(self, table: Table, columns: Sequence[Column], chunks: Chunks) -> int:
        written = 0
        for chunk in chunks:
            arrays = [as_text(array) if pa.types.is_decimal256(array.type) else array for array in chunk.columns]
            self.sql.driver.register("_incload_chunk", pa.table(arrays, [f"c{n}" for n in range(len(arrays))]))
            written += self.insert_from(table, [each.name for each in columns], Sql("FROM _incload_chunk"))
            self.sql.driver.unregister("_incload_chunk")
        return written
