"""Delta's own housekeeping."""

from __future__ import annotations

import math
from datetime import timedelta

from deltalake import DeltaTable
from deltalake.exceptions import CommitFailedError

from airflow_incload.core.cursor import parse_duration
from airflow_incload.targets.delta.commit import WRITER, file_bytes
from airflow_incload.targets.delta.storage import ConflictError

_RETENTION = "delta.deletedFileRetentionDuration"
_SAFE = timedelta(weeks=1)


def optimize(table: DeltaTable) -> str:
    """Merge small files, and say what was done."""
    before = len(table.file_uris())
    try:
        table.optimize.compact(target_size=file_bytes(table), max_concurrent_tasks=2, writer_properties=WRITER)
    except CommitFailedError:
        raise ConflictError("Another writer changed the files that were being compacted.") from None
    table.create_checkpoint()
    return f"OPTIMIZE from {before:,} to {len(table.file_uris()):,} files"


def vacuum(table: DeltaTable) -> int:
    """Delete the files that the table has not used for a week, or for longer if it asks for that.

    Never sooner, whatever it asks: a reader may be on an old version, and a load's files are in no version yet.
    """
    asked = table.metadata().configuration.get(_RETENTION)
    keep = max(_SAFE, parse_duration(asked.removeprefix("interval").strip(), _RETENTION)) if asked else _SAFE
    # Only a full vacuum finds the files of loads that died or lost a race.
    return len(table.vacuum(math.ceil(keep / timedelta(hours=1)), dry_run=False, full=True))
