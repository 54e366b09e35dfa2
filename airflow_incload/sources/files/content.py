"""One pass over a file's content, which tracks the length and digest of the part that was consumed."""

from __future__ import annotations

import codecs
import hashlib
import json
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.errors import DataError, TransientError
from airflow_incload.core.run import Run
from airflow_incload.sources.files.listing import File
from airflow_incload.sources.files.options import Options
from airflow_incload.sources.files.state import Prefix

LONGEST_RECORD = 64 * 2**20
_BY_LINE = ("csv", "tsv", "jsonl")
_BINARY = ("parquet", "excel")
_LINE_ENDS = (b"\n", b"\r")
_WRITE_BUFFER = 4096


def count_lines(text: bytes) -> int:
    """A line ends in LF, CR LF or CR."""
    returns = text.count(b"\r") - text.count(b"\r\n") if b"\r" in text else 0
    return text.count(b"\n") + returns


def numbered(first: int, count: int) -> pa.Array:
    return pc.cumulative_sum(pa.repeat(1, count), start=first - 1)


class Content:
    """A file's content, unzipped and with text as UTF-8 without a byte-order mark. So gzipping keeps the digest.

    :param start: The part that was loaded before, which ``lines`` skips.
    :param waits: Whether a last line that may be half written is left for a later run.
    :param replaced_by: The keys by which a later load would replace a half-written row. Empty if it would not.
    :param cursor: The column that decides whether such a row is replaced.
    """

    def __init__(
        self,
        run: Run,
        file: File,
        options: Options,
        *,
        start: Prefix | None = None,
        waits: bool = False,
        replaced_by: Collection[str] = (),
        cursor: str | None = None,
    ) -> None:
        self.run = run
        self.file = file
        self.options = options
        self.start = start
        self.waits = waits
        self._keys = replaced_by
        self.needed_columns = [*replaced_by, cursor] if cursor else list(replaced_by)
        self._is_replaceable = False
        self.format = options.format_of(file.name)
        self.line = 1
        """The number of the first line not yet taken."""
        self.at_end = False
        self.is_tail = False
        """Whether the file has grown since a load that ended with a whole line."""
        self._blocks = self._read()
        self._buffer = b""
        self._hash = hashlib.sha256()
        self._length = 0
        self._last = b"\n"
        self._mid_character = False

    @property
    def prefix(self) -> Prefix:
        return Prefix(self._hash.hexdigest()[:16], self._length)

    @property
    def is_by_line(self) -> bool:
        return self.format in _BY_LINE

    @property
    def lines_taken(self) -> int:
        """How many lines were consumed, counting a last one without a line end. 0 if the format is not read by line."""
        if not self.is_by_line:
            return 0
        return self.line - 1 if self._last in _LINE_ENDS else self.line

    @property
    def has_unread_tail(self) -> bool:
        return bool(self._buffer) or self._mid_character

    @cached_property
    def may_grow(self) -> bool:
        return self.waits and self.file.is_recent()

    def from_beginning(self) -> Content:
        """Another pass over the same file."""
        return Content(self.run, self.file, self.options, waits=self.waits)

    def note_columns(self, names: Sequence[str]) -> None:
        """Note whether a later load would correct a line that is cut off in its last field.

        That works only if the last field is neither a key nor the cursor.
        """
        find = self.options.columns.find
        whole = names[:-1]
        self._is_replaceable = bool(self._keys) and all(find(name, whole) for name in self.needed_columns)

    def origins(self, unit: str, numbers: pa.Array) -> pa.Array:
        return pc.binary_replace_slice(numbers.cast(pa.string()), 0, 0, f"{self.file.name} {unit} ")

    def _read(self) -> Iterator[bytes]:
        blocks = self.file.blocks()
        if self.format in _BINARY:
            yield from blocks
            return
        first = next(blocks, b"")
        # detect_encoding tells UTF-8, UTF-16 and UTF-32 apart, with or without a byte-order mark.
        encoding = json.detect_encoding(first) if self.options.encoding == "utf-8" else self.options.encoding
        decoder = codecs.getincrementaldecoder(encoding)()
        try:
            yield decoder.decode(first).removeprefix("\ufeff").encode()
            yield from (decoder.decode(block).encode() for block in blocks)
            self._mid_character = bool(decoder.getstate()[0])
            decoder.decode(b"", final=self._mid_character and not self.may_grow)
        except UnicodeError as error:
            before = error.object[: error.start] if isinstance(error, UnicodeDecodeError) else b""
            raise DataError(
                f"{self.file.name} line {self.line + count_lines(self._buffer + before)} is not "
                f"{self.options.encoding} text. Set encoding to the file's own, such as 'cp1252'; nothing was loaded."
            ) from None

    def _fill(self) -> bool:
        self.run.check()
        if (block := next(self._blocks, None)) is None:
            return False
        self._buffer += block
        return True

    def peek(self, size: int) -> bytes:
        while len(self._buffer) < size and self._fill():
            pass
        return self._buffer[:size]

    def take(self, size: int, lines: int | None = None) -> bytes:
        """Consume ``size`` bytes. ``lines`` is the number of line ends in them, if the caller has counted them."""
        taken = self._buffer[:size]
        self._buffer = self._buffer[size:]
        self._hash.update(taken)
        self._length += len(taken)
        self.line += lines or count_lines(taken)
        if self._last == b"\r" and taken[:1] == b"\n":  # this line end was counted at its CR
            self.line -= 1
        self._last = taken[-1:] or self._last
        return taken

    def _skip_to(self, length: int) -> None:
        while self._length < length and self.peek(1):
            self.take(length - self._length)

    def skip_lines(self, count: int) -> None:
        """Consume the first ``count`` lines, with their line ends."""
        while self.line <= count and self.peek(2):
            lines = self._buffer.splitlines(keepends=True)
            whole = lines[:-1] if self._fill() else lines  # the last may go on in the next block
            self.take(sum(map(len, whole[: count - self.line + 1])))

    def matches_up_to(self, prefix: Prefix) -> bool:
        """Consume up to the prefix's end, and tell whether the file begins with it."""
        self._skip_to(prefix.length)
        return self.prefix == prefix

    def longest_match(self, prefixes: Iterable[Prefix]) -> tuple[Prefix | None, bool]:
        """The longest of the prefixes that this file begins with, and whether the file has more after it."""
        found: tuple[Prefix | None, bool] = None, True
        for prefix in sorted(prefixes, key=lambda prefix: prefix.length):
            self._skip_to(prefix.length)
            following = self.peek(1)
            between_lines = self.is_by_line and (self._last in _LINE_ENDS or following in _LINE_ENDS)
            if self.prefix == prefix and (between_lines or not following):
                found = prefix, bool(following)
        return found

    def lines(self) -> Iterator[bytes]:
        """Blocks of whole lines. Whatever the caller does not ``take`` from a block begins the next one."""
        if self.start:
            if not self.matches_up_to(self.start):
                raise TransientError(f"{self.file.name} was rewritten while it was being read; nothing was loaded.")
            self.is_tail = self._last in _LINE_ENDS
        self._fill()
        while not self.at_end:
            if len(self._buffer) > LONGEST_RECORD:
                raise self.too_long()
            ready = len(self._buffer)
            self.at_end = not self._fill()
            takes_all = self.at_end and not self._ends_in_mid_line()
            end = ready if takes_all else _end_of_lines(self._buffer, ready)
            if end:
                yield self._buffer[:end]

    def _ends_in_mid_line(self) -> bool:
        """Whether to leave a last line that has no line end for a later run. The parser may also decide so."""
        if self._buffer[-1:] in (b"", *_LINE_ENDS):
            return False
        # A JSON object shows where it ends. A CSV line that is cut in its last field looks whole.
        may_be_cut = self.format != "jsonl" and self._last_line_may_be_cut()
        return (self._mid_character or may_be_cut) and self.may_grow

    def _last_line_may_be_cut(self) -> bool:
        size = self._length + len(self._buffer)
        ends_on_full_buffer = size % _WRITE_BUFFER == 0
        is_only_line = not self._length and not _end_of_lines(self._buffer, len(self._buffer))
        is_header = is_only_line and not self.options.column_names
        would_stay_cut = self.file.may_look_whole and not self._is_replaceable
        return self.is_tail or ends_on_full_buffer or is_header or would_stay_cut

    def too_long(self) -> DataError:
        return DataError(
            f"{self.file.name} has a record of over {LONGEST_RECORD // 2**20} MiB, or one that never ends. "
            "Check format, or split the record; nothing was loaded."
        )

    def texts(self) -> Iterator[str]:
        """The whole content as pieces of text, which may end in the middle of a line."""
        return codecs.iterdecode(self._rest(), "utf-8")

    def _rest(self) -> Iterator[bytes]:
        while self.peek(1):
            yield self.take(len(self._buffer))

    @contextmanager
    def copy(self) -> Iterator[IO[bytes]]:
        """The whole content in a temporary file, for formats that need to seek."""
        with tempfile.TemporaryFile() as copy:
            copy.writelines(self._rest())
            copy.seek(0)
            yield copy


def _end_of_lines(text: bytes, before: int) -> int:
    """The place after the last line end in ``text[:before]``, or 0 if there is none."""
    last = text.rfind(b"\n", 0, before)
    if last < 0:
        last = text.rfind(b"\r", 0, max(before - 1, 0))  # a CR at the very end may be half of a CR LF
    return last + 1
