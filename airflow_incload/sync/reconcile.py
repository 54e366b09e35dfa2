"""Compares a table with its source, and repairs it.

A reconcile is a sweep that reports what it finds. It fetches only the rows whose checksums differ, and plans them as a
load would. So edits, retention and soft deletes do not count as differences.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import sqlalchemy as sa

from airflow_incload.core.batch import PENDING, Header
from airflow_incload.core.errors import ConfigError, RefusedError
from airflow_incload.core.lazy import pa
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.core.modes import Append, Mode, Upsert
from airflow_incload.core.ports import Reader
from airflow_incload.core.rejects import Rejected
from airflow_incload.core.results import SAMPLE_KEYS, Counts, Difference, ReconcileResult
from airflow_incload.core.run import log, new_id
from airflow_incload.core.schema import Schema
from airflow_incload.core.source_table import ChangeKind, changes_between
from airflow_incload.core.start import Start
from airflow_incload.core.stream import Stream
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.sweep import Sweep
from airflow_incload.core.values import cells_to_text
from airflow_incload.core.watermark import Position
from airflow_incload.engines import statements
from airflow_incload.engines.statements import Expr, Sql
from airflow_incload.write import guards, merging
from airflow_incload.write.commit import commit
from airflow_incload.write.compare import COPIES, Rows
from airflow_incload.write.comparison import end_mark
from airflow_incload.write.deletes import deleting
from airflow_incload.write.modes.append import compared_columns
from airflow_incload.write.modes.by_name import MODES
from airflow_incload.write.modes.upsert import latest_per_key, with_edits
from airflow_incload.write.plan import Plan, StageResult
from airflow_incload.write.range_step import RangeStep
from airflow_incload.write.read_context import read_context
from airflow_incload.write.rejects import RejectList
from airflow_incload.write.stage import stage_rows
from airflow_incload.write.stager import Stager
from airflow_incload.write.target_table import TargetTable


def reconcile(
    target: TargetTable, stream: Stream, source: Reader, sweep: Sweep, repair: bool, max_share: float | None
) -> tuple[ReconcileResult, Sweep]:
    """Compare the sweep's next range and, with ``repair``, commit the differences."""
    target.lock()  # before the source's snapshot, so that the table has no rows newer than it
    check = plan_reconcile(target, stream, source, sweep, max_share)
    assert check.plan.sweep
    if not (repair and (check.plan.counts.changed or not check.result.agrees)):
        check.db.sql.rollback()
        return check.result, check.plan.sweep
    check.check_repair()
    commit(check.ctx, check.plan)
    return check.repaired, check.plan.sweep


def plan_reconcile(
    target: TargetTable, stream: Stream, source: Reader, sweep: Sweep, max_share: float | None
) -> Reconciliation:
    """Compare a range of the table with its source, and plan the repair. Call it under the table's lock."""
    origin = source.origin
    state, mode = _checked_as(target.name.name, stream, target.ledger.states())
    if state:
        _refuse_unfollowed_migration(target.name.name, state, source)
    theirs = source.compared_rows()
    if state and _is_replaced_with_repeats(target, state, theirs.schema):
        mode = Append()
    start = Start(state.position, state.revision, state.load_id) if state else Start()
    header = Header(new_id(), stream, source.definition, start, theirs.schema, theirs.reading, new_id())
    options = LoadOptions(mode=mode, max_delete_share=max_share, max_rejects=sys.maxsize)
    ctx = read_context(target, replace(header, repairs=True, origin=origin), options)
    if refusal := guards.new_key(ctx):
        raise RefusedError(f"{refusal}.")
    step = RangeStep(ctx, source, theirs, sweep)
    step.comparison.narrow(partial(source.compared_rows, _loaded_up_to(state)) if state else None)
    if why := step.comparison.theirs.unknown_pending:
        log.warning("%s: changes that are yet to be loaded count as differences, since %s.", ctx.name, why)
    check = Reconciliation(step)
    step.comparison.theirs.close()
    return check


def _checked_as(table: str, stream: Stream, states: Mapping[str, StreamState]) -> tuple[StreamState | None, Mode]:
    """The stream's state, and the mode that decides what the table should hold."""
    if (state := states.get(stream.name)) is None:
        if states:
            raise ConfigError(
                f"{table} is loaded by {min(states)}, and not by {stream.name}. "
                "Give the check the same source, target and stream as the load."
            )
        return None, Upsert()
    replaced = Upsert() if state.schema.keys else Append()
    mode = replaced if state.mode_class.replaces_table else state.mode.recall()
    if mode is None or state.transformed:
        how = "through a transform" if mode else f"with {state.mode.label}"
        raise RefusedError(
            f"{table} is loaded {how}, so it is not expected to equal its source, and cannot be reconciled."
        )
    return state, mode


