"""A SQL target whose connection leads to a warehouse."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path

import pyarrow as pa

from airflow_incload.core import partition_fields
from airflow_incload.core.arguments import names
from airflow_incload.core.destination import Target
from airflow_incload.core.errors import ConfigError, NoDatabaseError
from airflow_incload.core.instances import Instance
from airflow_incload.core.ports import Connector
from airflow_incload.core.registry import lookup
from airflow_incload.core.run import Run
from airflow_incload.core.schema import Schema, TableName
from airflow_incload.core.scratch import tables_like
from airflow_incload.core.stream import Identity
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.summary import Summary
from airflow_incload.engines.address import dataset_of
from airflow_incload.engines.sharing import shared_connections, shared_or_new
from airflow_incload.engines.urls import is_file
from airflow_incload.targets.sql.in_warehouse import InWarehouse
from airflow_incload.targets.sql.scratch import select_all
from airflow_incload.targets.sql.target import SqlTarget
from airflow_incload.targets.warehouse.arrays import without_flags
from airflow_incload.targets.warehouse.connection import WarehouseConnection
from airflow_incload.targets.warehouse.database import WarehouseDatabase
from airflow_incload.targets.warehouse.ledger import states_of
from airflow_incload.targets.warehouse.requests import Arrangement
from airflow_incload.targets.warehouse.schema import OpenSchema, open_schema
from airflow_incload.targets.warehouse.session import WarehouseSession
from airflow_incload.targets.warehouse.warehouse import Warehouse
from airflow_incload.targets.working_copy.session import CopyLedger

_UNSUPPORTED = ("ledger_schema", "ssh_conn_id", "indexes")


class WarehouseTarget(InWarehouse):
    def __init__(self, declared: SqlTarget, backend: str) -> None:
        self.declared = declared
        self.backend = backend
        self.name = TableName.parse(declared.table, declared.schema)

    def _like(self, other: SqlTarget) -> WarehouseTarget:
        return WarehouseTarget(other, self.backend)

    def identity(self) -> Identity:
        return self.declared.identity()

    def _open_schema(self, run: Run) -> AbstractContextManager[OpenSchema]:
        def connect() -> AbstractContextManager[OpenSchema]:
            kind: type[Warehouse] = lookup("warehouse", self.backend)
            for option in _UNSUPPORTED:
                if getattr(self.declared, option):
                    raise ConfigError(f"A target in {kind.name} takes no {option}. Remove it; nothing was changed.")
            return open_schema(kind, self.declared.endpoint_to_write(run), self.name.schema, run)

        return shared_or_new(run, (self.declared.schema_key, self.declared.indexes), connect)

    def _exists(self, run: Run) -> bool:
        """False for an embedded warehouse that connecting would create."""
        url = self.declared.endpoint_url(run)
        return not is_file(url) or Path(url.database or "").expanduser().exists()

    @contextmanager
    def open(self, run: Run, *, writable: bool = True) -> Iterator[WarehouseSession]:
        declared = self.declared
        url = declared.endpoint_url(run)
        if not (writable or self._exists(run)):
            raise NoDatabaseError(f"There is no folder {url.database}. Check the target's URL, or run a load first.")
        partition_by = [partition_fields.parse(text) for text in names(declared.partition_by)]
        arrangement = Arrangement(partition_by, names(declared.cluster_by))
        with (
            self._open_schema(run) as schema,
            closing(WarehouseConnection(schema, self.name.name, arrangement)) as sql,
            run.interruptible(sql.cancel),
        ):
            ledger = CopyLedger(WarehouseDatabase(sql), sql.table_name, None)
            dataset = dataset_of(url, self.name)
            yield WarehouseSession(declared.table_with(ledger, sql.table_name), dataset)

    @contextmanager
    def inspecting(self, run: Run, others: Sequence[Connector]) -> Iterator[None]:
        by_schema = defaultdict[str | None, list[WarehouseTarget]](list)
        like_this = [self._like(other) for other in others if isinstance(other, SqlTarget)]
        for target in (self, *like_this):
            by_schema[target.name.schema].append(target)
        with shared_connections(run):
            for targets in by_schema.values():
                with targets[0]._open_schema(run) as schema:
                    schema.inspect([schema.warehouse.stored_name(each.name.name) for each in targets])
            yield

    def instance(self, run: Run) -> Instance:
        url = self.declared.endpoint_url(run)
        if is_file(url):
            folder = Path(url.database or "").expanduser().resolve()
            return Instance.in_folder(folder.parent, (folder.name, self.name.schema))
        return Instance.of((self.backend, url.database, self.name.schema), (url.host, url.port))

    def all_states(self, run: Run) -> list[StreamState]:
        if not self._exists(run):
            return []
        with self._open_schema(run) as schema:
            return [state for table in schema.tables() for state in states_of(table)]

    def as_stored(self, run: Run) -> tuple[TableName, Schema] | None:
        if not self._exists(run):
            return None
        with self._open_schema(run) as schema:
            warehouse = schema.warehouse
            table = schema.table(warehouse.stored_name(self.name.name))
        if not table.columns:
            return None
        return TableName(table.name, warehouse.stored_name(warehouse.schema)), Schema(tuple(without_flags(table)))

    def summaries(self, run: Run, targets: Mapping[str, Target]) -> dict[str, Summary]:
        """Two requests for each schema: the inspection, and the counts of the sentinels."""
        if not self._exists(run):
            return {}
        declared = {stream: each for stream, each in targets.items() if isinstance(each, SqlTarget)}
        found: dict[str, Summary] = {}
        with self.inspecting(run, list(declared.values())), ExitStack() as stack:
            sessions = {stream: stack.enter_context(self._like(each).open(run)) for stream, each in declared.items()}
            for stream, session in sessions.items():
                session.expect_sentinels(stream)
            for stream, session in sessions.items():
                found |= session.summaries({stream: declared[stream]})
        return found

    def summary(self, run: Run, stream: str) -> Summary:
        return self.summaries(run, {stream: self.declared}).get(stream, Summary())

    @contextmanager
    def scratch(self, run: Run, name: str) -> Iterator[Callable[[str], Target]]:
        named = tables_like(self.declared, schema=name, partition_by=[], cluster_by=[])
        with self._like(named("any"))._open_schema(run) as schema:
            schema.warehouse.create_schema()
            try:
                yield named
            finally:
                schema.warehouse.drop_schema()

    def read_rows(self, run: Run) -> pa.Table | None:
        with self.open(run, writable=False) as session:
            return select_all(session.db, session.name)
