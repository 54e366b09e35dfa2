"""MySQL's connection: statements, transactions, locks and errors."""

from __future__ import annotations

import math
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import datetime
from functools import cached_property
from typing import Any

import pymysql
import sqlalchemy as sa
from pymysql.constants import CLIENT, FIELD_TYPE
from pymysql.constants.SERVER_STATUS import SERVER_STATUS_NO_BACKSLASH_ESCAPES
from pymysql.converters import encoders
from sqlalchemy.dialects.mysql.base import MySQLDialect

from airflow_incload.core.errors import IncloadError, LockTimeoutError
from airflow_incload.core.facts import ServerMark
from airflow_incload.core.run import Run
from airflow_incload.core.schema import TableName
from airflow_incload.core.services import Endpoint
from airflow_incload.core.stored import in_utc
from airflow_incload.core.stream import digest
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.connection import Statement
from airflow_incload.engines.mysql import scripts, settings
from airflow_incload.engines.mysql.driver import Driver
from airflow_incload.engines.mysql.errors import explain
from airflow_incload.engines.reads import PendingReads
from airflow_incload.engines.server import ServerConnection
from airflow_incload.engines.sql_syntax import MYSQL, MYSQL_WITHOUT_ESCAPES, Syntax
from airflow_incload.engines.statements import Query

IDLE_SECONDS = 300
"""The server ends a session that is silent for this long, and so frees the locks of a worker that has vanished."""
_GREETING_SECONDS = 60
# Only integers are decoded by the driver. It would turn a zero date into None and 25:30 into a timedelta.
_INTEGER_FIELDS = (FIELD_TYPE.TINY, FIELD_TYPE.SHORT, FIELD_TYPE.INT24, FIELD_TYPE.LONG, FIELD_TYPE.LONGLONG)
_IDENTITY = """SHOW VARIABLES
    WHERE Variable_name IN ('server_uuid', 'server_uid', 'server_id', 'gtid_current_pos', 'hostname', 'port')"""
# Without the PROCESS privilege, a user sees only its own sessions.
_SESSION = "SELECT state, user, host, command, time FROM information_schema.processlist WHERE id = %s"
_ROW_LOCK_WAIT = """SELECT 1 FROM information_schema.innodb_trx
    WHERE trx_state = 'LOCK WAIT' AND trx_mysql_thread_id = %s"""
_OLDEST_TRANSACTIONS = """SELECT trx_mysql_thread_id FROM information_schema.innodb_trx
    WHERE trx_mysql_thread_id NOT IN (%s, connection_id()) ORDER BY trx_started LIMIT 3"""


