"""Excel workbooks. Each cell has its own type."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime, time
from functools import cache
from itertools import chain, islice
from typing import Any
from zipfile import BadZipFile

import pyarrow as pa

from airflow_incload.core.batch import CHUNK_BYTES, ORIGIN
from airflow_incload.core.errors import ConfigError, IncloadError, require
from airflow_incload.core.run import log
from airflow_incload.sources.cells import Digits, Written, of_values, plain
from airflow_incload.sources.files.content import Content
from airflow_incload.sources.files.formats.header import SAMPLE_ROWS, HeaderRow, SheetRow, find_header
from airflow_incload.sources.records import Broken, Records

# What reading a damaged workbook may raise. SyntaxError is for bad XML.
_DAMAGE = (BadZipFile, zlib.error, OSError, EOFError, LookupError, ValueError, SyntaxError)
_ESCAPE = re.compile("_x(00[01][0-9A-Fa-f]|005F)_")
"""Excel's escape for a control character, or for an underscore that would look like the start of an escape."""


class _Formula(str):
    """A formula whose result was not saved in the workbook."""


def read(content: Content, records: Records) -> None:
    openpyxl = require("openpyxl", "excel")
    with content.copy() as copy:
        try:
            with closing(openpyxl.load_workbook(copy, read_only=True, data_only=True)) as workbook:
                _read(content, _rows(_sheet(content, workbook)), records)
        except IncloadError:
            raise
        except _DAMAGE as error:
            raise content.file.unreadable("an .xlsx workbook", error) from None


def _sheet(content: Content, workbook: Any) -> Any:
    file, wanted, sheets = content.file.name, content.options.sheet, workbook.worksheets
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
    """Whether at least two rows have several cells. A cover sheet has only a few lines of text."""
    return sum(len(row.filled) > 1 for row in islice(_rows(sheet), SAMPLE_ROWS)) > 1


def _rows(sheet: Any) -> Iterator[SheetRow]:
    """The rows that are not empty.

    This uses openpyxl's internal parser, because its public API shows a formula without a result as an empty cell.
    """
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    @cache
    def number_format(style: int) -> str:
        with suppress(IndexError):  # some writers name styles that they do not define
            return str(ReadOnlyCell(sheet, 1, 1, None, style_id=style).number_format)
        return ""

    class Parser(WorkSheetParser):
        def parse_cell(self, element: Any) -> Any:
            cell = super().parse_cell(element)
            if cell["value"] is None and cell["data_type"] != "str" and element.find(FORMULA_TAG) is not None:
                return cell["column"], _Formula(f"={element.findtext(FORMULA_TAG)}")
            return cell["column"], _value(cell["value"], number_format(cell["style_id"] or 0))

    book = sheet.parent
    with sheet._get_source() as xml:
        parser = Parser(xml, sheet._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats)
        for number, cells in parser.parse():
            if filled := {column: value for column, value in cells if value is not None}:
                values = list(map(filled.get, range(1, max(filled) + 1)))
                yield SheetRow(number, ["" if value is None else str(value) for value in values], values)


def _value(value: Any, number_format: str) -> Any:
    match value:
        case str():
            return _ESCAPE.sub(lambda code: chr(int(code[1], 16)), value) or None
        case int() | float() if not isinstance(value, bool):
            if isinstance(value, float) and not (value.is_integer() and abs(value) < 1e16):
                return Digits(value)
            shows_zeros = re.fullmatch("00+", number_format)  # 7, shown as 007
            return f"{int(value):0{len(number_format)}}" if shows_zeros else Digits(int(value))
        case datetime() if value.time() == time() and "h" not in number_format.lower():
            return value.date()
    return plain(value)


def _read(content: Content, rows: Iterator[SheetRow], records: Records) -> None:
    from openpyxl.utils import get_column_letter

    name, options = content.file.name, content.options
    sample = list(islice(rows, SAMPLE_ROWS + (options.header_line or 0)))
    if (first := find_header(name, sample, options)) is None:
        return
    header, waiting, size = HeaderRow(name, first, sample, options), list[SheetRow](), 0
    for row in (row for row in chain(sample, rows) if row.number > header.number):
        if _Formula in map(type, row.values):
            cell = f"{get_column_letter([*map(type, row.values)].index(_Formula) + 1)}{row.number}"
            reason = f"has a formula without a result in {cell}. Open and save the workbook, which computes it"
            records.add(Broken(reason, ",".join(row.cells)), f"{name} row {row.number}")
            continue
        if size >= CHUNK_BYTES:
            _add(content, header, waiting, records)
            waiting, size = [], 0
        waiting.append(row)
        size += sum(map(len, row.cells)) + 32 * max(len(row.cells), len(header.cells))
    _add(content, header, waiting, records)


def _add(content: Content, header: HeaderRow, rows: Sequence[SheetRow], records: Records) -> None:
    header.widen(max((len(row.cells) for row in rows), default=0))
    places = range(len(header.cells))
    texts = [pa.array([row.cells[at] if at < len(row.cells) else "" for row in rows], pa.string()) for at in places]
    origins = content.origins("row", pa.array([row.number for row in rows], pa.int64()))
    origins, kept, *texts = header.data_rows(records, origins, texts, pa.array(range(len(rows)), pa.int64()))
    values = [rows[at].values for at in kept.to_pylist()]
    columns = {
        name: of_values([row[at] if at < len(row) else None for row in values], Written.CELL)
        for at, name in header.named(texts).items()
    }
    records.add_columns(columns, {ORIGIN: origins})
