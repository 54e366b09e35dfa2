"""One pass over a file's content, which keeps count of how much was taken."""

from __future__ import annotations

import codecs
import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.errors import DataError, TransientError
from airflow_incload.core.run import Run
from airflow_incload.sources.files.listing import File
from airflow_incload.sources.files.options import Options
from airflow_incload.sources.files.state import Mark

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
    """Text is seen as UTF-8 without a byte-order mark, so zipping a file does not change its content."""

    def __init__(self, run: Run, file: File, options: Options, *, patient: bool, replaceable: bool) -> None:
        """A ``patient`` pass leaves a last line that may be half written for a later run.

        :param replaceable: A row that is loaded cut short would be replaced by the whole one.
        """
        self.run, self.file, self.options, self.patient, self.replaceable = run, file, options, patient, replaceable
        self.format = options.format_of(file.name)
        self.start: Mark | None = None
        """``lines`` begins here."""
        self.line = 1
        """The number of the first line not yet taken."""
        self.at_end = False
        self.is_tail = False
        """The file has grown since a load that ended with a whole line."""
        self._blocks = self._read()
        self._buffer = b""
        self._hash = hashlib.sha256()
        self._length = 0
        self._last = b"\n"
        self._mid_character = False

    @property
    def mark(self) -> Mark:
        return Mark(self._hash.hexdigest()[:16], self._length)

    @property
    def left_over(self) -> bool:
        return bool(self._buffer) or self._mid_character

    @cached_property
    def may_grow(self) -> bool:
        return self.patient and self.file.is_recent()

    def origins(self, unit: str, numbers: pa.Array) -> pa.Array:
        return pc.binary_replace_slice(numbers.cast(pa.string()), 0, 0, f"{self.file.name} {unit} ")

    def _read(self) -> Iterator[bytes]:
        blocks = self.file.blocks()
        if self.format in _BINARY:
            yield from blocks
            return
        first = next(blocks, b"")
        # It knows UTF-8, 16 and 32 apart, with or without a byte-order mark.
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
        """``lines`` is how many end in it, if the caller knows."""
        taken, self._buffer = self._buffer[:size], self._buffer[size:]
        self._hash.update(taken)
        self._length += len(taken)
        self.line += (lines or count_lines(taken)) - (self._last == b"\r" and taken[:1] == b"\n")
        self._last = taken[-1:] or self._last
        return taken

    def _skip_to(self, length: int) -> None:
        while self._length < length and self.peek(1):
            self.take(length - self._length)

    def longest_match(self, marks: Iterable[Mark]) -> tuple[Mark | None, bool]:
        """The longest of the marks that this file goes on from, and whether it has more than that."""
        found: tuple[Mark | None, bool] = None, True
        for mark in sorted(marks, key=lambda mark: mark.length):
            self._skip_to(mark.length)
            following = self.peek(1)
            between_lines = self.format in _BY_LINE and (self._last in _LINE_ENDS or following in _LINE_ENDS)
            if self.mark == mark and (between_lines or not following):
                found = mark, bool(following)
        return found

    def lines(self) -> Iterator[bytes]:
        """Blocks of whole lines. What the caller does not ``take`` of one begins the next."""
        if self.start:
            self._skip_to(self.start.length)
            if self.mark != self.start:
                raise TransientError(f"{self.file.name} was rewritten while it was being read; nothing was loaded.")
            self.is_tail = self._last in _LINE_ENDS
        self._fill()
        while not self.at_end:
            if len(self._buffer) > LONGEST_RECORD:
                raise self.too_long()
            ready = len(self._buffer)
            self.at_end = not self._fill()
            end = ready if self.at_end and not self._ends_in_mid_line() else _end_of_lines(self._buffer, ready)
            if end:
                yield self._buffer[:end]

    def _ends_in_mid_line(self) -> bool:
        """Whether a last line without a line end is to wait. Its fields may tell the caller more."""
        if self._buffer[-1:] in (b"", *_LINE_ENDS):
            return False
        last = self._buffer[_end_of_lines(self._buffer, len(self._buffer)) :]
        full_buffers = (self._length + len(self._buffer)) % _WRITE_BUFFER == 0
        # A JSON object shows where it ends. A CSV line that is cut in its last field looks whole.
        only_line = len(last) == len(self._buffer) + self._length and not self.options.column_names
        suspect = self.is_tail or full_buffers or only_line or (self.file.shows_parts and not self.replaceable)
        return (self._mid_character or (self.format != "jsonl" and suspect)) and self.may_grow

    def too_long(self) -> DataError:
        return DataError(
            f"{self.file.name} has a record of over {LONGEST_RECORD // 2**20} MiB, or one that never ends. "
            "Check format, or split the record; nothing was loaded."
        )

    def texts(self) -> Iterator[str]:
        """All of it, cut anywhere."""
        return codecs.iterdecode(self._rest(), "utf-8")

    def _rest(self) -> Iterator[bytes]:
        while self.peek(1):
            yield self.take(len(self._buffer))

    @contextmanager
    def copy(self) -> Iterator[IO[bytes]]:
        """All of it in a temporary file, for formats that are read from their end."""
        with tempfile.TemporaryFile() as copy:
            copy.writelines(self._rest())
            copy.seek(0)
            yield copy


def _end_of_lines(text: bytes, before: int) -> int:
    # A CR at the very end may be half of a CR LF.
    return text.rfind(b"\n", 0, before) + 1 or text.rfind(b"\r", 0, max(before - 1, 0)) + 1
