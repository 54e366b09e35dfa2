"""Runs a step on each of a pipeline's tables, for both the command and Airflow's tasks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from airflow_incload.core.cursor import Window, now
from airflow_incload.core.errors import DataError
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import Run, log
from airflow_incload.engines.sharing import shared_connections
from airflow_incload.jobs.groups import groups_of, units_of
from airflow_incload.jobs.joint_repair import repair_together
from airflow_incload.jobs.replicate import load_tables
from airflow_incload.jobs.retries import result_or_error
from airflow_incload.jobs.table_load import TableLoad
from airflow_incload.pipeline import steps, survey
from airflow_incload.pipeline.freshness import Loaded, mark_current
from airflow_incload.pipeline.plan import TablePlan
from airflow_incload.pipeline.renames import rename_copy
from airflow_incload.pipeline.steps import Outcome

Step = Callable[[Run, TablePlan], steps.Outcomes]
_TASK_BYTES = 256 * 2**20
"""A table of this size is worth a task of its own."""
_TABLE_BYTES = 2 * 2**20
"""The fixed cost of loading a table, expressed in bytes."""


@dataclass(frozen=True)
class TableReport:
    plan: TablePlan
    outcomes: Sequence[Outcome] = field(default_factory=list)
    error: Exception | None = None
    load: LoadResult | None = None
    """Set if the load committed, even if a later step failed."""

    @property
    def ok(self) -> bool:
        return self.error is None and all(outcome.ok for outcome in self.outcomes)

    @property
    def fields(self) -> dict[str, Any]:
        return {name: value for outcome in self.outcomes for name, value in outcome.fields.items()}


def each_table(run: Run, plans: Sequence[TablePlan], step: Step) -> Iterator[TableReport]:
    with shared_connections(run):
        for plan in plans:
            yield _run_step(run, TableReport(plan), step)


def repair(run: Run, plans: Sequence[TablePlan]) -> Iterator[TableReport]:
    """Repair each table by itself. Those that a foreign key blocks are then repaired together."""
    repair_alone = partial(steps.check, repair=True)
    with shared_connections(run):
        for group in groups_of(run, [plan.target for plan in plans]):
            reports = [_run_step(run, TableReport(plans[index]), repair_alone) for index in group.members]
            blocked = []
            if group.keys and not group.refusal:
                blocked = [report.plan for report in reports if isinstance(report.error, DataError)]
            yield from (report for report in reports if report.plan not in blocked)
            if not blocked:
                continue
            loads = list(map(steps.table_load, blocked))
            results = result_or_error(run, partial(repair_together, run, loads, group.keys))
            for index, plan in enumerate(blocked):
                if isinstance(results, Exception):
                    yield TableReport(plan, error=results)
                else:
                    yield TableReport(plan, [steps.checked(results[index])])


def _run_step(run: Run, report: TableReport, step: Step) -> TableReport:
    outcomes = list(report.outcomes)

    def work() -> None:
        with steps.table_load(report.plan).as_caller(run):
            for outcome in step(run, report.plan):
                outcomes.append(outcome)  # one by one, to keep those before an error

    return replace(report, error=result_or_error(run, work), outcomes=outcomes)


def replicate(run: Run, plans: Sequence[TablePlan], window: Window | None = None) -> Iterator[TableReport]:
    """Load each table, then expire and compact it."""
    by_name = {plan.name: plan for plan in plans}
    loads: list[TableLoad] = []
    began = now()
    loaded: list[Loaded] = []
    renamed: dict[str, list[str]] = {}
    with shared_connections(run):
        for plan in plans:
            if window and (left_out := steps.left_out_of_backfill(plan)):
                yield TableReport(plan, [left_out])
                continue
            load = result_or_error(run, partial(_prepared, run, plan, window, renamed))
            if isinstance(load, Exception):
                yield TableReport(plan, error=load)
            else:
                loads.append(load)
        for load, result in load_tables(run, loads):
            plan = by_name[load.name]
            if isinstance(result, Exception):
                yield TableReport(plan, error=result)
                continue
            loaded.append(Loaded(plan.source, plan.target, result))
            yield _after_load(run, plan, result, renamed.get(plan.name, ()))
        if window is None:
            mark_current(run, loaded, began)


def _after_load(run: Run, plan: TablePlan, result: LoadResult, rename_notes: Sequence[str]) -> TableReport:
    """Report a committed load with its notes, and expire and compact its table."""
    for note in plan.settings.notes:
        log.info("%s: %s", plan.name, note)
    result = replace(result, notes=(*plan.settings.notes, *rename_notes, *result.notes))
    text = "\n".join(map(_with_notes, (result, *result.children)))
    report = TableReport(plan, [Outcome(text, result.as_json())], load=result)
    if plan.block.retention or plan.block.compact:
        return _run_step(run, report, steps.after_load)
    return report


def _prepared(run: Run, plan: TablePlan, window: Window | None, renamed: dict[str, list[str]]) -> TableLoad:
    """The table's load. If its copy had to be renamed first, ``renamed`` gets a note of that."""
    load = steps.table_load(plan, window)
    with load.as_caller(run):
        notice = rename_copy(run, plan)
    if notice:
        renamed[plan.name] = [notice]
    return load


def resync(run: Run, plans: Sequence[TablePlan]) -> Iterator[TableReport]:
    """Add each table's missing rows and correct its different ones. Extra rows are deleted only with ``deletes``.

    If that is interrupted, the next run goes on with it.
    """
    reports = list(each_table(run, plans, steps.resync))
    yield from (report for report in reports if report.error)
    yield from replicate(run, [report.plan for report in reports if not report.error])


def assign_to_tasks(run: Run, plans: Sequence[TablePlan], most: int) -> list[list[str]]:
    """Divide the tables' names among at most ``most`` tasks, with large tables apart and small ones together."""
    units: dict[object, list[TablePlan]] = {}
    slots = [steps.stream_config(plan).slot_key for plan in plans]
    for joined in units_of(groups_of(run, [plan.target for plan in plans]), slots):
        members = [plans[index] for index in joined.members]
        units.setdefault(members[0].target.lock_key(run.services), []).extend(members)
    sizes = survey.sizes(run, [plan.source for plan in plans])

    def weight(unit: Sequence[TablePlan]) -> int:
        return sum(sizes.get(id(plan.source), _TASK_BYTES) + _TABLE_BYTES for plan in unit)

    large = [unit for unit in units.values() if weight(unit) >= _TASK_BYTES]
    rest = sum(map(weight, units.values())) - sum(map(weight, large))
    count = min(most, len(units), len(large) + math.ceil(rest / _TASK_BYTES))
    tasks = [list[str]() for _ in range(count)]
    weights = [0] * count
    for unit in sorted(units.values(), key=weight, reverse=True):
        lightest = weights.index(min(weights))
        tasks[lightest] += [plan.name for plan in unit]
        weights[lightest] += weight(unit)
    return tasks


def _with_notes(result: LoadResult) -> str:
    return "\n".join([str(result), *(f"  {note}" for note in result.notes)])
