"""Tells which rows of other files equal a row that is being loaded.

An append leaves out as many of a rewritten file's rows as the table has equal ones. It cannot see which file those
came from, so the equal rows of the other files go along, each to answer for its own copy.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator

import duckdb
import numpy as np
import pyarrow as pa

from airflow_incload.core.batch import BROKEN, Chunks
from airflow_incload.core.schema import Schema
from airflow_incload.core.values import as_text, natural


def twins(schema: Schema, fresh: Chunks, loaded: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    with duckdb.connect(config={"threads": 1}) as db, tempfile.TemporaryFile() as file:
        file.writelines(_hashes(db, schema, chunk).tobytes() for chunk in fresh)
        if not file.tell():
            return
        file.flush()
        wanted = np.memmap(file, np.uint64)
        wanted.sort()
        for chunk in loaded:
            if BROKEN not in chunk.schema.names:
                hashes = _hashes(db, schema, chunk)
                nearest = wanted[np.minimum(np.searchsorted(wanted, hashes), len(wanted) - 1)]
                yield chunk.filter(nearest == hashes)


def _hashes(db: duckdb.DuckDBPyConnection, schema: Schema, chunk: pa.RecordBatch) -> np.ndarray:
    arrays = [natural(chunk[column.name], column.type) for column in schema.columns]
    names = [f"c{at}" for at in range(len(arrays))]
    cells = pa.table([array if pa.types.is_binary(array.type) else as_text(array) for array in arrays], names)
    hashes = db.from_arrow(cells).select(f"hash({', '.join(names)}) as hash").fetchnumpy()["hash"]
    return np.asarray(hashes, np.uint64)
