"""The list of streams: searched, filtered, sorted, and with each pipeline's tables together."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Annotated, Any, ClassVar, Literal, TypeVar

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
_ORDERS: dict[Order, Callable[[PipelineGroup | Report], Any]] = {
    "status": lambda line: line.status.rank,
    "name": lambda line: line.label.casefold(),
    "dag": lambda line: line.dag_id.casefold(),
    "mode": lambda line: line.mode or None,
    "watermark": lambda line: _sortable(line.watermark),
    "lag": lambda line: line.lag,
    "loaded": lambda line: line.loaded_at,
    "checked": lambda line: line.checked_at,
}
"""Each sorts by the value that its column shows."""


def _sortable(watermark: Any) -> tuple[float, str] | None:
    """Numbers first, then all else by its text."""
    if watermark is None:
        return None
    return (float(watermark), "") if hasattr(watermark, "as_integer_ratio") else (float("inf"), str(watermark))


@dataclass(frozen=True)
class PipelineGroup:
    """A pipeline's tables."""

    reports: list[Report]
    mode: ClassVar[str] = "pipeline"
    watermark: ClassVar[None] = None

    @property
    def label(self) -> str:
        listed = self.reports[0].entry.listed
        return listed.by if listed else ""

    @property
    def dag_id(self) -> str:
        return self.reports[0].dag_id

    @property
    def tally(self) -> dict[Status, int]:
        return _tally(self.reports)

    @property
    def worst(self) -> Report:
        return min(self.reports, key=lambda report: report.status.rank)

    @property
    def status(self) -> Status:
        return self.worst.status

    @property
    def furthest_behind(self) -> Report | None:
        """The table that is furthest behind in the change log."""
        following = [report for report in self.reports if report.entry.log_source]
        return max(following, key=lambda report: (report.lag or timedelta(), report.log_bytes or 0), default=None)

    @property
    def lag(self) -> timedelta | None:
        return self.furthest_behind.lag if self.furthest_behind else None

    @property
    def loaded_at(self) -> datetime | None:
        return max(filter(None, (report.loaded_at for report in self.reports)), default=None)

    @property
    def last_checked(self) -> Report:
        """The table with the worst status among those that runs load. Held and dropped tables are not among them."""
        return min(self.reports, key=lambda report: (report.checked_at is None, report.status.rank))

    @property
    def checked_at(self) -> datetime | None:
        return self.last_checked.checked_at


Line = TypeVar("Line", bound=PipelineGroup | Report)


def _tally(reports: list[Report], chosen: Status | None = None) -> dict[Status, int]:
    """The chosen status is listed even if no stream has it, so that the filter can be seen."""
    counts = Counter(report.status for report in reports)
    return {status: counts[status] for status in Status if counts[status] or status is chosen}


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
        entries = self.visitor.entries(dag_id)
        paging = Pager(self.page, 100)
        reports = reports_for(
            [entry for entry in entries if self._matches(entry)], SECONDS if self.wait else _FIRST_WAIT_SECONDS
        )
        chosen = [report for report in reports if self.status in (None, report.status)]
        lines = self._lines(chosen, is_open=bool(dag_id or self.status or self.q.strip()))

        def address(**changes: object) -> str:
            query = {"q": self.q, "status": self.status, "sort": self.sort, "desc": self.desc or None} | changes
            if dag_id:
                return paths.page("dags", dag_id, **query)
            return paths.page(**query)

        return html(
            "streams.html",
            listing=self,
            visitor=self.visitor,
            dag_id=dag_id,
            address=address,
            has_streams=bool(entries),
            pending=any(report.pending or report.log_pending for report in reports),
            tally=_tally(reports, self.status),
            lines=paging.cut(lines),
            paging=paging,
        )

    def _matches(self, entry: Entry) -> bool:
        return any(
            self.q.strip().casefold() in name.casefold()
            for name in (entry.dag_id, entry.stream.source.label, entry.label)
        )

    def _sorted(self, lines: Iterable[Line]) -> list[Line]:
        """Lines without a value in the sorted column come last in both directions."""
        key = _ORDERS[self.sort or "status"]
        lines = sorted(lines, key=lambda line: (line.status.rank, line.label, line.dag_id))
        having = sorted((line for line in lines if key(line) is not None), key=key, reverse=self.desc)
        return [*having, *(line for line in lines if key(line) is None)]

    def _lines(self, reports: list[Report], is_open: bool) -> list[PipelineGroup | Report]:
        """Each pipeline's line is followed by its tables. Unless ``is_open``, only by those in trouble."""
        heads: list[PipelineGroup | Report] = [report for report in reports if not report.entry.pipeline]
        members = defaultdict[Hashable, list[Report]](list)
        for report in self._sorted(report for report in reports if report.entry.pipeline):
            members[report.entry.pipeline].append(report)
        lines: list[PipelineGroup | Report] = []
        for head in self._sorted([*heads, *map(PipelineGroup, members.values())]):
            lines.append(head)
            if isinstance(head, PipelineGroup):
                in_trouble = [report for report in head.reports if report.status.rank < Status.CHECKING.rank]
                lines += head.reports if is_open else in_trouble[:_MOST_IN_TROUBLE]
        return lines


@router.get("/")
def streams(listing: Annotated[Listing, Depends()]) -> Response:
    return listing.of(None)


@router.get("/dags/{dag_id}")
def streams_of_dag(listing: Annotated[Listing, Depends()], dag_id: str) -> Response:
    return listing.of(dag_id)
