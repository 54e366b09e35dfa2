"""What a table's rows usually look like, and how a single row differs from that."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from airflow_incload.sources.files.table import labels
from airflow_incload.sources.files.table.rows import Look, Row, holds_values, looks_in, usual_columns

_ROWS_COMPARED = 20
_MOST_SUMMED = 20
_MOST_LABELS = 3
_LEAST_TOTAL = 10
"""The smallest number that counts as a possible total. Smaller ones equal a sum by chance too often."""
_AMOUNTS = {Look.NUMBER, Look.YEAR}


@dataclass(frozen=True)
class Shape:
    sample: Sequence[Row]
    """The first rows below the header."""

    @cached_property
    def _typical(self) -> Sequence[Row]:
        """Rows that are surely data."""
        unlabelled = [row for row in self.sample[:_ROWS_COMPARED] if not labels.is_labelled(row)]
        return [row for row in unlabelled if len(row.filled) > 1] or unlabelled

    @cached_property
    def columns(self) -> set[int]:
        return usual_columns(self._typical)

    @cached_property
    def _numeric(self) -> list[int]:
        filled = sorted({at for row in self._typical for at in row.filled})
        return [at for at in filled if self.holds_values(at) and _AMOUNTS.intersection(looks_in(self._typical, at))]

    @cached_property
    def summed(self) -> list[int]:
        """The columns in which a total is checked. Columns that look like years count only if no other is numeric."""
        amounts = [at for at in self._numeric if Look.NUMBER in looks_in(self._typical, at)]
        return (amounts or self._numeric)[-_MOST_SUMMED:]

    @cached_property
    def descriptive(self) -> list[int]:
        """The columns that say what a row is about: the first, and those without numbers."""
        columns = sorted(self.columns)
        without_numbers = [at for at in columns[1:] if at not in self._numeric]
        return [*columns[:1], *without_numbers]

    @cached_property
    def label_columns(self) -> list[int]:
        """The columns in which a total's label is looked for."""
        return sorted({0, *self.descriptive[:_MOST_LABELS], *self.descriptive[-1:]})

    def holds_values(self, at: int) -> bool:
        return holds_values(self._typical, at)

    def amounts(self, row: Row) -> dict[int, str]:
        return {at: row.filled[at] for at in self.summed if row.looks.get(at) in _AMOUNTS}

    def is_displaced(self, row: Row) -> bool:
        """Whether the row begins with a word, in a column of numbers or dates."""
        at = min(row.filled)
        return row.looks[at] is Look.WORD and self.holds_values(at)

    def lacks_cells(self, row: Row) -> bool:
        return any(at not in row.filled for at in self.columns)

    def lacks_required_cell(self, row: Row) -> bool:
        """Whether the row lacks a text or a date that all the usual rows have."""
        lacking = (at for at in self.descriptive if at not in row.filled)
        return any(all(at in other.filled for other in self._typical) for at in lacking)

    def lacks_first(self, row: Row) -> bool:
        return bool(self.columns) and min(self.columns) not in row.filled

    def is_misshapen(self, row: Row) -> bool:
        """Whether the row is displaced, or lacks a cell that says what it is about."""
        return self.is_displaced(row) or any(at not in row.filled for at in self.descriptive)

    def is_lone_cell(self, row: Row) -> bool:
        return len(row.filled) == 1 and len(self.columns) > 1

    def outweighs(self, row: Row, others: Sequence[Row], fewest: int) -> bool:
        """Whether each of the row's numbers is large enough to be a total of at least ``fewest`` of the others."""

        def is_large(at: int, point: str) -> bool:
            magnitudes = (_magnitude(other.filled.get(at, ""), point) for other in others)
            sizes = [size for size in magnitudes if size]
            least = max(sum(sizes) * 0.99, _LEAST_TOTAL)
            return len(sizes) >= fewest and _magnitude(row.filled[at], point) >= least

        amounts = self.amounts(row)
        return bool(amounts) and all(is_large(at, ".") or is_large(at, ",") for at in amounts)


def _magnitude(text: str, point: str) -> float:
    """The number's approximate absolute value. ``point`` is the decimal mark."""
    whole, _, fraction = re.sub(rf"[^0-9{point}]", "", text).partition(point)
    return float(f"0{whole}.{fraction.replace(point, '')}")
