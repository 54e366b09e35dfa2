"""Finds the ledger file of a Delta table.

Each commit records its ledger's number as a transaction id, because that survives log clean-up. The files are in a
folder of the Delta log, which is the only place that every engine's vacuum leaves alone.
"""

from __future__ import annotations

import json
import re
import secrets
from typing import Any

from deltalake import DeltaTable

from airflow_incload.core.run import log
from airflow_incload.targets.delta.durations import TRANSACTION_RETENTION
from airflow_incload.targets.delta.storage import Storage
from airflow_incload.targets.lake.table import LEDGER_FOLDER, LedgerFile

APP_ID = "airflow-incload"
PREVIOUS = "incload.previous"
"""The key, in a commit's metadata, of the previous ledger's number."""
EMPTY_START = f"{LEDGER_FOLDER}/{0:020}.parquet"
"""The ledger of a table that has no rows and no Delta log yet. It distinguishes that from a misspelt name."""
_FOLDER = "_delta_log/_incload"
_RANDOM_BITS = 32


def number_in(table: DeltaTable | None) -> int | None:
    return table.transaction_version(APP_ID) if table else None


def new_number(version: int) -> int:
    """The high bits are the table version. The random low bits tell apart writers that race for that version."""
    return version << _RANDOM_BITS | secrets.randbits(_RANDOM_BITS)


def _version_of(number: int) -> int:
    return number >> _RANDOM_BITS


def path_of(number: int) -> str:
    """The prefix keeps readers of the log from taking the number for a version."""
    return f"{_FOLDER}/ledger-{number:020}.parquet"


def find(storage: Storage, table: DeltaTable) -> list[LedgerFile]:
    number = number_in(table)
    if number:
        is_trusted = _is_intact(storage, table, since=_version_of(number))
    else:
        is_trusted = False
        number = _expired_number(storage, table)
    if not number:
        return []
    return [
        LedgerFile(path_of(number), is_trusted, is_exposed=False),
        LedgerFile(f"{LEDGER_FOLDER}/{number:020}.parquet", is_trusted, is_exposed=True),
    ]


def _stored(storage: Storage) -> dict[str, int]:
    """Each ledger file's number."""
    numbers = {}
    for path in [*storage.list(_FOLDER), *storage.list(LEDGER_FOLDER)]:
        if match := re.search(r"(\d{20})\.parquet$", path):
            numbers[path] = int(match[1])
    return numbers


def _expired_number(storage: Storage, table: DeltaTable) -> int | None:
    """The newest ledger file's number, if the table lets transaction ids expire. Its load may not have committed."""
    if TRANSACTION_RETENTION not in table.metadata().configuration:
        return None
    numbers = _stored(storage).values()
    return max((number for number in numbers if number and _version_of(number) <= table.version()), default=None)


def _is_intact(storage: Storage, table: DeltaTable, since: int) -> bool:
    """Whether the table still has all that the ledger of version ``since`` says was loaded.

    RESTORE rolls back rows but not transaction ids. A commit that has left the log may have been a RESTORE.
    """
    missed = table.version() - since
    commits = list(table.history(missed)) if missed > 0 else []
    if len(commits) < missed or any(commit.get("operation") == "RESTORE" for commit in commits):
        return False
    return not _follows_overwritten_commit(storage, since)


def _actions(storage: Storage, version: int, kind: str) -> list[dict[str, Any]] | None:
    """A commit's actions of one kind. None if it has left the log."""
    try:
        lines = storage.read(f"_delta_log/{version:020}.json").splitlines()
    except FileNotFoundError:
        return None
    actions = (json.loads(line) for line in lines if f'"{kind}"'.encode() in line)
    return [action[kind] for action in actions if kind in action]


def _follows_overwritten_commit(storage: Storage, ours: int) -> bool:
    """Whether our previous commit was overwritten, as a writer without conditional writes (Spark on S3) can do."""
    infos = _actions(storage, ours, "commitInfo") or []
    previous = max((int(info.get(PREVIOUS, 0)) for info in infos), default=0)
    if not previous:
        return False
    version = _version_of(previous)
    transactions = _actions(storage, version, "txn")
    if transactions is None or any(transaction["version"] == previous for transaction in transactions):
        return False
    log.warning(
        "%s: another writer has overwritten version %s, which a load had committed. Everything is read again. "
        "Let only writers that use conditional writes commit to this table.",
        storage.name,
        version,
    )
    return True


def tidy(storage: Storage, previous: int, latest: int) -> None:
    """Delete the ledger files older than the previous one. A reader may still need the previous one.

    Warn of a ledger file between the previous and the latest: another writer may have overwritten its commit. A load
    that merely loses a race deletes its own file.
    """
    for path, number in _stored(storage).items():
        if number < previous:
            storage.delete(path)
        elif previous and _version_of(previous) < _version_of(number) < _version_of(latest):
            log.warning(
                "%s: a worker died just before its commit, or another writer has overwritten version %s. This load "
                "went on from the commit before it. Let only writers that use conditional writes commit to this table.",
                storage.name,
                _version_of(number),
            )
