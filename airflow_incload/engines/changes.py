"""What a read of a change log finds for each table: keys, and never values."""

from __future__ import annotations

import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from airflow_incload.core.changelog import Lag, LogPosition
from airflow_incload.core.errors import TransientError
from airflow_incload.core.schema import TableName

Key: TypeAlias = tuple[str, ...]
"""A row's key, as text that the source's engine converts back to exactly the same values."""

MOST_BYTES_IN_MEMORY = 32 * 2**20
_BYTES_PER_VALUE = 180


class KeyStore:
    """Holds the keys of one read. When they outgrow ``MOST_BYTES_IN_MEMORY``, they go to a temporary file."""

    def __init__(self) -> None:
        self.sets: list[KeySet] = []
        self.size = 0
        self.file: sqlite3.Connection | None = None

    def spill(self) -> None:
        if self.file is None:
            self.file = sqlite3.connect("", check_same_thread=False)
            self.file.execute("PRAGMA journal_mode = OFF")
            weakref.finalize(self, self.file.close)
        try:
            for keys in self.sets:
                keys.spill(self.file)
        except sqlite3.OperationalError as error:
            raise TransientError(f"Cannot write the log's keys to a temporary file: {error}. Check TMPDIR.") from None
        self.size = 0


class KeySet:
    def __init__(self, store: KeyStore) -> None:
        self._store = store
        self._name = f"keys_{len(store.sets)}"
        self._keys: dict[Key, None] = {}
        self._columns = ""
        """The columns of this set's table in the temporary file. Empty until some keys have been spilled."""
        self._spilled = 0
        store.sets.append(self)

    def add(self, key: Key) -> None:
        if key not in self._keys:
            self._keys[key] = None
            store = self._store
            for value in key:
                store.size += _BYTES_PER_VALUE + len(value)
            if store.size > MOST_BYTES_IN_MEMORY:
                store.spill()

    def spill(self, file: sqlite3.Connection) -> None:
        if first := next(iter(self._keys), None):
            self._columns = ", ".join(f"k{number}" for number in range(len(first)))
            file.execute(f"CREATE TABLE IF NOT EXISTS {self._name} ({self._columns})")
            file.executemany(f"INSERT INTO {self._name} VALUES ({', '.join('?' * len(first))})", self._keys)
            self._spilled += len(self._keys)
            self._keys.clear()

    def __len__(self) -> int:
        """The number of keys. One that was added again after a spill counts twice."""
        return self._spilled + len(self._keys)

    def batches(self, most_bytes: int) -> Iterator[list[Key]]:
        """The distinct keys, in lists of about ``most_bytes``."""
        keys: Iterable[Key] = self._keys
        if self._columns and (file := self._store.file):
            self._store.spill()
            keys = file.execute(f"SELECT * FROM {self._name} GROUP BY {self._columns}")
        batch: list[Key] = []
        size = 0
        for key in keys:
            batch.append(key)
            for value in key:
                size += len(value) + 8
            if size >= most_bytes:
                yield batch
                batch = []
                size = 0
        if batch:
            yield batch


@dataclass(frozen=True)
class LogTable:
    name: TableName
    key: tuple[str, ...] = ()
    """The columns by which the log identifies a row."""
    shape: dict[str, str] = field(default_factory=dict)
    unsupported_reason: str | None = None
    """Why the table cannot be loaded from the log, or None if it can."""


@dataclass(eq=False)
class Changes:
    """What one read of the log found for one stream."""

    table: LogTable
    since: LogPosition | None
    """The saved position. None if there is none, or if the log can no longer be read from it."""
    touched: KeySet
    """The keys of the rows that were inserted or updated."""
    removed: KeySet
    """The keys that were deleted, or updated to another key. They may have been inserted again since."""
    incomplete_reason: str | None = None
    """Why the keys may not cover every change."""
    has_new_columns: bool = False
    """The table has gained columns, which are NULL in every row that the keys do not list."""
    deleted_parents: dict[str, set[int]] = field(default_factory=dict)
    """The keys of deleted parent rows, by foreign key column. Their deletes may have cascaded without being logged."""
    position: LogPosition | None = None
    """Where the next read starts."""
    held: str | None = None
    lag: Lag | None = None
    together: set[Changes] = field(default_factory=set, repr=False)
    """The streams that share a source transaction with this one, directly or through others."""

    @property
    def is_complete(self) -> bool:
        """Whether the keys cover every row that changed."""
        return self.since is not None and self.incomplete_reason is None

    def mark_incomplete(self, why: str) -> None:
        self.incomplete_reason = self.incomplete_reason or why

    def mark_gap(self, why: str) -> None:
        """Record that the log has a gap after the saved position."""
        self.since = None
        self.incomplete_reason = why


def join(changed: Iterable[Changes]) -> None:
    """Record that one source transaction changed the tables of all these streams."""
    first, *others = changed
    if first.together.issuperset(others):
        return
    together = {first, *others}.union(first.together, *(other.together for other in others))
    for member in together:
        member.together = together


def as_columns(keys: list[Key]) -> list[list[Any]]:
    return [[key[place] for key in keys] for place in range(len(keys[0]))]
