"""Any database that SQLAlchemy knows, through nothing but SQLAlchemy."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy import exc

from airflow_incload.core import errors
from airflow_incload.core.batch import Chunks
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import MOMENTS, Column, ColumnType, Kind, Schema, TableName
from airflow_incload.core.values import from_python, natural, type_of
from airflow_incload.engines import statements
from airflow_incload.engines.database import SCRATCH_PREFIX, Database, Statement
from airflow_incload.engines.statements import Expr, Query, Sql, Table, bind

# Subclasses come before their bases.
_KINDS: dict[type[Any], ColumnType] = {
    sa.Boolean: ColumnType(Kind.BOOLEAN),
    sa.SmallInteger: ColumnType(Kind.INTEGER, 16),
    sa.BigInteger: ColumnType(Kind.INTEGER, 64),
    sa.Integer: ColumnType(Kind.INTEGER, 64),  # its width is the engine's to check
    sa.Float: ColumnType(Kind.FLOAT, 64),
    sa.Numeric: ColumnType(Kind.DECIMAL),
    sa.String: ColumnType(Kind.TEXT),
    sa.LargeBinary: ColumnType(Kind.BINARY),
    sa.VARBINARY: ColumnType(Kind.BINARY),
    sa.Date: ColumnType(Kind.DATE),
    sa.Time: ColumnType(Kind.TIME, scale=6),
    sa.DateTime: ColumnType(Kind.TIMESTAMP, scale=6),
    sa.Uuid: ColumnType(Kind.UUID),
    sa.JSON: ColumnType(Kind.JSON),
}
_AS_TEXT = (Kind.JSON, Kind.OTHER)
_INDEX_CHARACTERS = 400


class Portable(Database):
    name = "SQLAlchemy"
    driver_error = exc.SQLAlchemyError
    loads_directly = False
    commits_on_ddl = True
    has_checksums = False
    has_locks = False

    def _connect(self) -> sa.Connection:
        creator: dict[str, Any] = {"creator": self.endpoint.connect} if self.endpoint.connect else {}
        try:
            engine = sa.create_engine(self.endpoint.url, poolclass=sa.NullPool, hide_parameters=True, **creator)
        except ImportError as error:
            raise errors.ConfigError(f"The URL's driver is not installed: {error}") from None
        self.dialect = engine.dialect
        self._scratch: list[Table] = []
        self._schema: str | None = None
        connection = engine.connect()
        with suppress(exc.DBAPIError):  # standard SQL, which not every database knows
            connection.exec_driver_sql("SET TIME ZONE 'UTC'")
            connection.commit()
        connection.rollback()
        return connection

    def close(self) -> None:
        with suppress(exc.SQLAlchemyError):
            self.connection.rollback()
            for table in self._scratch:
                sa.Table(table.name, sa.MetaData(), schema=table.schema).drop(self.connection, checkfirst=True)
            self.connection.commit()
        self.connection.close()

    def cancel(self) -> None:
        driver = self.connection.connection.driver_connection
        for name in ("cancel", "interrupt"):
            getattr(driver, name, lambda: None)()

    def _explain(self, error: Any, sql: str) -> errors.IncloadError:
        message = str(getattr(error, "orig", error)).strip()[:500]
        if isinstance(error, exc.OperationalError | exc.InterfaceError):
            return errors.TransientError(message)
        bad_data = isinstance(error, exc.DataError | exc.IntegrityError)
        return errors.DataError(message) if bad_data else errors.PermanentError(message)

    def _cursor(self, statement: Statement) -> Any:
        with self.errors(""):
            return self.connection.execute(Sql(statement) if isinstance(statement, str) else statement)

    def _stream(self, query: Query) -> Any:
        return self._cursor(query.execution_options(stream_results=True))

    def is_same(self, other: Database) -> bool:
        return False  # nothing is known of what its snapshots and locks would do

    def _begin(self, sql: str) -> None:
        self._end("ROLLBACK")

    def begin_write(self, table: TableName) -> None:
        """There is no portable lock, so the ledger's rows stand in for one."""
        self._schema = table.schema
        self.rollback()

    def _end(self, sql: str) -> None:
        with self.errors(sql):
            self.connection.commit() if sql == "COMMIT" else self.connection.rollback()

    def describe(self, name: TableName) -> Schema | None:
        with self.errors(""), warnings.catch_warnings(action="ignore", category=exc.SAWarning):
            inspector = sa.inspect(self.connection)
            if not inspector.has_table(name.name, name.schema):
                return None
            columns = tuple(
                Column(each["name"], self._parse(each["type"]), each["nullable"], "computed" in each)
                for each in inspector.get_columns(name.name, name.schema)
            )
            return Schema(columns, tuple(inspector.get_pk_constraint(name.name, name.schema)["constrained_columns"]))

    def describe_query(self, query: Sql) -> list[Column]:
        """DB-API has no portable names for types, so the first rows tell them."""
        result = self._cursor(sa.select(sa.text("*")).select_from(statements.subquery(query, "q", [])).limit(1000))
        names, rows = list(result.keys()), result.fetchall()
        columns = []
        for number, name in enumerate(names):
            try:
                type_ = type_of(pa.array([row[number] for row in rows]).type)
            except (pa.ArrowException, OverflowError):
                type_ = ColumnType(Kind.OTHER)
            unbounded = ColumnType(Kind.DECIMAL) if type_.kind is Kind.DECIMAL else type_
            columns.append(Column(name, replace(unbounded, inferred=True)))
        return columns

    def _parse(self, declared: Any) -> ColumnType:
        type_ = next((ours for base, ours in _KINDS.items() if isinstance(declared, base)), ColumnType(Kind.OTHER))
        if type_.kind is Kind.DECIMAL and declared.precision:
            type_ = replace(type_, size=declared.precision, scale=declared.scale or 0)
        elif type_.kind is Kind.TEXT:
            type_ = replace(type_, size=declared.length)
        elif type_.kind is Kind.TIMESTAMP and declared.timezone:
            type_ = replace(type_, kind=Kind.TIMESTAMPTZ)
        if type_.kind in (Kind.TIME, Kind.TIMESTAMP, Kind.TIMESTAMPTZ):
            digits = getattr(declared, "precision", None)
            digits = (getattr(declared, "fsp", 6) or 0) if digits is None else digits
            type_ = replace(type_, scale=min(digits, 6))
        known = not isinstance(declared, sa.types.NullType)
        return replace(type_, native=declared.compile(self.dialect) if known else "TEXT")

    def _declared(self, type_: ColumnType, index_width: int = 0) -> sa.types.TypeEngine[Any]:
        match type_.kind:
            case Kind.INTEGER:
                return sa.BigInteger() if _KINDS[sa.BigInteger].holds(type_) else sa.Numeric(20, 0)
            case Kind.FLOAT:
                return sa.Double()
            case Kind.DECIMAL if type_.size and type_.size <= (38 if self.dialect.supports_native_decimal else 15):
                return sa.Numeric(type_.size, type_.scale)
            case Kind.TIMESTAMP | Kind.TIMESTAMPTZ if (type_.scale or 0) <= 6:
                return sa.DateTime(timezone=type_.kind is Kind.TIMESTAMPTZ)
            case Kind.BOOLEAN | Kind.BINARY | Kind.DATE | Kind.TIME:
                return next(base() for base, ours in _KINDS.items() if ours.kind is type_.kind)  # type: ignore[no-any-return]
            case Kind.TEXT if type_.size and type_.size <= _INDEX_CHARACTERS:
                return sa.Unicode(type_.size)
        return sa.Unicode(_INDEX_CHARACTERS // index_width) if index_width else sa.UnicodeText()

    def store_type(self, type_: ColumnType, index_width: int = 0) -> ColumnType:
        stored = self._parse(self._declared(type_, index_width))
        if stored.kind is Kind.TEXT and index_width and not self._text_is_exact:
            raise errors.RefusedError(
                "This database compares text without regard to case or trailing spaces, so different text "
                "keys could be merged. Use a key of another type; nothing was loaded."
            )
        return stored

    @cached_property
    def _text_is_exact(self) -> bool:
        return not self.scalar(sa.select(statements.flag(Sql("'a' = 'A' OR 'a' = 'a '"))))

    def quote(self, *names: str) -> str:
        quoted = ", ".join(map(self.dialect.identifier_preparer.quote_identifier, names))
        return quoted.replace("%%", "%") if self.dialect.paramstyle in ("format", "pyformat") else quoted

    def scratch(self, columns: Sequence[Column]) -> Table:
        """An ordinary table, since temporary ones are declared differently everywhere."""
        name = TableName(SCRATCH_PREFIX + new_id()[:12], self._schema)
        self._scratch.append(table := statements.table(name, [each.name for each in columns]))
        self.create_table(table, [Column(each.name, each.type) for each in columns])
        return table

    def widen_column(self, table: Table, column: Column) -> None:
        raise errors.SchemaError(
            f"{table.name}.{column.name} must be widened to {column.type}, and there is no portable statement "
            "for that. Alter the column; nothing was loaded."
        )

    def _readable(self, value: Expr, type_: ColumnType) -> Expr:
        return sa.cast(value, sa.UnicodeText) if type_.kind in _AS_TEXT else value

    def _array(self, values: Sequence[Any], type_: ColumnType) -> pa.Array:
        return from_python(
            [None if v is None else str(v) for v in values] if type_.kind is Kind.UUID else values, type_
        )

    def write(self, table: Table, columns: Sequence[Column], chunks: Chunks) -> int:
        loose = (Kind.UUID, Kind.TEXT, *_AS_TEXT)
        values: dict[Any, Expr] = {
            table.c[each.name]: sa.bindparam(
                f"v{number}", type_=sa.types.NullType() if each.type.kind in loose else self._declared(each.type)
            )
            for number, each in enumerate(columns)
        }
        written = 0
        for chunk in chunks:
            arrays = [natural(array, each.type) for array, each in zip(chunk.columns, columns, strict=True)]
            rows = pa.RecordBatch.from_arrays(arrays, [f"v{number}" for number in range(len(columns))]).to_pylist()
            if rows:
                with self.errors(""):
                    self.connection.execute(sa.insert(table).values(values), rows)
            written += len(rows)
        return written

    def insert_from(self, table: Table, names: Sequence[str], query: Any) -> int:
        insert = sa.insert(table).from_select([table.c[name] for name in names], query)
        return self.execute(insert.execution_options(preserve_rowcount=True))

    def exact(self, value: Expr, type_: ColumnType) -> Expr:
        return self._readable(value, type_)

    def differs(self, left: Expr, right: Expr, type_: ColumnType) -> Expr:
        if type_.kind in (Kind.TEXT, *_AS_TEXT) and not self._text_is_exact:
            return sa.true()  # a needless rewrite is better than a missed one
        left, right = self.exact(left, type_), self.exact(right, type_)
        return sa.or_(left != right, statements.flag(left.is_(None)) != statements.flag(right.is_(None)))

    def null_cursor(self, value: Expr, column: Column, kind: Kind) -> Expr:
        return value.is_(None)

    def at_least(self, value: Expr, kind: Kind, bound: Any) -> Expr:
        # Where times are kept as text, 10:00:00 sorts below the bound 10:00:00.000000.
        just_before = kind in MOMENTS and isinstance(bound, datetime) and bound.year > 1
        return value > bind(bound - datetime.resolution) if just_before else value >= bind(bound)

    def below(self, value: Expr, kind: Kind, bound: Any) -> Expr:
        return sa.not_(self.at_least(value, kind, bound))

    def delete_some(self, table: Table, column: Expr, condition: Expr, limit: int) -> int:
        """Rows that tie with the last one go too."""
        last = self.scalar(sa.select(column).where(condition).order_by(column).offset(limit - 1).limit(1))
        return self.execute(sa.delete(table).where(condition, sa.true() if last is None else column <= last))
