"""Compares the files that are there with those that were loaded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Literal

from airflow_incload.sources.files.content import Content
from airflow_incload.sources.files.listing import File
from airflow_incload.sources.files.state import FileEntry, Mark, key_of

_MOST_ROTATED = 1000
"""When more files than this are rewritten at once, it is not a log's rotation."""


@dataclass(frozen=True)
class Unread:
    """A file with something to read."""

    file: File
    state: Literal["new", "grown", "rewritten", "resumed", "loaded"]
    """A file that grew after a rewrite is resumed: the writer may only have been finishing."""
    id: str
    stored_id: bool
    start: Mark | None = None

    @property
    def repeats(self) -> bool:
        """Whether it may have rows that were loaded from it before."""
        return self.state in ("rewritten", "resumed")


@dataclass
class Survey:
    entries: dict[str, FileEntry]
    """Those of the last load, brought up to date but for ``unread``."""
    gone: bool
    """A file that was loaded is no longer there, under any name."""
    unread: list[Unread] = field(default_factory=list)
    loaded: list[Unread] = field(default_factory=list)
    """The files that have nothing new."""

    @property
    def repeats(self) -> bool:
        return any(each.repeats for each in self.unread)

    def anew(self) -> Survey:
        """Of the earlier loads it keeps only the ids."""
        return Survey({}, False, [replace(each, state="new", start=None) for each in (*self.loaded, *self.unread)])

    def note(self, read: Unread, mark: Mark, unfinished: bool) -> None:
        file, key = read.file, key_of(read.file.path)
        rewritten = read.state == "rewritten" or (read.state == "loaded" and self.entries[key].rewritten)
        version = "" if unfinished else file.version
        self.entries[key] = FileEntry(file.stamp, version, mark, rewritten, read.id, read.stored_id)


def survey(
    files: Sequence[File],
    before: dict[str, FileEntry],
    content: Callable[[File], Content],
    *,
    stores_ids: bool,
    rewound: bool,
) -> Survey:
    """A file is opened only if its store shows a change, and then its content decides."""
    listed = {key: file for file in files if (key := key_of(file.path)) in before or file.size != 0}
    matches: dict[str, tuple[Mark | None, bool]] = {}
    for key, file in listed.items():
        if entry := before.get(key):
            unchanged = file.version and file.version == entry.version
            matches[key] = (entry.mark, False) if unchanged else content(file).longest_match([entry.mark])
    orphans = _Orphans(before, listed, {key for key, (mark, _) in matches.items() if mark is None}, rewound)
    for key, file in listed.items():
        if matches.get(key, (None, True))[0] is None:
            matches[key] = orphans.claim(key, content(file))

    entries = {key: entry for key, entry in before.items() if key not in orphans.claimed}
    result = Survey(entries, gone=bool(orphans.gone - orphans.claimed.keys()))
    renamed = {new: before[old] for old, new in orphans.claimed.items()}
    taken = {entry.id for entry in before.values()}
    for key, file in listed.items():
        (mark, more), own = matches[key], result.entries.get(key)
        earlier = renamed.get(key, own)
        ids = (earlier.id, earlier.stored_id) if earlier else (_unused(key, taken), stores_ids)
        if mark is None:
            result.unread.append(Unread(file, "rewritten" if own else "new", *ids))
        elif more and own and own.rewritten:
            result.unread.append(Unread(file, "resumed", *ids))
        else:
            result.entries[key] = FileEntry(file.stamp, file.version, mark, bool(own and own.rewritten), *ids)
            if more:
                result.unread.append(Unread(file, "grown", *ids, mark))
            else:
                result.loaded.append(Unread(file, "loaded", *ids))
    return result


def _unused(key: str, taken: Collection[str]) -> str:
    """A file that was rotated away from this name has kept the id that goes with it."""
    id_ = key
    for turn in count(len(taken)):
        if id_ not in taken:
            break
        id_ = key_of(f"{key} {turn}")
    return id_


class _Orphans:
    """Loaded content that is no longer under its name. It may have been renamed, zipped or rotated.

    Equal content alone proves nothing, since tomorrow's file may rightly have the same rows as today's. It is
    enough only after a rewind, which must double nothing even if the files were copied to another place.
    """

    def __init__(
        self, before: dict[str, FileEntry], listed: dict[str, File], displaced: set[str], rewound: bool
    ) -> None:
        self.before = before
        self.displaced = displaced if len(displaced) <= _MOST_ROTATED else set()
        self.gone = before.keys() - listed.keys()
        self.claimed: dict[str, str] = {}
        """The new keys, by the old."""
        self._alike: dict[str | int | None, list[str]] = defaultdict(list)
        """The files that are gone, by their stamps and perhaps by their sizes."""
        for key in self.gone:
            self._alike[before[key].stamp].append(key)
            self._alike[before[key].mark.length] += [key] * rewound

    def claim(self, key: str, content: Content) -> tuple[Mark | None, bool]:
        file = content.file
        unzipped = self.gone & {key_of(file.path.removesuffix(".gz"))}
        candidates = (
            {*self._alike[file.stamp], *self._alike[file.size], *unzipped, *self.displaced}
            - self.claimed.keys()
            - {key}
        )
        owners = {self.before[other].mark: other for other in candidates}
        mark, more = content.longest_match(owners)
        if mark:
            self.claimed[owners[mark]] = key
        return mark, more
