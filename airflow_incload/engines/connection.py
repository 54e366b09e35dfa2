"""A database's connection: statements, transactions, locks and errors."""

from __future__ import annotations

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.sql.expression import ClauseElement

from airflow_incload.core import cursor as cursors
from airflow_incload.core.errors import DataError, IncloadError, LockTimeoutError
from airflow_incload.core.facts import ServerMark
from airflow_incload.core.registry import MASK
from airflow_incload.core.run import Run, log
from airflow_incload.core.schema import TableName
from airflow_incload.core.services import Endpoint
from airflow_incload.core.stored import in_utc
from airflow_incload.core.stream import digest
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.sql_log import sql_log, without_values
from airflow_incload.engines.sql_syntax import Syntax, syntax_of
from airflow_incload.engines.statements import Expr, Query, Sql, compiled
from airflow_incload.engines.urls import secrets_in

Statement = ClauseElement | str
GIVE_WAY_SECONDS = 2
OWN_PREFIX = "_incload_"
RELEASE_LOCKS = "ROLLBACK TO SAVEPOINT incload_turn"
SCRATCH_PREFIX = f"{OWN_PREFIX}tmp_"


class Connection(ABC):
    """Outside ``begin_read`` and ``begin_write``, each statement commits by itself."""

    name: str
    driver_error: ClassVar[type[Exception]]
    compiler: sa.Dialect
    clock_query: ClassVar[str | None] = None
    """Selects the server's time as ISO text. None for a database that runs in this process."""
    started_at: object = None
    """The server's start time, if it is learnt on connecting.

    Connections with different start times have different values of ``instance_id``.
    """
    is_closed = False
    hides_values = False
    """Whether error messages must hide the values that this connection reads."""

    def __init__(self, endpoint: Endpoint, run: Run, writable: bool) -> None:
        self.endpoint = endpoint
        self.run = run
        self.writable = writable
        self.keeps_snapshot: datetime | None = None
        """Within ``snapshot``, the time at which it began."""
        self.locked_table: TableName | None = None
        """Within ``snapshot``, the table whose locks the next ``turn_to`` releases."""
        self.holder: str | None = None
        """The session whose lock the running statement waits for, if known."""
        self.reading = threading.Lock()
        """Held while a thread reads ahead, so that the connection is not closed in the middle of a read."""
        with self.errors("connect"):
            self.driver = self._connect()

    @abstractmethod
    def _connect(self) -> Any: ...

    @abstractmethod
    def cancel(self) -> None:
        """Stop the running statement. Called from another thread."""

    @abstractmethod
    def _explain(self, error: Any, sql: str) -> IncloadError:
        """Convert a driver's error to one of ours, whose class says whether a retry may help."""

    def close(self) -> None:
        self.in_transaction = False
        self.is_closed = True
        self.driver.close()

    @property
    def in_transaction(self) -> bool:
        return self in self.run.transactions

    @in_transaction.setter
    def in_transaction(self, is_open: bool) -> None:
        if is_open:
            self.run.transactions.add(self)
        else:
            self.run.transactions.discard(self)

    @property
    def lock_wait(self) -> float:
        """How many seconds the next statement may wait for a lock.

        The wait is short while another connection of the job is in a transaction. That transaction may be blocking an
        ALTER TABLE, which in turn blocks this statement and the application's. The server cannot detect this deadlock,
        because it does not know that both connections belong to one client.
        """
        if self.run.transactions - {self}:
            return min(GIVE_WAY_SECONDS, self.run.lock_wait)
        return self.run.lock_wait

    def waits_for(self, holder: str) -> None:
        self.holder = holder
        log.warning("%s: waiting for %s", self.name, holder)

    @contextmanager
    def statement(self, sql: str) -> Iterator[None]:
        """Wraps the start of a statement, which is when it may wait for locks."""
        self.holder = None
        with self.errors(sql):
            self._limit_lock_wait()
            yield

    def _limit_lock_wait(self) -> None:  # noqa: B027
        """Set the database's lock timeout to ``lock_wait``."""

    @contextmanager
    def errors(self, sql: str) -> Iterator[None]:
        self.run.check()
        try:
            yield
        except self.driver_error as error:
            raise self._converted(error, sql) from None

    def _converted(self, error: Exception, sql: str) -> IncloadError:
        self.run.check()
        ours = self._explain(error, sql)
        message = f"{self.name}: {ours}"
        if self.hides_values and isinstance(ours, DataError):
            message = re.sub(r"""(?s)["'].*""", f"{MASK} (the value is hidden by a column rule)", message)
        if isinstance(ours, LockTimeoutError):
            message += f". It waited for {self.holder}." if self.holder else "."
        if sql == "connect":  # a driver may quote the settings that it could not use
            for secret in secrets_in(self.endpoint.url.render_as_string(hide_password=False)):
                message = message.replace(secret, MASK)
        return type(ours)(message)

    def compile(self, statement: Statement) -> tuple[str, Any]:
        if isinstance(statement, str):
            if self.compiler.paramstyle == "qmark":
                return statement, []
            return statement.replace("%", "%%"), []
        sql, values = compiled(statement, self.compiler)
        return sql, [self._adapt(value) for value in values]

    def _adapt(self, value: Any) -> Any:
        return value

    @property
    def syntax(self) -> Syntax:
        """The rules by which the server reads strings, names and comments."""
        return syntax_of(self.compiler.name)

    def log(self, sql: str) -> None:
        """Log a statement without its values, if the run asks for that. Call it for each one that is sent."""
        if self.run.logs_sql:
            role = "writer" if self.writable else "reader"
            sql_log.info("%s %s: %s", self.name, role, without_values(sql, self.syntax))

    def cursor(self, statement: Statement) -> Any:
        sql, parameters = self.compile(statement)
        self.log(sql)
        with self.statement(sql):
            cursor = self.driver.cursor()
            cursor.execute(sql, parameters)
        return cursor

    def execute(self, statement: Statement) -> int:
        """Run a statement, and return how many rows it wrote."""
        return int(self.cursor(statement).rowcount)

    def rows(self, statement: Statement) -> list[Any]:
        """A small result, as the driver gives it."""
        with self.errors("SELECT"):
            return list(self.cursor(statement).fetchall())

    def queue(self, statement: Statement) -> Answer[int]:
        """Like ``execute``, but the statement may wait, and go to the server with those that follow it.

        Statements run in the order given. The queue is sent by the next ``execute``, ``rows``, ``commit`` or ``flush``,
        or when an answer is needed, and that call raises any error. ``rollback`` discards it. The statement must be a
        single command. By default it runs at once.
        """
        return Answer.of(self.execute(statement))

    def queue_rows(self, statement: Statement) -> Answer[list[Any]]:
        """Like ``rows``, but queued."""
        return Answer.of(self.rows(statement))

    def queue_read(self, query: Statement) -> Answer[list[Any]]:
        """A query that may be sent along with those of other tables. It must return only numbers and text.

        In a transaction, this is ``queue_rows``. Outside one, the query runs in a transaction of its own, at the latest
        when its answer is needed, and only that answer raises its error.
        """
        if self.in_transaction:
            return self.queue_rows(query)
        return self._read_alone(query)

    def _read_alone(self, query: Statement) -> Answer[list[Any]]:
        return Answer.later(lambda: self.rows(query))

    def flush(self) -> None:  # noqa: B027
        """Send whatever is queued, and wait until it has run."""

    def scalar(self, statement: Statement) -> Any:
        return next((row[0] for row in self.rows(statement)), None)

    def exists(self, relation: sa.FromClause, *conditions: Expr) -> bool:
        return bool(self.rows(sa.select(Sql("1")).select_from(relation).where(*conditions).limit(1)))

    def begin_read(self) -> None:
        """Start a snapshot."""
        if not self.keeps_snapshot:
            self._begin_read()

    def _begin_read(self) -> None:
        self.begin("BEGIN")

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """All reads within the block share one snapshot."""
        if self.keeps_snapshot:
            yield
            return
        self.begin_read()
        self.keeps_snapshot = self.now()
        try:
            yield
        finally:
            self.keeps_snapshot = None
            self.locked_table = None
        self.rollback()

    def turn_to(self, table: TableName) -> None:
        """Within ``snapshot``, release the locks that were taken since the last call. The snapshot stays."""
        if self.keeps_snapshot:
            self.queue(RELEASE_LOCKS if self.locked_table else "SAVEPOINT incload_turn")
            self.locked_table = table

    def keep_locks(self) -> None:
        """Like ``turn_to``, for a table whose locks must last until the snapshot ends."""
        if self.locked_table:
            self.queue(RELEASE_LOCKS)
        self.locked_table = None

    def begin_write(self, table: TableName) -> None:
        """Start a transaction, whose first statement waits for any other load that is writing to the table."""
        self.begin_scratch(table)
        self.queue_lock(str(table))

    def begin_scratch(self, table: TableName) -> None:
        """Start a transaction that reads the table and writes only scratch tables. It waits for no load."""
        self.begin("BEGIN")

    def lift_time_limit(self) -> None:  # noqa: B027
        """Let the statements of this transaction run for as long as they need, if the server allows that."""

    def lock(self, name: str) -> None:  # noqa: B027
        """Take a lock until the transaction ends. An engine that allows only one writer needs none."""

    def queue_lock(self, name: str) -> None:
        """Like ``lock``, but queued: it protects only what this connection does next."""
        self.lock(name)

    def begin(self, sql: str) -> None:
        self.rollback()
        self.execute(sql)
        self.in_transaction = True

    def commit(self) -> None:
        self._end("COMMIT")

    def rollback(self) -> None:
        if not self.keeps_snapshot:
            self._end("ROLLBACK")

    def _end(self, sql: str) -> None:
        if self.in_transaction:
            self.in_transaction = False
            self.execute(sql)

    def is_same(self, other: Connection) -> bool:
        """Whether this connection may run the other connection's query itself, as part of a write."""
        return type(self) is type(other) and self.endpoint.url == other.endpoint.url

    @cached_property
    def fingerprint(self) -> str:
        """Identifies this database among others of the same name, whatever host name was used to reach it."""
        return ""

    def mark(self, is_fresh: bool = False) -> ServerMark | None:
        """The server's position in its history when this connection opened, or now if ``is_fresh``.

        None if the server does not report one.
        """
        return None

    def database_id(self) -> str:
        """Equal for all connections that reach the same tables by the same full names. It reveals no host name."""
        url = self.endpoint.url
        return digest(self.fingerprint or (url.host, url.port, url.database))

    def instance_id(self) -> str:
        """Like ``database_id``, but it differs for a copy of the database."""
        return self.database_id()

    def now(self) -> datetime:
        """The database's current time. Within ``snapshot``, the time at which that began."""
        return self.keeps_snapshot or self._clock(self.queue_rows).get()

    def queue_now(self) -> Answer[datetime]:
        """Like ``now``, sent as by ``queue_read``."""
        if self.keeps_snapshot:
            return Answer.of(self.keeps_snapshot)
        return self._clock(self.queue_read)

    def _clock(self, ask: Callable[[str], Answer[list[Any]]]) -> Answer[datetime]:
        if self.clock_query is None:
            return Answer.of(cursors.now())
        return ask(self.clock_query).then(lambda rows: in_utc(datetime.fromisoformat(rows[0][0])))

    def stream(self, query: Query) -> Any:
        """A cursor that fetches rows as they are asked for."""
        return self.cursor(query)
