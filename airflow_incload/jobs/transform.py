"""Applies an author's pandas function to a batch, chunk by chunk."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.batch import BROKEN, FILE, ORIGIN, Batch, Header, absent
from airflow_incload.core.children import lists_column, lists_in
from airflow_incload.core.chunks import split
from airflow_incload.core.errors import DataError, RefusedError
from airflow_incload.core.frames import to_table
from airflow_incload.core.reading import Reading, TransformResult
from airflow_incload.core.run import Run, log
from airflow_incload.core.schema import Column, ColumnType, Kind, Schema
from airflow_incload.core.values import convert, is_text, misfits
from airflow_incload.core.words import counted
from airflow_incload.jobs.provenance import Provenance
from airflow_incload.jobs.staging import Manifest, Staged, Staging
from airflow_incload.sources import cells
from airflow_incload.sources.cells import Cells
from airflow_incload.sources.records import NOTES, Records

Transform = Callable[[pd.DataFrame], pd.DataFrame]


def transformed(run: Run, batch: Batch, transform: Transform) -> Batch:
    """Transform the whole batch before returning, since the column types are known only after the last chunk."""
    run.doing(f"transforming {batch.header.stream.source.label}")
    results = _Results(batch.header, transform)
    for chunk in batch.chunks:
        results.add(chunk)
        run.advance(chunk.num_rows)
    return Batch(results.header(), split(results.records), deleted=batch.deleted)


def transform_staged(run: Run, manifest: Manifest, transform: Transform) -> Staged:
    """Transform a staged batch. Rows that a dedupe set aside are dropped, since it compared them untransformed."""
    began = time.monotonic()
    staging = Staging(run)
    batch = transformed(run, Batch(manifest.header, staging.chunks(manifest.parts)), transform)
    folder = staging.new_folder()
    run.doing("staging the transformed rows")
    parts = staging.write(folder, batch.chunks)
    result = replace(manifest, header=batch.header, parts=parts, set_aside=(), counts={"read": manifest.rows})
    staged = staging.publish(folder, result)
    label = manifest.header.stream.source.label
    seconds = time.monotonic() - began
    log.info("%s: transformed %s into %s in %.1f s", label, counted(manifest.rows, "row"), f"{result.rows:,}", seconds)
    return staged


class _Results:
    def __init__(self, header: Header, transform: Transform) -> None:
        self.given = header
        self.schema = header.schema
        self.transform = transform
        self.records = Records()
        self.sources: dict[str, str] | None = None
        """The columns that are unchanged in every result with rows, each with its name in the input."""
        self.empty: pd.DataFrame | None = None
        """A result without rows. Its column names are used only if no result has rows, and its types never are."""
        self.repeats_rows = False

    def add(self, chunk: pa.RecordBatch) -> None:
        if BROKEN in chunk.schema.names:
            broken = chunk.filter(chunk[BROKEN].is_valid())
            self.records.add_columns({}, {name: broken[name] for name in NOTES if name in chunk.schema.names})
            chunk = chunk.filter(chunk[BROKEN].is_null())
        if not chunk.num_rows:
            return
        table = to_table(self.schema, [chunk])
        frame = self._call(table)
        if len(frame):
            self._add_frame(chunk, table, frame)
        elif self.empty is None or len(frame.columns):
            self.empty = frame

    def _call(self, table: pa.Table) -> pd.DataFrame:
        frame = self.transform(table.to_pandas(types_mapper=pd.ArrowDtype))
        if not isinstance(frame, pd.DataFrame):
            raise DataError(f"The transform returned {type(frame).__name__}. It must return a DataFrame.")
        return frame

    def _add_frame(self, chunk: pa.RecordBatch, table: pa.Table, frame: pd.DataFrame) -> None:
        if not (columns := cells.of_frame(frame)):
            raise DataError("The transform returned rows without columns. Keep at least one.")
        cursor = self.given.reading.cursor
        first = [cursor.name] if cursor else []
        first += self.schema.key
        first += (self.sources or {}).values()
        provenance = Provenance(table, {name: column.array for name, column in columns.items()}, first)
        unchanged = provenance.sources
        so_far = unchanged if self.sources is None else self.sources
        self.sources = dict(unchanged.items() & so_far.items())
        self.repeats_rows |= provenance.repeats_rows
        self._check_cursor(self.sources)
        given = chunk.take(provenance.rows(frame.index))
        for name, column in columns.items():
            if source := self.schema.find(unchanged.get(name, name)):
                columns[name] = _with_source(column, source, given, name in unchanged)
        notes = [ORIGIN, FILE] if unchanged else [FILE]
        notes += [lists_column(path) for path, _ in lists_in(chunk)]
        self.records.add_columns(columns, {name: given[name] for name in notes if name in chunk.schema.names})

    def _check_cursor(self, sources: dict[str, str]) -> None:
        if (cursor := self.given.reading.cursor) and cursor.name not in sources.values():
            raise RefusedError(
                f"The transform dropped or changed the cursor {cursor.name}. A load needs its original values, to "
                "tell new rows and newer versions from those that it has. Keep the column, under any name, and "
                "put changed values into another column; nothing was loaded."
            )

    def header(self) -> Header:
        sources = self._without_rows() if self.sources is None else self.sources
        schema = self._result_schema(sources)
        return replace(self.given, schema=schema, reading=self._result_reading(schema, sources))

    def _result_schema(self, sources: dict[str, str]) -> Schema:
        now_named = {old: new for new, old in sources.items()}
        columns = tuple(self._as_given(column, sources.get(column.name)) for column in self.records.schema.columns)
        key = tuple(now_named.get(name, name) for name in self.schema.key)
        if not set(key) <= {column.name for column in columns}:
            key = ()
        unique = self.schema.unique and not self.repeats_rows and set(self.schema.key) <= set(now_named)
        return Schema(columns, key, unique)

    def _result_reading(self, schema: Schema, sources: dict[str, str]) -> Reading:
        reading = self.given.reading
        now_named = {old: new for new, old in sources.items()}
        cursor = None
        if reading.cursor and reading.cursor.name in now_named:
            cursor = replace(reading.cursor, name=now_named[reading.cursor.name])
        derived = [name for name in schema.names if name not in sources or sources[name] in reading.derived]
        transform = TransformResult(tuple(derived), had_no_rows=self.sources is None)
        renamed = {}
        for new, old in sources.items():
            if new != old or old in reading.renamed:
                renamed[new] = reading.renamed.get(old, old)
        return replace(reading, cursor=cursor, transform=transform, renamed=renamed)

    def _as_given(self, column: Column, source: str | None) -> Column:
        if source is None:
            return column
        return replace(self.schema.get(source, "The column"), name=column.name, nullable=True, sparse=column.sparse)

    def _without_rows(self) -> dict[str, str]:
        """Learn the columns from an empty result."""
        if self.empty is None and self.schema.columns:
            with suppress(Exception):  # a function may fail on an empty DataFrame, as ``apply`` does
                self.empty = self._call(to_table(self.schema, []))
        names = [] if self.empty is None else list(cells.of_frame(self.empty))
        if self.records.broken and not names:
            raise DataError("Every row is broken, so the transform's columns cannot be determined. Fix the source.")
        types = {column.name: _settled(column) for column in self.schema.columns if column.name in names}
        self.records.add_columns({name: Cells(pa.nulls(0), types.get(name)) for name in names})
        return {name: name for name in types}


def _settled(column: Column) -> ColumnType:
    """The column's type, marked so that it is not inferred again."""
    return replace(column.type, inferred=False)


def _with_source(result: Cells, source: Column, given: pa.RecordBatch, left_alone: bool) -> Cells:
    """Restore what a DataFrame loses: the exact type, the original text, and which records omit the field."""
    omitted = given[absent(source.name)] if source.sparse else None
    if left_alone:
        return Cells(given[source.name], _settled(source), omitted)
    if source.type.kind in (Kind.JSON, Kind.UUID) and is_text(result.array):
        with suppress(*misfits()):
            result = Cells(convert(result.array, source.type), cells.guessed(source.type.kind))
    return result if omitted is None else replace(result, absent=pc.and_(omitted, result.array.is_null()))
