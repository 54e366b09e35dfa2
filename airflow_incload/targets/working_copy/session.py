"""An open working copy. It works as a SQL target does, and repeats a step if another writer commits first."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, ParamSpec, TypeVar

import pyarrow as pa

from airflow_incload.core.batch import Batch, Chunks
from airflow_incload.core.destination import Commit, Destination, RangeRequest, Retention, TargetSession
from airflow_incload.core.edits import Edit, SavedEdit
from airflow_incload.core.errors import ConflictError, TransientError
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.core.ports import Reader
from airflow_incload.core.results import CompactResult, LoadResult, RangeResult, ReconcileResult, RetentionResult
from airflow_incload.core.run import log
from airflow_incload.core.schema import ForeignKey
from airflow_incload.core.spool import Spool
from airflow_incload.core.stream import Stream
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.sweep import Aim, Sweep
from airflow_incload.ledger.ledger import Ledger
from airflow_incload.ledger.tables import LedgerTable
from airflow_incload.targets.sql.session import SqlSession
from airflow_incload.targets.working_copy.database import CopyDatabase
from airflow_incload.write.target_table import TargetTable

P = ParamSpec("P")
T = TypeVar("T")
TRIES = 20


class CopyLedger(Ledger):
    def has(self, which: LedgerTable) -> bool:
        """Not cached, since a first load that loses a race also loses the ledger tables that it created."""
        self._present.clear()
        return super().has(which)


class CopySession(SqlSession):
    db: CopyDatabase

    @property
    def table(self) -> TargetTable:
        """The table has no primary key, so the default keys are those that earlier loads recorded in the ledger."""
        declared = super().table
        if declared.keys:
            return declared
        keyed = (state for state in self.ledger.states().values() if _has_one_row_for_each_key(state))
        keys = next((state.schema.keys for state in keyed), ())
        return replace(declared, keys=keys, keys_are_inferred=True)

    def _retrying(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        for tried in range(TRIES):
            try:
                return work(*args, **kwargs)
            except ConflictError:
                log.info("%s: another writer committed first; trying again on the new version", self.name)
                self.db.sql.start_over()
                self.db.run.sleep(random.uniform(0, 0.1 * tried))
        raise TransientError(f"{self.name}: other writers committed first {TRIES} times in a row; nothing was changed.")

    def load(self, batch: Batch, options: LoadOptions, source: Reader | None) -> LoadResult:
        return self._retrying(super().load, replace(batch, chunks=_RepeatableChunks(batch.chunks)), options, source)

    def begin(self, others: Sequence[Destination], keys: Sequence[ForeignKey]) -> Commit:
        return TargetSession.begin(self, others, keys)

    def reconcile(
        self, stream: Stream, source: Reader, sweep: Sweep, repair: bool, max_delete_share: float | None
    ) -> tuple[ReconcileResult, Sweep]:
        return self._retrying(super().reconcile, stream, source, sweep, repair, max_delete_share)

    def sweep(self, request: RangeRequest, audit: Aim | None = None) -> RangeResult:
        return self._retrying(super().sweep, request, audit)

    def resync(self, stream: Stream, by: str | None) -> StreamState | None:
        return self._retrying(super().resync, stream, by)

    def reset(self, stream: Stream, watermark: Any, by: str | None) -> StreamState:
        return self._retrying(super().reset, stream, watermark, by)

    def undo_reset(self, stream: Stream, by: str | None) -> StreamState:
        return self._retrying(super().undo_reset, stream, by)

    def delete_log(self, before: datetime, by: str) -> int:
        return self._retrying(super().delete_log, before, by)

    def save_edits(self, edits: Sequence[Edit], mask_key: str | None = None) -> list[SavedEdit]:
        return self._retrying(super().save_edits, edits, mask_key)

    def revert_edits(self, edits: Sequence[Edit]) -> list[SavedEdit]:
        return self._retrying(super().revert_edits, edits)

    def record(self, kind: str, stream: Stream | None, detail: dict[str, Any]) -> None:
        self._retrying(super().record, kind, stream, detail)

    def expire(self, retention: Retention) -> RetentionResult:
        return self._retrying(self._expire_at_once, retention)

    def _expire_at_once(self, retention: Retention) -> RetentionResult:
        with self.db.sql.as_one_commit():
            result = super().expire(retention)
        if not retention.dry_run:
            self.db.sql.commit()
        return result

    def compact(self, full: bool) -> CompactResult:
        return self._retrying(super().compact, full)


class _RepeatableChunks:
    """Spools the chunks so that a retry can read them again, since a source gives them only once."""

    def __init__(self, chunks: Chunks) -> None:
        self._taken = Spool()
        self._rest = iter(chunks)
        self._error: Exception | None = None

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        yield from self._taken
        if self._error:  # otherwise a retry would load the rows before the error as the whole batch
            raise self._error
        try:
            for chunk in self._rest:
                self._taken.add(chunk)
                yield chunk
        except Exception as error:
            self._error = error
            raise


def _has_one_row_for_each_key(state: StreamState) -> bool:
    mode = state.mode_class
    return mode.needs_keys and not (mode.keeps_history or state.appends)
