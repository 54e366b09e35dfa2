"""Pairs a batch's columns with a table's, and works out which changes the table needs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

from airflow_incload.core.errors import SchemaError
from airflow_incload.core.load_options import OnSchemaChange
from airflow_incload.core.schema import TEXT, Column, ColumnType, Kind, Schema

StoreType = Callable[[ColumnType, int], ColumnType]
"""The type that an engine stores a type in, given how many columns share its index (0 for none)."""


@dataclass
class Layout:
    keys: list[str] = field(default_factory=list)
    """The target's names for the keys. ``cursor`` is the target's name too."""
    cursor: str | None = None
    pairs: list[tuple[Column, Column]] = field(default_factory=list)
    """Each source column, and the target column as it will be."""
    added: list[Column] = field(default_factory=list)
    widened: list[Column] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    """The schema changes in words, for the log."""
    blocked: dict[str, str] = field(default_factory=dict)
    """For each source column that could not be widened, the reason and the statements that would widen it."""
    uncommitted_renames: str = ""
    """The statements for the renames that are rolled back if this load fails.

    They must run before the statements in ``blocked``, which use the new names.
    """
    previous: Mapping[str, ColumnType] = field(default_factory=dict)
    """The source's types at the last load."""
    generated: list[str] = field(default_factory=list)
    """The source's columns that are generated in the target, and so are not written."""
    has_unique_keys: bool = False
    """Whether the source and the table both enforce that the keys are unique."""

    @property
    def columns(self) -> list[Column]:
        return [target for _, target in self.pairs]

    @property
    def schema(self) -> Schema:
        return Schema(tuple(self.columns))

    @property
    def names(self) -> list[str]:
        return [target.name for _, target in self.pairs]

    @property
    def text_keys(self) -> list[str]:
        return [name for name in self.keys if self.column(name).type.kind is Kind.TEXT]

    @property
    def loose_text_keys(self) -> list[str]:
        """The text keys in which source and target ignore the same differences, such as case or trailing spaces."""
        both = (target.name for source, target in self.pairs if self._are_equally_loose(source.type, target.type))
        return [name for name in both if name in self.keys]

    def _are_equally_loose(self, source: ColumnType, target: ColumnType) -> bool:
        if source.folds_case and target.folds_case:
            return True
        if source.native == target.native == "bpchar":  # PostgreSQL keeps its trailing spaces, and ignores them
            return True
        is_exact = not source.collation or source.collation.endswith(("_nopad_bin", "_0900_bin"))
        return self.has_unique_keys and source.collation == target.collation and not is_exact

    def column(self, name: str) -> Column:
        return next(column for column in self.columns if column.name == name)

    def only(self, names: Sequence[str]) -> Layout:
        """The layout with only the named target columns."""
        pairs = {target.name: (source, target) for source, target in self.pairs}
        keys = [name for name in self.keys if name in names]
        cursor = self.cursor if self.cursor in names else None
        return Layout(keys, cursor, [pairs[name] for name in names], has_unique_keys=self.has_unique_keys)

    @property
    def stored_as(self) -> dict[str, str]:
        """The target's name for each source column."""
        return {source.name: target.name for source, target in self.pairs}

    def source_names(self, names: Sequence[str]) -> list[str]:
        by_target = {target.name: source.name for source, target in self.pairs}
        return [by_target[name] for name in names]


def choose_keys(table: str, declared: Sequence[str], source: Schema, existing: Schema | None) -> list[str]:
    """Choose the declared keys, else the target's primary key, else the source's. Returns the source's names.

    If the target's primary key only adds columns to the source's, as partitioning demands, the source's key is used.
    """
    if not declared and existing and existing.key and all(map(source.find, existing.key)):
        declared = [source.get(name, "").name for name in existing.key]
        if source.unique_on(declared) and len(source.key) < len(declared):
            declared = ()
    return [source.get(name, f"{table}: the key").name for name in declared or source.key]


