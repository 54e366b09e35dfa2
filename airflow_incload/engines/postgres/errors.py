"""What PostgreSQL's errors mean for a load, and whether a retry may help."""

from __future__ import annotations

import psycopg

from airflow_incload.core import errors
from airflow_incload.engines import row_security
from airflow_incload.engines.connection import SCRATCH_PREFIX

_NEEDS = {
    "CREATE TEMPORARY": "the TEMPORARY privilege on the database",
    "CREATE": "the CREATE privilege on the schema",
    "ALTER": "to own the table in order to change its columns",
    f'INSERT INTO "{SCRATCH_PREFIX}': "the SELECT privilege",
    "INSERT": "the INSERT privilege",
    'COPY "': "the INSERT privilege",
    "UPDATE": "the UPDATE privilege",
    "DELETE": "the DELETE privilege",
    "": "the SELECT privilege, and USAGE on the schema",
}
_REFUSALS = (
    *("authentication failed", "no password supplied", "does not exist", "no such database", "pg_hba.conf"),
    *("invalid connection option", "permission denied", "not permitted to log in", "certificate"),
)
# By SQLSTATE or its class, the more exact first.
_MEANINGS: dict[tuple[str, ...], tuple[type[errors.IncloadError], str]] = {
    ("55P03", "40P01"): (errors.LockTimeoutError, ""),
    ("53100",): (errors.TransientError, ". The server's disk is full."),
    ("53200",): (errors.OutOfLocksError, ". A commit of many tables may need a higher max_locks_per_transaction."),
    ("53400",): (errors.ConfigError, ". Raise that limit for the role."),
    ("55000",): (errors.PermanentError, ""),
    ("08", "25", "40", "53", "55", "57", "58", "XX"): (errors.TransientError, ""),
    ("23505", "23P01"): (errors.CollisionError, ""),
    ("23001", "23503"): (errors.OtherRowError, ""),
    ("22", "23"): (errors.DataError, ""),
    ("",): (errors.PermanentError, ""),
}


def _is_too_long(state: str, message: str) -> bool:
    """Whether a statement timed out, or a replica cancelled it in order to replay a conflicting change."""
    is_timeout = state in ("57014", "25P04") and "timeout" in message
    return is_timeout or (state == "40001" and "recovery" in message)


def explain(error: psycopg.Error, sql: str) -> errors.IncloadError:
    state = error.sqlstate
    diag = error.diag
    parts = [diag.message_primary or str(error).strip(), diag.message_detail, diag.context]
    message = "; ".join(" ".join(part[:300].split()) for part in parts if part)
    if sql == "connect" and state is None:
        names_a_refusal = any(refusal in message for refusal in _REFUSALS)
        is_refused = names_a_refusal or not isinstance(error, psycopg.OperationalError)
        return errors.ConfigError(message) if is_refused else errors.TransientError(message)
    if state is None:  # raised by the client, not the server
        if isinstance(error, psycopg.DataError | psycopg.ProgrammingError):
            return errors.ConfigError(message)
        return errors.TransientError(f"the connection was lost: {message}")
    if state == "42501" and row_security.is_refusal(error):
        return row_security.refusal(message)
    if state == "42501":
        needs = next(need for start, need in _NEEDS.items() if sql.startswith(start))
        return errors.PrivilegeError(f"{message}. The role needs {needs}.")
    if _is_too_long(state, message):
        return errors.StatementTimeoutError(message)
    kind, advice = next(meaning for states, meaning in _MEANINGS.items() if state.startswith(states))
    return kind(message + advice)
