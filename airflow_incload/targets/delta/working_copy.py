"""One version of a Delta table as DuckDB sees it, with the changes that are not yet committed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
from deltalake import DeltaTable
from duckdb import DuckDBPyConnection

from airflow_incload.core.errors import RefusedError
from airflow_incload.core.schema import Column
from airflow_incload.engines.statements import quote
from airflow_incload.targets.delta import features, scan, types
from airflow_incload.targets.delta.scan import DataFile

FILE = "_incload_data_file"
"""A row's file, by its place in ``WorkingCopy.kept``. NULL for a draft row."""
_CARRIED = "_incload_carried"
"""True for a draft row that came from a file, and NULL for a new one."""


class WorkingCopy:
    """Two things have the table's name. A DuckDB table holds the draft: the rows for the commit to write.

    In front of it, a temporary view adds the rows of the files that are kept. To change a row is to check out
    its file, which moves all of that file's rows into the draft.
    """

    def __init__(self, connection: DuckDBPyConnection, name: str, table: DeltaTable | None) -> None:
        self.connection, self.name, self.table = connection, name, table
        self.draft = f"memory.main.{quote(name)}"
        self.columns: list[Column] = []
        """Empty while there is no table."""
        self.widened: list[Column] = []
        self.kept: list[DataFile] = []
        self.dropped: list[DataFile] = []
        if table:
            features.check(name, table)
            schema = pa.schema(table.schema().to_arrow())
            natives = connection.from_arrow(schema.empty_table()).types
            self.kept = scan.data_files(table)
            self.create([Column(f.name, types.parse(str(t)), f.nullable) for f, t in zip(schema, natives, strict=True)])

    def create(self, columns: Sequence[Column]) -> None:
        self.columns = list(columns)
        declared = [f"{quote(c.name)} {c.type.native}{'' if c.nullable else ' NOT NULL'}" for c in columns]
        self.connection.execute(f"CREATE TABLE {self.draft} ({_CARRIED} BOOLEAN, {', '.join(declared)})")
        self._show()

    def _show(self) -> None:
        files = f" UNION ALL {scan.select(self.kept, self.columns)}" if self.kept else ""
        view = f"SELECT * EXCLUDE ({_CARRIED}), NULL::UBIGINT AS {FILE} FROM {self.draft}{files}"
        self.connection.execute(f"CREATE OR REPLACE TEMPORARY VIEW {quote(self.name)} AS {view}")

    @contextmanager
    def drafting(self) -> Iterator[None]:
        """In this block the table's name stands for the draft alone, and can be written to."""
        self.connection.execute(f"DROP VIEW temp.main.{quote(self.name)}")
        yield
        self._show()

    def check_out(self, places: Iterable[int]) -> None:
        if files := [self.kept[place] for place in sorted(places)]:
            rows = f"SELECT true, * EXCLUDE (file_index) FROM ({scan.select(files, self.columns)})"
            self.drop(files)
            self.connection.execute(f"INSERT INTO {self.draft} {rows}")

    def drop(self, files: Sequence[DataFile]) -> None:
        if files and self.table and features.is_on(self.table, "delta.appendOnly"):
            raise RefusedError(f"{self.name} has delta.appendOnly set, so its rows cannot change; nothing was changed.")
        gone = set(files)
        self.dropped += files
        self.kept = [file for file in self.kept if file not in gone]
        self._show()

    def parts(self) -> Iterator[str]:
        """Queries for the draft's rows. New rows tend to change again soon, so they stay out of old, large files."""
        for carried in ("NOT NULL", "NULL"):
            rows = f"SELECT * EXCLUDE ({_CARRIED}) FROM {self.draft} WHERE {_CARRIED} IS {carried}"
            if self.connection.execute(f"{rows} LIMIT 1").fetchall():
                yield rows

    def widen(self, column: Column) -> None:
        self.columns = [column if each.name == column.name else each for each in self.columns]
        self.widened.append(column)
