"""Finds the columns that a SQL source has renamed, and renames them in the ledger's records."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from airflow_incload.core.batch import Header
from airflow_incload.core.naming import snake_case
from airflow_incload.core.schema import Schema
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.treatments import Treatment, Treatments
from airflow_incload.ledger.ledger import TableState

T = TypeVar("T")
_NO_RULES = Treatments()


@dataclass(frozen=True)
class Rename:
    old: str
    new: str
    old_stored: str
    """The table's name for the column. It equals ``new_stored`` if the column keeps its name there."""
    new_stored: str
    treatment: Treatment
    """What the column rules did to the stored values, with the column's name after the rename."""

    def __str__(self) -> str:
        return f"{self.old_stored} renamed to {self.new_stored}"


def renames_since(state: StreamState, header: Header, existing: Schema | None) -> list[Rename]:
    """The renames that the state does not record yet.

    The table may have them already, since MySQL keeps the DDL of a load that fails.
    """
    table = header.source_table
    rules = header.reading.rules or _NO_RULES
    if table is None or existing is None:
        return []
    renames = []
    for column in table.columns:
        old = next((name for name in table.gone_names(column) if _was_loaded(state, name)), None)
        if old is None or column.name in rules.held or _was_loaded(state, column.name):
            continue
        before = (state.rules or _NO_RULES).of(old)
        now = rules.of(column.name)
        old_stored = state.stored_name(old)
        new_stored = stored_name(header, column.name)
        is_newly_masked = not (before.mask or now.masks_like(before))
        is_excluded = now.name is None
        if old_stored.lower() == new_stored.lower() or is_newly_masked or is_excluded:
            renames.append(Rename(old, column.name, old_stored, old_stored, before))
        elif now.masks_like(before) and _can_take_name(header.schema, existing, old_stored, new_stored):
            renames.append(Rename(old, column.name, old_stored, new_stored, replace(before, name=now.name)))
    return renames


def stored_name(header: Header, column: str) -> str:
    """The batch's name for a column of the source. Empty if the column rules leave it out."""
    name = (header.reading.rules or _NO_RULES).of(column).name
    return next((new for new, old in header.reading.renamed.items() if old == name), name or "")


def _was_loaded(state: StreamState, column: str) -> bool:
    """Whether the table has this source column's values.

    A masked column counts even while it is held under a new name, since the table keeps its values meanwhile.
    """
    rules = state.rules or _NO_RULES
    if column not in rules.columns and column in rules.source_names:  # that is another column's name in the table
        return False
    return bool(rules.of(column).mask) or state.stored_name(column) in state.schema.columns


def _can_take_name(batch: Schema, existing: Schema, old: str, new: str) -> bool:
    has_one_of_them = bool(existing.find(old)) != bool(existing.find(new))
    return has_one_of_them and batch.find(new) is not None and batch.find(old) is None


def with_new_names(state: StreamState, header: Header, existing: Schema | None) -> StreamState:
    """The state after the renames that the table has followed."""
    renames = [each for each in renames_since(state, header, existing) if existing and existing.find(each.new_stored)]
    if not renames:
        return state
    names = {each.old_stored: each.new_stored for each in renames}
    rules = state.rules or _NO_RULES
    treatments = dict(rules.columns)
    for rename in renames:
        treatments.pop(rename.old, None)
        treatments.pop(rename.new, None)
        if rename.treatment != Treatment(rename.new):
            treatments[rename.new] = rename.treatment
    rules = replace(rules, columns=treatments)
    sentinels = (
        replace(each, key=_with_keys(each.key, names), at_least=_with_keys(each.at_least, names))
        for each in state.sentinels
    )
    saved = state.schema
    schema = replace(
        saved,
        columns=_with_keys(saved.columns, names),
        first_columns=_translated(saved.first_columns, names),
        keys=_translated(saved.keys, names),
        cursor=saved.cursor and names.get(saved.cursor, saved.cursor),
    )
    return replace(
        state,
        rules=None if rules == _NO_RULES else rules,
        schema=schema,
        transform=replace(state.transform, derived=_translated(state.transform.derived, names)),
        computed=_translated(state.computed, names),
        sentinels=tuple(sentinels),
    )


def table_state_with_new_names(state: TableState, names: Mapping[str, str]) -> TableState:
    tombstones = (
        replace(
            each,
            columns=_translated(each.columns, names),
            key_columns=_translated(each.key_columns, names),
            aged_by=each.aged_by and names.get(each.aged_by, each.aged_by),
        )
        for each in state.tombstones
    )
    return replace(state, cutoffs=_with_keys(state.cutoffs, names), tombstones=tuple(tombstones))


def keys_after_renames(header: Header, keys: Sequence[str]) -> list[str]:
    """Translate keys that the author gave by a column's former name to its current name."""
    table = header.source_table
    if table is None:
        return list(keys)
    present: dict[str, str] = {}
    for column in table.columns:
        for name in table.gone_names(column):
            present |= dict.fromkeys([name.lower(), snake_case(name)], stored_name(header, column.name))
    return [name if header.schema.find(name) else present.get(name.lower()) or name for name in keys]


def _translated(names: Sequence[str], new_names: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(new_names.get(name, name) for name in names)


def _with_keys(values: Mapping[str, T], new_names: Mapping[str, str]) -> dict[str, T]:
    return {new_names.get(name, name): value for name, value in values.items()}
