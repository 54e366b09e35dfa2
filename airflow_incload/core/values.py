"""Arrow arrays for columns, and conversions between types that never alter a value."""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable, Sequence
from decimal import Context, Decimal, Inexact, InvalidOperation
from typing import Any

from airflow_incload.core.errors import DataError
from airflow_incload.core.lazy import pa, pc
from airflow_incload.core.schema import Column, ColumnType, Kind
from airflow_incload.core.stored import in_utc

_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
_ZONED = r"\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d(:?\d\d)?)$"


def misfits() -> tuple[type[Exception], ...]:
    """The exceptions that a conversion raises for a value that it cannot convert exactly."""
    return pa.ArrowException, ValueError, TypeError, ArithmeticError


def arrow_type(type_: ColumnType) -> pa.DataType:
    unit = "ns" if (type_.scale or 0) > 6 else "us"
    match type_.kind:
        case Kind.BOOLEAN:
            return pa.bool_()
        case Kind.INTEGER:
            bits = next(bits for bits in (8, 16, 32, 64) if bits >= (type_.size or 64))
            return pa.type_for_alias(f"{'u' if type_.unsigned else ''}int{bits}")
        case Kind.FLOAT:
            return pa.float32() if type_.size == 32 else pa.float64()
        case Kind.DECIMAL if type_.size and 0 <= (type_.scale or 0) <= type_.size <= 76:
            decimal = pa.decimal128 if type_.size <= 38 else pa.decimal256
            return decimal(type_.size, type_.scale or 0)
        case Kind.BINARY:
            return pa.binary()
        case Kind.DATE:
            return pa.date32()
        case Kind.TIME:
            return pa.time64(unit)
        case Kind.TIMESTAMP:
            return pa.timestamp(unit)
        case Kind.TIMESTAMPTZ:
            return pa.timestamp(unit, "UTC")
    return pa.string()


def type_of(arrow: pa.DataType) -> ColumnType:
    """The inverse of ``arrow_type``. Nested values count as JSON."""
    types = pa.types
    if types.is_dictionary(arrow):
        return type_of(arrow.value_type)
    if types.is_integer(arrow):
        return ColumnType(Kind.INTEGER, arrow.bit_width, unsigned=types.is_unsigned_integer(arrow))
    if types.is_floating(arrow):
        return ColumnType(Kind.FLOAT, max(arrow.bit_width, 32))
    if types.is_decimal(arrow):
        return ColumnType(Kind.DECIMAL, arrow.precision, arrow.scale)
    if types.is_timestamp(arrow) or types.is_time(arrow):
        scale = 9 if arrow.unit == "ns" else 6
        if types.is_time(arrow):
            return ColumnType(Kind.TIME, scale=scale)
        return ColumnType(Kind.TIMESTAMPTZ if arrow.tz else Kind.TIMESTAMP, scale=scale)
    if types.is_binary(arrow) or types.is_large_binary(arrow) or types.is_fixed_size_binary(arrow):
        return ColumnType(Kind.BINARY)
    if types.is_boolean(arrow):
        return ColumnType(Kind.BOOLEAN)
    if types.is_date(arrow):
        return ColumnType(Kind.DATE)
    if types.is_nested(arrow):
        return ColumnType(Kind.JSON)
    if pa.uuid().equals(arrow):
        return ColumnType(Kind.UUID)
    return ColumnType(Kind.TEXT)


def is_text(array: pa.Array) -> bool:
    return bool(pa.types.is_string(array.type))


def may_have(text: pa.Array, *parts: bytes) -> bool:
    """False only if no value contains any of the parts. Searching the raw buffer is quicker than testing each value."""
    _, offsets, data = text.buffers()
    ends = memoryview(offsets).cast("B").cast("i")
    content = b""
    if len(text) and data:
        start = ends[text.offset]
        end = ends[text.offset + len(text)]
        content = bytes(memoryview(data)[start:end])
    return any(part in content for part in parts)


