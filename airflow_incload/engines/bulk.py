"""A database's bulk I/O."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy.sql.expression import ClauseElement

from airflow_incload.core.batch import Chunks
from airflow_incload.core.chunks import grouped, split
from airflow_incload.core.errors import DataError
from airflow_incload.core.lazy import pa
from airflow_incload.core.schema import Column, ColumnType
from airflow_incload.core.values import chunk_of, from_python, to_python
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.connection import Connection
from airflow_incload.engines.dialect import Dialect
from airflow_incload.engines.statements import Expr, Query, Sql, Table


def as_records(chunks: Chunks, columns: Sequence[Column]) -> list[dict[str, Any]]:
    names = [column.name for column in columns]
    records = []
    for chunk in chunks:
        rows = zip(*map(to_python, chunk.columns), strict=True)
        records += [dict(zip(names, row, strict=True)) for row in rows]
    return records


@dataclass(frozen=True)
class Merge:
    """An upsert of a query's rows. If the table already has a row's key, the stored row is updated or left as it is."""

    table: Table
    names: Sequence[str]
    """The columns for which the query has values."""
    query: Query
    key: Sequence[str]
    updates: Mapping[str, Expr]
    """The new values of an updated row. These expressions and ``replaces`` may refer to ``Bulk.incoming_row``."""
    replaces: Expr
    """Whether to update the stored row."""


class Bulk(ABC):
    def __init__(self, sql: Connection, dialect: Dialect) -> None:
        self.sql = sql
        self.dialect = dialect

    def _for_reading(self, query: Query, columns: Sequence[Column]) -> Query:
        readable = []
        for number, (value, column) in enumerate(zip(query.selected_columns, columns, strict=True)):
            readable.append(self.dialect.readable(value, column.type).label(f"_incload_{number}"))
        return query.with_only_columns(*readable, maintain_column_froms=True)

    def _array(self, values: Sequence[Any], type_: ColumnType) -> pa.Array:
        return from_python(values, type_)

    def read(self, query: Query, columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
        """Stream a query whose selected values are those of ``columns``."""
        cursor = self.sql.stream(self._for_reading(query, columns))
        with self.sql.errors("SELECT"):
            for rows in grouped(cursor, columns):
                yield from split([self._chunk(rows, columns)])  # a character may take four bytes
                self.sql.run.check()

    def _chunk(self, rows: Sequence[Sequence[Any]], columns: Sequence[Column]) -> pa.RecordBatch:
        arrays = []
        for column, values in zip(columns, zip(*rows, strict=True), strict=True):
            try:
                arrays.append(self._array(values, column.type))
            except TypeError as error:
                raise DataError(f"Cannot read {column.name}: {error}. Cast it in the query.") from None
        return chunk_of(columns, arrays)

    def records(self, query: Query, columns: Sequence[Column]) -> list[dict[str, Any]]:
        """Read a small result. Its values have the same Python types on every engine."""
        return as_records(self.read(query, columns), columns)

    def read_ahead(self, query: Query, columns: Sequence[Column]) -> Answer[list[dict[str, Any]]]:
        """Like ``records``, but deferred. The rows must not change before the answer is used.

        An engine that can queue statements sends the query with its next statement. Other engines run the query only
        when the answer is needed.
        """
        return Answer.later(lambda: self.records(query, columns))

    @abstractmethod
    def write(self, table: Table, columns: Sequence[Column], chunks: Chunks) -> int:
        """Insert rows that ``core.fit`` has checked. Returns how many the database inserted."""

    def pipe(self, source: Bulk, query: Query, table: Table, columns: Sequence[Column]) -> int | None:
        """Copy rows between columns of equal types without decoding them. Returns None if the engines cannot."""
        return None

    def insert_from(self, table: Table, names: Sequence[str], query: ClauseElement) -> int:
        return self.sql.execute(Sql("INSERT INTO ", table, f" ({self.dialect.quote(*names)}) ", query))

    def incoming_row(self, names: Sequence[str]) -> Table:
        """How a ``Merge`` refers to the incoming row whose key matches a stored one."""
        raise NotImplementedError

    def queue_merge(self, merge: Merge, written: Table, is_new: str) -> None:
        """Merge into a table for which ``Catalog.queue_can_merge`` is true, and list the written rows in ``written``.

        In ``written``, the column ``is_new`` gets 1 for an inserted row and 0 for an updated one. The other columns
        get the row's values.
        """
        raise NotImplementedError
