"""Refuses a Delta table that could not be loaded correctly by reading and rewriting whole files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from urllib.parse import quote

from deltalake import DeltaTable

from airflow_incload.core.errors import RefusedError
from airflow_incload.targets.lake.table import DataFile

# A table's protocol often lists these features when they are not in use, so actual use is checked separately.
_HARMLESS = {"timestampNtz", "appendOnly", "invariants", "checkConstraints", "changeDataFeed", "generatedColumns"}
_COLUMN_RULES = ("delta.invariants", "delta.generationExpression", "delta.identity")
_UNESCAPED = "!$&'()+,/:;=@"
"""The punctuation that deltalake does not percent-encode in a file's path, besides ``-._~``."""


def check(name: str, table: DeltaTable) -> None:
    if unsupported := ", ".join(dict.fromkeys(_unsupported(table))):
        raise RefusedError(
            f"{name} uses Delta features that this target does not support: {unsupported}. "
            "Drop them or load another table; nothing was changed."
        )


def check_paths(name: str, files: Iterable[DataFile]) -> None:
    """Refuse to remove a file whose path another writer has encoded in another way than deltalake would.

    Readers match a remove action to its file by the path's text, and deltalake always encodes that text itself. Such a
    file would stay in the table beside the one that replaces it.
    """
    for file in files:
        if quote(file.path, _UNESCAPED) == file.entry:
            continue
        raise RefusedError(
            f"{name} has the file {file.path}, whose path in the Delta log is not percent-encoded as deltalake would "
            "encode it. deltalake cannot remove that file, so rewriting it would double its rows. Copy the rows to a "
            "new table with deltalake, or load another table; nothing was changed."
        )


def _unsupported(table: DeltaTable) -> Iterator[str]:
    protocol = table.protocol()
    settings = table.metadata().configuration
    partitioned_by = table.metadata().partition_columns
    declared = {*(protocol.reader_features or ()), *(protocol.writer_features or ())}
    yield from sorted(declared - _HARMLESS)
    yield from (name for name in settings if name.startswith("delta.constraints."))
    if settings.get("delta.columnMapping.mode", "none") != "none":
        yield "columnMapping"
    if is_on(table, "delta.enableChangeDataFeed"):
        yield "changeDataFeed"
    for field in table.schema().fields:
        yield from (f"{rule} on {field.name}" for rule in field.metadata if rule.startswith(_COLUMN_RULES))
        if field.name in partitioned_by and field.type.type == "binary":  # deltalake reads back other bytes
            yield f"partitioning by the binary column {field.name}"


def is_on(table: DeltaTable, setting: str) -> bool:
    return table.metadata().configuration.get(setting, "").lower() == "true"
