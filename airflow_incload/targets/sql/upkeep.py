"""Retention and compaction of a SQL table."""

from __future__ import annotations

from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core.cursor import now
from airflow_incload.core.errors import ConfigError, RefusedError
from airflow_incload.core.ports import Retention
from airflow_incload.core.results import CompactResult, RetentionResult
from airflow_incload.core.schema import MOMENTS, Kind, Schema, TableName
from airflow_incload.engines import statements
from airflow_incload.targets.sql import witness
from airflow_incload.targets.sql.compare import older
from airflow_incload.targets.sql.ledger import Ledger


def expire(ledger: Ledger, name: TableName, schema: Schema, retention: Retention) -> RetentionResult:
    db, table = ledger.db, statements.table(name, schema.names)
    column = schema.get(retention.column, f"{name.name}: the retention column")
    value = table.c[column.name]
    db.begin_write(name)
    kind = db.cursor_kind(table, column)
    if kind not in MOMENTS and (kind is not Kind.TEXT or db.exists(table, value.is_not(None))):
        raise ConfigError(f"{name.name}.{column.name} is {column.type}, but retention needs a date or a timestamp.")
    expired = older(db, value, column, retention.cutoff) if kind in MOMENTS else sa.false()
    survives = statements.flag(expired) == 0
    if not retention.allow_empty and db.exists(table, expired) and not db.exists(table, survives):
        raise RefusedError(
            f"{name.name}: every row has {column.name} before {retention.cutoff:%Y-%m-%d %H:%M:%SZ}, so retention "
            "would empty the table. Set allow_empty=True if that is meant; nothing was deleted."
        )
    pruned = ledger.prune_log(retention.log_cutoff, retention.dry_run) if retention.log_cutoff else 0
    result = RetentionResult(name.name, column.name, retention.cutoff, 0, retention.dry_run, pruned)
    if retention.dry_run:
        return replace(result, expired=db.scalar(statements.count(table, expired)))

    # First, so that a load between two chunks, or after a crash, brings no row back.
    ledger.ensure()
    state = ledger.table_state()
    ledger.save_table_state(replace(state, horizons={**state.horizons, column.name: retention.cutoff}))
    witness.spare(ledger, table, schema, survives)
    db.run.doing(f"deleting expired rows of {name.name}")
    while deleted := db.delete_some(table, value, expired, retention.chunk_rows):
        db.commit()
        db.run.advance(deleted)
        result = replace(result, expired=result.expired + deleted)
        db.begin_write(name)
    ledger.event("retention", None, result.as_json())
    db.commit()
    return result


def compact(ledger: Ledger, name: TableName, full: bool) -> CompactResult:
    db, table = ledger.db, statements.table(name)
    db.run.doing(f"compacting {name.name}")
    before = db.size(table)
    result = CompactResult(name.name, db.compact(table, full), before, db.size(table))
    db.begin_write(name)
    ledger.ensure()
    ledger.save_table_state(replace(ledger.table_state(), compacted_at=now()))
    ledger.event("compaction", None, result.as_json())
    db.commit()
    return result
