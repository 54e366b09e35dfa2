"""Reads a record source from a position on, and derives the next position from the records."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date, datetime
from typing import Any

from airflow_incload.core.batch import Extraction
from airflow_incload.core.cursor import Window, backfill_label, now
from airflow_incload.core.errors import DataError, RefusedError
from airflow_incload.core.migrations import DISCARDED
from airflow_incload.core.ports import Reader
from airflow_incload.core.reading import Reading
from airflow_incload.core.run import Run, log
from airflow_incload.core.schema import MOMENTS, NUMBERS, ColumnType, Kind
from airflow_incload.core.stored import tag, untag
from airflow_incload.core.stream import digest
from airflow_incload.core.watermark import Position
from airflow_incload.sources.column_rules.checksums import storable_types
from airflow_incload.sources.flatten import Flatten
from airflow_incload.sources.inference.rules import Rules
from airflow_incload.sources.nesting import Nesting
from airflow_incload.sources.record_source.cursor_values import CursorValues, just_below, kind_of, parse_text
from airflow_incload.sources.record_source.in_range import CursorRange, RecordsInRange
from airflow_incload.sources.record_source.source import RecordSource
from airflow_incload.sources.records import Records


@dataclass(frozen=True)
class Fetched:
    """What a source knows about the consistency of the records that it has just fetched."""

    clock: datetime | None = None
    """The source's own time when the read began, if it is known."""
    snapshot_rows: int | None = None
    """How many of the first rows came from one consistent snapshot. None means all of them."""
    shifted: bool = False
    """Whether the pages drifted during the read, so that a record may have been missed."""


