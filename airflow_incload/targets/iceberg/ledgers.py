"""Keeps the ledger of an Iceberg table where other engines' maintenance leaves it alone.

Removing orphan files spares only what the table's metadata refers to. So the ledger is the one blob of a Puffin file,
which is registered among the table's statistics files. It is registered under an id that no snapshot has. Under a real
one it would expire with that snapshot, be replaced by an ANALYZE, and hide the statistics of the snapshots before it.
"""

from __future__ import annotations

import io
import json
import shutil
import struct
from functools import partial
from pathlib import Path
from typing import BinaryIO

from pyiceberg.io import FileIO
from pyiceberg.table.locations import load_location_provider
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.table.statistics import StatisticsFile

from airflow_incload.core.batch import CHUNK_BYTES
from airflow_incload.targets.iceberg import files
from airflow_incload.targets.iceberg.catalog import CatalogEntry
from airflow_incload.targets.lake.table import LEDGER_FOLDER, LedgerFile

KEY = "incload.ledger"
"""The key of the ledger's path, in a snapshot's summary and in the table's properties."""
_NO_SNAPSHOT = int.from_bytes(b"incload")
_SUFFIX = ".stats"
_MAGIC = b"PFA1"
_TRAILER = struct.Struct("<ii4s")
"""The end of a Puffin file: the size of the footer's JSON, its flags and the magic."""


def path_in(snapshot: Snapshot) -> str | None:
    """The path of the snapshot's ledger, or None if another engine wrote the snapshot."""
    return snapshot.summary[KEY] if snapshot.summary else None


def find(metadata: TableMetadata) -> list[LedgerFile]:
    """The ledger files to try, in order.

    The first belongs to our latest snapshot among the current one's ancestors, so a rollback restores it. The second is
    named by the table's property, in case that snapshot or its ledger has been cleaned up.
    """
    snapshots = {each.snapshot_id: each for each in metadata.snapshots}
    at = metadata.current_snapshot_id
    found = []
    while snapshot := snapshots.get(at or 0):
        if path := path_in(snapshot):
            found.append(_ledger_file(path, is_trusted=True))
            break
        at = snapshot.parent_snapshot_id
    if latest := metadata.properties.get(KEY):
        is_of_last_ancestor = files.name_of(latest).startswith((f"{at}-", f"{at}."))
        found.append(_ledger_file(latest, is_trusted=is_of_last_ancestor))
    return found


def _ledger_file(path: str, is_trusted: bool) -> LedgerFile:
    return LedgerFile(path, is_trusted, is_exposed=not path.endswith(_SUFFIX))


def upload(entry: CatalogEntry, metadata: TableMetadata, ledger: Path, snapshot_id: int) -> StatisticsFile:
    """Store the ledger of a new snapshot, in a folder of its own if the store allows one.

    Older releases of Trino overlook statistics files, but clean only the folders of data and metadata. Those two are
    all that a table bucket allows.
    """
    name = f"{snapshot_id}-{files.new_id(metadata)}{_SUFFIX}"
    write = partial(_write_puffin, ledger, snapshot_id, metadata.next_sequence_number())
    try:
        return entry.renewing(partial(write, f"{metadata.location.rstrip('/')}/{LEDGER_FOLDER}/{name}"))
    except OSError:
        locations = load_location_provider(metadata.location, metadata.properties)
        return entry.renewing(partial(write, locations.new_metadata_location(name)))


def _write_puffin(ledger: Path, snapshot_id: int, sequence: int, path: str, file_io: FileIO) -> StatisticsFile:
    """Write the ledger as a Puffin file.

    The returned record lists no blob, since pyiceberg cannot open a table with a blob of an unknown type.
    """
    size = ledger.stat().st_size
    blob = {
        "type": "incload-ledger-v1",
        "fields": [],
        "snapshot-id": snapshot_id,
        "sequence-number": sequence,
        "offset": len(_MAGIC),
        "length": size,
    }
    payload = json.dumps({"blobs": [blob], "properties": {"created-by": "airflow-incload"}}).encode()
    footer = _MAGIC + payload + _TRAILER.pack(len(payload), 0, _MAGIC)
    with ledger.open("rb") as source, file_io.new_output(path).create(overwrite=True) as copy:
        copy.write(_MAGIC)
        shutil.copyfileobj(source, copy, CHUNK_BYTES)
        copy.write(footer)
    return StatisticsFile(
        snapshot_id=_NO_SNAPSHOT,
        statistics_path=path,
        file_size_in_bytes=len(_MAGIC) + size + len(footer),
        file_footer_size_in_bytes=len(footer),
        blob_metadata=[],
    )


def download(source: io.RawIOBase, copy: BinaryIO) -> None:
    """Copy the ledger out of its Puffin file. Up to format 2 it was stored bare."""
    start = source.read(CHUNK_BYTES)
    copy.write(start.removeprefix(_MAGIC))
    shutil.copyfileobj(source, copy, CHUNK_BYTES)
    if start.startswith(_MAGIC):
        trailer = copy.seek(-_TRAILER.size, io.SEEK_END)
        payload_size, _, _ = _TRAILER.unpack(copy.read())
        copy.truncate(trailer - payload_size - len(_MAGIC))
