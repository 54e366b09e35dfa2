"""Merges a table's keys: ``defaults`` first, then each pattern that matches it, then its own entry."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from airflow_incload.core.schema import TableName
from airflow_incload.pipeline.model import TableBlock, TableOptions

COLUMN_RULES = ("exclude_columns", "rename", "types", "mask")
_CUMULATIVE = (*COLUMN_RULES, "source")
"""These keys add to the inherited value, so that masking one more column keeps the inherited masks."""


def is_pattern(name: str) -> bool:
    return "*" in name or "?" in name


@cache
def _regex(pattern: str) -> re.Pattern[str]:
    return re.compile(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), re.IGNORECASE | re.DOTALL)


def matches(pattern: TableName, table: TableName) -> bool:
    """Letter case is ignored. If either has no schema, only the names are compared."""
    in_schema = not (pattern.schema and table.schema) or _regex(pattern.schema).fullmatch(table.schema)
    return bool(in_schema and _regex(pattern.name).fullmatch(table.name))


@dataclass(frozen=True)
class Layered:
    block: TableBlock
    own: frozenset[str]
    """The keys that the table's own entry sets. The others may not suit the table."""
    inherited_columns: tuple[str, ...]
    """The columns that only inherited rules name, and that the table need not have."""

    def without(self, *keys: str, **changes: Any) -> Layered:
        unset = {key: TableBlock.model_fields[key].get_default(call_default_factory=True) for key in keys}
        return Layered(self.block.model_copy(update=unset | changes), self.own, self.inherited_columns)


def layered(entry: TableBlock, below: Iterable[TableOptions]) -> Layered:
    values: dict[str, Any] = {}
    inherited: list[str] = []
    for layer in (*below, entry):
        given = {key: getattr(layer, key) for key in layer.model_fields_set}
        for key in given.keys() & values.keys() & {*_CUMULATIVE}:
            given[key] = values[key] + given[key] if isinstance(given[key], list) else values[key] | given[key]
        if given.keys() & {"partition", "level", "load_method"}:  # each of these chooses the mode
            values = {key: value for key, value in values.items() if key not in ("partition", "level", "load_method")}
        values |= given
        named = ruled_columns(layer)
        inherited = [name for name in inherited if name not in named] if layer is entry else [*inherited, *named]
    return Layered(entry.model_copy(update=values), frozenset(entry.model_fields_set), tuple(dict.fromkeys(inherited)))


def ruled_columns(layer: TableOptions) -> list[str]:
    return [name for rule in COLUMN_RULES for name in getattr(layer, rule)]
