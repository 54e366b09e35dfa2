"""An Apache Iceberg target, as a DAG author declares it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_incload.core import partition_fields
from airflow_incload.core.destination import Target
from airflow_incload.core.errors import ConfigError, require
from airflow_incload.core.instances import Instance, without_login
from airflow_incload.core.registry import MASK
from airflow_incload.core.run import Run
from airflow_incload.core.schema import TableName
from airflow_incload.core.scratch import tables_like
from airflow_incload.core.services import Services
from airflow_incload.core.stream import Dataset, Identity
from airflow_incload.engines.stand_ins import url_to_write
from airflow_incload.engines.urls import parse_url
from airflow_incload.targets.iceberg import properties
from airflow_incload.targets.lake.secrets import secret_values
from airflow_incload.targets.lake.target import LakeTarget

if TYPE_CHECKING:
    from airflow_incload.targets.iceberg.table import IcebergLake
    from airflow_incload.targets.lake.table import LakeTable


class IcebergTarget(LakeTarget):
    """An Iceberg table. The first load creates it and its namespace, in format version 2. It needs the ``iceberg``
    extra.

    :param table: A name such as ``orders`` or ``raw.orders``.
    :param schema: Its namespace, by default ``default``. When it is set, a dot in ``table`` is part of the name.
    :param conn_id: An Airflow connection of type ``iceberg``, or of type ``aws`` for Glue.
    :param catalog: The catalog's properties, as pyiceberg takes them, and its ``name``. They override the connection's.
    :param partition_by: A new table's partition spec, as a list of columns and of ``year(c)``, ``month(c)``,
        ``day(c)``, ``hour(c)``, ``bucket(16, c)`` or ``truncate(4, c)``.
    :param keys: The columns that identify a row. By default those of earlier upserts, or else the source's primary key.
    :param loaded_at: Add ``_incload_loaded_at``, the time at which a load last wrote each row.
    :param show_rows: Let the DAG's readers see row values in Airflow's UI, where a lake table is read-only.
    :param exclusive: Refuse a second source for this table.
    """

    template_fields = ("table", "schema", "conn_id", "catalog", "keys")

    def __init__(
        self,
        *,
        table: str,
        schema: str | None = None,
        conn_id: str | None = None,
        catalog: Mapping[str, Any] | None = None,
        keys: Sequence[str] | None = None,
        partition_by: Sequence[str] | None = None,
        loaded_at: bool = False,
        show_rows: bool = False,
        exclusive: bool = False,
    ) -> None:
        super().__init__(table, keys, conn_id, loaded_at, show_rows, exclusive)
        self.schema = schema
        self.catalog = dict(catalog or {})
        self.partition_by = [partition_by] if isinstance(partition_by, str) else list(partition_by or ())
        self._partition_fields = list(map(partition_fields.parse, self.partition_by))

    def _name(self) -> TableName:
        """The table's full name. It is checked here and not on construction, since ``table`` may be a template."""
        name = TableName.parse(self.table, self.schema)
        name = TableName(name.name, name.schema or "default")
        # Both are part of each file's URI, which pyiceberg does not escape.
        breaks_uri = any(character in str(name) for character in "/?#")
        if breaks_uri or name.name in ("", ".", "..") or name.name.lower().startswith("_incload"):
            raise ConfigError(f"An Iceberg table cannot be named {str(name)!r}. Give another table, or target_table.")
        return name

    def _named(self, name: str) -> str:
        return name if self.schema else f"{self._name().schema}.{name}"

    @property
    def schema_key(self) -> Hashable:
        return self._name().schema

    def _catalog_name(self) -> str:
        return self.conn_id or str(self.catalog.get("name", "default"))

    def identity(self) -> Identity:
        """The last part of the warehouse tells apart catalogs of one name, and shows no host or login."""
        place = f"iceberg/{self._catalog_name()}"
        if not self.conn_id:
            warehouse = Path(str(self.catalog.get("warehouse", "")).partition("?")[0])
            if warehouse.parts:
                place += "/" + warehouse.parts[-1].rpartition("@")[2]
        return Identity(str(self._name()), f"{place}/{self._name()}")

    def dataset(self, services: Services) -> Dataset:
        return Dataset(f"iceberg://{self._catalog_name()}", str(self._name()))

    def _properties(self, run: Run) -> dict[str, Any]:
        connection = run.services.connection(self.conn_id) if self.conn_id else None
        return properties.gather(connection, self.catalog)

    def instance(self, run: Run) -> Instance:
        given = self._properties(run)
        warehouse = str(given.get("warehouse", ""))
        name = (self._catalog_name(), self.schema)
        if warehouse.startswith("file://"):
            return Instance.in_folder(Path(warehouse.removeprefix("file://")), name)
        region = given.get("glue.region") or given.get("client.region")
        catalog = (without_login(str(given.get("uri", ""))), given.get("glue.id"), region)
        return Instance.of((without_login(warehouse), name), catalog)

    def secrets(self) -> list[str]:
        return secret_values(self.catalog)

    def _lake(self, run: Run, writable: bool) -> IcebergLake:
        require("pyiceberg", "iceberg")
        from airflow_incload.targets.iceberg.table import IcebergLake

        given = self._properties(run)
        if writable and run.stand_in_folder and given.get("uri", "").startswith("sqlite"):
            given["uri"] = str(url_to_write(run, parse_url(given["uri"])))
        return IcebergLake(self._name(), given, self._partition_fields)

    @contextmanager
    def _table(self, run: Run, writable: bool) -> Iterator[LakeTable]:
        table = self._lake(run, writable)
        with table.connected(writable):
            yield table

    @contextmanager
    def scratch(self, run: Run, name: str) -> Iterator[Callable[[str], Target]]:
        lake = self._lake(run, writable=True)
        from airflow_incload.targets.iceberg.scratch import scratch_namespace

        with scratch_namespace(lake, name):
            yield tables_like(self, schema=name)

    def shown(self) -> dict[str, Any]:
        shown = super().shown()
        if self.catalog:
            return shown | {"catalog": properties.shown(self.catalog, MASK)}
        return shown
