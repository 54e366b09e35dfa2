"""Parquet, whose columns come with their types."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_incload.core.batch import CHUNK_BYTES
from airflow_incload.sources import cells
from airflow_incload.sources.files.content import Content
from airflow_incload.sources.files.piece import Piece, Written, numbered

_MOST_ROWS = 32_768


def read(content: Content) -> Iterator[Piece]:
    with content.copy() as copy:
        try:
            yield from _pieces(pq.ParquetFile(copy, pre_buffer=False, buffer_size=2**18))
        except (pa.ArrowException, OSError) as error:
            raise content.file.unreadable("Parquet", error) from None


def _pieces(parquet: pq.ParquetFile) -> Iterator[Piece]:
    schema, facts = parquet.schema_arrow, parquet.metadata
    cells.check_names(schema.names)
    size = sum(facts.row_group(group).total_byte_size for group in range(facts.num_row_groups))
    rows = min(_MOST_ROWS, 1 + CHUNK_BYTES * facts.num_rows // (size + 1))
    first, empty = 1, pa.RecordBatch.from_pylist([], schema)  # a file without rows has columns too
    for batch in chain([empty], parquet.iter_batches(rows, use_threads=False)):
        found = {name: cells.of_array(name, batch[name], inferred=False) for name in schema.names}
        columns = {name: each.array if each.type else each.array.cast(pa.string()) for name, each in found.items()}
        forms = {name: each.type or Written.UNTOLD for name, each in found.items()}
        yield Piece(numbered(first, batch.num_rows), columns, forms, unit="row")
        first += batch.num_rows
