"""Describes a pipeline's loaded tables as dbt sources."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, cast

from airflow_incload.core.errors import ConfigError
from airflow_incload.core.run import Run, log
from airflow_incload.core.schema import Column, Schema, TableName
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.treatments import Treatments
from airflow_incload.engines.database import Database
from airflow_incload.engines.sharing import shared_connections
from airflow_incload.engines.statements import literal
from airflow_incload.engines.survey import Comments
from airflow_incload.pipeline.descriptions import Description, read_sources
from airflow_incload.pipeline.freshness import freshness_of
from airflow_incload.pipeline.plan import TablePlan
from airflow_incload.pipeline.steps import stream_config
from airflow_incload.pipeline.survey import Ledgers
from airflow_incload.sources.sql.source import SqlSource
from airflow_incload.targets.sql.target import SqlTarget

_NOT_LOADED = "%s is left out, as it has not been loaded yet."
_PERIODS = {"day": 86_400, "hour": 3_600, "minute": 60}


@dataclass(frozen=True)
class _LoadedTable:
    name: TableName
    schema: Schema
    key: Sequence[str]
    quoted_key: Sequence[str]
    """The key's columns as they are written in SQL. Empty if their quoting is not known."""
    current_at: str | None
    """A query for when the table was last current.

    None for a warehouse, which neither records that time nor reports its own type names.
    """
    description: Description | None = None


def sources(run: Run, name: str, plans: Sequence[TablePlan], warn: timedelta, error: timedelta) -> dict[str, Any]:
    """The contents of ``sources.yml``: one dbt source, named after the pipeline.

    With several schemas there is one source for each, named after the pipeline and the schema.
    """
    by_table = defaultdict[str, list[TablePlan]](list)
    for plan in plans:
        if not isinstance(plan.target, SqlTarget):
            raise ConfigError("dbt-sources describes tables in a SQL database, and this pipeline's target is a lake.")
        by_table[plan.target.identity().place].append(plan)
    if not plans:
        raise ConfigError(f"The pipeline {name} has no table to describe.")
    tables = _loaded_tables(run, list(by_table.values()))
    if not tables:
        raise ConfigError(f"No table of {name} has been loaded yet. Run the pipeline first.")
    read_sources(run, [table.description for table in tables if table.description])
    by_schema = defaultdict[str, list[dict[str, Any]]](list)
    taken = {table.name.name for table in tables}
    for table in tables:
        by_schema[table.name.schema or ""].append(_table(table, taken))
    config = {"freshness": {"warn_after": _period(warn), "error_after": _period(error)}}
    listed = []
    for schema, entries in by_schema.items():
        source: dict[str, Any] = {
            "name": _dbt_name(name if len(by_schema) == 1 else f"{name}_{schema}"),
            "schema": _as_text(schema),
            "quoting": {"schema": True, "identifier": True},
        }
        if tables[0].current_at:
            source["config"] = config
        source["tables"] = entries
        listed.append(source)
    return {"version": 2, "sources": listed}


def _loaded_tables(run: Run, by_table: Sequence[Sequence[TablePlan]]) -> list[_LoadedTable]:
    first = cast("SqlTarget", by_table[0][0].target)
    if first.in_warehouse(run):
        with shared_connections(run):
            ledgers = Ledgers(run)
            return [table for plans in by_table for table in _loaded_in_warehouse(run, ledgers, plans[0])]
    with first.connect(run, writable=False) as db:
        return [table for plans in by_table for table in _loaded(db, plans)]


def _loaded_in_warehouse(run: Run, ledgers: Ledgers, plan: TablePlan) -> list[_LoadedTable]:
    warehouse = cast("SqlTarget", plan.target).in_warehouse(run)
    assert warehouse
    stream = stream_config(plan).stream.name
    state = next((state for state in ledgers.states(plan.target) if state.stream.name == stream), None)
    stored = warehouse.as_stored(run)
    if stored is None or state is None:
        log.warning(_NOT_LOADED, plan.name)
        return []
    name, schema = stored
    key = [schema.get(column, "The key").name for column in _key(schema, state)]
    needs_no_quotes = all(map(str.isidentifier, key))
    return [_LoadedTable(name, schema, key, key if needs_no_quotes else (), None, _description(plan, state))]


