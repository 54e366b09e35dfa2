"""The table or query that a SQL source reads, with its filter."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.audit import AuditSettings
from airflow_incload.core.batch import FILE
from airflow_incload.core.cursor import Cursor, Lookback
from airflow_incload.core.errors import ConfigError, NoSuchTableError, TransientError
from airflow_incload.core.modes import LOADED_AT
from airflow_incload.core.ownership import STREAM
from airflow_incload.core.partition import PARTITION
from airflow_incload.core.schema import NUMBERS, TEXT, Kind, Schema, TableName
from airflow_incload.core.source_table import SourceColumn, SourceTable
from airflow_incload.core.stored import in_utc
from airflow_incload.core.stream import Identity
from airflow_incload.engines import checksums, row_security, statements
from airflow_incload.engines.catalog import TableIds
from airflow_incload.engines.database import Database, QueryRows
from airflow_incload.engines.statements import Expr, Query, Sql
from airflow_incload.sources.column_rules.renames import check_selection, following_renames
from airflow_incload.sources.column_rules.rules import ColumnRules
from airflow_incload.sources.sql import last_run


@dataclass(frozen=True, kw_only=True)
class SqlRequest:
    """What to read. ``SqlSource`` explains each field."""

    identity: Identity
    table: str | None
    schema: str | None
    query: str | None
    where: str | None
    columns: Sequence[str]
    cursor: str | None
    initial_value: Any
    lookback: Lookback | None
    recheck: Any
    audit_settings: AuditSettings
    cursor_timezone: str | None
    primary_conn_id: str | None
    partition: str | None
    row_security: bool
    column_rules: ColumnRules


class Relation:
    def __init__(self, request: SqlRequest, db: Database) -> None:
        self.request = request
        self.db = db
        db.catalog.refuse_hidden_rows()
        self.name = db.catalog.resolve(TableName.parse(request.table, request.schema)) if request.table else None
        self.may_hide_rows = request.row_security and db.catalog.may_hide_rows(self.name)
        """Row-level security may hide some of the rows, and the author has accepted that."""
        self._ids = TableIds()
        self.available = self._describe()
        table = self._as_in_catalog().after(request.column_rules.earlier_table)
        check_selection(request.column_rules, table, request.columns, request.identity.label)
        request = replace(request, column_rules=following_renames(request.column_rules, table, request.identity.label))
        request = self._in_source_names(request)
        self.request = request
        request.column_rules.check_key(request.identity.label, self.available)
        self._excluded = request.column_rules.left_out(self.available.names)
        if self._excluded.intersection(self.available.key):  # otherwise the fence would select the excluded column
            self.available = replace(self.available, key=())
        make_table = row_security.accepting_table if request.row_security else statements.table
        self.table = make_table(self.name, self.available.names) if self.name else None
        self.uses_last_run = last_run.mentioned(db, request.query) or last_run.mentioned(db, request.where)
        self.bind(last_run.BEGINNING)
        self.by_row_version = bool(request.cursor and db.is_row_version(self.table, request.cursor))
        self.schema = self._selected_schema()
        self.source_table = self._with_read_types(table)
        if request.partition is not None and not db.sql.exists(self.rows, self.filters[-1]):
            raise ConfigError(f"{self.name} has no rows in a partition named {request.partition}.")

    @cached_property
    def why_no_audit(self) -> str | None:
        """Why the source is not audited, if it is not.

        Only a source without a primary key is checked for being a view.
        """
        off = self.request.audit_settings.off
        if off is None and self.name and not self.available.key and self.db.survey().is_view(self.name):
            return "the source is a view"
        return off

    def is_excluded(self, name: str) -> bool:
        return name in self._excluded

    def _describe(self) -> Schema:
        if self.name is None:
            return self._describe_query()
        with self.db.catalog.cached([self.name]):
            schema = self.db.catalog.describe_source(self.name)
            has_row_security = self.db.catalog.has_row_security(self.name)
            self._ids = self.db.catalog.ids(self.name)
        if schema is None:
            raise NoSuchTableError(f"The source has no table {self.name}. Check its spelling, letter case and schema.")
        if has_row_security and not self.request.row_security:  # a run by log may never query the table
            raise row_security.refusal(f"{self.name} has row-level security")
        return schema

    def _describe_query(self) -> Schema:
        schema = Schema(tuple(self.db.catalog.describe_query(self._sql(self.request.query, last_run.BEGINNING))))
        if repeated := {name for name in schema.names if schema.names.count(name) > 1}:
            raise ConfigError(f"The query has more than one column named {min(repeated)}. Give each an alias.")
        return schema

    def _as_in_catalog(self) -> SourceTable:
        ids = self._ids
        columns = tuple(
            SourceColumn(name, id=ids.columns.get(name, ""), version=ids.versions.get(name, ""))
            for name in self.available.names
        )
        database = self.db.sql.database_id() if ids.table else ""
        return SourceTable(columns, database=database, id=ids.table, storage=ids.storage)

    def _with_read_types(self, table: SourceTable) -> SourceTable:
        """Add the key and the types of the columns that are read. A masked enum counts as text, to hide its labels."""
        rules = self.request.column_rules
        masked = rules.covered(rules.mask, self.available.names)
        types = {}
        for column in self.schema.columns:
            is_masked_enum = column.name in masked and column.type.labels
            types[column.name] = TEXT if is_masked_enum else column.type
        return table.reading(types, self.schema.key)

    def check_unmigrated(self) -> None:
        """Make sure that no hidden column has taken the name of one that is read. Call it in the read's snapshot."""
        rules = self.request.column_rules
        hides_columns = rules.hidden or self._excluded or self.request.columns
        if self.table is None or not self._ids.columns or not hides_columns:
            return
        expected = [self._ids.columns[name] for name in self.schema.names]
        if self.db.catalog.pinned_ids(self.table, self.schema.names) != (self._ids.table, expected):
            raise TransientError(f"{self.name} was migrated just as its read began; nothing was loaded.")

    def _in_source_names(self, request: SqlRequest) -> SqlRequest:
        name_of = request.column_rules.source_name
        names = self.available.names
        cursor = request.cursor and name_of(request.cursor, names)
        return replace(request, cursor=cursor, columns=[name_of(name, names) for name in request.columns])

    def _sql(self, text: str | None, since: datetime) -> Sql:
        bound = last_run.bound(self.db, text or "", since, self.request.cursor_timezone)
        return Sql(row_security.ACCEPTED, bound) if self.request.row_security else bound

    def bind(self, since: datetime) -> None:
        """Set ``rows`` and ``filters``, with ``since`` as the value of ``$LastRunDate`` and ``$LastRunTime``."""
        self.rows: sa.FromClause
        if self.table is not None:
            self.rows = self.table
        else:
            self.rows = statements.subquery(self._sql(self.request.query, since), "query", self.available.names)
        self.filters: list[Expr] = []
        if self.request.where:
            self.filters.append(Sql("(", self._sql(self.request.where, since), "\n)"))
        if self.request.partition is not None:
            self.filters.append(self.rows.c[self.available.get(PARTITION, "The column").name] == self.request.partition)

    def bind_last_run(self, last: datetime | None, cursor: Cursor | None) -> datetime | None:
        """Bind ``$LastRunTime`` to the last run's time less the lookback, and return that value."""
        since = None
        if last is not None:
            lookback = None if cursor and cursor.kind in NUMBERS else self.request.lookback
            local = Cursor("$LastRunTime", Kind.TIMESTAMP, lookback, self.request.cursor_timezone)
            here = local.parse(last, "The last run")
            since = in_utc(last) - (here - local.reread_from(here))
        self.bind(since or last_run.BEGINNING)
        return since

    def _selected_schema(self) -> Schema:
        """The columns to read. If the source is another load's target, its bookkeeping columns are left out."""
        request = self.request
        bookkeeping = [STREAM, FILE, LOADED_AT]
        if request.partition is not None:
            bookkeeping.append(PARTITION)
        wanted = list(request.columns) or [name for name in self.available.names if name not in bookkeeping]
        if request.cursor and not self.by_row_version:
            wanted.append(self.available.get(request.cursor, "The cursor").name)
        columns = tuple(dict.fromkeys(self.available.get(name, "The column") for name in wanted))
        columns = tuple(column for column in columns if column.name not in self._excluded)
        has_key = set(self.available.key) <= {column.name for column in columns}
        return Schema(columns, self.available.key if has_key else (), self.available.unique)

    def select(self, names: Sequence[str], *conditions: Expr) -> Query:
        return sa.select(*(self.rows.c[name] for name in names)).where(*self.filters, *conditions)

    def exists(self, *conditions: Expr) -> bool:
        return self.db.sql.exists(self.rows, *self.filters, *conditions)

    def cells(self, names: Sequence[str]) -> list[checksums.Cell]:
        columns = [self.schema.get(name, "The column") for name in names]
        return [(self.rows.c[column.name], column.type, column.type.kind) for column in columns]

    def keys(self, names: Sequence[str], *conditions: Expr, last: bool = True) -> tuple[Schema, QueryRows]:
        """The named columns of the matching rows, ignoring the source's own filter."""
        schema = Schema(tuple(self.available.get(name, "The key") for name in names))
        query = sa.select(*(self.rows.c[name] for name in schema.names)).where(*conditions)
        return schema, QueryRows(self.db, query, schema.columns, last)
