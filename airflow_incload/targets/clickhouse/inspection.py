"""Reads the tables of a database, and their ledgers, in one query."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_incload.core.stream import digest
from airflow_incload.targets.clickhouse import types
from airflow_incload.targets.clickhouse.client import ClickHouseClient, MissingTableError
from airflow_incload.targets.clickhouse.sql import QUOTED, SQL
from airflow_incload.targets.warehouse.requests import StoredTable
from airflow_incload.targets.warehouse.warehouse import LEDGER

NEXT_PREFIX = "_incload_next_"
_EXTRAS = r"\(.*\b(INDEX|PROJECTION|CONSTRAINT|DEFAULT|MATERIALIZED|ALIAS|EPHEMERAL|CODEC|TTL)\b.*\) ENGINE = "
"""Matches a CREATE TABLE, without its quoted names and texts, that has any of these among its columns."""
_WRITE_MARK = "max(greatest(max_block_number, data_version))"
PARTITIONS = "uniqExactIf(partition_id, rows > 0)"
"""Counts a table's partitions in ``system.parts``. The count falls after a TRUNCATE or a DROP PARTITION."""
DEFINITION_HASH = "cityHash64(create_table_query)"
UUID = "if(empty(uuid), extract(data_paths[1], '[0-9a-f-]{36}'), toString(uuid))"
"""A table's UUID in ``system.tables``. The embedded engine's default database shows it only in the table's path."""
NO_TABLE = "none"
"""Stands for the UUID of a table that does not exist."""


def next_prefix(table: str) -> str:
    """How the name of each of the table's next versions starts."""
    return f"{NEXT_PREFIX}{digest(table)}_"


def write_mark(database: str, table: str) -> str:
    """An expression that grows with each INSERT into the table and each mutation of it, but not with a merge."""
    return of_parts(_WRITE_MARK, database, table)


def of_parts(aggregate: str, database: str, table: str) -> str:
    is_table = f"database = {SQL.text(database)} AND table = {SQL.text(table)} AND active"
    return f"(SELECT {aggregate} FROM system.parts WHERE {is_table})"


class CommitRow(NamedTuple):
    """A commit's row in the ledger. It is written before the tables are swapped, so the commit may have failed."""

    id: str
    revision: int
    old_uuid: str
    new_uuid: str
    """Empty for a commit that changes only the ledger."""
    contents: str


@dataclass
class Details:
    uuid: str = NO_TABLE
    engine: str = ""
    definition: str = ""
    """The clauses from ENGINE on."""
    comment: str = ""
    has_extras: bool = False
    """Whether the table has more than plain columns, such as a skip index or a default."""
    definition_hash: int = 0
    key_columns: set[str] = field(default_factory=set)
    """The columns that the table is sorted or partitioned by, which ALTER TABLE cannot change."""
    declarations: dict[str, tuple[str, str]] = field(default_factory=dict)
    """By column, its type and its comment."""
    with_defaults: set[str] = field(default_factory=set)
    write_mark: int = 0
    partitions: int = 0
    views: Sequence[str] = ()
    size: int | None = None
    attempts: list[CommitRow] = field(default_factory=list)
    """The ledger's commit rows for the last two revisions."""
    next_versions: list[str] = field(default_factory=list)
    """The tables that other loads are filling, or that killed ones have left."""


@dataclass(frozen=True)
class InspectedDatabase:
    tables: list[StoredTable]
    has_ledger: bool
    has_every_year: bool
    """False on older servers, which hold only the years 1900 to 2299 and silently change any other date."""


def inspect(client: ClickHouseClient, database: str, names: Sequence[str] | None) -> InspectedDatabase:
    """The result also has each of ``names`` that has neither a table nor a ledger."""
    queries = _catalog_queries(database, names)
    try:
        rows = client.rows(" UNION ALL ".join([*queries, _ledger_query(database, names)]))
        has_ledger = True
    except MissingTableError:
        rows = client.rows(" UNION ALL ".join(queries))
        has_ledger = False
    found = defaultdict[str, list[Any]](list)
    for kind, table, values in rows:
        found[kind].append((table, json.loads(values)))
    [(_, (first_day, database_engine, _))] = found["server"]
    tables = _details(found, names or ())
    return InspectedDatabase(
        [_stored_table(database, database_engine, name, details) for name, details in tables.items()],
        has_ledger,
        has_every_year=first_day == "0001-01-01",
    )


def _row(kind: str, table: str, *values: str) -> str:
    return f"SELECT '{kind}', {table}, toJSONString(({', '.join(values)}, 0))"


