"""Chooses the files that a compaction rewrites, in either format."""

from __future__ import annotations

from collections import defaultdict

from airflow_incload.core.run import Run, log
from airflow_incload.targets.lake.table import DataFile, Version

_CELL_BYTES = 4


def worth_rewriting(version: Version, run: Run) -> set[DataFile]:
    """Small files that share a partition, files with rows that are marked as deleted, and files with a defect."""
    files = {*_mergeable(version), *version.files_with_deletes()}
    for file in version.files():
        run.check()
        if defects := version.defects(file):
            log.warning("Rewriting %s, which has: %s.", file.path, "; ".join(defects))
            files.add(file)
    return files


def _mergeable(version: Version) -> list[DataFile]:
    least_bytes = version.file_bytes // 4
    columns = len(version.schema)
    by_partition = defaultdict[str, list[DataFile]](list)
    for file in version.files():
        size = max(file.size, file.rows * columns * _CELL_BYTES)  # a full file can be small if it compressed well
        if size < least_bytes:
            by_partition[version.partition_of(file)].append(file)
    return [file for files in by_partition.values() if len(files) > 1 for file in files]
