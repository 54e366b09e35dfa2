"""One column of Python values, of a DataFrame or of an Arrow batch, as an array and its type. No value changes."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.errors import DataError
from airflow_incload.core.schema import NUMBERS, ColumnType, Kind
from airflow_incload.core.values import arrow_type, as_text, each, is_text, texts, type_of


class Json(str):
    """A nested value, as JSON text."""


class Digits(str):
    """A number as its file has it, so that it is not rounded."""


_PLAIN = frozenset({type(None), str, bool, int, float, Decimal, bytes, date, time, datetime, UUID, pd.Timestamp, Json})
_AS_TEXT = {Json: Kind.JSON, UUID: Kind.UUID, Decimal: Kind.DECIMAL}


@dataclass(frozen=True)
class Cells:
    array: pa.Array
    type: ColumnType | None
    """None when nothing tells, since every value is NULL."""
    absent: pa.Array | None = None
    """True where a record omits the field."""


def guessed(kind: Kind) -> ColumnType:
    return ColumnType(kind, inferred=True)


def to_json(value: Any) -> str:
    """Unlike ``json.dumps``, this writes a Decimal digit for digit."""
    if isinstance(value, str) and not isinstance(value, Enum):
        is_number = isinstance(value, Digits) and value[-1].isdigit()
        return value if is_number else json.dumps(value, ensure_ascii=False)
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{to_json(str(name))}:{to_json(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple | np.ndarray):
        return "[" + ",".join(map(to_json, value)) + "]"
    value = plain(value)
    if isinstance(value, float | Decimal):  # JSON has no NaN
        return str(value) if Decimal(value).is_finite() else f'"{value}"'
    if isinstance(value, bytes):
        value = value.hex()
    return json.dumps(value.isoformat() if isinstance(value, date | time) else value, ensure_ascii=False, default=str)


def plain(value: Any) -> Any:
    """A value as one of the few classes that ``of_values`` knows."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Mapping | list | tuple | np.ndarray):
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
    if isinstance(value, str):
        return str(value)
    raise DataError(f"A value of type {type(value).__name__} has no column type. Turn it into text or a number.")


def of_values(name: str, values: Sequence[Any]) -> Cells:
    """``values`` are ``plain``. Where their classes differ, the array is text."""
    sorts = [_sort(value) for value in values]
    if not (found := set(sorts) - {None}):
        return Cells(pa.nulls(len(values)), None)
    if len(found) == 1:
        return _of_one_sort(values)
    parts = [_of_one_sort([v if s == sort else None for v, s in zip(values, sorts, strict=True)]) for sort in found]
    kind = common_kind(name, {part.type.kind for part in parts if part.type})
    return Cells(pc.coalesce(*(as_json(p) if kind is Kind.JSON else as_text(p.array) for p in parts)), guessed(kind))


def _sort(value: Any) -> object:
    """Arrow would put times with and without a zone into one array, as if all were in UTC."""
    if isinstance(value, datetime | time):
        return type(value), value.tzinfo is None
    return None if value is None else type(value)


def _of_one_sort(values: Sequence[Any]) -> Cells:
    sample = next(value for value in values if value is not None)
    if kind := _AS_TEXT.get(type(sample)):
        return Cells(texts(values), guessed(kind))
    if isinstance(sample, time) and sample.tzinfo:
        return Cells(texts(values), guessed(Kind.TEXT))
    if isinstance(sample, datetime):
        finer = any(getattr(value, "nanosecond", 0) for value in values)
        wanted = pa.timestamp("ns" if finer else "us", sample.tzinfo and "UTC")
        return of_array("", pa.array(values, wanted), inferred=True)
    try:
        return of_array("", pa.array(values), inferred=True)
    except OverflowError:
        return Cells(texts(values), guessed(Kind.DECIMAL))


def common_kind(name: str, kinds: set[Kind]) -> Kind:
    """The kind of a column that has values of all these."""
    if len(kinds) == 1:
        return next(iter(kinds))
    if Kind.BINARY in kinds:
        raise DataError(f"The column {name} mixes {' and '.join(sorted(kinds))} values. Decode the bytes.")
    if kinds <= NUMBERS:
        return Kind.FLOAT if Kind.FLOAT in kinds else Kind.DECIMAL
    return Kind.JSON if Kind.JSON in kinds else Kind.TEXT


def as_json(cells: Cells) -> pa.Array:
    if cells.type and cells.type.kind in (Kind.JSON, *NUMBERS) and is_text(cells.array):
        return cells.array
    return each(cells.array, to_json, pa.string())


def of_array(name: str, array: pa.Array | pa.ChunkedArray, *, inferred: bool) -> Cells:
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if pa.types.is_null(array.type):
        return Cells(array, None)
    if pa.types.is_duration(array.type) or pa.types.is_interval(array.type):
        raise DataError(f"The column {name} holds durations, which have no column type. Turn them into seconds.")
    type_ = replace(type_of(array.type), inferred=inferred)
    if type_.kind in (Kind.JSON, Kind.UUID):
        return Cells(each(array, to_json if type_.kind is Kind.JSON else str, pa.string()), type_)
    return Cells(array.cast(arrow_type(type_)), type_)


def of_frame(frame: pd.DataFrame) -> dict[str, Cells]:
    """A named index counts as columns. Outside Arrow-backed types NaN means NULL, as it does to pandas."""
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    check_names(list(map(str, frame.columns)))
    columns = {}
    for name, series in zip(map(str, frame.columns), (series for _, series in frame.items()), strict=True):
        if series.dtype == object:
            values = [None if missing else plain(v) for v, missing in zip(series, series.isna(), strict=True)]
            columns[name] = of_values(name, values)
        else:
            columns[name] = of_array(name, pa.array(series), inferred=True)
    return columns


def check_names(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise DataError(f"More than one column is named {repeated}. Rename or drop one.")
