"""A database's change log, from which a load takes the keys of the rows that changed.

A load takes a snapshot first, and then reads the log up to that snapshot. It fetches the rows with the changed keys
from the snapshot, so every table in the target ends up at the same point in time.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import Any, ClassVar

from airflow_incload.core.changelog import Lag, LogPosition, LogSettings
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.instances import Instance
from airflow_incload.core.registry import load
from airflow_incload.core.schema import Column, TableName
from airflow_incload.engines import row_security, statements
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.changes import Changes, Key, KeySet, KeyStore, LogTable
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Sql

WAIT_SECONDS = 2
"""How long a read waits for open transactions that would otherwise keep its position from advancing."""
LONG_BACKLOG_BYTES = 16 * 2**20
"""A backlog larger than this is read before the snapshot starts, at the cost of a few round trips."""
SHAPE_CHANGES = {
    "parts": "the table was recreated, or its partitions changed",
    "columns": "its columns or its key changed",
    "files": "the table was truncated or rewritten",
    "published": "its entry in the publication changed",
    "arrivals": "it was out of its published schema for a time",
    "policies": "its row-level security changed",
}


class ChangeLog(ABC):
    """One read of the log.

    Call ``describe_tables``, ``changes`` for each table, and ``get_ready``. Then start a snapshot, and call ``read``.
    Before ``changes``, a load also calls ``prepare``, which makes the slot.
    """

    batch_bytes: ClassVar[int]
    """The most bytes of keys to put in one query."""
    has_slots: ClassVar[bool] = False
    """The server keeps its log for each reader. A job must then call ``use_slot_of`` before it alters anything."""
    is_new = False
    """True if ``prepare`` found no usable slot, and began to create one."""

    def __init__(self, db: Database, settings: LogSettings) -> None:
        self.db = db
        self.settings = settings
        self.tables: dict[TableName, LogTable] = {}
        self._store = KeyStore()
        self._until_read = ExitStack()
        """The resources that stay open from ``_read_backlog`` to the end of ``read``."""
        self.pinned: TableName | None = None
        """The table that is being read."""

    @staticmethod
    def of(db: Database, settings: LogSettings) -> ChangeLog:
        if db.change_log is None:
            raise ConfigError(
                f"LOG_BASED reads the change log of PostgreSQL, MySQL or MariaDB, without portable. {db.sql.name} has "
                "none that a load can read: use a cursor."
            )
        change_log: ChangeLog = load(db.change_log)(db, settings)
        return change_log

    @property
    def database_id(self) -> str:
        return self.db.sql.database_id()

    def resolve(self, names: Sequence[TableName]) -> dict[TableName, TableName]:
        """Each table's schema-qualified name, as it appears in the log."""
        with self.db.catalog.cached(names):
            return {name: self.db.catalog.resolve(name) for name in names}

    @contextmanager
    def snapshot(self, changes: Sequence[Changes]) -> Iterator[None]:
        """Start the snapshot for ``read``. Most of a long log is read first, so that no transaction idles meanwhile."""
        with self._until_read:
            followed = [each for each in changes if not each.table.unsupported_reason]
            if followed and not self.db.sql.keeps_snapshot and self._backlog_bytes() > LONG_BACKLOG_BYTES:
                self._read_backlog(followed)
            with self.db.sql.snapshot():
                yield

    @abstractmethod
    def _backlog_bytes(self) -> int:
        """The size of the unread log when ``get_ready`` ran. This sends no query."""

    @abstractmethod
    def _read_backlog(self, changes: Sequence[Changes]) -> None:
        """Read the log up to the present, outside any transaction. ``read`` goes on from there."""

    def now(self) -> datetime:
        """The server's time. Within ``snapshot``, the time at which that began."""
        return self.db.sql.now()

    @abstractmethod
    def describe_tables(self, names: Sequence[TableName]) -> None:
        """Fill ``tables``. Call it before the ledger is read, and before the tables are described."""

    @abstractmethod
    def prepare(self, is_first: bool, has_all_tables: bool, also_read: Sequence[TableName]) -> None:
        """Check the server's settings and the user's privileges, and create what the read needs. Only loads call it.

        :param is_first: None of the tables has a position.
        :param has_all_tables: These are all the tables that are read through this slot.
        :param also_read: The tables that the load replaces, which need no log.
        """

    @abstractmethod
    def check_setup(self, is_first: bool, also_read: Sequence[TableName]) -> None:
        """Raise what ``prepare`` would for the server's settings and the user's privileges, and create nothing."""

    def changes(self, name: TableName, since: LogPosition | None) -> Changes:
        """The object in which ``read`` will collect the table's changed keys."""
        table = self.tables.get(name, LogTable(name))
        start = None if table.unsupported_reason else since
        changes = Changes(table, start, touched=KeySet(self._store), removed=KeySet(self._store))
        if since and (why := self.position_mismatch(since)):
            changes.mark_gap(why)
        if changes.since and (why := self._catalog_change(changes, changes.since)):
            changes.mark_incomplete(why)
        return changes

    def _catalog_change(self, changes: Changes, since: LogPosition) -> str | None:
        """The catalog change that may have altered rows without logging them, or None.

        By default only digests are compared, so any change counts.
        """
        return shape_change(since.shape, changes.table.shape)

    def position_mismatch(self, position: LogPosition) -> str | None:
        """Why the position does not belong to this log, or None if it does."""
        if position.engine != self.db.sql.name:
            return f"the source was {position.engine}"
        if position.slot != self.settings.slot:
            return f"the last load used the slot {position.slot}, which is kept until it is dropped"
        return None

    def _position(self, at: str, time: datetime, table: LogTable, facts: dict[str, Any]) -> LogPosition:
        settings = self.settings
        engine = self.db.sql.name
        return LogPosition(settings.slot, engine, at, time, table.shape, facts, settings.slot_name, settings.owner)

    @abstractmethod
    def get_ready(self, changes: Sequence[Changes]) -> None:
        """Do the work that must come before the snapshot."""

    @abstractmethod
    def read(self, changes: Sequence[Changes]) -> None:
        """Collect each table's changed keys and next position. Call it within the snapshot."""

    def pin(self, name: TableName) -> None:
        """Unlock the previous table, and keep this table from being rewritten while it is read."""
        if self.db.sql.locked_table != name:
            self.pinned = name
            self.db.sql.turn_to(name)
            self._lock_for_reading(name)

    def pin_for_good(self, name: TableName) -> None:
        """Keep the table from being rewritten until the snapshot ends."""
        self.db.sql.keep_locks()
        self._queue_lock(name).get()

    def _lock_for_reading(self, name: TableName) -> None:  # noqa: B027
        """Lock the table against rewrites.

        This is needed where a read silently misses rows of a table that was rewritten after the snapshot began.
        """

    def _queue_lock(self, name: TableName) -> Answer[list[Any]]:
        return self.db.sql.queue_rows(Sql("SELECT 1 FROM ", row_security.ACCEPTED, statements.table(name), " LIMIT 0"))

    @abstractmethod
    def keys_as_relation(self, columns: Sequence[Column], keys: list[Key]) -> list[Expr]:
        """The keys as a subquery's columns, which have the types of ``columns``."""

    @abstractmethod
    def lag(self, position: LogPosition) -> Lag: ...

    @abstractmethod
    def holds_too_much(self, position: LogPosition | None) -> bool:
        """Whether the position lags by more than half of the log that the server will keep.

        :param position: None if the stream's position is unknown. It may then be as old as the slot's.
        """

    def use_slot_of(self, owner: Instance, recorded: Iterable[LogPosition]) -> None:  # noqa: B027
        """Set ``settings`` to the target's own slot. ``recorded`` has the positions in that target's ledger."""

    def held_bytes(self, of_any_target: bool = False) -> int | None:
        """How much log the server keeps for the slot, or for the oldest of ``slot_names``. None without a slot."""
        return None

    def slot_names(self) -> list[str]:
        """The names of the slots that were created for this ``slot`` setting, by any target."""
        return []

    def drop_moved_slots(self, positions: Sequence[LogPosition]) -> None:  # noqa: B027
        """Drop the slots that the target still has in databases which are no longer the source of these positions."""

    def advice_on(self, slot: str) -> str:
        """Tell the user what to do about a slot in ``slot_names`` that belongs to another target."""
        raise NotImplementedError

    def acknowledge(self, positions: Sequence[LogPosition]) -> None:  # noqa: B027
        """Let the server discard its log before the earliest of these positions. All of them must be committed."""

    def drop(self) -> list[str]:
        """Drop what ``prepare`` created, and return a description of each thing dropped."""
        return []


def shape_change(recorded: dict[str, str], now: dict[str, str], ignored: Sequence[str] = ()) -> str | None:
    for what, why in SHAPE_CHANGES.items():
        is_compared = what in recorded and what not in ignored  # an older format recorded fewer parts of the shape
        if is_compared and recorded[what] != now.get(what):
            return why
    return None


def refusal(server: str, missing: Sequence[tuple[str, str]]) -> ConfigError:
    """The error for a server that is not set up. ``missing`` pairs each problem with the statement that fixes it."""
    lines = [f"{server} is not ready for LOG_BASED; nothing was changed."]
    lines += [f"- {problem}" for problem, _ in missing]
    statements = list(dict.fromkeys(f"    {statement}" for _, statement in missing if statement))
    if statements:
        lines += ["An administrator can run:", *statements]
    return ConfigError("\n".join(lines))
