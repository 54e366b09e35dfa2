"""Saves and reverts cell edits. An edit is applied to the table at once, and recorded in the ledger."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from airflow_incload.core.cursor import now
from airflow_incload.core.edits import MOST_EDITS, Edit, SavedEdit
from airflow_incload.core.errors import ConfigError, DataError, RefusedError
from airflow_incload.core.modes import LOAD_NUMBER
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import Column, Schema
from airflow_incload.core.stored import in_utc
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.values import to_text
from airflow_incload.corrections.masks import Masks
from airflow_incload.corrections.typed_values import staged_as_typed
from airflow_incload.engines import statements
from airflow_incload.ledger.edits import forget_edits, saved_edits, write_edits
from airflow_incload.write.edits import Edits, Key, StagedCells, is_same
from airflow_incload.write.target_table import TargetTable
from airflow_incload.write.writer import next_load_number


def _shown(value: str | None) -> str:
    return "NULL" if value is None else f"{value!r:.2000}"


def is_editable(column: Column, keys_and_cursors: Sequence[str]) -> bool:
    return not (column.name in keys_and_cursors or column.generated or column.name.startswith("_incload"))


def row_key(target: TargetTable, schema: Schema, states: Iterable[StreamState]) -> Sequence[str]:
    """The columns that identify a row in an edit."""
    for state in states:
        if state.schema.keys:
            return state.schema.keys
    return target.keys or schema.key


class Editor:
    """Saves or reverts edits in one transaction. Create it under the table's lock."""

    def __init__(self, target: TargetTable, schema: Schema, mask_key: str | None = None) -> None:
        self.ledger = target.ledger
        self.db = target.ledger.db
        self.name = target.name.name
        self.states = list(self.ledger.states().values())
        self.masks = Masks(self.db.run, self.states, mask_key)
        if not (keys := row_key(target, schema, self.states)):
            raise ConfigError(f"{self.name} has no primary key to identify the edited row. Set keys on the target.")
        table = statements.table(target.name, schema.names)
        self.table = table
        self.edits = Edits(self.db, table, schema, keys, saved_edits(self.ledger))
        self.extra_values: dict[Any, Any] = {}
        """The other columns to set on every edited row."""
        if LOAD_NUMBER in table.c:
            self.extra_values[table.c[LOAD_NUMBER]] = next_load_number(self.db, table)
        loaded = {name.lower() for state in self.states for name in state.schema.columns}
        for name in self.db.catalog.self_updating(target.name):
            if name.lower() in loaded:  # setting it to itself keeps the source's value
                self.extra_values[table.c[name]] = table.c[name]

    def save(self, edits: Sequence[Edit]) -> list[SavedEdit]:
        streams = [state for state in self.states if not state.retired]
        for state in streams:
            if not state.mode_class.keeps_edits:
                raise RefusedError(
                    f"{self.name} is loaded with {state.mode.label}, which cannot keep edits; nothing was saved."
                )
        if len(edits) + sum(map(len, self.edits.saved.values())) > MOST_EDITS:
            raise RefusedError(f"{self.name} would have over {MOST_EDITS:,} edits. Fix the source instead.")
        cursors = [state.schema.cursor for state in streams if state.schema.cursor]
        plans = []
        for column, given in self._by_column(edits, cursors).items():
            if self.masks.mask_of(column.name):
                given = self._masked(column, given)
            typed = {key: to_text(edit.value) for key, edit in given.items()}
            cells = staged_as_typed(self.edits, column, typed, names_rows=len(edits) > 1)
            plans.append((cells, self._to_save(column, given, cells)))
        self.ledger.ensure()
        for cells, saved in plans:
            if saved:
                cells.set_in(self.table, self.extra_values)
                write_edits(self.ledger, saved)
        self.db.sql.commit()
        return [edit for _, saved in plans for edit in saved]

    def _masked(self, column: Column, given: dict[Key, Edit]) -> dict[Key, Edit]:
        cells = StagedCells(self.edits, replace(column, nullable=True), dict.fromkeys(given))
        stored = dict(cells.found_in(self.table))
        masked = {}
        for key, edit in given.items():
            before = self.edits.saved[column.name].get(key)
            source_value = before.source_value if before else None
            value = self.masks.typed(column.name, to_text(edit.value), stored.get(key), source_value)
            masked[key] = replace(edit, value=value)
        return masked

    def _to_save(self, column: Column, given: dict[Key, Edit], cells: StagedCells) -> list[SavedEdit]:
        matches = list(cells.found_in(self.table))
        stored = dict(matches)
        saved = []
        if len(stored) < len(matches):
            raise DataError(f"{self.name} has more than one row with an edited key; nothing was saved.")
        for (key, value), edit in zip(cells.as_stored(), given.values(), strict=True):
            if key not in stored:
                raise DataError(f"{self.name} has no row with {self.edits.show(key)}; nothing was saved.")
            before = self._current(column, key, edit)
            source = before.source_value if before else stored[key]
            if edit.source_value is not ...:
                self._check_unchanged(column, key, source, edit.source_value)
                if is_same(value, stored[key], column):  # saving it would freeze the cell in all later loads
                    continue
            saved.append(
                SavedEdit(
                    key={part.name: str(cell) for part, cell in zip(self.edits.keys, key, strict=True)},
                    column=column.name,
                    value=value,
                    original=source,
                    source_value=source,
                    by=edit.by,
                    at=in_utc(edit.at or now()),
                    revision=new_id(),
                )
            )
        return saved

    def _check_unchanged(self, column: Column, key: Key, source: str | None, seen: str | None) -> None:
        if not is_same(source, seen, column):
            raise RefusedError(
                f"A load has changed the source's {column.name} of {self.edits.show(key)} to {_shown(source)} in the "
                "meantime; nothing was saved."
            )

    def _current(self, column: Column, key: Key, edit: Edit) -> SavedEdit | None:
        before = self.edits.saved[column.name].get(key)
        revision = before.revision if before else ""
        if edit.seen is not None and edit.seen != revision:
            what = "reverted"
            if before:
                what = f"edited by {before.by or 'someone'} to {_shown(before.value)} at {before.at:%Y-%m-%d %H:%M:%SZ}"
            raise RefusedError(
                f"{column.name} of {self.edits.show(key)} was {what} in the meantime; nothing was saved."
            )
        return before

    def revert(self, edits: Sequence[Edit]) -> list[SavedEdit]:
        """Put the source's latest value back into these cells."""
        plans = []
        for column, given in self._by_column(edits, ()).items():
            saved = {}
            for key, edit in given.items():
                if (before := self._current(column, key, edit)) is None:
                    raise DataError(f"{column.name} of {self.edits.show(key)} is not edited; nothing was reverted.")
                saved[key] = before
            source_values = {key: edit.source_value for key, edit in saved.items()}
            plans.append((StagedCells(self.edits, column, source_values, were_stored=True), saved))
        for cells, saved in plans:
            cells.set_in(self.table, self.extra_values)
            forget_edits(self.ledger, saved.values())
        self.db.sql.commit()
        return [edit for _, saved in plans for edit in saved.values()]

    def _by_column(self, edits: Sequence[Edit], fixed: Sequence[str]) -> dict[Column, dict[Key, Edit]]:
        """Group the edits by column, and then by key as the table stores it.

        Of several edits of one cell, the last wins.
        """
        names = [key.name for key in self.edits.keys]
        typed_keys = []
        for edit in edits:
            texts = map(to_text, edit.key_values(names))
            typed_keys.append(tuple(map(self.masks.masked_if_clear, names, texts)))
        stored_keys = self.edits.stored_keys(typed_keys) if typed_keys else ()
        grouped: dict[Column, dict[Key, Edit]] = defaultdict(dict)
        for key, edit in zip(stored_keys, edits, strict=True):
            column = self.edits.schema.get(edit.column, f"{self.name}: the edited column")
            if not is_editable(column, (*names, *fixed)):
                raise RefusedError(
                    f"{self.name}.{column.name} cannot be edited, "
                    "since it is a key, a cursor, a generated column or an _incload column."
                )
            grouped[column][key] = edit
        return grouped
