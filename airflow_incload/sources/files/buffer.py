"""Collects the rows of several files, because the column types depend on all of their values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pandas.util import hash_array

from airflow_incload.core.batch import BROKEN
from airflow_incload.core.ports import TargetFacts
from airflow_incload.core.schema import TEXT, Column, ColumnType, Kind, Schema
from airflow_incload.core.values import arrow_type, as_text
from airflow_incload.sources.column_rules.checksums import storable_types
from airflow_incload.sources.files.content import Content
from airflow_incload.sources.files.formats import delimited, excel, json, parquet
from airflow_incload.sources.files.options import Options
from airflow_incload.sources.files.state import KnownColumn
from airflow_incload.sources.flatten import Flattener
from airflow_incload.sources.inference.rules import Rules
from airflow_incload.sources.nesting import Nesting
from airflow_incload.sources.records import Records

_TABULAR_PARSERS: dict[str, Callable[[Content, Records], None]] = {
    "csv": delimited.read,
    "tsv": delimited.read,
    "parquet": parquet.read,
    "excel": excel.read,
}
_HASHABLE_KINDS = (Kind.INTEGER, Kind.TEXT, Kind.DATE, Kind.BOOLEAN)
_MOST_KEYS = 4_000_000
"""Uniqueness is checked only up to this many rows. Each row takes eight bytes of memory."""


class FileBuffer:
    def __init__(
        self, known: Sequence[KnownColumn], options: Options, target_facts: TargetFacts, cursor: str | None
    ) -> None:
        types = {column.name: column.type for column in known}
        rules = Rules(known=types, existing=target_facts.columns, texts=target_facts.text_columns, cursor=cursor)
        rules = replace(rules, loaded_before={*types, *target_facts.loaded})
        nesting = Nesting(
            child_tables=options.child_tables,
            flatten=options.flatten,
            earlier=target_facts.children,
            mask_key=options.mask_key,
        )
        self.options = options
        self.records = Records(replace(rules, conventions=options, columns=options.columns, nesting=nesting))
        self._gone = {column.name for column in known if column.gone}
        self._flatten = Flattener(options.flatten, types) if options.flatten else None
        self._all_declare_columns = True
        """Whether every file declares its columns, which JSON does not.

        Only then does a missing column count as gone.
        """

    def add(self, content: Content, id_: str) -> None:
        if not content.peek(1):
            return
        column = self.options.file_column
        self.records.begin_file(id_, {column: content.file.name} if column else {}, content.file.folder_columns)
        if content.format in _TABULAR_PARSERS:
            _TABULAR_PARSERS[content.format](content, self.records)
        else:
            self._all_declare_columns = False
            json.read(content, self.records, self._flatten)

    @property
    def known(self) -> tuple[KnownColumn, ...]:
        """The columns to remember for the next run."""
        return self._known(storable_types(self.records.types, self.options.columns))

    def _known(self, types: Mapping[str, ColumnType | None]) -> tuple[KnownColumn, ...]:
        records = self.records
        shows_gone_columns = records.rows > records.broken and self._all_declare_columns
        known = []
        for name, type_ in types.items():
            stored_type = replace(type_, inferred=False) if type_ else None
            is_gone = not records.fields[name] and (shows_gone_columns or name in self._gone)
            known.append(KnownColumn(name, stored_type, is_gone))
        return tuple(known)

    @property
    def schema(self) -> Schema:
        present = [known for known in self._known(self.records.types) if not known.gone]
        any_has_type = any(known.type for known in present)
        sparse = {column.name for column in self.records.schema.columns if column.sparse}
        columns = []
        for known in present:
            type_ = replace(known.type or TEXT, inferred=True)
            is_blank = any_has_type and not known.type  # a table needs one column at least
            columns.append(Column(known.name, type_, blank=is_blank, sparse=known.name in sparse))
        return Schema(tuple(columns))

    def with_key(self, schema: Schema, keys: Sequence[str]) -> Schema:
        """The schema, with ``keys`` as its key if no two rows share one. A first load then needs no dedupe."""
        columns = [column for column in map(schema.find, keys) if column and column.type.kind in _HASHABLE_KINDS]
        if not keys or len(columns) < len(keys) or self.records.rows > _MOST_KEYS:
            return schema
        hashes = np.zeros(self.records.rows, "u8")
        count = 0
        for chunk in self.records.chunks(columns):
            if BROKEN in chunk.schema.names:
                continue
            chunk_hashes = hashes[count : count + len(chunk)]
            count += len(chunk)
            for column in columns:
                array = chunk[column.name]
                if array.null_count or array.type != arrow_type(column.type):
                    return schema
                array = array if pa.types.is_integer(array.type) else as_text(array)
                column_hashes = hash_array(array.to_numpy(zero_copy_only=False), categorize=False)
                chunk_hashes[:] = chunk_hashes * 1_000_003 + column_hashes
        hashes = hashes[:count]
        hashes.sort()
        has_repeats = (hashes[1:] == hashes[:-1]).any()
        if has_repeats:
            return schema
        return replace(schema, key=tuple(column.name for column in columns))
