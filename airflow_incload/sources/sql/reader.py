"""Reads a SQL source from a position on, in one snapshot."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, cast

import sqlalchemy as sa

from airflow_incload.core.batch import Chunks, Extraction, Shard
from airflow_incload.core.comparing import ComparedRows, KeyRanges
from airflow_incload.core.cursor import Cursor, Window, backfill_label
from airflow_incload.core.errors import ConfigError, RefusedError
from airflow_incload.core.facts import Origin, ServerMark, Span
from airflow_incload.core.lazy import pa
from airflow_incload.core.ports import Deferred, Reader, Scope
from airflow_incload.core.reading import KeyCheck, Reading
from airflow_incload.core.recheck import parse_horizon
from airflow_incload.core.schema import Column, Kind
from airflow_incload.core.source_table import SourceTable
from airflow_incload.core.stored import untag
from airflow_incload.core.stream import Identity, digest
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.watermark import Position
from airflow_incload.engines.address import dataset_of
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.database import Database, QueryRows
from airflow_incload.engines.fence import Fence, RowVersions
from airflow_incload.engines.statements import Expr, Query, flag
from airflow_incload.sources.sql import key_check, last_run, lookups, origin, pending, row_filter, sharding
from airflow_incload.sources.sql.boundary import PARTS
from airflow_incload.sources.sql.compared_rows import SqlComparedRows
from airflow_incload.sources.sql.cursor_column import CursorColumn
from airflow_incload.sources.sql.fenced_read import FencedReader, PreparedRead, reading_up_to
from airflow_incload.sources.sql.idle_check import IdleCheck
from airflow_incload.sources.sql.key_ranges import SqlKeyRanges
from airflow_incload.sources.sql.relation import Relation, SqlRequest

_ROW_VERSIONS = "row_versions"


class SqlReader(Reader):
    _prepared: PreparedRead | None = None
    _checked_at: datetime | None = None
    """The source's time at the idle check."""
    _checked_top: Any = None
    """The highest cursor value, if the idle check came across it."""

    def __init__(self, request: SqlRequest, db: Database) -> None:
        self.request = request
        self.db = db
        self.horizon = parse_horizon(request.recheck)
        self.relation = Relation(request, db)
        self.column = CursorColumn(self.relation) if request.cursor and not self.relation.by_row_version else None
        self.cursor = self.column.cursor if self.column else None
        self.schema = self.relation.schema
        self.dataset = dataset_of(db.sql.endpoint.url, self.relation.name) if self.relation.name else None
        if request.primary_conn_id and not db.asks_primary:
            raise ConfigError(
                f"primary_conn_id is only for PostgreSQL replicas, but the source is {db.sql.name}. Remove it."
            )

    @cached_property
    def _versions(self) -> RowVersions:
        assert self.relation.table is not None
        return self.db.row_versions(self.relation.table)

    def why_cannot_resume(self, position: Position) -> str | None:
        if position.server and self._can_read_again and (why := self._lost_history(position.server)):
            return why
        basis = position.source_state.get(_ROW_VERSIONS)
        version = position.watermark
        if basis and isinstance(version, int):
            return self._versions.why_cannot_resume(version, basis)
        return None

    @property
    def _can_read_again(self) -> bool:
        """Whether a read from the beginning would be compared with the rows that were loaded."""
        return bool(self.column) and self.target_facts.recheck.has_table and not self.relation.uses_last_run

    def _lost_history(self, loaded: ServerMark) -> str | None:
        """Why the server may lack changes that were loaded. New changes may then have reused their cursor values."""
        mark = self.db.sql.mark()
        if mark and mark.is_behind(loaded):  # another run may have read the source since this one connected
            mark = self.db.sql.mark(is_fresh=True)
        if mark and mark.timeline != loaded.timeline:
            return "the source has failed over or was restored, and may have lost changes that were loaded"
        if mark and mark.is_behind(loaded):
            return "the source was restored to a time before the last load"
        return None

    def _definition(self, identity: Identity) -> str:
        request = self.request
        cursor = (self.cursor.name, self.cursor.kind) if self.cursor else request.cursor
        columns = sorted(request.columns)
        zone = request.cursor_timezone
        return digest(cursor, columns, zone, identity.place, identity.scope, self.db.sql.fingerprint)

    @property
    def definition(self) -> str:
        return self._definition(self.request.identity)

    @cached_property
    def origin(self) -> Origin:
        return origin.origin_of(self.relation)

    @property
    def source_table(self) -> SourceTable:
        return self.relation.source_table

    def may_have_any(self, state: StreamState) -> bool:
        return origin.may_have_sentinels(self.relation, state)

    def has_kept_keys(self, state: StreamState) -> bool:
        return origin.has_a_sentinel(self.relation, self.column, state)

    def has_loaded_values(self, column: str, position: Position) -> bool:
        conditions: list[Expr] = [self.relation.rows.c[column].is_not(None)]
        if self.column and position.watermark is not None:
            with suppress(ConfigError):  # the cursor's type may have changed too
                watermark = self.column.cursor.parse(position.watermark, "The watermark")
                conditions.append(flag(self.column.above(watermark)) == 0)
        return self.relation.exists(*conditions)

    def recognises(self, other: StreamState) -> bool:
        if other.origin:
            return origin.is_renamed(self.relation, self.origin, other)
        same_server = bool(self.db.sql.fingerprint) and other.definition == self._definition(other.stream.source)
        return origin.was_read_in_format_1(self.relation, self.origin, other, same_server)

    @property
    def scope(self) -> Scope:
        return Scope(
            filtered_by=row_filter.testable_columns(self.relation),
            floor=self.column.floor if self.column else None,
            has_filter=bool(self.request.where),
            filter_columns=row_filter.named_columns(self.relation),
            is_timeless=row_filter.is_timeless(self.relation),
            may_hide_rows=self.relation.may_hide_rows,
        )

    def passes_filter(self, rows: pa.RecordBatch, columns: Sequence[Column]) -> list[bool]:
        return lookups.passing(self.relation, rows, columns)

    def read(self, position: Position) -> Extraction:
        return self._read(position, self.scope.floor)

    def read_all(self) -> Extraction:
        return self._read(Position(), None)

    def queue_idle_check(self, state: StreamState) -> Deferred[Reading | None]:
        if not (self.column and self._can_be_idle(state)):
            return lambda: None
        clock = self.db.sql.queue_now()
        check = IdleCheck(self.column, self.target_facts, state.position)
        return lambda: self._idle_reading(check, clock)

    def _can_be_idle(self, state: StreamState) -> bool:
        position = state.position
        if position.held or position.rewound or self.relation.uses_last_run or state.transformed:
            return False
        has_only_boundary = position.source_state.keys() - {PARTS} == {"boundary"}
        if not self.db.can.checksums or not has_only_boundary:
            return False
        return bool(position.watched) == bool(self.horizon) and self._is_same_source(state)

    def _idle_reading(self, check: IdleCheck, clock: Answer[datetime]) -> Reading | None:
        now = clock.get()
        self._checked_at = now
        column = check.column
        position = check.position
        null_cursors = check.null_cursors_if_idle()
        self._checked_top = check.highest(now)
        is_recheck_due = any(watched.due and watched.due <= now for watched in position.watched)
        if null_cursors is None or is_recheck_due:
            return None
        start = column.start(check.watermark, column.floor)
        range_ = f"{column.cursor.name} >= {start}"
        return Reading(now, position, self.cursor, range_, start=start, null_cursors=null_cursors)

    def _is_same_source(self, state: StreamState) -> bool:
        if key_check.is_outdated(self.relation, self.target_facts.assumed_keys):
            return False
        if state.source_table != self.source_table:
            return False
        types = {column.name: column.type for column in self.schema.columns}
        return state.origin == self.origin and state.schema.columns == types

    def queue_look_ahead(self, position: Position | None) -> Deferred[None]:
        prepared = self._prepare(position or Position(), self.scope.floor if position else None, is_ahead=True)

        def look_ahead() -> None:
            if prepared:
                self._prepared = replace(prepared, scan=self.db.look_ahead(prepared.scan))

        return look_ahead

    def wait_for_writers(self) -> None:
        if self._prepared:
            self.db.wait_for_writers(self._prepared.scan)

    def snapshot(self) -> AbstractContextManager[None]:
        return self.db.sql.snapshot()

    @property
    def columns(self) -> Sequence[Column]:
        return self.schema.columns

    def _read(self, saved: Position, floor: Any) -> Extraction:
        self.db.sql.keep_locks()  # if the table were rewritten before the fetch, it would look empty
        prepared = self._prepared or self._prepare(saved, floor)
        self._prepared = None
        if prepared:
            reading, conditions = self._fenced.read(prepared, floor)
            return self._extraction(reading, *conditions)
        if self.request.cursor:
            return self._by_row_version(self.request.cursor, saved)
        self.db.sql.begin_read()
        return self._all_rows()

    def _all_rows(self) -> Extraction:
        return self._extraction(Reading(self.db.sql.now(), complete=True, current=True, rereads=False))

    def _prepare(self, saved: Position, floor: Any, is_ahead: bool = False) -> PreparedRead | None:
        """Prepare the fence. Returns None for a read that needs none."""
        is_by_last_run = self.relation.uses_last_run and not self.request.cursor
        if not (self.column or is_by_last_run):
            return None
        began = self._checked_at if is_ahead and self._checked_at else self.db.sql.now()
        return self._fenced.prepare(saved, floor, began, is_ahead, self._checked_top)

    @property
    def _fenced(self) -> FencedReader:
        return FencedReader(self.relation, self.column, self.target_facts, self.horizon)

    def _is_pending(self, saved: Position) -> Expr:
        """A condition that is true for the rows that the next load will read."""
        if not self.request.cursor:
            return pending.since_last_run(self.relation, saved) if self.relation.uses_last_run else sa.false()
        if saved.watermark is None:
            return sa.true()
        if self.column is None:
            return sa.true() if self.why_cannot_resume(saved) else self._versions.since(saved.watermark)
        return pending.by_cursor(self.column, saved)

    def has_new_rows(self, position: Position) -> bool:
        relation = self.relation
        if relation.uses_last_run:
            last = untag(position.source_state.get("last_run")) if self.request.cursor else position.watermark
            relation.bind_last_run(last, self.cursor)
        self.db.sql.begin_read()
        if self.column is None:
            return relation.exists(self._is_pending(position) if self.request.cursor else sa.true())
        return pending.has_rows(self.column, self.target_facts, position)

    def split(self, chunks: Chunks, shards: int) -> list[Shard]:
        """Split by the key if there is one, because a row whose cursor changes then stays in its shard."""
        if self.schema.key:
            name = self.schema.key[0]
        elif self.cursor:
            name = self.cursor.name
        else:
            raise RefusedError("A source needs a primary key or a cursor column to be split into shards.")
        return sharding.split(cast("QueryRows", chunks), name, shards)

    def narrow(self, chunks: Chunks, shard: Shard) -> Chunks:
        return sharding.narrow(cast("QueryRows", chunks), shard)

    @property
    def key_ranges(self) -> KeyRanges:
        return SqlKeyRanges(self.relation, self.column)

    def compared_rows(self, loaded: Position | None = None, skipped: Sequence[Span] = ()) -> ComparedRows:
        self.db.sql.begin_read()
        is_pending = self._is_pending(loaded) if loaded else sa.false()
        if self.column and skipped:
            is_pending = sa.or_(is_pending, *map(self.column.within, skipped))
        return SqlComparedRows(self.relation, self.column, is_pending)

    def _by_row_version(self, name: str, saved: Position) -> Extraction:
        versions = self._versions
        start = Cursor(name, Kind.INTEGER).parse(saved.watermark, "The watermark")
        fence = Fence(versions.begin(), source_state={_ROW_VERSIONS: versions.basis})
        reading = replace(reading_up_to(fence, saved, name, start, self.db.sql.now()), by_row_version=True)
        return self._extraction(reading, sa.true() if start is None else versions.since(start))

    def read_window(self, window: Window) -> Extraction:
        if self.column is None:
            raise RefusedError("A backfill reads a range of the cursor, but the source has no cursor column.")
        span = Span(*self.column.cursor.bounds(window))
        label = backfill_label(self.column.cursor.name, span.start, span.end)
        self.db.sql.begin_read()
        reading = Reading(self.db.sql.now(), cursor=self.cursor, range=label, current=True)
        return self._extraction(reading, self.column.within(span))

    def read_keys(self, keys: Sequence[str]) -> Extraction:
        self.relation.bind(last_run.BEGINNING)
        self.db.sql.begin_read()
        return Extraction(*self.relation.keys(keys), Reading(self.db.sql.now()))

    def read_outside(self, keys: Sequence[str]) -> Extraction:
        self.relation.bind(last_run.BEGINNING)
        self.db.sql.begin_read()
        schema, query = row_filter.outside(self.relation, keys)
        return Extraction(schema, QueryRows(self.db, query, schema.columns), Reading(self.db.sql.now()))

    def _extraction(self, reading: Reading, *conditions: Expr) -> Extraction:
        self.relation.check_unmigrated()
        if not last_run.mentioned(self.db, self.request.query):
            reading.gone_rejects = lookups.missing_rows(self.relation, self.column, self.target_facts.rejects)
        query = self.relation.select(self.schema.names, *conditions)
        reading.key_check = self._check_keys(reading, query)
        reading.why_no_audit = self.relation.why_no_audit
        return Extraction(self.schema, QueryRows(self.db, query, self.schema.columns), reading)

    def _check_keys(self, reading: Reading, query: Query) -> KeyCheck:
        assumed = self.target_facts.assumed_keys
        mode = self.target_facts.mode
        if assumed is None or (mode and not mode.needs_keys):
            return KeyCheck.NO_REPEATS
        keys = key_check.key_columns(self.relation, assumed)
        may_repeat_older_rows = not (reading.complete or self._is_known_unique(keys))
        return key_check.check_keys(self.relation, keys, query if may_repeat_older_rows else None)

    def _is_known_unique(self, keys: Sequence[str]) -> bool:
        return self.schema.unique_on(keys)
