"""SQLite's types. A column's declared type is not enforced, and its affinity may convert a value."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from typing import Any

from airflow_incload.core.fit import Misfits
from airflow_incload.core.lazy import pa, pc
from airflow_incload.core.schema import MOMENTS, NUMBERS, ColumnType, Kind
from airflow_incload.core.stored import in_utc
from airflow_incload.core.values import as_text, each, from_python, is_text, texts

ENGINE = "sqlite"
_REAL_DIGITS = 15
_CLOCKS = (Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ)
_PATTERNS = {
    "^BOOL": Kind.BOOLEAN,
    "^(TIMESTAMP|DATETIME) ?(TZ|WITH TIME ZONE)": Kind.TIMESTAMPTZ,
    "^(TIMESTAMP|DATETIME)": Kind.TIMESTAMP,
    "^DATE": Kind.DATE,
    "^TIME": Kind.TIME,
    "^UUID": Kind.UUID,
    "^JSON": Kind.JSON,
    "^(DEC|NUMERIC|NUMBER)": Kind.DECIMAL,
    r"INT(EGER|\d+)?\b": Kind.INTEGER,
    "CHAR|CLOB|TEXT": Kind.TEXT,
    "BLOB|BINARY|BYTEA": Kind.BINARY,
    "REAL|FLOA|DOUB": Kind.FLOAT,
}
# A name with TEXT in it keeps SQLite from reading the value as a number.
_DECLARED = {
    Kind.FLOAT: "REAL",
    Kind.BINARY: "BLOB",
    Kind.OTHER: "TEXT",
    Kind.UUID: "UUID_TEXT",
    Kind.JSON: "JSON_TEXT",
}
_STORAGE_CLASSES: dict[Kind, set[type]] = {Kind.BINARY: {bytes}, Kind.TEXT: {str}}
_NUMBER = r"^\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\s*$"


def parse(native: str) -> ColumnType:
    kind = next((kind for pattern, kind in _PATTERNS.items() if re.search(pattern, native.upper())), None)
    numbers = [int(number) for number in re.findall(r"(?<=[(,])\s*\d+", native)]
    size = 64 if kind in (Kind.INTEGER, Kind.FLOAT) else None
    scale = None
    if kind is Kind.DECIMAL and numbers:
        size, scale = [*numbers, 0][:2]
    elif kind in _CLOCKS:
        scale = max([6, *numbers])
    return ColumnType(kind or Kind.TEXT, size, scale, engine=ENGINE, native=native, inferred=kind is None)


def observed(type_: ColumnType, storage_classes: set[str]) -> ColumnType:
    """The type of a column that declares none, from its first values."""
    name = "REAL" if storage_classes == {"integer", "real"} else max(storage_classes, default="text")
    return replace(parse(name), native=type_.native, inferred=True)


def store(type_: ColumnType) -> ColumnType:
    if type_.engine == ENGINE:
        return type_
    if type_.kind is Kind.INTEGER and not parse("INTEGER").holds(type_):
        return parse("DECIMAL_TEXT(20,0)")
    if type_.kind is Kind.DECIMAL:
        if not type_.size or not 0 <= (type_.scale or 0) <= type_.size:
            return parse("DECIMAL_TEXT")
        name = "NUMERIC" if type_.size <= _REAL_DIGITS else "DECIMAL_TEXT"
        return parse(f"{name}({type_.size},{type_.scale})")
    finer = f"({type_.scale})" if (type_.scale or 0) > 6 else ""
    return parse(_DECLARED.get(type_.kind, type_.kind.upper()) + finer)


def _reads_numbers(type_: ColumnType) -> bool:
    """Whether the column's affinity turns text that looks like a number into one."""
    native = type_.native.upper()
    if "INT" in native:
        return True
    return native not in ("", "ANY") and not re.search("CHAR|CLOB|TEXT|BLOB", native)


def misfits(array: pa.Array, type_: ColumnType) -> Misfits:
    if not _reads_numbers(type_):
        return
    if type_.kind is Kind.DECIMAL and (type_.size or 99) > _REAL_DIGITS:
        yield each(as_text(array), _is_rounded, pa.bool_()), f"would be rounded by {type_}; DECIMAL_TEXT keeps it"
    elif is_text(array) and type_.kind not in NUMBERS:
        yield pc.match_substring_regex(array, _NUMBER), f"would be stored as a number by {type_}"


def _is_rounded(text: str) -> bool:
    return Decimal(str(_number(text))) != Decimal(text) and text != "NaN"


def from_cells(values: Sequence[Any], type_: ColumnType) -> pa.Array:
    classes = set(map(type, values)) - {type(None)}
    expected = _STORAGE_CLASSES.get(type_.kind, {int, float})
    strict = type_.inferred or bytes in classes or type_.kind is Kind.BINARY
    if strict and not classes <= expected:
        names = sorted(class_.__name__ for class_ in classes | expected)
        raise TypeError(f"it mixes {' and '.join(names)} values")
    if classes == {str} and type_.kind is not Kind.BINARY:
        return pa.array(values, pa.string())
    # Times stay as they were written, so that another SQLite file gets the same text.
    if str in classes or type_.kind in MOMENTS or type_.kind is Kind.TIME:
        return texts(values)
    return from_python(values, type_)


def to_cells(array: pa.Array, type_: ColumnType) -> list[Any]:
    if pa.types.is_floating(array.type) and pc.any(pc.is_nan(array)).as_py():  # SQLite would store NULL
        return ["NaN" if value != value else value for value in array.to_pylist()]
    if pa.types.is_decimal(array.type) or pa.types.is_temporal(array.type):
        array = as_text(array)
    cells: list[Any] = array.to_pylist()
    if is_text(array) and type_.kind in NUMBERS and (_reads_numbers(type_) or type_.inferred):
        return [cell and _number(cell) for cell in cells]
    return cells


def _number(text: str) -> int | float | str:
    """Python rounds correctly where SQLite's own parser may be off by a bit."""
    if re.fullmatch(r"-?\d+(\.0*)?", text):
        whole = int(text.partition(".")[0])
        if -(2**63) <= whole < 2**63:
            return whole
    return float(text) if re.match(_NUMBER, text) or text in ("inf", "-inf") else text


def instant(value: object) -> str | None:
    """Normalise an ISO time to UTC and one format, so that ``T``, offsets and fractions sort correctly."""
    if not isinstance(value, str) or value[4:5] != "-":
        return None
    try:
        moment = datetime.fromisoformat(value.removesuffix(" UTC"))
        if moment.tzinfo:
            moment = in_utc(moment).replace(tzinfo=None)
        return moment.isoformat(" ", "microseconds")
    except (ValueError, OverflowError):
        return None


def _as_text(value: object) -> str | None:
    """SQLite's own cast cuts a float to 15 digits."""
    if isinstance(value, bytes):
        return value.hex().upper()
    return None if value is None else str(value)


def _digits(value: object) -> str | None:
    """A decimal without trailing zeros. Widening a column's scale adds such zeros."""
    return None if value is None else re.sub(r"\.0*$|(\.\d*[1-9])0+$", r"\1", str(value))


def _hash(text: str | None) -> int | None:
    return None if text is None else int(hashlib.sha256(text.encode()).hexdigest()[:10], 16)


FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    "incload_instant": instant,
    "incload_spelling": _as_text,
    "incload_digits": _digits,
    "incload_hash": _hash,
}
