"""Gives a table's effective settings, from the file's layers, the source's catalog and the ledger.

An inherited key applies only where it suits the table. What the table's own entry says is never changed.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from airflow_incload.core.arguments import names
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.load_options import Fallback
from airflow_incload.core.modes import DELETED_AT, LOADED_AT, History, Mode, Replace, Upsert
from airflow_incload.core.registry import is_template
from airflow_incload.core.schema import Schema, TableName
from airflow_incload.pipeline import holds
from airflow_incload.pipeline.build import FLAGS, build_options, mode_class, mode_takes, source_arguments
from airflow_incload.pipeline.facts import TableFacts, source_column
from airflow_incload.pipeline.layers import (
    ENTRY,
    Layer,
    TableSettings,
    column_rules,
    hiding_only,
    layers_of,
    matches,
    merged,
    rules_under_source,
)
from airflow_incload.pipeline.model import NOT_SQL, PipelineFile, TableBlock

CURSOR_KEYS = ("replication_key", "replication_value", "lookback", "cursor_timezone")
_KEYED_OPTIONS = ("deletes", "ignore_case", "keep_duplicates")
_CHOICES = ("load_method", "partition", "level", "replication_key", *_KEYED_OPTIONS)
"""An entry that sets one of these has chosen how its table is loaded."""


def effective_settings(file: PipelineFile, entry: TableBlock, facts: TableFacts) -> TableSettings:
    settings = merged(entry, _layers(file, entry, facts))
    optional = (file.source | settings.block.source).get("optional_columns")
    settings = replace(settings, may_be_missing=names(optional))
    if not any(map(file.reads_a_table, file.tables)):  # only a catalog can show that a rule suits some other table
        settings = replace(settings, optional_columns=())
    if settings.block.replication_method == "log_based":
        settings = _for_the_log(settings, file.reads_a_table(entry))
    settings = _with_keys_that_suit(settings, facts)
    settings = _with_a_way_to_load(settings, facts)
    settings = _with_default_deletes(file, settings)
    settings = _with_retention_that_suits(settings, facts)
    settings = _with_options_that_suit(settings)
    return holds.with_hold(file, entry, settings, facts)


def _layers(file: PipelineFile, entry: TableBlock, facts: TableFacts) -> list[Layer]:
    """The layers that apply to the table, the weakest first."""
    layers = rules_under_source("source", file.source)
    if file.load_method:
        layers.append(Layer("the top level", {"load_method": file.load_method}))
    layers += layers_of("defaults", file.defaults)
    for parent in facts.parents():
        left_out = Layer("", {"exclude_columns": _left_out_of(parent, entry, facts)})
        layers.append(hiding_only(f"its parent {parent.name}", [*_layers_naming(file, parent), left_out]))
    patterns = facts.patterns or [pattern for pattern in file.patterns if _may_match(pattern, entry)]
    for pattern in patterns:
        name = f"the pattern {pattern.name}"
        given = layers_of(name, pattern)
        if file.reads_a_table(entry):
            layers += given
        else:
            layers.append(hiding_only(name, given))
    layers += layers_of(ENTRY, entry)
    if metadata := file.metadata.get(entry.name):
        if entry.keys and entry.keys != metadata.keys:
            raise ConfigError("its key differs from the one under metadata. Keep one of them.")
        layers.append(Layer(ENTRY, {"keys": metadata.keys}))
    return layers


def _layers_naming(file: PipelineFile, table: TableName) -> list[Layer]:
    """The layers of the patterns and entries that name a table."""
    entries = [entry for entry in file.tables if not entry.is_pattern]
    layers = []
    for entry in (*file.patterns, *entries):
        if matches(entry.source_table, table):
            layers += layers_of(entry.name, entry)
    return layers


def _left_out_of(parent: TableName, child: TableBlock, facts: TableFacts) -> list[str]:
    """The columns that the parent holds or does not select, unless the child's entry names them."""
    named = {name.lower() for name in (*child.allow_columns, *(child.columns or ()), *child.mask)}
    left_out: list[str] = []
    for original in facts.originals():
        if matches(original.table, parent):
            left_out += [*original.held, *original.unselected]
    return [name for name in left_out if name.lower() not in named]


