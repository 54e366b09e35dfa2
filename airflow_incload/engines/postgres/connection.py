"""PostgreSQL's connection: statements, transactions, locks and errors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import psycopg
from psycopg.pq import ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult
from psycopg.rows import tuple_row
from psycopg.sql import SQL, Composed
from sqlalchemy.dialects.postgresql.base import PGDialect

from airflow_incload.core import errors
from airflow_incload.core.facts import ServerMark
from airflow_incload.core.run import Run
from airflow_incload.core.schema import TableName
from airflow_incload.core.services import Endpoint
from airflow_incload.core.stream import digest
from airflow_incload.engines import row_security
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.connection import RELEASE_LOCKS, Statement
from airflow_incload.engines.postgres.errors import explain
from airflow_incload.engines.postgres.exchange import Command, count_of, exchange, rows_of, texts_of
from airflow_incload.engines.reads import PendingReads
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
_SETTINGS = [f"SET LOCAL {name} = '{value}'" for name, value in {**TEXT_FORMS, "jit": "off", **_KEEPALIVES}.items()]
_BEGIN_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
_MARK_AS_READER = f"SELECT pg_advisory_xact_lock_shared({READER_MARK}, 1)"
# As in pg_dump. A snapshot must outlast the target's work on its rows, and the keepalives end one that is abandoned.
_NO_IDLE_TIMEOUT = "SET LOCAL idle_in_transaction_session_timeout = 0"
_WRITE_SETTINGS = [
    # By its default costs, the planner would hash the whole table where looking up the batch's keys is faster.
    "SET LOCAL random_page_cost = 1.1",
    f"SET LOCAL tcp_user_timeout = '{UNANSWERED_SECONDS}s'",
    # A join that spills to disk updates the table's pages out of order, and reads each of them many times.
    "SELECT set_config('work_mem', '64MB', true) WHERE pg_size_bytes(current_setting('work_mem')) < 2 ^ 26",
    # A pooled session that has used temporary tables already cannot resize their buffers.
    "DO 'BEGIN SET LOCAL temp_buffers = 8192; EXCEPTION WHEN invalid_parameter_value THEN NULL; END'",
]
# Hosted services may withhold the cluster's identifier, and a query that so much as names its function then fails.
_SESSION = """pg_backend_pid(), extract(epoch FROM current_setting('lock_timeout')::interval),
    (SELECT oid FROM pg_database WHERE datname = current_database()), extract(epoch FROM pg_postmaster_start_time()),
    has_function_privilege('pg_control_system()', 'EXECUTE'), pg_is_in_recovery(),
    to_regprocedure('aurora_version()') IS NULL AND (SELECT bool_and(has_function_privilege(name, 'EXECUTE'))
        FROM unnest(CASE WHEN pg_is_in_recovery() THEN ARRAY['pg_control_checkpoint()', 'pg_control_recovery()']
            ELSE ARRAY['pg_current_wal_lsn()', 'pg_walfile_name(pg_lsn)'] END) name)"""
_MARK_OF_A_PRIMARY = """SELECT ('x' || left(pg_walfile_name(lsn), 8))::bit(32)::int8, (lsn - '0/0')::int8
    FROM pg_current_wal_lsn() lsn"""
# A replica may lag without having lost anything, so its position is left out.
_MARK_OF_A_REPLICA = """SELECT greatest(timeline_id, min_recovery_end_timeline), NULL
    FROM pg_control_checkpoint(), pg_control_recovery()"""
_CLUSTER = "SELECT system_identifier FROM pg_control_system()"
# Only its owner and administrators see a session's state.
_HOLDERS = """SELECT CASE WHEN holder = 0 THEN 'a prepared transaction' ELSE 'pid ' || holder || ' (' || concat_ws(', ',
        'user ' || a.usename, nullif(a.application_name, ''), host(a.client_addr),
        a.state || ' for ' || round(extract(epoch FROM now() - a.state_change)) || ' s') || ')' END
    FROM (SELECT DISTINCT unnest(pg_blocking_pids(pid)) FROM pg_stat_activity
        WHERE pid = %s OR application_name = %s AND usename = session_user) holders(holder)
    LEFT JOIN pg_stat_activity a ON a.pid = holder ORDER BY a.xact_start LIMIT 3"""


def set_for_session(settings: Mapping[str, str]) -> Composed:
    """Apply all the settings in one statement. The replication connection of an older server takes only one."""
    calls = [SQL("set_config({}, {}, false)").format(name, value) for name, value in settings.items()]
    return SQL("SELECT ") + SQL(", ").join(calls)


class PostgresConnection(ServerConnection):
    name = "PostgreSQL"
    driver_error = psycopg.Error
    compiler = PGDialect(paramstyle="format")
    clock_query = "SELECT to_json(clock_timestamp())"
    _lock_timeout = ""
    """The statement that last set lock_timeout in the open transaction."""
    refuses_hidden_rows = False
    """Set on a source's connection. ``engines/row_security.py`` explains it."""
    _row_security = ""
    """The statement that last set row_security in the open transaction."""

    def __init__(self, endpoint: Endpoint, run: Run, writable: bool) -> None:
        self._opening: list[Command] = []
        """BEGIN and its settings, which wait here to be sent with the transaction's first statement."""
        self._queued: list[Command] = []
        self._reads = PendingReads(self._read_each)
        super().__init__(endpoint, run, writable)
        self._cluster: int | None = None
        if self._shows_cluster:  # the query is sent with the first statement
            self._enqueue(_CLUSTER, [], self._note_cluster)
        self._mark: ServerMark | None = None
        if not writable:
            self._queue_mark()

    def _queue_mark(self) -> None:
        if self._shows_timeline:
            self._enqueue(_MARK_OF_A_REPLICA if self._is_replica else _MARK_OF_A_PRIMARY, [], self._note_mark)

    def _note_mark(self, result: PGresult) -> None:
        [(timeline, position)] = rows_of(self.driver, result)
        self._mark = ServerMark(str(timeline), {} if position is None else {"wal": position})

    def mark(self, is_fresh: bool = False) -> ServerMark | None:
        if self._shows_timeline and (is_fresh or self._mark is None):
            self._queue_mark()
            self.flush()
        return self._mark

    def _note_cluster(self, result: PGresult) -> None:
        [(self._cluster,)] = rows_of(self.driver, result)

    def _open(self) -> psycopg.Connection[Any]:
        url = self.endpoint.url
        if self.endpoint.connect:
            connection: psycopg.Connection[Any] = self.endpoint.connect(**self.endpoint.detour)
        else:
            settings: dict[str, Any] = url.translate_connect_args(username="user", database="dbname")
            connection = psycopg.connect(**{**settings, **url.query, **self.endpoint.detour})
        connection.autocommit = True
        connection.row_factory = tuple_row
        connection.prepare_threshold = None
        # COPY takes no parameters, so values must be bound on the client. All other statements do the same.
        connection.cursor_factory = psycopg.ClientCursor
        return connection

    def _session_settings(self, connection: psycopg.Connection[Any]) -> Composed:
        """Poolers track these two settings, so they can be set for the session."""
        name = connection.info.get_parameters().get("application_name") or self.application
        return set_for_session({"client_encoding": "UTF8", "application_name": name})

    def _connect(self) -> psycopg.Connection[Any]:
        connection = self._open()
        self._is_named_by_user = bool(connection.info.get_parameters().get("application_name"))
        self._named = self.application
        [row] = connection.execute(self._session_settings(connection) + SQL(f", {_SESSION}"))
        pid, lock_timeout, self._database_oid, self.started_at, self._shows_cluster = row[2:-2]
        self._is_replica, self._shows_timeline = row[-2:]
        self._servers_lock_wait = float(lock_timeout) or math.inf
        self._is_pooled = pid != connection.info.backend_pid
        self.pid: int | None = None if self._is_pooled else pid
        """The server's process. Behind a pooler it is known only in a transaction, after its first exchange."""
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
            other.execute(self._session_settings(other))
            name = self.application if self.in_transaction else self._named
            holders = other.execute(_HOLDERS, [self.pid, None if self.pid else name])
            return " and ".join(holder for (holder,) in holders) or None

    def _explain(self, error: psycopg.Error, sql: str) -> errors.IncloadError:
        return explain(error, sql)

    def _timeout(self, scope: str = "LOCAL") -> str:
        return f"SET {scope} lock_timeout = {min(self.lock_wait, self._servers_lock_wait) * 1000:.0f}"

    def queue(self, statement: Statement) -> Answer[int]:
        answer = Answer[int](self.flush)
        self._enqueue(*self.compile(statement), lambda result: answer.give(count_of(result)))
        return answer

    def queue_rows(self, statement: Statement) -> Answer[list[Any]]:
        return self._queue_rows(*self.compile(statement))

    def queue_ask(self, sql: str, *values: Any) -> Answer[list[Any]]:
        """Like ``ask``, but queued."""
        return self._queue_rows(sql, values)

    def queue_texts(self, statement: Statement) -> Answer[list[list[str | None]]]:
        """Like ``queue_rows``, with each value as the server's own text."""
        answer = Answer[list[list[str | None]]](self.flush)
        self._enqueue(*self.compile(statement), lambda result: answer.give(texts_of(result)))
        return answer

    def _queue_rows(self, sql: str, values: Sequence[Any]) -> Answer[list[Any]]:
        answer = Answer[list[Any]](self.flush)
        self._enqueue(sql, values, lambda result: answer.give(rows_of(self.driver, result)))
        return answer

    def _enqueue(self, sql: str, values: Sequence[Any], receive: Callable[[PGresult], None] | None = None) -> None:
        with self.errors(sql):
            self._queued.append(Command(self.driver.cursor().mogrify(sql, values), receive))

    def execute(self, statement: Statement) -> int:
        counts = [-1]  # an author's SQL may hold several commands, or none
        self._enqueue(*self.compile(statement), lambda result: counts.append(count_of(result)))
        self.flush()
        return counts[-1]

    def rows(self, statement: Statement) -> list[Any]:
        return self.queue_rows(statement).get()

    def ask(self, sql: str, *values: Any) -> list[Any]:
        """Run a query that has ``%s`` for each value."""
        return self.queue_ask(sql, *values).get()

    def start_copy(self, statement: Statement) -> None:
        """Send the queue, and this COPY after it. The caller then moves the data, and reads the COPY's result."""
        self._enqueue(*self.compile(statement))
        self.flush()

    def flush(self) -> None:
        if self._opening or self._queued:
            self._send(self._take_queue())

    def _take_queue(self) -> list[Command]:
        """The queued commands, each after the settings that it needs. Outside a transaction, they run as one."""
        commands = self._opening
        queued = self._queued
        self._opening = []
        self._queued = []
        if commands or not self.in_transaction:
            self._lock_timeout = ""
            self._row_security = ""
        if self._lock_timeout != self._timeout():
            self._lock_timeout = self._timeout()
            commands.append(Command(self._lock_timeout))
        for command in queued:
            wanted = row_security.setting_for(command.sql)
            if self.refuses_hidden_rows and self._row_security != wanted:
                self._row_security = wanted
                commands.append(Command(wanted))
            commands.append(command)
            if command.sql == RELEASE_LOCKS:  # it undoes the settings too
                self._row_security = ""
                commands.append(Command(self._lock_timeout))
        return commands

    def _send(self, commands: Sequence[Command]) -> None:
        for command in commands:
            self.log(command.sql)
        with self.statement(commands[-1].sql):
            results = exchange(self.driver, commands)
        for place, result in enumerate(results):
            # the last command may be a user's SQL with several statements
            command = commands[min(place, len(commands) - 1)]
            try:
                if result.status == ExecStatus.FATAL_ERROR:
                    raise psycopg.errors.error_from_result(result)
                if command.receive:
                    command.receive(result)
            except psycopg.Error as error:
                raise self._converted(error, command.sql) from None

    def _read_alone(self, query: Statement) -> Answer[list[Any]]:
        return self._add_read(query).then(lambda result: rows_of(self.driver, result))

    def read_texts_alone(self, query: Statement) -> Answer[list[list[str | None]]]:
        """Like ``queue_read`` outside a transaction, with each value as the server's own text."""
        return self._add_read(query).then(texts_of)

    def _add_read(self, query: Statement) -> Answer[PGresult]:
        with self.errors("SELECT"):
            return self._reads.add(self.text(query))

    def _read_each(self, queries: Sequence[str]) -> Iterator[PGresult]:
        assert not self.in_transaction
        self.flush()
        results: list[PGresult] = []
        commands = []
        for query in queries:
            commands += self._as_transaction(Command(query, results.append))
        try:
            self._send(commands)
        except errors.IncloadError as error:
            if self.driver.info.transaction_status == TransactionStatus.INERROR:
                self._send([Command("ROLLBACK")])
            elif len(queries) > 1 and isinstance(error, errors.PermanentError):
                # Not even the first BEGIN ran, so one of the queries has a syntax error.
                yield from self._read_each(queries[: len(queries) // 2])
                return
            yield from results
            raise
        yield from results

    def _as_transaction(self, read: Command) -> list[Command]:
        before = [_BEGIN_READ, _MARK_AS_READER, *_SETTINGS, self._timeout()]
        if self.refuses_hidden_rows:
            before.append(row_security.setting_for(read.sql))
        return [*map(Command, before), read, Command("ROLLBACK")]

    def cursor(self, statement: Statement) -> Any:
        """The driver's own cursor, which describes the result's columns."""
        self.flush()
        sql, parameters = self.compile(statement)
        self._queued.append(Command(sql))
        commands = self._take_queue()
        self.log(sql)
        with self.statement(sql):
            cursor = self.driver.execute("; ".join(command.sql for command in commands), parameters)
        for _ in commands[1:]:
            cursor.nextset()
        return cursor

    def execute_alone(self, statement: Statement) -> None:
        """For VACUUM, which cannot run in a transaction."""
        self.flush()
        super().cursor(self._timeout("SESSION"))
        try:
            super().cursor(statement)
        finally:
            with suppress(psycopg.Error):
                self.driver.execute("RESET lock_timeout")

    def begin(self, sql: str, first: Sequence[str] = ()) -> None:
        """The transaction starts on the server with its first statement, or with ``flush``."""
        self.rollback()
        self.flush()
        settings = [*first, *_SETTINGS]
        if self.application != self._named and not self._is_named_by_user:  # the job has moved on to another table
            settings.append(f"SET LOCAL application_name = '{self.application}'")
        self._opening = [Command(sql), *map(Command, settings)]
        if self._is_pooled:
            self._opening.append(Command("SELECT pg_backend_pid()", self._note_pid))
        self.in_transaction = True

    def lift_time_limit(self) -> None:
        self.queue("SET LOCAL statement_timeout = 0")

    def _note_pid(self, result: PGresult) -> None:
        [(self.pid,)] = rows_of(self.driver, result)

    def _end(self, sql: str) -> None:
        if not self.in_transaction:
            return
        commands = []
        if sql == "COMMIT" and self._queued:
            commands = self._take_queue()
        has_begun = not self._opening
        self._opening = []
        self._queued = []
        try:
            if has_begun:
                self._send([*commands, Command(sql)])
        finally:
            # A queued statement that fails leaves the transaction open, for a rollback.
            self.in_transaction = self.driver.info.transaction_status == TransactionStatus.INERROR
            if self._is_pooled:
                self.pid = None

    def _begin_read(self) -> None:
        self.begin(_BEGIN_READ, [_MARK_AS_READER, _NO_IDLE_TIMEOUT])

    def begin_scratch(self, table: TableName) -> None:
        # A snapshot from before the lock would not show the load that held it.
        self.begin("BEGIN ISOLATION LEVEL READ COMMITTED", _WRITE_SETTINGS)

    def lock(self, name: str) -> None:
        self.queue_lock(name)
        self.flush()

    def queue_lock(self, name: str) -> None:
        self.queue(f"SELECT pg_advisory_xact_lock({int(digest('incload', name, length=15), 16)})")

    def text(self, statement: Statement) -> str:
        return str(self.driver.cursor().mogrify(*self.compile(statement)))

    @cached_property
    def fingerprint(self) -> str:
        """The ids of the cluster and the database. Physical replicas have the same ones."""
        if not self._shows_cluster:
            return f"/{self._database_oid}"
        if not self._cluster:
            self.flush()
        cluster = self._cluster or self.scalar(_CLUSTER)  # an error has discarded the queued query
        return f"{cluster}/{self._database_oid}"

    def instance_id(self) -> str:
        return f"{self.database_id()}/{self.started_at}"
