"""Writes a working copy's changes to data files of a bounded size, and has the table's format commit them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.batch import CHUNK_BYTES, Chunks
from airflow_incload.core.chunks import joined, split
from airflow_incload.core.errors import ConflictError, IncloadError
from airflow_incload.core.prefetch import mapped_behind
from airflow_incload.engines.duckdb import sizes
from airflow_incload.engines.duckdb.connection import DuckDBConnection
from airflow_incload.engines.statements import Sql, quote
from airflow_incload.targets.lake.copy import LakeCopy
from airflow_incload.targets.lake.scan import Field
from airflow_incload.targets.lake.table import Change, CommitContents, DataFile

_GROUP_ROWS = 2**17
_GROUP_BYTES = 2 * CHUNK_BYTES
_SAMPLE_ROWS = 8192


def row_group_size(row_bytes: float) -> int:
    """The rows per row group. It is bounded because a writer holds a few in memory, and a lookup reads a whole one."""
    return min(_GROUP_ROWS, int(_GROUP_BYTES / (row_bytes + 1)) + 1)


def peak_row_bytes(rows: pa.Table) -> float:
    """The average size of a row in the chunk that has the largest rows."""
    return float(max(chunk.nbytes / chunk.num_rows for chunk in rows.to_batches() if chunk.num_rows))


def varied_columns(rows: pa.Table) -> set[str]:
    """The columns whose values seldom repeat. Trying a dictionary on them doubles the time to write a file."""
    rows_in_a_chunk = CHUNK_BYTES * rows.num_rows // (rows.nbytes + 1) + 1
    sample = rows.slice(0, min(_SAMPLE_ROWS, rows_in_a_chunk))
    varied = set()
    for name, values in zip(sample.column_names, sample.columns, strict=True):
        can_count = not (pa.types.is_nested(values.type) or isinstance(values.type, pa.BaseExtensionType))
        if can_count and pc.count_distinct(values).as_py() > 0.8 * (len(values) - values.null_count):
            varied.add(name)
    return varied


class PendingCommit:
    def __init__(self, copy: LakeCopy, sql: DuckDBConnection) -> None:
        self.copy = copy
        self.table = copy.table
        self.sql = sql
        self._written: list[DataFile] = []
        """The files that no commit can have referred to yet, and that ``discard`` may therefore delete."""

    @cached_property
    def change(self) -> Change:
        return self.copy.version.change(self.copy.columns, self.copy.widened, self.copy.renamed)

    def write_directly(self, chunks: Chunks) -> int:
        """Stream a new table's first rows straight into data files, without storing them in the draft."""
        self._write(self._rows_per_file([chunks]))
        fields = {}
        for column in self.copy.columns:
            fields[column.name] = Field(self.change.field_id(column.name), column.type.native)
        self.copy.add_files(self._written, fields)
        return sum(file.rows for file in self._written)

    def make(self, save_ledger: Callable[[], Path], keeps_rows: bool = False) -> None:
        copy = self.copy
        copy.version.check_removable(copy.replaced, keeps_rows)
        change = self.change
        if copy.columns:
            self._write(self._rows_per_file(self._parts()))
        if self.table.has_moved(copy.version):  # a library's own check may miss that the table was recreated
            raise ConflictError(f"{self.table.name}: another writer committed first; nothing was changed.")
        added = self._written
        self._written = []
        change.commit(CommitContents(added, list(copy.replaced), save_ledger, keeps_rows))

    def discard(self) -> None:
        with suppress(IncloadError), self.table.errors():
            while self._written:
                self.table.delete(self._written.pop().path)

    def _parts(self) -> Iterator[Chunks]:
        copy = self.copy
        if sizes.holds_bulky_rows(self.sql, Sql(copy.draft)):
            # From here on DuckDB only scans, and the Parquet writer needs the memory.
            self.sql.limit_memory(sizes.MEMORY_FOR_WIDE_ROWS * self.sql.run.memory_factor // 2)
        yield (chunk for query in copy.survivors() for chunk in self.sql.batches(query))
        order = f" ORDER BY {quote(*self.change.partitioned_by)}" if self.change.partitioned_by else ""
        yield self.sql.batches(copy.new_rows() + order)

    def _rows_per_file(self, parts: Iterable[Chunks]) -> Iterator[pa.Table]:
        """Group the chunks into one table per file.

        New rows tend to change again soon, so each part starts a new file unless the current file is still small.
        """
        full_bytes = 2 * self.change.file_bytes  # Parquet takes about half of Arrow's space
        chunks: list[pa.RecordBatch] = []
        chunks_bytes = 0
        for part in parts:
            limit = full_bytes // 16
            for chunk in split(joined(part)):
                self.sql.run.check()
                if chunks_bytes >= limit:
                    yield pa.Table.from_batches(chunks)
                    chunks = []
                    chunks_bytes = 0
                chunks.append(chunk)
                chunks_bytes += chunk.nbytes
                limit = full_bytes
        if any(chunk.num_rows for chunk in chunks):
            yield pa.Table.from_batches(chunks)

    def _write(self, tables: Iterable[pa.Table]) -> None:
        def write(rows: pa.Table) -> None:
            self._written += self.change.write(rows)
            pa.default_memory_pool().release_unused()

        with closing(mapped_behind(write, tables)) as writes:
            list(writes)
