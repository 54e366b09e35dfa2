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
"""A row's key, as text that its own engine reads back exactly."""

MOST_BYTES_IN_MEMORY = 32 * 2**20
_BYTES_PER_VALUE = 180


class KeyStore:
    """Holds the keys of one read. Those that outgrow its memory go to a temporary file."""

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
            raise TransientError(f"The worker has no room for the log's keys in a temporary file: {error}.") from None
        self.size = 0


class KeySet:
    def __init__(self, store: KeyStore) -> None:
        self._store, self._name = store, f"keys_{len(store.sets)}"
        self._keys: dict[Key, None] = {}
        self._columns = ""
        """Set once some are in the file."""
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
            self._keys.clear()

    def __bool__(self) -> bool:
        return bool(self._keys or self._columns)

    def batches(self, most_bytes: int) -> Iterator[list[Key]]:
        """Each key comes once."""
        keys: Iterable[Key] = self._keys
        if self._columns and (file := self._store.file):
            self._store.spill()
            keys = file.execute(f"SELECT * FROM {self._name} GROUP BY {self._columns}")
        batch, size = list[Key](), 0
        for key in keys:
            batch.append(key)
            for value in key:
                size += len(value) + 8
            if size >= most_bytes:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch


@dataclass(frozen=True)
class LogTable:
    name: TableName
    key: tuple[str, ...] = ()
    """The columns by which the log names a row."""
    shape: dict[str, str] = field(default_factory=dict)
    why_not: str | None = None
    """Why the log cannot serve it."""


@dataclass(eq=False)
class Changes:
    """One stream's part of a read."""

    table: LogTable
    since: LogPosition | None
    """None where there is no position, or the log no longer goes on from it."""
    touched: KeySet
    """The rows that were inserted or updated."""
    removed: KeySet
    """Those that were deleted, or got another key. They may have come back since."""
    doubt: str | None = None
    """Why the keys are not all that changed."""
    position: LogPosition | None = None
    """Where the next read starts."""
    held: str | None = None
    lag: Lag | None = None
    together: set[Changes] = field(default_factory=set, repr=False)
    """Those that one transaction has changed along with it, directly or through others."""

    @property
    def is_whole(self) -> bool:
        """Whether the keys tell every row that changed."""
        return self.since is not None and self.doubt is None

    def distrust(self, why: str) -> None:
        self.doubt = self.doubt or why

    def lose(self, why: str) -> None:
        """The log has a gap."""
        self.since, self.doubt = None, why


def join(changed: Iterable[Changes]) -> None:
    """These were changed by one transaction."""
    first, *others = changed
    if not first.together.issuperset(others):
        together = {first, *others}.union(first.together, *(each.together for each in others))
        for each in together:
            each.together = together


def as_columns(keys: list[Key]) -> list[list[Any]]:
    return [[key[place] for key in keys] for place in range(len(keys[0]))]
