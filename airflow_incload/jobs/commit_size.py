"""Keeps a commit of many tables within the number of locks that its server has room for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

from airflow_incload.core.run import log
from airflow_incload.core.words import counted
from airflow_incload.jobs.groups import Group

MOST_FULL_READS = 200
"""PostgreSQL takes about eight locks for a new table, and by default has room for 7,800 among all its sessions."""


class _GroupedTable(Protocol):
    group: Group

    @property
    def is_read_in_full(self) -> bool: ...


T = TypeVar("T", bound=_GroupedTable)


class CommitSize(Generic[T]):
    """Limits how many groups go into one commit.

    Groups that are read in full may be spread over several commits, but those that follow the change log must share
    one.
    """

    def __init__(self) -> None:
        self._most = MOST_FULL_READS
        self.written: Sequence[T] = ()
        """The tables that the commit in progress has rows for."""

    def limit(self, tables: Sequence[T]) -> list[T]:
        """Leave out the groups that must wait for a later commit.

        Full reads come first, since MariaDB keeps each table locked from its turn until the snapshot ends.
        """
        full_reads = _full_reads(tables)
        first = set(full_reads[: self._most])
        later = set(full_reads[self._most :])
        kept = [table for table in tables if table.group not in later]
        return sorted(kept, key=lambda table: table.group not in first)

    def shrink(self, suspects: Sequence[T]) -> Sequence[T]:
        """Halve the next commit, since this one ran out of locks.

        Returns the tables that must fail to make room, which are none if the commit can be retried with fewer full
        reads.
        """
        written = self.written
        self.written = ()
        full_reads = len(_full_reads(written))
        if full_reads > 1:
            self._most = full_reads // 2
            log.warning("The server ran out of locks. Starting over with %s in a commit.", counted(self._most, "table"))
            return ()
        groups = list(dict.fromkeys(table.group for table in written))
        dropped = set(groups[len(groups) // 2 :])
        return [table for table in written if table.group in dropped] or suspects


def _full_reads(tables: Sequence[_GroupedTable]) -> list[Group]:
    return list(dict.fromkeys(table.group for table in tables if table.is_read_in_full))
