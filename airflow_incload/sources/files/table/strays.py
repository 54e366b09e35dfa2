"""Finds rows in the middle of a table that may not be data: subtotals, balances and headings."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from itertools import takewhile

import pyarrow.compute as pc

from airflow_incload.sources.files.table import labels
from airflow_incload.sources.files.table.blocks import RowBlock
from airflow_incload.sources.files.table.rows import Row
from airflow_incload.sources.files.table.shape import Shape
from airflow_incload.sources.files.table.totals import Sum

_MOST_EXAMINED = 200
"""The most rows to examine in one block. If more rows look like this, that is normal for the table."""


def may_be_total(shape: Shape, row: Row, found: Sum) -> bool:
    """Whether the row may be a total. Total is also a company's name, so its numbers or empty cells must agree."""
    is_beyond_chance = found.rows_above > 1 and not found.may_be_chance
    if found.is_close and (shape.is_misshapen(row) or is_beyond_chance):
        return bool(row.words) or found.rows_above > 1
    if shape.is_displaced(row):
        return labels.begins_as_total(row) or shape.lacks_cells(row)
    if labels.names_only_a_total(row) or labels.begins_as_total(row):
        return shape.lacks_required_cell(row) or _may_total_rows_below(shape, row)
    return bool(labels.total_word(row)) and _may_total_rows_below(shape, row)


def _may_total_rows_below(shape: Shape, row: Row) -> bool:
    """Whether the row is the table's first, and may be the total of those below it."""
    if row.number != shape.sample[0].number:
        return False
    below = list(takewhile(lambda other: not labels.names_a_total(other), shape.sample[1:]))
    return shape.outweighs(row, below, fewest=2)


def other_strays(shape: Shape, block: RowBlock) -> Iterator[tuple[Row, str]]:
    """The rows that lack a usual cell and do not read like data, each with what it may be, such as "a heading"."""
    filled = [block.columns[at].array.is_valid() for at in shape.columns if at in block.columns]
    if not any(each.false_count for each in filled):
        return
    lacks_cells = pc.invert(reduce(pc.and_, filled))
    cell_counts = reduce(pc.add, (each.cast("int16") for each in filled))
    is_lone = pc.equal(cell_counts, 1)
    is_labelled = block.mentions(shape.label_columns, labels.ANY_BALANCE_OR_MEAN, labels.ANY_BALANCE_OR_MEAN)
    places = pc.indices_nonzero(pc.and_(lacks_cells, pc.or_(is_lone, is_labelled)))
    for row in block.rows(places[:_MOST_EXAMINED].to_pylist()):
        if row.filled and (what := _possible_role(shape, row)):
            yield row, what


def _possible_role(shape: Shape, row: Row) -> str | None:
    if shape.is_lone_cell(row) and row.words:
        return "a heading" if shape.is_displaced(row) or row.first.endswith(":") else None
    lacks_amount = any(at not in row.filled for at in shape.columns.intersection(shape.summed))
    is_unusual = lacks_amount or shape.lacks_first(row) or shape.is_displaced(row)
    if is_unusual and labels.names_a_balance(row):
        return "a balance"
    if shape.is_displaced(row) and labels.begins_as_mean(row):
        return "a mean"
    return None
