"""Tells the UI which streams a DAG has."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow_incload.core.ports import Target
from airflow_incload.core.watermark import Stream

if TYPE_CHECKING:
    from airflow.sdk import Context


def announce(context: Context, stream: Stream, target: Target | None) -> None:
    """Called as each extract or load begins."""
