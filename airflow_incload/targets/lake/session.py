"""An open lake target."""

from __future__ import annotations

from airflow_incload.core.batch import Batch
from airflow_incload.core.destination import Retention, StreamStatus
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.core.ports import Deferred, Reader
from airflow_incload.core.results import CompactResult, LoadResult, RetentionResult
from airflow_incload.core.run import log
from airflow_incload.core.words import counted
from airflow_incload.targets.lake.database import LakeDatabase
from airflow_incload.targets.working_copy.session import CopySession


class LakeSession(CopySession):
    db: LakeDatabase
    moves_positions = False

    def queue_idle_check(
        self, status: StreamStatus, options: LoadOptions, source: Reader
    ) -> Deferred[LoadResult | None]:
        self._retrying(self.db.sql.move_exposed_ledger)
        return super().queue_idle_check(status, options, source)

    def load(self, batch: Batch, options: LoadOptions, source: Reader | None) -> LoadResult:
        self._retrying(self.db.sql.move_exposed_ledger)
        self.db.sql.incoming = batch.header.schema.columns
        return super().load(batch, options, source)

    def _has_no_table(self) -> bool:
        with self.db.sql.table.errors():
            if super()._has_no_table():
                return True
            return not self.db.sql.copy.columns and self.db.sql.table.had_empty_start()

    def expire(self, retention: Retention) -> RetentionResult:
        result = super().expire(retention)
        if not retention.dry_run:
            self._vacuum()
        return result

    def compact(self, full: bool) -> CompactResult:
        result = super().compact(full)
        self._vacuum()
        return result

    def _vacuum(self) -> None:
        self.db.run.doing(f"vacuuming {self.name}")
        with self.db.sql.table.errors():
            deleted = self._retrying(self.db.sql.table.vacuum)
        log.info("%s: vacuumed %s", self.name, counted(deleted, "file"))
