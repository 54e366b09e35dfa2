"""Reads a record source from a position on, and learns the next position from the records."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date, datetime
from typing import Any

from airflow_incload.core.batch import Extraction, Reading
from airflow_incload.core.cursor import Window, now
from airflow_incload.core.errors import DataError, RefusedError
from airflow_incload.core.ports import Reader
from airflow_incload.core.run import Run
from airflow_incload.core.schema import MOMENTS, NUMBERS, ColumnType, Kind
from airflow_incload.core.stored import tag, untag
from airflow_incload.core.watermark import Position, digest
from airflow_incload.sources.inference.rules import Rules
from airflow_incload.sources.record_source.cursor_values import CursorValues, kind_of, read_text
from airflow_incload.sources.record_source.in_range import CursorRange, RecordsInRange
from airflow_incload.sources.record_source.source import RecordSource
from airflow_incload.sources.records import Records


@dataclass(frozen=True)
class Fetched:
    clock: datetime | None = None
    """The source's own time when the read began, if it told."""
    at_once: int | None = None
    """How many of the first rows show one instant. None is all."""
    shifted: bool = False
    """The records moved about while they were read, so one may have been missed."""


class RecordReader(Reader):
    is_told = True
    """Whether the source selects by ``since`` itself."""
    server = ""
    """What else a position depends on, beyond the stream's identity."""

    def __init__(self, source: RecordSource, run: Run) -> None:
        self.options, self.run = source, run

    @abstractmethod
    def fetch(self, records: Records, since: Any, until: Any) -> Fetched:
        """Add the records whose cursor is ``since`` or later. Others may come too, and either bound may be None."""

    @property
    def definition(self) -> str:
        options, identity = self.options, self.options.identity()
        cursor = (options.cursor, options.cursor_timezone, options.cursor_format, options.cursor_unit)
        return digest(cursor, identity.place, identity.scope, self.server)

    def _records(self, known: dict[str, ColumnType | None]) -> Records:
        table, widening = self.destination, NUMBERS | MOMENTS
        loaded = {name: type_ for name, type_ in table.loaded.items() if type_.inferred and type_.kind in widening}
        cursor, texts = self.options.cursor, table.text_columns
        rules = Rules(known=known, loaded=loaded, existing=table.columns, texts=texts, cursor=cursor)
        return Records(replace(rules, columns=self.options.column_rules()))

    def _take(self, records: Records, since: Any = None, until: Any = None) -> Fetched:
        fetched = self.fetch(records, since, until)
        if records.rows and not records.schema.columns:
            raise DataError(f"{self.options.identity().label}: none of the records is an object with fields.")
        return fetched

    def read(self, position: Position) -> Extraction:
        return self._read(position, self.options.initial_value)

    def read_all(self) -> Extraction:
        return self._read(Position(), None)

    def _read(self, saved: Position, initial: Any) -> Extraction:
        columns = saved.source_state.get("columns", {})
        if saved.rewound:
            saved = Position(saved.watermark, source_state={"columns": columns})
        began, records = now(), self._records(_recall(columns))
        if self.options.cursor is None:
            self._take(records)
            return Extraction(records.schema, records, Reading(began, complete=True, current=True, rereads=False))
        since = self._since(saved.watermark, initial)
        fetched = self._take(records, since)
        reading = Reading(began, saved, range="all rows" if since is None else f"{self.options.cursor} >= {since}")
        reading.complete = since is None
        if not (records.rows or records.schema.find(records.column_of(self.options.cursor))):
            return Extraction(records.schema, records, reading)
        rows = RecordsInRange(self.options, records, saved, since)
        cursors, start = rows.cursors, rows.cursors.parse(since, "The watermark")
        rows.keep(self._lowest_wanted(start, cursors.parse(initial, "initial_value")))
        cursor_range = rows.cursor_range(cursors.ceiling(min(began, fetched.clock or began)), fetched.at_once)
        reading.cursor, reading.null_cursors = cursors.cursor, cursor_range.null_cursor
        # Older records than were asked for may be older versions, which must not replace what is stored.
        reading.current = start is None or cursor_range.lowest is None or cursor_range.lowest >= start
        saved = replace(saved, watermark=cursors.parse(saved.watermark, "The watermark"))
        position = _advance(saved, cursor_range, fetched.shifted, began)
        boundary = rows.boundary(position.watermark) if records.rows else saved.source_state.get("boundary")
        known = {"columns": _remember(rows.types), "boundary": boundary}
        reading.position = replace(position, source_state=position.source_state | known)
        return Extraction(rows.schema, rows, reading)

    def has_new_rows(self, position: Position) -> bool:
        """A record that ties with the watermark shows in the position's summary of the boundary."""
        extraction = self.read(position)
        rows = sum(chunk.num_rows for chunk in extraction.chunks)
        return bool(rows) and bool(
            self.options.cursor is None or position.held or extraction.reading.position != position
        )

    def _lowest_wanted(self, start: Any, floor: Any) -> Any:
        """A source that was told where to start may know of a late record, so only the floor keeps one out."""
        if not self.is_told:
            return start
        return None if floor is None else min(floor, start)

    def _since(self, watermark: Any, initial: Any) -> Any:
        if watermark is None:
            return self._given(initial, "initial_value")
        cursors = self._cursors_like(watermark)
        return cursors.cursor.reread_from(cursors.parse(watermark, ""), cursors.parse(initial, "initial_value"))

    def _given(self, value: Any, what: str) -> Any:
        """Before any record has come, a value's own form tells what kind of cursor it is."""
        if value is None:
            return None
        return self._cursors_like(read_text(value, self.options.cursor_format)).parse(value, what)

    def _cursors_like(self, value: Any) -> CursorValues:
        kind = Kind.INTEGER if self.options.cursor_unit and isinstance(value, date) else kind_of(value)
        return CursorValues(self.options, self.options.cursor or "", kind, [value])

    def read_window(self, window: Window) -> Extraction:
        if (name := self.options.cursor) is None:
            raise RefusedError("A backfill reads a range of the cursor, but the source has no cursor.")
        began, records = now(), self._records({})
        since, until = self._given(window.start, "The backfill's start"), self._given(window.end, "The backfill's end")
        self._take(records, since, until)
        sides = [f"{name} {sign} {bound}" for sign, bound in ((">=", since), ("<", until)) if bound is not None]
        reading = Reading(began, range=f"backfill of {' and '.join(sides)}")
        if not records.rows:
            return Extraction(records.schema, records, reading)
        rows = RecordsInRange(self.options, records, Position(), None)
        cursors = rows.cursors
        bounds = Window(cursors.parse(window.start, "The backfill's start"), cursors.parse(window.end, "Its end"))
        rows.keep(*cursors.cursor.bounds(bounds), null_cursor=False)
        reading.cursor = cursors.cursor
        return Extraction(rows.schema, rows, reading)


