"""Finds totals and subtotals by adding up the rows above them. A label is no proof: Total is also a company's name."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.sources.files.table import labels
from airflow_incload.sources.files.table.blocks import RowBlock
from airflow_incload.sources.files.table.rows import CURRENCY, Row
from airflow_incload.sources.files.table.shape import Shape
from airflow_incload.sources.inference import numbers
from airflow_incload.sources.inference.rules import Conventions

_DECIMAL_MARKS = ".,"
_CLOSE = 0.01
_ROWS_BEYOND_CHANCE = 5
_MOST_GROUPS = 100
"""How many subtotals a total of the next level may span."""
_MOST_MISSES = 1000
"""The search ends after so many rows that only looked like totals."""


@dataclass(frozen=True)
class Sum:
    """How a row's numbers compare with the rows above it."""

    rows_above: int = 0
    share: float = 0
    """The share of the row's numbers that are sums of the rows above. A total may also show a mean or a percentage."""
    is_of_all: bool = False
    """Whether the row sums all rows above, and not only those since an earlier total."""
    is_sure: bool = False
    """Whether the row is certainly a total, and not data."""
    is_close: bool = False
    """Whether at least half of the row's numbers are within 1% of such sums. Rounded numbers do not add up exactly."""
    may_be_chance: bool = False
    """Whether the sums prove little, like 3 below the ids 1 and 2."""
    is_mean: bool = False


@dataclass(frozen=True)
class _Candidate:
    """A row that may be a total. Each array has a value for every summed column and decimal mark."""

    row: Row
    rows_above: int
    texts: Sequence[str | None]
    sums_above: np.ndarray
    counts_above: np.ndarray

    @cached_property
    def values(self) -> np.ndarray:
        values = np.array([float(text or "nan") for text in self.texts])
        return _finite(values).reshape(self.sums_above.shape)

    @property
    def means_above(self) -> np.ndarray:
        return np.asarray(self.sums_above / np.maximum(self.counts_above, 1))

    def equals(self, numbers: np.ndarray, tolerance: float = 0) -> np.ndarray:
        """True where the row's values equal these numbers, apart from rounding. A zero equals nothing."""
        rounding = np.array(list(map(_rounding, self.texts))).reshape(self.values.shape)
        float_error = abs(self.sums_above) * 1e-11
        allowed = rounding + float_error + abs(self.values) * tolerance
        is_equal = abs(numbers - self.values) <= allowed
        return np.asarray(is_equal & (self.values != 0))


@dataclass(frozen=True)
class _SumsAtRows:
    """One column's number in some rows of a block, and the sum and the count of its numbers above each of them."""

    texts: Sequence[str | None]
    sums_above: np.ndarray
    counts_above: np.ndarray


class _RunningSum:
    """Adds up the column ``at`` block by block, with ``point`` as the decimal mark."""

    def __init__(self, at: int, point: str) -> None:
        self._at = at
        self._point = point
        self._sum = 0.0
        self._count = 0.0

    def add(self, block: RowBlock, places: list[int]) -> _SumsAtRows:
        """Add the next block, and return the sums above its rows at ``places``."""
        plain = _plain(block.text(self._at), self._point)
        values = plain.cast(pa.float64()).fill_null(0)
        sums = np.cumsum(np.append(self._sum, values))
        counts = np.cumsum(np.append(self._count, plain.is_valid()))
        self._sum = sums[-1]
        self._count = counts[-1]
        texts = plain.take(pa.array(places, pa.int64())).to_pylist()
        return _SumsAtRows(texts, _finite(sums[places]), counts[places])


