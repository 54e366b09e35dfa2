"""Compares the listed files with those that were loaded, to find the new, grown, rewritten and renamed ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from typing import Literal

from airflow_incload.sources.files.listing import File
from airflow_incload.sources.files.state import FileEntry, Prefix, key_of

_MOST_ROTATED = 1000
"""If more files than this are rewritten at once, they are not checked for log rotation."""
LongestMatch = Callable[[File, Iterable[Prefix]], tuple[Prefix | None, bool]]
"""Gives the longest of the prefixes that the file begins with, and whether the file has more after it."""


@dataclass(frozen=True)
class FileChange:
    """A listed file, and how it differs from what was loaded."""

    file: File
    state: Literal["new", "grown", "rewritten", "resumed", "loaded"]
    """``resumed`` means that it grew after a rewrite, so the writer may only have been finishing that rewrite."""
    id: str
    rows_have_id: bool
    start: Prefix | None = None
    """The part that was loaded, if the file begins with it."""

    @property
    def repeats(self) -> bool:
        """Whether the file may contain rows that were loaded from it before."""
        return self.state in ("rewritten", "resumed")


@dataclass
class FileChanges:
    entries: dict[str, FileEntry]
    """The entries to save. Those of ``unread`` files are up to date only after ``note_read``."""
    gone: bool
    """Whether a file that was loaded is no longer there under any name."""
    unread: list[FileChange] = field(default_factory=list)
    loaded: list[FileChange] = field(default_factory=list)
    """The files that have nothing new."""

    @property
    def repeats(self) -> bool:
        return any(each.repeats for each in self.unread)

    def as_all_new(self) -> FileChanges:
        """Treat every file as new, and keep only the ids from earlier loads."""
        unread = [replace(each, state="new", start=None) for each in (*self.loaded, *self.unread)]
        return FileChanges(entries={}, gone=False, unread=unread)

    def with_rewritten_as_new(self, stores_ids: bool) -> FileChanges:
        """Treat a rewritten file as a new file of the same name. A new id tells its rows apart from the old file's."""

        def as_new(change: FileChange) -> FileChange:
            if change.state == "rewritten":
                return FileChange(change.file, "new", key_of(f"after {change.id}"), stores_ids)
            return replace(change, state="grown") if change.state == "resumed" else change

        return replace(self, unread=list(map(as_new, self.unread)))

    def with_grown_as_resumed(self) -> FileChanges:
        """Mark grown files to be read again. With a fixed ``footer``, their former last lines turn out to be rows."""
        unread = [replace(each, state="resumed") if each.state == "grown" else each for each in self.unread]
        return replace(self, unread=unread)

    def note_read(self, read: FileChange, prefix: Prefix, unfinished: bool) -> None:
        file = read.file
        key = key_of(read.file.path)
        rewritten = read.state == "rewritten" or (read.state == "loaded" and self.entries[key].rewritten)
        version = "" if unfinished else file.version
        self.entries[key] = FileEntry(file.signature, version, prefix, rewritten, read.id, read.rows_have_id)


def find_changes(
    files: Sequence[File],
    before: dict[str, FileEntry],
    longest_match: LongestMatch,
    *,
    stores_ids: bool,
    rewound: bool,
    knows_sizes: bool,
) -> FileChanges:
    """Compare the listed files with the loaded ones. A loaded file is opened only if its metadata may have changed."""
    by_key = ((key_of(file.path), file) for file in files)
    listed = {key: file for key, file in by_key if key in before or file.size != 0}
    matches: dict[str, tuple[Prefix | None, bool]] = {}
    for key, file in listed.items():
        if entry := before.get(key):
            unchanged = file.version and file.version == entry.version
            matches[key] = (entry.prefix, False) if unchanged else longest_match(file, [entry.prefix])
    displaced = {key for key, (prefix, _) in matches.items() if prefix is None}
    renames = _Renames(before, listed, displaced, rewound, knows_sizes)
    for key, file in listed.items():
        if key not in matches or key in displaced:
            matches[key] = renames.claim(key, file, longest_match)

    entries = {key: entry for key, entry in before.items() if key not in renames.claimed}
    result = FileChanges(entries, gone=bool(renames.gone - renames.claimed.keys()))
    renamed = {new: before[old] for old, new in renames.claimed.items()}
    taken = {entry.id for entry in before.values()}
    for key, file in listed.items():
        prefix, more = matches[key]
        own = result.entries.get(key)
        earlier = renamed.get(key, own)
        id_ = earlier.id if earlier else _unused_id(key, taken)
        rows_have_id = earlier.rows_have_id if earlier else stores_ids
        was_rewritten = own is not None and own.rewritten
        if prefix is None:
            result.unread.append(FileChange(file, "rewritten" if own else "new", id_, rows_have_id))
        elif more and was_rewritten:
            result.unread.append(FileChange(file, "resumed", id_, rows_have_id, prefix))
        else:
            result.entries[key] = FileEntry(file.signature, file.version, prefix, was_rewritten, id_, rows_have_id)
            if more:
                result.unread.append(FileChange(file, "grown", id_, rows_have_id, prefix))
            else:
                result.loaded.append(FileChange(file, "loaded", id_, rows_have_id))
    return result


def _unused_id(key: str, taken: Collection[str]) -> str:
    """An id for a new file. That is its key, unless a file that was rotated away from this name still has that id."""
    candidates = chain([key], (key_of(f"{key} {turn}") for turn in count(len(taken))))
    return next(id_ for id_ in candidates if id_ not in taken)


class _Renames:
    """Finds loaded files that are now under another name, because they were renamed, gzipped or rotated.

    Equal content alone is not enough, because tomorrow's file may have the same rows as today's. It is enough after a
    reset, which must not double any row even if the files were copied to another place.
    """

    def __init__(
        self,
        before: dict[str, FileEntry],
        listed: dict[str, File],
        displaced: set[str],
        rewound: bool,
        knows_sizes: bool,
    ) -> None:
        self.before = before
        self.displaced = displaced if len(displaced) <= _MOST_ROTATED else set()
        self.gone = before.keys() - listed.keys()
        self._of_any_size = self.gone if rewound and not knows_sizes else set()
        self.claimed: dict[str, str] = {}
        """The new key of each renamed file, by its old key."""
        self._alike: dict[str | int | None, list[str]] = defaultdict(list)
        """The keys of the files that are gone, by signature. After a reset they are also listed by size."""
        for key in self.gone:
            self._alike[before[key].signature].append(key)
            if rewound and knows_sizes:
                self._alike[before[key].prefix.length].append(key)

    def claim(self, key: str, file: File, longest_match: LongestMatch) -> tuple[Prefix | None, bool]:
        """Match the file to a loaded one that had another name. No later file can match the same one."""
        unzipped = self.gone & {key_of(file.path.removesuffix(".gz"))}
        alike = [*self._alike[file.signature], *self._alike[file.size]]
        possible = {*alike, *self._of_any_size, *unzipped, *self.displaced}
        candidates = possible - self.claimed.keys() - {key}
        owners = {self.before[other].prefix: other for other in candidates}
        prefix, more = longest_match(file, owners)
        if prefix:
            self.claimed[owners[prefix]] = key
        return prefix, more
