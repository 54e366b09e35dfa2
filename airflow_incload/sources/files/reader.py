"""Reads what is new in a source's files."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from airflow_incload.core.batch import Chunks, Extraction
from airflow_incload.core.chunks import joined
from airflow_incload.core.cursor import Cursor, now
from airflow_incload.core.errors import DataError, RefusedError, SchemaError
from airflow_incload.core.facts import Origin
from airflow_incload.core.ports import Reader
from airflow_incload.core.reading import FileIds, FilesRead, Reading
from airflow_incload.core.run import Run, log
from airflow_incload.core.schema import Kind, Schema
from airflow_incload.core.stream import digest
from airflow_incload.core.watermark import Position
from airflow_incload.core.words import counted
from airflow_incload.sources.files.buffer import FileBuffer
from airflow_incload.sources.files.changes import FileChange, FileChanges, find_changes
from airflow_incload.sources.files.content import Content
from airflow_incload.sources.files.cursors import track_cursor
from airflow_incload.sources.files.hiding import RowPrefixes
from airflow_incload.sources.files.listing import QUIET_MINUTES, File, list_files, name_order
from airflow_incload.sources.files.options import Options, Selection
from airflow_incload.sources.files.order import Order
from airflow_incload.sources.files.state import FilesState, Prefix

_GENERATED_NAME = re.compile(r"_incload_|column_\d+_*$")


class FileReader(Reader):
    def __init__(self, source: Selection, options: Options, run: Run) -> None:
        self.source = source
        self.options = options
        self.run = run

    @property
    def definition(self) -> str:
        """The path is left out, so that a named stream still knows its files when its glob changes."""
        options = self.options
        return digest("files", self.source.cursor, options.sheet, options.records, *sorted(options.child_tables))

    @property
    def origin(self) -> Origin:
        return Origin(f"files:{self.source.conn_id or ''}", whole_rows=True)

    def read(self, position: Position) -> Extraction:
        return self._read(position, self.source.initial_value, incremental=True)

    def read_all(self) -> Extraction:
        extraction = self._read(Position(), None, incremental=False)
        if not extraction.schema.columns:
            raise RefusedError(f"No file that matches {self.source.location} has a column; nothing was loaded.")
        return extraction

    def _read(self, position: Position, floor: Any, incremental: bool) -> Extraction:
        before = FilesState.parse(position.source_state)
        cursor = self.source.cursor
        self.options = replace(self.options, known_names=self._known_names(before))
        new_buffer = partial(FileBuffer, before.columns, self.options, self.target_facts, cursor)
        by_rows = RowPrefixes(self.run, self.options, new_buffer)
        changes = self._find_changes(before, by_rows, incremental, position.rewound)
        from_scratch = position.rewound or not before.files
        traced = bool(self.options.file_column) and (before.traced or not before.files)
        starts_at_watermark = not before.files or (position.rewound and not changes.unread)
        if cursor and starts_at_watermark and position.watermark is not None:
            floor = position.watermark
        reading = Reading(now(), Position(position.watermark, source_state=position.source_state), start=floor)
        has_changes = bool(changes.unread) or changes.entries != before.files
        order = Order(before, changes) if has_changes else None
        reads = self._choose_files(reading, changes, order, from_scratch, traced)

        buffer = new_buffer()
        contents: dict[str, Content] = {}
        for each in reads:
            start = by_rows.start_in_bytes(each.file) if each.start and before.by_rows else each.start
            contents[each.id] = self._read_file(buffer, changes, replace(each, start=start), incremental)
        schema = self._checked_schema(buffer)
        after = FilesState(changes.entries, buffer.known, traced, names=before.names)
        rules = self.options.columns
        if before.by_rows or rules.hidden or rules.held(buffer.records.fields):
            entries = by_rows.entries(changes, before, buffer, contents)
            after = replace(after, files=entries, by_rows=True)
        if order and not self._hides_folder_column(changes):
            after = order.recorded_in(after)
        is_finished = not any(content.has_unread_tail for content in contents.values())
        reading.complete = from_scratch and floor is None and is_finished
        if incremental and not (before.files or buffer.records.rows):
            log.warning("No file that matches %s has a row yet", self.source.location)
            return Extraction(Schema(()), (), reading)  # a header alone would make a table whose columns are all text
        if after != before or position.rewound:
            # Without a cursor, the watermark is the time at which files were last read.
            moved = not cursor and (reads or position.watermark is None)
            watermark = reading.read_at if moved else position.watermark
            reading.position = Position(watermark, source_state=after.dump())
        return self._extraction(buffer, schema, reading)

    def _known_names(self, before: FilesState) -> frozenset[str]:
        """The names that a header is expected to have. Generated ones, such as ``column_3``, are left out."""
        facts = self.target_facts
        names = [column.name for column in before.columns if not column.gone] or facts.loaded or facts.columns
        own = (name for name in names if name != self.options.file_column and not _GENERATED_NAME.match(name))
        return frozenset(name.lower() for name in own)

    def _hides_folder_column(self, changes: FileChanges) -> bool:
        """Whether a rule hides a folder's column. The files' names must then stay out of the ledger."""
        rules = self.options.columns
        if not rules.hidden:
            return False
        names = {name for each in (*changes.loaded, *changes.unread) for name in each.file.folder_columns}
        return any(map(rules.hides, names))

    def _extraction(self, buffer: FileBuffer, schema: Schema, reading: Reading) -> Extraction:
        mode = self.target_facts.mode
        records = buffer.records
        if self.target_facts.is_empty and mode and mode.needs_keys:
            schema = buffer.with_key(schema, self.target_facts.keys)
        chunks: Chunks = joined(records.with_children(schema.columns))
        reading.nested = records.nested
        if self.source.cursor and schema.columns:
            column = schema.get(records.column_of(self.source.cursor), "The cursor")
            reading.cursor = Cursor(column.name, column.type.kind)
            reading.null_cursors = records.rows - records.broken - records.count_values(column.name)
            chunks = track_cursor(chunks, reading, column, reading.cursor.parse(reading.start, "The start"))
        return Extraction(schema, chunks, reading)

    def _find_changes(self, before: FilesState, by_rows: RowPrefixes, incremental: bool, rewound: bool) -> FileChanges:
        target_facts = self.target_facts
        state = before if before.files else self._known_to_others()
        known = state.files
        may_append = incremental and (target_facts.mode is None or target_facts.mode.appends)
        stores_ids = may_append and not target_facts.unrecorded_rows
        if target_facts.is_empty or not stores_ids:
            known = {key: entry._replace(rows_have_id=stores_ids) for key, entry in known.items()}
        files = list_files(self.run, self.source.location, self.source.conn_id)
        changes = find_changes(
            [file.known_by_time() for file in files] if state.by_rows else files,
            known,
            by_rows.longest_match if state.by_rows else self._longest_match,
            stores_ids=stores_ids,
            rewound=rewound and bool(before.files),
            knows_sizes=not state.by_rows,
        )
        if not before.files:
            return changes.as_all_new()
        if may_append and self.source.on_rewrite == "append":
            changes = changes.with_rewritten_as_new(stores_ids)
        return changes.with_grown_as_resumed() if self.options.footer else changes

    def _longest_match(self, file: File, prefixes: Iterable[Prefix]) -> tuple[Prefix | None, bool]:
        return Content(self.run, file, self.options).longest_match(prefixes)

    def _known_to_others(self) -> FilesState:
        """The files that other streams have appended.

        This stream may be one of those, renamed, so it reuses their ids.
        """
        states = [other.position.source_state for other in self.target_facts.appenders]
        known = [FilesState.parse(state) for state in states if "files" in state]
        files = {key: entry for state in known for key, entry in state.files.items()}
        return FilesState(files, by_rows=any(state.by_rows for state in known))

    def _choose_files(
        self, reading: Reading, changes: FileChanges, order: Order | None, from_scratch: bool, traced: bool
    ) -> list[FileChange]:
        """The files to read. Also records in ``reading`` what the load may assume about their rows."""
        mode = self.target_facts.mode
        reads = changes.unread
        files = FilesRead(on_rewrite=self.source.on_rewrite)
        reading.range = _describe_files([*reads, *changes.loaded] if from_scratch else reads)
        reading.rereads = from_scratch or changes.repeats or not reads
        # A stored row without a file id may be from any file. To match such rows, every file must be read again.
        can_match_rows = all(each.rows_have_id for each in reads) or traced or (mode and mode.needs_keys)
        if order and not from_scratch and self._orders_by_name:
            files.why_order_is_unknown = order.why_order_is_unknown()
            reads = self._with_later_files(reading, reads, order)
        if from_scratch:
            reads = [*changes.loaded, *changes.unread]
        elif changes.repeats and not can_match_rows:
            reads = [*changes.loaded, *changes.unread]
            files.why_equal_rows_may_be_new = _why_old_rows_look_new(changes)
        if self.source.file_order == "name":
            reads = sorted(reads, key=lambda each: name_order(each.file.name))
        reading.file_ids = _file_ids(reads)
        if reading.rereads:
            reads = [replace(each, start=self._start_when_rereading(each, reading, from_scratch)) for each in reads]
        files.from_beginning = {each.file.name: each.id for each in reads if each.start is None}
        files.rewritten = {each.file.name: each.id for each in reads if self._is_subject_to_on_rewrite(each)}
        reading.files = files
        return reads

    def _start_when_rereading(self, change: FileChange, reading: Reading, from_scratch: bool) -> Prefix | None:
        """Where to start in a file when a run reads rows again, or None for its beginning.

        A file that grew after a rewrite is read from where it grew, so that the load can check whether the added lines
        repeat old rows.
        """
        is_checked = reading.file_ids is FileIds.ALL and self.source.on_rewrite is None
        needs_all = from_scratch or self.options.footer
        if change.state == "resumed" and is_checked and not needs_all:
            return change.start
        return None

    def _is_subject_to_on_rewrite(self, change: FileChange) -> bool:
        if change.state == "resumed":
            return change.start is not None or self.source.on_rewrite is not None
        return change.state == "rewritten"

    @property
    def _orders_by_name(self) -> bool:
        facts = self.target_facts
        if self.source.cursor or self.source.file_order != "name":
            return False
        if facts.mode is None:  # the table shows whether earlier loads matched rows by key
            return facts.unrecorded_rows and bool(facts.keys or facts.assumed_keys)
        return facts.mode.follows_changes

    def _with_later_files(self, reading: Reading, unread: list[FileChange], order: Order) -> list[FileChange]:
        later = order.later_files()
        if not later:
            return unread
        log.warning(
            "%s sorts before %s, which was loaded earlier. The rows of later names win, so %s read again. If the "
            "names do not give the order, set cursor, or set file_order to arrival.",
            unread[0].file.name,
            later[-1].file.name,
            counted(len(later), "file is", "files are"),
        )
        reading.rereads = True
        return [*unread, *(each for each in later if each.state == "loaded")]

    def _read_file(self, buffer: FileBuffer, changes: FileChanges, change: FileChange, incremental: bool) -> Content:
        """Add the file's rows to the buffer."""
        file = change.file
        facts = self.target_facts
        keys = facts.keys or facts.assumed_keys or ()
        updates_in_place = facts.mode and facts.mode.updates_in_place
        self.run.doing(f"reading {file.name}")
        content = Content(
            self.run,
            file,
            self.options,
            start=change.start,
            waits=incremental,
            replaced_by=keys if updates_in_place else (),
            cursor=self.source.cursor,
        )
        buffer.add(content, change.id)
        changes.note_read(change, content.prefix, unfinished=content.has_unread_tail)
        if content.has_unread_tail:
            log.warning(
                "%s line %s may be half written. It will be loaded when it has a line end, or when the file has not "
                "changed for %s minutes.",
                file.name,
                content.line,
                QUIET_MINUTES,
            )
        return content

    def _checked_schema(self, buffer: FileBuffer) -> Schema:
        schema = buffer.schema
        records = buffer.records
        if records.first_broken and not schema.columns:
            raise DataError(f"No record could be read: {records.first_broken}. Check format; nothing was loaded.")
        cursor = schema.find(records.column_of(self.source.cursor or ""))
        is_normalised = cursor and cursor.type.kind is not Kind.TEXT and records.guesses[cursor.name].scans
        if cursor and is_normalised and cursor.name.lower() in self.target_facts.text_columns:
            raise SchemaError(
                f"The target has the cursor {cursor.name} as text, and its values would sort wrongly as they are "
                f"written in the files. Make it a {cursor.type.kind} column, or leave cursor out; nothing was loaded."
            )
        return schema


def _file_ids(reads: list[FileChange]) -> FileIds:
    if not any(each.rows_have_id for each in reads):
        return FileIds.NONE
    return FileIds.ALL if all(each.rows_have_id for each in reads) else FileIds.SOME


def _why_old_rows_look_new(changes: FileChanges) -> str | None:
    """Why an append cannot tell old rows from new. A file that is gone cannot be read to account for its rows."""
    if not changes.gone:
        return None
    name = next(each.file.name for each in changes.unread if each.repeats)
    return (
        f"They may be the old rows of {name}, which was rewritten, or equal rows of files that are gone. If no two "
        "files share a row, reset the stream. A new table records each row's file, and keeps such rows apart; "
        "nothing was loaded."
    )


def _describe_files(reads: Iterable[FileChange]) -> str:
    counts = Counter(each.state.replace("resumed", "rewritten") for each in reads)
    parts = [counted(count, f"{word} file") for word, count in sorted(counts.items())]
    return ", ".join(parts) or "no new files"
