"""Many tables, or a whole database, in a bounded number of tasks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, XComArg, chain

from airflow_incload.bridge.announcements import Listed, announce_tables
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.modes import Mode
from airflow_incload.core.run import Run, log
from airflow_incload.core.stream import Stream
from airflow_incload.core.treatments import WhenNew
from airflow_incload.operators.backfill import Backfill, offer_form, window
from airflow_incload.operators.base import JobOperator
from airflow_incload.operators.first_loads import BeginFirstLoadsOperator, CopyRangesOperator
from airflow_incload.operators.tables import (
    LoadTablesOperator,
    PipelineTables,
    SendAssetEventsOperator,
)
from airflow_incload.pipeline.document import KeyPath, dotted
from airflow_incload.pipeline.model import MAX_TASKS, TableOptions
from airflow_incload.pipeline.parse import keys_of, parse_data
from airflow_incload.pipeline.plan import Pipeline, TablePlan, airflow_id, plan_pipeline

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_incload.pipeline.resolve import Resolution

_LISTING_TASK_ONLY = ("task_id", "trigger_rule", "task_display_name")
_LOAD_TASKS_ONLY = ("outlets", "on_success_callback")


class PipelineOperator(JobOperator):
    """Lists a pipeline's tables and shares them out among the tasks that it adds after itself."""

    custom_operator_name = "ReplicateOperator"
    template_fields: Sequence[str] = ("backfill",)
    overwrite_rtif_after_execution = True

    def __init__(self, *, pipeline: Pipeline, backfill: Backfill | None = None, **kwargs: Any) -> None:
        own: dict[str, Any] = kwargs | {"outlets": None, "on_success_callback": _announce}
        super().__init__(**own)
        if not self.has_dag() or getattr(self, "_BaseOperator__from_mapped", False):
            raise ConfigError("ReplicateOperator adds tasks to its DAG, so it needs one and cannot be mapped.")
        self.tables = PipelineTables(pipeline)
        self.backfill = backfill
        self.listed: list[tuple[Stream, int, Listed]] = []
        offer_form(self, backfill)
        load_arguments = {key: value for key, value in kwargs.items() if key not in _LISTING_TASK_ONLY}
        self._add_tasks(kwargs["task_id"], load_arguments)

    def _refuse_misplaced(self, unknown: dict[str, Any]) -> None:
        if name := next((name for name in unknown if name in keys_of(TableOptions)), None):
            raise ConfigError(f"{name} is a table's key. Write ReplicateOperator(..., defaults={{{name!r}: ...}}).")

    def _add_tasks(self, name: str, load_arguments: dict[str, Any]) -> None:
        pipeline = self.tables.pipeline
        shared = {key: value for key, value in load_arguments.items() if key not in _LOAD_TASKS_ONLY}
        self._last_id = self.task_id
        loads = LoadTablesOperator.partial(
            task_id=f"{name}_load", tables=self.tables, backfill=self.backfill, **load_arguments
        ).expand(names=XComArg(self))
        plain = {key: value for key, value in shared.items() if key != "log_sql"}
        most_tasks = pipeline.file.max_tasks
        events = SendAssetEventsOperator(
            task_id=f"{name}_events", tables=self.tables, loads=loads.task_id, most_tasks=most_tasks, **plain
        )
        # A teardown runs after a failure too, and its success does not hide that failure from the DAG run.
        loads.set_downstream(events.as_teardown())
        if self.tables.sharded:
            begin = BeginFirstLoadsOperator(
                task_id=f"{name}_shards", tables=self.tables, backfill=self.backfill, **shared
            )
            CopyRangesOperator.partial(task_id=f"{name}_shard", tables=self.tables, **shared).expand(name=begin.output)
            chain(self, begin, loads)
        self._last_id = loads.task_id

    @property
    def leaves(self) -> list[Any]:
        """The mapped loads, since downstream tasks must run after them."""
        return [self.dag.get_task(self._last_id)]

    def set_downstream(self, *args: Any, **kwargs: Any) -> None:
        for task in self.leaves:
            kind = BaseOperator if task is self else type(task)
            kind.set_downstream(task, *args, **kwargs)

    @property
    def output(self) -> XComArg:
        """For each of the mapped loads, its tables' counts and watermarks."""
        return XComArg(self.leaves[0])

    def job(self, run: Run, context: Context) -> list[list[str]]:
        from airflow_incload.engines.sharing import shared_connections
        from airflow_incload.pipeline.runner import assign_to_tasks

        window(self.backfill, context)  # so that a bad range fails this task, and not every load
        with shared_connections(run):
            resolution = self.tables.resolve(run, self, context)
            shares = assign_to_tasks(run, resolution.tables, self.tables.pipeline.file.max_tasks)
        for warning in resolution.warnings:
            log.warning("%s", warning)
        self._list_tables(resolution, shares)
        return shares or [[]]  # an empty list would skip the tasks downstream

    def _list_tables(self, resolution: Resolution, shares: list[list[str]]) -> None:
        """List the tables in the log and for the UI. Held and dropped ones get a map index that no load has."""
        from airflow_incload.pipeline.patterns import gone_notice

        plans = {plan.name: plan for plan in resolution.tables}
        self.listed = []
        for index, names in enumerate(shares):
            log.info("%s[%d] loads %s", self._last_id, index, ", ".join(names))
            self.listed += [self._list_for_ui(plans[name], index, number) for number, name in enumerate(names)]
        for number, plan in enumerate(resolution.held):
            log.warning("%s: %s", plan.name, plan.settings.hold)
            self.listed.append(self._list_for_ui(plan, len(shares), number))
        for state in resolution.gone:
            listed = Listed(state.stream.source.label, self.task_id, "", gone=gone_notice(state))
            self.listed.append((state.stream, len(shares), listed))
        fields = list(type(self).template_fields)
        for _, _, listed in self.listed:
            fields += [name for name in (listed.field, listed.source_field) if name]
        self.template_fields = tuple(fields)

    def _list_for_ui(self, plan: TablePlan, index: int, number: int) -> tuple[Stream, int, Listed]:
        """Make the table's target a rendered field. Each table has its own, since Airflow truncates a long field."""
        source_field = f"source_{index}_{number}" if getattr(plan.source, "is_log_based", False) else None
        slot = plan.logs.slot if source_field and plan.logs else None
        listed = Listed(
            plan.name, self.task_id, f"target_{index}_{number}", source_field, plan.settings.hold, slot=slot
        )
        vars(self)[listed.field] = plan.target
        if source_field:
            vars(self)[source_field] = plan.source
        return Stream.between(plan.source.identity(), plan.target.identity(), plan.block.stream), index, listed


