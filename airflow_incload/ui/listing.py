"""The list of streams: searched, filtered, sorted, and with each pipeline's tables together."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends
from starlette.responses import Response

from airflow_incload.jobs.health import Status
from airflow_incload.ui import paths
from airflow_incload.ui.access import CurrentVisitor
from airflow_incload.ui.catalog import Entry
from airflow_incload.ui.frame import PageNumber, Pager, Text
from airflow_incload.ui.polling import SECONDS, reports_for
from airflow_incload.ui.render import html
from airflow_incload.ui.report import Report

router = APIRouter()
_FIRST_WAIT_SECONDS = 0.3
"""How long the first request waits for targets. The page's script then asks again with ``wait``."""
_MOST_IN_TROUBLE = 10
Order = Literal["status", "name", "dag", "mode", "watermark", "lag", "loaded", "checked"]
_ORDERS: dict[Order, Callable[[Report], Any]] = {
    "status": lambda each: each.status.rank,
    "name": lambda each: each.entry.label.casefold(),
    "dag": lambda each: each.entry.dag_id.casefold(),
    "mode": lambda each: each.mode or None,
    "watermark": lambda each: _sortable(each.position and each.position.watermark),
    "lag": lambda each: each.lag,
    "loaded": lambda each: each.loaded_at,
    "checked": lambda each: each.activity.last and each.activity.last.ended,
}


def _sortable(watermark: Any) -> tuple[float, str] | None:
    """Numbers first, then all else by its text."""
    if watermark is None:
        return None
    return (float(watermark), "") if hasattr(watermark, "as_integer_ratio") else (float("inf"), str(watermark))


@dataclass(frozen=True)
class Group:
    """A pipeline's tables."""

    reports: list[Report]

    @property
    def tally(self) -> dict[Status, int]:
        return _tally(self.reports)

    @property
    def status(self) -> Status:
        return next(iter(self.tally))

    @property
    def furthest_behind(self) -> Report | None:
        """The table that is furthest behind in the change log."""
        asked = [(each.log_lag.bytes, each) for each in self.reports if each.log_lag and not each.log_lag.gap]
        return max(asked, key=lambda pair: pair[0])[1] if asked else None


def _tally(reports: list[Report]) -> dict[Status, int]:
    counts = Counter(report.status for report in reports)
    return {status: counts[status] for status in Status if counts[status]}


@dataclass
class Listing:
    visitor: CurrentVisitor
    q: Text = ""
    status: Status | None = None
    sort: Order | None = None
    desc: bool = False
    page: PageNumber = 1
    wait: bool = False

    def of(self, dag_id: str | None) -> Response:
        entries, paging = self.visitor.entries(dag_id), Pager(self.page, 100)
        reports = reports_for(
            [entry for entry in entries if self._matches(entry)], SECONDS if self.wait else _FIRST_WAIT_SECONDS
        )
        chosen = self._sorted([each for each in reports if self.status in (None, each.status)])
        lines = _lines(chosen, is_open=bool(dag_id or self.status or self.q.strip()))

        def address(**changes: object) -> str:
            query = {"q": self.q, "status": self.status, "sort": self.sort, "desc": self.desc or None} | changes
            return paths.page(*(("dags", dag_id) if dag_id else ()), **query)

        return html(
            "streams.html",
            listing=self,
            visitor=self.visitor,
            dag_id=dag_id,
            address=address,
            has_streams=bool(entries),
            pending=any(report.pending for report in reports),
            tally=_tally(reports),
            lines=paging.cut(lines),
            paging=paging,
        )

    def _matches(self, entry: Entry) -> bool:
        return any(
            self.q.strip().casefold() in name.casefold()
            for name in (entry.dag_id, entry.stream.source.label, entry.label)
        )

    def _sorted(self, reports: list[Report]) -> list[Report]:
        """Streams without a value in the sorted column come last in both directions."""
        key = _ORDERS[self.sort or "status"]
        reports = sorted(reports, key=lambda each: (each.status.rank, each.entry.label, each.entry.dag_id))
        having = sorted((each for each in reports if key(each) is not None), key=key, reverse=self.desc)
        return [*having, *(each for each in reports if key(each) is None)]


def _lines(reports: list[Report], is_open: bool) -> list[Group | Report]:
    """Put each pipeline where its first table sorts. Unless ``is_open``, only its tables in trouble are listed."""
    members = defaultdict[Hashable, list[Report]](list)
    for report in reports:
        members[report.entry.pipeline or id(report)].append(report)
    lines: list[Group | Report] = []
    for some in members.values():
        if some[0].entry.pipeline:
            lines.append(Group(some))
            if not is_open:
                some = [each for each in some if each.status.rank < Status.CHECKING.rank][:_MOST_IN_TROUBLE]
        lines += some
    return lines


@router.get("/")
def streams(listing: Annotated[Listing, Depends()]) -> Response:
    return listing.of(None)


@router.get("/dags/{dag_id}")
def streams_of_dag(listing: Annotated[Listing, Depends()], dag_id: str) -> Response:
    return listing.of(dag_id)
