"""Operators that read a source, and those that work on a batch without loading it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

from airflow.sdk import BaseOperator, TriggerRule

from airflow_incload.bridge.announcements import announce
from airflow_incload.core.arguments import check_choice
from airflow_incload.core.destination import Target
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.load_options import DedupeOn
from airflow_incload.core.ports import Source
from airflow_incload.core.run import Run
from airflow_incload.core.stored import tag
from airflow_incload.operators.backfill import Backfill
from airflow_incload.operators.base import JobOperator
from airflow_incload.operators.reference import BatchRef, open_batch
from airflow_incload.operators.shards import MAX_SHARDS, PlanShardsOperator, ReadShardOperator
from airflow_incload.operators.steps import as_batch, extract_of, target_of
from airflow_incload.operators.stream import BaseExtractOperator

if TYPE_CHECKING:
    from airflow.sdk import Context


class IncrementalExtractOperator(BaseExtractOperator):
    """Read a source from its watermark on, and stage the rows as Parquet.

    Without a ``target`` the batch is for your own tasks, and ``CommitWatermarkOperator`` moves the watermark.

    :param full: Read all of the source's rows, as a replace or an overwrite needs.
    :param shards: Read in this many mapped tasks, up to 1,024. The operator adds them before itself.
    :return: A batch.
    """

    returns_batch = True

    def __init__(
        self,
        *,
        source: Source,
        target: Target | None = None,
        stream: str | None = None,
        backfill: Backfill | None = None,
        full: bool = False,
        shards: int = 1,
        **kwargs: Any,
    ) -> None:
        kwargs |= {"source": source, "target": target, "stream": stream, "backfill": backfill}
        super().__init__(**kwargs)
        self.full = full
        self.shards = shards
        if not isinstance(shards, int) or not 1 <= shards <= MAX_SHARDS:
            raise ConfigError(f"shards is {shards!r}. Give a number from 1 to {MAX_SHARDS:,}.")
        if shards > 1:
            if kwargs.get("_airflow_from_mapped") or not self.has_dag():
                raise ConfigError("An extract with shards adds tasks to its DAG, so it needs one and cannot be mapped.")
            self._add_shard_tasks(kwargs)

    def _add_shard_tasks(self, kwargs: dict[str, Any]) -> None:
        own = ("task_id", "outlets", "trigger_rule", "task_display_name", "default_args")
        shared = {name: value for name, value in kwargs.items() if name not in own} | {"full": self.full}
        name = kwargs["task_id"]
        plan = PlanShardsOperator(task_id=f"{name}_plan", shards=self.shards, trigger_rule=self.trigger_rule, **shared)
        shard = ReadShardOperator.partial(task_id=f"{name}_shard", **shared).expand(shard=plan.output)
        super().set_upstream(shard)
        self.trigger_rule = TriggerRule.ALL_SUCCESS
        self._shard_tasks = (plan.task_id, shard.task_id)

    _shard_tasks: tuple[str, str] | None = None

    @property
    def roots(self) -> list[BaseOperator]:
        """The plan task if there are shards, since upstream tasks must run before them."""
        if self._shard_tasks is None:
            return [self]
        plan, _ = self._shard_tasks
        return [cast("BaseOperator", self.dag.get_task(plan))]

    def set_upstream(self, *args: Any, **kwargs: Any) -> None:
        BaseOperator.set_upstream(self.roots[0], *args, **kwargs)

    def job(self, run: Run, context: Context) -> BatchRef:
        from airflow_incload.jobs.extract import extract
        from airflow_incload.jobs.shards import gather

        config = self.config(context)
        announce(context, config.stream)
        if self._shard_tasks is None:
            return BatchRef.of(extract(run, config, self.full))
        pull = context["ti"].xcom_pull
        plan, shard = self._shard_tasks
        planned = pull(plan)
        outputs = [pull(shard, map_indexes=number) for number in range(len(planned))]
        plan_batch = open_batch(run, planned[0])
        shard_batches = [open_batch(run, output) for output in outputs if output]
        return BatchRef.of(gather(run, plan_batch, shard_batches))


class AntiJoinDedupeOperator(JobOperator):
    """Keep the latest row of each key, then drop the rows that the target already holds.

    :param batch: The output of an extract, a dedupe or a transform.
    :param target: The table to compare with. It is only read. By default it is the extract's.
    :param on: ``"changes"`` drops unchanged rows. ``"keys"`` drops every row whose key the target has.
    :param ignore_case: Match text keys in any letter case.
    :return: A batch.
    """

    template_fields = ("batch", "target")
    returns_batch = True

    def __init__(
        self,
        *,
        batch: Any,
        target: Target | None = None,
        on: DedupeOn = "changes",
        ignore_case: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_choice("on", on, DedupeOn)
        self.batch = as_batch(self.task_id, batch)
        self.target = target_of(self.task_id, self.batch, target)
        self.on = on
        self.ignore_case = ignore_case

    def job(self, run: Run, context: Context) -> BatchRef:
        from airflow_incload.jobs.dedupe import dedupe

        return BatchRef.of(dedupe(run, open_batch(run, self.batch), self.target, self.on, self.ignore_case))


class CommitWatermarkOperator(JobOperator):
    """Move the watermark of an extract that has no target. Put it after the tasks that use the rows.

    :param batch: The extract's output.
    :return: The stream's name and its watermark.
    """

    template_fields = ("batch",)

    def __init__(self, *, batch: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.batch = as_batch(self.task_id, batch)
        if (extract := extract_of(self.batch)) and extract.target:
            raise ConfigError(
                f"{self.task_id}: {extract.task_id} has a target, and its load commits the watermark with the rows. "
                f"Remove {self.task_id}, or the extract's target."
            )

    def job(self, run: Run, context: Context) -> dict[str, Any]:
        from airflow_incload.jobs.without_target import commit_watermark

        manifest = open_batch(run, self.batch)
        checkpoint = commit_watermark(run, manifest)
        return {
            "stream": manifest.header.stream.name,
            "watermark": tag(checkpoint.watermark if checkpoint else None),
        }
