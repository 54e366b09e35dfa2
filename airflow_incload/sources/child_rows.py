"""Collects the items of a list field as rows of a child table, and later returns them record by record."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from airflow_incload.core.children import INDEX, ChildTable
from airflow_incload.core.schema import Column, ColumnType, Kind, Schema
from airflow_incload.core.values import arrow_type, as_text
from airflow_incload.sources.flatten import Flattener
from airflow_incload.sources.inference.rules import Rules
from airflow_incload.sources.nesting import ListField, lifted, table_name_of

VALUE = "value"
"""The column for an item that is not an object."""
_INDEX_TYPE = ColumnType(Kind.INTEGER, 32)


class ItemRecords(Protocol):
    """The part of ``Records`` that holds the items."""

    rules: Rules

    @property
    def schema(self) -> Schema: ...

    def begin_file(self, id_: str, constants: dict[str, str]) -> None: ...

    def add_items(self, items: Sequence[dict[str, Any]], notes: Mapping[str, pa.Array]) -> None: ...

    def chunks(self, columns: Sequence[Column]) -> Iterator[pa.RecordBatch]: ...

    def fingerprints(self, also: Sequence[Column]) -> Iterator[np.ndarray]: ...


class ChildRows:
    """The items of one list in the records.

    :param around: The lists that this one is inside, the outermost first.
    """

    def __init__(
        self, field: ListField, around: Sequence[ListField], rules: Rules, new_table: Callable[[Rules], ItemRecords]
    ) -> None:
        self.field = field
        self.path = field.path
        index_names = [*(outer.index_column for outer in around), INDEX]
        self.indexes = [Column(name, _INDEX_TYPE) for name in index_names]
        self.was_seen = False
        self.table = new_table(_rules_for(field.path, rules))
        self._inside = [ChildRows(inner, [*around, field], rules, new_table) for inner in field.inside]
        flatten = rules.nesting.flatten
        self._flatten = Flattener(flatten) if flatten else None

    @property
    def family(self) -> list[ChildRows]:
        """This list, and those inside it at any depth."""
        return [self, *chain.from_iterable(inner.family for inner in self._inside)]

    def add(
        self, lists: Sequence[list[Any] | None], owners: np.ndarray, notes: Mapping[str, pa.Array]
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Add the items. For each list in ``family``, yields its path and the record that each new row belongs to.

        :param owners: For each list, the number of the record that it is in.
        :param notes: For each list, its ``ORIGIN`` and its place in the lists around it.
        """
        self.was_seen = self.was_seen or any(items is not None for items in lists)
        lengths = np.array([len(items) if items else 0 for items in lists], "i8")
        sources = np.repeat(np.arange(len(lists)), lengths)  # for each item, the number of its list
        starts = np.cumsum(lengths) - lengths
        places = pa.array(np.arange(len(sources)) - starts[sources], pa.int32())
        notes = {name: array.take(sources) for name, array in notes.items()}
        items = list(chain.from_iterable(filter(None, lists)))
        if set(map(type, items)) - {dict}:
            items = list(map(_as_object, items))
        if self._inside:
            items = [lifted(item, self.field.inside) for item in items]
        for inner in self._inside:
            inner_lists = [item.pop(inner.field.name, None) for item in items]
            yield from inner.add(inner_lists, owners[sources], {**notes, self.field.index_column: places})
        if self._flatten:
            items = self._flatten.all(items)
        self.table.add_items(items, {**notes, INDEX: places})
        yield self.path, owners[sources]

    @property
    def _columns(self) -> list[Column]:
        """An item replaces the stored one whole, so a field that it omits is NULL."""
        return [replace(column, sparse=False) for column in self.table.schema.columns]

    @property
    def description(self) -> ChildTable:
        schema = Schema((*self.indexes, *self._columns), tuple(column.name for column in self.indexes))
        return ChildTable(self.path, table_name_of(self.path), schema)

    def items(self) -> Portions:
        schema = self.description.schema
        chunks = (chunk.select(schema.names) for chunk in self.table.chunks(self._columns))
        return Portions(chunks, pa.schema({column.name: arrow_type(column.type) for column in schema.columns}))

    def fingerprints(self) -> Portions:
        """A fingerprint of each item's position in its list and of its values, as far as the column rules show them."""
        chunks = (pa.record_batch({"fingerprint": values}) for values in self.table.fingerprints(self.indexes))
        return Portions(chunks, pa.schema({"fingerprint": pa.uint64()}))


def _as_object(item: Any) -> dict[str, Any]:
    if isinstance(item, dict):
        return item
    return {} if item is None else {VALUE: item}


def _rules_for(path: str, parent: Rules) -> Rules:
    """The rules for a child table. It keeps the columns of earlier loads, so that an item which lacks one clears it."""
    known: dict[str, ColumnType | None] = {}
    for earlier in parent.nesting.earlier:
        if earlier.path != path:
            continue
        for name in earlier.fields:
            source_name = earlier.rules.source_names.get(name, name) if earlier.rules else name
            is_masked = earlier.rules and earlier.rules.of(source_name).hides
            column = earlier.schema.get(name, "The column")
            known[source_name] = None if is_masked or column.blank else column.type
    nesting = replace(parent.nesting, child_tables=())
    return Rules(
        known=known, existing=(), columns=parent.columns, conventions=parent.conventions, nesting=nesting, within=path
    )


class Portions:
    """Hands out the rows of some chunks, as many at a time as are asked for."""

    def __init__(self, chunks: Iterable[pa.RecordBatch], schema: pa.Schema) -> None:
        self._chunks = iter(chunks)
        self._rest = pa.RecordBatch.from_pylist([], schema)

    def take(self, count: int) -> pa.RecordBatch:
        pieces = []
        while count > len(self._rest):
            count -= len(self._rest)
            pieces.append(self._rest)
            self._rest = next(self._chunks)
        last = self._rest[:count]
        self._rest = self._rest[count:]
        pieces = [piece for piece in pieces if len(piece)]
        return _joined([*pieces, last]) if pieces else last


def _joined(pieces: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """Concatenate the pieces. A column that is text in any of them becomes text."""
    arrays = {}
    for name in pieces[0].schema.names:
        parts = [piece[name] for piece in pieces]
        is_mixed = len({part.type for part in parts}) > 1
        arrays[name] = pa.concat_arrays(list(map(as_text, parts)) if is_mixed else parts)
    return pa.record_batch(arrays)
