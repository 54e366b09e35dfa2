"""Finds the files that loads wrote and that the table no longer refers to, such as those of a worker that was killed.

Other writers' files are never included. Nor are the files of another table in the same folder, as when a table is
renamed and a new one takes its old name.
"""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime

from pyiceberg.serializers import FromInputFile
from pyiceberg.table import Table
from pyiceberg.table.locations import load_location_provider

from airflow_incload.core.run import log
from airflow_incload.targets.iceberg import files
from airflow_incload.targets.iceberg.files import ListedFile
from airflow_incload.targets.lake.table import LEDGER_FOLDER


def candidates(table: Table, before: datetime) -> list[str]:
    """The files from before that time that loads wrote for this table, or for one that was never committed."""
    location = table.location().rstrip("/")
    locations = load_location_provider(location, table.properties)
    ledgers = f"{location}/{LEDGER_FOLDER}"
    try:
        folders = {locations.data_path, locations.metadata_path, ledgers}
        found = [file for folder in folders for file in _listed(table, folder)]
    except OSError as error:  # a managed table bucket allows no listing, and removes such files itself
        log.info("Could not list the files of %s, so none is removed as an orphan: %s", location, type(error).__name__)
        return []
    own_mark = files.mark_of(table.metadata.table_uuid)
    old = [file.path for file in found if file.modified and file.modified < before]
    ours = [path for path in old if files.mark_in(path) == own_mark]
    # A folder that the table's properties name may be shared with tables whose metadata is elsewhere.
    strays = [path for path in old if files.mark_in(path) not in (None, own_mark) and path.startswith(f"{location}/")]
    unmarked = [path for path in old if path.startswith(f"{ledgers}/") and path.endswith(".parquet")]  # format 2
    has_metadata_inside = locations.metadata_path.startswith(f"{location}/")
    if not (strays or unmarked) or not has_metadata_inside:
        return ours
    neighbours = _marks_of_tables(table, found) - {own_mark}
    ours += [path for path in strays if files.mark_in(path) not in neighbours]
    return ours if neighbours else ours + unmarked


def _listed(table: Table, folder: str) -> list[ListedFile]:
    try:
        return list(files.listed(table.io, folder))
    except FileNotFoundError:
        return []


def _marks_of_tables(table: Table, found: Iterable[ListedFile]) -> set[str]:
    """The marks of the tables that have a metadata file among these."""
    paths = [table.metadata_location, *(entry.metadata_file for entry in table.metadata.metadata_log)]
    known = set(map(files.name_of, paths))
    marks = set()
    for file in found:
        if ".metadata.json" in file.path and files.name_of(file.path) not in known:
            metadata = FromInputFile.table_metadata(table.io.new_input(file.path))
            marks.add(files.mark_of(metadata.table_uuid))
    return marks