class RecordReader(Reader):
    filters_by_cursor = True
    """Whether the source itself returns only the records from ``since`` on."""
    may_be_strict = False
    """Whether the source may leave out the records at ``since`` itself. If so, a slightly lower value is requested."""
    account = ""
    """Identifies the credentials and the server. If it changes, the records may belong to another account."""
    flatten: Flatten | None = None
    server = ""
    """The server, if a saved position applies only to it and the stream's identity does not name it."""

    def __init__(self, source: RecordSource, run: Run) -> None:
        self.source = source
        self.run = run
        self.remembered: dict[str, Any] = {}
        """What ``fetch`` has learnt of the source. A stream with a cursor keeps it for the next read."""

    @abstractmethod
    def fetch(self, records: Records, since: Any, until: Any) -> Fetched:
        """Add the records whose cursor is ``since`` or later. Others may come too, and either bound may be None."""

    @property
    def definition(self) -> str:
        source = self.source
        identity = self.source.identity()
        cursor = (source.cursor, source.cursor_timezone, source.cursor_format, source.cursor_unit)
        return digest(cursor, identity.place, identity.scope, self.server, *sorted(source.child_tables))

    def _new_records(self, known: dict[str, ColumnType | None]) -> Records:
        table = self.target_facts
        widening = NUMBERS | MOMENTS
        loaded = {name: type_ for name, type_ in table.loaded.items() if type_.inferred and type_.kind in widening}
        columns = self.source.column_rules()
        nesting = Nesting(
            child_tables=self.source.child_tables,
            flatten=self.flatten,
            earlier=table.children,
            mask_key=columns.key(self.run),
        )
        rules = Rules(
            known=known,
            loaded=loaded,
            existing=table.columns,
            texts=table.text_columns,
            cursor=self.source.cursor,
            columns=columns,
            nesting=nesting,
        )
        return Records(rules)

    def _fetch_checked(self, records: Records, since: Any = None, until: Any = None) -> Fetched:
        fetched = self.fetch(records, since, until)
        if records.rows and not records.schema.columns:
            first = f" The first, {records.first_broken}." if records.first_broken else ""
            raise DataError(f"{self.source.identity().label}: none of the records is an object with fields.{first}")
        return fetched

    def read(self, position: Position) -> Extraction:
        return self._read(position, self.source.initial_value)

    def read_all(self) -> Extraction:
        return self._read(Position(), None)

    def _read(self, saved: Position, initial: Any) -> Extraction:
        columns = saved.source_state.get("columns", {})
        self.remembered = saved.source_state.get("remembered", {})
        saved = _to_read_from(saved)
        began = now()
        records = self._new_records(_parse_types(columns))
        if self.source.cursor is None:
            self._fetch_checked(records)
            reading = Reading(began, complete=True, current=True, rereads=False, nested=records.nested)
            return Extraction(records.schema, records, reading)
        since = self._since(saved.watermark, initial)
        asked = self._value_to_request(since, saved, initial)
        fetched = self._fetch_checked(records, asked)
        reading = Reading(began, saved, range="all rows" if since is None else f"{self.source.cursor} >= {since}")
        reading.complete = since is None
        reading.nested = records.nested
        if not (records.rows or records.schema.find(records.column_of(self.source.cursor))):
            return Extraction(records.schema, records, reading)
        rows = RecordsInRange(self.source, records, saved, since)
        cursors = rows.cursors
        start = cursors.parse(since, "The watermark")
        rows.keep(self._lowest_wanted(start, cursors.parse(initial, "initial_value")))
        saved = replace(saved, watermark=cursors.parse(saved.watermark, "The watermark"))
        if self._may_be_another_account(saved, rows):
            return self._read(Position(source_state={"columns": columns}), initial)
        if asked != since:
            rows.skip(cursors.parse(asked, "The watermark"), start)
        cursor_range = rows.cursor_range(cursors.ceiling(min(began, fetched.clock or began)), fetched.snapshot_rows)
        reading.cursor = cursors.cursor
        reading.null_cursors = cursor_range.null_cursors
        # Records below the start may be stale versions, which must not replace the stored rows.
        reading.current = start is None or cursor_range.lowest is None or cursor_range.lowest >= start
        position = _advance(saved, cursor_range, fetched.shifted, began)
        reading.position = replace(position, source_state=position.source_state | self._to_store(rows, saved, position))
        return Extraction(rows.schema, rows, reading)

    def _to_store(self, rows: RecordsInRange, saved: Position, position: Position) -> dict[str, Any]:
        """What the next read must know of this one, for the ``source_state`` of the new ``position``."""
        rules = rows.records.rules.columns
        boundary = saved.source_state.get("boundary")
        if rows.records.rows:
            boundary = rows.boundary(position.watermark, rules.key(self.run))
        state: dict[str, Any] = {"columns": _dump_types(storable_types(rows.types, rules)), "boundary": boundary}
        if self.account:
            state["account"] = self.account
        if self.remembered:
            state["remembered"] = self.remembered
        if self.may_be_strict and isinstance(position.watermark, str):
            below = rows.highest_below(position.watermark, saved.watermark, saved.source_state.get("below"))
            if below:
                state["below"] = below
        return state

    def _value_to_request(self, since: Any, saved: Position, initial: Any) -> Any:
        """The cursor value to request, so that the records at ``since`` come even if the source compares with ``>``."""
        if since is None or not self.may_be_strict:
            return since
        if saved.watermark is not None and since != saved.watermark:  # the lookback has stepped back already
            return since
        if not isinstance(since, str):
            return just_below(since)
        return saved.source_state.get("below") or self._parse_option(initial, "initial_value")

    def _may_be_another_account(self, saved: Position, rows: RecordsInRange) -> bool:
        """Whether the credentials or the server have changed, and the last read's newest records did not return."""
        has_progress = saved.watermark is not None or saved.held
        if not has_progress or saved.source_state.get("account", self.account) == self.account:
            return False
        key = self.source.column_rules().key(self.run)
        if rows.has_boundary(saved.source_state.get("boundary"), saved.watermark, key):
            return False
        log.warning(
            "%s: its credentials or its server have changed, and it may be another account. Reading from the "
            "beginning. If several accounts feed one table, give each its own stream name.",
            self.source.identity().label,
        )
        return True

    def has_new_rows(self, position: Position) -> bool:
        """A new record whose cursor equals the watermark changes the position too, through its boundary checksum."""
        extraction = self.read(position)
        rows = sum(chunk.num_rows for chunk in extraction.chunks)
        if not rows:
            return False
        return bool(self.source.cursor is None or position.held or extraction.reading.position != position)

    def _lowest_wanted(self, start: Any, floor: Any) -> Any:
        """The cursor value below which records are dropped.

        A source that filters by itself may return an older record because it arrived late, so only ``initial_value``
        drops one.
        """
        if not self.filters_by_cursor:
            return start
        return None if floor is None else min(floor, start)

    def _since(self, watermark: Any, initial: Any) -> Any:
        if watermark is None:
            return self._parse_option(initial, "initial_value")
        cursors = self._cursors_like(watermark)
        return cursors.cursor.reread_from(cursors.parse(watermark, ""), cursors.parse(initial, "initial_value"))

    def _parse_option(self, value: Any, what: str) -> Any:
        """Parse a value from the options. No record has been read yet, so the value itself shows the cursor's kind."""
        if value is None:
            return None
        return self._cursors_like(parse_text(value, self.source.cursor_format)).parse(value, what)

    def _cursors_like(self, value: Any) -> CursorValues:
        kind = Kind.INTEGER if self.source.cursor_unit and isinstance(value, date) else kind_of(value)
        return CursorValues(self.source, self.source.cursor or "", kind, [value])

    def read_window(self, window: Window) -> Extraction:
        if (name := self.source.cursor) is None:
            raise RefusedError("A backfill reads a range of the cursor, but the source has no cursor.")
        began = now()
        records = self._new_records({})
        since = self._parse_option(window.start, "The backfill's start")
        until = self._parse_option(window.end, "The backfill's end")
        self._fetch_checked(records, self._value_to_request(since, Position(), since), until)
        reading = Reading(began, range=backfill_label(name, since, until), nested=records.nested)
        if not records.rows:
            return Extraction(records.schema, records, reading)
        rows = RecordsInRange(self.source, records, Position(), None)
        cursors = rows.cursors
        start = cursors.parse(window.start, "The backfill's start")
        end = cursors.parse(window.end, "The backfill's end")
        rows.keep(*cursors.cursor.bounds(Window(start, end)), null_cursors=False)
        reading.cursor = cursors.cursor
        return Extraction(rows.schema, rows, reading)


