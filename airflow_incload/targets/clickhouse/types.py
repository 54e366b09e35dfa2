"""ClickHouse's types, and the working copy's type for each."""

from __future__ import annotations

import re
from dataclasses import replace
from datetime import datetime

from airflow_incload.core.schema import Column, ColumnType, Kind
from airflow_incload.targets.working_copy import types

BYTES_COMMENT = "bytes"
"""ClickHouse has one type for text and for bytes, so a column of bytes says so in its comment."""
_NO_ZONE = "Etc/UTC"
"""Every ClickHouse timestamp has a zone. Naive ones are stored in this alias of UTC, so they display unchanged."""
DECLARED = {
    "BOOLEAN": "Bool",
    "TINYINT": "Int8",
    "UTINYINT": "UInt8",
    "SMALLINT": "Int16",
    "USMALLINT": "UInt16",
    "INTEGER": "Int32",
    "UINTEGER": "UInt32",
    "BIGINT": "Int64",
    "UBIGINT": "UInt64",
    "FLOAT": "Float32",
    "DOUBLE": "Float64",
    "VARCHAR": "String",
    "BLOB": "String",
    "DATE": "Date32",
    "TIMESTAMP": f"DateTime64(6, '{_NO_ZONE}')",
    "TIMESTAMP WITH TIME ZONE": "DateTime64(6, 'UTC')",
    "UUID": "UUID",
}
"""ClickHouse's type for each DuckDB type."""
_PARSED = {declared: native for native, declared in DECLARED.items()} | {"String": "VARCHAR", "Date": "DATE"}
_SHORT_RANGES = {
    "Date": (datetime(1970, 1, 1), datetime(2149, 6, 6)),
    "DateTime": (datetime(1970, 1, 1), datetime(2106, 2, 7, 6, 28, 15)),
}


def declared(type_: ColumnType, nullable: bool) -> str:
    if type_.element:
        return f"Array({declared(type_.element, nullable=True)})"
    plain = f"Decimal({type_.size}, {type_.scale})" if type_.kind is Kind.DECIMAL else DECLARED[type_.native]
    return f"Nullable({plain})" if nullable else plain


def in_parquet(type_: ColumnType) -> str:
    """The type under which ClickHouse reads or writes the value in a Parquet file."""
    return declared(type_, nullable=True).replace("UUID", "String")


def holds_bytes(type_: ColumnType) -> bool:
    return (type_.element or type_).kind is Kind.BINARY


def parse_column(name: str, declaration: str, comment: str) -> Column | None:
    """None for a type whose values could not be read and written back unchanged."""
    is_bytes = comment.startswith(BYTES_COMMENT)
    plain, nullable = _unwrapped(declaration)
    type_ = _parse(plain, is_bytes)
    array = re.fullmatch(r"Array\((.*)\)", plain)
    if array and not short_range(array[1]):
        plain_element, _ = _unwrapped(array[1])
        element = _parse(plain_element, is_bytes)
        if element is None:
            return None
        type_ = replace(types.parse(f"{element.native}[]"), element=element)
    return Column(name, type_, nullable) if type_ else None


def short_range(declaration: str) -> tuple[datetime, datetime] | None:
    """The range of Date or DateTime, or None for other types. An INSERT wraps a date outside it around."""
    plain, _ = _unwrapped(declaration)
    return _SHORT_RANGES.get(plain.partition("(")[0])


def _unwrapped(declaration: str) -> tuple[str, bool]:
    """The type without its LowCardinality and Nullable, and whether it is nullable."""
    if wrapped := re.fullmatch(r"LowCardinality\((.*)\)", declaration):
        declaration = wrapped[1]
    if wrapped := re.fullmatch(r"Nullable\((.*)\)", declaration):
        return wrapped[1], True
    return declaration, False


def _parse(plain: str, is_bytes: bool) -> ColumnType | None:
    if plain == "String" and is_bytes:
        return types.parse("BLOB")
    if plain in _PARSED:
        return types.parse(_PARSED[plain])
    if (decimal := re.fullmatch(r"Decimal\((\d+), (\d+)\)", plain)) and int(decimal[1]) <= 38:
        return types.parse(f"DECIMAL({decimal[1]},{decimal[2]})")
    if moment := re.fullmatch(r"DateTime(?:\('.*'\))?|DateTime64\(([0-6])(?:, '.*')?\)", plain):
        return replace(types.parse("TIMESTAMP WITH TIME ZONE"), scale=int(moment[1] or 0))
    return None
