"""Converts key values from the binlog's bytes to text, and from that text back to SQL values."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Callable, Collection, Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

from airflow_incload.core.schema import Column, ColumnType, Kind
from airflow_incload.engines import statements
from airflow_incload.engines.changes import Key
from airflow_incload.engines.mysql import types
from airflow_incload.engines.mysql.log.rows import decimal_bytes
from airflow_incload.engines.statements import Expr, Sql, bind

_INTEGERS = {8: 1, 16: 2, 24: 9, 32: 3, 64: 8}
_STRINGS = (15, 252, 253, 254)
_EPOCH = datetime(1970, 1, 1)
_LONG_HEX = "longtext CHARACTER SET ascii"
_FROM_LONG_HEX = f"UNHEX(LEFT({{}}, {2**30}))"
"""No statement is longer than this, so LEFT cuts nothing. Without it, MariaDB's idea of the result's length overflows
to 0, and every key becomes empty wherever the optimizer stores it: in a subquery's cache, or in a temporary table."""


class KeyType(NamedTuple):
    codes: Collection[int]
    """The binlog type codes that such a column can have."""
    decode: Callable[[bytes], str]
    declared: str
    """The type that the server reads the text as."""
    value: str = "{}"
    """The SQL expression that converts it to the column's type."""


def key_type(type_: ColumnType) -> KeyType | None:
    """How to decode a key of this type, or None if that is not supported."""
    base = re.split(r"\W", type_.native)[0]
    size = type_.size or 0
    scale = type_.scale or 0
    collate = f" COLLATE {type_.collation}" if type_.collation else ""
    converted = f"CONVERT({{}} USING {type_.collation.partition('_')[0]}){collate}"
    if base in ("enum", "set"):
        labels = types.labels_of(type_.native)
        if any("?" in label for label in labels):  # the catalog shows ? for a character that it cannot encode
            return None
        declared = "text CHARACTER SET utf8mb4"
        if base == "enum":
            return KeyType([247], partial(_label, labels), declared, converted)
        return KeyType([248], partial(_members, labels), declared, converted)
    if base == "bit":
        return KeyType([16], lambda raw: str(int.from_bytes(raw)), "bigint unsigned")
    if base == "year":
        return KeyType([13], _year, "int")
    if base in ("uuid", "inet6", "inet4"):
        padded = partial(_padded, 4 if base == "inet4" else 16)
        return KeyType(_STRINGS, padded, "char(32)", f"CAST(UNHEX({{}}) AS {base})")
    if base == "binary":
        return KeyType(_STRINGS, partial(_padded, size), "text", "UNHEX({})")
    if base == "varbinary" or base.endswith("blob"):
        return KeyType(_STRINGS, bytes.hex, _LONG_HEX, _FROM_LONG_HEX)
    signed = not type_.unsigned
    return {
        Kind.INTEGER: KeyType(
            [_INTEGERS.get(size, 0)],
            lambda raw: str(int.from_bytes(raw, "little", signed=signed)),
            "bigint" if signed else "bigint unsigned",
        ),
        Kind.FLOAT: KeyType([4, 5], _float, "double"),
        Kind.DECIMAL: KeyType([246], partial(_decimal, size, scale), f"decimal({size},{scale})"),
        Kind.TEXT: KeyType(_STRINGS, bytes.hex, _LONG_HEX, converted.format(_FROM_LONG_HEX)),
        Kind.DATE: KeyType([10, 14], _date, "char(10)"),
        Kind.TIME: KeyType([19], partial(_time, scale), f"time({scale})"),
        Kind.TIMESTAMP: KeyType([18], partial(_datetime, scale), "char(26)"),
        Kind.TIMESTAMPTZ: KeyType([17], partial(_timestamp, scale), "char(26)"),
    }.get(type_.kind)


