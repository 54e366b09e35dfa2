"""Commits the next range of a stream's sweep or audit, together with its progress."""

from __future__ import annotations

import sys
from dataclasses import replace

from airflow_incload.core import ranges as sizes
from airflow_incload.core.batch import Header
from airflow_incload.core.comparing import ComparedRows
from airflow_incload.core.cursor import now
from airflow_incload.core.destination import RangeRequest
from airflow_incload.core.ports import Reader
from airflow_incload.core.reading import KeyCheck
from airflow_incload.core.results import RangeResult
from airflow_incload.core.run import new_id
from airflow_incload.core.source_table import changes_between
from airflow_incload.core.start import Start
from airflow_incload.core.stream import Stream
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.sweep import Aim, Sweep
from airflow_incload.core.words import counted
from airflow_incload.engines import statements
from airflow_incload.write import guards
from airflow_incload.write.commit import commit
from airflow_incload.write.context import Context
from airflow_incload.write.next_range import whole_source
from airflow_incload.write.plan import Plan
from airflow_incload.write.range_step import RangeStep, without_rows
from airflow_incload.write.read_context import read_context
from airflow_incload.write.related import keys_to_itself
from airflow_incload.write.sweep_state import why_no_audit
from airflow_incload.write.target_table import TargetTable

_LABELS = {
    Aim.CATCH_UP: "catching up",
    Aim.RECHECK: "recheck",
    Aim.DELETES: "deletes",
    Aim.AUDIT: "audit",
    Aim.REPORT: "audit",
}


def sweep_range(target: TargetTable, request: RangeRequest, audit: Aim | None) -> RangeResult:
    """Compare and commit the next range.

    It does nothing if the stream must be loaded first, as after a reset or a change of its columns.

    :param audit: Work on the audit, with this aim, and not on the sweep that a load has left.
    """
    source = request.source
    sql = target.ledger.db.sql
    target.create_enums(source.columns)
    target.lock()  # before the source's snapshot, so that the table has no rows newer than it
    state = target.ledger.states().get(request.stream.name)
    sweep = _next_pass(state, audit) if state else None
    if state is None or sweep is None or must_load_first(state, source):
        sql.rollback()
        return RangeResult(state)
    theirs = source.compared_rows()
    ctx = _context(target, request, state, theirs, sweep)
    table_needs_a_load = ctx.loss or ctx.layout.changes or ctx.existing is None
    plan = None if table_needs_a_load else _plan(ctx, source, theirs, sweep)
    theirs.close()
    if plan is None:
        sql.rollback()
        return RangeResult(state)
    # A range that broke a constraint is tried again with the whole table, and then parents must come first.
    foreign_keys = [] if ctx.db.run.try_to_split() else keys_to_itself(ctx)
    result = commit(ctx, plan, foreign_keys)
    return RangeResult(result.state, plan.sweep, result)


def resync(target: TargetTable, stream: Stream, by: str | None) -> StreamState | None:
    """Rewind the stream, so that its next load compares every row. It keeps its place in a change log."""
    ledger = target.ledger
    target.lock()
    before = ledger.states().get(stream.name)
    if before is None:
        ledger.db.sql.rollback()
        return None
    if before.first_load:
        ledger.db.catalog.drop_table(statements.table(target.hidden_name(stream.name)))
    state = replace(before, load_id=new_id(), position=before.position.resynced(), first_load=None, sweep=None)
    state = ledger.save(replace(state, audit=replace(state.audit, repairs=True)), before)
    ledger.event("resync", stream.name, {"by": by})
    ledger.db.sql.commit()
    return state


def must_load_first(state: StreamState, source: Reader) -> bool:
    """Whether the stream was rewound, or its source has changed, since its last load."""
    table = source.source_table
    was_migrated = table is not None and bool(changes_between(state.recorded_table(table), table))
    return state.position.rewound or state.definition != source.definition or was_migrated


def _next_pass(state: StreamState, audit: Aim | None) -> Sweep | None:
    if audit is None:
        return state.sweep
    if state.sweep or state.first_load:
        return None
    under_way = state.audit.sweep
    return under_way if under_way and under_way.aim is audit else Sweep(aim=audit, began_at=now())


def header_of(request: RangeRequest, state: StreamState, theirs: ComparedRows, label: str) -> Header:
    """The header of one range's rows. Rows with one key are always in one range, so the load can look for repeats."""
    source = request.source
    return Header(
        new_id(),
        request.stream,
        source.definition,
        Start(state.position, state.revision, state.load_id),
        theirs.schema,
        replace(theirs.reading, range=label, key_check=KeyCheck.NO_REPEATS),
        new_id(),
        repairs=True,
        origin=source.origin,
        source_table=state.source_table,
    )


def _context(
    target: TargetTable, request: RangeRequest, state: StreamState, theirs: ComparedRows, sweep: Sweep
) -> Context:
    options = request.options
    if sweep.log_has_no_gap and options.max_delete_share is None:
        options = replace(options, max_delete_share=1)
    if sweep.aim is Aim.REPORT:
        options = replace(options, max_rejects=sys.maxsize)
    return read_context(target, header_of(request, state, theirs, _LABELS[sweep.aim]), options)


def _plan(ctx: Context, source: Reader, theirs: ComparedRows, sweep: Sweep) -> Plan | None:
    state = ctx.state
    assert state
    if sweep.aim.is_audit and sweep.rest is None and (obstacle := _obstacle_to_audit(ctx, source)):
        return without_rows(ctx, replace(sweep, refusal=obstacle))
    step = RangeStep(ctx, source, theirs, sweep)
    if sweep.aim is Aim.CATCH_UP:  # it stands in for a read of every row, pending or not
        step.comparison.narrow()
    else:
        step.comparison.narrow(lambda: source.compared_rows(state.position, state.audit.skipped))
    if sweep.aim.is_audit and step.comparison.theirs.unknown_pending:
        return None
    plan = step.plan()
    if sweep.aim is Aim.REPORT:
        return without_rows(ctx, plan.sweep)
    guards.check_plan(ctx, plan)
    return _as_repaired(plan, state) if sweep.aim is Aim.AUDIT else plan


def _obstacle_to_audit(ctx: Context, source: Reader) -> str | None:
    if reason := why_no_audit(ctx):
        return reason
    ranges = source.key_ranges
    assert ranges
    if not whole_source(ctx, ranges).columns and ranges.has_more_rows_than(sizes.RANGE_ROWS):
        return "it is too large for one range, and it has no index on a plain key by which to split it into several"
    return None


def _as_repaired(plan: Plan, state: StreamState) -> Plan:
    if not (repaired := plan.counts.changed):
        return plan
    in_source = "a write that the change log did not record"
    if state.position.log is None:
        in_source = "an update that left the cursor alone, a backdated row"
    cause = f"probably because of {in_source}, or a change made in the target"
    note = f"the audit repaired {counted(repaired, 'row')}, {cause}"
    return replace(plan, left_out=plan.left_out.plus(repaired=repaired)).noting(note)
