"""``incload dbt-sources``: prints a ``sources.yml`` for a pipeline's tables."""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import redirect_stdout
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import pairwise
from typing import Any

import yaml
from croniter import croniter  # type: ignore[import-untyped]

from airflow_incload.cli.progress import ProgressBar
from airflow_incload.cli.runs import new_run, warnings_to
from airflow_incload.core.cursor import parse_duration
from airflow_incload.core.run import log
from airflow_incload.engines.sharing import shared_connections
from airflow_incload.jobs.supervise import supervise
from airflow_incload.pipeline import dbt
from airflow_incload.pipeline.plan import load_pipeline
from airflow_incload.pipeline.resolve import resolve
from airflow_incload.pipeline.templates import outside_airflow, rendered

_RUNS_TO_WARN = 2
_RUNS_TO_FAIL = 6


def dbt_sources(arguments: argparse.Namespace) -> int:
    pipeline = load_pipeline(arguments.file)
    run = new_run(arguments, pipeline.file.name, pipeline.file)
    gap = longest_gap(pipeline.file.schedule)
    warn = parse_duration(arguments.warn_after or _RUNS_TO_WARN * gap, "--warn-after")
    error = parse_duration(arguments.error_after or max(warn, _RUNS_TO_FAIL * gap), "--error-after")

    def job() -> dict[str, Any]:
        with shared_connections(run):
            resolution = resolve(run, pipeline, partial(rendered, render=outside_airflow(run)), arguments.tables)
            for plan in resolution.held:
                log.warning("%s is left out, as it is held.", plan.name)
            gone = [] if arguments.tables else resolution.gone
            for state in gone:
                log.warning("%s is left out, as it is gone from the source.", state.stream.source.label)
            return dbt.sources(run, pipeline.file.name, resolution.tables, warn, error)

    with warnings_to(ProgressBar()), redirect_stdout(sys.stderr):  # Airflow logs to stdout
        document = supervise(run, job)
    if arguments.json:
        print(json.dumps({"ok": True, **document}, indent=2))
    else:
        print(f"# Written by incload dbt-sources, for the pipeline {pipeline.file.name}.")
        print(yaml.safe_dump(document, sort_keys=False, allow_unicode=True, width=120), end="")
    return 0


def longest_gap(schedule: str | None) -> timedelta:
    """The longest time between two runs, such as a weekend. It is a day for a pipeline without a regular schedule."""
    if not (schedule and croniter.is_valid(schedule)):
        return timedelta(days=1)
    start = datetime(2024, 1, 1, tzinfo=UTC)
    times = croniter(schedule, start)
    runs = list[datetime]()
    while len(runs) < 13 or runs[-1] - runs[0] < timedelta(days=8):
        runs.append(times.get_next(datetime))
    return max(later - earlier for earlier, later in pairwise(runs))
