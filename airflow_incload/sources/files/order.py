"""Orders files by name across runs. Without a cursor, the row from the later name wins, whenever the files arrive.

A file that arrives late is loaded together with all files of later names. A deleted file cannot be read again, so the
stream stores an upper bound on the names of deleted files.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from airflow_incload.sources.files.changes import FileChange, FileChanges
from airflow_incload.sources.files.listing import name_order
from airflow_incload.sources.files.state import FileEntry, FilesState, NameRange, key_of


class Order:
    def __init__(self, before: FilesState, changes: FileChanges) -> None:
        self.changes = changes
        listed = sorted([*changes.loaded, *changes.unread], key=_sort_key)
        self._listed = {key_of(each.file.path): each for each in listed}
        self._gone_until = self._bound_of_gone(before) if changes.gone else ""

    def _bound_of_gone(self, before: FilesState) -> str:
        """An upper bound on the names of deleted files. Each sorts no later than the next file that is still there."""
        names = before.names
        keys = list(before.files)
        bound = names.last
        for key in reversed(keys[len(keys) - names.listed :]):
            if key in self._listed:
                bound = self._listed[key].file.name
            elif key in self.changes.entries:  # otherwise it was renamed
                return max(bound, names.gone_until, key=name_order)
        return names.gone_until

    def later_files(self) -> list[FileChange]:
        """The loaded files that sort after an unread file, so that their rows must be applied again."""
        unread = sorted(self.changes.unread, key=_sort_key)
        if not unread:
            return []
        lowest = _sort_key(unread[0])
        loaded = (each for each in self._listed.values() if each.state in ("loaded", "grown"))
        later = (each for each in loaded if _sort_key(each) > lowest)
        return [each for each in later if any(_is_older_than(late, each.file.name) for late in unread)]

    def why_order_is_unknown(self) -> str | None:
        late = next((each for each in self.changes.unread if _is_older_than(each, self._gone_until)), None)
        if late is None:
            return None
        return (
            f"{late.file.name} may sort before a file that was loaded and is gone, so its rows may be older than "
            "the table's. Set cursor to a column that orders the versions, or bring the later files back. To let its "
            "rows win, set file_order to arrival; nothing was loaded."
        )

    def recorded_in(self, state: FilesState) -> FilesState:
        listed = [key for key in self._listed if key in state.files]
        last = self._listed[listed[-1]].file.name if listed else ""
        names = NameRange(len(listed), last, self._gone_until)
        return replace(state, files=_moved_to_end(state.files, listed), names=names)


def _sort_key(change: FileChange) -> str:
    return name_order(change.file.name)


def _is_older_than(change: FileChange, name: str) -> bool:
    """Whether the file's rows are older than those of the file ``name``.

    An earlier name is older, except for a file that keeps being written and rotated: ``app.csv`` is newer than
    ``app.csv.1`` and ``app_0301.csv``.
    """
    if _sort_key(change) >= name_order(name):
        return False
    is_live = change.state != "new" or change.id != key_of(change.file.path)
    stem = change.file.name.rpartition(".")[0]
    is_rotation = name.startswith((f"{stem}.", f"{stem}_", f"{stem}-"))
    return not (is_live and is_rotation)


def _moved_to_end(entries: Mapping[str, FileEntry], keys: Collection[str]) -> dict[str, FileEntry]:
    last = {key: entries[key] for key in keys}
    return {key: entry for key, entry in entries.items() if key not in last} | last
