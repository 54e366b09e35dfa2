"""Records what retention removes, so that no later read brings it back."""

from __future__ import annotations

import math
from dataclasses import replace
from datetime import datetime

import sqlalchemy as sa

from airflow_incload.core.batch import FILE
from airflow_incload.core.facts import FingerprintPage, Tombstones
from airflow_incload.core.fingerprints import fingerprints, is_ordered, order, with_page
from airflow_incload.core.lazy import np
from airflow_incload.core.modes import DELETED_AT
from airflow_incload.core.schema import Schema
from airflow_incload.core.spool import Spool
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.watermark import Position
from airflow_incload.engines.statements import Expr, Table
from airflow_incload.ledger.ledger import Ledger
from airflow_incload.write.compare import owned_or_unclaimed


class TombstoneWriter:
    """Records a cutoff if the retention column comes from the source, and otherwise a fingerprint of each row."""

    def __init__(self, ledger: Ledger, table: Table, schema: Schema) -> None:
        self.ledger = ledger
        self.table = table
        self.schema = schema
        self.before = ledger.table_state()
        self.state = self.before
        self.streams = [state for state in ledger.states().values() if not state.retired and _reads_again(state)]

    def expire(self, column: str, cutoff: datetime, is_aged: Expr) -> None:
        """Record an expiry by age. If the cutoff is earlier than the last one, the rows between them may load again."""
        kept = []
        for tombstones in self.state.tombstones:
            has_later_cutoff = tombstones.aged_by == column and tombstones.cutoff and tombstones.cutoff > cutoff
            if not has_later_cutoff:
                kept.append(tombstones)
        self.state = replace(self.state, cutoffs={**self.state.cutoffs, column: cutoff}, tombstones=tuple(kept))
        need_fingerprints = [state for state in self.streams if column not in self._unchanged_columns(state)]
        self._record(need_fingerprints, is_aged, column, cutoff)

    def drop(self, in_partitions: Expr) -> None:
        self._record(self.streams, in_partitions, None, None)

    def save(self) -> None:
        if self.state != self.before:
            self.ledger.replace_table_state(self.state, self.before)

    def _unchanged_columns(self, state: StreamState, names: tuple[str, ...] | None = None) -> list[str]:
        """The table's columns that hold the source's values unchanged."""
        derived = state.transform.derived
        columns = (self.schema.find(name) for name in (names or state.schema.columns) if name not in derived)
        return [column.name for column in columns if column and column.name not in state.computed]

    def _identifying_columns(self, state: StreamState) -> tuple[str, ...]:
        version = (*state.schema.keys, state.schema.cursor or "")
        if state.schema.keys:
            names = self._unchanged_columns(state, version)
            if len(names) == len(version):
                return tuple(dict.fromkeys(names))
        whole_row = tuple(self._unchanged_columns(state, state.schema.first_columns))
        return (*whole_row, FILE) if FILE in self.table.c and state.appends else whole_row

    def _key_columns(self, state: StreamState, identifying: tuple[str, ...]) -> tuple[str, ...]:
        """The key columns, or else the cursor, if they are only some of the columns that identify a removed row."""
        wanted = state.schema.keys or (state.schema.cursor or "",)
        names = tuple(self._unchanged_columns(state, wanted))
        return names if len(names) == len(wanted) and set(names) < set(identifying) else ()

    def _record(
        self, streams: list[StreamState], is_expired: Expr, aged_by: str | None, cutoff: datetime | None
    ) -> None:
        distinct = {(state.sharing.owner, self._identifying_columns(state)): state for state in streams}
        for (owner, names), state in distinct.items():
            blank = Tombstones(owner, names, aged_by=aged_by, key_columns=self._key_columns(state, names))
            recorded = self.state.tombstones
            tombstones = next((earlier for earlier in recorded if _kind(earlier) == _kind(blank)), blank)
            kept = [other for other in recorded if other is not tombstones]
            if names:
                tombstones = self._added(replace(tombstones, cutoff=cutoff), state, is_expired)
            if tombstones.pages:
                kept.append(tombstones)
            self.state = replace(self.state, tombstones=tuple(kept))

    def _added(self, tombstones: Tombstones, state: StreamState, is_expired: Expr) -> Tombstones:
        table = self.table
        columns = [self.schema.get(name, "The column") for name in tombstones.columns]
        key_columns = [self.schema.get(name, "The column") for name in tombstones.key_columns]
        conditions = [is_expired]
        if DELETED_AT in table.c:
            conditions.append(table.c[DELETED_AT].is_(None))
        if state.sharing.owner:
            conditions.append(owned_or_unclaimed(table, state.sharing.owner))
        cursor = Schema(tuple(columns)).find(state.schema.cursor or "")
        kind = state.schema.cursor_kind
        pages = tombstones.pages
        key_pages = tombstones.key_pages
        query = sa.select(*(table.c[column.name] for column in columns)).where(*conditions)
        for chunk in Spool(self.ledger.db.bulk.read(query, columns)):
            places = np.full(len(chunk), np.nan)
            if cursor and kind and is_ordered(kind):
                places = order(chunk[cursor.name], cursor.type, kind)
            pages = self._stored(pages, fingerprints(chunk, columns), places)
            if key_columns:
                key_pages = self._stored(key_pages, fingerprints(chunk, key_columns), places)
        return replace(tombstones, pages=pages, key_pages=key_pages)

    def _stored(
        self, pages: tuple[FingerprintPage, ...], marks: np.ndarray, places: np.ndarray
    ) -> tuple[FingerprintPage, ...]:
        """Add the fingerprints to the pages. ``places`` has each row's cursor, or NaN."""
        has_place = ~np.isnan(places)
        pages = with_page(pages, marks[has_place], float(places[has_place].max(initial=-math.inf)))
        pages = with_page(pages, marks[~has_place], None)
        self.ledger.ensure(pages)
        return self.ledger.store_pages(pages)


def _kind(tombstones: Tombstones) -> tuple[object, ...]:
    """Equal for tombstones that can share their pages."""
    return tombstones.owner, tombstones.columns, tombstones.key_columns, tombstones.aged_by


def _reads_again(state: StreamState) -> bool:
    """Whether the stream can read a removed row again. An append with no watermark treats every row as new."""
    is_snapshot = state.appends and not state.schema.cursor and state.position == Position()
    mode = state.mode_class
    # A load in these modes is meant to bring all of the source's rows back, so they get no tombstones.
    reloads = mode.replaces_table or mode.keeps_history or state.mode.label == "partition_overwrite"
    return state.mode.stores_rows and not reloads and not is_snapshot
