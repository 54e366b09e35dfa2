"""Turns a pipeline file into the sources, targets and options that jobs and operators take. It opens nothing."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from airflow_incload.core import modes
from airflow_incload.core.changelog import PipelineLogs
from airflow_incload.core.cursor import parse_duration
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.modes import LoadOptions, Mode
from airflow_incload.core.naming import snake_case
from airflow_incload.core.partition import IntoPartition, Slice
from airflow_incload.core.ports import Source, Target
from airflow_incload.core.registry import lookup
from airflow_incload.core.schema import TableName
from airflow_incload.jobs import maintain
from airflow_incload.pipeline.document import Document, KeyPath, did_you_mean, nearest
from airflow_incload.pipeline.layers import COLUMN_RULES, Layered, is_pattern, layered, matches
from airflow_incload.pipeline.model import MatchedTable, PartitionBlock, PipelineFile, TableBlock, TargetBlock
from airflow_incload.pipeline.parse import parse
from airflow_incload.sources.http.source import CHILD_ARGUMENTS, CURSOR_ARGUMENTS

T = TypeVar("T")
OF_THE_CURSOR = ("replication_key", "replication_value", "lookback", "cursor_timezone")
_FLAGS = ("ignore_case", "keep_duplicates", "allow_empty", "discard_edits")
_MODES: dict[str, type[Mode]] = {
    mode.name: mode
    for mode in (modes.Upsert, modes.Append, modes.AppendNew, modes.AppendHigher, modes.Replace, modes.History)
}


@dataclass(frozen=True)
class TablePlan:
    name: str
    """Unique in its pipeline."""
    entry: TableBlock
    """As the file has it, without what it inherits."""
    layers: Layered
    source: Source
    target: Target
    options: LoadOptions
    notes: tuple[str, ...] = ()
    """Where the defaults did not suit the table, and what is done in their place."""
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
    """Those that it names."""
    patterns: list[TablePlan]
    """Each planned as if it were a table's name."""

    def only(self, names: Sequence[str], plans: list[TablePlan]) -> list[TablePlan]:
        """Those of the plans, or all when none is named."""
        known = {plan.name: plan for plan in plans}
        if unknown := next((name for name in names if name not in known), None):
            listed = f"Its tables: {', '.join(known)}." if len(known) <= 20 else did_you_mean(unknown, known)
            raise ConfigError(f"The pipeline {self.file.name} has no table {unknown}. {listed}".strip())
        return [known[name] for name in dict.fromkeys(names)] or plans


def load_pipeline(path: Path) -> Pipeline:
    document = Document(path)
    return plan_pipeline(parse(document), document.error)


def plan_pipeline(file: PipelineFile, error: Callable[[KeyPath, str], ConfigError]) -> Pipeline:
    """``error`` says where in the file a problem is."""
    counts = Counter(entry.name for entry in file.tables)
    wide = [entry for entry in file.tables if is_pattern(entry.name)]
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
            above = [each for each in wide if matches(TableName.parse(each.name), TableName.parse(entry.name))]
            layers = layered(entry, [file.defaults, *(above if _is_table(file, entry) else ())])
            # Only a database's catalog can show that a rule suits at least one table.
            layers = layers if has_tables else replace(layers, inherited_columns=())
            plans[name] = plan_table(name, file, entry, layers)
            _check_not_merged(entry, first_into.setdefault(plans[name].target.identity().place, entry))
        except ConfigError as problem:
            raise error(("tables", number), str(problem)) from None
    return Pipeline(file, list(plans.values()), patterns)


def _is_table(file: PipelineFile, entry: TableBlock) -> bool:
    """Elsewhere, an entry's name is only its target's."""
    return not (entry.query or {"http", "path"} & {*file.source, *file.defaults.source, *entry.source})


def _plan_pattern(file: PipelineFile, entry: TableBlock) -> TablePlan:
    if not _is_table(file, entry):
        raise ConfigError(f"{entry.name} is a pattern, and only a database's tables can be matched.")
    layers = layered(entry, [file.defaults])
    for_one = {"target_table": entry.target_table, "stream": entry.stream, "shards": layers.block.shards > 1}
    if key := next((key for key, is_set in for_one.items() if is_set), None):
        raise ConfigError(f"{entry.name} is a pattern, and {key} is for one table. Give that one an entry of its own.")
    return plan_table(entry.name, file, entry, layers)


