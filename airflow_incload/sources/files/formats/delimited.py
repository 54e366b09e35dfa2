"""CSV and TSV. Records are checked here first, and Arrow then parses the well-formed ones.

On its own, Arrow would let a stray quote swallow the lines after it, and it reports no line numbers.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from airflow_incload.core.errors import DataError
from airflow_incload.core.prefetch import prefetched
from airflow_incload.core.schema import Kind
from airflow_incload.core.words import counted
from airflow_incload.sources.cells import Cells, Written, guessed
from airflow_incload.sources.files.content import LONGEST_RECORD, Content, count_lines, numbered
from airflow_incload.sources.files.formats.dialect import DELIMITERS, find_delimiter, sample_rows
from airflow_incload.sources.files.table.blocks import BrokenRow, RowBlock
from airflow_incload.sources.files.table.header import find_header
from airflow_incload.sources.files.table.rows import Row
from airflow_incload.sources.files.table.table import FileTable
from airflow_incload.sources.records import Broken, Records

_SAMPLE_BYTES = 2**17
_MOST_FIELDS = 16_384
"""A spreadsheet may save every column of a sheet, so this many fields are allowed. Most of them must be empty."""
_MOST_CELLS = 2**22
_MOST_BROKEN = 10_000
"""The most broken records in one block."""
_LINE = re.compile(rb"[^\r\n]*+(?:\r\n?|\n|\Z)")
_BLANK_LINES = re.compile(rb"[ \t\r\n]*[\r\n]")
_WEB_PAGE = re.compile(r"\s*<(!doctype html|html[\s>]|head>|\?xml )", re.IGNORECASE)
_WRITTEN = {",": Written.AMID_COMMAS, ";": Written.AMID_SEMICOLONS}


def read(content: Content, records: Records) -> None:
    sample, delimiter = _sample_and_delimiter(content)
    rows = sample_rows(sample, delimiter, content.options)
    header = find_header(content.file.name, rows, content.options)
    if header is None:
        _skip_blank_file(content)
        return
    if len(header.cells) > _MOST_FIELDS:
        raise DataError(
            f"{content.file.name} line {header.number} has over {_MOST_FIELDS:,} fields. "
            "Check format and delimiter; nothing was loaded."
        )
    is_padded = not content.options.column_names and _is_padded(header)
    if not content.options.column_names and _lacks_cell_for_row_names(header, rows, sample):
        header = replace(header, cells=["", *header.cells])
    table = FileTable(content, header, rows)
    content.note_columns(table.cells)
    parser = _Parser(delimiter, content.options.escape, table, is_padded, sample)
    blocks = parser.blocks(content)
    is_large = (content.file.size or 0) > 2**20
    with prefetched(blocks) if is_large else nullcontext(blocks) as parsed:
        table.read(parsed, lambda: parser.blocks(content.from_beginning()), records)


def _sample_and_delimiter(content: Content) -> tuple[str, str]:
    sample = content.peek(_SAMPLE_BYTES).decode(errors="replace")
    if _WEB_PAGE.match(sample) and not (content.options.header_line or content.options.column_names):
        raise content.file.unreadable(content.format.upper(), "it is an HTML or XML page")
    delimiter = content.options.delimiter
    # Excel states the delimiter in a first line such as sep=;
    if stated := re.match(r'"?sep=([^"\r\n\x80-\U0010ffff])"?\r?\n', sample):
        sample = "\n" + sample[stated.end() :]
        delimiter = delimiter or stated[1]
    usual = "\t" if content.format == "tsv" else ","
    return sample, delimiter or find_delimiter(content.file.name, sample, usual, content.options)


def _is_padded(header: Row) -> bool:
    """Whether a space follows every delimiter."""
    return len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])


def _lacks_cell_for_row_names(header: Row, rows: Sequence[Row], sample: str) -> bool:
    """Whether the file looks like R's write.table, which quotes row names and gives them no cell in the header."""
    below = rows[rows.index(header) + 1 : -1] or rows[-1:]  # the sample may end inside its last row
    is_short = all(len(row.cells) == len(header.cells) + 1 and row.cells[-1] for row in below)
    return is_short and bool(re.match(r'".*"\r?\n"', sample))


def _skip_blank_file(content: Content) -> None:
    for block in content.lines():
        if re.search(rf'[^\s"{DELIMITERS}]', block.decode()):
            raise DataError(f"{content.file.name} has no header where one should be. Check header; nothing was loaded.")
        content.take(len(block))


def _line_at(block: bytes, at: int) -> re.Match[bytes]:
    match = _LINE.match(block, at)
    assert match
    return match


@dataclass
class _BlockRecords:
    """The records of one block, sorted into good and broken. ``end`` is how many bytes they cover."""

    good: list[bytes] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    broken: list[BrokenRow] = field(default_factory=list)
    end: int = 0
    is_full: bool = False
    """Whether parsing stopped before the end of the block, so that these records fit in memory."""