def _catalog_queries(database: str, names: Sequence[str] | None) -> list[str]:
    name = SQL.text(database)

    def among(column: str) -> str:
        is_asked = "true" if names is None else f"{column} IN {SQL.texts(names)}"
        return f"database = {name} AND {is_asked}"

    first_day = "toString(toDate32OrZero('0001-01-01'))"
    engine = f"(SELECT any(engine) FROM system.databases WHERE name = {name})"
    unquoted = f"replaceRegexpAll(create_table_query, {SQL.text(QUOTED)}, '')"
    has_extras = f"match({unquoted}, {SQL.text(_EXTRAS)})"
    table = (UUID, "engine", "engine_full", "comment", has_extras, DEFINITION_HASH, "dependencies_table", "total_bytes")
    is_key = "is_in_sorting_key OR is_in_partition_key"
    is_stored = "default_kind NOT IN ('MATERIALIZED', 'ALIAS', 'EPHEMERAL')"
    column = _row("column", "table", "position", "name", "type", "comment", is_key, "default_kind = 'DEFAULT'")
    parts = _row("parts", "table", _WRITE_MARK, PARTITIONS)
    return [
        _row("server", "''", first_day, engine),
        f"{_row('table', 'name', *table)} FROM system.tables WHERE {among('name')}",
        f"{_row('next', 'name', '0')} FROM system.tables WHERE database = {name} AND startsWith(name, '{NEXT_PREFIX}')",
        f"{column} FROM system.columns WHERE {among('table')} AND {is_stored}",
        f"{parts} FROM system.parts WHERE {among('table')} AND active GROUP BY table",
    ]


def _ledger_query(database: str, names: Sequence[str] | None) -> str:
    is_asked = "true" if names is None else f"target_table IN {SQL.texts(names)}"
    ledger = f"{SQL.quote(database)}.{LEDGER}"
    is_state = f"kind = 'state' AND {is_asked}"
    last_two = (
        "SELECT target_table, arrayJoin([max(revision), max(revision) - 1]) "
        f"FROM {ledger} WHERE {is_state} GROUP BY target_table"
    )
    attempts = _row("attempt", "target_table", *CommitRow._fields)
    return f"{attempts} FROM {ledger} FINAL WHERE {is_state} AND (target_table, revision) IN ({last_two})"


def _details(found: dict[str, list[Any]], names: Sequence[str]) -> dict[str, Details]:
    tables = defaultdict[str, Details](Details, {name: Details() for name in names})
    for name, (uuid, engine, definition, comment, has_extras, hash_, views, size, _) in found["table"]:
        tables[name] = Details(uuid, engine, definition, comment, bool(has_extras), hash_, views=views, size=size)
    for name, (_, column, type_, comment, is_key, has_default, _) in sorted(found["column"]):
        tables[name].declarations[column] = (type_, comment)
        if is_key:
            tables[name].key_columns.add(column)
        if has_default:
            tables[name].with_defaults.add(column)
    for name, (mark, partitions, _) in found["parts"]:
        tables[name].write_mark = mark
        tables[name].partitions = partitions
    for name, (*attempt, _) in found["attempt"]:
        tables[name].attempts.append(CommitRow(*attempt))
    for name, details in tables.items():
        details.next_versions = [each for each, _ in found["next"] if each.startswith(next_prefix(name))]
    return tables


def _stored_table(database: str, database_engine: str, name: str, details: Details) -> StoredTable:
    columns = []
    unknown = []
    short_ranges = {}
    for column_name, (declared, comment) in details.declarations.items():
        if column := types.parse_column(column_name, declared, comment):
            columns.append(column)
        else:
            unknown.append(column_name)
        if limits := types.short_range(declared):
            short_ranges[column_name] = limits
    required = {column.name for column in columns if not (column.nullable or column.type.element)}
    last = last_commit(details)
    last_attempted = max((attempt.revision for attempt in details.attempts), default=0)
    return StoredTable(
        name,
        columns,
        revision=last.revision if last else last_attempted,
        ledger=last.contents if last else None,
        refusal=_refusal(database, database_engine, name, details, unknown[0] if unknown else None),
        moments=short_ranges,
        defaulted=required & details.with_defaults,
        size=details.size,
        details=details,
    )


def last_commit(details: Details) -> CommitRow | None:
    """The latest commit that succeeded. A commit has failed if the table that it was to replace is still in place."""

    def rank(attempt: CommitRow) -> tuple[int, bool, bool, str]:
        return attempt.revision, attempt.new_uuid == details.uuid, not attempt.new_uuid, attempt.id

    def has_failed(attempt: CommitRow) -> bool:
        return bool(attempt.new_uuid) and attempt.old_uuid == details.uuid

    made = [attempt for attempt in details.attempts if not has_failed(attempt)]
    return max(made, key=rank, default=None)


def _refusal(database: str, database_engine: str, name: str, details: Details, unknown: str | None) -> str | None:
    if database_engine not in ("", "Atomic", "Overlay"):
        return (
            f"The database {database} has the engine {database_engine}. A load swaps tables on one server, so it needs "
            "an Atomic database."
        )
    if details.engine not in ("", "MergeTree"):
        return (
            f"{name} has the engine {details.engine}. A load swaps tables on one server, and needs every row to stay "
            "as it is written. Load into a plain MergeTree table."
        )
    if details.views:
        return (
            f"The materialized view {details.views[0]} reads the inserts into {name}, and would see none of a load's "
            "rows. Make it a refreshable view, with REFRESH EVERY."
        )
    if unknown:
        return (
            f"{name}.{unknown} is {details.declarations[unknown][0]}, which a load could not write back unchanged. "
            "Give it another type, or make it a MATERIALIZED column."
        )
    return None
