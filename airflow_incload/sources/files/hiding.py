"""Recognises files with hidden columns by their rows. With a digest of their bytes, anyone could test a guess.

Such a file's stored ``Prefix`` has a number of lines, and a checksum of what the rules show of the rows in those lines.
A file that is not read by line is always taken whole, and its prefix has no lines.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.batch import ORIGIN
from airflow_incload.core.errors import DataError, TransientError
from airflow_incload.core.run import Run
from airflow_incload.core.schema import TEXT, Column
from airflow_incload.core.treatments import Treatment
from airflow_incload.sources.column_rules.checksums import keyed, visible_fingerprints
from airflow_incload.sources.files.buffer import FileBuffer
from airflow_incload.sources.files.changes import FileChanges
from airflow_incload.sources.files.content import Content
from airflow_incload.sources.files.listing import File
from airflow_incload.sources.files.options import Options
from airflow_incload.sources.files.state import FileEntry, FilesState, Prefix, key_of
from airflow_incload.sources.records import CHILDREN

_UNKNOWN = Prefix("f" * 16, 0)
"""A prefix that matches no file."""
_LINE = Column("_incload_line", TEXT)


@dataclass(frozen=True)
class _Parsed:
    """A whole file, as parsed for matching."""

    content: Content
    lines: np.ndarray
    """For each row, the line on which it starts."""
    fingerprints: np.ndarray

    def checksum(self, lines: int) -> int:
        if not self.content.is_by_line:
            return int(self.fingerprints.sum())
        return int(self.fingerprints[self.lines <= lines].sum())


@dataclass(frozen=True)
class _Start:
    """Where a grown file's new lines begin."""

    prefix: Prefix
    """The loaded part as a prefix of bytes. Its digest covers hidden values, so it is never stored."""
    checksum: int


