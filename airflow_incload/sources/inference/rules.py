"""What is known of the columns before their values are seen."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from airflow_incload.core.schema import ColumnType
from airflow_incload.sources.column_rules.rules import ColumnRules


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """How a source's author says that its values are written. These are ``FileSource``'s options."""

    decimal: str | None = None
    day_first: bool | None = None
    earliest_year: int | None = None
    timezone: str | None = None
    null_values: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Rules:
    known: Mapping[str, ColumnType | None] = field(default_factory=dict)
    """The columns of earlier reads, with None for one that never had a value. A type only widens from there."""
    loaded: Mapping[str, ColumnType] = field(default_factory=dict)
    """Like ``known``, but only for the columns that this read has too."""
    existing: Collection[str] | None = None
    """The names of the table's columns. None leaves every name as it is."""
    texts: Collection[str] = ()
    """The names, in lower case, of the columns whose text is not to be read as anything else."""
    cursor: str | None = None
    columns: ColumnRules = field(default_factory=ColumnRules)
    conventions: Conventions | None = None
    """None for a source without such options. Its text is never respelt, since no option could settle a doubt."""
