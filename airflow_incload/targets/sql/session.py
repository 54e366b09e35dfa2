"""An open SQL target."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from airflow_incload.core import modes
from airflow_incload.core.batch import Batch, Header
from airflow_incload.core.edits import Edit, SavedEdit
from airflow_incload.core.errors import ConfigError, RefusedError
from airflow_incload.core.modes import LOAD_NUMBER, DedupeOn, LoadOptions
from airflow_incload.core.partition import IntoPartition, Partition
from airflow_incload.core.ports import DedupeResult, Destination, Reader, Retention, TargetSession
from airflow_incload.core.results import CompactResult, LoadResult, ReconcileResult, RetentionResult
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import Kind, Schema, TableName
from airflow_incload.core.watermark import Position, Start, Stream, StreamState
from airflow_incload.engines import statements
from airflow_incload.targets.sql import maintenance, sentinels
from airflow_incload.targets.sql.commit import commit
from airflow_incload.targets.sql.dedupe import dedupe
from airflow_incload.targets.sql.deletes import Deletes, filter_on_target
from airflow_incload.targets.sql.edits import KEEP_EDITS, Edits, saved_edits
from airflow_incload.targets.sql.ledger_tables import EVENTS
from airflow_incload.targets.sql.load import Load, TargetTable
from airflow_incload.targets.sql.modes.append import append, append_higher, append_new
from airflow_incload.targets.sql.modes.history import history
from airflow_incload.targets.sql.modes.replace import replace_all
from airflow_incload.targets.sql.modes.unshaped import load_nothing
from airflow_incload.targets.sql.modes.upsert import upsert
from airflow_incload.targets.sql.partitions import Partitions
from airflow_incload.targets.sql.reconcile import Reconciliation, checked_as, loaded_up_to
from airflow_incload.targets.sql.replay import replays
from airflow_incload.targets.sql.tracking import next_number


class SqlSession(TargetSession):
    def __init__(self, table: TargetTable) -> None:
        self.table, self.ledger, self.db, self.name = table, table.ledger, table.ledger.db, table.name

    def state(self, stream: Stream) -> tuple[StreamState | None, bool]:
        self.db.sql.begin_read()
        state, schema = self.ledger.states().get(stream.name), self.db.catalog.describe(self.name)
        intact = sentinels.is_intact(
            self.db, statements.table(self.name, schema.names if schema else ()), schema, state
        )
        self.db.sql.rollback()
        return state, intact

    def destination(self, state: StreamState | None) -> Destination:
        self.db.sql.begin_read()
        schema = self.db.catalog.describe(self.name)
        self.db.sql.rollback()
        if schema is None or (state and state.transformed):
            return Destination()
        loaded = state.columns if state else {}
        texts = {c.name.lower() for c in schema.columns if c.type.kind is Kind.TEXT and not c.type.inferred}
        # An engine keeps in text what it has no type for, such as a very long decimal.
        stand_ins = {
            name.lower()
            for name, type_ in loaded.items()
            if type_.kind is not Kind.TEXT and self.db.dialect.store_type(type_).kind is Kind.TEXT
        }
        return Destination(text_columns=frozenset(texts - stand_ins), loaded=loaded)

    def load(self, batch: Batch, options: LoadOptions, source: Reader | None) -> LoadResult:
        began = time.monotonic()
        deletes = Deletes(self.db, self.name, source) if source and options.deletes else None
        load = self._begin(batch, options)
        changed = {*load.layout.source_names(load.layout.keys)} & {*batch.header.reading.derived}
        if deletes and changed:
            raise RefusedError(
                f"{self.name.name}: the transform changes the key {min(changed)}, so deletes would not find the "
                "table's rows in the source. Change the key in the source's query instead; nothing was loaded."
            )
        match options.mode:
            case _ if not batch.header.schema.columns:
                load_nothing(load)
            case modes.Upsert():
                upsert(load, deletes)
            case modes.History() as mode:
                history(load, mode, deletes)
            case modes.Append():
                append(load)
            case modes.AppendNew() as mode:
                append_new(load, mode)
            case modes.AppendHigher() as mode:
                append_higher(load, mode)
            case modes.Replace() as mode:
                replace_all(load, mode)
            case IntoPartition() as mode:
                from airflow_incload.targets.sql.modes.partition import into_partition  # profiles import pandas

                into_partition(load, mode)
            case mode:
                raise RefusedError(f"A SQL target has no mode {type(mode).__name__}; nothing was loaded.")
        return commit(load, began)

    def preview(self, header: Header, options: LoadOptions) -> list[str]:
        load = Load(self.table, Batch(header, ()), replace(options, max_rejects=0))
        columns = ", ".join(f"{column.name} {column.type}" for column in load.layout.columns)
        return load.layout.changes if load.existing else [f"new table ({columns})"]

    def dedupe(self, batch: Batch, on: DedupeOn, ignore_case: bool) -> DedupeResult:
        return dedupe(self._begin(batch, LoadOptions(mode=modes.Upsert(ignore_case=ignore_case))), on)

    def _begin(self, batch: Batch, options: LoadOptions) -> Load:
        self.db.catalog.check_target(self.name)
        if enums := [column for column in batch.header.schema.columns if column.type.labels]:
            existing = self.db.catalog.describe(self.name) or Schema(())
            self.db.catalog.admit(
                [each for each in enums if (existing.find(each.name) or each).type.native == each.type.native]
            )
        self._lock()
        self.db.run.doing(f"reading rows for {self.name.name}")
        return Load(self.table, batch, options)

    def _lock(self) -> None:
        self.db.run.doing(f"waiting for other loads of {self.name.name}")
        self.db.sql.begin_write(self.name)
        if not self.db.can.locks:
            self.ledger.hold()

    def reconcile(self, stream: Stream, source: Reader, repair: bool, max_delete_share: float) -> ReconcileResult:
        began = time.monotonic()
        self._schema()
        source_filter = filter_on_target(self.db, self.name, source.scope)
        self._lock()  # before the source's snapshot, so that the table has nothing newer than that
        state, mode = checked_as(self.name.name, stream, self.ledger.states())
        audit = source.audit(loaded_up_to(state) if state else None)
        start = Start(state.position, state.revision, state.load_id) if state else Start()
        header = Header(new_id(), stream, source.definition, start, audit.schema, audit.reading, new_id(), repairs=True)
        load = Load(self.table, Batch(header, ()), LoadOptions(mode=mode, max_delete_share=max_delete_share))
        reconciliation = Reconciliation(load, audit, source_filter)
        result = reconciliation.result()
        audit.close()
        if not repair or result.agrees:
            self.db.sql.rollback()
            return result
        reconciliation.repair()
        commit(load, began)
        return replace(result, repaired=not load.counts.rejected or reconciliation.knows_rejects)

    def replay(self, stream: Stream) -> list[LoadResult]:
        state, _ = self.state(stream)
        return [self.load(batch, options, None) for batch, options in (replays(self.ledger, state) if state else ())]

    def reset(self, stream: Stream, watermark: Any, by: str | None) -> StreamState:
        self._lock()
        before = self.ledger.states()[stream.name]
        state = self.ledger.save(replace(before, load_id=new_id(), position=Position(watermark)), before)
        self.ledger.event("reset", stream.name, {"from": before.position.watermark, "to": watermark, "by": by})
        self.db.sql.commit()
        return state

    def _schema(self) -> Schema:
        if (schema := self.db.catalog.describe(self.name)) is None:
            raise ConfigError(f"The target has no table {self.name}. Load it first, or check its name.")
        return schema

    def _has_no_table(self) -> bool:
        """Rightly so: its streams have found nothing yet, or store no rows."""
        return not self.db.catalog.has_table(self.name) and bool(self.ledger.states())

    def expire(self, retention: Retention) -> RetentionResult:
        return maintenance.expire(self.ledger, self.name, None if self._has_no_table() else self._schema(), retention)

    def compacted_at(self) -> datetime | None:
        return self.ledger.table_state().compacted_at

    def compact(self, full: bool) -> CompactResult:
        if self._has_no_table():
            return CompactResult(self.name.name, skipped="its loads have stored no rows")
        self._schema()
        return maintenance.compact(self.ledger, self.name, full)

    def partitions(self) -> list[Partition]:
        return Partitions(self.ledger).list()

    def edits(self) -> list[SavedEdit]:
        return saved_edits(self.ledger)

    def row_key(self) -> Sequence[str]:
        """The columns by which an edit names a row."""
        loaded_by = next((state.keys for state in self.ledger.states().values() if state.keys), ())
        return loaded_by or self.table.keys or self._schema().key

    def save_edits(self, edits: Sequence[Edit]) -> list[SavedEdit]:
        editor, stamp = self._editor()
        streams = [state for state in self.ledger.states().values() if not state.retired]
        if other := next((state.mode for state in streams if state.mode not in KEEP_EDITS), None):
            raise RefusedError(f"{self.name.name} is loaded with {other}, which cannot keep edits; nothing was saved.")
        saved = editor.save(edits, [state.cursor for state in streams if state.cursor], stamp)
        self.db.sql.commit()
        return saved

    def revert_edits(self, edits: Sequence[Edit]) -> list[SavedEdit]:
        editor, stamp = self._editor()
        reverted = editor.revert(edits, stamp)
        self.db.sql.commit()
        return reverted

    def _editor(self) -> tuple[Edits, dict[Any, Any]]:
        self._lock()
        schema = self._schema()
        if not (keys := self.row_key()):
            raise ConfigError(f"{self.name.name} has no primary key to name a row by. Set keys on the target.")
        table = statements.table(self.name, schema.names)
        stamp: dict[Any, Any] = (
            {table.c[LOAD_NUMBER]: next_number(self.db, table, True)} if LOAD_NUMBER in table.c else {}
        )
        for state in self.ledger.states().values():  # or MySQL's ON UPDATE would move it
            if (
                state.cursor
                and (cursor := schema.find(state.cursor))
                and not (cursor.fixed or cursor.generated or cursor.name in keys)
            ):
                stamp.setdefault(table.c[cursor.name], table.c[cursor.name])
        return Edits(self.ledger, table, schema, keys), stamp

    def record(self, kind: str, stream: Stream | None, detail: dict[str, Any]) -> None:
        if self.ledger.has(EVENTS):
            self.db.sql.begin_write(TableName(EVENTS.name, self.ledger.schema))
            self.ledger.event(kind, stream.name if stream else None, detail)
            self.db.sql.commit()
