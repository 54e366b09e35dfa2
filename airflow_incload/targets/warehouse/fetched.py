"""The rows that a working copy has fetched from its warehouse. Columns have their stored names and types here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc
from duckdb import DuckDBPyConnection

from airflow_incload.core.run import new_id
from airflow_incload.core.schema import Column, Kind
from airflow_incload.engines.statements import quote
from airflow_incload.targets.warehouse import filters, wire
from airflow_incload.targets.warehouse.filters import EVERYTHING, NOTHING, Filter, Test
from airflow_incload.targets.warehouse.needs import Lookup, Need
from airflow_incload.targets.warehouse.requests import Read, StoredTable
from airflow_incload.targets.warehouse.schema import OpenSchema
from airflow_incload.targets.warehouse.sql_writer import SqlWriter
from airflow_incload.targets.working_copy.copy import FILE, with_places

HELD = "_incload_held"
_DUCKDB = SqlWriter()
_LONGEST_END = 200
"""The longest text or bytes value to use as a range's bound. Bounds go into a statement, whose length is limited."""


@dataclass(frozen=True)
class Fetch:
    """One request for rows to hold. Rows that are equal in ``chosen_by`` were all fetched, or none of them."""

    chosen_by: frozenset[Column]
    where: Filter | None = None
    """None for a lookup."""


