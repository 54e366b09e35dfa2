"""Turns a small result's text into the values that Arrow would give. Importing Arrow takes longer than a small load."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Any

from airflow_incload.core.lazy import pa
from airflow_incload.core.schema import Column, ColumnType, Kind
from airflow_incload.core.stored import in_utc
from airflow_incload.core.values import to_python
from airflow_incload.engines.postgres import copy


def decode(rows: Sequence[Sequence[str | None]], columns: Sequence[Column]) -> list[dict[str, Any]]:
    if not rows:
        return []
    by_column = zip(*rows, strict=True)
    values = [_values(texts, column.type) for texts, column in zip(by_column, columns, strict=True)]
    names = [column.name for column in columns]
    return [dict(zip(names, row, strict=True)) for row in zip(*values, strict=True)]


def _values(texts: Sequence[str | None], type_: ColumnType) -> list[Any]:
    if parse := _PARSERS.get(type_.kind):
        with suppress(ValueError):  # such as infinity, or a year that Python lacks
            return [None if text is None else parse(text) for text in texts]
    return to_python(copy.typed(pa.array(texts, pa.string()), type_))


def _timestamp(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    if moment.tzinfo:
        raise ValueError("it has an offset")
    return moment


def _instant(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    if not moment.tzinfo:
        raise ValueError("it has no offset")
    return in_utc(moment)


_PARSERS: dict[Kind, Callable[[str], Any]] = {
    Kind.INTEGER: int,
    Kind.TEXT: str,
    Kind.UUID: str,
    Kind.DATE: date.fromisoformat,
    Kind.TIMESTAMP: _timestamp,
    Kind.TIMESTAMPTZ: _instant,
}
"""For the usual keys and cursors."""
