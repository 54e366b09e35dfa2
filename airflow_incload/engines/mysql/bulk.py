"""MySQL's bulk I/O."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from airflow_incload.core import errors
from airflow_incload.core.batch import CHUNK_BYTES, Chunks
from airflow_incload.core.prefetch import mapped_behind, prefetched
from airflow_incload.core.schema import Column, ColumnType, Kind
from airflow_incload.core.values import natural
from airflow_incload.engines import lines
from airflow_incload.engines.bulk import Bulk
from airflow_incload.engines.mysql import inserts
from airflow_incload.engines.mysql.dialect import STRINGS
from airflow_incload.engines.statements import Expr, Query, Sql, Table

_LONGEST_LINE = 2**20  # characters


class MySQLBulk(Bulk):
    def read(self, query: Query, columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
        """PyMySQL is slow for each field, so the server joins them, unless a line could outgrow a packet."""
        sizes = [
            each.type.size for each in columns if each.type.kind in (*STRINGS, Kind.BINARY) and not each.type.labels
        ]
        if None in sizes or sum(filter(None, sizes)) > _LONGEST_LINE:
            return super().read(query, columns)
        fields = [self._field(value, each.type) for value, each in zip(query.selected_columns, columns, strict=True)]
        line = query.with_only_columns(sa.func.concat_ws(Sql("','"), *fields), maintain_column_froms=True)
        return mapped_behind(lambda block: lines.decode(block, columns), self._blocks(line))

    def _field(self, value: Expr, type_: ColumnType) -> Expr:
        """Backslashes are spelt in hex, which means the same in every sql_mode."""
        if type_.kind is Kind.BINARY:
            value = Sql("CONCAT(x'5c78', HEX(", value, "))")
        elif type_.kind in (*STRINGS, Kind.UUID):
            value = Sql("""CONCAT('"', REPLACE(CONVERT(""", value, """ USING utf8mb4), '"', '""'), '"')""")
        return Sql("IFNULL(CAST(", self.dialect.readable(value, type_), " AS BINARY), x'5c4e')")

    def _blocks(self, query: Query) -> Iterator[bytes]:
        cursor, block = self.sql.stream(query), bytearray()
        with self.sql.errors("SELECT"):
            for (line,) in cursor.fetchall_unbuffered():
                if line is None:
                    raise errors.ConfigError("MySQL: a row is longer than the server's max_allowed_packet. Raise that.")
                block += line
                block += b"\n"
                if len(block) >= CHUNK_BYTES // 2:
                    yield bytes(block)
                    block.clear()
        if block:
            yield bytes(block)

    def _array(self, values: Sequence[Any], type_: ColumnType) -> pa.Array:
        if type_.kind is Kind.INTEGER:
            return natural(pa.array(values, pa.uint64() if type_.unsigned else pa.int64()), type_)
        return (
            pa.array(values, pa.binary())
            if type_.kind is Kind.BINARY
            else natural(pa.array(values, pa.string()), type_)
        )

    def write(self, table: Table, columns: Sequence[Column], chunks: Chunks) -> int:
        sql, _ = self.sql.compile(
            Sql("INSERT INTO ", table, f" ({self.dialect.quote(*(c.name for c in columns))}) VALUES ")
        )
        start, written = (sql % ()).encode(), 0
        for values in prefetched(values for chunk in chunks for values in inserts.value_lists(chunk)):
            with self.sql.errors(sql):
                written += self.sql.driver.query(start + values)
        return written
