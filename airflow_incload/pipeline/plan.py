"""Turns a pipeline file into the sources, targets and options that jobs and operators take. It opens nothing."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from airflow_incload.core.changelog import PipelineLogs
from airflow_incload.core.cursor import parse_duration
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.modes import LoadOptions
from airflow_incload.core.naming import is_pattern
from airflow_incload.core.ports import Source, Target
from airflow_incload.core.registry import is_template
from airflow_incload.core.schema import TableName
from airflow_incload.jobs import maintain
from airflow_incload.pipeline.build import build_options, build_source, build_target
from airflow_incload.pipeline.document import Document, KeyPath, did_you_mean, nearest
from airflow_incload.pipeline.layers import ENTRY, Settings, hiding_only, layers_of, matches, merged, rules_under_source
from airflow_incload.pipeline.model import MatchedTable, PipelineFile, TableBlock
from airflow_incload.pipeline.parse import parse

CURSOR_KEYS = ("replication_key", "replication_value", "lookback", "cursor_timezone")


@dataclass(frozen=True)
class TablePlan:
    name: str
    """Unique in its pipeline."""
    entry: TableBlock
    """The table's entry as written, without inherited keys."""
    layers: Settings
    source: Source
    target: Target
    options: LoadOptions
    notes: tuple[str, ...] = ()
    """For the log: which defaults did not suit the table, and what is done instead."""
    logs: PipelineLogs | None = None
    """Set once all of the pipeline's tables are known."""

    @property
    def block(self) -> TableBlock:
        return self.layers.block

    @property
    def group(self) -> str:
        """The id of its task group."""
        return airflow_id(self.name)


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
    pattern_entries = [entry for entry in file.tables if is_pattern(entry.name)]
    has_tables = any(_is_table(file, entry) for entry in file.tables)
    for name in file.metadata:
        if name not in counts:
            raise error(("metadata", name), f"there is no such table. {nearest(name, counts)}")
    plans: dict[str, TablePlan] = {}
    patterns: list[TablePlan] = []
    first_into: dict[str, TableBlock] = {}
    for number, entry in enumerate(file.tables):
        name = entry.name if counts[entry.name] == 1 else entry.stream or entry.target_table or entry.name
        try:
            if name in plans:
                raise ConfigError(f"{name} is listed twice. Give each entry its own target_table or stream.")
            if is_pattern(entry.name):
                patterns.append(_plan_pattern(file, entry))
                continue
            layers = layered(file, entry, [each for each in pattern_entries if _may_match(each, entry)])
            # Only a database's catalog can show that a rule suits at least one table.
            layers = layers if has_tables else replace(layers, optional_columns=())
            plans[name] = plan_table(name, file, entry, layers)
            _check_not_merged(entry, first_into.setdefault(plans[name].target.identity().place, entry))
        except ConfigError as problem:
            raise error(("tables", number), str(problem)) from None
    return Pipeline(file, list(plans.values()), patterns)


def _is_table(file: PipelineFile, entry: TableBlock) -> bool:
    """Whether the entry reads a database table. For a query, a file or an API, its name is only the target's."""
    return not (entry.query or {"http", "path"} & {*file.source, *file.defaults.source, *entry.source})


def _may_match(pattern: TableBlock, entry: TableBlock) -> bool:
    """Whether the pattern matches the entry's name, or a table that its query may read."""
    wanted = TableName.parse(pattern.name)
    query = entry.query or ""
    if is_template(query) or query.endswith(".sql"):
        return True
    words = re.findall(r"[\w$]+", query) + re.findall(r'"([^"]+)"', query.replace("`", '"'))
    return any(matches(wanted, name) for name in (TableName.parse(entry.name), *map(TableName, words)))


def layered(file: PipelineFile, entry: TableBlock, patterns: Sequence[TableBlock]) -> Settings:
    layers = [*rules_under_source("source", file.source), *layers_of("defaults", file.defaults)]
    for pattern in patterns:
        name = f"the pattern {pattern.name}"
        given = layers_of(name, pattern)
        layers += given if _is_table(file, entry) else [hiding_only(name, given)]
    return merged(entry, [*layers, *layers_of(ENTRY, entry)])


def _plan_pattern(file: PipelineFile, entry: TableBlock) -> TablePlan:
    if not _is_table(file, entry):
        raise ConfigError(f"{entry.name} is a pattern, and only a database's tables can be matched.")
    layers = layered(file, entry, [])
    for_one = {"target_table": entry.target_table, "stream": entry.stream, "shards": layers.block.shards > 1}
    if key := next((key for key, is_set in for_one.items() if is_set), None):
        raise ConfigError(f"{entry.name} is a pattern, and {key} is for one table. Give that one an entry of its own.")
    return plan_table(entry.name, file, entry, layers)


def check_distinct_targets(plans: Iterable[TablePlan]) -> None:
    """Refuse two tables with one target. Letter case is ignored, as many databases ignore it."""
    first_into: dict[str, TableBlock] = {}
    for plan in plans:
        _check_not_merged(plan.entry, first_into.setdefault(plan.target.identity().place.casefold(), plan.entry))


def _check_not_merged(table: TableBlock, other: TableBlock) -> None:
    """Two entries may share a target only if both name it explicitly."""
    is_matched = table is not other and MatchedTable in (type(table), type(other))
    if is_matched or (table.target_table or table.name) != (other.target_table or other.name):
        raise ConfigError(
            f"{table.name} and {other.name} would be loaded into one table. Give each its own target_table or, "
            "to merge them, give both the same."
        )


def plan_table(name: str, file: PipelineFile, entry: TableBlock, layers: Settings) -> TablePlan:
    if entry.name in file.metadata:
        if entry.keys and entry.keys != file.metadata[entry.name].keys:
            raise ConfigError("its key differs from the one under metadata. Keep one of them.")
        layers = replace(
            layers.changed(keys=file.metadata[entry.name].keys), given_by={**layers.given_by, "keys": ENTRY}
        )
    table = layers.block
    if rules := table.retention:
        maintain.retention(**rules.model_dump())
    if table.compact and table.compact.min_interval:
        parse_duration(table.compact.min_interval, "min_interval")
    options = build_options(file, layers)
    if table.replication_method == "log_based":
        layers = _for_the_log(layers, options, _is_table(file, entry))
    return TablePlan(name, entry, layers, build_source(file, layers), build_target(file.target, table), options)


def _for_the_log(layers: Settings, options: LoadOptions, is_table: bool) -> Settings:
    """An inherited LOG_BASED applies to the tables that it suits, and that have no cursor of their own."""
    is_own = layers.is_own("replication_method")
    try:
        options.following_a_log()
        if not is_table or layers.block.shards > 1 or "$lastrun" in (layers.block.where or "").lower():
            raise ConfigError("LOG_BASED follows one table of a database, and takes no query, shards or $LastRun.")
    except ConfigError:
        if is_own:
            raise
        return layers.without("replication_method")
    if is_own or not layers.is_own("replication_key"):
        return layers.without(*CURSOR_KEYS)
    return layers.without("replication_method")
