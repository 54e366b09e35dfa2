"""The table that holds the ledgers of a schema's tables.

Each table has a ``head`` row with its revision and the id of its last commit. Its ``state`` rows are its document, and
its ``log`` rows are the archived entries. A long text is cut into parts.

A transaction updates the head before it checks the revision, so two transactions never both pass the check.
The head is inserted before the table's first transaction. Concurrent first loads may each insert one. That does no
harm: every head is updated, and the highest revision counts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_incload.core.schema import Column
from airflow_incload.targets.transactional.parcel import Parcel
from airflow_incload.targets.transactional.sql import SENT, Halt, ScriptSql
from airflow_incload.targets.warehouse.requests import Arrangement
from airflow_incload.targets.warehouse.warehouse import LEDGER
from airflow_incload.targets.warehouse.wire import wire_schema
from airflow_incload.targets.working_copy import types

PART_CHARACTERS = 1_000_000
"""The length of one part of a long text. It is far below the warehouses' limits on a value and on a result row."""
_TEXT = types.parse("VARCHAR")
_NUMBER = types.parse("BIGINT")
_TYPES = {"target_table": _TEXT, "kind": _TEXT, "id": _TEXT, "ordinal": _NUMBER, "contents": _TEXT}
"""``ordinal`` is a head's revision, or the place of a part."""


class EntryKey(NamedTuple):
    target_table: str
    kind: str
    id: str = ""


class RecordedLedger(NamedTuple):
    revision: int = 0
    document: str | None = None


class LedgerSql:
    def __init__(self, sql: ScriptSql, stored_name: Callable[[str], str]) -> None:
        self.sql = sql
        self.table = sql.table(stored_name(LEDGER))
        self.columns = [Column(stored_name(name), type_, nullable=False) for name, type_ in _TYPES.items()]
        self._names = ", ".join(_TYPES)

    def create(self) -> str:
        definitions = ", ".join(map(self.sql.definition, self.columns))
        order = Arrangement(cluster_by=[self.columns[1].name, self.columns[0].name], is_by_key=True)
        return f"CREATE TABLE IF NOT EXISTS {self.table} ({definitions}){self.sql.layout(order, self.columns)}"

    def select_states(self, names: Sequence[str] | None) -> str:
        """The text stays the same from run to run, so that the warehouse's cache of results can answer."""
        query = f"SELECT target_table, kind, ordinal, contents FROM {self.table} WHERE kind IN ('head', 'state')"
        return query if names is None else f"{query} AND target_table IN {self.sql.texts(sorted(names))}"

    def select_log(self, name: str) -> str:
        is_log = f"kind = 'log' AND target_table = {self.sql.text(name)}"
        return f"SELECT id, ordinal, contents FROM {self.table} WHERE {is_log}"

    def select_last_commit(self, name: str) -> str:
        return f"SELECT id FROM {self.table} WHERE {self._is_head([name])}"

    def _is_head(self, names: Sequence[str]) -> str:
        return f"kind = 'head' AND target_table IN {self.sql.texts(names)}"

    def insert_head(self, name: str) -> str:
        head = f"SELECT {self.sql.text(name)}, 'head', '', 0, '' FROM (SELECT 1 AS one) AS once"
        is_missing = f"NOT EXISTS (SELECT 1 FROM {self.table} WHERE {self._is_head([name])})"
        return f"INSERT INTO {self.table} ({self._names}) {head} WHERE {is_missing}"

    def advance_head(self, name: str, commit_id: str) -> str:
        changes = f"ordinal = ordinal + 1, id = {self.sql.text(commit_id)}"
        return f"UPDATE {self.table} SET {changes} WHERE {self._is_head([name])}"

    def lock_heads(self, names: Sequence[str]) -> str:
        return f"UPDATE {self.table} SET ordinal = ordinal WHERE {self._is_head(names)}"

    def halt_unless_at(self, revisions: Mapping[str, int]) -> str:
        cases = " ".join(f"WHEN {self.sql.text(name)} THEN {revision:d}" for name, revision in revisions.items())
        as_expected = (
            f"SELECT target_table FROM {self.table} WHERE {self._is_head(list(revisions))} "
            f"GROUP BY target_table HAVING MAX(ordinal) = CASE target_table {cases} END"
        )
        return self.sql.halt_if(f"(SELECT COUNT(*) FROM ({as_expected}) AS heads) <> {len(revisions)}", Halt.OVERTAKEN)

    def write(self, parcel: Parcel, texts: Mapping[EntryKey, str], forgotten: Sequence[EntryKey] = ()) -> list[str]:
        """Each text replaces any that has its key."""
        key = self.columns[:3]
        keys = parcel.add_rows(key, _as_arrow([*texts, *forgotten], key))
        parts = []
        for entry, text in texts.items():
            for place, start in enumerate(range(0, len(text), PART_CHARACTERS)):
                parts.append((*entry, place, text[start : start + PART_CHARACTERS]))
        rows = parcel.add_rows(self.columns, _as_arrow(parts, self.columns))
        kinds = sorted({entry.kind for entry in (*texts, *forgotten)})
        return [
            self.sql.delete_among(self.table, f"kind IN {self.sql.texts(kinds)}", keys, key),
            f"INSERT INTO {self.table} ({self._names}) SELECT * FROM {rows} AS {SENT}",
        ]


def _as_arrow(rows: Sequence[Sequence[Any]], columns: Sequence[Column]) -> pa.Table:
    return pa.table(list(zip(*rows, strict=True)), schema=wire_schema(columns))


def joined_parts(rows: Iterable[Sequence[Any]]) -> dict[str, str]:
    """Join rows of (name, position, part) into one text for each name."""
    parts = defaultdict[str, list[str]](list)
    for name, _, part in sorted(map(tuple, rows)):
        parts[name].append(part)
    return {name: "".join(each) for name, each in parts.items()}


def recorded_ledgers(rows: Sequence[Sequence[Any]]) -> dict[str, RecordedLedger]:
    """Each table's revision and ledger document, from the rows of ``select_states``."""
    documents = joined_parts((name, number, text) for name, kind, number, text in rows if kind == "state")
    heads = sorted((int(number), name) for name, kind, number, _ in rows if kind == "head")
    return {name: RecordedLedger(revision, documents.get(name)) for revision, name in heads}
