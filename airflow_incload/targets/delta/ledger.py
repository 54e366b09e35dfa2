"""The ledger of a Delta table: one Parquet file beside its log, written anew for each commit.

The commit names that file by a transaction id, the one thing of a writer's own that outlives log clean-up.
A file that no commit names is never trusted, so a crash between the two leaves the ledger as it was.
"""

from __future__ import annotations

import secrets
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow.parquet as pq
from deltalake import DeltaTable
from duckdb import DuckDBPyConnection

from airflow_incload.core import stored
from airflow_incload.core.facts import Sentinel
from airflow_incload.core.watermark import StreamState
from airflow_incload.engines.statements import literal, quote
from airflow_incload.ledger.ledger import Ledger
from airflow_incload.ledger.tables import STREAMS, LedgerTable
from airflow_incload.targets.delta.durations import TRANSACTION_RETENTION
from airflow_incload.targets.delta.storage import Storage

APP_ID = "airflow-incload"
_FOLDER = "_incload"  # Delta's readers and its vacuum pass over a folder that starts with an underscore
_RANDOM_BITS = 32
_NO_SUCH_ROW = Sentinel({"_incload_restored": None})


@dataclass(frozen=True)
class _Contents:
    tables: dict[str, list[str]]


class DeltaLedger(Ledger):
    def has(self, which: LedgerTable) -> bool:
        """Asked anew each time, since a lost race takes back the tables that a first load has made."""
        self._present.clear()
        return super().has(which)


def number_in(table: DeltaTable | None) -> int | None:
    return table.transaction_version(APP_ID) if table else None


def new_number(version: int) -> int:
    """It tells the version that commits it, and differs between writers that race for that version."""
    return version << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)


def _path(number: int) -> str:
    return f"{_FOLDER}/{number:020}.parquet"


def read(connection: DuckDBPyConnection, storage: Storage, table: DeltaTable, scratch: Path) -> list[str]:
    """Make the ledger's tables in DuckDB, and list them. Raises FileNotFoundError if its file is gone."""
    named = number_in(table)
    if (number := named or _expired_number(storage, table)) is None:
        return []
    storage.download(_path(number), file := scratch / "ledger.parquet")
    contents = stored.parse(_Contents, pq.read_metadata(file).metadata[b"incload"])
    for name, columns in contents.tables.items():
        rows = f"SELECT {quote(*columns)} FROM read_parquet(?) WHERE ledger_table = ?"
        connection.execute(f"CREATE TABLE {quote(name)} AS {rows}", [str(file), name])
    if STREAMS.name in contents.tables and (not named or _may_be_restored(table, since=number >> _RANDOM_BITS)):
        _disown_rows(connection)
    return list(contents.tables)


def _expired_number(storage: Storage, table: DeltaTable) -> int | None:
    """The newest file, on a table that lets transaction ids expire. Its load may not have committed."""
    if TRANSACTION_RETENTION not in table.metadata().configuration:
        return None
    numbers = (int(stem) for path in storage.list(_FOLDER) if (stem := Path(path).stem).isdigit())
    return max((each for each in numbers if each and each >> _RANDOM_BITS <= table.version()), default=None)


def _may_be_restored(table: DeltaTable, since: int) -> bool:
    """RESTORE takes back rows but not transaction ids. Commits that are no longer in the log may hide one."""
    missed = table.version() - since
    commits = list(table.history(missed)) if missed > 0 else []
    return len(commits) < missed or any(commit.get("operation") == "RESTORE" for commit in commits)


def _disown_rows(connection: DuckDBPyConnection) -> None:
    """Give each stream a sentinel that cannot be found, so that it reads everything again."""
    for stream, text in connection.execute(f"SELECT stream, state FROM {STREAMS.name}").fetchall():
        state = replace(stored.parse(StreamState, text), sentinels=(_NO_SUCH_ROW,))
        connection.execute(f"UPDATE {STREAMS.name} SET state = ? WHERE stream = ?", [stored.dump(state), stream])


def write(connection: DuckDBPyConnection, storage: Storage, tables: list[str], number: int, scratch: Path) -> None:
    contents = _Contents({name: connection.sql(f"FROM {quote(name)}").columns for name in tables})
    rows = " UNION ALL BY NAME ".join(
        f"SELECT {literal(name)} AS ledger_table, * FROM {quote(name)}" for name in tables
    )
    file = scratch / "ledger.parquet"
    connection.execute(
        f"COPY ({rows}) TO $file (FORMAT parquet, COMPRESSION zstd, KV_METADATA {{incload: $contents}})",
        {"file": str(file), "contents": stored.dump(contents)},
    )
    storage.upload(file, _path(number))


def note_empty_start(connection: DuckDBPyConnection, storage: Storage, tables: list[str], scratch: Path) -> None:
    """Leave a file that no commit names. It tells a table that awaits its first row from a wrong name."""
    storage.create()
    write(connection, storage, tables, 0, scratch)


def had_empty_start(storage: Storage) -> bool:
    return _path(0) in storage.list(_FOLDER)


def sweep(storage: Storage, before: int) -> None:
    """A writer whose file this takes is behind the table already, and would not have committed."""
    for path in storage.list(_FOLDER):
        if path < _path(before):
            storage.delete(path)
