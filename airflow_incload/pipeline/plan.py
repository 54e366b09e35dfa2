"""Turns a pipeline file into the sources, targets and options that jobs and operators take. It opens nothing."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from airflow_incload.core import modes
from airflow_incload.core.cursor import parse_duration
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.modes import LoadOptions, Mode
from airflow_incload.core.partition import IntoPartition, Slice
from airflow_incload.core.ports import Source, Target
from airflow_incload.core.registry import lookup
from airflow_incload.core.schema import TableName
from airflow_incload.jobs import maintain
from airflow_incload.pipeline.document import Document, nearest
from airflow_incload.pipeline.model import PartitionBlock, PipelineFile, TableBlock, TargetBlock
from airflow_incload.pipeline.parse import parse
from airflow_incload.sources.http.source import CHILD_ARGUMENTS, CURSOR_ARGUMENTS

T = TypeVar("T")
_MODES: dict[str, type[Mode]] = {
    mode.name: mode
    for mode in (modes.Upsert, modes.Append, modes.AppendNew, modes.AppendHigher, modes.Replace, modes.History)
}


@dataclass(frozen=True)
class TablePlan:
    name: str
    """Unique in its pipeline."""
    block: TableBlock
    source: Source
    target: Target
    options: LoadOptions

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

    def only(self, names: list[str]) -> list[TablePlan]:
        """Those tables, or all when none is named."""
        known = {table.name: table for table in self.tables}
        if unknown := next((name for name in names if name not in known), None):
            raise ConfigError(f"The pipeline {self.file.name} has no table {unknown}. Its tables: {', '.join(known)}.")
        return [known[name] for name in names] or self.tables


def load_pipeline(path: Path) -> Pipeline:
    document = Document(path)
    file = parse(document)
    names = [table.name for table in file.tables]
    for name in file.metadata:
        if name not in names:
            raise document.error(("metadata", name), f"there is no such table. {nearest(name, names)}")
    plans: dict[str, TablePlan] = {}
    first_into: dict[str, TableBlock] = {}
    for number, table in enumerate(file.tables):
        name = table.name if names.count(table.name) == 1 else table.stream or table.target_table or table.name
        try:
            if name in plans:
                raise ConfigError(f"{name} is listed twice. Give each entry its own target_table or stream.")
            plans[name] = _plan(name, file, table)
            _check_not_merged(table, first_into.setdefault(plans[name].target.identity().place, table))
        except ConfigError as error:
            raise document.error(("tables", number), str(error)) from None
    return Pipeline(file, list(plans.values()))


def _check_not_merged(table: TableBlock, other: TableBlock) -> None:
    """Two entries with one target share it only if both spell out its name."""
    if (table.target_table or table.name) != (other.target_table or other.name):
        raise ConfigError(
            f"{table.name} and {other.name} would be loaded into one table. Give each its own target_table or, "
            "to merge them, give both the same."
        )


def _plan(name: str, file: PipelineFile, table: TableBlock) -> TablePlan:
    keys = file.metadata[table.name].keys if table.name in file.metadata else table.keys
    if table.keys and table.keys != keys:
        raise ConfigError("its key differs from the one under metadata. Keep one of them.")
    if rules := table.retention:
        maintain.retention(**rules.model_dump())
    if table.compact and table.compact.min_interval:
        parse_duration(table.compact.min_interval, "min_interval")
    options = LoadOptions(
        mode=_mode(table, table.load_method or file.load_method),
        **table.model_dump(include={"on_schema_change", "deletes", "max_delete_share", "max_rejects"}),
    )
    return TablePlan(name, table, _source(file, table), _target(file.target, table, keys), options)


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


def _source(file: PipelineFile, table: TableBlock) -> Source:
    replaced = {"conn_id", "url"} if table.source.keys() & {"conn_id", "url"} else set()
    block = {key: value for key, value in file.source.items() if key not in replaced} | table.source
    if table.replication_method != "full_table":
        block |= _set(cursor=table.replication_key, initial_value=table.replication_value, lookback=table.lookback)
    block |= {} if table.recheck is None else {"recheck": table.recheck}
    block |= _set(query=table.query, where=table.where, columns=table.columns, cursor_timezone=table.cursor_timezone)
    if "http" in block:
        layers = [layer.get("http") or {} for layer in (file.source, table.source)]
        if not all(isinstance(layer, dict) for layer in layers):
            raise ConfigError("source.http takes keys with values, such as conn_id and endpoint.")
        return _http_source(layers[0], {**layers[1], **block, "http": None})
    if "path" in block:
        return _make_source("file", "a file source", block)
    if (
        table.replication_method == "incremental"
        and not table.replication_key
        and "$lastrun" not in f"{table.where}{table.query}".lower()
    ):
        raise ConfigError("INCREMENTAL needs a replication_key.")
    return _make_source("sql", "a SQL source", {"table": None if table.query else table.name, **block})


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


def _target(block: TargetBlock, table: TableBlock, keys: list[str]) -> Target:
    own_schema = block.schema_ or block.delta
    name = table.target_table or (TableName.parse(table.name).name if own_schema else table.name)
    arguments = _set(**block.model_dump(by_alias=True), track_changes=table.track_changes, show_rows=table.show_rows)
    arguments |= {"table": name, "keys": keys} | _set(exclusive=name not in (table.target_table, table.name))
    if block.delta:
        return _make_target("delta", "a Delta target", {**arguments, "uri": block.delta, "delta": None})
    return _make_target("sql", "a SQL target", arguments)


def _mode(table: TableBlock, method: str) -> Mode:
    flags = _set(**table.model_dump(include={"ignore_case", "keep_duplicates", "allow_empty", "discard_edits"}))
    flags |= {"fields": table.higher_fields} if table.higher_fields else {}
    if table.partition or table.level:
        if table.load_method:
            raise ConfigError("a partition has its own mode, and takes no load_method.")
        part = table.partition or PartitionBlock()
        slice_ = Slice.of(part.column, part.value, part.range)
        arguments = {"action": part.mode, "partition": part.name, "level": table.level, "slice": slice_}
        return _make(IntoPartition, "a partition", arguments | flags)
    if (method == "append_higher") != bool(table.higher_fields):
        raise ConfigError("higher_fields and load_method: append_higher go together.")
    return _make(_MODES[method], f"load_method {method}", flags)