class Totals:
    """Compares rows with the sums above them. The file is added up only as far as its last possible total.

    :param reread: Reads the file's rows from its beginning.
    """

    def __init__(self, shape: Shape, reread: Callable[[], Iterable[RowBlock]]) -> None:
        self.shape = shape
        self._reread = reread
        self._remaining_sums = self._sums(())
        self._reached_line = 0
        self._reached_sum = Sum()

    def close(self) -> None:
        self._remaining_sums.close()

    def among(self, block: RowBlock) -> list[tuple[Row, Sum]]:
        """The rows that look like totals. Pass the blocks in the file's order."""
        rows = block.rows_where(self._may_be_totals(block))
        return [(row, self._sum_on(row.number)) for row in rows if _looks_like_a_total(row)]

    def _sum_on(self, line: int) -> Sum:
        while self._reached_line < line:
            self._reached_line, self._reached_sum = next(self._remaining_sums, (sys.maxsize, Sum()))
        return self._reached_sum if self._reached_line == line else Sum()

    def on_lines(self, lines: Collection[int]) -> dict[int, Sum]:
        """Compare the rows on these lines with the sums above them, even if they do not look like totals.

        This adds up the file anew. A line that proves to be a total is left out of the sums below it, and ``among``
        must still count that line as data.
        """
        return {line: found for line, found in self._sums(lines) if line in lines}

    def _sums(self, lines: Collection[int]) -> Generator[tuple[int, Sum]]:
        """Each possible total's line, and how it compares. The rows on ``lines`` count as possible totals."""
        misses = 0
        zeros = np.zeros((len(self.shape.summed), len(_DECIMAL_MARKS)))
        starts = [zeros]  # the running sums where each group begins
        earlier_totals = zeros
        for candidate in self._candidates(lines):
            data_above = candidate.sums_above - earlier_totals
            found, group = self._compared(candidate, data_above - np.array(starts))
            yield candidate.row.number, found
            if found.share or found.is_close:
                open_groups = starts[1 : group + 1]  # this total closes the groups that it spans
                starts = [zeros, *open_groups[-_MOST_GROUPS:], data_above]
                earlier_totals = earlier_totals + np.nan_to_num(candidate.values)
            if not found.is_sure:
                misses += 1
            if misses > _MOST_MISSES:
                return

    def _compared(self, candidate: _Candidate, groups: np.ndarray) -> tuple[Sum, int]:
        """Compare the row with ``groups``, the sums since each earlier total.

        Also returns the index of the best fit.
        """
        row = candidate.row
        amounts = max(len(self.shape.amounts(row)), 1)
        is_equal = candidate.equals(groups)
        exact = _matching_columns(is_equal)
        close = _matching_columns(candidate.equals(groups, _CLOSE))
        group = int(exact.argmax() if exact.any() else close.argmax())
        share = exact[group] / amounts
        are_round = all(map(_has_one_digit, candidate.values[is_equal[group]]))
        may_be_chance = are_round and candidate.rows_above < _ROWS_BEYOND_CHANCE
        stands_out = labels.names_a_total(row) and self.shape.is_misshapen(row) and not may_be_chance
        found = Sum(
            candidate.rows_above,
            share,
            is_of_all=group == 0,
            is_sure=(stands_out or labels.names_only_a_total(row)) and share >= 0.5,
            is_close=close[group] * 2 >= amounts,
            may_be_chance=may_be_chance,
            is_mean=bool(candidate.equals(candidate.means_above).any()),
        )
        return found, group

    def _candidates(self, lines: Collection[int]) -> Iterator[_Candidate]:
        """The rows that look like totals or are on ``lines``. Each column is added up once for each decimal mark."""
        series = [_RunningSum(at, point) for at, point in product(self.shape.summed, _DECIMAL_MARKS)]
        by_column = len(self.shape.summed), len(_DECIMAL_MARKS)
        rows_above = 0
        for block in self._reread():
            is_given = pc.is_in(block.numbers, pa.array(lines, pa.int64()))
            is_wanted = pc.or_(self._may_be_totals(block), is_given)
            places = pc.indices_nonzero(is_wanted).to_pylist()
            added = [each.add(block, places) for each in series]
            for index, row in enumerate(block.rows(places)):
                if row.number in lines or _looks_like_a_total(row):
                    yield _Candidate(
                        row,
                        rows_above + places[index],
                        texts=[each.texts[index] for each in added],
                        sums_above=np.reshape([each.sums_above[index] for each in added], by_column),
                        counts_above=np.reshape([each.counts_above[index] for each in added], by_column),
                    )
            rows_above += len(block.numbers)

    def _may_be_totals(self, block: RowBlock) -> pa.Array:
        """True for the rows that have a word for a total, and for those that have only numbers."""
        mentions = block.mentions(self.shape.label_columns, labels.ANY_SUM, labels.ANY_SUM_AS_WORD)
        if not self.shape.descriptive:
            return mentions
        has_only_numbers = block.equals(dict.fromkeys(self.shape.descriptive, ""))
        return mentions if has_only_numbers is None else pc.or_(mentions, has_only_numbers)


def _matching_columns(is_equal: np.ndarray) -> np.ndarray:
    """For each group, how many columns match with either decimal mark."""
    return np.asarray(is_equal.any(axis=2).sum(axis=1))


def _looks_like_a_total(row: Row) -> bool:
    return labels.names_a_total(row) or bool(row.filled and not row.words)


def _plain(texts: pa.Array, point: str) -> pa.Array:
    """The numbers in plain digits, and NULL for other text. Most columns are plain already, which is quick to see."""
    if not pc.match_substring_regex(texts, r"^-?\d+$").false_count:
        return texts
    if not pc.match_substring_regex(texts, r"^-?\d+(\.\d\d?)?$").false_count:
        return texts if point == "." else pa.nulls(len(texts), pa.string())
    bare = pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, rf"(?i){CURRENCY}|%|^\+", ""))
    return numbers.normalise(bare, point, Conventions())


def _has_one_digit(value: float) -> bool:
    """Whether the number has one significant digit, as 3 and 500 do."""
    return float(f"{value:.0e}") == value


def _finite(floats: np.ndarray) -> np.ndarray:
    """With NaN for a number too large for a float. As infinity, it would be within rounding of every number."""
    return np.where(np.isfinite(floats), floats, np.nan)


def _rounding(stated: str | None) -> float:
    decimals = len((stated or "").partition(".")[2])
    return 0.5 * 10**-decimals if decimals else 0.0
