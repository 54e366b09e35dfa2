"""Some of a file's records, as its format hands them over."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.errors import DataError
from airflow_incload.core.schema import ColumnType

MOST_COLUMNS = 2000


class Written(Enum):
    """What a format tells of a column of text, beyond the text itself."""

    UNTOLD = auto()
    AMID_SEMICOLONS = auto()
    """In a file that may well have decimal commas."""
    NUMBERS = auto()
    """Some of the values were numbers, so a point in them is a decimal point."""
    STRINGS = auto()
    """All were strings, in a format that has numbers too."""


class BrokenLine(NamedTuple):
    number: int
    reason: str
    raw: str


@dataclass(frozen=True)
class Piece:
    numbers: pa.Array
    """Of the line, row or record in which each begins."""
    columns: dict[str, pa.Array]
    forms: dict[str, Written | ColumnType] = field(default_factory=dict)
    """The type of a column that needs no guessing."""
    omitted: dict[str, pa.Array] | None = None
    """Which records lack a field. None for a format whose files declare their columns."""
    broken: Sequence[BrokenLine] = ()
    unit: str = "line"


def numbered(first: int, count: int) -> pa.Array:
    return pc.cumulative_sum(pa.repeat(1, count), start=first - 1)


def check_width(file: str, count: int) -> None:
    if count > MOST_COLUMNS:
        raise DataError(
            f"{file} brings the columns to {count:,}, and {MOST_COLUMNS:,} is the most that can be loaded. "
            "Check format, delimiter and records; nothing was loaded."
        )
