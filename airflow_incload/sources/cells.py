"""Turns a column of records, of a DataFrame or of an Arrow batch into an Arrow array, without changing any value."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, auto
from itertools import chain
from json.encoder import encode_basestring
from typing import Any, TypeAlias
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.batch import CHUNK_BYTES, Chunks
from airflow_incload.core.chunks import joined, split
from airflow_incload.core.errors import DataError
from airflow_incload.core.schema import ColumnType, Kind
from airflow_incload.core.values import array_to_text, arrow_type, each, texts, type_of
from airflow_incload.sources.json_limits import MOST_LEVELS, TOO_DEEP


class Json(str):
    """A nested value, as JSON text."""

    __slots__ = ()


class Digits(str):
    """A number kept as the text in its file, so that it is not rounded."""

    __slots__ = ()


class TooDeepError(DataError):
    def __init__(self) -> None:
        super().__init__(f"A value {TOO_DEEP}, or contains itself; nothing was loaded.")


class Written(Enum):
    """How the source wrote some values, which decides what their text may be read as."""

    TYPED = auto()
    STRING = auto()
    """A string in JSON or in a dict, where a number or a boolean would have had its own type."""
    CELL = auto()
    """A text cell in a spreadsheet."""
    FIELD = auto()
    """A field in a delimited file. The next two members are for fields whose delimiter hints at the decimal mark."""
    AMID_COMMAS = auto()
    AMID_SEMICOLONS = auto()


Sort: TypeAlias = tuple[ColumnType, Written]

_PLAIN = {type(None), str, bool, int, float, Decimal, bytes, date, time, datetime, UUID, pd.Timestamp, Json, Digits}
_OBJECTS = (dict, Mapping)
"""A dict comes first, since the test for any mapping is slow."""
_NESTED = (dict, list, tuple, np.ndarray, Mapping)
_AS_TEXT = {Json: Kind.JSON, UUID: Kind.UUID, Decimal: Kind.DECIMAL, Digits: Kind.DECIMAL}
_ROWS_PER_DECODE = 64


@dataclass(frozen=True)
class Cells:
    array: pa.Array
    type: ColumnType | None
    """None if every value is NULL and the source states no type."""
    absent: pa.Array | None = None
    """True where a record omits the field."""
    written: Written = Written.TYPED
    parts: Sequence[Cells] = ()
    """If the values have several types, one part for each type. ``array`` then holds all the values as text."""


def json_constant(name: str) -> float | None:
    """For ``json.loads``. NaN usually stands for a missing number, so it must not make its column a float."""
    return None if name == "NaN" else float(name)


DECODER = json.JSONDecoder(parse_float=Digits, parse_int=Digits, parse_constant=json_constant)
from_json = DECODER.decode
"""Numbers stay as they were written, so that none is rounded."""


def guessed(kind: Kind) -> ColumnType:
    return ColumnType(kind, inferred=True)


def to_json(value: Any, levels: int = MOST_LEVELS) -> str:
    """Unlike ``json.dumps``, this writes a Decimal digit for digit."""
    if type(value) is str:
        return encode_basestring(value)
    if type(value) is Digits:
        return value
    if isinstance(value, _NESTED):
        if not levels:
            raise TooDeepError
        if not isinstance(value, _OBJECTS):
            return "[" + ",".join([to_json(item, levels - 1) for item in value]) + "]"
        members = [f"{encode_basestring(str(name))}:{to_json(item, levels - 1)}" for name, item in value.items()]
        return "{" + ",".join(members) + "}"
    if isinstance(value, str) and not isinstance(value, Enum):
        return encode_basestring(value)
    value = plain(value)
    if isinstance(value, float | Decimal):  # JSON has no NaN
        return str(value) if Decimal(value).is_finite() else f'"{value}"'
    if isinstance(value, bytes):
        value = value.hex()
    if isinstance(value, date | time):
        value = value.isoformat()
    return json.dumps(value, ensure_ascii=False, default=str)


def plain(value: Any) -> Any:
    """Convert a value to one of the classes that ``of_values`` handles."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, _NESTED):
        return Json(to_json(value))
    if value is pd.NA or value is pd.NaT:
        return None
    if isinstance(value, np.generic):
        return plain(pd.Timestamp(value) if isinstance(value, np.datetime64) else value.item())
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, datetime):
        return datetime.combine(value.date(), value.timetz())
    if isinstance(value, date):
        return date(value.year, value.month, value.day)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, str | timedelta):
        return str(value)
    raise DataError(f"A value of type {type(value).__name__} has no column type. Turn it into text or a number.")


def copied(value: Any, texts_seen: list[str], levels: int = MOST_LEVELS) -> Any:
    """A deep copy, so that later changes by the caller have no effect. All text in it is added to ``texts_seen``."""
    if type(value) not in _PLAIN:
        if not isinstance(value, _NESTED):
            return copied(plain(value), texts_seen)
        if not levels:
            raise TooDeepError
        if not isinstance(value, _OBJECTS):
            return [copied(item, texts_seen, levels - 1) for item in value]
        texts_seen += map(str, value)
        return {str(name): copied(item, texts_seen, levels - 1) for name, item in value.items()}
    if isinstance(value, str):
        texts_seen.append(value)
    elif isinstance(value, bytes):
        texts_seen.append(value.hex())
    return value


