"""Detects renamed source tables by the ids that their server gives them, and renames their copies."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from airflow_incload.core.layout import refuse_changes
from airflow_incload.core.run import Run, log
from airflow_incload.core.stream import Stream
from airflow_incload.core.stream_state import StreamState
from airflow_incload.jobs.retries import on_target
from airflow_incload.pipeline.patterns import Expansion, table_of
from airflow_incload.pipeline.plan import TablePlan
from airflow_incload.sources.sql.source import SqlSource
from airflow_incload.targets.sql.target import SqlTarget


def with_renames(expansion: Expansion, plans: Sequence[TablePlan]) -> list[TablePlan]:
    """Set ``renamed_from`` on each table that looks new, but is an already loaded table under a new name."""
    has_entry = {plan.target.identity().place for plan in expansion.gone}
    gone = {}
    for old in expansion.gone_states:
        copy = old.stream.target
        if old.origin and old.origin.table_id and copy and copy.place not in has_entry:
            gone[old.origin.database, old.origin.table_id] = old
    if not gone:
        return list(plans)
    marked = []
    for plan in plans:
        state = gone.get(_source_id(expansion, plan))
        is_renamed = state and _can_take_over(expansion, plan, state)
        marked.append(replace(plan, renamed_from=state) if is_renamed else plan)
    return marked


def _source_id(expansion: Expansion, plan: TablePlan) -> tuple[str, str]:
    """The ids of the database and of the table, if the table may be new."""
    source = plan.source
    if not (isinstance(source, SqlSource) and source.table_name and isinstance(plan.target, SqlTarget)):
        return "", ""
    if plan.settings.hold or expansion.ledgers.states(plan.target):
        return "", ""
    with source.connect(expansion.run, writable=False) as db:
        return db.sql.database_id(), db.catalog.table_id(db.catalog.resolve(source.table_name))


def _can_take_over(expansion: Expansion, plan: TablePlan, state: StreamState) -> bool:
    """Whether the old copy may be renamed for the new table.

    The author must not have chosen the copy's name, no other stream may load it, and the mode, filter and schema must
    be unchanged.
    """
    old = state.stream
    new = plan.target.identity()
    assert old.target
    if state.sharing.took_over or state.sharing.found_rows or old.is_named or plan.block.target_table:
        return False
    states = expansion.ledgers.all_states(plan.target)
    is_shared = any(each.stream.target == old.target and each is not state and not each.retired for each in states)
    is_loaded_alike = (state.mode.label, old.source.scope) == (plan.options.mode.label, plan.source.identity().scope)
    return is_loaded_alike and not is_shared and table_of(old.target).schema == table_of(new).schema


def rename_notice(plan: TablePlan) -> str | None:
    state = plan.renamed_from
    if not (state and state.stream.target):
        return None
    return f"table {table_of(state.stream.target).name} renamed to {table_of(plan.target.identity()).name}"


def rename_copy(run: Run, plan: TablePlan) -> str | None:
    """Rename the table's copy, if its source was renamed. Returns what was done, in words."""
    state = plan.renamed_from
    notice = rename_notice(plan)
    if not (state and state.stream.target and notice):
        return None
    if plan.options.on_schema_change == "fail":
        refuse_changes(plan.name, [notice])
    stream = Stream.between(plan.source.identity(), plan.target.identity(), plan.block.stream)
    old_name = table_of(state.stream.target).name
    if not on_target(run, plan.target, stream.name, lambda table: table.rename(old_name, state.stream.name, stream)):
        return None
    log.info("%s: %s", plan.name, notice)
    return notice
