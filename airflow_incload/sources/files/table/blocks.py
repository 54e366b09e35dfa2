"""The rows below a header, held by column."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.values import as_text, is_text
from airflow_incload.sources.cells import Cells
from airflow_incload.sources.files.table.rows import Row
from airflow_incload.sources.records import Broken

_AROUND_NAMES = ' \t\r\n"\ufeff'
"""Characters to trim from a name. In concatenated files, a repeated header may begin with a byte-order mark."""


@dataclass(frozen=True)
class BrokenRow:
    row: Row
    record: Broken


@dataclass(frozen=True)
class RowBlock:
    """Some rows below the header."""

    numbers: pa.Array
    """The line of each row in ``columns``."""
    columns: Mapping[int, Cells]
    """The columns, by index. A column without values may be missing."""
    broken: Sequence[BrokenRow] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.numbers) + len(self.broken)

    @cached_property
    def size(self) -> int:
        broken = sum(len(each.record.raw) for each in self.broken)
        return int(sum(cells.array.nbytes for cells in self.columns.values())) + broken

    def text(self, at: int) -> pa.Array:
        return as_text(self.columns[at].array) if at in self.columns else pa.nulls(len(self.numbers), pa.string())

    def has(self, at: int, text: str) -> pa.Array:
        """True for the rows that have this text in this column, in any letter case."""
        if not text:
            return pc.equal(pc.ascii_trim_whitespace(self.text(at)), "").fill_null(True)
        return pc.equal(_folded(self.text(at)), _folded(text)).fill_null(False)

    def mentions(self, columns: Iterable[int], part: str, pattern: str) -> pa.Array:
        """True for the rows that match ``pattern`` in one of these columns.

        ``part`` is a simpler pattern that every such match contains. It rules out most columns quickly.
        """
        found = [pa.repeat(False, len(self.numbers))]
        for at in columns:
            # One search of all the column's bytes is many times faster than one for each cell, and seldom finds any.
            data = self._text_bytes(at)
            if not _has_letters(data):
                continue
            if pc.match_substring_regex(_as_one_text(data), part).true_count:
                found.append(self.matches(at, pattern))
        return reduce(pc.or_, found)

    def matches(self, at: int, pattern: str) -> pa.Array:
        return pc.match_substring_regex(self.text(at), pattern).fill_null(False)

    def has_doubled(self, at: int, characters: bytes) -> bool:
        """Whether the column's text has one of these characters twice in a row."""
        data = self._text_bytes(at).to_pybytes()
        return any(each in data and bytes([each, each]) in data for each in characters)

    def _text_bytes(self, at: int) -> pa.Buffer:
        """The column's text cells, run together."""
        has_text = at in self.columns and is_text(self.columns[at].array)
        data = self.columns[at].array.buffers()[2] if has_text else None
        return data or pa.py_buffer(b"")

    def rows_where(self, wanted: pa.Array) -> list[Row]:
        return self.rows(pc.indices_nonzero(wanted).to_pylist()) if wanted.true_count else []

    def rows(self, places: Sequence[int], counts_lines: bool = False) -> list[Row]:
        """The rows at these places. With ``counts_lines``, each line break in a value makes its row a line longer."""
        indexes = pa.array(places, pa.int64())
        columns = {at: as_text(cells.array.take(indexes)).to_pylist() for at, cells in self.columns.items()}
        rows = []
        for place, number in enumerate(self.numbers.take(indexes).to_pylist()):
            cells = [""] * (max(columns, default=0) + 1)
            for at, texts in columns.items():
                cells[at] = texts[place] or ""
            line_breaks = "".join(cells).count("\n") if counts_lines else 0
            rows.append(Row(number, cells, number + line_breaks))
        return rows

    def equals(self, texts: Mapping[int, str]) -> pa.Array | None:
        """True for the rows that have these texts in these columns. None if there is no such row."""
        equal = pa.repeat(True, len(self.numbers))
        for at, text in texts.items():
            if self._surely_lacks(at, text):
                return None
            equal = pc.and_(equal, self.has(at, text))
            if not equal.true_count:
                return None
        return equal

    def _surely_lacks(self, at: int, text: str) -> bool:
        """A quick test on the column's bytes. True only if no cell can equal the text.

        A column without letters has no word. A column without empty cells or spaces has no blank cell.
        """
        if not (data := self._text_bytes(at)):
            return False
        if text:
            return text[0].isalpha() and not _has_letters(data)
        array = self.columns[at].array
        has_empty_cells = array.null_count or not pc.min(pc.binary_length(array)).as_py()
        return not has_empty_cells and bool(np.frombuffer(data, "u1").min() > ord(" "))

    def without(self, unwanted: pa.Array | None) -> RowBlock:
        if unwanted is None or not unwanted.true_count:
            return self
        kept = pc.invert(unwanted)
        columns = {at: _filtered(cells, kept) for at, cells in self.columns.items()}
        return RowBlock(self.numbers.filter(kept), columns, self.broken)

    def without_lines(self, lines: Sequence[int]) -> RowBlock:
        return self.without(pc.is_in(self.numbers, pa.array(lines, pa.int64()))) if lines else self

    def above(self, line: int) -> RowBlock:
        block = self.without(pc.greater_equal(self.numbers, line))
        return replace(block, broken=[each for each in self.broken if each.row.number < line])


def _folded(texts: pa.Array | str) -> pa.Array | pa.Scalar:
    return pc.ascii_lower(pc.utf8_trim(texts, _AROUND_NAMES))


def _as_one_text(data: pa.Buffer) -> pa.Array:
    """An array whose one string is these bytes, which are not copied."""
    offsets = pa.py_buffer(np.array([0, len(data)], "i4"))
    return pa.Array.from_buffers(pa.string(), 1, [None, offsets, data])


def _has_letters(data: pa.Buffer) -> bool:
    return bool(np.frombuffer(data, "u1").max(initial=0) >= ord("A"))


def _filtered(cells: Cells, kept: pa.Array) -> Cells:
    return replace(cells, array=cells.array.filter(kept), parts=[_filtered(part, kept) for part in cells.parts])
