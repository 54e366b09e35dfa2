"""Commits a change without a transaction, by making the table's next version beside it and swapping the two.

The ledger's row is written first, and counts only once the swap has been made. So rows and watermark change together.

Each commit starts by creating a table of its own, and can finish only while that table exists. A commit that finds
another's table gives way, and later drops it if nobody is working on it. So no two commits can follow one revision.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from airflow_incload.core.errors import ConflictError, IncloadError, LockTimeoutError, PermanentError
from airflow_incload.core.run import log, new_id
from airflow_incload.targets.clickhouse.client import (
    UPLOAD,
    ClickHouseClient,
    GuardError,
    MissingTableError,
    UnappliedUpdateError,
    Upload,
)
from airflow_incload.targets.clickhouse.inspection import (
    DEFINITION_HASH,
    NO_TABLE,
    PARTITIONS,
    UUID,
    Details,
    next_prefix,
    of_parts,
    write_mark,
)
from airflow_incload.targets.clickhouse.ledger import LedgerRow, upload_of
from airflow_incload.targets.clickhouse.next_version import NextVersion
from airflow_incload.targets.clickhouse.sql import SQL
from airflow_incload.targets.warehouse.requests import TableChange
from airflow_incload.targets.warehouse.warehouse import LEDGER

QUIET_SECONDS = 2.0
"""Another commit's table is dropped once no statement has named it for this long. Safety does not depend on this."""
_LONGEST_CONDITION = 30_000
"""In characters. A server takes 128 KiB for a statement that comes with an upload."""


