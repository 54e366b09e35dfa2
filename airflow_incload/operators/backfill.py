"""The ``backfill`` argument of the operators that read a source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from airflow.sdk import BaseOperator, Param

from airflow_incload.core.activity import BACKFILL_PARAMS
from airflow_incload.core.cursor import Window
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.registry import is_template

if TYPE_CHECKING:
    from airflow.sdk import Context

Backfill = Sequence[Any] | Literal["data_interval", "params"]
_HELP = (
    "The cursor value at which a backfill starts. It leaves the watermark alone. Leave this empty for an ordinary run.",
    "The cursor value at which the backfill ends. The value itself is left out.",
)


def offer_form(task: BaseOperator, backfill: Backfill | None) -> None:
    """For ``"params"``, put the range's two fields into the DAG's trigger form."""
    if isinstance(backfill, str) and backfill not in ("params", "data_interval") and not is_template(backfill):
        raise _unknown(backfill)
    if isinstance(backfill, str) and backfill == "params" and task.has_dag():
        for name, text in zip(BACKFILL_PARAMS, _HELP, strict=True):
            if name not in task.dag.params:
                task.dag.params[name] = Param(None, type=["null", "string"], description=text)


def window(backfill: Backfill | None, context: Context) -> Window | None:
    if backfill is None:
        return None
    if backfill == "params":
        sides = [str(context["params"].get(name) or "").strip() or None for name in BACKFILL_PARAMS]
        return Window(*sides) if any(sides) else None
    if backfill == "data_interval":
        start = context.get("data_interval_start")
        end = context.get("data_interval_end")
        if start is None or start == end:
            problem = "has no data interval" if start is None else f"has a data interval of zero width, at {start}"
            raise ConfigError(
                f"backfill='data_interval', but this run {problem}. Schedule the DAG with CronDataIntervalTimetable "
                "and give the run a logical date, or set backfill=(start, end)."
            )
        return Window(start, end)
    if isinstance(backfill, str) or len(backfill) != 2:
        raise _unknown(backfill)
    return Window(*(None if side == "" else side for side in backfill))


def _unknown(backfill: Backfill) -> ConfigError:
    return ConfigError(f"backfill is {backfill!r}. Give (start, end), 'data_interval' or 'params'.")
