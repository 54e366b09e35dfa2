"""The arguments that name a stream."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow.sdk.exceptions import AirflowSkipException

from airflow_incload.core.destination import Target
from airflow_incload.core.ports import Source
from airflow_incload.operators.backfill import Backfill, offer_form, window
from airflow_incload.operators.base import JobOperator, check_not_text

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_incload.jobs.extract import StreamConfig


class StreamOperator(JobOperator):
    """An operator that works on a stream. All the operators of one stream need the same three arguments.

    :param source: Where the rows come from.
    :param target: The table that they are loaded into.
    :param stream: A name for the stream. By default it is made from the source and the target.
    """

    template_fields: Sequence[str] = ("source", "target", "stream")

    def __init__(
        self, *, source: Source, target: Target | None = None, stream: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_not_text("source", source)
        check_not_text("target", target)
        self.source = source
        self.target = target
        self.stream = stream

    def config(self, context: Context) -> StreamConfig:
        from airflow_incload.jobs.extract import StreamConfig

        return StreamConfig(self.source, self.target, self.stream)


class BaseExtractOperator(StreamOperator):
    """An operator that reads a stream's source.

    :param backfill: Read a range of the cursor and leave the watermark alone: ``(start, end)``, ``"data_interval"`` for
        the run's own interval, or ``"params"`` for a range that is typed into the DAG's trigger form. The end is not
        included.
    """

    template_fields: Sequence[str] = (*StreamOperator.template_fields, "backfill")
    full = False

    def __init__(self, *, backfill: Backfill | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.backfill = backfill
        offer_form(self, backfill)

    def config(self, context: Context) -> StreamConfig:
        from airflow_incload.pipeline.steps import why_no_backfill

        range_ = window(self.backfill, context)
        if range_ and self.backfill == "params" and (why := why_no_backfill(self.source, self.full)):
            raise AirflowSkipException(f"{self.source.identity().label}: left out of the backfill, as {why}.")
        return replace(super().config(context), window=range_)
