"""Finds the ledger file of a Delta table.

Each commit records its ledger's number as a transaction id, because that survives log clean-up.
"""

from __future__ import annotations

import secrets
from pathlib import Path

from deltalake import DeltaTable

from airflow_incload.targets.delta.durations import TRANSACTION_RETENTION
from airflow_incload.targets.delta.storage import Storage
from airflow_incload.targets.lake.table import LEDGER_FOLDER, LedgerFile

APP_ID = "airflow-incload"
_RANDOM_BITS = 32


def number_in(table: DeltaTable | None) -> int | None:
    return table.transaction_version(APP_ID) if table else None


def new_number(version: int) -> int:
    """The high bits are the table version. The random low bits tell apart writers that race for that version."""
    return version << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)


def path_of(number: int) -> str:
    return f"{LEDGER_FOLDER}/{number:020}.parquet"


def find(storage: Storage, table: DeltaTable) -> list[LedgerFile]:
    if number := number_in(table):
        return [LedgerFile(path_of(number), not _may_be_restored(table, since=number >> _RANDOM_BITS))]
    return [LedgerFile(path_of(number), False)] if (number := _expired_number(storage, table)) else []


def _expired_number(storage: Storage, table: DeltaTable) -> int | None:
    """The newest ledger file's number, if the table lets transaction ids expire. Its load may not have committed."""
    if TRANSACTION_RETENTION not in table.metadata().configuration:
        return None
    numbers = (int(stem) for path in storage.list(LEDGER_FOLDER) if (stem := Path(path).stem).isdigit())
    return max((each for each in numbers if each and each >> _RANDOM_BITS <= table.version()), default=None)


def _may_be_restored(table: DeltaTable, since: int) -> bool:
    """RESTORE rolls back rows but not transaction ids. A commit that has left the log may have been a RESTORE."""
    missed = table.version() - since
    commits = list(table.history(missed)) if missed > 0 else []
    return len(commits) < missed or any(commit.get("operation") == "RESTORE" for commit in commits)


def delete_older(storage: Storage, before: int) -> None:
    """Delete the ledger files below that number. A writer that is still using one has already lost its race."""
    for path in storage.list(LEDGER_FOLDER):
        if path < path_of(before):
            storage.delete(path)
