"""PostgreSQL's change log."""

from __future__ import annotations

import json
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import NamedTuple, cast

from airflow_incload.core.changelog import Lag, LogPosition, LogSettings
from airflow_incload.core.errors import LockTimeoutError, PermanentError
from airflow_incload.core.instances import Instance
from airflow_incload.core.run import log
from airflow_incload.core.schema import Column, TableName
from airflow_incload.engines import statements
from airflow_incload.engines.changelog import SHAPE_CHANGES, WAIT_SECONDS, ChangeLog, refusal, shape_change
from airflow_incload.engines.changes import Changes, Key, LogTable, as_columns
from airflow_incload.engines.database import Database
from airflow_incload.engines.postgres.connection import PostgresConnection
from airflow_incload.engines.postgres.log.drift import Drift, Recorded
from airflow_incload.engines.postgres.log.ownership import SlotList, SlotNames
from airflow_incload.engines.postgres.log.pgoutput import Snapshot, WalDecoder, WalFollower
from airflow_incload.engines.postgres.log.publication import Publication
from airflow_incload.engines.postgres.log.slot import Slot, lsn_of, lsn_text, queue_slot
from airflow_incload.engines.postgres.log.stream import ReplicationStream, StuckSlotError, present_end, streaming
from airflow_incload.engines.postgres.log.tables import PostgresTable, TreeMember, queue_tables
from airflow_incload.engines.statements import Expr, Sql, bind, separated

_EPOCH = datetime(2000, 1, 1, tzinfo=UTC)
# Every role may read pg_locks. It shows prepared transactions too, and those that wait for a standby.
_WRITERS = """WITH locks AS (SELECT * FROM pg_locks WHERE granted)
    SELECT t.relation::int8, x.transactionid::text FROM locks t JOIN locks x USING (virtualtransaction)
    WHERE t.mode = 'RowExclusiveLock' AND t.database = (SELECT oid FROM pg_database WHERE datname = current_database())
        AND x.locktype = 'transactionid' AND x.mode = 'ExclusiveLock'"""
_HELD_BYTES = """SELECT CASE WHEN NOT pg_is_in_recovery() THEN (pg_current_wal_insert_lsn() - restart_lsn)::int8 END
    FROM pg_replication_slots WHERE slot_name = %s"""
_WAL_LIMIT = """SELECT pg_current_wal_insert_lsn()::text,
    pg_size_bytes(current_setting('max_slot_wal_keep_size', true))"""
_UNPUBLISHED = "the table was out of the publication for a time, or the publication was made again"
_SNAPSHOT = "SELECT txid_current_snapshot()::text"
_EARLY_WRITER = "a transaction that wrote to it before it was published"


class _Pass(NamedTuple):
    """One pass over the slot's log."""

    stream: ReplicationStream
    decoder: WalDecoder
    confirmed: int
    """The slot's position before the pass began."""


