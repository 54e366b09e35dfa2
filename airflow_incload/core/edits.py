"""Corrections that people make to single cells of a target, and that later loads keep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from types import EllipsisType
from typing import Any

from airflow_incload.core.errors import ConfigError
from airflow_incload.core.lazy import pa
from airflow_incload.core.schema import ColumnType, Kind
from airflow_incload.core.values import from_text

MOST_EDITS = 1_000_000
"""The limit for one table, since every load reads all its edits."""
_WHAT_TO_TYPE = {
    Kind.BOOLEAN: "true or false",
    Kind.INTEGER: "a whole number in digits alone",
    Kind.FLOAT: "a number with a point and no other separator, such as 12.5",
    Kind.DECIMAL: "a number with a point and no other separator, such as 12.5",
    Kind.DATE: "a date such as 2026-03-01",
    Kind.TIME: "a time such as 14:30:00",
    Kind.TIMESTAMP: "a time such as 2026-03-01 14:30:00",
    Kind.TIMESTAMPTZ: "a time with its offset, such as 2026-03-01 14:30:00+00:00",
    Kind.UUID: "a UUID of 32 hex digits",
    Kind.JSON: 'JSON, such as {"a": 1}',
    Kind.BINARY: "the bytes in hex, such as 00ff",
}


def what_to_type(type_: ColumnType) -> str:
    """Describe a valid value, with the column's limits, since a refusal does not say which limit was passed."""
    kind = type_.kind
    if type_.labels:
        return f"one of {', '.join(type_.labels[:20])}"
    if type_.amount:
        return what_to_type(type_.amount)
    if kind is Kind.TEXT and type_.size:
        return f"up to {type_.size:,} characters"
    form = _WHAT_TO_TYPE.get(kind, f"a value as the database writes a {type_}")
    if kind is Kind.INTEGER:
        low, high = type_.integer_range
        return f"{form}, from {low} to {high}"
    if kind is Kind.DECIMAL and type_.size:
        return f"{form}, with up to {type_.whole_digits} digits before the point and {type_.scale or 0} after it"
    if kind is Kind.FLOAT:
        return f"{form}, with up to {6 if type_.size == 32 else 15} significant digits"
    if kind is Kind.BINARY and type_.size:
        return f"{form}, and up to {type_.size:,} of them"
    if kind in (Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ):
        return f"{form}, with up to {type_.scale or 0} decimals of a second"
    return form


def typed_type(type_: ColumnType) -> ColumnType:
    """The type of a source's column when its values come as text, so that a load checks and converts them."""
    return type_ if type_.keeps_spelling else without_engine(type_)


def without_engine(type_: ColumnType) -> ColumnType:
    element = without_engine(type_.element) if type_.element else None
    return replace(type_, engine="", element=element)


def typed_array(texts: Sequence[str | None], type_: ColumnType) -> pa.Array:
    """The values of an edit or a correction, ready for a load's checks."""
    if type_.native.startswith("character("):  # PostgreSQL pads these, and the padding is no part of the value
        texts = [text and text.rstrip(" ") for text in texts]
    return from_text(texts, type_)


@dataclass(frozen=True)
class Edit:
    """A correction of one cell.

    :param key: The row's key: a value, the values in the key's order, or a mapping from column to value.
    :param column: The cell's column.
    :param value: Its new value. For a masked column, give it in clear: it is masked before it is stored.
    :param by: Who made the edit.
    :param at: When it was made. By default, now.
    :param seen: The ``revision`` of the edit that this one replaces, or ``""`` for none. The edit is refused if someone
        has edited the cell since.
    :param source_value: The source's value as the editor saw it, in text. The edit is refused if a load has changed it
        since.
    """

    key: Any
    column: str
    value: Any = None
    by: str | None = None
    at: datetime | None = None
    seen: str | None = None
    source_value: str | EllipsisType | None = ...

    @classmethod
    def of(cls, given: Edit | Mapping[str, Any], by: str | None = None) -> Edit:
        if isinstance(given, Edit):
            return replace(given, by=given.by or by)
        if not isinstance(given, Mapping) or not {"key", "column", "value"} <= given.keys():
            # It quotes no value, since the column may be masked.
            found = f"the fields {list(given)!r:.200}" if isinstance(given, Mapping) else f"a {type(given).__name__}"
            raise ConfigError(f"An edit needs key, column and value, and may have who and when. Found {found}.")
        when = given.get("when")
        try:
            at = datetime.fromisoformat(when) if isinstance(when, str) else when
        except ValueError:
            raise ConfigError(f"An edit's when is {when!r}, which is not a time such as 2026-03-01 10:00.") from None
        return cls(given["key"], given["column"], given["value"], given.get("who") or by, at)

    def key_values(self, keys: Sequence[str]) -> list[Any]:
        if isinstance(self.key, Mapping):
            values = [self.key[name] for name in keys if name in self.key]
        elif isinstance(self.key, list | tuple):
            values = list(self.key)
        else:
            values = [self.key]
        if len(values) != len(keys):
            raise ConfigError(f"An edit's key must have one value for each of: {', '.join(keys)}.")
        return values


@dataclass(frozen=True)
class SavedEdit:
    """An edit as the ledger has it, with its values as text."""

    key: dict[str, str]
    column: str
    value: str | None
    original: str | None
    """What the source had when the cell was edited."""
    source_value: str | None
    """What the source had at the last load."""
    by: str | None
    at: datetime
    revision: str

    @property
    def conflict(self) -> bool:
        return self.source_value not in (self.original, self.value)
