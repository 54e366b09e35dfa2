"""The MySQL and MariaDB engine."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime
from typing import Any

import pyarrow as pa
import pymysql
import sqlalchemy as sa
from pymysql.constants import CLIENT, FIELD_TYPE
from pymysql.converters import encoders
from sqlalchemy.dialects.mysql.base import MySQLDialect

from airflow_incload.core import errors
from airflow_incload.core.batch import CHUNK_BYTES, Chunks
from airflow_incload.core.fit import Misfits
from airflow_incload.core.prefetch import mapped_behind, prefetched
from airflow_incload.core.schema import NUMBERS, Column, ColumnType, Kind, Schema, TableName
from airflow_incload.core.stored import in_utc
from airflow_incload.core.values import natural
from airflow_incload.core.watermark import digest
from airflow_incload.engines import lines, statements
from airflow_incload.engines.database import GIVE_WAY_SECONDS, Database
from airflow_incload.engines.fence import Fence, Scan
from airflow_incload.engines.mysql import fence, inserts, settings, types
from airflow_incload.engines.statements import Expr, Query, Sql, Table, bind

_DENIED = (1044, 1142, 1143, 1227, 1370)
_MISCONFIGURED = (1045, 1049, 1698, 2026, 3159)
_TRANSIENT = (0, 1040, 1053, 1114, 1152, 1158, 1159, 1160, 1161, 1213, 1290, 1317, 1412, 1927, 4031)
_BAD_DATA = (1048, 1062, 1264, 1265, 1292, 1364, 1366, 1406, 1452, 4025)
_NO_SUCH_TABLE, _LOCK_TIMEOUT = 1146, 1205
_LONGEST_LINE = 2**20  # characters
_STRINGS = (Kind.TEXT, Kind.JSON, Kind.OTHER)
# Only integers are decoded by the driver. It would turn a zero date into None and 25:30 into a timedelta.
_INTEGER_FIELDS = (FIELD_TYPE.TINY, FIELD_TYPE.SHORT, FIELD_TYPE.INT24, FIELD_TYPE.LONG, FIELD_TYPE.LONGLONG)


class MySQL(Database):
    name = "MySQL"
    driver_error = pymysql.Error
    dialect = MySQLDialect(paramstyle="format")
    commits_on_ddl = True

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
        if result := self.connection._result:
            result.unbuffered_active = False
        with suppress(pymysql.Error):
            self.connection.close()

    def cancel(self) -> None:
        with closing(self._open()) as other:
            other.cursor().execute(f"KILL QUERY {self.connection.thread_id():d}")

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
        self._begin("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")

    def begin_write(self, table: TableName) -> None:
        """DDL commits, so a load does all of it before its first write, and the lock outlives it."""
        self.rollback()
        self.lock(str(table))
        self.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        self._begin("SET autocommit = 0")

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

    def resolve(self, name: TableName) -> TableName:
        return TableName(name.name, name.schema or self.scalar("SELECT database()"))

    def describe(self, name: TableName) -> Schema | None:
        table = statements.table(name)
        try:
            rows = self.rows(Sql("SHOW FULL COLUMNS FROM ", table))
        except errors.PermanentError as error:
            if str(error).endswith(f"({_NO_SUCH_TABLE})"):
                return None
            raise
        columns = []
        for field, native, collation, null, _, _, extra, *_ in rows:
            type_ = types.parse(native.decode() if isinstance(native, bytes) else native, collation or "")
            columns.append(Column(field, type_, null == "YES", bool(re.search("(VIRTUAL|STORED) GEN", extra))))
        key = self.rows(Sql("SHOW KEYS FROM ", table, " WHERE Key_name = 'PRIMARY'"))
        return Schema(tuple(columns), tuple(row[4] for row in key))

    def describe_query(self, query: Sql) -> list[Column]:
        # The DB-API description says neither what is unsigned nor what is binary.
        fields = self._cursor(Sql("SELECT * FROM (", query, "\n) q LIMIT 0"))._result.fields
        return [Column(field.name, types.of_field(field)) for field in fields]

    def _about(self, what: str, schema: str | None, name: str) -> Any:
        where = Sql(" WHERE table_schema = ", bind(schema), " AND table_name = ", bind(name))
        return self.scalar(Sql(f"SELECT {what} FROM information_schema.tables t", where))

    def check_target(self, name: TableName) -> None:
        atomic = "(SELECT transactions FROM information_schema.engines e WHERE e.engine = t.engine)"
        if self._about(atomic, name.schema, name.name) == "NO":
            raise errors.RefusedError(
                f"{name} has a storage engine without transactions, so a failed load could not be undone. "
                f"Run ALTER TABLE {name.name} ENGINE=InnoDB; nothing was loaded."
            )

    def fingerprint(self) -> str:
        server = self.rows("SHOW VARIABLES WHERE Variable_name IN ('server_uuid', 'server_uid')")
        return f"{server[0][1] if server else ''}/{self.scalar('SELECT database()')}"

    def now(self) -> datetime:
        return in_utc(datetime.fromisoformat(self.scalar("SELECT utc_timestamp(6)")))

    def store_type(self, type_: ColumnType, index_width: int = 0) -> ColumnType:
        native = types.store(type_, index_width)
        return types.parse(native, self.collation if re.match(r"\w*(char|text|enum|set)\b", native) else "")

    def within_row_limit(self, columns: Sequence[Column], indexed: Collection[str | None]) -> Sequence[Column]:
        return types.within_row_limit(columns, indexed)

    def expect_joins(self, table: Table, keys: Sequence[str]) -> None:
        """MariaDB hashes a join only when told to, and then prefers that to any index."""
        leading = {row[4] for row in self.rows(Sql("SHOW KEYS FROM ", table)) if int(row[3]) == 1}
        if self.is_mariadb and leading.isdisjoint(keys):
            self.execute("SET join_cache_level = 4, join_buffer_size = 67108864, join_buffer_space_limit = 134217728")

    def _indexed(self, table: Table, names: Sequence[str]) -> str:
        """Text and blobs can be indexed only by a prefix."""
        declared = {row[0]: str(row[1]) for row in self.rows(Sql("SHOW COLUMNS FROM ", table))}
        return ", ".join(self.quote(name) + "(100)" * bool(re.search("(text|blob)$", declared[name])) for name in names)

    def misfits(self, array: pa.Array, type_: ColumnType) -> Misfits:
        return types.misfits(array, type_)

    def quote(self, *names: str) -> str:
        return ", ".join(f"`{name.replace('`', '``')}`" for name in names)

    def declare(self, column: Column) -> str:
        collation = f" COLLATE {column.type.collation}" if column.type.collation else ""
        return f"{self.quote(column.name)} {column.type.native}{collation} {'' if column.nullable else 'NOT '}NULL"

    def create_table(self, table: Table, columns: Sequence[Column], key: Sequence[str] = ()) -> None:
        self.execute("SET default_storage_engine = InnoDB")
        super().create_table(table, columns, key)

    def widen_column(self, table: Table, column: Column) -> None:
        """MODIFY restates the whole column, so its default, comment and the rest are copied over."""
        definition = self.rows(Sql("SHOW CREATE TABLE ", table))[0][1]
        name = self.quote(column.name)
        line = next(line for line in map(str.strip, definition.splitlines()) if line.startswith(f"{name} "))
        rest = re.sub(r"^\w+(\((?:'(?:[^']|'')*'|[^)])*\))?( unsigned)?( zerofill)?", "", line[len(name) + 1 :])
        self.execute(Sql("ALTER TABLE ", table, f" MODIFY {name} {column.type.native}{rest.removesuffix(',')}"))

    def _readable(self, value: Expr, type_: ColumnType) -> Expr:
        if type_.kind is Kind.FLOAT:  # a float is printed with six digits
            return Sql("(", value, " + 0e0)")
        return Sql("CAST(", value, " AS UNSIGNED)") if type_.unsigned or type_.native.startswith("year") else value

    def _stream(self, query: Query) -> Any:
        cursor = self.connection.cursor(pymysql.cursors.SSCursor)
        with self.errors("SELECT"):
            cursor.execute(*self.compile(query))
        return cursor

    def read(self, query: Query, columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
        """PyMySQL is slow for each field, so the server joins them, unless a line could outgrow a packet."""
        sizes = [
            each.type.size for each in columns if each.type.kind in (*_STRINGS, Kind.BINARY) and not each.type.labels
        ]
        if None in sizes or sum(filter(None, sizes)) > _LONGEST_LINE:
            return super().read(query, columns)
        fields = [self._field(value, each.type) for value, each in zip(query.selected_columns, columns, strict=True)]
        line = query.with_only_columns(sa.func.concat_ws(Sql("','"), *fields), maintain_column_froms=True)
        return mapped_behind(lambda block: lines.decode(block, columns), self._blocks(line))

    def _field(self, value: Expr, type_: ColumnType) -> Expr:
        """Backslashes are spelt in hex, which means the same in every sql_mode."""
        if type_.kind is Kind.BINARY:
            value = Sql("CONCAT(x'5c78', HEX(", value, "))")
        elif type_.kind in (*_STRINGS, Kind.UUID):
            value = Sql("""CONCAT('"', REPLACE(CONVERT(""", value, """ USING utf8mb4), '"', '""'), '"')""")
        return Sql("IFNULL(CAST(", self._readable(value, type_), " AS BINARY), x'5c4e')")

    def _blocks(self, query: Query) -> Iterator[bytes]:
        cursor, block = self._stream(query), bytearray()
        with self.errors("SELECT"):
            for (line,) in cursor.fetchall_unbuffered():
                if line is None:
                    raise errors.ConfigError("MySQL: a row is longer than the server's max_allowed_packet. Raise that.")
                block += line
                block += b"\n"
                if len(block) >= CHUNK_BYTES // 2:
                    yield bytes(block)
                    block.clear()
        if block:
            yield bytes(block)

    def _array(self, values: Sequence[Any], type_: ColumnType) -> pa.Array:
        if type_.kind is Kind.INTEGER:
            return natural(pa.array(values, pa.uint64() if type_.unsigned else pa.int64()), type_)
        return (
            pa.array(values, pa.binary())
            if type_.kind is Kind.BINARY
            else natural(pa.array(values, pa.string()), type_)
        )

    def write(self, table: Table, columns: Sequence[Column], chunks: Chunks) -> int:
        sql, _ = self.compile(Sql("INSERT INTO ", table, f" ({self.quote(*(c.name for c in columns))}) VALUES "))
        start, written = (sql % ()).encode(), 0
        for values in prefetched(values for chunk in chunks for values in inserts.value_lists(chunk)):
            with self.errors(sql):
                written += self.connection.query(start + values)
        return written

    def exact(self, value: Expr, type_: ColumnType) -> Expr:
        return Sql("CAST(", value, " AS BINARY)") if type_.kind in _STRINGS else value

    def grouped(self, value: Expr, type_: ColumnType) -> Expr:
        long = type_.kind in (*_STRINGS, Kind.BINARY) and (type_.size is None or type_.size > 255)
        return Sql("SHA2(", value, ", 256)") if long else self.exact(value, type_)  # sorts see only a prefix

    def ordered(self, value: Expr, type_: ColumnType, kind: Kind) -> Expr:
        return Sql("CAST(", value, " AS DECIMAL(65,30))") if kind in NUMBERS and type_.kind is Kind.TEXT else value

    def as_text(self, value: Expr, type_: ColumnType) -> Expr:
        value = sa.func.hex(value) if type_.kind is Kind.BINARY else self._readable(value, type_)
        return Sql("CAST(", value, " AS CHAR CHARACTER SET utf8mb4)")

    def without_trailing_zeros(self, text: Expr) -> Expr:
        trimmed = Sql("TRIM(TRAILING '.' FROM TRIM(TRAILING '0' FROM ", text, "))")
        return sa.case((text.like(Sql("'%.%'")), trimmed), else_=text)

    def hash(self, text: Expr) -> Expr:
        return Sql("CAST(CONV(SUBSTR(MD5(", text, "), 1, 10), 16, 10) AS UNSIGNED)")

    def fence(self, scan: Scan) -> Fence:
        return fence.fence(self, scan)

    def delete_some(self, table: Table, column: Expr, condition: Expr, limit: int) -> int:
        return self.execute(Sql(sa.delete(table).where(condition), f" LIMIT {limit:d}"))

    def size(self, table: Table) -> int:
        self.rows(Sql("ANALYZE TABLE ", table))
        return int(self._about("data_length + index_length + data_free", table.schema, table.name))

    def compact(self, table: Table, full: bool) -> str:
        """Unlike OPTIMIZE TABLE, this fails where it cannot work online, rather than lock the table."""
        method = "FORCE" if full else "FORCE, ALGORITHM=INPLACE, LOCK=NONE"
        self.execute(Sql("ALTER TABLE ", table, f" {method}"))
        return f"ALTER TABLE {method}"
