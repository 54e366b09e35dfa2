"""Applies plans. Their rows, the streams' states and the log entry commit together, or none of them does."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from airflow_incload.core.destination import Turn
from airflow_incload.core.errors import IncloadError
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import ForeignKey
from airflow_incload.core.stream_state import StreamState
from airflow_incload.engines.database import Database
from airflow_incload.ledger.edits import forget_corrections, forget_edits, write_corrections, write_edits
from airflow_incload.ledger.partitions import Partitions
from airflow_incload.ledger.rejects import add_rejects
from airflow_incload.ledger.tables import RECEIPTS, REJECTS
from airflow_incload.write.context import Context
from airflow_incload.write.new_sentinels import queue_candidates, with_inherited_sentinels, with_sentinels
from airflow_incload.write.plan import Plan
from airflow_incload.write.related import OrderedWrites
from airflow_incload.write.sentinels import SentinelCheck
from airflow_incload.write.state import frees_no_log, has_changed, next_state, other_states
from airflow_incload.write.sweep_state import with_sweeps
from airflow_incload.write.writer import TableWriter


def commit(ctx: Context, plan: Plan, keys: Sequence[ForeignKey] = ()) -> LoadResult:
    [result], _ = commit_together(ctx.db, [(ctx, plan)], keys, lambda place: nullcontext())
    return result


def commit_together(
    db: Database,
    planned: Sequence[tuple[Context, Plan]],
    keys: Sequence[ForeignKey],
    turn_of: Turn,
    has_other_writes: bool = False,
) -> tuple[list[LoadResult], int]:
    """Write the plans, given parents first, and commit. If nothing has changed, roll back.

    Returns each plan's result, and how many deletes must wait for another commit.
    """
    # Child tables are written after all the others, each in its parent's ``turn_of`` context.
    children = [(place, child) for place, (_, plan) in enumerate(planned) for child in plan.children]
    turns = [*range(len(planned)), *(place for place, _ in children)]
    writers = [TableWriter(ctx, plan) for ctx, plan in (*planned, *(child for _, child in children))]

    @contextmanager
    def flushed_turn(place: int) -> Iterator[None]:
        with turn_of(turns[place]):
            yield
            if len(writers) > 1:  # so that a failed statement is reported for its own table
                db.sql.flush()

    postponed = OrderedWrites(db, writers, keys, flushed_turn).write()
    results = []
    for place, writer in enumerate(writers):
        with flushed_turn(place):
            results.append(_record(writer))
    for place, (ctx, _) in enumerate(planned):
        with turn_of(place):
            run_statements(db, "post_sql", ctx.options.post_sql)
    ran_statements = any(ctx.options.pre_sql or ctx.options.post_sql for ctx, _ in planned)
    if has_other_writes or ran_statements or any(result.state is not result.before for result in results):
        db.sql.commit()
    else:
        db.sql.rollback()
    parents = results[: len(planned)]
    for (place, _), child in zip(children, results[len(planned) :], strict=True):
        parents[place] = replace(parents[place], children=(*parents[place].children, child))
    return parents, postponed


def run_statements(db: Database, option: str, statements: Sequence[str]) -> None:
    for number, statement in enumerate(statements, 1):
        db.sql.flush()  # so that no earlier statement's error is blamed on this one
        db.run.doing(f"running {option}")
        try:
            db.sql.execute(statement)
        except IncloadError as error:
            raise type(error)(f"Statement {number} of {option} failed. {error}") from None


def _record(writer: TableWriter) -> LoadResult:
    """Record the writer's load in the ledger. The transaction stays open, since it may hold other tables' loads."""
    ctx = writer.ctx
    load_id = new_id()
    before = ctx.states.get(ctx.header.stream.name)
    candidates = queue_candidates(ctx, writer.plan) if writer.writes else None
    plan, computed = writer.verified()
    state = with_sweeps(ctx, plan, next_state(ctx, plan, load_id, computed))
    check = SentinelCheck(ctx.db, ctx.target.name, writer.schema)
    if writer.writes and (plan.counts.changed or (plan.counts.read and not state.sentinels)):
        state = with_sentinels(ctx, plan, state, check, candidates)
    others = other_states(ctx, plan, load_id)
    for other in others:
        if other.retired and not ctx.states[other.stream.name].retired:
            state = with_inherited_sentinels(state, other, check)
    confirmed = min(plan.set_aside, plan.counts.unchanged)  # the dedupe has counted these
    counts = plan.counts.plus(read=-confirmed, unchanged=-confirmed)
    reading = ctx.header.reading
    result = LoadResult(ctx.name, reading.range, counts, state, 0, load_id, _notes(ctx, plan), before, lag=reading.lag)

    is_worth_logging = counts.changed or _changes_lists(plan) or others or ctx.header.start.note or writer.altered
    if before and not (is_worth_logging or has_changed(before, state, for_log=True)):
        quiet = replace(state, load_id=before.load_id)
        can_wait = ctx.db.can.keeps_versions and frees_no_log(before, quiet)
        state = _save(ctx, quiet, before) if has_changed(before, quiet) and not can_wait else before
        return replace(result, state=state, load_id=None, seconds=_seconds(ctx))
    state = _save(ctx, state, before)
    for other in others:
        ctx.ledger.save(other, ctx.states[other.stream.name])
    write_lists(ctx, plan, load_id)
    result = replace(
        result,
        state=state,
        partition=plan.partition.name if plan.partition else None,
        seconds=_seconds(ctx),
    )
    mode = "repair" if ctx.header.repairs else ctx.options.mode.label
    ctx.ledger.log(result, mode, ctx.layout.changes, **_about_rejects(ctx, plan))
    return result


def _notes(ctx: Context, plan: Plan) -> tuple[str, ...]:
    about_start = filter(None, [ctx.header.start.note, ctx.conflict.note])
    return (*about_start, *plan.notes, *ctx.layout.changes, *ctx.layout.blocked.values())


def _changes_lists(plan: Plan) -> bool:
    """Whether the plan changes the ledger's rejects, edits, partitions or state of the table."""
    changes_edits = plan.edits or plan.dropped_edits
    changes_partitions = plan.partition or plan.lost_partitions
    return bool(plan.staging.rejects.any or changes_edits or changes_partitions or plan.table_state)