class _Parser:
    def __init__(self, delimiter: str, escape: str | None, table: FileTable, is_padded: bool, sample: str) -> None:
        self.delimiter = delimiter
        self.header_end = table.header_end
        self.padded = is_padded
        self.width = len(table.cells)
        self._named_width = max((at for at, cell in enumerate(table.cells, 1) if cell), default=self.width)
        self._escape = escape.encode() if escape else None
        sep = rb"\x%02x" % ord(delimiter)
        gap = sep + b" *" if is_padded else sep
        self._gap = gap
        quoted = rb'"(?:[^"]++|"")*+'
        bare = rb'[^"\r\n%s][^\r\n%s]*' % (sep, sep)
        simple = rb'(?:"(?:[^"\r\n]|"")*"|%s|)' % bare
        self._one_to_a_line = (rb"\A(?:%s(?:%s%s)*\r?\n)*\z" % (simple, sep, simple)).decode()
        if escape:
            mark = rb"\x%02x" % ord(escape)
            escaped = rb'%s(?:\r\n|["\r\n%s%s])?' % (mark, mark, sep)
            quoted = rb'"(?:[^"%s]++|""|%s)*+' % (mark, escaped)
            bare = rb'(?!")(?:[^\r\n%s%s]++|%s)++' % (sep, mark, escaped)
            self._escaped = re.compile(rb'%s(["\r\n%s%s])' % (mark, mark, sep))
            self._escaped_or_doubled = re.compile(rb'%s|"(")' % self._escaped.pattern)
        cell = rb'(?>%s"|%s|)' % (quoted, bare)
        gap = rb"(?>%s)" % gap
        self._cell = re.compile(rb"(%s)(?:%s|\Z)" % (cell, gap))
        self._record = re.compile(rb"(%s(?:%s%s){%d})(?:\r\n?|\n|\Z)" % (cell, gap, cell, self.width - 1))
        self._any_record = re.compile(rb"(%s(?:%s%s){0,%d}+)(?:\r\n?|\n|\Z)" % (cell, gap, cell, _MOST_FIELDS))
        self._open_quote = re.compile(rb"(?:%s%s)*+%s\Z" % (cell, gap, quoted))
        self.quotes_all = self._quotes_all(sample)

    def _quotes_all(self, sample: str) -> bool:
        """Whether every field is quoted, even numbers. Such a file can write NULL only as an empty quoted field."""
        gap = self._gap.decode()
        bare = rf"(?m)^{gap}|{gap}{gap}|{gap}\r?$|{gap}\d|^\d"
        if not re.search(r'"-?[\d.,]*\d"', sample):  # no number is quoted
            return False
        without_quoted = re.sub(r'"[^"]*"', "q", sample)
        return not re.search(bare, without_quoted)

    def blocks(self, content: Content) -> Iterator[RowBlock]:
        for block in content.lines():
            above = 0
            for _ in range(self.header_end - content.line + 1):
                above = _line_at(block, above).end()
            content.take(above)
            block = block[above:]
            first = content.line
            if (arrays := self._parse_regular(block)) is not None:
                content.take(len(block), len(arrays[0]))
                yield self._block(numbered(first, len(arrays[0])), arrays, [])
            else:
                yield from self._irregular_blocks(content, block)

    def _irregular_blocks(self, content: Content, block: bytes) -> Iterator[RowBlock]:
        while True:
            records = self._split_records(content, block)
            content.take(records.end)
            arrays = self._parse(b"\n".join([*records.good, b""]))
            yield self._block(pa.array(records.numbers, pa.int64()), arrays, records.broken)
            if not records.is_full:
                return
            block = block[records.end :]

    def _block(self, numbers: pa.Array, arrays: Sequence[pa.Array], broken: Sequence[BrokenRow]) -> RowBlock:
        text = guessed(Kind.TEXT)
        written = _WRITTEN.get(self.delimiter, Written.FIELD)
        return RowBlock(numbers, {at: Cells(array, text, written=written) for at, array in enumerate(arrays)}, broken)

    def _parse_regular(self, block: bytes) -> list[pa.Array] | None:
        """The fast path, for a block with one good record on each line. Returns None for any other block."""
        if self.padded or not block.endswith(b"\n") or (self._escape and self._escape in block):
            return None
        lines = max(block.count(b"\n"), block.count(b"\r"))
        if lines * self.width > 2 * len(block):  # Arrow would make a whole row of each blank line
            return None
        if b'"' in block and not pc.match_substring_regex(pa.array([block]), self._one_to_a_line).true_count:
            return None
        try:
            return self._parse(block)
        except pa.ArrowInvalid:
            return None

    def _parse(self, records: bytes) -> list[pa.Array]:
        names = [str(at) for at in range(self.width)]
        if not records:
            return [pa.array([], pa.string())] * self.width
        # Arrow parses faster with quoting turned off.
        quote = '"' if b'"' in records else False
        table = arrow_csv.read_csv(
            pa.BufferReader(b"\n" + records),  # the blank line keeps Arrow from dropping a leading byte-order mark
            arrow_csv.ReadOptions(column_names=names, skip_rows=1, use_threads=False, block_size=len(records) + 2),
            arrow_csv.ParseOptions(delimiter=self.delimiter, quote_char=quote, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=self.quotes_all,
                check_utf8=False,
            ),
        )
        return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]

    def _split_records(self, content: Content, block: bytes) -> _BlockRecords:
        records = _BlockRecords()
        at = 0
        line = content.line
        while at < len(block) and not records.is_full:
            if self._escape and self._ends_in_escaped_break(content, block, at):
                break
            if match := _BLANK_LINES.match(block, at):
                pass
            elif match := self._record.match(block, at):
                records.good.append(self._in_standard_form(match[1]))
                records.numbers.append(line)
            elif self._is_unfinished(content, block, at):
                break
            else:
                match = self._add_irregular(block, at, line, records)
            at = match.end()
            line = line + count_lines(match[0])
            records.is_full = len(records.good) * self.width > _MOST_CELLS or len(records.broken) > _MOST_BROKEN
        records.end = at
        return records

    def _ends_in_escaped_break(self, content: Content, block: bytes, at: int) -> bool:
        match = self._any_record.match(block, at)
        if not (match and match[1].endswith((b"\n", b"\r")) and match.end(1) == len(block)):
            return False
        return not content.at_end or content.may_grow

    def _is_unfinished(self, content: Content, block: bytes, at: int) -> bool:
        """Whether the rest of a record is in the next block, or is yet to be written."""
        if not content.at_end:
            return len(block) - at < LONGEST_RECORD // 4 and bool(self._open_quote.match(block, at))
        mid_line = not block.endswith((b"\n", b"\r"))
        if mid_line and _line_at(block, at).end() == len(block):
            return content.may_grow
        return (mid_line or content.is_tail) and bool(self._open_quote.match(block, at)) and content.may_grow

    def _add_irregular(self, block: bytes, at: int, line: int, records: _BlockRecords) -> re.Match[bytes]:
        if match := self._any_record.match(block, at):
            cells = self._cells(match[1])
            if not any(cell.strip(b'" \t\x1a') for cell in cells):
                return match
            if len(cells) >= self._named_width and not any(cells[self.width :]):  # only empty fields differ
                missing = [b""] * (self.width - len(cells))
                records.good.append(self._joined([*cells[: self.width], *missing]))
                records.numbers.append(line)
                return match
            reason = f"has {counted(len(cells), 'field')} where the header has {self.width:,}"
        else:
            match = _line_at(block, at)
            reason = "has a quote that is not closed, or text after a closing quote"
            if b'"' not in match[0]:
                reason = f"has over {_MOST_FIELDS:,} fields"
        raw = match[0].decode().rstrip("\r\n")
        records.broken.append(BrokenRow(self._as_row(line, raw), Broken(reason + self._advice(raw), raw)))
        return match

    def _advice(self, raw: str) -> str:
        if not self._escape and ('\\"' in raw or f"\\{self.delimiter}" in raw):
            return ". If a backslash protects the quotes or delimiters in its values, set the option escape to it"
        if self.width == 1:
            return ". The header is one field, so check delimiter"
        return ""

    def _as_row(self, line: int, raw: str) -> Row:
        """The start of a broken record as a row, which is enough to tell whether it is a footer."""
        start = raw[:1000].replace("\r", " ").replace("\n", " ")
        cells = next(csv.reader([start], delimiter=self.delimiter), [])
        if not "".join(cells).strip():
            cells = ["?"]  # a blank row would be passed over
        return Row(line, cells, last_line=line + raw.count("\n"), is_broken=True)

    def _cells(self, record: bytes) -> list[bytes]:
        cells = []
        for match in self._cell.finditer(record):
            cells.append(match[1])
            if match[1] == match[0]:
                break
        return cells

    def _in_standard_form(self, record: bytes) -> bytes:
        """The record without padding and escapes, which Arrow would read differently."""
        has_escapes = self._escape and self._escape in record
        return self._joined(self._cells(record)) if self.padded or has_escapes else record

    def _joined(self, cells: Sequence[bytes]) -> bytes:
        if self._escape:
            cells = [self._unescaped(cell) for cell in cells]
        return self.delimiter.encode().join(cells)

    def _unescaped(self, cell: bytes) -> bytes:
        """The cell with standard CSV quoting.

        An escape that protects nothing is kept, as in ``\\N`` and ``C:\\data``.
        """
        if cell.startswith(b'"'):
            value = self._escaped_or_doubled.sub(rb"\1\2", cell[1:-1])
        elif self._escaped.search(cell):
            value = self._escaped.sub(rb"\1", cell)
        else:
            return cell
        return b'"' + value.replace(b'"', b'""') + b'"'
