"""Snowflake's types, and the working copy's type for each."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from airflow_incload.core.schema import ColumnType, Kind
from airflow_incload.targets.working_copy import types

DECLARED = {
    "BOOLEAN": "BOOLEAN",
    "BIGINT": "NUMBER(19,0)",
    "DOUBLE": "FLOAT",
    "VARCHAR": "VARCHAR",
    "BLOB": "BINARY",
    "DATE": "DATE",
    "TIME": "TIME(6)",
    "TIMESTAMP": "TIMESTAMP_NTZ(6)",
    "TIMESTAMP WITH TIME ZONE": "TIMESTAMP_LTZ(6)",
}
"""Snowflake's type for each DuckDB type."""
LONGEST = {Kind.TEXT: 2**24, Kind.BINARY: 2**23}
"""The longest value, in bytes, of a column that declares no length."""
_ELEMENTS = {"BOOLEAN": "array of booleans", "BIGINT": "array of integers", "VARCHAR": "array of text"}
"""The element types that an ARRAY returns exactly. An ARRAY is untyped, so the column's comment records the type."""
_PLAIN = {"BOOLEAN": "BOOLEAN", "REAL": "DOUBLE", "DATE": "DATE"}
_WITH_LENGTH = {"TEXT": "VARCHAR", "BINARY": "BLOB"}
_WITH_SECONDS = {"TIME": "TIME", "TIMESTAMP_NTZ": "TIMESTAMP", "TIMESTAMP_LTZ": "TIMESTAMP WITH TIME ZONE"}


def store(type_: ColumnType) -> ColumnType:
    if type_.element:
        element = store(type_.element).native
        return types.parse(f"{element if element in _ELEMENTS else 'VARCHAR'}[]")
    stored = types.store(type_, tuple(DECLARED))
    return types.parse("DECIMAL(20,0)") if stored.native == "DECIMAL(19,0)" else stored  # 19 digits mean a BIGINT


def declared(type_: ColumnType) -> str:
    if type_.element:
        return "ARRAY"
    return f"NUMBER({type_.size},{type_.scale})" if type_.kind is Kind.DECIMAL else DECLARED[type_.native]


def comment_for(element: ColumnType) -> str:
    return _ELEMENTS[element.native]


def parse(data_type: str, comment: str) -> ColumnType | None:
    """Parse a type from SHOW COLUMNS. None if its values could not be compared here and written back unchanged."""
    facts: dict[str, Any] = json.loads(data_type)
    name = facts["type"]
    if facts.get("collation"):
        return None
    if name in _PLAIN:
        return types.parse(_PLAIN[name])
    if name == "FIXED":
        digits = (facts["precision"], facts["scale"])
        return types.parse("BIGINT" if digits == (19, 0) else "DECIMAL({},{})".format(*digits))
    if name in _WITH_LENGTH:
        type_ = types.parse(_WITH_LENGTH[name])
        return replace(type_, size=facts["length"]) if facts["length"] < LONGEST[type_.kind] else type_
    if name in _WITH_SECONDS and facts["scale"] <= 6:
        return replace(types.parse(_WITH_SECONDS[name]), scale=facts["scale"])
    if name == "ARRAY" and "elementType" not in facts:
        for element, mark in _ELEMENTS.items():
            if comment.startswith(mark):
                return types.parse(f"{element}[]")
    return None


def shown(data_type: str) -> str:
    """A type that ``parse`` does not take, for a message."""
    facts = json.loads(data_type)
    if facts.get("collation"):
        return f"text with the collation {facts['collation']}"
    return f"{facts['type']}({facts['scale']})" if "scale" in facts else str(facts["type"])
