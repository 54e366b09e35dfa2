"""One version of a table as DuckDB sees it, with the changes that are not yet committed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from duckdb import DuckDBPyConnection

from airflow_incload.core.schema import Column
from airflow_incload.engines.statements import quote

FILE = "_incload_data_file"
"""The column with the number of a row's file."""
ROW = "_incload_data_row"
"""The column with a row's place in its file."""
DRAFT = -1
"""The file number of the rows in the draft."""
# The draft's columns for the file and row that an updated row came from.
_OLD_FILE = "_incload_was_file"
_OLD_ROW = "_incload_was_row"


def with_places(table: str, names: Sequence[str]) -> str:
    """A query for all the columns of a DuckDB table, under these names, and for each row's ``ROW``.

    They are read under other names, since a column named ``rowid`` would hide DuckDB's own.
    """
    aliases = [f"c{place}" for place in range(len(names))]
    values = [f"stored.{alias} AS {quote(name)}" for alias, name in zip(aliases, names, strict=True)]
    return f"SELECT {', '.join(values)}, stored.rowid AS {ROW} FROM {table} stored({', '.join(aliases)})"


class WorkingCopy(ABC):
    """Rows never change in place. A deleted row is marked, and an updated row is marked and inserted again.

    New and updated rows go to the draft, a DuckDB table with the table's name. A temporary view of the same name hides
    it, and shows the rows of the draft and the stored rows, without those that are marked.
    """

    def __init__(self, connection: DuckDBPyConnection, name: str, database: str) -> None:
        self.connection = connection
        self.name = name
        self.draft = f"{database}.main.{quote(name)}"
        self.marks = f"{database}.main._incload_marks"
        self.columns: list[Column] = []
        """Empty while there is no table."""
        self.renamed: dict[str, str] = {}
        """The stored name of each renamed column, by its new name."""
        self._has_marks = False

    @abstractmethod
    def _stored_rows(self) -> str | None:
        """A query for the rows outside the draft: ``columns``, ``FILE`` and ``ROW``."""

    @abstractmethod
    def _forget_stored_rows(self) -> None: ...

    def create(self, columns: Sequence[Column], defaulted: Collection[str] = ()) -> None:
        """A new row may be NULL in the ``defaulted`` columns, until the commit gives them their defaults."""
        self.columns = list(columns)
        declared = []
        for column in columns:
            constraint = "" if column.nullable or column.name in defaulted else " NOT NULL"
            declared.append(f"{quote(column.name)} {column.type.native}{constraint}")
        self.connection.execute(
            f"CREATE TABLE {self.draft} ({_OLD_FILE} BIGINT, {_OLD_ROW} BIGINT, {', '.join(declared)});"
            f"CREATE TABLE {self.marks} (file BIGINT, place BIGINT, is_ours BOOLEAN)"
        )
        self._replace_view()

    def _replace_view(self) -> None:
        rows = self._drafted()
        if stored := self._stored_rows():
            rows += f" UNION ALL {stored}"
        view = f"CREATE OR REPLACE TEMPORARY VIEW {quote(self.name)} AS FROM ({rows})"
        if self._has_marks:
            view += f" ANTI JOIN {self.marks} marks ON {FILE} = marks.file AND {ROW} = marks.place"
        self.connection.execute(view)

    def _drafted(self) -> str:
        values = f"* EXCLUDE ({_OLD_FILE}, {_OLD_ROW}, {ROW}), {DRAFT}::BIGINT AS {FILE}, {ROW}"
        return f"SELECT {values} FROM ({self._draft_with_places()})"

    def _draft_with_places(self) -> str:
        return with_places(self.draft, [_OLD_FILE, _OLD_ROW, *(column.name for column in self.columns)])

    @contextmanager
    def drafting(self) -> Iterator[None]:
        """Within this block the table's name refers to the draft and not the view, so that ALTER TABLE works."""
        self.connection.execute(f"DROP VIEW temp.main.{quote(self.name)}")
        yield
        self._replace_view()

    def delete(self, places: str, parameters: object) -> int:
        """Mark rows as deleted, and count them. ``places`` is a query for their ``FILE`` and ``ROW``."""
        marking = f"INSERT INTO {self.marks} SELECT *, true FROM ({places})"
        [(count,)] = self.connection.execute(marking, parameters).fetchall()
        if count:
            self._has_marks = True
            self._replace_view()
        return int(count)

    def update(self, rows: str, parameters: object) -> int:
        """Update rows, and count them. ``rows`` is a query for their ``FILE``, ``ROW`` and every column's new value."""
        [(drafted,)] = self.connection.execute(f"SELECT count(*) FROM {self.draft}").fetchall()
        self.connection.execute(f"INSERT INTO {self.draft} {rows}", parameters)
        replaced = f"SELECT {_OLD_FILE}, {_OLD_ROW} FROM ({self._draft_with_places()}) WHERE {ROW} >= ?"
        return self.delete(replaced, [drafted])

    def marked_files(self) -> list[int]:
        """The files that have lost rows to ``delete`` or ``update``."""
        marked = self.connection.execute(f"SELECT DISTINCT file FROM {self.marks} WHERE is_ours AND file != {DRAFT}")
        return [number for (number,) in marked.fetchall()]

    def empty(self) -> None:
        """Delete every row, without reading any that is stored."""
        self.connection.execute(f"DELETE FROM {self.marks} WHERE file != {DRAFT}")
        self._forget_stored_rows()
        self.delete(f"SELECT {FILE}, {ROW} FROM ({self._drafted()})", [])
        self._replace_view()

    def column(self, name: str) -> Column:
        [named] = (column for column in self.columns if column.name == name)
        return named

    def add(self, column: Column) -> None:
        self.columns.append(column)

    def widen(self, column: Column) -> None:
        self.columns[self.columns.index(self.column(column.name))] = column

    def rename(self, old: str, new: str) -> None:
        self.columns = [replace(each, name=new) if each.name == old else each for each in self.columns]
        self.renamed[new] = self.renamed.pop(old, old)

    def forget_values(self, name: str) -> None:
        """Make the column NULL in every row."""
        self.connection.execute(f"UPDATE {self.draft} SET {quote(name)} = NULL")

    def new_rows(self) -> str:
        return self._unmarked(self._drafted(), DRAFT)

    def _unmarked(self, rows: str, file: int) -> str:
        query = f"SELECT * EXCLUDE ({FILE}, {ROW}) FROM ({rows})"
        if self._has_marks:
            query += f" WHERE {ROW} NOT IN (SELECT place FROM {self.marks} WHERE file = {file:d})"
        return query