def of_values(values: Sequence[Any], strings: Written = Written.TYPED) -> Cells:
    classes = set(map(type, values)) - {type(None)}
    if not classes <= _PLAIN:
        return of_values(list(map(plain, values)), strings)
    if not classes:
        return Cells(pa.nulls(len(values)), None)
    if len(classes) == 1 and not issubclass(next(iter(classes)), datetime | time):
        return _of_one_sort(values, strings)
    sorts = list(map(_sort, values))
    parts = []
    for wanted in dict.fromkeys(filter(None, sorts)):
        of_this_sort = [value if sort == wanted else None for value, sort in zip(values, sorts, strict=True)]
        parts.append(_of_one_sort(of_this_sort, strings))
    if len(parts) == 1:
        return parts[0]
    return Cells(pc.coalesce(*(array_to_text(part.array) for part in parts)), guessed(Kind.TEXT), parts=parts)


def _sort(value: Any) -> object:
    """Groups values by class, and times also by whether they have a zone. Arrow would take them all for UTC."""
    if isinstance(value, datetime | time):
        return type(value), value.tzinfo is None
    return None if value is None else type(value)


def _of_one_sort(values: Sequence[Any], strings: Written) -> Cells:
    sample = next(value for value in values if value is not None)
    if type(sample) is str:
        return Cells(pa.array(values, pa.string()), guessed(Kind.TEXT), written=strings)
    if kind := _AS_TEXT.get(type(sample)):
        return Cells(pa.array(values, pa.string()) if isinstance(sample, str) else texts(values), guessed(kind))
    if isinstance(sample, time) and sample.tzinfo:
        return Cells(texts(values), guessed(Kind.TEXT))
    wanted = None
    if isinstance(sample, datetime):
        has_nanoseconds = any(getattr(value, "nanosecond", 0) for value in values)
        wanted = pa.timestamp("ns" if has_nanoseconds else "us", "UTC" if sample.tzinfo else None)
    try:
        cells = of_array(pa.array(values, wanted), inferred=True)
    except OverflowError:
        return Cells(texts(values), guessed(Kind.DECIMAL))
    # As text, so that a text column gets no trailing zeros.
    is_shown = strings is Written.CELL and isinstance(sample, datetime | time)
    return replace(cells, array=texts(values)) if is_shown else cells


def of_array(array: pa.Array | pa.ChunkedArray, *, inferred: bool) -> Cells:
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if pa.types.is_null(array.type):
        return Cells(array, None)
    if pa.types.is_duration(array.type) or pa.types.is_interval(array.type):
        array = each(array, str, pa.string())
    type_ = replace(type_of(array.type), inferred=inferred)
    if type_.kind is Kind.JSON:
        documents = [to_json(_nested(value)) if value.is_valid else None for value in array]
        return Cells(pa.array(documents, pa.string()), type_)
    if type_.kind is Kind.UUID:
        return Cells(each(array, str, pa.string()), type_)
    return Cells(array.cast(arrow_type(type_)), type_)


def _nested(value: pa.Scalar) -> Any:
    """Like ``as_py``, but a time outside Python's range of years becomes text."""
    try:
        return value.as_py()
    except (OverflowError, ValueError):
        if isinstance(value, pa.StructScalar):
            return {name: _nested(value[name]) for name in value}
        if isinstance(value, pa.ListScalar):
            return list(map(_nested, value.values))
        zone = "+00:00" if getattr(value.type, "tz", None) else ""
        return f"{np.datetime64(value.value, getattr(value.type, 'unit', 'D'))}{zone}"


def of_frame(frame: pd.DataFrame) -> dict[str, Cells]:
    """A frame's columns, including a named index. Outside Arrow-backed types, NaN means NULL, as in pandas."""
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    names = list(map(str, frame.columns))
    check_names(names)
    columns = {}
    for name, (_, series) in zip(names, frame.items(), strict=True):
        if series.dtype == object:
            values = [None if missing else plain(value) for value, missing in zip(series, series.isna(), strict=True)]
            columns[name] = of_values(values)
        else:
            columns[name] = of_array(pa.array(series), inferred=True)
    return columns


def split_frame(frame: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Halve the frame until each part is about one chunk. Categories do not count, as halving keeps them all."""
    size = frame.memory_usage(deep=True).sum()
    categories = frame.iloc[:0].memory_usage(deep=True).sum()
    if len(frame) <= 1 or size - categories <= 2 * CHUNK_BYTES:
        yield frame
        return
    middle = len(frame) // 2
    yield from split_frame(frame.iloc[:middle])
    yield from split_frame(frame.iloc[middle:])


def in_chunks(schema: pa.Schema, batches: Chunks) -> Iterator[pa.RecordBatch]:
    """The batches, resized to chunks and with dictionaries decoded. Even without rows, one chunk gives the columns."""
    decoded = pa.schema(map(_without_dictionary, schema))
    if decoded != schema:
        batches = _decoded(batches, decoded)
    empty = pa.record_batch([pa.nulls(0, field.type) for field in decoded], schema=decoded)
    return split(joined(chain([empty], batches)))


def _without_dictionary(field: pa.Field) -> pa.Field:
    return field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field


def _decoded(batches: Chunks, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """Decode a few rows at a time, because the decoded size is not known."""
    for batch in batches:
        for start in range(0, len(batch), _ROWS_PER_DECODE):
            yield batch[start : start + _ROWS_PER_DECODE].cast(schema)


def check_names(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise DataError(f"More than one column is named {repeated}. Rename or drop one.")
