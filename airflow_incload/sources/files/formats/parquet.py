"""Parquet, whose columns come with their types."""

from __future__ import annotations

from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from airflow_incload.core.batch import CHUNK_BYTES, ORIGIN
from airflow_incload.core.schema import BIGINT, ColumnType, Kind
from airflow_incload.core.values import as_text
from airflow_incload.sources.cells import Cells, in_chunks, of_array
from airflow_incload.sources.files.content import Content, numbered
from airflow_incload.sources.names import header_names
from airflow_incload.sources.records import Records

_BATCH_BYTES = CHUNK_BYTES // 32
_FEWEST_BATCH_ROWS = 4
_MOST_BATCH_ROWS = 512


def read(content: Content, records: Records) -> None:
    with content.copy() as copy:
        try:
            _read(content, copy, records)
        except (pa.ArrowException, OSError) as error:
            raise content.file.unreadable("Parquet", error) from None


def _open(copy: IO[bytes], unit: str) -> pq.ParquetFile:
    return pq.ParquetFile(copy, pre_buffer=False, buffer_size=2**18, coerce_int96_timestamp_unit=unit)


def _batches(parquet: pq.ParquetFile, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
    """Batches far smaller than a chunk, because a file states only its mean row size and large rows may cluster."""
    for number in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(number)
        rows_that_fit = 1 + _BATCH_BYTES * group.num_rows // (group.total_byte_size + 1)
        rows = min(max(rows_that_fit, _FEWEST_BATCH_ROWS), _MOST_BATCH_ROWS)
        yield from parquet.iter_batches(rows, [number], columns, use_threads=False)


def _read(content: Content, copy: IO[bytes], records: Records) -> None:
    """INT96 times from Spark and Hive are read twice: as microseconds for their range, then for their nanoseconds."""
    parquet = _open(copy, "us")
    first = 1
    schema = parquet.schema_arrow
    names = list(header_names(content.file.name, schema.names, range(len(schema))).values())
    int96 = [column.path for column in parquet.schema if column.physical_type == "INT96" and column.path in names]
    batches = _batches(parquet, None)
    if int96:
        pairs = zip(batches, _batches(_open(copy, "ns"), int96), strict=True)
        schema = pa.schema([*schema, *(pa.field(name, "timestamp[ns]") for name in int96)])
        batches = (pa.record_batch([*batch.columns, *finer.columns], schema=schema) for batch, finer in pairs)
    for batch in in_chunks(schema, batches):
        nanoseconds = dict(zip(int96, batch.columns[len(names) :], strict=True))
        columns = {name: _cells(batch[at], nanoseconds.get(name)) for at, name in enumerate(names)}
        records.add_columns(columns, {ORIGIN: content.origins("row", numbered(first, len(batch)))})
        first += len(batch)


def _cells(array: pa.Array, nanoseconds: pa.Array | None) -> Cells:
    if nanoseconds is not None:  # both operands overflow alike, so their difference is exact
        rest = pc.subtract(nanoseconds.view(pa.int64()), pc.multiply(array.view(pa.int64()), 1000))
        if pc.max(rest).as_py():
            text = pc.binary_join_element_wise(as_text(array), pc.utf8_lpad(as_text(rest), 3, "0"), "")
            return Cells(text, ColumnType(Kind.TIMESTAMP, scale=9))
    found = of_array(array, inferred=False)
    if found.type and BIGINT.holds(found.type):
        return Cells(found.array.cast(pa.int64()), BIGINT)
    return found
