"""Column profiles that are computed as rows stream by, and that merge without a rescan."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

from pandas.util import hash_array

from airflow_incload.core.lazy import np, pa, pc
from airflow_incload.core.partition import ColumnProfile, Partition
from airflow_incload.core.schema import Column, Kind
from airflow_incload.core.values import as_text, cells_to_text, convert_or_null, is_text

SAMPLE_ROWS = 20
_LONGEST = 200
_BITS = 12  # 4,096 HyperLogLog registers, for a standard error of 1.6%
_UNORDERED = (Kind.BINARY, Kind.JSON, Kind.OTHER)


class Profiler:
    """Adds rows to a partition's count, profile and sample."""

    def __init__(self, partition: Partition, columns: Sequence[Column]) -> None:
        self.start = partition
        self.columns = columns
        self.rows = 0
        self.sample = list(partition.sample)
        self.tallies = {column.name: _Tally(column, partition.profile.get(column.name)) for column in columns}

    def add(self, chunk: pa.RecordBatch) -> None:
        self.rows += chunk.num_rows
        for name, tally in self.tallies.items():
            tally.add(chunk[name])
        first = chunk.select(list(self.tallies))[: SAMPLE_ROWS - len(self.sample)]
        for row in cells_to_text(first).to_pylist():
            self.sample.append({name: None if text is None else text[:_LONGEST] for name, text in row.items()})

    def partition(self) -> Partition:
        profile = {**self.start.profile, **{name: tally.profile() for name, tally in self.tallies.items()}}
        rows = max((column.rows for column in self.start.profile.values()), default=0) + self.rows
        for name, column in profile.items():  # a column that some loads lacked is NULL in their rows
            profile[name] = replace(column, rows=rows, nulls=column.nulls + rows - column.rows)
        return replace(self.start, rows=self.start.rows + self.rows, profile=profile, sample=tuple(self.sample))


class _Tally:
    def __init__(self, column: Column, start: ColumnProfile | None) -> None:
        self.type = column.type
        self.rows = start.rows if start else 0
        self.nulls = start.nulls if start else 0
        self.ends: list[Any] = [start.min, start.max] if start and start.min is not None else []
        packed = zlib.decompress(base64.b64decode(start.sketch)) if start else bytes(2**_BITS)
        self.registers = np.frombuffer(packed, np.uint8).copy()

    def add(self, array: pa.Array) -> None:
        self.rows += len(array)
        self.nulls += array.null_count
        values = pc.unique(array.drop_null())
        if not len(values):
            return
        self._count(values)
        if self.type.kind not in _UNORDERED and (ends := [*self.ends, *self._ends(values)]):
            self.ends = [min(ends), max(ends)]

    def _count(self, values: pa.Array) -> None:
        if not (pa.types.is_integer(values.type) or pa.types.is_binary(values.type)):
            values = as_text(values)
        hashes = hash_array(values.to_numpy(zero_copy_only=False), categorize=False)
        rest = hashes & np.uint64(2 ** (64 - _BITS) - 1)
        first_one = 64 - _BITS + 1 - np.frexp(rest.astype(np.float64))[1]
        np.maximum.at(self.registers, hashes >> np.uint64(64 - _BITS), first_one.astype(np.uint8))

    def _ends(self, values: pa.Array) -> list[Any]:
        """Candidates for the minimum and maximum. Values that do not sort, such as NaN, are left out."""
        values = convert_or_null(values, self.type).drop_null()
        if is_text(values) and self.type.kind is Kind.DECIMAL:
            return [number for number in map(Decimal, values.to_pylist()) if not number.is_nan()]
        ends = [end for end in pc.min_max(values).as_py().values() if end is not None and end == end]
        return [end[:_LONGEST] if isinstance(end, str) else end for end in ends]

    def profile(self) -> ColumnProfile:
        size = len(self.registers)
        empty = int(np.count_nonzero(self.registers == 0))
        estimate = 0.7213 / (1 + 1.079 / size) * size**2 / np.sum(np.exp2(-self.registers.astype(np.float64)))
        if estimate <= 2.5 * size and empty:  # with few values, counting empty registers is more exact
            estimate = size * np.log(size / empty)
        low, high = self.ends or (None, None)
        sketch = base64.b64encode(zlib.compress(self.registers.tobytes())).decode()
        return ColumnProfile(self.rows, self.nulls, low, high, min(round(estimate), self.rows - self.nulls), sketch)
