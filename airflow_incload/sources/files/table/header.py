"""Finds the header among a file's first rows.

The first row is taken for the header. Each later row is then compared with the header so far, and replaces it if it
looks more like one. If the comparison is not clear, the load stops and asks the user to set ``header``.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from airflow_incload.core.errors import DataError
from airflow_incload.sources.files.options import Options
from airflow_incload.sources.files.table.header_comparison import HeaderChoice, HeaderComparison
from airflow_incload.sources.files.table.header_signs import cell_like_data, lacks_first_names
from airflow_incload.sources.files.table.rows import Row, has_gap, usual_columns, usual_step

MOST_ROWS_ABOVE = 60


def find_header(file: str, rows: Sequence[Row], options: Options) -> Row | None:
    """The header row, or None for a blank file. If the user lists the column names, this is the first row of data."""
    rows = [row for row in rows if row.filled and row.number >= (options.header_line or 0)]
    if not rows:
        return None
    if options.header_line or options.column_names:
        return rows[0]
    return known_header(rows, options.known_names) or _guess_header(file, rows, with_text=not options.columns.hidden)


def known_header(rows: Sequence[Row], names: Collection[str]) -> Row | None:
    """The row that names most of the columns of earlier loads, if there is one. ``names`` are in lower case."""

    def count_known(row: Row) -> int:
        return len({text.lower() for text in row.filled.values()}.intersection(names))

    if not names or not rows:
        return None
    best = max(rows[:MOST_ROWS_ABOVE], key=count_known)
    names_most = count_known(best) * 2 > max(len(best.filled), len(names))
    return best if names_most else None


def _guess_header(file: str, rows: Sequence[Row], with_text: bool) -> Row:
    """The row that looks most like a header. Raises if another row is as likely, or if the best one looks like data.

    :param with_text: Whether an error may quote cells. It must not if they may hold hidden values.
    """
    header_at = 0
    rival = None
    step = usual_step(rows)
    for at in range(1, min(len(rows), MOST_ROWS_ABOVE)):
        choice = HeaderComparison(rows, header_at, at, step).choice()
        if choice is HeaderChoice.LOWER:
            header_at = at
            rival = None
        elif choice is HeaderChoice.UNCLEAR:
            rival = rival or rows[at]
    header = rows[header_at]
    below = rows[header_at + 1 :]
    rival = rival or _first_row_under_title(header, below, step)
    if rival:
        names = ", with blank names," if len(header.filled) < len(rival.filled) else ""
        texts = f": {header.excerpt} or {rival.excerpt}" if with_text else ""
        raise DataError(
            f"{file}: the header may be line {header.number}{names} or line {rival.number}{texts}. "
            "Set header to its line, or to a list of names if there is none; nothing was loaded."
        )
    if value := cell_like_data(header, below):
        what = repr(value) if with_text else "a cell"
        raise DataError(
            f"{file} line {header.number} has {what}, which looks like a value and not a column's name. "
            "Set header to the header's line, or to a list of names if there is none; nothing was loaded."
        )
    return header


def _first_row_under_title(header: Row, below: Sequence[Row], step: int) -> Row | None:
    """The table's first row, if the supposed header may be a title: a single cell, set off from a wider table."""
    if len(header.filled) > 1 or len(usual_columns(below)) < 2 or lacks_first_names(header, below[0]):
        return None
    first = next(row for row in below if len(row.filled) > 1)
    if has_gap(header, first, step) or not header.lines_up_with(first):
        return first
    return None