def _refuse_unfollowed_migration(name: str, state: StreamState, source: Reader) -> None:
    """Refuse to compare until a load has renamed or converted the migrated columns.

    A repair would add a column with the new name, and leave the old one to go stale.
    """
    table = source.source_table
    changes = changes_between(state.recorded_table(table), table) if table else []
    if waiting := [str(each) for each in changes if each.event in (ChangeKind.RENAMED, ChangeKind.CONVERTED)]:
        raise RefusedError(
            f"{name} has yet to follow a migration: {'; '.join(waiting)}. Load it first; nothing was compared."
        )


def _is_replaced_with_repeats(target: TargetTable, state: StreamState, source: Schema) -> bool:
    """Whether a replace has copied several rows with one key. They can be compared only by their values."""
    if not state.mode_class.replaces_table or not state.schema.keys or source.unique_on(state.schema.keys):
        return False
    table = statements.table(target.name, state.schema.keys)
    repeats = sa.select(Sql("1")).select_from(table).group_by(*table.c).having(sa.func.count() > 1)
    return bool(target.ledger.db.sql.rows(repeats.limit(1)))


def _loaded_up_to(state: StreamState) -> Position:
    """How far the stream has loaded. One that was only backfilled has no watermark, so its highest cursor is used."""
    return Position(state.highest) if state.position == Position() else state.position


