"""The folder of one Delta table, on a disk or in an object store."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from deltalake import DeltaTable
from deltalake._internal import DeltaFileSystemHandler
from deltalake.exceptions import DeltaError, DeltaProtocolError, TableNotFoundError

from airflow_incload.core.batch import CHUNK_BYTES
from airflow_incload.core.errors import IncloadError, PermanentError, PrivilegeError, RefusedError, TransientError
from airflow_incload.targets.delta.options import secrets_in

if TYPE_CHECKING:
    from deltalake._internal import ObjectInputFile

_DENIED = re.compile("permission ?denied|access ?denied|forbidden|unauthorized|read-only file system", re.I)


class ConflictError(TransientError):
    """Another writer committed first, so the work must be done again on what it left."""


class Storage:
    """Paths are relative to the table. All go through deltalake's client, so one set of options serves."""

    def __init__(self, folder: Path | str, name: str, options: dict[str, str]) -> None:
        self.name, self.options = name, options
        self._local = folder / name if isinstance(folder, Path) else None
        self.uri = self._local.as_uri() if self._local else f"{folder}/{quote(name)}"

    @contextmanager
    def errors(self) -> Iterator[None]:
        try:
            yield
        except (DeltaError, OSError) as error:
            raise self.explain(error) from None

    def explain(self, error: Exception) -> IncloadError:
        message = f"The Delta table {self.uri}: {error}"
        for secret in secrets_in(self.options):
            message = message.replace(secret, "***")
        message = " ".join(re.sub(r"\x1b\[\d+m|↳", "", message).split())  # deltalake draws a coloured tree
        if re.search("No space left on device|quota exceeded", message, re.I):
            return TransientError(f"The disk is full. Free some space for the table, and in TMPDIR. {message}")
        if _DENIED.search(message):
            return PrivilegeError(f"{message}. Loading needs to list, read, write and delete its files.")
        if isinstance(error, DeltaProtocolError):
            return RefusedError(message)
        unreachable = not isinstance(error, DeltaError) or re.search("object ?store", message, re.I)
        return TransientError(message) if unreachable else PermanentError(message)

    def latest(self) -> DeltaTable | None:
        try:
            return DeltaTable(self.uri, storage_options=self.options)
        except TableNotFoundError:
            return None

    def has_moved(self, table: DeltaTable | None) -> bool:
        """Whether there has been a commit since, or the table was deleted or made anew."""
        then, now = (each and (each.metadata().id, each.version()) for each in (table, self.latest()))
        return then != now

    def create(self) -> None:
        if self._local:
            self._local.mkdir(parents=True, exist_ok=True)

    @cached_property
    def _files(self) -> DeltaFileSystemHandler:
        """The public wrapper of this cannot write: pyarrow hands it buffers, and it takes only bytes."""
        return DeltaFileSystemHandler(self.uri, self.options)

    def open(self, path: str) -> ObjectInputFile:
        return self._files.open_input_file(path)

    def download(self, path: str, to: Path) -> None:
        source = self.open(path)
        with to.open("wb") as copy:
            while source.tell() < source.size():
                copy.write(source.read(CHUNK_BYTES))

    def upload(self, file: Path, path: str) -> None:
        copy: Any = self._files.open_output_stream(path)
        with file.open("rb") as source:
            shutil.copyfileobj(source, copy, CHUNK_BYTES)
        copy.close()  # only now does the file appear, so there is no closing it after an error

    def list(self, folder: str) -> list[str]:
        if self._local and not self._local.exists():
            return []
        return [file.path for file in self._files.get_file_info_selector(folder, True, False)]

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._files.delete_file(path)
