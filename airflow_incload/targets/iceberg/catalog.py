"""One table's entry in an Iceberg catalog."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from pyiceberg.catalog import Catalog, MetastoreCatalog
from pyiceberg.exceptions import (
    NamespaceAlreadyExistsError,
    NoSuchNamespaceError,
    NoSuchTableError,
    TableAlreadyExistsError,
)
from pyiceberg.io import FileIO, load_file_io
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import StagedTable, Table, TableProperties, update
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.update import TableRequirement, TableUpdate
from pyiceberg.utils.properties import property_as_bool
from sqlalchemy.exc import IntegrityError

from airflow_incload.core.errors import ConfigError, ConflictError
from airflow_incload.core.partition_fields import PartitionField
from airflow_incload.core.schema import TableName

T = TypeVar("T")
_DELETES_OLD_METADATA = TableProperties.METADATA_DELETE_AFTER_COMMIT_ENABLED
_NEW_TABLE = {"format-version": "2", _DELETES_OLD_METADATA: "true"}


@dataclass
class CatalogEntry:
    catalog: Catalog
    name: TableName
    partition_by: Sequence[PartitionField]
    """Used only when the table is created."""

    def __post_init__(self) -> None:
        schema = self.name.schema or ""
        self._is_metastore = isinstance(self.catalog, MetastoreCatalog)
        """Whether the client writes the metadata files, and the catalog only points at one. False for REST."""
        self._namespace = (schema,) if self._is_metastore else tuple(schema.split("."))
        self._identifier = (*self._namespace, self.name.name)
        self.io: FileIO = load_file_io(self.catalog.properties)
        """The FileIO of the table as last loaded, with any credentials that the catalog issued for it."""

    def load(self) -> Table | None:
        try:
            table = self.catalog.load_table(self._identifier)
        except (NoSuchTableError, NoSuchNamespaceError):
            return None
        return self._adopted(table)

    def renewing(self, work: Callable[[FileIO], T]) -> T:
        """Run ``work`` on the table's files. If it fails and the catalog now issues new credentials, retry it once."""
        io = self.io
        try:
            return work(io)
        except FileNotFoundError:
            raise
        except OSError:
            self.load()
            if self.io.properties == io.properties:
                raise
        return work(self.io)

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.renewing(lambda io: io.delete(path))

    def names_beside(self) -> list[str]:
        try:
            return [identifier[-1] for identifier in self.catalog.list_tables(self._namespace)]
        except NoSuchNamespaceError:
            return []

    def create(self, schema: Schema, spec: PartitionSpec) -> Table:
        """Begin a new table. A ``StagedTable`` appears in the catalog only with its first commit.

        A REST catalog gets an empty table at once: many cannot stage one, and none renews a staged one's credentials.
        """
        if not self.catalog.namespace_exists(self._namespace):
            with suppress(NamespaceAlreadyExistsError, IntegrityError):  # another task has just made it
                self.catalog.create_namespace(self._namespace)
        if self._is_metastore and (staged := self._staged(schema, spec)):
            return self._adopted(staged)
        try:
            table = self.catalog.create_table(self._identifier, schema, None, spec, properties=dict(_NEW_TABLE))
        except TableAlreadyExistsError:
            table = None
        except ValueError as error:
            if not _lacks_location(error):
                raise
            raise ConfigError(f"{self.name} has no location for its files. Give the catalog a warehouse.") from None
        # Some catalogs answer with the table that they already have.
        if table is None or table.snapshots() or _columns(table.schema()) != _columns(schema):
            raise ConflictError(f"{self.name}: another writer created it first; nothing was changed.")
        return self._adopted(table)

    def _staged(self, schema: Schema, spec: PartitionSpec) -> StagedTable | None:
        """None if the location is not known yet, as when Glue leaves it to S3 Tables."""
        try:
            begun = self.catalog.create_table_transaction(
                self._identifier, schema, None, spec, properties=dict(_NEW_TABLE)
            )
        except ValueError as error:
            if not _lacks_location(error):
                raise
            return None
        metadata = begun.table_metadata
        io = load_file_io(self.catalog.properties, metadata.location)
        return StagedTable(self._identifier, metadata, "", io, self.catalog)

    def commit(
        self, table: Table, requirements: Sequence[TableRequirement], updates: Sequence[TableUpdate]
    ) -> TableMetadata:
        """Commit once. A pyiceberg transaction would retry on top of changes that the load has not seen."""
        if isinstance(table, StagedTable):
            requirements = [update.AssertCreate()]
            updates = [*_creation(table.metadata), *updates]
        else:
            requirements = [*requirements, update.AssertTableUUID(uuid=table.metadata.table_uuid)]
        metadata = self.catalog.commit_table(table, tuple(requirements), tuple(updates)).metadata
        if self._is_metastore and property_as_bool(metadata.properties, _DELETES_OLD_METADATA, False):
            for path in _earlier_files(table.metadata) - _earlier_files(metadata):
                with suppress(OSError):
                    self.io.delete(path)
        return metadata

    def _adopted(self, table: Table) -> Table:
        location = table.location()
        if "?" in location or "#" in location:  # pyiceberg would cut each file's path there, so all would collide
            raise ConfigError(f"The location of {self.name} has a '?' or a '#', which pyiceberg cannot write to.")
        self.io = table.io
        return table


def _lacks_location(error: ValueError) -> bool:
    return "No default path" in str(error)


def _columns(schema: Schema) -> list[str]:
    return [field.name.lower() for field in schema.fields]


def _earlier_files(metadata: TableMetadata) -> set[str]:
    return {entry.metadata_file for entry in metadata.metadata_log}


def _creation(metadata: TableMetadata) -> list[TableUpdate]:
    return [
        update.AssignUUIDUpdate(uuid=metadata.table_uuid),
        update.UpgradeFormatVersionUpdate(format_version=metadata.format_version),
        update.AddSchemaUpdate(schema=metadata.schema()),
        update.SetCurrentSchemaUpdate(schema_id=-1),
        update.AddPartitionSpecUpdate(spec=metadata.spec()),
        update.SetDefaultSpecUpdate(spec_id=-1),
        update.AddSortOrderUpdate(sort_order=metadata.sort_order()),
        update.SetDefaultSortOrderUpdate(sort_order_id=-1),
        update.SetLocationUpdate(location=metadata.location),
        update.SetPropertiesUpdate(updates=metadata.properties),
    ]
