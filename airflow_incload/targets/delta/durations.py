"""Table properties that are durations. Spark accepts many forms of them, and deltalake only one."""

from __future__ import annotations

import math
import re
from datetime import timedelta

from deltalake import CommitProperties, DeltaTable

FILE_RETENTION = "delta.deletedFileRetentionDuration"
TRANSACTION_RETENTION = "delta.setTransactionRetentionDuration"
_ALL = (FILE_RETENTION, TRANSACTION_RETENTION, "delta.logRetentionDuration")
_UNIT = "(week|day|hour|minute|second|millisecond|microsecond)s?"
_PART = rf"\s*'?\+?(\d+(?:\.\d+)?)'?\s*{_UNIT}\s*"


def parse(text: str) -> timedelta | None:
    """Parse text such as ``INTERVAL 30 DAYS`` or ``1 week 12 hours``. Delta allows no months or years."""
    parts = text.strip().lower().removeprefix("interval")
    if not re.fullmatch(f"(?:{_PART})+", parts):
        return None
    length = timedelta()
    for count, unit in re.findall(_PART, parts):
        length += timedelta(**{f"{unit}s": float(count)})
    return length


def _as_interval(length: timedelta) -> str:
    if not length % timedelta(days=1):
        return f"interval {length.days} days"
    if not length % timedelta(hours=1):
        return f"interval {length // timedelta(hours=1)} hours"
    return f"interval {math.ceil(length.total_seconds())} seconds"


def normalise(table: DeltaTable, properties: CommitProperties | None = None) -> None:
    """Commit the same durations in the form that deltalake reads, before it writes a checkpoint or cleans up.

    For any other form it silently uses its default, and so drops files and versions that the table should keep.
    """
    settings = table.metadata().configuration
    changes = {}
    for name in _ALL:
        text = settings.get(name, "")
        if re.fullmatch(rf"interval \d+ {_UNIT}", text):
            continue
        length = parse(text)
        if length is not None:
            changes[name] = _as_interval(length)
    if changes:
        table.alter.set_table_properties(changes, raise_if_not_exists=False, commit_properties=properties)
