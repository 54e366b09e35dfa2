"""The one loop that loads tables: inspect, read, stage, plan, apply, publish, acknowledge.

It works on a unit, which is often one table. The rows come from a ``Supply``: the unit's sources, a batch that an
earlier task has staged, or the comparison of a repair.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from airflow_incload.core.batch import Header
from airflow_incload.core.destination import Commit, Destination
from airflow_incload.core.errors import LockTimeoutError, OutOfLocksError
from airflow_incload.core.results import LoadResult
from airflow_incload.core.start import Start
from airflow_incload.engines.sharing import shared_connections
from airflow_incload.jobs.extract import OpenStream
from airflow_incload.jobs.failures import record_failures
from airflow_incload.jobs.retries import result_or_error, with_retries
from airflow_incload.jobs.table_load import TableLoad, publish_result
from airflow_incload.jobs.unit_state import Member, UnitState

MOST_COMMITS = 3
"""The most commits in one run for tables whose deletes are postponed. A busy source may postpone them every time."""
_DELETES_WAIT = (
    "some deletes wait for the next run: the target's foreign keys allow them only in a commit that writes no rows"
)

Outcome = tuple[TableLoad, LoadResult | Exception]


@dataclass(frozen=True)
class CommitPart:
    """One table's part in a commit."""

    plan: Callable[[Commit, Destination], Header | Start]
    """Reads the rows, and has the commit stage and plan them. Returns what was read."""
    session: Destination | None = None
    """The session on the table's target, if one is already open."""
    inspected: OpenStream | None = None
    """The table's stream, if the source's snapshot was taken before the target was locked."""

    @property
    def is_idle(self) -> bool:
        """Whether it has no rows to write, so that only its position in the change log moves."""
        return bool(self.inspected and self.inspected.idle)


class Supply(ABC):
    """Where a unit's rows come from."""

    failure_kind = "failure"
    """The kind of event under which the ledger records a failure of these loads."""

    def __init__(self, unit: UnitState) -> None:
        self.unit = unit
        self.run = unit.run

    @abstractmethod
    def open(self, stack: ExitStack, snapshots: ExitStack) -> dict[Member, CommitPart]:
        """Get some of the pending tables ready for a commit. ``snapshots`` closes once their rows have been read."""

    def publish(self, read: Header | Start, result: LoadResult) -> LoadResult:
        """Log a table's commit, and write its Variable."""
        return publish_result(self.run, read, result)

    def acknowledge(self) -> None:  # noqa: B027
        """Called last, whatever has happened, so that the sources can discard their change logs."""


