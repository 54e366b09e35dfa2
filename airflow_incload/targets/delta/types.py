"""Delta's types, each declared as the DuckDB type that holds the same values."""

from __future__ import annotations

from dataclasses import replace

from deltalake import Field
from deltalake.schema import PrimitiveType

from airflow_incload.core.schema import Column, ColumnType, Kind
from airflow_incload.engines.duckdb import types as duckdb_types

ENGINE = "delta"
NAIVE_TIMESTAMP = "TIMESTAMP"
_IN_DELTA = {
    "BOOLEAN": "boolean",
    "TINYINT": "byte",
    "SMALLINT": "short",
    "INTEGER": "integer",
    "BIGINT": "long",
    "FLOAT": "float",
    "DOUBLE": "double",
    "VARCHAR": "string",
    "BLOB": "binary",
    "DATE": "date",
    NAIVE_TIMESTAMP: "timestamp_ntz",
    "TIMESTAMP WITH TIME ZONE": "timestamp",
}


def parse(native: str) -> ColumnType:
    """Not DuckDB's own type, or its infinite dates would pass unchecked."""
    return replace(duckdb_types.parse(native), engine=ENGINE)


def store(type_: ColumnType) -> ColumnType:
    if type_.kind is Kind.DECIMAL:
        return parse(duckdb_types.store(replace(type_, engine="")).native)
    candidates = (each for each in map(parse, _IN_DELTA) if each.kind is type_.kind and each.holds(type_))
    return next(candidates, parse("DECIMAL(20,0)" if type_.kind is Kind.INTEGER else "VARCHAR"))


def field(column: Column) -> Field:
    native = column.type.native
    return Field(column.name, PrimitiveType(_IN_DELTA.get(native, native.lower())), nullable=column.nullable)
