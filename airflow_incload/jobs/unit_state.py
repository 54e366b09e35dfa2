"""Tracks the tables that one loader works on: which are pending, which have committed and which have failed."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from airflow_incload.core.batch import Header
from airflow_incload.core.errors import IncloadError
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import Run
from airflow_incload.core.start import Start
from airflow_incload.core.stopwatch import Stopwatch
from airflow_incload.jobs.commit_size import CommitSize
from airflow_incload.jobs.groups import Group
from airflow_incload.jobs.log_consumer import LogConsumer
from airflow_incload.jobs.table_load import TableLoad


@dataclass(eq=False)
class Member:
    """One table of a unit."""

    load: TableLoad
    group: Group
    consumer: LogConsumer | None
    result: LoadResult | None = None
    error: Exception | None = None
    is_pending: bool = True
    commits: int = 0
    has_postponed_deletes: bool = False
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def name(self) -> str:
        return self.load.config.stream.name

    @property
    def is_read_in_full(self) -> bool:
        return self.consumer is not None and self.consumer.is_read_in_full(self.name)


class UnitState:
    """The tables of one unit, by group. The tables of a group commit or fail together.

    :param loads: All the tables of the job, of which ``groups`` pick some.
    :param consumers: By slot key, the consumers of the tables' change logs.
    """

    def __init__(
        self,
        run: Run,
        loads: Sequence[TableLoad],
        groups: Sequence[Group],
        consumers: Mapping[Hashable, LogConsumer] | None = None,
    ) -> None:
        self.run = run
        consumers = consumers or {}
        self.consumers = list(consumers.values())
        self.groups = {
            group: [Member(loads[index], group, consumers.get(loads[index].config.slot_key)) for index in group.members]
            for group in groups
        }
        self.tables = [table for members in self.groups.values() for table in members]
        self.suspects: Sequence[Member] = ()
        """The tables that fail if the step in progress does."""
        self.committed: list[tuple[Member, Header | Start, LoadResult]] = []
        """The commits that are yet to be published, each with what was read for it."""
        self.size = CommitSize[Member]()
        self._began = time.monotonic()

    @property
    def pending(self) -> list[Member]:
        return [table for table in self.tables if table.is_pending]

    @property
    def failed(self) -> list[Member]:
        return [table for table in self.tables if table.error]

    @contextmanager
    def turn_of(self, table: Member) -> Iterator[None]:
        """Work on one table.

        An error in the block fails only that table's group. If the group has several tables, the error names this one.
        """
        group = self.groups[table.group]
        suspects = self.suspects
        self.suspects = group
        outer = self.run.stopwatch
        self.run.stopwatch = table.stopwatch
        try:
            with table.stopwatch.running(), table.load.as_caller(self.run):
                yield
        except IncloadError as error:
            if len(group) == 1:
                raise
            whose = f"{table.load.name}, which commits with the tables that foreign keys join to it"
            raise type(error)(f"{whose}: {error}") from None
        finally:
            self.run.stopwatch = outer
        self.suspects = suspects

    def note_commit(self, table: Member, read: Header | Start, result: LoadResult) -> None:
        """Note that the table has committed, or had nothing to commit, and tell its consumer its position."""
        self.committed.append((table, read, result))
        table.is_pending = False
        if table.consumer and result.state.first_load:
            table.consumer.keep_for_first_load(table.name, result.state.position.log)
        elif table.consumer:
            table.consumer.positions[table.name] = result.state.position.log

    def fail(self, tables: Sequence[Member], error: Exception) -> None:
        """Fail the given tables that are still pending.

        Their log positions are read too, since a consumer needs them to know how much log to keep.
        """
        for table in tables:
            if not table.is_pending:
                continue
            table.is_pending = False
            table.error = error
            if table.consumer and table.name not in table.consumer.positions:
                table.consumer.read_position(table.load.target, table.load.config.stream)

    def share_out_time(self) -> None:
        """Divide the time that was not spent on any single table equally among the tables."""
        shared_seconds = time.monotonic() - self._began - sum(table.stopwatch.seconds for table in self.tables)
        for table in self.tables:
            table.stopwatch.shared_seconds = shared_seconds / len(self.tables)