def each(array: pa.Array, function: Callable[[Any], Any], type_: pa.DataType) -> pa.Array:
    """Apply a Python function to the values that are not NULL. Slow: for what Arrow has no kernel for."""
    return pa.array([None if value is None else function(value) for value in array.to_pylist()], type_)


def as_text(array: pa.Array) -> pa.Array:
    """The text form of values, from which ``convert`` gets them back."""
    if pa.types.is_timestamp(array.type) and array.type.tz:
        # Arrow looks the zone up for each value, which takes several times as long as this.
        naive = array.view(pa.timestamp(array.type.unit)).cast(pa.string())
        return pc.binary_replace_slice(naive, 2**30, 2**30, "+00:00")
    text = array.cast(pa.string())
    if pa.types.is_decimal(array.type) and array.type.scale > 6:  # Arrow writes 1E-7
        return each(text, lambda value: format(Decimal(value), "f"), pa.string())
    return text


def array_to_text(array: pa.Array) -> pa.Array:
    """Like ``as_text``, with bytes in hex, for the ledger and for people."""
    return each(array, bytes.hex, pa.string()) if pa.types.is_binary(array.type) else as_text(array)


def cells_to_text(chunk: pa.RecordBatch) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(list(map(array_to_text, chunk.columns)), chunk.schema.names)


def to_text(value: Any) -> str | None:
    """A Python value in the text form that ``cells_to_text`` gives."""
    if isinstance(value, bool | dict | list):
        return json.dumps(value)
    if isinstance(value, bytes):
        return value.hex()
    return None if value is None else str(value)


def from_text(values: Sequence[str | None], type_: ColumnType) -> pa.Array:
    text = pa.array(values, pa.string())
    try:
        return each(text, bytes.fromhex, pa.binary()) if type_.kind is Kind.BINARY else text
    except ValueError:
        raise DataError("Bytes must be written in hex, such as 00ff.") from None


def from_engine(array: pa.Array, type_: ColumnType) -> pa.Array:
    """Convert values as an engine returned them to the Arrow type of ``type_``. If any does not fit, return text."""
    wanted = arrow_type(type_)
    if array.type == wanted:
        return array
    try:
        plain = type_.kind in (Kind.INTEGER, Kind.FLOAT) or not is_text(array)
        return array.cast(wanted) if plain else _parse(array, wanted)
    except misfits():
        return as_text(array)


def from_python(values: Sequence[Any], type_: ColumnType) -> pa.Array:
    """Build an array from a driver's values. Arrow is not told the type, because it would cut 1.5 to 1."""
    if type_.kind is Kind.BINARY:
        return pa.array(values, pa.binary())
    try:
        array = pa.array(values)
        if array.null_count == len(array):
            return pa.nulls(len(array), arrow_type(type_))
        if pa.types.is_binary(array.type):
            raise TypeError("bytes among other values")
        return from_engine(array, type_) if is_text(array) else convert(array, type_)
    except misfits():
        if any(isinstance(value, bytes) for value in values):
            raise TypeError(f"it is of type {type_} but holds bytes") from None
        return texts(values)


def texts(values: Sequence[Any]) -> pa.Array:
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def to_python(array: pa.Array) -> list[Any]:
    """Like ``to_pylist``, which imports pandas for zoned timestamps. That import takes longer than a small load."""
    if pa.types.is_timestamp(array.type) and array.type.tz:
        return [moment and in_utc(moment) for moment in array.view(pa.timestamp(array.type.unit)).to_pylist()]
    values: list[Any] = array.to_pylist()
    return values


