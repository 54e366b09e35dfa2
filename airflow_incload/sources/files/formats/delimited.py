"""CSV and TSV. Records are checked here first, and Arrow then parses the well-formed ones.

On its own, Arrow would let a stray quote swallow the lines after it, and it reports no line numbers.
"""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, pairwise

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from airflow_incload.core.batch import ORIGIN
from airflow_incload.core.errors import DataError
from airflow_incload.core.prefetch import prefetched
from airflow_incload.core.schema import Kind
from airflow_incload.sources.cells import Cells, Written, guessed
from airflow_incload.sources.files.content import LONGEST_RECORD, Content, count_lines, numbered
from airflow_incload.sources.files.formats.header import SAMPLE_ROWS, HeaderRow, SheetRow, find_header
from airflow_incload.sources.records import Broken, Records

_SAMPLE_BYTES = 2**17
_DELIMITERS = "\t;,|\x01"
_LINE = re.compile(rb"[^\r\n]*+(?:\r\n?|\n|\Z)")
_QUOTED = rb'"(?:[^"]++|"")*+'
_WRITTEN = {",": Written.AMID_COMMAS, ";": Written.AMID_SEMICOLONS}


def read(content: Content, records: Records) -> None:
    if (parser := _sniff(content)) is None:
        _skip_blank_file(content)
        return
    blocks, header = parser.blocks(content), parser.header
    text, written = guessed(Kind.TEXT), _WRITTEN.get(parser.delimiter, Written.FIELD)
    for numbers, arrays, broken in prefetched(blocks) if (content.file.size or 0) > 2**20 else blocks:
        for number, record in broken.items():
            records.add(record, f"{content.file.name} line {number}")
        origins, *arrays = header.data_rows(records, content.origins("line", numbers), arrays)
        named = header.named(arrays).items()
        records.add_columns({name: Cells(arrays[at], text, written=written) for at, name in named}, {ORIGIN: origins})


def _skip_blank_file(content: Content) -> None:
    for block in content.lines():
        if re.search(rf'[^\s"{_DELIMITERS}]', block.decode()):
            raise DataError(f"{content.file.name} has no header where one should be. Check header; nothing was loaded.")
        content.take(len(block))


def _line_at(block: bytes, at: int) -> re.Match[bytes]:
    match = _LINE.match(block, at)
    assert match
    return match


def _sniff(content: Content) -> _Parser | None:
    options, head = content.options, content.peek(_SAMPLE_BYTES)
    sample, delimiter = head.decode(errors="replace"), options.delimiter
    # Excel states the delimiter in a first line such as sep=;
    if stated := re.match(r"sep=(.)\r?\n", sample):
        sample, delimiter = "\n" + sample[stated.end() :], delimiter or stated[1]
    usual = "\t" if content.format == "tsv" else ","
    delimiter = delimiter or _delimiter(_below_titles(sample, options.header_line)) or usual
    rows = _rows(sample, delimiter, SAMPLE_ROWS + (options.header_line or 0))
    if (first := find_header(content.file.name, rows, options)) is None:
        return None
    header, below = HeaderRow(content.file.name, first, rows, options), rows[rows.index(first) + 1 : -1] or rows[-1:]
    # R's write.table quotes the names of the rows, and has no cell for them in the header.
    is_short = all(len(row.cells) == len(header.cells) + 1 and row.cells[-1] for row in below)
    if is_short and re.match(r'".*"\r?\n"', sample):
        header.cells.insert(0, "")
    return _Parser(delimiter, header, first, sample)