def check_apart(plans: Iterable[TablePlan]) -> None:
    """Many databases take names that differ only by case for one."""
    first_into: dict[str, TableBlock] = {}
    for plan in plans:
        _check_not_merged(plan.entry, first_into.setdefault(plan.target.identity().place.casefold(), plan.entry))


def _check_not_merged(table: TableBlock, other: TableBlock) -> None:
    """Two entries with one target share it only if both spell out its name."""
    is_matched = table is not other and MatchedTable in (type(table), type(other))
    if is_matched or (table.target_table or table.name) != (other.target_table or other.name):
        raise ConfigError(
            f"{table.name} and {other.name} would be loaded into one table. Give each its own target_table or, "
            "to merge them, give both the same."
        )


def plan_table(name: str, file: PipelineFile, entry: TableBlock, layers: Layered) -> TablePlan:
    if entry.name in file.metadata:
        if entry.keys and entry.keys != file.metadata[entry.name].keys:
            raise ConfigError("its key differs from the one under metadata. Keep one of them.")
        layers = replace(layers.without(keys=file.metadata[entry.name].keys), own=layers.own | {"keys"})
    table = layers.block
    if rules := table.retention:
        maintain.retention(**rules.model_dump())
    if table.compact and table.compact.min_interval:
        parse_duration(table.compact.min_interval, "min_interval")
    choices = {"on_schema_change", "deletes", "max_delete_share", "max_rejects", "pre_sql", "post_sql"}
    method = table.load_method or file.load_method
    suited = _without_unsuitable(layers, method)
    options = LoadOptions(mode=_mode(suited, method), **suited.model_dump(include=choices))
    if table.replication_method == "log_based":
        layers = _for_the_log(layers, options, _is_table(file, entry))
    return TablePlan(name, entry, layers, _source(file, layers), _target(file.target, table), options)


def _for_the_log(layers: Layered, options: LoadOptions, is_table: bool) -> Layered:
    """An inherited LOG_BASED applies to the tables that it suits, and that have no cursor of their own."""
    is_own = "replication_method" in layers.own
    try:
        options.following_a_log()
        if not is_table or layers.block.shards > 1 or "$lastrun" in (layers.block.where or "").lower():
            raise ConfigError("LOG_BASED follows one table of a database, and takes no query, shards or $LastRun.")
    except ConfigError:
        if is_own:
            raise
        return layers.without("replication_method")
    return (
        layers.without(*OF_THE_CURSOR)
        if is_own or "replication_key" not in layers.own
        else layers.without("replication_method")
    )


def _without_unsuitable(layers: Layered, method: str | Mode) -> TableBlock:
    """A default for one mode does not apply to a table in another. An upsert may yet become a replace."""
    is_partition = layers.block.partition or layers.block.level
    mode = IntoPartition if is_partition else type(method) if isinstance(method, Mode) else _MODES[method]
    taken = {*inspect.signature(mode).parameters, *["deletes"] * (mode in (modes.Upsert, modes.History))}
    own = layers.own if "load_method" in layers.own else layers.own - {"allow_empty"}
    return layers.without(*(key for key in (*_FLAGS, "deletes") if key not in taken and key not in own)).block


def _make(kind: Callable[..., T], what: str, arguments: dict[str, Any]) -> T:
    """Call a constructor with the arguments that are set, and name one that it does not take."""
    given = {name: value for name, value in arguments.items() if value is not None and value != []}
    taken = inspect.signature(kind).parameters
    if unknown := next((name for name in given if name not in taken), None):
        raise ConfigError(f"{what} takes no {unknown}. {nearest(unknown, taken) if taken else ''}".strip())
    try:
        return kind(**given)
    except (TypeError, AttributeError) as error:
        raise ConfigError(f"{what} has a missing or mistyped value: {error}.") from None


def _make_source(name: str, what: str, arguments: dict[str, Any]) -> Source:
    cls: type[Source] = lookup("source", name)
    return _make(cls, what, arguments)


def _make_target(name: str, what: str, arguments: dict[str, Any]) -> Target:
    cls: type[Target] = lookup("target", name)
    return _make(cls, what, arguments)


