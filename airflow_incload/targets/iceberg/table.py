"""An Iceberg table, through its catalog."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from pyiceberg import exceptions
from pyiceberg.catalog import Catalog, load_catalog
from sqlalchemy.exc import SQLAlchemyError

from airflow_incload.core import errors
from airflow_incload.core.partition_fields import PartitionField
from airflow_incload.core.registry import MASK
from airflow_incload.core.schema import TableName
from airflow_incload.engines.urls import database_file, parse_url
from airflow_incload.targets.iceberg import ledgers, maintenance, types
from airflow_incload.targets.iceberg.catalog import CatalogEntry
from airflow_incload.targets.iceberg.files import RemoteFile
from airflow_incload.targets.iceberg.version import IcebergVersion
from airflow_incload.targets.lake.secrets import secret_values
from airflow_incload.targets.lake.table import LakeTable

_REFUSALS = (exceptions.OAuthError, exceptions.UnauthorizedError, exceptions.ForbiddenError)
_MISTAKES = (ValueError, exceptions.BadRequestError, exceptions.NoSuchPropertyException, exceptions.NotInstalledError)
_RACES = re.compile("database is locked|already exists|pg_type_typname_nsp_index")
"""Errors from two tasks that create a SQL catalog's own tables, or commit to a SQLite catalog, at the same time."""
_LIBRARY_ERRORS = (
    *(each for each in vars(exceptions).values() if isinstance(each, type) and issubclass(each, Exception)),
    OSError,
    ValueError,
    SQLAlchemyError,
)
_BAD_AWS_LOGIN = re.compile("Unable to locate credentials|UnrecognizedClient|InvalidSignature|ExpiredToken")


class IcebergLake(LakeTable):
    format = "Iceberg"
    natives = tuple(types.IN_ICEBERG)

    def __init__(self, name: TableName, properties: Mapping[str, Any], partition_by: Sequence[PartitionField]) -> None:
        super().__init__(name.name, str(name), secret_values(properties))
        self._full_name = name
        self._properties = properties
        self._partition_by = partition_by
        self._entry: CatalogEntry | None = None

    @property
    def entry(self) -> CatalogEntry:
        assert self._entry
        return self._entry

    @property
    def library_errors(self) -> tuple[type[Exception], ...]:
        aws = sys.modules.get("botocore.exceptions")  # only Glue and signed requests import it
        return (*_LIBRARY_ERRORS, aws.BotoCoreError, aws.ClientError) if aws else _LIBRARY_ERRORS

    @contextmanager
    def connected(self, writable: bool) -> Iterator[None]:
        with self.errors():
            catalog = self._catalog(writable)
        with closing(catalog):
            with self.errors():
                self._entry = CatalogEntry(catalog, self._full_name, self._partition_by)
            yield

    def _catalog(self, writable: bool) -> Catalog:
        properties = {"name": "default", **self._properties}
        uri = properties.get("uri", "")
        if uri.startswith("sqlite"):
            database_file(parse_url(uri), must_exist=not writable)
        return load_catalog(properties.pop("name"), **properties)

    def names_beside(self) -> Sequence[str]:
        return self.entry.names_beside()

    def latest(self) -> IcebergVersion:
        return IcebergVersion(self.entry)

    def read_rows(self) -> pa.Table | None:
        table = self.entry.load()
        return table.scan().to_arrow() if table else None

    def open(self, path: str) -> Any:
        return RemoteFile(self.entry, path)

    def local_path(self, path: str) -> Path | None:
        found = re.fullmatch("(?:file:(?://)?)?(/.*)", path)
        return Path(found[1]) if found else None

    def copy_ledger(self, path: str, copy: BinaryIO) -> None:
        ledgers.download(self.open(path), copy)

    def delete(self, path: str) -> None:
        self.entry.delete(path)

    def vacuum(self) -> int:
        return maintenance.vacuum(self.entry)

    def _text(self, error: Exception) -> str:
        text = str(getattr(error, "orig", None) or error)  # SQLAlchemy's own text has the statement's values
        if self._entry:
            for secret in secret_values(self._entry.io.properties):  # those that the catalog issued
                text = text.replace(secret, MASK)
        return text

    def _kind(self, error: Exception) -> type[errors.IncloadError]:
        if isinstance(error, SQLAlchemyError) and _RACES.search(str(error)):
            return errors.LockTimeoutError
        if isinstance(error, _REFUSALS) or _BAD_AWS_LOGIN.search(str(error)):
            return errors.PrivilegeError
        is_mistake = isinstance(error, _MISTAKES) or "must specify a region" in str(error)
        return errors.ConfigError if is_mistake else errors.TransientError
