"""Reads and writes the ledger, in whatever transaction is open."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from airflow_incload.core import stored
from airflow_incload.core.cursor import now
from airflow_incload.core.errors import DataError, PrivilegeError, TransientError
from airflow_incload.core.facts import FingerprintPage, Tombstones
from airflow_incload.core.fingerprints import is_large, stored_apart
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import Column, Kind, TableName
from airflow_incload.core.stream_state import StreamState
from airflow_incload.engines import statements
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Table
from airflow_incload.ledger.tables import ALL, COUNT_COLUMNS, EVENTS, LOADS, PAGES, STREAMS, TABLES, LedgerTable

_PAGE_SIZE = 50_000
"""Fingerprints in one stored page, which come to about half a megabyte."""
_IDS_IN_A_QUERY = 500


@dataclass(frozen=True)
class TableState:
    cutoffs: dict[str, datetime] = field(default_factory=dict)
    """By column, the cutoff of the last retention. Older rows are not loaded again."""
    tombstones: tuple[Tombstones, ...] = ()
    compacted_at: datetime | None = None
    shared_keys: dict[str, tuple[FingerprintPage, ...]] = field(default_factory=dict)
    """For each owner, fingerprints of the keys that it has delivered, but whose rows may now name another owner."""

    @property
    def pages(self) -> list[FingerprintPage]:
        pages: list[FingerprintPage] = []
        for tombstones in self.tombstones:
            pages += tombstones.pages + tombstones.key_pages
        for key_pages in self.shared_keys.values():
            pages += key_pages
        return pages


class Ledger:
    """The part of the ledger that concerns one table."""

    def __init__(self, db: Database, table: TableName, schema: str | None) -> None:
        self.db = db
        self.table_name = table.name
        self.schema = db.catalog.resolve(TableName(STREAMS.name, schema)).schema if schema else table.schema
        # Leave the schema out where possible, so that a backup restored under another schema name still matches.
        self.target_table = table.name if self.schema == table.schema else str(table)
        self._present = db.known_tables[self.schema]

    def table(self, which: LedgerTable) -> Table:
        return _table(which, self.schema)

    def columns(self, which: LedgerTable) -> list[Column]:
        store = self.db.dialect.store_type
        return [Column(name, store(type_), nullable=name not in which.key) for name, type_ in which.with_format.items()]

    def has(self, which: LedgerTable) -> bool:
        if which.name not in self._present:
            absent = [table.name for table in ALL if table.name not in self._present]
            self._present |= self.db.catalog.existing_tables(self.schema, which.name, absent)
        return which.name in self._present

    def ensure(self, pages: Iterable[FingerprintPage] = (), expects_pages: bool = False) -> None:
        """Create all the ledger's tables at once, so that one set of grants covers every later need.

        A ledger of format 1 lacks the table of pages, and its role may no longer be allowed to create tables. So that
        table is added only when large ``pages`` must be stored, or with ``expects_pages``.
        """
        missing = [which for which in ALL if which is not PAGES and not self.has(which)]
        if (missing or expects_pages or any(map(is_large, pages))) and not self.has(PAGES):
            missing.append(PAGES)
        if not missing:
            return
        self.db.sql.lock(f"the ledger in {self.schema}")
        try:
            for which in missing:
                if not self.has(which):
                    self.db.catalog.create_table(self.table(which), self.columns(which), which.key)
                    if which.index:
                        self.db.catalog.add_index(self.table(which), which.index)
            self.db.sql.flush()
        except PrivilegeError as error:
            raise PrivilegeError(f"Cannot create the ledger. {error} Or set ledger_schema.") from None

    def _where(self, table: Table, equal: Mapping[str, Any]) -> list[Expr]:
        return [table.c[name] == value for name, value in equal.items()]

    def select(
        self, which: LedgerTable, *, newest: str | None = None, limit: int | None = None, **equal: Any
    ) -> list[dict[str, Any]]:
        return self.queue_select(which, newest=newest, limit=limit, **equal).get()

    def queue_select(
        self, which: LedgerTable, *, newest: str | None = None, limit: int | None = None, **equal: Any
    ) -> Answer[list[dict[str, Any]]]:
        if not self.has(which):
            return Answer.of([])
        table = self.table(which)
        query = sa.select(table).where(*self._where(table, equal)).limit(limit)
        if newest:
            query = query.order_by(table.c[newest].desc())
        rows = self.db.sql.queue_rows(query)
        return rows.then(lambda rows: [self.decode(which, row) for row in rows])

    def decode(self, which: LedgerTable, row: Any) -> dict[str, Any]:
        *cells, format_ = row
        stored.check_format(format_)
        decoded = {}
        for (name, type_), cell in zip(which.columns.items(), cells, strict=True):
            if cell is not None and type_.kind is Kind.TIMESTAMP:
                cell = stored.in_utc(datetime.fromisoformat(str(cell)))
            elif cell is not None and type_.kind is Kind.FLOAT:
                cell = float(cell)
            decoded[name] = cell
        return decoded

    def count(self, which: LedgerTable, **equal: Any) -> int:
        if not self.has(which):
            return 0
        table = self.table(which)
        return int(self.db.sql.scalar(statements.count(table, *self._where(table, equal))))

    def insert(self, which: LedgerTable, **values: Any) -> None:
        self.db.sql.execute(self._insertion(which, values))

    def _insertion(self, which: LedgerTable, values: Mapping[str, Any]) -> sa.Insert:
        return sa.insert(self.table(which)).values(_cells({**values, "format": stored.FORMAT}))

    def update(self, which: LedgerTable, values: Mapping[str, Any], **equal: Any) -> int:
        return self.db.sql.execute(self._update(which, values, equal))

    def _update(self, which: LedgerTable, values: Mapping[str, Any], equal: Mapping[str, Any]) -> sa.Update:
        table = self.table(which)
        return sa.update(table).where(*self._where(table, equal)).values(_cells({**values, "format": stored.FORMAT}))

    def delete(self, which: LedgerTable, **equal: Any) -> int:
        if not self.has(which):
            return 0
        table = self.table(which)
        return self.db.sql.execute(sa.delete(table).where(*self._where(table, equal)))

    def delete_each(self, which: LedgerTable, ids: Sequence[str]) -> None:
        table = self.table(which)
        id_column = table.c[which.key[0]]
        for start in range(0, len(ids), _IDS_IN_A_QUERY):
            self.db.sql.execute(sa.delete(table).where(id_column.in_(ids[start : start + _IDS_IN_A_QUERY])))

    def page(self, page_id: str) -> str:
        """The page's fingerprints, or an empty string if someone has deleted it."""
        return "".join(row["fingerprints"] for row in self.select(PAGES, page_id=page_id))

    def has_pages(self, pages: Iterable[FingerprintPage]) -> bool:
        return all(self.count(PAGES, page_id=page.id) for page in pages if page.id)

    def store_pages(
        self, pages: Sequence[FingerprintPage], replacing: Iterable[FingerprintPage] = ()
    ) -> tuple[FingerprintPage, ...]:
        """Give each large page its own rows, and delete the stored pages that are no longer used.

        Returns the new list.
        """
        kept = {page.id for page in pages}
        dropped = [page.id for page in replacing if page.id and page.id not in kept]
        if dropped and self.has(PAGES):
            self.delete_each(PAGES, dropped)

        def store(page_id: str, text: str) -> None:
            self.insert(PAGES, page_id=page_id, target_table=self.target_table, fingerprints=text)

        return stored_apart(pages, _PAGE_SIZE, store)

    def hold(self) -> None:
        """Lock the rows of the table's streams with an update that changes nothing."""
        if self.has(STREAMS):
            streams = self.table(STREAMS)
            ours = streams.c.target_table == self.target_table
            self.db.sql.execute(sa.update(streams).where(ours).values(target_table=self.target_table))

    def states(self) -> dict[str, StreamState]:
        """The states of all the streams that load this table, by name."""
        return self.queue_states().get()

    def queue_states(self) -> Answer[dict[str, StreamState]]:
        rows = self.queue_select(STREAMS, target_table=self.target_table)
        return rows.then(lambda rows: {row["stream"]: stored.parse(StreamState, row["state"]) for row in rows})

    def all_states(self) -> list[StreamState]:
        """The states of the streams of every table that this ledger serves."""
        return [stored.parse(StreamState, row["state"]) for row in self.select(STREAMS)]

    def save(self, state: StreamState, replacing: StreamState | None) -> StreamState:
        """Give the state a new revision and store it, unless another writer got there first."""
        saved, confirmation = self.queue_save(state, replacing)
        confirmation.get()
        return saved

    def queue_save(self, state: StreamState, replacing: StreamState | None) -> tuple[StreamState, Answer[None]]:
        """Like ``save``. Get the answer before the commit: it raises if another writer got there first."""
        pages = self.store_pages(_delivered_pages(state), replacing=_delivered_pages(replacing))
        delivered = replace(state.delivered, pages=pages) if state.delivered else None
        state = replace(state, revision=new_id(), delivered=delivered)
        name = state.stream.name
        values = {
            "revision": state.revision,
            "state": stored.dump(state),
            "updated_at": now(),
            "watermark": _watermark_text(state),
        }
        if replacing is None:
            self.db.sql.flush()  # so that no earlier statement's error is taken for a duplicate
            try:
                self.insert(STREAMS, stream=name, target_table=self.target_table, **values)
            except DataError:
                raise _lost_race(state) from None
            return state, Answer.of(None)

        def confirm(updated: int) -> None:
            if not updated:
                raise _lost_race(state)

        update = self._update(STREAMS, values, {"stream": name, "revision": replacing.revision})
        return state, self.db.sql.queue(update).then(confirm)

    def table_state(self) -> TableState:
        return self.queue_table_state().get()

    def queue_table_state(self) -> Answer[TableState]:
        rows = self.queue_select(TABLES, target_table=self.target_table)
        return rows.then(lambda rows: stored.parse(TableState, rows[0]["state"]) if rows else TableState())

    def save_table_state(self, state: TableState) -> None:
        if not self.update(TABLES, {"state": stored.dump(state)}, target_table=self.target_table):
            self.insert(TABLES, target_table=self.target_table, state=stored.dump(state))

    def replace_table_state(self, state: TableState, before: TableState) -> None:
        """Save a state whose fingerprints have changed. Call ``ensure`` with its pages first."""
        self.store_pages([page for page in state.pages if page.id], replacing=before.pages)
        shared_keys = {owner: self.store_pages(pages) for owner, pages in state.shared_keys.items()}
        tombstones = tuple(
            replace(each, pages=self.store_pages(each.pages), key_pages=self.store_pages(each.key_pages))
            for each in state.tombstones
        )
        self.save_table_state(replace(state, tombstones=tombstones, shared_keys=shared_keys))

    def log(self, result: LoadResult, mode: str, schema_changes: list[str], **more: object) -> None:
        state = result.state
        counts = asdict(result.counts)
        detail = {
            "range": result.range,
            "notes": result.notes,
            "schema_changes": schema_changes,
            "held": state.position.held,
            **{name: value for name, value in (counts | more).items() if value and name not in COUNT_COLUMNS},
        }
        self._append(
            LOADS,
            detail,
            load_id=result.load_id,
            stream=state.stream.name,
            mode=mode,
            seconds=result.seconds,
            watermark=_watermark_text(state),
            partition_name=result.partition,
            **{column: counts[name] for name, column in COUNT_COLUMNS.items()},
        )

    def event(self, kind: str, stream: str | None, detail: Mapping[str, Any]) -> None:
        self._append(EVENTS, detail, event_id=new_id(), stream=stream, kind=kind)

    def _append(self, which: LedgerTable, detail: Mapping[str, Any], **values: Any) -> None:
        common = {"target_table": self.target_table, "finished_at": now(), **asdict(self.db.run.task)}
        entry = {**common, **values, "detail": json.dumps(detail, default=str)}
        self.db.sql.queue(self._insertion(which, entry))

    def prune_log(self, before: datetime, dry_run: bool = False) -> int:
        """Delete old entries of the load log. No rows, counts or exactly-once checks depend on them.

        A stream's last reconcile is kept if it found differences, since those are still in the table.
        """
        pruned = 0
        kept = self._disagreeing_reconciliations()
        for table in [self.table(which) for which in (LOADS, EVENTS) if self.has(which)]:
            old = [table.c.target_table == self.target_table, table.c.finished_at < as_stored(before)]
            if kept and table.name == EVENTS.name:
                old.append(table.c.event_id.not_in(kept))
            if dry_run:
                pruned += self.db.sql.scalar(statements.count(table, *old))
            else:
                pruned += self.db.sql.execute(sa.delete(table).where(*old))
        return pruned

    def _disagreeing_reconciliations(self) -> list[str]:
        """The event id of each stream's last reconcile, if it found differences."""
        ours = {"target_table": self.target_table, "kind": "reconciliation"}
        event_ids = []
        for name in self.states():
            for last in self.select(EVENTS, newest="finished_at", limit=1, stream=name, **ours):
                if not json.loads(last["detail"])["agrees"]:
                    event_ids.append(last["event_id"])
        return event_ids


def _delivered_pages(state: StreamState | None) -> tuple[FingerprintPage, ...]:
    return state.delivered.pages if state and state.delivered else ()


def _watermark_text(state: StreamState) -> str | None:
    watermark = state.position.watermark
    return None if watermark is None else str(watermark)


def _lost_race(state: StreamState) -> TransientError:
    return TransientError(
        f"Another run of the stream {state.stream.name} committed first, or a stream of that name loads another table; "
        "nothing was loaded."
    )


@lru_cache(maxsize=256)
def _table(which: LedgerTable, schema: str | None) -> Table:
    return statements.table(TableName(which.name, schema), which.with_format)


def as_stored(moment: datetime) -> datetime:
    return stored.in_utc(moment).replace(tzinfo=None)


def _cells(values: Mapping[str, Any]) -> dict[str, Any]:
    cells = {}
    for name, value in values.items():
        if value is None:
            value = sa.null()
        elif isinstance(value, datetime):
            value = statements.bind(as_stored(value))
        cells[name] = value
    return cells