def _source(file: PipelineFile, layers: Layered) -> Source:
    table = layers.block
    replaced = {"conn_id", "url"} if table.source.keys() & {"conn_id", "url"} else set()
    block = {key: value for key, value in file.source.items() if key not in replaced} | table.source
    if table.replication_method != "full_table":
        block |= _set(cursor=table.replication_key, initial_value=table.replication_value, lookback=table.lookback)
    block |= {} if table.recheck is None else {"recheck": table.recheck}
    block |= _set(query=table.query, where=table.where, columns=table.columns, cursor_timezone=table.cursor_timezone)
    block |= _column_rules(file, layers, block.get("types") or {})
    if "http" in block:
        given = [layer.get("http") or {} for layer in (file.source, table.source)]
        if not all(isinstance(layer, dict) for layer in given):
            raise ConfigError("source.http takes keys with values, such as conn_id and endpoint.")
        return _http_source(given[0], {**given[1], **block, "http": None})
    if "path" in block:
        return _make_source("file", "a file source", block)
    block |= _set(replication_method=table.replication_method if table.replication_method != "full_table" else None)
    return _make_source("sql", "a SQL source", {"table": None if table.query else table.name, **block})


def _column_rules(file: PipelineFile, layers: Layered, types: dict[str, str]) -> dict[str, Any]:
    table = layers.block
    rules = {**table.model_dump(include={*COLUMN_RULES, "naming"}), "types": table.types and types | table.types}
    rules["optional_columns"] = list(layers.inherited_columns)
    if "hash" in table.mask.values():
        rules |= {"mask_key": file.mask_key, "mask_conn_id": file.mask_conn_id}
    return {name: value for name, value in rules.items() if value}


def _http_source(shared: dict[str, Any], own: dict[str, Any]) -> Source:
    """A parent is laid over the file's source as a table is, and the table's cursor is its parent's."""
    if own.keys() & {"conn_id", "url"}:
        shared = {name: value for name, value in shared.items() if name not in ("conn_id", "url")}
    arguments = shared | own
    if (parent := arguments.get("parent")) is not None:
        if not isinstance(parent, dict):
            raise ConfigError("source.http.parent takes keys with values, such as endpoint and records.")
        moved = {name: arguments.pop(name) for name in CURSOR_ARGUMENTS if name in arguments}
        place = {name: value for name, value in arguments.items() if name in ("conn_id", "url")}
        arguments["parent"] = _http_source({**shared, **place, **dict.fromkeys(CHILD_ARGUMENTS)}, moved | parent)
    return _make_source("http", "an HTTP source", arguments)


def _set(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None and value is not False}


def _target(block: TargetBlock, table: TableBlock) -> Target:
    own_schema = block.schema_ or block.delta
    theirs = TableName(table.source["table"]) if "table" in table.source and "schema" in table.source else None
    name = (theirs or TableName.parse(table.name)).name if own_schema else table.name
    name = name.replace(theirs.name, theirs.name.replace(".", "_")) if theirs and not own_schema else name
    name = table.target_table or (".".join(map(snake_case, name.split("."))) if table.naming else name)
    own = table.model_dump(include={"track_changes", "show_rows", "loaded_at"})
    arguments = _set(**block.model_dump(by_alias=True), **own, partition_by=table.partition_by or None)
    arguments |= {"table": name, "keys": table.keys} | _set(exclusive=name not in (table.target_table, table.name))
    if block.delta:
        return _make_target("delta", "a Delta target", {**arguments, "uri": block.delta, "delta": None})
    if (catalog := arguments.pop("iceberg", None)) is not None:
        return _make_target(
            "iceberg", "an Iceberg target", arguments | ({} if catalog is True else {"catalog": catalog})
        )
    return _make_target("sql", "a SQL target", arguments)


def _mode(table: TableBlock, method: str | Mode) -> Mode:
    flags = _set(**table.model_dump(include={*_FLAGS}))
    flags |= {"fields": table.higher_fields} if table.higher_fields else {}
    if table.partition or table.level:
        if table.load_method:
            raise ConfigError("a partition has its own mode, and takes no load_method.")
        part = table.partition or PartitionBlock()
        slice_ = Slice.of(part.column, part.value, part.range)
        arguments = {"action": part.mode, "partition": part.name, "level": table.level, "slice": slice_}
        return _make(IntoPartition, "a partition", arguments | flags)
    if isinstance(method, Mode):
        if flags:
            raise ConfigError(f"give {', '.join(flags)} to the mode itself, or name the mode in text.")
        return method
    if (method == "append_higher") != bool(table.higher_fields):
        raise ConfigError("higher_fields and load_method: append_higher go together.")
    return _make(_MODES[method], f"load_method {method}", flags)
