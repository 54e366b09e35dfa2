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
from airflow_incload.core.stream import digest

_PACKED = struct.Struct("<8s4s5sB8sQ")
_REWRITTEN = 1
_STORED_ID = 2


class Prefix(NamedTuple):
    """The part of a file's content that has been loaded: its first ``length`` bytes, and their digest."""

    digest: str
    length: int


class FileEntry(NamedTuple):
    signature: str
    version: str
    """Empty if the file must be opened again even when the store shows no change."""
    prefix: Prefix
    rewritten: bool
    """The last change was a rewrite. If that was unfinished, the lines added later may be the file's old rows."""
    id: str
    """Identifies the file, and stays the same when it is renamed."""
    rows_have_id: bool
    """Whether all of the file's rows in the table have that id in ``_incload_file``."""


@dataclass(frozen=True)
class KnownColumn:
    """A column of earlier loads."""

    name: str
    type: ColumnType | None
    """None if the column has had no value yet."""
    gone: bool = False
    """Whether the latest files lack the column."""


@dataclass(frozen=True)
class NameRange:
    """What the ``order`` module needs to know about the files' names. The entries store only digests of them."""

    listed: int = 0
    """How many files were there at the last load. Their entries come last, in the order of their names."""
    last: str = ""
    """The last of those names."""
    gone_until: str = ""
    """An upper bound on the names of the files that had been deleted by the last load."""


@dataclass(frozen=True)
class _Stored:
    files: str
    columns: tuple[KnownColumn, ...]
    traced: bool = False
    ids: dict[str, str] = field(default_factory=dict)
    """The ids that differ from their file's key."""
    by_rows: bool = False
    names: NameRange = field(default_factory=NameRange)


def key_of(path: str) -> str:
    return digest(path, length=16)


@dataclass(frozen=True)
class FilesState:
    files: dict[str, FileEntry] = field(default_factory=dict)
    """The entries, by ``key_of`` their paths.

    A deleted file stays listed, so that it is not loaded again if it returns.
    """
    columns: tuple[KnownColumn, ...] = ()
    traced: bool = False
    """Whether ``file_column`` has been set since the first load, so that every row names its file."""
    by_rows: bool = False
    """Whether the entries describe rows instead of bytes, because the files have hidden columns. See ``hiding``."""
    names: NameRange = field(default_factory=NameRange)

    @classmethod
    def parse(cls, source_state: dict[str, Any]) -> FilesState:
        if not source_state:
            return cls()
        record = stored.parse(_Stored, json.dumps(source_state))
        files = {}
        for key, signature, version, flags, content, length in _PACKED.iter_unpack(base64.b64decode(record.files)):
            id_ = record.ids.get(key.hex(), key.hex())
            prefix = Prefix(content.hex(), length)
            version = version.hex() if any(version) else ""
            rewritten = bool(flags & _REWRITTEN)
            rows_have_id = bool(flags & _STORED_ID)
            files[key.hex()] = FileEntry(signature.hex(), version, prefix, rewritten, id_, rows_have_id)
        return cls(files, record.columns, record.traced, record.by_rows, record.names)

    def dump(self) -> dict[str, Any]:
        packed = base64.b64encode(b"".join(starmap(_pack, self.files.items()))).decode()
        ids = {key: entry.id for key, entry in self.files.items() if entry.id != key}
        record = _Stored(packed, self.columns, self.traced, ids, self.by_rows, self.names)
        return dict(json.loads(stored.dump(record)))


def _pack(key: str, entry: FileEntry) -> bytes:
    flags = 0
    if entry.rewritten:
        flags |= _REWRITTEN
    if entry.rows_have_id:
        flags |= _STORED_ID
    prefix = entry.prefix
    names = map(bytes.fromhex, (key, entry.signature, entry.version))
    return _PACKED.pack(*names, flags, bytes.fromhex(prefix.digest), prefix.length)
