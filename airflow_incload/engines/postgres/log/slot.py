"""The replication slot that keeps a pipeline's position, and the server settings that it needs."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import sqlalchemy as sa

from airflow_incload.core.errors import ConfigError, IncloadError, LockTimeoutError
from airflow_incload.core.run import log
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.changelog import WAIT_SECONDS
from airflow_incload.engines.postgres.connection import PostgresConnection

_SLOT = """SELECT (confirmed_flush_lsn - '0/0')::int8, active_pid, to_jsonb(s) ->> 'wal_status' = 'lost',
    plugin = 'pgoutput', nullif(database, current_database())::text,
    CASE WHEN NOT pg_is_in_recovery() THEN (pg_current_wal_insert_lsn() - confirmed_flush_lsn)::int8 END
    FROM pg_replication_slots s WHERE slot_name = %s"""
_NO_SLOT = (None, None, False, True, None, None)
_SERVER = """SELECT quote_ident(current_user), pg_is_in_recovery(), current_setting('wal_level'),
    (SELECT rolsuper OR rolreplication FROM pg_roles WHERE rolname = current_user),
    (SELECT pg_has_role(oid, 'USAGE') FROM pg_roles WHERE rolname = 'rds_replication'),
    current_setting('max_wal_senders')::int, current_setting('max_replication_slots')::int,
    (SELECT count(*) FROM pg_replication_slots), current_setting('max_slot_wal_keep_size', true)"""
_NO_TIME_LIMIT = "SET LOCAL statement_timeout = 0"
"""The time to advance a slot grows with its backlog. After a timeout, the next try would take longer still."""
_RACES = ("23505", "42704", "42710", "55006")
_RESTART = "  -- then restart the server"


def lsn_text(lsn: int) -> str:
    return f"{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}"


def lsn_of(text: str) -> int:
    high, low = text.split("/")
    return int(high, 16) << 32 | int(low, 16)


@contextmanager
def retryable_races() -> Iterator[None]:
    """Make the job start over if another run has just created, acquired or dropped the same object."""
    try:
        yield
    except IncloadError as error:
        if getattr(error.__context__, "sqlstate", None) in _RACES:
            raise LockTimeoutError(f"{error}.") from None
        raise


class SlotRange(NamedTuple):
    """How far back a slot goes."""

    slot: str
    confirmed: int | None
    is_lost: bool
    other_database: str | None

    def gap(self, start: int) -> str | None:
        """Why the slot cannot be read from ``start``. The server itself would silently skip to the slot's position."""
        if self.other_database:
            return f"the source is another database now, and the one that was read is named {self.other_database}"
        if self.is_lost:
            return f"the slot {self.slot} is lost, as it fell further behind than max_slot_wal_keep_size allows"
        if self.confirmed is None:
            return f"the slot {self.slot} or its publication is gone, as after a failover or a drop"
        if start < self.confirmed:
            causes = "the slot was remade or advanced by hand, the table was left behind, or the target was restored"
            return f"the slot {self.slot} is ahead of the ledger: {causes}"
        return None


def queue_slot(sql: PostgresConnection, name: str) -> Answer[list[Any]]:
    return sql.queue_ask(_SLOT, name)


