"""Retention and compaction of a SQL table."""

from __future__ import annotations

from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core.cursor import now
from airflow_incload.core.errors import ConfigError, RefusedError
from airflow_incload.core.partition import expired
from airflow_incload.core.ports import Retention
from airflow_incload.core.results import CompactResult, RetentionResult
from airflow_incload.core.schema import MOMENTS, Kind, Schema, TableName
from airflow_incload.engines import statements
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Table
from airflow_incload.targets.sql import sentinels
from airflow_incload.targets.sql.compare import older
from airflow_incload.targets.sql.edits import Edits, saved_edits
from airflow_incload.targets.sql.ledger import Ledger
from airflow_incload.targets.sql.partitions import Partitions, member


def expire(ledger: Ledger, name: TableName, schema: Schema | None, retention: Retention) -> RetentionResult:
    """``schema`` is None where the partitions store no rows."""
    db, table = ledger.db, statements.table(name, schema.names if schema else ())
    db.sql.begin_write(name)
    partitions = Partitions(ledger)
    stored = partitions.list()
    old = [] if retention.partitions is None else expired(stored, retention.partitions)
    doomed = [member(db, table, schema, partition) for partition in old if schema and partition.level == "managed"]
    aged = _aged(db, table, schema, retention) if schema else None
    goes = statements.flag(sa.or_(sa.false(), *doomed, *([] if aged is None else [aged[1]]))) == 1
    empties = (
        (db.sql.exists(table, goes) and not db.sql.exists(table, sa.not_(goes)))
        if schema
        else bool(old) and old == stored
    )
    if empties and not retention.allow_empty:
        raise RefusedError(
            f"{name.name}: deleting {retention} would empty the table. "
            "Set allow_empty=True if that is meant; nothing was deleted."
        )
    pruned = ledger.prune_log(retention.log_cutoff, retention.dry_run) if retention.log_cutoff else 0
    result = RetentionResult(name.name, str(retention), retention.dry_run, 0, tuple(each.name for each in old), pruned)
    if retention.dry_run:
        return replace(result, expired=db.sql.scalar(statements.count(table, goes)) if schema else 0)

    ledger.ensure()
    if aged and retention.cutoff:  # first, so that a load between two chunks, or after a crash, brings no row back
        state = ledger.table_state()
        ledger.save_table_state(replace(state, horizons={**state.horizons, aged[0]: retention.cutoff}))
    if schema:
        sentinels.spare(ledger, table, schema, sa.not_(goes))
    db.run.doing(f"deleting expired rows of {name.name}")
    for partition in old:  # each in one transaction, so that no reader sees a part of one
        if schema and partition.level == "managed":
            db.run.advance(db.sql.execute(sa.delete(table).where(member(db, table, schema, partition))))
        partitions.forget(partition.name)
        _commit_and_go_on(db, name)
    while aged and (deleted := db.catalog.delete_some(table, table.c[aged[0]], aged[1], retention.chunk_rows)):
        db.run.advance(deleted)
        _commit_and_go_on(db, name)
    result = replace(result, expired=db.run.rows)
    if schema and aged and result.expired:
        _tidy(ledger, table, schema)
    ledger.event("retention", None, result.as_json())
    db.sql.commit()
    return result


def _aged(db: Database, table: Table, schema: Schema, retention: Retention) -> tuple[str, Expr] | None:
    """The column that tells a row's age, and the condition for being too old."""
    if retention.column is None or retention.cutoff is None:
        return None
    column = schema.get(retention.column, f"{table.name}: the retention column")
    value, kind = table.c[column.name], db.dialect.cursor_kind(table, column)
    if kind in MOMENTS:
        return column.name, older(db, value, column, retention.cutoff)
    if kind is Kind.TEXT and not db.sql.exists(table, value.is_not(None)):  # it may hold times, once it holds anything
        return None
    raise ConfigError(f"{table.name}.{column.name} is {column.type}, but retention needs a date or a timestamp.")


def _commit_and_go_on(db: Database, name: TableName) -> None:
    db.sql.commit()
    db.sql.begin_write(name)


def _tidy(ledger: Ledger, table: Table, schema: Schema) -> None:
    """The ledger must not speak of rows that are gone, nor keep their values."""
    if edits := saved_edits(ledger):
        Edits(ledger, table, schema, list(edits[0].key)).forget_orphans()
    Partitions(ledger).recount(table, schema)


def compact(ledger: Ledger, name: TableName, full: bool) -> CompactResult:
    db, table = ledger.db, statements.table(name)
    db.run.doing(f"compacting {name.name}")
    before = db.catalog.size(table)
    result = CompactResult(name.name, db.catalog.compact(table, full), before, db.catalog.size(table))
    db.sql.begin_write(name)
    ledger.ensure()
    ledger.save_table_state(replace(ledger.table_state(), compacted_at=now()))
    ledger.event("compaction", None, result.as_json())
    db.sql.commit()
    return result
