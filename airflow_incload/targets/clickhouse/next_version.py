"""The statements that make a table's next version beside it, from a change."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path

from airflow_incload.core.errors import SchemaError
from airflow_incload.core.schema import Column
from airflow_incload.targets.clickhouse import types
from airflow_incload.targets.clickhouse.client import UPLOAD, Upload
from airflow_incload.targets.clickhouse.inspection import Details
from airflow_incload.targets.clickhouse.sql import QUOTED, SQL
from airflow_incload.targets.warehouse.filters import EVERYTHING, NOTHING, with_columns
from airflow_incload.targets.warehouse.requests import ADD, OPERATION, REMOVE, Alteration, TableChange

Step = tuple[str, Upload | None]


@dataclass(frozen=True)
class NextVersion:
    """The next version starts as a clone that shares the table's files, so a small change writes little."""

    change: TableChange
    table: str
    next: str
    removed_keys: str
    """``table``, ``next`` and ``removed_keys`` are quoted names that include the database."""

    @property
    def details(self) -> Details:
        details: Details = self.change.table.details
        return details

    def steps(self) -> Iterator[Step]:
        self._refuse_nested_arrays()
        for sql in self._create_statements():
            yield sql, None
        yield from self._deletes()
        change = self.change
        if not change.added:
            return
        sent = ", ".join(f"c{place}" for place in range(len(change.columns)))
        settings = " SETTINGS insert_null_as_default = 1" if change.table.defaulted else ""
        rows = f"SELECT {sent} FROM {UPLOAD} WHERE {OPERATION} = {ADD}"
        insert = f"INSERT INTO {self.next} ({self._names()}){settings} {rows}"
        for file in change.files:
            yield insert, self._upload(file)

    def has_too_many_rows(self) -> str:
        """A SQL condition that detects duplicated rows.

        An older clickhouse-connect, or a proxy, repeats an INSERT whose response was lost.
        """
        change = self.change
        expected = f"{change.added:d}"
        if change.dropped != EVERYTHING and not change.creates_table:
            expected += f" + (SELECT count() FROM {self.table})"
            if is_deleted := self._is_deleted(self._under_old_name):
                expected += f" - (SELECT count() FROM {self.table} WHERE {is_deleted})"
        return f"(SELECT count() FROM {self.next}) > {expected}"

    def _under_old_name(self, column: Column) -> Column:
        old_names = {new.name: old.name for old, new in self.change.alterations if old}
        return replace(column, name=old_names.get(column.name, column.name))

    def _refuse_nested_arrays(self) -> None:
        """ClickHouse takes the arrays ``a.b`` and ``a.c`` for one Nested column, and pads a new one to their length."""
        change = self.change
        stored = {column.name for column in change.table.columns}
        dotted = [column.name for column in change.columns if column.type.element and "." in column.name]
        for name, other in permutations(dotted, 2):
            if name not in stored and name.partition(".")[0] == other.partition(".")[0]:
                raise SchemaError(
                    f"{change.table.name}: ClickHouse needs the arrays {name} and {other} to be equally long in every "
                    "row, since their names are the same up to the dot. Rename or leave out one; nothing was loaded."
                )

    def _upload(self, file: Path) -> Upload:
        return Upload.of(file, self.change.columns, f"{OPERATION} Int32")

    def _names(self) -> str:
        return ", ".join(SQL.quote(column.name) for column in self.change.columns)

    def _create_statements(self) -> Iterator[str]:
        change = self.change
        if change.creates_table:
            yield f"CREATE TABLE {self.next} ({', '.join(map(SQL.definition, change.columns))}) {self._engine()}"
        elif any(old and old.name in self.details.key_columns for old, _ in change.alterations):
            yield from self._rebuild_statements()
        else:
            copying = "AS" if change.dropped == EVERYTHING else "CLONE AS"
            yield f"CREATE TABLE {self.next} {copying} {self.table}"
            for alteration in change.alterations:
                yield from self._alter_statements(alteration)

    def _engine(self) -> str:
        arrangement = self.change.arrangement
        clauses = "ENGINE = MergeTree"
        if arrangement.partition_by:
            clauses += f" PARTITION BY {_as_key(list(map(SQL.partition, arrangement.partition_by)))}"
        order = _as_key(list(map(SQL.quote, arrangement.cluster_by)))
        return f"{clauses} ORDER BY {order} SETTINGS allow_nullable_key = 1"

    def _alter_statements(self, alteration: Alteration) -> Iterator[str]:
        old, new = alteration
        alter = f"ALTER TABLE {self.next}"
        if old is None:
            yield f"{alter} ADD COLUMN {SQL.definition(new)}"
            return
        if old.name != new.name:
            yield f"{alter} RENAME COLUMN {SQL.quote(old.name)} TO {SQL.quote(new.name)}"
        if (old.type, old.nullable) != (new.type, new.nullable):
            yield f"{alter} MODIFY COLUMN {self._definition(old, new)}"

    def _definition(self, old: Column, new: Column) -> str:
        """The column's definition, with as much of the old one as still holds."""
        declared, comment = self.details.declarations[old.name]
        if (old.type, old.nullable) != (new.type, new.nullable):
            declared = types.declared(new.type, new.nullable)
        if types.holds_bytes(old.type) != types.holds_bytes(new.type):
            comment = types.BYTES_COMMENT if types.holds_bytes(new.type) else ""
        return f"{SQL.quote(new.name)} {declared} COMMENT {SQL.text(comment)}"

    def _rebuild_statements(self) -> Iterator[str]:
        """ALTER TABLE cannot change a column that the table is sorted by, so the rows are copied."""
        change = self.change
        if self.details.has_extras:
            raise SchemaError(
                f"{change.table.name} must change a column that it is sorted or partitioned by, and a copy would lose "
                "its indexes, defaults, codecs or TTL. Make the table again with the source's columns; nothing was "
                "loaded."
            )
        origins: dict[str, Column | None] = {column.name: column for column in change.table.columns}
        origins |= {new.name: old for old, new in change.alterations}
        kept = {}
        definitions = []
        for column in change.columns:
            if origin := origins[column.name]:
                kept[column] = origin
                definitions.append(self._definition(origin, column))
            else:
                definitions.append(SQL.definition(column))
        engine = self._with_new_names(self.details.definition, {old.name: new.name for new, old in kept.items()})
        comment = SQL.text(self.details.comment)
        yield f"CREATE TABLE {self.next} ({', '.join(definitions)}) ENGINE = {engine} COMMENT {comment}"
        if change.dropped != EVERYTHING:
            names = ", ".join(SQL.quote(column.name) for column in kept)
            values = ", ".join(SQL.quote(origin.name) for origin in kept.values())
            yield f"INSERT INTO {self.next} ({names}) SELECT {values} FROM {self.table}"

    def _with_new_names(self, definition: str, names: dict[str, str]) -> str:
        """ClickHouse writes a name bare or in backticks. A word before a parenthesis is a function."""
        renamed = {}
        for old, new in names.items():
            if old != new:
                renamed[old] = SQL.quote(new)
                renamed[SQL.quote(old)] = SQL.quote(new)
        keys, settings, rest = definition.partition(" SETTINGS ")
        keys = re.sub(rf"{QUOTED}|\w+\b(?!\()", lambda word: renamed.get(word[0], word[0]), keys)
        return keys + settings + rest

    def _deletes(self) -> Iterator[Step]:
        """A DELETE runs in the background, where it can read only a real table, and not an upload."""
        change = self.change
        if change.dropped == EVERYTHING:
            return
        if change.removed:
            keys = f"SELECT {', '.join(self._sent_match())} FROM {UPLOAD} WHERE {OPERATION} = {REMOVE}"
            first, *others = change.files
            yield f"CREATE TABLE {self.removed_keys} ENGINE = Log AS {keys}", self._upload(first)
            for file in others:
                yield f"INSERT INTO {self.removed_keys} {keys}", self._upload(file)
        if is_deleted := self._is_deleted(lambda column: column):
            yield f"DELETE FROM {self.next} WHERE {is_deleted}", None

    def _sent_match(self) -> list[str]:
        places = {column.name: place for place, column in enumerate(self.change.columns)}
        return [f"c{places[column.name]}" for column in self.change.match]

    def _is_deleted(self, named: Callable[[Column], Column]) -> str:
        """A SQL condition that selects the rows to delete, or an empty string if there are none."""
        change = self.change
        conditions = []
        if change.dropped != NOTHING:
            conditions.append(SQL.condition(with_columns(change.dropped, named)))
        if change.removed:
            is_in_range = SQL.condition(with_columns(change.match_range, named))
            is_removed = SQL.is_among(list(map(named, change.match)), self._sent_match(), self.removed_keys)
            conditions.append(f"({is_in_range} AND {is_removed})")
        return " OR ".join(conditions)


def _as_key(values: list[str]) -> str:
    return values[0] if len(values) == 1 else f"tuple({', '.join(values)})"
