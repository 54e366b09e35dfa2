"""Notices a table that was truncated or restored behind the ledger's back, with one lookup by key."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.schema import Column, Kind, Schema
from airflow_incload.core.watermark import StreamState
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Table, bind
from airflow_incload.targets.sql.ledger import Ledger


def usable(columns: Sequence[Column]) -> list[Column]:
    """Those whose values come back from Python as they went."""
    finer = (Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ)
    return [
        c for c in columns if c.type.kind is not Kind.JSON and not (c.type.kind in finer and (c.type.scale or 0) > 6)
    ]


def pick(db: Database, rows: sa.FromClause, columns: Sequence[Column], *conditions: Expr) -> dict[str, Any] | None:
    """Any one of the rows, or None if there is none."""
    if not (columns := usable(columns)):
        return {} if db.sql.exists(rows, *conditions) else None
    found = db.bulk.records(sa.select(*(rows.c[c.name] for c in columns)).where(*conditions).limit(1), columns)
    return found[0] if found else None


def is_intact(db: Database, table: Table, schema: Schema | None, state: StreamState | None, *also: Expr) -> bool:
    if state is None or not state.stores_rows:
        return True
    if schema is None or state.witness is None:
        return schema is not None or not state.columns
    conditions = list(also)
    for name, value in state.witness.items():
        if (column := schema.find(name)) is None:
            return False
        stored = table.c[column.name]
        if value is None:
            continue
        if name in state.keys or not state.keys:
            conditions.append(stored == bind(value))
        else:  # the cursor, which another stream or a repair may since have raised
            kind = column.type.kind
            conditions.append(
                sa.or_(
                    stored == bind(value),
                    db.dialect.ordered(stored, column.type, kind) >= db.dialect.ordered(bind(value), column.type, kind),
                )
            )
    return db.sql.exists(table, *conditions)


def equal_to(table: Table, witness: dict[str, Any]) -> list[Expr]:
    return [table.c[name] == bind(value) for name, value in witness.items() if value is not None]


def still_there(db: Database, table: Table, schema: Schema | None, states: list[StreamState]) -> list[StreamState]:
    """Without the streams that had rows in a table that is now empty. A refill could pass for their witnesses."""
    if not states or (schema and db.sql.exists(table)):
        return states
    return [state for state in states if state.witness is None or not state.stores_rows]


def spare(ledger: Ledger, table: Table, schema: Schema, survives: Expr) -> None:
    """Before rows are deleted on purpose, move the witnesses that are among them to rows that stay."""
    db = ledger.db
    for state in ledger.states().values():
        if is_intact(db, table, schema, state) and not is_intact(db, table, schema, state, survives):
            columns = [column for name in state.witness or () if (column := schema.find(name))]
            ledger.save(replace(state, witness=pick(db, table, columns, survives)), state)
