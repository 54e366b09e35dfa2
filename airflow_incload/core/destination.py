"""The contracts between jobs and the targets that they load. ``ports.py`` has those of sources."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from airflow_incload.core.batch import Batch, Extraction
from airflow_incload.core.edits import Edit, SavedEdit
from airflow_incload.core.errors import RefusedError
from airflow_incload.core.facts import Loss
from airflow_incload.core.instances import Instance
from airflow_incload.core.load_options import DedupeOn, LoadOptions
from airflow_incload.core.partition import Partition
from airflow_incload.core.ports import Connector, Deferred, Reader, TargetFacts
from airflow_incload.core.results import CompactResult, LoadResult, RangeResult, ReconcileResult, RetentionResult
from airflow_incload.core.run import Run
from airflow_incload.core.schema import Column, ForeignKey, Schema, TableName
from airflow_incload.core.services import Services
from airflow_incload.core.strategy import Forecast
from airflow_incload.core.stream import Stream
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.summary import Summary
from airflow_incload.core.sweep import Aim, Sweep
from airflow_incload.core.words import counted

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True, kw_only=True)
class Retention:
    """What to delete: rows by a column's age, whole partitions, log entries, or several of these."""

    column: str | None = None
    cutoff: datetime | None = None
    partitions: int | datetime | None = None
    """How many partitions to keep, or the time since which a partition must have been loaded to be kept."""
    log_cutoff: datetime | None = None
    chunk_rows: int = 50_000
    dry_run: bool = False
    allow_empty: bool = False

    def __str__(self) -> str:
        rules = [f"{self.column} < {self.cutoff:%Y-%m-%d %H:%M:%SZ}"] if self.cutoff else []
        if isinstance(self.partitions, datetime):
            rules.append(f"partitions from before {self.partitions:%Y-%m-%d %H:%M:%SZ}")
        elif self.partitions is not None:
            rules.append(f"all but the last {counted(self.partitions, 'partition')}")
        return " and ".join(rules) or "the log"


class Target(Connector):
    show_rows = False
    """Whether the UI may show the table's row values."""
    exclusive = False
    """Whether a second source for the table is refused."""
    keys_are_inferred = False
    """Whether ``keys`` come from a default or a unique index, and were not declared for this table.

    If so, a load fails rather than merge rows that have the same keys.
    """

    @abstractmethod
    def open(self, run: Run, *, writable: bool = True) -> AbstractContextManager[TargetSession]: ...

    def commits_together(self, run: Run) -> bool:
        """Whether several tables of one connection can be loaded in one commit."""
        return False

    def summary(self, run: Run, stream: str) -> Summary:
        """What the table's ledger shows of a stream."""
        return Summary()

    def instance(self, run: Run) -> Instance:
        """Identifies the copy of the database or folder that holds the table. All of a pipeline's tables share it."""
        return Instance.of(self.identity().place.rpartition("/")[0])

    @property
    def schema_key(self) -> Hashable:
        """A value that is equal for targets whose ``create_schema`` would create the same schema."""
        return None

    def create_schema(self, run: Run) -> None:
        """Create the schema of the table and of its ledger. If that fails, the table's load reports it."""

    def foreign_keys(self, run: Run, others: Sequence[Target]) -> tuple[list[ForeignKey], list[TableName]]:
        """The foreign keys that involve this table or ``others``, and each table's name as those keys have it."""
        return [], []

    def lock_key(self, services: Services) -> str:
        """A value that is equal for targets that cannot be loaded at the same time."""
        return self.identity().place

    def scratch(self, run: Run, name: str) -> AbstractContextManager[Callable[[str], Target]]:
        """For the selftest: make a new schema, folder or namespace of that name, and remove it after the block.

        Yields a function that takes a table name, and returns a copy of this target for that table in the new place.
        The ledger of those tables is stored there too.
        """
        raise RefusedError(f"{type(self).__name__} has no scratch method, which the selftest needs.")

    def read_rows(self, run: Run) -> pa.Table | None:
        """The whole table as any other reader sees it, in any order. None if there is no such table."""
        raise RefusedError(f"{type(self).__name__} has no read_rows method, which the selftest needs.")


