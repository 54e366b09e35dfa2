"""The tasks that follow a ``ReplicateOperator``: the mapped loads, and the one that sends their asset events."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator
from airflow.sdk.log import mask_secret
from jinja2 import TemplateError

from airflow_incload.bridge import signals
from airflow_incload.bridge.announcements import FAILED_TABLES
from airflow_incload.bridge.asset_events import Outbox, PendingEvents
from airflow_incload.core.errors import ConfigError, IncloadError, PermanentError, TransientError
from airflow_incload.core.registry import is_template
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import Caller, Run, log
from airflow_incload.core.stream import Dataset
from airflow_incload.core.words import counted
from airflow_incload.operators.backfill import Backfill, window
from airflow_incload.operators.base import JobOperator
from airflow_incload.pipeline.plan import Pipeline, TablePlan
from airflow_incload.pipeline.templates import rendered

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_incload.pipeline.resolve import Resolution
    from airflow_incload.pipeline.runner import TableReport


class PipelineTables:
    """Wraps a pipeline as a task's argument.

    Its repr shows no secret, since Airflow stores the repr of a mapped task's arguments.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    def __repr__(self) -> str:
        return f"<the tables of {self.pipeline.file.name}>"

    @property
    def sharded(self) -> list[str]:
        return [plan.name for plan in self.pipeline.tables if plan.block.shards > 1]

    def resolve(self, run: Run, task: BaseOperator, context: Context, only: Sequence[str] | None = None) -> Resolution:
        from airflow_incload.pipeline.resolve import resolve

        render_text = partial(task.render_template, context=context, jinja_env=task.get_template_env())
        masked: set[str] = set()

        def mask(plan: TablePlan) -> TablePlan:
            for secret in {*plan.source.secrets(), *plan.target.secrets()} - masked:
                mask_secret(secret)
                masked.add(secret)
            return plan

        def text(value: str) -> Any:
            return render_text(value) if is_template(value) or value.endswith(tuple(task.template_ext)) else value

        def render(plan: TablePlan) -> TablePlan:
            try:
                return mask(rendered(mask(plan), text))
            except TemplateError as error:
                raise ConfigError(f"{plan.name}: a template cannot be rendered: {error}.") from None

        return resolve(run, self.pipeline, render, only or (), missing_ok=only is not None)


class LoadTablesOperator(JobOperator):
    """Load some of a pipeline's tables, then expire and compact them. Returns each table's counts and watermark."""

    template_fields: Sequence[str] = ("backfill",)

    def __init__(self, *, tables: PipelineTables, names: list[str], backfill: Backfill | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.tables = tables
        self.names = names
        self.backfill = backfill
        self._lineage: list[tuple[Dataset | None, LoadResult]] = []

    def job(self, run: Run, context: Context) -> list[dict[str, Any]]:
        from airflow_incload.engines.sharing import shared_connections
        from airflow_incload.pipeline.runner import replicate
        from airflow_incload.pipeline.summary import summary

        if not self.names:
            return []
        pending = PendingEvents(run.task)
        reports = []
        with shared_connections(run):
            plans = self.tables.resolve(run, self, context, self.names).tables
            for name in sorted({*self.names} - {plan.name for plan in plans}):
                log.warning("%s has gone from the source or the pipeline since this run began. Its copy is kept.", name)
            for report in replicate(run, plans, window(self.backfill, context)):
                reports.append(report)
                if report.load:
                    pending.note(report.plan.target, report.load)
                    signals.send_metrics(report.load)
                    self._lineage.append((report.load.target or report.plan.target.dataset(run.services), report.load))
                _log(report)
        log.info("Summary\n%s", summary(reports))
        if failed := {report.plan.name: report.error for report in reports if report.error}:
            context["ti"].xcom_push(FAILED_TABLES, list(failed))
            raise _failure(failed, len(reports))
        return [{"name": report.plan.name, **report.fields} for report in reports]

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        """The lineage of the tables that committed. OpenLineage's provider asks this of a failed task too."""
        return signals.lineage(self._lineage)


def _log(report: TableReport) -> None:
    """Log a failure or a skipped table. A load logs its own counts."""
    if error := report.error:
        log.error("%s failed: %s", report.plan.name, error, exc_info=None if isinstance(error, IncloadError) else error)
    elif report.load is None:
        log.info("%s", report.outcomes[0].text)


def _failure(failed: Mapping[str, Exception], total: int) -> IncloadError:
    """One error for all the failed tables. Airflow retries it if any one of the failures is transient."""
    by_reason: dict[str, list[str]] = {}
    for name, error in failed.items():
        reason = str(error) if isinstance(error, IncloadError) else f"an unexpected {type(error).__name__}; see above."
        by_reason.setdefault(reason, []).append(name)
    kind = PermanentError if all(isinstance(error, PermanentError) for error in failed.values()) else TransientError
    lines = (f"{', '.join(names)}: {reason}" for reason, names in by_reason.items())
    return kind("\n".join([f"{len(failed)} of {counted(total, 'table')} failed.", *lines]))


class SendAssetEventsOperator(BaseOperator):
    """Emit an event for each table that the loads have changed, and one for them all, even if a load has failed."""

    def __init__(self, *, tables: PipelineTables, loads: str, most_tasks: int, **kwargs: Any) -> None:
        kwargs.update(outlets=[signals.LOADS], on_success_callback=_delete_sent)
        super().__init__(**kwargs)
        self.tables = tables
        self.loads = loads
        self.most_tasks = most_tasks
        self.outbox: Outbox | None = None

    def execute(self, context: Context) -> None:
        self.outbox = Outbox(Caller(self.dag_id, self.loads, context["ti"].run_id), self.most_tasks)
        self.outbox.send(context, self.tables.pipeline.file.name)


def _delete_sent(context: Any) -> None:
    """Empty the outbox. It is a callback, since Airflow has the events only once the task has succeeded."""
    if outbox := context["task"].outbox:
        outbox.clear()
