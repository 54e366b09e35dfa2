"""Reads a slot's change log once for all of its tables, and then acknowledges what they have committed."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from typing import cast

from airflow_incload.core.changelog import LogPosition
from airflow_incload.core.destination import Target
from airflow_incload.core.errors import IncloadError, LockTimeoutError
from airflow_incload.core.ports import Reader, Source
from airflow_incload.core.run import Run, log
from airflow_incload.core.schema import TableName
from airflow_incload.core.start import Start
from airflow_incload.core.stream import Stream
from airflow_incload.core.watermark import Position
from airflow_incload.engines.changelog import ChangeLog
from airflow_incload.engines.changes import Changes
from airflow_incload.jobs.slot_owner import use_own_slot
from airflow_incload.sources.change_log import ChangeLogSource, LogFollower

CLEANUP_SECONDS = 10
_LEFT_BEHIND = (
    "It is left behind, as it held more than half of the log that the source keeps. Other tables no longer wait for "
    "it. Once it loads, it is compared in full if its part of the log is gone."
)


def slot_key(source: Source, default_slot: str) -> Hashable:
    """Equal for the sources that share a slot. None for a source that follows no change log."""
    if not (isinstance(source, ChangeLogSource) and source.is_log_based):
        return None
    return source.address, source.log_settings(default_slot).slot


def _holding(how: str) -> str:
    return f"Until it loads, it holds the log back, {how}."


def _would_keep_other_values(reader: Reader) -> bool:
    """Whether the target has a column that the last load did not fill from the source, but this one would."""
    facts = reader.target_facts
    stored = {name.lower() for name in facts.columns}
    return any(column.name not in facts.loaded and column.name.lower() in stored for column in reader.columns)


class LogConsumer:
    """One job's use of one slot. Streams are identified by name, and the run must share its connections."""

    def __init__(
        self, run: Run, source: Source, default_slot: str, targets: Sequence[Target], has_all_tables: bool = True
    ) -> None:
        """
        :param targets: The tables whose ledgers may name the slot, whether or not this job loads them.
        :param has_all_tables: This job loads every table of the slot. Only then may it acknowledge.
        """
        assert isinstance(source, ChangeLogSource)
        self.run = run
        self.source = source
        self.targets = targets
        self.has_all_tables = has_all_tables
        self.settings = source.log_settings(default_slot)
        self.tables: dict[str, TableName] = {}
        """By stream, the tables that follow the log."""
        self._replaced: list[TableName] = []
        """The tables that each load reads in full. They share the snapshot, but need no log."""
        self.positions: dict[str, LogPosition | None] = {}
        """The committed position of each stream whose ledger has been read."""
        self.changes: dict[str, Changes] = {}
        """By stream, the keys that have changed. ``get_ready`` makes them empty, and ``read`` fills them."""
        self._incomplete: set[str] = set()
        """The streams for which the last read found that the change log does not cover every change."""
        self._left_behind: set[str] = set()
        self._first_loads: dict[str, LogPosition] = {}
        """The positions of the streams whose first load is under way. The log is kept for them, but not read."""
        self._made_slot = False
        """Whether this job created the slot."""

    def add(self, stream: str, source: Source, is_replaced: bool = False) -> None:
        assert isinstance(source, ChangeLogSource) and source.table_name
        name = source.table_name
        if is_replaced:
            self._replaced.append(name)
        else:
            self.tables[stream] = name

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Connect to the change log and inspect the tables. Enter this before opening the streams."""
        with self.source.change_log(self.run, self.settings) as self._change_log:
            self._use_own_slot(self.run, self._change_log)
            resolved = self._change_log.resolve([*self.tables.values(), *self._replaced])
            self._names = {stream: resolved[name] for stream, name in self.tables.items()}
            self._replaced = [resolved[name] for name in self._replaced]
            self._change_log.describe_tables(list(dict.fromkeys(self._names.values())))
            yield

    def _use_own_slot(self, run: Run, change_log: ChangeLog) -> None:
        """Choose the target's slot, once for the job."""
        if self.settings.owner is None:
            use_own_slot(run, change_log, self.targets)
            self.settings = change_log.settings

    def read_position(self, target: Target, stream: Stream) -> None:
        """Read a stream's position from its ledger. If the ledger cannot be read, none of the log is released."""
        with suppress(IncloadError), target.open(self.run) as session:
            status = session.status(stream)
            state = status.state
            is_valid = state is not None and (state.first_load is not None or not status.loss)
            self.positions[stream.name] = state.position.log if state and is_valid else None

    def keep_for_first_load(self, stream: str, position: LogPosition | None) -> None:
        """Keep the log for a stream whose first load is under way, unless the source would have to keep too much."""
        self.positions[stream] = None
        if position:
            self._first_loads[stream] = position

    def is_new(self, stream: str) -> bool:
        """Whether the stream still needs its first full read, after which it follows the change log."""
        if stream not in self.tables or self.positions[stream]:
            return False
        return not self._change_log.tables[self._names[stream]].unsupported_reason

    def is_read_in_full(self, stream: str) -> bool:
        """Whether the change log cannot supply the stream's changes. Call it after ``read``."""
        return stream not in self.tables or stream in self._incomplete

    def check_setup(self) -> None:
        self._change_log.check_setup(not any(self.positions.values()), self._replaced)

    def get_ready(self) -> None:
        """Make the slot if it is missing, and look for a gap since each position. Call it before ``snapshot``."""
        self._change_log.drop_moved_slots([position for position in self.positions.values() if position])
        has_positions = self._first_loads or any(self.positions.values())
        try:
            self._change_log.prepare(not has_positions, self.has_all_tables, self._replaced)
        finally:
            self._made_slot |= self._change_log.is_new
        self.changes = {
            stream: self._change_log.changes(table, self.positions.get(stream)) for stream, table in self._names.items()
        }
        self._change_log.get_ready(list(self.changes.values()))

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """A snapshot of the source. Within it, call ``pin`` for each stream, and then ``read``."""
        try:
            with self._change_log.snapshot(list(self.changes.values())):
                yield
        except LockTimeoutError:
            self.run.contested.add(self._change_log.pinned)
            raise

    def snapshot_time(self) -> datetime:
        return self._change_log.now()

    def pin(self, stream: str) -> None:
        """Keep a table from being rewritten while the log is read, if an earlier attempt broke off at that table.

        A rewrite makes the job start over, with more log to read. Without this, the job would never end if a table
        were truncated more often than the log can be read.
        """
        if stream in self.changes and self._names[stream] in self.run.contested:
            self._change_log.pin_for_good(self._names[stream])

    def read(self) -> None:
        """Read the change log up to the snapshot into ``changes``."""
        self._change_log.read(list(self.changes.values()))
        self._incomplete = {stream for stream, changes in self.changes.items() if not changes.is_complete}
        for stream, changes in self.changes.items():
            if stream in self.positions:
                self.positions[stream] = changes.since

    def attach(self, stream: str, reader: Reader, start: Start) -> Start:
        """Give the reader its table's changes, and return where its read starts.

        That is the beginning if the change log does not cover every change.
        """
        if (changes := self.changes.get(stream)) is None:
            return start
        if changes.has_new_columns and _would_keep_other_values(reader):
            changes.mark_incomplete("it has a new column, for which the target may have other values than NULL")
        cast("LogFollower", reader.innermost).follow(self._change_log, changes)
        if changes.table.unsupported_reason and (start.position.log or not start.revision):
            log.warning("%s is read in full on every run, as %s.", changes.table.name, changes.table.unsupported_reason)
        if changes.is_complete:
            return start
        return replace(start, position=Position(), note=start.note or changes.incomplete_reason)

    def changed_with(self, stream: str) -> set[str]:
        """The streams that the source changed in one transaction with this one, directly or through other tables."""
        together = self.changes[stream].together if stream in self.changes else set()
        return {name for name, changes in self.changes.items() if changes in together}

    def leave_behind(self, stream: str) -> bool:
        """Stop keeping the log for a stream that holds too much of it. Returns whether the stream is left behind.

        Its ledger keeps its position. Once the log is acknowledged beyond it, the stream's next read finds a gap.
        """
        with self.source.change_log(self.run, self.settings) as change_log:
            return self._leave_behind(change_log, stream)

    def _leave_behind(self, change_log: ChangeLog, stream: str) -> bool:
        position = self.positions.get(stream)
        holds_log = position is not None or stream not in self.positions
        if holds_log and stream not in self._left_behind and change_log.holds_too_much(position):
            self._left_behind.add(stream)
        return stream in self._left_behind

    def acknowledge(self, failed: Collection[str] = ()) -> dict[str, str]:
        """Let the source discard the log that every table has committed, or drop a slot that no table uses.

        That needs the position of each of the slot's tables, except those that are left behind. A table that has failed
        or is in its first load is left behind here, if it holds too much of the log and others are still loading.

        Returns, for each failed stream, a sentence that says how much log it holds back. An error here fails no load,
        since the next run acknowledges the log again.
        """
        holds: dict[str, str] = {}
        self.positions |= self._first_loads
        try:
            with self._cleanup_run() as run, self.source.change_log(run, self.settings) as change_log:
                unknown = self.tables.keys() - self.positions.keys()
                if unknown and change_log.slot_names():
                    holds = dict.fromkeys(unknown, _holding("as its ledger cannot be read"))
                self._use_own_slot(run, change_log)
                positions = self._positions_in(change_log)
                stalled = [*failed, *self._first_loads]
                if self.has_all_tables and positions.keys() - set(stalled):  # there are tables to protect
                    for name in stalled:
                        if name in positions or name in unknown:
                            self._leave_behind(change_log, name)
                unknown -= self._left_behind
                kept = {name: at for name, at in positions.items() if name not in self._left_behind}
                knows_all_positions = self.has_all_tables and not unknown
                if not positions and (self._made_slot or knows_all_positions):
                    change_log.drop()
                    holds = {}
                elif knows_all_positions:
                    change_log.acknowledge(list(kept.values()))
                lags = {name: change_log.lag(kept[name]) for name in failed if name in kept}
                holds |= {name: _holding(f"now by {lag}") for name, lag in lags.items() if not lag.gap}
                holds |= dict.fromkeys(self._left_behind, _LEFT_BEHIND)
        except IncloadError as error:
            if self.changes:
                log.warning(
                    "Could not release the change log of %s. The next run tries again: %s", self.settings.slot, error
                )
        return holds

    def _positions_in(self, change_log: ChangeLog) -> dict[str, LogPosition]:
        """By stream, the committed positions that belong to this log."""
        return {name: at for name, at in self.positions.items() if at and not change_log.position_mismatch(at)}

    @contextmanager
    def _cleanup_run(self) -> Iterator[Run]:
        if self.run.cancelled:
            with self.run.briefly(CLEANUP_SECONDS) as brief:
                yield brief
        else:
            self.run.doing("acknowledging the change log")
            yield self.run
