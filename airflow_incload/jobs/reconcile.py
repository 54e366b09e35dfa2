"""Compares a target with its source, and repairs the differences if asked to."""

from __future__ import annotations

from airflow_incload.core.errors import DifferenceError
from airflow_incload.core.results import ReconcileResult
from airflow_incload.core.run import Run, log
from airflow_incload.jobs.extract import StreamConfig
from airflow_incload.jobs.failures import failure_recorded
from airflow_incload.jobs.new_columns import source_for
from airflow_incload.jobs.retries import with_retries


def reconcile(
    run: Run, config: StreamConfig, repair: bool = False, max_delete_share: float | None = None
) -> ReconcileResult:
    def attempt() -> ReconcileResult:
        assert config.target
        with config.target.open(run) as session:
            with source_for(config.source, config.stream, session.status(config.stream)).open(run) as reader:
                result = session.reconcile(config.stream, reader, repair, max_delete_share)
            session.record("reconciliation", config.stream, result.as_json())
        return result

    assert config.target
    with failure_recorded(run, [(config.target, config.stream)], "reconciliation_failure"):
        result = with_retries(run, config.stream.name, attempt)
    log.info("%s", result)
    return result


def require_agreement(result: ReconcileResult) -> None:
    if not result.agrees:
        raise DifferenceError(f"{result}. Run with repair to fix them.")
