"""The ledger of a warehouse's table: one JSON document that each commit replaces, and an archive of its log.

The document has the newest entries of the log. A later commit moves them to the archive, so every archived entry is of
a commit that succeeded, and a load never reads the whole log.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from duckdb import DuckDBPyConnection

from airflow_incload.core import stored
from airflow_incload.core.schema import Kind
from airflow_incload.core.stream_state import StreamState
from airflow_incload.engines.duckdb import types
from airflow_incload.engines.statements import literal, quote
from airflow_incload.ledger.tables import ALL, EVENTS, LOADS, STREAMS, LedgerTable
from airflow_incload.targets.warehouse.requests import StoredTable
from airflow_incload.targets.warehouse.warehouse import Warehouse

Entry: TypeAlias = dict[str, Any]
_LOGS = (LOADS, EVENTS)
_NUMBERS = {Kind.INTEGER: "BIGINT", Kind.FLOAT: "DOUBLE"}


@dataclass(frozen=True)
class LedgerDocument:
    columns: list[str] = field(default_factory=list)
    """The table's columns as the loads spell them."""
    tables: dict[str, list[Entry]] = field(default_factory=dict)


class LedgerChanges(NamedTuple):
    text: str
    archived: dict[str, str]
    forgotten: list[str]


def document_of(table: StoredTable) -> LedgerDocument:
    return stored.parse(LedgerDocument, table.ledger) if table.ledger else LedgerDocument()


def empty_document() -> str:
    return stored.dump(LedgerDocument())


def states_of(table: StoredTable) -> list[StreamState]:
    return [stored.parse(StreamState, row["state"]) for row in document_of(table).tables.get(STREAMS.name, ())]


class WarehouseLedger:
    """Each of the ledger's tables is put into DuckDB when a statement first names it."""

    def __init__(self, connection: DuckDBPyConnection, warehouse: Warehouse, table: StoredTable) -> None:
        self._connection = connection
        self._warehouse = warehouse
        self._table = table
        self._document = document_of(table)
        self.column_names = self._document.columns
        self._loaded: list[LedgerTable] = []
        self._archive: dict[str, Entry] | None = None
        """The archived log entries by id, or None until they have been read."""

    @property
    def has_streams(self) -> bool:
        return bool(self._rows(STREAMS))

    def prepare_for(self, sql: str, reads_whole_log: bool) -> None:
        named = [which for which in ALL if quote(which.name) in sql]
        for which in named:
            self._load(which)
        if reads_whole_log and self._archive is None and any(which in _LOGS for which in named):
            self._load_archive()

    def _load(self, which: LedgerTable) -> None:
        if which not in self._loaded:
            declared = [f"{quote(name)} {types.store(type_).native}" for name, type_ in which.with_format.items()]
            self._connection.execute(f"CREATE TABLE {quote(which.name)} ({', '.join(declared)})")
            self._insert(which, self._recorded(which))
            self._loaded.append(which)

    def _recorded(self, which: LedgerTable) -> list[Entry]:
        return self._document.tables.get(which.name, [])

    def _insert(self, which: LedgerTable, rows: Sequence[Entry]) -> None:
        """Insert the rows as JSON. An Arrow table would import pandas, which takes a quarter of an idle run's time."""
        if rows:
            fields = {name: _NUMBERS.get(type_.kind, "VARCHAR") for name, type_ in which.with_format.items()}
            entries = f"SELECT unnest(from_json(?, {literal(json.dumps([fields]))})) AS entry"
            insert = f"INSERT INTO {quote(which.name)} SELECT entry.* FROM ({entries})"
            self._connection.execute(insert, [json.dumps(rows)])

    def _load_archive(self) -> None:
        entries = [json.loads(text) for text in self._warehouse.read_log(self._table)] if self._table.ledger else []
        self._archive = {_id_of(entry): entry for entry in entries}
        for which in _LOGS:
            self._load(which)
            recorded = set(map(_id_of, self._recorded(which)))
            of_this_log = [entry for entry in entries if which.key[0] in entry]
            self._insert(which, [entry for entry in of_this_log if _id_of(entry) not in recorded])

    def _rows(self, which: LedgerTable) -> list[Entry]:
        if which not in self._loaded:
            return self._recorded(which)
        values = [
            quote(name) if type_.kind in _NUMBERS else f"CAST({quote(name)} AS VARCHAR)"
            for name, type_ in which.with_format.items()
        ]
        rows = self._connection.execute(f"SELECT {', '.join(values)} FROM {quote(which.name)}").fetchall()
        return [dict(zip(which.with_format, row, strict=True)) for row in rows]

    def key_columns(self) -> set[str]:
        """The columns by which any stream identifies its rows."""
        states = [stored.parse(StreamState, row["state"]) for row in self._rows(STREAMS)]
        return {name for state in states for name in state.schema.keys}

    def text(self) -> str:
        """The document, with no entry moved to the archive."""
        return _text(self.column_names, {which.name: self._rows(which) for which in ALL})

    def changes(self, column_names: list[str]) -> LedgerChanges:
        tables = {which.name: self._rows(which) for which in ALL}
        archive = self._archive or {}
        archived: dict[str, str] = {}
        left: set[str] = set()
        for which in _LOGS:
            entries = {_id_of(entry): entry for entry in tables[which.name]}
            left |= entries.keys()
            committed = {*archive, *map(_id_of, self._recorded(which))}
            older = (entries.keys() & committed) - _newest(tables[which.name])
            archived |= {id_: json.dumps(entries[id_]) for id_ in older if archive.get(id_) != entries[id_]}
            tables[which.name] = [entry for id_, entry in entries.items() if id_ not in older]
        return LedgerChanges(_text(column_names, tables), archived, sorted(archive.keys() - left))


def _text(column_names: list[str], tables: dict[str, list[Entry]]) -> str:
    return stored.dump(LedgerDocument(column_names, {name: rows for name, rows in tables.items() if rows}))


def _id_of(entry: Entry) -> str:
    return f"load-{entry['load_id']}" if "load_id" in entry else f"event-{entry['event_id']}"


def _newest(entries: Sequence[Entry]) -> set[str]:
    """The ids of each stream's last entry of each kind, which is all that its status needs."""
    newest = {}
    for entry in sorted(entries, key=lambda entry: entry["finished_at"]):
        newest[entry["stream"], entry.get("kind")] = _id_of(entry)
    return set(newest.values())