def plan_layout(
    table: str,
    source: Schema,
    existing: Schema | None,
    *,
    keys: Sequence[str],
    keys_required: bool,
    cursor: str | None,
    previous: Mapping[str, ColumnType],
    store: StoreType,
    on_change: OnSchemaChange,
) -> Layout:
    """Pair the columns, and list the changes that the table needs.

    :param previous: The source's types at the last load. A target column is altered only if its source type has
        changed.
    """
    layout = Layout(previous=previous)
    if keys_required and not keys:
        raise SchemaError(
            f"{table}: neither the target nor the source has a primary key to match rows on. "
            "Set keys on the target (primaryKeys in a pipeline file); nothing was loaded."
        )
    for column in source.columns:
        is_key = column.name in keys
        index_width = 0
        if is_key:
            index_width = len(keys)
        elif column.name == cursor and not keys_required:
            index_width = 1
        wanted = _wanted_type(column.type, index_width, store)
        target = existing.find(column.name) if existing else None
        before = _previous_type(column, previous)
        if target is None and column.blank and not is_key and column.name != cursor:
            continue
        if target is None:
            target = Column(column.name, wanted.without_limit)
            if existing:
                layout.added.append(target)
                layout.changes.append(f"new column {column.name} ({target.type})")
        elif target.generated and not is_key:
            layout.generated.append(target.name)
            continue
        elif target.type.inferred:  # a column declared without a type accepts any value
            target = replace(target, type=replace(wanted, native=target.type.native))
        elif _must_widen(table, column, before, wanted, target.type):
            layout.changes.append(f"{column.name} widened from {target.type} to {wanted.without_limit}")
            target = replace(target, type=wanted.without_limit)
            layout.widened.append(target)
        elif before != column.type and not (column.type.inferred or before.inferred):
            layout.changes.append(f"{column.name} changed from {before} to {column.type} in the source")
        if is_key and keys_required:
            target = replace(target, nullable=False)
        layout.pairs.append((column, target))
    names = layout.stored_as
    layout.keys = [names[key] for key in keys]
    layout.cursor = names.get(cursor or "")
    layout.has_unique_keys = bool(existing and existing.unique_on(layout.keys) and source.unique_on(keys))
    layout.changes += [f"{name} is gone from the source" for name in previous if not source.find(name)]
    if layout.changes and on_change == "fail":
        refuse_changes(table, layout.changes)
    return layout


def _wanted_type(type_: ColumnType, index_width: int, store: StoreType) -> ColumnType:
    """The type to store a source's type in. Money becomes a decimal if the engine would store it as text."""
    wanted = store(type_, index_width)
    if type_.amount and wanted.kind is Kind.TEXT:
        return store(type_.amount, index_width)
    return wanted


def _previous_type(column: Column, previous: Mapping[str, ColumnType]) -> ColumnType:
    before = previous.get(column.name, column.type)
    if (column.type.amount or column.type.folds_case) and before.same_as(column.type):
        return column.type  # format 1 did not record money types or case folding
    return before


def refuse_changes(table: str, changes: Sequence[str]) -> NoReturn:
    raise SchemaError(
        f"{table}: the schema changed ({'; '.join(changes)}) and on_schema_change is 'fail'. "
        "Run once with 'evolve' to accept it; nothing was loaded."
    )


def _must_widen(table: str, column: Column, before: ColumnType, wanted: ColumnType, has: ColumnType) -> bool:
    now = column.type
    if has.holds(wanted) or column.blank:
        return False
    if has.holds(TEXT) and now.kind is before.kind and (now.element or now.kind is Kind.DECIMAL):
        return False  # the column keeps them as text, whatever their size
    if now.inferred:
        return before != now and has.kind is not Kind.TEXT and wanted.holds(has)
    if before == now or before.inferred or before.holds(now):
        if has.accepts(now):
            return False
    elif now.holds(before) and wanted.holds(has):
        return True
    elif has.holds(now) or (has.kind is not before.kind and has.accepts(now)):  # the table's owner chose that type
        return False
    was = "" if before == now else f" (it was {before})"
    raise SchemaError(
        f"{table}.{column.name}: the source is {now}{was} but the target is {has}. "
        f"Change the target's column to {wanted}, or keep its type with types or a cast in query; nothing was loaded."
    )
