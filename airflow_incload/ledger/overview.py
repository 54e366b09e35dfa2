"""Reads what a ledger knows of many tables, in one query."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa

from airflow_incload.core import stored
from airflow_incload.core.stream_state import StreamState
from airflow_incload.engines.statements import Expr, Sql, flag
from airflow_incload.ledger.ledger import Ledger
from airflow_incload.ledger.tables import REJECTS, STREAMS

_TABLES_IN_A_QUERY = 500


@dataclass
class TableEntry:
    """One table's part of the ledger."""

    stored_states: dict[str, tuple[str, int]] = field(default_factory=dict)
    """By stream, its state as text, and the format of its row."""
    streams_with_rejects: set[str] = field(default_factory=set)

    def states(self) -> dict[str, StreamState]:
        states = {}
        for stream, (text, format_) in self.stored_states.items():
            stored.check_format(format_)
            states[stream] = stored.parse(StreamState, text)
        return states


def entries_of(ledgers: Sequence[Ledger]) -> list[TableEntry]:
    """The entry of each ledger's table. The ledgers must share a connection."""
    by_schema: dict[str | None, list[Ledger]] = {}
    for ledger in ledgers:
        by_schema.setdefault(ledger.schema, []).append(ledger)
    entries = {}
    for schema, in_schema in by_schema.items():
        entries[schema] = _read(in_schema[0], [ledger.target_table for ledger in in_schema])
    return [entries[ledger.schema].get(ledger.target_table, TableEntry()) for ledger in ledgers]


def _read(ledger: Ledger, tables: Sequence[str]) -> dict[str, TableEntry]:
    if not ledger.has(STREAMS):
        return {}
    streams = ledger.table(STREAMS)
    columns = [streams.c[name] for name in ("target_table", "stream", "state", "format")]
    query = sa.select(*columns, _has_rejects(ledger))
    entries: dict[str, TableEntry] = {}
    for start in range(0, len(tables), _TABLES_IN_A_QUERY):
        is_asked = streams.c.target_table.in_(tables[start : start + _TABLES_IN_A_QUERY])
        for table, stream, state, format_, has_rejects in ledger.db.sql.rows(query.where(is_asked)):
            entry = entries.setdefault(table, TableEntry())
            entry.stored_states[stream] = (state, format_)
            if has_rejects:
                entry.streams_with_rejects.add(stream)
    return entries


def _has_rejects(ledger: Ledger) -> Expr:
    if not ledger.has(REJECTS):
        return Sql("0")
    streams = ledger.table(STREAMS)
    rejects = ledger.table(REJECTS)
    return flag(sa.exists().where(rejects.c.stream == streams.c.stream))
