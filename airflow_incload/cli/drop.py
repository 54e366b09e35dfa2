"""``incload drop``: removes a pipeline's slot and publication from its source."""

from __future__ import annotations

import argparse
import json
import sys
from contextlib import redirect_stdout

from airflow_incload.bridge.services import AirflowServices
from airflow_incload.core.run import Caller, Run
from airflow_incload.jobs.slots import drop_slots
from airflow_incload.pipeline.plan import load_pipeline
from airflow_incload.pipeline.templates import outside_airflow, rendered


def drop(arguments: argparse.Namespace) -> int:
    pipeline = load_pipeline(arguments.file)
    name = pipeline.file.name
    run = Run(AirflowServices(), Caller(name, "command"))
    sources = [rendered(plan, outside_airflow(run)).source for plan in (*pipeline.tables, *pipeline.patterns)]
    with redirect_stdout(sys.stderr):  # Airflow logs to stdout, once a conn_id has it imported
        dropped = drop_slots(run, sources, name)
    if arguments.json:
        print(json.dumps({"pipeline": name, "ok": True, "dropped": dropped}, indent=2))
    elif dropped:
        print(f"Dropped {' and '.join(dropped)}. The tables are kept, and another run would compare them in full.")
    else:
        print(f"The source has nothing that {name} made.")
    return 0
