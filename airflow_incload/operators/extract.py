"""Operators that read a source, and those that work on a batch without loading it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow_incload.bridge.registry import announce
from airflow_incload.core.modes import DedupeOn, check_choice
from airflow_incload.core.ports import Source, Target
from airflow_incload.core.run import Run
from airflow_incload.core.stored import tag
from airflow_incload.operators.backfill import Backfill, window
from airflow_incload.operators.base import JobOperator
from airflow_incload.operators.reference import BatchRef, open_batch

if TYPE_CHECKING:
    from airflow.sdk import Context


class IncrementalExtractOperator(JobOperator):
    """Read a source from its watermark on, stage the rows as Parquet and return the batch's reference.

    :param source: Where the rows come from.
    :param target: Where they will be loaded. Without it the batch is for your own tasks, and
        ``CommitWatermarkOperator`` moves the watermark.
    :param stream: A name for the stream, in place of the one made from source and target.
    :param backfill: ``(start, end)`` or ``"data_interval"``: read that range and leave the watermark alone.
    :param full: Read all of the source's rows, as a replace or an overwrite needs.
    """

    template_fields = ("source", "target", "stream", "backfill")

    def __init__(
        self,
        *,
        source: Source,
        target: Target | None = None,
        stream: str | None = None,
        backfill: Backfill | None = None,
        full: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.source = source
        self.target = target
        self.stream = stream
        self.backfill = backfill
        self.full = full

    def job(self, run: Run, context: Context) -> BatchRef:
        from airflow_incload.jobs.extract import Flow, extract

        flow = Flow(self.source, self.target, self.stream, window(self.backfill, context))
        announce(context, flow.stream, self.target)
        return BatchRef.of(extract(run, flow, self.full))


class AntiJoinDedupeOperator(JobOperator):
    """Keep the latest row per key, then drop the rows that the target already holds.

    :param batch: An earlier task's output.
    :param target: The table to compare with. It is only read.
    :param on: ``"changes"`` drops unchanged rows. ``"keys"`` drops every row whose key the target has.
    :param ignore_case: Match text keys without regard to case.
    """

    template_fields = ("batch", "target")

    def __init__(
        self,
        *,
        batch: Any,
        target: Target,
        on: DedupeOn = "changes",
        ignore_case: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("on", on, DedupeOn)
        self.batch = batch
        self.target = target
        self.on = on
        self.ignore_case = ignore_case

    def job(self, run: Run, context: Context) -> BatchRef:
        from airflow_incload.jobs.dedupe import dedupe

        return BatchRef.of(dedupe(run, open_batch(run, self.batch), self.target, self.on, self.ignore_case))


class CommitWatermarkOperator(JobOperator):
    """Move the watermark of an extract that has no target. Put it after the tasks that use the rows.

    :param batch: The extract's output.
    """

    template_fields = ("batch",)

    def __init__(self, *, batch: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.batch = batch

    def job(self, run: Run, context: Context) -> dict[str, Any]:
        from airflow_incload.jobs.sole import commit_watermark

        manifest = open_batch(run, self.batch)
        checkpoint = commit_watermark(run, manifest)
        return {
            "stream": manifest.header.stream.name,
            "watermark": tag(checkpoint.watermark if checkpoint else None),
        }