class ClickHouseCommit:
    def __init__(self, client: ClickHouseClient, database: str, change: TableChange, scratch: Path) -> None:
        self.client = client
        self.database = database
        self.change = change
        self.details: Details = change.table.details
        self.id = new_id()
        self.name = change.table.name
        self.next_name = next_prefix(self.name) + self.id
        self.keys_name = f"{self.next_name}_keys"
        self._ledger_file = scratch / f"{self.id}.parquet"

    def _quoted(self, name: str) -> str:
        return f"{SQL.quote(self.database)}.{SQL.quote(name)}"

    def make(self) -> None:
        self._wait_for(self.details.next_versions)
        try:
            if self.change.changes_table:
                self._change_table()
            else:
                self._change_ledger()
        except (GuardError, MissingTableError):
            self._drop_own_tables()
            raise ConflictError(f"{self.name}: another writer changed it first; nothing was changed.") from None
        except UnappliedUpdateError:
            self._drop_own_tables()
            self.client.execute(f"ALTER TABLE {self._quoted(self.name)} APPLY PATCHES SETTINGS mutations_sync = 1")
            raise ConflictError(f"{self.name}: another writer keeps updating it; nothing was changed.") from None
        except IncloadError:
            with suppress(IncloadError):
                self._drop_own_tables()
            raise
        finally:
            self._ledger_file.unlink(missing_ok=True)
        with suppress(IncloadError):  # the commit is made, and the next one drops what is left
            self._drop_own_tables()

    def _drop_own_tables(self) -> None:
        """Dropping them also stops a cancelled load's DELETE, which runs in the server's background."""
        self.client.clean_up(self._dropping([self.next_name, self.keys_name]))

    def _change_ledger(self) -> None:
        """Commit a change to the ledger alone.

        The ledger rows are inserted from this commit's own table. If another commit drops that table, the DROP either
        waits for the INSERT or makes it fail.
        """
        own = self._quoted(self.next_name)
        self.client.execute(f"CREATE TABLE {own} ENGINE = Log AS SELECT * FROM {UPLOAD}", self._ledger_rows())
        self.client.execute(self._ledger_insert(own, "''", self._other_commit_checks()))

    def _change_table(self) -> None:
        table = self._quoted(self.name)
        next_ = self._quoted(self.next_name)
        version = NextVersion(self.change, table, next_, self._quoted(self.keys_name))
        for sql, upload in version.steps():
            self._run_step(sql, upload)
        conditions = [*self._other_commit_checks(), *self._other_writer_checks(), self._has_too_many_rows(version)]
        self.client.execute(self._ledger_insert(UPLOAD, self._uuid_of(self.next_name), conditions), self._ledger_rows())
        if self.change.creates_table:
            self.client.execute(f"RENAME TABLE {next_} TO {table}")
            return
        self.client.execute(f"EXCHANGE TABLES {next_} AND {table}")
        self._check_swap()

    def _run_step(self, sql: str, upload: Upload | None) -> None:
        """Run one step. In an error, replace the next version's name with that of the user's table."""
        try:
            self.client.execute(sql, upload)
        except PermanentError as error:
            raise type(error)(str(error).replace(self.next_name, self.name)) from None

    def _has_too_many_rows(self, version: NextVersion) -> str:
        """The SQL condition. A very long one, as for a wide table without a key, is evaluated here instead."""
        condition = version.has_too_many_rows()
        if len(condition) <= _LONGEST_CONDITION:
            return condition
        [(is_true,)] = self.client.rows(f"SELECT {condition}")
        return f"{is_true:d}"

    def _check_swap(self) -> None:
        """A client or a proxy that repeats the request would swap the tables back."""
        query = f"SELECT {self._uuid_of(self.name)}, {write_mark(self.database, self.next_name)}"
        [(uuid, mark)] = self.client.rows(query)
        if uuid == self.details.uuid:
            raise ConflictError(f"{self.name}: the swap of its tables was undone; nothing was changed.")
        if mark > self.details.write_mark:
            kept = f"{self.name}_displaced_{self.id[:8]}"
            self.client.execute(f"RENAME TABLE {self._quoted(self.next_name)} TO {self._quoted(kept)}")
            raise PermanentError(
                f"{self.name}: the load is committed, but someone else wrote to the table just as it was swapped. "
                f"Their change is in {kept}. Repeat that change on {self.name}, and then drop {kept}."
            )

    def _uuid_of(self, name: str) -> str:
        return self._of_table(f"if(count() = 0, '{NO_TABLE}', any({UUID}))", name)

    def _of_table(self, aggregate: str, name: str) -> str:
        is_table = f"database = {SQL.text(self.database)} AND name = {SQL.text(name)}"
        return f"(SELECT {aggregate} FROM system.tables WHERE {is_table})"

    def _ledger_rows(self) -> Upload:
        change = self.change
        name = self.name
        revision = change.table.revision
        outdated = [attempt for attempt in self.details.attempts if attempt.revision < revision]
        rows = [LedgerRow(name, "state", revision + 1, self.id, change.ledger, self.details.uuid)]
        rows += [LedgerRow(name, "state", attempt.revision, attempt.id, "") for attempt in outdated]
        rows += [LedgerRow(name, "log", 0, id_, entry) for id_, entry in change.archived.items()]
        rows += [LedgerRow(name, "log", 0, id_, "") for id_ in change.forgotten]
        return upload_of(rows, self._ledger_file)

    def _ledger_insert(self, rows: str, new_uuid: str, conditions: Sequence[str]) -> str:
        """An INSERT into the ledger that fails if any of the conditions is true."""
        values = f"* REPLACE ({new_uuid} AS new_uuid)"
        guard = f"NOT throwIf({' OR '.join(conditions)})"
        return f"INSERT INTO {self._quoted(LEDGER)} SELECT {values} FROM {rows} WHERE {guard}"

    def _other_commit_checks(self) -> list[str]:
        """Conditions that are true if another commit is running, or has finished since the inspection.

        Its table is checked before its ledger row, since each commit writes that row before it drops its table.
        """
        database = SQL.text(self.database)
        name = SQL.text(self.name)
        is_others = f"startsWith(name, '{next_prefix(self.name)}') AND NOT startsWith(name, '{self.next_name}')"
        known = SQL.texts(["", *(each.id for each in self.details.attempts)])
        is_later = f"kind = 'state' AND revision > {self.change.table.revision:d} AND id NOT IN {known}"
        return [
            f"(SELECT count() FROM system.tables WHERE database = {database} AND {is_others}) > 0",
            f"(SELECT count() FROM {self._quoted(LEDGER)} WHERE target_table = {name} AND {is_later}) > 0",
            f"{self._uuid_of(self.name)} != {SQL.text(self.details.uuid)}",
        ]

    def _other_writer_checks(self) -> list[str]:
        """Conditions that are true if someone else has changed the table since the inspection, or is changing it.

        The swap would undo their change, or the load would not have seen it.
        """
        is_running = f"database = {SQL.text(self.database)} AND table = {SQL.text(self.name)} AND NOT is_done"
        return [
            f"{write_mark(self.database, self.name)} > {self.details.write_mark:d}",
            f"{of_parts(PARTITIONS, self.database, self.name)} < {self.details.partitions:d}",
            f"{self._of_table(f'sum({DEFINITION_HASH})', self.name)} != {self.details.definition_hash:d}",
            f"(SELECT count() FROM system.mutations WHERE {is_running}) > 0",
        ]

    def _wait_for(self, others: Sequence[str]) -> None:
        """Wait until other commits have ended, or seem dead, and drop what they have left."""
        if not others:
            return
        run = self.client.run
        prefix = next_prefix(self.name)
        is_listed = f"database = {SQL.text(self.database)} AND name IN {SQL.texts(others)}"
        exists = f"SELECT count() FROM system.tables WHERE {is_listed}"
        is_others = f"position(query, '{prefix}') AND position(query, 'system.processes') = 0"
        is_named = f"SELECT count() FROM system.processes WHERE {is_others}"
        began = time.monotonic()
        last_seen = began
        while time.monotonic() - last_seen < QUIET_SECONDS:
            [(tables, statements)] = self.client.rows(f"SELECT ({exists}), ({is_named})")
            if not tables:
                return
            if statements:
                last_seen = time.monotonic()
            if last_seen - began > run.lock_wait:
                raise LockTimeoutError(f"ClickHouse: another load keeps writing to {self.name}.")
            run.sleep(0.1 + min(time.monotonic() - began, 10) / 10)
        log.info("%s: dropping %s, which an unfinished load has left", self.name, ", ".join(others))
        self.client.execute(self._dropping(others, "SYNC"))

    def _dropping(self, names: Sequence[str], wait: str = "") -> str:
        """A DROP TABLE that ignores the server's size limit, since an old version shares most files with the table.

        :param wait: ``SYNC`` waits for every statement that reads the tables, which may be anyone's long query.
        """
        tables = ", ".join(map(self._quoted, names))
        return f"DROP TABLE IF EXISTS {tables} {wait} SETTINGS max_table_size_to_drop = 0"
