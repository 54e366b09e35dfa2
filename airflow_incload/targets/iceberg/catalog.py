"""One table's entry in an Iceberg catalog."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from pyiceberg.catalog import Catalog, MetastoreCatalog
from pyiceberg.exceptions import NamespaceAlreadyExistsError, NoSuchNamespaceError, NoSuchTableError
from pyiceberg.io import FileIO, load_file_io
from pyiceberg.schema import Schema
from pyiceberg.table import Table, Transaction
from sqlalchemy.exc import IntegrityError

from airflow_incload.core.errors import ConfigError
from airflow_incload.core.schema import TableName
from airflow_incload.targets.iceberg.partitioning import PartitionField

_NEW_TABLE = {"format-version": "2", "write.metadata.delete-after-commit.enabled": "true"}


@dataclass
class CatalogEntry:
    catalog: Catalog
    name: TableName
    partition_by: Sequence[PartitionField]
    """Used only when the table is created."""

    def __post_init__(self) -> None:
        schema = self.name.schema or ""
        self._namespace = (schema,) if isinstance(self.catalog, MetastoreCatalog) else tuple(schema.split("."))
        self.io: FileIO = load_file_io(self.catalog.properties)
        """The FileIO of the table as last loaded, with any credentials that the catalog issued for it."""

    def load(self) -> Table | None:
        try:
            table = self.catalog.load_table((*self._namespace, self.name.name))
        except (NoSuchTableError, NoSuchNamespaceError):
            return None
        self._adopt(table)
        return table

    def names_beside(self) -> list[str]:
        try:
            return [identifier[-1] for identifier in self.catalog.list_tables(self._namespace)]
        except NoSuchNamespaceError:
            return []

    def stage(self, schema: Schema) -> Transaction:
        """Begin to create the table. It appears in the catalog only when the transaction commits."""
        if not self.catalog.namespace_exists(self._namespace):
            with suppress(NamespaceAlreadyExistsError, IntegrityError):  # another task has just made it
                self.catalog.create_namespace(self._namespace)
        identifier = (*self._namespace, self.name.name)
        try:
            transaction = self.catalog.create_table_transaction(identifier, schema, properties=dict(_NEW_TABLE))
        except ValueError as error:
            if "No default path" not in str(error):
                raise
            raise ConfigError(f"{self.name} has no location for its files. Give the catalog a warehouse.") from None
        self._adopt(transaction._table)
        return transaction

    def _adopt(self, table: Table) -> None:
        if {*"?#"} & {*table.location()}:  # pyiceberg would cut each file's path there, so all would collide
            raise ConfigError(f"The location of {self.name} has a '?' or a '#', which pyiceberg cannot write to.")
        self.io = table.io
