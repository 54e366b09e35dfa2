"""A Delta Lake target, as a DAG author declares it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from airflow_incload.core.destination import Target
from airflow_incload.core.errors import ConfigError, RefusedError, require
from airflow_incload.core.instances import Instance, without_login
from airflow_incload.core.registry import MASK
from airflow_incload.core.run import Run
from airflow_incload.core.scratch import scratch_folder, tables_like
from airflow_incload.core.services import Services
from airflow_incload.core.stream import Dataset, Identity
from airflow_incload.engines.urls import secrets_in
from airflow_incload.targets.delta import options
from airflow_incload.targets.lake.secrets import secret_values
from airflow_incload.targets.lake.target import LakeTarget

if TYPE_CHECKING:
    from airflow_incload.targets.delta.table import DeltaLake

# Stores that can write a file only if it is not there yet, on which a commit depends.
_SCHEMES = ("file", "s3", "s3a", "gs", "az", "abfs", "abfss")


class DeltaTarget(LakeTarget):
    """A Delta Lake table, which the first load creates if it is missing. It needs the ``delta`` extra.

    :param uri: The folder that holds the tables: a path, or a ``file``, ``s3``, ``s3a``, ``gs``, ``az``, ``abfs`` or
        ``abfss`` URI.
    :param table: The table's own folder in it.
    :param conn_id: An Airflow connection with the credentials of the object store.
    :param storage_options: The store's options, as ``deltalake`` takes them. They override the connection's.
    :param keys: The columns that identify a row. By default those of earlier upserts, or else the source's primary key.
    :param loaded_at: Add ``_incload_loaded_at``, the time at which a load last wrote each row.
    :param show_rows: Let the DAG's readers see row values in Airflow's UI, where a lake table is read-only.
    :param exclusive: Refuse a second source for this table.
    """

    template_fields = ("uri", "table", "keys", "conn_id", "storage_options")

    def __init__(
        self,
        *,
        uri: str | Path,
        table: str,
        keys: Sequence[str] | None = None,
        conn_id: str | None = None,
        storage_options: Mapping[str, str] | None = None,
        loaded_at: bool = False,
        show_rows: bool = False,
        exclusive: bool = False,
    ) -> None:
        super().__init__(table, keys, conn_id, loaded_at, show_rows, exclusive)
        self.uri = str(uri)
        self.storage_options = dict(storage_options or {})

    def _folder(self) -> Path | str:
        """The folder of the tables. It is checked here and not on construction, since ``uri`` may be a template."""
        if self.table in ("", ".", "..") or "/" in self.table or self.table.lower().startswith("_incload"):
            raise ConfigError(f"table is {self.table!r}. Give one folder's name, and the folders above it in uri.")
        if not self.uri:
            raise ConfigError("uri is empty. Give the folder that holds the Delta tables.")
        if "://" not in self.uri:
            return Path(self.uri).expanduser().resolve()
        if "?" in self.uri or secrets_in(self.uri):
            raise ConfigError("uri has a password or a query. Put credentials in conn_id or storage_options.")
        parts = urlsplit(self.uri)
        if parts.scheme not in _SCHEMES:
            raise ConfigError(f"uri is {self.uri}. Give a path, or a URI of one of: {', '.join(_SCHEMES)}.")
        if parts.scheme == "file":
            return Path(unquote(parts.netloc + parts.path)).resolve()
        return self.uri.rstrip("/")

    def _options(self, run: Run) -> dict[str, str]:
        connection = run.services.connection(self.conn_id) if self.conn_id else None
        return options.gather(connection, self.storage_options)

    def identity(self) -> Identity:
        folder = str(self._folder())
        return Identity(f"{folder.rpartition('/')[2]}.{self.table}", f"{folder}/{self.table}")

    def dataset(self, services: Services) -> Dataset:
        folder = self._folder()
        if isinstance(folder, Path):
            return Dataset("file", str(folder / self.table))
        parts = urlsplit(folder)
        return Dataset(f"{parts.scheme}://{parts.netloc}", f"{parts.path}/{self.table}".lstrip("/"))

    def instance(self, run: Run) -> Instance:
        folder = self._folder()
        if isinstance(folder, Path):
            return Instance.in_folder(folder, "delta")
        given = sorted(self._options(run).items())
        store = [without_login(value) for name, value in given if "endpoint" in name or name.endswith("account_name")]
        return Instance.of(folder, tuple(store))

    def secrets(self) -> list[str]:
        return [*secrets_in(self.uri), *secret_values(self.storage_options)]

    @contextmanager
    def _table(self, run: Run, writable: bool) -> Iterator[DeltaLake]:
        require("deltalake", "delta")
        from airflow_incload.targets.delta.storage import Storage
        from airflow_incload.targets.delta.table import DeltaLake

        yield DeltaLake(Storage(self._folder(), self.table, self._options(run)))

    @contextmanager
    def scratch(self, run: Run, name: str) -> Iterator[Callable[[str], Target]]:
        folder = self._folder()
        if isinstance(folder, Path):
            with scratch_folder(folder / name) as inside:
                yield tables_like(self, uri=str(inside))
            return
        with tables_like(self)(name)._table(run, writable=True) as place:
            with place.errors():
                if place.storage.list(""):
                    raise RefusedError(f"The folder {name} exists already; nothing was changed.")
            try:
                yield tables_like(self, uri=f"{folder}/{name}")
            finally:
                with place.errors():
                    place.storage.delete_all()

    def shown(self) -> dict[str, Any]:
        may_hold_secret = secrets_in(self.uri) or "?" in self.uri
        shown = {**super().shown(), "uri": MASK if may_hold_secret else self.uri}
        if self.storage_options:
            shown["storage_options"] = dict.fromkeys(self.storage_options, MASK)
        return shown
