"""Turns a stream's rejected rows back into batches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from airflow_incload.core.batch import BROKEN, ORIGIN, RAW, Batch, Header, Reading
from airflow_incload.core.cursor import Cursor
from airflow_incload.core.errors import RefusedError
from airflow_incload.core.modes import Append, AppendHigher, LoadOptions, Mode, Replace, recall_mode
from airflow_incload.core.partition import IntoPartition
from airflow_incload.core.rejects import record_fields
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import Column, Schema
from airflow_incload.core.values import chunk_of, from_text, to_text
from airflow_incload.core.watermark import Start, StreamState
from airflow_incload.targets.sql.ledger import Ledger
from airflow_incload.targets.sql.ledger_tables import REJECTS
from airflow_incload.targets.sql.partitions import Partitions


def replays(ledger: Ledger, state: StreamState) -> Iterator[tuple[Batch, LoadOptions]]:
    """One for each partition. Rows that still do not fit are rejected again."""
    by_partition: dict[str | None, list[dict[str, Any]]] = defaultdict(list)
    for reject in reversed(ledger.select(REJECTS, newest="rejected_at", stream=state.stream.name)):
        by_partition[reject["partition_name"]].append(reject)
    for partition, rejects in by_partition.items():
        schema = Schema(tuple(Column(name, replace(type_, engine="")) for name, type_ in state.columns.items()))
        cursor = Cursor(state.cursor, state.cursor_kind) if state.cursor and state.cursor_kind else None
        # Without a cursor nothing was read again, so a row that equals a stored one is still another row.
        reading = Reading(ledger.db.sql.now(), cursor=cursor, range="rejected rows", rereads=cursor is not None)
        start = Start(state.position, state.revision)
        ids = tuple(reject["reject_id"] for reject in rejects)
        header = Header(new_id(), state.stream, state.definition, start, schema, reading, new_id(), replays=ids)
        options = LoadOptions(mode=_mode(ledger, state, partition), max_rejects=len(rejects))
        yield Batch(header, [_chunk(schema, rejects)]), options


def _mode(ledger: Ledger, state: StreamState, name: str | None) -> Mode:
    if name is not None and (partition := Partitions(ledger).find(name)):
        return IntoPartition(action="append", partition=name, level=partition.level, slice=partition.slice)
    if state.mode in (Replace.name, AppendHigher.name):
        return Append()
    if (mode := recall_mode(state.mode, state.mode_fields)) is None:
        raise RefusedError(f"These rows were rejected in another mode than {state.mode}, and cannot be replayed in it.")
    return mode


def _chunk(schema: Schema, rejects: list[dict[str, Any]]) -> pa.RecordBatch:
    records = [record_fields(reject["record"]) for reject in rejects]
    arrays = [
        from_text([to_text((r or {}).get(column.name)) for r in records], column.type) for column in schema.columns
    ]
    chunk = chunk_of(schema.columns, arrays)
    broken = [reject["reason"] if record is None else None for reject, record in zip(rejects, records, strict=True)]
    extras = {ORIGIN: [r["origin"] for r in rejects], BROKEN: broken, RAW: [r["record"] for r in rejects]}
    for name, texts in extras.items():
        chunk = chunk.append_column(name, pa.array(texts, pa.string()))
    return chunk
