"""What a commit records of the stream's sweep and its audit."""

from __future__ import annotations

from dataclasses import replace

from airflow_incload.core.audit import gives_up_sweep, why_no_sweep
from airflow_incload.core.cursor import now
from airflow_incload.core.facts import Span
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.sweep import Aim, AuditState, Differences, Sweep
from airflow_incload.core.watermark import earlier
from airflow_incload.write.context import Context
from airflow_incload.write.plan import Plan


def why_no_audit(ctx: Context) -> str | None:
    reading = ctx.header.reading
    if reason := reading.why_no_audit or why_no_sweep(ctx.options, reading.transformed):
        return reason
    return None if ctx.layout.keys else "it is an append without a key"


def with_sweeps(ctx: Context, plan: Plan, state: StreamState) -> StreamState:
    if ctx.conflict.fixed is None:
        state = _after_load(ctx, plan, state)
    # The sweep changed nothing, so an earlier read is not stale.
    elif plan.sweep and ctx.state and not plan.counts.changed:
        state = replace(state, read_at=ctx.state.read_at)
    if plan.sweep is None or plan.sweep.aim is Aim.CHECK:
        return state
    return _after_audit(state, plan.sweep) if plan.sweep.aim.is_audit else _after_sweep(state, plan.sweep)


def _after_load(ctx: Context, plan: Plan, state: StreamState) -> StreamState:
    before = ctx.state
    reading = ctx.header.reading
    audit = before.audit if before else AuditState()
    audit = replace(audit, off=why_no_audit(ctx), repairs=_may_repair(ctx), skipped=_skipped(ctx))
    audit = replace(audit, is_costly=ctx.db.can.charges_for_reads)
    state = replace(state, audit=audit, first_load=plan.first_load, sweep=None, verified_at=None)
    if plan.first_load:
        return state
    if not reading.complete:
        return _after_incremental_load(ctx, state, before) if before else state
    state = _without_findings(state)
    if reading.transformed:
        return state
    if before and before.first_load and plan.adopts is not None:
        return replace(state, verified_at=before.first_load.began_at)
    return replace(state, verified_at=reading.read_at)


def _after_incremental_load(ctx: Context, state: StreamState, before: StreamState) -> StreamState:
    state = replace(state, verified_at=before.verified_at)
    if gives_up_sweep(before, ctx.options, ctx.header.reading.transformed):
        return replace(state, position=state.position.read_again())
    return replace(state, sweep=before.sweep)


def _may_repair(ctx: Context) -> bool:
    """Whether the audit may overwrite rows: only if no row of the table can have been corrected by hand on purpose."""
    if ctx.existing is None:
        return True
    if ctx.state:
        return ctx.state.audit.repairs
    if ctx.others:
        return all(other.audit.repairs for other in ctx.others)
    return not ctx.took_over


def _skipped(ctx: Context) -> tuple[Span, ...]:
    """The cursor values that are left out because someone moved the watermark forward."""
    if ctx.state is None:
        return ()
    skipped = ctx.state.audit.skipped
    start = ctx.header.start.position
    saved = ctx.state.position
    if not start.rewound or start.watermark is None or ctx.loss:
        return skipped
    was = (saved.undo or saved).watermark
    if was != start.watermark and earlier(was, start.watermark) == was:
        return (*skipped, Span(was, start.watermark))
    return tuple(span for span in skipped if not _is_read_again(span, start.watermark))


def _is_read_again(span: Span, watermark: object) -> bool:
    return not isinstance(watermark, str) and earlier(watermark, span.start) == watermark


def _without_findings(state: StreamState) -> StreamState:
    """The state once every row has been loaded again."""
    return replace(state, audit=replace(state.audit, sweep=None, skipped=(), unrepaired=Differences()))


def _after_sweep(state: StreamState, sweep: Sweep) -> StreamState:
    if not sweep.is_done:
        return replace(state, sweep=sweep)
    if sweep.refusal or sweep.next_aim is sweep.aim:
        return replace(state, sweep=sweep.restarted(now()))
    if sweep.aim is Aim.CATCH_UP:
        state = replace(_without_findings(state), verified_at=sweep.began_at)
    return replace(state, sweep=Sweep(aim=sweep.next_aim, began_at=now()) if sweep.next_aim else None)


def _after_audit(state: StreamState, sweep: Sweep) -> StreamState:
    audit = replace(state.audit, sweep=sweep, worked_at=now())
    if not sweep.is_done:
        return replace(state, audit=audit)
    unrepaired = sweep.unrepaired
    is_verified = not (unrepaired.total or sweep.refusal)
    repairs = audit.repairs or is_verified or sweep.aim is Aim.AUDIT
    last_pass = replace(sweep, rest=None, with_extras=())
    audit = replace(audit, sweep=None, last_pass=last_pass, unrepaired=unrepaired, repairs=repairs)
    return replace(state, audit=audit, verified_at=sweep.began_at if is_verified else state.verified_at)
