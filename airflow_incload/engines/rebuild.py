"""Makes a table again with other types or another key, on the engines that cannot alter those."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from airflow_incload.core.run import new_id
from airflow_incload.core.schema import Column, TableName
from airflow_incload.engines.catalog import Catalog
from airflow_incload.engines.connection import SCRATCH_PREFIX
from airflow_incload.engines.statements import Sql, Table


def rebuild(
    catalog: Catalog,
    table: Table,
    changed: Sequence[Column],
    key: Sequence[str] | None,
    defaults: Mapping[str, str],
    afterwards: Sequence[str | Sql],
) -> None:
    """Rebuild the table in the open transaction. It keeps its name, so views on it stay as they are.

    :param key: The new primary key. None keeps the present one.
    :param defaults: Each column's default, as SQL.
    :param afterwards: The statements that recreate the table's indexes, triggers and comments.
    """
    sql = catalog.sql
    dialect = catalog.dialect
    schema = catalog.describe(TableName(table.name, table.schema))
    assert schema
    if key is None:
        key = schema.key
    new = {column.name: column for column in changed}
    parts = []
    for old in schema.columns:
        column = new.get(old.name, old)
        if column.name in key:
            column = replace(column, nullable=False)
        declared = dialect.declare(column)
        if old.name in defaults:
            declared += f" DEFAULT ({defaults[old.name]})"
        parts.append(declared)
    if key:
        parts.append(f"PRIMARY KEY ({dialect.quote(*key)})")
    copy = SCRATCH_PREFIX + new_id()[:12]
    sql.execute(Sql(f"CREATE TEMPORARY TABLE {copy} AS SELECT * FROM ", table))
    sql.execute(Sql("DROP TABLE ", table))
    sql.execute(Sql("CREATE TABLE ", table, f" ({', '.join(parts)})"))
    sql.execute(Sql("INSERT INTO ", table, f" SELECT * FROM {copy}"))
    sql.execute(f"DROP TABLE {copy}")
    for statement in afterwards:
        sql.execute(statement)
