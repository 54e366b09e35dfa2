"""One database of a ClickHouse."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_incload.core.errors import ConfigError, RefusedError, TransientError, require
from airflow_incload.core.run import Run, new_id
from airflow_incload.core.services import Endpoint
from airflow_incload.targets.clickhouse import inspection, types
from airflow_incload.targets.clickhouse.client import UPLOAD, ClickHouseClient, MissingTableError, Upload
from airflow_incload.targets.clickhouse.commit import ClickHouseCommit
from airflow_incload.targets.clickhouse.ledger import LEDGER_DEFINITION, amend
from airflow_incload.targets.clickhouse.sql import SQL
from airflow_incload.targets.warehouse.filters import Filter
from airflow_incload.targets.warehouse.requests import Read, StoredTable, TableChange
from airflow_incload.targets.warehouse.warehouse import LEDGER, Warehouse

_YEARS_OF_OLDER_SERVERS = (datetime(1900, 1, 1), datetime(2299, 12, 31, 23, 59, 59, 999_999))


class ClickHouse(Warehouse):
    name = "ClickHouse"
    natives = tuple(types.DECLARED)
    has_null_arrays = False

    def __init__(self, endpoint: Endpoint, schema: str | None, run: Run, scratch: Path) -> None:
        super().__init__(endpoint, schema, run, scratch)
        self.client = self._connect()
        self._has_ledger = False

    def _connect(self) -> ClickHouseClient:
        url = self.endpoint.url
        if url.get_backend_name() != "chdb":
            require("clickhouse_connect", "clickhouse")
            from airflow_incload.targets.clickhouse.server import ServerClient

            return ServerClient(url, self.run, self.log)
        from airflow_incload.targets.clickhouse.embedded import EmbeddedClient

        if not url.database or url.database.startswith(":memory:"):
            raise ConfigError("The chdb URL names no folder, so its rows would be lost. Use chdb:///folder.")
        return EmbeddedClient(Path(url.database).expanduser().resolve(), self.run, self.log)

    def default_schema(self) -> str:
        url = self.endpoint.url
        return url.database if url.database and url.get_backend_name() != "chdb" else "default"

    def close(self) -> None:
        self.client.close()

    def cancel(self) -> None:
        self.client.cancel()

    def _quoted(self, table: str) -> str:
        return f"{SQL.quote(self.schema)}.{SQL.quote(table)}"

    def inspect(self, names: Sequence[str] | None) -> list[StoredTable]:
        found = inspection.inspect(self.client, self.schema, names)
        self._has_ledger = found.has_ledger
        if not found.has_every_year:
            self.moments = _YEARS_OF_OLDER_SERVERS
        return found.tables

    def count(self, filters: Sequence[tuple[StoredTable, Filter]]) -> list[int]:
        counts = [
            f"SELECT {place:d}, count() FROM {self._quoted(table.name)} WHERE {SQL.condition(where)}"
            for place, (table, where) in enumerate(filters)
        ]
        by_place = dict(self.client.rows(" UNION ALL ".join(counts)))
        return [by_place.get(place, 0) for place in range(len(filters))]

    def read(self, table: StoredTable, read: Read) -> Iterator[pa.RecordBatch]:
        keys = self.scratch / f"{new_id()}.parquet"
        result = self.scratch / f"{new_id()}.parquet"
        values = [f"{SQL.readable(column)} AS _incload_{place}" for place, column in enumerate(read.columns)]
        query = f"SELECT {', '.join(values)} FROM {self._quoted(table.name)} WHERE {SQL.condition(read.where)}"
        upload = None
        try:
            if read.key_values is not None:
                pq.write_table(read.key_values, keys)
                upload = Upload.of(keys, read.key)
                key = [replace(column, nullable=False) for column in read.key]
                query += f" AND {SQL.is_among(key, read.key_values.column_names, UPLOAD)}"
            self.client.download(query + SQL.order_and_limit(read.order, read.limit), upload, result)
            yield from _rows_in(result)
        finally:
            keys.unlink(missing_ok=True)
            result.unlink(missing_ok=True)

    def read_log(self, table: StoredTable) -> list[str]:
        is_log = f"target_table = {SQL.text(table.name)} AND kind = 'log'"
        rows = self.client.rows(f"SELECT contents FROM {self._quoted(LEDGER)} FINAL WHERE {is_log}")
        return [entry for (entry,) in rows if entry]

    def commit(self, change: TableChange) -> None:
        if not self._has_ledger:
            self._create_ledger()
        ClickHouseCommit(self.client, self.schema, change, self.scratch).make()

    def _create_ledger(self) -> None:
        """The database is created only if it is missing, since that takes a right of its own."""
        create = f"CREATE TABLE IF NOT EXISTS {self._quoted(LEDGER)} {LEDGER_DEFINITION}"
        try:
            self.client.execute(create)
        except MissingTableError:
            self.client.execute(f"CREATE DATABASE IF NOT EXISTS {SQL.quote(self.schema)}")
            self.client.execute(create)
        self._has_ledger = True

    def amend(self, ledgers: Sequence[tuple[StoredTable, str]]) -> None:
        amend(self.client, self._quoted(LEDGER), ledgers, self.scratch)

    def rename(self, table: StoredTable, name: str) -> None:
        self.client.execute(f"RENAME TABLE {self._quoted(table.name)} TO {self._quoted(name)}")

    def compact(self, table: StoredTable, full: bool) -> str:
        """A DELETE only hides rows. Their values stay on the disk until their part is merged, or until this is run."""
        quoted = self._quoted(table.name)
        if full:
            self.client.execute(f"OPTIMIZE TABLE {quoted} FINAL")
            self.client.execute(f"OPTIMIZE TABLE {self._quoted(LEDGER)} FINAL")
            return "OPTIMIZE FINAL"
        self.client.execute(f"ALTER TABLE {quoted} APPLY DELETED MASK SETTINGS mutations_sync = 1")
        self.client.execute(f"OPTIMIZE TABLE {quoted}")
        return "APPLY DELETED MASK and OPTIMIZE"

    def create_schema(self) -> None:
        if self.client.rows(f"SELECT 1 FROM system.databases WHERE name = {SQL.text(self.schema)}"):
            raise RefusedError(f"The database {self.schema} exists already; nothing was changed.")
        self.client.execute(f"CREATE DATABASE {SQL.quote(self.schema)}")

    def drop_schema(self) -> None:
        self.client.execute(f"DROP DATABASE IF EXISTS {SQL.quote(self.schema)} SYNC")


def _rows_in(file: Path) -> Iterator[pa.RecordBatch]:
    try:
        parquet = pq.ParquetFile(file)
    except (pa.ArrowInvalid, OSError):
        raise TransientError("ClickHouse: its answer was cut off.") from None
    with parquet:
        for group in range(parquet.num_row_groups):
            yield from parquet.read_row_group(group).to_batches()
