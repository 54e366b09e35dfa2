"""An Iceberg table, through its catalog."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from pyiceberg import exceptions
from pyiceberg.catalog import Catalog, load_catalog
from sqlalchemy.exc import SQLAlchemyError

from airflow_incload.core import errors
from airflow_incload.core.batch import CHUNK_BYTES
from airflow_incload.core.schema import TableName
from airflow_incload.engines.urls import database_file, parse_url
from airflow_incload.targets.iceberg import maintenance, types
from airflow_incload.targets.iceberg.catalog import CatalogEntry
from airflow_incload.targets.iceberg.partitioning import PartitionField
from airflow_incload.targets.iceberg.version import IcebergVersion
from airflow_incload.targets.lake.secrets import secret_values
from airflow_incload.targets.lake.table import LakeTable

_REFUSALS = (exceptions.OAuthError, exceptions.UnauthorizedError, exceptions.ForbiddenError)
_MISTAKES = (ValueError, exceptions.BadRequestError, exceptions.NoSuchPropertyException, exceptions.NotInstalledError)
_RACES = re.compile("database is locked|already exists|pg_type_typname_nsp_index")
"""Errors from two tasks that create a SQL catalog's own tables, or commit to a SQLite catalog, at the same time."""


class IcebergLake(LakeTable):
    format = "Iceberg"
    natives = tuple(types.IN_ICEBERG)
    library_errors = (
        *(each for each in vars(exceptions).values() if isinstance(each, type) and issubclass(each, Exception)),
        OSError,
        ValueError,
        SQLAlchemyError,
    )

    def __init__(self, name: TableName, properties: Mapping[str, Any], partition_by: Sequence[PartitionField]) -> None:
        super().__init__(name.name, str(name), secret_values(properties))
        self._full_name, self._properties, self._partition_by = name, properties, partition_by

    @contextmanager
    def connected(self, writable: bool) -> Iterator[None]:
        with self.errors():
            catalog = self._catalog(writable)
        with closing(catalog):
            with self.errors():
                self.entry = CatalogEntry(catalog, self._full_name, self._partition_by)
            yield

    def _catalog(self, writable: bool) -> Catalog:
        properties = {"name": "default", **self._properties}
        if (uri := properties.get("uri", "")).startswith("sqlite"):
            database_file(parse_url(uri), must_exist=not writable)
        return load_catalog(properties.pop("name"), **properties)

    def names_beside(self) -> Sequence[str]:
        return self.entry.names_beside()

    def latest(self) -> IcebergVersion:
        return IcebergVersion(self.entry)

    def open(self, path: str) -> Any:
        return self.entry.io.new_input(path).open()

    def local_path(self, path: str) -> Path | None:
        return Path(found[1]) if (found := re.fullmatch("(?:file:(?://)?)?(/.*)", path)) else None

    def upload(self, file: Path, path: str) -> None:
        with file.open("rb") as source, self.entry.io.new_output(path).create(overwrite=True) as copy:
            shutil.copyfileobj(source, copy, CHUNK_BYTES)

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self.entry.io.delete(path)

    def vacuum(self) -> int:
        return maintenance.expire(table) if (table := self.entry.load()) else 0

    def _text(self, error: Exception) -> str:
        return str(getattr(error, "orig", None) or error)  # SQLAlchemy's own text has the statement's values

    def _kind(self, error: Exception) -> type[errors.IncloadError]:
        if isinstance(error, SQLAlchemyError) and _RACES.search(str(error)):
            return errors.LockTimeoutError
        if isinstance(error, _REFUSALS):
            return errors.PrivilegeError
        return errors.ConfigError if isinstance(error, _MISTAKES) else errors.TransientError
