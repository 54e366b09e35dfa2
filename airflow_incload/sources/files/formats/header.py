"""Finds the header among the first rows of a CSV file or a sheet, below any title."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.errors import DataError
from airflow_incload.core.run import log
from airflow_incload.sources.files.options import Options
from airflow_incload.sources.files.piece import BrokenLine, Piece, Written, check_width

SAMPLE_ROWS = 100
_MOST_TITLE_ROWS = 20
_VALUE = re.compile(r"[-+]?\d[\d.,:/ TZ+-]*")
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


class SheetRow(NamedTuple):
    number: int
    cells: Sequence[str]
    """For a sheet, up to the last one that is filled."""

    @property
    def filled(self) -> list[str]:
        return [text for cell in self.cells if (text := cell.strip())]


def find_header(rows: Sequence[SheetRow], options: Options, *, ragged: bool = False) -> SheetRow | None:
    """The header, or for files without one the first row. In ``ragged`` rows, empty cells at the end are left out."""
    rows = [row for row in rows if row.filled and row.number >= (options.header_line or 0)]
    if not rows or options.header_line or options.column_names:
        return next(iter(rows), None)
    widest_above = 0
    for at, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        width, filled, below = len(row.cells), len(row.filled), rows[at + 1 :]
        fitting = sum(len(other.cells) <= width if ragged else len(other.cells) == width for other in below)
        under_titles = filled > widest_above and widest_above <= max(2, filled / 2) and bool(below)
        names = filled > max(1, width / 2) and not _VALUE.fullmatch(row.filled[0])
        # A caption such as "Exported: 2024-03-01" has a value, where a header has names.
        caption = filled == 2 and _VALUE.fullmatch(row.filled[1]) and below and len(below[0].filled) > 2
        if under_titles and names and not caption and fitting * 2 >= len(below):
            return row
        if filled > 1 and _VALUE.fullmatch(row.filled[0]):
            break
        widest_above = max(widest_above, filled)
    return rows[0]


@dataclass(frozen=True)
class HeaderRow:
    cells: Sequence[str]
    """Empty for a column without a name."""
    number: int
    """Of its line. 0 if the file has none."""

    @classmethod
    def of(cls, file: str, row: SheetRow, sample: Sequence[SheetRow], options: Options) -> HeaderRow:
        check_width(file, len(row.cells))
        cells = [cell.strip() for cell in options.column_names or row.cells]
        if not (options.column_names or options.header_line):
            if _VALUE.fullmatch(row.filled[0]):
                raise DataError(
                    f"{file} line {row.number} begins with {row.filled[0]!r}, which looks like a value and not a "
                    "column's name. Set header to the header's line, or to a list of names if there is none; "
                    "nothing was loaded."
                )
            if any(above.filled for above in sample if above.number < row.number):
                log.info("%s: the header is on line %s, and the lines above it are left out", file, row.number)
        folded = [cell.lower() for cell in cells if cell]
        if len(set(folded)) < len(folded):
            raise DataError(
                f"{file} has more than one column named {max(folded, key=folded.count)}. Rename one, or set header "
                "if that line is not the header; nothing was loaded."
            )
        return cls(cells, 0 if options.column_names else row.number)

    def piece(self, numbers: pa.Array, arrays: Sequence[pa.Array], forms: Sequence[Written], unit: str) -> Piece:
        """Without blank rows, repeats of the header, and columns that have neither a name nor a value."""
        for expected in ([""] * len(arrays), self.cells):
            if (idle := _rows_equal_to(expected, arrays)) is not None:
                numbers, *arrays = (array.filter(pc.invert(idle)) for array in (numbers, *arrays))
        broken = list(_totals(numbers, arrays))
        if broken:
            numbers, *arrays = (array[:-1] for array in (numbers, *arrays))
        names = {
            at: cell or f"column_{at + 1}"
            for at, cell in enumerate(self.cells)
            if cell or _rows_with("", arrays[at]).false_count
        }
        columns = {name: arrays[at] for at, name in names.items()}
        return Piece(numbers, columns, {name: forms[at] for at, name in names.items()}, None, broken, unit)


def _totals(numbers: pa.Array, arrays: Sequence[pa.Array]) -> Iterator[BrokenLine]:
    """A last row that sums up the others would turn the first column, of ids or dates, into text."""
    if len(numbers) > 1:
        above, label = (cell or "" for cell in arrays[0][-2:].to_pylist())
        if _TOTAL.fullmatch(label.strip()) and _VALUE.fullmatch(above.strip()):
            raw = ",".join(array[-1].as_py() or "" for array in arrays)
            yield BrokenLine(numbers[-1].as_py(), "is a row of totals", raw)


def _rows_with(text: str, array: pa.Array) -> pa.Array:
    return pc.equal(pc.ascii_trim_whitespace(array), text).fill_null(not text)


def _rows_equal_to(cells: Sequence[str], arrays: Sequence[pa.Array]) -> pa.Array | None:
    if len(cells) == 1 and cells[0]:  # one word that equals the header may well be a value
        return None
    equal = pa.scalar(True)
    for cell, array in zip(cells, arrays, strict=True):
        if not (equal := pc.and_(equal, _rows_with(cell, array))).true_count:
            return None
    return equal
