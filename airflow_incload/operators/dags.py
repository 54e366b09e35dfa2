"""DAGs from pipeline files."""

from __future__ import annotations

import inspect
import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any

import pendulum
from airflow.sdk import DAG, BaseOperator
from airflow.sdk.exceptions import AirflowFailException

from airflow_incload.bridge.import_errors import report_import_error
from airflow_incload.bridge.schedule import schedule_problem
from airflow_incload.core.cursor import parse_duration
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.run import log
from airflow_incload.operators.replicate import PipelineOperator
from airflow_incload.pipeline.document import Document, pipeline_files
from airflow_incload.pipeline.functions import import_from_beside, imported
from airflow_incload.pipeline.model import PipelineFile
from airflow_incload.pipeline.parse import parse
from airflow_incload.pipeline.plan import airflow_id, plan_pipeline

_LONG_AGO = datetime(2000, 1, 1)


def build_dags(path: str | os.PathLike[str]) -> list[DAG]:
    """Make DAGs of pipeline files. A broken file is listed among Airflow's import errors, and becomes a DAG that fails.

    :param path: A pipeline file, or a folder of them. A relative path starts at the calling file.
    :return: The DAGs, which are also registered with Airflow.
    """
    frame = inspect.currentframe()
    caller = Path(frame.f_back.f_code.co_filename if frame and frame.f_back else "")
    beside_caller = caller.parent / path
    path = beside_caller if beside_caller.exists() else Path(path)
    if not path.exists():
        raise ConfigError(f"build_dags found no file or folder {path}.")
    dags: dict[str, DAG] = {}
    for file in pipeline_files(path):
        try:
            dag = _dag(file)
            if dag.dag_id in dags:
                raise ConfigError(f"{file}: another file has the name {dag.dag_id} already.")
        except ConfigError as error:
            log.error("%s", error)
            report_import_error(file, str(error))
            dag = _broken(file, str(error), taken=set(dags))
        dag.fileloc = str(caller)  # or workers would look for the DAG in this module
        dag.auto_register = True
        with dag:
            dags[dag.dag_id] = dag
    return list(dags.values())


def _dag(path: Path) -> DAG:
    document = Document(path)
    file = parse(document)
    pipeline = plan_pipeline(file, document.error)
    if file.schedule and (problem := schedule_problem(file.schedule)):
        raise document.error(("schedule",), problem)
    if file.on_failure_callback or any(plan.block.transform for plan in (*pipeline.tables, *pipeline.patterns)):
        import_from_beside(path)
    default_args = _task_arguments(file, document)
    try:
        with DAG(
            file.name,
            description=file.description,
            schedule=file.schedule,
            start_date=_start_date(file),
            catchup=False,
            max_active_runs=1,
            tags=["incload", *file.tags],
            default_args=default_args,
            auto_register=False,
        ) as dag:
            PipelineOperator(task_id="replicate", pipeline=pipeline, backfill="params", log_sql=file.log_sql)
        dag.validate()
    except Exception as error:  # Airflow's own objections, which would otherwise hide every file's DAG
        raise ConfigError(f"{path}: {error}") from None
    return dag


def _start_date(file: PipelineFile) -> datetime | None:
    """The start date in the file's time zone, since Airflow takes a DAG's time zone from it."""
    if file.timezone is None:
        return file.start_date
    start = file.start_date or _LONG_AGO
    zone = pendulum.timezone(file.timezone)
    return start.astimezone(zone) if start.tzinfo else start.replace(tzinfo=zone)


def _task_arguments(file: PipelineFile, document: Document) -> dict[str, Any]:
    durations = {"retry_delay": file.retry_delay, "execution_timeout": file.timeout}
    given = file.model_dump(include={"owner", "retries", "pool", "queue"}, exclude_none=True)
    given |= {name: parse_duration(text, name) for name, text in durations.items() if text is not None}
    try:
        if file.on_failure_callback:
            given["on_failure_callback"] = imported(file.on_failure_callback, "callback")
    except ConfigError as problem:
        raise document.error(("on_failure_callback",), str(problem)) from None
    return given


class BrokenPipelineOperator(BaseOperator):
    def __init__(self, *, reason: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.reason = reason

    def execute(self, context: Any) -> None:
        raise AirflowFailException(self.reason)


def _broken(path: Path, reason: str, taken: set[str]) -> DAG:
    """A DAG that fails with the reason. It keeps the pipeline's name, if readable, so that its alerts still fire."""
    text = path.read_bytes() if os.access(path, os.R_OK) else b""
    named = re.search(rb"^name: *['\"]?([\w.-]{1,200})", text, re.MULTILINE)
    dag_id = named[1].decode() if named else airflow_id(path.stem)
    while dag_id in taken:
        dag_id += "_broken"
    tags = ["incload", "broken"]
    with DAG(
        dag_id, schedule="@hourly", catchup=False, description=reason[:1900], tags=tags, auto_register=False
    ) as dag:
        BrokenPipelineOperator(task_id="fix_the_pipeline_file", reason=reason)
    return dag
