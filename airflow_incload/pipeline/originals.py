"""Finds the tables of a pipeline that hide columns, and that a new table may therefore be a copy of."""

from __future__ import annotations

from airflow_incload.core.schema import Schema, TableName
from airflow_incload.core.treatments import Treatments
from airflow_incload.pipeline.facts import Original
from airflow_incload.pipeline.plan import TablePlan
from airflow_incload.sources.column_rules.source import RuledSource


def original_of(plan: TablePlan, schema: Schema | None, earlier: Treatments | None) -> Original | None:
    """The table's copied and hidden columns, or None if it hides nothing.

    ``schema`` is None if the table is gone from the source, or is a query.
    """
    table = plan.block.source_table
    selected = plan.block.columns
    if schema is None or not isinstance(plan.source, RuledSource):
        if selected and plan.block.query is None:
            return Original(table, copied=selected, is_gone=True)
        return recorded_original(table, earlier) if earlier else None
    earlier = earlier or Treatments()
    rules = plan.source.after(earlier).column_rules()
    ruled = rules.covered(rules.hidden, schema.names)
    held = rules.held(schema.names)
    dropped = [name for name in earlier.hidden if not schema.find(name)]
    wanted = [*(selected or ["*"]), *rules.hidden]
    if plan.source.cursor:
        wanted.append(plan.source.cursor)
    read = rules.covered(wanted, schema.names)
    unselected = [name for name in schema.names if name not in read]
    if not (ruled or held or dropped or unselected):
        return None
    copied = [name for name in schema.names if name not in (*ruled, *held, *unselected)]
    return Original(table, copied, hidden=[*ruled, *dropped], held=held, unselected=unselected)


def recorded_original(table: TableName, earlier: Treatments) -> Original | None:
    """A table that the pipeline no longer loads, as the ledger remembers it."""
    if not (earlier.hidden or earlier.held):
        return None
    copied = [name for name in earlier.seen if name not in earlier.hidden]
    return Original(table, copied, hidden=sorted(earlier.hidden), held=earlier.held, is_gone=True)
