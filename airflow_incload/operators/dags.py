"""DAGs from pipeline files."""

from __future__ import annotations

import inspect
import os
import re
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, BaseOperator, TaskGroup, chain
from airflow.sdk.exceptions import AirflowFailException, AirflowTimetableInvalid

from airflow_incload.core.errors import ConfigError
from airflow_incload.core.run import log
from airflow_incload.operators.extract import IncrementalExtractOperator
from airflow_incload.operators.load import IncrementalLoadOperator, LoadOperator
from airflow_incload.operators.maintain import CompactOperator, RetentionOperator
from airflow_incload.pipeline.plan import Pipeline, TablePlan, airflow_id, load_pipeline


def build_dags(path: str | os.PathLike[str]) -> list[DAG]:
    """Make a DAG of a pipeline file, or of each in a folder. A relative path starts at the calling file.

    A broken file becomes a DAG, tagged ``broken``, whose one task fails with the reason.
    """
    frame = inspect.currentframe()
    caller = Path(frame.f_back.f_code.co_filename if frame and frame.f_back else "")
    path = caller.parent / path if (caller.parent / path).exists() else Path(path)
    if not path.exists():
        raise ConfigError(f"build_dags found no file or folder {path}.")
    files = (
        sorted(file for file in path.rglob("*") if file.suffix.lower() in (".yaml", ".yml"))
        if path.is_dir()
        else [path]
    )
    dags: dict[str, DAG] = {}
    for file in files:
        try:
            pipeline = load_pipeline(file)
            if pipeline.file.name in dags:
                raise ConfigError(f"{file}: another file has the name {pipeline.file.name} already.")
            dag = _dag(pipeline, file)
        except ConfigError as error:
            log.error("%s", error)
            dag = _broken(file, str(error), taken=set(dags))
        dag.fileloc = str(caller)  # or workers would look for the DAG in this module
        dag.auto_register = True
        with dag:
            dags[dag.dag_id] = dag
    return list(dags.values())


def _dag(pipeline: Pipeline, path: Path) -> DAG:
    file = pipeline.file
    options: dict[str, Any] = {"start_date": file.start_date, "default_args": {"retries": file.retries}}
    try:
        with DAG(
            file.name,
            schedule=file.schedule,
            catchup=False,
            max_active_runs=1,
            tags=["incload", *file.tags],
            auto_register=False,
            **options,
        ) as dag:
            for table in pipeline.tables:
                with TaskGroup(table.group):
                    chain(*_tasks(table))
        dag.validate()
    except AirflowTimetableInvalid:
        raise ConfigError(
            f"{path}: schedule is {file.schedule!r}, which is no cron expression or preset like @hourly."
        ) from None
    except Exception as error:  # Airflow's own objections, which would otherwise hide every file's DAG
        raise ConfigError(f"{path}: {error}") from None
    return dag


def _tasks(table: TablePlan) -> list[BaseOperator]:
    block, target = table.block, table.target
    reading: dict[str, Any] = {"source": table.source, "target": target, "stream": block.stream}
    tasks: list[BaseOperator]
    if block.shards > 1:
        full = table.options.mode.reads_everything
        extract = IncrementalExtractOperator(task_id="extract", shards=block.shards, full=full, **reading)
        tasks = [
            LoadOperator(
                task_id="load", batch=extract.output, source=table.source, target=target, **vars(table.options)
            )
        ]
    else:
        tasks = [IncrementalLoadOperator(task_id="load", **reading, **vars(table.options))]
    if block.retention:
        tasks.append(RetentionOperator(task_id="expire", target=target, **block.retention.model_dump()))
    if block.compact:
        tasks.append(CompactOperator(task_id="compact", target=target, **block.compact.model_dump()))
    return tasks


class BrokenPipelineOperator(BaseOperator):
    def __init__(self, *, reason: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.reason = reason

    def execute(self, context: Any) -> None:
        raise AirflowFailException(self.reason)


def _broken(path: Path, reason: str, taken: set[str]) -> DAG:
    """Under the pipeline's own name where that can be told, so that it fails where it used to run."""
    named = re.search(
        rb"^name: *['\"]?([\w.-]{1,200})", path.read_bytes() if os.access(path, os.R_OK) else b"", re.MULTILINE
    )
    dag_id = named[1].decode() if named else airflow_id(path.stem)
    while dag_id in taken:
        dag_id += "_broken"
    tags = ["incload", "broken"]
    with DAG(
        dag_id, schedule="@hourly", catchup=False, description=reason[:1900], tags=tags, auto_register=False
    ) as dag:
        BrokenPipelineOperator(task_id="mend_the_pipeline_file", reason=reason)
    return dag
