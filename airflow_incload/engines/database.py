"""An open database: one connection, and the parts of its engine that work through it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from airflow_incload.core.cursor import Cursor
from airflow_incload.core.lazy import pa
from airflow_incload.core.run import Run
from airflow_incload.core.schema import Column, Kind, Schema
from airflow_incload.core.services import Endpoint
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.bulk import Bulk
from airflow_incload.engines.capabilities import Capabilities
from airflow_incload.engines.catalog import Catalog
from airflow_incload.engines.connection import Connection
from airflow_incload.engines.dialect import Dialect
from airflow_incload.engines.fence import Fence, RowVersions, Scan
from airflow_incload.engines.sharing import shared_or_new
from airflow_incload.engines.statements import Expr, Query, Sql, Table
from airflow_incload.engines.survey import DatabaseSurvey
from airflow_incload.engines.urls import is_file


class Locator(NamedTuple):
    """A value by which the server can find a row without a scan. Several rows may share a value."""

    place: Expr
    among: Callable[[Sequence[Any]], Expr]

    @classmethod
    def by_key(cls, table: Table, schema: Schema) -> Locator | None:
        """The first column of the primary key, if that is an integer."""
        if not schema.key:
            return None
        first = schema.get(schema.key[0], "The key")
        if first.type.kind is not Kind.INTEGER or not schema.unique:
            return None
        place = table.c[schema.key[0]]

        def among(places: Sequence[Any]) -> Expr:
            listed = ", ".join(map(str, sorted(set(places))))
            return Sql(place, f" IN ({listed})")

        return cls(place, among)


class Database:
    """An engine is a subclass that declares its capabilities and its parts, and how it fences late commits."""

    can: ClassVar[Capabilities]
    asks_primary: ClassVar[bool] = False
    """Whether the engine's fence can use ``primary_conn_id`` when the source is a replica."""
    parts: ClassVar[tuple[type[Connection], type[Dialect], type[Catalog], type[Bulk]]]
    surveyor: ClassVar[type[DatabaseSurvey]]
    change_log: ClassVar[str | None] = None
    """The import path of the engine's ``ChangeLog``, if it has one."""

    def __init__(self, sql: Connection) -> None:
        _, dialect, catalog, bulk = self.parts
        self.sql = sql
        self.run = sql.run
        self.dialect = dialect(sql)
        self.catalog = catalog(sql, self.dialect)
        self.bulk = bulk(sql, self.dialect)
        self.known_tables = defaultdict[str | None, set[str]](set)
        """By schema, the ledger tables that this connection has already found."""

    @classmethod
    @contextmanager
    def open(cls, endpoint: Endpoint, run: Run, *, writable: bool) -> Iterator[Self]:
        """Connect. Leaving the block rolls back whatever was not committed."""
        sql = cls.parts[0](endpoint, run, writable)
        try:
            with run.interruptible(sql.cancel):
                yield cls(sql)
        finally:
            if sql.reading.locked():
                with suppress(Exception):
                    sql.cancel()
            with sql.reading:
                sql.close()

    @property
    def is_file(self) -> bool:
        return is_file(self.sql.endpoint.url)

    def tidy(self) -> None:
        self.sql.rollback()
        self.catalog.drop_scratch()

    def second_connection(self, endpoint: Endpoint) -> AbstractContextManager[Self]:
        """A second connection, for a fence."""
        return shared_or_new(self.run, ("fence", endpoint.url), lambda: self.open(endpoint, self.run, writable=False))

    def survey(self, schemas: Collection[str | None] = ()) -> DatabaseSurvey:
        return self.surveyor(self.sql, self.dialect, schemas)

    def queue_search(self, names: Sequence[str]) -> Answer[list[Any]]:
        """Find the schema and name of each table with one of these names.

        An engine that would need an extra round trip for this finds none.
        """
        return Answer.of([])

    def queue_candidate(self, query: Query, column: Column) -> Answer[list[dict[str, Any]]] | None:
        """Queue the query for the next watermark, like ``queue_read``. None if ``look_ahead`` will not need it."""
        return None

    def look_ahead(self, scan: Scan) -> Scan:
        """Do the work that comes before the wait for open transactions, so that many scans can share one wait."""
        return scan

    def wait_for_writers(self, scan: Scan) -> None:
        """Wait for open transactions. Call it after ``look_ahead`` and before the snapshot."""

    def fence(self, scan: Scan) -> Fence:
        """Start the snapshot, and say how far the watermark may move. An engine with one writer never holds it back."""
        self.sql.begin_read()
        return Fence(scan.highest())

    def locator(self, table: Table, schema: Schema) -> Locator | None:
        """A quick way to find the table's rows again, if there is one. Call it in the snapshot that reads them."""
        return None

    def is_row_version(self, table: Table | None, cursor: str) -> bool:
        """Whether ``cursor`` names a version that the engine keeps of each row."""
        return False

    def row_versions(self, table: Table) -> RowVersions:
        raise NotImplementedError


@dataclass(frozen=True)
class QueryRows:
    """Chunks from a query that has not run yet, so that a target of the same engine can copy them undecoded."""

    db: Database
    query: Query
    columns: Sequence[Column]
    last: bool = True
    """Whether to end the snapshot once these rows have been read."""
    begin: Callable[[], None] = lambda: None
    """To be called just before the query runs."""

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        with self.db.sql.reading:
            self.begin()
        chunks = self.db.bulk.read(self.query, self.columns)
        while True:
            with self.db.sql.reading:
                if (chunk := next(chunks, None)) is None:
                    return self.done()
            yield chunk

    def from_cursor(self, cursor: Cursor | None, start: Any) -> QueryRows:
        """Only the rows that a read from ``start`` would return."""
        if cursor is None or start is None:
            return self
        place = [column.name for column in self.columns].index(cursor.name)
        value = self.query.selected_columns[place]
        dialect = self.db.dialect
        is_recent = dialect.at_least(value, cursor.kind, start)
        has_no_cursor = dialect.null_cursor(value, self.columns[place], cursor.kind)
        return replace(self, query=self.query.where(is_recent | has_no_cursor))

    def done(self) -> None:
        if self.last:  # the snapshot may hold a lock that the load is about to need
            self.db.sql.rollback()
