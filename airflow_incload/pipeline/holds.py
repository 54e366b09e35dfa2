"""Decides whether a table that a pattern found must wait for the author's word, since it may uncover hidden values."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from airflow_incload.core.schema import Schema
from airflow_incload.pipeline.facts import Hidden, TableFacts
from airflow_incload.pipeline.layers import Settings, column_rules
from airflow_incload.pipeline.model import MatchedTable, PipelineFile, TableBlock

_WAYS_OUT = (
    "To copy it, give it an entry under tables, with any rules that it needs. "
    "To leave it out, list it in exclude_tables."
)


def with_hold(file: PipelineFile, entry: TableBlock, settings: Settings, facts: TableFacts) -> Settings:
    if not isinstance(entry, MatchedTable) or file.new_tables == "add":
        return settings
    if file.new_tables == "hold" and facts.is_new():
        return _held(settings, "new_tables is hold")
    hidden = facts.hidden()
    if not (hidden.names or hidden.narrowed or hidden.gone):
        return settings
    schema = facts.schema()
    if schema is None and facts.is_new():
        return _held(settings, "its columns could not be read, and may include hidden ones")
    exposure = schema and _exposure(settings.block, schema, hidden)
    if not exposure:
        return settings
    if facts.is_new():
        return _held(settings, exposure)
    return settings.noting(f"{exposure}, but it is copied as before. Give it an entry, with any rules that it needs")


def _held(settings: Settings, reason: str) -> Settings:
    return replace(settings, hold=f"This new table is held and not copied, since {reason}. {_WAYS_OUT}")


def _exposure(block: TableBlock, schema: Schema, hidden: Hidden) -> str | None:
    """How a copy of the table could show what the pipeline hides elsewhere."""
    rules = column_rules(block)
    read = [name for name in schema.names if not block.columns or rules.covered(block.columns, [name])]

    def unsettled(names: Iterable[str]) -> list[str]:
        return [
            name for name in names if name not in rules.covered([*rules.hidden, *block.allow_columns], schema.names)
        ]

    if exposed := unsettled(filter(hidden.place_of, read)):
        return f"it has a column {exposed[0]}, which is hidden by {hidden.place_of(exposed[0])}"
    for table, narrowed in hidden.narrowed.items():
        if not block.columns and all(map(schema.find, narrowed.names)):
            return f"it has all the columns of {table}, of which only some are copied"
    for table, earlier in hidden.gone.items():
        has_copied_columns = all(schema.find(name) for name in earlier.seen if name not in earlier.hidden)
        if has_copied_columns and (new := unsettled(name for name in read if name not in earlier.seen)):
            return f"it may be {table} renamed, which hid columns and had no column {new[0]}"
    return None
