"""Runs an UPDATE of wide rows as a DELETE and an INSERT. DuckDB can spill those to disk, but not an UPDATE."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.schema import TableName
from airflow_incload.engines.connection import SCRATCH_PREFIX, Connection
from airflow_incload.engines.duckdb import sizes
from airflow_incload.engines.duckdb.catalog import DuckDBCatalog
from airflow_incload.engines.duckdb.dialect import DuckDBDialect
from airflow_incload.engines.statements import Expr, Sql, quote

_UPDATED = f"{SCRATCH_PREFIX}updated"
_PLACE = "_incload_rowid"


def new_values(update: Any, names: Sequence[str]) -> list[Expr]:
    """The value of each named column after the update."""
    values = {getattr(key, "name", key): value for key, value in update._values.items()}
    labelled = []
    for number, name in enumerate(names):
        stored = Sql(update.table, f".{quote(name)}")
        labelled.append(values.get(name, stored).label(f"c{number}"))
    return labelled


def by_replacing(sql: Connection, update: Any) -> int | None:
    """Returns how many rows changed, or None if the caller should run a plain UPDATE."""
    table = update.table
    source = next((value.table for value in update._values.values() if isinstance(value, sa.ColumnClause)), None)
    if not (isinstance(source, sa.TableClause) and sizes.holds_bulky_rows(sql, source)):
        return None
    catalog = DuckDBCatalog(sql, DuckDBDialect(sql))
    name = TableName(table.name, table.schema)
    schema = catalog.describe(name)
    if schema is None or schema.find("rowid") or catalog.interceptors(name) or catalog.is_referenced(name):
        return None  # a trigger or a foreign key would react to the DELETE
    stored = [column.name for column in schema.columns if not column.generated]
    new = new_values(update, stored)
    rows = sa.select(Sql(table, ".rowid").label(_PLACE), *new).select_from(table).where(update.whereclause)
    sql.execute(Sql(f"CREATE TEMPORARY TABLE {_UPDATED} AS ", rows))
    sql.execute(Sql("DELETE FROM ", table, f" WHERE rowid IN (SELECT {_PLACE} FROM {_UPDATED})"))
    count = sql.execute(Sql("INSERT INTO ", table, f" ({quote(*stored)}) SELECT * EXCLUDE ({_PLACE}) FROM {_UPDATED}"))
    sql.execute(f"DROP TABLE {_UPDATED}")
    return count
