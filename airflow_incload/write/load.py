"""Plans one table's load: stages the batch, lets the mode narrow the plan, adds the deletes and runs the guards."""

from __future__ import annotations

from dataclasses import replace

from airflow_incload.core.batch import Batch
from airflow_incload.core.errors import LockTimeoutError, RefusedError
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.core.modes import Replace
from airflow_incload.core.ports import Reader
from airflow_incload.core.recheck import likely_cause
from airflow_incload.core.strategy import DeletesBy, Reads, Strategy
from airflow_incload.engines import statements
from airflow_incload.write import fallbacks, guards, merging
from airflow_incload.write.blocked import explaining_misfits
from airflow_incload.write.catching_up import plan_catching_up, plan_first_load, with_sweep_to_follow
from airflow_incload.write.children import ChildLoads
from airflow_incload.write.commit import run_statements
from airflow_incload.write.context import Context
from airflow_incload.write.deletes import with_deleted_keys, with_deletes, without_marked_rows
from airflow_incload.write.key_case import without_recased_keys
from airflow_incload.write.migrations.follow import follow
from airflow_incload.write.modes.by_name import MODES
from airflow_incload.write.one_statement import can_merge, plan_merge, queue_table_check
from airflow_incload.write.plan import Plan
from airflow_incload.write.predecessors import with_predecessors
from airflow_incload.write.strategy import choose_strategy
from airflow_incload.write.target_table import TargetTable


def plan_load(target: TargetTable, batch: Batch, options: LoadOptions, source: Reader | None) -> tuple[Context, Plan]:
    """Stage the batch, plan its changes and check them. Call it under the table's lock.

    ``source`` is asked for its keys if the load follows deletes.
    """
    if options.mode.name not in MODES:
        raise RefusedError(f"This target has no mode {options.mode.name}; nothing was loaded.")
    if (options.pre_sql or options.post_sql) and not target.ledger.db.can.runs_sql:
        raise RefusedError("Only a SQL target can run pre_sql and post_sql; nothing was loaded.")
    run_statements(target.ledger.db, "pre_sql", options.pre_sql)
    ctx, batch = follow(target, batch, options)
    if _needs_one_more_replace(ctx):
        options = replace(options, mode=Replace(allow_empty=True), deletes=None)
        ctx = replace(ctx, options=options)
    guards.check_request(ctx)
    merging.check_source_keys(ctx)
    if batch.may_take_several_commits and ctx.state and ctx.state.first_load and not ctx.header.is_one_off:
        raise LockTimeoutError(f"Another run has begun the first load of {ctx.name} meanwhile.")
    strategy = choose_strategy(ctx, batch, source)
    _drop_hidden_tables(ctx)
    if source and strategy.reads is Reads.RANGES:
        return ctx, plan_first_load(ctx, source)
    if source and strategy.reads is Reads.DIFFERENCES:
        return plan_catching_up(ctx, source)
    ctx, plan = _plan_batch(ctx, strategy, batch, source)
    if strategy.sweep:
        plan = with_sweep_to_follow(ctx, plan, strategy.sweep)
    return ctx, plan


def _drop_hidden_tables(ctx: Context) -> None:
    """This load takes the place of any first load in ranges that its source has left unfinished."""
    for state in ctx.states_of_source:
        if state.first_load and ctx.conflict.fixed is None:
            ctx.db.catalog.drop_table(statements.table(ctx.target.hidden_name(state.stream.name)))


def _plan_batch(ctx: Context, strategy: Strategy, batch: Batch, source: Reader | None) -> tuple[Context, Plan]:
    options = ctx.options
    table_allows_merge = queue_table_check(ctx)
    children = ChildLoads(ctx)
    with explaining_misfits(ctx.layout):
        plan = children.stage(batch)
    is_outdated = bool(batch.header.reading.log and options.deletes and ctx.conflict.stale)
    if is_outdated:  # the later read included all of this batch's changes
        plan = plan.keeping(ctx.compare.none_of(plan.rows), "older")
    ctx = with_predecessors(ctx, plan.rows)
    staged = plan.rows.table
    if table_allows_merge.get() and can_merge(ctx, strategy, source):
        plan = plan_merge(ctx, plan)
    elif ctx.layout.pairs or options.mode.replaces_table:  # a source without records may not know its columns yet
        plan = MODES[options.mode.name].plan(ctx, plan)
    if is_outdated:
        return ctx, plan
    if strategy.deletes is DeletesBy.LOG and batch.deleted:
        plan = with_deleted_keys(ctx, plan, batch.deleted, staged, source)
    elif strategy.deletes is DeletesBy.ALL_KEYS and source:
        plan = with_deletes(ctx, plan, source)
    elif strategy.deletes is DeletesBy.NOTHING and options.mode.follows_changes:
        plan = without_recased_keys(ctx, plan)
    plan = _with_late_count(ctx, plan)
    guards.check_plan(ctx, plan)
    if ctx.removes_marked_rows and ctx.layout.pairs:  # max_delete_share was applied when these rows were marked
        plan = without_marked_rows(ctx, plan)
        fallbacks.check_no_kept_row_goes(ctx, plan)
    return children.added_to(ctx, plan)


def _needs_one_more_replace(ctx: Context) -> bool:
    """Whether a table that was replaced for lack of a key now has one. Its old rows lack the key, so they must go."""
    was_replaced = ctx.state and ctx.state.mode_class.replaces_table and not ctx.others
    is_whole_upsert = ctx.options.mode.updates_in_place and ctx.header.reading.complete
    return bool(was_replaced and is_whole_upsert and ctx.new_keys and not ctx.header.reading.deduped)


def _with_late_count(ctx: Context, plan: Plan) -> Plan:
    if not (ctx.header.reading.look_back.late and ctx.layout.cursor):
        return plan
    if late := int(ctx.db.sql.scalar(statements.count(plan.rows.table, ctx.is_late(plan.rows.table)))):
        plan = plan.noting(f"{late:,} of the rows appeared below the watermark, {likely_cause(ctx.cursor_kind)}")
    return replace(plan, left_out=plan.left_out.plus(late=late))
