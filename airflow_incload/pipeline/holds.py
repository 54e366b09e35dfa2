"""Decides whether to hold back a table that a pattern found, since copying it may uncover hidden values."""

from __future__ import annotations

from dataclasses import replace

from airflow_incload.core.schema import Schema
from airflow_incload.pipeline.facts import TableFacts
from airflow_incload.pipeline.layers import TableSettings, column_rules
from airflow_incload.pipeline.model import MatchedTable, PipelineFile, TableBlock

_WAYS_OUT = (
    "To copy it, give it an entry under tables, with any rules that it needs. "
    "To leave it out, list it in exclude_tables."
)


def with_hold(file: PipelineFile, entry: TableBlock, settings: TableSettings, facts: TableFacts) -> TableSettings:
    if not isinstance(entry, MatchedTable) or file.new_tables == "add":
        return settings
    if file.new_tables == "hold" and facts.is_new():
        return _held(settings, "new_tables is hold")
    exposure = _why_may_expose_column(settings.block, facts)
    if not (exposure or facts.has_copy()):
        exposure = _why_may_be_copy(entry, settings.block, facts)
    if exposure and facts.is_new():
        return _held(settings, exposure)
    schema = facts.schema() if exposure else None
    if schema and any(map(facts.target_schema().find, _exposed(settings.block, schema, facts))):
        return settings.noting(
            f"{exposure}, but it is copied as before. Give it an entry, with any rules that it needs"
        )
    return settings


def _held(settings: TableSettings, reason: str) -> TableSettings:
    return replace(settings, hold=f"This new table is held and not copied, since {reason}. {_WAYS_OUT}")


def _why_may_expose_column(block: TableBlock, facts: TableFacts) -> str | None:
    if not facts.hidden().names:
        return None
    if (schema := facts.schema()) is None:
        return "its columns could not be read, and may include hidden ones"
    for name in _exposed(block, schema, facts):
        return f"it has a column {name}, which is hidden by {facts.hidden().place_of(name)}"
    return None


def _exposed(block: TableBlock, schema: Schema, facts: TableFacts) -> list[str]:
    """The columns that would be copied as they are, although the file hides their names elsewhere."""
    suspect = [name for name in schema.names if facts.hidden().place_of(name)]
    return [name for name in suspect if name in _columns_without_rule(block, schema)]


def _columns_without_rule(block: TableBlock, schema: Schema) -> list[str]:
    """The columns that are read, and that neither a rule of the table nor ``allow_columns`` names."""
    rules = column_rules(block)
    read = rules.covered(block.columns, schema.names) if block.columns else set(schema.names)
    named = rules.covered([*rules.hidden, *block.allow_columns], schema.names)
    return [name for name in schema.names if name in read and name not in named]


def _why_may_be_copy(entry: TableBlock, block: TableBlock, facts: TableFacts) -> str | None:
    """Why the table may be a copy of one that hides columns, and so expose their values. None if it seems not to be."""
    originals = [original for original in facts.originals() if original.table != entry.source_table]
    if not originals or (schema := facts.schema()) is None:
        return None
    without_rule = _columns_without_rule(block, schema)
    for original in originals:
        name = original.table.name
        for column in sorted(column_rules(block).covered([*original.hidden, *original.held], without_rule)):
            return f"it has a column {column}, which is {'held' if column in original.held else 'hidden'} in {name}"
        known = {column.lower() for column in original.copied}
        others = [column for column in without_rule if column.lower() not in known]
        # The migration that made the table may also have renamed or dropped some of the other columns.
        lacking = [column for column in original.copied if not schema.find(column)]
        if not others or (lacking and len(lacking) * 2 >= len(original.copied)):
            continue
        has_its_name = name.lower() in entry.source_table.name.lower()
        has_all_columns = bool(original.unselected) and all(map(schema.find, original.unselected))
        if original.is_gone or has_its_name or (has_all_columns and not lacking):
            return f"it may be a copy of {name}, which hides columns, and {others[0]} is not copied from there"
    return None
