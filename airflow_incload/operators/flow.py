"""The arguments of every operator that reads a source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow_incload.core.ports import Source, Target
from airflow_incload.operators.backfill import Backfill, window
from airflow_incload.operators.base import JobOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_incload.jobs.extract import Flow


class FlowOperator(JobOperator):
    """
    :param source: Where the rows come from.
    :param target: Where they are loaded.
    :param stream: A name for the stream, in place of the one made from source and target.
    :param backfill: ``(start, end)`` or ``"data_interval"``: read that range and leave the watermark alone.
    """

    template_fields: Sequence[str] = ("source", "target", "stream", "backfill")

    def __init__(
        self,
        *,
        source: Source,
        target: Target | None = None,
        stream: str | None = None,
        backfill: Backfill | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.source = source
        self.target = target
        self.stream = stream
        self.backfill = backfill

    def flow(self, context: Context) -> Flow:
        from airflow_incload.jobs.extract import Flow

        return Flow(self.source, self.target, self.stream, window(self.backfill, context))
