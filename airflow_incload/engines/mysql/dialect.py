"""MySQL's dialect: its types, and how it compares and orders values."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

import sqlalchemy as sa

from airflow_incload.core.fit import Misfits, Refusals
from airflow_incload.core.lazy import pa
from airflow_incload.core.schema import NUMBERS, Column, ColumnType, Kind
from airflow_incload.engines.dialect import Dialect
from airflow_incload.engines.mysql import inserts, types
from airflow_incload.engines.mysql.connection import MySQLConnection
from airflow_incload.engines.statements import Expr, Sql, Table, case, separated

STRINGS = (Kind.TEXT, Kind.JSON, Kind.OTHER)


class MySQLDialect(Dialect):
    sql: MySQLConnection

    def __init__(self, sql: MySQLConnection) -> None:
        super().__init__(sql)
        if sql.writable:  # asked now, since the connection is busy while rows are checked
            self.largest_row = sql.scalar("SELECT @@max_allowed_packet") - inserts.STATEMENT_START_BYTES

    def store_type(self, type_: ColumnType, index_width: int = 0) -> ColumnType:
        native = types.store(type_, index_width, self.sql.driver.get_server_info())
        is_text = re.match(r"\w*(char|text|enum|set)\b", native)
        return types.parse(native, self.sql.collation if is_text else "")

    def within_row_limit(self, columns: Sequence[Column], indexed: Collection[str | None]) -> Sequence[Column]:
        return types.within_row_limit(columns, indexed)

    def misfits(self, array: pa.Array, type_: ColumnType) -> Misfits:
        return types.misfits(array, type_)

    def refusals(self, rows: pa.RecordBatch, columns: Sequence[Column]) -> Refusals:
        if self.largest_row is None:
            return
        for array, column in zip(rows.columns, columns, strict=True):
            for mask, reason in types.unwritable(array, column.type):
                yield column.name, mask, reason
        for name, mask in inserts.too_large(rows, self.largest_row):
            yield name, mask, "makes its row too large for the server's max_allowed_packet"

    def quote(self, *names: str) -> str:
        return ", ".join(f"`{name.replace('`', '``')}`" for name in names)

    def declare(self, column: Column) -> str:
        collation = f" COLLATE {column.type.collation}" if column.type.collation else ""
        rules = "NULL" if column.nullable else "NOT NULL"
        if column.type.kind is Kind.TIMESTAMPTZ and not column.nullable:
            # Without a default, MySQL adds ON UPDATE to the column if explicit_defaults_for_timestamp is off.
            rules += f" DEFAULT CURRENT_TIMESTAMP({column.type.scale or 0})"
        return f"{self.quote(column.name)} {column.type.native}{collation} {rules}"

    def readable(self, value: Expr, type_: ColumnType) -> Expr:
        if type_.kind is Kind.FLOAT:  # a float is printed with six digits
            return Sql("(", value, " + 0e0)")
        if type_.native.startswith("vector"):  # the driver would decode a vector as text
            return Sql("CAST(", value, " AS BINARY)")
        if type_.unsigned or type_.native.startswith("year"):
            return Sql("CAST(", value, " AS UNSIGNED)")
        return value

    def exact(self, value: Expr, type_: ColumnType) -> Expr:
        return Sql("CAST(", value, " AS BINARY)") if type_.kind in STRINGS else value

    def delete(self, table: Table, *conditions: Expr) -> sa.Delete:
        """Use the multi-table form of DELETE. In the plain form, MariaDB runs a subquery once for every row."""
        name = self.qualified(table)
        return super().delete(table, *conditions).prefix_with(name.replace(":", r"\:"))

    def grouped(self, value: Expr, type_: ColumnType) -> Expr:
        long = type_.kind in (*STRINGS, Kind.BINARY) and (type_.size is None or type_.size > 255)
        return Sql("SHA2(", value, ", 256)") if long else self.exact(value, type_)  # sorts see only a prefix

    def ordered(self, value: Expr, type_: ColumnType, kind: Kind) -> Expr:
        if kind in NUMBERS and type_.kind is Kind.TEXT:
            return Sql("CAST(", value, " AS DECIMAL(65,30))")
        return super().ordered(value, type_, kind)

    def as_text(self, value: Expr, type_: ColumnType) -> Expr:
        if type_.kind is Kind.BINARY:  # MariaDB gives NULL for hex that would outgrow a packet
            return sa.func.coalesce(sa.func.hex(value), Sql("SHA2(", value, ", 256)"))
        return Sql("CAST(", self.readable(value, type_), " AS CHAR CHARACTER SET utf8mb4)")

    def without_trailing_zeros(self, text: Expr) -> Expr:
        trimmed = Sql("TRIM(TRAILING '.' FROM TRIM(TRAILING '0' FROM ", text, "))")
        return case(Sql(text, " LIKE '%.%'"), trimmed, text)

    def joined(self, texts: Sequence[Expr]) -> Expr:
        return Sql("CONCAT(", separated(", '|', ", texts), ")")

    def length(self, text: Expr) -> Expr:
        return Sql("CHAR_LENGTH(", text, ")")

    def hash(self, text: Expr) -> Expr:
        return Sql("CAST(CONV(SUBSTR(SHA2(", text, ", 256), 1, 10), 16, 10) AS UNSIGNED)")
