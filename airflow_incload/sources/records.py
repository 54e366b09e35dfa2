"""Dicts, DataFrames and Arrow batches as a schema and chunks.

The last record may bring a new field or a wider type, so the rows wait in a temporary file until all have come.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd
import pyarrow as pa

from airflow_incload.core.batch import BROKEN, CHUNK_BYTES, FILE, ORIGIN, RAW, absent
from airflow_incload.core.errors import DataError
from airflow_incload.core.schema import NUMBERS, Column, ColumnType, Kind, Schema
from airflow_incload.core.spool import Spool
from airflow_incload.core.values import MISFIT, arrow_type, as_text, convert, each
from airflow_incload.sources import cells
from airflow_incload.sources.cells import Cells
from airflow_incload.sources.guess import Guess

MOST_COLUMNS = 4_096
_CELL_BYTES = 32
_NOTES = (ORIGIN, BROKEN, RAW, FILE)


@dataclass(frozen=True)
class Broken:
    """What stood where a record should."""

    reason: str
    raw: str


class Records:
    """Add all the rows, then take ``schema`` and iterate for the chunks, as often as needed.

    :param known: Columns of earlier reads, with None for one that never had a value. They are all in the schema,
        and none with a narrower type.
    :param loaded: Types that columns were last loaded with. Guessed numbers widen from those, if the records have them.
    """

    def __init__(
        self, known: Mapping[str, ColumnType | None] | None = None, loaded: Mapping[str, ColumnType] | None = None
    ) -> None:
        self.known = known or {}
        self._numbers = {name: t for name, t in (loaded or {}).items() if t.inferred and t.kind in NUMBERS}
        self.rows = 0
        self.broken = 0
        self._guesses = {name: Guess(name, type_) for name, type_ in self.known.items()}
        self._spool = Spool()
        self._piece_types: list[dict[str, ColumnType | None]] = []
        self._filled: dict[str, int] = {}
        """How many records have each field."""
        self._notes: set[str] = set()
        self._pending: list[dict[str, Any]] = []
        self._pending_bytes = 0

    def add(self, item: object, origin: str | None = None) -> None:
        """Take a dict, a ``Broken`` record, a DataFrame, an Arrow batch or table, or a list of those."""
        if isinstance(item, Mapping):
            self._add_record({str(name): cells.plain(value) for name, value in item.items()}, origin)
        elif isinstance(item, Broken):
            self._add_record({BROKEN: item.reason, RAW: item.raw.encode(errors="backslashreplace").decode()}, origin)
        elif isinstance(item, pd.DataFrame):
            for rows in _slices(len(item), int(item.memory_usage(deep=True).sum())):
                self.add_columns(cells.of_frame(item.iloc[rows]))
        elif isinstance(item, pa.RecordBatch | pa.Table):
            cells.check_names(names := item.schema.names)
            for rows in _slices(item.num_rows, item.nbytes):
                self.add_columns({name: cells.of_array(name, item[name][rows], inferred=False) for name in names})
        elif isinstance(item, list):
            for part in item:
                self.add(part, origin)
        else:
            raise DataError(f"Expected a dict, a DataFrame or an Arrow batch, but got {type(item).__name__}.")

    def _add_record(self, record: dict[str, Any], origin: str | None) -> None:
        sized = [value for value in record.values() if isinstance(value, str | bytes)]
        try:
            "".join([*record, *(value for value in sized if isinstance(value, str))]).encode()
        except UnicodeEncodeError:
            return self.add(Broken("its text has half of a surrogate pair", cells.to_json(record)), origin)
        self.rows, self.broken = self.rows + 1, self.broken + (BROKEN in record)
        self._pending.append(record | {ORIGIN: origin} if origin else record)
        self._pending_bytes += _CELL_BYTES * (len(record) + 1) + sum(map(len, sized))
        return self._flush() if self._pending_bytes >= CHUNK_BYTES else None

    def _flush(self) -> None:
        records, self._pending, self._pending_bytes = self._pending, [], 0
        names = dict.fromkeys(name for record in records for name in record)
        _check_width(len(names))
        columns = {}
        for name in names:
            found = cells.of_values(name, [record.get(name) for record in records])
            omitted = [name not in record and BROKEN not in record for record in records]
            columns[name] = Cells(found.array, found.type, pa.array(omitted) if any(omitted) else None)
        if records:
            self._park(columns, len(records))

    def add_columns(self, columns: Mapping[str, Cells]) -> None:
        """Take one chunk's worth of rows. ``ORIGIN``, ``BROKEN`` and ``RAW`` may be among the columns."""
        self._flush()
        rows = max((len(column.array) for column in columns.values()), default=0)
        self.rows += rows
        self.broken += rows - columns[BROKEN].array.null_count if BROKEN in columns else 0
        self._park(columns, rows)

    def _park(self, columns: Mapping[str, Cells], rows: int) -> None:
        records = columns[BROKEN].array.null_count if BROKEN in columns else rows
        arrays = {name: column.array for name, column in columns.items()}
        for name, column in columns.items():
            if name in _NOTES:
                self._notes.add(name)
                continue
            self._guesses.setdefault(name, Guess(name, self._numbers.get(name))).see(column)
            omitted = 0 if column.absent is None else column.absent.true_count
            self._filled[name] = self._filled.get(name, 0) + records - omitted
            arrays |= {absent(name): column.absent} if omitted else {}
        _check_width(len(self._guesses))
        if rows:
            self._spool.add(pa.record_batch(arrays or {ORIGIN: pa.nulls(rows)}))
            types = {name: column.type for name, column in columns.items()}
            self._piece_types.append(self._piece_types[-1] if self._piece_types[-1:] == [types] else types)

    @cached_property
    def types(self) -> dict[str, ColumnType | None]:
        """For a later read's ``known``."""
        self._flush()
        if numbers := [guess for guess in self._guesses.values() if guess.needs_digits]:
            for piece in self._spool:
                for guess in numbers:
                    if guess.name in piece.schema.names:
                        guess.measure(piece[guess.name])
        return {name: None if guess.is_blank else guess.type for name, guess in self._guesses.items()}

    @cached_property
    def schema(self) -> Schema:
        """A blank column is text if it must be made, since that takes whatever comes later."""
        records, text = self.rows - self.broken, cells.guessed(Kind.TEXT)
        columns = tuple(
            Column(name, type_ or text, sparse=self._filled.get(name, 0) < records, blank=self._guesses[name].is_blank)
            for name, type_ in self.types.items()
        )
        return Schema(columns if self.rows or not all(column.blank for column in columns) else ())

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        columns = self.schema.columns
        for piece, types in zip(self._spool, self._piece_types, strict=True):
            # Rows that were narrow when they came may be wide now.
            for rows in _slices(piece.num_rows, piece.num_rows * len(columns) * 8):
                yield self._chunk(piece[rows], types)

    def _chunk(self, piece: pa.RecordBatch, types: Mapping[str, ColumnType | None]) -> pa.RecordBatch:
        given, nulls = dict(zip(piece.schema.names, piece.columns, strict=True)), pa.nulls(piece.num_rows)
        columns = self.schema.columns
        arrays = {c.name: _as_type(Cells(given.get(c.name, nulls), types.get(c.name)), c.type) for c in columns}
        for name in (column.name for column in columns if column.sparse):
            arrays[absent(name)] = given.get(absent(name), pa.repeat(name not in given, piece.num_rows))
        arrays |= {name: given.get(name, nulls).cast(pa.string()) for name in _NOTES if name in self._notes}
        return pa.record_batch(arrays)


def _as_type(found: Cells, type_: ColumnType) -> pa.Array:
    array = found.array
    if found.type is None or array.null_count == len(array):
        return pa.nulls(len(array), arrow_type(type_))
    if found.type == type_:
        return array
    if type_.kind is Kind.JSON:
        return cells.as_json(found)
    if found.type.kind is Kind.JSON:
        return each(array, lambda text: json.loads(text) if text[0] == '"' else text, pa.string())
    if type_.kind is Kind.DECIMAL:  # as written: a target that keeps it as text must not see 1.5 turn into 1.50
        return as_text(array)
    try:
        return convert(array, type_)
    except MISFIT:
        return as_text(array)


def _slices(rows: int, size: int) -> Iterator[slice]:
    """At least one, since even a piece without rows has columns."""
    step = max(1, rows * CHUNK_BYTES // max(size, 1))
    return (slice(start, start + step) for start in range(0, max(rows, 1), step))


def _check_width(columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise DataError(
            f"The records have over {MOST_COLUMNS:,} different fields. If their names are data, such as ids, "
            "nest them under one field."
        )
