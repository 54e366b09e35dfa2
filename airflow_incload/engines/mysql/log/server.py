"""Asks a server about its binlog: the settings, our privileges, the log's end, and commits that are not yet visible."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeAlias, cast

from airflow_incload.core.errors import PrivilegeError
from airflow_incload.engines.changelog import WAIT_SECONDS
from airflow_incload.engines.database import Database
from airflow_incload.engines.mysql.connection import MySQLConnection
from airflow_incload.engines.mysql.log import events
from airflow_incload.engines.mysql.log.dump import FIRST_OFFSET, GoneError, dump
from airflow_incload.engines.statements import literal

_VARIABLES = (
    *("log_bin", "binlog_format", "log_slave_updates", "wsrep_on", "gtid_mode", "lower_case_table_names"),
    *("sync_binlog", "innodb_flush_log_at_trx_commit", "server_id", "version", "gtid_slave_pos"),
    "binlog_expire_logs_seconds",
)
_OTHERS_GTIDS = f"SELECT gtid_subtract(@@global.gtid_executed, concat(@@server_uuid, ':1-{2**63 - 2}'))"
_COMMITTING = """SELECT id FROM information_schema.processlist
    WHERE state = 'waiting for handler commit' OR state LIKE 'Waiting for semi-sync ACK%'"""

Offset: TypeAlias = tuple[str, int]
"""A file's name, and an offset in it."""


class Server:
    def __init__(self, db: Database) -> None:
        self.db = db
        self.sql = cast("MySQLConnection", db.sql)
        self.variables = dict(self.sql.rows(f"SHOW GLOBAL VARIABLES WHERE Variable_name IN {_VARIABLES}"))
        self._created_at: dict[str, int | None] = {}
        self.unlogged = self._unlogged()
        """The GTIDs that the server applied as a replica without logging them, read before any snapshot.

        None if it logs what it applies.
        """

    def _unlogged(self) -> str | None:
        if self.variables.get("log_slave_updates") != "OFF":
            return None
        if self.sql.is_mariadb:
            return str(self.variables["gtid_slave_pos"])
        return str(self.sql.scalar(_OTHERS_GTIDS))

    @property
    def id(self) -> str:
        """Unique among the servers of a cluster."""
        return f"{self.variables['server_id']}/{self.sql.short_uid}"

    @property
    def has_gtids(self) -> bool:
        return self.sql.is_mariadb or self.variables["gtid_mode"] == "ON"

    @property
    def is_durable(self) -> bool:
        return self.variables["sync_binlog"] == "1" and self.variables["innodb_flush_log_at_trx_commit"] in ("1", "3")

    @cached_property
    def _has_new_syntax(self) -> bool:
        if self.sql.is_mariadb:
            return False
        version = [int(number) for number in self.variables["version"].split(".")[:2]]
        return version >= [8, 2]

    def _status(self) -> Any:
        rows = self.sql.rows("SHOW BINARY LOG STATUS" if self._has_new_syntax else "SHOW MASTER STATUS")
        return rows[0] if rows else None

    def end(self) -> Offset:
        file, offset, *_ = self._status()
        return file, int(offset)

    def executed(self) -> str | None:
        """The GTIDs up to now, or None on a server that has none."""
        name = "gtid_binlog_pos" if self.sql.is_mariadb else "gtid_executed"
        return self.sql.scalar(f"SELECT @@global.{name}") if self.has_gtids else None

    def files(self) -> dict[str, int]:
        return {name: int(size) for name, size, *_ in self.sql.rows("SHOW BINARY LOGS")}

    def created_at(self, file: str) -> int | None:
        """When the file was created, which tells it from a later file of the same name."""
        if file not in self._created_at:
            self._created_at[file] = self._read_creation_time(file)
        return self._created_at[file]

    def _read_creation_time(self, file: str) -> int | None:
        with suppress(GoneError), dump(self.db, file, FIRST_OFFSET) as stream:
            for event in stream:
                if event[4] == events.FORMAT:
                    created_at: int = events.header_of(event)[0]
                    return created_at
        return None

    def missing(self) -> Iterator[tuple[str, str]]:
        """Each problem in the server's setup, with the statement that fixes it."""
        variables = self.variables
        rights = []
        status = None
        if variables["log_bin"] != "ON":
            yield "log_bin is off. Set it in the server's configuration, and restart the server.", ""
        if variables["binlog_format"] != "ROW":
            if self.sql.is_mariadb:
                fix = "SET GLOBAL binlog_format = 'ROW';  -- and in the configuration"
            else:
                fix = "SET PERSIST binlog_format = 'ROW';"
            yield f"binlog_format is {variables['binlog_format']}.", fix
        try:
            status = self._status()
        except PrivilegeError:
            rights.append("REPLICATION CLIENT")
        try:
            self.created_at(status[0] if status else "")
        except PrivilegeError:
            rights.append("REPLICATION SLAVE")
        if not (self.has_gtids or self._may("SELECT count(*) FROM information_schema.innodb_trx")):
            rights.append("PROCESS")
        if rights:
            user, _, host = self.sql.scalar("SELECT current_user()").rpartition("@")
            grant = f"GRANT {', '.join(rights)} ON *.* TO {literal(user)}@{literal(host)};"
            yield f"The user {user} lacks {' and '.join(rights)}.", grant
        if status:
            yield from _filters(status)
        if status and variables.get("log_slave_updates") == "OFF" and self._is_replica():
            yield "This replica does not log what it applies. Set log_slave_updates in its configuration.", ""

    def _may(self, statement: str) -> bool:
        try:
            self.sql.rows(statement)
        except PrivilegeError:
            return False
        return True

    def _is_replica(self) -> bool:
        if not self.sql.is_mariadb:
            return bool(self.sql.rows("SHOW REPLICA STATUS" if self._has_new_syntax else "SHOW SLAVE STATUS"))
        if self.variables.get("wsrep_on") == "ON":
            return True
        if not any(int(count) for _, count in self.sql.rows("SHOW GLOBAL STATUS LIKE 'Slaves_running'")):
            return False
        # A server that is shutting down also reports a running replica. To rule that out, open a new connection: such a
        # server refuses it, with an error that is retried.
        with self.db.open(self.sql.endpoint, self.db.run, writable=False):
            return True

    def wait_for_commits(self) -> bool:
        """Wait for logged commits to become visible, and return whether they all did.

        MySQL logs a commit first, and may wait for a replica before it makes the commit visible.
        """
        pending = self._committing()
        deadline = time.monotonic() + WAIT_SECONDS
        while pending and time.monotonic() < deadline:
            self.db.run.sleep(0.005)
            pending &= self._committing()
        return not pending

    def _committing(self) -> set[Any]:
        if self.has_gtids:
            return {*re.findall(r"\d+#\d+", self.sql.scalar("SELECT @@global.gtid_owned"))}
        return {*self.sql.rows(_COMMITTING)}


def _filters(status: Any) -> Iterator[tuple[str, str]]:
    """Report each binlog filter as a problem.

    No filter is safe, because the server filters a statement by the session's default database and not by its tables.
    """
    only, ignored = status[2:4]
    for setting, databases in (("binlog_do_db", only), ("binlog_ignore_db", ignored)):
        if databases:
            problem = (
                f"{setting} is set ({databases}), so the binlog can miss a TRUNCATE, a RENAME or a cascade in any "
                "database. Remove it from the server's configuration and restart the server, or use a cursor. Tables "
                "that are already loaded may have missed such a change: repair them with incload check --repair."
            )
            yield problem, ""
