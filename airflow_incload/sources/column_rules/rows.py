"""Applies column rules to chunks of rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from airflow_incload.core.batch import RAW, Chunks, absent
from airflow_incload.core.chunks import split
from airflow_incload.core.lazy import pa, pc
from airflow_incload.core.masking import treated, treated_column
from airflow_incload.core.schema import Kind, Schema
from airflow_incload.core.treatments import Treatments
from airflow_incload.engines.database import QueryRows

_WITHHELD = "(withheld, since it may hold masked or excluded values)"


@dataclass(frozen=True, repr=False)
class RowRules:
    """The rules for rows of one schema."""

    given: Schema
    treatments: Treatments
    converts: bool
    hides: bool
    key: bytes

    @property
    def schema(self) -> Schema:
        """The schema after the rules."""
        columns = []
        for column in self.given.columns:
            treatment = self.treatments.of(column.name)
            if treatment.name:
                columns.append(treated_column(column, treatment, self.converts))
        return Schema(tuple(columns), self._new_key(), self.given.unique and not self._parses_text_key())

    def _new_key(self) -> tuple[str, ...]:
        """The key's new names. Empty if a part of it is left out or redacted, as it then no longer identifies rows."""
        names = []
        for treatment in map(self.treatments.of, self.given.key):
            if not treatment.name or treatment.mask == "redact":
                return ()
            names.append(treatment.name)
        return tuple(names)

    def _parses_text_key(self) -> bool:
        """Whether a text column of the key is converted to another type, after which it may no longer be unique."""
        if not self.converts:
            return False
        for name in self.given.key:
            is_text = self.given.get(name, "").type.kind is Kind.TEXT
            new_type = self.treatments.of(name).type
            if is_text and new_type is not None and new_type.kind is not Kind.TEXT:
                return True
        return False

    def chunks(self, chunks: Chunks) -> Chunks:
        """Apply the rules. If they only rename columns, a query stays a query, which a target may copy undecoded."""
        of = self.treatments.of
        if isinstance(chunks, QueryRows) and all(of(name).keeps_values for name in self.given.names):
            renamed = [replace(column, name=of(column.name).name or "") for column in chunks.columns]
            return replace(chunks, columns=renamed)
        treated_chunks = map(self._chunk, chunks)
        return split(treated_chunks) if self.hides else treated_chunks  # a hash may be longer than its value

    def _chunk(self, chunk: pa.RecordBatch) -> pa.RecordBatch:
        arrays = dict(zip(chunk.schema.names, chunk.columns, strict=True))
        return pa.record_batch(dict(self._arrays(arrays)))

    def _arrays(self, arrays: dict[str, pa.Array]) -> Iterator[tuple[str, pa.Array]]:
        companions: dict[str, pa.Array] = {}
        for column in self.given.columns:
            array = arrays.pop(column.name)
            treatment = self.treatments.of(column.name)
            omitted = arrays.pop(absent(column.name), None) if column.sparse else None
            if treatment.name is not None:
                yield treatment.name, treated(array, column.type, treatment, self.converts, self.key)
                if omitted is not None:
                    companions[absent(treatment.name)] = omitted
        if self.hides and RAW in arrays:  # a broken record cannot be split into fields, so all of it is withheld
            arrays[RAW] = pc.if_else(arrays[RAW].is_valid(), _WITHHELD, arrays[RAW])
        yield from (companions | arrays).items()
