"""Delta's types, by the DuckDB types that hold the same values."""

from __future__ import annotations

from deltalake import Field
from deltalake.schema import PrimitiveType

from airflow_incload.core.schema import Column

NAIVE_TIMESTAMP = "TIMESTAMP"
IN_DELTA = {
    "BOOLEAN": "boolean",
    "TINYINT": "byte",
    "SMALLINT": "short",
    "INTEGER": "integer",
    "BIGINT": "long",
    "FLOAT": "float",
    "DOUBLE": "double",
    "VARCHAR": "string",
    "BLOB": "binary",
    "DATE": "date",
    NAIVE_TIMESTAMP: "timestamp_ntz",
    "TIMESTAMP WITH TIME ZONE": "timestamp",
}


def field(column: Column) -> Field:
    native = column.type.native
    return Field(column.name, PrimitiveType(IN_DELTA.get(native, native.lower())), nullable=column.nullable)
