"""A stream's status, with the other facts that the pages show about it."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime, timedelta

from airflow_incload.bridge.signals import lag
from airflow_incload.core.activity import Activity
from airflow_incload.core.schema import Kind
from airflow_incload.core.stored import tag
from airflow_incload.core.watermark import StandaloneCheckpoint, StreamState
from airflow_incload.jobs.health import Health
from airflow_incload.ui.catalog import Entry


@dataclass(kw_only=True)
class Report(Health):
    entry: Entry
    activity: Activity

    @property
    def standalone(self) -> StandaloneCheckpoint | None:
        return self.checkpoint if isinstance(self.checkpoint, StandaloneCheckpoint) else None

    @property
    def _saved(self) -> StandaloneCheckpoint | StreamState | None:
        return self.standalone or self.summary.state

    @property
    def cursor(self) -> str | None:
        return self._saved.cursor if self._saved else None

    @property
    def mode(self) -> str:
        return self.summary.state.mode.replace("_", " ") if self.summary.state else ""

    @property
    def watermark_kind(self) -> Kind | None:
        if self.standalone and (tagged := tag(self.standalone.saved.watermark)):
            return Kind(tagged["type"])
        return self.summary.state.watermark_kind if self.summary.state else None

    @property
    def lag(self) -> timedelta | None:
        if (position := self.position) is None:
            return None
        if self.log_lag and not self.log_lag.gap:
            return timedelta(seconds=self.log_lag.seconds)
        return lag(position.log.time if position.log else position.watermark)

    @property
    def loaded_at(self) -> datetime | None:
        if self.summary.load:
            finished: datetime = self.summary.load["finished_at"]
            return finished
        return self._saved.read_at if self._saved else None
