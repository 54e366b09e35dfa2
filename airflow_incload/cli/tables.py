"""Runs a command on each table of a pipeline, and reports. One table's failure does not stop the others."""

from __future__ import annotations

import argparse
import json
import logging
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any, TextIO

from airflow_incload.bridge.services import AirflowServices
from airflow_incload.cli.progress import ProgressBar
from airflow_incload.core.cursor import Window, now
from airflow_incload.core.errors import IncloadError
from airflow_incload.core.run import Caller, Run, log, new_id
from airflow_incload.jobs.attempts import full_disk_named
from airflow_incload.jobs.supervise import supervise
from airflow_incload.pipeline import steps
from airflow_incload.pipeline.plan import TablePlan, load_pipeline
from airflow_incload.pipeline.templates import rendered

Step = Callable[[Run, TablePlan], steps.Outcomes]


def for_each_table(arguments: argparse.Namespace) -> int:
    pipeline = load_pipeline(arguments.file)
    plans, step = pipeline.only(arguments.tables), _step(arguments)
    bar = ProgressBar(len(plans))
    log.addHandler(bar)
    log.setLevel(logging.WARNING)
    log.propagate = False
    run_id, started_at, out, reports = f"command__{new_id()}", now(), sys.stdout, []
    with redirect_stdout(sys.stderr):  # Airflow logs to stdout, once a conn_id has it imported
        for plan in plans:  # under the names of its DAG and task, so that either can take over from the other
            run = Run(AirflowServices(), Caller(pipeline.file.name, f"{plan.group}.load", run_id), started_at)
            job = partial(_report, run, plan, step, bar, None if arguments.json else out)
            reports.append(supervise(run, job, bar.show, bar.every))
            bar.done += 1
    ok = all(report["ok"] for report in reports)
    if arguments.json:
        print(json.dumps({"pipeline": pipeline.file.name, "ok": ok, "tables": reports}, indent=2))
    return 0 if ok else 1


def _step(arguments: argparse.Namespace) -> Step:
    match arguments.command:
        case "run":
            window = Window(*(side or None for side in arguments.backfill)) if arguments.backfill else None
            return partial(steps.dry_run if arguments.dry_run else steps.load, window=window)
        case "check":
            return partial(steps.check, repair=arguments.repair)
        case "reset":
            return partial(steps.reset, to=arguments.to)
    return steps.status if arguments.command == "status" else steps.replay


def _report(run: Run, plan: TablePlan, step: Step, bar: ProgressBar, out: TextIO | None) -> dict[str, Any]:
    report: dict[str, Any] = {"name": plan.name, "ok": True}
    try:
        with full_disk_named():
            for outcome in step(run, rendered(plan, run)):
                report |= {**outcome.fields, "ok": report["ok"] and outcome.ok}
                bar.say(outcome.text, out)
    except Exception as error:
        if os.environ.get("INCLOAD_DEBUG"):
            raise
        unforeseen = f"an unforeseen {type(error).__name__}. Set INCLOAD_DEBUG=1 to see where."
        report |= {"ok": False, "error": str(error) if isinstance(error, IncloadError) else unforeseen}
        bar.say(f"{plan.name} failed: {report['error']}", sys.stderr)
    return report
