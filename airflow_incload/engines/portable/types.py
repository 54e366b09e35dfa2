"""Converts between SQLAlchemy's types and ours, and lists where a generic type holds less than its name suggests."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mssql, mysql, oracle

from airflow_incload.core.fit import Misfits
from airflow_incload.core.lazy import pa, pc
from airflow_incload.core.schema import BIGINT, ColumnType, Kind
from airflow_incload.core.values import convert_or_null

Declared = sa.types.TypeEngine[Any]

# Subclasses come before their bases.
_KINDS: dict[type[Any], ColumnType] = {
    sa.Boolean: ColumnType(Kind.BOOLEAN),
    sa.SmallInteger: ColumnType(Kind.INTEGER, 16),
    sa.Integer: BIGINT,  # the database checks the actual width
    sa.Float: ColumnType(Kind.FLOAT, 64),
    sa.Numeric: ColumnType(Kind.DECIMAL),
    sa.String: ColumnType(Kind.TEXT),
    sa.LargeBinary: ColumnType(Kind.BINARY),
    **dict.fromkeys(
        [sa.VARBINARY, sa.BINARY, mysql.TINYBLOB, mysql.MEDIUMBLOB, mysql.LONGBLOB, oracle.RAW], ColumnType(Kind.BINARY)
    ),
    sa.Date: ColumnType(Kind.DATE),
    sa.Time: ColumnType(Kind.TIME, scale=6),
    sa.DateTime: ColumnType(Kind.TIMESTAMP, scale=6),
    sa.Uuid: ColumnType(Kind.UUID),
    sa.JSON: ColumnType(Kind.JSON),
}
_GENERIC: dict[Kind, Declared] = {
    Kind.BOOLEAN: sa.Boolean(),
    Kind.FLOAT: sa.Double(),
    Kind.TEXT: sa.UnicodeText(),
    Kind.BINARY: sa.LargeBinary(),
    Kind.DATE: sa.Date(),
    Kind.TIME: sa.Time(),
    Kind.TIMESTAMP: sa.DateTime(),
    Kind.TIMESTAMPTZ: sa.DateTime(timezone=True),
}
# In these databases, the generic types keep only whole seconds, hundredths of a second, or 64 KB.
_WIDER_TYPES: dict[str, dict[Kind, Declared]] = {
    "mysql": {
        Kind.TEXT: mysql.LONGTEXT(),
        Kind.BINARY: mysql.LONGBLOB(),
        Kind.TIME: mysql.TIME(fsp=6),
        Kind.TIMESTAMP: mysql.DATETIME(fsp=6),
        Kind.TIMESTAMPTZ: mysql.DATETIME(fsp=6),
    },
    "mssql": {Kind.TIME: mssql.TIME(precision=6), Kind.TIMESTAMP: mssql.DATETIME2(precision=6)},
    "oracle": {
        Kind.TIME: sa.Unicode(15),
        Kind.TIMESTAMP: oracle.TIMESTAMP(),
        Kind.TIMESTAMPTZ: oracle.TIMESTAMP(timezone=True),
    },
}
_DIGITS_OF_SECONDS = {("mssql", "DATETIME"): 2, ("mssql", "SMALLDATETIME"): 0, ("oracle", "DATE"): 0}
_SINGLE_FLOATS = {("mysql", "FLOAT"), ("mssql", "REAL"), ("postgresql", "REAL"), ("oracle", "BINARY_FLOAT")}
_INDEX_CHARACTERS = 400


def _family(database: sa.Dialect) -> str:
    return database.name.replace("mariadb", "mysql")


def parse(declared: Any, database: sa.Dialect) -> ColumnType:
    type_ = next((ours for base, ours in _KINDS.items() if isinstance(declared, base)), ColumnType(Kind.OTHER))
    native = "TEXT" if isinstance(declared, sa.types.NullType) else declared.compile(database)
    if type_.kind is Kind.DECIMAL and declared.precision:
        type_ = replace(type_, size=declared.precision, scale=declared.scale or 0)
    elif type_.kind is Kind.INTEGER:
        type_ = replace(type_, unsigned=getattr(declared, "unsigned", False))
    elif type_.kind is Kind.TEXT:
        type_ = replace(type_, size=declared.length)
    elif type_.kind in (Kind.TIME, Kind.TIMESTAMP):
        digits = _DIGITS_OF_SECONDS.get((_family(database), native), getattr(declared, "precision", None))
        if digits is None:
            digits = getattr(declared, "fsp", 6) or 0
        if type_.kind is Kind.TIMESTAMP and declared.timezone:
            type_ = replace(type_, kind=Kind.TIMESTAMPTZ)
        type_ = replace(type_, scale=min(digits, 6))
    return replace(type_, native=native)


def declared(type_: ColumnType, database: sa.Dialect, index_width: int = 0) -> Declared:
    """The type that a new column gets."""
    usual = _GENERIC | _WIDER_TYPES.get(_family(database), {})
    most_digits = 38 if database.supports_native_decimal else 15
    match type_.kind:
        case Kind.INTEGER:
            return sa.BigInteger() if BIGINT.holds(type_) else sa.Numeric(20, 0)
        case Kind.DECIMAL if type_.size and type_.size <= most_digits:
            return sa.Numeric(type_.size, type_.scale)
        case Kind.TEXT if type_.size and type_.size <= _INDEX_CHARACTERS:
            return sa.Unicode(type_.size)
        case kind if kind in usual and kind is not Kind.TEXT and (type_.scale or 0) <= 6:
            return usual[kind]
    return sa.Unicode(_INDEX_CHARACTERS // index_width) if index_width else usual[Kind.TEXT]


def prints_floats_short(type_: ColumnType, database: sa.Dialect) -> bool:
    """MySQL sends six digits of a FLOAT, whatever it holds."""
    return (_family(database), type_.native) == ("mysql", "FLOAT")


def is_padded(type_: ColumnType) -> bool:
    return type_.native.startswith(("CHAR(", "NCHAR("))


def misfits(array: pa.Array, type_: ColumnType, database: sa.Dialect) -> Misfits:
    if _family(database) == "oracle" and type_.kind in (Kind.TEXT, Kind.BINARY):
        yield pc.equal(pc.binary_length(array), 0), "would become NULL in Oracle"
    if _family(database) == "postgresql" and type_.kind is Kind.TEXT:
        yield pc.match_substring(array, "\0"), "has a NUL byte, which PostgreSQL cannot store"
    if _family(database) == "mysql" and type_.kind is Kind.FLOAT:
        yield pc.invert(pc.is_finite(array)), "is not a finite number, as MySQL requires"
    if (_family(database), type_.native) in _SINGLE_FLOATS:
        # A driver returns either a 32-bit float's exact value or its shortest decimal form.
        single = array.cast(pa.float32(), safe=False)
        back = single if prints_floats_short(type_, database) else single.cast(pa.string())
        rounded = pc.not_equal(convert_or_null(back, type_), array)
        yield pc.and_not(rounded, pc.is_nan(array)), f"would be rounded by {type_}"
    elif is_padded(type_):
        yield pc.ends_with(array, " "), f"would lose its trailing space in {type_}"
