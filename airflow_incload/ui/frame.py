"""What the pages of one stream share: its heading, its tabs, and reading its target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Query
from starlette.responses import Response

from airflow_incload.core.errors import IncloadError, RefusedError, TransientError
from airflow_incload.core.run import Run
from airflow_incload.targets.sql.browse import Browser, browse
from airflow_incload.targets.sql.target import SqlTarget
from airflow_incload.ui.access import Visitor
from airflow_incload.ui.background import READ_SECONDS, BackgroundCall
from airflow_incload.ui.catalog import Entry
from airflow_incload.ui.polling import reports_for
from airflow_incload.ui.render import html

T = TypeVar("T")
STREAM = "/dags/{dag_id}/streams/{stream}"
PAGE_ROWS = 50
LONGEST_VALUE = 2000
"""The longest value that can be edited here, in characters."""
PageNumber = Annotated[int, Query(ge=1, le=1_000_000)]
Text = Annotated[str, Query(max_length=500, pattern=r"^[^\x00]*$")]


@dataclass(frozen=True)
class Pager:
    """One page of rows. An extra row is fetched to show whether another page follows, without counting them all."""

    number: int
    size: int = PAGE_ROWS

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size

    @property
    def window(self) -> tuple[int, int]:
        return self.size + 1, self.offset

    def cut(self, rows: Sequence[T]) -> Sequence[T]:
        return rows[self.offset : self.offset + self.size + 1]


def takes_corrections(entry: Entry) -> bool:
    """Whether the stream's rows can be edited in the UI. A lake edit rewrites a file, too much for the API server."""
    return isinstance(entry.target, SqlTarget)


def read(entry: Entry, work: Callable[[Browser], T], seconds: float = READ_SECONDS) -> T:
    if (target := entry.target) is None:
        raise RefusedError(entry.obstacle or "This stream has no target.")

    def browse_target(run: Run) -> T:
        with browse(run, target, entry.stream.name) as browser:
            return work(browser)

    return BackgroundCall(target, entry.team, browse_target, seconds).result()


class Frame:
    def __init__(self, visitor: Visitor, entry: Entry) -> None:
        self.visitor = visitor
        self.entry = entry
        [self.report] = reports_for([entry])
        self.counts: dict[str, int] = {}
        self.error: str | None = None
        self._status = 200

    def read(self, work: Callable[[Browser], T]) -> T | None:
        """Do the work on the target. Returns None if there is none or it fails, and the page then says why."""

        def with_counts(browser: Browser) -> T:
            self.counts = browser.counts()
            return work(browser)

        if not self.entry.target or self.report.read_error:
            return None
        try:
            return read(self.entry, with_counts)
        except IncloadError as error:
            self.error = str(error)
            self._status = 503 if isinstance(error, TransientError) else 422
            return None

    def page(self, template: str, **values: Any) -> Response:
        shared = {
            "visitor": self.visitor,
            "entry": self.entry,
            "report": self.report,
            "frame": self,
            "longest": LONGEST_VALUE,
        }
        may_edit = self.visitor.may_edit(self.entry.dag_id)
        rights = {"may_edit": may_edit, "may_correct": may_edit and takes_corrections(self.entry)}
        return html(template, self._status, **shared, **rights, **values)
