"""Calls an author's function and takes what it yields."""

from __future__ import annotations

import inspect
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa

from airflow_incload.core.errors import DataError
from airflow_incload.core.run import Run
from airflow_incload.sources.record_source.reader import Fetched, RecordReader
from airflow_incload.sources.records import Records

if TYPE_CHECKING:
    from airflow_incload.sources.python.source import PythonSource


class PythonReader(RecordReader):
    def __init__(self, source: PythonSource, run: Run) -> None:
        super().__init__(source, run)
        self.source = source

    def fetch(self, records: Records, since: Any, until: Any) -> Fetched:
        function = self.source.function
        end = {"until": until} if "until" in inspect.signature(function).parameters else {}
        items = function(since, **end, **self.source.kwargs)
        if isinstance(items, Mapping | pd.DataFrame | pa.RecordBatch | pa.Table):
            items = [items]
        if not isinstance(items, Iterable):
            raise DataError(
                f"{self.source.name}: the function returned {type(items).__name__}. "
                "It must yield or return dicts, DataFrames or Arrow batches."
            )
        with closing(items) if isinstance(items, Generator) else nullcontext():
            for item in items:
                before = records.rows
                records.add(item)
                self.run.advance(records.rows - before)
        return Fetched()
