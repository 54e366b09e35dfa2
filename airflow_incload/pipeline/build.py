"""Constructs a table's source, target and load options from its keys in the pipeline file."""

from __future__ import annotations

from dataclasses import fields
from typing import Any, TypeVar

from airflow_incload.core import modes
from airflow_incload.core.arguments import names
from airflow_incload.core.destination import Target
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.core.modes import Mode
from airflow_incload.core.naming import snake_case
from airflow_incload.core.partition import IntoPartition, Slice
from airflow_incload.core.ports import Source
from airflow_incload.core.registry import is_template, lookup, parameters_of
from airflow_incload.core.schema import TableName
from airflow_incload.pipeline.document import nearest
from airflow_incload.pipeline.layers import (
    COLUMN_RULES,
    TableSettings,
    hiding_only,
    rules_under_source,
    without_rules,
)
from airflow_incload.pipeline.model import (
    NOT_SQL,
    InstalledTargetBlock,
    PartitionBlock,
    PipelineFile,
    TableBlock,
    TargetBlock,
)

T = TypeVar("T")
_CONNECTION_KEYS = ("conn_id", "url")
FLAGS = ("ignore_case", "keep_duplicates", "allow_empty", "discard_edits")


def build_options(settings: TableSettings) -> LoadOptions:
    keys = ("on_schema_change", "deletes", "max_delete_share", "max_rejects", "pre_sql", "post_sql")
    block = settings.block
    return LoadOptions(mode=_mode(block), fallback=settings.fallback, **block.values(*keys))


def mode_class(block: TableBlock) -> type[Mode]:
    if block.partition or block.level:
        return IntoPartition
    method = block.load_method or modes.Upsert.name
    return type(method) if isinstance(method, Mode) else modes.BY_NAME[method]


def mode_takes(block: TableBlock, key: str) -> bool:
    """Whether the table's mode takes ``deletes`` or one of the flags."""
    mode = mode_class(block)
    if key != "deletes":
        return key in {field.name for field in fields(mode)}
    if block.deletes == "keep":
        return not mode.replaces_table
    return mode.follows_changes


def _make(kind: type[T], what: str, arguments: dict[str, Any]) -> T:
    """Call a constructor with the arguments that are set. An argument that it does not take is a ``ConfigError``."""
    given = {name: value for name, value in arguments.items() if value is not None and value != []}
    taken = list(parameters_of(kind))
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


def source_arguments(file: PipelineFile, settings: TableSettings) -> dict[str, Any]:
    table = settings.block
    arguments = _inherited(without_rules(file.source), table.source) | table.source
    is_sql = not arguments.keys() & NOT_SQL
    if table.replication_method != "full_table":
        arguments |= _given(
            cursor=table.replication_key, initial_value=table.replication_value, lookback=table.lookback
        )
    for name, value in table.values("recheck", "audit", "audit_share").items():
        if value is not None and (is_sql or settings.is_own(name)):
            arguments[name] = value
    arguments |= _given(
        query=table.query,
        where=table.where,
        columns=table.columns,
        cursor_timezone=table.cursor_timezone,
        child_tables=table.child_tables or None,
        on_rewrite=table.on_rewrite,
    )
    arguments |= _column_rules(file, settings, arguments)
    if is_sql and table.replication_method not in (None, "full_table"):
        arguments["replication_method"] = table.replication_method
    if file.reads_a_table(table):
        return {"table": table.name, **arguments}
    return arguments


