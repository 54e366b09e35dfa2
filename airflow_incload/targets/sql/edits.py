"""Cell edits: saved in the ledger, applied to the table at once, and laid over the rows of later loads."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from airflow_incload.core.batch import ORIGIN, absent
from airflow_incload.core.cursor import now
from airflow_incload.core.edits import MOST_EDITS, Edit, SavedEdit
from airflow_incload.core.errors import DataError, RefusedError
from airflow_incload.core.layout import Layout
from airflow_incload.core.rejects import Rejects
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import Column, Kind, Schema
from airflow_incload.core.stored import in_utc
from airflow_incload.core.values import cells_to_text, chunk_of, from_text, to_text
from airflow_incload.core.watermark import digest
from airflow_incload.engines.statements import Expr, Query, Table
from airflow_incload.targets.sql.compare import Comparer
from airflow_incload.targets.sql.ledger import Ledger
from airflow_incload.targets.sql.ledger_tables import EDITS
from airflow_incload.targets.sql.stager import ROW, Stager

KEEP_EDITS = ("upsert", "append_new", "append_higher", "replace")
"""The other modes tell a row by its content, which an edit changes."""

Key = tuple[str | None, ...]
Cells = dict[Key, str | None]
"""The values of one column, by key, in their text form."""


def saved_edit(row: Mapping[str, Any]) -> SavedEdit:
    values = (row["edited_value"], row["original_value"], row["source_value"])
    return SavedEdit(
        json.loads(row["row_key"]), row["column_name"], *values, row["edited_by"], row["edited_at"], row["revision"]
    )


def saved_edits(ledger: Ledger) -> list[SavedEdit]:
    return list(map(saved_edit, ledger.select(EDITS, newest="edited_at", target_table=ledger.target_table)))


def is_editable(column: Column, keys_and_cursors: Sequence[str]) -> bool:
    return not (column.name in keys_and_cursors or column.generated or column.name.startswith("_incload"))


class Edits:
    """Of one table, under its lock."""

    def __init__(self, ledger: Ledger, table: Table, schema: Schema, keys: Sequence[str]) -> None:
        self.ledger, self.db, self.table, self.schema = ledger, ledger.db, table, schema
        self.keys = [replace(schema.get(name, f"{table.name}: the key"), nullable=False) for name in keys]
        self.saved: dict[str, dict[Key, SavedEdit]] = defaultdict(dict)
        for edit in saved_edits(ledger):
            if list(edit.key) != list(keys):
                raise RefusedError(
                    f"{table.name} has edits by the key {', '.join(edit.key)}, not {', '.join(keys)}. "
                    "Revert them first."
                )
            self.saved[edit.column][tuple(edit.key.values())] = edit
        self._unwritten: list[SavedEdit] = []
        self._staged: dict[str, StagedCells] = {}

    def save(self, edits: Sequence[Edit], fixed: Sequence[str], also: dict[Any, Any]) -> list[SavedEdit]:
        """``fixed`` names more columns that cannot be edited. ``also`` is set on every edited row."""
        if len(edits) + sum(map(len, self.saved.values())) > MOST_EDITS:
            raise RefusedError(f"{self.table.name} would have over {MOST_EDITS:,} edits. Fix the source instead.")
        plans = [self._plan(column, given) for column, given in self._by_column(edits, fixed).items()]
        self.ledger.ensure()
        for cells, saved in plans:
            cells.set_in(self.table, also)
            self._unwritten += saved
        return self.write()

    def _plan(self, column: Column, given: dict[Key, Edit]) -> tuple[StagedCells, list[SavedEdit]]:
        cells = StagedCells(self, column, {key: to_text(edit.value) for key, edit in given.items()})
        found = list(cells.found_in(self.table))
        stored, saved = dict(found), []
        if len(stored) < len(found):
            raise DataError(f"{self.table.name} has more than one row with an edited key; nothing was saved.")
        for (key, value), edit in zip(cells.as_stored(), given.values(), strict=True):
            if key not in stored:
                raise DataError(f"{self.table.name} has no row with {self.show(key)}; nothing was saved.")
            before = self._current(column, key, edit)
            source = before.source_value if before else stored[key]
            names = dict(zip((each.name for each in self.keys), map(str, key), strict=True))
            saved.append(
                SavedEdit(names, column.name, value, source, source, edit.by, in_utc(edit.at or now()), new_id())
            )
        return cells, saved

    def _current(self, column: Column, key: Key, edit: Edit) -> SavedEdit | None:
        before = self.saved[column.name].get(key)
        if edit.seen is not None and edit.seen != (before.revision if before else ""):
            what = (
                f"was edited by {before.by or 'someone'} at {before.at:%Y-%m-%d %H:%M:%SZ}"
                if before
                else "was reverted"
            )
            raise RefusedError(f"{column.name} of {self.show(key)} {what} in the meantime; nothing was saved.")
        return before

    def revert(self, edits: Sequence[Edit], also: dict[Any, Any]) -> list[SavedEdit]:
        """Put the source's latest value back into the cells that these name."""
        plans = []
        for column, given in self._by_column(edits, ()).items():
            named = StagedCells(self, replace(column, nullable=True), dict.fromkeys(given))
            found = {}
            for (key, _), edit in zip(named.as_stored(), given.values(), strict=True):
                if (before := self._current(column, key, edit)) is None:
                    raise DataError(f"{column.name} of {self.show(key)} is not edited; nothing was reverted.")
                found[key] = before
            plans.append((StagedCells(self, column, {key: edit.source_value for key, edit in found.items()}), found))
        for cells, found in plans:
            cells.set_in(self.table, also)
            self._forget(found.values())
        return [edit for _, found in plans for edit in found.values()]

    def lay_over(self, rows: Table, *newer: Expr) -> None:
        """Put edited values into staged rows, and note what the source has there in those that are ``newer``."""
        for name, saved in self.saved.items():
            if name not in rows.c or not saved:
                continue
            column = self.schema.get(name, "")
            cells = StagedCells(self, column, {key: edit.value for key, edit in saved.items()})
            self._staged[name] = cells
            given = [rows.c[absent(name)] == 0] if absent(name) in rows.c else []
            found = cells.found_in(rows, *newer, *given)
            news = {
                key: value for key, value in found if key in saved and not _same(value, saved[key].source_value, column)
            }
            self._unwritten += [replace(saved[key], source_value=value) for key, value in news.items()]
            cells.set_in(rows, {rows.c[absent(name)]: 0} if given else {})

    def forget_orphans(self) -> None:
        """Those whose rows were deleted for good."""
        orphans = []
        for name, saved in self.saved.items():
            if name not in self._staged and (column := self.schema.find(name)):
                self._staged[name] = StagedCells(self, replace(column, nullable=True), dict.fromkeys(saved))
            there = dict(self._staged[name].found_in(self.table)) if name in self._staged else saved
            orphans += [edit for key, edit in saved.items() if key not in there]
        self._forget(orphans)

    def discard(self) -> None:
        self.ledger.delete(EDITS, target_table=self.ledger.target_table)

    @property
    def has_news(self) -> bool:
        return bool(self._unwritten)

    def write(self) -> list[SavedEdit]:
        written, self._unwritten = self._unwritten, []
        self._forget(edit for edit in written if tuple(edit.key.values()) in self.saved[edit.column])
        for edit in written:
            self.ledger.insert(
                EDITS,
                edit_id=self._id(edit),
                target_table=self.ledger.target_table,
                revision=edit.revision,
                row_key=json.dumps(edit.key),
                column_name=edit.column,
                edited_value=edit.value,
                original_value=edit.original,
                source_value=edit.source_value,
                edited_by=edit.by,
                edited_at=edit.at,
            )
        return written

    def _forget(self, edits: Iterable[SavedEdit]) -> None:
        for edit in edits:
            self.ledger.delete(EDITS, edit_id=self._id(edit))

    def _id(self, edit: SavedEdit) -> str:
        return digest(self.ledger.target_table, edit.key, edit.column, length=32)

    def show(self, key: Key) -> str:
        return ", ".join(f"{column.name} = {value}" for column, value in zip(self.keys, key, strict=True))

    def _by_column(self, edits: Iterable[Edit], fixed: Sequence[str]) -> dict[Column, dict[Key, Edit]]:
        """The last edit of each cell."""
        names = [key.name for key in self.keys]
        grouped: dict[Column, dict[Key, Edit]] = defaultdict(dict)
        for edit in edits:
            column = self.schema.get(edit.column, f"{self.table.name}: the edited column")
            if not is_editable(column, (*names, *fixed)):
                raise RefusedError(f"{self.table.name}.{column.name} cannot be edited, since loads go by it.")
            grouped[column][tuple(map(to_text, edit.key_values(names)))] = edit
        return grouped


