"""Applies saved corrections to the rows that a load would reject, so that they stay corrected or dismissed."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from airflow_incload.core.batch import FILE, absent
from airflow_incload.core.corrections import Correction, Fields
from airflow_incload.core.edits import typed_array, typed_type
from airflow_incload.core.fit import Reject, fit, refused
from airflow_incload.core.lazy import np, pa, pc
from airflow_incload.core.rejects import Rejected, text_fields
from airflow_incload.core.schema import Column
from airflow_incload.core.values import array_to_text, as_text, cells_to_text
from airflow_incload.ledger.rejects import ListedReject, record_digest
from airflow_incload.write.context import Context
from airflow_incload.write.stager import Checked


class _Pattern(NamedTuple):
    """How to recognise the source row that a correction applies to."""

    names: tuple[str, ...]
    """The fields that must be equal. With none, it is the whole record as it was read."""
    by_key: bool = False
    """``names`` are the key and the corrected cells. The correction applies to every version with those values."""
    by_digest: bool = False


class Corrections:
    """One stream's corrections, in one load.

    :param as_listed: Gives a rejected row the form in which the ledger would store it.
    """

    def __init__(self, ctx: Context, as_listed: Callable[[Rejected], Rejected]) -> None:
        self._ctx = ctx
        self._as_listed = as_listed
        self._keys = ctx.layout.source_names(ctx.layout.keys)
        self._saved = [] if ctx.header.replays else ctx.corrections
        self._waiting: dict[_Pattern, dict[Hashable, list[Correction]]] = defaultdict(lambda: defaultdict(list))
        self._by_key: dict[tuple[str | None, ...], list[Correction]] = defaultdict(list)
        self._honoured: set[str] = set()
        self._overtaken: set[str] = set()
        usable = [] if self._masks_have_changed else self._saved
        for each in usable:
            pattern = self._pattern_of(each)
            self._waiting[pattern][self._identity_of(each, pattern)].append(each)
            if pattern.by_key:
                self._by_key[self._key(each.source_fields)].append(each)

    @property
    def _masks_have_changed(self) -> bool:
        """Whether the rules hide more than before, or hash with another key.

        The saved values were masked by the earlier rules, so they may be neither loaded nor kept.
        """
        before = self._ctx.states.get(self._ctx.header.stream.name)
        now = self._ctx.header.reading.rules
        has_new_key = before and before.rules and now and before.rules.key not in ("", now.key)
        return self._ctx.hides_more or bool(has_new_key)

    def _key(self, fields: Fields) -> tuple[str | None, ...]:
        return tuple(fields.get(name) for name in self._keys)

    def _pattern_of(self, correction: Correction) -> _Pattern:
        row = correction.row
        values = correction.values or {}
        ctx = self._ctx
        if row.kind == "bad":
            return _Pattern((), by_digest=not row.record)
        if not row.record:
            return _Pattern(tuple(values), by_digest=True)
        key = self._key(correction.source_fields)
        mends_its_cell = (row.column_name or "").lower() in map(str.lower, values)
        if key and None not in key and mends_its_cell and not correction.changes_key(self._keys):
            return _Pattern((*self._keys, *values), by_key=True)
        compared = {*ctx.header.schema.names, *(child.path for child in ctx.header.reading.nested.children)}
        compared -= set(ctx.derived)
        return _Pattern(tuple(name for name in correction.source_fields if name in compared))

    def _identity_of(self, correction: Correction, pattern: _Pattern) -> Hashable:
        if pattern.by_digest:
            return listed(correction).digest, correction.row.file
        return self._identity(correction.row, correction.source_fields, pattern)

    def _identity(self, row: Rejected, fields: Fields, pattern: _Pattern) -> Hashable:
        values = {name: fields.get(name) for name in pattern.names}
        if pattern.by_digest:
            record = json.dumps(values, ensure_ascii=False) if values else row.record
            return record_digest(self._ctx.header.stream.name, record), row.file
        if pattern.by_key:
            return tuple(values.values())
        return tuple(values.values()) or row.record, row.file

    def _take(self, row: Rejected) -> Correction | None:
        """Find the row's correction.

        One that is not matched by key is used only once, since an equal row is a different row.
        """
        row = self._as_listed(row)
        fields = text_fields(row.record)
        for pattern, waiting in self._waiting.items():
            if found := waiting.get(self._identity(row, fields, pattern)):
                return found[0] if pattern.by_key else found.pop(0)
        return None

    def apply_to(self, rows: Checked) -> Checked:
        if not self._waiting:
            return rows
        self._note_mended_rows(rows)
        found: dict[int, Correction] = {}
        for place, row in rows.rejected.items():
            if correction := self._take(row):
                found[place] = correction
        dismissed = {place for place, each in found.items() if self._leaves_out(each)}
        mendable = {place: each for place, each in found.items() if place not in dismissed}
        mended: set[int] = set()
        if mendable:
            rows, mended = self._mended(rows, mendable)
        for place, each in found.items():
            if place in dismissed or place in mended:
                self._honoured.add(each.reject_id)
            else:
                self._overtaken.add(each.reject_id)
        rejected = {place: row for place, row in rows.rejected.items() if place not in dismissed | mended}
        return replace(rows, rejected=rejected, dismissed=dismissed)

    def _leaves_out(self, correction: Correction) -> bool:
        """Whether the row is left out instead of corrected.

        A record's children are staged before it, under the source's key and with the source's values.
        """
        if not self._ctx.header.reading.nested.children:
            return correction.is_dismissal
        has_same_children = correction.row.kind != "bad" and correction.row.record
        return correction.is_dismissal or correction.changes_key(self._keys) or not has_same_children

    def _note_mended_rows(self, rows: Checked) -> None:
        """A correction ends when the source has a version of its row that fits."""
        if not (self._by_key and self._ctx.header.reading.current):
            return
        first_parts = pa.array([key[0] for key in self._by_key], pa.string())
        places = pc.indices_nonzero(pc.is_in(array_to_text(rows.source[self._keys[0]]), first_parts))
        keys = cells_to_text(rows.source.select(self._keys).take(places)).to_pylist()
        for place, key in zip(places.to_pylist(), keys, strict=True):
            if place not in rows.rejected:
                self._overtaken.update(each.reject_id for each in self._by_key.get(self._key(key), ()))

    def _mended(self, rows: Checked, found: Mapping[int, Correction]) -> tuple[Checked, set[int]]:
        """The rows with their corrected values, and the places of those that now fit."""
        source = rows.source
        fitted = rows.fitted
        misfits = set()
        ugly = {(each.row, each.column) for each in rows.ugly if each.row in found}
        for theirs, ours in self._ctx.layout.pairs:
            texts = _cells_of(theirs, found)
            ugly -= {(place, ours.name) for place in texts}
            ugly -= {(place, ours.name) for place in _only_refused(source, theirs, ours, found)}
            if not texts:
                continue
            places = list(texts)
            values, unfit = self._fitted(list(texts.values()), theirs, ours)
            misfits |= {places[each.row] for each in unfit}
            fitted = _with_cells(fitted, ours.name, places, values)
            if absent(theirs.name) in source.schema.names:
                is_absent = pa.array([theirs.name not in found[place].fields for place in places])
                flags = is_absent.cast(source[absent(theirs.name)].type)
                source = _with_cells(source, absent(theirs.name), places, flags)
        mended = found.keys() - misfits - {place for place, _ in ugly}
        return replace(rows, source=source, fitted=fitted), mended

    def _fitted(self, texts: Sequence[str | None], theirs: Column, ours: Column) -> tuple[pa.Array, list[Reject]]:
        """Check the values just as the correction's own load did."""
        typed = Column(theirs.name, typed_type(theirs.type))
        chunk = pa.record_batch({typed.name: typed_array(texts, typed.type)})
        fitted, unfit = fit(chunk, [(typed, ours)], self._ctx.db.dialect)
        return fitted.column(0), unfit

    def ended(self, is_read_whole: Callable[[ListedReject], bool]) -> tuple[Correction, ...]:
        """The corrections whose rows the source has mended, changed or deleted. Call it after the last chunk."""
        if self._masks_have_changed:
            return tuple(self._saved)
        unused = [each for each in self._saved if each.reject_id not in self._honoured]
        return tuple(each for each in unused if each.reject_id in self._overtaken or is_read_whole(listed(each)))


