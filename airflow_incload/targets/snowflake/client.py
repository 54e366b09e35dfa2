"""Sends statements through Snowflake's connector, and turns its errors into ours."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import pyarrow as pa

from airflow_incload.core import errors
from airflow_incload.core.run import Run
from airflow_incload.core.services import Endpoint
from airflow_incload.targets.snowflake.login import SnowflakeLogin
from airflow_incload.targets.transactional.failures import MissingObjectError, explained
from airflow_incload.targets.transactional.warehouse import SchemaExistsError

_LONGEST_TAG = 2000


class TooManyShownError(errors.PermanentError):
    """The answer to SHOW would have too many rows."""


_KINDS: dict[str, type[errors.IncloadError]] = {
    "has not yet been released|number of waiters|deadlock": errors.LockTimeoutError,
    "reached its statement or warehouse timeout": errors.StatementTimeoutError,
    "Insufficient privileges|Incorrect username or password|JWT token is invalid": errors.PrivilegeError,
    "No active warehouse": errors.ConfigError,
    "does not exist": MissingObjectError,
    "already exists": SchemaExistsError,
    "exceeded the max number of rows": TooManyShownError,
    "NULL result in a non-nullable|too long and would be truncated|out of (representable )?range": errors.DataError,
    "internal error|execution canceled|token has expired|Session no longer exists": errors.TransientError,
    "Failed to connect to DB: ": errors.PrivilegeError,  # with the colon, the server has refused the sign-in
}
"""Error classes by message pattern, since a script or a multi-statement request hides the error's number."""


def query_tag(run: Run) -> str:
    return f"incload {run.subject}".strip()[:_LONGEST_TAG]


class SnowflakeClient:
    def __init__(self, endpoint: Endpoint, run: Run, log: Callable[[str], None]) -> None:
        self._connector = errors.require("snowflake.connector", "snowflake")
        self._run = run
        self._log = log
        self._hook = endpoint.hook
        self._login = SnowflakeLogin(endpoint)
        self._connection: Any = None
        with self._converting_errors():
            self._connection = self._connect()

    def _connect(self) -> Any:
        session = self._login.session_parameters()
        session |= {"LOCK_TIMEOUT": int(self._run.lock_wait), "QUERY_TAG": query_tag(self._run)}
        if not self._login.needs_hook:
            return self._connector.connect(**self._login.arguments(), session_parameters=session)
        if not self._hook:
            raise errors.ConfigError("To sign in to Snowflake by OAuth, give a token, or use an Airflow connection.")
        hook = self._hook()
        hook.session_parameters = session
        return hook.get_conn()

    def close(self) -> None:
        """End the session. Any later request starts another."""
        if connection := self._connection:
            self._connection = None
            with suppress(errors.IncloadError), self._converting_errors():
                connection.close()

    def cancel(self) -> None:
        if connection := self._connection:
            with closing(connection.cursor()) as cursor:
                cursor.execute(f"SELECT SYSTEM$CANCEL_ALL_QUERIES({int(connection.session_id)})", timeout=10)

    def execute(self, statements: Sequence[str]) -> list[list[dict[str, Any]]]:
        """Run the statements in one request, and return each one's rows."""
        with self._request(statements) as cursor:
            results = []
            for place in range(len(statements)):
                if place and cursor.nextset() is None:
                    raise errors.TransientError("Snowflake: its answer lacks the result of a statement.")
                names = [column[0] for column in cursor.description]
                results.append([dict(zip(names, row, strict=True)) for row in cursor.fetchall()])
            return results

    def download(self, query: str) -> Iterator[pa.RecordBatch]:
        """A query that is sent alone is answered in Arrow, where floats are exact."""
        with self._request([query]) as cursor:
            for rows in cursor.fetch_arrow_batches():
                yield from rows.to_batches()

    @contextmanager
    def _request(self, statements: Sequence[str]) -> Iterator[Any]:
        self._run.check()
        text = ";\n".join(statements)
        self._log(text)
        if not self._connection:
            with self._converting_errors():
                self._connection = self._connect()
        with self._converting_errors(), closing(self._connection.cursor()) as cursor:
            is_version_5 = "statement_parameters" in inspect.signature(cursor.execute).parameters
            keyword = "statement_parameters" if is_version_5 else "_statement_params"
            options: dict[str, Any] = {keyword: {"QUERY_TAG": query_tag(self._run)}}
            if len(statements) > 1:
                options["num_statements"] = len(statements)
            cursor.execute(text, **options)
            yield cursor

    @contextmanager
    def _converting_errors(self) -> Iterator[None]:
        """Convert the connector's exceptions. Any that is not a clear refusal, such as an HTTP error, is transient."""
        try:
            yield
        except errors.IncloadError:
            raise
        except Exception as error:
            self._run.check()
            is_refused = isinstance(error, self._connector.ProgrammingError | self._connector.IntegrityError)
            otherwise = errors.PermanentError if is_refused else errors.TransientError
            raise explained("Snowflake", str(error), self._login.secrets, _KINDS, otherwise) from None
