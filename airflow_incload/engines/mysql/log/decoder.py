"""Reads a binlog's events, and records each table's changed keys or the reason why they may be incomplete."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

from airflow_incload.core.schema import TableName
from airflow_incload.engines.changes import Changes, join
from airflow_incload.engines.mysql.log import events
from airflow_incload.engines.mysql.log.drift import Alterations
from airflow_incload.engines.mysql.log.events import HEADER, MALFORMED, Place, UnreadableError, place_of
from airflow_incload.engines.mysql.log.keys import key_type
from airflow_incload.engines.mysql.log.rows import (
    DELETE,
    ROW_EVENTS,
    UPDATE,
    RowDecoder,
    StoredColumn,
    fields_of,
    table_of,
)
from airflow_incload.engines.mysql.log.statements import Statement
from airflow_incload.engines.mysql.log.tables import Cascade, MySQLTable
from airflow_incload.engines.mysql.log.tokens import may_be_same

Handler: TypeAlias = Callable[[bytes], None]
MakeHandler: TypeAlias = Callable[[list[StoredColumn]], Handler]

_PARTIAL_JSON = 39
_COMMITS = (16, 38)
# Values for a statement, heartbeats, and bookkeeping of the files and the GTIDs.
_IGNORED = frozenset({5, 9, 11, 13, 14, 17, 27, 28, 29, 35, 36, 37, 41, 160, 161, 163, 164})
_IGNORABLE = 0x80
_INTEGER = re.compile(r"(?:tiny|small|medium|big)?int\b(?:\(\d+\))?( unsigned)?")
_MOST_PARENTS = 10_000
"""The most deleted parent keys to look up in a target."""


class BinlogFollower(NamedTuple):
    changes: Changes
    start: Place
    table: MySQLTable
    cascades: Sequence[tuple[Cascade, MySQLTable]]
    """Every cascade that can reach the table, each with its parent table."""


class Write(NamedTuple):
    """Statements that were logged in place of their rows, and that could reach a followed table only by a trigger."""

    why: str
    followers: Sequence[BinlogFollower]


class BinlogDecoder:
    """Collects the changed keys of the followed tables from a stream of events.

    :param is_durable: The server loses nothing from its binlog in a crash.
    """

    def __init__(self, followers: Iterable[BinlogFollower], end: Place, *, folds_case: bool, is_durable: bool) -> None:
        self._waiting = sorted(followers, key=lambda follower: follower.start, reverse=True)
        self._reading: list[BinlogFollower] = []
        self._end = end
        self._is_durable = is_durable
        self._fold: Callable[[str], str] = str.lower if folds_case else str
        self._watchers: dict[tuple[str, str], list[tuple[Changes, MakeHandler]]] = defaultdict(list)
        self._handlers_of = lru_cache(maxsize=4096)(self._handlers)
        self._mapped: dict[bytes, list[tuple[Changes, Handler]]] = {}
        self._changed: set[Changes] = set()
        self._prepared: dict[str, int] = {}
        """For each prepared XA transaction, how many tables were being read when its rows went by."""
        self._file = 0
        self._was_closed = True
        self.alterations = defaultdict[Changes, Alterations](Alterations)
        """What the statements did to each table's columns."""
        self.writes: dict[TableName, Write] = {}
        self.has_definitions = False
        """Whether a statement may have dropped a trigger."""

    def extend(self, end: Place) -> None:
        """Move the end further, so that the next ``read`` continues up to it."""
        self._end = end

    def read(self, stream: Iterable[bytes]) -> None:
        try:
            self._read(events.reaching(events.checked(stream), self._end))
        except MALFORMED as error:
            self.has_definitions = True
            self._reach((2**63, 0))
            self._mark_incomplete(f"the log cannot be read: {_why(error)}", self._reading)
        self._commit()

    def _read(self, stream: Iterable[bytes]) -> None:
        for event in stream:
            if (kind := event[4]) == events.TABLE_MAP:
                self._mapped[event[HEADER : HEADER + 6]] = self._handlers_of(event[HEADER:])
            elif kind in ROW_EVENTS or kind == _PARTIAL_JSON:
                for changes, handle in self._mapped[event[HEADER : HEADER + 6]]:
                    try:
                        handle(event)
                    except MALFORMED as error:
                        changes.mark_incomplete(f"its rows in the log cannot be read: {_why(error)}")
            elif kind in events.BEGINNINGS:
                self._commit()
                *_, size, following = events.header_of(event)
                place = (self._file, following - size)
                if place >= self._end:
                    return
                self._reach(place)
            elif kind == events.PAYLOAD:
                self._read(events.unpacked(event))
            elif kind not in _COMMITS and kind not in _IGNORED:
                self._other(kind, event)

    def _other(self, kind: int, event: bytes) -> None:
        if kind in (events.QUERY, events.COMPRESSED_QUERY):
            if not event.endswith(b"\0BEGIN"):
                self._statement(Statement.of(event))
        elif kind == events.ROTATE:
            self._file = place_of(*events.rotation_of(event))[0]
        elif kind == events.STOP:
            self._was_closed = True
        elif kind == events.FORMAT:
            self._reach((self._file, 0))
            has_started = any(event[HEADER + 52 : HEADER + 56])
            if has_started and not (self._was_closed or self._is_durable):
                self._mark_incomplete(
                    "the server crashed, and with its settings the binlog may have lost commits", self._reading
                )
            self._was_closed = False
        elif not event[17] & _IGNORABLE:  # such as LOAD DATA logged as a statement, or an incident event
            self._reach((self._file, events.header_of(event)[4] - 1))
            self._mark_incomplete(f"the log has an event of type {kind}, which may stand for any change", self._reading)

    def _commit(self) -> None:
        if len(self._changed) > 1:
            join(self._changed)
        self._changed.clear()
        self._mapped.clear()

    def _reach(self, place: Place) -> None:
        while self._waiting and self._waiting[-1].start <= place:
            follower = self._waiting.pop()
            self._reading.append(follower)
            self._watch(follower.table.name, follower.changes, partial(self._key_handler, follower))
            for cascade, parent in follower.cascades:
                self._watch(parent.name, follower.changes, partial(self._cascade_handler, follower, cascade, parent))
            self._handlers_of.cache_clear()

    def _watch(self, name: TableName, changes: Changes, make: MakeHandler) -> None:
        self._watchers[self._fold(name.schema or ""), self._fold(name.name)].append((changes, make))

    def _handlers(self, body: bytes) -> list[tuple[Changes, Handler]]:
        table_map = bytes(HEADER) + body
        schema, name, at = table_of(table_map)
        handlers = []
        for changes, make in self._watchers.get((self._fold(schema.decode()), self._fold(name.decode())), ()):
            try:
                handlers.append((changes, make(fields_of(table_map, at))))
            except MALFORMED as error:
                handlers.append((changes, partial(self._unreadable, changes, _why(error))))
        return handlers

    def _unreadable(self, changes: Changes, why: str, event: bytes) -> None:
        self._changed.add(changes)
        raise UnreadableError(why)

    def _key_handler(self, follower: BinlogFollower, fields: list[StoredColumn]) -> Handler:
        changes = follower.changes
        key = follower.table.key
        places = follower.table.places([column.name for column in key])
        kinds = [key_type(column.type) for column in key]
        if not all(kind and fields[place].code in kind.codes for place, kind in zip(places, kinds, strict=True)):
            raise UnreadableError("its key had another type")
        decoder = RowDecoder(fields, places)
        as_key = _key_maker([kind.decode for kind in kinds if kind])

        def handle(event: bytes) -> None:
            self._changed.add(changes)
            if changes.incomplete_reason:
                return
            if event[4] == _PARTIAL_JSON:
                raise UnreadableError("binlog_row_value_options is PARTIAL_JSON")
            add = changes.removed.add if ROW_EVENTS[event[4]][0] == DELETE else changes.touched.add
            for image, after in decoder.rows(event):
                if after and after != image:  # a MINIMAL image leaves out what stays the same
                    after = [old if new is None else new for old, new in zip(image, after, strict=True)]
                    if after != image:
                        changes.removed.add(as_key(image))
                        image = after
                add(as_key(image))

        return handle

    def _cascade_handler(
        self, follower: BinlogFollower, cascade: Cascade, parent: MySQLTable, fields: list[StoredColumn]
    ) -> Handler:
        changes = follower.changes
        decoder = RowDecoder(fields, parent.places(cascade.on_update_of))
        deletes = (DELETE, UPDATE) if parent.is_versioned else (DELETE,)

        def cascades(event: bytes) -> bool:
            operation = ROW_EVENTS[event[4]][0] if event[4] in ROW_EVENTS else UPDATE
            if operation in deletes and cascade.on_delete:
                return True
            if operation != UPDATE or not cascade.on_update_of:
                return False
            pairs = (pair for before, after in decoder.rows(event) for pair in zip(before, after or (), strict=True))
            return event[4] == _PARTIAL_JSON or any(new is not None and new != old for old, new in pairs)

        note_parents = _parent_collector(follower, cascade, parent, fields)

        def handle(event: bytes) -> None:
            if not cascades(event):
                return
            self._changed.add(changes)
            if not (note_parents and note_parents(event)):
                changes.mark_incomplete(
                    f"a change of {parent.name.name} may have cascaded to it, which the log does not show"
                )

        return handle

    def _statement(self, statement: Statement) -> None:
        if xa := statement.xa:
            step, transaction = xa
            if step == "END":
                self._prepared[transaction] = len(self._reading)
            else:
                late = self._reading[self._prepared.pop(transaction, 0) :]
                self._mark_incomplete("an XA transaction has committed, which was prepared before the last run", late)
        elif statement.writes_rows:
            self._write(statement)
        elif statement.is_definition:
            self._definition(statement)

    def _write(self, statement: Statement) -> None:
        why = f"a session logged a statement in place of its rows ({statement.opening})"
        table = statement.only_table
        if table is None:
            self._mark_incomplete(why, self._reading)
            return
        if table in self.writes and len(self.writes[table].followers) == len(self._reading):
            return
        self.writes[table] = Write(why, list(self._reading))
        for follower in self._reading:
            reaching = (follower.table, *(parent for _, parent in follower.cascades))
            if any(may_be_same(table, each.name) for each in reaching):
                follower.changes.mark_incomplete(why)

    def _definition(self, statement: Statement) -> None:
        self.has_definitions = True
        self.give_up_on_writes()
        if not statement.is_harmless:
            for follower in self._reading:
                self._alteration(statement, follower)

    def give_up_on_writes(self) -> None:
        """Mark the keys as incomplete, since the catalog no longer shows which triggers the written tables had."""
        while self.writes:
            _, write = self.writes.popitem()
            self._mark_incomplete(write.why, write.followers)

    def _alteration(self, statement: Statement, follower: BinlogFollower) -> None:
        alterations = statement.alterations
        why = f"the log has a statement {statement.verb} that names"
        if statement.may_alter(follower.table.name):
            if alterations:
                self.alterations[follower.changes].extend(alterations)
            else:
                follower.changes.mark_incomplete(f"{why} {follower.table.name.name}")
        if alterations is None or alterations.moves_columns:  # otherwise the parent's events are still read rightly
            for _, parent in follower.cascades:
                if statement.may_alter(parent.name):
                    follower.changes.mark_incomplete(f"{why} {parent.name.name}")

    @staticmethod
    def _mark_incomplete(why: str, followers: Iterable[BinlogFollower]) -> None:
        for follower in followers:
            follower.changes.mark_incomplete(why)