class PostgresLog(ChangeLog):
    batch_bytes = 2 * 2**20
    has_slots = True

    def __init__(self, db: Database, settings: LogSettings) -> None:
        super().__init__(db, settings)
        self.sql = cast("PostgresConnection", db.sql)
        self._found: dict[TableName, PostgresTable] = {}
        self._drifts: dict[Changes, Drift] = {}
        self._paused: _Pass | None = None
        self._names = SlotNames(self.sql, settings.slot)

    @cached_property
    def _listed(self) -> SlotList:
        return SlotList(self.sql, self._names)

    @property
    def _slot_name(self) -> str:
        return self.settings.slot_name or self._names.in_format_2

    @cached_property
    def slot(self) -> Slot:
        return Slot(self.sql, self._slot_name)

    def _publication(self) -> Publication:
        return Publication(self.sql, self.settings.publication or self._slot_name, self._slot_name)

    def _own_publication(self) -> Publication:
        return Publication(self.sql, self.slot.name, self.slot.name)

    def use_slot_of(self, owner: Instance, recorded: Iterable[LogPosition]) -> None:
        label = (self.settings.slot, self.sql.name)
        same_label = (position for position in recorded if (position.slot, position.engine) == label)
        self.settings = replace(self.settings, slot_name=self._listed.choose(owner, same_label), owner=owner)

    def slot_names(self) -> list[str]:
        return [slot.name for slot in SlotList(self.sql, self._names).of_any_target()]

    def drop_moved_slots(self, positions: Sequence[LogPosition]) -> None:
        assert self.settings.owner
        for name in self._listed.left_in_other_databases(self.settings.owner, positions) - {self.slot.name}:
            Slot(self.sql, name).drop()

    def advice_on(self, slot: str) -> str:
        return (
            "If another target still reads it, leave it. If its target was moved, restored or given up, it keeps the "
            f"source's WAL until you run: SELECT pg_drop_replication_slot('{slot}'); DROP PUBLICATION IF EXISTS {slot};"
        )

    def position_mismatch(self, position: LogPosition) -> str | None:
        if why := super().position_mismatch(position):
            return why
        name = self._names.recorded_in(position)
        if name != self.slot.name:
            return f"the last load used the slot {name}, but the target or the source is another database now"
        return None

    def describe_tables(self, names: Sequence[TableName]) -> None:
        slot = queue_slot(self.sql, self._slot_name)
        tables = queue_tables(self.sql, names)
        publication = self._publication()
        self.slot = Slot(self.sql, self._slot_name, slot)
        self._slot_range = self.slot.range
        """Noted before the ledger is read, since another run may advance both the slot and the ledger in between."""
        self._found = tables.get()
        self._use_publication(publication)

    def _use_publication(self, publication: Publication) -> None:
        self.publication = publication
        self.tables |= {name: self._as_log_table(table) for name, table in self._found.items()}

    def _as_log_table(self, table: PostgresTable) -> LogTable:
        publication = self.publication
        unpublished = None
        if not publication.covers(table):
            unpublished = "it is not published, or only with a row filter"
            if statement := publication.adding([table]):
                unpublished += f": run {statement}"
        return table.as_log_table(publication.membership(table), publication.arrivals(table), unpublished)

    def _catalog_change(self, changes: Changes, since: LogPosition) -> str | None:
        """Compare the catalog with the recorded one. New data files and partitions are checked later, by their rows."""
        if "catalog" not in since.facts or since.shape == changes.table.shape:
            return super()._catalog_change(changes, since)
        drift = Drift(self.db, self._found[changes.table.name], since.facts["catalog"])
        shape = self._as_log_table(drift.known).shape
        why = shape_change(since.shape, shape, ignored=("columns", "files")) or drift.column_change()
        if why is None:
            self._drifts[changes] = drift
            changes.has_new_columns = bool(drift.new_columns)
        return why

    def check_setup(self, is_first: bool, also_read: Sequence[TableName]) -> None:
        tables = [table for table in self._found.values() if not table.unsupported_reason]
        if tables and (missing := list(self._missing(tables, is_first, also_read))):
            raise refusal("PostgreSQL", missing)

    def prepare(self, is_first: bool, has_all_tables: bool, also_read: Sequence[TableName]) -> None:
        self._warn_of_unread_slots()
        self.check_setup(is_first, also_read)
        tables = [table for table in self._found.values() if not table.unsupported_reason]
        self.is_new = self.slot.confirmed is None
        if self.publication.is_ours or not self.publication.oid:
            self._publish(tables, has_all_tables)
        elif has_all_tables:
            self._own_publication().drop()
        if self.slot.confirmed is None and not all(table.unsupported_reason for table in self.tables.values()):
            self.slot.make()

    def _warn_of_unread_slots(self) -> None:
        """A slot that is behind ours has not been read since our last run, and its target may be gone."""
        ours = self.slot.confirmed
        for other in self._listed.of_any_target():
            is_behind = ours is None or other.confirmed is None or other.confirmed <= ours
            if other.name != self.slot.name and is_behind:
                problem = f"The slot {other.name} is not this target's, and keeps older WAL than this target needs."
                log.warning("%s %s", problem, self.advice_on(other.name))

    def _missing(
        self, tables: Sequence[PostgresTable], is_first: bool, also_read: Sequence[TableName]
    ) -> Iterator[tuple[str, str]]:
        """Each problem in the setup, with the statement that fixes it.

        After the first load, a table that cannot be published is no error. It is read in full, and the others go on.
        """
        publication = self.publication
        yield from self.slot.missing(self.settings.allow_unlimited_wal)
        if not publication.has_all_changes:
            everything = f"ALTER PUBLICATION {publication.quoted} SET (publish = 'insert, update, delete, truncate');"
            yield f"The publication {publication.name} leaves out some kinds of change.", everything
        if publication.oid and not is_first:
            return
        [(role, may_create)] = self.sql.ask(
            "SELECT quote_ident(current_user), has_database_privilege(current_database(), 'CREATE')"
        )
        yield from self._missing_from_publication(tables, may_create)
        if is_first:
            yield from self._missing_grants(role, also_read)

    def _missing_from_publication(self, tables: Sequence[PostgresTable], may_create: bool) -> Iterator[tuple[str, str]]:
        """Report the unpublished tables, unless the load can publish them itself."""
        publication = self.publication
        unpublished = [table for table in tables if not publication.covers(table)]
        if not unpublished:
            return
        can_create_ours = may_create and not publication.oid and not self.settings.publication
        if (publication.is_ours or can_create_ours) and all(map(_is_owned, unpublished)):
            return
        if publication.oid:
            names = ", ".join(str(table.name) for table in unpublished)
            problem = f"The publication {publication.name} lacks {names}, or filters their rows."
        else:
            problem = f"There is no publication {publication.name}."
            if not self.settings.publication:
                problem += " To create it, the role needs CREATE on the database and must own the tables."
        statement = publication.adding(unpublished)
        yield problem, f"{statement};" if statement else ""

    def _missing_grants(self, role: str, also_read: Sequence[TableName]) -> Iterator[tuple[str, str]]:
        read = self._found | queue_tables(self.sql, also_read).get()
        asked = [table.parts[0] for table in read.values() if table.parts]
        if closed := ", ".join(sorted({schema for part in asked for schema in part.closed_schemas})):
            yield f"The role {role} may not use the schema {closed}.", f"GRANT USAGE ON SCHEMA {closed} TO {role};"
        if denied := ", ".join(part.quoted for part in asked if not part.is_readable):
            yield f"The role {role} may not read {denied}.", f"GRANT SELECT ON {denied} TO {role};"

    def _publish(self, tables: Sequence[PostgresTable], has_all_tables: bool) -> None:
        add = [table for table in tables if not self.publication.covers(table) and _is_owned(table)]
        if add and not self.publication.oid:  # a slot cannot be read from before its publication was made
            self.slot.drop()
            self._slot_range = self.slot.range
        keep = {part.oid for table in tables for part in table.publishable}
        harmful = {part.oid for table in self._found.values() if table.unsupported_reason for part in table.parts}
        if self.publication.sync_tables(add, keep if has_all_tables else None, harmful - keep):
            self._use_publication(self._publication())

    def get_ready(self, changes: Sequence[Changes]) -> None:
        for each in changes:
            self._check_for_gap(each)
            self._check_data_files(each)
        self._awaited = self._early_writers([each for each in changes if not each.table.unsupported_reason])
        for each in changes:
            if each.since and each.since.facts["awaits"]:
                each.mark_incomplete(f"the last run could not wait for {_EARLY_WRITER}")

    def _check_for_gap(self, changes: Changes) -> None:
        since = changes.since
        if since is None:
            return
        why = self._slot_range.gap(lsn_of(since.at))
        if why is None:
            return
        was_unpublished = since.shape["published"] != changes.table.shape["published"]
        if was_unpublished and self._slot_range.confirmed is not None:
            why = _UNPUBLISHED
        changes.mark_gap(why)

    def _check_data_files(self, changes: Changes) -> None:
        drift = self._drifts.get(changes)
        if changes.is_complete and drift and not drift.was_only_copied():
            changes.mark_incomplete(SHAPE_CHANGES["files"])

    def _early_writers(self, changes: Sequence[Changes]) -> dict[Changes, set[str]]:
        """Wait for transactions that wrote to a table before it was published, and return those still open.

        The log lacks those writes, so only a full read after such a transaction has ended is sure to include them.
        """
        awaited = {each: set(each.since.facts["awaits"]) if each.since else set() for each in changes}
        new = {each: self._newly_published(each) for each in changes}
        if any(new.values()):
            writers = defaultdict[int, set[str]](set)
            for oid, xid in self.sql.ask(_WRITERS):
                writers[oid].add(xid)
            for each, parts in new.items():
                awaited[each].update(*(writers[part.oid] for part in parts))
        deadline = time.monotonic() + WAIT_SECONDS
        while any(awaited.values()) and time.monotonic() < deadline:
            self.db.run.sleep(0.02)
            running = {xid for (xid,) in self.sql.ask("SELECT transactionid::text FROM pg_locks WHERE granted")}
            awaited = {each: xids & running for each, xids in awaited.items()}
        return awaited

    def _newly_published(self, changes: Changes) -> Sequence[TreeMember]:
        if changes.since and changes.since.shape["published"] == changes.table.shape["published"]:
            return ()
        if changes.since and changes in self._drifts:
            return self._drifts[changes].new_leaves
        return self._found[changes.table.name].parts

    def _backlog_bytes(self) -> int:
        return self.slot.backlog_bytes

    def _read_backlog(self, changes: Sequence[Changes]) -> None:
        self._paused = self._begin_pass(changes)
        self._decode(self._paused, will_go_on=True)

    def _begin_pass(self, changes: Sequence[Changes]) -> _Pass:
        self.db.run.doing(f"reading the log through {self.slot.name}")
        shown = self.sql.queue_rows(_SNAPSHOT)
        confirmed = self.slot.confirmed
        assert confirmed is not None
        self.slot.wait_for_turn()
        stream = self._until_read.enter_context(streaming(self.db))
        end = stream.end()
        for each in changes:
            if each.since is None:
                continue
            if each.since.facts["timeline"] != stream.timeline or lsn_of(each.since.at) > end:
                each.mark_gap("the source has failed over, or was restored")
        oids = {each: [part.oid for part in self._found[each.table.name].parts] for each in changes}
        [(snapshot,)] = shown.get()
        return _Pass(stream, WalDecoder(oids, Snapshot.parse(snapshot), end), confirmed)

    def _decode(self, current: _Pass, will_go_on: bool = False) -> None:
        stream, decoder, confirmed = current
        try:
            decoder.read(stream.messages(self.slot.name, self.publication.name, decoder.end), will_go_on)
        except (StuckSlotError, PermanentError) as error:
            self._until_read.close()
            self._check_slot_unchanged(confirmed, error)

    def read(self, changes: Sequence[Changes]) -> None:
        changes = [each for each in changes if not each.table.unsupported_reason]
        if self.slot.confirmed is None or not changes:
            return
        clock = self.sql.queue_now()
        paused = self._paused
        self._paused = None
        with self._until_read:
            if paused:
                snapshot = Snapshot.parse(self.sql.scalar(_SNAPSHOT))
                paused.decoder.extend(snapshot, present_end(self.db))
            current = paused or self._begin_pass(changes)
            self._decode(current)
        self._check_slot_unchanged(current.confirmed, None)
        now = clock.get()
        for follower in current.decoder.followers:
            self._finish(follower, current, now)

    def _finish(self, follower: WalFollower, ended: _Pass, now: datetime) -> None:
        """Make the last checks of one table's changes, and set their lag and next position."""
        stream, decoder, confirmed = ended
        changes = follower.changes
        awaits = sorted(self._awaited[changes])
        last = follower.last or _recorded_last(changes)
        if changes.is_complete and _has_diverged(follower, confirmed):
            changes.mark_gap("the source was restored")
        if changes.is_complete and changes in self._drifts:
            self._add_new_partitions(changes, self._drifts[changes])
        since = changes.since
        changes.lag = Lag.of(since, decoder.end - lsn_of(since.at), now) if since else None
        catalog = Recorded.of(self._found[changes.table.name])._asdict()
        facts = {"timeline": stream.timeline, "awaits": awaits, "last": last, "catalog": catalog}
        changes.position = self._position(lsn_text(decoder.position), now, changes.table, facts)
        if _has_stuck_commit(decoder, now):
            changes.held = "a commit is waiting for a synchronous standby"
        elif awaits:
            changes.held = f"{_EARLY_WRITER} is still open"
        else:
            changes.held = None

    def _add_new_partitions(self, changes: Changes, drift: Drift) -> None:
        """Add the keys in new partitions, which may have had rows before they were attached.

        If a scan finds more keys than the log reported, the changes are marked as incomplete.
        """
        if not drift.new_leaves:
            return
        self.pin(changes.table.name)
        for key in drift.keys_of_new_leaves(most=len(changes.touched)):
            if key is None:
                changes.mark_incomplete("a new partition may have rows that the log lacks")
            else:
                changes.touched.add(key)

    def _check_slot_unchanged(self, confirmed: int, failure: Exception | None) -> None:
        self.slot.refresh()
        if self.slot.confirmed != confirmed:
            raise LockTimeoutError(f"PostgreSQL: the slot {self.slot.name} was advanced or lost during this read.")
        if isinstance(failure, StuckSlotError) and self.settings.owner:
            log.warning("%s The slot %s cannot get past that, so it will be recreated.", failure, self.slot.name)
            self.slot.drop()
        if failure:
            raise failure

    def _lock_for_reading(self, name: TableName) -> None:
        """Lock the table, and fail if it was truncated, rewritten or altered since it was described.

        After TRUNCATE or a rewrite, a table looks empty to an earlier snapshot. A new column would not be read,
        although the log position has moved past its updates.
        """
        self._queue_lock(name)
        before = self._found.get(name)
        pinned = queue_tables(self.sql, [name]).get()[name]
        if before and not pinned.is_still(before):
            raise LockTimeoutError(f"PostgreSQL: {name} was truncated, rewritten or altered as this read began.")

    def keys_as_relation(self, columns: Sequence[Column], keys: list[Key]) -> list[Expr]:
        names = [f"_incload_key{number}" for number in range(len(columns))]
        casts = [f"{name}::{column.type.native} AS {name}" for name, column in zip(names, columns, strict=True)]
        arrays = [bind(json.dumps(values, ensure_ascii=False)) for values in as_columns(keys)]
        lists = separated(", ", [Sql("json_array_elements_text(", array, ")") for array in arrays])
        query = Sql(f"SELECT {', '.join(casts)} FROM ROWS FROM (", lists, f") texts({', '.join(names)})")
        return list(statements.subquery(query, "_incload_keys", names).c)

    def lag(self, position: LogPosition) -> Lag:
        if gap := self.slot.range.gap(lsn_of(position.at)):
            return Lag(0, 0, gap)
        end = lsn_of(self.sql.scalar("SELECT pg_current_wal_insert_lsn()::text"))
        return Lag.of(position, end - lsn_of(position.at), self.sql.now())

    def held_bytes(self, of_any_target: bool = False) -> int | None:
        """An open transaction keeps ``restart_lsn`` back, however far the slot has been read."""
        names = self.slot_names() if of_any_target else [self._slot_name]
        held = [size for name in names for (size,) in self.sql.ask(_HELD_BYTES, name) if size is not None]
        return max(held, default=None)

    def holds_too_much(self, position: LogPosition | None) -> bool:
        start = lsn_of(position.at) if position else self.slot.confirmed
        if start is None or self.slot.range.gap(start):
            return False
        [(end, limit)] = self.sql.ask(_WAL_LIMIT)
        return limit is not None and limit >= 0 and lsn_of(end) - start > limit / 2

    def acknowledge(self, positions: Sequence[LogPosition]) -> None:
        starts = [lsn_of(position.at) for position in positions]
        if reachable := [start for start in starts if start >= (self.slot.confirmed or 0)]:
            self.slot.advance(min(reachable))

    def drop(self) -> list[str]:
        assert self.settings.owner
        publication = self._own_publication()
        dropped = []
        if self.slot.drop():
            dropped.append(f"the slot {self.slot.name}")
        if publication.drop():
            dropped.append(f"the publication {publication.name}")
        for what in dropped:
            log.info("Dropped %s.", what)
        return dropped


def _is_owned(table: PostgresTable) -> bool:
    return all(part.is_owned for part in table.publishable)


def _has_stuck_commit(decoder: WalDecoder, now: datetime) -> bool:
    """Whether a commit has been in the log for some time, and the snapshot still does not see it."""
    if decoder.unseen_since is None:
        return False
    committed_at = _EPOCH + timedelta(microseconds=decoder.unseen_since)
    return (now - committed_at).total_seconds() > WAIT_SECONDS


def _recorded_last(changes: Changes) -> list[int] | None:
    """The LSN and xid of the last transaction that changed the table before its saved position."""
    return changes.since.facts["last"] if changes.since else None


def _has_diverged(follower: WalFollower, confirmed: int) -> bool:
    """Whether the log's history differs from what the last run read.

    A server restored from a copy of its files keeps the slot and the timeline, so only the history reveals it.
    """
    last = _recorded_last(follower.changes)
    is_still_in_slot = last and last[0] >= confirmed
    expected = last if is_still_in_slot else None
    return follower.last_read != expected