def _below_titles(sample: str, header_line: int | None) -> list[str]:
    """The first lines from the header on, with quoted text replaced so that its delimiters do not count."""
    lines = re.sub(r'"[^"]*"', "text", sample).splitlines()[(header_line or 1) - 1 :][:SAMPLE_ROWS]
    lines = [line for line in lines if line.strip()]
    split = [(at, found) for at, line in enumerate(lines) if (found := set(line) & set(_DELIMITERS))]
    if header_line or len(split) < 2 or len(split) * 2 <= len(lines) - split[0][0]:  # few delimiters mean one column
        return lines
    # A title has no delimiter, or none that the next line has.
    breaks = (at for (_, above), (at, found) in pairwise(split[: len(split) // 2 + 1]) if not above & found)
    return lines[next(breaks, split[0][0]) :]


def _delimiter(lines: Sequence[str]) -> str:
    """The delimiter that splits the most lines as it splits the header. Empty if the header has none."""

    def fit(delimiter: str) -> tuple[int, int]:
        count = lines[0].count(delimiter)
        return sum(line.count(delimiter) - count in (0, line.endswith(delimiter)) for line in lines), count

    return max((each for each in _DELIMITERS if lines and each in lines[0]), key=fit, default="")


def _rows(sample: str, delimiter: str, count: int) -> list[SheetRow]:
    reader = csv.reader(io.StringIO(sample, newline=""), delimiter=delimiter)
    rows, number = [], 1
    with suppress(csv.Error):
        for cells in islice(reader, count):
            rows.append(SheetRow(number, cells))
            number = reader.line_num + 1
    return rows


@dataclass
class _BlockRecords:
    """The records of one block, sorted into good and broken. ``end`` is how many bytes they cover."""

    good: list[bytes] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    broken: dict[int, Broken] = field(default_factory=dict)
    end: int = 0


class _Parser:
    def __init__(self, delimiter: str, header: HeaderRow, first: SheetRow, sample: str) -> None:
        self.delimiter, self.header, self.width = delimiter, header, len(header.cells)
        self.header_end = header.number and header.number + count_lines(" ".join(first.cells).encode())
        self.padded = bool(header.number) and self.width > 1 and all(cell[:1] == " " for cell in first.cells[1:])
        """Whether every delimiter is track_cursor by a space."""
        sep = rb"\x%02x" % ord(delimiter)
        self._gap = gap = sep + b" *" * self.padded
        bare = rb'[^"\r\n%s][^\r\n%s]*' % (sep, sep)
        simple = rb'(?:"(?:[^"\r\n]|"")*"|%s|)' % bare
        self._one_to_a_line = (rb"\A(?:%s(?:%s%s)*\r?\n)*\z" % (simple, sep, simple)).decode()
        cell, gap = rb'(?>%s"|%s|)' % (_QUOTED, bare), rb"(?>%s)" % gap
        self._cell = re.compile(rb"(%s)(?:%s|\Z)" % (cell, gap))
        self._record = re.compile(rb"(%s(?:%s%s){%d})(?:\r\n?|\n|\Z)" % (cell, gap, cell, self.width - 1))
        self._any_record = re.compile(rb"(%s(?:%s%s)*+)(?:\r\n?|\n|\Z)" % (cell, gap, cell))
        self._open_quote = re.compile(rb"(?:%s%s)*+%s\Z" % (cell, gap, _QUOTED))
        self.quotes_all = self._quotes_all(sample)

    def _quotes_all(self, sample: str) -> bool:
        """Whether every field is quoted, even numbers. Such a file can write NULL only as an empty quoted field."""
        gap = self._gap.decode()
        bare = rf"(?m)^{gap}|{gap}{gap}|{gap}\r?$|{gap}\d|^\d"
        return bool(re.search(r'"-?[\d.,]*\d"', sample)) and not re.search(bare, re.sub(r'"[^"]*"', "q", sample))

    def blocks(self, content: Content) -> Iterator[tuple[pa.Array, list[pa.Array], dict[int, Broken]]]:
        """For each block: the line numbers and the columns of its good records, and its broken records by line."""
        for block in content.lines():
            above = 0
            for _ in range(self.header_end - content.line + 1):
                above = _line_at(block, above).end()
            content.take(above)
            block, first = block[above:], content.line
            if (arrays := self._parse_regular(block)) is not None:
                content.take(len(block), len(arrays[0]))
                yield numbered(first, len(arrays[0])), arrays, {}
            else:
                records = self._split_records(content, block)
                content.take(records.end)
                arrays = self._parse(b"\n".join([*records.good, b""]))
                yield pa.array(records.numbers, pa.int64()), arrays, records.broken

    def _parse_regular(self, block: bytes) -> list[pa.Array] | None:
        """The fast path, for a block with one good record on each line. Returns None for any other block."""
        if self.padded or not block.endswith(b"\n"):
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
        quote = b'"' in records and '"'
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
        records, at, line = _BlockRecords(), 0, content.line
        while at < len(block):
            if match := self._record.match(block, at):
                records.good.append(self._joined(self._cells(match[1])) if self.padded else match[1])
                records.numbers.append(line)
            elif self._is_unfinished(content, block, at):
                break
            else:
                match = self._add_irregular(block, at, line, records)
            at, line = match.end(), line + count_lines(match[0])
        records.end = at
        return records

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
            if len(cells) > self.width and not any(cells[self.width :]):  # a delimiter ends the line
                records.good.append(self._joined(cells[: self.width]))
                records.numbers.append(line)
                return match
            reason = f"has {len(cells)} field{'s' * (len(cells) > 1)} where the header has {self.width}"
        else:
            match, reason = _line_at(block, at), "has a quote that is not closed, or text after a closing quote"
        if b'\\"' in match[0]:
            reason += """. Write a quote in a value as "" and not as \\", in Spark with the option escape='"'"""
        elif self.width == 1:
            reason += ". The header is one field, so check delimiter"
        records.broken[line] = Broken(reason, match[0].decode().rstrip("\r\n"))
        return match

    def _cells(self, record: bytes) -> list[bytes]:
        cells = []
        for match in self._cell.finditer(record):
            cells.append(match[1])
            if match[1] == match[0]:
                break
        return cells

    def _joined(self, cells: Sequence[bytes]) -> bytes:
        return self.delimiter.encode().join(cells)
