"""When each stream was last known to be current. A run that finds nothing new updates that time too.

The times have a table of their own, so that updating them never waits for a load's lock. A role can also be given
access to this table without seeing the row values in the rest of the ledger.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime

import sqlalchemy as sa

from airflow_incload.core import stored
from airflow_incload.core.errors import PermanentError
from airflow_incload.core.schema import Column, TableName
from airflow_incload.engines import statements
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import bind
from airflow_incload.ledger.ledger import as_stored
from airflow_incload.ledger.tables import FRESHNESS

_STREAMS_IN_A_QUERY = 500


class Freshness:
    def __init__(self, db: Database, schema: str | None) -> None:
        self.db = db
        self.name = TableName(FRESHNESS.name, schema)
        self.table = statements.table(self.name, FRESHNESS.with_format)

    def record(self, tables: Mapping[str, str], at: datetime) -> set[str]:
        """Record the time for each stream.

        ``tables`` maps streams to their tables. Returns the streams that are new.
        """
        streams = list(tables)
        new: set[str] = set()
        for start in range(0, len(streams), _STREAMS_IN_A_QUERY):
            batch = {stream: tables[stream] for stream in streams[start : start + _STREAMS_IN_A_QUERY]}
            if self._update(batch, at) < len(batch):
                new |= self._insert(batch, at)
        return new

    def _update(self, tables: Mapping[str, str], at: datetime) -> int:
        """Update the existing rows. To take only one round trip, it does not first check that the table exists."""
        columns = self.table.c
        updated = 0
        ours = columns.stream.in_(list(tables)) & columns.target_table.in_(sorted(set(tables.values())))
        with suppress(PermanentError):
            updated = self.db.sql.execute(sa.update(self.table).where(ours).values(current_at=bind(as_stored(at))))
            self.db.sql.commit()
        self.db.sql.rollback()
        return updated

    def _insert(self, tables: Mapping[str, str], at: datetime) -> set[str]:
        sql = self.db.sql
        ours = self.table.c.stream.in_(list(tables))
        sql.begin_write(self.name)
        if not self.db.catalog.describe_again(self.name):
            store = self.db.dialect.store_type
            columns = [Column(name, store(type_), nullable=False) for name, type_ in FRESHNESS.with_format.items()]
            self.db.catalog.create_table(self.table, columns, FRESHNESS.key)
        known = {stream for (stream,) in sql.rows(sa.select(self.table.c.stream).where(ours))}
        sql.queue(sa.delete(self.table).where(ours))
        for stream, table in tables.items():
            row = {"stream": stream, "target_table": table, "current_at": bind(as_stored(at)), "format": stored.FORMAT}
            sql.queue(sa.insert(self.table).values(row))
        sql.commit()
        return tables.keys() - known
