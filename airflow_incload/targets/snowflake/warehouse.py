"""One schema of a Snowflake database."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from airflow_incload.core.errors import IncloadError, PrivilegeError, RefusedError, SchemaError, TransientError
from airflow_incload.core.run import Run, new_id
from airflow_incload.core.schema import ColumnType
from airflow_incload.core.services import Endpoint
from airflow_incload.engines.sql_syntax import SNOWFLAKE
from airflow_incload.targets.snowflake import inspection, types, values
from airflow_incload.targets.snowflake.client import SnowflakeClient, TooManyShownError, query_tag
from airflow_incload.targets.snowflake.inspection import MOST_SHOWN
from airflow_incload.targets.snowflake.login import SnowflakeLogin
from airflow_incload.targets.snowflake.sql import SnowflakeSql, folded
from airflow_incload.targets.transactional.parcel import UploadedTable
from airflow_incload.targets.transactional.warehouse import SchemaListing, TransactionalWarehouse
from airflow_incload.targets.warehouse.requests import Read

_LONGEST_NAME = 255
_RESERVED = {"CURRENT_DATE", "CURRENT_TIME", "CURRENT_TIMESTAMP", "CURRENT_USER", "LOCALTIME", "LOCALTIMESTAMP"}
"""Other keywords only need quotes. These cannot name a column at all."""


class Snowflake(TransactionalWarehouse):
    name = "Snowflake"
    natives = tuple(types.DECLARED)
    syntax = SNOWFLAKE
    longest = types.LONGEST
    sql: SnowflakeSql

    def __init__(self, endpoint: Endpoint, schema: str | None, run: Run, scratch: Path) -> None:
        super().__init__(endpoint, schema, run, scratch)
        self.sql = SnowflakeSql(_identifier(SnowflakeLogin(endpoint).database), _identifier(self.schema))
        self.client = self.connect()
        self._has_stage = False
        self._is_first_request = True

    def connect(self) -> SnowflakeClient:
        return SnowflakeClient(self.endpoint, self.run, self.log)

    def default_schema(self) -> str:
        return SnowflakeLogin(self.endpoint).schema

    def close(self) -> None:
        self.client.close()

    def cancel(self) -> None:
        self.client.cancel()

    def stored_name(self, name: str) -> str:
        if len(name) > _LONGEST_NAME:
            raise SchemaError(f"Snowflake takes no name longer than {_LONGEST_NAME} characters. Rename {name}.")
        if folded(name) in _RESERVED:
            raise SchemaError(f"Snowflake reserves the name {name}. Rename it.")
        return folded(name)

    def usual_name(self, stored: str) -> str:
        return stored.lower() if folded(stored.lower()) == stored else stored

    def store_type(self, type_: ColumnType) -> ColumnType:
        return types.store(type_)

    def rows(self, statement: str) -> list[Sequence[Any]]:
        [rows] = self.client.execute([statement])
        return [tuple(row.values()) for row in rows]

    def listing(self, names: Sequence[str] | None, ledger_query: str | None) -> SchemaListing:
        """The ledger is read first. A commit in between then makes the revision too old, and never too new."""
        schema = self.sql.schema
        statements = [f"SHOW TABLES IN SCHEMA {schema}"]
        if ledger_query:
            statements.insert(0, ledger_query)
        columns = None
        try:
            *answers, columns = self._with_stage([*statements, f"SHOW COLUMNS IN SCHEMA {schema}"])
        except TooManyShownError:
            answers = self._with_stage(statements)
        tables = answers[-1]
        if len(tables) >= MOST_SHOWN:
            raise RefusedError(
                f"Snowflake lists only {MOST_SHOWN:,} tables of {self.schema}. Load into another schema."
            )
        ledger_rows = [tuple(row.values()) for row in answers[0]] if ledger_query else []
        if columns is None or len(columns) >= MOST_SHOWN:
            wanted = {row[0] for row in ledger_rows} if names is None else set(names)
            columns = self._columns_of([table["name"] for table in tables if table["name"] in wanted])
        return SchemaListing(inspection.stored_tables(tables, columns), ledger_rows)

    def _with_stage(self, statements: Sequence[str]) -> list[list[dict[str, Any]]]:
        """Run the statements. The session's first request also creates the stage, which saves a request at commit.

        A read-only role may not create a stage. The statements are then run without it.
        """
        if self._is_first_request:
            with suppress(PrivilegeError):
                *answers, _ = self.client.execute([*statements, self.sql.create_stage()])
                self._has_stage = True
                self._is_first_request = False
                return answers
            self._is_first_request = False
        return self.client.execute(statements)

    def _columns_of(self, tables: Sequence[str]) -> list[dict[str, Any]]:
        if not tables:
            return []
        statements = [f"SHOW COLUMNS IN TABLE {self.sql.table(name)}" for name in tables]
        return [column for columns in self.client.execute(statements) for column in columns]

    def download(self, query: str, read: Read, uploads: Sequence[UploadedTable]) -> Iterator[pa.RecordBatch]:
        try:
            if loads := self._put(uploads):
                self.client.execute(loads)
            for rows in self.client.download(query):
                arrays = list(map(values.from_readable, rows.columns, read.columns))
                yield pa.record_batch(arrays, rows.schema.names)
        finally:
            if uploads:
                with suppress(IncloadError):  # what is left goes when the session ends
                    self.client.execute(self._drops(uploads))

    def run_script(self, statements: Sequence[str], uploads: Sequence[UploadedTable], is_repeatable: bool) -> None:
        if not self.has_schema:
            self.client.execute([f"CREATE SCHEMA IF NOT EXISTS {self.sql.schema}", self.sql.create_stage()])
            self.has_schema = True
            self._has_stage = True
        tag = f"ALTER SESSION SET QUERY_TAG = {self.sql.text(query_tag(self.run))}"
        script = self.sql.block([tag, *self._put(uploads), *statements, *self._drops(uploads)])
        try:
            self.client.execute([script])
        except IncloadError:
            self._close_session()
            raise

    def _close_session(self) -> None:
        """Close the session after a failed script.

        The script may still be running, and later DDL in its session could commit half of it.
        """
        self.client.close()
        self._has_stage = False
        self._is_first_request = True

    def _put(self, uploads: Sequence[UploadedTable]) -> list[str]:
        """Sends all the files by one PUT. Returns the statements that make tables of them."""
        if not uploads:
            return []
        if not self._has_stage:
            self.client.execute([self.sql.create_stage()])
            self._has_stage = True
        in_stage = new_id()
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            for upload in uploads:
                for place, file in enumerate(upload.files):
                    values.copy_for_upload(file, Path(folder, f"{upload.name}_{place}.parquet"))
            [sent] = self.client.execute([self.sql.put(f"{Path(folder).as_posix()}/*.parquet", in_stage)])
        if any(file["status"] != "UPLOADED" for file in sent):
            raise TransientError("Snowflake: a file could not be uploaded; nothing was changed.")
        return [statement for upload in uploads for statement in self.sql.load(upload, in_stage)]

    def _drops(self, uploads: Sequence[UploadedTable]) -> list[str]:
        return [f"DROP TABLE IF EXISTS {self.sql.table(upload.name)}" for upload in uploads]


def _identifier(name: str) -> str:
    """A database or a schema may be given in double quotes, to keep its letter case."""
    is_quoted = len(name) > 2 and name[0] == name[-1] == '"'
    return name[1:-1].replace('""', '"') if is_quoted else folded(name)