class MySQLConnection(ServerConnection):
    name = "MySQL"
    driver_error = pymysql.Error
    compiler = MySQLDialect(paramstyle="format")
    clock_query = "SELECT utc_timestamp(6)"
    _is_writing = False

    def __init__(self, endpoint: Endpoint, run: Run, writable: bool) -> None:
        self._lock_wait = 0
        self._lock_name = ""
        self._calls = 0
        self._last_call = time.monotonic()
        self._pinging = threading.Lock()
        self._reads = PendingReads(self._read_each)
        super().__init__(endpoint, run, writable)

    def _open(self) -> pymysql.Connection[Any]:
        conversions: dict[Any, Any] = {**encoders, **dict.fromkeys(_INTEGER_FIELDS, int)}
        tunnel = self.endpoint.tunnel
        return Driver(
            local_port=tunnel.local_port(self.endpoint.url) if tunnel else None,
            **{"read_timeout": _GREETING_SECONDS, **settings.arguments(self.endpoint.url)},
            charset="utf8mb4",
            autocommit=True,
            conv=conversions,
            client_flag=CLIENT.FOUND_ROWS,
            program_name=self.application,
        )

    def _connect(self) -> pymysql.Connection[Any]:
        connection = self._open()
        if "read_timeout" not in self.endpoint.url.query:  # a statement may take hours
            connection._read_timeout = None  # type: ignore[attr-defined]
        self.is_mariadb = "MariaDB" in connection.get_server_info()
        # The default collations treat "abc", "ABC" and "abc " as the same key.
        self.collation = "utf8mb4_nopad_bin" if self.is_mariadb else "utf8mb4_0900_bin"
        connection.cursor().execute(f"SET {', '.join(self._session_settings())}")
        return connection

    def _session_settings(self) -> list[str]:
        # The long net_write_timeout keeps the server from dropping a read while a slow target catches up.
        session = ["time_zone = '+00:00'", "net_write_timeout = 3600", "max_sort_length = 4096"]
        session.append(f"wait_timeout = {IDLE_SECONDS}")
        if self.is_mariadb:
            # Under a loose collation, the cache would give "Ann" the answer that a subquery had for "ann".
            session.append("optimizer_switch = 'subquery_cache=off'")
        if self.is_mariadb and not self.writable:
            # A snapshot must outlast the target's work on its rows. wait_timeout ends one that is abandoned.
            session += ["idle_transaction_timeout = 0", "idle_readonly_transaction_timeout = 0"]
        if self.writable:
            session.append("sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES'")
        return session

    @property
    def syntax(self) -> Syntax:
        if self.driver.server_status & SERVER_STATUS_NO_BACKSLASH_ESCAPES:
            return MYSQL_WITHOUT_ESCAPES
        return MYSQL

    def close(self) -> None:
        # An unfinished streaming result would otherwise be read to its end.
        if result := self.driver._result:
            result.unbuffered_active = False
        with self._pinging, suppress(pymysql.Error):
            super().close()

    def compile(self, statement: Statement) -> tuple[str, Any]:
        """Prefix a comment with our name, since the process list shows comments but no program name."""
        sql, parameters = super().compile(statement)
        return f"/* {self.application} */ {sql}", parameters

    def _read_alone(self, query: Statement) -> Answer[list[Any]]:
        with self.errors("SELECT"):
            return self._reads.add(self.driver.cursor().mogrify(*self.compile(query)))

    def _read_each(self, queries: Sequence[str]) -> Iterator[list[Any]]:
        for query in queries:
            self.log(query)
        with self.statement("SELECT"):
            yield from scripts.results_of(self.driver, queries)

    def _fileno(self) -> int:
        return int(self.driver._sock.fileno())

    def _cancel_statement(self) -> None:
        with closing(self._open()) as other:
            other.cursor().execute(f"KILL QUERY {self.driver.thread_id():d}")

    @contextmanager
    def errors(self, sql: str) -> Iterator[None]:
        with self._pinging:
            self._calls += 1
        try:
            with super().errors(sql):
                yield
        finally:
            self._calls -= 1
            self._last_call = time.monotonic()

    def _while_idle(self) -> None:
        """Ping the server while idle, so that it does not end the session after ``IDLE_SECONDS``."""
        with self._pinging:
            is_streaming = self.driver._result and self.driver._result.unbuffered_active
            if self._calls or is_streaming:
                return
            if time.monotonic() - self._last_call > IDLE_SECONDS / 10:
                self._last_call = time.monotonic()
                self.driver.cursor().execute("DO 0")

    def _find_holder(self) -> str | None:
        with closing(self._open()) as other, other.cursor() as cursor:

            def ask(sql: str, value: Any) -> list[Any]:
                cursor.execute(sql, [value])
                return list(cursor.fetchall())

            def described(id_: int) -> str:
                text = f"connection {id_}"
                for _, user, host, command, seconds in ask(_SESSION, id_):
                    text += f" (user {user}, {host}, {command.lower()} for {seconds} s)"
                return text

            ours = self.driver.thread_id()
            state = ask(_SESSION, ours)[0][0] or ""
            if state == "User lock":
                [(holder,)] = ask("SELECT is_used_lock(%s)", self._lock_name)
                return f"another load, in {described(holder)}"
            suspects = []
            is_blocked = "lock" in state.lower()
            with suppress(pymysql.Error):
                is_blocked |= bool(ask(_ROW_LOCK_WAIT, ours))
                suspects = [described(id_) for (id_,) in ask(_OLDEST_TRANSACTIONS, ours)]
            whose = f"one of {', '.join(suspects)}" if suspects else "another session, which SHOW PROCESSLIST lists"
            return f"a lock of {whose}" if is_blocked else None

    def _limit_lock_wait(self) -> None:
        seconds = math.ceil(self.lock_wait)
        if seconds != self._lock_wait:
            names = ("lock_wait_timeout", "innodb_lock_wait_timeout")
            limits = (f"{name} = CAST(LEAST(@@global.{name}, {seconds}) AS UNSIGNED)" for name in names)
            self.driver.cursor().execute(f"SET {', '.join(limits)}")
            self._lock_wait = seconds

    def _explain(self, error: pymysql.Error, sql: str) -> IncloadError:
        return explain(error, sql)

    def _adapt(self, value: Any) -> Any:
        return in_utc(value).replace(tzinfo=None) if isinstance(value, datetime) else value

    def _begin_read(self) -> None:
        self.rollback()
        self.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        self.begin("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")

    def turn_to(self, table: TableName) -> None:
        """With its binlog on, MariaDB keeps a table's lock past a rollback to a savepoint."""
        if not self.is_mariadb:
            super().turn_to(table)

    def begin_scratch(self, table: TableName) -> None:
        """DDL commits in MySQL, so a load runs all its DDL before its first write.

        The load's lock survives those commits.
        """
        self.rollback()
        self.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        self.begin("SET autocommit = 0")
        self._is_writing = True

    def lock(self, name: str) -> None:
        self._lock_name = f"incload_{digest(name)}"
        if not self.scalar(sa.select(sa.func.get_lock(self._lock_name, math.ceil(self.lock_wait)))):
            self.run.check()
            raise LockTimeoutError(
                f"MySQL: gave up waiting for {self.holder or 'another load'}, which has locked {name}."
            )

    def _end(self, sql: str) -> None:
        super()._end(sql)
        if self._is_writing:
            self._is_writing = False
            self.execute("SET autocommit = 1")
            self.execute("DO RELEASE_ALL_LOCKS()")

    @cached_property
    def _identity(self) -> dict[str, str]:
        return dict(self.rows(_IDENTITY))

    @cached_property
    def database(self) -> str | None:
        return self.scalar("SELECT database()")  # type: ignore[no-any-return]

    @property
    def _uid(self) -> str:
        """MySQL's ``server_uuid``, or MariaDB's ``server_uid``. An older MariaDB has neither."""
        return self._identity.get("server_uuid") or self._identity.get("server_uid", "")

    @property
    def short_uid(self) -> str:
        """The part of the uid that ledgers hold. MariaDB's is in base 64, and is cut at a slash, so it may be empty."""
        return self._uid.partition("/")[0]

    @cached_property
    def fingerprint(self) -> str:
        return f"{self._uid}/{self.database}"

    def mark(self, is_fresh: bool = False) -> ServerMark:
        """MariaDB counts the transactions of each domain, if it has a binlog or is a replica."""
        if is_fresh:
            self._identity = dict(self.rows(_IDENTITY))
        gtids = re.findall(r"(\d+)-\d+-(\d+)", self._identity.get("gtid_current_pos", ""))
        return ServerMark(self._identity["server_id"], {domain: int(number) for domain, number in gtids})

    def database_id(self) -> str:
        """Identifies the server alone, since a table's full name includes its database."""
        if self.short_uid:
            return digest(self.short_uid)
        address = (self._identity["hostname"], int(self._identity["port"]))
        return digest([address])

    def stream(self, query: Query) -> Any:
        cursor = self.driver.cursor(pymysql.cursors.SSCursor)
        sql, parameters = self.compile(query)
        self.log(sql)
        with self.statement("SELECT"):
            cursor.execute(sql, parameters)
        return cursor
