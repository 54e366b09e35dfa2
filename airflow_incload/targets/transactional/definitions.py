"""The DDL of a commit. DDL is not transactional, so it runs first and never replaces a table."""

from __future__ import annotations

from dataclasses import replace

from airflow_incload.core.errors import SchemaError
from airflow_incload.core.schema import Column, Kind
from airflow_incload.targets.transactional.sql import ScriptSql
from airflow_incload.targets.warehouse.requests import StoredTable, TableChange


def definitions(sql: ScriptSql, change: TableChange) -> list[str]:
    """Raises SchemaError for a change that the warehouse cannot make in place."""
    table = sql.table(change.table.name)
    if change.creates_table:
        columns = ", ".join(map(sql.definition, change.columns))
        return [f"CREATE TABLE IF NOT EXISTS {table} ({columns}){sql.layout(change.arrangement, change.columns)}"]
    renames = []
    retypes = []
    relaxations = []
    additions = []
    for old, new in change.alterations:
        if old is None:
            additions.append(f"ADD COLUMN IF NOT EXISTS {sql.definition(replace(new, nullable=True))}")
            continue
        if (old.name, old.type) != (new.name, new.type):
            sql.check_alterable(change.table, old, new)
        if old.name != new.name:
            renames.append(f"RENAME COLUMN {sql.quote(old.name)} TO {sql.quote(new.name)}")
        if old.type != new.type:
            if not sql.can_retype(old.type, new.type):
                raise SchemaError(_how_to_retype(sql, change.table, old, new))
            retypes.append(f"ALTER COLUMN {sql.quote(new.name)} SET DATA TYPE {sql.declared(new.type)}")
        if new.nullable and not old.nullable:
            relaxations.append(f"ALTER COLUMN {sql.quote(new.name)} DROP NOT NULL")
    statements = []
    for actions in (renames, retypes, relaxations, additions):
        if actions:
            statements += sql.alter(table, actions)
    return statements


def _how_to_retype(sql: ScriptSql, table: StoredTable, old: Column, new: Column) -> str:
    quoted = sql.table(table.name)
    column = sql.quote(old.name)
    spare = replace(new, name=f"{old.name}_NEW", nullable=True)
    cast = sql.cast_or_null if old.type.kind is Kind.TEXT else "CAST"  # the load then fills it from the source
    statements = [
        f"ALTER TABLE {quoted} ADD COLUMN {sql.definition(spare)}",
        f"UPDATE {quoted} SET {sql.quote(spare.name)} = {cast}({column} AS {sql.cast_type(new.type)}) WHERE TRUE",
        f"ALTER TABLE {quoted} DROP COLUMN {column}",
        f"ALTER TABLE {quoted} RENAME COLUMN {sql.quote(spare.name)} TO {column}",
    ]
    return (
        f"{table.name}.{old.name} must change from {sql.declared(old.type)} to {sql.declared(new.type)}, which "
        f"cannot be done in place; nothing was changed. Run this, and give the new column any policy that the old one "
        f"has: {'; '.join(statements)}"
    )
