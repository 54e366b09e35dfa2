"""Takes the keys out of ``pgoutput``'s messages, in version 1 of its protocol."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from airflow_incload.engines.changes import Changes, Key, join
from airflow_incload.engines.postgres.log.slot import lsn_of
from airflow_incload.engines.postgres.log.stream import HEADER

_BEGIN, _RELATION, _INSERT, _UPDATE, _DELETE, _TRUNCATE, _NEW, _TEXT = b"BRIUDTNt"
_BEGINNING = struct.Struct(">qqI").unpack_from
_LENGTH = struct.Struct(">I").unpack_from
_BODY = HEADER + 5
"""The offset just past a message's type and its table's oid."""


@dataclass(frozen=True)
class Snapshot:
    xmax: int
    running: frozenset[int]

    @classmethod
    def parse(cls, text: str) -> Snapshot:
        _, xmax, running = text.split(":")
        return cls(int(xmax), frozenset(map(int, filter(None, running.split(",")))))

    def sees(self, xid: int) -> bool:
        """Whether the snapshot sees the transaction's changes. The log has only the low 32 bits of its id."""
        behind = (self.xmax - xid) & 0xFFFFFFFF
        return 0 < behind < 2**31 and self.xmax - behind not in self.running


@dataclass(eq=False)
class WalFollower:
    changes: Changes
    start: int | None
    last_read: list[int] | None = None
    """The LSN and xid of the last transaction before ``start`` that changed the table."""
    last: list[int] | None = None
    """The LSN and xid of the last such transaction before the next read's start."""


class WalDecoder:
    def __init__(self, oids: Mapping[Changes, Sequence[int]], snapshot: Snapshot, end: int) -> None:
        self.snapshot = snapshot
        self.end = end
        self.followers: list[WalFollower] = []
        self._by_oid = defaultdict[bytes, list[WalFollower]](list)
        for changes, its_oids in oids.items():
            start = lsn_of(changes.since.at) if changes.since else None
            follower = WalFollower(changes, start)
            self.followers.append(follower)
            for oid in its_oids:
                self._by_oid[oid.to_bytes(4)].append(follower)
        self.position = end
        """The next read's start: the first commit that the snapshot does not see."""
        self.unseen_since: int | None = None
        """That commit's time, in microseconds since 2000."""
        self._places: dict[tuple[bytes, Changes], list[int]] = {}
        self._changed: set[Changes] = set()
        self._put_back: list[bytes] = []

    def extend(self, snapshot: Snapshot, end: int) -> None:
        """After a read with ``will_go_on``, get ready to read up to a later snapshot."""
        self.snapshot = snapshot
        self.end = end
        self.position = end

    def read(self, messages: Iterable[bytes], will_go_on: bool = False) -> None:
        """Collect the keys in the messages.

        :param will_go_on: Stop at the first transaction that the snapshot does not see, as the next snapshot may.
        """
        routes: dict[bytes, list[tuple[Changes, list[int], int]]] = {}
        transaction = (0, 0, 0)
        put_back = self._put_back
        self._put_back = []
        for message in chain(put_back, messages):
            kind = message[HEADER]
            oid = message[HEADER + 1 : _BODY]
            if kind in (_INSERT, _UPDATE, _DELETE):
                if (route := routes.get(oid)) is None:
                    route = self._route(oid, *transaction)
                    routes[oid] = route
                for changes, places, count in route:
                    _collect(changes, message, kind, places, count)
            elif kind == _BEGIN:
                self._commit()
                routes = {}
                transaction = _BEGINNING(message, HEADER + 1)
                lsn, _, xid = transaction
                if lsn >= self.end or (will_go_on and not self.snapshot.sees(xid)):
                    self._put_back = [message]
                    return
            elif kind == _RELATION:
                routes.pop(oid, None)
                self._describe(oid, message)
            elif kind == _TRUNCATE:
                for start in range(_BODY + 1, len(message), 4):
                    for changes in self._readers(message[start : start + 4], *transaction):
                        changes.mark_incomplete("the table was truncated")
        self._commit()

    def _commit(self) -> None:
        if len(self._changed) > 1:
            join(self._changed)
        self._changed.clear()

    def _describe(self, oid: bytes, message: bytes) -> None:
        at = message.index(0, message.index(0, _BODY) + 1) + 4
        names = []
        while at < len(message):
            end = message.index(0, at + 1)
            is_identity = message[at] & 1
            names.append(message[at + 1 : end].decode() if is_identity else None)
            at = end + 9
        for follower in self._by_oid.get(oid, ()):
            changes = follower.changes
            self._places[oid, changes] = [names.index(name) for name in changes.table.key if name in names]

    def _readers(self, oid: bytes, lsn: int, time: int, xid: int) -> list[Changes]:
        """The streams that have not yet loaded this transaction's changes to that table."""
        followers = self._by_oid.get(oid, ())
        if followers and not self.snapshot.sees(xid):
            if lsn < self.position:
                self.position = lsn
                self.unseen_since = time
            return []
        readers = []
        for follower in followers:
            if lsn < self.position:
                follower.last = [lsn, xid]
            if follower.start is None:
                continue
            if lsn < follower.start:
                follower.last_read = [lsn, xid]
            else:
                readers.append(follower.changes)
        self._changed.update(readers)
        return readers

    def _route(self, oid: bytes, lsn: int, time: int, xid: int) -> list[tuple[Changes, list[int], int]]:
        route = []
        for changes in self._readers(oid, lsn, time, xid):
            places = self._places[oid, changes]
            if len(places) < len(changes.table.key):
                changes.mark_incomplete("the log lacks its key")
            elif changes.incomplete_reason is None:
                route.append((changes, places, max(places) + 1))
        return route


def _collect(changes: Changes, message: bytes, kind: int, places: list[int], count: int) -> None:
    """Record a change's keys. A message has the old row first if the key changed or the whole row is logged."""
    if message[_BODY] == _NEW:
        old = None
        new = _key(message, _values(message, _BODY + 3, count)[0], places)
    else:
        values, end = _values(message, _BODY + 3, int.from_bytes(message[_BODY + 1 : _BODY + 3]))
        old = _key(message, values, places)
        new = old
        if old and kind == _UPDATE:  # a long value that stays the same is left out of the new row
            later = _values(message, end + 3, count)[0]
            new = _key(message, [one or other for one, other in zip(later, values, strict=False)], places)
    if new is None:
        changes.mark_incomplete("the log lacks its key")
        return
    if old and (kind == _DELETE or old != new):
        changes.removed.add(old)
    if kind != _DELETE:
        changes.touched.add(new)


def _values(message: bytes, at: int, count: int) -> tuple[list[tuple[int, int] | None], int]:
    """Where each of a row's first values lies, and where they end."""
    values: list[tuple[int, int] | None] = []
    for _ in range(count):
        if message[at] == _TEXT:
            start = at + 5
            at = start + _LENGTH(message, at + 1)[0]
            values.append((start, at))
        else:
            values.append(None)
            at += 1
    return values, at


def _key(message: bytes, values: Sequence[tuple[int, int] | None], places: list[int]) -> Key | None:
    key: Key = ()
    for place in places:
        if (span := values[place]) is None:
            return None
        key += (message[span[0] : span[1]].decode(),)
    return key
