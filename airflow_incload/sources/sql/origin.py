"""Identifies a SQL source by asking its server, so that renaming a connection, a table or a task does not hide it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote

from airflow_incload.core.errors import PermanentError
from airflow_incload.core.facts import Origin
from airflow_incload.core.schema import TableName
from airflow_incload.core.stored import Value
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.treatments import Treatments
from airflow_incload.engines.database import Database
from airflow_incload.engines.sql_text import tables_in
from airflow_incload.sources.sql.cursor_column import CursorColumn
from airflow_incload.sources.sql.lookups import missing_rows
from airflow_incload.sources.sql.relation import Relation


def origin_of(relation: Relation) -> Origin:
    db = relation.db
    request = relation.request
    if relation.name is None:
        return Origin(db.sql.database_id(), _existing_tables(db, request.query or ""))
    whole_rows = bool(relation.schema.key or not request.columns)
    return Origin(
        db.sql.database_id(), (_qualified(db, relation.name),), db.catalog.table_id(relation.name), whole_rows
    )


def _existing_tables(db: Database, query: str) -> tuple[str, ...]:
    named = tables_in(query)
    folded = {TableName(name.name.lower(), name.schema and name.schema.lower()) for name in named}
    tables = {_existing_table(db, name) for name in named | folded}
    return tuple(sorted(table for table in tables if table))


def _existing_table(db: Database, name: TableName) -> str | None:
    with suppress(PermanentError):  # the word after FROM need not be a table
        resolved = db.catalog.resolve(name)
        if db.catalog.has_table(resolved):
            return _qualified(db, resolved)
    return None


def _qualified(db: Database, name: TableName) -> str:
    return f"{name.schema or db.catalog.default_schema}.{name.name}"


def is_renamed(relation: Relation, ours: Origin, other: StreamState) -> bool:
    """Whether this source is the other stream's table or file under a new name.

    That is assumed if the old table or file is gone, and this one has its columns.
    """
    has_its_columns = set(other.schema.first_columns) <= set(relation.available.names)
    if other.origin is None or not other.origin.tables or not has_its_columns:
        return False
    if other.origin.database == ours.database:
        return not any(_existing_table(relation.db, TableName.parse(table)) for table in other.origin.tables)
    scheme, _, path = other.origin.database.partition("://")
    return scheme == "file" and other.origin.tables == ours.tables and not Path(unquote(path)).exists()


def may_have_sentinels(relation: Relation, state: StreamState) -> bool:
    """False only if the source has none of the keys of the stream's sentinel rows.

    Key columns that a rule or a transform has changed cannot be looked up, so they are not compared.
    """
    rows = {}
    for number, sentinel in enumerate(state.sentinels):
        key = {name: value for name, value in sentinel.key.items() if isinstance(value, int | str)}
        rows[str(number)] = _as_in_source(relation, state, key)
    return not rows or len(missing_rows(relation, None, rows)) < len(rows)


def has_a_sentinel(relation: Relation, cursor: CursorColumn | None, state: StreamState) -> bool:
    """Whether the source still has one of the stream's sentinel rows, with the key and the cursor that were loaded."""
    rows = {}
    for number, sentinel in enumerate(state.sentinels):
        if len(_as_in_source(relation, state, sentinel.key)) == len(state.schema.keys):
            rows[str(number)] = _as_in_source(relation, state, sentinel.key | sentinel.at_least)
    return len(missing_rows(relation, cursor, rows)) < len(rows)


def _as_in_source(relation: Relation, state: StreamState, stored: Mapping[str, Value]) -> dict[str, str]:
    """The stored values that no rule or transform has changed, as text, by the names that the source has now."""
    rules = state.rules or Treatments()
    values = {}
    for stored_name, value in stored.items():
        name = state.schema.renamed.get(stored_name, stored_name)
        name = rules.source_names.get(name, name)
        if rules.of(name).keeps_values and stored_name not in state.transform.derived:
            values[relation.request.column_rules.new_names.get(name, name)] = str(value)
    return values


def was_read_in_format_1(relation: Relation, ours: Origin, other: StreamState, same_server: bool) -> bool:
    """Whether a stream stored in format 1, which recorded names but no origin, read this source.

    :param same_server: Whether the other stream's definition matches this database.
    """
    theirs = other.stream.source
    db = relation.db
    same_database = theirs.database == relation.request.identity.database
    if not theirs.database:
        return False
    if not (same_database or same_server or other.was_loaded_by(db.run.caller)):
        return False
    table = TableName.parse(theirs.place.removeprefix(f"{theirs.database}/"))
    if theirs.is_query:
        tables = _existing_tables(db, theirs.scope)
    else:
        our_table = ours.tables[0] if ours.tables else ""
        tables = (_existing_table(db, table) or our_table,)
    return ours.overlaps(Origin(ours.database, tables))
