"""The geometry of a stream's bar charts. The template draws them as SVG, stretched to any width."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from airflow_incload.core.summary import Record, newly_rejected

BARS = 60
_FEWEST_SLOTS = 12
_ROWS = ("inserted", "updated", "deleted")


@dataclass(frozen=True)
class Bar:
    load: Record
    label: str
    parts: list[tuple[str, float, float]]
    """Each part's name, and its top and height in percent."""
    cut: bool
    """Whether the bar is taller than the chart."""


@dataclass(frozen=True)
class Chart:
    title: str
    series: Sequence[str]
    ticks: list[str]
    """From the top down."""
    slots: int
    bars: list[Bar]


def of_loads(loads: Sequence[Record]) -> list[Chart]:
    if not loads:
        return []
    rows = [{name: load[f"rows_{name}"] for name in _ROWS} | {"rejected": newly_rejected(load)} for load in loads]
    seconds = [{"duration": load["seconds"]} for load in loads]
    return [
        _chart("Rows per load", loads, rows, lambda count: f"{count:,.0f}", least=2),
        _chart("Duration", loads, seconds, _duration, least=0.02),
    ]


def _duration(seconds: float) -> str:
    return f"{seconds:,.3g} s" if seconds < 1000 else f"{seconds:,.0f} s"


def _chart(
    title: str, loads: Sequence[Record], values: list[dict[str, float]], say: Callable[[float], str], least: float
) -> Chart:
    *rest, highest = sorted(sum(amounts.values()) for amounts in values)
    # A first load of everything would flatten all the others.
    is_outlier = len(rest) >= 3 and highest > 4 * rest[-1] > 0
    if is_outlier:
        highest = rest[-1] * 1.2
    top = _round_up(max(highest, least))
    bars = [_bar(load, amounts, top, say) for load, amounts in zip(loads, values, strict=True)]
    return Chart(title, list(values[0]), [say(top), say(top / 2), "0"], max(len(bars), _FEWEST_SLOTS), bars)


def _bar(load: Record, amounts: dict[str, float], top: float, say: Callable[[float], str]) -> Bar:
    total = sum(amounts.values())
    scale = 100 / max(top, total)
    edge = 100.0
    parts = []
    for name, amount in amounts.items():
        if amount:
            height = max(amount * scale, 1)  # one rejected row in a million must still show
            edge -= height
            parts.append((name, round(max(edge, 0), 2), round(height, 2)))
    label = ", ".join(f"{name} {say(amount)}" for name, amount in amounts.items() if amount)
    return Bar(load, label or "no change", parts, cut=total > top)


def _round_up(value: float) -> float:
    """Round up to a number whose half is also round, for the axis."""
    unit = 10.0 ** math.floor(math.log10(value))
    return next(step * unit for step in (1, 2, 4, 6, 8, 10) if step * unit >= value)