def _announce(context: Any) -> None:
    """List the tables for the UI. It is a callback, since Airflow has stored their rendered fields only by then."""
    task = context["task"]
    announce_tables(context, task.leaves[0].task_id, task.listed)


class ReplicateOperator(PipelineOperator):
    """Load many tables, or a whole database. It takes the same choices as a pipeline file.

    This task lists the tables when a run starts. It adds ``<task_id>_load``, which is mapped, and ``<task_id>_events``.
    Tasks downstream of it wait for the loads.

    :param source: A connection id, a URL, or a dict with the keys of a pipeline's ``source``.
    :param target: A connection id, a URL, or a dict such as ``{"conn_id": "warehouse", "schema": "raw"}``.
    :param tables: Names, patterns such as ``"*"``, and dicts with the keys of a table.
    :param defaults: Keys for every table that they suit, such as ``{"cursor": "updated_at"}``.
    :param replication_method: The method of the tables that set none. ``"LOG_BASED"`` follows the source's change log.
    :param exclude_tables: Names or patterns that the patterns in ``tables`` leave out.
    :param new_tables: ``"hold"`` leaves out a table that a pattern finds until it has an entry, and ``"add"`` copies
        it. By default it is held if it has a column whose name is hidden elsewhere.
    :param mode: The mode of the tables that set none, as an object or by its name. The default is an upsert.
    :param mask_key: The secret key of ``hash`` masks.
    :param mask_conn_id: A connection whose password is that key.
    :param max_tasks: The most tasks that the tables are shared among.
    :param backfill: ``(start, end)``, ``"data_interval"`` or ``"params"``. Tables without a cursor are skipped.
    :return: For each mapped load, a list with each table's counts and watermark.
    """

    def __init__(
        self,
        *,
        source: str | Mapping[str, Any],
        target: str | Mapping[str, Any],
        tables: str | Sequence[str | Mapping[str, Any]],
        defaults: Mapping[str, Any] | None = None,
        exclude_tables: str | Sequence[str] = (),
        replication_method: str | None = None,
        new_tables: WhenNew | None = None,
        mode: Mode | str | None = None,
        mask_key: str | None = None,
        mask_conn_id: str | None = None,
        max_tasks: int = MAX_TASKS,
        backfill: Backfill | None = None,
        **kwargs: Any,
    ) -> None:
        def error(place: KeyPath, problem: str) -> ConfigError:
            return ConfigError(f"{kwargs.get('task_id')}, {dotted(place)}: {problem}")

        method = {"replication_method": replication_method} if replication_method else {}
        choices = {
            "name": airflow_id(kwargs.get("task_id") or "replicate"),
            "source": source,
            "target": target,
            "tables": [tables] if isinstance(tables, str) else tables,
            "defaults": {**method, **(defaults or {})},
            "exclude_tables": exclude_tables,
            "new_tables": new_tables,
            "mode": mode,
            "mask_key": mask_key,
            "mask_conn_id": mask_conn_id,
            "max_tasks": max_tasks,
        }
        pipeline = plan_pipeline(parse_data(choices, error), error)
        super().__init__(pipeline=pipeline, backfill=backfill, **kwargs)
        pipeline.file.name = f"{self.dag_id}.{self.task_id}"  # it names the slot, and a task's id is not unique
