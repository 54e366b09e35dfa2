"""The audit: spends a share of each run comparing rows with the source, the ranges checked longest ago first."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from airflow_incload.core import audit as rules
from airflow_incload.core.cursor import now
from airflow_incload.core.errors import IncloadError
from airflow_incload.core.run import Run, log
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.sweep import Sweep
from airflow_incload.core.words import counted, span
from airflow_incload.engines.sharing import shared_connections
from airflow_incload.jobs.failures import record_failures
from airflow_incload.jobs.sweeping import Sweeper
from airflow_incload.jobs.table_load import TableLoad

_SECONDS_TO_FINISH = 15
"""The time that the audit leaves for the task's later steps."""
_LONGEST_RANGE_SECONDS = 300


def is_due(load: TableLoad, state: StreamState) -> bool:
    due_at = _due_at(load, state)
    return due_at is not None and due_at <= now()


def _due_at(load: TableLoad, state: StreamState) -> datetime | None:
    if load.config.window or not load.can_sweep:
        return None
    return rules.due_at(state, load.config.source.audit_settings)


def audit(run: Run, tables: Sequence[Sweeper], others: Sequence[StreamState] = ()) -> None:
    """Compare one range if any is due, and more while the budget lasts. A failure here fails no load.

    :param others: The states of the job's other tables.
    """
    due = [table for table in tables if is_due(table.load, table.result.state)]
    time_left = run.seconds_left - _SECONDS_TO_FINISH
    if not due or time_left <= 0:
        return
    due.sort(key=_due_since)
    states = [*others, *(table.result.state for table in tables)]
    share = max(table.load.config.source.audit_settings.share for table in due) / run.sibling_tasks
    seconds = rules.budget(_due_since(due[0]), states, share, now())
    deadline = time.monotonic() + min(seconds, time_left / 2)
    with run.branch(min(seconds + _LONGEST_RANGE_SECONDS, time_left)) as audit_run, shared_connections(audit_run):
        has_compared = False
        for table in due:
            if audit_run.cancelled or (has_compared and time.monotonic() >= deadline):
                break
            has_compared |= _audit_table(run, audit_run, table, deadline)
    run.check()
    states = [*others, *(table.result.state for table in tables)]
    horizon = min(table.load.config.source.audit_settings.horizon_of(table.result.state) for table in due)
    _warn_if_too_slow(states, share, horizon)


def _due_since(table: Sweeper) -> datetime:
    return _due_at(table.load, table.result.state) or now()


def _audit_table(run: Run, audit_run: Run, table: Sweeper, deadline: float) -> bool:
    """Audit one table's ranges until the deadline. Returns whether any range was compared."""
    aim = rules.aim_of(table.result.state, table.load.config.source.audit_settings)
    try:
        sweep = table.audit(audit_run, aim)
        while sweep and not sweep.is_done and (sweep.is_counted or time.monotonic() < deadline):
            sweep = table.audit(audit_run, aim)
    except Exception as error:
        run.check()
        _record_failure(run, table, error, was_cut_short=audit_run.cancelled)
        return False
    if sweep and sweep.is_done:
        _note_findings(table, sweep)
    return sweep is not None and sweep.rest is not None


def _record_failure(run: Run, table: Sweeper, error: Exception, was_cut_short: bool) -> None:
    name = table.result.table
    if was_cut_short:
        log.warning("%s: the audit ran out of time in the middle of a range. The next run does that range again.", name)
        return
    log.warning("%s: the audit failed: %s", name, error, exc_info=None if isinstance(error, IncloadError) else error)
    with table.load.as_caller(run):
        record_failures(run, [(table.load.target, table.load.config.stream, error)], "audit_failure")


def _note_findings(table: Sweeper, sweep: Sweep) -> None:
    if notice := table.result.state.audit.notice:
        log.warning("%s: %s", table.result.table, notice)
        table.result = replace(table.result, notes=(*table.result.notes, notice))
    elif not sweep.refusal:
        log.info("%s: the audit has compared the whole table: %s", table.result.table, counted(sweep.rows, "row"))


def _warn_if_too_slow(states: Sequence[StreamState], share: float, horizon: timedelta) -> None:
    seconds = sum(state.audit.seconds_for_a_pass for state in states)
    if share and seconds / share > horizon.total_seconds():
        log.warning(
            "At this audit_share, comparing every row takes about %s, and audit is %s. Raise audit_share or audit.",
            span(timedelta(seconds=seconds / share)),
            span(horizon),
        )
