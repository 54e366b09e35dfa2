"""Every error that the package raises. A message says what was found and what to do, and holds no secret."""

from __future__ import annotations

import importlib
import re
from types import ModuleType

_UNIQUE_VIOLATION = re.compile(r"duplicate (key|entry)|unique constraint", re.IGNORECASE)


class IncloadError(Exception):
    """The root of all errors raised here."""

    headline = "The task failed."
    """What the UI shows in place of a message that may quote rows."""


class TransientError(IncloadError):
    """Trying again may work: a lost connection, a lock, a deadlock."""

    headline = "A connection was lost, or a lock was not granted."


class LockTimeoutError(TransientError):
    """A statement gave up waiting for a lock, or lost a deadlock. Its job may start over at once."""


class StatementTimeoutError(TransientError):
    """The server ended a statement that ran too long. A shorter range may work."""

    headline = "A statement ran too long."


class OutOfLocksError(TransientError):
    """The server has no room for another lock. A transaction on fewer tables may work."""


class ConflictError(TransientError):
    """Another writer committed first, so the work must be repeated on the new version."""

    headline = "Another writer committed first."


class CancelledError(TransientError):
    """The run was stopped from outside, and committed nothing more."""

    headline = "The task was stopped."


class PermanentError(IncloadError):
    """Trying again changes nothing until someone fixes the cause."""


class ConfigError(PermanentError, ValueError):
    """An argument, setting or stored checkpoint is wrong."""

    headline = "A setting is wrong."


class NoSuchTableError(ConfigError):
    """The table does not exist. The message holds only names, never row values."""


class NoDatabaseError(ConfigError):
    """An embedded database that was opened to be read does not exist. The first load into it would create it."""


class CannotOpenError(ConfigError):
    """The source could not be opened to list its tables. The pipeline file itself may be right."""

    headline = "The source could not be opened."


class SchemaError(PermanentError):
    """The source's columns are not compatible with the target's."""


class DataError(PermanentError):
    """The rows themselves cannot be loaded."""

    headline = "Some rows could not be loaded."


class OtherRowError(DataError):
    """A row violates a constraint that involves another row, such as a foreign key.

    A commit that changes both rows may work.
    """


class CollisionError(OtherRowError):
    """A row needs a unique value that another row has."""


class OutOfMemoryError(PermanentError):
    """An engine in this process needs more than its default memory. Its job may start over with more."""


class PrivilegeError(PermanentError):
    """The database role lacks a privilege."""

    headline = "The database role lacks a privilege."


class RefusedError(PermanentError):
    """The request is unsafe, or the target cannot honour it."""

    headline = "The task was refused as unsafe."


class DifferenceError(PermanentError):
    """A reconciliation found that the target differs from the source."""


def data_error(message: str) -> DataError:
    """Choose the error class from the message, for a driver that raises one class for every kind of constraint."""
    if _UNIQUE_VIOLATION.search(message):
        return CollisionError(message)
    return OtherRowError(message) if "foreign key constraint" in message.lower() else DataError(message)


def described(error: BaseException) -> dict[str, str]:
    """Describe an error for the ledger and XCom. Other packages' messages are omitted: they may hold credentials."""
    if not isinstance(error, IncloadError):
        return {"error": type(error).__name__, "class": type(error).__name__}
    # An engine's own subclass is recorded as the class here that it extends, which every reader knows.
    known = next(class_ for class_ in type(error).__mro__ if class_.__module__ == __name__)
    return {"error": str(error), "class": known.__name__}


def headline_of(kind: str) -> str:
    """The headline of the error class named ``kind``, which may be another package's."""
    return getattr(globals().get(kind), "headline", IncloadError.headline)


def may_quote_rows(kind: str) -> bool:
    """Whether a message from the error class named ``kind`` may contain row values."""
    return kind not in (SchemaError.__name__, NoSuchTableError.__name__)


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with an extra, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{module} is not installed. Install the '{extra}' extra: pip install 'airflow-incload[{extra}]'"
        ) from error
