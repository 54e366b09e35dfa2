"""Checks a schedule with Airflow's own validation."""

from __future__ import annotations

from airflow.sdk import DAG
from airflow.sdk.exceptions import AirflowTimetableInvalid


def schedule_problem(schedule: str) -> str | None:
    try:
        DAG("incload", schedule=schedule, max_active_runs=1, auto_register=False).validate()
    except AirflowTimetableInvalid:
        return f"{schedule!r} is not a cron expression, or a preset such as @hourly."
    return None
