import os
import time

import pytest

from airflow_incload import FileSource
from airflow_incload.core.batch import BROKEN, ORIGIN, RAW
from airflow_incload.core.values import from_engine


class Folder:
    def __init__(self, path):
        self.path = path
        path.mkdir()

    def write(self, name, content, *, recent=False, mode="wb"):
        """Unless it is ``recent``, the file looks as if its writer finished an hour ago."""
        (path := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode) as file:
            file.write(content.encode() if isinstance(content, str) else content)
        if not recent:
            os.utime(path, ns=(time.time_ns() - 3600 * 10**9,) * 2)
        return path

    def append(self, name, content):
        return self.write(name, content, recent=True, mode="ab")

    def source(self, pattern="*", **options):
        return FileSource(path=f"{self.path}/{pattern}", **options)


class Read:
    """All that a source gives, as Python values."""

    def __init__(self, extraction):
        columns = extraction.schema.columns
        self.types = {column.name: str(column.type) for column in columns}
        self.rows, self.origins, self.bad, self.raw = [], [], {}, []
        for chunk in extraction.chunks:
            if BROKEN in chunk.schema.names:
                self.bad |= dict(zip(chunk[ORIGIN].to_pylist(), chunk[BROKEN].to_pylist(), strict=True))
                self.raw += chunk[RAW].to_pylist()
            else:
                self.rows += zip(*(from_engine(chunk[c.name], c.type).to_pylist() for c in columns), strict=True)
                self.origins += chunk[ORIGIN].to_pylist() if ORIGIN in chunk.schema.names else []


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "drop")


@pytest.fixture
def read(folder, jobs):
    def read(content=None, name="a.csv", **options):
        if content is not None:
            folder.write(name, content)
        with folder.source(**options).open(jobs.run()) as reader:
            return Read(reader.read_all())

    return read


@pytest.fixture
def small_blocks(monkeypatch):
    """Puts the edges of blocks inside lines, values and characters."""
    monkeypatch.setattr("airflow_incload.sources.files.listing._BLOCK_BYTES", 37)
    monkeypatch.setattr("airflow_incload.sources.files.formats.delimited._SAMPLE_BYTES", 60)


@pytest.fixture
def engine():
    return "sqlite"
