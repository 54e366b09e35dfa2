"""Proves that a target equals its source, or makes it so."""

from __future__ import annotations

from airflow_incload.core.errors import DifferenceError
from airflow_incload.core.modes import LoadOptions
from airflow_incload.core.results import ReconcileResult
from airflow_incload.core.run import Run, log
from airflow_incload.jobs.extract import Flow


def reconcile(
    run: Run, flow: Flow, repair: bool = False, max_delete_share: float = LoadOptions.max_delete_share
) -> ReconcileResult:
    assert flow.target
    with flow.target.open(run) as store, flow.source.open(run) as reader:
        result = store.reconcile(flow.stream, reader, repair, max_delete_share)
        store.record("reconciliation", flow.stream, result.as_json())
    log.info("%s", result)
    return result


def require_agreement(result: ReconcileResult) -> None:
    if not result.agrees:
        raise DifferenceError(f"{result}. Run with repair to mend them.")
