"""Operators that check a loaded table, and repair it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow_incload.core.destination import Target
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.ports import Source
from airflow_incload.core.run import Run
from airflow_incload.jobs import repair
from airflow_incload.operators.base import JobOperator
from airflow_incload.operators.reference import BatchRef
from airflow_incload.operators.stream import StreamOperator

if TYPE_CHECKING:
    from airflow.sdk import Context


class ReconcileOperator(StreamOperator):
    """Compare a target with its source, and fail if rows are missing, extra or different.

    :param repair: Fix the differences, and succeed.
    :param max_delete_share: The largest share of the table that a repair may delete. By default that is a half.
    :return: The differences.
    """

    def __init__(
        self,
        *,
        source: Source,
        target: Target,
        stream: str | None = None,
        repair: bool = False,
        max_delete_share: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(source=source, target=target, stream=stream, **kwargs)
        self.repair = repair
        self.max_delete_share = max_delete_share

    def job(self, run: Run, context: Context) -> dict[str, Any]:
        from airflow_incload.jobs.reconcile import reconcile, require_agreement

        result = reconcile(run, self.config(context), self.repair, self.max_delete_share)
        require_agreement(result)
        return result.as_json()


class ResyncOperator(StreamOperator):
    """Have the stream's next load compare every row with the source, and correct it. No other stream is touched.

    :return: The stream's name.
    """

    target: Target

    def __init__(self, *, source: Source, target: Target, stream: str | None = None, **kwargs: Any) -> None:
        super().__init__(source=source, target=target, stream=stream, **kwargs)

    def job(self, run: Run, context: Context) -> dict[str, Any]:
        from airflow_incload.jobs.resync import resync

        stream = self.config(context).stream
        if resync(run, self.target, stream, by=f"DAG {run.caller.dag_id}") is None:
            raise ConfigError(f"The stream {stream.name} has not been loaded yet, so there is nothing to resync.")
        return {"stream": stream.name}


class _Withheld:
    """Keeps edits out of the task's rendered fields, since a value may be meant for a masked column."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return "(withheld, since a column may be masked)"


class SaveEditsOperator(JobOperator):
    """Save corrections to single cells. They apply at once, and later upserts keep them.

    :param target: The table.
    :param edits: A list of dicts with ``key``, ``column`` and ``value``, and optionally ``who`` and ``when``; or a
        batch with those columns. By default, the list under ``edits`` in the run's conf.
    :param revert: Put the source's latest values back into those cells instead.
    :param mask_key: The key of a hashed column, if its source has no ``mask_conn_id``. It is not templated.
    :return: How many were saved or reverted.
    """

    template_fields = ("target", "edits")
    template_ext = ()

    def __init__(
        self, *, target: Target, edits: Any = None, revert: bool = False, mask_key: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.target = target
        self.edits = edits
        self.revert = revert
        self.mask_key = mask_key

    def render_template_fields(self, *args: Any, **kwargs: Any) -> None:
        super().render_template_fields(*args, **kwargs)
        if not isinstance(self.edits, BatchRef | _Withheld | None):
            self.edits = _Withheld(self.edits)

    def job(self, run: Run, context: Context) -> dict[str, int]:
        dag_run = context["dag_run"]
        edits = self.edits
        if edits is None:
            edits = (dag_run.conf or {}).get("edits", [])
        if isinstance(edits, _Withheld):
            edits = edits.value
        if isinstance(edits, BatchRef):
            edits = edits.records()
        elif isinstance(edits, str | Mapping):
            raise ConfigError("edits must be a list of edits, or a batch.")
        by = getattr(dag_run, "triggering_user_name", None) or f"DAG {run.caller.dag_id}"
        if self.revert:
            return {"reverted": len(repair.revert_edits(run, self.target, edits))}
        return {"saved": len(repair.save_edits(run, self.target, edits, by, self.mask_key))}


class ReplayRejectsOperator(StreamOperator):
    """Load a stream's rejected rows again, once they or the target have been fixed. The source is not read.

    :return: A list of counts.
    """

    target: Target

    def __init__(self, *, source: Source, target: Target, stream: str | None = None, **kwargs: Any) -> None:
        super().__init__(source=source, target=target, stream=stream, **kwargs)

    def job(self, run: Run, context: Context) -> list[dict[str, Any]]:
        return [result.as_json() for result in repair.replay_rejects(run, self.target, self.config(context).stream)]
