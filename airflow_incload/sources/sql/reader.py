"""Reads a SQL source from a position on, in one snapshot."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import sqlalchemy as sa

from airflow_incload.core.batch import Chunks, Extraction, Reading, Shard
from airflow_incload.core.cursor import Cursor, Window
from airflow_incload.core.errors import ConfigError, RefusedError
from airflow_incload.core.partition import PARTITION
from airflow_incload.core.ports import Audit, Reader, Scope
from airflow_incload.core.schema import NUMBERS, Kind, Schema, TableName
from airflow_incload.core.stored import in_utc, tag, untag
from airflow_incload.core.watermark import Position, digest
from airflow_incload.engines import checksums, statements
from airflow_incload.engines.database import Database, QueryRows
from airflow_incload.engines.fence import CursorScan, Fence, Scan
from airflow_incload.engines.statements import Expr, Query, Sql
from airflow_incload.sources.sql import last_run, sharding
from airflow_incload.sources.sql.audit import SqlAudit
from airflow_incload.sources.sql.cursor_column import CursorColumn

if TYPE_CHECKING:
    from airflow_incload.sources.sql.source import SqlSource


class SqlReader(Reader):
    def __init__(self, source: SqlSource, db: Database) -> None:
        self.source, self.db = source, db
        self.name = db.catalog.resolve(TableName.parse(source.table, source.schema)) if source.table else None
        self.available = self._describe()
        self.table = statements.table(self.name, self.available.names) if self.name else None
        self.uses_last_run = last_run.mentioned(source.query) or last_run.mentioned(source.where)
        self._bind(last_run.BEGINNING)
        self.column: CursorColumn | None = None
        if source.cursor and not db.is_row_version(self.table, source.cursor):
            column = self.available.get(source.cursor, "The cursor")
            kind = db.dialect.cursor_kind(self.relation, column)
            self.column = CursorColumn(self, column, Cursor(column.name, kind, source.lookback, source.cursor_timezone))
        self.cursor = self.column.cursor if self.column else None
        self.schema = self._chosen()
        if source.partition is not None and not db.sql.exists(self.relation, self.filters[-1]):
            raise ConfigError(f"{self.name} has no rows in a partition named {source.partition}.")

    def _describe(self) -> Schema:
        if self.name is None:
            schema = Schema(tuple(self.db.catalog.describe_query(self._sql(self.source.query, last_run.BEGINNING))))
            if repeated := {name for name in schema.names if schema.names.count(name) > 1}:
                raise ConfigError(f"The query has more than one column named {min(repeated)}. Give each an alias.")
            return schema
        if (found := self.db.catalog.describe_source(self.name)) is None:
            raise ConfigError(f"The source has no table {self.name}. Check its spelling, letter case and schema.")
        return found

    def _sql(self, text: str | None, since: datetime) -> Sql:
        return last_run.bound(self.db, text or "", since, self.source.cursor_timezone)

    def _bind(self, since: datetime) -> None:
        """Set ``relation`` and ``filters`` for a given last run."""
        self.relation: sa.FromClause
        if self.table is not None:
            self.relation = self.table
        else:
            self.relation = statements.subquery(self._sql(self.source.query, since), "query", self.available.names)
        self.filters: list[Expr] = [Sql("(", self._sql(self.source.where, since), "\n)")] if self.source.where else []
        if self.source.partition is not None:
            self.filters.append(
                self.relation.c[self.available.get(PARTITION, "The column").name] == self.source.partition
            )

    def _chosen(self) -> Schema:
        wanted = [*self.source.columns, *([self.cursor.name] if self.cursor else [])]
        if not self.source.columns:  # a partition's name is not one of its rows' values
            wanted = [name for name in self.available.names if name != PARTITION or self.source.partition is None]
        columns = tuple(dict.fromkeys(self.available.get(name, "The column") for name in wanted))
        has_key = set(self.available.key) <= {column.name for column in columns}
        return Schema(columns, self.available.key if has_key else ())

    def select(self, names: Sequence[str], *conditions: Expr) -> Query:
        return sa.select(*(self.relation.c[name] for name in names)).where(*self.filters, *conditions)

    @cached_property
    def definition(self) -> str:
        source = self.source
        cursor = (self.cursor.name, self.cursor.kind) if self.cursor else source.cursor
        place = source.identity()
        return digest(
            cursor, sorted(source.columns), source.cursor_timezone, place.place, place.scope, self.db.sql.fingerprint()
        )

    @property
    def scope(self) -> Scope:
        floor = self.cursor and self.cursor.parse(self.source.initial_value, "initial_value")
        return Scope(None if self.uses_last_run else self.source.where, floor)

    def read(self, position: Position) -> Extraction:
        return self._read(position, self.scope.floor)

    def read_all(self) -> Extraction:
        return self._read(Position(), None)

    def _read(self, saved: Position, floor: Any) -> Extraction:
        if self.column:
            return self._by_cursor(self.column, saved, floor)
        if self.source.cursor:
            return self._by_row_version(self.source.cursor, saved)
        if self.uses_last_run:
            return self._by_last_run(saved)
        self.db.sql.begin_read()
        return self._extraction(Reading(self.db.sql.now(), complete=True, current=True, rereads=False))

    def _by_cursor(self, column: CursorColumn, saved: Position, floor: Any) -> Extraction:
        began, cursor = self.db.sql.now(), column.cursor
        since = self._go_back(untag(saved.memo.get("last_run")))
        saved = replace(saved, watermark=cursor.parse(saved.watermark, "The watermark"))
        start = column.start(saved.watermark, floor)
        lowest = floor if saved.watermark is None else saved.watermark
        cursors = CursorScan(
            cursor, column.column, column.present(start, began), [self.relation.c[n] for n in self.available.key]
        )
        fence = self._fence(saved, lambda: column.highest(cursors.query, lowest), cursors)
        watermark = lowest if fence.watermark is None else fence.watermark
        memo = fence.memo | column.edge(watermark)
        if self.uses_last_run:
            memo["last_run"] = saved.memo.get("last_run") if fence.held else tag(began)
        reading = self._reading(saved, replace(fence, watermark=watermark, memo=memo), cursor.name, start)
        reading.complete &= since is None
        reading.null_cursors = memo.get("unstamped", 0)
        return self._extraction(reading, sa.or_(column.read_from(start), *([] if fence.also is None else [fence.also])))

    def pending(self, saved: Position) -> Expr:
        """Rows that may have changed since the load that saved this position."""
        if not self.source.cursor:
            return self._since_last_run(saved) if self.uses_last_run else sa.false()
        if saved.watermark is None:
            return sa.true()
        return self.column.pending(saved) if self.column else self.db.row_versions().since(saved.watermark)

    def _since_last_run(self, saved: Position) -> Expr:
        if last_run.mentioned(self.source.query):
            raise RefusedError(
                "A check cannot tell what a query with $LastRun is yet to load. Put that filter in where."
            )
        self._go_back(saved.watermark)
        since = sa.and_(*self.filters)
        self._bind(last_run.BEGINNING)
        return since

    def has_new_rows(self, position: Position) -> bool:
        if self.uses_last_run:
            self._go_back(untag(position.memo.get("last_run")) if self.source.cursor else position.watermark)
        self.db.sql.begin_read()
        if self.column:
            return self.column.has_new_rows(position, self.scope.floor)
        return self.db.sql.exists(
            self.relation, *self.filters, self.pending(position) if self.source.cursor else sa.true()
        )

    def cells(self, names: Sequence[str]) -> list[checksums.Cell]:
        columns = [self.schema.get(name, "The column") for name in names]
        return [(self.relation.c[column.name], column.type, column.type.kind) for column in columns]

    def split(self, chunks: Chunks, shards: int) -> list[Shard]:
        """By the key if there is one, since a row that changes then stays in its shard."""
        if not (names := [*self.schema.key, *([self.cursor.name] if self.cursor else [])]):
            raise RefusedError("A source needs a primary key or a cursor column to be split into shards.")
        return sharding.split(cast("QueryRows", chunks), names[0], shards)

    def narrow(self, chunks: Chunks, shard: Shard) -> Chunks:
        return sharding.narrow(cast("QueryRows", chunks), shard)

    def audit(self, saved: Position | None) -> Audit:
        return SqlAudit(self, saved)

    def _by_row_version(self, name: str, saved: Position) -> Extraction:
        versions = self.db.row_versions()
        start = Cursor(name, Kind.INTEGER).parse(saved.watermark, "The watermark")
        reading = replace(self._reading(saved, Fence(versions.watermark), name, start), by_row_version=True)
        return self._extraction(reading, sa.true() if start is None else versions.since(start))

    def _by_last_run(self, saved: Position) -> Extraction:
        """The watermark is the time at which the last load began to read."""
        began = self.db.sql.now()
        saved = replace(
            saved, watermark=Cursor("$LastRunTime", Kind.TIMESTAMPTZ).parse(saved.watermark, "The watermark")
        )
        since = self._go_back(saved.watermark)
        return self._extraction(self._reading(saved, self._fence(saved, lambda: began), "$LastRunTime", since))

    def _go_back(self, last: datetime | None) -> datetime | None:
        """Bind the last run's time, less the lookback."""
        since = None
        if last is not None:
            lookback = None if self.cursor and self.cursor.kind in NUMBERS else self.source.lookback
            zone = self.source.cursor_timezone
            local = Cursor("$LastRunTime", Kind.TIMESTAMP, lookback, zone)
            here = local.parse(last, "The last run")
            since = in_utc(last) - (here - local.reread_from(here))
        self._bind(since or last_run.BEGINNING)
        return since

    def _fence(self, saved: Position, highest: Callable[[], Any], cursors: CursorScan | None = None) -> Fence:
        conn_id = self.source.primary_conn_id
        primary = self.db.run.services.database(conn_id) if conn_id else None
        return self.db.fence(Scan(saved, highest, self.table, cursors, primary))

    def _reading(self, saved: Position, fence: Fence, name: str, start: Any) -> Reading:
        now = self.db.sql.now()
        still_held = saved.held_since if fence.watermark == saved.watermark else None
        position = Position(fence.watermark, fence.held, (still_held or now) if fence.held else None, fence.memo)
        range_ = "all rows" if start is None else f"{name} >= {start}"
        return Reading(now, position, self.cursor, range_, complete=start is None, current=True)

    def read_window(self, window: Window) -> Extraction:
        if self.cursor is None:
            raise RefusedError("A backfill reads a range of the cursor, but the source has no cursor column.")
        cursor, value = self.cursor, self.relation.c[self.cursor.name]
        start, end = cursor.bounds(window)
        sides = (
            {f"{cursor.name} >= {start}": self.db.dialect.at_least(value, cursor.kind, start)}
            if start is not None
            else {}
        )
        sides |= {f"{cursor.name} < {end}": self.db.dialect.below(value, cursor.kind, end)} if end is not None else {}
        self.db.sql.begin_read()
        reading = Reading(self.db.sql.now(), cursor=cursor, range=f"backfill of {' and '.join(sides)}")
        return self._extraction(reading, *sides.values())

    def read_keys(self, keys: Sequence[str]) -> Extraction:
        self._bind(last_run.BEGINNING)
        schema = Schema(tuple(self.available.get(name, "The key") for name in keys))
        self.db.sql.begin_read()
        self.db.sql.give_way()  # within one database, the load's own session holds the table by now
        query = sa.select(*(self.relation.c[name] for name in schema.names))
        return Extraction(schema, QueryRows(self.db, query, schema.columns), Reading(self.db.sql.now()))

    def _extraction(self, reading: Reading, *conditions: Expr) -> Extraction:
        rows = QueryRows(self.db, self.select(self.schema.names, *conditions), self.schema.columns)
        return Extraction(self.schema, rows, reading)
