"""A warehouse's table and its ledger as a database."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.fit import Misfits, Refusals
from airflow_incload.core.schema import MOMENTS, Column, ColumnType, Kind, TableName
from airflow_incload.engines.capabilities import Capabilities
from airflow_incload.engines.duckdb.types import as_key
from airflow_incload.engines.statements import Expr, Table
from airflow_incload.targets.warehouse import plain_arrays
from airflow_incload.targets.warehouse.connection import WarehouseConnection
from airflow_incload.targets.working_copy.database import CopyBulk, CopyCatalog, CopyDatabase, CopyDialect


class WarehouseDialect(CopyDialect):
    sql: WarehouseConnection

    def store_type(self, type_: ColumnType, index_width: int = 0) -> ColumnType:
        return self.sql.warehouse.store_type(as_key(type_) if index_width else type_)

    def misfits(self, array: pa.Array, type_: ColumnType) -> Misfits:
        warehouse = self.sql.warehouse
        if type_.kind in MOMENTS:
            first, last = warehouse.moments
            reason = f"is outside the years {first.year} to {last.year}, which {warehouse.name} can hold"
            yield _is_outside(array, first, last), reason
        yield from warehouse.misfits(array, type_)

    def refusals(self, rows: pa.RecordBatch, columns: Sequence[Column]) -> Refusals:
        copy = self.sql.copy
        for column in columns:
            if column.type.element and not copy.warehouse.has_null_elements:
                reason = f"has a NULL element, which an array in {copy.warehouse.name} cannot hold"
                yield column.name, _has_null_element(rows[column.name]), reason
            origin = copy.origins.get(column.name)
            if origin and origin.name in copy.table.moments and origin.type == column.type:
                first, last = copy.table.moments[origin.name]
                reason = f"is outside {first:%Y-%m-%d} to {last:%Y-%m-%d}, which the column's type can hold"
                yield column.name, _is_outside(rows[column.name], first, last), reason

    def exact(self, value: Expr, type_: ColumnType) -> Expr:
        """A working copy's text has no collation."""
        return value if type_.kind is Kind.TEXT else super().exact(value, type_)

    def null_cursor(self, value: Expr, column: Column, kind: Kind) -> Expr:
        """A warehouse holds no infinite dates."""
        return value.is_(None)


def _has_null_element(lists: pa.Array) -> pa.BooleanArray:
    rows = pc.list_parent_indices(lists).filter(pc.list_flatten(lists).is_null())
    return pc.is_in(pa.array(range(len(lists)), pa.int64()), rows)


def _is_outside(moments: pa.Array, first: datetime, last: datetime) -> pa.BooleanArray:
    epoch = datetime(1970, 1, 1)
    ticks = [(end.replace(tzinfo=None) - epoch) // timedelta(microseconds=1) for end in (first, last)]
    ends = plain_arrays.integers(ticks).cast(pa.timestamp("us", "UTC")).cast(moments.type, safe=False)
    return pc.or_(pc.less(moments, ends[0]), pc.greater(moments, ends[1]))


class WarehouseCatalog(CopyCatalog):
    sql: WarehouseConnection

    def check_target(self, name: TableName) -> None:
        self.sql.check_loadable()

    def create_table(self, table: Table, columns: Sequence[Column], key: Sequence[str] = ()) -> None:
        if not self.sql.is_target(table):
            self.sql.ledger_tables.append(table.name)
            return
        super().create_table(table, columns)
        self.sql.copy.key = key

    def add_index(self, table: Table, names: Sequence[str]) -> None:
        if self.sql.is_target(table) and not self.sql.copy.key:
            self.sql.copy.key = names

    def size(self, table: Table) -> int | None:
        return self.sql.copy.table.size

    def compact(self, table: Table, full: bool) -> str:
        method = self.sql.warehouse.compact(self.sql.copy.table, full)
        self.sql.start_over()
        return method


class WarehouseDatabase(CopyDatabase):
    can = Capabilities(
        triggers=False,
        foreign_keys=False,
        runs_sql=False,
        keeps_versions=True,
        renames_tables=False,
        charges_for_reads=True,
    )
    parts = (WarehouseConnection, WarehouseDialect, WarehouseCatalog, CopyBulk)
    sql: WarehouseConnection
