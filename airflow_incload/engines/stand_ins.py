"""Empty stand-ins for the embedded databases that no load has created yet.

Opening such a database creates it. After a command that loads nothing, the file would belong to whoever ran the
command, and Airflow's user might not be allowed to write it.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_incload.core.run import Run
from airflow_incload.core.stream import digest
from airflow_incload.engines.urls import is_file, path_of

if TYPE_CHECKING:
    from sqlalchemy import URL


@contextmanager
def using_stand_ins(run: Run) -> Iterator[None]:
    """Within the block, the run creates no embedded database."""
    with tempfile.TemporaryDirectory(prefix="incload-") as folder:
        run.stand_in_folder = Path(folder)
        try:
            yield
        finally:
            run.stand_in_folder = None


def url_to_write(run: Run, url: URL) -> URL:
    """The URL at which to open a database for writing: its own, or its stand-in's."""
    if not (run.stand_in_folder and is_file(url)):
        return url
    path = path_of(url)
    if path.exists() or not path.parent.exists():  # the engine reports a missing folder
        return url
    folder = run.stand_in_folder / digest(path)
    folder.mkdir(exist_ok=True)
    return url.set(database=str(folder / path.name))  # DuckDB names its catalog after the file
