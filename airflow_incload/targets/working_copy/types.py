"""A working copy's types, each declared as the DuckDB type that holds the same values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from airflow_incload.core.schema import ColumnType, Kind
from airflow_incload.engines.duckdb import types as duckdb_types


def parse(native: str) -> ColumnType:
    """The type is not marked as DuckDB's, so that values from DuckDB, such as infinite dates, are still checked."""
    type_ = duckdb_types.parse(native)
    element = parse(type_.element.native) if type_.element else None
    return replace(type_, engine="lake", element=element)


def store(type_: ColumnType, natives: Sequence[str]) -> ColumnType:
    if type_.element:
        return parse(f"{store(type_.element, natives).native}[]")
    if type_.kind is Kind.DECIMAL:
        return parse(duckdb_types.store(replace(type_, engine="")).native)
    for candidate in map(parse, natives):
        if candidate.kind is type_.kind and candidate.holds(type_):
            return candidate
    return parse("DECIMAL(20,0)" if type_.kind is Kind.INTEGER else "VARCHAR")