def _about_rejects(ctx: Context, plan: Plan) -> dict[str, object]:
    rejects = plan.staging.rejects
    newly_rejected = 0 if ctx.header.replays else rejects.new
    corrected_by = next((each.by for each in rejects.corrected), None)
    return {"rejected_before": plan.counts.rejected - newly_rejected, "corrected_by": corrected_by}


def _seconds(ctx: Context) -> float:
    stopwatch = ctx.db.run.stopwatch
    return stopwatch.total_seconds if stopwatch else time.monotonic() - ctx.began


def _save(ctx: Context, state: StreamState, before: StreamState | None) -> StreamState:
    ctx.ledger.ensure(state.delivered.pages if state.delivered else ())
    return ctx.ledger.save(state, before)


def write_lists(ctx: Context, plan: Plan, load_id: str) -> None:
    ledger = ctx.ledger
    stream = ctx.header.stream.name
    rejects = plan.staging.rejects
    ledger.delete_each(REJECTS, [entry.id for entry in rejects.dropped])
    if rejects.adds:
        add_rejects(ledger, stream, load_id, rejects.added)
    if plan.table_state:
        ledger.ensure(plan.table_state.pages)
        ledger.replace_table_state(plan.table_state, ctx.table_state)
    forget_corrections(ledger, rejects.ended_corrections)
    write_corrections(ledger, rejects.corrected)
    write_edits(ledger, plan.edits)
    forget_edits(ledger, plan.dropped_edits)
    partitions = Partitions(ledger)
    for lost in plan.lost_partitions:
        partitions.shrink(lost, heir=ctx.partition)
    recounted = {entry.partition for entry in rejects.dropped if not plan.partition or entry.partition != ctx.partition}
    changed = [partitions.find(name) for name in recounted if name]
    for partition in [*changed, plan.partition]:
        if partition:
            partitions.save(partition)
    if plan.idempotency_key and plan.counts.read:
        ledger.delete(RECEIPTS, receipt=plan.idempotency_key)
        ledger.insert(RECEIPTS, receipt=plan.idempotency_key, stream=stream)
