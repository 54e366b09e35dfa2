"""Functions that work on a target, for an author's own tasks and scripts."""

from __future__ import annotations

from contextlib import suppress

from airflow_incload.bridge.services import AirflowServices
from airflow_incload.core.destination import Target
from airflow_incload.core.edits import SavedEdit
from airflow_incload.core.errors import NoDatabaseError
from airflow_incload.core.partition import Partition
from airflow_incload.core.run import Run
from airflow_incload.jobs import repair


def save_edits(
    target: Target, edits: repair.Edits, by: str | None = None, mask_key: str | None = None
) -> list[SavedEdit]:
    """Save cell edits and apply them, all or none. Their values are checked as a load's are.

    A value for a masked column is masked first. ``mask_key`` is needed only if the source has no ``mask_conn_id``.
    """
    return repair.save_edits(Run(AirflowServices()), target, edits, by, mask_key)


def revert_edits(target: Target, edits: repair.Edits) -> list[SavedEdit]:
    """Put the source's latest values back into the cells that ``edits`` name."""
    return repair.revert_edits(Run(AirflowServices()), target, edits)


def list_edits(target: Target) -> list[SavedEdit]:
    """List a table's edits, the latest first. Each has ``value``, ``source_value``, ``by``, ``at`` and ``conflict``."""
    with suppress(NoDatabaseError), target.open(Run(AirflowServices()), writable=False) as session:
        return session.edits()
    return []


def list_partitions(target: Target) -> list[Partition]:
    """List a table's partitions, the latest first, each with its counts, profile and sample."""
    with suppress(NoDatabaseError), target.open(Run(AirflowServices()), writable=False) as session:
        return session.partitions()
    return []
