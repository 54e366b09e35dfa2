"""Loads into a new partition, onto an existing one, or over one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.cursor import now
from airflow_incload.core.errors import DataError, RefusedError
from airflow_incload.core.partition import LONGEST_NAME, PARTITION, IntoPartition, Partition, check_entry, choose_name
from airflow_incload.core.profile import Profiler
from airflow_incload.core.repeats import Repeats
from airflow_incload.core.schema import ColumnType, Kind
from airflow_incload.core.watermark import Position
from airflow_incload.engines import statements
from airflow_incload.engines.statements import Expr, bind
from airflow_incload.targets.sql.load import Load
from airflow_incload.targets.sql.modes.append import Receipt, not_yet_appended
from airflow_incload.targets.sql.partitions import Partitions, member, within
from airflow_incload.targets.sql.stager import Rows

_MOST_REMEMBERED = 500_000


def into_partition(load: Load, mode: IntoPartition) -> None:
    partitions, header = Partitions(load.ledger), load.header
    latest = next((each.name for each in partitions.list(limit=1)), None)
    load.partition = name = choose_name(mode, load.db.run.started_at, latest)
    existing = partitions.find(name)
    check_entry(load.name.name, mode, header, existing)
    columns = {column.name: column.type for column in header.schema.columns}
    partition = Partition(name, mode.level, now(), now(), header.receipt, columns, header.reading.newest, mode.slice)
    if existing and mode.action == "overwrite":
        partition = replace(partition, created_at=existing.created_at, receipt=existing.receipt)
    elif existing:
        partition = replace(
            existing,
            updated_at=now(),
            read_at=max(existing.read_at, partition.read_at),
            columns=existing.columns | columns,
        )

    fill = {"managed": _store_rows, "registered": _count_rows, "addressed": _note_schema}[mode.level]
    if (filled := fill(load, mode, partition)) is None:
        return
    load.recorded = True
    load.ledger.ensure()
    if mode.action == "overwrite":
        partitions.forget(name)
        load.reject_log.salt = name
    if load.state and not load.trusted and mode.level == "managed":
        load.at_commit.append(lambda: partitions.recount(load.target, load.schema_now))
    load.at_commit.insert(0, lambda: partitions.save(filled))


def _store_rows(load: Load, mode: IntoPartition, partition: Partition) -> Partition | None:
    overwrite = mode.action == "overwrite"
    receipt = Receipt(load, needed=not overwrite)
    profiler = Profiler(partition, load.layout.columns)
    load.stager.tap = profiler.add
    rows = load.stage()
    also: dict[Expr, Any] = {}
    if mode.slice:
        _refuse_strays(load, mode, rows)
    else:
        also[load.own_column(PARTITION, ColumnType(Kind.TEXT, LONGEST_NAME))] = bind(partition.name)
    if receipt.seen or (overwrite and load.conflict.stale and _changed_since(load, partition)):
        load.counts.unchanged = rows.count
        return None
    fresh = not_yet_appended(load, rows) if load.header.reading.rereads and not overwrite else rows
    if (expired := load.compare.expired(fresh.table)) is not None:
        kept = load.compare.derive(sa.select(*load.compare.values(fresh.table)).where(sa.not_(expired)))
        load.counts.skipped, fresh = fresh.count - kept.count, kept
    if fresh.count < rows.count:  # the profile has seen rows that are not going in
        profiler = Profiler(partition, load.layout.columns)
        for chunk in load.db.bulk.read(sa.select(*load.compare.values(fresh.table)), load.layout.columns):
            profiler.add(chunk)

    load.prepare(index=[load.schema_now.get(mode.slice.column, "").name if mode.slice else PARTITION])
    if load.existing is None and load.layout.cursor and not (mode.slice and mode.slice.column == load.layout.cursor):
        load.db.catalog.add_index(load.target, [load.layout.cursor])
    if overwrite:
        _empty(load, mode, partition, rows.count)
    load.counts.inserted = load.insert(fresh, also=also)
    receipt.file()
    return profiler.partition() if overwrite or fresh.count or load.counts.rejected else None


def _changed_since(load: Load, partition: Partition) -> bool:
    """Backfills of other partitions overlap freely. Only a later read of this one makes a batch too old."""
    stored = Partitions(load.ledger).find(partition.name)
    return bool(stored and stored.read_at > load.header.reading.read_at)


def _refuse_strays(load: Load, mode: IntoPartition, rows: Rows) -> None:
    assert mode.slice
    inside = statements.flag(within(load.db, rows.table, load.schema_now, mode.slice)) == 1
    if strays := load.db.sql.scalar(statements.count(rows.table, sa.not_(inside))):
        raise DataError(
            f"{load.name.name}: {strays:,} of the rows lie outside the partition {mode.slice}. "
            "Filter the source to match it; nothing was loaded."
        )


def _empty(load: Load, mode: IntoPartition, partition: Partition, incoming: int) -> None:
    inside = member(load.db, load.target, load.schema_now, partition)
    load.counts.deleted = load.db.sql.execute(sa.delete(load.target).where(inside))
    if load.counts.deleted and not incoming and not mode.allow_empty:
        raise RefusedError(
            f"{load.name.name}: the batch has no rows. Set allow_empty to empty the partition {partition.name}; "
            "nothing was loaded."
        )


def _count_rows(load: Load, mode: IntoPartition, partition: Partition) -> Partition | None:
    overwrite, goes_on = mode.action == "overwrite", load.trusted and not load.header.start.note
    receipt = Receipt(load, needed=not overwrite)
    if load.header.reading.rereads and not overwrite:
        receipt.refuse_if_overtaken()
    repeats = Repeats(
        load.header, load.trusted.delivered if load.trusted and goes_on and not overwrite else "", _MOST_REMEMBERED
    )
    profiler = Profiler(partition, load.layout.columns)
    for chunk in load.stager.fitted(repeats.filtered(load.batch.chunks)):
        profiler.add(chunk)
    counts = load.counts
    counts.read, counts.rejected = load.stager.read + repeats.dropped, load.stager.refused
    counts.inserted = 0 if receipt.seen else profiler.rows
    counts.unchanged = counts.read - counts.rejected - counts.inserted
    if not load.header.is_aside:
        load.delivered = repeats.remembered()
    load.ledger.ensure()
    receipt.file()
    return profiler.partition() if overwrite or counts.inserted or counts.rejected else None


def _note_schema(load: Load, mode: IntoPartition, partition: Partition) -> Partition:
    """No row is read, so the watermark stays."""
    load.conflict = replace(load.conflict, fixed=load.trusted.position if load.trusted else Position())
    return partition
