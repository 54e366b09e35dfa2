"""A SQL target, as a DAG author declares it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_incload.core import registry
from airflow_incload.core.arguments import names
from airflow_incload.core.destination import Target, TargetSession
from airflow_incload.core.errors import ConfigError, IncloadError
from airflow_incload.core.instances import Instance
from airflow_incload.core.ports import Connector
from airflow_incload.core.run import Run
from airflow_incload.core.schema import ForeignKey, TableName
from airflow_incload.core.scratch import scratch_folder, tables_like
from airflow_incload.core.services import Services
from airflow_incload.core.stream import Dataset, Identity
from airflow_incload.core.summary import Summary
from airflow_incload.engines.address import SqlConnector, dataset_of
from airflow_incload.engines.sharing import shared_connections
from airflow_incload.engines.urls import database_file, is_file
from airflow_incload.targets.sql.in_warehouse import IMPLEMENTATION, InWarehouse

if TYPE_CHECKING:
    import pyarrow as pa
    from sqlalchemy import URL

    from airflow_incload.engines.database import Database
    from airflow_incload.ledger.ledger import Ledger
    from airflow_incload.targets.sql.session import SqlSession
    from airflow_incload.write.target_table import TargetTable


class SqlTarget(SqlConnector, Target):
    """A table in a database or a warehouse. The first load creates it, and its schema, if they are missing.

    :param conn_id: An Airflow connection. Give this or ``url``.
    :param url: A SQLAlchemy URL, ``duckdb:///file`` or ``chdb:///folder``.
    :param ssh_conn_id: The SSH connection of a bastion, through which the database is reached.
    :param table: A name such as ``orders`` or ``sales.orders``.
    :param schema: The table's schema. When it is set, a dot in ``table`` is part of the name.
    :param keys: The columns that identify a row. By default the target's primary key, or else the source's.
    :param ledger_schema: The schema of the ledger's ``_incload_*`` tables. By default they go beside the table.
    :param track_changes: Number the rows by load in ``_incload_load``, so that other DAGs can read what changed.
    :param loaded_at: Add ``_incload_loaded_at``, the time at which a load last wrote each row.
    :param indexes: Give the table the plain indexes of its SQL source. None is made unique, and none is dropped.
    :param show_rows: Let the DAG's readers see row values in Airflow's UI, and its editors edit them.
    :param exclusive: Refuse a second source for this table.
    :param partition_by: For a new table in a warehouse: a column, or one such as ``month(created_at)``.
    :param cluster_by: The columns by which a new table in a warehouse is sorted or clustered. By default its keys.
    :param portable: Use SQLAlchemy alone, even for a database that has a faster engine.
    """

    table: str
    template_fields = ("conn_id", "url", "ssh_conn_id", "table", "schema", "keys", "ledger_schema")

    def __init__(
        self,
        *,
        table: str,
        conn_id: str | None = None,
        url: str | URL | None = None,
        ssh_conn_id: str | None = None,
        schema: str | None = None,
        keys: Sequence[str] | None = None,
        ledger_schema: str | None = None,
        track_changes: bool = False,
        loaded_at: bool = False,
        indexes: bool = False,
        show_rows: bool = False,
        exclusive: bool = False,
        partition_by: Sequence[str] | None = None,
        cluster_by: Sequence[str] | None = None,
        portable: bool = False,
    ) -> None:
        super().__init__(conn_id, url, portable, ssh_conn_id)
        self.table = table
        self.schema = schema
        self.keys = names(keys)
        self.ledger_schema = ledger_schema
        self.track_changes = track_changes
        self.loaded_at = loaded_at
        self.indexes = indexes
        self.show_rows = show_rows
        self.exclusive = exclusive
        self.partition_by = names(partition_by)
        self.cluster_by = names(cluster_by)

    def in_warehouse(self, run: Run) -> InWarehouse | None:
        """The warehouse implementation of this target, or None if it is loaded as an ordinary database."""
        backend = self.endpoint_url(run).get_backend_name()
        if self.portable or backend not in registry.TYPES["warehouse"]:
            return None
        warehouse: InWarehouse = registry.load(IMPLEMENTATION)(self, backend)
        return warehouse

    def commits_together(self, run: Run) -> bool:
        return not self.in_warehouse(run)

    def _name(self) -> TableName:
        return TableName.parse(self.table, self.schema)

    def identity(self) -> Identity:
        return self._identity(str(self._name()))

    def dataset(self, services: Services) -> Dataset:
        return self._dataset(services, self._name())

    def lock_key(self, services: Services) -> str:
        return self.identity().database if self.is_file(services) else super().lock_key(services)

    def summary(self, run: Run, stream: str) -> Summary:
        from airflow_incload.targets.sql.summaries import summary_of

        if warehouse := self.in_warehouse(run):
            return warehouse.summary(run, stream)
        return summary_of(run, self, stream)

    def instance(self, run: Run) -> Instance:
        if warehouse := self.in_warehouse(run):
            return warehouse.instance(run)
        url = self.endpoint_url(run)
        if is_file(url):
            file = Path(url.database or "").resolve()
            return Instance.in_folder(file.parent, (file.name, self.schema))
        with self.connect(run, writable=True) as db:
            schema = self.schema or db.catalog.resolve(TableName("_incload")).schema  # the role's search path
            address = (url.host, url.port, url.query.get("host"), url.query.get("port"))
            database = (db.sql.fingerprint or url.database, db.sql.database_id(), schema)
            return Instance.of(database, address, db.sql.instance_id())

    @property
    def schema_key(self) -> Hashable:
        return self.address, self._name().schema, self.ledger_schema

    def create_schema(self, run: Run) -> None:
        for schema in (self._name().schema, self.ledger_schema):
            if not schema:
                continue
            with suppress(IncloadError):  # another task may just have made it
                self._create_schema(run, schema)
            run.check()

    def _create_schema(self, run: Run, schema: str) -> None:
        if self.in_warehouse(run):  # a warehouse's first commit creates the schema
            return
        with self.connect(run, writable=True) as db:
            survey = db.survey([schema])
            if not survey.has_schema(schema):
                survey.create_schema(schema)
                db.sql.commit()

    def inspecting(self, run: Run, others: Sequence[Connector]) -> AbstractContextManager[None]:
        if warehouse := self.in_warehouse(run):
            return warehouse.inspecting(run, others)
        return self._inspecting(run, others)

    @contextmanager
    def _inspecting(self, run: Run, others: Sequence[Connector]) -> Iterator[None]:
        """Cache the catalog, and search for the ledger's tables in the same round trip."""
        from airflow_incload.ledger.tables import ALL

        with shared_connections(run), self.connect(run, writable=True) as db:
            is_known = any(db.known_tables.values())
            search = None if is_known else db.queue_search([table.name for table in ALL])
            with self._with_cached_catalog(run, others):
                if search:
                    for schema, name in search.get():
                        db.known_tables[schema].add(name)
                yield

    def foreign_keys(self, run: Run, others: Sequence[Target]) -> tuple[list[ForeignKey], list[TableName]]:
        names = [target._name() for target in (self, *others) if isinstance(target, SqlTarget)]
        with self.connect(run, writable=True) as db:
            keys = db.survey({name.schema for name in names}).foreign_keys()
            if not keys:
                return [], []
            with db.catalog.cached(names):
                return keys, [db.catalog.resolve(name) for name in names]

    def scratch(self, run: Run, name: str) -> AbstractContextManager[Callable[[str], Target]]:
        if warehouse := self.in_warehouse(run):
            return warehouse.scratch(run, name)
        return self._scratch(run, name)

    @contextmanager
    def _scratch(self, run: Run, name: str) -> Iterator[Callable[[str], Target]]:
        """Make a scratch schema. For a database file, leave it untouched and make a new one in a folder beside it."""
        from airflow_incload.targets.sql.scratch import scratch_schema

        url = self.endpoint(run.services).url
        if not is_file(url):
            with scratch_schema(self, run, name):
                yield tables_like(self, schema=name, ledger_schema=None)
            return
        file = database_file(url, must_exist=False)
        with scratch_folder(file.parent / name) as folder:
            beside = url.set(database=str(folder / file.name))
            yield tables_like(self, conn_id=None, url=beside.render_as_string(hide_password=False))

    def read_rows(self, run: Run) -> pa.Table | None:
        from airflow_incload.targets.sql.scratch import select_all

        if warehouse := self.in_warehouse(run):
            return warehouse.read_rows(run)
        with self.connect(run, writable=False) as db:
            return select_all(db, self._name())

    def open(self, run: Run, *, writable: bool = True) -> AbstractContextManager[TargetSession]:
        if warehouse := self.in_warehouse(run):
            return warehouse.open(run, writable=writable)
        if self.partition_by or self.cluster_by:
            raise ConfigError(f"{self.table}: partition_by and cluster_by are for warehouses. Remove them.")
        return self._open(run, writable)

    @contextmanager
    def _open(self, run: Run, writable: bool) -> Iterator[SqlSession]:
        with self.connect(run, writable=writable) as db:
            yield self.session(db)

    def session(self, db: Database) -> SqlSession:
        from airflow_incload.ledger.ledger import Ledger
        from airflow_incload.targets.sql.session import SqlSession

        name = db.catalog.resolve(self._name())
        table = self.table_with(Ledger(db, name, self.ledger_schema), name)
        return SqlSession(table, dataset_of(db.sql.endpoint.url, name))

    def table_with(self, ledger: Ledger, name: TableName) -> TargetTable:
        from airflow_incload.write.target_table import TargetTable

        return TargetTable(
            ledger,
            name,
            names(self.keys),
            track_changes=self.track_changes,
            exclusive=self.exclusive,
            loaded_at=self.loaded_at,
            keys_are_inferred=self.keys_are_inferred,
        )