def listed(correction: Correction) -> ListedReject:
    return ListedReject(correction.reject_id, correction.row, correction.partition)


def _cells_of(column: Column, found: Mapping[int, Correction]) -> dict[int, str | None]:
    """By place, the column's corrected values. A broken record has no values of its own."""
    if column.name == FILE:
        return {}
    return {
        place: each.fields.get(column.name)
        for place, each in found.items()
        if each.row.kind == "bad" or column.name in (each.values or ())
    }


def _only_refused(chunk: pa.RecordBatch, theirs: Column, ours: Column, found: Mapping[int, Correction]) -> list[int]:
    """The rows that break the same constraint as before, and whose correction fixes it through another column."""
    if refused(theirs.name) not in chunk.schema.names:
        return []
    reasons = {place: chunk[refused(theirs.name)][place].as_py() for place in found}
    return [
        place
        for place, each in found.items()
        if reasons[place] and each.row.column_name == ours.name and each.row.reason.endswith(reasons[place])
    ]


def _with_cells(chunk: pa.RecordBatch, name: str, places: Collection[int], values: pa.Array) -> pa.RecordBatch:
    column = chunk[name]
    if column.type != values.type:  # one of them has values that travel as text, such as infinity
        column = _as_engine_text(column)
        values = _as_engine_text(values)
    order = np.arange(len(column))
    order[list(places)] = np.arange(len(column), len(column) + len(values))
    return chunk.set_column(chunk.schema.get_field_index(name), name, pa.concat_arrays([column, values]).take(order))


def _as_engine_text(array: pa.Array) -> pa.Array:
    if not pa.types.is_list(array.type):
        return as_text(array)
    lists = pa.ListArray.from_arrays(array.offsets, as_text(array.values), mask=array.is_null()).to_pylist()
    return pa.array([None if each is None else json.dumps(each, ensure_ascii=False) for each in lists], pa.string())
