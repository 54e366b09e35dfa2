"""Follows a step's ``batch`` back to its extract, while the DAG is parsed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow.sdk import BaseOperator, XComArg

from airflow_incload.core.destination import Target
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.registry import is_template
from airflow_incload.operators.base import JobOperator
from airflow_incload.operators.stream import BaseExtractOperator


def as_batch(task_id: str, batch: Any) -> Any:
    """Check a ``batch`` argument, and turn a task into its output. A mapped task gets the batch itself, as it runs."""
    if isinstance(batch, BaseOperator) or hasattr(batch, "partial_kwargs"):
        batch = batch.output
    task = _task_of(batch)
    if isinstance(task, JobOperator) and not task.returns_batch:
        given = f"the output of {task.task_id}, which is not a batch"
    elif isinstance(batch, XComArg | Mapping) or (isinstance(batch, str) and is_template(batch)):
        return batch
    else:
        given = f"of type {type(batch).__name__}"
    raise ConfigError(f"{task_id}: batch is {given}. Give an extract, a dedupe or a transform: batch=extract.output.")


def _task_of(batch: Any) -> Any:
    return getattr(batch, "operator", None) if isinstance(batch, XComArg) else None


def extract_of(batch: Any) -> BaseExtractOperator | None:
    """The extract that the batch comes from. None if it passes through the author's own task or a mapped one."""
    task = _task_of(batch)
    if isinstance(task, BaseExtractOperator):
        return task
    return extract_of(getattr(task, "batch", None)) if isinstance(task, JobOperator) else None


def target_of(task_id: str, batch: Any, given: Target | None) -> Target:
    """The step's own target, or else its extract's."""
    extract = extract_of(batch)
    if given:
        return given
    if extract and extract.target:
        return extract.target
    if extract:
        raise _no_target(task_id, extract)
    raise ConfigError(f"{task_id}: its batch is not straight from an extract, so it needs target=, as the extract has.")


def check_same_target(task_id: str, batch: Any, target: Target) -> None:
    """Refuse any target but the extract's, since the batch's watermark applies only to that table."""
    if (extract := extract_of(batch)) is None or extract.target is target:
        return
    if extract.target is None:
        raise _no_target(task_id, extract)
    if not (_is_fixed(target) and _is_fixed(extract.target)):
        return
    ours = target.identity()
    theirs = extract.target.identity()
    if ours.place != theirs.place:
        raise ConfigError(
            f"{task_id} loads {ours.label}, but {extract.task_id} extracts for {theirs.label}. Write target= only on "
            f"the extract, and leave it out of {task_id}."
        )


def _is_fixed(target: object) -> bool:
    if not isinstance(target, Target):
        return False
    values = [getattr(target, name) for name in target.template_fields]
    return not any(isinstance(value, XComArg) or is_template(str(value)) for value in values)


def _no_target(task_id: str, extract: BaseExtractOperator) -> ConfigError:
    return ConfigError(
        f"{task_id}: its extract has no target, whose ledger keeps the watermark. Write "
        f"{type(extract).__name__}(task_id={extract.task_id!r}, source=source, target=target)."
    )
