"""The working copy of a warehouse's table, which fetches stored rows when a statement needs them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from duckdb import DuckDBPyConnection

from airflow_incload.core.batch import Chunks
from airflow_incload.core.schema import Column, Kind
from airflow_incload.engines.statements import literal, quote
from airflow_incload.targets.warehouse import arrays, filters, wire
from airflow_incload.targets.warehouse.fetched import FetchedRows
from airflow_incload.targets.warehouse.filters import EVERYTHING, Filter
from airflow_incload.targets.warehouse.ledger import WarehouseLedger
from airflow_incload.targets.warehouse.needs import Need, NeedFinder
from airflow_incload.targets.warehouse.requests import ADD
from airflow_incload.targets.warehouse.schema import OpenSchema
from airflow_incload.targets.warehouse.sql_writer import SqlWriter
from airflow_incload.targets.working_copy.copy import DRAFT, FILE, ROW, WorkingCopy

_FIRST_ROWS = -2
"""The file number of a new table's rows that went straight into files."""


class WarehouseCopy(WorkingCopy):
    """The view shows only the rows fetched so far. ``rows_for`` fetches the others that a statement needs."""

    def __init__(self, connection: DuckDBPyConnection, database: str, schema: OpenSchema, name: str) -> None:
        super().__init__(connection, name, database)
        self.warehouse = schema.warehouse
        self.table = schema.table(self.warehouse.stored_name(name))
        self.ledger = WarehouseLedger(connection, self.warehouse, self.table)
        self.fetched = FetchedRows(connection, schema, self.table)
        self.key: Sequence[str] = ()
        """A new table's key, or else its first index."""
        self.first_rows: wire.ChangeFiles | None = None
        self.first_row_count = 0
        spellings = {self.warehouse.stored_name(spelling): spelling for spelling in self.ledger.column_names}
        self.origins = {
            spellings.get(column.name) or self.warehouse.usual_name(column.name): column
            for column in arrays.without_flags(self.table)
        }
        """The warehouse's definition of each column that the table already had, by its name in the working copy."""
        self.emptied: set[str] = set()
        """The stored columns whose values are forgotten."""
        if self.origins:
            defaulted = [name for name, column in self.origins.items() if column.name in self.table.defaulted]
            self.create([replace(column, name=name) for name, column in self.origins.items()], defaulted)

    @property
    def comparable(self) -> dict[str, Column]:
        """The columns that a filter sent to the warehouse may use, each with its stored definition."""
        comparable = {}
        for column in self.columns:
            origin = self.origins.get(column.name)
            if origin and not self.is_rewritten(column) and not column.type.element:
                comparable[column.name] = origin
        return comparable

    def is_rewritten(self, column: Column) -> bool:
        """Whether its stored values must be converted here, since engines would not all cast them alike."""
        origin = self.origins.get(column.name)
        if origin is None:
            return False
        if origin.name in self.emptied:
            return True
        if len(arrays.as_stored(origin, self.warehouse)) != len(arrays.as_stored(column, self.warehouse)):
            return True
        is_wider = column.type.kind in (Kind.INTEGER, Kind.DECIMAL) and column.type.holds(origin.type)
        return not (column.type == origin.type or is_wider)

    def need_finder(self) -> NeedFinder:
        return NeedFinder(self.name, self.comparable, self.warehouse.moments)

    def rows_for(self, need: Need, names: Collection[str], may_change: bool) -> str:
        """What to put after FROM, in a statement that needs these rows and mentions these columns.

        :param may_change: The whole rows must be fetched and kept, since this statement or a later one may change them.
        """
        view = quote(self.name)
        if need.is_count:
            return self._counted(need.where)
        if self.fetched.has(need.where):
            return view
        needs_whole_rows = need.limit is None and self.origins.keys() <= set(names)
        if not (may_change or needs_whole_rows):
            return self._with_peek(need, names)
        if need.lookup:
            self.fetched.look_up(need.lookup)
        else:
            self.fetched.hold(need.where)
        self._replace_view()
        return view

    def hold(self, where: Filter) -> None:
        self.rows_for(Need(where), (), may_change=True)

    def _counted(self, where: Filter) -> str:
        parts = [f"SELECT 1 FROM {quote(self.name)} WHERE {self._condition(where)}"]
        if not self.fetched.has(where):
            parts.append(self.fetched.unheld_count(where))
        return f"({' UNION ALL '.join(parts)})"

    def _condition(self, where: Filter) -> str:
        """The filter as a condition on the view."""
        names = {origin.name: name for name, origin in self.origins.items()}
        on_view = filters.with_columns(where, lambda origin: replace(origin, name=names[origin.name]))
        return SqlWriter().condition(on_view)

    def _with_peek(self, need: Need, names: Collection[str]) -> str:
        columns = [column for column in self.columns if column.name in names] or self.columns[:1]
        origins = [self.origins[column.name] for column in columns if column.name in self.origins]
        stored = [each for origin in origins for each in arrays.as_stored(origin, self.warehouse)]
        [(marked,)] = self.connection.execute(f"SELECT count(*) FROM {self.marks}").fetchall()
        unheld = self.fetched.unheld_rows(need, stored or self.table.columns[:1], marked)
        held = f"SELECT {quote(*(column.name for column in columns))} FROM {quote(self.name)}"
        return f"({held} UNION ALL SELECT {self._values(columns)} FROM ({unheld}))"

    def _values(self, columns: Sequence[Column]) -> str:
        """A select list that gives these columns from stored ones."""
        values = []
        for column in columns:
            origin = self.origins.get(column.name)
            value = "NULL"
            if origin and origin.name not in self.emptied:
                value = arrays.joined_value(arrays.as_stored(origin, self.warehouse))
            values.append(f"CAST({value} AS {column.type.native}) AS {quote(column.name)}")
        return ", ".join(values)

    def _stored_rows(self) -> str | None:
        if self.first_rows and self.first_rows.paths:
            return self._first_rows(self.first_rows)
        if self.fetched.fetches and self.fetched.dropped != EVERYTHING:
            return f"SELECT {self._values(self.columns)}, {FILE}, {ROW} FROM ({self.fetched.held_rows()})"
        return None

    def _first_rows(self, files: wire.ChangeFiles) -> str:
        stored = [arrays.as_stored(column, self.warehouse) for column in self.columns]
        values = [
            f"CAST({arrays.joined_value(parts)} AS {column.type.native}) AS {quote(column.name)}"
            for column, parts in zip(self.columns, stored, strict=True)
        ]
        names = quote(*(each.name for parts in stored for each in parts), "_incload_operation")
        paths = ", ".join(map(literal, files.paths))
        places = f"{_FIRST_ROWS}::BIGINT AS {FILE}, NULL::BIGINT AS {ROW}"
        return f"SELECT {', '.join(values)}, {places} FROM read_parquet([{paths}]) first_rows({names})"

    def new_files(self) -> wire.ChangeFiles:
        return wire.ChangeFiles(self.stored_columns(self.columns), self.warehouse.scratch)

    def add_to(self, files: wire.ChangeFiles, chunks: Chunks) -> int:
        """Write whole rows as added ones, and count them."""
        stored = [arrays.as_stored(column, self.warehouse) for column in self.columns]
        count = 0
        for chunk in chunks:
            self.warehouse.run.check()
            sent = []
            for values, parts in zip(chunk.columns, stored, strict=True):
                sent += arrays.split_values(values, parts)
            count += files.write(sent, ADD)
        return count

    def write_directly(self, chunks: Chunks) -> int:
        """No later statement of the load changes a new table's rows, so they go straight into the commit's files."""
        self.first_rows = self.new_files()
        self.first_row_count = self.add_to(self.first_rows, chunks)
        self.first_rows.finish()
        self._replace_view()
        return self.first_row_count

    def stored(self, column: Column) -> Column:
        """The column with the name that it has in the warehouse after the commit."""
        origin = self.origins.get(column.name)
        if origin and column.name not in self.renamed:
            return replace(column, name=origin.name)
        return replace(column, name=self.warehouse.stored_name(column.name))

    def stored_columns(self, columns: Sequence[Column]) -> list[Column]:
        """The warehouse's columns that hold these after the commit. An array may take two."""
        return [part for column in columns for part in arrays.as_stored(self.stored(column), self.warehouse)]

    def drop(self, where: Filter) -> None:
        """Delete rows by a condition, which the warehouse then applies itself."""
        self.delete(f"SELECT {FILE}, {ROW} FROM {quote(self.name)} WHERE {self._condition(where)}", [])
        self.fetched.dropped = filters.any_of([self.fetched.dropped, where])

    def _forget_stored_rows(self) -> None:
        self.fetched.dropped = EVERYTHING

    def rename(self, old: str, new: str) -> None:
        super().rename(old, new)
        if old in self.origins:
            self.origins[new] = self.origins.pop(old)

    def forget_values(self, name: str) -> None:
        if name in self.origins:
            self.emptied.add(self.origins[name].name)
        super().forget_values(name)

    def rows_in(self, condition: str) -> str:
        """A query for the whole rows of the view that meet a condition, in the form in which they are sent."""
        values = ", ".join(wire.wire_value(quote(column.name), column.type) for column in self.columns)
        return f"SELECT {values} FROM {quote(self.name)} shown WHERE {FILE} = {DRAFT} OR ({FILE} >= 0 AND {condition})"
