"""COPY's binary form, built a column at a time. The server reads it about three times as fast as CSV."""

from __future__ import annotations

import math
from collections.abc import Sequence

from airflow_incload.core.lazy import np, pa, pc
from airflow_incload.core.schema import Column, ColumnType, Kind
from airflow_incload.core.values import arrow_type

HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
TRAILER = b"\xff\xff"
_NULL = b"\xff\xff\xff\xff"
_EPOCH_DAYS = 10_957  # PostgreSQL counts from the year 2000
_EPOCHS = {Kind.DATE: _EPOCH_DAYS, **dict.fromkeys([Kind.TIMESTAMP, Kind.TIMESTAMPTZ], _EPOCH_DAYS * 86_400 * 10**6)}


def encode(chunk: pa.RecordBatch, columns: Sequence[Column]) -> memoryview | None:
    """The rows in binary form, or None if some column needs the server's own parser."""
    pairs = list(zip(chunk.columns, (column.type for column in columns), strict=True))
    if not all(array.type == arrow_type(type_) and _is_plain(type_) for array, type_ in pairs):
        return None
    counts = _cells(np.full(chunk.num_rows, len(columns), ">i2"))
    fields = [field for array, type_ in pairs for field in _fields(array, type_)]
    rows = pc.binary_join_element_wise(counts, *fields, _constant(b""), null_handling="replace")
    return memoryview(rows.buffers()[2])[: rows.total_values_length]


def _is_plain(type_: ColumnType) -> bool:
    if type_.kind is Kind.DECIMAL:
        return type_.size is not None and 0 <= (type_.scale or 0) <= type_.size <= 38
    return type_.kind is not Kind.OTHER


def _fields(array: pa.Array, type_: ColumnType) -> list[pa.Array]:
    """Each value is its length and its bytes. NULL is a length of -1 alone."""
    if type_.kind in (Kind.TEXT, Kind.BINARY, Kind.JSON):
        data = array.cast(pa.binary())
        if type_.native == "jsonb":
            data = pc.binary_replace_slice(data, 0, 0, b"\1")  # jsonb's format version
        lengths = _cells(_numbers(pc.binary_length(data), "i4").astype(">i4"))
        return [_or_null(lengths, array, _NULL), data]
    values = _fixed(array, type_)
    framed = np.empty(len(array), [("length", ">i4"), ("value", values.dtype)])
    framed["length"] = values.dtype.itemsize
    framed["value"] = values
    return [_or_null(_cells(framed), array, _NULL)]


def _fixed(array: pa.Array, type_: ColumnType) -> np.ndarray:
    match type_.kind:
        case Kind.BOOLEAN:
            return _numbers(array.cast(pa.uint8()), "u1")
        case Kind.DECIMAL:
            return _decimals(array)
        case Kind.UUID:
            digits = _or_null(array.cast(pa.binary()), array, b"0" * 32)
            text = b"".join(digits.to_pylist()).replace(b"-", b"").decode()
            return np.frombuffer(bytes.fromhex(text), "V16")
    letter = "f" if type_.kind is Kind.FLOAT else "i"
    code = f"{letter}{array.type.byte_width}"
    numbers = _numbers(array, code)
    if type_.kind in _EPOCHS:
        numbers = numbers - _EPOCHS[type_.kind]
    return numbers.astype(f">{code}")


def _decimals(array: pa.Array) -> np.ndarray:
    """Groups of four digits around the point. The server drops the zero groups at either end."""
    precision = array.type.precision
    scale = array.type.scale
    before = math.ceil((precision - scale) / 4)
    after = math.ceil(scale / 4)
    words = np.frombuffer(array.buffers()[1], "u4").reshape(-1, 4)[array.offset :][: len(array)]
    negative = words[:, 3] >> 31
    # The magnitude, scaled up to fill its last group, in 32-bit limbs with the lowest first.
    factor = np.uint64(10 ** (4 * after - scale))
    limbs = []
    carry = negative * factor
    for place in range(math.ceil((before + after) * math.log2(10_000) / 32)):
        carry = carry + ((words[:, place] ^ -negative) * factor if place < 4 else 0)
        limbs.append(carry & 0xFFFFFFFF)
        carry >>= 32
    fields = np.empty((len(array), 4 + before + after), ">u2")
    fields[:, 0] = before + after
    fields[:, 1] = (before - 1) % 2**16
    fields[:, 2] = negative << 14
    fields[:, 3] = scale
    for group in range(before + after + 3, 3, -2):  # two at a time, from the last
        while len(limbs) > 1 and not limbs[-1].any():
            limbs.pop()
        rest = np.zeros(len(array), "u8")
        for place in reversed(range(len(limbs))):
            whole = rest << 32 | limbs[place]
            limbs[place] = whole // 10**8
            rest = whole - limbs[place] * 10**8
        high = rest // 10_000
        fields[:, group] = rest - high * 10_000
        if group > 4:
            fields[:, group - 1] = high
    return fields.view(f"V{fields.shape[1] * 2}").ravel()


def _numbers(array: pa.Array, code: str) -> np.ndarray:
    """The array's raw values, including the arbitrary ones at its NULLs."""
    return np.frombuffer(array.buffers()[1], code)[array.offset :][: len(array)]


def _cells(values: np.ndarray) -> pa.Array:
    offsets = np.arange(0, (len(values) + 1) * values.itemsize, values.itemsize, dtype="i4")
    return pa.Array.from_buffers(pa.binary(), len(values), [None, *map(pa.py_buffer, (offsets, values.view("u1")))])


def _constant(value: bytes) -> pa.Scalar:
    """Avoids ``pa.scalar``, which imports pandas."""
    offsets = pa.py_buffer(np.array([0, len(value)], "i4").tobytes())
    return pa.Array.from_buffers(pa.binary(), 1, [None, offsets, pa.py_buffer(value)])[0]


def _or_null(cells: pa.Array, original: pa.Array, null: bytes) -> pa.Array:
    return pc.if_else(original.is_valid(), cells, _constant(null)) if original.null_count else cells