@dataclass(frozen=True)
class DedupeResult:
    """What a dedupe found."""

    schema: Schema
    """The batch's schema, with the key that the remaining rows are unique on."""
    dropped: Iterator[pa.RecordBatch]
    """The rows to drop, in order.

    ``row`` counts from 0. ``duplicate`` is true for a repeat within the batch, and false for a row that the table
    already has.
    """
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class StreamStatus:
    """What a target knows of a stream."""

    state: StreamState | None
    loss: Loss | None
    others: Sequence[StreamState]
    """The other streams of its table."""
    target_facts: TargetFacts


@dataclass(frozen=True)
class RangeRequest:
    """Asks a target for the next step of a stream's sweep, or of its first load in ranges."""

    stream: Stream
    source: Reader
    options: LoadOptions


Turn: TypeAlias = Callable[[int], AbstractContextManager[None]]
"""Takes a table's index in a commit of several tables, and returns the context in which to work on that table."""


class Commit(ABC):
    """One commit of a target. Plan each of its tables, parents first, and then apply the plans."""

    has_postponed_deletes = False
    """Set by ``apply`` if some deletes must wait for another commit."""

    def create_types(self, session: Destination, columns: Sequence[Column]) -> None:  # noqa: B027
        """Create the types that a table's columns need. Call it before ``lock``."""

    def lock(self) -> None:  # noqa: B027
        """Lock these tables against other loads. If this is not called, the first ``plan`` takes the locks."""

    def is_as_inspected(self, session: Destination, stream: Stream, status: StreamStatus) -> bool:
        """Whether no stream of this source has loaded the table since ``status`` was read.

        A target that has no lock checks this when it commits.
        """
        return True

    @abstractmethod
    def plan(self, session: Destination, batch: Batch, options: LoadOptions, source: Reader | None) -> None:
        """Stage the batch and plan its changes. ``source`` is asked for deletes."""

    def plan_repair(
        self, session: Destination, stream: Stream, source: Reader, max_delete_share: float | None
    ) -> ReconcileResult:
        """Compare the table with its source, and plan to fix the differences."""
        raise NotImplementedError

    def advance(self, session: Destination, state: StreamState) -> StreamState:
        """Store the new position of a stream that has no rows to load."""
        raise NotImplementedError

    @abstractmethod
    def apply(self, turn_of: Turn, done_reading: Callable[[], None]) -> list[LoadResult]:
        """Commit rows, states and log entries together, or nothing. Returns a result for each plan.

        :param done_reading: Called as soon as no more rows are needed from the sources.
        """


class CommitOfOneTable(Commit):
    """For a target that loads a batch in one step, so that it can start over if another writer commits first."""

    def __init__(self) -> None:
        self._loads: list[Callable[[], LoadResult]] = []

    def plan(self, session: Destination, batch: Batch, options: LoadOptions, source: Reader | None) -> None:
        self._loads.append(partial(session.load, batch, options, source))

    def apply(self, turn_of: Turn, done_reading: Callable[[], None]) -> list[LoadResult]:
        return [load() for load in self._loads]


