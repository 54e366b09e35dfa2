"""The change log of MySQL and MariaDB."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.changelog import Lag, LogPosition
from airflow_incload.core.schema import Column, TableName
from airflow_incload.engines.changelog import SHAPE_CHANGES, ChangeLog, refusal
from airflow_incload.engines.changes import Changes, Key
from airflow_incload.engines.mysql.log.decoder import BinlogDecoder, BinlogFollower
from airflow_incload.engines.mysql.log.drift import Alterations, definitions_of, new_columns
from airflow_incload.engines.mysql.log.dump import dump
from airflow_incload.engines.mysql.log.events import place_of
from airflow_incload.engines.mysql.log.failover import offset_after_failover
from airflow_incload.engines.mysql.log.keys import listed
from airflow_incload.engines.mysql.log.rds import warn_of_retention
from airflow_incload.engines.mysql.log.server import Offset, Server
from airflow_incload.engines.mysql.log.tables import (
    PLAIN_DEFINITIONS,
    Cascade,
    MySQLTable,
    described_together,
    described_without_key,
)
from airflow_incload.engines.mysql.log.writes import has_no_triggers
from airflow_incload.engines.statements import Expr, Sql, bind

_KEY_HIDING_MODES = ("TRADITIONAL", "NO_ZERO_DATE", "NO_ZERO_IN_DATE", "PAD_CHAR_TO_FULL_LENGTH")
"""In these SQL modes, some stored keys equal no value that a query can give."""


def _offset(position: LogPosition) -> Offset:
    file, _, offset = position.at.rpartition(":")
    return file, int(offset)


def _earliest(starts: dict[Changes, Offset]) -> Offset:
    return min(starts.values(), key=lambda start: place_of(*start))


class MySQLLog(ChangeLog):
    batch_bytes = 2**18
    """Some servers accept statements of only 1 MB."""

    @cached_property
    def server(self) -> Server:
        return Server(self.db)

    @cached_property
    def _after_failover(self) -> Callable[[str, str | None, str | None], Offset | None]:
        """Tables that share a position share one search."""
        return cache(partial(offset_after_failover, self.server))

    def describe_tables(self, names: Sequence[TableName]) -> None:
        with self._plain_definitions():
            self._found = described_together(self.db, names)
            self._cascades = {name: list(self._cascades_to(name)) for name in names}
        self._new_columns: dict[Changes, list[str]] = {}
        for name in names:
            hidden = next((parent.name for _, parent in self._cascades[name] if parent.is_hidden), None)
            unseen = f"changes cascade to it from {hidden}, on which the user needs SELECT or REFERENCES"
            self.tables[name] = self._found[name].as_log_table(unseen if hidden else None)

    def _cascades_to(self, name: TableName) -> Iterator[tuple[Cascade, MySQLTable]]:
        """The cascades that can reach the table, from its parents and their ancestors."""
        reached = [name]
        for child in reached:
            for cascade in self._found[child].cascades:
                if cascade.parent not in self._found:
                    self._found[cascade.parent] = described_without_key(self.db, cascade.parent)
                if cascade.parent not in reached:
                    reached.append(cascade.parent)
                yield cascade, self._found[cascade.parent]

    def _catalog_change(self, changes: Changes, since: LogPosition) -> str | None:
        """Compare the columns with the recorded ones. ``_check_columns`` later checks the statements that added any."""
        if "columns" not in since.facts or since.shape == changes.table.shape:
            return super()._catalog_change(changes, since)
        added = new_columns(since.facts["columns"], self._found[changes.table.name])
        if added is None:
            return SHAPE_CHANGES["columns"]
        self._new_columns[changes] = added
        changes.has_new_columns = bool(added)
        return None

    def _check_columns(self, changes: Changes, logged: Alterations) -> None:
        """Mark the keys as incomplete unless the logged statements explain how the table's columns have changed."""
        table = self._found[changes.table.name]
        is_explained = set(self._new_columns.get(changes, ())) <= set(logged.added)
        if not (is_explained and logged.has_one_step_for_each_column):
            changes.mark_incomplete(SHAPE_CHANGES["columns"])
        elif logged.added or logged.redefined:  # the table may have been described before those statements ran
            with self._plain_definitions():
                is_current = described_without_key(self.db, table.name).column_texts == table.column_texts
            if not is_current:
                changes.mark_incomplete(SHAPE_CHANGES["columns"])

    @contextmanager
    def _plain_definitions(self) -> Iterator[None]:
        """Within the block, SHOW CREATE TABLE has a fixed form. After it, a query can find every stored key."""
        sql = self.db.sql
        mode = self.db.sql.scalar("SELECT @@sql_mode")
        sql.execute(PLAIN_DEFINITIONS)
        yield
        kept = [name for name in mode.split(",") if name and name not in _KEY_HIDING_MODES]
        sql.execute(Sql("SET sql_mode = ", bind(",".join([*kept, "ALLOW_INVALID_DATES"]))))

    def _columns_to_record(self, changes: Changes) -> Any:
        since = changes.since
        if since and "columns" in since.facts and since.shape == changes.table.shape:
            return since.facts["columns"]
        return [list(definition) for definition in definitions_of(self._found[changes.table.name])]

    def prepare(self, is_first: bool, has_all_tables: bool, also_read: Sequence[TableName]) -> None:
        self.check_setup(is_first, also_read)

    def check_setup(self, is_first: bool, also_read: Sequence[TableName]) -> None:
        if all(table.unsupported_reason for table in self.tables.values()):
            return
        if missing := list(self.server.missing()):
            raise refusal("MariaDB" if self.server.sql.is_mariadb else "MySQL", missing)
        if is_first:
            warn_of_retention(self.server.sql)

    def get_ready(self, changes: Sequence[Changes]) -> None:
        if all(each.table.unsupported_reason for each in changes):
            return
        server = self.server
        self._starts: dict[Changes, Offset] = {}
        files = server.files()
        for each in changes:
            if each.since is None:
                continue
            start = self._start(each.since, files)
            if isinstance(start, str):
                each.mark_gap(start)
            else:
                self._starts[each] = start
        # MariaDB reports a snapshot's binlog position. MySQL does not, so take the log's end before the snapshot
        # starts, and wait until the commits up to there are visible.
        self._shown = None if server.sql.is_mariadb else server.end()
        self._is_held = bool(self._shown) and not server.wait_for_commits()
        self._gtids = server.executed()
        self._files = files
        self._paused: tuple[BinlogDecoder, Offset] | None = None
        """The decoder that has read the backlog, and where it stopped."""

    def _backlog_bytes(self) -> int:
        end = max(self._files.items(), key=lambda file: place_of(*file))
        return _bytes_between(self._files, _earliest(self._starts), end) if self._starts else 0

    def _read_backlog(self, changes: Sequence[Changes]) -> None:
        self.db.run.doing("reading the binlog")
        end = self.server.end()
        if self._shown:
            self.server.wait_for_commits()
        decoder = self._decoded(self._followers(self._starts), _earliest(self._starts), end)
        self._paused = decoder, end

    def _start(self, since: LogPosition, files: dict[str, int]) -> Offset | str:
        """The offset in this server's binlog at which to resume, or the reason why there is none."""
        server = self.server
        facts = since.facts
        is_same_server = facts["server"] == server.id
        if is_same_server and "unlogged" in facts:
            may_lack_changes = facts["unlogged"] != server.unlogged
        else:  # no earlier value of this server is recorded
            may_lack_changes = bool(server.unlogged)
        if not is_same_server:
            start = None if may_lack_changes else self._after_failover(facts["server"], facts["gtids"], facts["seen"])
            return start or "the source is another server, whose binlog may not continue from the last load"
        if may_lack_changes:
            return "the server may have applied changes as a replica while log_slave_updates was off"
        file, offset = _offset(since)
        if files.get(file, 0) < offset or server.created_at(file) != facts["stamp"]:
            return f"the binlog {file} is purged, or the server's logs were reset"
        return file, offset

    def read(self, changes: Sequence[Changes]) -> None:
        changes = [each for each in changes if not each.table.unsupported_reason]
        if not changes:
            return
        self.db.run.doing("reading the binlog")
        server = self.server
        now = self.db.sql.now()
        end = server.end() if self._shown else self._snapshot_offset()
        shown = self._shown or end
        files = server.files()
        if end != shown:  # MySQL counts a commit into its log's end at once, but sends it only after it is synced
            server.wait_for_commits()
        behind = {each: start for each, start in self._starts.items() if start != end}
        alterations = self._decode(behind, end)
        seen = server.executed()
        if server.sql.is_mariadb:  # the current GTIDs match the snapshot only if nothing was logged since
            if server.end() != end:
                seen = self.db.sql.scalar(sa.select(sa.func.binlog_gtid_pos(*end)))
            self._gtids = seen
        facts = {
            "server": server.id,
            "stamp": server.created_at(shown[0]),
            "gtids": self._gtids,
            "seen": seen,
            "unlogged": server.unlogged,
        }
        for each in changes:
            if each.since:
                self._check_columns(each, alterations.get(each, Alterations()))
                each.lag = Lag.of(each.since, _bytes_between(files, self._starts[each], end), now)
            own_facts = {**facts, "columns": self._columns_to_record(each)}
            each.position = self._position(f"{shown[0]}:{shown[1]}", now, each.table, own_facts)
            if self._is_held:
                each.position = each.since
                each.held = "a commit is waiting for a replica's acknowledgement"

    def _snapshot_offset(self) -> Offset:
        status = dict(self.db.sql.rows("SHOW STATUS LIKE 'binlog_snapshot_%'"))
        return status["Binlog_snapshot_file"], int(status["Binlog_snapshot_position"])

    def _decode(self, starts: dict[Changes, Offset], end: Offset) -> dict[Changes, Alterations]:
        if self._paused:
            decoder, reached = self._paused
            if place_of(*end) > place_of(*reached):
                decoder.extend(place_of(*end))
                with dump(self.db, *reached) as stream:
                    decoder.read(stream)
        elif starts:
            decoder = self._decoded(self._followers(starts), _earliest(starts), end)
        else:
            return {}
        if decoder.writes and not self._had_no_triggers(list(decoder.writes), end):
            decoder.give_up_on_writes()
        return decoder.alterations

    def _followers(self, starts: dict[Changes, Offset]) -> list[BinlogFollower]:
        return [
            BinlogFollower(each, place_of(*start), self._found[each.table.name], self._cascades[each.table.name])
            for each, start in starts.items()
        ]

    def _decoded(self, followers: Sequence[BinlogFollower], start: Offset, end: Offset) -> BinlogDecoder:
        folds_case = self.server.variables["lower_case_table_names"] != "0"
        decoder = BinlogDecoder(followers, place_of(*end), folds_case=folds_case, is_durable=self.server.is_durable)
        with dump(self.db, *start) as stream:
            decoder.read(stream)
        return decoder

    def _had_no_triggers(self, tables: Sequence[TableName], then: Offset) -> bool:
        """Whether these tables had no triggers at the offset ``then``.

        The catalog shows only the present, so the log must also show that no trigger was dropped since.
        """
        if not all(has_no_triggers(self.db, table) for table in tables):
            return False
        now = self.server.end()
        return now == then or not self._decoded((), then, now).has_definitions

    def keys_as_relation(self, columns: Sequence[Column], keys: list[Key]) -> list[Expr]:
        return listed(columns, keys)

    def lag(self, position: LogPosition) -> Lag:
        files = self.server.files()
        start = self._start(position, files)
        if isinstance(start, str):
            return Lag(0, 0, start)
        return Lag.of(position, _bytes_between(files, start, self.server.end()), self.db.sql.now())

    def holds_too_much(self, position: LogPosition | None) -> bool:
        """Whether the position is older than half of the binlog's retention time.

        A reader does not hold the binlog back, but the tables that wait for this table would lose their log too.
        """
        kept_for = float(self.server.variables.get("binlog_expire_logs_seconds", 0))
        if position is None or not kept_for:
            return False
        return (self.db.sql.now() - position.time).total_seconds() > kept_for / 2


def _bytes_between(files: dict[str, int], start: Offset, end: Offset) -> int:
    first, start_offset = place_of(*start)
    last, end_offset = place_of(*end)
    whole_files = sum(size for file, size in files.items() if first <= place_of(file, 0)[0] < last)
    return whole_files - start_offset + end_offset
