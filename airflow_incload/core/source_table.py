"""A SQL source's table as its catalog describes it, and what has changed between two such descriptions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from airflow_incload.core.schema import ColumnType


@dataclass(frozen=True)
class SourceColumn:
    name: str
    type: ColumnType | None = None
    """None if the stream does not read the column."""
    id: str = ""
    """The server's id for it, which survives a rename. It means something only within one table."""
    version: str = ""
    """Changes when the column is altered.

    It is recorded for key columns, and for all columns if ``SourceTable.storage`` would not show a rewrite.
    """
    former_names: tuple[str, ...] = ()
    """The column's earlier names, the latest first."""
    kept_name: str = ""
    """The column's name in a target that does not follow renames."""


@dataclass(frozen=True)
class SourceTable:
    """A source's table, which the ledger records with each load. A query has one too, without any ids."""

    columns: tuple[SourceColumn, ...]
    key: tuple[str, ...] = ()
    database: str = ""
    id: str = ""
    """The server's id for it, which survives a rename. It means something only within ``database``."""
    storage: str = ""
    """Changes when the table is rewritten."""
    dropped: tuple[SourceColumn, ...] = ()
    """The columns that the stream no longer reads, with the types that they had. The target table keeps them."""

    @cached_property
    def by_name(self) -> dict[str, SourceColumn]:
        return {column.name: column for column in self.columns}

    def is_same_table(self, other: SourceTable) -> bool:
        """Whether the ids of their columns can be compared. A dump and restore renumbers tables and columns."""
        return bool(self.id) and (self.database, self.id) == (other.database, other.id)

    def gone_names(self, column: SourceColumn) -> list[str]:
        """The column's former names that no column has now.

        If a name still exists, it is matched by name and not by id.
        """
        return [name for name in column.former_names if name not in self.by_name]

    @property
    def lost_names(self) -> list[str]:
        """The names that columns had before they were dropped or renamed."""
        renamed = [name for column in self.columns for name in self.gone_names(column)]
        return [*(column.name for column in self.dropped if column.name not in self.by_name), *renamed]

    def unmatchable_keys(self, earlier: SourceTable) -> list[str]:
        """The key columns whose stored values may not match the source's.

        They may be the old key under another name, or a cast may have formatted them differently than the source's
        migration did.
        """
        changes = changes_between(earlier, self)
        converted = {change.column for change in changes if change.event is ChangeKind.CONVERTED}
        return [*self._possibly_renamed_keys(earlier), *(name for name in self.key if name in converted)]

    def _possibly_renamed_keys(self, earlier: SourceTable) -> list[str]:
        """If a column of the old key is gone, the new key columns whose names were those of non-key columns."""
        if all(name in self.by_name for name in earlier.key):
            return []
        return [name for name in self.key if name in earlier.by_name and name not in earlier.key]

    def keeping_names(self, stored_as: Mapping[str, str]) -> SourceTable:
        """Ask that these columns keep their names in the target, should the source rename them."""
        columns = (replace(column, kept_name=stored_as.get(column.name, column.kept_name)) for column in self.columns)
        return replace(self, columns=tuple(columns))

    def after(self, earlier: SourceTable | None) -> SourceTable:
        """This description, plus the former names and dropped columns that follow from the earlier one."""
        if earlier is None:
            return self
        by_id = {column.id: column for column in earlier.columns} if self.is_same_table(earlier) else {}
        columns = []
        for column in self.columns:
            was = by_id.get(column.id) if by_id else earlier.by_name.get(column.name)
            columns.append(self._column_after(column, was) if was else column)
        # If the target table already has a column's new name, the column is not renamed there, and the old one stays.
        taken = {column.name for column in (*earlier.dropped, *earlier.columns) if column.type}
        renamed = {name for column in columns if column.name not in taken for name in self.gone_names(column)}
        staying = [column for column in earlier.columns if column.type and column.name not in renamed]
        dropped = {column.name: SourceColumn(column.name, column.type) for column in (*earlier.dropped, *staying)}
        return replace(self, columns=tuple(columns), dropped=tuple(dropped.values()))

    def reading(self, types: Mapping[str, ColumnType], key: tuple[str, ...]) -> SourceTable:
        """Complete the result of ``after`` with the columns that the stream reads."""
        columns = tuple(replace(column, type=types.get(column.name)) for column in self.columns)
        dropped = tuple(column for column in self.dropped if column.name not in types)
        return replace(self, columns=columns, key=key, dropped=dropped)

    def _column_after(self, column: SourceColumn, was: SourceColumn) -> SourceColumn:
        names = dict.fromkeys([was.name, *was.former_names])
        column = replace(column, former_names=tuple(name for name in names if name != column.name))
        if self.gone_names(column) and was.kept_name not in self.by_name:
            return replace(column, kept_name=was.kept_name)
        return column


