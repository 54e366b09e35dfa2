"""BigQuery's types, and the working copy's type for each."""

from __future__ import annotations

import re
from dataclasses import replace

from airflow_incload.core.schema import ColumnType, Kind
from airflow_incload.targets.working_copy import types

DECLARED = {
    "BOOLEAN": "BOOL",
    "BIGINT": "INT64",
    "DOUBLE": "FLOAT64",
    "VARCHAR": "STRING",
    "BLOB": "BYTES",
    "DATE": "DATE",
    "TIME": "TIME",
    "TIMESTAMP": "DATETIME",
    "TIMESTAMP WITH TIME ZONE": "TIMESTAMP",
}
"""BigQuery's type for each DuckDB type."""
LONGEST = {Kind.TEXT: 50_000_000, Kind.BINARY: 50_000_000}
"""The longest value to load, in bytes. A longer Parquet row may fail its whole load job."""
_PARSED = {declared: native for native, declared in DECLARED.items()} | {"NUMERIC": "DECIMAL(38,9)"}


def family(type_: ColumnType) -> str:
    """The name of a type that is no array, without its parameters."""
    if type_.kind is not Kind.DECIMAL:
        return DECLARED[type_.native]
    return "NUMERIC" if type_.whole_digits <= 29 and (type_.scale or 0) <= 9 else "BIGNUMERIC"


def declared(type_: ColumnType) -> str:
    if type_.element:
        return f"ARRAY<{declared(type_.element)}>"
    return f"{family(type_)}({type_.size}, {type_.scale})" if type_.kind is Kind.DECIMAL else family(type_)


def parse(data_type: str) -> ColumnType | None:
    """None for a type whose values could not be compared here and written back unchanged."""
    if data_type in _PARSED:
        return types.parse(_PARSED[data_type])
    if array := re.fullmatch(r"ARRAY<(.*)>", data_type):
        element = parse(array[1])
        if element is None:
            return None
        return replace(types.parse(f"{element.native}[]"), element=element)
    if limited := re.fullmatch(r"(STRING|BYTES)\((\d+)\)", data_type):
        return replace(types.parse(_PARSED[limited[1]]), size=int(limited[2]))
    decimal = re.fullmatch(r"(?:BIG)?NUMERIC\((\d+)(?:, ?(\d+))?\)", data_type)
    if decimal and int(decimal[1]) <= 38:
        return types.parse(f"DECIMAL({decimal[1]},{decimal[2] or 0})")
    return None
