"""Picks the engine for a URL."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from airflow_incload.core.errors import require
from airflow_incload.core.ports import Endpoint
from airflow_incload.core.run import Run
from airflow_incload.engines.database import Database

_ENGINES = {
    "postgresql": "postgres.database.Postgres",
    "mysql": "mysql.database.MySQL",
    "sqlite": "sqlite.database.SQLite",
    "duckdb": "duckdb.database.DuckDB",
}
_DRIVERS = {"postgresql": ("psycopg", "postgres"), "mysql": ("pymysql", "mysql")}
_PORTABLE = "portable.Portable"


@contextmanager
def connect(endpoint: Endpoint, run: Run, *, writable: bool, portable: bool = False) -> Iterator[Database]:
    """An open database. Leaving the block rolls back whatever was not committed."""
    backend = endpoint.url.get_backend_name().replace("mariadb", "mysql")
    if backend in _DRIVERS and not portable:
        require(*_DRIVERS[backend])
    module, _, name = (_PORTABLE if portable else _ENGINES.get(backend, _PORTABLE)).rpartition(".")
    engine: type[Database] = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    db = engine(endpoint, run, writable)
    try:
        with run.interruptible(db.cancel):
            yield db
    finally:
        if db.reading.locked():
            with suppress(Exception):
                db.cancel()
        with db.reading:
            db.close()