def _advance(saved: Position, cursor_range: CursorRange, shifted: bool, began: datetime) -> Position:
    """A read that may have missed a record proposes a watermark, and the next, from the same start, confirms it."""
    highest = max(_present(saved.watermark, cursor_range.highest), default=None)
    confirmed = untag(saved.source_state.get("unconfirmed"))
    sure = max(_present(saved.watermark, confirmed, None if shifted else cursor_range.sure), default=None)
    if highest is None or (sure is not None and sure >= highest):
        return Position(sure)
    reason = "shifted while they were read" if shifted else "were not in the cursor's order"
    return Position(sure, f"the pages {reason}, so the next run reads them again", began, {"unconfirmed": tag(highest)})


def _present(*values: Any) -> Iterator[Any]:
    return (value for value in values if value is not None)


def _remember(types: dict[str, ColumnType | None]) -> dict[str, list[Any] | None]:
    """A few records, or none, do not show every column. The position carries them from read to read."""
    return {name: [t.kind.value, t.size, t.scale, t.unsigned, t.inferred] if t else None for name, t in types.items()}


def _recall(source_state: dict[str, list[Any] | None]) -> dict[str, ColumnType | None]:
    return {
        name: ColumnType(Kind(t[0]), t[1], t[2], unsigned=t[3], inferred=t[4]) if t else None
        for name, t in source_state.items()
    }