def _same(one: str | None, other: str | None, column: Column) -> bool:
    """A decimal gains zeros when its column is widened."""
    numbers = column.type.kind is Kind.DECIMAL and one and other
    return one == other or bool(numbers and Decimal(one or 0) == Decimal(other or 0))


class StagedCells:
    """Values of one column in a scratch table, checked as a load's are."""

    def __init__(self, edits: Edits, column: Column, cells: Cells) -> None:
        self.db, self.column, self.columns = edits.db, column, [*edits.keys, column]
        rows = [(*key, value) for key, value in cells.items()]
        arrays = [from_text([row[n] for row in rows], each.type) for n, each in enumerate(self.columns)]
        origins = pa.array([edits.show(key) for key in cells], pa.string())
        chunk = chunk_of(self.columns, arrays).append_column(ORIGIN, origins)
        pairs = [(replace(each, type=replace(each.type, engine="")), each) for each in self.columns]
        layout = Layout([key.name for key in edits.keys], pairs=pairs)
        self.table = Stager(self.db, layout, Rejects(edits.table.name, None)).stage([chunk], numbered=True).table
        self.db.catalog.add_index(self.table, layout.keys)
        self._compare = Comparer(self.db, layout, edits.table, edits.schema, None)

    def _read(self, query: Query) -> Iterator[tuple[Key, str | None]]:
        for chunk in self.db.bulk.read(query, self.columns):
            for *key, value in zip(*(array.to_pylist() for array in cells_to_text(chunk).columns), strict=True):
                yield tuple(key), value

    def as_stored(self) -> list[tuple[Key, str | None]]:
        """In their order, spelt as the database gives them back."""
        return list(self._read(sa.select(*self._compare.values(self.table)).order_by(self.table.c[ROW])))

    def found_in(self, rows: Table, *conditions: Expr) -> Iterator[tuple[Key, str | None]]:
        """What those rows have in the same cells."""
        matches = self._compare.same_key(rows, self.table)
        return self._read(sa.select(*self._compare.values(rows)).where(matches, *conditions))

    def set_in(self, rows: Table, also: dict[Any, Any]) -> None:
        values = {rows.c[self.column.name]: self.table.c[self.column.name], **also}
        self.db.sql.execute(sa.update(rows).where(self._compare.same_key(rows, self.table)).values(values))
