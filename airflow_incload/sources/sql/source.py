"""A SQL source, as a DAG author declares it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Unpack

from airflow_incload.core.arguments import names
from airflow_incload.core.audit import NO_RECHECK, AuditSettings
from airflow_incload.core.changelog import LogSettings, parse_method
from airflow_incload.core.cursor import Lookback
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.ports import Reader
from airflow_incload.core.recheck import parse_horizon
from airflow_incload.core.registry import Declaration, arguments_of, declare
from airflow_incload.core.run import Run
from airflow_incload.core.schema import TableName
from airflow_incload.core.services import Services
from airflow_incload.core.stream import Dataset, Identity
from airflow_incload.engines.address import SqlConnector
from airflow_incload.sources.change_log import ChangeLogSource
from airflow_incload.sources.column_rules.rules import ColumnRules
from airflow_incload.sources.column_rules.source import RuleArguments, RuledSource, takes_column_rules

if TYPE_CHECKING:
    from sqlalchemy import URL

    from airflow_incload.engines.changelog import ChangeLog


def _may_use_last_run(sql: str | None) -> bool:
    return "$lastrun" in str(sql).lower()


class SqlSource(SqlConnector, RuledSource, ChangeLogSource):
    """A table, a view or a query in a SQL database. Reading by a cursor needs only SELECT.

    :param conn_id: An Airflow connection. Give this or ``url``.
    :param url: A SQLAlchemy URL, or ``duckdb:///file``.
    :param ssh_conn_id: The SSH connection of a bastion, through which the database is reached.
    :param table: A table or view, such as ``orders`` or ``sales.orders``. Give this or ``query``.
    :param schema: The table's schema. When it is set, a dot in ``table`` is part of the name.
    :param query: A SELECT statement, or the name of a ``.sql`` template.
    :param where: A condition on the rows, in the source's SQL.
    :param columns: The columns to read. The cursor is always read.
    :param cursor: The column that grows with each change: a timestamp, date, integer, decimal or text column, or
        ``xmin`` on PostgreSQL. Without one, every run reads every row.
    :param initial_value: The cursor value at which the first run starts, inclusive.
    :param lookback: How far before the watermark each run starts: a duration such as ``"10m"``, or a number for a
        numeric cursor. The default is one minute for times, and otherwise nothing.
    :param recheck: How long to go on looking for late rows below the watermark. True is a day, and False turns it off.
    :param audit: How often runs compare each row with the target and correct it, such as ``"7 days"``. The default is a
        day, or a week in a warehouse, and False turns it off. Setting it also lets the audit overwrite rows of a table
        that was taken over.
    :param audit_share: The share of the time since the last run that a run may spend on the audit.
    :param cursor_timezone: The zone of a cursor that stores local time. Clock changes are allowed for.
    :param primary_conn_id: The primary, when ``conn_id`` is a PostgreSQL replica.
    :param partition: Read one partition of a table that ``PartitionLoadOperator`` fills.
    :param replication_method: ``"INCREMENTAL"`` follows the cursor, ``"FULL_TABLE"`` reads every row, and
        ``"LOG_BASED"`` follows the change log, deletes included. The default is the first if there is a cursor.
    :param slot: The name that PostgreSQL's replication slot is made from. By default that is the pipeline's, a
        ``ReplicateOperator``'s DAG and task, or the stream's. Each target gets its own slot under that name.
    :param publication: A PostgreSQL publication that an administrator has made. By default the load makes its own.
    :param allow_unlimited_wal: Make a slot although ``max_slot_wal_keep_size`` sets no limit. PostgreSQL 12 has no such
        setting, and needs this.
    :param row_security: Read only the rows that PostgreSQL's row-level security shows to the role. By default a read
        that a policy would filter is refused. A load that removes rows takes a hidden row for a deleted one.
    :param portable: Use SQLAlchemy alone, even for a database that has a faster engine.
    """

    template_fields = (
        *("conn_id", "url", "ssh_conn_id", "table", "schema", "query", "where", "columns"),
        *("cursor", "initial_value", "lookback", "recheck", "cursor_timezone", "primary_conn_id", "partition"),
    )

    @takes_column_rules
    def __init__(
        self,
        *,
        conn_id: str | None = None,
        url: str | URL | None = None,
        ssh_conn_id: str | None = None,
        table: str | None = None,
        schema: str | None = None,
        query: str | None = None,
        where: str | None = None,
        columns: Sequence[str] | None = None,
        cursor: str | None = None,
        initial_value: Any = None,
        lookback: Lookback | None = None,
        recheck: timedelta | str | bool = True,
        audit: timedelta | str | bool | None = None,
        audit_share: float = 0.01,
        cursor_timezone: str | None = None,
        primary_conn_id: str | None = None,
        partition: str | None = None,
        replication_method: str | None = None,
        slot: str | None = None,
        publication: str | None = None,
        allow_unlimited_wal: bool = False,
        row_security: bool = False,
        portable: bool = False,
        **rules: Unpack[RuleArguments],
    ) -> None:
        super().__init__(conn_id, url, portable, ssh_conn_id)
        if (table is None) == (query is None):
            raise ConfigError("SqlSource needs either table or query.")
        if initial_value is not None and cursor is None:
            raise ConfigError("initial_value is a value of the cursor, but no cursor is set.")
        self.replication_method = None if replication_method is None else parse_method(replication_method)
        if self.replication_method in ("LOG_BASED", "FULL_TABLE"):
            cursor = None
            initial_value = None
            lookback = None
            cursor_timezone = None
        if self.is_log_based and (query or partition or primary_conn_id or _may_use_last_run(where)):
            raise ConfigError("LOG_BASED follows a table, and takes no query, partition, primary_conn_id or $LastRun.")
        has_cursor = cursor or _may_use_last_run(where) or _may_use_last_run(query)
        if self.replication_method == "INCREMENTAL" and not has_cursor:
            raise ConfigError("INCREMENTAL needs a replication_key, which is cursor in Python.")
        if not isinstance(allow_unlimited_wal, bool):
            raise ConfigError(f"allow_unlimited_wal is {allow_unlimited_wal!r}. Give true or false.")
        if not isinstance(row_security, bool):
            raise ConfigError(f"row_security is {row_security!r}. Give true or false.")
        self.row_security = row_security
        self.slot = slot
        self.publication = publication
        self.allow_unlimited_wal = allow_unlimited_wal
        self.table = table
        self.schema = schema
        self.query = query
        self.where = where
        self.columns = names(columns)
        self.cursor = cursor
        self.initial_value = initial_value
        self.lookback = lookback
        self.recheck = recheck
        self.audit = audit
        self.audit_share = audit_share
        AuditSettings.parse(audit, audit_share)
        self.cursor_timezone = cursor_timezone
        self.primary_conn_id = primary_conn_id
        self.partition = partition
        self._set_rules(rules)

    @property
    def is_log_based(self) -> bool:
        return self.replication_method == "LOG_BASED"

    @property
    def audit_settings(self) -> AuditSettings:
        settings = AuditSettings.parse(self.audit, self.audit_share)
        return settings if settings.off else replace(settings, off=self._why_no_audit(settings))

    def _why_no_audit(self, settings: AuditSettings) -> str | None:
        if self.query:
            return "the source is a query"
        if _may_use_last_run(self.where):
            return "the source's filter depends on the last run"
        if parse_horizon(self.recheck) is None and not settings.is_asked_for:
            return NO_RECHECK
        return None

    def column_rules(self) -> ColumnRules:
        """With ``columns``, the author has named every column that is read, so none is held."""
        rules = super().column_rules()
        return replace(rules, allow_columns=[*rules.allow_columns, "*"]) if self.columns else rules

    def log_settings(self, default_slot: str) -> LogSettings:
        return LogSettings(str(self.slot or default_slot), self.publication, self.allow_unlimited_wal)

    def has_change_log(self, run: Run) -> bool:
        with self.connect(run, writable=False) as db:
            return db.change_log is not None

    @contextmanager
    def change_log(self, run: Run, settings: LogSettings) -> Iterator[ChangeLog]:
        from airflow_incload.engines.changelog import ChangeLog

        with self.connect(run, writable=False) as db:
            yield ChangeLog.of(db, settings)

    def identity(self) -> Identity:
        table = str(TableName.parse(self.table, self.schema)) if self.table else "query"
        scope = "\n".join(text.strip() for text in (self.query, self.where, self.partition) if text)
        return replace(self._identity(table), scope=scope, is_query=self.query is not None)

    def dataset(self, services: Services) -> Dataset | None:
        return self._dataset(services, TableName.parse(self.table, self.schema)) if self.table else None

    def secrets(self) -> list[str]:
        return [*SqlConnector.secrets(self), *RuledSource.secrets(self)]

    def declaration(self) -> Declaration | None:
        return None if self.secrets() else declare(self, arguments_of(self))

    @contextmanager
    def open(self, run: Run) -> Iterator[Reader]:
        from airflow_incload.sources.sql.log_reader import LogReader
        from airflow_incload.sources.sql.reader import SqlReader
        from airflow_incload.sources.sql.relation import SqlRequest

        given = {field.name: getattr(self, field.name) for field in fields(SqlRequest)}
        request = replace(SqlRequest(**given), identity=self.identity(), column_rules=self.column_rules())
        with self.connect(run, writable=False) as db:
            db.sql.hides_values |= bool(request.column_rules.hidden)
            reader = LogReader(request, db, self.log_settings("")) if self.is_log_based else SqlReader(request, db)
            relation = reader.relation
            yield self._with_rules(reader, run, relation.available.names, relation.request.column_rules)
