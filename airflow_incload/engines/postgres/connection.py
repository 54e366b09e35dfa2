"""PostgreSQL's connection: statements, transactions, locks and errors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

import psycopg
from psycopg.rows import tuple_row
from psycopg.sql import SQL, Composed
from sqlalchemy.dialects.postgresql.base import PGDialect

from airflow_incload.core import errors
from airflow_incload.core.schema import TableName
from airflow_incload.core.stored import in_utc
from airflow_incload.core.watermark import digest
from airflow_incload.engines import row_security
from airflow_incload.engines.connection import Statement
from airflow_incload.engines.postgres.errors import explain
from airflow_incload.engines.server import KEEPALIVE, STOP_SECONDS, UNANSWERED_SECONDS, ServerConnection

READER_MARK = 1_768_842_092
"""An advisory lock that our own read-only snapshots share, so that they do not wait for each other."""

TEXT_FORMS = {
    "TimeZone": "UTC",
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "extra_float_digits": "3",
    "bytea_output": "hex",
}
"""The settings that decide how values are written as text."""

# Set for each transaction rather than the session, which a pooler may swap. Keepalives free the locks of a worker
# that has vanished.
_KEEPALIVES = {f"tcp_keepalives_{name}": value for name, value in KEEPALIVE.items()}
_SETTINGS = "".join(
    f"SET LOCAL {name} = '{value}';" for name, value in {**TEXT_FORMS, "jit": "off", **_KEEPALIVES}.items()
)
# By its default costs, the planner would hash the whole table where looking up the batch's keys is faster.
# A pooled session that has used temporary tables already cannot resize their buffers.
_WRITE_SETTINGS = f"""SET LOCAL random_page_cost = 1.1; SET LOCAL tcp_user_timeout = '{UNANSWERED_SECONDS}s';
    DO 'BEGIN SET LOCAL temp_buffers = 8192; EXCEPTION WHEN invalid_parameter_value THEN NULL; END'"""
# Only its owner and administrators see a session's state. Outside a transaction, a pooler hides our own pid.
_HOLDERS = """SELECT CASE WHEN holder = 0 THEN 'a prepared transaction' ELSE 'pid ' || holder || ' (' || concat_ws(', ',
        'user ' || a.usename, nullif(a.application_name, ''), host(a.client_addr),
        a.state || ' for ' || round(extract(epoch FROM now() - a.state_change)) || ' s') || ')' END
    FROM (SELECT DISTINCT unnest(pg_blocking_pids(pid)) FROM pg_stat_activity
        WHERE pid = %s OR application_name = %s AND usename = session_user) holders(holder)
    LEFT JOIN pg_stat_activity a ON a.pid = holder ORDER BY a.xact_start LIMIT 3"""


def set_for_session(settings: Mapping[str, str]) -> Composed:
    """As one statement: the replication connection of an older server, such as 12.3, takes no more at a time."""
    calls = [SQL("set_config({}, {}, false)").format(*each) for each in settings.items()]
    return SQL("SELECT ") + SQL(", ").join(calls)


class PostgresConnection(ServerConnection):
    name = "PostgreSQL"
    driver_error = psycopg.Error
    compiler = PGDialect(paramstyle="format")
    _lock_timeout = ""
    """The statement that last set lock_timeout in the open transaction."""
    refuses_hidden_rows = False
    """Set on a source's connection. ``engines/row_security.py`` explains it."""
    _row_security = ""
    """The statement that last set row_security in the open transaction."""

    def _open(self) -> psycopg.Connection[Any]:
        url = self.endpoint.url
        if self.endpoint.connect:
            connection: psycopg.Connection[Any] = self.endpoint.connect()
        else:
            settings: dict[str, Any] = url.translate_connect_args(username="user", database="dbname")
            connection = psycopg.connect(**{**settings, **url.query})
        connection.autocommit, connection.row_factory, connection.prepare_threshold = True, tuple_row, None
        # COPY takes no parameters, so values must be bound on the client. All other statements do the same.
        connection.cursor_factory = psycopg.ClientCursor
        # Poolers track these two settings, so they can be set for the session.
        name = connection.info.get_parameters().get("application_name") or self.application
        connection.execute(set_for_session({"client_encoding": "UTF8", "application_name": name}))
        return connection

    def _connect(self) -> psycopg.Connection[Any]:
        connection = self._open()
        self.pid, self._named = connection.info.backend_pid, self.application
        self._is_named_by_user = bool(connection.info.get_parameters().get("application_name"))
        [(seconds,)] = connection.execute("SELECT extract(epoch FROM current_setting('lock_timeout')::interval)")
        self._servers_lock_wait = float(seconds) or math.inf
        return connection

    @property
    def version(self) -> int:
        return int(self.driver.info.server_version) // 10_000

    def _fileno(self) -> int:
        return int(self.driver.fileno())

    def _cancel_statement(self) -> None:
        self.driver.cancel_safe(timeout=STOP_SECONDS)

    def _find_holder(self) -> str | None:
        with self._open() as other:
            holders = other.execute(_HOLDERS, [self.pid, None if self.in_transaction else self._named])
            return " and ".join(holder for (holder,) in holders) or None

    def _explain(self, error: psycopg.Error, sql: str) -> errors.IncloadError:
        return explain(error, sql)

    def _timeout(self, scope: str = "LOCAL") -> str:
        return f"SET {scope} lock_timeout = {min(self.lock_wait, self._servers_lock_wait) * 1000:.0f}"

    def _limit_lock_wait(self) -> None:
        if self.in_transaction and self._lock_timeout != (timeout := self._timeout()):
            self.driver.execute(timeout)
            self._lock_timeout = timeout

    def set_row_security(self, sql: str) -> None:
        """Call it before ``sql`` runs in the open transaction."""
        wanted = row_security.setting_for(sql)
        if self.refuses_hidden_rows and self._row_security != wanted:
            self.driver.execute(wanted)
            self._row_security = wanted

    def cursor(self, statement: Statement) -> Any:
        if isinstance(statement, str) and statement in ("COMMIT", "ROLLBACK"):
            return super().cursor(statement)
        sql, parameters = self.compile(statement)
        with self.statement(sql):
            if self.in_transaction:
                self.set_row_security(sql)
                return self.driver.execute(sql, parameters)
            settings = [self._timeout()]
            if self.refuses_hidden_rows:
                settings.append(row_security.setting_for(sql))
            cursor = self.driver.execute("; ".join([*settings, sql]), parameters)  # these make one transaction
        for _ in settings:
            cursor.nextset()
        return cursor

    def execute_alone(self, statement: Statement) -> None:
        """For VACUUM, which cannot run in a transaction."""
        super().cursor(self._timeout("SESSION"))
        try:
            super().cursor(statement)
        finally:
            with suppress(psycopg.Error):
                self.driver.execute("RESET lock_timeout")

    def begin(self, sql: str) -> None:
        self.rollback()
        self._lock_timeout = self._timeout()
        # A shared connection has moved on to another table.
        is_renamed = self.application != self._named and not self._is_named_by_user
        name = f"SET LOCAL application_name = '{self.application}';" * is_renamed
        self._row_security = row_security.setting_for(sql) if self.refuses_hidden_rows else ""
        settings = f"{_SETTINGS} {name} {self._lock_timeout}; {self._row_security}"
        cursor = super().cursor(f"{sql}; {settings}; SELECT pg_backend_pid()")
        self.in_transaction = True
        while cursor.nextset():
            pass
        [(self.pid,)] = cursor

    def _begin_read(self) -> None:
        mark = f"SELECT pg_advisory_xact_lock_shared({READER_MARK}, 1)"
        self.begin(f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {mark}")

    def begin_scratch(self, table: TableName) -> None:
        # A snapshot from before the lock would not show the load that held it.
        self.begin(f"BEGIN ISOLATION LEVEL READ COMMITTED; {_WRITE_SETTINGS}")

    def lock(self, name: str) -> None:
        self.execute(f"SELECT pg_advisory_xact_lock({int(digest('incload', name, length=15), 16)})")

    def ask(self, sql: str, *values: Any) -> list[Any]:
        """Run a query on the system catalogs. It needs no lock timeout."""
        with self.errors("SELECT"):
            return self.driver.execute(sql, values).fetchall()  # type: ignore[no-any-return]

    def text(self, statement: Statement) -> str:
        return str(self.driver.cursor().mogrify(*self.compile(statement)))

    @cached_property
    def fingerprint(self) -> str:
        # Hosted services may withhold the cluster's identifier. Physical replicas share it.
        cluster = self.scalar("SELECT has_function_privilege('pg_control_system()', 'EXECUTE')")
        system = "(SELECT system_identifier FROM pg_control_system())" if cluster else "''"
        return str(self.scalar(f"SELECT {system} || '/' || oid FROM pg_database WHERE datname = current_database()"))

    def instance_id(self) -> str:
        return f"{self.database_id()}/{self.scalar('SELECT extract(epoch FROM pg_postmaster_start_time())')}"

    def _clock(self) -> datetime:
        return in_utc(datetime.fromisoformat(self.scalar("SELECT to_json(clock_timestamp())")))
