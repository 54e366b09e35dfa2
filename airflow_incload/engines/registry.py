"""Picks the engine for a URL."""

from __future__ import annotations

from contextlib import AbstractContextManager

from airflow_incload.core.errors import require
from airflow_incload.core.registry import TYPES, lookup
from airflow_incload.core.run import Run
from airflow_incload.core.services import Endpoint
from airflow_incload.engines.database import Database

_DRIVERS = {"postgresql": ("psycopg", "postgres"), "mysql": ("pymysql", "mysql")}


def connect(
    endpoint: Endpoint, run: Run, *, writable: bool, portable: bool = False
) -> AbstractContextManager[Database]:
    backend = endpoint.url.get_backend_name().replace("mariadb", "mysql")
    if backend in _DRIVERS and not portable:
        require(*_DRIVERS[backend])
    engine: type[Database] = lookup("engine", backend if backend in TYPES["engine"] and not portable else "portable")
    return engine.open(endpoint, run, writable=writable)
