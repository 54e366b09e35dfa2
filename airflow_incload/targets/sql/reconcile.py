"""Compares a table with its source, and mends it.

Checksums find the key ranges that differ. Only their rows are fetched, and those go through the same checks and
comparisons as a load's, so edits, retention and soft deletes are no difference.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core.errors import ConfigError, RefusedError
from airflow_incload.core.modes import DELETED_AT, Append, AppendNew, History, Mode, Replace, Upsert, recall_mode
from airflow_incload.core.ports import Audit, Ranges
from airflow_incload.core.results import Counts, Difference, ReconcileResult
from airflow_incload.core.values import cells_to_text
from airflow_incload.core.watermark import Position, Stream, StreamState
from airflow_incload.engines import checksums, statements
from airflow_incload.engines.statements import Expr, Table, bind
from airflow_incload.targets.sql.compare import NEW, Changes
from airflow_incload.targets.sql.deletes import MissingKeys, in_scope, stage_keys
from airflow_incload.targets.sql.ledger_tables import REJECTS
from airflow_incload.targets.sql.load import Load
from airflow_incload.targets.sql.modes import history, upsert

_SAMPLES = 10
_MOST_RANGES = checksums.RANGES // 4
"""Beyond this many, one plain read is cheaper than picking them out."""


def checked_as(table: str, stream: Stream, states: Mapping[str, StreamState]) -> tuple[StreamState | None, Mode]:
    """The stream's state, and the mode whose result the table should be."""
    if (state := states.get(stream.name)) is None:
        if states:
            raise ConfigError(
                f"{table} is loaded by {min(states)}, and not by {stream.name}. "
                "Give the check the same source, target and stream as the load."
            )
        return None, Upsert()
    replaced = Upsert() if state.keys else Append()
    mode = replaced if state.mode == Replace.name else recall_mode(state.mode, state.mode_fields)
    if mode is None or state.transformed:
        how = "through a transform" if mode else f"with {state.mode}"
        raise RefusedError(f"{table} is loaded {how}, so it is not meant to equal its source.")
    return state, mode


def loaded_up_to(state: StreamState) -> Position:
    """A stream that has only been backfilled has no watermark, but its rows can be checked all the same."""
    position = state.position
    return (
        Position(state.highest)
        if position.watermark is None and not position.held and state.highest is not None
        else position
    )


class Reconciliation:
    def __init__(self, load: Load, audit: Audit, source_filter: Expr | None) -> None:
        assert load.existing
        self.load, self.db, self.audit, self.mode = load, load.db, audit, load.options.mode
        self.keyed = self.mode.needs_keys
        self.by = load.layout.keys if self.keyed else [*filter(None, [load.layout.cursor])]
        self.scope = in_scope(load, source_filter, audit.scope)
        ended = load.existing.find(self.mode.valid_to if isinstance(self.mode, History) else DELETED_AT)
        self.ended = load.target.c[ended.name] if ended else None
        self.live = [] if self.ended is None else [self.ended.is_(None)]
        # In history, a row that was only touched keeps its old cursor.
        self.ignored = load.layout.cursor if isinstance(self.mode, History) else None

        self.knows_rejects = bool(load.ledger.count(REJECTS, stream=load.header.stream.name))
        """Rows that do not fit are being set aside on purpose, and are not missing."""

        self.ranges = self._differing_ranges()
        self.changes = self._changes()
        self.gone = self._gone()

    def _cells(self, names: Sequence[str]) -> list[checksums.Cell]:
        pairs = {target.name: (source, target) for source, target in self.load.layout.pairs}
        return [(self.load.compare.stored(name), pairs[name][1].type, pairs[name][0].type.kind) for name in names]

    def _differing_ranges(self) -> Ranges:
        layout = self.load.layout
        names = [column.name for column in layout.columns if column.name != self.ignored]
        self.db.run.doing(f"summing the rows of {self.load.name.name}")
        if layout.added or not self.db.can.checksums:
            return None
        if (theirs := self.audit.summary(layout.source_names(self.by), layout.source_names(names))) is None:
            return None
        rows = sa.select(self.load.target).where(*self.scope, *self.live)
        ours = checksums.summary(self.db, rows, self._cells(self.by), self._cells(names))
        ranges = sorted(part for part in theirs.keys() | ours.keys() if theirs.get(part) != ours.get(part))
        return ranges if len(ranges) <= _MOST_RANGES else None

    def _changes(self) -> Changes:
        load = self.load
        self.db.run.doing(f"comparing the rows of {load.name.name}")
        load.batch = replace(load.batch, chunks=self.audit.rows(load.layout.source_names(self.by), self.ranges).chunks)
        load.stager.rejects = None
        load.overrules = load.is_unique and not load.neighbours.strangers
        if isinstance(self.mode, Append):
            rows = load.stage()
            missing = load.compare.surplus(rows, load.appended_columns)
        elif isinstance(self.mode, AppendNew):
            missing = load.compare.unseen(rows := load.latest())
        elif isinstance(self.mode, History):
            return history.changes(load, self.mode, load.latest())
        else:
            return load.changes(rows := load.latest(), upsert.differs(load, rows.table))
        load.counts.unchanged = rows.count - missing.count
        return Changes(missing, missing.count)

    def _gone(self) -> MissingKeys | None:
        """Rows that the source no longer has are rightly kept by the modes that only add."""
        load = self.load
        if (
            not self.keyed
            or isinstance(self.mode, AppendNew)
            or load.options.ignore_case
            or load.neighbours.feeders(Counts())
        ):
            return None
        present = stage_keys(load, self.audit.keys(load.layout.source_names(self.by), self.ranges))
        within = checksums.in_ranges(self.db, self._cells(self.by), self.ranges)
        return MissingKeys(load, present, self.scope, load.options.max_delete_share, within, self.audit.is_empty())

    def result(self) -> ReconcileResult:
        load, table = self.load, self.changes.rows.table
        flagged = NEW in table.c
        expired = load.compare.expired(table)
        new = [*([table.c[NEW] == 1] if flagged else []), *([] if expired is None else [sa.not_(expired)])]
        missing = self._difference(table, *new)
        if not self.knows_rejects:
            missing = replace(missing, rows=missing.rows + load.counts.rejected)
        different = self._difference(table, table.c[NEW] == 0) if flagged else Difference()
        extra = self._difference(load.target, *self.scope, *self.live, self.gone.missing) if self.gone else Difference()
        pending = self.audit.pending()
        if load.state and load.state.deletes:  # the next load removes them
            extra, pending = Difference(), pending + extra.rows
        return ReconcileResult(
            load.name.name, missing, extra, different, pending, load.counts.read, extra_checked=bool(self.gone)
        )

    def _difference(self, rows: Table, *conditions: Expr) -> Difference:
        if not (count := self.db.sql.scalar(statements.count(rows, *conditions))):
            return Difference()
        shown = [
            self.load.layout.column(name) for name in self.load.layout.keys or self.by
        ] or self.load.layout.columns[:1]
        values = [rows.c[column.name] for column in shown]
        chunks = self.db.bulk.read(sa.select(*values).where(*conditions).order_by(*values).limit(_SAMPLES), shown)
        return Difference(count, tuple(row for chunk in chunks for row in cells_to_text(chunk).to_pylist()))

    def repair(self) -> None:
        load = self.load
        load.prepare()
        if self.gone and self.ended is not None:
            self.gone.mark(self.ended, bind(load.header.reading.read_at))
        elif self.gone:
            self.gone.delete()
        if isinstance(self.mode, History):
            history.write(load, self.mode, self.changes)
        else:
            upsert.write(load, self.changes)
