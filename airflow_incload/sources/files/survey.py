"""Compares the files that are there with those that were loaded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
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
    state: Literal["new", "grown", "rewritten", "resumed"]
    """A file that grew after a rewrite is resumed: the writer may only have been finishing."""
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
    loaded: list[tuple[File, Mark]] = field(default_factory=list)
    """What was loaded of files, and is not to be read again."""

    @property
    def repeats(self) -> bool:
        return any(each.repeats for each in self.unread)

    def note(self, read: Unread, mark: Mark, unfinished: bool) -> None:
        file = read.file
        version = "" if unfinished else file.version
        self.entries[key_of(file.path)] = FileEntry(file.stamp, version, mark, read.state == "rewritten")


def survey(files: Sequence[File], before: dict[str, FileEntry], content: Callable[[File], Content]) -> Survey:
    """A file is opened only if its store shows a change, and then its content decides."""
    listed = {key: file for file in files if (key := key_of(file.path)) in before or file.size != 0}
    matches: dict[str, tuple[Mark | None, bool]] = {}
    for key, file in listed.items():
        if entry := before.get(key):
            unchanged = file.version and file.version == entry.version
            matches[key] = (entry.mark, False) if unchanged else content(file).longest_match([entry.mark])
    orphans = _Orphans(before, listed, {key for key, (mark, _) in matches.items() if mark is None})
    for key, file in listed.items():
        if matches.get(key, (None, True))[0] is None:
            matches[key] = orphans.claim(key, content(file))

    entries = {key: entry for key, entry in before.items() if key not in orphans.claimed}
    result = Survey(entries, gone=bool(orphans.gone - orphans.claimed))
    for key, file in listed.items():
        (mark, more), own = matches[key], result.entries.get(key)
        if mark is None:
            result.unread.append(Unread(file, "rewritten" if own else "new"))
        elif more and own and own.rewritten:
            result.unread.append(Unread(file, "resumed"))
        else:
            result.loaded.append((file, mark))
            result.entries[key] = FileEntry(file.stamp, file.version, mark, bool(own and own.rewritten))
            result.unread += [Unread(file, "grown", mark)] * more
    return result


class _Orphans:
    """Loaded content that is no longer under its name. It may have been renamed, zipped or rotated.

    Equal content alone proves nothing, since tomorrow's file may rightly have the same rows as today's.
    """

    def __init__(self, before: dict[str, FileEntry], listed: dict[str, File], displaced: set[str]) -> None:
        self.before = before
        self.displaced = displaced if len(displaced) <= _MOST_ROTATED else set()
        self.gone = before.keys() - listed.keys()
        self.claimed: set[str] = set()
        self._by_stamp = defaultdict(list)
        for key in self.gone:
            self._by_stamp[before[key].stamp].append(key)

    def claim(self, key: str, content: Content) -> tuple[Mark | None, bool]:
        file = content.file
        unzipped = self.gone & {key_of(file.path.removesuffix(".gz"))}
        candidates = {*self._by_stamp[file.stamp], *unzipped, *self.displaced} - self.claimed - {key}
        owners = {self.before[other].mark: other for other in candidates}
        mark, more = content.longest_match(owners)
        if mark:
            self.claimed.add(owners[mark])
        return mark, more