class FetchedRows:
    """Rows that may be changed are fetched whole and kept (held) in one DuckDB table.

    A row's ``FILE`` is the number of the fetch that brought it. For a statement that only reads, less is fetched: a
    count, or some columns of some rows (a peek).
    """

    def __init__(self, connection: DuckDBPyConnection, schema: OpenSchema, table: StoredTable) -> None:
        self.connection = connection
        self.schema = schema
        self.table = table
        self.fetches: list[Fetch] = []
        self.dropped: Filter = NOTHING if table.columns else EVERYTHING
        """The stored rows that are deleted by a condition, without having been fetched."""
        self._looked_up: dict[tuple[Column, ...], str] = {}
        """By key, the table of the values whose rows are held."""
        self._peeks: dict[Read, str] = {}

    def has(self, where: Filter) -> bool:
        """Whether every stored row that meets the filter is known to have been fetched or dropped."""
        if self._remaining(where) == NOTHING:
            return True
        parts = set(filters.conjuncts(where))
        for fetch in self.fetches:
            if fetch.where is not None and parts >= set(filters.conjuncts(fetch.where)):
                return True
        equalities = {part.column: part for part in parts if isinstance(part, Test) and part.operator == "="}
        for key, looked_up in self._looked_up.items():
            if equalities.keys() >= set(key):
                is_key = _DUCKDB.condition(filters.all_of(equalities[column] for column in key))
                if self.connection.execute(f"FROM {looked_up} WHERE {is_key} LIMIT 1").fetchall():
                    return True
        return False

    def held_rows(self) -> str:
        """A query for the held rows, with their ``FILE`` and ``ROW``."""
        return with_places(HELD, [FILE, *(column.name for column in self.table.columns)])

    def _remaining(self, where: Filter) -> Filter:
        return filters.all_of([where, filters.others_than(self.dropped)])

    def hold(self, where: Filter) -> None:
        read = Read(tuple(self.table.columns), self._remaining(where))
        self._hold(read, Fetch(frozenset(filters.columns_in(where)), where))

    def look_up(self, lookup: Lookup) -> None:
        """Hold the rows that have these keys. Only new keys are asked for."""
        key = lookup.key
        if key not in self._looked_up:
            self._looked_up[key] = self._new_table(key)
        asked = self._unheld_keys(lookup)
        read = self._by_keys(Read(tuple(self.table.columns), self._remaining(EVERYTHING)), key, asked)
        if read.where != NOTHING:
            self._hold(read, Fetch(frozenset(key)))
            self.connection.execute(f"INSERT INTO {self._looked_up[key]} FROM {asked}")
        self.connection.execute(f"DROP TABLE {asked}")

    def _unheld_keys(self, lookup: Lookup) -> str:
        """The name of a new table with those of the keys whose rows may not be held."""
        key = lookup.key
        values = [
            f"TRY_CAST({quote(name)} AS {column.type.native}) AS {quote(column.name)}"
            for column, name in zip(key, lookup.names, strict=True)
        ]
        held = [fetch.where for fetch in self.fetches if fetch.where is not None and fetch.chosen_by <= set(key)]
        unwanted = filters.any_of([*held, *(Test(column, "IS NULL") for column in key)])
        keys = (
            f"SELECT DISTINCT * FROM (SELECT {', '.join(values)} FROM {quote(lookup.table)}) "
            f"WHERE {_DUCKDB.condition(filters.others_than(unwanted))}"
        )
        if key in self._looked_up:
            keys += f" EXCEPT FROM {self._looked_up[key]}"
        table = self._new_table(key)
        self.connection.execute(f"INSERT INTO {table} {keys}")
        return table

    def _by_keys(self, read: Read, key: tuple[Column, ...], table: str) -> Read:
        """The read, for only the keys in that table."""
        sent = ", ".join(wire.wire_value(quote(column.name), column.type) for column in key)
        keys = self.connection.sql(f"SELECT {sent} FROM {table} ORDER BY ALL").to_arrow_table()
        if not keys.num_rows:
            return replace(read, where=NOTHING)
        schema = wire.wire_schema(key)
        key_values = keys.rename_columns(schema.names).cast(schema)
        where = filters.all_of([read.where, range_of(key, key_values)])
        return replace(read, where=where, key=key, key_values=key_values)

    def _hold(self, read: Read, fetch: Fetch) -> None:
        rows = self._fetched(read)
        numbered = f"SELECT {len(self.fetches):d}::BIGINT AS {FILE}, *"
        if self.fetches:
            unheld = f"FROM {rows} EXCEPT ALL SELECT * EXCLUDE ({FILE}) FROM {HELD}"
            self.connection.execute(f"INSERT INTO {HELD} {numbered} FROM ({unheld})")
        else:
            self.connection.execute(f"CREATE TEMPORARY TABLE {HELD} AS {numbered} FROM {rows}")
        self.connection.execute(f"DROP TABLE {rows}")
        self.fetches.append(fetch)

    def queue_count(self, where: Filter) -> None:
        if not self.has(where):
            self.schema.queue_count(self.table.name, self._remaining(where))

    def unheld_count(self, where: Filter) -> str:
        """A query with one row for each stored row that meets the filter, and is not held."""
        where = self._remaining(where)
        query = f"SELECT 1 FROM range({self.schema.count(self.table.name, where):d}) numbers(n)"
        if self.fetches:
            query += f" WHERE n >= (SELECT count(*) FROM {HELD} WHERE {_DUCKDB.condition(where)})"
        return query

    def unheld_rows(self, need: Need, columns: Sequence[Column], marked: int) -> str:
        """A query for these columns of the needed rows that are not held.

        :param marked: How many held rows have been deleted or updated. The read's limit is raised by as many.
        """
        read = Read(tuple(columns), self._remaining(need.where), need.order, need.limit)
        if read.limit is not None:
            read = replace(read, limit=read.limit + marked)
        if need.lookup:
            read = self._by_keys(read, need.lookup.key, self._unheld_keys(need.lookup))
        if need.lookup or read not in self._peeks:
            self._peeks[read] = self._fetched(read)
        query = f"FROM {self._peeks[read]}"
        if self.fetches:
            names = quote(*(column.name for column in columns))
            query += f" EXCEPT ALL SELECT {names} FROM {HELD} WHERE {_DUCKDB.condition(read.where)}"
        return query

    def _fetched(self, read: Read) -> str:
        """The name of a new table with the rows."""
        table = self._new_table(read.columns)
        if read.where == NOTHING:
            return table
        schema = wire.wire_schema(read.columns)
        for rows in self.schema.warehouse.read(self.table, read):
            self.schema.warehouse.run.check()
            self.connection.from_arrow(wire.as_wire_rows(rows.columns, schema)).insert_into(table)
        return table

    def _new_table(self, columns: Iterable[Column]) -> str:
        name = f"_incload_fetched_{new_id()[:12]}"
        declared = ", ".join(f"{quote(column.name)} {column.type.native}" for column in columns)
        self.connection.execute(f"CREATE TEMPORARY TABLE {name} ({declared})")
        return name


def range_of(key: Sequence[Column], values: pa.Table) -> Filter:
    """A filter from the lowest to the highest value of each suitable column. It lets a warehouse skip most rows."""
    tests = []
    for column, array in zip(key, values.columns, strict=True):
        if array.null_count or column.type.kind in (Kind.BOOLEAN, Kind.UUID):
            continue
        ends = pc.min_max(array).as_py()
        if any(isinstance(end, str | bytes) and len(end) > _LONGEST_END for end in ends.values()):
            continue
        tests += [Test(column, ">=", ends["min"]), Test(column, "<=", ends["max"])]
    return filters.all_of(tests)