def _inherited(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """The file's arguments that a table inherits. With a ``conn_id`` or a ``url`` of its own, it inherits neither."""
    if own.keys() & _CONNECTION_KEYS:
        return {name: value for name, value in shared.items() if name not in _CONNECTION_KEYS}
    return shared


def names_one_table(file: PipelineFile, settings: TableSettings) -> bool:
    """Whether the entry reads the same SQL table in every run. A template may choose another for each.

    False for an entry that sets ``stream``, since that name identifies its source.
    """
    source = source_arguments(file, settings)
    place = [str(source.get(name) or "") for name in ("conn_id", "url", "schema", "table")]
    return "table" in source and not (settings.block.stream or any(map(is_template, place)))


def build_source(file: PipelineFile, settings: TableSettings) -> Source:
    table = settings.block
    block = source_arguments(file, settings)
    if "type" in block:
        return _installed_source(str(block.pop("type")), table, block)
    if "http" in block:
        given = [layer.get("http") or {} for layer in (file.source, table.source)]
        if not all(isinstance(layer, dict) for layer in given):
            raise ConfigError("source.http takes keys with values, such as conn_id and endpoint.")
        return _http_source(given[0], {**given[1], **block, "http": None})
    if "path" in block:
        return _make_source("file", "a file source", block)
    return _make_source("sql", "a SQL source", block)


def _installed_source(name: str, table: TableBlock, arguments: dict[str, Any]) -> Source:
    """A source that takes a ``table`` gets its entry's name, as a SQL source does."""
    if "table" in parameters_of(lookup("source", name)):
        arguments = {"table": table.name, **arguments}
    return _make_source(name, f"a source of type {name}", arguments)


def _column_rules(file: PipelineFile, settings: TableSettings, source: dict[str, Any]) -> dict[str, Any]:
    table = settings.block
    if table.types and source.get("types"):
        raise ConfigError("source.types gives every column one type, so types cannot name columns as well.")
    rules = table.values(*COLUMN_RULES, "naming", "new_columns", "allow_columns")
    rules["optional_columns"] = [*names(source.get("optional_columns")), *settings.optional_columns]
    if "hash" in table.mask.values():
        rules |= {"mask_key": file.mask_key, "mask_conn_id": file.mask_conn_id}
    return {name: value for name, value in rules.items() if value}


def _http_source(shared: dict[str, Any], own: dict[str, Any]) -> Source:
    """A parent endpoint inherits from the file's source as a table does, and takes over the table's cursor."""
    from airflow_incload.sources.http.source import CHILD_ARGUMENTS, CURSOR_ARGUMENTS  # late, to speed up SQL runs

    shared = _inherited(shared, own)
    arguments = shared | own
    if (parent := arguments.get("parent")) is not None:
        if not isinstance(parent, dict):
            raise ConfigError("source.http.parent takes keys with values, such as endpoint and records.")
        moved = {name: arguments.pop(name) for name in CURSOR_ARGUMENTS if name in arguments}
        place = {name: value for name, value in arguments.items() if name in _CONNECTION_KEYS}
        rules = [*rules_under_source("source", shared), *rules_under_source("parent", parent)]
        parent = {**parent, **hiding_only("parent", rules).keys}
        arguments["parent"] = _http_source({**shared, **place, **dict.fromkeys(CHILD_ARGUMENTS)}, moved | parent)
    return _make_source("http", "an HTTP source", arguments)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None and value is not False}


def build_target(block: TargetBlock, table: TableBlock) -> Target:
    name = _target_name(block, table)
    target = _named_target(name, block, table)
    if name not in (table.target_table, table.name):  # two sources may come to this name by chance
        target.exclusive = True
    return target


def _named_target(name: str, block: TargetBlock, table: TableBlock) -> Target:
    own = table.values("track_changes", "indexes", "show_rows", "loaded_at")
    shared = {key.removesuffix("_"): value for key, value in block.values().items()}
    arguments = _given(**shared, **own, partition_by=table.partition_by or None, cluster_by=table.cluster_by or None)
    arguments |= {"table": name, "keys": table.keys}
    if isinstance(block, InstalledTargetBlock):
        arguments |= {"type": None, **(block.model_extra or {})}
        return _make_target(block.type, f"a target of type {block.type}", arguments)
    if block.delta:
        return _make_target("delta", "a Delta target", {**arguments, "uri": block.delta, "delta": None})
    if (catalog := arguments.pop("iceberg", None)) is not None:
        if catalog is not True:
            arguments["catalog"] = catalog
        return _make_target("iceberg", "an Iceberg target", arguments)
    return _make_target("sql", "a SQL target", arguments)


def _target_name(block: TargetBlock, table: TableBlock) -> str:
    """The target table's name. It keeps the source's schema only if the target has none of its own."""
    has_own_schema = block.schema_ or block.delta
    name = table.name
    if "table" in table.source and "schema" in table.source:  # a dot is then part of the table's name
        bare = table.source["table"]
        name = bare if has_own_schema else name.replace(bare, bare.replace(".", "_"))
    elif has_own_schema:
        name = TableName.parse(name).name
    if table.target_table:
        return table.target_table
    if table.naming:
        return ".".join(map(snake_case, name.split(".")))
    return name


def _mode(table: TableBlock) -> Mode:
    method = table.load_method or modes.Upsert.name
    flags = _given(**table.values(*FLAGS))
    if table.higher_fields:
        flags["fields"] = table.higher_fields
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
        raise ConfigError("higher_fields and load_method: append_higher need each other. Set both, or neither.")
    return _make(modes.BY_NAME[method], f"load_method {method}", flags)
