"""PostgreSQL's types."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from airflow_incload.core.schema import ColumnType, Kind

ENGINE = "postgresql"
_PLAIN = {
    "boolean": (Kind.BOOLEAN, None),
    "smallint": (Kind.INTEGER, 16),
    "integer": (Kind.INTEGER, 32),
    "bigint": (Kind.INTEGER, 64),
    "real": (Kind.FLOAT, 32),
    "double precision": (Kind.FLOAT, 64),
    "numeric": (Kind.DECIMAL, None),
    "text": (Kind.TEXT, None),
    "bytea": (Kind.BINARY, None),
    "date": (Kind.DATE, None),
    "uuid": (Kind.UUID, None),
    "json": (Kind.JSON, None),
    "jsonb": (Kind.JSON, None),
}
_CLOCKS = {
    "time without time zone": Kind.TIME,
    "timestamp without time zone": Kind.TIMESTAMP,
    "timestamp with time zone": Kind.TIMESTAMPTZ,
}
_TEXTS = ("character varying", "character", "bpchar", "name")


def parse(native: str, labels: Sequence[str] = (), money_scale: int = 2, letters: str = "unicode") -> ColumnType:
    """Parse a type as ``format_type`` gives it."""
    base = re.sub(r"\(.*\)", "", native)
    numbers = [int(number) for number in re.findall(r"(?<=[(,])-?\d+", native)]
    kind = Kind.OTHER
    size = None
    scale = None
    if base in ("citext", "public.citext"):
        return ColumnType(Kind.TEXT, engine=ENGINE, native=native, folds_case=letters)
    element = None
    if base.endswith("[]"):
        if base != "box[]":  # the one array whose elements are not separated by commas
            element = parse(native.removesuffix("[]"), (), money_scale, letters)
    elif labels or base in _TEXTS:
        kind = Kind.TEXT
        size = numbers[0] if numbers and not labels else None
    elif base == "numeric" and numbers:
        kind = Kind.DECIMAL
        size, scale = numbers
    elif base in _CLOCKS:
        kind = _CLOCKS[base]
        scale = numbers[0] if numbers else 6
    elif base == "money":
        scale = money_scale
    elif base in _PLAIN:
        kind, size = _PLAIN[base]
    return ColumnType(kind, size, scale, labels=tuple(labels), engine=ENGINE, native=native, element=element)


def as_on(version: int, type_: ColumnType) -> ColumnType:
    """Before version 14, numeric cannot hold infinity. Calling it decimal makes a load check the values for that."""
    return replace(type_, native="decimal") if version < 14 and type_.native == "numeric" else type_


def store(type_: ColumnType) -> ColumnType:
    """The PostgreSQL type that stores a type of another engine."""
    match type_.kind:
        case Kind.INTEGER:
            return _first_that_holds(type_, ["smallint", "integer", "bigint", "numeric(20,0)"])
        case Kind.FLOAT:
            return _first_that_holds(type_, ["real", "double precision"])
        case Kind.DECIMAL if type_.size:
            return parse(f"numeric({type_.size},{type_.scale})")
        case Kind.TEXT if type_.size and type_.size < 65_535 and not type_.labels:
            return parse(f"character varying({type_.size})")
        case Kind.TIME | Kind.TIMESTAMP | Kind.TIMESTAMPTZ if (type_.scale or 0) <= 6:
            return parse(next(name for name, kind in _CLOCKS.items() if kind is type_.kind))
    for name, (kind, _) in _PLAIN.items():
        if kind is type_.kind:
            return parse(name)
    return parse("text")


def _first_that_holds(type_: ColumnType, names: Sequence[str]) -> ColumnType:
    return next(candidate for candidate in map(parse, names) if candidate.holds(type_))
