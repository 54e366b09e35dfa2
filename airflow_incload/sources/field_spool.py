"""Keeps the fields of records in a temporary file, with one column for each type of each field."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.errors import DataError
from airflow_incload.core.schema import ColumnType
from airflow_incload.core.spool import Spool
from airflow_incload.core.values import array_to_text
from airflow_incload.sources import cells
from airflow_incload.sources.cells import Cells, Sort, Written

MOST_COLUMNS = 4_096

Keep = Callable[[str, ColumnType, pa.Array], "pa.Array | None"]
"""Given a field's name and its values of one type, returns the values to keep, or None if there are none."""


@dataclass
class SpooledField:
    """A field under one spelling of its name. ``sorts`` gives the spool's column for each type of its values."""

    sorts: dict[Sort, str] = field(default_factory=dict)
    hint: ColumnType | None = None
    rows: int = 0
    """How many records have the field, even if it is NULL."""
    values: int = 0


class FieldSpool:
    """Iterating gives each chunk's arrays, with the number of the file that it came from."""

    def __init__(self) -> None:
        self.fields: dict[str, SpooledField] = {}
        """The fields, keyed by each spelling of their names."""
        self.case_clashes: set[str] = set()
        """The names, in lower case, that one record has twice in different letter case."""
        self._spool = Spool()
        self._files: list[int] = []

    def add(
        self, columns: Mapping[str, Cells], notes: Mapping[str, pa.Array], rows: int, file: int, keep: Keep
    ) -> None:
        arrays = {name: array for name, array in notes.items() if array.null_count < rows}
        for name, column in columns.items():
            spooled = self.fields.setdefault(name, SpooledField())
            omitted = 0 if column.absent is None else column.absent.true_count
            spooled.rows += rows - omitted
            spooled.hint = spooled.hint or column.type
            if omitted:
                arrays[f"absent {name}"] = column.absent
            else:
                arrays[f"present {name}"] = pa.nulls(rows)
            for part in column.parts or [column]:
                if part.type is None:
                    continue
                array = keep(name, part.type, part.array)
                if array is not None:
                    key = spooled.sorts.setdefault((part.type, part.written), f"{len(spooled.sorts)} {name}")
                    arrays[key] = array
                    spooled.values += rows - array.null_count
        check_width(len(self.fields))
        self._note_case_clashes(columns, rows)
        if rows:
            self._spool.add(pa.record_batch(arrays or {"": pa.nulls(rows)}))
            self._files.append(file)

    def _note_case_clashes(self, columns: Mapping[str, Cells], rows: int) -> None:
        if len({name.lower() for name in columns}) == len(columns):
            return
        # For each name, how many spellings of it each record has. The extra row lets a header without rows clash.
        counts: dict[str, Any] = defaultdict(int)
        for name, column in columns.items():
            is_present = np.ones(rows + 1) if column.absent is None else ~np.append(column.absent, True)
            counts[name.lower()] += is_present
        self.case_clashes.update(name for name, count in counts.items() if count.max() > 1)

    def __iter__(self) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        for file, piece in zip(self._files, self._spool, strict=True):
            yield file, dict(zip(piece.schema.names, piece.columns, strict=True))

    def parts(self, spellings: Iterable[str], arrays: Mapping[str, pa.Array]) -> list[Cells]:
        """A chunk's values of a field, with one part for each spelling and type."""
        sorts = chain.from_iterable(self.fields[spelling].sorts.items() for spelling in spellings)
        return [Cells(arrays[key], type_, written=written) for (type_, written), key in sorts if key in arrays]

    def texts(self, arrays: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
        """A chunk's values as text, by spelling."""
        texts = {}
        for spelling, spooled in self.fields.items():
            if parts := [array_to_text(arrays[key]) for key in spooled.sorts.values() if key in arrays]:
                texts[spelling] = reduce(pc.coalesce, parts)
        return texts

    def omitted(self, spellings: Iterable[str], arrays: Mapping[str, pa.Array], rows: int) -> pa.Array:
        """Whether each of a chunk's records lacks the field in all of its spellings."""
        if any(f"present {name}" in arrays for name in spellings):
            return pa.repeat(False, rows)
        masks = [arrays[f"absent {name}"] for name in spellings if f"absent {name}" in arrays]
        return reduce(pc.and_, masks) if masks else pa.repeat(True, rows)


def columns_of(records: Sequence[Mapping[str, Any]]) -> dict[str, Cells]:
    names = dict.fromkeys(chain.from_iterable(records))
    columns = {}
    check_width(len(names))
    ragged = min(map(len, records), default=0) < len(names)
    for name in names:
        values = [record.get(name) for record in records] if ragged else list(map(itemgetter(name), records))
        columns[name] = cells.of_values(values, Written.STRING)
        omitted = [name not in record for record in records] if ragged else []
        if any(omitted):
            columns[name] = replace(columns[name], absent=pa.array(omitted))
    return columns


def check_width(columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise DataError(
            f"The records have over {MOST_COLUMNS:,} different fields. If their names are data, such as ids, "
            "nest them under one field. For files, check format, delimiter and records; nothing was loaded."
        )
