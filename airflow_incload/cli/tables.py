"""Runs a command on each table of a pipeline, and reports. One table's failure does not stop the others."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any, TextIO

from airflow_incload.cli.progress import ProgressBar
from airflow_incload.cli.runs import explained, new_run, warnings_to
from airflow_incload.core.cursor import Window
from airflow_incload.core.run import Run, log
from airflow_incload.core.stream_state import StreamState
from airflow_incload.engines.sharing import shared_connections
from airflow_incload.engines.stand_ins import using_stand_ins
from airflow_incload.jobs.health import Status
from airflow_incload.jobs.supervise import supervise
from airflow_incload.pipeline import runner, steps
from airflow_incload.pipeline.functions import import_from_beside
from airflow_incload.pipeline.patterns import gone_notice
from airflow_incload.pipeline.plan import Pipeline, TablePlan, load_pipeline
from airflow_incload.pipeline.resolve import Resolution, resolve
from airflow_incload.pipeline.templates import outside_airflow, rendered


def for_each_table(arguments: argparse.Namespace) -> int:
    pipeline = load_pipeline(arguments.file)
    bar = ProgressBar()
    out = None if arguments.json else sys.stdout
    import_from_beside(arguments.file)
    run = new_run(arguments, pipeline.file.name, pipeline.file)

    def job() -> dict[str, Any]:
        with nullcontext() if _may_load(arguments) else using_stand_ins(run), shared_connections(run):
            resolution = _tables(run, pipeline, arguments)
            bar.tables = len(resolution.tables) + len(resolution.held)
            for warning in resolution.warnings:
                log.warning("%s", warning)
            show = partial(_shown, bar=bar, out=out, first_failed={})
            by_name = {}
            for report in _reports(run, resolution.tables, arguments):
                by_name[report.plan.name] = show(report)
            for plan in resolution.held:
                by_name[plan.name] = show(runner.TableReport(plan, [steps.held(plan)]))
        tables = [by_name[plan.name] for plan in (*resolution.tables, *resolution.held)]
        if arguments.command == "status" and not arguments.tables:
            tables += [_gone(state, bar, out) for state in resolution.gone]
        return {"ok": all(table["ok"] for table in tables), "tables": tables, "warnings": resolution.warnings}

    with warnings_to(bar), redirect_stdout(sys.stderr):  # Airflow logs to stdout, once a conn_id has it imported
        outcome = supervise(run, job, bar.show, bar.every)
    if arguments.json:
        print(json.dumps({"pipeline": pipeline.file.name, **outcome}, indent=2))
    else:
        total = len(outcome["tables"])
        failed = [table["name"] for table in outcome["tables"] if not table["ok"]]
        if failed and total > 1:
            bar.say(f"{len(failed)} of {total} tables need attention: {', '.join(failed)}", sys.stderr)
    return 0 if outcome["ok"] else 1


def _may_load(arguments: argparse.Namespace) -> bool:
    return arguments.command == "resync" or (arguments.command == "run" and not arguments.dry_run)


def _gone(state: StreamState, bar: ProgressBar, out: TextIO | None) -> dict[str, Any]:
    name = state.stream.source.place.removeprefix(f"{state.stream.source.database}/")
    reason = gone_notice(state)
    bar.say(f"{name}: {Status.GONE}\n  {reason}", out)
    return {"name": name, "stream": state.stream.name, "status": Status.GONE, "reason": reason, "ok": True}


def _tables(run: Run, pipeline: Pipeline, arguments: argparse.Namespace) -> Resolution:
    render = partial(rendered, render=outside_airflow(run))
    if arguments.command in ("run", "check", "resync") or pipeline.patterns:
        return resolve(run, pipeline, render, arguments.tables)
    return Resolution(list(map(render, pipeline.only(arguments.tables, pipeline.tables))))  # the source may be down


def _reports(run: Run, plans: list[TablePlan], arguments: argparse.Namespace) -> Iterator[runner.TableReport]:
    if (share := getattr(arguments, "max_delete_share", None)) is not None:
        plans = [replace(plan, options=replace(plan.options, max_delete_share=share)) for plan in plans]
    match arguments.command:
        case "run":
            window = Window(*(side or None for side in arguments.backfill)) if arguments.backfill else None
            if not arguments.dry_run:
                return runner.replicate(run, plans, window)
            return runner.each_table(run, plans, partial(steps.dry_run, window=window))
        case "check" if arguments.repair:
            return runner.repair(run, plans)
        case "check":
            return runner.each_table(run, plans, partial(steps.check, repair=False))
        case "resync":
            return runner.resync(run, plans)
        case "reset":
            return runner.each_table(run, plans, partial(steps.reset, to=arguments.to))
        case "status":
            return runner.each_table(run, plans, steps.status)
    return runner.each_table(run, plans, steps.replay)


def _shown(
    report: runner.TableReport, bar: ProgressBar, out: TextIO | None, first_failed: dict[str, str]
) -> dict[str, Any]:
    """Print one table's outcome, and return it for ``--json``.

    ``first_failed`` maps each error message to the first table that had it, so that a long one is printed only once.
    """
    shown = {"name": report.plan.name, **report.fields, "ok": report.ok}
    bar.done += 1
    for outcome in report.outcomes:
        bar.say(outcome.text, out)
    if report.error:
        name = report.plan.name
        text = explained(report.error)
        shown["error"] = text
        first = first_failed.setdefault(text, name)
        if first != name and "\n" in text:
            bar.say(f"{name} failed as {first} did.", sys.stderr)
        else:
            bar.say(f"{name} failed: {text}", sys.stderr)
    return shown
