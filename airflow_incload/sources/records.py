"""Turns records, DataFrames and Arrow batches from any source into a schema and chunks.

The last record may bring a new field or a wider type, so the rows wait in a temporary file until all are read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import chain, groupby
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.batch import BROKEN, CHUNK_BYTES, FILE, ORIGIN, RAW, absent
from airflow_incload.core.errors import DataError
from airflow_incload.core.schema import Column, ColumnType, Kind, Schema
from airflow_incload.core.spool import Spool
from airflow_incload.core.values import array_to_text, arrow_type, as_text
from airflow_incload.sources import cells
from airflow_incload.sources.cells import Cells, Sort, Written
from airflow_incload.sources.inference.guess import Guess
from airflow_incload.sources.inference.rules import Rules
from airflow_incload.sources.names import column_names

MOST_COLUMNS = 4_096
NOTES = (ORIGIN, BROKEN, RAW, FILE)
_CELL_BYTES = 32
_MOST_CELLS = 200_000


@dataclass(frozen=True)
class Broken:
    """Input that could not be parsed as a record."""

    reason: str
    raw: str


@dataclass
class _Field:
    """A field under one spelling of its name. ``sorts`` gives the spool's column for each type of its values."""

    sorts: dict[Sort, str] = field(default_factory=dict)
    hint: ColumnType | None = None
    rows: int = 0
    """How many records have the field, even if it is NULL."""
    values: int = 0


