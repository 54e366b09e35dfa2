"""Picks the engine for a URL."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

from airflow_incload.core.errors import TransientError, require
from airflow_incload.core.registry import TYPES, lookup
from airflow_incload.core.run import Run
from airflow_incload.core.services import Endpoint
from airflow_incload.engines.database import Database

_DRIVERS = {"postgresql": ("psycopg", "postgres"), "mysql": ("pymysql", "mysql")}


def connect(
    endpoint: Endpoint, run: Run, *, writable: bool, portable: bool = False
) -> AbstractContextManager[Database]:
    if endpoint.portable:
        endpoint = replace(endpoint.portable(), tunnel=endpoint.tunnel)
    backend = endpoint.url.get_backend_name().replace("mariadb", "mysql")
    if portable or backend not in TYPES["engine"]:
        backend = "portable"
    if backend in _DRIVERS:
        require(*_DRIVERS[backend])
    engine: type[Database] = lookup("engine", backend)
    return engine.open(endpoint, run, writable=writable)


@contextmanager
def connect_through(
    ssh_conn_id: str, endpoint: Endpoint, run: Run, *, writable: bool, portable: bool
) -> Iterator[Database]:
    """Connect through an SSH tunnel.

    The tunnel lasts as long as the connection, and also carries any further connections that this one opens.
    """
    require("asyncssh", "ssh")
    from airflow_incload.engines.tunnel import opened

    with opened(run, ssh_conn_id) as tunnel, ExitStack() as stack:
        try:
            db = stack.enter_context(
                connect(replace(endpoint, tunnel=tunnel), run, writable=writable, portable=portable)
            )
        except TransientError:
            run.check()
            tunnel.check_route(endpoint.url)
            raise
        yield db
