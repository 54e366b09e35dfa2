"""The working copy of a lake table, whose stored rows DuckDB reads from the data files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa
from duckdb import DuckDBPyConnection

from airflow_incload.core.schema import Column
from airflow_incload.targets.lake import scan
from airflow_incload.targets.lake.scan import Field
from airflow_incload.targets.lake.table import DataFile, LakeTable, Version
from airflow_incload.targets.working_copy import types
from airflow_incload.targets.working_copy.copy import WorkingCopy


class LakeCopy(WorkingCopy):
    def __init__(self, connection: DuckDBPyConnection, table: LakeTable, version: Version) -> None:
        super().__init__(connection, table.name, "memory")
        self.table = table
        self.version = version
        self.widened: dict[str, bool] = {}
        """For each widened column, whether the existing data files can stay."""
        self.files: list[DataFile] = []
        self.replaced: set[DataFile] = set()
        """The files that the commit removes. Their remaining rows are written to new files."""
        self.fields: dict[str, Field] = {}
        if schema := version.schema:
            natives = list(map(str, connection.from_arrow(pa.Table.from_batches([], schema)).types))
            self.files = version.files()
            columns = []
            for field, native in zip(schema, natives, strict=True):
                self.fields[field.name] = Field(version.field_id(field.name), native)
                columns.append(Column(field.name, types.parse(native), field.nullable))
            self.create(columns)
            self._mark_position_deletes()

    def _mark_position_deletes(self) -> None:
        for deleted in self.version.deleted_rows():
            self.connection.register("_incload_deleted", deleted)
            marks = "SELECT file, pos, false FROM _incload_deleted JOIN (SELECT unnest(?::TEXT[]), unnest(range(?)))"
            paths = [file.path for file in self.files]
            self.connection.execute(
                f"INSERT INTO {self.marks} {marks} f(file_path, file) USING (file_path)", [paths, len(paths)]
            )
            self.connection.unregister("_incload_deleted")
            self._has_marks = True
        if self._has_marks:
            self._replace_view()

    def _stored_rows(self) -> str | None:
        return scan.select(self.table, self.files, self.columns, self.fields) if self.files else None

    def _forget_stored_rows(self) -> None:
        self.replaced.update(self.files)
        self.files = []

    def add_files(self, files: Sequence[DataFile], fields: dict[str, Field]) -> None:
        self.files = [*self.files, *files]
        self.fields = fields
        self._replace_view()

    def delete(self, places: str, parameters: object) -> int:
        count = super().delete(places, parameters)
        if count:
            self.replaced.update(self.files[number] for number in self.marked_files())
        return count

    def widen(self, column: Column) -> None:
        keeps_files = self.version.keeps_files(self.column(column.name).type, column.type)
        super().widen(column)
        self.widened[column.name] = keeps_files
        if not keeps_files:
            self.replaced.update(self.files)

    def rename(self, old: str, new: str) -> None:
        super().rename(old, new)
        self.fields[new] = self.fields.pop(old)
        if not self.version.can_rename(old):
            self.widened[new] = False
            self.replaced.update(self.files)

    def add(self, column: Column) -> None:
        """A new column may take the name that another has just given up."""
        super().add(column)
        if column.name in self.renamed.values():
            self.widened[column.name] = False

    def forget_values(self, name: str) -> None:
        """The column is read as NULL from the data files, which are then rewritten."""
        self.fields.pop(name, None)
        self.replaced.update(self.files)
        super().forget_values(name)

    def survivors(self) -> Iterator[str]:
        """A query for the remaining rows of each replaced file. Reading one file at a time keeps the rows' order."""
        replaced = [(place, file) for place, file in enumerate(self.files) if file in self.replaced]
        for place, file in sorted(replaced, key=lambda pair: self.version.partition_of(pair[1])):
            yield self._unmarked(scan.select(self.table, [file], self.columns, self.fields), place)
