"""Finds out, from the values alone, which columns and rows of a chunk a transform left as they were."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import pandas as pd

from airflow_incload.core.lazy import np, pa, pc
from airflow_incload.core.values import misfits, type_of


class Provenance:
    """Matches a transform's output to its input.

    A column is unchanged if every output row has the same values as some input row, in this column and in the unchanged
    ones found so far. The DataFrame's index cannot show that, since a merge or a ``reset_index`` renumbers the rows.

    :param first: The input columns to test first, so that a column which did change cannot make them look changed.
    """

    def __init__(self, given: pa.Table, result: Mapping[str, pa.Array], first: Sequence[str]) -> None:
        self._given_groups = np.zeros(given.num_rows, np.int64)
        self._result_groups = np.zeros(max(map(len, result.values()), default=0), np.int64)
        self.sources: dict[str, str] = {}
        """The unchanged output columns, each with its name in the input."""
        renamed = []
        if len(self._result_groups):  # an empty result cannot show which column a new name came from
            renamed = [new for new in result if new not in given.column_names]
        for name in dict.fromkeys([*first, *given.column_names]):
            candidates = [name] if name in result else renamed
            for new in candidates:
                if new in self.sources:
                    continue
                if self._accept_if_unchanged(given[name].combine_chunks(), result[new], new == name):
                    self.sources[new] = name
                    break

    def _accept_if_unchanged(self, given: pa.Array, result: pa.Array, same_name: bool) -> bool:
        """Accept the column as unchanged if every output row still matches an input row with it included."""
        if result.null_count == len(result) and (same_name or given.type == result.type):
            result = pa.nulls(len(result), given.type)
        if given.type != result.type:
            if type_of(given.type).kind is not type_of(result.type).kind:
                return False
            try:
                result = result.cast(given.type)
            except misfits():
                return False
        values = given.unique()
        codes = pc.index_in(result, values)
        if codes.null_count:
            return False
        given_groups, pairs = pd.factorize(self._given_groups * len(values) + pc.index_in(given, values).to_numpy())
        result_groups = pd.Index(pairs).get_indexer(self._result_groups * len(values) + codes.to_numpy())
        if (result_groups < 0).any():
            return False
        self._given_groups = given_groups
        self._result_groups = result_groups
        return True

    @property
    def repeats_rows(self) -> bool:
        return not pd.Index(self._result_groups).is_unique

    def rows(self, index: pd.Index) -> np.ndarray:
        """For each output row, the number of an input row that it matches. The output's index breaks ties if it can."""
        groups = self._given_groups
        if pd.api.types.is_integer_dtype(index) and index.isin(range(len(groups))).all():
            rows: np.ndarray = index.to_numpy(np.int64)
            if (groups[rows] == self._result_groups).all():
                return rows
        # Otherwise the rows of a group are taken to have kept their order.
        results = pd.Series(self._result_groups)
        sizes = np.bincount(groups)
        turns = results.groupby(results).cumcount() * sizes[results] // results.groupby(results).transform("size")
        firsts = np.cumsum(sizes) - sizes
        return np.asarray(np.argsort(groups, kind="stable")[firsts[results] + turns.to_numpy()])
