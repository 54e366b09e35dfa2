"""Turns a working copy into the ``TableChange`` that commits it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest

import pyarrow as pa

from airflow_incload.core.batch import Chunks
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.schema import Column, Schema
from airflow_incload.engines.statements import quote
from airflow_incload.targets.warehouse import arrays, filters, wire
from airflow_incload.targets.warehouse.copy import WarehouseCopy
from airflow_incload.targets.warehouse.fetched import range_of
from airflow_incload.targets.warehouse.filters import EVERYTHING
from airflow_incload.targets.warehouse.needs import COMPARABLE
from airflow_incload.targets.warehouse.requests import REMOVE, Alteration, Arrangement, TableChange
from airflow_incload.targets.warehouse.sql_writer import SqlWriter
from airflow_incload.targets.working_copy.copy import FILE, ROW

_REMOVED = "_incload_removed"


class ChangeBuilder:
    """A warehouse's rows have no ids, so a marked row is removed by its values in some columns.

    Those columns are chosen so that every row with these values has been fetched. Those that must stay are reinserted.
    """

    def __init__(self, copy: WarehouseCopy, batches: Callable[[str], Chunks], arrangement: Arrangement) -> None:
        self.copy = copy
        self.batches = batches
        self.arrangement = arrangement
        self.files = copy.new_files()

    def change(self) -> TableChange:
        copy = self.copy
        ledger = copy.ledger.changes([column.name for column in copy.columns])
        change = TableChange(
            table=copy.table,
            columns=copy.stored_columns(copy.columns),
            ledger=ledger.text,
            archived=ledger.archived,
            forgotten=ledger.forgotten,
        )
        if not copy.columns:
            return change
        if copy.table.columns:
            change = replace(change, alterations=self._alterations())
            change, survives = self._with_deletes(change)
        else:
            change = replace(change, arrangement=self._arrangement())
            survives = "false"
        added = copy.add_to(self.files, self.batches(copy.rows_in(survives)))
        first_files = copy.first_rows.paths if copy.first_rows else []
        return replace(change, added=added + copy.first_row_count, files=[*self.files.finish(), *first_files])

    def _arrangement(self) -> Arrangement:
        copy = self.copy
        asked = self.arrangement
        schema = Schema(tuple(copy.columns))

        def stored(name: str, option: str) -> str:
            column = schema.get(name, f"{copy.name}: the {option} column")
            if column.type.kind not in COMPARABLE:
                raise ConfigError(f"{copy.name}: {option} cannot use {name}, which is {column.type}.")
            return copy.stored(column).name

        key = [name for name in copy.key if copy.column(name).type.kind in COMPARABLE]
        return Arrangement(
            [field._replace(column=stored(field.column, "partition_by")) for field in asked.partition_by],
            [stored(name, "cluster_by") for name in asked.cluster_by or key],
            is_by_key=not asked.cluster_by,
        )

    def _alterations(self) -> list[Alteration]:
        """Renames come first, in their order, since another column may take the name that one gives up."""
        copy = self.copy
        renamed = [copy.column(name) for name in copy.renamed if name in copy.origins]
        alterations = []
        for column in dict.fromkeys([*renamed, *copy.columns]):
            origin = copy.origins.get(column.name)
            before = arrays.as_stored(origin, copy.warehouse) if origin else []
            pairs = zip_longest(before, copy.stored_columns([column]))
            alterations += [Alteration(old, new) for old, new in pairs if new and old != new]
        return alterations

    def _with_deletes(self, change: TableChange) -> tuple[TableChange, str]:
        """Add the deletes to the change.

        Also returns a SQL condition for the fetched rows that these deletes would remove too, and that must therefore
        be inserted again.
        """
        copy = self.copy
        marked = copy.marked_files()
        match = self._match(marked)
        if any(map(copy.is_rewritten, copy.columns)) or (marked and not match):
            copy.hold(EVERYTHING)
            return replace(change, dropped=EVERYTHING), "true"
        afterwards = {origin.name: copy.stored(copy.column(name)) for name, origin in copy.origins.items()}
        dropped = filters.with_columns(copy.fetched.dropped, lambda origin: afterwards[origin.name])
        change = replace(change, dropped=dropped)
        if not marked:
            return change, "false"
        keys = self._removed_keys(match)
        if not keys.num_rows:
            return change, "false"
        stored = [
            replace(copy.stored(column), nullable=bool(values.null_count))
            for column, values in zip(match, keys.columns, strict=True)
        ]
        self._write_removed(change.columns, stored, keys)
        is_same = [f"gone.c{place} IS NOT DISTINCT FROM shown.{quote(each.name)}" for place, each in enumerate(match)]
        survives = f"EXISTS (FROM {_REMOVED} gone WHERE {' AND '.join(is_same)})"
        return replace(change, removed=keys.num_rows, match=stored, match_range=range_of(stored, keys)), survives

    def _match(self, marked: Sequence[int]) -> list[Column]:
        """The columns by which the marked rows are deleted: those that they were fetched by, plus the key.

        Without a key, every comparable column is used. The result is empty if the warehouse cannot match the rows.
        """
        copy = self.copy
        comparable = {name: origin for name, origin in copy.comparable.items() if origin.type.kind in COMPARABLE}
        chosen_by = {column for number in marked for column in copy.fetched.fetches[number].chosen_by}
        if not chosen_by <= set(comparable.values()):
            return []
        keys = {name.lower() for name in copy.ledger.key_columns()} if marked else set()
        key = [name for name in comparable if name.lower() in keys] or list(comparable)
        return [copy.column(name) for name, origin in comparable.items() if name in key or origin in chosen_by]

    def _removed_keys(self, match: Sequence[Column]) -> pa.Table:
        """The marked rows' values, except for rows that are dropped in any case."""
        copy = self.copy
        values = [
            f"CAST({quote(copy.origins[column.name].name)} AS {column.type.native}) AS c{place}"
            for place, column in enumerate(match)
        ]
        is_marked = f"({FILE}, {ROW}) IN (SELECT file, place FROM {copy.marks})"
        is_left = SqlWriter().condition(filters.others_than(copy.fetched.dropped))
        copy.connection.execute(
            f"CREATE TEMPORARY TABLE {_REMOVED} AS SELECT DISTINCT {', '.join(values)} "
            f"FROM ({copy.fetched.held_rows()}) WHERE {is_marked} AND {is_left}"
        )
        sent = [f"{wire.wire_value(f'c{place}', column.type)} AS c{place}" for place, column in enumerate(match)]
        keys = copy.connection.sql(f"SELECT {', '.join(sent)} FROM {_REMOVED}").to_arrow_table()
        return keys.cast(wire.wire_schema(match))

    def _write_removed(self, columns: Sequence[Column], match: Sequence[Column], keys: pa.Table) -> None:
        for chunk in keys.to_batches():
            values = {column.name: array for column, array in zip(match, chunk.columns, strict=True)}
            self.files.write([values.get(column.name, pa.nulls(chunk.num_rows)) for column in columns], REMOVE)