class Reconciliation:
    """The comparison of one range. ``result`` reports the differences, and ``plan`` would repair them."""

    def __init__(self, step: RangeStep) -> None:
        ctx = step.ctx
        self.ctx = ctx
        self.db = ctx.db
        self.mode = ctx.options.mode
        self.source = step.source
        self.comparison = step.comparison
        self.rejects = RejectList(ctx)
        self.rejected = 0
        part = self.comparison.part
        fetches_rows = not (step.sweep.is_deleting or self.comparison.is_equal)
        chunks = self.comparison.theirs.rows(part).chunks if fetches_rows else ()
        stager = Stager(self.db, ctx.layout, self._see_rejected, correct=self.rejects.corrections.apply_to)
        rows = stage_rows(ctx, stager, chunks, [PENDING])
        staging = StageResult(Counts(read=stager.read, rejected=stager.rejected))
        plan = Plan(staging=staging, rows=rows, ended_at=end_mark(ctx))
        self.merged = self._merged_by_key(rows)
        """The source's rows that have no row of their own in the table, because another row has the same keys."""
        if self.mode.needs_keys:
            plan = with_edits(ctx, latest_per_key(ctx, plan))
        pending = self._differences(self._part(plan, pending=1)).rows.count
        plan = self._with_extras(self._differences(self._part(plan, pending=0)))
        self.misfits = self.rejects.changes(stager.read).new
        """The rows that the table cannot hold, and that nobody has set aside, corrected or dismissed."""
        self.result = self._result(plan, pending, stager.read)
        self.plan = step.finished(plan, deletes_are_extras=self._same_version(plan) is None)

    @property
    def repaired(self) -> ReconcileResult:
        """The result once ``plan`` has committed."""
        return replace(self.result, repaired=not self.misfits)

    def check_repair(self) -> None:
        """Refuse a repair that would do harm, or that cannot make the table agree."""
        if self.merged.rows and not merging.expects_repeats(self.ctx):
            raise merging.refusal(self.ctx)
        guards.check_plan(self.ctx, self.plan)

    def _merged_by_key(self, rows: Rows) -> Difference:
        """Find the source's rows that repeat a key.

        It counts the rows as read, even if the key is said to be unique.
        """
        if not (self.mode.needs_keys and rows.count):
            return Difference()
        repeated = self.ctx.compare.repeated_keys(rows)
        surplus = self.db.sql.scalar(sa.select(sa.func.sum(repeated.c[COPIES] - 1)))
        return replace(self._difference(repeated), rows=int(surplus)) if surplus else Difference()

    def _see_rejected(self, chunk: pa.RecordBatch, rejected: dict[int, Rejected]) -> None:
        settled = {row: each for row, each in rejected.items() if not chunk[PENDING][row].as_py()}
        self.rejected += len(settled)
        self.rejects.see(chunk, settled)

    def _part(self, plan: Plan, pending: int) -> Plan:
        return plan.keeping(self.ctx.compare.without(plan.rows, plan.rows.table.c[PENDING] != pending), "skipped")

    def _differences(self, plan: Plan) -> Plan:
        differences = MODES[self.mode.name].differences
        assert differences, f"{self.mode.name} has mirrors_rows, so it must give its differences"
        return differences(self.ctx, plan)

    @property
    def _removes_rows(self) -> bool:
        """Whether the stream's own loads remove the rows that the source does not show."""
        state = self.ctx.state
        return state is not None and (bool(state.deletes.how) or state.mode_class.replaces_table)

    @property
    def _finds_extras(self) -> bool:
        """Whether extra rows count as a difference. Modes that only add are meant to keep rows that left the source."""
        if self.ctx.state and self.ctx.state.deletes.keeps_rows:
            return False
        if self.source.scope.may_hide_rows and not self._removes_rows:  # the extra rows may be live, but hidden
            return False
        return self.mode.follows_changes and not self.ctx.options.ignore_case

    @property
    def _next_load_removes_extras(self) -> bool:
        """Whether the next load deletes the extra rows anyway.

        A load that compares all keys does, unless it will fail to ask about the rows that left its filter.
        """
        ctx = self.ctx
        left = self.comparison.left
        will_ask = bool(left and left.count) and ctx.may_hold_left_rows
        deletes_by_log = self.comparison.theirs.reading.log_has_no_gap
        return bool(ctx.state and ctx.state.deletes.how) and not (deletes_by_log or will_ask)

    def _with_extras(self, plan: Plan) -> Plan:
        ctx = self.ctx
        if (same := self._same_version(plan)) is not None:  # an append has one row for each key and cursor
            return replace(plan, deletes=deleting(ctx, sa.exists(sa.select(Sql("1")).where(same).correlate(ctx.table))))
        return self.comparison.without_extras(plan) if self._finds_extras else plan

    def _same_version(self, plan: Plan) -> Expr | None:
        ctx = self.ctx
        rows = plan.rows.table
        name = self.ctx.ordering_cursor
        if not (self.mode.appends and ctx.is_unique and name):
            return None
        other_cursor = self.db.dialect.differs(rows.c[name], ctx.compare.stored(name), ctx.layout.column(name).type)
        return sa.and_(ctx.compare.same_key(ctx.table, rows), statements.flag(other_cursor) == 0, ctx.may_be_ours)

    def _result(self, plan: Plan, pending: int, fetched: int) -> ReconcileResult:
        ctx = self.ctx
        rows = plan.rows
        deletes = plan.deletes
        is_new = rows.is_insert
        if (same := self._same_version(plan)) is not None:
            is_new = ~sa.exists(sa.select(Sql("1")).where(same).correlate(rows.table))
            deletes = None
        missing = self._difference(rows.table, is_new)
        different = self._difference(rows.table, ~is_new)
        extra = self._difference(ctx.table, *deletes.condition) if deletes and deletes.count else Difference()
        if self._next_load_removes_extras:
            pending += extra.rows
            extra = Difference()
        has_unclaimed = ctx.is_shared and self.db.sql.exists(ctx.table, ctx.stored_owner.is_(None))
        missing = replace(missing, rows=missing.rows + self.misfits)
        if not merging.expects_repeats(ctx):
            missing = missing.plus(self.merged)
        return ReconcileResult(
            ctx.name,
            missing,
            extra,
            different,
            pending,
            fetched,
            self._finds_extras and not has_unclaimed,
            self._left_out(),
            rejected=self.rejected - self.misfits,
            repeats=self.merged.rows if merging.expects_repeats(ctx) else 0,
        )

    def _left_out(self) -> tuple[str, ...]:
        ctx = self.ctx
        columns = [*ctx.computed, *ctx.layout.generated]
        if self.mode.appends:
            columns += [name for name in ctx.layout.names if name not in compared_columns(ctx, every_value=True)]
        parts = []
        if ctx.is_shared and ctx.ownership.other_sources:
            parts.append("the rows of other sources")
        if self.source.scope.may_hide_rows:
            parts.append("any rows that row-level security hides")
        if columns:
            parts.append(f"the columns {', '.join(dict.fromkeys(columns))}")
        if self.mode.only_adds and self.mode.needs_keys:
            parts.append("values other than keys")
        return tuple(parts)

    def _difference(self, rows: sa.FromClause, *conditions: Expr) -> Difference:
        count = self.db.sql.scalar(statements.count(rows, *conditions))
        if not count:
            return Difference()
        layout = self.ctx.layout
        shown = [layout.column(name) for name in self.comparison.keys] or layout.columns[:1]
        values = [rows.c[column.name] for column in shown]
        chunks = self.db.bulk.read(sa.select(*values).where(*conditions).order_by(*values).limit(SAMPLE_KEYS), shown)
        return Difference(count, tuple(row for chunk in chunks for row in cells_to_text(chunk).to_pylist()))
