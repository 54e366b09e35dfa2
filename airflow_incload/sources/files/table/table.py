"""Passes on the rows of the table in a CSV file or a sheet, and logs what is left out."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from itertools import count

import pyarrow as pa

from airflow_incload.core.batch import CHUNK_BYTES, ORIGIN
from airflow_incload.core.errors import DataError
from airflow_incload.core.run import log
from airflow_incload.core.words import counted
from airflow_incload.sources.cells import Cells
from airflow_incload.sources.field_spool import check_width
from airflow_incload.sources.files.content import Content
from airflow_incload.sources.files.table.blocks import RowBlock
from airflow_incload.sources.files.table.footer import FooterFinder
from airflow_incload.sources.files.table.header import MOST_ROWS_ABOVE
from airflow_incload.sources.files.table.header_signs import is_units
from airflow_incload.sources.files.table.late_header import late_header
from airflow_incload.sources.files.table.rows import SAMPLE_ROWS, Row
from airflow_incload.sources.files.table.shape import Shape
from airflow_incload.sources.files.table.strays import may_be_total, other_strays
from airflow_incload.sources.files.table.totals import Totals
from airflow_incload.sources.names import header_names, is_made_from
from airflow_incload.sources.records import Records

_MOST_SHOWN = 3


def _is_drawn_line(row: Row) -> bool:
    """Whether the row is a line drawn with dashes or the like."""
    text = "".join(row.cells)
    return len(text) > 4 and not text.strip("-=_+ ") and "-" not in row.filled.values()


def _with_advice_on_last_row(block: RowBlock) -> RowBlock:
    """Suggest ``footer`` if the last row is broken and begins with several words, as a remark would."""
    if not block.broken:
        return block
    *others, last = block.broken
    is_last = not len(block.numbers) or last.row.number > block.numbers[-1].as_py()
    if not (is_last and " " in last.row.first):
        return block
    record = replace(last.record, reason=f"{last.record.reason}. If it is not part of the table, set footer")
    return replace(block, broken=[*others, replace(last, record=record)])


class FileTable:
    """The table in one CSV file or sheet.

    :param header: What ``find_header`` found in ``sample``, the file's first rows.
    """

    def __init__(self, content: Content, header: Row, sample: Sequence[Row]) -> None:
        self.content = content
        self.options = content.options
        self.file = content.file.name
        self.cells = [cell.strip() for cell in self.options.column_names or header.cells]
        self._filled_cells = {at: cell for at, cell in enumerate(self.cells) if cell}
        self.header_end = 0 if self.options.column_names else header.last_line
        """The header's last line, or 0 if the file has no header."""
        self._is_sheet = header.fields is None
        self._preamble = [row for row in sample if row.filled and row.number < header.number]
        below = (row for row in sample if row.filled and row.number > self.header_end)
        self._sample = [row for row in below if not _is_drawn_line(row)]
        self._units: list[Row] = []
        if self.header_end and self._sample and is_units(self._sample[0], self._sample[1:]):
            self._units = [self._sample.pop(0)]
            self.header_end = self._units[0].last_line
        self._names: dict[int, str] = {}
        check_width(len(self._filled_cells))

    def read(self, blocks: Iterable[RowBlock], reread: Callable[[], Iterable[RowBlock]], records: Records) -> None:
        """Add the table's rows.

        ``reread`` reads the file from its beginning, which is needed to check a row of totals.
        """
        if not self.content.start:
            self._log("above the header", self._preamble)
            self._log("the units below the header", self._units)
        totals = Totals(Shape(self._sample), lambda: map(self._without_blanks_and_headers, reread()))
        with closing(totals):
            self._read(map(self._without_blanks_and_headers, blocks), totals, records)

    def _read(self, blocks: Iterable[RowBlock], totals: Totals, records: Records) -> None:
        waiting: deque[RowBlock] = deque()
        beside = 0
        for block in blocks:
            if not waiting:
                self._check_no_later_header(block)
            within = block.without(self._is_beside(block))
            beside += len(block) - len(within)
            waiting.append(within)
            while len(waiting) > 1 and self._is_above_footer(waiting):
                self._add(self._without_totals(waiting.popleft(), totals), records)
        if beside:
            log.info("%s: left out %s with values only beside the table", self.file, counted(beside, "row"))
        footer = self._footer(waiting, totals)
        self._log("below the table", footer)
        if not footer and waiting:
            waiting[-1] = _with_advice_on_last_row(waiting[-1])
        for block in waiting:
            rows = block.above(footer[0].number) if footer else block
            self._add(self._without_totals(rows, totals), records)

    def _without_totals(self, block: RowBlock, totals: Totals) -> RowBlock:
        """Leave out the rows that are certainly totals. Raise if a row may be either data or something else."""
        if self.options.footer == 0:
            return block
        shape = totals.shape
        sums = totals.among(block)
        sure = [row for row, found in sums if found.is_sure]
        self._log("the totals among the rows", sure)
        block = block.without_lines([row.number for row in sure])
        for row, found in sums:
            if not found.is_sure and may_be_total(shape, row, found):
                raise self._stray_error(row, "a total")
        if stray := next(other_strays(shape, block), None):
            raise self._stray_error(*stray)
        return block

    def _stray_error(self, row: Row, what: str) -> DataError:
        return DataError(
            f"{self.file}: {row.shown(self._shows_text)} may be {what} or a row of the table. Set footer to 0 to "
            "load every row, and filter out the unwanted ones in a transform; nothing was loaded."
        )

    def _without_blanks_and_headers(self, block: RowBlock) -> RowBlock:
        block = block.without(block.equals(dict.fromkeys(block.columns, "")))
        names = self._filled_cells
        if len(self.cells) == 1:  # one word that equals the header may well be a value
            return block
        block = self._without_drawn_lines(block, min(names, default=0))
        unnamed = {at: "" for at in block.columns if at not in names}
        repeats_header = block.equals(names | unnamed)
        return block.without(repeats_header)

    def _without_drawn_lines(self, block: RowBlock, first: int) -> RowBlock:
        if self.options.footer == 0:
            return block
        has_strokes = block.has_doubled(first, b"-=_")
        rows = block.rows_where(block.matches(first, "^[-=_+ ]+$")) if has_strokes else []
        drawn = [row.number for row in rows if _is_drawn_line(row)]
        broken = [each for each in block.broken if not _is_drawn_line(each.row)]
        return replace(block.without_lines(drawn), broken=broken)

    @cached_property
    def _right_edge(self) -> int:
        """The first empty column after the last name. Anything further right stands beside the table."""
        last_name = max(self._filled_cells, default=0)
        used = {at for row in self._sample for at in row.filled}
        return next(at for at in count(last_name + 1) if at not in used)

    def _is_beside(self, block: RowBlock) -> pa.Array | None:
        if max(block.columns, default=0) <= self._right_edge:
            return None
        return block.equals(dict.fromkeys(range(self._right_edge + 1), ""))

    def _is_above_footer(self, waiting: deque[RowBlock]) -> bool:
        """Whether enough rows follow the first of these blocks that it cannot hold any part of the footer."""
        rows = sum(map(len, waiting)) - len(waiting[0])
        if self.options.footer is not None:
            return rows >= self.options.footer
        size = sum(block.size for block in waiting) - waiting[0].size
        return not len(waiting[0]) or rows >= SAMPLE_ROWS or size >= CHUNK_BYTES

    def _footer(self, waiting: Sequence[RowBlock], totals: Totals) -> Sequence[Row]:
        if self.options.footer is not None:
            return self._last_rows(waiting, self.options.footer)
        last_rows = self._last_rows(waiting, SAMPLE_ROWS)
        return FooterFinder(self.file, last_rows, totals, self._shows_text).footer()

    def _last_rows(self, blocks: Sequence[RowBlock], wanted: int) -> list[Row]:
        rows: list[Row] = []
        for block in reversed(blocks):
            if len(rows) >= wanted:
                break
            rows += block.rows(range(len(block.numbers))[-wanted:], counts_lines=not self._is_sheet)
            rows += (each.row for each in block.broken[-wanted:])
        not_blank = [row for row in rows if row.filled]
        not_blank.sort(key=lambda row: row.number)
        return not_blank[-wanted:]

    def _add(self, block: RowBlock, records: Records) -> None:
        unit = "row" if self._is_sheet else "line"
        for each in block.broken:
            records.add(each.record, f"{self.file} {unit} {each.row.number}")
        empty = Cells(pa.nulls(len(block.numbers)), None)
        columns = {name: block.columns.get(at, empty) for at, name in self._names_for(block).items()}
        if len(block.numbers) or len(columns) > 1:  # a lone cell, such as "No results", stands for an empty file
            self._check_shares_a_column(columns, records)
        records.add_columns(columns, {ORIGIN: self.content.origins(unit, block.numbers)})

    def _names_for(self, block: RowBlock) -> dict[int, str]:
        """The column names by index, without columns that have had neither a name nor a value so far."""
        places = self._filled_cells.keys() | self._names.keys()
        places |= {at for at in block.columns if at not in places and block.has(at, "").false_count}
        if len(places) > len(self._names):
            check_width(len(places))
            self._check_not_much_wider(len(places))
            cells = self.cells + [""] * (max(places) + 1 - len(self.cells))
            self._names = header_names(self.file, cells, places)
            self._check_repeats_are_hidden(cells)
        return self._names

    def _check_shares_a_column(self, names: Collection[str], records: Records) -> None:
        """Refuse a file that shares no column with the earlier ones. It may lack its header, or be an error page."""
        options = self.options
        if options.header_line or options.column_names:
            return
        known = {*records.rules.loaded_before, *records.names_so_far}
        known -= {options.file_column, *self.content.file.folder_columns}
        if known and not any(is_made_from(column, name) for name in names for column in known):
            raise DataError(
                f"{self.file} has none of the columns of the files before it. This file or the earlier ones may lack a "
                "header, or may not be a table. If its columns are new, set header to their line. Otherwise fix the "
                "file or narrow path; nothing was loaded."
            )

    def _check_repeats_are_hidden(self, cells: Sequence[str]) -> None:
        rules = self.options.columns
        ruled = [*rules.hidden, *rules.allowed]
        for at, name in self._names.items():
            is_repeat = cells[at] not in ("", name)
            if is_repeat and rules.hides(cells[at]) and not rules.covered(ruled, [name]):
                raise DataError(
                    f"{self.file} has the hidden column {cells[at]} again, as {name}. Mask that too, exclude it, or "
                    "list it in allow_columns; nothing was loaded."
                )

    @property
    def _header_may_be_further_down(self) -> bool:
        options = self.options
        is_given = options.header_line or options.column_names or options.known_names
        return not is_given and len(self._sample) >= MOST_ROWS_ABOVE

    def _check_no_later_header(self, block: RowBlock) -> None:
        if self._header_may_be_further_down and (row := late_header(block)):
            raise DataError(
                f"{self.file}: the header may be line {self.header_end} or {row.shown(self._shows_text)}. Set header "
                "to its line; nothing was loaded."
            )

    def _check_not_much_wider(self, width: int) -> None:
        """Refuse rows that become twice as wide far down. They may be the real table, below a very long preamble."""
        if not self._header_may_be_further_down:
            return
        used = {at for row in self._sample[: MOST_ROWS_ABOVE - 1] for at in row.filled}
        if width >= 2 * max(len(used), len(self._filled_cells)):
            raise DataError(
                f"{self.file} has more columns further down than in its first {MOST_ROWS_ABOVE} rows, where the header "
                "is looked for. Set header to its line; nothing was loaded."
            )

    @property
    def _shows_text(self) -> bool:
        return not self.options.columns.hidden

    def _log(self, where: str, rows: Sequence[Row]) -> None:
        if not rows:
            return
        shown = [row.shown(self._shows_text) for row in rows[:_MOST_SHOWN]]
        if len(rows) > _MOST_SHOWN:
            shown.append(f"{len(rows) - _MOST_SHOWN} more up to line {rows[-1].number}")
        log.info("%s: left out %s: %s", self.file, where, ", ".join(shown))
