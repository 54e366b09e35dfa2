"""Writes the manifests of a new snapshot.

pyiceberg's own writers cannot mark a snapshot as a compaction, add a manifest with every commit, and retry a commit on
top of other writers' changes that the load has not seen.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from pyiceberg.io import FileIO
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
    write_manifest,
    write_manifest_list,
)
from pyiceberg.table.locations import load_location_provider
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import Operation, Snapshot, SnapshotSummaryCollector, Summary

from airflow_incload.targets.iceberg import files, specs

_SMALL_MANIFEST_FILES = 100
"""A manifest with fewer files is merged into the new one, so that manifests do not pile up with each load."""


@dataclass(frozen=True)
class SnapshotFiles:
    """A snapshot's files."""

    manifests: Sequence[tuple[ManifestFile, Sequence[ManifestEntry]]]
    delete_targets: Mapping[str, Collection[str]]
    """For each position delete file, the data files that it refers to."""


class SnapshotWriter:
    def __init__(self, metadata: TableMetadata, before: SnapshotFiles) -> None:
        self.metadata = metadata
        self.before = before
        self.id = metadata.new_snapshot_id()
        self.written: list[str] = []

    def write(
        self,
        io: FileIO,
        added: Sequence[DataFile],
        removed: Sequence[DataFile],
        keeps_rows: bool,
        facts: Mapping[str, str],
    ) -> Snapshot:
        metadata = self.metadata
        gone = {file.file_path for file in removed}
        listed = [entry.data_file for _, entries in self.before.manifests for entry in entries]
        kept = [file for file in listed if _holds_rows(file) and file.file_path not in gone]
        live = [*added, *kept]
        deletes, obsolete = self._deletes({file.file_path for file in live})
        sequence = metadata.next_sequence_number()
        parent = metadata.current_snapshot_id
        path = self._new_path(f"snap-{self.id}-0-{files.new_id(metadata)}.avro")
        with write_manifest_list(
            metadata.format_version, io.new_output(path), self.id, parent, sequence, "deflate"
        ) as writer:
            writer.add_manifests([*self._data_manifests(io, added, gone), *deletes])
        live_deletes = [file for file in listed if not _holds_rows(file) and file not in obsolete]
        counts = self._counts(added, [*removed, *obsolete], [*live, *live_deletes])
        return Snapshot(
            snapshot_id=self.id,
            parent_snapshot_id=parent,
            sequence_number=sequence,
            manifest_list=path,
            summary=Summary(_operation(added, removed, keeps_rows), **counts, **facts),
            schema_id=metadata.current_schema_id,
        )

    def _new_path(self, name: str) -> str:
        provider = load_location_provider(self.metadata.location, self.metadata.properties)
        self.written.append(provider.new_metadata_location(name))
        return self.written[-1]

    def _deletes(self, live: set[str]) -> tuple[list[ManifestFile], list[DataFile]]:
        """The delete manifests that still refer to a live data file, and the delete files of the other manifests."""
        kept = []
        obsolete = list[DataFile]()
        targets = self.before.delete_targets
        for manifest, entries in self.before.manifests:
            if manifest.content != ManifestContent.DELETES:
                continue
            deletes = [entry.data_file for entry in entries]
            if any(live.intersection(targets[file.file_path]) for file in deletes):
                kept.append(manifest)
            else:
                obsolete += deletes
        return kept, obsolete

    def _data_manifests(self, io: FileIO, added: Sequence[DataFile], gone: set[str]) -> list[ManifestFile]:
        manifests = []
        by_spec = defaultdict[int, list[ManifestEntry]](list)
        for file in added:
            entry = ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, snapshot_id=self.id, data_file=file)
            by_spec[self.metadata.default_spec_id].append(entry)
        for manifest, entries in self.before.manifests:
            if manifest.content != ManifestContent.DATA:
                continue
            if len(entries) >= _SMALL_MANIFEST_FILES and gone.isdisjoint(each.data_file.file_path for each in entries):
                manifests.append(manifest)
            elif entries:
                by_spec[manifest.partition_spec_id] += (self._carried(each, gone) for each in entries)
        written = [self._manifest(io, spec_id, entries) for spec_id, entries in by_spec.items()]
        return [*written, *manifests]

    def _carried(self, entry: ManifestEntry, gone: set[str]) -> ManifestEntry:
        is_gone = entry.data_file.file_path in gone
        return ManifestEntry.from_args(
            status=ManifestEntryStatus.DELETED if is_gone else ManifestEntryStatus.EXISTING,
            snapshot_id=self.id if is_gone else entry.snapshot_id,
            sequence_number=entry.sequence_number,
            file_sequence_number=entry.file_sequence_number,
            data_file=entry.data_file,
        )

    def _manifest(self, io: FileIO, spec_id: int, entries: Sequence[ManifestEntry]) -> ManifestFile:
        metadata = self.metadata
        output = io.new_output(self._new_path(f"{files.new_id(self.metadata)}-m0.avro"))
        spec = metadata.specs()[spec_id]
        schema = specs.schema_for(metadata, spec)
        with write_manifest(metadata.format_version, spec, schema, output, self.id, "deflate") as writer:
            for entry in entries:
                writer.add_entry(entry)
        manifest = writer.to_manifest_file()
        if any(entry.status == ManifestEntryStatus.EXISTING and entry.sequence_number == 0 for entry in entries):
            manifest.min_sequence_number = 0  # pyiceberg 0.11 takes 0 for unassigned
        return manifest

    def _counts(
        self, added: Sequence[DataFile], removed: Sequence[DataFile], now: Sequence[DataFile]
    ) -> dict[str, str]:
        collector = SnapshotSummaryCollector()
        metadata = self.metadata
        used = {metadata.default_spec_id, *(file.spec_id for file in removed)}
        by_id = metadata.specs()
        schemas = {spec_id: specs.schema_for(metadata, by_id[spec_id]) for spec_id in used}
        for file in added:
            collector.add_file(file, schemas[metadata.default_spec_id], metadata.spec())
        for file in removed:
            collector.remove_file(file, schemas[file.spec_id], by_id[file.spec_id])
        data = [file for file in now if _holds_rows(file)]
        deletes = [file for file in now if not _holds_rows(file)]
        totals = {
            "data-files": len(data),
            "delete-files": len(deletes),
            "records": sum(file.record_count for file in data),
            "files-size": sum(file.file_size_in_bytes for file in now),
            "position-deletes": sum(file.record_count for file in deletes),
            "equality-deletes": 0,
        }
        return collector.build() | {f"total-{name}": str(count) for name, count in totals.items()}


def _holds_rows(file: DataFile) -> bool:
    """False for a delete file."""
    return file.content == DataFileContent.DATA


def _operation(added: Sequence[DataFile], removed: Sequence[DataFile], keeps_rows: bool) -> Operation:
    if keeps_rows:
        return Operation.REPLACE
    if not removed:
        return Operation.APPEND
    return Operation.OVERWRITE if added else Operation.DELETE
