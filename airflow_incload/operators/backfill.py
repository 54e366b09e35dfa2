"""The ``backfill`` argument of the operators that read a source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from airflow_incload.core.cursor import Window
from airflow_incload.core.errors import ConfigError

if TYPE_CHECKING:
    from airflow.sdk import Context

Backfill = Sequence[Any] | Literal["data_interval"]


def window(backfill: Backfill | None, context: Context) -> Window | None:
    if backfill is None:
        return None
    if backfill == "data_interval":
        start, end = context.get("data_interval_start"), context.get("data_interval_end")
        if start is None or start == end:
            found = "has no data interval" if start is None else f"has a data interval of zero width, at {start}"
            raise ConfigError(
                f"backfill='data_interval', but this run {found}. Schedule the DAG with CronDataIntervalTimetable "
                "and give the run a logical date, or set backfill=(start, end)."
            )
        return Window(start, end)
    if isinstance(backfill, str) or len(backfill) != 2:
        raise ConfigError(f"backfill is {backfill!r}. Give (start, end) or 'data_interval'.")
    return Window(*(None if side == "" else side for side in backfill))
