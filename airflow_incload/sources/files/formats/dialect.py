"""Finds a CSV file's delimiter from its first lines.

General sniffers misread files that people often bring: they split one column of names or times at its spaces or colons,
and take the comma in a title or in ``Lee, Ann`` for the delimiter. None of them reports a tie.
"""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from airflow_incload.core.errors import DataError
from airflow_incload.sources.files.options import Options
from airflow_incload.sources.files.table.header import known_header
from airflow_incload.sources.files.table.rows import SAMPLE_ROWS, Look, Row, look_of

DELIMITERS = "\t;,|\x01~^"
_NOT_IN_NAMES = re.compile(r"[^\w./()\[\]'\"-]")
_SELDOM_IN_VALUES = "\t\x01"


def sample_rows(sample: str, delimiter: str, options: Options) -> list[Row]:
    if escape := options.escape:  # csv.reader would drop an escape before an ordinary character
        protected = f'"\r\n{escape}{delimiter}'
        sample = re.sub(
            f"{re.escape(escape)}(.)", lambda pair: pair[0] if pair[1] in protected else escape + pair[0], sample
        )
    reader = csv.reader(io.StringIO(sample, newline=""), delimiter=delimiter, escapechar=options.escape)
    rows: list[Row] = []
    number = 1
    wanted = SAMPLE_ROWS + (options.header_line or 0)
    with suppress(csv.Error):
        for cells in reader:
            if cells:
                rows.append(Row(number, cells, reader.line_num, len(cells)))
            if len(rows) == wanted:
                break
            number = reader.line_num + 1
    return rows


@dataclass(frozen=True)
class _Split:
    """How one candidate delimiter would split the lines."""

    delimiter: str
    fields: int
    lines: frozenset[int]
    """The indexes of the lines that have that many fields."""

    @property
    def cells(self) -> int:
        return (self.fields - 1) * len(self.lines)


def find_delimiter(file: str, sample: str, usual: str, options: Options) -> str:
    """The file's delimiter. ``usual`` is returned for a file of one column."""
    lines = _lines(sample, options)
    present = [each for each in DELIMITERS if any(each in line for line in lines)]
    if options.known_names:
        for delimiter in dict.fromkeys([usual, *present]):
            header = known_header(sample_rows(sample, delimiter, options), options.known_names)
            if header and len(header.filled) > 1:
                return delimiter
        if len(options.known_names) == 1 and known_header(sample_rows(sample, usual, options), options.known_names):
            return usual
    splits = [_split(lines, delimiter) for delimiter in present]
    splits = [split for split in splits if _is_plausible(split, lines, options)]
    if not splits:
        rows = sample_rows(sample, usual, options)
        below = (row for row in rows if row.filled and row.number >= (options.header_line or 0))
        _check_one_column(file, [usual.join(row.cells) for row in below], options)
        return usual
    return _likeliest(file, splits, lines, options)


def _lines(sample: str, options: Options) -> list[str]:
    """The first lines that are not blank, with quoted text replaced so that its delimiters do not count."""
    if options.escape:
        sample = re.sub(f"{re.escape(options.escape)}.", "x", sample)
    unquoted = re.sub(r'"[^"]*"', '""', sample)
    most_lines = 2 * SAMPLE_ROWS + (options.header_line or 0)
    lines = re.split(r"\r\n?|\n", unquoted, maxsplit=most_lines)
    if options.header_line:
        lines = lines[options.header_line - 1 :]
    return [line for line in lines if line.strip()][:SAMPLE_ROWS]


def _split(lines: Sequence[str], delimiter: str) -> _Split:
    counts = [line.count(delimiter) for line in lines]
    tally = Counter(filter(None, counts))
    usual = max(tally, key=lambda count: (tally[count], count))

    def fits(at: int) -> bool:
        if counts[at] == usual + 1:
            return lines[at].endswith(delimiter)
        return counts[at] == usual

    return _Split(delimiter, usual + 1, frozenset(filter(fits, range(len(lines)))))


