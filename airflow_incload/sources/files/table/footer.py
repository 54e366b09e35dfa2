"""Finds where a table's rows end. Totals, balances and remarks below the table are not loaded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from airflow_incload.core.errors import DataError
from airflow_incload.sources.files.table import labels
from airflow_incload.sources.files.table.rows import Row, has_gap, usual_step
from airflow_incload.sources.files.table.shape import Shape
from airflow_incload.sources.files.table.totals import Sum, Totals

_FEWEST_ADDED = 3
"""A row counts as large only against at least this many numbers. With fewer, that happens by chance too often."""
_MOST_ADDED = 20


@dataclass(frozen=True)
class FooterFinder:
    """A row is left out only if it cannot be data. If it may be either, the user is asked.

    :param last_rows: The file's last rows, without blank ones.
    :param with_text: Whether an error may quote cells.
    """

    file: str
    last_rows: Sequence[Row]
    totals: Totals
    with_text: bool

    @property
    def shape(self) -> Shape:
        return self.totals.shape

    def footer(self) -> Sequence[Row]:
        unusual = self._unusual
        for row in self.last_rows[: len(self.last_rows) - len(unusual)]:
            if row.number in self._lines_after_blank and self._is_header(row):
                raise self._ambiguity_error(row, "the header of another table")
        for at, row in enumerate(unusual):
            if self._begins_footer(row):
                return unusual[at:]
        return ()

    @cached_property
    def _lines_after_blank(self) -> set[int]:
        """The lines that have more blank lines above them than the file's rows usually do."""
        sample = self.shape.sample
        step = usual_step(sample)
        # In a file that has grown, only the sample can show what stands above the first new row.
        pairs = [*pairwise(self.last_rows), *pairwise(sample)]
        return {row.number for above, row in pairs if has_gap(above, row, step)}

    @cached_property
    def _unusual(self) -> Sequence[Row]:
        """The rows at the end that could be a footer."""
        start = len(self.last_rows)
        while start and self._is_unusual(self.last_rows[start - 1]):
            start -= 1
        return self.last_rows[start:]

    def _is_unusual(self, row: Row) -> bool:
        shape = self.shape
        if row.is_broken or shape.is_lone_cell(row) or shape.is_displaced(row) or shape.lacks_first(row):
            return True
        if labels.begins_as_footer(row) or labels.total_word(row):
            return True
        if self._is_trailer(row):
            return True
        if self._is_large(row):
            return True
        lacks_amounts = bool(shape.summed) and not shape.amounts(row)
        return shape.lacks_cells(row) and (lacks_amounts or labels.names_a_balance(row))

    def _is_header(self, row: Row) -> bool:
        is_all_words = len(row.words) == len(row.filled)
        if len(row.filled) < 2 or not is_all_words or labels.is_labelled(row):
            return False
        headed_columns = [at for at in row.words if self.shape.holds_values(at)]
        return len(headed_columns) > 1

    def _begins_footer(self, row: Row) -> bool:
        follows_blank = row.number in self._lines_after_blank
        if row.is_broken:  # otherwise it is a bad row, and is reported as one
            is_set_apart = follows_blank and self.shape.is_displaced(row)
            return labels.begins_as_footer(row) or self._is_prose(row, follows_blank) or is_set_apart
        if self.shape.is_lone_cell(row) and row.words:
            begins = self._is_remark(row, follows_blank)
        else:
            begins = self._is_out_of_place(row, follows_blank) or self._is_total(row, follows_blank)
        if not begins:
            return False
        data_below = [other for other in self._unusual if other.number > row.number and self._may_be_data(other)]
        if not data_below:
            return True
        is_subtotal = all(map(self.shape.amounts, data_below)) and self._sum(row).is_sure
        if is_subtotal:
            return False
        raise self._ambiguity_error(row, "the start of a footer")

    def _may_be_data(self, row: Row) -> bool:
        """Whether the row could belong to the table even below a total or a remark."""
        shape = self.shape
        if row.is_broken or (shape.is_lone_cell(row) and row.words) or labels.total_word(row):
            return False
        if labels.begins_as_statistic(row) or labels.begins_as_remark(row) or labels.names_a_balance(row):
            return False
        if shape.is_displaced(row):
            return len(row.filled) > 2 and not labels.is_labelled(row)
        if shape.is_misshapen(row):
            return bool(shape.amounts(row)) and not labels.is_labelled(row)
        return True

    def _is_prose(self, row: Row, follows_blank: bool) -> bool:
        words = len(row.first.split())
        if not self.shape.is_displaced(row):
            return follows_blank and words > 4
        if row.is_broken and not follows_blank:
            return words > 2 and row.first.endswith((".", "!"))
        return words > 1

    def _is_remark(self, row: Row, follows_blank: bool) -> bool:
        is_labelled = labels.is_labelled(row)
        if self.shape.is_displaced(row) and (is_labelled or follows_blank or self._is_prose(row, follows_blank)):
            return True
        is_remark = labels.begins_as_remark(row)
        reads_as_remark = self._is_prose(row, follows_blank) or (is_remark and (follows_blank or ":" in row.first))
        # In a table without numbers or dates, a row of data may well have only its first cell.
        if reads_as_remark and any(map(self.shape.holds_values, self.shape.columns)):
            return True
        if follows_blank or is_remark:
            raise self._ambiguity_error(row, "a remark")
        return False

    def _is_out_of_place(self, row: Row, follows_blank: bool) -> bool:
        """Whether the row is a labelled line or a balance, with a word or a blank where the others have a value."""
        shape = self.shape
        lacks_cells = shape.lacks_cells(row)
        if shape.is_displaced(row):
            is_caption = follows_blank and len(row.filled) * 2 <= len(shape.columns)
            return labels.is_labelled(row) or is_caption or (lacks_cells and labels.begins_as_statistic(row))
        lacks_date = shape.lacks_first(row) and shape.holds_values(min(shape.columns))
        if labels.names_a_balance(row):
            return lacks_cells and (follows_blank or lacks_date)
        return lacks_date and follows_blank and labels.is_labelled(row)

    def _is_total(self, row: Row, follows_blank: bool) -> bool:
        found = self._sum(row)
        word = labels.total_word(row)
        if found.is_sure:
            return found.is_of_all
        if word and self._label_recurs(row, *word):
            return False
        is_of_all = found.is_of_all and found.share > 0 and not found.may_be_chance
        if is_of_all and word and (labels.begins_as_total(row) or found.share == 1):
            return True
        if is_of_all and follows_blank and not row.words and self.shape.lacks_first(row):
            return True
        if self._may_be_total(row, found):
            raise self._ambiguity_error(row, "a row of totals")
        if self._may_be_remark(row, follows_blank):
            raise self._ambiguity_error(row, "a remark")
        return False

    def _may_be_total(self, row: Row, found: Sum) -> bool:
        if found.is_mean and labels.begins_as_mean(row):
            return True
        if self._is_trailer(row):
            counts_rows = any(text.lstrip("0") == str(found.rows_above) for text in row.filled.values())
            return found.share > 0 or counts_rows
        if found.share:
            return labels.names_a_total(row) or self.shape.is_misshapen(row) or found.share == 1
        if labels.begins_as_total(row):
            return bool(self.shape.amounts(row)) or len(row.words) < len(row.filled)
        return labels.is_labelled(row) and self.shape.lacks_first(row)

    def _may_be_remark(self, row: Row, follows_blank: bool) -> bool:
        shape = self.shape
        is_labelled = labels.begins_as_footer(row)
        if shape.is_displaced(row):
            return follows_blank or is_labelled
        return shape.lacks_cells(row) and (labels.names_a_balance(row) or (follows_blank and is_labelled))

    def _label_recurs(self, row: Row, at: int, text: str) -> bool:
        """Whether an earlier row has this label too. It is then a category, as in many tables of statistics."""
        above = (other for other in (*self.shape.sample, *self.last_rows) if other.number < row.number)
        return any(other.filled.get(at) == text for other in above)

    def _sum(self, row: Row) -> Sum:
        if not self._is_worth_summing(row):
            return Sum()
        return self._sums.get(row.number, Sum())

    @cached_property
    def _sums(self) -> dict[int, Sum]:
        return self.totals.on_lines([row.number for row in self._unusual if self._is_worth_summing(row)])

    def _is_worth_summing(self, row: Row) -> bool:
        """Whether it is worth reading the file again, to see if this row is the total of the rows above it."""
        if self._is_trailer(row):
            return True
        if row.is_broken or not self.shape.amounts(row):
            return False
        if labels.names_a_total(row) or labels.begins_as_mean(row):
            return True
        is_misplaced = self.shape.is_displaced(row) or self.shape.lacks_first(row)
        has_rows_above = any(other.number < row.number for other in self.shape.sample[1:2])
        return self._is_large(row) or (is_misplaced and has_rows_above)

    def _is_large(self, row: Row) -> bool:
        """Whether each of the row's numbers is large enough to be a total, whatever its label."""
        above = [other for other in self.last_rows if other.number < row.number][-_MOST_ADDED:]
        return self.shape.outweighs(row, above, _FEWEST_ADDED)

    def _is_trailer(self, row: Row) -> bool:
        """Whether the row begins with a trailer's record type, such as ``T``, below rows that share another type."""
        if not labels.begins_as_trailer(row):
            return False
        types = [other.first for other in self.last_rows if other.number < row.number]
        if len(types) < 2:
            return False
        detail_type = types[-1]
        details = types[1:] if len(types) > 2 else types  # the first may be a header record
        return row.first != detail_type and all(each == detail_type for each in details)

    def _ambiguity_error(self, row: Row, what: str) -> DataError:
        count = len([other for other in self.last_rows if other.number >= row.number])
        return DataError(
            f"{self.file}: {row.shown(self.with_text)} may be {what} or a row of the table. Set footer to {count} to "
            "leave out the rows from there on, or to 0 to load them; nothing was loaded."
        )
