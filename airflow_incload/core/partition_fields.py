"""A partition spec as an author writes it, such as ``day(updated_at)`` or ``bucket(16, id)``."""

from __future__ import annotations

import re
from typing import NamedTuple

from airflow_incload.core.errors import ConfigError

_BY_TIME = re.compile(r"(year|month|day|hour)s?\s*\((.+)\)", re.I)
_BY_NUMBER = re.compile(r"(bucket|truncate)\s*\(\s*([1-9]\d*)\s*,(.+)\)", re.I)


class PartitionField(NamedTuple):
    column: str
    transform: str
    """In the form of Iceberg's specification, such as ``bucket[16]``."""


def parse(text: str) -> PartitionField:
    if match := _BY_TIME.fullmatch(text.strip()):
        unit, column = match.groups()
        return PartitionField(column.strip(), unit.lower())
    if match := _BY_NUMBER.fullmatch(text.strip()):
        transform, number, column = match.groups()
        return PartitionField(column.strip(), f"{transform.lower()}[{number}]")
    if "(" in text:
        raise ConfigError(
            f"partition_by has {text!r}. Give a column, or one of year(column), month(column), day(column), "
            "hour(column), bucket(count, column) and truncate(width, column)."
        )
    return PartitionField(text.strip(), "identity")