def _may_match(pattern: TableBlock, entry: TableBlock) -> bool:
    """Whether the pattern matches the entry's name, or a table that its query may read."""
    if entry.is_pattern:
        return False
    query = entry.query or ""
    if is_template(query) or query.endswith(".sql"):
        return True
    words = re.findall(r"[\w$]+", query)
    quoted = re.findall(r'"([^"]+)"', query.replace("`", '"'))
    tables = [TableName.parse(entry.name), *map(TableName, words + quoted)]
    return any(matches(TableName.parse(pattern.name), table) for table in tables)


def _for_the_log(settings: TableSettings, is_table: bool) -> TableSettings:
    """An inherited LOG_BASED applies to the tables that it suits, and that have no cursor of their own."""
    block = settings.block
    is_own = settings.is_own("replication_method")
    options = build_options(_with_options_that_suit(settings))
    try:
        options.following_a_log()
        if not is_table or _mentions_last_run(block.where):
            raise ConfigError("LOG_BASED follows one table of a database, and takes no query or $LastRun.")
    except ConfigError:
        if is_own:
            raise
        return settings.without("replication_method")
    if settings.is_own("replication_key") and not is_own:
        return settings.without("replication_method")
    return settings.without(*CURSOR_KEYS)


def _with_keys_that_suit(settings: TableSettings, facts: TableFacts) -> TableSettings:
    """Keep an inherited ``primary_key`` only for a table that has those columns, and no key of its own."""
    keys = settings.block.keys
    if not keys or settings.is_own("keys") or (schema := facts.schema()) is None:
        return settings
    has_columns = all(source_column(settings.block, schema, name) for name in keys)
    return settings if has_columns and not schema.key else settings.without("keys")


def _with_a_way_to_load(settings: TableSettings, facts: TableFacts) -> TableSettings:
    """Choose a fallback where the inherited settings cannot load the table.

    A table that lacks the inherited cursor is read in full. One that the inherited mode cannot load is replaced on each
    run.
    """
    cursor = settings.block.replication_key
    mode = mode_class(settings.block)
    inherits_cursor = cursor not in (None, "xmin") and not settings.is_own("replication_key")
    may_lack_key = mode.needs_keys and not (settings.block.keys or settings.is_own(*_CHOICES))
    if not (inherits_cursor or may_lack_key) or (schema := facts.schema()) is None:
        return settings

    excluded = column_rules(settings.block).left_out(schema.names)
    has_key = bool(schema.key) and excluded.isdisjoint(schema.key)
    if may_lack_key and not (has_key or facts.target_has_key(schema)):
        keys = facts.unique_key(schema)
        if not (keys and excluded.isdisjoint(keys)):
            return _fall_back_to_replace(settings, mode, "it has no primary key")
        settings = settings.given("the source's catalog", keys=keys)
        settings = settings.noting(
            f"it has no primary key, so its rows are matched by {', '.join(keys)}, which is unique"
        )
    if not (cursor and inherits_cursor):
        return settings
    if name := source_column(settings.block, schema, cursor):
        return settings.changed(replication_key=name)
    if mode.appends and mode.mirrors_rows and not settings.is_own(*_CHOICES):  # every run would add every row again
        return _fall_back_to_replace(settings, mode, f"it has no column {cursor}")
    settings = _without_cursor(settings).noting(f"it has no column {cursor}, so it is read in full")
    return replace(settings, missing_cursor=cursor)


def _without_cursor(settings: TableSettings) -> TableSettings:
    if settings.block.replication_method == "incremental":
        settings = settings.without("replication_method")
    return settings.without(*CURSOR_KEYS)


