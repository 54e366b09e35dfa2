"""When a run starts, finds a pipeline's tables and gives each its effective settings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from airflow_incload.core.changelog import PipelineLogs
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.run import Run
from airflow_incload.core.stream_state import StreamState
from airflow_incload.engines.sharing import shared_connections
from airflow_incload.jobs.log_consumer import slot_key
from airflow_incload.jobs.slots import review_slots
from airflow_incload.pipeline import survey
from airflow_incload.pipeline.inspection import Inspection
from airflow_incload.pipeline.patterns import Expansion, gone_notice
from airflow_incload.pipeline.plan import Pipeline, Render, TablePlan, plan_table
from airflow_incload.pipeline.renames import with_renames
from airflow_incload.pipeline.unsuited import check_keys_suit


@dataclass(frozen=True)
class Resolution:
    tables: list[TablePlan]
    """The tables to load, with their templates rendered."""
    held: list[TablePlan] = field(default_factory=list)
    """The new tables that are held back, since copying them may uncover hidden values."""
    warnings: list[str] = field(default_factory=list)
    gone: list[StreamState] = field(default_factory=list)
    """The last states of the tables that the source no longer has."""


def resolve(
    run: Run, pipeline: Pipeline, render: Render, only: Sequence[str] = (), *, missing_ok: bool = False
) -> Resolution:
    """``only`` limits the result to the tables of those names, which must all exist unless ``missing_ok`` is set."""
    run.doing("listing the tables")
    with shared_connections(run) as shared:
        resolution = _resolve(run, pipeline, render, only, missing_ok)
        shared.tidy()
        # Files were opened read-only, and DuckDB cannot also open the same file for writing.
        shared.close_where(lambda db: db.is_file)
    return resolution


def _resolve(run: Run, pipeline: Pipeline, render: Render, only: Sequence[str], missing_ok: bool) -> Resolution:
    expansion = Expansion(run, pipeline, render)
    listed = expansion.tables
    slot = pipeline.file.name
    wanted = set(only)
    chosen = [plan for plan in listed if plan.name in wanted] if missing_ok else pipeline.only(only, listed)
    if table := survey.loaded_onto_itself(run, [(plan.source, plan.target) for plan in chosen]):
        raise ConfigError(f"{table} would be loaded onto itself. Set the target's schema, or use another database.")

    inspection = Inspection(expansion, chosen)
    plans = {plan.name: plan for plan in listed}
    by_log = [plan for plan in listed if slot_key(plan.source, slot)]  # a slot must know all the tables that it serves
    to_inspect = {plan.name: plan for plan in (*chosen, *by_log)}
    for name, plan in to_inspect.items():
        plans[name] = render(plan_table(name, pipeline.file, plan.entry, inspection.facts(plan)))
    check_keys_suit([(plans[plan.name].settings, inspection.facts(plan)) for plan in inspection.chosen_first()])

    plans = {plan.name: plan for plan in with_renames(expansion, list(plans.values()))}
    renamed = [plan.renamed_from for plan in plans.values() if plan.renamed_from]
    gone = [state for state in expansion.gone_states if state not in renamed]

    copied = [plan for plan in plans.values() if not plan.settings.hold]
    tables_by_slot = Counter(filter(None, (slot_key(plan.source, slot) for plan in copied)))
    logs = PipelineLogs(slot, tables_by_slot, [plan.target for plan in copied])
    warnings = [*map(gone_notice, gone), *expansion.warnings()]
    warnings += review_slots(run, [plan.source for plan in copied], slot)
    settled = [replace(plans[plan.name], logs=logs) for plan in chosen]
    held = [plan for plan in settled if plan.settings.hold]
    return Resolution([plan for plan in settled if not plan.settings.hold], held, warnings, gone)