def _is_plausible(split: _Split, lines: Sequence[str], options: Options) -> bool:
    if options.column_names:
        return len(options.column_names) > 1
    if split.delimiter in lines[0]:
        return split.delimiter not in "~^" or len(split.lines) * 2 > len(lines)
    if options.header_line or len(split.lines) < 2:
        return False
    # The first line may be a title. But a character that only a few lines have is part of one column's values.
    return split.fields > 2 or len(split.lines) * 2 > len(lines) - min(split.lines)


def _likeliest(file: str, splits: list[_Split], lines: Sequence[str], options: Options) -> str:
    if options.column_names:
        splits = [split for split in splits if split.fields == len(options.column_names)] or splits
    # Prose above the table has commas too, but a space follows each of those.
    unspaced = [split for split in splits if not all(_is_punctuation(split.delimiter, lines[at]) for at in split.lines)]
    recurring = [split for split in unspaced if len(split.lines) > 1]
    best = max(recurring or splits, key=lambda split: split.cells)
    rivals = [split for split in splits if len(split.lines & best.lines) * 2 >= len(best.lines)]
    shared = frozenset.intersection(*(split.lines for split in rivals))
    if len(rivals) == 1 or not shared or len(lines) == 1:
        return best.delimiter
    # The values may all have a decimal comma or be lists, but the header above them has only the delimiter.
    first = min(shared)
    for line in reversed(lines[: first + 1]):
        narrowed = [split for split in rivals if split.delimiter in line]
        if len(narrowed) < len(rivals):
            rivals = narrowed or rivals
            break
    rivals = [split for split in rivals if split.delimiter in _SELDOM_IN_VALUES] or rivals
    rivals = [split for split in rivals if not _is_punctuation(split.delimiter, lines[first])] or rivals
    most_lines = max(len(split.lines) for split in rivals)
    rivals = [split for split in rivals if len(split.lines) == most_lines]
    if len(rivals) > 1:
        choices = " or ".join(repr(split.delimiter) for split in rivals)
        raise _ambiguity_error(file, f"may be separated by {choices}", lines[first], options)
    return rivals[0].delimiter


def _is_punctuation(delimiter: str, line: str) -> bool:
    return line.count(delimiter) == line.count(f"{delimiter} ")


def _check_one_column(file: str, lines: Sequence[str], options: Options) -> None:
    """Refuse to read a file as one column if some character splits the header and every row into equally many parts."""
    if len(lines) < 2 or options.column_names:
        return
    for delimiter in dict.fromkeys(_NOT_IN_NAMES.findall(lines[0])):
        names, *rows = (line.split(None if delimiter == " " else delimiter) for line in lines)
        if len(names) < 2 or any(len(row) != len(names) for row in rows):
            continue
        # "full name" above "Ann Lee" is one column, and so is "Last, first" above "Lee, Ann".
        columns = zip(*rows, strict=True)
        has_values = any(all(look_of(cell) is not Look.WORD for cell in column) for column in columns)
        is_words = all(look_of(name) is Look.WORD for name in names)
        may_be_prose = delimiter == " " or (delimiter in DELIMITERS and _is_punctuation(delimiter, lines[0]))
        is_clearly_table = has_values and len(names) > 2
        if not is_words or (may_be_prose and not is_clearly_table):
            continue
        if delimiter in DELIMITERS or not delimiter.isascii():
            cause = "is inside quotes around each whole line" if delimiter.isascii() else "is not ASCII"
            raise DataError(
                f"The fields of {file} may be separated by {delimiter!r}, which {cause}. Save the file as plain CSV, "
                "or set delimiter to ',' to load it as one column; nothing was loaded."
            )
        raise _ambiguity_error(
            file, f"may be separated by {delimiter!r}, or be one column, as with ','", lines[0], options
        )


def _ambiguity_error(file: str, what: str, line: str, options: Options) -> DataError:
    example = "" if options.columns.hidden else f" One line is {line[:80]!r}."
    return DataError(f"The fields of {file} {what}.{example} Set delimiter; nothing was loaded.")