class Destination(ABC):
    """What the loader needs of an open target: to inspect one table and its ledger, commit to them and sweep them."""

    moves_positions: ClassVar[bool] = False
    """Whether its commits can ``advance`` the streams of many tables that have no rows to load."""

    @abstractmethod
    def status(self, stream: Stream) -> StreamStatus: ...

    def statuses(self, streams: Sequence[tuple[Destination, Stream]]) -> Iterator[StreamStatus]:
        """The status of each stream, in sessions that share this one's connection.

        A stream's error is raised when the iterator reaches that stream.
        """
        return (session.status(stream) for session, stream in streams)

    @abstractmethod
    def queue_idle_check(
        self, status: StreamStatus, options: LoadOptions, source: Reader
    ) -> Deferred[LoadResult | None]:
        """Queue a check of whether the load is sure to change nothing, so that it can be skipped.

        The returned function gives the load's result if so, and otherwise None. It may be called after the session is
        closed.
        """

    @abstractmethod
    def keys(self) -> Sequence[str]:
        """The keys declared on the target, else the table's primary key."""

    @abstractmethod
    def find_late(self, state: StreamState, keys: Extraction) -> list[Any] | None:
        """See ``RecheckFacts.find_late``. Writes nothing."""

    def may_have_children(self, state: StreamState, column: str, parents: Collection[int]) -> bool:
        """See ``TargetFacts.may_have_children``. Writes nothing."""
        return True

    @property
    def is_free(self) -> bool:
        """Whether the destination can be queried now. It cannot once it is closed, or in the middle of a commit."""
        return False

    @abstractmethod
    def preview(self, batch: Batch, options: LoadOptions, source: Reader) -> Forecast:
        """How the batch would be loaded. It fetches no rows, and raises if the load would refuse its columns."""

    @abstractmethod
    def wait_for_turn(self) -> None:
        """Wait until no load holds the table's lock."""

    def begin(self, others: Sequence[Destination], keys: Sequence[ForeignKey]) -> Commit:
        """Start a commit of this table and, if the target ``commits_together``, of ``others``.

        ``keys`` are the foreign keys between them.
        """
        return CommitOfOneTable()

    @abstractmethod
    def load(self, batch: Batch, options: LoadOptions, source: Reader | None) -> LoadResult:
        """Commit rows, state and log entry together, or nothing. ``source`` is asked for deletes."""

    @abstractmethod
    def sweep(self, request: RangeRequest, audit: Aim | None = None) -> RangeResult:
        """Commit the next range of the stream's sweep or, with ``audit``, of its audit."""

    def load_range(self, request: RangeRequest, finishes: bool) -> RangeResult:
        """Copy the next range of a first load. With ``finishes``, publish the table once no range is left."""
        raise NotImplementedError

    @property
    def takes_several_writers(self) -> bool:
        """Whether ranges of one first load can be copied at the same time."""
        return False

    @abstractmethod
    def record(self, kind: str, stream: Stream | None, detail: dict[str, Any]) -> None:
        """Record an event other than a load, such as a failure. It does nothing if there is no ledger yet."""


class TargetSession(Destination):
    """A destination that also supports maintenance, such as resets and retention.

    An operation that this kind of target does not support raises RefusedError.
    """

    @abstractmethod
    def dedupe(self, batch: Batch, on: DedupeOn, ignore_case: bool) -> DedupeResult:
        """Find repeats within the batch, and rows that the table holds. Writes nothing."""

    @abstractmethod
    def reset(self, stream: Stream, watermark: Any, by: str | None) -> StreamState:
        """Move the watermark of a stream that has a state. None is the beginning."""

    @abstractmethod
    def undo_reset(self, stream: Stream, by: str | None) -> StreamState: ...

    @abstractmethod
    def resync(self, stream: Stream, by: str | None) -> StreamState | None:
        """Have the stream's next load compare every row. None if the stream has no state."""

    @abstractmethod
    def delete_log(self, before: datetime, by: str) -> int: ...

    @abstractmethod
    def expire(self, retention: Retention) -> RetentionResult: ...

    @abstractmethod
    def compacted_at(self) -> datetime | None: ...

    @abstractmethod
    def compact(self, full: bool) -> CompactResult: ...

    @abstractmethod
    def partitions(self) -> list[Partition]:
        """The table's partitions, the latest first."""

    def reconcile(
        self, stream: Stream, source: Reader, sweep: Sweep, repair: bool, max_delete_share: float | None
    ) -> tuple[ReconcileResult, Sweep]:
        """Compare the sweep's next range. Returns what was found there, and the sweep after it."""
        raise self._cannot("be reconciled")

    def replay(self, stream: Stream) -> list[LoadResult]:
        raise self._cannot("replay rejected rows")

    def correct_reject(
        self, stream: Stream, reject_id: str, fields: Mapping[str, str | None], by: str | None
    ) -> LoadResult:
        raise self._cannot("replay rejected rows")

    def dismiss_reject(self, stream: Stream, reject_id: str, by: str) -> None:
        raise self._cannot("dismiss rejected rows")

    def reopen_reject(self, stream: Stream, reject_id: str, by: str) -> None:
        raise self._cannot("reopen rejected rows")

    def rename(self, old_name: str, old_stream: str, stream: Stream) -> bool:
        """Rename the table ``old_name`` to this target's name, in the ledger too.

        False if that is no longer possible.
        """
        raise self._cannot("be renamed")

    def edits(self) -> list[SavedEdit]:
        return []

    def save_edits(self, edits: Sequence[Edit], mask_key: str | None = None) -> list[SavedEdit]:
        raise self._cannot("keep edits")

    def revert_edits(self, edits: Sequence[Edit]) -> list[SavedEdit]:
        raise self._cannot("keep edits")

    def _cannot(self, what: str) -> RefusedError:
        return RefusedError(f"Only a SQL target can {what}; nothing was changed.")
