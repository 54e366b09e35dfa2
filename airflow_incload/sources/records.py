"""Turns records, DataFrames and Arrow batches from any source into a schema and chunks.

The last record may bring a new field or a wider type, so the rows wait in a temporary file until all are read.
"""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import chain, groupby
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.batch import BROKEN, CHUNK_BYTES, FILE, ORIGIN, RAW, absent
from airflow_incload.core.children import Nested, as_lists, lists_column, owners_of
from airflow_incload.core.errors import ConfigError, DataError
from airflow_incload.core.run import log
from airflow_incload.core.schema import TEXT, Column, ColumnType, Kind, Schema
from airflow_incload.core.treatments import InnerField, Treatment
from airflow_incload.core.values import array_to_text, arrow_type, as_text
from airflow_incload.sources import cells
from airflow_incload.sources.cells import Cells, Written
from airflow_incload.sources.child_rows import ChildRows
from airflow_incload.sources.column_rules.checksums import visible_fingerprints
from airflow_incload.sources.column_rules.inner import InnerRules
from airflow_incload.sources.field_spool import FieldSpool, columns_of
from airflow_incload.sources.inference.guess import Guess
from airflow_incload.sources.inference.rules import Rules
from airflow_incload.sources.json_limits import TOO_DEEP, excess
from airflow_incload.sources.names import column_names
from airflow_incload.sources.nesting import field_named, lifted

NOTES = (ORIGIN, BROKEN, RAW, FILE)
CHILDREN = Column("_incload_children", TEXT)
"""In ``as_written``, a checksum of each row's children."""
_OWN_PREFIX = "_incload_"
_CELL_BYTES = 32
_ITEM_BYTES = 256
_MOST_CELLS = 200_000


@dataclass(frozen=True)
class Broken:
    """Input that could not be parsed as a record."""

    reason: str
    raw: str


