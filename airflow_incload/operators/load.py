"""Operators that commit rows to a target. Each returns the load's counts and watermark."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from airflow_incload.bridge import signals
from airflow_incload.bridge.announcements import announce
from airflow_incload.bridge.asset_events import Announced, Event
from airflow_incload.core.batch import Header
from airflow_incload.core.destination import Target
from airflow_incload.core.load_options import Deletes, LoadOptions, OnSchemaChange
from airflow_incload.core.modes import Mode, Upsert
from airflow_incload.core.ports import Source
from airflow_incload.core.registry import rebuild
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import Run
from airflow_incload.core.stream import Dataset
from airflow_incload.operators.backfill import Backfill
from airflow_incload.operators.base import JobOperator, check_not_text
from airflow_incload.operators.reference import open_batch
from airflow_incload.operators.steps import as_batch, check_same_target, target_of
from airflow_incload.operators.stream import BaseExtractOperator

if TYPE_CHECKING:
    from airflow.sdk import Context


class BaseLoadOperator(JobOperator):
    """The arguments that the loading operators share.

    :param target: The table to load.
    :param mode: How rows go into the table. The default is ``Upsert()``.
    :param on_schema_change: ``"evolve"`` follows the source's migrations. ``"fail"`` refuses any change.
    :param deletes: ``"hard"`` removes the rows that are gone from the source, and ``"soft"`` marks them. ``"keep"``
        leaves them, which is the default without a change log.
    :param max_delete_share: The largest share of the table that one load may delete. By default that is a half, with no
        limit for the deletes that a change log shows.
    :param max_rejects: How many rejected rows the load may set aside before it fails: a count, or a share such as 0.01.
    :param pre_sql: Statements to run on the target in the load's transaction, before it looks at the table.
    :param post_sql: Statements to run in that transaction after its last write.
    """

    def __init__(
        self,
        *,
        target: Target,
        mode: Mode | None = None,
        on_schema_change: OnSchemaChange = "evolve",
        deletes: Deletes | None = None,
        max_delete_share: float | None = None,
        max_rejects: int | float = 0,
        pre_sql: str | Sequence[str] = (),
        post_sql: str | Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_not_text("target", target)
        self.target = target
        self.outlets = [*(outlet for outlet in self.outlets if outlet != signals.LOADS), signals.LOADS]
        self.on_success_callback = [*self.on_success_callback, _note_announced]
        self.announced: tuple[Announced, Event] | None = None
        self._lineage: tuple[Dataset | None, LoadResult] | None = None
        self.options = LoadOptions(
            mode=mode or Upsert(),
            on_schema_change=on_schema_change,
            deletes=deletes,
            max_delete_share=max_delete_share,
            max_rejects=max_rejects,
            pre_sql=pre_sql,
            post_sql=post_sql,
        )

    def rendered_options(self, context: Context) -> LoadOptions:
        return self.options.rendered(lambda text: self.render_template(text, context))

    def load(self, run: Run, context: Context) -> LoadResult:
        raise NotImplementedError

    def job(self, run: Run, context: Context) -> dict[str, Any]:
        result = self.load(run, context)
        self._follow_up(run, context, result)
        signals.send_metrics(result)
        self._lineage = (result.target or self.target.dataset(run.services), result)
        return result.as_json()

    @property
    def loaded_source(self) -> Source | None:
        return getattr(self, "source", None)

    def _follow_up(self, run: Run, context: Context, result: LoadResult) -> None:
        from airflow_incload.pipeline.descriptions import Description, copy_descriptions

        announced = Announced(result.state.stream.name)
        event = Event.of(self.target, result)
        if event.is_owed(announced.read()):
            event.emit(context)
            self.announced = announced, event
        if description := Description.after(self.loaded_source, self.target, result):
            copy_descriptions(run, [description])

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        return signals.lineage([self._lineage]) if self._lineage else None


def _note_announced(context: Any) -> None:
    if context["task"].announced:
        announced, event = context["task"].announced
        announced.add([event])


class LoadOperator(BaseLoadOperator):
    """Commit a staged batch, its watermark and its log entry in one transaction.

    :param batch: The output of an extract, a dedupe or a transform.
    :param target: The table to load. By default it is the extract's, and it cannot be another.
    :param source: The extract's source. Needed only with ``deletes``, and only if that source has a password in its URL
        or is of your own class.
    :return: The counts and the watermark.
    """

    template_fields: Sequence[str] = ("batch", "target", "source")

    def __init__(
        self,
        *,
        batch: Any,
        target: Target | None = None,
        source: Source | None = None,
        mode: Mode | None = None,
        on_schema_change: OnSchemaChange = "evolve",
        deletes: Deletes | None = None,
        max_delete_share: float | None = None,
        max_rejects: int | float = 0,
        pre_sql: str | Sequence[str] = (),
        post_sql: str | Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        name = kwargs.get("task_id", type(self).__name__)
        batch = as_batch(name, batch)
        target = target_of(name, batch, target)
        check_same_target(name, batch, target)
        super().__init__(
            target=target,
            mode=mode,
            on_schema_change=on_schema_change,
            deletes=deletes,
            max_delete_share=max_delete_share,
            max_rejects=max_rejects,
            pre_sql=pre_sql,
            post_sql=post_sql,
            **kwargs,
        )
        self.batch = batch
        self.source = source
        self.header: Header | None = None

    @property
    def loaded_source(self) -> Source | None:
        if self.source:
            return self.source
        declared = self.header.source if self.header else None
        if not declared or declared["type"].startswith("custom:"):
            return None
        source: Source = rebuild("source", declared)
        return source

    def load(self, run: Run, context: Context) -> LoadResult:
        from airflow_incload.jobs.load import load_staged

        manifest = open_batch(run, self.batch)
        self.header = manifest.header
        announce(context, manifest.header.stream)
        return load_staged(run, manifest, self.target, self.rendered_options(context), self.source)


class UpsertLoadOperator(LoadOperator):
    """Merge a staged batch into the target by key. Unchanged rows are not rewritten.

    :param ignore_case: Match text keys in any letter case.
    :return: The counts and the watermark.
    """

    def __init__(
        self,
        *,
        batch: Any,
        target: Target | None = None,
        source: Source | None = None,
        ignore_case: bool = False,
        on_schema_change: OnSchemaChange = "evolve",
        deletes: Deletes | None = None,
        max_delete_share: float | None = None,
        max_rejects: int | float = 0,
        pre_sql: str | Sequence[str] = (),
        post_sql: str | Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(
            batch=batch,
            target=target,
            source=source,
            mode=Upsert(ignore_case=ignore_case),
            on_schema_change=on_schema_change,
            deletes=deletes,
            max_delete_share=max_delete_share,
            max_rejects=max_rejects,
            pre_sql=pre_sql,
            post_sql=post_sql,
            **kwargs,
        )


class IncrementalLoadOperator(BaseLoadOperator, BaseExtractOperator):
    """Extract, dedupe and load in one task. Rows stream from source to target, and nothing is staged.

    :param transform: A function from DataFrame to DataFrame, which is applied to each chunk of rows.
    :return: The counts and the watermark.
    """

    target: Target

    def __init__(
        self,
        *,
        source: Source,
        target: Target,
        stream: str | None = None,
        backfill: Backfill | None = None,
        transform: Callable[[Any], Any] | None = None,
        mode: Mode | None = None,
        on_schema_change: OnSchemaChange = "evolve",
        deletes: Deletes | None = None,
        max_delete_share: float | None = None,
        max_rejects: int | float = 0,
        pre_sql: str | Sequence[str] = (),
        post_sql: str | Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(
            source=source,
            target=target,
            stream=stream,
            backfill=backfill,
            mode=mode,
            on_schema_change=on_schema_change,
            deletes=deletes,
            max_delete_share=max_delete_share,
            max_rejects=max_rejects,
            pre_sql=pre_sql,
            post_sql=post_sql,
            **kwargs,
        )
        self.full = self.options.mode.reads_everything
        self.transform = transform

    def load(self, run: Run, context: Context) -> LoadResult:
        from airflow_incload.jobs.load import load_source

        config = self.config(context)
        announce(context, config.stream)
        return load_source(run, config, self.rendered_options(context), self.transform)
