"""Formats the table of counts that ends a task's log."""

from __future__ import annotations

from collections.abc import Sequence

from airflow_incload.pipeline.runner import TableReport

_COUNTS = ("read", "inserted", "updated", "deleted", "rejected")


def summary(reports: Sequence[TableReport]) -> str:
    """A line for each table, with the failures last, and one for the total."""
    loads = [report.load for report in reports if report.load]
    totals = [f"{sum(getattr(load.counts, name) for load in loads):,}" for name in _COUNTS]
    failed = sum(not report.ok for report in reports)
    in_order = sorted(reports, key=lambda report: (not report.ok, report.plan.name))
    rows = [
        ["table", *_COUNTS, "seconds", "result"],
        *map(_row, in_order),
        ["total", *totals, "", f"{failed} of {len(reports)} failed"],
    ]
    name_width, *number_widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for name, *numbers, result in rows:
        lines.append("  ".join([name.ljust(name_width), *map(str.rjust, numbers, number_widths), result]))
    return "\n".join(lines)


def _row(report: TableReport) -> list[str]:
    if (load := report.load) is None:
        return [report.plan.name, *["-"] * (len(_COUNTS) + 1), "skipped" if report.ok else "failed"]
    counts = [f"{getattr(load.counts, name):,}" for name in _COUNTS]
    return [report.plan.name, *counts, f"{load.seconds:.1f}", load.range if report.ok else "loaded, then failed"]
