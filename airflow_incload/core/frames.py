"""Chunks as pandas DataFrames. Their types are Arrow's, so a NULL never turns integers into floats."""

from __future__ import annotations

import pandas as pd
import pyarrow as pa

from airflow_incload.core.batch import Chunks
from airflow_incload.core.schema import Schema
from airflow_incload.core.values import arrow_type, as_text, is_text, natural


def to_frame(schema: Schema, chunks: Chunks) -> pd.DataFrame:
    """A column is text if any of its values has no Arrow form, such as an infinite date."""
    pieces = list(chunks)
    columns = {}
    for column in schema.columns:
        arrays = [natural(chunk[column.name], column.type) for chunk in pieces]
        if any(map(is_text, arrays)):
            columns[column.name] = pa.chunked_array(map(as_text, arrays), pa.string())
        else:
            columns[column.name] = pa.chunked_array(arrays, arrow_type(column.type))
    return pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype)
