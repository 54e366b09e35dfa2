"""The arguments of a source of records, whose cursor's type is known only from its values."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from airflow_incload.core.arguments import check_choice
from airflow_incload.core.cursor import Lookback
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.registry import MASK
from airflow_incload.sources.column_rules.rules import ColumnRules
from airflow_incload.sources.column_rules.source import RULE_MAPPINGS, RuledSource

CursorUnit = Literal["s", "ms", "us", "count"]
CURSOR_FIELDS = ("cursor", "initial_value", "lookback", "cursor_timezone", "cursor_format")

_CREDENTIAL = re.compile(
    r"(.*(token|secret|password|passwd|pwd|signature|authorization|(api|access|subscription)[-_]?key)|auth|cookie)",
    re.IGNORECASE,
)
_MAYBE_CREDENTIAL = re.compile(rf"{_CREDENTIAL.pattern}|key|sig|code|app_?id", re.IGNORECASE)


class RecordSource(RuledSource):
    """A source that gives its rows as Python records.

    :param cursor: The field that grows with each change. Without one, every run reads every record.
    :param initial_value: The cursor value at which the first run starts, inclusive. Write it as the records do, with or
        without a zone.
    :param lookback: How far before the watermark each run starts. The default is one minute for times, and otherwise
        nothing.
    :param cursor_timezone: The zone of times that have none. The default is UTC.
    :param cursor_format: A ``strftime`` format, for times that are not in ISO 8601.
    :param cursor_unit: What a numeric cursor counts: ``"s"``, ``"ms"`` or ``"us"`` since 1970, or ``"count"`` if it is
        not a time. By default the unit is inferred from the size of the values.
    """

    def __init__(
        self,
        cursor: str | None,
        initial_value: Any,
        lookback: Lookback | None,
        cursor_timezone: str | None,
        cursor_format: str | None,
        cursor_unit: CursorUnit | None,
    ) -> None:
        if cursor_unit is not None:
            check_choice("cursor_unit", cursor_unit, CursorUnit)
        if initial_value is not None and cursor is None:
            raise ConfigError("initial_value is a value of the cursor, but no cursor is set.")
        self.cursor = cursor
        self.initial_value = initial_value
        self.lookback = lookback
        self.cursor_timezone = cursor_timezone
        self.cursor_format = cursor_format
        self.cursor_unit = cursor_unit

    def column_rules(self) -> ColumnRules:
        return replace(super().column_rules(), of_records=True)

    def shown(self) -> dict[str, Any]:
        """Show only the names in a mapping such as ``params``, because any of its values may be a credential."""
        given = super().shown()
        mappings = [name for name, value in given.items() if isinstance(value, Mapping) and name not in RULE_MAPPINGS]
        return given | {name: dict.fromkeys(given[name], MASK) for name in mappings}


def may_be_credential(name: str) -> bool:
    return bool(_MAYBE_CREDENTIAL.fullmatch(name))


def credentials(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from credentials(value)
        elif value and may_be_credential(str(name)):
            yield from {str(value), re.sub(r"(?i)^(bearer|basic|token) +", "", str(value))}


def without_credentials(options: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The options that select the rows, which identify the stream.

    A name that only might be a credential is kept. Otherwise two different selections could share a watermark.
    """
    kept = []
    for name in sorted(options, key=str):
        if _CREDENTIAL.fullmatch(str(name)):
            continue
        value = options[name]
        kept.append((name, without_credentials(value) if isinstance(value, Mapping) else value))
    return kept
