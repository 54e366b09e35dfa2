"""What an engine is asked, and answers, to keep the watermark behind rows that are yet to commit."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from airflow_incload.core.cursor import Cursor
from airflow_incload.core.schema import Column
from airflow_incload.core.services import Endpoint
from airflow_incload.core.watermark import Position
from airflow_incload.engines.statements import Expr, Query, Table


@dataclass(frozen=True)
class CursorScan:
    cursor: Cursor
    column: Column
    query: Query
    """Selects the cursor of the rows from the read's start up to the present."""
    key: Sequence[Expr]


@dataclass(frozen=True)
class Scan:
    """A read that is about to start."""

    saved: Position
    highest: Callable[[], Any]
    """Reads the candidate for the watermark."""
    table: Table | None
    """None for a query."""
    cursors: CursorScan | None
    """None when the watermark is the time of the run, and no column's value."""
    primary: Endpoint | None


@dataclass(frozen=True)
class Fence:
    watermark: Any
    """Every row below this has committed, and is in the snapshot or an earlier one."""
    held: str | None = None
    source_state: dict[str, Any] = field(default_factory=dict)
    also: Expr | None = None
    """Rows to read although they lie below the start."""


@dataclass(frozen=True)
class RowVersions:
    """A cursor that the engine keeps by itself, outside the table's columns."""

    watermark: int
    since: Callable[[int], Expr]
