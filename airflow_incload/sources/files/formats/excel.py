"""Excel workbooks. Each cell has its own type."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError
from zipfile import BadZipFile

import pyarrow as pa

from airflow_incload.core.batch import CHUNK_BYTES
from airflow_incload.core.errors import ConfigError, IncloadError, require
from airflow_incload.core.run import log
from airflow_incload.sources.cells import Written, of_values
from airflow_incload.sources.files.content import Content
from airflow_incload.sources.files.formats.sheet import SheetReader, SheetRow
from airflow_incload.sources.files.formats.workbook import LONGEST_ROW, Sheet, Workbook
from airflow_incload.sources.files.table.blocks import BrokenRow, RowBlock
from airflow_incload.sources.files.table.header import find_header
from airflow_incload.sources.files.table.rows import SAMPLE_ROWS, Row
from airflow_incload.sources.files.table.table import FileTable
from airflow_incload.sources.records import Broken, Records

# What reading a damaged workbook may raise. zipfile raises RuntimeError for a password or a feature that it lacks.
_BAD_ZIP_OR_XML = (BadZipFile, zlib.error, ExpatError, ParseError)
_DAMAGE = (*_BAD_ZIP_OR_XML, OSError, EOFError, LookupError, ValueError, OverflowError, RuntimeError)
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_CELL_BYTES = 32


def read(content: Content, records: Records) -> None:
    require("openpyxl", "excel")
    if content.peek(len(_COMPOUND_FILE)) == _COMPOUND_FILE:
        reason = "it is an old .xls file, or has a password. Save it as .xlsx without one"
        raise content.file.unreadable("an .xlsx workbook", reason)
    with content.copy() as copy:
        try:
            _read(content, copy, records)
        except IncloadError:
            raise
        except _DAMAGE as error:
            raise content.file.unreadable("an .xlsx workbook", error) from None


def _read(content: Content, copy: IO[bytes], records: Records) -> None:
    reader = SheetReader(Workbook(content, copy))
    sheet = _chosen_sheet(content, reader)
    sample = _sample(reader.rows(sheet), SAMPLE_ROWS + (content.options.header_line or 0))
    header = find_header(content.file.name, sample, content.options)
    if header is None:
        return
    table = FileTable(content, header, sample)

    def blocks() -> Iterator[RowBlock]:
        return _blocks((row for row in reader.rows(sheet) if row.number > table.header_end), len(table.cells))

    table.read(blocks(), blocks, records)


def _chosen_sheet(content: Content, reader: SheetReader) -> Sheet:
    file = content.file.name
    wanted = content.options.sheet
    sheets = reader.workbook.sheets
    if wanted:
        found = [sheet for sheet in sheets if sheet.title.lower() == wanted.lower()]
    else:
        visible = [sheet for sheet in sheets if sheet.is_visible]
        found = [sheet for sheet in visible if _has_table(reader.rows(sheet))] or visible[:1]
    if not found:
        titles = ", ".join(sheet.title for sheet in sheets)
        raise ConfigError(f"{file} has no sheet {wanted or 'that is visible'}. Set sheet to one of: {titles}.")
    if len(found) > 1:
        log.warning("%s has several sheets with rows. Only %s is read; set sheet for another.", file, found[0].title)
    return found[0]


def _has_table(rows: Iterable[SheetRow]) -> bool:
    """Whether at least two rows have several cells. A cover sheet has only a few lines of text."""
    wide_rows = [row for row in _sample(rows, SAMPLE_ROWS) if len(row.filled) > 1]
    return len(wide_rows) > 1


def _sample(rows: Iterable[SheetRow], count: int) -> list[Row]:
    sample = []
    size = 0
    for row in rows:
        sample.append(row.as_text())
        size += row.size
        if len(sample) >= count or size > LONGEST_ROW:
            break
    return sample


def _blocks(rows: Iterable[SheetRow], width: int) -> Iterator[RowBlock]:
    """The rows in blocks. There is at least one block, so that a table without rows still gets its columns."""
    waiting: list[SheetRow] = []
    columns: set[int] = set()
    size = 0
    for row in rows:
        waiting.append(row)
        columns.update(row.values)
        size += row.size
        cell_count = len(waiting) * max(width, len(columns))
        if size + _CELL_BYTES * cell_count >= CHUNK_BYTES:
            yield _block(waiting, columns)
            waiting = []
            columns = set()
            size = 0
    yield _block(waiting, columns)


def _block(rows: Sequence[SheetRow], columns: set[int]) -> RowBlock:
    good = [row.values for row in rows if not row.uncomputed]
    numbers = pa.array([row.number for row in rows if not row.uncomputed], pa.int64())
    cells = {at: of_values([values.get(at) for values in good], Written.CELL) for at in sorted(columns)}
    return RowBlock(numbers, cells, [_broken(row) for row in rows if row.uncomputed])


def _broken(row: SheetRow) -> BrokenRow:
    text = row.as_text()
    reason = f"has a formula without a result in {row.uncomputed}. Open and save the workbook, which computes it"
    return BrokenRow(text, Broken(reason, ",".join(text.cells)))
