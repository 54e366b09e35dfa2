"""Reads what is new in a source's files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from airflow_incload.core.batch import Chunks, Extraction, Reading
from airflow_incload.core.chunks import joined
from airflow_incload.core.cursor import Cursor, now
from airflow_incload.core.errors import DataError, RefusedError, SchemaError
from airflow_incload.core.facts import Origin
from airflow_incload.core.modes import Upsert
from airflow_incload.core.ports import Reader
from airflow_incload.core.run import Run, log
from airflow_incload.core.schema import Kind, Schema
from airflow_incload.core.watermark import Position, digest
from airflow_incload.sources.files.buffer import FileBuffer
from airflow_incload.sources.files.content import Content
from airflow_incload.sources.files.cursors import followed
from airflow_incload.sources.files.listing import QUIET_MINUTES, File, list_files
from airflow_incload.sources.files.options import Options, Selection
from airflow_incload.sources.files.state import FileEntry, FilesState
from airflow_incload.sources.files.survey import Survey, Unread, survey


class FileReader(Reader):
    def __init__(self, source: Selection, options: Options, run: Run) -> None:
        self.source, self.options, self.run = source, options, run

    @property
    def definition(self) -> str:
        """Without the path, so that a named stream keeps what it knows when its glob changes."""
        return digest("files", self.source.cursor, self.options.sheet, self.options.records)

    @property
    def origin(self) -> Origin:
        return Origin(f"files:{self.source.conn_id or ''}", whole_rows=True)

    def read(self, position: Position) -> Extraction:
        return self._read(position, self.source.initial_value, patient=True)

    def read_all(self) -> Extraction:
        extraction = self._read(Position(), None, patient=False)
        if not extraction.schema.columns:
            raise RefusedError(f"No file that matches {self.source.location} has a column; nothing was loaded.")
        return extraction

    def _read(self, position: Position, floor: Any, patient: bool) -> Extraction:
        before = FilesState.parse(position.source_state)
        found = self._survey(before, patient, position.rewound)
        traced = bool(self.options.file_column) and (before.traced or not before.files)
        reading = Reading(now(), Position(position.watermark, source_state=position.source_state))
        is_replay = not before.files or (position.rewound and not found.unread)
        if self.source.cursor and is_replay and position.watermark is not None:
            floor = position.watermark
        reading.start = floor
        reads = self._choose(reading, found, position.rewound or not before.files, traced)

        buffer = FileBuffer(before.columns, self.options, self.destination, self.source.cursor)
        finished = [self._gather(buffer, found, unread, patient) for unread in reads]
        schema, after = self._checked(buffer), FilesState(found.entries, buffer.known, traced)
        reading.complete = all(finished) and floor is None and (position.rewound or not before.files)
        if patient and not (before.files or buffer.records.rows):
            log.warning("No file that matches %s has a row yet", self.source.location)
            return Extraction(Schema(()), (), reading)  # a header alone would make a table whose columns are all text
        if after != before or position.rewound:
            # Without a cursor, the watermark tells when files were last read.
            moved = not self.source.cursor and (reads or position.watermark is None)
            reading.position = Position(reading.read_at if moved else position.watermark, source_state=after.dump())

        mode, records = self.destination.mode, buffer.records
        if self.destination.is_empty and mode and mode.needs_keys:
            schema = buffer.with_key(schema, self.destination.keys)
        chunks: Chunks = joined(records.chunks(schema.columns))
        if self.source.cursor and schema.columns:
            column = schema.get(records.column_of(self.source.cursor), "The cursor")
            reading.cursor = Cursor(column.name, column.type.kind)
            reading.null_cursors = records.rows - records.broken - records.values(column.name)
            chunks = followed(chunks, reading, column, reading.cursor.parse(floor, "The start"))
        return Extraction(schema, chunks, reading)

    def _survey(self, before: FilesState, incremental: bool, rewound: bool) -> Survey:
        destination, known = self.destination, before.files or self._known_to_others()
        may_append = incremental and (destination.mode is None or destination.mode.appends)
        stores_ids = may_append and not destination.unrecorded_rows
        if destination.is_empty or not stores_ids:
            known = {key: entry._replace(stored_id=stores_ids) for key, entry in known.items()}
        files = list_files(self.run, self.source.location, self.source.conn_id)
        found = survey(files, known, self._content, stores_ids=stores_ids, rewound=rewound and bool(before.files))
        return found if before.files else found.anew()

    def _known_to_others(self) -> dict[str, FileEntry]:
        """A new stream may be an old one under another name or glob, and its files must keep their ids."""
        states = [other.position.source_state for other in self.destination.appenders]
        known = [FilesState.parse(state).files for state in states if "files" in state]
        return {key: entry for files in known for key, entry in files.items()}

    def _choose(self, reading: Reading, found: Survey, anew: bool, traced: bool) -> list[Unread]:
        """The files to read. ``reading`` is told what a load may take for granted about their rows."""
        mode, reads = self.destination.mode, found.unread
        reading.range, reading.rereads = _in_words([*reads, *found.loaded * anew]), anew or found.repeats or not reads
        # Rows without an id may be any file's, so each file must answer for its own copies of them.
        is_blind = found.repeats and not (all(each.stored_id for each in reads) or traced or (mode and mode.needs_keys))
        if reading.rereads:
            reads = [replace(each, start=None) for each in (*found.loaded * (anew or is_blind), *reads)]
            reading.doubt = _doubt(found) if is_blind and not anew else None
        reading.files = {each.file.name: each.id for each in reads if each.start is None}
        reading.carries_file = any(each.stored_id for each in reads)
        reading.by_file = reading.carries_file and all(each.stored_id for each in reads)
        return reads

    def _content(self, file: File, patient: bool = False) -> Content:
        replaceable = isinstance(self.destination.mode, Upsert)
        return Content(self.run, file, self.options, patient=patient, replaceable=replaceable)

    def _gather(self, buffer: FileBuffer, found: Survey, unread: Unread, patient: bool) -> bool:
        """Returns whether the file was read to its end."""
        file = unread.file
        self.run.doing(f"reading {file.name}")
        content = self._content(file, patient)
        content.start = unread.start
        buffer.add(content, unread.id)
        found.note(unread, content.mark, unfinished=content.left_over)
        if content.left_over:
            log.warning(
                "%s line %s may be half written. It is loaded once it ends, or the file has been still for %s minutes.",
                *(file.name, content.line, QUIET_MINUTES),
            )
        return not content.left_over

    def _checked(self, buffer: FileBuffer) -> Schema:
        schema, records = buffer.schema, buffer.records
        if records.first_broken and not schema.columns:
            raise DataError(f"No record could be read: {records.first_broken}. Check format; nothing was loaded.")
        cursor = schema.find(records.column_of(self.source.cursor or ""))
        is_respelt = cursor and cursor.type.kind is not Kind.TEXT and records.guesses[cursor.name].scans
        if cursor and is_respelt and cursor.name.lower() in self.destination.text_columns:
            raise SchemaError(
                f"The target has the cursor {cursor.name} as text, and its values cannot be put in order as the files "
                f"spell them. Make it a {cursor.type.kind} column, or leave cursor out; nothing was loaded."
            )
        return schema


def _doubt(found: Survey) -> str | None:
    """The rows of a file that is gone cannot be looked at, as those of the others are."""
    if not found.gone:
        return None
    name = next(unread.file.name for unread in found.unread if unread.repeats)
    return (
        f"They may be the old rows of {name}, which was rewritten, or equal rows of files that are gone. If no two "
        "files share a row, reset the stream. A new table records each row's file, and keeps such rows apart; "
        "nothing was loaded."
    )


def _in_words(reads: Iterable[Unread]) -> str:
    counts = Counter(unread.state.replace("resumed", "rewritten") for unread in reads)
    parts = [f"{count:,} {word} file{'s' * (count > 1)}" for word, count in sorted(counts.items())]
    return ", ".join(parts) or "no new files"