def _to_read_from(saved: Position) -> Position:
    """The saved position, without what a rewind or a migration has made invalid."""
    if saved.rewound:
        kept = {name: value for name, value in saved.source_state.items() if name in ("columns", "account")}
        return Position(saved.watermark, source_state=kept)
    if saved.source_state.get("boundary") == DISCARDED:  # change the position, so that an idle run stores it
        return replace(saved, source_state=saved.source_state | {"boundary": None})
    return saved


def _advance(saved: Position, cursor_range: CursorRange, shifted: bool, began: datetime) -> Position:
    """The next position.

    A read that may have missed a record holds the watermark and saves its highest cursor as unconfirmed. The next read
    covers the same range and confirms it.
    """
    highest = max(_not_none(saved.watermark, cursor_range.highest), default=None)
    confirmed = untag(saved.source_state.get("unconfirmed"))
    safe = max(_not_none(saved.watermark, confirmed, None if shifted else cursor_range.safe), default=None)
    if highest is None or (safe is not None and safe >= highest):
        return Position(safe)
    reason = "shifted while they were read" if shifted else "were not in the cursor's order"
    return Position(safe, f"the pages {reason}, so the next run reads them again", began, {"unconfirmed": tag(highest)})


def _not_none(*values: Any) -> Iterator[Any]:
    return (value for value in values if value is not None)


def _dump_types(types: dict[str, ColumnType | None]) -> dict[str, list[Any] | None]:
    """The column types, for the position to store, because a later read with few records may not show every column."""
    dumped: dict[str, list[Any] | None] = dict.fromkeys(types)
    for name, type_ in types.items():
        if type_:
            dumped[name] = [type_.kind.value, type_.size, type_.scale, type_.unsigned, type_.inferred]
    return dumped


def _parse_types(dumped: dict[str, list[Any] | None]) -> dict[str, ColumnType | None]:
    types: dict[str, ColumnType | None] = dict.fromkeys(dumped)
    for name, parts in dumped.items():
        if parts:
            kind, size, scale, unsigned, inferred = parts[:5]
            types[name] = ColumnType(Kind(kind), size, scale, unsigned=unsigned, inferred=inferred)
    return types
