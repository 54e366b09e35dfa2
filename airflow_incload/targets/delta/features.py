"""Refuses a table that uses a Delta feature which whole-file reads and writes would not honour."""

from __future__ import annotations

from collections.abc import Iterator

from deltalake import DeltaTable

from airflow_incload.core.errors import RefusedError

# The protocol lists most of these for tables that do not use them, so their use is looked for apart.
_HARMLESS = {"timestampNtz", "appendOnly", "invariants", "checkConstraints", "changeDataFeed", "generatedColumns"}
_COLUMN_RULES = ("delta.invariants", "delta.generationExpression", "delta.identity")


def check(name: str, table: DeltaTable) -> None:
    if found := ", ".join(dict.fromkeys(_unsupported(table))):
        raise RefusedError(
            f"{name} uses Delta features that this target cannot honour: {found}. "
            "Drop them or load another table; nothing was changed."
        )


def _unsupported(table: DeltaTable) -> Iterator[str]:
    protocol, settings = table.protocol(), table.metadata().configuration
    yield from sorted({*(protocol.reader_features or ()), *(protocol.writer_features or ())} - _HARMLESS)
    yield from (name for name in settings if name.startswith("delta.constraints."))
    if settings.get("delta.columnMapping.mode", "none") != "none":
        yield "columnMapping"
    if is_on(table, "delta.enableChangeDataFeed"):
        yield "changeDataFeed"
    for field in table.schema().fields:
        yield from (f"{rule} on {field.name}" for rule in field.metadata if rule.startswith(_COLUMN_RULES))


def is_on(table: DeltaTable, setting: str) -> bool:
    return table.metadata().configuration.get(setting, "").lower() == "true"
