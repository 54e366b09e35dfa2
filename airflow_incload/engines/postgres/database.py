"""The PostgreSQL engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import chain, groupby
from typing import Any

import psycopg
import pyarrow as pa
import pyarrow.compute as pc
import sqlalchemy as sa
from psycopg.rows import tuple_row
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.sql.expression import ClauseElement

from airflow_incload.core import errors
from airflow_incload.core.batch import CHUNK_BYTES, Chunks
from airflow_incload.core.fit import Misfits
from airflow_incload.core.prefetch import mapped_behind, prefetched
from airflow_incload.core.schema import MOMENTS, TEXT, Column, ColumnType, Kind, Schema, TableName
from airflow_incload.core.stored import in_utc
from airflow_incload.core.values import is_text
from airflow_incload.core.watermark import digest
from airflow_incload.engines import lines, statements
from airflow_incload.engines.database import GIVE_WAY_SECONDS, SCRATCH_PREFIX, Database, QueryRows, Statement
from airflow_incload.engines.fence import Fence, RowVersions, Scan
from airflow_incload.engines.postgres import binary, copy, fence, types
from airflow_incload.engines.statements import Expr, Query, Sql, Table, bind

# Set for each transaction rather than the session, which a pooler may swap.
_SETTINGS = """SELECT set_config('TimeZone', 'UTC', true), set_config('DateStyle', 'ISO', true),
    set_config('IntervalStyle', 'postgres', true), set_config('extra_float_digits', '3', true),
    set_config('bytea_output', 'hex', true), set_config('jit', 'off', true)"""

# By its default costs, the planner would hash the whole table where looking up the batch's keys is faster.
# A pooled session that has used temporary tables already cannot resize their buffers.
_WRITE_SETTINGS = """SET LOCAL random_page_cost = 1.1;
    DO 'BEGIN SET LOCAL temp_buffers = 8192; EXCEPTION WHEN invalid_parameter_value THEN NULL; END'"""

_COLUMNS = """SELECT attname, NOT attnotnull, attgenerated <> '', array_position(indkey::int2[], attnum) < indnkeyatts,
    array_position(indkey::int2[], attnum), attidentity = 'a', atttypid, atttypmod
    FROM pg_attribute LEFT JOIN pg_index ON indrelid = attrelid AND indisprimary
    WHERE attnum > 0 AND NOT attisdropped AND attrelid = to_regclass("""

# A domain is read as its base type. An array of enums has their labels too, so that the enum can be made.
_TYPES = """WITH RECURSIVE base(n, oid, typmod) AS (
        SELECT n, oid, typmod FROM unnest(%s::oid[], %s::int[]) WITH ORDINALITY asked(oid, typmod, n)
        UNION ALL SELECT n, typbasetype, typtypmod FROM base JOIN pg_type t USING (oid) WHERE typtype = 'd')
    SELECT format_type(oid, typmod),
        array(SELECT enumlabel::text FROM pg_enum WHERE enumtypid IN (t.oid, typelem) ORDER BY enumsortorder)
    FROM base JOIN pg_type t USING (oid) WHERE typtype <> 'd' ORDER BY n"""

_NEEDS = {
    "CREATE TEMPORARY": "the TEMPORARY privilege on the database",
    "CREATE": "the CREATE privilege on the schema",
    "ALTER": "to own it, to change its columns",
    f'INSERT INTO "{SCRATCH_PREFIX}': "the SELECT privilege",
    "INSERT": "the INSERT privilege",
    'COPY "': "the INSERT privilege",
    "UPDATE": "the UPDATE privilege",
    "DELETE": "the DELETE privilege",
    "": "the SELECT privilege, and USAGE on the schema",
}
_TRANSIENT_CLASSES = ("08", "25", "40", "53", "55", "57", "58", "XX")


class Postgres(Database):
    name = "PostgreSQL"
    driver_error = psycopg.Error
    dialect = PGDialect(paramstyle="format")
    keys_after_load = True
    longest_name = 63
    scratch_suffix = " ON COMMIT DROP"

    def _connect(self) -> psycopg.Connection[Any]:
        url = self.endpoint.url
        if self.endpoint.connect:
            connection: psycopg.Connection[Any] = self.endpoint.connect()
        else:
            settings: dict[str, Any] = url.translate_connect_args(username="user", database="dbname")
            connection = psycopg.connect(**{**settings, **url.query})
        connection.autocommit, connection.row_factory, connection.prepare_threshold = True, tuple_row, None
        # COPY takes no parameters, so psycopg binds values on the client. All statements go that one way.
        connection.cursor_factory = psycopg.ClientCursor
        connection.execute("SET client_encoding = 'UTF8'")
        return connection

    def cancel(self) -> None:
        self.connection.cancel_safe(timeout=5)

    def _explain(self, error: psycopg.Error, sql: str) -> errors.IncloadError:
        state, diag = error.sqlstate, error.diag
        parts = [diag.message_primary or str(error).strip(), diag.message_detail, diag.context]
        message = "; ".join(part[:300] for part in parts if part)
        if state == "42501":
            needs = next(need for start, need in _NEEDS.items() if sql.startswith(start))
            return errors.PrivilegeError(f"{message}. The role needs {needs}.")
        if state is None:
            refused = ("authentication failed", "does not exist", "pg_hba.conf", "invalid connection option")
            lost = isinstance(error, psycopg.OperationalError) and not any(map(message.__contains__, refused))
            return errors.TransientError(message) if lost else errors.ConfigError(message)
        if state.startswith(_TRANSIENT_CLASSES):
            return errors.TransientError(message)
        return errors.DataError(message) if state.startswith(("22", "23")) else errors.PermanentError(message)

    def _begin(self, sql: str) -> None:
        super()._begin(f"{sql}; {_SETTINGS}")

    def begin_read(self) -> None:
        mark = f"SELECT pg_advisory_xact_lock_shared({fence.READER_MARK}, 1)"
        self._begin(f"BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {mark}")

    def begin_write(self, table: TableName) -> None:
        # A snapshot from before the lock would not show the load that held it.
        self._begin(f"BEGIN ISOLATION LEVEL READ COMMITTED; {_WRITE_SETTINGS}")
        self.lock(str(table))

    def lock(self, name: str) -> None:
        self.execute(f"SELECT pg_advisory_xact_lock({int(digest('incload', name, length=15), 16)})")

    def give_way(self) -> None:
        self.execute(f"SET LOCAL lock_timeout = '{GIVE_WAY_SECONDS}s'")

    def _text(self, statement: Statement) -> str:
        return str(self.connection.cursor().mogrify(*self.compile(statement)))

    def _name(self, table: Table) -> Expr:
        return bind(self._text(Sql(table)))

    def resolve(self, name: TableName) -> TableName:
        if len(name.name.encode()) > 63:
            raise errors.ConfigError(f"PostgreSQL would cut the table name {name.name} to 63 bytes.")
        found = "SELECT nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = "
        query = Sql(
            f"SELECT coalesce(({found}to_regclass(", self._name(statements.table(name)), ")), current_schema())"
        )
        return name if name.schema else TableName(name.name, self.scalar(query))

    def has_table(self, name: TableName) -> bool:
        # Asked of the catalog, since to_regclass may answer from a cache that predates a wait for a lock.
        listed = "SELECT 1 FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE (nspname, relname) = ("
        return bool(self.rows(Sql(listed, bind(name.schema), ", ", bind(name.name), ")")))

    def describe(self, name: TableName) -> Schema | None:
        rows = self.rows(Sql(_COLUMNS, self._name(statements.table(name)), ") ORDER BY attnum"))
        if not rows:
            return None
        kinds = self._types([row[6:] for row in rows])
        columns = (Column(row[0], type_, row[1], row[2], row[5]) for row, type_ in zip(rows, kinds, strict=True))
        key = sorted((row for row in rows if row[3]), key=lambda row: row[4])
        return Schema(tuple(columns), tuple(row[0] for row in key))

    def describe_query(self, query: Sql) -> list[Column]:
        cursor = self._cursor(Sql("SELECT * FROM (", query, "\n) q LIMIT 0"))
        result = cursor.pgresult
        kinds = self._types([(result.ftype(n), result.fmod(n)) for n in range(result.nfields)])
        return [Column(field.name, type_) for field, type_ in zip(cursor.description, kinds, strict=True)]

    def _types(self, asked: Sequence[tuple[int, int]]) -> list[ColumnType]:
        with self.errors("SELECT"):
            rows = self.connection.execute(_TYPES, [list(each) for each in zip(*asked, strict=True)])
        return [types.parse(native, labels) for native, labels in rows]

    def fingerprint(self) -> str:
        # Hosted services may withhold the cluster's identifier. Physical replicas share it.
        cluster = self.scalar("SELECT has_function_privilege('pg_control_system()', 'EXECUTE')")
        system = "(SELECT system_identifier FROM pg_control_system())" if cluster else "''"
        return str(self.scalar(f"SELECT {system} || '/' || oid FROM pg_database WHERE datname = current_database()"))

    def now(self) -> datetime:
        return in_utc(datetime.fromisoformat(self.scalar("SELECT to_json(clock_timestamp())")))

    def store_type(self, type_: ColumnType, index_width: int = 0) -> ColumnType:
        if type_.engine != types.ENGINE:
            return types.store(type_)
        plain = type_.kind not in (Kind.OTHER, Kind.TEXT) or type_.native == "text"
        if plain or self.scalar(Sql("SELECT to_regtype(", bind(type_.native), ") IS NOT NULL")):
            return type_
        return types.store(TEXT)  # a composite or an extension's type that this database lacks

    def admit(self, columns: Sequence[Column]) -> None:
        """A new enum label cannot be used in the transaction that adds it."""
        enums = {
            each.type.native.removesuffix("[]"): each.type.labels
            for each in columns
            if each.type.engine == types.ENGINE
        }
        for name, labels in enums.items():
            self._begin("BEGIN")
            self.lock(name)
            if (oid := self.scalar(Sql("SELECT to_regtype(", bind(name), ")::oid"))) is None:
                for schema in self.scalar(Sql("SELECT parse_ident(", bind(name), ")"))[:-1]:
                    self.execute(f"CREATE SCHEMA IF NOT EXISTS {self.quote(schema)}")
                self.execute(f"CREATE TYPE {name} AS ENUM ()")
            known = self._types([(oid, -1)])[0].labels if oid else ()
            for label in labels:
                if label not in known:
                    self.execute(Sql(f"ALTER TYPE {name} ADD VALUE ", bind(label)))
            self.commit()

    def literals(self, type_: ColumnType) -> Sequence[str]:
        return ("infinity", "-infinity") if type_.kind in MOMENTS else ("NaN",) * (type_.kind is Kind.DECIMAL)

    def misfits(self, array: pa.Array, type_: ColumnType) -> Misfits:
        # Searching the whole buffer first spares most chunks the search value by value.
        if is_text(array) and b"\0" in (array.buffers()[2] or pa.py_buffer(b"")).to_pybytes():
            yield pc.match_substring(array, "\0"), "has a NUL byte, which PostgreSQL's text cannot hold"
        if type_.native.startswith("character("):
            yield pc.ends_with(array, " "), f"would lose its trailing space in {type_}"

    def _blocks(self, query: Query, form: str, size: int) -> Iterator[tuple[bytearray, int]]:
        alone = not self.in_transaction
        if alone:
            self.begin_read()
        with self.errors("SELECT"):
            for block in copy.copy_out(self.connection, self._text(Sql("COPY (", query, f") TO STDOUT {form}")), size):
                yield block
                self.run.check()
        if alone:
            self.rollback()

    def read(self, query: Query, columns: Sequence[Column]) -> Iterator[pa.RecordBatch]:
        blocks = (block for block, _ in self._blocks(query, copy.OUT_FORMAT, CHUNK_BYTES // 2))
        return mapped_behind(lambda block: lines.decode(block, columns), blocks)

    def _copy_in(self, table: Table, columns: Sequence[Column], form: str, blocks: Iterator[Any]) -> int:
        names = self.quote(*(each.name for each in columns))
        sql = self._text(Sql("COPY ", table, f" ({names}) FROM STDIN {form}"))
        cursor, raw = self.connection.cursor(), self.connection.pgconn
        with self.errors(sql), cursor.copy(sql) as stream:
            # Blocking writes, or libpq would buffer all that the server has not taken yet.
            raw.nonblocking = 0
            try:
                for block in blocks:
                    stream.write(block)
            finally:
                raw.nonblocking = 1
        return int(cursor.rowcount)

    def write(self, table: Table, columns: Sequence[Column], chunks: Chunks) -> int:
        def encoded(chunk: pa.RecordBatch) -> tuple[str, memoryview]:
            block = binary.encode(chunk, columns)
            return (copy.IN_FORMAT, copy.encode(chunk)) if block is None else (copy.BINARY, block)

        written = 0
        for form, run in groupby(
            prefetched(encoded(chunk) for chunk in chunks if chunk.num_rows), lambda pair: pair[0]
        ):
            blocks: Iterator[Any] = (block for _, block in run)
            blocks = chain([binary.HEADER], blocks, [binary.TRAILER]) if form == copy.BINARY else blocks
            written += self._copy_in(table, columns, form, blocks)
        return written

    def pipe(self, rows: QueryRows, table: Table, columns: Sequence[Column]) -> int | None:
        # The binary form of an array or composite holds type ids, which differ between databases.
        if not isinstance(rows.db, Postgres) or any(each.type.kind is Kind.OTHER for each in columns):
            return None
        source = rows.db

        def blocks() -> Iterator[bytearray]:
            for block, count in source._blocks(rows.query, copy.BINARY, 2**16):
                self.run.advance(count)
                yield block

        return self._copy_in(table, columns, copy.BINARY, blocks())

    def insert_from(self, table: Table, names: Sequence[str], query: ClauseElement) -> int:
        return super().insert_from(table, names, Sql("OVERRIDING SYSTEM VALUE ", query))

    def exact(self, value: Expr, type_: ColumnType) -> Expr:
        # json has no equality, and 1.0 = 1.00, '1 day' = '24 hours'.
        loose = type_.kind in (Kind.TEXT, Kind.JSON, Kind.OTHER) or type_.native == "numeric"
        return Sql("(", value, '::text COLLATE "C")') if loose else value

    def as_text(self, value: Expr, type_: ColumnType) -> Expr:
        return Sql("upper(encode(", value, ", 'hex'))") if type_.kind is Kind.BINARY else super().as_text(value, type_)

    def hash(self, text: Expr) -> Expr:
        return Sql("('x' || substr(md5(", text, "), 1, 10))::bit(40)::bigint")

    def fence(self, scan: Scan) -> Fence:
        return fence.fence(self, scan)

    def is_row_version(self, table: Table | None, cursor: str) -> bool:
        return cursor == "xmin" and table is not None and self._is_plain_table(table)

    def row_versions(self) -> RowVersions:
        return fence.row_versions(self)

    def _is_plain_table(self, table: Table) -> bool:
        kind = Sql("SELECT relkind IN ('r', 'p') FROM pg_class WHERE oid = ", self._name(table), "::regclass")
        return bool(self.scalar(kind))

    def delete_some(self, table: Table, column: Expr, condition: Expr, limit: int) -> int:
        some = sa.select(Sql("ctid")).select_from(table).where(condition).limit(limit).correlate(None)
        # Partitions repeat each other's ctids, so the condition is asked again.
        return self.execute(sa.delete(table).where(Sql("ctid = ANY(ARRAY(", some, "))"), condition))

    def size(self, table: Table) -> int:
        name = self._name(table)
        parts = Sql("SELECT relid FROM pg_partition_tree(", name, ") UNION SELECT ", name, "::regclass")
        return int(self.scalar(Sql("SELECT sum(pg_total_relation_size(relid)) FROM (", parts, ") parts")))

    def compact(self, table: Table, full: bool) -> str:
        # Without the privilege, VACUUM only warns.
        skipped: list[str] = []
        self.connection.add_notice_handler(lambda notice: skipped.append(notice.message_primary or ""))
        method = "VACUUM (FULL, ANALYZE)" if full else "VACUUM (ANALYZE)"
        self.execute(Sql(f"{method} ", table))
        if refusal := next((text for text in skipped if "skipping" in text), None):
            raise errors.PrivilegeError(f"PostgreSQL: {refusal}. The role needs to own the table, or MAINTAIN.")
        return method
