"""An open SQL target."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from airflow_incload.core import modes
from airflow_incload.core.batch import Batch
from airflow_incload.core.errors import ConfigError, RefusedError
from airflow_incload.core.modes import DedupeOn, LoadOptions
from airflow_incload.core.ports import Reader, Retention, Verdicts
from airflow_incload.core.results import CompactResult, LoadResult, RetentionResult
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import Schema, TableName
from airflow_incload.core.watermark import Position, Stream, StreamState
from airflow_incload.engines import statements
from airflow_incload.engines.database import Database
from airflow_incload.targets.sql import upkeep, witness
from airflow_incload.targets.sql.commit import commit
from airflow_incload.targets.sql.dedupe import dedupe
from airflow_incload.targets.sql.deletes import Deletes
from airflow_incload.targets.sql.ledger import Ledger
from airflow_incload.targets.sql.ledger_tables import EVENTS
from airflow_incload.targets.sql.load import Load
from airflow_incload.targets.sql.modes.append import append, append_higher, append_new
from airflow_incload.targets.sql.modes.history import history
from airflow_incload.targets.sql.modes.replace import replace_all
from airflow_incload.targets.sql.modes.upsert import upsert


class SqlStore:
    """Implements ``core.ports.Store``."""

    def __init__(self, db: Database, name: TableName, keys: Sequence[str], ledger_schema: str | None) -> None:
        self.db, self.name, self.keys = db, db.resolve(name), keys
        self.ledger = Ledger(db, self.name, ledger_schema)

    def state(self, stream: Stream) -> tuple[StreamState | None, bool]:
        self.db.begin_read()
        state, schema = self.ledger.states().get(stream.name), self.db.describe(self.name)
        table = statements.table(self.name, schema.names if schema else ())
        intact = witness.is_intact(self.db, table, schema, state)
        self.db.rollback()
        return state, intact

    def load(self, batch: Batch, options: LoadOptions, source: Reader | None) -> LoadResult:
        began = time.monotonic()
        deletes = Deletes(self.db, self.name, source) if source and options.deletes else None
        load = self._begin(batch, options)
        match options.mode:
            case modes.Upsert() as mode:
                upsert(load, mode, deletes)
            case modes.History() as mode:
                history(load, mode, deletes)
            case modes.Append() as mode:
                append(load, mode)
            case modes.AppendNew() as mode:
                append_new(load, mode)
            case modes.AppendHigher() as mode:
                append_higher(load, mode)
            case modes.Replace() as mode:
                replace_all(load, mode)
            case mode:
                raise RefusedError(f"A SQL target has no mode {type(mode).__name__}; nothing was loaded.")
        return commit(load, began)

    def dedupe(self, batch: Batch, on: DedupeOn, ignore_case: bool) -> Verdicts:
        return dedupe(self._begin(batch, LoadOptions(mode=modes.Upsert(ignore_case=ignore_case))), on)

    def _begin(self, batch: Batch, options: LoadOptions) -> Load:
        self.db.check_target(self.name)
        self.db.admit(batch.header.schema.columns)
        self.db.run.doing(f"waiting for other loads of {self.name.name}")
        self.db.begin_write(self.name)
        self.db.run.doing(f"reading rows for {self.name.name}")
        return Load(self.ledger, self.name, self.keys, batch, options)

    def reset(self, stream: Stream, watermark: Any, by: str | None) -> StreamState:
        self.db.begin_write(self.name)
        before = self.ledger.states()[stream.name]
        state = self.ledger.save(replace(before, load_id=new_id(), position=Position(watermark)), before)
        self.ledger.event("reset", stream.name, {"from": before.position.watermark, "to": watermark, "by": by})
        self.db.commit()
        return state

    def _schema(self) -> Schema:
        if (schema := self.db.describe(self.name)) is None:
            raise ConfigError(f"The target has no table {self.name}. Load it first, or check its name.")
        return schema

    def expire(self, retention: Retention) -> RetentionResult:
        return upkeep.expire(self.ledger, self.name, self._schema(), retention)

    def compacted_at(self) -> datetime | None:
        return self.ledger.table_state().compacted_at

    def compact(self, full: bool) -> CompactResult:
        self._schema()
        return upkeep.compact(self.ledger, self.name, full)

    def record(self, kind: str, stream: Stream | None, detail: dict[str, Any]) -> None:
        if self.ledger.has(EVENTS):
            self.db.begin_write(TableName(EVENTS.name, self.ledger.schema))
            self.ledger.event(kind, stream.name if stream else None, detail)
            self.db.commit()
