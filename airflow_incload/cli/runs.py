"""What the commands share: the ``Run``, the logging, and how an error is shown."""

from __future__ import annotations

import argparse
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

from airflow_incload.bridge.services import AirflowServices
from airflow_incload.core.errors import IncloadError
from airflow_incload.core.run import Caller, Run, log, new_id
from airflow_incload.pipeline.model import PipelineFile


def new_run(arguments: argparse.Namespace, name: str, file: PipelineFile | None = None) -> Run:
    """The run for a command. ``name`` is the pipeline's name, which is also its DAG's id."""
    run = Run(AirflowServices(dag_id=name, team=arguments.team), Caller(name, "command", f"command__{new_id()}"))
    run.logs_sql = arguments.log_sql or bool(file and file.log_sql)
    return run


def explained(error: Exception, ours: tuple[type[Exception], ...] = (IncloadError,)) -> str:
    """The error's message. Another package's message is left out, since it may hold a credential."""
    if os.environ.get("INCLOAD_DEBUG"):
        raise error
    if isinstance(error, ours):
        return str(error)
    return f"an unexpected {type(error).__name__}. Set INCLOAD_DEBUG=1 to see where."


@contextmanager
def warnings_to(handler: logging.Handler) -> Iterator[None]:
    level = log.level
    propagate = log.propagate
    log.addHandler(handler)
    log.setLevel(logging.WARNING)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
