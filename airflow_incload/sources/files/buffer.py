"""The rows of several files, parked on disk until the last value has had its say about the types."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.batch import BROKEN, FILE, ORIGIN, RAW, absent
from airflow_incload.core.errors import DataError, SchemaError
from airflow_incload.core.prefetch import prefetched
from airflow_incload.core.schema import BIGINT, MOMENTS, TEXT, Column, ColumnType, Kind, Schema
from airflow_incload.core.spool import Spool
from airflow_incload.core.values import MISFIT, arrow_type, as_text, convert, each, is_text
from airflow_incload.sources.cells import to_json
from airflow_incload.sources.files import moments
from airflow_incload.sources.files.content import Content
from airflow_incload.sources.files.formats import delimited, excel, json, parquet
from airflow_incload.sources.files.guess import ColumnGuess, Spelling, wider
from airflow_incload.sources.files.options import Options
from airflow_incload.sources.files.piece import Piece, Written, check_width
from airflow_incload.sources.files.state import Known

_FORMATS: dict[str, Callable[[Content], Iterator[Piece]]] = {
    "csv": delimited.read,
    "tsv": delimited.read,
    "jsonl": json.read_lines,
    "json": json.read_document,
    "parquet": parquet.read,
    "excel": excel.read,
}
_PARSED_HERE = (Kind.INTEGER, Kind.BOOLEAN, Kind.DATE)
"""Other kinds go on as text, so that a text column of the target gets ``1.5`` and not ``1.50``."""


@dataclass
class _Field:
    """A column, over all the files."""

    name: str
    known: ColumnType | None
    """From earlier loads or from the author. The target has a column for it, so it may grow but not change kind."""
    declared: bool
    gone: bool = False
    found: ColumnType | None = None
    listed: bool = False
    """Some file of this buffer has it."""
    rows: int = 0
    """How many records have it."""
    values: int = 0

    def admit(self, type_: ColumnType, file: str) -> None:
        if (before := self.found or self.known) is None:
            self.found = type_
        elif (before.kind is Kind.BINARY) != (type_.kind is Kind.BINARY):
            raise SchemaError(f"{file}: {self.name} is {type_}, but it is {before} in other files; nothing was loaded.")
        elif not self.declared:
            self.found = wider(before, type_) or (before if self.known else TEXT)


@dataclass
class _Parked:
    id: str
    chunks: int = 0
    spellings: dict[str, Spelling] = field(default_factory=dict)


class FileBuffer:
    def __init__(self, known: Sequence[Known], options: Options, texts: Collection[str]) -> None:
        """``texts`` names, in lower case, the columns that stay as written unless ``options`` give them a type."""
        self.options, self.texts = options, texts
        self._fields: dict[str, _Field] = {}
        for column in known:
            self._field(column.name, column.type).gone = column.gone
        self._spool = Spool()
        self._files: list[_Parked] = []
        self.rows = 0
        self._all_listed = True
        """Every file declares its columns, so one that none of them has is gone."""
        self.first_broken: str | None = None

    def _field(self, name: str, known: ColumnType | None = None) -> _Field:
        if name.lower() not in self._fields:
            declared = self.options.type_of(name) or (TEXT if name.lower() in self.texts else None)
            self._fields[name.lower()] = _Field(name, declared or known, declared is not None)
        return self._fields[name.lower()]

    def add(self, content: Content, id_: str) -> None:
        if not content.peek(1):
            return
        file, parked, guesses = content.file.name, _Parked(id_), dict[str, ColumnGuess]()
        pieces = _FORMATS[content.format](content)
        for piece in prefetched(pieces) if (content.file.size or 0) > 2**20 else pieces:
            for chunk in (self._good_rows(file, piece, guesses), self._bad_rows(file, piece)):
                if chunk:
                    self._spool.add(chunk)
                    parked.chunks += 1
        for name, guess in guesses.items():
            type_, spelling = guess.settle(guesses.values())
            if type_:
                self._field(name).admit(type_, file)
            if spelling:
                parked.spellings[name] = spelling
        self._files.append(parked)

    def _good_rows(self, file: str, piece: Piece, guesses: dict[str, ColumnGuess]) -> pa.RecordBatch:
        origins = pc.binary_replace_slice(piece.numbers.cast(pa.string()), 0, 0, f"{file} {piece.unit} ")
        arrays = {ORIGIN: origins}
        for given, array, form in self._columns(file, piece):
            column = self._field(given)
            if column.name in arrays or column.name.startswith("_incload_"):
                raise DataError(f"{file}: the name of the column {given} is taken. Rename it; nothing was loaded.")
            column.listed, column.rows = True, column.rows + len(array)
            if (omitted := (piece.omitted or {}).get(given)) is not None:
                arrays[absent(column.name)] = omitted
                column.rows -= omitted.true_count
            if self.options.null_values and is_text(array):
                array = pc.if_else(pc.is_in(array, pa.array(self.options.null_values)), None, array)
            if form is Written.STRINGS and column.known == ColumnType(Kind.JSON) and not column.declared:
                array = each(array, to_json, pa.string())
            if isinstance(form, ColumnType):
                column.admit(form, file)
            else:
                if column.name not in guesses:
                    guesses[column.name] = ColumnGuess(column.name, column.known, self.options)
                guesses[column.name].see(array, form, origins)
            arrays[column.name] = array
            column.values += len(array) - array.null_count
        check_width(file, len(self._fields))
        self.rows += len(origins)
        self._all_listed &= piece.omitted is None
        return pa.record_batch(arrays)

    def _columns(self, file: str, piece: Piece) -> Iterator[tuple[str, pa.Array, Written | ColumnType]]:
        for name, array in piece.columns.items():
            yield name, array, piece.forms[name]
        if self.options.file_column and piece.columns:
            yield self.options.file_column, pa.repeat(file, len(piece.numbers)), TEXT

    def _bad_rows(self, file: str, piece: Piece) -> pa.RecordBatch | None:
        if not piece.broken:
            return None
        numbers, reasons, raws = zip(*piece.broken, strict=True)
        origins = [f"{file} {piece.unit} {number}" for number in numbers]
        self.first_broken = self.first_broken or f"{origins[0]} {reasons[0]}"
        return pa.record_batch({ORIGIN: origins, BROKEN: list(reasons), RAW: list(raws)})

    def normalises(self, name: str) -> bool:
        return self._type(self._field(name)) != TEXT and any(name in file.spellings for file in self._files)

    def nulls(self, name: str) -> int:
        return self.rows - self._field(name).values

    @property
    def known(self) -> tuple[Known, ...]:
        """The columns, for the next run to know."""
        decides = self.rows and self._all_listed
        return tuple(
            Known(column.name, self._type(column), not column.listed and bool(decides or column.gone))
            for column in self._fields.values()
        )

    def _type(self, column: _Field) -> ColumnType | None:
        type_ = column.found or column.known
        if type_ is None or column.declared:
            return type_
        if type_.kind is Kind.TIMESTAMP and self.options.timezone:
            return replace(type_, kind=Kind.TIMESTAMPTZ)
        return BIGINT if BIGINT.holds(type_) else type_

    @property
    def schema(self) -> Schema:
        present = [known for known in self.known if not known.gone]
        typed = any(known.type for known in present)  # a table needs one column at least
        return Schema(
            tuple(
                Column(
                    known.name,
                    replace(known.type or TEXT, inferred=True),
                    sparse=self._field(known.name).rows < self.rows,
                    blank=typed and known.type is None,
                )
                for known in present
            )
        )

    def chunks(self, schema: Schema) -> Iterator[pa.RecordBatch]:
        parked = iter(self._spool)
        for file in self._files:
            for chunk in islice(parked, file.chunks):
                rows = self._finished(chunk, schema, file.spellings)
                yield rows.append_column(FILE, pa.repeat(file.id, len(rows)))

    def _finished(self, chunk: pa.RecordBatch, schema: Schema, spellings: dict[str, Spelling]) -> pa.RecordBatch:
        parked = dict(zip(chunk.schema.names, chunk.columns, strict=True))
        arrays, companions = {}, {}
        for column in schema.columns:
            if (array := parked.get(column.name)) is None:
                arrays[column.name] = pa.nulls(len(chunk), arrow_type(column.type))
            else:
                arrays[column.name] = self._typed(array, column.type, spellings.get(column.name))
            if column.sparse:
                name = absent(column.name)
                companions[name] = parked[name] if name in parked else pa.repeat(array is None, len(chunk))
        companions |= {name: parked[name] for name in (ORIGIN, BROKEN, RAW) if name in parked}
        return pa.record_batch(arrays | companions)

    def _typed(self, array: pa.Array, type_: ColumnType, spelling: Spelling | None) -> pa.Array:
        if spelling and type_.kind is not Kind.TEXT and is_text(array):
            array = spelling.plain(array)
        if self.options.timezone and type_.kind is Kind.TIMESTAMPTZ:
            array = moments.in_zone(as_text(array), self.options.timezone)
        elif type_.kind in MOMENTS and array.type != arrow_type(type_):
            array = as_text(array)  # a cast would take a time without a zone as UTC
        if is_text(array) and type_.kind not in _PARSED_HERE:
            return array
        try:
            return convert(array, type_)
        except MISFIT:
            text = as_text(array)
            return pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1") if type_.kind is Kind.INTEGER else text
