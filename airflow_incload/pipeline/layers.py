"""Merges the layers of a pipeline file that apply to one table. A later layer wins, but column rules add up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError

from airflow_incload.core.errors import ConfigError
from airflow_incload.core.load_options import Fallback
from airflow_incload.core.naming import fits
from airflow_incload.core.schema import TableName
from airflow_incload.pipeline.model import TableBlock, TableOptions
from airflow_incload.sources.column_rules.rules import ColumnRules

ENTRY = "its entry"
HIDING_RULES = ("exclude_columns", "mask")
COLUMN_RULES = (*HIDING_RULES, "rename", "types")
_CUMULATIVE = (*COLUMN_RULES, "allow_columns", "source")
_MODE_KEYS = ("partition", "level", "load_method")
"""Each of these chooses the mode."""


def matches(pattern: TableName, table: TableName) -> bool:
    """Letter case is ignored. If either has no schema, only the names are compared."""
    if pattern.schema and table.schema and not fits(pattern.schema, table.schema):
        return False
    return fits(pattern.name, table.name)


@dataclass(frozen=True)
class Layer:
    """The keys that one place in the file gives a table."""

    name: str
    """The layer's name as the dry run shows it, such as "defaults"."""
    keys: Mapping[str, Any]
    is_borrowed: bool = False
    """Whether its rules were written for another table, and apply here because this one may expose the same columns."""

    @property
    def is_own(self) -> bool:
        return self.name == ENTRY

    @property
    def hidden_columns(self) -> list[str]:
        return [name for rule in HIDING_RULES for name in self.keys.get(rule, ())]

    @property
    def ruled_columns(self) -> list[str]:
        return [name for rule in COLUMN_RULES for name in self.keys.get(rule, ())]


def layers_of(name: str, options: TableOptions) -> list[Layer]:
    """The layers of ``defaults``, a pattern or an entry: the column rules under its ``source``, then its own keys."""
    keys = {key: getattr(options, key) for key in options.model_fields_set}
    if "source" in keys:
        keys["source"] = without_rules(options.source)
    return [*rules_under_source(name, options.source), Layer(name, keys)]


def rules_under_source(name: str, source: Mapping[str, Any]) -> list[Layer]:
    """The column rules among a source's arguments, which add up like any others."""
    http = source.get("http")
    blocks = [http, source] if isinstance(http, dict) else [source]
    return [Layer(name, _checked(rules)) for rules in map(_rules_in, blocks) if rules]


def without_rules(source: Mapping[str, Any]) -> dict[str, Any]:
    rules = _rules_in(source)
    return {key: value for key, value in source.items() if key not in rules}


def _rules_in(source: Mapping[str, Any]) -> dict[str, Any]:
    rules = {key: source[key] for key in (*COLUMN_RULES, "allow_columns") if key in source}
    if isinstance(rules.get("types"), str):  # one type for all columns names none of them
        del rules["types"]
    return rules


def _checked(rules: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in rules.items() if value is not None}
    try:
        return TableOptions.model_validate(given).values(*given) if given else {}
    except ValidationError as error:
        problem = error.errors()[0]
        raise ConfigError(f"source.{'.'.join(map(str, problem['loc']))}: {problem['msg'].lower()}.") from None


def hiding_only(name: str, layers: Sequence[Layer]) -> Layer:
    """One layer with only the columns that these layers hide or allow, for a table that inherits no other key."""
    block = merged(TableBlock(name=name), layers).block
    rules = _with_source_names(block.values(*HIDING_RULES), renames_in(layers))
    rules["allow_columns"] = block.allow_columns
    return Layer(name, {key: value for key, value in rules.items() if value}, is_borrowed=True)


@dataclass(frozen=True)
class TableSettings:
    """A table's keys, and where each came from."""

    block: TableBlock
    layers: Sequence[Layer]
    given_by: Mapping[str, str]
    """For each key that is set, the name of the last layer that set it."""
    optional_columns: tuple[str, ...]
    """The columns that only inherited rules name, and that the table need not have."""
    notes: tuple[str, ...] = ()
    """For the log: which inherited keys did not suit the table, and what is done instead."""
    may_be_missing: Sequence[str] = ()
    """The source's ``optional_columns``, which no table need have."""
    missing_cursor: str | None = None
    """The inherited cursor, if the table lacks it."""
    fallback: Fallback | None = None
    hold: str | None = None
    """Set if the table is held: why, and what the author can do."""

    def is_own(self, *keys: str) -> bool:
        """Whether the table's own entry sets any of these keys."""
        return any(self.given_by.get(key) == ENTRY for key in keys)

    def without(self, *keys: str) -> TableSettings:
        unset = {key: TableBlock.model_fields[key].get_default() for key in keys}
        given_by = {key: layer for key, layer in self.given_by.items() if key not in keys}
        return replace(self, block=self.block.model_copy(update=unset), given_by=given_by)

    def changed(self, **values: Any) -> TableSettings:
        return replace(self, block=self.block.model_copy(update=values))

    def given(self, origin: str, **values: Any) -> TableSettings:
        """The settings with values that are not from the file.

        ``origin`` says where they come from, for the dry run.
        """
        return replace(self.changed(**values), given_by={**self.given_by, **dict.fromkeys(values, origin)})

    def noting(self, note: str) -> TableSettings:
        return replace(self, notes=(*self.notes, note))


def column_rules(block: TableOptions) -> ColumnRules:
    """The block's rules, to match their names to columns as its source will."""
    return ColumnRules(exclude_columns=block.exclude_columns, rename=block.rename, mask=block.mask, naming=block.naming)


def merged(entry: TableBlock, layers: Sequence[Layer]) -> TableSettings:
    values: dict[str, Any] = {}
    given_by: dict[str, str] = {}
    for layer in layers:
        if layer.keys.keys() & _MODE_KEYS:
            for key in _MODE_KEYS:
                values.pop(key, None)
                given_by.pop(key, None)
        for key, value in layer.keys.items():
            if key in _CUMULATIVE and key in values:
                values[key] = _added(values[key], value)
            else:
                values[key] = value
            given_by[key] = layer.name
    overridden = [(old, new) for old, new in renames_in(layers) if values["rename"][old] != new]
    values |= _with_source_names(values, overridden)

    block = entry.model_copy(update=values)
    own = {name for layer in layers if layer.is_own for name in layer.ruled_columns}
    optional = (name for name in Layer("", values).ruled_columns if name not in own)
    return TableSettings(block, layers, given_by, tuple(dict.fromkeys(optional)))


def _added(earlier: Any, later: Any) -> Any:
    return list(dict.fromkeys([*earlier, *later])) if isinstance(later, list) else earlier | later


def _with_source_names(values: Mapping[str, Any], renames: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """The ``exclude_columns`` and ``mask`` rules.

    A rule that names a column by a rename which no longer applies also gets the column's name in the source.
    """
    excluded = [spelling for name in values.get("exclude_columns", ()) for spelling in spellings(name, renames)]
    masks = {spelling: mask for name, mask in values.get("mask", {}).items() for spelling in spellings(name, renames)}
    return {"exclude_columns": excluded, "mask": masks}


def spellings(name: str, renames: Sequence[tuple[str, str]]) -> list[str]:
    """The name, and the source's names of the columns that are renamed to it."""
    return [name, *(old for old, new in renames if new.lower() == name.lower())]


def renames_in(layers: Sequence[Layer]) -> list[tuple[str, str]]:
    return [pair for layer in layers for pair in layer.keys.get("rename", {}).items()]
