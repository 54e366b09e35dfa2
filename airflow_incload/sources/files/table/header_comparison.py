"""Decides which of two rows looks more like the header.

A *gap* is more blank lines between two rows than the file usually has. ``header_signs`` defines *value* and *word*.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from airflow_incload.sources.files.table.header_signs import (
    COMMON_NAME,
    PERIOD,
    cell_like_data,
    common_names,
    has_data,
    is_caption,
    is_preamble_line,
    is_units,
    lacks_first_names,
    words_above_values,
)
from airflow_incload.sources.files.table.rows import Look, Row, has_gap, holds_values, looks_in, usual_columns

_ROWS_COMPARED = 30


class HeaderChoice(Enum):
    """Which of two rows is the header."""

    UPPER = auto()
    LOWER = auto()
    UNCLEAR = auto()


@dataclass(frozen=True)
class HeaderComparison:
    """Compares the upper row, which is the header so far, with a lower one.

    :param step: The usual distance from one row to the next, in lines.
    """

    rows: Sequence[Row]
    upper_at: int
    lower_at: int
    step: int

    @property
    def upper(self) -> Row:
        return self.rows[self.upper_at]

    @property
    def lower(self) -> Row:
        return self.rows[self.lower_at]

    @property
    def above(self) -> Sequence[Row]:
        """All the rows before the lower one."""
        return self.rows[: self.lower_at]

    @property
    def between(self) -> Sequence[Row]:
        return self.rows[self.upper_at + 1 : self.lower_at]

    @property
    def following(self) -> Sequence[Row]:
        """The first rows after the lower one."""
        return self.rows[self.lower_at + 1 :][:_ROWS_COMPARED]

    @cached_property
    def body(self) -> Sequence[Row]:
        """The table's rows if the lower row is its header. Single cells among wider rows are taken for remarks."""
        return [row for row in self.following if len(row.filled) > 1] or self.following

    @cached_property
    def columns(self) -> set[int]:
        """The columns that most of the table's rows fill. This leaves out notes that stand beside the table."""
        return usual_columns([self.lower, *self.body])

    @property
    def follows_gap(self) -> bool:
        """Whether there is a gap just above the lower row."""
        return has_gap(self.rows[self.lower_at - 1], self.lower, self.step)

    @property
    def has_periods(self) -> bool:
        """Whether the lower row has a cell such as ``2024`` or ``2024 Q1``, which often names a column."""
        return any(map(PERIOD.fullmatch, self.lower.filled.values()))

    @cached_property
    def signs(self) -> int:
        """How many signs suggest that the lower row holds column names. A single sign may be chance.

        Each word above a column of values is a sign, and so is each common name such as ``id``.
        """
        return len(words_above_values(self.lower, self.body)) + len(common_names(self.lower, self.body))

    def choice(self) -> HeaderChoice:
        if not self._may_be_header():
            return HeaderChoice.UPPER
        if not self.following:
            return self._choice_for_last_row()
        if not self._lines_up_with_body():
            return HeaderChoice.UPPER
        if cell_like_data(self.lower.within(self.columns), self.body):
            return HeaderChoice.UPPER
        if self._is_indexed_header_under_titles():
            return HeaderChoice.LOWER
        if self._is_wider_than_rows_above():
            return self._choice_for_wider_row()
        return self._choice_for_row_no_wider()

    def _may_be_header(self) -> bool:
        """A quick test that rules out most rows of data. A header differs in some way from the rows above it."""
        lower = self.lower
        repeats_header = lower.filled == self.upper.filled
        if repeats_header or (not self.between and is_units(lower, self.following)):
            return False
        if self.follows_gap or all(map(is_preamble_line, self.between)) or self._values_begin_below():
            return True
        return all(len(row.filled) < len(lower.filled) for row in self._aligned_rows_above())

    def _values_begin_below(self) -> bool:
        """Whether the lower row is all words with a common name among them, and a column has values only below it."""
        lower = self.lower
        if len(lower.words) < len(lower.filled) or not any(map(COMMON_NAME.fullmatch, lower.words.values())):
            return False
        return any(not holds_values(self.between, at) for at in words_above_values(lower, self.body))

    def _aligned_rows_above(self) -> Iterator[Row]:
        """The rows before the lower one that have the same number of fields."""
        return (row for row in self.above if row.lines_up_with(self.lower))

    def _lines_up_with_body(self) -> bool:
        """Whether at least half of the rows below have as many fields as the lower row.

        Remarks count against it too, unless the very next row lines up with it.
        """
        aligned = [row for row in self.body if row.lines_up_with(self.lower)]
        next_row_lines_up = self.following[0].lines_up_with(self.lower)
        compared = self.body if next_row_lines_up else self.following
        return len(aligned) * 2 >= len(compared)

    def _is_indexed_header_under_titles(self) -> bool:
        """Whether the lower row is a header with blank cells over an index, and only titles stand above it."""
        is_under_titles = all(len(row.filled) == 1 for row in self.above)
        return is_under_titles and lacks_first_names(self.lower, self.following[0]) and not has_data(self.lower)

    def _is_wider_than_rows_above(self) -> bool:
        """Whether the lower row fills several of the table's columns, and more than any aligned row above it."""
        width = self._width(self.lower)
        return width > 1 and all(self._width(row) < width for row in self._aligned_rows_above())

    def _width(self, row: Row) -> int:
        """How many of the table's columns the row fills."""
        return len(self.columns.intersection(row.filled))

    def _choice_for_last_row(self) -> HeaderChoice:
        """The last row may be the header of an empty table, if it is the widest row and stands below a caption."""
        lower = self.lower
        is_widest = all(len(row.filled) < len(lower.filled) for row in self.above)
        if not is_widest or has_data(lower) or not is_caption(self.upper):
            return HeaderChoice.UPPER
        if self.signs > 1:
            return HeaderChoice.LOWER
        return HeaderChoice.UNCLEAR if self.follows_gap else HeaderChoice.UPPER

    def _choice_for_wider_row(self) -> HeaderChoice:
        """A wider row without data is the header below a title, unless the upper row is a header with blank names."""
        upper = self.upper
        lower = self.lower
        if has_data(lower.within(self.columns)):
            return HeaderChoice.UPPER
        if not self.between and lacks_first_names(upper, lower):
            return self._choice_under_blank_first_names()
        if self._upper_has_own_table():
            return HeaderChoice.UNCLEAR if self.signs or self.follows_gap else HeaderChoice.UPPER
        if self.signs > 1:
            return HeaderChoice.LOWER
        if upper.lines_up_with(lower) and not is_caption(upper):
            return self._choice_under_blank_last_names()
        if self.signs or self.follows_gap or self._is_under_title_lines():
            return HeaderChoice.LOWER
        return HeaderChoice.UNCLEAR

    def _choice_under_blank_first_names(self) -> HeaderChoice:
        """The upper row may be a header with blank cells over an index. With only one blank cell, that is likely."""
        lacks_several = len(self.lower.filled) - len(self.upper.filled) > 1
        if self.signs > 1:
            return HeaderChoice.LOWER if lacks_several else HeaderChoice.UNCLEAR
        return HeaderChoice.UNCLEAR if self.signs and lacks_several else HeaderChoice.UPPER

    def _choice_under_blank_last_names(self) -> HeaderChoice:
        """The upper row may be a header that ends in blank cells. The lower row replaces it only after a gap."""
        if self.follows_gap and (self.signs or not self.between):
            return HeaderChoice.LOWER
        if self.signs or self.has_periods or self.follows_gap:
            return HeaderChoice.UNCLEAR
        return HeaderChoice.UPPER

    def _is_under_title_lines(self) -> bool:
        """Whether the upper row has another number of fields than the lower one, and only captions stand between them.

        A single line is not enough unless the lower row names periods. That line may be the header of one column whose
        cells are lists, such as ``a;b``.
        """
        if self.upper.lines_up_with(self.lower):
            return False
        is_second_row = self.lower_at == 1
        if is_second_row and not self.has_periods:
            return False
        return all(map(is_caption, self.between))

    def _upper_has_own_table(self) -> bool:
        """Whether the upper row heads a table that ends above the lower row.

        Two columns may be just a list of labels and their values, so they need more evidence.
        """
        upper = self.upper
        its_rows = [row for row in self.between if row.filled.keys() >= upper.filled.keys()]
        if len(its_rows) < 2 or is_caption(upper):
            return False
        if len(upper.filled) > 2:
            return True
        are_adjacent = max(upper.filled) - min(upper.filled) == 1
        return are_adjacent and bool(words_above_values(upper, its_rows) and common_names(upper, its_rows))

    def _choice_for_row_no_wider(self) -> HeaderChoice:
        """A row that is no wider than those above needs several signs, and a preamble or a gap above it."""
        lower = self.lower
        fills_most_columns = self._width(lower) * 2 > len(self.columns)
        if not fills_most_columns or has_data(lower) or not self.signs:
            return HeaderChoice.UPPER
        is_under_preamble = all(map(is_preamble_line, [self.upper, *self.between]))
        if self.signs > 1 and is_under_preamble:
            return HeaderChoice.LOWER
        if self.signs > 1 and self.follows_gap:
            upper_may_be_header = self._may_be_one_table() or self._upper_has_own_table()
            return HeaderChoice.UNCLEAR if upper_may_be_header else HeaderChoice.LOWER
        if self.between and not is_under_preamble:
            return HeaderChoice.UNCLEAR if self.signs > 1 and self._values_begin_below() else HeaderChoice.UPPER
        # The lower row may be the header below a wide title, a row of units, or data with a word in place of a value.
        if self.signs > 1 or self._has_only_word_in_column():
            return HeaderChoice.UNCLEAR
        return HeaderChoice.UPPER

    def _may_be_one_table(self) -> bool:
        """Whether the upper row may head both the rows before the gap and those after it."""
        ends_in_same_column = max(self.upper.filled) == max(self.lower.filled)
        return bool(self.between) and ends_in_same_column and not is_caption(self.upper)

    def _has_only_word_in_column(self) -> bool:
        """Whether the lower row has the only word in a column of values, and the upper row has no common name."""
        headed_columns = words_above_values(self.lower, self.body)
        rows = self.body[:-1]  # the last row may be a footer
        is_only_word = any(Look.WORD not in looks_in(rows, at) for at in headed_columns)
        return is_only_word and not common_names(self.upper, [self.lower, *self.body])
