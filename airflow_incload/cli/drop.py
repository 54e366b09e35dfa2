"""``incload drop``: removes a pipeline's slot and publication from its source."""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial

from airflow_incload.cli.progress import ProgressBar
from airflow_incload.cli.runs import new_run, warnings_to
from airflow_incload.core.errors import IncloadError
from airflow_incload.core.run import Run
from airflow_incload.engines.stand_ins import using_stand_ins
from airflow_incload.jobs.slots import drop_slots
from airflow_incload.pipeline.plan import Pipeline, TablePlan, load_pipeline
from airflow_incload.pipeline.resolve import resolve
from airflow_incload.pipeline.templates import outside_airflow, rendered


def drop(arguments: argparse.Namespace) -> int:
    pipeline = load_pipeline(arguments.file)
    name = pipeline.file.name
    run = new_run(arguments, name, pipeline.file)
    with using_stand_ins(run), warnings_to(ProgressBar()), redirect_stdout(sys.stderr):  # Airflow logs to stdout
        result = drop_slots(run, [(plan.source, plan.target) for plan in _tables(run, pipeline)], name)
    ok = not (result.errors and result.kept)
    if arguments.json:
        print(json.dumps({"pipeline": name, "ok": ok, **asdict(result)}, indent=2))
        return 0 if ok else 1
    if result.dropped:
        dropped = " and ".join(result.dropped)
        print(f"Dropped {dropped}. The tables are kept, and another run would compare them in full.")
    elif not result.kept:
        print(f"The source has nothing that {name} made.")
    for message in (*result.errors, *result.kept):
        print(message, file=sys.stderr)
    return 0 if ok else 1


def _tables(run: Run, pipeline: Pipeline) -> list[TablePlan]:
    """The tables that the patterns match, whose ledgers name the slot, and then the file's own entries."""
    render = partial(rendered, render=outside_airflow(run))
    entries = [render(plan) for plan in (*pipeline.tables, *pipeline.patterns)]
    try:
        return [*resolve(run, pipeline, render).tables, *entries]
    except IncloadError:  # a pipeline that can no longer run may still have a slot
        return entries
