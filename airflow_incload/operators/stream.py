"""The arguments that name a stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow.sdk.exceptions import AirflowSkipException

from airflow_incload.core.ports import Source, Target
from airflow_incload.operators.backfill import Backfill, offer_form, window
from airflow_incload.operators.base import JobOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_incload.jobs.extract import StreamConfig


class StreamOperator(JobOperator):
    """An operator that works on a stream. Give all those of one stream the same three arguments.

    :param source: Where the rows come from.
    :param target: Where they are loaded.
    :param stream: A name for the stream, in place of the one made from source and target.
    """

    template_fields: Sequence[str] = ("source", "target", "stream")

    def __init__(
        self, *, source: Source, target: Target | None = None, stream: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.source = source
        self.target = target
        self.stream = stream

    def config(self, context: Context) -> StreamConfig:
        from airflow_incload.jobs.extract import StreamConfig

        return StreamConfig(self.source, self.target, self.stream)


class FlowOperator(StreamOperator):
    """An operator that reads a stream's source.

    :param backfill: ``(start, end)`` or ``"data_interval"``: read that range and leave the watermark alone. With
        ``"params"``, the range is the one in the trigger form, if any, and a source that has no cursor is skipped.
    """

    template_fields: Sequence[str] = (*StreamOperator.template_fields, "backfill")
    full = False

    def __init__(self, *, backfill: Backfill | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.backfill = backfill
        offer_form(self, backfill)

    def config(self, context: Context) -> StreamConfig:
        from airflow_incload.pipeline.steps import why_no_backfill

        found = window(self.backfill, context)
        if found and self.backfill == "params" and (why := why_no_backfill(self.source, self.full)):
            raise AirflowSkipException(f"{self.source.identity().label}: left out of the backfill, as {why}.")
        return replace(super().config(context), window=found)
