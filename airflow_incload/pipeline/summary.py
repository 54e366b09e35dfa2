"""Formats the table of counts that ends a task's log."""

from __future__ import annotations

from collections.abc import Sequence

from airflow_incload.pipeline.runner import TableReport

_COUNTS = ("read", "inserted", "updated", "deleted", "rejected")


def summary(reports: Sequence[TableReport]) -> str:
    """A line for each table, with the failures last, and one for the total."""
    loads = [report.load for report in reports if report.load]
    totals = [f"{sum(getattr(load.counts, name) for load in loads):,}" for name in _COUNTS]
    rows = [
        ["table", *_COUNTS, "seconds", "result"],
        *map(_row, sorted(reports, key=lambda report: (not report.ok, report.plan.name))),
        ["total", *totals, "", f"{sum(not report.ok for report in reports)} of {len(reports)} failed"],
    ]
    first, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:-1], widths), row[-1]]) for row in rows)


def _row(report: TableReport) -> list[str]:
    if (load := report.load) is None:
        return [report.plan.name, *["-"] * (len(_COUNTS) + 1), "skipped" if report.ok else "failed"]
    counts = [f"{getattr(load.counts, name):,}" for name in _COUNTS]
    return [report.plan.name, *counts, f"{load.seconds:.1f}", load.range if report.ok else "loaded, then failed"]
