"""Extends a read's column rules to its child tables, and records what they did inside its JSON columns.

A field inside a record counts as a column whose name is its path. So a rule can name it, and it can be held.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from airflow_incload.core.batch import Chunks
from airflow_incload.core.children import ChildTable, Nested, as_lists, items_of, lengths_of, lists_column, lists_in
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.lazy import pa
from airflow_incload.core.masking import key_fingerprint
from airflow_incload.core.naming import snake_case
from airflow_incload.core.treatments import Hashing, Treatment, Treatments
from airflow_incload.sources.column_rules.rows import RowRules
from airflow_incload.sources.column_rules.rules import ColumnRules


def places_in(nested: Nested) -> list[str]:
    """The paths of the child tables' columns, and of the hidden fields inside JSON columns."""
    columns = [f"{child.path}.{name}" for child in nested.children for name in child.fields]
    return [*columns, *(field.path for field in nested.hidden)]


class NestedRules:
    """The rules for one read's child tables and JSON columns.

    :param columns: All of the read's columns, including the paths from ``places_in``.
    """

    def __init__(self, rules: ColumnRules, key: bytes, nested: Nested, columns: Sequence[str]) -> None:
        self.rules = rules
        self._key = key
        self._given = nested
        self._children = {child.path: self._row_rules(child, columns) for child in nested.children}

    def _row_rules(self, child: ChildTable, columns: Sequence[str]) -> RowRules:
        every = self.rules.treatments_within(child.path, child.fields, columns)
        taken: dict[str, str] = {}
        for column, treatment in every.items():
            if not treatment.name:
                continue
            other = taken.setdefault(treatment.name.lower(), column)
            if other != column:
                raise ConfigError(
                    f"The fields {other} and {column} of {child.path} would both be named {treatment.name}. Rename or "
                    "exclude one of them; nothing was loaded."
                )
        ruled = {column: treatment for column, treatment in every.items() if treatment != Treatment(column)}
        treatments = Treatments(ruled, inner=self._inner)
        if any(treatment.mask == "hash" for treatment in ruled.values()):
            treatments = replace(treatments, key=key_fingerprint(self._key), hashing=Hashing(self.rules.key_conn_id))
        return RowRules(child.schema, treatments, converts=False, hides=False, key=self._key)

    @property
    def _inner(self) -> dict[str, str]:
        hashed = f"hash {key_fingerprint(self._key)}"
        masks = {rule: hashed if mask == "hash" else mask for rule, mask in self.rules.mask.items()}
        return masks | dict.fromkeys(self.rules.exclude_columns, "exclude")

    def recorded(self, treatments: Treatments) -> Treatments:
        """The parent table's treatments as the ledger stores them, without those of nested paths."""
        places = set(places_in(self._given))
        own = {column: treatment for column, treatment in treatments.columns.items() if column not in places}
        return replace(treatments, columns=own, inner=self._inner)

    @property
    def nested(self) -> Nested:
        children = []
        for child in self._given.children:
            rows = self._children[child.path]
            name = "__".join(map(snake_case, child.path.split("."))) if self.rules.naming else child.name
            children.append(ChildTable(child.path, name, rows.schema, rows.treatments))
        return replace(self._given, children=tuple(children))

    def chunks(self, chunks: Chunks) -> Chunks:
        return map(self._chunk, chunks) if self._children else chunks

    def _chunk(self, chunk: pa.RecordBatch) -> pa.RecordBatch:
        for path, lists in list(lists_in(chunk)):
            [items] = self._children[path].chunks([items_of(lists)])
            name = lists_column(path)
            chunk = chunk.set_column(chunk.schema.get_field_index(name), name, as_lists(items, lengths_of(lists)))
        return chunk
