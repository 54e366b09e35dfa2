"""Applies the column rules to what a sweep reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from airflow_incload.core.batch import Extraction
from airflow_incload.core.checksums import Checksum, Method
from airflow_incload.core.comparing import ComparedRows, KeyRanges
from airflow_incload.core.ranges import Bound, KeyRange, Part, TableSize
from airflow_incload.core.schema import Schema
from airflow_incload.core.treatments import Treatments
from airflow_incload.sources.column_rules.rows import RowRules


@dataclass(frozen=True)
class _Names:
    """Translates column names from those after the rules to those in the source."""

    treatments: Treatments

    def of(self, names: Sequence[str]) -> tuple[str, ...]:
        theirs = self.treatments.source_names
        return tuple(theirs.get(name, name) for name in names)

    def keep_values(self, names: Sequence[str]) -> bool:
        return all(self.treatments.of(name).keeps_values for name in self.of(names))

    def of_range(self, keys: KeyRange) -> KeyRange:
        return replace(keys, columns=self.of(keys.columns))

    def of_part(self, part: Part) -> Part:
        keys_range = self.of_range(part.range) if part.range else None
        return replace(part, keys=self.of(part.keys), range=keys_range)


class RuledKeyRanges:
    """Implements ``core.comparing.KeyRanges``."""

    def __init__(self, inner: KeyRanges, treatments: Treatments) -> None:
        self.inner = inner
        self.names = _Names(treatments)

    def whole(self, keys: Sequence[str]) -> KeyRange:
        """A masked or converted key is not split into ranges.

        The target could not select such a range, and its bounds might put hidden values into the ledger.
        """
        if not self.names.keep_values(keys):
            return KeyRange()
        columns = self.inner.whole(self.names.of(keys)).columns
        return KeyRange(tuple(self.names.treatments.of(name).name or "" for name in columns))

    def bound(self, keys: KeyRange, rows: int) -> Bound:
        return self.inner.bound(self.names.of_range(keys), rows)

    def has_more_rows_than(self, rows: int) -> bool:
        return self.inner.has_more_rows_than(rows)

    def size(self) -> TableSize:
        return self.inner.size()


class RuledComparedRows:
    """Implements ``core.comparing.ComparedRows``. The rules must already be recorded in ``inner.reading``."""

    def __init__(self, inner: ComparedRows, treatments: Treatments, rules_for: Callable[[Schema], RowRules]) -> None:
        self.inner = inner
        self.names = _Names(treatments)
        self._rules_for = rules_for
        self.schema = rules_for(inner.schema).schema
        self.reading = inner.reading
        self.unknown_pending = inner.unknown_pending

    def method(self, names: Sequence[str]) -> Method | None:
        """None if a column is masked or converted, because the source cannot hash the new values."""
        return self.inner.method(self.names.of(names)) if self.names.keep_values(names) else None

    def total(self, part: Part, names: Sequence[str], method: Method) -> Checksum:
        return self.inner.total(self.names.of_part(part), self.names.of(names), method)

    def buckets(self, part: Part, names: Sequence[str], method: Method) -> dict[int, Checksum]:
        return self.inner.buckets(self.names.of_part(part), self.names.of(names), method)

    def rows(self, part: Part) -> Extraction:
        return self._ruled(self.inner.rows(self.names.of_part(part)))

    def settled_rows(self, part: Part) -> Extraction:
        return self._ruled(self.inner.settled_rows(self.names.of_part(part)))

    def keys(self, part: Part) -> Extraction:
        return self._ruled(self.inner.keys(self.names.of_part(part)))

    def keys_in_filter(self, part: Part) -> Extraction:
        return self._ruled(self.inner.keys_in_filter(self.names.of_part(part)))

    def outside(self, part: Part) -> Extraction:
        return self._ruled(self.inner.outside(self.names.of_part(part)))

    def _ruled(self, extraction: Extraction) -> Extraction:
        rows = self._rules_for(extraction.schema)
        return Extraction(rows.schema, rows.chunks(extraction.chunks), self.reading)

    def is_empty(self) -> bool:
        return self.inner.is_empty()

    def close(self) -> None:
        self.inner.close()
