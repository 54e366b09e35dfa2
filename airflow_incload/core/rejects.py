"""Rows that cannot be loaded: bad ones (a broken record) and ugly ones (a value that does not fit)."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from airflow_incload.core.batch import BROKEN, FILE, ORIGIN, RAW, absent
from airflow_incload.core.children import as_lists, items_of, lengths_of, lists_column, lists_in
from airflow_incload.core.fit import Reject
from airflow_incload.core.lazy import pa, pc
from airflow_incload.core.schema import Column
from airflow_incload.core.values import cells_to_text, to_text

SHOWN = 5
LEFT_OUT = "_incload_left_out"
"""The field of a stored record that lists the fields that were too large for the ledger."""


@dataclass(frozen=True)
class Rejected:
    kind: str
    origin: str
    column_name: str | None
    reason: str
    record: str
    """A bad row as it was read, or an ugly row as a JSON object of text values, without the fields that it omits."""
    file: str | None = None

    def __str__(self) -> str:
        column = f", column {self.column_name}" if self.column_name else ""
        return f"{self.origin}{column}: {self.reason}"


def rejected_rows(
    chunk: pa.RecordBatch, columns: Sequence[Column], ugly: Sequence[Reject], rows_before: int
) -> dict[int, Rejected]:
    """The chunk's rejected rows, by their index in it."""
    reasons = {reject.row: reject for reject in reversed(ugly)}
    broken = pc.indices_nonzero(chunk[BROKEN].is_valid()).to_pylist() if BROKEN in chunk.schema.names else []
    if not (rows := sorted({*reasons, *broken})):
        return {}
    rejected = {}
    paths = [path for path, _ in lists_in(chunk)]
    for row, cells in zip(rows, _as_text(chunk.take(rows)).to_pylist(), strict=True):
        origin = cells.get(ORIGIN) or f"row {rows_before + row + 1:,}"
        if cells.get(BROKEN):
            rejected[row] = Rejected("bad", origin, None, cells[BROKEN], cells[RAW] or "", cells.get(FILE))
        else:
            record = _as_record(cells, columns, paths)
            rejected[row] = Rejected("ugly", origin, reasons[row].column, reasons[row].reason, record, cells.get(FILE))
    return rejected


def _as_record(cells: dict[str, Any], columns: Sequence[Column], child_paths: Sequence[str]) -> str:
    """A row as a JSON object, without the fields and the lists that its record omits."""
    fields = {}
    for column in columns:
        if column.name != FILE and cells.get(absent(column.name)) not in ("true", "1"):
            fields[column.name] = cells[column.name]
    for path in child_paths:
        if (children := cells[lists_column(path)]) is not None:
            fields[path] = children
    return json.dumps(fields, ensure_ascii=False)


def _as_text(chunk: pa.RecordBatch) -> pa.RecordBatch:
    """Convert every value to text, including the values of the rows' children."""
    children = {lists_column(path): lists for path, lists in lists_in(chunk)}
    texts = cells_to_text(chunk.drop_columns(list(children)))
    for name, lists in children.items():
        texts = texts.append_column(name, as_lists(cells_to_text(items_of(lists)), lengths_of(lists)))
    return texts


def shortened(row: Rejected, limit: int) -> Rejected:
    """Cut the row's record to at most ``limit`` bytes. It keeps its short fields, and is marked with ``LEFT_OUT``."""
    if len(row.record) * 4 <= limit or len(row.record.encode()) <= limit:
        return row
    if row.kind == "bad" or not (fields := record_fields(row.record)):
        return replace(row, record=f"{row.record[:1000]} ({LEFT_OUT}: the rest)")
    short = {name: value for name, value in fields.items() if len(json.dumps(value)) <= limit // (2 * len(fields))}
    record = short | {LEFT_OUT: [name for name in fields if name not in short]}
    return replace(row, record=json.dumps(record, ensure_ascii=False))


def describe_rejected(table: str, first: Sequence[Rejected], count: int) -> str:
    more = f"; and at least {count - SHOWN:,} more" if count > SHOWN else ""
    return f"{table} cannot take some rows: {'; '.join(map(str, first[:SHOWN]))}{more}."


def record_fields(record: str) -> dict[str, Any] | None:
    """The record's fields, or None if it is not a JSON object, as with a bad row that nobody has corrected."""
    try:
        fields = json.loads(record, parse_float=str)
    except ValueError:
        return None
    return fields if isinstance(fields, dict) else None


def text_fields(record: str) -> dict[str, str | None]:
    return {name: to_text(value) for name, value in (record_fields(record) or {}).items() if name != LEFT_OUT}
