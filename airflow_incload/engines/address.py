"""A database as a DAG author names it: by connection id or by URL."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_incload.core.destination import Target
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.ports import Connector
from airflow_incload.core.registry import MASK
from airflow_incload.core.run import Run
from airflow_incload.core.schema import TableName
from airflow_incload.core.services import Endpoint, Services
from airflow_incload.core.stream import Dataset, Identity
from airflow_incload.engines.sharing import shared_or_new
from airflow_incload.engines.stand_ins import url_to_write
from airflow_incload.engines.urls import FILE_BACKENDS, is_file, parse_url, secrets_in

if TYPE_CHECKING:
    from sqlalchemy import URL

    from airflow_incload.engines.database import Database

# Scheme, default port and default schema.
_LINEAGE = {
    "postgresql": ("postgres", 5432, "public"),
    "mysql": ("mysql", 3306, None),
    "mariadb": ("mysql", 3306, None),
    "clickhouse": ("clickhouse", 8123, None),
    "clickhousedb": ("clickhouse", 8123, None),
}


def dataset_of(url: URL, table: TableName) -> Dataset:
    backend = url.get_backend_name()
    if backend in FILE_BACKENDS:
        return Dataset(f"{backend}://{Path(url.database or '').resolve()}", str(table))
    scheme, port, schema = _LINEAGE.get(backend, (backend, None, None))
    if port and not schema:  # in MySQL and ClickHouse, a schema is a database
        path = [table.schema or url.database]
    else:
        path = [url.database, table.schema or schema]
    address = ":".join(str(part) for part in (url.host, url.port or port) if part)
    return Dataset(f"{scheme}://{address}", ".".join(filter(None, [*path, table.name])))


class SqlConnector(Connector):
    """What SQL sources and targets have in common."""

    table: str | None
    schema: str | None

    def __init__(self, conn_id: str | None, url: str | URL | None, portable: bool, ssh_conn_id: str | None) -> None:
        if (conn_id is None) == (url is None):
            raise ConfigError(f"{type(self).__name__} needs either conn_id or url.")
        self.conn_id = conn_id
        self.url = url if url is None or isinstance(url, str) else url.render_as_string(hide_password=False)
        self.portable = portable
        self.ssh_conn_id = ssh_conn_id

    def secrets(self) -> list[str]:
        return secrets_in(self.url or "")

    @property
    def address(self) -> Hashable:
        """Equal for sources and targets that can share a connection."""
        return self.conn_id, self.url, self.portable, self.ssh_conn_id

    def connect(self, run: Run, *, writable: bool) -> AbstractContextManager[Database]:
        from airflow_incload.engines.registry import connect, connect_through

        def open_new() -> AbstractContextManager[Database]:
            endpoint = self.endpoint_to_write(run) if writable else self.endpoint(run.services)
            if not self.ssh_conn_id:
                return connect(endpoint, run, writable=writable, portable=self.portable)
            if is_file(endpoint.url):
                raise ConfigError("ssh_conn_id is for a server, and this database is a file. Remove ssh_conn_id.")
            return connect_through(self.ssh_conn_id, endpoint, run, writable=writable, portable=self.portable)

        return shared_or_new(run, (self.connection_key, writable), open_new)

    def is_file(self, services: Services) -> bool:
        return is_file(self.endpoint(services).url)

    @property
    def connection_key(self) -> Hashable:
        return self.address, isinstance(self, Target)

    @property
    def table_name(self) -> TableName | None:
        """The table's name, or None if the source is a query."""
        return TableName.parse(self.table, self.schema) if self.table else None

    def inspecting(self, run: Run, others: Sequence[Connector]) -> AbstractContextManager[None]:
        return self._with_cached_catalog(run, others)

    @contextmanager
    def _with_cached_catalog(self, run: Run, others: Sequence[Connector]) -> Iterator[None]:
        names = [each.table_name for each in (self, *others) if isinstance(each, SqlConnector) and each.table_name]
        with self.connect(run, writable=isinstance(self, Target)) as db, db.catalog.cached(names):
            yield

    def endpoint(self, services: Services) -> Endpoint:
        return services.database(self.conn_id) if self.conn_id else Endpoint(parse_url(self.url or ""))

    def endpoint_to_write(self, run: Run) -> Endpoint:
        endpoint = self.endpoint(run.services)
        return replace(endpoint, url=url_to_write(run, endpoint.url))

    def endpoint_url(self, run: Run) -> URL:
        """The database's URL, which is looked up once for a run. Do not connect with it."""
        if self.address not in run.urls:
            run.urls[self.address] = self.endpoint(run.services).url
        url: URL = run.urls[self.address]
        return url

    def _dataset(self, services: Services, table: TableName) -> Dataset:
        return dataset_of(self.endpoint(services).url, table)

    def _identity(self, table: str) -> Identity:
        if self.conn_id:
            place = self.conn_id
            label = place
        else:
            url = parse_url(self.url or "")
            place = url.database or url.get_backend_name()
            label = place
            if is_file(url):
                label = Path(place).stem
                place = str(Path(place).resolve())
        return Identity(f"{label}.{table}", f"{place}/{table}", database=place)

    def shown(self) -> dict[str, Any]:
        if not self.url:
            return super().shown()
        address, _, query = self.url.partition("?")
        url = re.sub(r"(?s)://.*@", f"://{MASK}@", address)
        if query:
            url += f"?{MASK}"
        if "@" in query or secrets_in(url):
            url = MASK
        return {**super().shown(), "url": url}
