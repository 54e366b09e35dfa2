"""An open table of a warehouse."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import ParamSpec, TypeVar, cast

from airflow_incload.core.destination import Commit, CommitOfOneTable, Destination, StreamStatus, Target, Turn
from airflow_incload.core.errors import ConflictError, IncloadError, LockTimeoutError, PermanentError
from airflow_incload.core.results import LoadResult
from airflow_incload.core.schema import ForeignKey
from airflow_incload.core.stream import Stream
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.summary import Summary
from airflow_incload.targets.sql.summaries import summaries_in
from airflow_incload.targets.warehouse.connection import WarehouseConnection
from airflow_incload.targets.warehouse.database import WarehouseDatabase
from airflow_incload.targets.warehouse.renaming import rename_table
from airflow_incload.targets.warehouse.requests import StoredTable
from airflow_incload.targets.warehouse.schema import OpenSchema
from airflow_incload.targets.working_copy.session import CopySession
from airflow_incload.write.sentinels import SentinelCheck
from airflow_incload.write.state import frees_no_log

P = ParamSpec("P")
T = TypeVar("T")


class WarehouseSession(CopySession):
    """The session inspects again before reporting a loss or an error, since reads and inspections share no snapshot."""

    db: WarehouseDatabase

    def _retrying(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        def confirmed() -> T:
            try:
                return work(*args, **kwargs)
            except PermanentError:
                if self._has_moved():
                    raise ConflictError(f"{self.name}: another writer committed first.") from None
                raise

        return super()._retrying(confirmed)

    def _has_moved(self) -> bool:
        with suppress(IncloadError):
            return self.db.sql.has_moved()
        return False

    def status(self, stream: Stream) -> StreamStatus:
        status = super().status(stream)
        while status.loss and self._has_moved():
            status = super().status(stream)
        return status

    def statuses(self, streams: Sequence[tuple[Destination, Stream]]) -> Iterator[StreamStatus]:
        ours = [(cast("WarehouseSession", session), stream) for session, stream in streams]
        for session, stream in ours:
            with suppress(IncloadError, ValueError):  # status() raises it again when it reaches this table
                session.expect_sentinels(stream.name)
        for session, stream in ours:
            yield session.status(stream)

    def expect_sentinels(self, stream: str) -> None:
        """Queue the check for the stream's sentinels, so that it shares a request with other tables' checks."""
        sentinels = SentinelCheck(self.db, self.name, self.db.catalog.describe(self.name))
        state = self.ledger.states().get(stream)
        if state:
            sentinels.queue_is_intact(state)
        if not (state and state.sentinels):
            sentinels.queue_is_empty()

    def summaries(self, targets: Mapping[str, Target]) -> dict[str, Summary]:
        with self.db.sql.newest_entries_only():
            return summaries_in(self, targets)

    def rename(self, old_name: str, old_stream: str, stream: Stream) -> bool:
        return rename_table(self.db.sql, old_name, old_stream, stream)

    def begin(self, others: Sequence[Destination], keys: Sequence[ForeignKey]) -> Commit:
        return WarehouseCommit()


class WarehouseCommit(CommitOfOneTable):
    """It loads one table, or moves the positions of many in one request for each schema."""

    def __init__(self) -> None:
        super().__init__()
        self._moved: list[WarehouseSession] = []

    def advance(self, session: Destination, state: StreamState) -> StreamState:
        opened = cast("WarehouseSession", session)
        before = opened.ledger.states()[state.stream.name]
        if before.revision != state.revision:
            raise LockTimeoutError(f"Another run has loaded {opened.name} meanwhile.")
        if frees_no_log(before, state):
            return before
        self._moved.append(opened)
        return opened.ledger.save(state, before)

    def apply(self, turn_of: Turn, done_reading: Callable[[], None]) -> list[LoadResult]:
        by_schema = defaultdict[OpenSchema, list[WarehouseConnection]](list)
        for session in self._moved:
            by_schema[session.db.sql.schema].append(session.db.sql)
        for schema, connections in by_schema.items():
            ledgers: list[tuple[StoredTable, str]] = []
            for sql in connections:
                ledgers.append((sql.copy.table, sql.copy.ledger.text()))
                sql.start_over()
            try:
                schema.warehouse.amend(ledgers)
            except ConflictError as error:
                raise LockTimeoutError(str(error)) from None
        return super().apply(turn_of, done_reading)
