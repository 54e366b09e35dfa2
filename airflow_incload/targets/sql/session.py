"""An open SQL target.

Methods import the write path only when they are called, so that a run with no new rows never loads it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any, cast

from airflow_incload.core.batch import Batch, Extraction
from airflow_incload.core.destination import (
    Commit,
    DedupeResult,
    Destination,
    RangeRequest,
    Retention,
    StreamStatus,
    TargetSession,
)
from airflow_incload.core.edits import Edit, SavedEdit
from airflow_incload.core.errors import NoSuchTableError, RefusedError
from airflow_incload.core.load_options import DedupeOn, LoadOptions
from airflow_incload.core.partition import Partition
from airflow_incload.core.ports import Deferred, Reader, RecheckFacts, TargetFacts
from airflow_incload.core.reading import Reading
from airflow_incload.core.recheck import can_compare
from airflow_incload.core.results import (
    CompactResult,
    Counts,
    LoadResult,
    RangeResult,
    ReconcileResult,
    RetentionResult,
)
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import ForeignKey, Kind, Schema, TableName
from airflow_incload.core.strategy import Forecast
from airflow_incload.core.stream import Dataset, Stream
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.sweep import Aim, Sweep
from airflow_incload.core.treatments import Treatments
from airflow_incload.core.watermark import Position
from airflow_incload.ledger.edits import saved_edits
from airflow_incload.ledger.partitions import Partitions
from airflow_incload.ledger.tables import EVENTS
from airflow_incload.targets.sql.status import Findings, examine, examine_together
from airflow_incload.write.idle import is_settled
from airflow_incload.write.read_context import read_context, read_records
from airflow_incload.write.target_table import TargetTable

if TYPE_CHECKING:
    from airflow_incload.corrections.edits import Editor


class SqlSession(TargetSession):
    moves_positions = True

    def __init__(self, table: TargetTable, dataset: Dataset | None = None) -> None:
        self.dataset = dataset
        self._table = table
        self.ledger = table.ledger
        self.db = table.ledger.db
        self.name = table.name

    @property
    def table(self) -> TargetTable:
        return self._table

    def status(self, stream: Stream) -> StreamStatus:
        return self._status(stream, examine(self._table, stream))

    def statuses(self, streams: Sequence[tuple[Destination, Stream]]) -> Iterator[StreamStatus]:
        ours = [(cast("SqlSession", session), stream) for session, stream in streams]
        examined = examine_together([(session._table, stream) for session, stream in ours])
        for (session, stream), findings in zip(ours, examined, strict=True):
            yield session._status(stream, findings)

    def _status(self, stream: Stream, findings: Findings) -> StreamStatus:
        schema = findings.schema
        others = dict(findings.states)
        state = others.pop(stream.name, None)
        appenders = [other for other in others.values() if other.appends and not other.retired]
        any_state = state or next(iter(others.values()), None)
        is_recorded = state.appends if state else bool(appenders)
        target_facts = TargetFacts(
            appenders=appenders,
            keys=self._table.keys,
            assumed_keys=self._assumed_keys(schema, state, others),
            columns=frozenset(schema.names if schema else ()),
            rules=(state and state.rules) or Treatments(),
            children=any_state.schema.children if any_state else (),
            is_empty=findings.is_empty,
            unrecorded_rows=not (is_recorded or findings.is_empty),
            wants_boundary=bool(state and state.appends and not state.delivered),
            rejects=findings.rejects,
            recheck=self._recheck_facts(state),
        )
        if schema and not (state and state.transformed):
            loaded = state.schema.columns if state else {}
            target_facts = replace(target_facts, text_columns=self._text_columns(schema, loaded), loaded=loaded)
        return StreamStatus(state, findings.loss, list(others.values()), target_facts)

    def _recheck_facts(self, state: StreamState | None) -> RecheckFacts:
        if state is None:
            return RecheckFacts(has_table=True)
        keys = None
        if can_compare(state):
            keys = state.schema.keys or self._table.keys
        return RecheckFacts(state.mode.stores_rows, keys)

    def _assumed_keys(
        self, schema: Schema | None, state: StreamState | None, others: Mapping[str, StreamState]
    ) -> list[str] | None:
        """The keys that a load would choose, by their names before any transform."""
        if self._table.has_declared_keys or schema is None:
            return None
        settled = state.schema.keys if state and others else ()
        keys = self.table.keys or settled or schema.key
        renamed = state.schema.renamed if state else {}
        return [renamed.get(name, name) for name in keys]

    def _text_columns(self, schema: Schema, loaded: Mapping[str, Any]) -> frozenset[str]:
        """The target's text columns, except those that stand in for a type it lacks, such as a very long decimal."""
        texts = set()
        for column in schema.columns:
            if column.type.kind is Kind.TEXT and not column.type.inferred:
                texts.add(column.name.lower())
        stand_ins = set()
        for name, type_ in loaded.items():
            is_stored_as_text = name.lower() in texts and type_.kind is not Kind.TEXT
            if is_stored_as_text and self.db.dialect.store_type(type_).kind is Kind.TEXT:
                stand_ins.add(name.lower())
        return frozenset(texts - stand_ins)

    def queue_idle_check(
        self, status: StreamStatus, options: LoadOptions, source: Reader
    ) -> Deferred[LoadResult | None]:
        state = status.state
        if not (state and is_settled(self._table, status, options)):
            return lambda: None
        unchanged = source.queue_idle_check(state)
        return lambda: self._idle_result(state, unchanged())

    def _idle_result(self, state: StreamState, reading: Reading | None) -> LoadResult | None:
        if reading is None:
            return None
        counts = Counts(null_cursors=reading.null_cursors)
        return LoadResult(
            self.name.name, reading.range, counts, state, 0, None, before=state, target=self.dataset, lag=reading.lag
        )

    def keys(self) -> Sequence[str]:
        schema = self.db.catalog.describe(self.name)
        return self.table.keys or (schema.key if schema else ())

    def wait_for_turn(self) -> None:
        self.table.lock()
        self.db.sql.rollback()

    def find_late(self, state: StreamState, keys: Extraction) -> list[Any] | None:
        from airflow_incload.sync import recheck

        return recheck.find_late(self.table, state, keys)

    def may_have_children(self, state: StreamState, column: str, parents: Collection[int]) -> bool:
        from airflow_incload.sync.children import may_have_children

        return may_have_children(self.table, state, column, parents)

    def load(self, batch: Batch, options: LoadOptions, source: Reader | None) -> LoadResult:
        from airflow_incload.targets.sql.commit import SqlCommit

        commit = SqlCommit([self], ())
        commit.plan(self, batch, options, source)
        [result] = commit.apply(lambda place: nullcontext(), lambda: None)
        return result

    def begin(self, others: Sequence[Destination], keys: Sequence[ForeignKey]) -> Commit:
        from airflow_incload.targets.sql.commit import SqlCommit

        return SqlCommit([self, *others], keys)

    @property
    def is_free(self) -> bool:
        return not (self.db.sql.is_closed or self.db.sql.in_transaction)

    def sweep(self, request: RangeRequest, audit: Aim | None = None) -> RangeResult:
        from airflow_incload.sync.sweep_range import sweep_range

        return sweep_range(self.table, request, audit)

    def load_range(self, request: RangeRequest, finishes: bool) -> RangeResult:
        from airflow_incload.sync.first_load import FirstLoadStep

        return FirstLoadStep(self.table, request).take(finishes)

    @property
    def takes_several_writers(self) -> bool:
        return self.db.can.several_writers

    def preview(self, batch: Batch, options: LoadOptions, source: Reader) -> Forecast:
        from airflow_incload.write.migrations.pending import Pending
        from airflow_incload.write.strategy import choose_strategy

        records = read_records(self.table, batch.header.stream.name)
        pending = Pending.of(self.table, batch.header, options, records)
        if pending and pending.lines:
            return Forecast(tuple(pending.preview()))
        strategy = choose_strategy(read_context(self.table, batch.header, options, records), batch, source)
        return Forecast(strategy.schema_changes, strategy)

    def dedupe(self, batch: Batch, on: DedupeOn, ignore_case: bool) -> DedupeResult:
        from airflow_incload.sync.dedupe import dedupe

        return dedupe(self.table, batch, on, ignore_case)

    def reconcile(
        self, stream: Stream, source: Reader, sweep: Sweep, repair: bool, max_delete_share: float | None
    ) -> tuple[ReconcileResult, Sweep]:
        from airflow_incload.sync.reconcile import reconcile

        self._schema()
        return reconcile(self.table, stream, source, sweep, repair, max_delete_share)

    def replay(self, stream: Stream) -> list[LoadResult]:
        from airflow_incload.corrections import rejects

        state = self.status(stream).state
        if state is None:
            return []
        return [self.load(batch, options, None) for batch, options in rejects.replays(self.ledger, self.name, state)]

    def correct_reject(
        self, stream: Stream, reject_id: str, fields: Mapping[str, str | None], by: str | None
    ) -> LoadResult:
        from airflow_incload.corrections import rejects

        return rejects.correct(self.table, stream, reject_id, fields, by)

    def dismiss_reject(self, stream: Stream, reject_id: str, by: str) -> None:
        from airflow_incload.corrections import rejects

        rejects.dismiss(self.table, stream, reject_id, by)

    def reopen_reject(self, stream: Stream, reject_id: str, by: str) -> None:
        from airflow_incload.corrections import rejects

        rejects.reopen(self.table, stream, reject_id, by)

    def reset(self, stream: Stream, watermark: Any, by: str | None) -> StreamState:
        def rewound(was: Position) -> Position:
            return replace(was.rewound_to(watermark), undo=was.undo or was, is_resync=watermark is None)

        return self._set_position(stream, rewound, by)

    def undo_reset(self, stream: Stream, by: str | None) -> StreamState:
        def undone(position: Position) -> Position:
            if position.undo is None:
                raise RefusedError("The stream has run since the rewind, so it can no longer be undone.")
            return position.undo

        return self._set_position(stream, undone, by, "reset_undone")

    def resync(self, stream: Stream, by: str | None) -> StreamState | None:
        from airflow_incload.sync.sweep_range import resync

        return resync(self.table, stream, by)

    def _set_position(
        self, stream: Stream, to: Callable[[Position], Position], by: str | None, event: str = "reset"
    ) -> StreamState:
        self.table.lock()
        before = self.ledger.states()[stream.name]
        state = self.ledger.save(replace(before, load_id=new_id(), position=to(before.position)), before)
        detail = {"from": before.position.watermark, "to": state.position.watermark, "by": by}
        self.ledger.event(event, stream.name, detail)
        self.db.sql.commit()
        return state

    def delete_log(self, before: datetime, by: str) -> int:
        self.table.lock()
        entries = self.ledger.prune_log(before)
        self.ledger.event("log_deletion", None, {"by": by, "entries": entries, "before": before})
        self.db.sql.commit()
        return entries

    def _schema(self) -> Schema:
        if (schema := self.db.catalog.describe(self.name)) is None:
            raise NoSuchTableError(f"The target has no table {self.name}. Load it first, or check its name.")
        return schema

    def _has_no_table(self) -> bool:
        """Whether the table is missing for a good reason: its streams have found no rows yet, or store none."""
        return not self.db.catalog.has_table(self.name) and bool(self.ledger.states())

    def expire(self, retention: Retention) -> RetentionResult:
        from airflow_incload.maintenance.retention import Expiry

        table = self.table
        schema = None if self._has_no_table() else self._schema()
        return Expiry(table, schema, retention).run()

    def compacted_at(self) -> datetime | None:
        return self.ledger.table_state().compacted_at

    def compact(self, full: bool) -> CompactResult:
        from airflow_incload.maintenance.compaction import compact

        if self._has_no_table():
            return CompactResult(self.name.name, skipped="its loads have stored no rows")
        self._schema()
        return compact(self.table, full)

    def partitions(self) -> list[Partition]:
        return Partitions(self.ledger).list()

    def rename(self, old_name: str, old_stream: str, stream: Stream) -> bool:
        from airflow_incload.maintenance.table_rename import rename_table

        return rename_table(self.table, old_name, old_stream, stream)

    def edits(self) -> list[SavedEdit]:
        return saved_edits(self.ledger)

    def save_edits(self, edits: Sequence[Edit], mask_key: str | None = None) -> list[SavedEdit]:
        return self._editor(mask_key).save(edits)

    def revert_edits(self, edits: Sequence[Edit]) -> list[SavedEdit]:
        return self._editor().revert(edits)

    def _editor(self, mask_key: str | None = None) -> Editor:
        from airflow_incload.corrections.edits import Editor

        self.table.lock()
        return Editor(self.table, self._schema(), mask_key)

    def record(self, kind: str, stream: Stream | None, detail: dict[str, Any]) -> None:
        if self.ledger.has(EVENTS):
            self.db.sql.begin_write(TableName(EVENTS.name, self.ledger.schema))
            self.ledger.event(kind, stream.name if stream else None, detail)
            self.db.sql.commit()