class ChangeKind(Enum):
    ADDED = auto()
    INCLUDED = auto()
    """The column was there before, but was not read."""
    RENAMED = auto()
    DROPPED = auto()
    REPLACED = auto()
    """Another column has taken the name."""
    WIDENED = auto()
    NARROWED = auto()
    CONVERTED = auto()
    """Neither type holds all the values of the other."""
    REKEYED = auto()
    REWRITTEN = auto()
    SWAPPED = auto()
    """Another table has taken the name."""


@dataclass(frozen=True)
class SchemaChange:
    event: ChangeKind
    text: str
    column: str = ""

    def __str__(self) -> str:
        return self.text

    @property
    def may_change_values(self) -> bool:
        """Whether ``USING`` or the like may have given ``column`` other values."""
        return self.event in (ChangeKind.WIDENED, ChangeKind.NARROWED, ChangeKind.CONVERTED, ChangeKind.REWRITTEN)


def changes_between(old: SourceTable, new: SourceTable) -> list[SchemaChange]:
    """What the source's migrations have changed. ``new`` must come from ``after`` and ``reading``."""
    changes = []
    if (old.database, old.id) != (new.database, new.id):
        changes.append(SchemaChange(ChangeKind.SWAPPED, "another table has taken the source's place"))
    elif old.storage != new.storage:
        changes.append(SchemaChange(ChangeKind.REWRITTEN, "the source was rewritten"))
    renamed = {}
    for column in new.columns:
        if column.type is None:
            continue
        was = _predecessor(old, new, column)
        if was is None:
            changes.append(SchemaChange(ChangeKind.ADDED, f"the source has a new column {column.name}", column.name))
            continue
        if was.type is None:
            text = f"the column {column.name} is copied from now on"
            changes.append(SchemaChange(ChangeKind.INCLUDED, text, column.name))
            for dropped in old.dropped:
                if dropped.name == column.name:
                    changes += _type_changes(dropped, column)
            continue
        renamed[was.name] = column.name
        changes += _changes_of(was, column, old, new)
    for dropped in new.dropped:
        name = dropped.name
        if name in old.by_name and name not in new.by_name:
            changes.append(SchemaChange(ChangeKind.DROPPED, f"{name} is gone from the source", name))
    if new.key and set(new.key) != {renamed.get(name, name) for name in old.key}:
        changes.append(SchemaChange(ChangeKind.REKEYED, f"the source's key is now {', '.join(new.key)}"))
    return changes


def _predecessor(old: SourceTable, new: SourceTable, column: SourceColumn) -> SourceColumn | None:
    """The earlier column whose values the target table has under this column's name, or will have after a rename."""
    namesakes = (dropped for dropped in old.dropped if dropped.name == column.name)
    renamed = (old.by_name[name] for name in new.gone_names(column) if name in old.by_name)
    return old.by_name.get(column.name) or next(namesakes, None) or next(renamed, None)


def _changes_of(was: SourceColumn, column: SourceColumn, old: SourceTable, new: SourceTable) -> Iterator[SchemaChange]:
    name = column.name
    if was.name != name:
        yield SchemaChange(ChangeKind.RENAMED, f"{was.name} was renamed to {name} in the source", name)
    if was.name not in old.by_name or (new.is_same_table(old) and was.id != column.id):
        yield SchemaChange(ChangeKind.REPLACED, f"another column has taken the name {name} in the source", name)
    elif new.is_same_table(old) and was.version != column.version and _may_be_rewritten(old, new):
        yield SchemaChange(ChangeKind.REWRITTEN, f"{name} may have been rewritten in the source", name)
    yield from _type_changes(was, column)


def _may_be_rewritten(old: SourceTable, new: SourceTable) -> bool:
    return old.storage != new.storage or not new.storage


def _type_changes(was: SourceColumn, column: SourceColumn) -> Iterator[SchemaChange]:
    name = column.name
    before = was.type
    now = column.type
    if not (before and now) or before.inferred or now.inferred:
        return
    if (before.native, before.labels) != (now.native, now.labels):
        yield SchemaChange(_type_change(before, now), f"{name} changed from {before} to {now} in the source", name)


def _type_change(before: ColumnType, now: ColumnType) -> ChangeKind:
    if now.holds(before):
        return ChangeKind.WIDENED
    return ChangeKind.NARROWED if before.holds(now) else ChangeKind.CONVERTED
