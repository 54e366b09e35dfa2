"""Plans one range of a sweep. It fetches only the rows whose checksums differ, and plans them as a load would."""

from __future__ import annotations

import time
from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core.batch import Batch
from airflow_incload.core.comparing import ComparedRows, KeyRanges
from airflow_incload.core.ports import Reader
from airflow_incload.core.ranges import WHOLE_TABLE, RangePair, next_range_rows
from airflow_incload.core.recheck import likely_cause
from airflow_incload.core.results import Counts
from airflow_incload.core.sweep import Aim, Differences, Earlier, Sweep
from airflow_incload.engines.statements import Expr, Sql, flag
from airflow_incload.write import guards, next_range
from airflow_incload.write.blocked import explaining_misfits
from airflow_incload.write.compare import Rows
from airflow_incload.write.comparison import Comparison
from airflow_incload.write.context import Context
from airflow_incload.write.deletes import sparing
from airflow_incload.write.key_case import without_recased_keys
from airflow_incload.write.modes.by_name import MODES
from airflow_incload.write.plan import Deletes, Plan, StageResult
from airflow_incload.write.related import unreferenced
from airflow_incload.write.stage import stage


class RangeStep:
    """The next range of a sweep. Create it under the table's lock, and take that lock before the source's snapshot."""

    def __init__(self, ctx: Context, source: Reader, theirs: ComparedRows, sweep: Sweep) -> None:
        self._began = time.monotonic()
        self.ctx = ctx
        self.source = source
        self._may_split = ctx.db.run.try_to_split()
        ranges = source.key_ranges
        assert ranges
        self.sweep = self._with_next_range(sweep, ranges)
        assert self.sweep.rest
        self._rows = ctx.db.run.limit_range(self.sweep.range_rows)
        pair, self._rest = next_range.split(ctx, ranges, self.sweep.rest, self._rows)
        self.comparison = Comparison(ctx, source, theirs, pair, self._compared_columns())

    def _with_next_range(self, sweep: Sweep, ranges: KeyRanges) -> Sweep:
        """The sweep with ``rest`` set to what comes next: the whole table, the remaining ranges or the deletes."""
        whole = next_range.whole_table(self.ctx, ranges) if self._may_split else WHOLE_TABLE
        if sweep.rest != WHOLE_TABLE and not _has_same_columns(sweep, whole):
            sweep = sweep.restarted(sweep.began_at)
        if sweep.rest is None:
            size = ranges.size()
            return replace(sweep, rest=whole, estimate=size.rows, range_rows=size.range_rows)
        if sweep.rest.is_empty:
            return replace(sweep, is_deleting=True, rest=sweep.with_extras[0], with_extras=sweep.with_extras[1:])
        return sweep

    def _compared_columns(self) -> list[str]:
        ctx = self.ctx
        aim = self.sweep.aim
        keys = ctx.layout.keys
        cursor = ctx.ordering_cursor
        if aim is Aim.RECHECK and cursor and not self.sweep.is_deleting:
            return list(dict.fromkeys([*keys, cursor]))
        if aim in (Aim.RECHECK, Aim.DELETES) or self.sweep.is_deleting:
            filtered_by = [name for name in self.source.scope.filter_columns if name in ctx.layout.names]
            return list(dict.fromkeys([*keys, *filtered_by]))
        ignored = set(ctx.computed)
        if ctx.options.mode.keeps_history and ctx.layout.cursor:
            ignored.add(ctx.layout.cursor)  # a change of the cursor alone adds no version
        return [name for name in ctx.layout.names if name not in ignored]

    def plan(self) -> Plan:
        """Plan the range as the stream's own mode would. Narrow the comparison first."""
        ctx = self.ctx
        sweep = self.sweep
        fetches_rows = not (sweep.aim is Aim.DELETES or sweep.is_deleting or self.comparison.is_equal)
        chunks = self.comparison.theirs.settled_rows(self.comparison.part).chunks if fetches_rows else ()
        rows_so_far = sweep.rows + (self.comparison.source_rows or 0)
        earlier = Earlier(sweep.rejected, max(sweep.estimate, rows_so_far))
        with explaining_misfits(ctx.layout):
            plan = stage(ctx, Batch(ctx.header, chunks, earlier=earlier))
        plan = MODES[ctx.options.mode.name].plan(ctx, self._without_rows_left_alone(plan))
        if self._follows_deletes:
            plan = self._without_extras(plan)
        elif ctx.options.mode.follows_changes and not ctx.options.deletes:
            plan = without_recased_keys(ctx, plan)
        return self.finished(self._with_late_count(plan))

    @property
    def _follows_deletes(self) -> bool:
        ctx = self.ctx
        if not ctx.options.deletes:
            return False
        every_load_finds_them = ctx.state is not None and ctx.state.position.log is None
        return not (self.sweep.aim.is_audit and every_load_finds_them)

    def _without_rows_left_alone(self, plan: Plan) -> Plan:
        ctx = self.ctx
        rows = plan.rows.table
        aim = self.sweep.aim
        if not (plan.rows.count and ctx.options.mode.follows_changes):
            return plan
        reasons: list[Expr] = []
        if ctx.is_shared:  # the row has the values of another source that delivers its key too
            reasons.append(~ctx.may_be_ours)
        if aim is Aim.RECHECK and ctx.ordering_cursor:
            name = ctx.ordering_cursor
            is_changed = ctx.db.dialect.differs(rows.c[name], ctx.compare.stored(name), ctx.layout.column(name).type)
            reasons.append(flag(is_changed) == 0)
        if not reasons:
            return plan
        is_left = [ctx.compare.same_key(ctx.table, rows), ctx.matches, sa.or_(*reasons)]
        stored = sa.select(Sql("1")).select_from(ctx.table).where(*is_left).correlate(rows)
        return plan.keeping(ctx.compare.without(plan.rows, sa.exists(stored)), "unchanged")

    def _without_extras(self, plan: Plan) -> Plan:
        plan = self.comparison.without_extras(plan)
        extras = plan.deletes.count if plan.deletes else 0
        audit_deletes_now = self.sweep.aim is Aim.AUDIT and not self._counts_first
        if not (extras and audit_deletes_now and plan.ended_at is None):
            return plan
        plan = sparing(self.ctx, plan, *unreferenced(self.ctx))  # a cascade could remove rows that are meant to stay
        assert plan.deletes
        self.sweep = replace(self.sweep, spared=self.sweep.spared + extras - plan.deletes.count)
        return plan

    def _with_late_count(self, plan: Plan) -> Plan:
        ctx = self.ctx
        aim = self.sweep.aim
        counts = plan.counts
        written = counts.inserted + counts.updated
        if aim is Aim.RECHECK and written:
            plan = replace(plan, left_out=plan.left_out.plus(late=written))
            return plan.noting(f"{written:,} of the rows appeared below the watermark, {likely_cause(ctx.cursor_kind)}")
        return plan

    def finished(self, plan: Plan, deletes_are_extras: bool = True) -> Plan:
        """Hold back the deletes that the pass must count first, and add the sweep's progress."""
        sweep = self.sweep
        extras = plan.deletes if plan.deletes and deletes_are_extras else Deletes(0)
        if not sweep.is_deleting:
            sweep = self._with_findings(sweep, plan, extras.count)
        if extras.count:
            sweep, plan = self._settle_deletes(sweep, plan, extras)
        seconds = time.monotonic() - self._began
        range_rows = next_range_rows(self._rows, seconds, sweep.table_rows)
        sweep = replace(sweep, rest=self._rest, range_rows=range_rows, seconds=sweep.seconds + seconds)
        return replace(plan, sweep=sweep)

    def _settle_deletes(self, sweep: Sweep, plan: Plan, extras: Deletes) -> tuple[Sweep, Plan]:
        without_deletes = replace(plan, deletes=Deletes(0), handovers={}, dropped_edits=())
        if sweep.aim is Aim.REPORT:
            return sweep, without_deletes
        if self._counts_first:
            return sweep.coming_back_to(self.comparison.ranges), without_deletes
        if sweep.is_deleting:
            in_all = max(sweep.found.extra, sweep.deleted + extras.count)
            if refusal := guards.delete_refusal(self.ctx, replace(extras, count=in_all, among=sweep.stored)):
                return replace(sweep, refusal=f"{refusal}; those rows were kept."), without_deletes
            plan = replace(plan, deletes=replace(extras, among=None))
        return replace(sweep, deleted=sweep.deleted + extras.count), plan

    @property
    def _counts_first(self) -> bool:
        if self.sweep.is_deleting or not self._may_split:
            return False
        if self.sweep.aim.is_audit:
            return True
        return self.ctx.max_delete_share < 1 and not self.comparison.ranges.is_whole

    def _with_findings(self, sweep: Sweep, plan: Plan, extras: int) -> Sweep:
        comparison = self.comparison
        rows = plan.counts.read if comparison.source_rows is None else comparison.source_rows
        needs_stored_rows = bool(self.ctx.options.deletes) or sweep.aim is Aim.CHECK
        return replace(
            sweep,
            rows=sweep.rows + rows,
            rejected=sweep.rejected + plan.staging.rejects.new,
            stored=sweep.stored + (comparison.stored_rows if needs_stored_rows else 0),
            found=sweep.found.plus(Differences(plan.rows.inserts, extras, plan.rows.updates)),
        )


def _has_same_columns(sweep: Sweep, whole: RangePair) -> bool:
    """Whether the sweep's bounds are still for the same columns. After a change of key they mean nothing."""
    recorded = [pair for pair in (sweep.rest, *sweep.with_extras) if pair]
    sides = [(pair.source, whole.source) for pair in recorded] + [(pair.target, whole.target) for pair in recorded]
    return all(then is None or (now is not None and then.columns == now.columns) for then, now in sides)


def without_rows(ctx: Context, sweep: Sweep | None) -> Plan:
    """A plan that writes no row, and only records the sweep."""
    delivered = ctx.state.delivered if ctx.state else None
    return Plan(staging=StageResult(Counts(), delivered=delivered), rows=Rows(ctx.table, 0), sweep=sweep)
