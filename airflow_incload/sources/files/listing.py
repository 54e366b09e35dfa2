"""Finds the files that a path matches, and opens them."""

from __future__ import annotations

import glob
import gzip
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any
from urllib.parse import unquote

from airflow_incload.core.cursor import now
from airflow_incload.core.errors import ConfigError, DataError, PrivilegeError, TransientError
from airflow_incload.core.run import Run
from airflow_incload.core.stored import in_utc
from airflow_incload.core.stream import digest

QUIET_MINUTES = 10
"""A file that has not changed for this long is taken to be finished."""

_BLOCK_BYTES = 2**21
"""Kept small, because parsing copies a block several times on two threads and Arrow does not return that memory."""
MOST_EXPANSION = 500
"""The limit on unzipped size, as a multiple of the gzip's.

Real data seldom passes 50, and a gzip bomb reaches 1,000.
"""
ALWAYS_ALLOWED = 32 * 2**20
_FOLDER_COLUMN = re.compile(r"([^=/]+)=([^/]*)")
_NULL_FOLDER = "__HIVE_DEFAULT_PARTITION__"
_CALENDAR_PARTS = ("month", "week", "day", "hour", "minute")
_WILDCARD = re.compile(r"[*?[]")
_HIDDEN = re.compile(
    r"(^|/)(\.|~\$|(_temporary|_spark_metadata|__MACOSX)/|_(committed|started)_|_SUCCESS|_(common_)?metadata$"
    r"|Thumbs\.db$|desktop\.ini$)|_\$folder\$$"
)
"""Files that editors, desktops, Spark and Hadoop leave beside the data."""
_OBJECT_STORES = frozenset({"s3", "gs", "abfs", "memory"})
# Every store has its own names for these.
_TIMES = ("mtime", "LastModified", "last_modified", "updated", "modificationTime", "modify")
_VERSIONS = ("ETag", "etag", "generation", "md5Hash", "created")
_CHECKSUMS = ("ETag", "etag", "md5Hash")


@dataclass(frozen=True, slots=True)
class File:
    fs: Any
    path: str
    name: str
    """The path relative to the folder in which the wildcards begin."""
    size: int | None
    signature: str
    """A digest of the size and the modification time. Renaming the file does not change it."""
    version: str
    """A digest of all metadata that changes when the file is written. Empty if the store reports none."""
    by_time: tuple[str, str]
    """The signature and the version without the size and the checksums, which depend on the file's values."""

    def known_by_time(self) -> File:
        signature, version = self.by_time
        return replace(self, signature=signature, version=version)

    @property
    def is_zipped(self) -> bool:
        return self.name.lower().endswith(".gz")

    @property
    def may_look_whole(self) -> bool:
        """Whether a half-written file can look whole. Half a gzip fails, and object stores show only whole objects."""
        protocols = [self.fs.protocol] if isinstance(self.fs.protocol, str) else self.fs.protocol
        return not self.is_zipped and _OBJECT_STORES.isdisjoint(protocols)

    @property
    def folder_columns(self) -> dict[str, str | None]:
        """The columns that folders such as ``country=DE`` stand for, as Hive and Spark write them."""
        columns: dict[str, str | None] = {}
        for folder in self.name.split("/")[:-1]:
            if match := _FOLDER_COLUMN.fullmatch(folder):
                name = unquote(match[1])
                value = unquote(match[2])
                if name.lower() in _CALENDAR_PARTS and value.isdecimal():  # 03 would be text, and 11 a number
                    value = str(int(value))
                columns[name] = None if value in ("", _NULL_FOLDER) else value
        return columns

    def blocks(self) -> Iterator[bytes]:
        """The file's bytes, unzipped."""
        with _store_errors(self.name), self.fs.open(self.path, "rb") as stored:
            stream = gzip.GzipFile(fileobj=stored) if self.is_zipped else stored
            expanded = 0
            try:
                while block := stream.read(_BLOCK_BYTES):
                    expanded += len(block)
                    if self.is_zipped and expanded > max(ALWAYS_ALLOWED, MOST_EXPANSION * stored.tell()):
                        raise DataError(
                            f"{self.name} expands to over {MOST_EXPANSION} times its size. If it really holds rows, "
                            "unzip it first; nothing was loaded."
                        )
                    yield block
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise self.unreadable("gzip", error) from None

    def is_recent(self) -> bool:
        try:
            with _store_errors(self.name):
                return now() - in_utc(self.fs.modified(self.path)) < timedelta(minutes=QUIET_MINUTES)
        except NotImplementedError:
            return False

    def unreadable(self, format_: str, reason: object) -> DataError:
        return DataError(
            f"{self.name} cannot be read as {format_}: {str(reason).rstrip('.')}. If it is still being written, run "
            "again later. Otherwise fix it, set format, or narrow path to leave it out; nothing was loaded."
        )


def list_files(run: Run, location: str, conn_id: str | None) -> list[File]:
    """The matching files in the order of their names, with ``part-9`` before ``part-10``."""
    # The wildcards stay out of the URI, where a question mark would begin a query.
    wildcard = _WILDCARD.search(location)
    folder = location[: wildcard.start()].rpartition("/")[0] + "/" if wildcard else location
    with _store_errors(location):
        try:
            base = run.services.path(folder, conn_id)
            fs = base.fs
            root = base.path.rstrip("/")
            pattern = location[len(folder) :]
        except (ImportError, ValueError) as error:
            raise ConfigError(f"Cannot open {location}: {error}") from None
        fs.invalidate_cache()
        literal = f"{root}/{pattern}".rstrip("/")
        if fs.isfile(literal):  # a name such as "report [1].csv" is not a glob
            return [_file(fs, literal, literal.rpartition("/")[2], fs.info(literal))]
        matches = fs.glob(f"{glob.escape(root)}/{pattern}", detail=True) if pattern else _in_folder(fs, root)
        files = []
        for path, info in matches.items():
            name = path.removeprefix(root).lstrip("/")
            if _HIDDEN.search(name) and not _HIDDEN.search(pattern):
                continue
            details = fs.info(path) if info.get("islink") else info  # a listing gives the link's time, not the file's
            if details["type"] == "file":
                files.append(_file(fs, path, name, details))
    return sorted(files, key=lambda file: name_order(file.name))


def name_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _in_folder(fs: Any, folder: str) -> dict[str, dict[str, Any]]:
    """What is in a folder, and in its subfolders that are named like ``country=DE``."""
    found: dict[str, dict[str, Any]] = fs.glob(f"{glob.escape(folder)}/*", detail=True)
    for path, info in list(found.items()):
        is_partition = info["type"] == "directory" and _FOLDER_COLUMN.fullmatch(path.rpartition("/")[2])
        if is_partition and path != folder:
            found |= fs.find(path, detail=True)
    return found


def _file(fs: Any, path: str, name: str, info: dict[str, Any]) -> File:
    times = [info.get(key) for key in _TIMES]
    versions = [info.get(key) for key in _VERSIONS]
    signature = digest(info.get("size"), times, length=8)
    version = digest(signature, versions, length=10) if any((*times, *versions)) else ""
    counters = [info.get(key) for key in _VERSIONS if key not in _CHECKSUMS]
    time_version = digest(times, counters, length=10) if any((*times, *counters)) else ""
    time_signature = digest(times, length=8)
    return File(fs, path, name, info.get("size"), signature, version, by_time=(time_signature, time_version))


@contextmanager
def _store_errors(what: str) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise PrivilegeError(f"Not allowed to read {what}: {error}") from None
    except OSError as error:  # such as a file that was deleted after it was listed
        raise TransientError(f"Cannot read {what}: {error}") from None