def _description(plan: TablePlan, state: StreamState) -> Description | None:
    if not (isinstance(plan.source, SqlSource) and plan.source.table):
        return None
    return Description(plan.source, cast("SqlTarget", plan.target), state.rules or Treatments(), wants_comments=True)


def _loaded(db: Database, plans: Sequence[TablePlan]) -> list[_LoadedTable]:
    """The table that these entries load, and its child tables."""
    plan = plans[0]
    target = cast("SqlTarget", plan.target)
    session = target.session(db)
    schema = db.catalog.describe(session.name)
    state = session.ledger.states().get(stream_config(plan).stream.name)
    if schema is None or state is None:
        log.warning(_NOT_LOADED, plan.name)
        return []
    current_at = _current_at(db, target, [stream_config(plan).stream.name for plan in plans])

    def loaded(name: str, columns: Schema, key: Sequence[str]) -> _LoadedTable:
        full_name = TableName(name, session.name.schema or db.catalog.default_schema)
        return _LoadedTable(full_name, columns, key, list(map(db.dialect.quote, key)), current_at)

    tables = [replace(loaded(session.name.name, schema, _key(schema, state)), description=_description(plan, state))]
    for child in state.schema.children:
        name = child.table_name(session.name.name)
        if columns := db.catalog.describe(TableName(name, session.name.schema)):
            tables.append(loaded(name, columns, columns.key))
    return tables


def _key(schema: Schema, state: StreamState) -> Sequence[str]:
    """The columns that no two rows share. A history or an append may have many rows for the stream's keys."""
    return schema.key or (state.schema.keys if state.mode.updates_in_place else ())


def _current_at(db: Database, target: SqlTarget, streams: Sequence[str]) -> str:
    """A query for the time at which the table was last current.

    The query finds the table by name, so it survives a change of filter. With several streams, it takes the oldest.
    """
    table = db.survey().quoted(db.catalog.resolve(freshness_of(db, target).name))
    if len(streams) == 1:
        return f"select max(current_at) from {table} where target_table = {literal(target.table_name)}"
    return f"select min(current_at) from {table} where stream in ({', '.join(map(literal, streams))})"


def _table(table: _LoadedTable, taken: set[str]) -> dict[str, Any]:
    """The table's entry in ``sources.yml``. ``taken`` has the database and dbt names that are already in use."""
    comments: Comments = table.description.comments_for(table.schema) if table.description else {}
    entry: dict[str, Any] = {"name": _dbt_name(table.name.name)}
    while entry["name"] != table.name.name and entry["name"] in taken:
        entry["name"] += "_"
    if entry["name"] != table.name.name:
        entry["identifier"] = _as_text(table.name.name)
    taken.add(entry["name"])
    if None in comments:
        entry["description"] = _as_text(comments[None])
    if table.current_at:
        entry["config"] = {"loaded_at_query": _as_text(table.current_at)}
    if len(table.quoted_key) > 1:
        parts = ", '|', ".join(table.quoted_key)
        entry["data_tests"] = [{"unique": {"arguments": {"column_name": f"concat({parts})"}}}]
    entry["columns"] = [_column(column, comments.get(column.name), table) for column in table.schema.columns]
    return entry


def _column(column: Column, comment: str | None, table: _LoadedTable) -> dict[str, Any]:
    key = table.key
    entry: dict[str, Any] = {"name": _as_text(column.name)}
    if table.current_at:
        entry["data_type"] = _as_text(str(column.type))
    if comment:
        entry["description"] = _as_text(comment)
    if column.name in key:
        entry["quote"] = True
        entry["data_tests"] = ["unique", "not_null"] if len(key) == 1 else ["not_null"]
    return entry


def _dbt_name(name: str) -> str:
    """A name that dbt accepts. dbt builds the names of tests from it, and refuses a space there."""
    return re.sub(r"\W", "_", name)


def _as_text(text: str) -> str:
    """Escape Jinja's delimiters, since dbt renders these values."""
    return re.sub(r"\{(?=[{%#])", "{{ '{' }}", text)


def _period(age: timedelta) -> dict[str, Any]:
    seconds = max(1, math.ceil(age.total_seconds() / 60)) * 60
    period = next(period for period, length in _PERIODS.items() if seconds % length == 0)
    return {"count": seconds // _PERIODS[period], "period": period}
