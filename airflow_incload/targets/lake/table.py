"""What a table format must provide: versions to read, and a way to commit the next one."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from airflow_incload.core.errors import IncloadError, PrivilegeError, TransientError
from airflow_incload.core.registry import MASK
from airflow_incload.core.schema import Column, ColumnType

FILE_BYTES = 16 * 2**20
"""Smaller than either format's default: a file is written from memory, and a change to one row rewrites it."""
LEDGER_FOLDER = "_incload"
"""Readers and clean-up jobs pass over a folder that starts with an underscore."""
_DENIED = re.compile("permission ?denied|access.?denied|forbidden|unauthorized|read-only file system", re.I)


class ConflictError(TransientError):
    """Another writer committed first, so the work must be done again on what it left."""


@dataclass(frozen=True)
class DataFile:
    path: str
    size: int
    rows: int
    """A guess, where the table does not say."""
    partition: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The values of the columns that the file itself lacks."""
    entry: Any = field(default=None, compare=False)
    """The format's own record of it."""


class LedgerFile(NamedTuple):
    path: str
    is_trusted: bool
    """The table is known to have been taken back to no version before it."""


@dataclass(frozen=True)
class CommitContents:
    """What a commit changes."""

    added: Sequence[DataFile]
    removed: Sequence[DataFile]
    save_ledger: Callable[[str], None]
    """Writes the ledger to a path, which the commit must then name."""
    keeps_rows: bool = False
    """The same rows move to other files."""


class Version(ABC):
    """A table as it was at one moment, at which it may not have existed."""

    id: Hashable
    """Another after each commit, and after the table was made anew."""

    @property
    @abstractmethod
    def schema(self) -> pa.Schema:
        """Raises RefusedError if the table uses a feature that cannot be honoured."""

    @abstractmethod
    def files(self) -> list[DataFile]: ...

    def field_id(self, name: str) -> int | str:
        """By which the files know a column."""
        return name

    def deleted_rows(self) -> Iterator[pa.Table]:
        """Those that other engines have marked as deleted, by ``file_path`` and ``pos``."""
        return iter(())

    @abstractmethod
    def ledgers(self) -> list[LedgerFile]:
        """The best first."""

    def check_removable(self, files: Collection[DataFile]) -> None:  # noqa: B027
        """Raise RefusedError if a commit cannot take these files out of the table."""

    def partition_of(self, file: DataFile) -> str:
        """Equal for the files of one partition."""
        return repr(file.partition)

    def keeps_files(self, old: ColumnType, new: ColumnType) -> bool:
        """Whether a column's type can change so without a rewrite."""
        return False

    @abstractmethod
    def change(self, columns: Sequence[Column], widened: Mapping[str, bool]) -> Change:
        """``widened`` has the answers of ``keeps_files``, by column."""


class Change(ABC):
    """The next version. It is committed on the very one that it was made from, or not at all."""

    file_bytes = FILE_BYTES
    partitioned_by: Sequence[str] = ()

    def field_id(self, name: str) -> int | str:
        return name

    @abstractmethod
    def write(self, rows: pa.Table) -> list[DataFile]:
        """Put them into the table's storage, where nobody reads them yet. It runs on a thread of its own."""

    @abstractmethod
    def commit(self, contents: CommitContents) -> None:
        """Raises ConflictError if another writer was first."""


class LakeTable(ABC):
    """A table's place. Paths are as the format's own records give them."""

    format: ClassVar[str]
    natives: ClassVar[Sequence[str]]
    """DuckDB's names for the types that new columns may get, besides decimals."""
    library_errors: ClassVar[tuple[type[Exception], ...]]

    def __init__(self, name: str, label: str, secrets: Sequence[str]) -> None:
        self.name, self._label, self._secrets = name, label, secrets

    @abstractmethod
    def latest(self) -> Version: ...

    def has_moved(self, version: Version) -> bool:
        return self.latest().id != version.id

    @abstractmethod
    def open(self, path: str) -> Any:
        """A file that can seek and read."""

    @abstractmethod
    def local_path(self, path: str) -> Path | None:
        """None unless it is on a disk."""

    @abstractmethod
    def upload(self, file: Path, path: str) -> None: ...

    @abstractmethod
    def delete(self, path: str) -> None: ...

    def note_empty_start(self, save_ledger: Callable[[str], None]) -> bool:
        """For a source that has had no record, and so no column. Returns False if a commit can do without columns."""
        return False

    def had_empty_start(self) -> bool:
        return False

    @abstractmethod
    def optimize(self, version: Version, rewrite: Callable[[Sequence[DataFile]], None]) -> str:
        """Merge small files, and say what was done. ``rewrite`` commits those files' rows anew."""

    @abstractmethod
    def vacuum(self) -> int:
        """Delete the files that no version which is to be kept needs, and count them."""

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except IncloadError:
            raise
        except self.library_errors as error:
            raise self.explain(error) from None

    def explain(self, error: Exception) -> IncloadError:
        message = f"The {self.format} table {self._label}: {self._text(error)}"
        for secret in self._secrets:
            message = message.replace(secret, MASK)
        message = " ".join(message.split())
        if re.search("No space left on device|quota exceeded", message, re.I):
            return TransientError(f"The disk is full. Free some space for the table, and in TMPDIR. {message}")
        if _DENIED.search(message):
            return PrivilegeError(f"{message}. Loading needs to list, read, write and delete its files.")
        return self._kind(error)(message)

    def _text(self, error: Exception) -> str:
        return str(error)

    @abstractmethod
    def _kind(self, error: Exception) -> type[IncloadError]: ...
