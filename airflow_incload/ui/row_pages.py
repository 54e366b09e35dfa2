"""A stream's partitions, rejected rows, table and edits. Row values are read only where the author allows it."""

from __future__ import annotations

import csv
import io
import tempfile
import unicodedata
from dataclasses import replace
from typing import IO, Any

from fastapi import APIRouter, HTTPException
from starlette.background import BackgroundTask
from starlette.responses import Response, StreamingResponse

from airflow_incload.core.corrections import Correction
from airflow_incload.core.edits import SavedEdit
from airflow_incload.core.partition import Partition
from airflow_incload.core.rejects import text_fields
from airflow_incload.core.schema import NUMBERS
from airflow_incload.core.summary import Record
from airflow_incload.corrections.masks import Masks
from airflow_incload.corrections.rejects import can_reopen
from airflow_incload.targets.sql.browse import REJECT_FIELDS, UNSORTED, Browser, View
from airflow_incload.ui.access import CurrentVisitor, Readable, require_rows
from airflow_incload.ui.background import WRITE_SECONDS
from airflow_incload.ui.frame import STREAM, Frame, PageNumber, Pager, Text, read

router = APIRouter(prefix=STREAM)
_CHILDREN = 5


def _partitions(browser: Browser, found: list[Partition], children: int) -> list[tuple[Partition, list[Record]]]:
    loads = browser.loads_into([partition.name for partition in found], children)
    return [(partition, [load for load in loads if load["partition_name"] == partition.name]) for partition in found]


@router.get("/partitions")
def partitions(visitor: CurrentVisitor, entry: Readable, page: PageNumber = 1) -> Response:
    frame = Frame(visitor, entry)
    paging = Pager(page, 20)
    with_loads = frame.read(lambda browser: _partitions(browser, browser.partitions(*paging.window), _CHILDREN + 1))
    return frame.page("partitions.html", partitions=with_loads or [], paging=paging, children=_CHILDREN)


@router.get("/partition")
def partition(visitor: CurrentVisitor, entry: Readable, name: Text) -> Response:
    frame = Frame(visitor, entry)
    found = frame.read(lambda browser: _partitions(browser, browser.partitions(1, name=name), 100))
    if found == []:
        raise HTTPException(404, f"The target has no partition named {name}.")
    shown, loads = found[0] if found else (None, [])
    if shown and not entry.show_rows:
        profile = {column: replace(each, min=None, max=None) for column, each in shown.profile.items()}
        shown = replace(shown, profile=profile, sample=())
    return frame.page("partition.html", partition=shown, loads=loads)


@router.get("/rejects")
def rejects(visitor: CurrentVisitor, entry: Readable, page: PageNumber = 1) -> Response:
    frame = Frame(visitor, entry)
    paging = Pager(page)

    def find(browser: Browser) -> tuple[list[Any], list[Record], Masks]:
        rows = browser.rejects(*paging.window) if entry.show_rows else ()
        shown = [row | {"fields": text_fields(row["record"])} for row in rows]
        return browser.reject_counts(), shown, browser.masks()

    tally, rows, masks = frame.read(find) or ([], [], None)
    return frame.page("rejects.html", tally=tally, rows=rows, masks=masks, paging=paging)


@router.get("/rejects.csv")
def rejects_csv(entry: Readable) -> Response:
    require_rows(entry)
    file = read(entry, _spool_rejects, WRITE_SECONDS)
    headers = {"Content-Disposition": 'attachment; filename="rejected-rows.csv"'}
    blocks = iter(lambda: file.read(2**16), b"")
    return StreamingResponse(blocks, headers=headers, media_type="text/csv", background=BackgroundTask(file.close))


def _spool_rejects(browser: Browser) -> IO[bytes]:
    """Write the CSV to a temporary file, so that a slow download holds no lock on the target."""
    text = io.TextIOWrapper(tempfile.TemporaryFile(), "utf-8-sig", newline="")  # noqa: SIM115
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(REJECT_FIELDS)
    writer.writerows([as_plain_text(cell or "") for cell in row.values()] for row in browser.rejects())
    text.seek(0)
    return text.detach()


def as_plain_text(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless a quote comes first."""
    first = unicodedata.normalize("NFKC", cell.lstrip()[:1])
    return f"'{cell}" if first in ("=", "+", "-", "@") or cell.startswith(("\t", "\r", "\n")) else cell


@router.get("/table")
def table(
    visitor: CurrentVisitor,
    entry: Readable,
    q: Text = "",
    column: Text = "",
    sort: Text = "",
    desc: bool = False,
    page: PageNumber = 1,
) -> Response:
    frame = Frame(visitor, entry)
    paging = Pager(page)
    view = View(q.strip(), column, sort, desc)
    grid = frame.read(lambda browser: browser.grid(view, *paging.window) if entry.show_rows else None)
    return frame.page("table.html", grid=grid, view=view, paging=paging, unsorted=UNSORTED, numbers=NUMBERS)


@router.get("/edits")
def edits(visitor: CurrentVisitor, entry: Readable, page: PageNumber = 1) -> Response:
    frame = Frame(visitor, entry)
    paging = Pager(page)

    def find(browser: Browser) -> tuple[list[SavedEdit], list[Correction]]:
        return (browser.edits(*paging.window), browser.corrections(*paging.window)) if entry.show_rows else ([], [])

    cells, rows = frame.read(find) or ([], [])
    return frame.page("edits.html", edits=cells, corrections=rows, can_reopen=can_reopen, paging=paging)