class Records:
    """Add all the rows first. Then read ``schema``, and iterate over the chunks as often as needed."""

    def __init__(self, rules: Rules | None = None) -> None:
        self.rules = rules or Rules()
        self.lists = self.rules.nesting.lists
        """The fields whose items go to child tables. Pass a record through ``lifted`` before it is flattened."""
        self._outermost = [ChildRows(field, (), self.rules, Records) for field in self.lists]
        self._children = [child for outermost in self._outermost for child in outermost.family]
        self._list_names = {field.name for field in self.lists}
        self.known = {name: type_ for name, type_ in self.rules.known.items() if name not in self._list_names}
        self._inner = InnerRules(self.rules.columns, self.rules.nesting.mask_key)
        self.rows = 0
        self.broken = 0
        self.first_broken: str | None = None
        self._spool = FieldSpool()
        self._file = 0
        self._file_ids: dict[int, str] = {}
        self._constants: dict[str, str] = {}
        self._defaults: Mapping[str, str | None] = {}
        self._pending: list[tuple[dict[str, Any] | Broken, str | None]] = []
        self._pending_names: set[str] = set()
        self._pending_bytes = 0

    @property
    def names_so_far(self) -> list[str]:
        """The fields of the rows that were added."""
        return [*self._pending_names, *(name for name, field in self._spool.fields.items() if field.rows)]

    def begin_file(self, id_: str, constants: dict[str, str], defaults: Mapping[str, str | None] | None = None) -> None:
        """Start a new file. Its number and date formats are inferred separately, and each row gets ``constants``.

        Rows that lack a column of ``defaults`` get its text there, which is read as a CSV field would be.
        """
        self.flush()
        self._file += 1
        self._file_ids[self._file] = id_
        self._constants = constants
        self._defaults = defaults or {}
        for child in self._children:
            child.table.begin_file(id_, {})

    def add(self, item: object, origin: str | None = None) -> None:
        """Add a dict, a ``Broken`` record, a DataFrame, an Arrow batch or table, or a list of those."""
        if isinstance(item, Mapping):
            try:
                self._add_copy({str(name): value for name, value in item.items()}, origin)
            except cells.TooDeepError:
                self.add(Broken(TOO_DEEP, ""), origin)
        elif isinstance(item, Broken):
            self._buffer(replace(item, raw=item.raw.encode(errors="backslashreplace").decode()), origin, len(item.raw))
        elif isinstance(item, pd.DataFrame):
            for frame in cells.split_frame(item):
                self.add_columns(cells.of_frame(frame))
        elif isinstance(item, pa.RecordBatch | pa.Table):
            names = item.schema.names
            cells.check_names(names)
            batches = item.to_batches() if isinstance(item, pa.Table) else [item]
            for batch in cells.in_chunks(item.schema, batches):
                self.add_columns({name: cells.of_array(batch[name], inferred=False) for name in names})
        elif isinstance(item, list):
            for part in item:
                self.add(part, origin)
        else:
            raise DataError(f"Expected a dict, a DataFrame or an Arrow batch, but got {type(item).__name__}.")

    def _add_copy(self, given: dict[str, Any], origin: str | None) -> None:
        texts_in_lists: list[str] = []
        record = {}
        for name, value in lifted(given, self.lists).items():
            record[name] = cells.copied(value, texts_in_lists) if name in self._list_names else cells.plain(value)
        texts = "".join([*texts_in_lists, *record, *(value for value in record.values() if isinstance(value, str))])
        size = len(texts) + sum(len(value) for value in record.values() if isinstance(value, bytes))
        self.add_parsed(record, origin, size, may_be_malformed=not texts.isascii())

    def add_parsed(self, record: dict[str, Any], origin: str | None, size: int, *, may_be_malformed: bool) -> None:
        """Add a record of about ``size`` bytes. It is not copied, so the caller must not change it afterwards."""
        try:
            if may_be_malformed:
                texts = [value for value in map(cells.plain, record.values()) if isinstance(value, str)]
                "".join([*record, *texts]).encode()
        except UnicodeEncodeError:
            return self.add(Broken("has half of a surrogate pair", cells.to_json(record)), origin)
        self._pending_names.update(record)
        for name in self._list_names:
            size += _ITEM_BYTES * len(record.get(name, ()))
        return self._buffer(record, origin, size + _CELL_BYTES * len(record))

    def _buffer(self, record: dict[str, Any] | Broken, origin: str | None, size: int) -> None:
        self.rows += 1
        if isinstance(record, Broken):
            self.broken += 1
            origin = origin or f"row {self.rows:,}"
            self.first_broken = self.first_broken or f"{origin} {record.reason}"
        self._pending.append((record, origin))
        self._pending_bytes += size + _CELL_BYTES
        if self._pending_bytes >= CHUNK_BYTES or len(self._pending) * len(self._pending_names) >= _MOST_CELLS:
            self.flush()

    def flush(self) -> None:
        pending = self._pending
        self._pending = []
        self._pending_bytes = 0
        self._pending_names = set()
        broken = [(record, origin) for record, origin in pending if isinstance(record, Broken)]
        if broken:
            self._write_broken(broken)
        records = [record for record, _ in pending if not isinstance(record, Broken)]
        if not records:
            return
        origins = pa.array([origin for record, origin in pending if not isinstance(record, Broken)], pa.string())
        lengths = self._take_children(records, origins)
        self._write(columns_of(records), {ORIGIN: origins, **lengths})

    def _write_broken(self, broken: Sequence[tuple[Broken, str | None]]) -> None:
        notes = {
            ORIGIN: pa.array([origin for _, origin in broken]),
            BROKEN: pa.array([record.reason for record, _ in broken]),
            RAW: pa.array([record.raw for record, _ in broken]),
        }
        self._write({}, notes)

    def _take_children(self, records: Sequence[dict[str, Any]], origins: pa.Array) -> dict[str, pa.Array]:
        """Move the records' lists to the child tables. Returns how many rows of each child table each record has."""
        lengths = {}
        for child in self._outermost:
            lists = [record.pop(child.field.name, None) for record in records]
            is_omitted = np.array([items is None for items in lists], bool)
            for path, owners in child.add(lists, np.arange(len(lists)), {ORIGIN: origins}):
                lengths[lists_column(path)] = pa.array(np.bincount(owners, minlength=len(lists)), mask=is_omitted)
        return lengths

    def add_items(self, items: Sequence[dict[str, Any]], notes: Mapping[str, pa.Array]) -> None:
        """Add the items of some lists, each with its row of ``notes``."""
        width = len(set(chain.from_iterable(items)))
        step = _MOST_CELLS // (width + 1) + 1
        for start in range(0, len(items), step):
            part = slice(start, start + step)
            self.rows += self._write(columns_of(items[part]), {name: array[part] for name, array in notes.items()})

    def add_columns(self, columns: Mapping[str, Cells], notes: Mapping[str, pa.Array] | None = None) -> None:
        """Add up to one chunk of rows. If ``notes`` has the column ``BROKEN``, all of these rows are broken."""
        self.flush()
        notes = notes or {}
        lengths: dict[str, pa.Array] = {}
        if self.lists and columns:
            columns, lengths = self._without_lists(columns, notes.get(ORIGIN))
        rows = self._write(columns, {**notes, **lengths})
        self.rows += rows
        if BROKEN in notes:
            self.broken += rows

    def _without_lists(
        self, columns: Mapping[str, Cells], origins: pa.Array | None
    ) -> tuple[dict[str, Cells], dict[str, pa.Array]]:
        """Take the children out of a table's JSON columns. Returns the other columns, and each row's child counts."""
        heads = set()
        for field in self.lists:
            for wanted in (field.name, field.name.partition(".")[0]):
                if (head := field_named(wanted, columns)) is not None:
                    heads.add(head)
        if not heads:
            return dict(columns), {}
        values = {name: list(map(_parsed, array_to_text(columns[name].array).to_pylist())) for name in heads}
        rows = zip(*values.values(), strict=True)
        records = [lifted(dict(zip(values, row, strict=True)), self.lists) for row in rows]
        lengths = self._take_children(records, origins or pa.nulls(len(records), pa.string()))
        return {name: column for name, column in columns.items() if name not in heads} | columns_of(records), lengths

    def _write(self, columns: Mapping[str, Cells], notes: Mapping[str, pa.Array]) -> int:
        """Write the rows to the spool, with their file's defaults and constants. Returns the row count."""
        rows = max(map(len, [*notes.values(), *(column.array for column in columns.values())]), default=0)
        if columns:
            for name, text in self._defaults.items():
                if name.lower() not in map(str.lower, columns):
                    repeated = pa.repeat(pa.scalar(text, pa.string()), rows)
                    columns = {**columns, name: Cells(repeated, cells.guessed(Kind.TEXT), written=Written.FIELD)}
            for name, value in self._constants.items():
                if name.lower() in map(str.lower, columns):
                    raise DataError(f"{value} already has a column {name}. Set file_column to another name.")
                columns = {**columns, name: Cells(pa.repeat(value, rows), cells.guessed(Kind.TEXT))}
        self._spool.add(columns, notes, rows, self._file, self._as_kept)
        return rows

    def _as_kept(self, name: str, type_: ColumnType, array: pa.Array) -> pa.Array | None:
        """A field's values of one type, as they are to be spooled. None if they are all NULL."""
        array = self._apply_null_values(array)
        return self._with_inner_rules(name, type_, array) if array.null_count < len(array) else None

    def _place(self, name: str) -> str:
        """A field's path from the top of the record."""
        return f"{self.rules.within}.{name}" if self.rules.within else name

    def _with_inner_rules(self, name: str, type_: ColumnType, array: pa.Array) -> pa.Array:
        rules = self.rules.columns
        place = self._place(name)
        if not rules.hidden:
            return array
        may_be_declared = type_.kind is Kind.TEXT and (rules.types or rules.default_type)
        declared = rules.treatments([place])[place].type if may_be_declared else None
        return self._inner.applied(place, array) if (declared or type_).kind is Kind.JSON else array

    def _apply_null_values(self, array: pa.Array) -> pa.Array:
        words = self.rules.conventions.null_values if self.rules.conventions else ()
        if not words or array.type != "string":
            return array
        return pc.if_else(pc.is_in(array, pa.array(words)), None, array)

    @cached_property
    def fields(self) -> dict[str, list[str]]:
        """Each column, with the spellings that the records have for it."""
        self.flush()
        rules = self.rules
        columns = {name: list[str]() for name in self.known}
        names = {name: name for name in self._spool.fields}
        if rules.existing is not None:
            filled = {name for name, field in self._spool.fields.items() if field.values}
            names = column_names(names, self._spool.case_clashes, filled, self.known, rules.existing)
        for spelling, name in names.items():
            columns.setdefault(name, []).append(spelling)
            if name != spelling and self._is_hidden(spelling) and not self._is_hidden(name):
                raise ConfigError(
                    f"The field {self._place(spelling)} must be hidden, but its column is named {name}, which no rule "
                    f"covers. Mask or exclude {self._place(name)}; nothing was loaded."
                )
        return columns

    def _is_hidden(self, name: str) -> bool:
        rules = self.rules.columns
        place = self._place(name)
        return bool(rules.hides(place) or (place != rules.cursor and rules.rule_of_namesake(place)))

    @cached_property
    def treatments(self) -> dict[str, Treatment]:
        """What the column rules do to each column."""
        if self.rules.within:
            return self.rules.columns.treatments_within(self.rules.within, self.fields)
        return self.rules.columns.treatments(self.fields)

    @cached_property
    def nested(self) -> Nested:
        self.flush()
        for child in self._outermost:
            self._check_found(child)
        tables = [self, *(cast("Records", child.table) for child in self._children)]
        hidden = [field for table in tables for field in table._hidden_fields()]
        return Nested(tuple(child.description for child in self._children), tuple(hidden))

    def _check_found(self, child: ChildRows) -> None:
        """Refuse what looks like a typing mistake, which would leave the real list in the parent's table."""
        is_known = any(table.path == child.path and table.fields for table in self.rules.nesting.earlier)
        if child.was_seen or is_known or self.rows == self.broken:
            return
        nested = {}
        for name, field in self._spool.fields.items():
            if any(type_.kind is Kind.JSON for type_, _ in field.sorts):
                nested[name.lower()] = name
        if close := difflib.get_close_matches(child.path.lower(), nested, 1, cutoff=0.8):
            raise ConfigError(
                f"child_tables has {child.path}, which no record has. Did you mean {nested[close[0]]}? "
                "Nothing was loaded."
            )
        log.warning("child_tables has %s, which no record has had yet.", child.path)

    def _hidden_fields(self) -> Iterator[InnerField]:
        for path, (place, rule) in self._inner.found.items():
            yield InnerField(path, self.column_of(place.removeprefix(self._place(""))), rule, self.rules.within)

    def column_of(self, spelling: str) -> str:
        column = next((name for name, spellings in self.fields.items() if spelling in spellings), None)
        return column or self.rules.columns.source_name(spelling, self.fields)

    def count_values(self, column: str) -> int:
        """How many records have a value in this column."""
        return sum(self._spool.fields[spelling].values for spelling in self.fields[column])

    @cached_property
    def guesses(self) -> dict[str, Guess]:
        guesses = {}
        treatments = self.treatments
        rules = replace(self.rules, cursor=self.rules.cursor and self.column_of(self.rules.cursor))
        for name, spellings in self.fields.items():
            fields = [self._spool.fields[spelling] for spelling in spellings]
            sorts = {sort for field in fields for sort in field.sorts}
            hint = next((field.hint for field in fields if field.hint), None)
            guesses[name] = Guess(name, sorts, hint, rules, treatments[name])
        with ThreadPoolExecutor(2, "incload-infer") as pool:
            for file, chunks in groupby(self._spool, lambda pair: pair[0]):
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
            sparse = sum(self._spool.fields[spelling].rows for spelling in self.fields[name]) < self.rows - self.broken
            stand_in = self.guesses[name].hint or cells.guessed(Kind.TEXT)
            columns.append(Column(name, type_ or stand_in, sparse=sparse, blank=type_ is None))
        if not self.rows and all(column.blank for column in columns):
            return Schema(())
        return Schema(tuple(columns))

    def _parts(self, column: str, arrays: Mapping[str, pa.Array]) -> list[Cells]:
        return self._spool.parts(self.fields[column], arrays)

    def as_written(self) -> Iterator[tuple[str, pa.RecordBatch]]:
        """Each chunk with its file's id. A chunk has ``ORIGIN`` and each field as text, before any type is inferred."""
        self.flush()
        fingerprints = {lists_column(child.path): child.fingerprints() for child in self._children}
        for file, arrays in self._spool:
            texts = {ORIGIN: arrays[ORIGIN], **self._spool.texts(arrays)}
            sums = np.zeros(len(arrays[ORIGIN]), "u8")
            for weight, name in enumerate(fingerprints, 1):
                if name in arrays:
                    owners = owners_of(arrays[name])
                    np.add.at(sums, owners, fingerprints[name].take(len(owners))[0].to_numpy() * np.uint64(weight))
                    sums[np.array(arrays[name].is_valid())] += np.uint64(weight)  # an empty list is not an omitted one
            if sums.any():
                texts[CHILDREN.name] = pa.array(sums, mask=sums == 0).cast(pa.string())
            yield self._file_ids[file], pa.record_batch(texts)

    def fingerprints(self, also: Sequence[Column]) -> Iterator[np.ndarray]:
        """For each chunk, fingerprints of the text that the column rules show, and of the notes in ``also``."""
        treatments: dict[str, Treatment] = {}
        for name, spellings in self.fields.items():
            treatments |= dict.fromkeys(spellings, self.treatments[name])
        for _, arrays in self._spool:
            texts = self._spool.texts(arrays)
            columns = {Column(name, TEXT): treatments[name] for name in texts}
            columns |= {column: Treatment(column.name) for column in also}
            notes = {column.name: arrays[column.name] for column in also}
            yield visible_fingerprints(pa.record_batch(texts | notes), columns)

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        return self.with_children(self.schema.columns)

    def with_children(self, columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
        """The chunks for a load, in which each row has its children."""
        items = {lists_column(child.path): child.items() for child in self._children}
        for chunk in self.chunks(columns):
            for place, name in enumerate(chunk.schema.names):
                if name in items:
                    lengths = chunk[name]
                    lists = as_lists(items[name].take(pc.sum(lengths).as_py() or 0), lengths)
                    chunk = chunk.set_column(place, name, lists)
            yield chunk

    def chunks(self, columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
        # Sparse records become wider once they have every column, so a spooled chunk may have to be split.
        step = max(1, CHUNK_BYTES // (8 * len(columns) + 1))
        for file, arrays in self._spool:
            rows = len(next(iter(arrays.values())))
            for start in range(0, rows, step):
                part = {key: array[start : start + step] for key, array in arrays.items()} if rows > step else arrays
                yield self._chunk(columns, part, file, min(step, rows - start))

    def _chunk(self, columns: Collection[Column], arrays: dict[str, pa.Array], file: int, rows: int) -> pa.RecordBatch:
        chunk = {}
        for column in columns:
            guess = self.guesses[column.name]
            parts = [guess.typed(part, file, column.type) for part in self._parts(column.name, arrays)]
            if len({part.type for part in parts}) > 1:
                parts = list(map(as_text, parts))
            chunk[column.name] = reduce(pc.coalesce, parts) if parts else pa.nulls(rows, arrow_type(column.type))
        for column in columns:
            if column.sparse:
                chunk[absent(column.name)] = self._spool.omitted(self.fields[column.name], arrays, rows)
        chunk |= {name: array for name, array in arrays.items() if name.startswith(_OWN_PREFIX)}
        if file in self._file_ids:
            chunk[FILE] = pa.repeat(self._file_ids[file], rows)
        return pa.record_batch(chunk or {ORIGIN: pa.nulls(rows, pa.string())})


def _parsed(text: str | None) -> Any:
    """Parse a cell as JSON if it begins like a list or an object. Other text is returned unchanged."""
    if text is None or not text.lstrip().startswith(("[", "{")):
        return text
    try:
        problem = excess(text)
        if problem is None:
            return cells.from_json(text)
    except ValueError:
        problem = "is not valid JSON"
    raise DataError(f"A cell in a child_tables column {problem}. Correct it in the source; nothing was loaded.")