def chunk_of(columns: Sequence[Column], arrays: Sequence[pa.Array]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(list(arrays), [column.name for column in columns])


def convert(array: pa.Array, type_: ColumnType) -> pa.Array:
    """The same values in the Arrow type of ``type_``. Raises one of ``misfits`` if any would change."""
    wanted = arrow_type(type_)
    if pa.types.is_string(wanted):
        return _checked_text(as_text(array), type_.kind)
    if array.type == wanted:
        return array
    if is_text(array):
        return _parse(array, wanted)
    if pa.types.is_null(array.type):
        return array.cast(wanted)
    if pa.types.is_temporal(wanted) != pa.types.is_temporal(array.type):
        raise TypeError("a number has no unit of time")
    if pa.types.is_decimal(wanted) or pa.types.is_decimal(array.type):
        return _by_digits(array, wanted)
    converted = array.cast(wanted)
    back = converted.cast(array.type)
    if not back.equals(array):
        is_not_nan = pc.equal(array, array)
        if pc.any(pc.and_(pc.not_equal(back, array), is_not_nan)).as_py():
            raise ValueError("the value would be rounded")
    return converted


def convert_or_null(array: pa.Array, type_: ColumnType) -> pa.Array:
    """Like ``convert``, with NULL for values that do not fit. Arrow fails whole arrays, so this bisects."""
    try:
        return convert(array, type_)
    except misfits():
        if len(array) <= 1:
            return pa.nulls(len(array), arrow_type(type_))
    half = len(array) // 2
    return pa.concat_arrays([convert_or_null(part, type_) for part in (array[:half], array[half:])])


def _by_digits(array: pa.Array, wanted: pa.DataType) -> pa.Array:
    """Convert to or from a decimal. A float equals a decimal if both are written with the same digits."""
    if pa.types.is_integer(wanted) or (pa.types.is_decimal(wanted) and pa.types.is_decimal(array.type)):
        return array.cast(wanted)
    return _parse(array.cast(pa.string()), wanted)


def _parse(text: pa.Array, wanted: pa.DataType) -> pa.Array:
    if pa.types.is_timestamp(wanted):
        return _parse_timestamps(text, wanted)
    if pa.types.is_time(wanted):
        return pc.binary_replace_slice(text, 0, 0, "1970-01-01 ").cast(pa.timestamp(wanted.unit)).cast(wanted)
    if pa.types.is_decimal(wanted):
        return _parse_decimals(text, wanted)
    parsed = text.cast(wanted)
    if pa.types.is_integer(wanted) and not parsed.cast(pa.string()).equals(text):
        raise ValueError("the text is not a plain integer")
    if pa.types.is_floating(wanted):
        for before, after in zip(text.to_pylist(), parsed.cast(pa.string()).to_pylist(), strict=True):
            if before != after and after != "nan" and Decimal(before) != Decimal(after):
                raise ValueError("the value would be rounded")
    return parsed


def _parse_decimals(text: pa.Array, wanted: pa.DataType) -> pa.Array:
    # Arrow's parser overflows without an error when the scaled value has more digits than its integers.
    longest = pc.max(pc.binary_length(text)).as_py() or 0
    if longest + wanted.scale > 38 or may_have(text, b"e", b"E"):
        # It also drops digits wrongly: it turns 1e-40 into 0.1.
        exact = Context(wanted.precision, traps=[Inexact, InvalidOperation])
        unit = Decimal(1).scaleb(-wanted.scale)
        return each(text, lambda value: exact.quantize(Decimal(value), unit), wanted)
    return text.cast(wanted)


def _parse_timestamps(text: pa.Array, wanted: pa.DataType) -> pa.Array:
    """For a column without a zone, a time with an offset is converted to UTC. A zoned column requires the offset."""
    try:
        return text.cast(wanted)
    except pa.ArrowInvalid:
        if wanted.tz:
            raise
    zoned = pc.match_substring_regex(text, _ZONED)
    nothing = pa.nulls(len(text), pa.string())
    instants = pc.if_else(zoned, text, nothing).cast(pa.timestamp(wanted.unit, "UTC")).cast(wanted)
    return pc.coalesce(instants, pc.if_else(zoned, nothing, text).cast(wanted))


def _checked_text(text: pa.Array, kind: Kind) -> pa.Array:
    if kind is Kind.UUID and pc.all(pc.match_substring_regex(text, _UUID)).as_py() is False:
        return each(text, lambda value: str(uuid.UUID(value)), pa.string())
    if kind in (Kind.JSON, Kind.DECIMAL):
        check: Callable[[str], object] = json.loads if kind is Kind.JSON else Decimal
        for value in text.drop_null().to_pylist():
            check(value)
    return text
