"""Looks for a header below a preamble that is as wide as the table, and too long for ``find_header`` to search."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np
import pyarrow.compute as pc

from airflow_incload.sources.files.table.blocks import RowBlock
from airflow_incload.sources.files.table.header import MOST_ROWS_ABOVE
from airflow_incload.sources.files.table.header_signs import common_names, words_above_values
from airflow_incload.sources.files.table.rows import Row, has_gap, holds_values, usual_columns, usual_step

_ROWS_SEARCHED = 10_000
_MOST_COLUMNS = 10
_MOST_EXAMINED = 50
_ROWS_COMPARED = 10


def late_header(block: RowBlock) -> Row | None:
    """A row without numbers that seems to head the rows below it. ``block`` is the file's first."""
    count = min(len(block.numbers), _ROWS_SEARCHED)
    if count < MOST_ROWS_ABOVE or not block.columns:
        return None
    texts = [block.text(at)[:count].fill_null("") for at in list(block.columns)[:_MOST_COLUMNS]]
    numbers_by_column = (pc.match_substring_regex(each, r"^\W{0,3}\d") for each in texts)
    has_number = np.array(reduce(pc.or_, numbers_by_column))
    before_numbers = np.flatnonzero(~has_number[:-1] & has_number[1:])
    far_down = before_numbers[before_numbers >= MOST_ROWS_ABOVE - 1]
    # The table goes on to the end, so its header is among the last of these.
    for at in far_down[-_MOST_EXAMINED:].tolist():
        rows = block.rows(range(at - _ROWS_COMPARED, min(at + _ROWS_COMPARED, count)))
        above = rows[:_ROWS_COMPARED]
        row, *below = rows[_ROWS_COMPARED:]
        if _begins_a_table(above, row, below):
            return row
    return None


def _begins_a_table(above: Sequence[Row], row: Row, below: Sequence[Row]) -> bool:
    """Whether a row far down the file looks like a header.

    A row of data may also have words where the others have values, so at least three signs are required.
    """
    headed_columns = words_above_values(row, below)
    if not headed_columns or len(row.words) < len(usual_columns(below)):
        return False
    named_columns = common_names(row, [*above, *below])
    follows_gap = has_gap(above[-1], row, usual_step(above))
    values_begin_here = any(not holds_values(above, at) for at in headed_columns)
    signs = len(headed_columns) + len(named_columns) + [follows_gap, values_begin_here].count(True)
    return signs > 2 and (follows_gap or values_begin_here or len(named_columns) > 1)
