"""PostgreSQL's bulk I/O."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from typing import Any

from sqlalchemy.sql.expression import ClauseElement

from airflow_incload.core.batch import CHUNK_BYTES, Chunks
from airflow_incload.core.lazy import pa
from airflow_incload.core.prefetch import mapped_behind, prefetched
from airflow_incload.core.schema import Column, Kind, TableName
from airflow_incload.engines import statements
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.bulk import Bulk, Merge
from airflow_incload.engines.postgres import binary, copy, records
from airflow_incload.engines.postgres.connection import PostgresConnection
from airflow_incload.engines.statements import Query, Sql, Table, separated


class PostgresBulk(Bulk):
    sql: PostgresConnection

    def _blocks(self, query: Query, form: str, size: int) -> Iterator[tuple[bytearray, int]]:
        alone = not self.sql.in_transaction
        if alone:
            self.sql.begin_read()
        self.sql.start_copy(Sql("COPY (", query, f") TO STDOUT {form}"))
        with self.sql.errors("SELECT"):
            for block in copy.copy_out(self.sql.driver, size):
                yield block
                self.sql.run.check()
        if alone:
            self.sql.rollback()

    def read(self, query: Query, columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
        blocks = (block for block, _ in self._blocks(query, copy.OUT_FORMAT, CHUNK_BYTES // 2))
        return mapped_behind(lambda block: copy.decode(block, columns), blocks)

    def records(self, query: Query, columns: Sequence[Column]) -> list[dict[str, Any]]:
        if self.sql.in_transaction:
            return self.read_ahead(query, columns).get()
        self.sql.begin_read()  # the settings that decide the text's form last only for a transaction
        found = self.read_ahead(query, columns).get()
        self.sql.rollback()
        return found

    def read_ahead(self, query: Query, columns: Sequence[Column]) -> Answer[list[dict[str, Any]]]:
        if not self.sql.in_transaction:
            return super().read_ahead(query, columns)
        return self.sql.queue_texts(query).then(lambda rows: records.decode(rows, columns))

    def _copy_in(self, table: Table, columns: Sequence[Column], form: str, blocks: Iterator[Any]) -> int:
        names = self.dialect.quote(*(column.name for column in columns))
        statement = Sql("COPY ", table, f" ({names}) FROM STDIN {form}")
        self.sql.start_copy(statement)
        with self.sql.errors(self.sql.text(statement)):
            return copy.copy_in(self.sql.driver, blocks)

    def write(self, table: Table, columns: Sequence[Column], chunks: Chunks) -> int:
        def encoded(chunk: pa.RecordBatch) -> tuple[str, memoryview]:
            block = binary.encode(chunk, columns)
            return (copy.IN_FORMAT, copy.encode(chunk)) if block is None else (copy.BINARY, block)

        written = 0
        with prefetched(encoded(chunk) for chunk in chunks if chunk.num_rows) as pairs:
            for form, run in groupby(pairs, lambda pair: pair[0]):
                blocks: Iterator[Any] = (block for _, block in run)
                if form == copy.BINARY:
                    blocks = chain([binary.HEADER], blocks, [binary.TRAILER])
                written += self._copy_in(table, columns, form, blocks)
        return written

    def pipe(self, source: Bulk, query: Query, table: Table, columns: Sequence[Column]) -> int | None:
        # The binary form of an array or composite holds type ids, which differ between databases.
        if not isinstance(source, PostgresBulk) or any(column.type.kind is Kind.OTHER for column in columns):
            return None

        def blocks() -> Iterator[bytearray]:
            for block, count in source._blocks(query, copy.BINARY, 2**16):
                self.sql.run.advance(count)
                yield block

        return self._copy_in(table, columns, copy.BINARY, blocks())

    def insert_from(self, table: Table, names: Sequence[str], query: ClauseElement) -> int:
        return super().insert_from(table, names, Sql("OVERRIDING SYSTEM VALUE ", query))

    def incoming_row(self, names: Sequence[str]) -> Table:
        return statements.table(TableName("excluded"), names)

    def queue_merge(self, merge: Merge, written: Table, is_new: str) -> None:
        quote = self.dialect.quote
        listed = [column.name for column in written.c if column.name != is_new]
        insert = Sql("INSERT INTO ", merge.table, f" ({quote(*merge.names)}) ", merge.query)
        on_conflict = Sql(f" ON CONFLICT ({quote(*merge.key)}) DO ", self._on_conflict(merge))
        # An updated row keeps the lock that the statement took on its old version, so only a new row has no xmax.
        returning = f" RETURNING {quote(*listed)}, (xmax = 0)::int"
        into_written = Sql("INSERT INTO ", written, f" ({quote(*listed, is_new)}) SELECT * FROM _incload_merged")
        self.sql.queue(Sql("WITH _incload_merged AS (", insert, on_conflict, returning, ") ", into_written))

    def _on_conflict(self, merge: Merge) -> Sql:
        if not merge.updates:
            return Sql("NOTHING")
        assignments = [Sql(f"{self.dialect.quote(name)} = ", value) for name, value in merge.updates.items()]
        return Sql("UPDATE SET ", separated(", ", assignments), " WHERE ", merge.replaces)
