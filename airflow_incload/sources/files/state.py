"""What a stream remembers of its files and columns. It is committed with the rows, in the position."""

from __future__ import annotations

import base64
import json
import struct
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, NamedTuple

from airflow_incload.core import stored
from airflow_incload.core.schema import ColumnType
from airflow_incload.core.watermark import digest

_PACKED = struct.Struct("<8s4s5sB8sQ")
_REWRITTEN, _STORED_ID = 1, 2


class Mark(NamedTuple):
    """How much of a file's content has been loaded."""

    digest: str
    length: int


class FileEntry(NamedTuple):
    stamp: str
    version: str
    """Empty where the file must be looked at again, even if the store shows no change."""
    mark: Mark
    rewritten: bool
    """Its last change was a rewrite, which may have been under way. What follows may then be its old rows again."""
    id: str
    """It outlives a rename."""
    stored_id: bool
    """All of its rows in the table carry that id."""


@dataclass(frozen=True)
class Known:
    """A column of earlier loads."""

    name: str
    type: ColumnType | None
    """None while it has had no value."""
    gone: bool = False
    """The latest files lack it."""


@dataclass(frozen=True)
class _Stored:
    files: str
    columns: tuple[Known, ...]
    traced: bool = False
    ids: dict[str, str] = field(default_factory=dict)
    """Of the files whose ids are not their keys."""


def key_of(path: str) -> str:
    return digest(path, length=16)


@dataclass(frozen=True)
class FilesState:
    files: dict[str, FileEntry] = field(default_factory=dict)
    """By ``key_of`` their paths. Files that are gone stay, so that one that comes back is not loaded again."""
    columns: tuple[Known, ...] = ()
    traced: bool = False
    """Every row has named its file in ``file_column``, from the first load on."""

    @classmethod
    def parse(cls, source_state: dict[str, Any]) -> FilesState:
        if not source_state:
            return cls()
        record, files = stored.parse(_Stored, json.dumps(source_state)), {}
        for key, stamp, version, flags, content, length in _PACKED.iter_unpack(base64.b64decode(record.files)):
            id_ = record.ids.get(key.hex(), key.hex())
            mark, version = Mark(content.hex(), length), version.hex() if any(version) else ""
            files[key.hex()] = FileEntry(
                stamp.hex(), version, mark, bool(flags & _REWRITTEN), id_, bool(flags & _STORED_ID)
            )
        return cls(files, record.columns, record.traced)

    def dump(self) -> dict[str, Any]:
        packed = base64.b64encode(b"".join(starmap(_pack, self.files.items()))).decode()
        ids = {key: entry.id for key, entry in self.files.items() if entry.id != key}
        return dict(json.loads(stored.dump(_Stored(packed, self.columns, self.traced, ids))))


def _pack(key: str, entry: FileEntry) -> bytes:
    flags, mark = _REWRITTEN * entry.rewritten | _STORED_ID * entry.stored_id, entry.mark
    names = map(bytes.fromhex, (key, entry.stamp, entry.version))
    return _PACKED.pack(*names, flags, bytes.fromhex(mark.digest), mark.length)
