"""An Iceberg table at its current snapshot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cached_property

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg import manifest
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFileContent, FileFormat, ManifestEntry, ManifestFile
from pyiceberg.table import StagedTable, Table, TableProperties

from airflow_incload.core.errors import RefusedError
from airflow_incload.core.schema import Column, ColumnType
from airflow_incload.targets.iceberg import data_files, ledgers, statistics, types
from airflow_incload.targets.iceberg.catalog import CatalogEntry
from airflow_incload.targets.iceberg.commit import IcebergChange, file_bytes
from airflow_incload.targets.iceberg.files import RemoteFile
from airflow_incload.targets.iceberg.manifests import SnapshotFiles
from airflow_incload.targets.lake.table import Change, DataFile, LedgerFile, Version

_PYARROW = "parquet-cpp-arrow"
"""The start of ``created_by`` in the Parquet files that a load writes."""


def _id_of(table: Table | None) -> Hashable:
    if table is None or isinstance(table, StagedTable):
        return None
    metadata = table.metadata
    return metadata.table_uuid, metadata.format_version, metadata.current_snapshot_id, metadata.current_schema_id


class IcebergVersion(Version):
    def __init__(self, entry: CatalogEntry) -> None:
        self.entry = entry
        self.table = entry.load()
        self.id = _id_of(self.table)
        self.file_bytes = file_bytes(self.table)
        self._delete_targets = defaultdict[str, set[str]](set)
        """For each position delete file, the data files that it refers to. ``deleted_rows`` fills it."""

    @cached_property
    def _manifests(self) -> list[tuple[ManifestFile, list[ManifestEntry]]]:
        snapshot = self.table.current_snapshot() if self.table else None
        if snapshot is None:
            return []
        return self.entry.renewing(
            lambda io: [(each, each.fetch_manifest_entry(io)) for each in snapshot.manifests(io)]
        )

    def _listed_files(self) -> list[manifest.DataFile]:
        """The data files and the delete files."""
        return [entry.data_file for _, entries in self._manifests for entry in entries]

    @property
    def schema(self) -> pa.Schema:
        if self.table is None:
            return pa.schema([])
        if unsupported := ", ".join(dict.fromkeys(self._unsupported(self.table))):
            raise RefusedError(
                f"{self.entry.name} uses Iceberg features that this target does not support: {unsupported}. "
                "Rewrite its data files with another engine, or load another table; nothing was changed."
            )
        return schema_to_pyarrow(self.table.schema(), include_field_ids=False)

    def _unsupported(self, table: Table) -> Iterator[str]:
        if table.format_version > 2:
            yield f"format version {table.format_version}"
            return
        for file in self._listed_files():
            if file.content == DataFileContent.EQUALITY_DELETES:
                yield "equality deletes"
            if file.file_format != FileFormat.PARQUET:
                yield f"{file.file_format.name} files"
            if file.key_metadata:
                yield "encrypted files"
        if self._has_files_without_ids(table):
            yield "imported files without field ids"
        nested = {field.field_id: field for field in table.schema().fields if not field.field_type.is_primitive}
        for schema in table.metadata.schemas:
            for old in schema.fields:
                current = nested.get(old.field_id)
                if current and current.field_type != old.field_type:
                    yield f"a nested column whose fields have changed ({current.name})"

    def _has_files_without_ids(self, table: Table) -> bool:
        """Only a table with a name mapping can have such files, so no other table's footers are read."""
        if TableProperties.DEFAULT_NAME_MAPPING not in table.properties:
            return False
        for file in self.files():
            first_field = pq.read_schema(RemoteFile(self.entry, file.path)).field(0)
            if b"PARQUET:field_id" not in (first_field.metadata or ()):
                return True
        return False

    def files(self) -> list[DataFile]:
        files = [file for file in self._listed_files() if file.content == DataFileContent.DATA]
        return [DataFile(file.file_path, file.file_size_in_bytes, file.record_count, entry=file) for file in files]

    def field_id(self, name: str) -> int:
        assert self.table
        return next(field.field_id for field in self.table.schema().fields if field.name == name)

    def deleted_rows(self) -> Iterator[pa.Table]:
        for file in self._listed_files():
            if file.content != DataFileContent.POSITION_DELETES:
                continue
            path = file.file_path
            rows = pq.ParquetFile(RemoteFile(self.entry, path)).read(["file_path", "pos"])
            self._delete_targets[path].update(rows["file_path"].unique().to_pylist())
            yield rows

    def files_with_deletes(self) -> list[DataFile]:
        paths = set[str]().union(*self._delete_targets.values())
        return [file for file in self.files() if file.path in paths]

    def defects(self, file: DataFile) -> list[str]:
        assert self.table
        with RemoteFile(self.entry, file.path) as stream:
            parquet = pq.ParquetFile(stream)
            if not parquet.metadata.created_by.startswith(_PYARROW):
                return []
            ids = set(statistics.falsely_bounded(file.entry, parquet))
        found = [f"false statistics for {field.name}" for field in self.table.schema().fields if field.field_id in ids]
        if data_files.has_run_length_booleans(parquet.metadata):
            found.append("booleans in an encoding that Spark cannot read")
        return found

    def partition_of(self, file: DataFile) -> str:
        return repr((file.entry.spec_id, file.entry.partition))

    def ledgers(self) -> list[LedgerFile]:
        return ledgers.find(self.table.metadata) if self.table else []

    def keeps_files(self, old: ColumnType, new: ColumnType) -> bool:
        return old == new or types.promotes(old, new)

    def can_rename(self, name: str) -> bool:
        return True

    def change(self, columns: Sequence[Column], widened: Mapping[str, bool], renamed: Mapping[str, str]) -> Change:
        listing = SnapshotFiles(self._manifests, self._delete_targets)
        change = IcebergChange(self.entry, self.table, listing, columns, widened, renamed)
        self.id = _id_of(change.base)  # it may have created an empty table
        return change
