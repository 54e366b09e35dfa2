"""A replication connection. It streams, so the server stores no result and ``temp_file_limit`` does not apply."""

from __future__ import annotations

import select
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.pq import ExecStatus
from psycopg.sql import SQL

from airflow_incload.core.errors import ConfigError, LockTimeoutError, TransientError
from airflow_incload.core.services import Endpoint
from airflow_incload.engines.changelog import WAIT_SECONDS
from airflow_incload.engines.database import Database
from airflow_incload.engines.postgres.connection import TEXT_FORMS, PostgresConnection, set_for_session
from airflow_incload.engines.postgres.log.slot import lsn_of
from airflow_incload.engines.statements import literal, quote

HEADER = 25
"""The bytes before each of ``pgoutput``'s messages."""
# Keys come as text, and are read back in these same forms. Before version 14 the server locks indexes as it decodes,
# where it could queue behind a REINDEX that waits for our snapshot.
_SETTINGS = TEXT_FORMS | {"synchronous_commit": "local", "statement_timeout": "0", "lock_timeout": f"{WAIT_SECONDS}s"}
_POSITIONS = "pg_current_wal_insert_lsn()::text, pg_current_wal_flush_lsn()::text"
_FLUSH = "SELECT pg_logical_emit_message(true, 'incload', '')"
_KEEPALIVE = struct.Struct(">xq8x?")
_ANSWER = b"r" + bytes(32)
"""A status update that confirms no position. One more byte says whether the server should reply."""


class StuckSlotError(LockTimeoutError):
    """The slot has changes that the server can never send, such as those from before its publication was made."""


class ReplicationStream:
    def __init__(self, sql: PostgresConnection) -> None:
        self.sql = sql
        [row] = sql.driver.execute(set_for_session(_SETTINGS) + SQL(f", {_POSITIONS}"))
        self._inserted, self._flushed = map(lsn_of, row[-2:])
        self._has_started = False
        [(_, self.timeline, *_)] = sql.driver.execute("IDENTIFY_SYSTEM")

    def end(self) -> int:
        """An LSN that follows every commit made before this connection opened.

        With synchronous_commit off, a commit is visible before its WAL can be read. Writing a logical message flushes
        that WAL.
        """
        if self._flushed < self._inserted:
            with self.sql.errors("SELECT"):  # an older server takes one statement at a time here, so no settings
                self.sql.driver.execute(_FLUSH)
        return self._inserted

    def messages(self, slot: str, publication: str, end: int) -> Iterator[bytes]:
        """The messages up to ``end``, from the slot's confirmed position or from where the last call left off."""
        options = f"proto_version '1', publication_names {literal(quote(publication))}"
        with self.sql.errors("START_REPLICATION"):
            try:
                yield from self._messages(f"START_REPLICATION SLOT {slot} LOGICAL 0/0 ({options})", end)
            except psycopg.errors.ObjectInUse as error:
                raise LockTimeoutError(f"PostgreSQL: {error.diag.message_primary}.") from None
            except psycopg.errors.UndefinedObject as error:
                raise StuckSlotError(f"PostgreSQL: {error.diag.message_primary}.") from None
            except psycopg.DataError:
                raise StuckSlotError("PostgreSQL: the log has text that is not valid in its encoding.") from None

    def _messages(self, command: str, end: int) -> Iterator[bytes]:
        raw = self.sql.driver.pgconn
        poller = select.poll()
        if not self._has_started:
            result = raw.exec_(command.encode())
            if result.status != ExecStatus.COPY_BOTH:
                raise psycopg.errors.error_from_result(result)
            self._has_started = True
        poller.register(raw.socket, select.POLLIN)
        next_message = raw.get_copy_data
        while True:
            length, view = next_message(1)
            if length > 0:
                message = bytes(view)
                if message[0] != 107:  # k, a keepalive
                    yield message
                    continue
                passed, wants_answer = _KEEPALIVE.unpack(message)
                if passed >= end:
                    return
                if wants_answer:
                    self._answer(ask=False)
            elif length == 0:
                self.sql.run.check()
                if not poller.poll(20):  # the server may be going through other tables' changes, far past the end
                    self._answer(ask=True)
                raw.consume_input()
            else:
                ending = raw.get_result()
                if ending and ending.status == ExecStatus.FATAL_ERROR:
                    raise psycopg.errors.error_from_result(ending)
                raise TransientError("PostgreSQL: the server ended the log's stream, as it does when it shuts down.")

    def _answer(self, ask: bool) -> None:
        self.sql.driver.pgconn.put_copy_data(_ANSWER + bytes([ask]))
        self.sql.driver.pgconn.flush()


def present_end(db: Database) -> int:
    """Like ``ReplicationStream.end``, on a connection of its own. A stream that has started takes no statement."""
    with db.open(db.sql.endpoint, db.run, writable=False) as other:
        [(inserted, flushed)] = other.sql.rows(f"SELECT {_POSITIONS}")
        if lsn_of(flushed) < lsn_of(inserted):
            other.sql.queue("SET LOCAL synchronous_commit = local")
            other.sql.execute(_FLUSH)
    return lsn_of(inserted)


@contextmanager
def streaming(db: Database) -> Iterator[ReplicationStream]:
    """Open a replication connection with the same settings as the database's own connection."""
    info = db.sql.driver.info
    settings: dict[str, Any] = {**info.get_parameters(), "password": info.password or None, "replication": "database"}
    endpoint = Endpoint(db.sql.endpoint.url, lambda: psycopg.connect(**settings))
    with _explained(), db.open(endpoint, db.run, writable=False) as other:
        assert isinstance(other.sql, PostgresConnection)
        with other.sql.errors("SELECT"):
            stream = ReplicationStream(other.sql)
        yield stream


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (ConfigError, TransientError) as error:
        if "unsupported startup parameter" in str(error):
            raise ConfigError(
                "LOG_BASED needs a replication connection. Connect directly, not through the pooler."
            ) from None
        raise
