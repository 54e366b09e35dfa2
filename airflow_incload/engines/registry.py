"""Picks the engine for a URL."""

from __future__ import annotations

import importlib
from contextlib import AbstractContextManager

from airflow_incload.core.errors import require
from airflow_incload.core.ports import Endpoint
from airflow_incload.core.run import Run
from airflow_incload.engines.database import Database

_ENGINES = {
    "postgresql": "postgres.engine.Postgres",
    "mysql": "mysql.engine.MySQL",
    "sqlite": "sqlite.engine.SQLite",
    "duckdb": "duckdb.engine.DuckDB",
}
_DRIVERS = {"postgresql": ("psycopg", "postgres"), "mysql": ("pymysql", "mysql")}
_PORTABLE = "portable.engine.Portable"


def connect(
    endpoint: Endpoint, run: Run, *, writable: bool, portable: bool = False
) -> AbstractContextManager[Database]:
    backend = endpoint.url.get_backend_name().replace("mariadb", "mysql")
    if backend in _DRIVERS and not portable:
        require(*_DRIVERS[backend])
    module, _, name = (_PORTABLE if portable else _ENGINES.get(backend, _PORTABLE)).rpartition(".")
    engine: type[Database] = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return engine.open(endpoint, run, writable=writable)
