"""One slot's part in a job: its log is read once for all of its tables, and told what they have committed."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import cast

from airflow_incload.core.changelog import LogPosition, LogSettings
from airflow_incload.core.errors import IncloadError
from airflow_incload.core.ports import Reader, Source, Target
from airflow_incload.core.run import Run, log
from airflow_incload.core.schema import TableName
from airflow_incload.core.watermark import Position, Start, Stream
from airflow_incload.engines.changelog import ChangeLog
from airflow_incload.engines.changes import Changes
from airflow_incload.sources.sql.log_reader import LogReader
from airflow_incload.sources.sql.source import SqlSource

CLEANUP_SECONDS = 10


def slot_key(source: Source, default_slot: str) -> Hashable:
    """Equal for the sources whose log is read together. None for one that reads no log."""
    if not (isinstance(source, SqlSource) and source.is_log_based):
        return None
    return source.address, source.log_settings(default_slot).slot


@contextmanager
def change_log(run: Run, source: SqlSource, settings: LogSettings) -> Iterator[ChangeLog]:
    with source.connect(run, writable=False) as db:
        yield ChangeLog.of(db, settings)


class Feed:
    """The run must share its connections. Streams go by their names."""

    def __init__(self, run: Run, source: SqlSource, default_slot: str, has_all_tables: bool = True) -> None:
        """``has_all_tables`` says that this job has all of the slot's tables."""
        self.run, self.source, self.has_all_tables = run, source, has_all_tables
        self.settings = source.log_settings(default_slot)
        self.tables: dict[str, TableName] = {}
        self._replaced: list[TableName] = []
        self.positions: dict[str, LogPosition | None] = {}
        """As they are committed, for the streams whose ledgers have been read."""
        self.changes: dict[str, Changes] = {}
        self._is_new = False
        """This job has made the slot."""

    def add(self, stream: str, source: SqlSource, is_replaced: bool = False) -> None:
        name = TableName.parse(source.table or "", source.schema)
        if is_replaced:
            self._replaced.append(name)
        else:
            self.tables[stream] = name

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Before the streams are."""
        with change_log(self.run, self.source, self.settings) as self.log:
            with (catalog := self.log.db.catalog).remembering([*self.tables.values(), *self._replaced]):
                self._names = {stream: catalog.resolve(name) for stream, name in self.tables.items()}
                self._replaced = list(map(catalog.resolve, self._replaced))
            self.log.look(list(dict.fromkeys(self._names.values())))
            yield

    def read_position(self, target: Target, stream: Stream) -> None:
        """For a stream that has failed. While its ledger cannot be read, the source keeps all that it may need."""
        with suppress(IncloadError), target.open(self.run) as session:
            status = session.status(stream)
            self.positions[stream.name] = status.state.position.log if status.state and not status.loss else None

    def is_new(self, stream: str) -> bool:
        """It is yet to be read in full, and from then on by the log."""
        return stream in self.tables and not (self.positions[stream] or self.log.tables[self._names[stream]].why_not)

    def get_ready(self) -> None:
        try:
            self.log.prepare(not any(self.positions.values()), self.has_all_tables, self._replaced)
        finally:
            self._is_new |= self.log.is_new
        self.changes = {each: self.log.changes(name, self.positions.get(each)) for each, name in self._names.items()}
        self.log.get_ready(list(self.changes.values()))

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Within it, ``changes`` has all that the snapshot shows."""
        with self.log.db.sql.snapshot():
            self.log.read(list(self.changes.values()))
            self.positions |= {each: self.changes[each].since for each in self.positions.keys() & self.changes.keys()}
            yield

    def attach(self, stream: str, reader: Reader, start: Start) -> Start:
        """Returns where its read starts, now that the log has had its say."""
        if (changes := self.changes.get(stream)) is None:
            return start
        cast("LogReader", reader.innermost).follow(self.log, changes)
        if changes.table.why_not and (start.position.log or not start.revision):
            log.warning("%s is read in full on every run, as %s.", changes.table.name, changes.table.why_not)
        return start if changes.is_whole else replace(start, position=Position(), note=start.note or changes.doubt)

    def changed_with(self, stream: str) -> set[str]:
        """The streams that one transaction has changed along with it, directly or through others."""
        together = self.changes[stream].together if stream in self.changes else set()
        return {name for name, changes in self.changes.items() if changes in together}

    def release(self, failed: Collection[str] = ()) -> dict[str, str]:
        """Free what all tables have committed, or a slot that none reads. Returns how the failed ones hold the log.

        Trouble with that fails no load, since the next run does it again.
        """
        holds: dict[str, str] = {}
        try:
            with self._cleanup_run() as run, change_log(run, self.source, self.settings) as changes:
                positions = {name: at for name, at in self.positions.items() if at and not changes.why_foreign(at)}
                unknown = self.tables.keys() - self.positions.keys()
                if not positions and (self._is_new or (self.has_all_tables and not unknown)):
                    changes.drop()
                elif self.has_all_tables and not unknown:
                    changes.acknowledge(list(positions.values()))
                lags = {name: changes.lag(positions[name]) for name in failed if name in positions}
                holds = {name: f"now by {lag}" for name, lag in lags.items() if not lag.gap}
                if unknown and changes.has_slot():
                    holds |= dict.fromkeys(unknown, "as its ledger cannot be read")
        except IncloadError as error:
            if self.changes:
                log.warning("The source keeps its log for %s until the next run: %s", self.settings.slot, error)
        return holds

    @contextmanager
    def _cleanup_run(self) -> Iterator[Run]:
        if self.run.cancelled:
            with self.run.briefly(CLEANUP_SECONDS) as brief:
                yield brief
        else:
            self.run.doing("telling the source what is loaded")
            yield self.run