class Slot:
    def __init__(self, sql: PostgresConnection, name: str, asked: Answer[list[Any]] | None = None) -> None:
        """``asked`` is the result of ``queue_slot``, if that query was already sent together with others."""
        self.sql = sql
        self.name = name
        self._note(asked or queue_slot(sql, name))

    def refresh(self) -> None:
        self._note(queue_slot(self.sql, self.name))

    def _note(self, asked: Answer[list[Any]]) -> None:
        found = asked.get()
        [(confirmed, reader, is_lost, has_our_plugin, other_database, backlog)] = found or [_NO_SLOT]
        if not has_our_plugin:
            raise ConfigError(f"The slot {self.name} does not use pgoutput. Drop it, or set slot to another name.")
        self.exists = bool(found)
        self.is_lost = bool(is_lost)
        self.reader: int | None = reader
        self.other_database: str | None = other_database
        """Set if the slot is not in the source's database. A slot stays with its database when that is renamed."""
        self.confirmed: int | None = None if self.is_lost or other_database else confirmed
        """The earliest LSN that can be read, or None if the slot is missing, lost or in another database."""
        self.backlog_bytes = 0
        if self.confirmed is not None and backlog:
            self.backlog_bytes = backlog

    @property
    def range(self) -> SlotRange:
        return SlotRange(self.name, self.confirmed, self.is_lost, self.other_database)

    def missing(self, allow_unlimited_wal: bool) -> Iterator[tuple[str, str]]:
        """Each problem in the server's setup, with the statement that fixes it."""
        [(role, is_replica, level, may_replicate, has_rds_role, senders, most, used, limit)] = self.sql.ask(_SERVER)
        if is_replica:
            yield "This server is a replica. Connect to its primary.", ""
        if level != "logical":
            yield f"wal_level is {level}.", f"ALTER SYSTEM SET wal_level = logical;{_RESTART}"
        if not (may_replicate or has_rds_role):
            grant = f"ALTER ROLE {role} REPLICATION;" if has_rds_role is None else f"GRANT rds_replication TO {role};"
            yield f"The role {role} may not read the log.", grant
        if not senders:
            yield "max_wal_senders is 0.", f"ALTER SYSTEM SET max_wal_senders = 10;{_RESTART}"
        if not self.exists and used >= most:
            more = f"ALTER SYSTEM SET max_replication_slots = {most + 10};{_RESTART}"
            yield f"All {most} of max_replication_slots are in use.", more
        if self.confirmed is None and limit in (None, "-1") and not allow_unlimited_wal:
            if limit:
                problem = "max_slot_wal_keep_size sets no limit"
                fix = "ALTER SYSTEM SET max_slot_wal_keep_size = '10GB'; SELECT pg_reload_conf();"
            else:
                problem = "Version 12 has no max_slot_wal_keep_size"
                fix = ""
            yield (
                f"{problem}, so the slot of a paused DAG would fill the server's disk. "
                "To accept that risk, set allow_unlimited_wal on the source.",
                fix,
            )

    def make(self) -> None:
        """Create the slot. The server first waits for every open transaction that has written anything."""
        self.sql.run.doing(f"making the slot {self.name}")
        if self.is_lost or self.other_database:
            self.drop()
        with retryable_races():
            self.sql.queue(_NO_TIME_LIMIT)
            self.sql.execute(sa.select(sa.func.pg_create_logical_replication_slot(self.name, "pgoutput")))
        self.refresh()
        log.info("Made the slot %s. It keeps the source's WAL until it is read or dropped.", self.name)

    def wait_for_turn(self) -> None:
        """A slot has one reader at a time, and the server takes a moment to notice that ours has left."""
        self.refresh()
        self._wait_while_read()

    def _wait_while_read(self) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        while self.reader:
            if time.monotonic() > deadline:
                raise LockTimeoutError(f"PostgreSQL: the slot {self.name} is being read by pid {self.reader}.")
            self.sql.run.sleep(0.01)
            self.refresh()

    def advance(self, lsn: int) -> None:
        self._wait_while_read()
        if self.confirmed is None or self.confirmed > lsn:
            return
        # The first call confirms the position. The server frees the WAL only when a second call passes over it again.
        advance = sa.select(sa.func.pg_replication_slot_advance(self.name, lsn_text(lsn)))
        self.sql.queue(_NO_TIME_LIMIT)
        self.sql.queue(advance)
        self.sql.execute(advance)

    def drop(self) -> bool:
        self.wait_for_turn()
        if not self.exists:
            return False
        with retryable_races():
            self.sql.execute(sa.select(sa.func.pg_drop_replication_slot(self.name)))
        if self.other_database:
            log.warning(
                "Dropped the slot %s of the database %s, which is no longer the source. If you keep that database, "
                "run this in it: DROP PUBLICATION IF EXISTS %s;",
                self.name,
                self.other_database,
                self.name,
            )
        self.refresh()
        return True
