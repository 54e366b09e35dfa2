"""Excel workbooks. Cells become the text that a CSV file would have."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime, time
from itertools import chain, islice
from typing import Any
from zipfile import BadZipFile

import pyarrow as pa

from airflow_incload.core.errors import ConfigError, IncloadError, require
from airflow_incload.core.run import log
from airflow_incload.sources.cells import Digits
from airflow_incload.sources.files.content import Content
from airflow_incload.sources.files.formats.header import SAMPLE_ROWS, HeaderRow, SheetRow, find_header
from airflow_incload.sources.files.piece import Piece, Written, check_width

_CELLS_IN_A_PIECE = 100_000
_DAMAGE = (BadZipFile, zlib.error, OSError, EOFError, KeyError, ValueError, SyntaxError)  # the last is for bad XML


def read(content: Content) -> Iterator[Piece]:
    openpyxl = require("openpyxl", "excel")
    with content.copy() as copy:
        try:
            with closing(openpyxl.load_workbook(copy, read_only=True, data_only=True)) as workbook:
                yield from _pieces(content, _rows(_sheet(content, workbook)))
        except IncloadError:
            raise
        except _DAMAGE as error:
            raise content.file.unreadable("an .xlsx workbook", error) from None


def _sheet(content: Content, workbook: Any) -> Any:
    file, wanted, sheets = content.file.name, content.options.sheet, workbook.worksheets
    for sheet in sheets:
        sheet.reset_dimensions()  # some writers state too few rows, and the rest would be lost
    if wanted:
        found = [sheet for sheet in sheets if sheet.title.lower() == wanted.lower()]
    else:
        visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
        found = [sheet for sheet in visible if _has_table(sheet)] or visible[:1]
    if not found:
        titles = ", ".join(sheet.title for sheet in sheets)
        raise ConfigError(f"{file} has no sheet {wanted or 'that is visible'}. Set sheet to one of: {titles}.")
    if len(found) > 1:
        log.warning("%s has several sheets with rows. Only %s is read; set sheet for another.", file, found[0].title)
    return found[0]


def _has_table(sheet: Any) -> bool:
    """A cover sheet has a few lines of text, and no two rows of several cells."""
    return sum(len(row.filled) > 1 for row in islice(_rows(sheet), SAMPLE_ROWS)) > 1


def _rows(sheet: Any) -> Iterator[SheetRow]:
    for number, cells in enumerate(sheet.iter_rows(), 1):
        texts = [_text(cell) for cell in cells]
        while texts and not texts[-1]:
            texts.pop()
        if texts:
            yield SheetRow(number, texts)


def _text(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).lower()
        case int() if re.fullmatch("00+", cell.number_format):  # 7, shown as 007
            return f"{value:0{len(cell.number_format)}}"
        case int() | float():
            return Digits(value)
        case datetime() if value.time() == time() and "h" not in cell.number_format.lower():
            return str(value.date())
    return str(value)


def _pieces(content: Content, rows: Iterator[SheetRow]) -> Iterator[Piece]:
    name, options = content.file.name, content.options
    sample = list(islice(rows, SAMPLE_ROWS + (options.header_line or 0)))
    if (first := find_header(sample, options, ragged=True)) is None:
        return
    header = HeaderRow.of(name, first, sample, options)
    below = (row for row in chain(sample, rows) if row.number > header.number)
    size = _CELLS_IN_A_PIECE // len(header.cells)
    yield _piece(name, header, list(islice(below, size)))
    while some := list(islice(below, size)):
        yield _piece(name, header, some)


def _piece(file: str, header: HeaderRow, rows: Sequence[SheetRow]) -> Piece:
    width = max([len(header.cells), *(len(row.cells) for row in rows)])
    check_width(file, width)
    columns = [[row.cells[at] or None if at < len(row.cells) else None for row in rows] for at in range(width)]
    forms = [Written.NUMBERS if Digits in map(type, cells) else Written.UNTOLD for cells in columns]
    whole = HeaderRow([*header.cells, *[""] * (width - len(header.cells))], header.number)
    numbers = pa.array([row.number for row in rows], pa.int64())
    return whole.piece(numbers, [pa.array(cells, pa.string()) for cells in columns], forms, "row")
