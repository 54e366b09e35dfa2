"""PostgreSQL's connection: statements, transactions, locks and errors."""

from __future__ import annotations

from datetime import datetime
from typing import Any

import psycopg
from psycopg.rows import tuple_row
from sqlalchemy.dialects.postgresql.base import PGDialect

from airflow_incload.core import errors
from airflow_incload.core.schema import TableName
from airflow_incload.core.stored import in_utc
from airflow_incload.core.watermark import digest
from airflow_incload.engines.connection import GIVE_WAY_SECONDS, SCRATCH_PREFIX, Connection, Statement

READER_MARK = 1_768_842_092
"""An advisory lock that our own read-only snapshots share, so that they do not wait for each other."""

# Set for each transaction rather than the session, which a pooler may swap.
_SETTINGS = """SELECT set_config('TimeZone', 'UTC', true), set_config('DateStyle', 'ISO', true),
    set_config('IntervalStyle', 'postgres', true), set_config('extra_float_digits', '3', true),
    set_config('bytea_output', 'hex', true), set_config('jit', 'off', true)"""
# By its default costs, the planner would hash the whole table where looking up the batch's keys is faster.
# A pooled session that has used temporary tables already cannot resize their buffers.
_WRITE_SETTINGS = """SET LOCAL random_page_cost = 1.1;
    DO 'BEGIN SET LOCAL temp_buffers = 8192; EXCEPTION WHEN invalid_parameter_value THEN NULL; END'"""
_NEEDS = {
    "CREATE TEMPORARY": "the TEMPORARY privilege on the database",
    "CREATE": "the CREATE privilege on the schema",
    "ALTER": "to own it, to change its columns",
    f'INSERT INTO "{SCRATCH_PREFIX}': "the SELECT privilege",
    "INSERT": "the INSERT privilege",
    'COPY "': "the INSERT privilege",
    "UPDATE": "the UPDATE privilege",
    "DELETE": "the DELETE privilege",
    "": "the SELECT privilege, and USAGE on the schema",
}
_TRANSIENT_CLASSES = ("08", "25", "40", "53", "55", "57", "58", "XX")


class PostgresConnection(Connection):
    name = "PostgreSQL"
    driver_error = psycopg.Error
    compiler = PGDialect(paramstyle="format")

    def _connect(self) -> psycopg.Connection[Any]:
        url = self.endpoint.url
        if self.endpoint.connect:
            connection: psycopg.Connection[Any] = self.endpoint.connect()
        else:
            settings: dict[str, Any] = url.translate_connect_args(username="user", database="dbname")
            connection = psycopg.connect(**{**settings, **url.query})
        connection.autocommit, connection.row_factory, connection.prepare_threshold = True, tuple_row, None
        # COPY takes no parameters, so psycopg binds values on the client. All statements go that one way.
        connection.cursor_factory = psycopg.ClientCursor
        connection.execute("SET client_encoding = 'UTF8'")
        return connection

    def cancel(self) -> None:
        self.driver.cancel_safe(timeout=5)

    def _explain(self, error: psycopg.Error, sql: str) -> errors.IncloadError:
        state, diag = error.sqlstate, error.diag
        parts = [diag.message_primary or str(error).strip(), diag.message_detail, diag.context]
        message = "; ".join(part[:300] for part in parts if part)
        if state == "42501":
            needs = next(need for start, need in _NEEDS.items() if sql.startswith(start))
            return errors.PrivilegeError(f"{message}. The role needs {needs}.")
        if state is None:
            refused = ("authentication failed", "does not exist", "pg_hba.conf", "invalid connection option")
            lost = isinstance(error, psycopg.OperationalError) and not any(map(message.__contains__, refused))
            return errors.TransientError(message) if lost else errors.ConfigError(message)
        if state.startswith(_TRANSIENT_CLASSES):
            return errors.TransientError(message)
        return errors.DataError(message) if state.startswith(("22", "23")) else errors.PermanentError(message)

    def begin(self, sql: str) -> None:
        super().begin(f"{sql}; {_SETTINGS}")

    def begin_read(self) -> None:
        mark = f"SELECT pg_advisory_xact_lock_shared({READER_MARK}, 1)"
        self.begin(f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {mark}")

    def begin_scratch(self, table: TableName) -> None:
        # A snapshot from before the lock would not show the load that held it.
        self.begin(f"BEGIN ISOLATION LEVEL READ COMMITTED; {_WRITE_SETTINGS}")

    def lock(self, name: str) -> None:
        self.execute(f"SELECT pg_advisory_xact_lock({int(digest('incload', name, length=15), 16)})")

    def give_way(self) -> None:
        self.execute(f"SET LOCAL lock_timeout = '{GIVE_WAY_SECONDS}s'")

    def text(self, statement: Statement) -> str:
        return str(self.driver.cursor().mogrify(*self.compile(statement)))

    def fingerprint(self) -> str:
        # Hosted services may withhold the cluster's identifier. Physical replicas share it.
        cluster = self.scalar("SELECT has_function_privilege('pg_control_system()', 'EXECUTE')")
        system = "(SELECT system_identifier FROM pg_control_system())" if cluster else "''"
        return str(self.scalar(f"SELECT {system} || '/' || oid FROM pg_database WHERE datname = current_database()"))

    def now(self) -> datetime:
        return in_utc(datetime.fromisoformat(self.scalar("SELECT to_json(clock_timestamp())")))
