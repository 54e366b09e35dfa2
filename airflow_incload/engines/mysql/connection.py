"""MySQL's connection: statements, transactions, locks and errors."""

from __future__ import annotations

from contextlib import closing, suppress
from datetime import datetime
from typing import Any

import pymysql
import sqlalchemy as sa
from pymysql.constants import CLIENT, FIELD_TYPE
from pymysql.converters import encoders
from sqlalchemy.dialects.mysql.base import MySQLDialect

from airflow_incload.core import errors
from airflow_incload.core.schema import TableName
from airflow_incload.core.stored import in_utc
from airflow_incload.core.watermark import digest
from airflow_incload.engines.connection import GIVE_WAY_SECONDS, Connection
from airflow_incload.engines.mysql import settings
from airflow_incload.engines.statements import Query

_DENIED = (1044, 1142, 1143, 1227, 1370)
_MISCONFIGURED = (1045, 1049, 1698, 2026, 3159)
_TRANSIENT = (0, 1040, 1053, 1114, 1152, 1158, 1159, 1160, 1161, 1213, 1290, 1317, 1412, 1927, 4031)
_BAD_DATA = (1048, 1062, 1264, 1265, 1292, 1364, 1366, 1406, 1452, 4025)
_LOCK_TIMEOUT = 1205
# Only integers are decoded by the driver. It would turn a zero date into None and 25:30 into a timedelta.
_INTEGER_FIELDS = (FIELD_TYPE.TINY, FIELD_TYPE.SHORT, FIELD_TYPE.INT24, FIELD_TYPE.LONG, FIELD_TYPE.LONGLONG)


class MySQLConnection(Connection):
    name = "MySQL"
    driver_error = pymysql.Error
    compiler = MySQLDialect(paramstyle="format")

    def _open(self) -> pymysql.Connection[Any]:
        conversions: dict[Any, Any] = {**encoders, **dict.fromkeys(_INTEGER_FIELDS, int)}
        return pymysql.connect(
            **settings.arguments(self.endpoint.url),
            charset="utf8mb4",
            autocommit=True,
            conv=conversions,
            client_flag=CLIENT.FOUND_ROWS,
        )

    def _connect(self) -> pymysql.Connection[Any]:
        connection = self._open()
        self.is_mariadb = "MariaDB" in connection.get_server_info()
        # The default collations take abc, ABC and "abc " for one key.
        self.collation = "utf8mb4_nopad_bin" if self.is_mariadb else "utf8mb4_0900_bin"
        # A slow target must not make the server give up on its reader.
        session = ["time_zone = '+00:00'", "net_write_timeout = 3600", "max_sort_length = 4096"]
        if self.writable:
            session.append("sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES'")
        connection.cursor().execute(f"SET {', '.join(session)}")
        return connection

    def close(self) -> None:
        # An unfinished streaming result would otherwise be read to its end.
        if result := self.driver._result:
            result.unbuffered_active = False
        with suppress(pymysql.Error):
            self.driver.close()

    def cancel(self) -> None:
        with closing(self._open()) as other:
            other.cursor().execute(f"KILL QUERY {self.driver.thread_id():d}")

    def _explain(self, error: pymysql.Error, sql: str) -> errors.IncloadError:
        code = error.args[0] if isinstance(error.args[0], int) else 0
        message = f"{str(error.args[-1]) or 'the connection is lost'} ({code})"
        if code in _DENIED:
            needs = "the CREATE TEMPORARY TABLES privilege" if "TEMPORARY" in sql else "that privilege"
            return errors.PrivilegeError(f"{message}. The user needs {needs}.")
        if code in _MISCONFIGURED or "CERTIFICATE_VERIFY_FAILED" in message:
            return errors.ConfigError(message)
        if code == _LOCK_TIMEOUT:
            return errors.LockTimeoutError(message)
        if code in _TRANSIENT or 2000 <= code < 3000:
            return errors.TransientError(message)
        return errors.DataError(message) if code in _BAD_DATA else errors.PermanentError(message)

    def _adapt(self, value: Any) -> Any:
        return in_utc(value).replace(tzinfo=None) if isinstance(value, datetime) else value

    def begin_read(self) -> None:
        self.rollback()
        self.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        self.begin("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")

    def begin_scratch(self, table: TableName) -> None:
        """DDL commits, so a load does all of it before its first write. Its lock outlives that."""
        self.rollback()
        self.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        self.begin("SET autocommit = 0")

    def lock(self, name: str) -> None:
        while not self.scalar(sa.select(sa.func.get_lock(f"incload_{digest(name)}", 60))):
            self.run.check()

    def give_way(self) -> None:
        self.execute(f"SET SESSION lock_wait_timeout = {GIVE_WAY_SECONDS}")

    def _end(self, sql: str) -> None:
        if self.in_transaction:
            super()._end(sql)
            self.execute("SET autocommit = 1")
            self.execute("DO RELEASE_ALL_LOCKS()")

    def fingerprint(self) -> str:
        server = self.rows("SHOW VARIABLES WHERE Variable_name IN ('server_uuid', 'server_uid')")
        return f"{server[0][1] if server else ''}/{self.scalar('SELECT database()')}"

    def database_id(self) -> str:
        """Of the server, since a table's full name has its database."""
        return digest(self.fingerprint().partition("/")[0] or self.rows("SELECT @@hostname, @@port"))

    def now(self) -> datetime:
        return in_utc(datetime.fromisoformat(self.scalar("SELECT utc_timestamp(6)")))

    def stream(self, query: Query) -> Any:
        cursor = self.driver.cursor(pymysql.cursors.SSCursor)
        with self.errors("SELECT"):
            cursor.execute(*self.compile(query))
        return cursor