class RowPrefixes:
    """For one read, matches files to their stored prefixes by rows, and computes the new prefixes."""

    def __init__(self, run: Run, options: Options, new_buffer: Callable[[], FileBuffer]) -> None:
        self.run = run
        self.options = options
        self._new_buffer = new_buffer
        self._starts: dict[str, _Start] = {}
        """Where the new lines of each grown file begin, by the file's path."""

    @cached_property
    def _key(self) -> bytes:
        return self.options.columns.key(self.run)

    def _prefix(self, checksum: int, lines: int) -> Prefix:
        return Prefix(keyed(f"{checksum % 2**64:016x}", self._key), lines)

    def longest_match(self, file: File, prefixes: Iterable[Prefix]) -> tuple[Prefix | None, bool]:
        """The longest of the prefixes that the file begins with, and whether the file has more after it."""
        wanted = set(prefixes)
        parsed = self._parse(file) if wanted else None
        if parsed is None:
            return None, True
        all_lines = parsed.content.lines_taken
        lengths = {prefix.length for prefix in wanted if prefix.length <= all_lines}
        for lines in sorted(lengths, reverse=True):
            checksum = parsed.checksum(lines)
            prefix = self._prefix(checksum, lines)
            if prefix in wanted:
                if lines < all_lines:
                    self._starts[file.path] = _Start(self._in_bytes(parsed.content, lines), checksum)
                return prefix, lines < all_lines
        return None, True

    def start_in_bytes(self, file: File) -> Prefix:
        """The part of a grown file that ``longest_match`` found."""
        return self._starts[file.path].prefix

    def _parse(self, file: File) -> _Parsed | None:
        """None if the file cannot be parsed. It then counts as changed, and loading it reports the cause."""
        # An earlier load may have read a last line without a line end, so skip that line only if parsing fails.
        for waits in (False, True):
            buffer = self._new_buffer()
            content = Content(self.run, file, self.options, waits=waits)
            try:
                buffer.add(content, "")
            except DataError:
                continue
            return self._parsed(buffer, content)
        return None

    def _parsed(self, buffer: FileBuffer, content: Content) -> _Parsed:
        lines = [np.empty(0, "i8")]
        marks = [np.empty(0, "<u8")]
        for _, numbers, fingerprints in self._fingerprints(buffer):
            lines.append(numbers)
            marks.append(fingerprints)
        return _Parsed(content, np.concatenate(lines), np.concatenate(marks))

    def _in_bytes(self, parsed: Content, lines: int) -> Prefix:
        content = Content(self.run, parsed.file, self.options, waits=True)
        content.skip_lines(lines)
        prefix = content.prefix
        if not content.matches_up_to(parsed.prefix):
            raise TransientError(f"{parsed.file.name} was rewritten while it was being read; nothing was loaded.")
        return prefix

    def _fingerprints(self, buffer: FileBuffer) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """For each chunk: its file's id, and its rows' lines and fingerprints. A broken row has only its line."""
        records = buffer.records
        treatments = self.options.columns.treatments(records.fields)
        columns = {each: Treatment(each.name) for each in (_LINE, CHILDREN)}
        for name, spellings in records.fields.items():
            for spelling in spellings:
                if spelling != self.options.file_column:  # it changes when the file is renamed
                    columns[Column(spelling, TEXT)] = treatments[name]
        for file_id, chunk in records.as_written():
            lines = pc.struct_field(pc.extract_regex(chunk[ORIGIN], r"(?P<line>\d+)$"), "line")
            chunk = chunk.append_column(_LINE.name, lines)
            names = set(chunk.schema.names)
            present = {column: treatment for column, treatment in columns.items() if column.name in names}
            yield file_id, lines.cast(pa.int64()).to_numpy(), visible_fingerprints(chunk, present)

    def entries(
        self, changes: FileChanges, before: FilesState, buffer: FileBuffer, reads: dict[str, Content]
    ) -> dict[str, FileEntry]:
        """The entries to store. ``reads`` has the files that were read into the buffer, by their ids."""
        prefixes = self._of_loaded(buffer, reads)
        listed = {key_of(each.file.path): each.file for each in (*changes.loaded, *changes.unread)}
        entries = {}
        for key, entry in changes.entries.items():
            file = listed.get(key)
            content = reads.get(entry.id)
            if content:
                entry = entry._replace(prefix=prefixes[entry.id])
            elif not before.by_rows:
                entry = self._converted(entry, file)
            if file:
                entry = _with_time_only(entry, before.files.get(key), file, content)
            entries[key] = entry
        return entries

    def _of_loaded(self, buffer: FileBuffer, reads: dict[str, Content]) -> dict[str, Prefix]:
        """The prefixes of the files that were read into the buffer, by their ids."""
        checksums = defaultdict[str, int](int)
        for file_id, _, fingerprints in self._fingerprints(buffer):
            checksums[file_id] += int(fingerprints.sum())
        for file_id, content in reads.items():
            if content.start:
                checksums[file_id] += self._checksum_before(content.file, content.start)
        return {file_id: self._prefix(checksums[file_id], content.lines_taken) for file_id, content in reads.items()}

    def _checksum_before(self, file: File, start: Prefix) -> int:
        if file.path in self._starts:
            return self._starts[file.path].checksum
        found = self._rows_within(file, start)
        if found is None:
            raise TransientError(f"{file.name} was rewritten while it was being read; nothing was loaded.")
        checksum, _lines = found
        return checksum

    def _rows_within(self, file: File, in_bytes: Prefix) -> tuple[int, int] | None:
        """The checksum and the number of the lines in a prefix of bytes, or None if the file no longer has it."""
        parsed = self._parse(file)
        content = Content(self.run, file, self.options, waits=True)
        if not (parsed and content.matches_up_to(in_bytes)):
            return None
        return parsed.checksum(content.lines_taken), content.lines_taken

    def _converted(self, entry: FileEntry, file: File | None) -> FileEntry:
        """Convert an entry from a digest of bytes to a checksum of rows. ``file`` is None if the file is gone."""
        found = file and self._rows_within(file, entry.prefix)
        prefix = self._prefix(*found) if found else _UNKNOWN
        return entry._replace(signature="0" * 8, version="", prefix=prefix)


def _with_time_only(entry: FileEntry, before: FileEntry | None, file: File, read: Content | None) -> FileEntry:
    """The entry with a signature and a version that depend on neither the file's size nor its checksum.

    A store may give a rewrite the same time as the write before it, so a recent file is opened again by the next run.
    """
    signature, version = file.by_time
    is_unchanged = before is not None and before.version == version
    is_unfinished = read is not None and read.has_unread_tail
    if is_unfinished or (not is_unchanged and file.is_recent()):
        version = ""
    return entry._replace(signature=signature, version=version)
