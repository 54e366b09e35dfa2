"""Decodes row events. It returns the wanted columns as raw bytes, and skips the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from airflow_incload.engines.mysql.log.events import HEADER, UnreadableError, inflated, packed

INSERT, UPDATE, DELETE = range(3)
ROW_EVENTS = {
    first + operation: (operation, has_extras, is_compressed)
    for first, has_extras, is_compressed in (
        (23, False, False),
        (30, True, False),
        (166, False, True),
        (169, True, True),
    )
    for operation in (INSERT, UPDATE, DELETE)
}
"""By event type: the operation, whether the event has extra data, and whether it is compressed."""
NULL = object()
Image: TypeAlias = list[object]
"""The wanted values of one version of a row: bytes, ``NULL``, or None where the event leaves one out."""

_FIXED = {1: 1, 2: 2, 3: 4, 6: 0, 8: 8, 9: 3, 10: 3, 13: 1, 14: 3}
_CLOCKS = {17: 4, 18: 5, 19: 3}
_FLOATS = (4, 5)
_BLOBS = (140, 242, 245, 252, 255)
_VARCHARS = (15, 141, 253)
_BIT = 16
_DECIMAL = 246
_STRING = 254
_ENUM = 247
_SET = 248


class StoredColumn(NamedTuple):
    """How a column is stored: in ``size`` bytes, or after a length that takes ``prefix`` bytes."""

    code: int
    size: int = 0
    prefix: int = 0


def decimal_bytes(digits: int) -> int:
    return digits // 9 * 4 + (0, 1, 1, 2, 2, 3, 3, 4, 4)[digits % 9]


def table_of(table_map: bytes) -> tuple[bytes, bytes, int]:
    """The schema, the table, and where its columns begin."""
    at = HEADER + 8
    middle = at + table_map[at] + 2
    end = middle + table_map[middle] + 2
    return table_map[at + 1 : middle - 1], table_map[middle + 1 : end - 1], end


def fields_of(table_map: bytes, at: int) -> list[StoredColumn]:
    count, at = packed(table_map, at)
    _, details_at = packed(table_map, at + count)
    details = iter(table_map[details_at:])
    try:
        return [_field(code, details) for code in table_map[at : at + count]]
    except StopIteration:
        raise UnreadableError("a table's description is cut short") from None


def _field(code: int, details: Iterator[int]) -> StoredColumn:
    if code in _FIXED:
        return StoredColumn(code, _FIXED[code])
    if code in _FLOATS:
        return StoredColumn(code, next(details))
    if code in _CLOCKS:
        return StoredColumn(code, _CLOCKS[code] + (next(details) + 1) // 2)
    if code in _BLOBS:
        return StoredColumn(code, prefix=next(details))
    if code not in (*_VARCHARS, _BIT, _DECIMAL, _STRING):  # such as MySQL 5.5's times, whose size is not logged
        raise UnreadableError(f"a column has type {code}, whose size in the log is unknown")
    first = next(details)
    second = next(details)
    if code == _BIT:
        return StoredColumn(code, second + 1 if first else second)  # whole bytes, and one more for any spare bits
    if code == _DECIMAL:
        return StoredColumn(code, decimal_bytes(max(first - second, 0)) + decimal_bytes(second))
    if code == _STRING and first in (_ENUM, _SET):
        return StoredColumn(first, second)
    if code == _STRING:
        is_long = first & 0x30 != 0x30
    else:
        is_long = second > 0
    return StoredColumn(code, prefix=2 if is_long else 1)


class _Layout:
    """Reads the row images that contain one particular set of columns."""

    def __init__(self, fields: Sequence[StoredColumn], wanted: Sequence[int], present: int) -> None:
        self.columns = [
            (field, wanted.index(place) if place in wanted else -1)
            for place, field in enumerate(fields)
            if present >> place & 1
        ]
        self.null_bytes = (len(self.columns) + 7) // 8
        self.count = len(wanted)
        self.steps = lru_cache(maxsize=1024)(self._steps)

    def _steps(self, nulls: bytes) -> tuple[Image, list[tuple[int, int, int, int]], int]:
        """Plan how to read a row with these NULLs. For speed, adjacent unwanted values of fixed size are one skip."""
        is_null = int.from_bytes(nulls, "little")
        steps = []
        skip = 0
        blank: Image = [None] * self.count
        for number, (field, slot) in enumerate(self.columns):
            if is_null >> number & 1:
                if slot >= 0:
                    blank[slot] = NULL
            elif field.prefix or slot >= 0:
                steps.append((skip, field.prefix, field.size, slot))
                skip = 0
            else:
                skip += field.size
        return blank, steps, skip

    def read(self, data: bytes, start: int) -> tuple[Image, int]:
        at = start + self.null_bytes
        blank, steps, rest = self.steps(data[start:at])
        image = blank.copy()
        for skip, prefix, size, slot in steps:
            at += skip + prefix
            if prefix == 1:
                size = data[at - 1]
            elif prefix == 2:
                size = data[at - 2] | data[at - 1] << 8
            elif prefix:
                size = int.from_bytes(data[at - prefix : at], "little")
            if slot >= 0:
                image[slot] = data[at : at + size]
            at += size
        return image, at + rest


class RowDecoder:
    """Decodes the row events of one table map. ``wanted`` has the indexes of the columns to return."""

    def __init__(self, fields: Sequence[StoredColumn], wanted: Sequence[int]) -> None:
        self.width = len(fields)
        self._layout = lru_cache(maxsize=64)(lambda present: _Layout(fields, wanted, int.from_bytes(present, "little")))

    def rows(self, event: bytes) -> Iterator[tuple[Image, Image | None]]:
        """Each row's image, with its new image for an update and None otherwise."""
        operation, has_extras, is_compressed = ROW_EVENTS[event[4]]
        at = HEADER + 8
        if has_extras:
            at += event[at] | event[at + 1] << 8
        width, at = packed(event, at)
        if width != self.width:
            raise UnreadableError("a row's column count differs from its table's")
        size = (width + 7) // 8
        first = self._layout(event[at : at + size])
        at += size
        second = None
        if operation == UPDATE:
            second = self._layout(event[at : at + size])
            at += size
        data = event
        if is_compressed:
            data = inflated(event[at:])
            at = 0
        if not first.columns:
            raise UnreadableError("a row has none of its columns")
        read = first.read
        end = len(data)
        after = None
        while at < end:
            image, at = read(data, at)
            if second:
                after, at = second.read(data, at)
            yield image, after
        if at > end:
            raise UnreadableError("a row is cut short")
