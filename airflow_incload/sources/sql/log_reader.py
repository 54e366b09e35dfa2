"""Reads the rows whose keys appear in the change log. Their values come from the table itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import sqlalchemy as sa

from airflow_incload.core.batch import OUTSIDE, Chunks, DeletedKeys, Extraction, Shard
from airflow_incload.core.changelog import LogSettings
from airflow_incload.core.comparing import ComparedRows
from airflow_incload.core.cursor import Window
from airflow_incload.core.errors import RefusedError
from airflow_incload.core.facts import Span
from airflow_incload.core.lazy import pa
from airflow_incload.core.ports import Deferred
from airflow_incload.core.ranges import Part
from airflow_incload.core.reading import LogRead, Reading
from airflow_incload.core.schema import Column, Schema, TableName
from airflow_incload.core.spool import Spool
from airflow_incload.core.stream import Identity, digest
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.watermark import Position
from airflow_incload.engines.changelog import ChangeLog
from airflow_incload.engines.changes import Changes, Key
from airflow_incload.engines.database import Database, QueryRows
from airflow_incload.engines.statements import Expr, Query, Sql, flag
from airflow_incload.sources.sql import row_filter
from airflow_incload.sources.sql.compared_rows import SqlComparedRows
from airflow_incload.sources.sql.reader import SqlReader
from airflow_incload.sources.sql.relation import Relation, SqlRequest


class LogReader(SqlReader):
    """A load reads the change log once for all of its tables, and gives each reader its changes through ``follow``.

    Other callers, such as a sensor or a check, read the log here without acknowledging it.
    """

    def __init__(self, request: SqlRequest, db: Database, settings: LogSettings) -> None:
        super().__init__(request, db)
        self._log = ChangeLog.of(db, settings)
        self._changes: Changes | None = None

    @property
    def table(self) -> TableName:
        assert self.relation.name
        return self.relation.name

    def follow(self, change_log: ChangeLog, changes: Changes) -> None:
        self._log = change_log
        self._changes = changes
        self._rule_out_cascades(changes)

    def _rule_out_cascades(self, changes: Changes) -> None:
        """Mark the keys as incomplete unless the target shows that no deleted parent had children.

        With a filter, the target cannot show that. It lacks the rows outside the filter, and SET NULL may move them in.
        """
        may_have_children = None if self.request.where else self.target_facts.may_have_children
        for column, parents in changes.deleted_parents.items():
            if changes.is_complete and (may_have_children is None or may_have_children(column, parents)):
                changes.mark_incomplete(f"a delete may have cascaded to it by {column}, which the log does not show")

    def _changes_since(self, position: Position | None) -> Changes:
        """The changes from ``follow``, or else from a read of the log that creates no slot and acknowledges nothing."""
        if self._changes:
            return self._changes
        since = position.log if position else None
        if not since:
            self.db.sql.begin_read()
            return self._log.changes(self.table, None)
        self._log = ChangeLog.of(self.db, self._log.settings.following(since))
        self._log.describe_tables([self.table])
        changes = self._log.changes(self.table, since)
        self._log.get_ready([changes])
        self.db.sql.begin_read()
        self._log.read([changes])
        self._rule_out_cascades(changes)
        return changes

    def _definition(self, identity: Identity) -> str:
        """The server is left out, because a position in the change log records which server it belongs to."""
        return digest("log", sorted(self.request.columns), identity.place, identity.scope, self.table)

    def _why_log_is_unusable(self, changes: Changes) -> str | None:
        if changes.table.unsupported_reason:
            return changes.table.unsupported_reason
        if any(map(self.relation.is_excluded, changes.table.key)):
            return "its key is excluded"
        return None

    def _has_all_changes(self, changes: Changes) -> bool:
        return changes.is_complete and not self._why_log_is_unusable(changes)

    def _log_reading(self, changes: Changes, saved: Position, range_: str) -> Reading:
        now = self.db.sql.now()
        since = (saved.held_since or now) if changes.held else None
        position = Position(held=changes.held, held_since=since, log=changes.position)
        log_read = LogRead(has_no_gap=changes.since is not None, lag=changes.lag)
        return Reading(now, position, range=range_, current=True, log=log_read)

    def _range(self, changes: Changes) -> str:
        return f"changes up to {changes.position.at}" if changes.position else "changes"

    def queue_idle_check(self, state: StreamState) -> Deferred[Reading | None]:
        return lambda: self._empty_reading(state)

    def _empty_reading(self, state: StreamState) -> Reading | None:
        changes = self._changes
        if not changes or not self._has_all_changes(changes):
            return None
        if changes.touched or changes.removed or state.transformed or state.position.rewound:
            return None
        if not self._is_same_source(state) or state.position.held != changes.held:
            return None
        return self._log_reading(changes, state.position, self._range(changes))

    def has_new_rows(self, position: Position) -> bool:
        changes = self._changes_since(position)
        return position.rewound or not self._has_all_changes(changes) or bool(changes.touched or changes.removed)

    def read(self, position: Position) -> Extraction:
        changes = self._changes_since(position)
        self._pin()
        if position.rewound or not position.log or not self._has_all_changes(changes):
            why = self._why_log_is_unusable(changes)
            range_ = f"all rows, without the log, as {why}" if why else "all rows"
            return self._extraction(replace(self._log_reading(changes, position, range_), complete=True))
        return self._changed_rows(changes, position)

    def _changed_rows(self, changes: Changes, position: Position) -> Extraction:
        key = self._key(changes)
        deleted = self._deleted(key, changes)
        if self.request.where:
            deleted = self._with_rows_outside(key, changes, deleted)
        queries = (self._rows_query(key, keys) for keys in changes.touched.batches(self._log.batch_bytes))
        whole = self._extraction(self._log_reading(changes, position, self._range(changes)))
        first = list(islice(queries, 2))
        chunks: Chunks = self._chunks(chain(first, queries), self.schema.columns)
        if len(first) == 1:  # a target of the same engine can copy one query's rows without decoding them
            chunks = QueryRows(self.db, first[0], self.schema.columns, begin=self._pin)
        reads_key = set(deleted.schema.names) <= set(self.schema.names)
        return replace(whole, chunks=chunks, deleted=deleted if reads_key else None)

    def read_all(self) -> Extraction:
        self.db.sql.begin_read()
        self._pin()
        return self._all_rows()

    def _pin(self) -> None:
        self._log.pin(self.table)

    def _extraction(self, reading: Reading, *conditions: Expr) -> Extraction:
        """Pin the table again when the rows are fetched, since a first load may fetch other tables first."""
        extraction = super()._extraction(reading, *conditions)
        assert isinstance(extraction.chunks, QueryRows)
        return replace(extraction, chunks=replace(extraction.chunks, begin=self._pin))

    def _is_known_unique(self, keys: Sequence[str]) -> bool:
        """The log's key is unique too, even in a table that has no primary key."""
        table = self._log.tables.get(self.table)
        covers_log_key = bool(table and table.key and set(table.key) <= set(keys))
        return covers_log_key or super()._is_known_unique(keys)

    def _key(self, changes: Changes) -> list[Column]:
        return [self.relation.available.get(name, "The key") for name in changes.table.key]

    def _has_key(self, key: Sequence[Column], values: Sequence[Expr]) -> Iterator[Expr]:
        """Conditions that match keys exactly. A key whose letter case or scale changes is another key in the target."""
        for column, value in zip(key, values, strict=True):
            stored = self.relation.rows.c[column.name]
            yield stored == value
            if (exact := self.db.dialect.exact(stored, column.type)) is not stored:
                yield exact == self.db.dialect.exact(value, column.type)

    def _rows_query(self, key: Sequence[Column], keys: list[Key]) -> Query:
        return self.relation.select(self.schema.names, *self._has_key(key, self._log.keys_as_relation(key, keys)))

    def _deleted(self, key: Sequence[Column], changes: Changes) -> DeletedKeys:
        """The removed keys that are not in the table now, ignoring the stream's filter.

        Under row-level security or after a cascade, a row that has changed and can no longer be seen counts too.
        """

        def query(keys: list[Key]) -> Query:
            values = self._log.keys_as_relation(key, keys)
            rows = self.relation.rows
            present = sa.select(Sql("1")).select_from(rows).where(*self._has_key(key, values)).correlate_except(rows)
            return sa.select(*values).where(~sa.exists(present))

        suspects = [changes.removed]
        if self.relation.may_hide_rows or changes.deleted_parents:
            suspects.append(changes.touched)
        batches = chain.from_iterable(keys.batches(self._log.batch_bytes) for keys in suspects)
        queries = map(query, batches)
        return DeletedKeys(Schema(tuple(key)), Spool(self._chunks(queries, key)))

    def _with_rows_outside(self, key: Sequence[Column], changes: Changes, deleted: DeletedKeys) -> DeletedKeys:
        """Add the changed rows that do not match the filter. The load decides which of them matched it before."""
        names = [column.name for column in key]
        rows = Spool()
        schema, outside = row_filter.kept_out(self.relation, names)
        for chunk in deleted.chunks:
            for name in schema.names[len(names) :]:
                chunk = chunk.append_column(name, pa.nulls(len(chunk), pa.string()))
            rows.add(chunk)
        for keys in changes.touched.batches(self._log.batch_bytes):
            query = outside.where(*self._has_key(key, self._log.keys_as_relation(key, keys)))
            for chunk in QueryRows(self.db, query, schema.columns, last=False):
                rows.add(chunk.append_column(OUTSIDE, pa.repeat(True, len(chunk))))
        return DeletedKeys(schema, rows)

    def _chunks(self, queries: Iterator[Query], columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
        for query in queries:
            yield from QueryRows(self.db, query, columns, last=False, begin=self._pin)

    def read_window(self, window: Window) -> Extraction:
        raise RefusedError("A backfill reads a range of the cursor, and LOG_BASED has none. Reset the stream instead.")

    def split(self, chunks: Chunks, shards: int) -> list[Shard]:
        raise RefusedError("LOG_BASED reads one snapshot, so it cannot be split into shards.")

    def compared_rows(self, loaded: Position | None = None, skipped: Sequence[Span] = ()) -> ComparedRows:
        if loaded is None:
            self.db.sql.begin_read()
            self._pin()
            return SqlComparedRows(self.relation, None, sa.false())
        changes = self._changes_since(loaded)
        self._pin()
        batches = list(islice(changes.touched.batches(self._log.batch_bytes), 2))
        if not self._has_all_changes(changes) or len(batches) > 1:
            rows = SqlComparedRows(self.relation, None, sa.false())
            if not self._why_log_is_unusable(changes):
                rows.unknown_pending = changes.incomplete_reason or "they are too many to list"
            return rows
        key = self._key(changes)
        stored = sa.tuple_(*(self.relation.rows.c[column.name] for column in key))
        is_pending = stored.in_(sa.select(*self._log.keys_as_relation(key, batches[0]))) if batches else sa.false()
        return _RowsBesideLog(self.relation, is_pending, self._deleted(key, changes))


class _RowsBesideLog(SqlComparedRows):
    """Counts keys whose deletes are not loaded yet as present, so that their rows are not reported as extra."""

    def __init__(self, relation: Relation, is_pending: Expr, deleted: DeletedKeys) -> None:
        super().__init__(relation, None, is_pending)
        self.deleted = deleted

    def outside(self, part: Part) -> Extraction:
        return self._outside(part, flag(self._is_pending) == 0)

    def keys(self, part: Part) -> Extraction:
        present = super().keys(part)
        names = list(part.keys)
        if {*names} != {*self.deleted.schema.names}:
            return present
        self.reading.log = LogRead(has_no_gap=True)
        return replace(present, chunks=chain(present.chunks, (chunk.select(names) for chunk in self.deleted.chunks)))