def _parent_collector(
    follower: BinlogFollower, cascade: Cascade, parent: MySQLTable, fields: list[StoredColumn]
) -> Callable[[bytes], bool] | None:
    """A function that records the parents which an event deletes, and returns whether it could.

    None unless the table refers to the parent directly, by an integer column. Text keys are left out, because engines
    disagree on which texts are equal.
    """
    table = follower.table.name
    column, parents_column = cascade.first_pair
    is_own_ancestor = any(other.parent == table for other, _ in follower.cascades)
    [place] = parent.places([parents_column])
    integer = _INTEGER.match(parent.column_texts[place])
    if cascade.child != table or is_own_ancestor or integer is None:
        return None
    decoder = RowDecoder(fields, [place])
    is_signed = not integer[1]

    def note_parents(event: bytes) -> bool:
        if event[4] not in ROW_EVENTS or ROW_EVENTS[event[4]][0] != DELETE:
            return False
        parents = follower.changes.deleted_parents.setdefault(column, set())
        for [value], _ in decoder.rows(event):
            if not isinstance(value, bytes) or len(parents) >= _MOST_PARENTS:
                return False
            parents.add(int.from_bytes(value, "little", signed=is_signed))
        return True

    return note_parents


def _key_maker(decoders: Sequence[Callable[[bytes], str]]) -> Callable[[list[Any]], tuple[str, ...]]:
    first = decoders[0]
    is_single = len(decoders) == 1

    def as_key(image: list[Any]) -> tuple[str, ...]:
        try:
            if is_single:
                return (first(image[0]),)
            return tuple([decode(value) for decode, value in zip(decoders, image, strict=True)])
        except (TypeError, AttributeError):  # a MINIMAL image of a row whose key took its default
            raise UnreadableError("a row lacks its key") from None

    return as_key


def _why(error: Exception) -> str:
    """Only our own messages are passed on, since any other may quote a value."""
    return str(error) if isinstance(error, UnreadableError) else "an event is damaged"