class Loader:
    """Loads one unit."""

    def __init__(self, supply: Supply) -> None:
        self.supply = supply
        self.unit = supply.unit
        self.run = supply.run

    def load(self) -> list[Outcome]:
        """Commit until no table is pending, and return each table's result or error.

        Children come before parents, the order in which retention can delete.
        """
        unit = self.unit
        try:
            while pending := unit.pending:
                error = result_or_error(self.run, partial(with_retries, self.run, pending[0].name, self._attempt))
                self._publish()
                if isinstance(error, OutOfLocksError):
                    unit.suspects = unit.size.shrink(unit.suspects)
                if error:
                    unit.fail(unit.suspects, error)
        finally:
            self.supply.acknowledge()
        failed = [(table.load.target, table.load.config.stream, table.error) for table in unit.tables if table.error]
        if failed:
            record_failures(self.run, failed, self.supply.failure_kind)
        return self._outcomes()

    def _outcomes(self) -> list[Outcome]:
        outcomes = []
        for members in self.unit.groups.values():
            for table in reversed(members):
                outcome = table.error or table.result
                assert outcome
                outcomes.append((table.load, outcome))
        return outcomes

    def _attempt(self) -> None:
        """Commit the tables that the supply has ready. The others stay pending, for the next attempt."""
        unit = self.unit
        unit.suspects = unit.pending
        unit.size.written = ()
        with shared_connections(self.run), ExitStack() as stack, ExitStack() as snapshots:
            parts = self.supply.open(stack, snapshots)
            if not parts:
                return
            if all(table.load.target.commits_together(self.run) for table in parts):
                unit.size.written = [table for table, part in parts.items() if not part.is_idle]
                self._commit(parts, snapshots)
            else:
                self._commit_one_by_one(parts, snapshots)

    def _commit_one_by_one(self, parts: dict[Member, CommitPart], snapshots: ExitStack) -> None:
        """Give each table that has rows a commit of its own, and then move the idle tables' positions in one."""
        for table, part in parts.items():
            if not part.is_idle:
                with self.unit.turn_of(table):
                    self._commit({table: part}, ExitStack())  # the snapshot stays open for the tables that follow
        if idle := {table: part for table, part in parts.items() if part.is_idle}:
            self.unit.suspects = list(idle)
            self._commit(idle, snapshots)

    def _commit(self, parts: dict[Member, CommitPart], snapshots: ExitStack) -> None:
        """Read, stage and plan each table's changes, and apply them all in one commit."""
        unit = self.unit
        with ExitStack() as stack:
            sessions = {
                table: part.session or stack.enter_context(table.load.target.open(self.run))
                for table, part in parts.items()
            }
            groups = dict.fromkeys(table.group for table, part in parts.items() if not part.is_idle)
            first, *others = sessions.values()
            commit = first.begin(others, [key for group in groups for key in group.keys])
            if inspected := {table: part.inspected for table, part in parts.items() if part.inspected}:
                self._lock(commit, sessions, inspected)
            advanced: list[tuple[Member, Header | Start, LoadResult]] = []
            reads: dict[Member, Header | Start] = {}
            for table, part in parts.items():
                with unit.turn_of(table):
                    if part.is_idle:
                        stream = inspected[table]
                        result = self._advance(commit, sessions[table], table, stream)
                        advanced.append((table, stream.start, result))
                    else:
                        reads[table] = part.plan(commit, sessions[table])
            planned = list(reads)
            unit.share_out_time()
            results = commit.apply(lambda place: unit.turn_of(planned[place]), snapshots.close)
        written = list(zip(planned, reads.values(), results, strict=True))
        for table, read, result in written + advanced:
            unit.note_commit(table, read, result)
            table.commits += 1
            table.has_postponed_deletes = commit.has_postponed_deletes
            table.is_pending = table.has_postponed_deletes and table.commits < MOST_COMMITS

    def _lock(self, commit: Commit, sessions: dict[Member, Destination], streams: dict[Member, OpenStream]) -> None:
        """Lock the tables, and check that no other run has loaded them since they were inspected.

        If one has, they may hold newer rows than the source's snapshot.
        """
        for table, stream in streams.items():
            if not stream.idle:
                with self.unit.turn_of(table):  # a type that cannot be made fails its own table alone
                    commit.create_types(sessions[table], stream.reader.columns)
        commit.lock()
        for table, stream in streams.items():
            assert stream.status
            if not commit.is_as_inspected(sessions[table], table.load.config.stream, stream.status):
                raise LockTimeoutError(f"Another run has loaded {table.load.target.identity().label} meanwhile.")

    def _advance(self, commit: Commit, session: Destination, table: Member, stream: OpenStream) -> LoadResult:
        """Advance an idle table's position in the change log, so that the source need not keep the log for it."""
        idle = stream.idle
        assert idle and table.consumer
        position = replace(idle.state.position, log=table.consumer.changes[table.name].position)
        moved = replace(idle.state, position=position, read_at=table.consumer.snapshot_time())
        return replace(idle, state=commit.advance(session, moved))

    def _publish(self) -> None:
        """Have the supply publish each commit of the last attempt. An error here fails only that table."""
        committed = self.unit.committed
        self.unit.committed = []
        self.unit.share_out_time()
        for table, read, result in committed:
            seconds = table.stopwatch.total_seconds
            if table.result:
                result = table.result.followed_by(result)
            if table.has_postponed_deletes and table.group.keys and not table.is_pending:
                result = replace(result, notes=(*result.notes, _DELETES_WAIT))
            with table.load.as_caller(self.run):
                try:
                    table.result = self.supply.publish(read, replace(result, seconds=seconds))
                except Exception as error:
                    table.error = error


def only_result(outcomes: Sequence[Outcome]) -> LoadResult:
    """The result of a unit of one table. Raises its error."""
    [(_, outcome)] = outcomes
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
