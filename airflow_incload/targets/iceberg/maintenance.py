"""Expires snapshots, and deletes the files that nothing uses. pyiceberg deletes no file."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from functools import partial
from itertools import pairwise

from pyiceberg.exceptions import CommitFailedException
from pyiceberg.io import FileIO
from pyiceberg.manifest import ManifestFile
from pyiceberg.table import Table, update
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRef
from pyiceberg.table.snapshots import Snapshot, ancestors_of
from pyiceberg.utils.properties import property_as_bool, property_as_int

from airflow_incload.core.cursor import now
from airflow_incload.core.errors import ConflictError
from airflow_incload.targets.iceberg import files, ledgers, orphans
from airflow_incload.targets.iceberg.catalog import CatalogEntry

_MILLISECOND = timedelta(milliseconds=1)
_DEFAULT_AGE = timedelta(days=5)
_LEAST_AGE = timedelta(days=1)
_ORPHAN_AGE = timedelta(weeks=1)
"""A younger file that no snapshot has may belong to a load that is still running."""


def vacuum(entry: CatalogEntry) -> int:
    """Expire old snapshots. Delete the files that only they used, and our orphans. Returns the number deleted."""
    table = entry.load()
    if table is None or not property_as_bool(table.properties, "gc.enabled", True):
        return 0
    candidates = set(orphans.candidates(table, before=now() - _ORPHAN_AGE))
    if old := _expired(table):
        candidates |= entry.renewing(partial(_files, old))
        _remove(entry, table, old)
    if not candidates:
        return 0
    latest = entry.load()  # so that whatever has been committed meanwhile counts as used
    if latest is None or latest.metadata.table_uuid != table.metadata.table_uuid:
        return 0
    used = entry.renewing(partial(_files, latest.snapshots())) | {latest.properties.get(ledgers.KEY, "")}
    used_names = set(map(files.name_of, used))  # engines spell one folder in several ways, such as s3 and s3a
    unused = [path for path in candidates if files.name_of(path) not in used_names]
    for path in unused:
        entry.delete(path)
    return len(unused)


def _remove(entry: CatalogEntry, table: Table, old: Iterable[Snapshot]) -> None:
    refs = [update.AssertRefSnapshotId(snapshot_id=to.snapshot_id, ref=name) for name, to in table.refs().items()]
    removal = update.RemoveSnapshotsUpdate(snapshot_ids=[each.snapshot_id for each in old])
    try:
        entry.commit(table, refs, [removal])
    except CommitFailedException:
        raise ConflictError("Another writer committed while snapshots were being expired.") from None


def _expired(table: Table) -> list[Snapshot]:
    """The snapshots to expire. Branches other than main keep their whole history.

    A snapshot's age counts from when it stopped being current, since a load or a query may have started on it until
    then.
    """
    metadata = table.metadata
    main = table.refs().get(MAIN_BRANCH)
    cutoff = (now() - _max_age(table, main)).timestamp() * 1000
    newest_first = list(ancestors_of(table.current_snapshot(), metadata))
    kept = {snapshot.snapshot_id for snapshot in newest_first[: _least_snapshots(table, main)]}
    for name, ref in table.refs().items():
        if ref.snapshot_ref_type == "branch" and name != MAIN_BRANCH:
            line = ancestors_of(table.snapshot_by_id(ref.snapshot_id), metadata)
            kept.update(snapshot.snapshot_id for snapshot in line)
        else:
            kept.add(ref.snapshot_id)
    for replaced, successor in pairwise(metadata.snapshot_log):
        if successor.timestamp_ms >= cutoff:
            kept.add(replaced.snapshot_id)
    old = [snapshot for snapshot in table.snapshots() if snapshot.timestamp_ms < cutoff]
    return [snapshot for snapshot in old if snapshot.snapshot_id not in kept]


def _max_age(table: Table, main: SnapshotRef | None) -> timedelta:
    age = main.max_snapshot_age_ms if main else None
    if not age:
        age = property_as_int(table.properties, "history.expire.max-snapshot-age-ms")
    if age is None:
        return _DEFAULT_AGE
    return max(age * _MILLISECOND, _LEAST_AGE)


def _least_snapshots(table: Table, main: SnapshotRef | None) -> int | None:
    if main and main.min_snapshots_to_keep:
        return main.min_snapshots_to_keep
    return property_as_int(table.properties, "history.expire.min-snapshots-to-keep", 1)


def _files(snapshots: Iterable[Snapshot], io: FileIO) -> set[str]:
    paths = set[str]()
    manifests = dict[str, ManifestFile]()
    for snapshot in snapshots:
        paths.add(snapshot.manifest_list)
        if ledger := ledgers.path_in(snapshot):
            paths.add(ledger)
        manifests |= {manifest.manifest_path: manifest for manifest in snapshot.manifests(io)}
    entries = (entry for manifest in manifests.values() for entry in manifest.fetch_manifest_entry(io))
    return paths.union(manifests, (entry.data_file.file_path for entry in entries))
