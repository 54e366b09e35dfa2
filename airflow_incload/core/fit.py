"""Checks each value against the column that it goes to, before any database can round or cut it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from airflow_incload.core import money
from airflow_incload.core.batch import absent
from airflow_incload.core.chunks import too_large
from airflow_incload.core.lazy import pa, pc
from airflow_incload.core.schema import MOMENTS, NUMBERS, TEXT, Column, ColumnType, Kind
from airflow_incload.core.stream import digest
from airflow_incload.core.values import arrow_type, as_text, convert_or_null, from_engine, is_text

REQUIRED = "is not allowed in a key or required column"
Misfits = Iterator[tuple["pa.BooleanArray", str]]
"""For each check, a mask of the values that fail it, and the reason to show after such a value."""
Refusals = Iterator[tuple[str, "pa.BooleanArray", str]]
"""Like ``Misfits``, with the column's name first."""


def refused(column: str) -> str:
    """The name of the extra column in a chunk that says why the table would refuse a value of ``column``."""
    return f"_incload_refused_{digest(column, length=8)}"


class Limits(Protocol):
    """An engine's limits on values, beyond those that the column types state."""

    def literals(self, type_: ColumnType) -> Sequence[str]:
        """Values that have no Arrow form, but that the engine accepts as text, such as ``infinity``."""

    def as_lists(self, text: pa.Array, type_: ColumnType) -> pa.ListArray | None:
        """Split arrays into their elements, with NULL for a malformed one. None if the engine takes arrays as text."""

    def misfits(self, array: pa.Array, type_: ColumnType) -> Misfits: ...

    def refusals(self, rows: pa.RecordBatch, columns: Sequence[Column]) -> Refusals:
        """The values that the engine refuses even when the source column has the same type."""


@dataclass(frozen=True)
class Reject:
    row: int
    """Counts from 0 within the chunk."""
    column: str
    reason: str


def fit(
    chunk: pa.RecordBatch, pairs: Sequence[tuple[Column, Column]], limits: Limits, may_omit: Collection[str] = ()
) -> tuple[pa.RecordBatch, list[Reject]]:
    """Convert each source column to its target's type. Rejected rows stay in the chunk, for the caller to drop.

    :param may_omit: Required columns that a record may leave out, since a stored row has a value for them.
    """
    arrays = []
    failures = []
    for source, target in pairs:
        original = chunk.column(source.name)
        array, misfits = _fit_array(original, source.type, target.type, limits)
        misfits += too_large(original)
        if not target.nullable and original.null_count:
            nulls = original.is_null()
            if source.sparse and target.name in may_omit:
                nulls = pc.and_not(nulls, chunk[absent(source.name)])
            misfits.append((nulls, REQUIRED))
        if refused(source.name) in chunk.schema.names:
            reasons = chunk[refused(source.name)]
            misfits += [(pc.equal(reasons, reason), reason) for reason in reasons.drop_null().unique().to_pylist()]
        failures += [(target.name, mask, reason) for mask, reason in misfits]
        arrays.append(array)
    fitted = pa.RecordBatch.from_arrays(arrays, [target.name for _, target in pairs])
    originals = {target.name: chunk.column(source.name) for source, target in pairs}
    failures += limits.refusals(fitted, [target for _, target in pairs])
    rejects = []
    for name, mask, reason in failures:
        for row in pc.indices_nonzero(mask).to_pylist():
            rejects.append(Reject(row, name, f"{_show(originals[name], row)} {reason}"))
    return fitted, sorted(rejects, key=lambda reject: reject.row)


def _fit_array(
    array: pa.Array, source: ColumnType, target: ColumnType, limits: Limits
) -> tuple[pa.Array, list[tuple[pa.BooleanArray, str]]]:
    if source.same_as(target):
        return array, []
    if is_text(array) and (lists := limits.as_lists(array, target)) is not None:
        return _fit_lists(array, lists, source, target, limits)
    if source.amount and target.kind in NUMBERS:
        array = money.as_number(array, source.scale or 0)
    literal = None
    if is_text(array) and (literals := limits.literals(target)):
        literal = pc.is_in(array, pa.array(literals))
    ordinary = array if literal is None else pc.if_else(literal, None, array)
    zoneless = target.kind is Kind.TIMESTAMPTZ and source.kind in MOMENTS and not source.inferred
    converted = convert_or_null(ordinary, replace(target, kind=Kind.TIMESTAMP) if zoneless else target)
    converted = converted.cast(arrow_type(target))
    misfits = [*_too_big(converted, target), *limits.misfits(converted, target)]
    if converted.null_count > ordinary.null_count:
        misfits.append((pc.and_(converted.is_null(), ordinary.is_valid()), f"cannot be stored exactly as {target}"))
    if literal is not None and literal.true_count:
        converted = pc.if_else(literal, array, as_text(converted))
    return converted, misfits


def _fit_lists(
    text: pa.Array, lists: pa.ListArray, source: ColumnType, target: ColumnType, limits: Limits
) -> tuple[pa.Array, list[tuple[pa.BooleanArray, str]]]:
    """Convert arrays, checking each element like the value of an ordinary column."""
    assert target.element
    elements = lists.values
    if source.element and is_text(elements):
        elements = from_engine(elements, source.element)
    fitted, bad_elements = _fit_array(elements, source.element or TEXT, target.element, limits)
    misfits = [(pc.and_(lists.is_null(), text.is_valid()), "is not a list of one dimension that is numbered from 1")]
    for mask, reason in bad_elements:
        rows = pc.list_parent_indices(lists).filter(mask)
        misfits.append((pc.is_in(pa.array(range(len(lists))), rows), f"has an element that {reason}"))
    return pa.ListArray.from_arrays(lists.offsets, fitted, mask=lists.is_null()), misfits


def _too_big(array: pa.Array, type_: ColumnType) -> Misfits:
    if type_.labels:
        known = pc.is_in(array, pa.array(type_.labels))
        yield pc.and_(pc.invert(known), array.is_valid()), f"is not a label of {type_}"
    elif type_.kind in (Kind.TEXT, Kind.BINARY) and type_.size is not None:
        if (pc.max(pc.binary_length(array)).as_py() or 0) > type_.size:  # much quicker than counting characters
            length = pc.utf8_length if type_.kind is Kind.TEXT else pc.binary_length
            yield pc.greater(length(array), type_.size), f"is too long for {type_}"
    elif type_.kind is Kind.INTEGER and type_.size != array.type.bit_width:
        low, high = type_.integer_range
        yield pc.or_(pc.less(array, low), pc.greater(array, high)), f"is out of range for {type_}"
    elif type_.kind in (Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ) and (type_.scale or 0) < 6:
        step = 10 ** (6 - (type_.scale or 0))
        ticks = array.view(pa.int64())
        yield (
            pc.not_equal(pc.multiply(pc.divide(ticks, step), step), ticks),
            f"has more fractional seconds than {type_} can hold",
        )


def _show(array: pa.Array, row: int) -> str:
    if not array[row].is_valid:
        return "NULL"
    cell = array[row : row + 1]
    if not pa.types.is_binary(cell.type):
        cell = as_text(cell)
    shown = repr(cell[0].as_py()[:100])
    return shown if len(shown) <= 60 else f"{shown[:57]}..."