def listed(columns: Sequence[Column], keys: list[Key]) -> list[Expr]:
    key_types = [key_type(column.type) for column in columns]
    kinds = {f"_incload_key{n}": kind for n, kind in enumerate(key_types) if kind}
    declared = ", ".join(f"{name} {kind.declared} PATH '$[{n}]'" for n, (name, kind) in enumerate(kinds.items()))
    values = ", ".join(f"{kind.value.format(name)} AS {name}" for name, kind in kinds.items())
    query = Sql(f"SELECT {values} FROM JSON_TABLE(", bind(json.dumps(keys)), f", '$[*]' COLUMNS ({declared})) texts")
    return list(statements.subquery(query, "_incload_keys", kinds).c)


def _padded(size: int, raw: bytes) -> str:
    """The log leaves out trailing zero bytes."""
    return raw.ljust(size, b"\0").hex()


def _label(labels: Sequence[str], raw: bytes) -> str:
    return ["", *labels][int.from_bytes(raw, "little")]


def _members(labels: Sequence[str], raw: bytes) -> str:
    bits = int.from_bytes(raw, "little")
    return ",".join(label for place, label in enumerate(labels) if bits >> place & 1)


def _float(raw: bytes) -> str:
    return repr(struct.unpack("<f" if len(raw) == 4 else "<d", raw)[0] + 0.0)  # adding 0.0 turns -0.0 into 0.0


def _decimal(digits: int, scale: int, raw: bytes) -> str:
    """Groups of nine digits on either side of the point. A negative number has every bit flipped."""
    is_negative = raw[0] < 0x80
    data = bytes([raw[0] ^ 0x80]) + raw[1:]
    if is_negative:
        data = bytes(byte ^ 0xFF for byte in data)
    whole = digits - scale
    text = ""
    at = 0
    full_groups = [9] * (whole // 9 + scale // 9)
    for group in (whole % 9, *full_groups, scale % 9):
        if not group:
            continue
        end = at + decimal_bytes(group)
        text += str(int.from_bytes(data[at:end])).zfill(group)
        at = end
    sign = "-" if is_negative else ""
    point = "." if scale else ""
    return f"{sign}{text[:whole].lstrip('0') or 0}{point}{text[whole:]}"


def _year(raw: bytes) -> str:
    return str(raw[0] + 1900) if raw[0] else "0"


def _date(raw: bytes) -> str:
    number = int.from_bytes(raw, "little")
    return f"{number >> 9:04}-{number >> 5 & 15:02}-{number & 31:02}"


def _with_fraction(number: int, scale: int) -> tuple[int, str]:
    """Split a number into its whole part and its fraction of a second, which takes a byte for every two digits."""
    size = (scale + 1) // 2
    whole, fraction = divmod(number, 256**size)
    if not scale:
        return whole, ""
    return whole, f".{fraction:0{2 * size}}"[: scale + 1]


def _signed(raw: bytes) -> int:
    return int.from_bytes(raw) - (1 << (8 * len(raw) - 1))


def _time(scale: int, raw: bytes) -> str:
    number = _signed(raw)
    clock, fraction = _with_fraction(abs(number), scale)
    sign = "-" if number < 0 else ""
    return f"{sign}{clock >> 12:02}:{clock >> 6 & 63:02}:{clock & 63:02}{fraction}"


def _datetime(scale: int, raw: bytes) -> str:
    number, fraction = _with_fraction(_signed(raw), scale)
    year, month = divmod(number >> 22, 13)
    clock = f"{number >> 12 & 31:02}:{number >> 6 & 63:02}:{number & 63:02}"
    return f"{year:04}-{month:02}-{number >> 17 & 31:02} {clock}{fraction}"


def _timestamp(scale: int, raw: bytes) -> str:
    number = int.from_bytes(raw)
    seconds, fraction = _with_fraction(number, scale)
    if not number:
        return f"0000-00-00 00:00:00{fraction}"
    return f"{_EPOCH + timedelta(seconds=seconds)}{fraction}"
