"""The PostgreSQL engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from airflow_incload.core.schema import Column, Schema
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.capabilities import Capabilities
from airflow_incload.engines.database import Database, Locator
from airflow_incload.engines.fence import Fence, RowVersions, Scan
from airflow_incload.engines.postgres import fence, records
from airflow_incload.engines.postgres.bulk import PostgresBulk
from airflow_incload.engines.postgres.catalog import PostgresCatalog
from airflow_incload.engines.postgres.connection import PostgresConnection
from airflow_incload.engines.postgres.dialect import PostgresDialect
from airflow_incload.engines.postgres.row_versions import Xmin
from airflow_incload.engines.postgres.survey import PostgresSurvey
from airflow_incload.engines.statements import Query, Sql, Table, literal

_SHOWS_CTID = """SELECT FROM pg_class c WHERE oid = %s::regclass AND has_table_privilege(oid, 'SELECT')
    AND relkind IN ('r', 'm') AND NOT relhassubclass AND relam = (SELECT oid FROM pg_am WHERE amname = 'heap')"""

_NAMED = """SELECT nspname::text, relname::text FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relname = ANY (%s::name[])"""


class Postgres(Database):
    can = Capabilities(keys_after_load=True, checks_keys_late=True, several_writers=True, seeks_by_row=True)
    asks_primary = True
    parts = (PostgresConnection, PostgresDialect, PostgresCatalog, PostgresBulk)
    surveyor = PostgresSurvey
    change_log = "airflow_incload.engines.postgres.log.changelog.PostgresLog"
    sql: PostgresConnection
    catalog: PostgresCatalog
    _writers: fence.Writers | None = None

    def queue_search(self, names: Sequence[str]) -> Answer[list[Any]]:
        return self.sql.queue_ask(_NAMED, list(names))

    def queue_candidate(self, query: Query, column: Column) -> Answer[list[dict[str, Any]]] | None:
        if self.sql.in_transaction:
            return None
        return self.sql.read_texts_alone(query).then(lambda rows: records.decode(rows, [column]))

    def look_ahead(self, scan: Scan) -> Scan:
        return scan if scan.since else fence.look_ahead(scan)

    def wait_for_writers(self, scan: Scan) -> None:
        if not self.sql.keeps_snapshot:
            self._writers = fence.writers(self, scan, self._writers)

    def fence(self, scan: Scan) -> Fence:
        assert scan.since or not self.sql.keeps_snapshot
        scan = self.look_ahead(scan)
        self.wait_for_writers(scan)
        assert self._writers
        return fence.fence(self, scan, self._writers)

    def locator(self, table: Table, schema: Schema) -> Locator | None:
        if not self.sql.ask(_SHOWS_CTID, self.dialect.qualified(table)):
            return Locator.by_key(table, schema)
        return Locator(Sql("ctid::text"), _at_ctids)

    def is_row_version(self, table: Table | None, cursor: str) -> bool:
        return cursor == "xmin" and table is not None and self.catalog.is_plain_table(table)

    def row_versions(self, table: Table) -> RowVersions:
        return Xmin(self, table, self.catalog.parts(table))


def _at_ctids(ctids: Sequence[str]) -> Sql:
    """The condition for the rows at these ctids.

    The subquery hides the list's length. Otherwise the planner would count a page for each row, and scan the table.
    """
    listed = literal('{"' + '","'.join(ctids) + '"}')
    return Sql(f"ctid = ANY (ARRAY(SELECT unnest({listed}::tid[])))")