class Records:
    """Add all the rows first. Then read ``schema``, and iterate over the chunks as often as needed."""

    def __init__(self, rules: Rules | None = None) -> None:
        self.rules = rules or Rules()
        self.known = self.rules.known
        self.rows = self.broken = 0
        self.first_broken: str | None = None
        self._fields: dict[str, _Field] = {}
        self._case_clashes: set[str] = set()
        """The names, in lower case, that one record has twice in different letter case."""
        self._spool, self._files = Spool(), list[int]()
        """For each chunk in the spool, the number of the file that it came from."""
        self._file, self._file_ids, self._constants = 0, dict[int, str](), dict[str, str]()
        self._pending: list[tuple[Mapping[str, Any] | Broken, str | None]] = []
        self._pending_names, self._pending_bytes = set[str](), 0

    def begin_file(self, id_: str, constants: dict[str, str]) -> None:
        """Start a new file. Its number and date formats are inferred separately, and each row gets ``constants``."""
        self.flush()
        self._file += 1
        self._file_ids[self._file], self._constants = id_, constants

    def add(self, item: object, origin: str | None = None) -> None:
        """Add a dict, a ``Broken`` record, a DataFrame, an Arrow batch or table, or a list of those."""
        if isinstance(item, Mapping):
            record = {str(name): cells.plain(value) for name, value in item.items()}
            texts = "".join([*record, *(value for value in record.values() if isinstance(value, str))])
            size = len(texts) + sum(len(value) for value in record.values() if isinstance(value, bytes))
            self.add_parsed(record, origin, size, may_be_malformed=not texts.isascii())
        elif isinstance(item, Broken):
            self._buffer(replace(item, raw=item.raw.encode(errors="backslashreplace").decode()), origin, len(item.raw))
        elif isinstance(item, pd.DataFrame):
            for frame in cells.split_frame(item):
                self.add_columns(cells.of_frame(frame))
        elif isinstance(item, pa.RecordBatch | pa.Table):
            cells.check_names(names := item.schema.names)
            for batch in cells.in_chunks(item.schema, item.to_batches() if isinstance(item, pa.Table) else [item]):
                self.add_columns({name: cells.of_array(batch[name], inferred=False) for name in names})
        elif isinstance(item, list):
            for part in item:
                self.add(part, origin)
        else:
            raise DataError(f"Expected a dict, a DataFrame or an Arrow batch, but got {type(item).__name__}.")

    def add_parsed(self, record: dict[str, Any], origin: str | None, size: int, *, may_be_malformed: bool) -> None:
        """Add a record of about ``size`` bytes. It is not copied, so the caller must not change it afterwards."""
        try:
            if may_be_malformed:
                "".join([*record, *(t for v in record.values() if isinstance(t := cells.plain(v), str))]).encode()
        except UnicodeEncodeError:
            return self.add(Broken("has half of a surrogate pair", cells.to_json(record)), origin)
        self._pending_names.update(record)
        return self._buffer(record, origin, size + _CELL_BYTES * len(record))

    def _buffer(self, record: Mapping[str, Any] | Broken, origin: str | None, size: int) -> None:
        self.rows += 1
        if isinstance(record, Broken):
            self.broken, origin = self.broken + 1, origin or f"row {self.rows:,}"
            self.first_broken = self.first_broken or f"{origin} {record.reason}"
        self._pending.append((record, origin))
        self._pending_bytes += size + _CELL_BYTES
        if self._pending_bytes >= CHUNK_BYTES or len(self._pending) * len(self._pending_names) >= _MOST_CELLS:
            self.flush()

    def flush(self) -> None:
        pending, self._pending, self._pending_bytes, self._pending_names = self._pending, [], 0, set()
        if broken := [(origin, each.reason, each.raw) for each, origin in pending if isinstance(each, Broken)]:
            self._write({}, dict(zip((ORIGIN, BROKEN, RAW), map(pa.array, zip(*broken, strict=True)), strict=True)))
        if not (records := [each for each, _ in pending if not isinstance(each, Broken)]):
            return
        names, columns = dict.fromkeys(chain.from_iterable(records)), {}
        check_width(len(names))
        ragged = any(len(record) < len(names) for record in records)
        for name in names:
            columns[name] = cells.of_values([record.get(name) for record in records], Written.STRING)
            if ragged and any(omitted := [name not in record for record in records]):
                columns[name] = replace(columns[name], absent=pa.array(omitted))
        origins = [origin for each, origin in pending if not isinstance(each, Broken)]
        self._write(columns, {ORIGIN: pa.array(origins, pa.string())})

    def add_columns(self, columns: Mapping[str, Cells], notes: Mapping[str, pa.Array] | None = None) -> None:
        """Add up to one chunk of rows. If ``notes`` has the column ``BROKEN``, all of these rows are broken."""
        self.flush()
        rows = self._write(columns, notes or {})
        self.rows, self.broken = self.rows + rows, self.broken + rows * (BROKEN in (notes or {}))

    def _write(self, columns: Mapping[str, Cells], notes: Mapping[str, pa.Array]) -> int:
        """Write the rows to the spool, with one column for each type of each field. Returns the row count."""
        rows = max(map(len, [*notes.values(), *(column.array for column in columns.values())]), default=0)
        arrays = {name: array for name, array in notes.items() if array.null_count < rows}
        for name, value in self._constants.items() if columns else ():
            if name.lower() in map(str.lower, columns):
                raise DataError(f"{value} already has a column {name}. Set file_column to another name.")
            columns = {**columns, name: Cells(pa.repeat(value, rows), cells.guessed(Kind.TEXT))}
        for name, column in columns.items():
            found = self._fields.setdefault(name, _Field())
            omitted = 0 if column.absent is None else column.absent.true_count
            found.rows, found.hint = found.rows + rows - omitted, found.hint or column.type
            arrays |= {f"absent {name}": column.absent} if omitted else {f"present {name}": pa.nulls(rows)}
            for part in column.parts or [column]:
                if part.type and (array := self._apply_null_values(part.array)).null_count < rows:
                    arrays[found.sorts.setdefault((part.type, part.written), f"{len(found.sorts)} {name}")] = array
                    found.values += rows - array.null_count
        check_width(len(self._fields))
        self._note_case_clashes(columns, rows)
        if rows:
            self._spool.add(pa.record_batch(arrays or {"": pa.nulls(rows)}))
            self._files.append(self._file)
        return rows

    def _apply_null_values(self, array: pa.Array) -> pa.Array:
        words = self.rules.conventions.null_values if self.rules.conventions else ()
        return pc.if_else(pc.is_in(array, pa.array(words)), None, array) if words and array.type == "string" else array

    def _note_case_clashes(self, columns: Mapping[str, Cells], rows: int) -> None:
        if len({name.lower() for name in columns}) < len(columns):
            counts: dict[str, Any] = defaultdict(int)
            for name, column in columns.items():
                counts[name.lower()] += np.ones(rows + 1) if column.absent is None else ~np.append(column.absent, True)
            self._case_clashes.update(name for name, count in counts.items() if count.max() > 1)

    @cached_property
    def fields(self) -> dict[str, list[str]]:
        """Each column, with the spellings that the records have for it."""
        self.flush()
        rules, columns = self.rules, {name: list[str]() for name in self.known}
        names = {name: name for name in self._fields}
        if rules.existing is not None:
            filled = {name for name, found in self._fields.items() if found.values}
            names = column_names(names, self._case_clashes, filled, self.known, rules.existing)
        for spelling, name in names.items():
            columns.setdefault(name, []).append(spelling)
        return columns

    def column_of(self, spelling: str) -> str:
        found = next((name for name, spellings in self.fields.items() if spelling in spellings), None)
        return found or self.rules.columns.source_name(spelling, self.fields)

    def count_values(self, column: str) -> int:
        """How many records have a value in this column."""
        return sum(self._fields[spelling].values for spelling in self.fields[column])

    @cached_property
    def guesses(self) -> dict[str, Guess]:
        guesses, treatments = {}, self.rules.columns.treatments(self.fields)
        rules = replace(self.rules, cursor=self.rules.cursor and self.column_of(self.rules.cursor))
        for name, spellings in self.fields.items():
            fields = [self._fields[spelling] for spelling in spellings]
            sorts = {sort for each in fields for sort in each.sorts}
            hint = next((each.hint for each in fields if each.hint), None)
            guesses[name] = Guess(name, sorts, hint, rules, treatments[name])
        with ThreadPoolExecutor(2, "incload-infer") as pool:
            for file, chunks in groupby(self._spooled(), lambda pair: pair[0]):
                for _, arrays in chunks:
                    list(pool.map(partial(self._observe, file, arrays), guesses.values()))
                scans = [guess.scans.get(file) for guess in guesses.values()]
                for guess in guesses.values():
                    guess.settle(file, scans)
        pa.default_memory_pool().release_unused()  # return the memory that the finished threads allocated
        return guesses

    def _observe(self, file: int, arrays: Mapping[str, pa.Array], guess: Guess) -> None:
        for part in self._parts(guess.name, arrays):
            guess.see(part, file, arrays.get(ORIGIN))

    @cached_property
    def types(self) -> dict[str, ColumnType | None]:
        """The type of each column, for a later read to pass as ``Rules.known``."""
        return {name: guess.settled() for name, guess in self.guesses.items()}

    @cached_property
    def schema(self) -> Schema:
        """A column without values is marked blank. If a table must have it, it is text, which fits any later value."""
        columns = []
        for name, type_ in self.types.items():
            sparse = sum(self._fields[spelling].rows for spelling in self.fields[name]) < self.rows - self.broken
            stand_in = self.guesses[name].hint or cells.guessed(Kind.TEXT)
            columns.append(Column(name, type_ or stand_in, sparse=sparse, blank=type_ is None))
        return Schema(tuple(columns) if self.rows or not all(column.blank for column in columns) else ())

    def _spooled(self) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        for file, piece in zip(self._files, self._spool, strict=True):
            yield file, dict(zip(piece.schema.names, piece.columns, strict=True))

    def _parts(self, column: str, arrays: Mapping[str, pa.Array]) -> list[Cells]:
        sorts = chain.from_iterable(self._fields[spelling].sorts.items() for spelling in self.fields[column])
        return [Cells(arrays[key], type_, written=written) for (type_, written), key in sorts if key in arrays]

    def as_written(self) -> Iterator[tuple[str, pa.RecordBatch]]:
        """Each chunk with its file's id. It has ``ORIGIN`` and each field's text, whatever type the field gets."""
        self.flush()
        for file, arrays in self._spooled():
            texts = {ORIGIN: arrays[ORIGIN]}
            for spelling, found in self._fields.items():
                if parts := [array_to_text(arrays[key]) for key in found.sorts.values() if key in arrays]:
                    texts[spelling] = reduce(pc.coalesce, parts)
            yield self._file_ids[file], pa.record_batch(texts)

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return self.chunks(self.schema.columns)

    def chunks(self, columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
        # Sparse records become wider once they have every column, so a spooled chunk may have to be split.
        step = max(1, CHUNK_BYTES // (8 * len(columns) + 1))
        for file, arrays in self._spooled():
            rows = len(next(iter(arrays.values())))
            for start in range(0, rows, step):
                some = {key: array[start : start + step] for key, array in arrays.items()} if rows > step else arrays
                yield self._chunk(columns, some, file, min(step, rows - start))

    def _chunk(self, columns: Collection[Column], arrays: dict[str, pa.Array], file: int, rows: int) -> pa.RecordBatch:
        chunk = {}
        for column in columns:
            guess = self.guesses[column.name]
            parts = [guess.typed(part, file, column.type) for part in self._parts(column.name, arrays)]
            parts = list(map(as_text, parts)) if len({part.type for part in parts}) > 1 else parts
            chunk[column.name] = reduce(pc.coalesce, parts) if parts else pa.nulls(rows, arrow_type(column.type))
        for column in filter(lambda column: column.sparse, columns):
            chunk[absent(column.name)] = _omitted(self.fields[column.name], arrays, rows)
        chunk |= {name: arrays[name] for name in NOTES if name in arrays}
        if file in self._file_ids:
            chunk[FILE] = pa.repeat(self._file_ids[file], rows)
        return pa.record_batch(chunk or {ORIGIN: pa.nulls(rows, pa.string())})


def _omitted(spellings: Iterable[str], arrays: Mapping[str, pa.Array], rows: int) -> pa.Array:
    is_given = any(f"present {name}" in arrays for name in spellings)
    masks = [arrays[key] for name in spellings if (key := f"absent {name}") in arrays]
    return reduce(pc.and_, masks) if masks and not is_given else pa.repeat(not is_given, rows)


def check_width(columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise DataError(
            f"The records have over {MOST_COLUMNS:,} different fields. If their names are data, such as ids, "
            "nest them under one field. For files, check format, delimiter and records; nothing was loaded."
        )
