"""Turns a pipeline file into the sources, targets and options that jobs and operators take. It opens nothing."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from airflow_incload.core.changelog import PipelineLogs
from airflow_incload.core.cursor import parse_duration
from airflow_incload.core.destination import Target
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.core.ports import Source
from airflow_incload.core.stream_state import StreamState
from airflow_incload.jobs import maintain
from airflow_incload.pipeline.build import build_options, build_source, build_target, names_one_table
from airflow_incload.pipeline.document import Document, KeyPath, did_you_mean, nearest
from airflow_incload.pipeline.facts import TableFacts
from airflow_incload.pipeline.layers import TableSettings
from airflow_incload.pipeline.model import MatchedTable, PipelineFile, TableBlock
from airflow_incload.pipeline.parse import parse
from airflow_incload.pipeline.settings import effective_settings
from airflow_incload.pipeline.unsuited import check_keys_suit
from airflow_incload.sources.column_rules.source import RuledSource


@dataclass(frozen=True)
class TablePlan:
    name: str
    """Unique in its pipeline."""
    entry: TableBlock
    """The table's entry as written, without inherited keys."""
    patterns: Sequence[TableBlock]
    """The patterns that found the table in the source's catalog."""
    settings: TableSettings
    source: Source
    target: Target
    options: LoadOptions
    logs: PipelineLogs | None = None
    """Set once all of the pipeline's tables are known."""
    renamed_from: StreamState | None = None
    """If the source table was renamed, the state of its copy, which still has the old name."""

    @property
    def block(self) -> TableBlock:
        return self.settings.block

    @property
    def group(self) -> str:
        """The id of its task group."""
        return airflow_id(self.name)


Render = Callable[[TablePlan], TablePlan]
"""Fills in a plan's templates."""


def airflow_id(text: str) -> str:
    return re.sub(r"[^\w-]+", "_", text)[:180]


@dataclass(frozen=True)
class Pipeline:
    file: PipelineFile
    tables: list[TablePlan]
    """The tables that the file names."""
    patterns: list[TablePlan]
    """The patterns, each planned as if it were a table's name."""

    def only(self, names: Sequence[str], plans: list[TablePlan]) -> list[TablePlan]:
        """The plans with these names, or all of them if ``names`` is empty."""
        known = {plan.name: plan for plan in plans}
        if unknown := next((name for name in names if name not in known), None):
            listed = f"Its tables: {', '.join(known)}." if len(known) <= 20 else did_you_mean(unknown, known)
            raise ConfigError(f"The pipeline {self.file.name} has no table {unknown}. {listed}".strip())
        return [known[name] for name in dict.fromkeys(names)] or plans


def load_pipeline(path: Path) -> Pipeline:
    document = Document(path)
    return plan_pipeline(parse(document), document.error)


def plan_pipeline(file: PipelineFile, error: Callable[[KeyPath, str], ConfigError]) -> Pipeline:
    """``error`` builds the exception for a problem at a given key."""
    counts = Counter(entry.name for entry in file.tables)
    for name in file.metadata:
        if name not in counts:
            raise error(("metadata", name), f"there is no such table. {nearest(name, counts)}")
    plans: dict[str, TablePlan] = {}
    patterns: list[TablePlan] = []
    first_into: dict[str, TableBlock] = {}
    for number, entry in enumerate(file.tables):
        name = entry.name
        if counts[name] > 1:
            name = entry.stream or entry.target_table or entry.name
        try:
            if name in plans:
                raise ConfigError(f"{name} is listed twice. Give each entry its own target_table or stream.")
            if entry.is_pattern:
                patterns.append(_plan_pattern(file, entry))
                continue
            plans[name] = plan_table(name, file, entry, TableFacts())
            first = first_into.setdefault(plans[name].target.identity().place, entry)
            _check_not_merged(entry, first)
        except ConfigError as problem:
            raise error(("tables", number), str(problem)) from None
    if len(patterns) <= 1:  # only the catalog shows which tables several patterns have in common
        try:
            check_keys_suit([(plan.settings, TableFacts()) for plan in (*plans.values(), *patterns)])
        except ConfigError as problem:
            raise error(("defaults",), str(problem)) from None
    return Pipeline(file, list(plans.values()), patterns)


def _plan_pattern(file: PipelineFile, entry: TableBlock) -> TablePlan:
    if not file.reads_a_table(entry):
        raise ConfigError(f"{entry.name} is a pattern, and only a database's tables can be matched.")
    plan = plan_table(entry.name, file, entry, TableFacts())
    for_one = {"target_table": entry.target_table, "stream": entry.stream, "shards": plan.block.shards > 1}
    for key, is_set in for_one.items():
        if is_set:
            raise ConfigError(
                f"{entry.name} is a pattern, and {key} is for one table. Give that one an entry of its own."
            )
    return plan


def check_distinct_targets(plans: Iterable[TablePlan]) -> None:
    """Refuse two tables with one target. Letter case is ignored, as many databases ignore it."""
    first_into: dict[str, TableBlock] = {}
    for plan in plans:
        first = first_into.setdefault(plan.target.identity().place.casefold(), plan.entry)
        _check_not_merged(plan.entry, first)


def _check_not_merged(table: TableBlock, other: TableBlock) -> None:
    """Two entries may share a target only if both name it explicitly."""
    is_matched = table is not other and MatchedTable in (type(table), type(other))
    if is_matched or (table.target_table or table.name) != (other.target_table or other.name):
        raise ConfigError(
            f"{table.name} and {other.name} would be loaded into one table. Give each its own target_table or, "
            "to merge them, give both the same."
        )


def plan_table(name: str, file: PipelineFile, entry: TableBlock, facts: TableFacts) -> TablePlan:
    settings = effective_settings(file, entry, facts)
    table = settings.block
    if table.retention:
        maintain.retention(**table.retention.values())
    if table.compact and table.compact.min_interval:
        parse_duration(table.compact.min_interval, "min_interval")
    options = build_options(settings)
    source = build_source(file, settings)
    if isinstance(source, RuledSource):
        source.hidden_elsewhere = list(facts.hidden().names)
    source.replaces_earlier_source = names_one_table(file, settings)
    target = build_target(file.target, table)
    target.keys_are_inferred = not settings.is_own("keys")
    return TablePlan(name, entry, facts.patterns, settings, source, target, options)
