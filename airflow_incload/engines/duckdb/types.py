"""DuckDB's types."""

from __future__ import annotations

import re
from dataclasses import replace

from airflow_incload.core.schema import ColumnType, Kind

ENGINE = "duckdb"
ANY_DECIMAL = "DECIMAL(38,18)"
"""The type for a decimal that declares no precision, as in Spark. A value that does not fit is rejected."""
_INTEGERS = {"TINYINT": 8, "SMALLINT": 16, "INTEGER": 32, "BIGINT": 64}
_TYPES: dict[str, tuple[Kind, int | None, int | None]] = {
    **{prefix + name: (Kind.INTEGER, bits, None) for prefix in ("", "U") for name, bits in _INTEGERS.items()},
    "BOOLEAN": (Kind.BOOLEAN, None, None),
    "FLOAT": (Kind.FLOAT, 32, None),
    "DOUBLE": (Kind.FLOAT, 64, None),
    "VARCHAR": (Kind.TEXT, None, None),
    "BLOB": (Kind.BINARY, None, None),
    "DATE": (Kind.DATE, None, None),
    "TIME": (Kind.TIME, None, 6),
    "TIMESTAMP": (Kind.TIMESTAMP, None, 6),
    "TIMESTAMP_NS": (Kind.TIMESTAMP, None, 9),
    "TIMESTAMP_MS": (Kind.TIMESTAMP, None, 3),
    "TIMESTAMP_S": (Kind.TIMESTAMP, None, 0),
    "TIMESTAMP WITH TIME ZONE": (Kind.TIMESTAMPTZ, None, 6),
    "UUID": (Kind.UUID, None, None),
    "JSON": (Kind.JSON, None, None),
    "HUGEINT": (Kind.DECIMAL, 39, 0),
    "UHUGEINT": (Kind.DECIMAL, 39, 0),
}


def parse(native: str) -> ColumnType:
    if native.endswith("[]"):
        element = parse(native.removesuffix("[]"))
        if element.kind is not Kind.OTHER:
            return ColumnType(Kind.OTHER, engine=ENGINE, native=native, element=element)
    kind, size, scale = _TYPES.get(native, (Kind.OTHER, None, None))
    labels: tuple[str, ...] = ()
    if digits := re.fullmatch(r"DECIMAL\((\d+), ?(\d+)\)", native):
        kind = Kind.DECIMAL
        size = int(digits[1])
        scale = int(digits[2])
    elif re.fullmatch(r"ENUM\(.*\)", native, re.DOTALL):
        quoted = re.findall(r"'((?:[^']|'')*)'", native)
        kind = Kind.TEXT
        labels = tuple(label.replace("''", "'") for label in quoted)
    is_unsigned = kind is Kind.INTEGER and native[0] == "U"
    return ColumnType(kind, size, scale, is_unsigned, labels, ENGINE, native)


def as_key(type_: ColumnType) -> ColumnType:
    """Store an array in a key as text, since DuckDB cannot index a list."""
    return replace(type_, element=None)


def store(type_: ColumnType) -> ColumnType:
    if type_.engine == ENGINE:
        return type_
    if type_.element:
        return parse(f"{store(type_.element).native}[]")
    if type_.kind is Kind.DECIMAL and type_.size is None and not type_.inferred:
        return parse(ANY_DECIMAL)
    if type_.kind is Kind.DECIMAL:
        fits = type_.size and 0 <= (type_.scale or 0) <= type_.size <= 38
        return parse(f"DECIMAL({type_.size},{type_.scale})" if fits else "VARCHAR")
    for candidate in map(parse, _TYPES):
        if candidate.kind is type_.kind and candidate.holds(type_):
            return candidate
    return parse("VARCHAR")
