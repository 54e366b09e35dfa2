"""MySQL's bulk I/O."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from airflow_incload.core.batch import CHUNK_BYTES, Chunks
from airflow_incload.core.lazy import pa
from airflow_incload.core.prefetch import mapped_behind, prefetched
from airflow_incload.core.schema import Column
from airflow_incload.engines.bulk import Bulk
from airflow_incload.engines.mysql import inserts, results
from airflow_incload.engines.statements import Query, Sql, Table


class MySQLBulk(Bulk):
    def read(self, query: Query, columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
        blocks = self._blocks(self._for_reading(query, columns))
        return mapped_behind(lambda block: results.decode(block, columns), blocks)

    def _blocks(self, query: Query) -> Iterator[results.RowPackets]:
        _cursor = self.sql.stream(query)  # keep a reference, or the driver discards the remaining rows
        with self.sql.errors("SELECT"):
            for block in results.blocks(self.sql.driver, CHUNK_BYTES // 2):
                yield block
                self.sql.run.check()

    def write(self, table: Table, columns: Sequence[Column], chunks: Chunks) -> int:
        names = self.dialect.quote(*(column.name for column in columns))
        sql, _ = self.sql.compile(Sql("INSERT INTO ", table, f" ({names}) VALUES "))
        start = (sql % ()).encode()
        written = 0
        self.sql.log(f"{sql}...")
        with prefetched(values for chunk in chunks for values in inserts.value_lists(chunk)) as value_lists:
            for values in value_lists:
                with self.sql.errors(sql):
                    written += self.sql.driver.query(start + values)
        return written