def _fall_back_to_replace(settings: TableSettings, mode: type[Mode], reason: str) -> TableSettings:
    overrules = None
    if settings.block.deletes in ("soft", "keep"):
        overrules = f"deletes: {settings.block.deletes}"
    elif mode is not Upsert:
        overrules = f"load_method: {mode.name}"
    settings = _without_cursor(settings).without(*_KEYED_OPTIONS)
    settings = settings.given(f"the default, since {reason}", load_method=Replace.name)
    settings = settings.noting(f"{reason}, so it is read in full and replaced, with any duplicates")
    return replace(settings, fallback=Fallback(reason, overrules))


def _with_default_deletes(file: PipelineFile, settings: TableSettings) -> TableSettings:
    """Default to hard deletes for a table that is read in full, unless the author chose a mode or ``deletes``."""
    block = settings.block
    has_chosen = block.load_method or block.partition or block.level or block.deletes or block.ignore_case
    if has_chosen or not _is_read_in_full(file, settings):
        return settings
    reason = "it is read in full"
    settings = settings.given(f"the default, since {reason}", deletes="hard")
    if block.allow_empty and block.max_delete_share is None:
        settings = settings.given("allow_empty", max_delete_share=1)
    return replace(settings, fallback=Fallback(reason, missing_cursor=settings.missing_cursor))


def _is_read_in_full(file: PipelineFile, settings: TableSettings) -> bool:
    """Whether each run reads all of one table or query. A template may choose other rows for each run."""
    source = source_arguments(file, settings)
    if source.keys() & {*NOT_SQL, "partition"}:
        return False
    method = str(source.get("replication_method")).lower().replace("-", "_")
    if method == "log_based" or (source.get("cursor") and method != "full_table"):
        return False
    relation = [str(source.get(name) or "") for name in ("table", "schema", "query")]
    is_templated = any(is_template(text) or text.endswith(".sql") for text in relation)
    return not (is_templated or _mentions_last_run(source.get("where"), source.get("query")))


def _mentions_last_run(*texts: str | None) -> bool:
    return any("$lastrun" in text.lower() for text in texts if text)


def _with_retention_that_suits(settings: TableSettings, facts: TableFacts) -> TableSettings:
    retention = settings.block.retention
    if not (retention and retention.column) or settings.is_own("retention") or (schema := facts.schema()) is None:
        return settings
    if will_have_column(settings.block, schema, facts, retention.column):
        if retention.column == LOADED_AT and mode_class(settings.block) is Replace:
            return settings.noting(f"each run writes its rows anew, so none expires by {LOADED_AT}")
        return settings
    settings = settings.noting(f"it has no column {retention.column}, so its rows do not expire")
    if not (retention.keep_log or retention.keep_partitions):
        return settings.without("retention")
    return settings.changed(retention=retention.model_copy(update={"column": None, "keep": None}))


def will_have_column(block: TableBlock, schema: Schema, facts: TableFacts, name: str) -> bool:
    """Whether the target will have this column after the load: from the source, added by the load, or already there."""
    if is_template(name) or source_column(block, schema, name):
        return True
    return name.lower() in map(str.lower, _added_columns(block)) or bool(facts.target_schema().find(name))


def _added_columns(block: TableBlock) -> Sequence[str]:
    added = []
    if block.loaded_at:
        added.append(LOADED_AT)
    if mode_class(block) is History:
        mode = block.load_method if isinstance(block.load_method, History) else History()
        added += [mode.valid_from, mode.valid_to]
    elif mode_class(block) is Upsert and block.deletes == "soft":
        added.append(DELETED_AT)
    return added


def _with_options_that_suit(settings: TableSettings) -> TableSettings:
    """Drop the inherited options that the table's mode does not take.

    An entry that sets no mode may have ``allow_empty``, since its upsert may still be switched to a replace.
    """
    unsuited = [key for key in (*FLAGS, "deletes") if not mode_takes(settings.block, key)]
    dropped = [key for key in unsuited if not settings.is_own(key)]
    if "allow_empty" in unsuited and not settings.is_own("load_method"):
        dropped.append("allow_empty")
    return settings.without(*dropped)
