"""What a stream remembers of its files and columns. It is committed with the rows, in the position."""

from __future__ import annotations

import base64
import json
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_incload.core import stored
from airflow_incload.core.schema import ColumnType
from airflow_incload.core.watermark import digest

_PACKED = struct.Struct("<8s4s5s?8sQ")


class Mark(NamedTuple):
    """How much of a file's content has been loaded."""

    digest: str
    length: int


class FileEntry(NamedTuple):
    stamp: str
    version: str
    """Empty where the file must be looked at again, even if the store shows no change."""
    mark: Mark
    rewritten: bool = False
    """Its last change was a rewrite, which may have been under way. What follows may then be its old rows again."""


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


def key_of(path: str) -> str:
    return digest(path, length=16)


@dataclass(frozen=True)
class FilesState:
    files: dict[str, FileEntry] = field(default_factory=dict)
    """By ``key_of`` their paths. Files that are gone stay, so that one that comes back is not loaded again."""
    columns: tuple[Known, ...] = ()
    traced: bool = False
    """Every row has named its file, from the first load on."""

    @classmethod
    def parse(cls, memo: dict[str, Any]) -> FilesState:
        if not memo:
            return cls()
        record = stored.parse(_Stored, json.dumps(memo))
        files = {}
        for key, stamp, version, rewritten, content, length in _PACKED.iter_unpack(base64.b64decode(record.files)):
            mark = Mark(content.hex(), length)
            files[key.hex()] = FileEntry(stamp.hex(), version.hex() if any(version) else "", mark, rewritten)
        return cls(files, record.columns, record.traced)

    def dump(self) -> dict[str, Any]:
        packed = b"".join(
            _PACKED.pack(*map(bytes.fromhex, (key, stamp, version)), rewritten, bytes.fromhex(mark.digest), mark.length)
            for key, (stamp, version, mark, rewritten) in self.files.items()
        )
        record = _Stored(base64.b64encode(packed).decode(), self.columns, self.traced)
        return dict(json.loads(stored.dump(record)))
