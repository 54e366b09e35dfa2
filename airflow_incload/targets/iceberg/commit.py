"""One Iceberg commit: a snapshot with the rows and the name of their ledger, and the schema that they need."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.exceptions import BadRequestError, CommitFailedException, NoSuchTableError, TableAlreadyExistsError
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.schema import Schema
from pyiceberg.table import Table, TableProperties, update
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRefType
from pyiceberg.table.snapshots import Snapshot
from pyiceberg.table.statistics import StatisticsFile
from pyiceberg.types import NestedField

from airflow_incload.core.errors import ConflictError, DataError, SchemaError
from airflow_incload.core.run import log
from airflow_incload.core.schema import Column
from airflow_incload.targets.iceberg import data_files, ledgers, specs, types
from airflow_incload.targets.iceberg.catalog import CatalogEntry
from airflow_incload.targets.iceberg.manifests import SnapshotFiles, SnapshotWriter
from airflow_incload.targets.lake.table import FILE_BYTES, Change, CommitContents, DataFile


def file_bytes(table: Table | None) -> int:
    asked = table.properties.get(TableProperties.WRITE_TARGET_FILE_SIZE_BYTES, "") if table else ""
    return min(int(asked), FILE_BYTES) if asked.isdigit() else FILE_BYTES


def _new_field(column: Column, new_ids: Iterator[int], is_required: bool, doc: str | None) -> NestedField:
    field_id = next(new_ids)
    return NestedField(field_id, column.name, types.of(column.type, new_ids), required=is_required, doc=doc)


class IcebergChange(Change):
    def __init__(
        self,
        entry: CatalogEntry,
        table: Table | None,
        before: SnapshotFiles,
        columns: Sequence[Column],
        widened: Mapping[str, bool],
        renamed: Mapping[str, str],
    ) -> None:
        self.entry = entry
        self.table = table
        self.before = before
        self.file_bytes = file_bytes(table)
        schema = self._schema(columns, widened, renamed)
        self._updates: list[update.TableUpdate] = []
        self._requirements: list[update.TableRequirement] = []
        if table:
            self._evolve(table, schema)
        asked = entry.partition_by if columns else ()
        self.base = table or entry.create(schema, specs.new_spec(entry.name, schema, asked))
        """The table that the commit changes, which may have just been created."""
        self.metadata = self.base.metadata
        if self._updates:
            self.metadata = update.update_table_metadata(self.metadata, tuple(self._updates))
        self._ids = {field.name: field.field_id for field in self.metadata.schema().fields}
        sources = [field.source_id for field in self.metadata.spec().fields]
        self.partitioned_by = [name for name, field_id in self._ids.items() if field_id in sources]

    def _schema(self, columns: Sequence[Column], widened: Mapping[str, bool], renamed: Mapping[str, str]) -> Schema:
        old = self.table.schema() if self.table else Schema()
        stored = {field.name: field for field in old.fields}
        fields = []
        new_ids: Iterator[int] = count(self.table.metadata.last_column_id + 1 if self.table else 1)
        for column in columns:
            field = stored.pop(renamed.get(column.name, column.name), None)
            if field is None:
                is_required = not column.nullable and not old.fields
                fields.append(_new_field(column, new_ids, is_required, doc=None))
                continue
            stays_required = field.required and not column.nullable
            field = field.model_copy(update={"name": column.name, "required": stays_required})
            if widened.get(column.name):
                field = field.model_copy(update={"field_type": types.of(column.type, new_ids)})
            elif column.name in widened:  # it gets a new field id, which no old file has
                self._refuse_if_in_use(field, column)
                field = _new_field(column, new_ids, field.required, field.doc)
            fields.append(field)
        return Schema(*fields, identifier_field_ids=old.identifier_field_ids)

    def _refuse_if_in_use(self, field: NestedField, column: Column) -> None:
        assert self.table
        uses = [*self.table.metadata.partition_specs, *self.table.metadata.sort_orders]
        ids = {each.source_id for use in uses for each in use.fields}  # type: ignore[attr-defined]
        if field.field_id in ids.union(self.table.schema().identifier_field_ids):
            raise SchemaError(
                f"{self.entry.name}.{field.name} partitions, sorts or identifies the table's rows, so Iceberg cannot "
                f"change it from {field.field_type} to {column.type}. Cast it in the source; nothing was loaded."
            )

    def _evolve(self, table: Table, schema: Schema) -> None:
        metadata = table.metadata
        self._requirements.append(update.AssertCurrentSchemaId(current_schema_id=metadata.current_schema_id))
        if schema.fields == table.schema().fields:
            return
        schema = schema.model_copy(update={"schema_id": max(each.schema_id for each in metadata.schemas) + 1})
        self._updates += [update.AddSchemaUpdate(schema=schema), update.SetCurrentSchemaUpdate(schema_id=-1)]
        self._requirements.append(update.AssertLastAssignedFieldId(last_assigned_field_id=metadata.last_column_id))
        if self.entry.partition_by and not table.schema().fields:  # it was made before its source had any record
            spec = specs.new_spec(self.entry.name, schema, self.entry.partition_by, max(metadata.specs()) + 1)
            self._updates += [update.AddPartitionSpecUpdate(spec=spec), update.SetDefaultSpecUpdate(spec_id=-1)]

    def field_id(self, name: str) -> int:
        return self._ids[name]

    def write(self, rows: pa.Table) -> list[DataFile]:
        schema = schema_to_pyarrow(self.metadata.schema(), include_field_ids=False)
        rows = pa.table([types.as_stored(rows[field.name], field.type) for field in schema], schema.names)
        for name in self.partitioned_by:
            if pa.types.is_floating(rows[name].type) and pc.any(pc.is_nan(rows[name])).as_py():
                raise DataError(
                    f"{self.entry.name}.{name} partitions the table, so it cannot be NaN; nothing was loaded."
                )
        files = data_files.write(self.entry, self.metadata, rows)
        assert sum(file.record_count for file in files) == rows.num_rows
        return [DataFile(file.file_path, file.file_size_in_bytes, file.record_count, entry=file) for file in files]

    def commit(self, contents: CommitContents) -> None:
        writer = SnapshotWriter(self.metadata, self.before)
        added = [file.entry for file in contents.added]
        removed = [file.entry for file in contents.removed]

        def delete_new_files() -> None:
            for path in (*writer.written, *(file.path for file in contents.added)):
                with suppress(OSError):
                    self.entry.delete(path)

        try:
            ledger = ledgers.upload(self.entry, self.metadata, contents.save_ledger(), writer.id)
            writer.written.append(ledger.statistics_path)
            facts = {ledgers.KEY: ledger.statistics_path}
            snapshot = self.entry.renewing(lambda io: writer.write(io, added, removed, contents.keeps_rows, facts))
        except Exception:
            delete_new_files()
            raise
        try:
            self._commit(snapshot, ledger)
        except Exception as error:
            table = self.entry.load()
            if table and table.snapshot_by_id(writer.id):  # only the response was lost
                return
            if not self._is_conflict(error, table):
                raise  # the commit may still reach the catalog, so its files must stay
            delete_new_files()
            raise ConflictError(f"{self.entry.name}: another writer committed first; nothing was changed.") from None

    def _is_conflict(self, error: Exception, latest: Table | None) -> bool:
        if isinstance(error, ValueError | BadRequestError):
            # A commit to another branch breaks none of our requirements, but it takes our sequence number.
            ours = self.metadata.next_sequence_number()
            return latest is not None and latest.metadata.next_sequence_number() > ours
        return isinstance(error, CommitFailedException | TableAlreadyExistsError | NoSuchTableError)

    def _commit(self, snapshot: Snapshot, ledger: StatisticsFile) -> None:
        main = self.metadata.refs.get(MAIN_BRANCH)
        kept = main.model_dump(include={"min_snapshots_to_keep", "max_snapshot_age_ms"}) if main else {}
        updates = [
            *self._updates,
            update.AddSnapshotUpdate(snapshot=snapshot),
            update.SetSnapshotRefUpdate(
                snapshot_id=snapshot.snapshot_id, ref_name=MAIN_BRANCH, type=SnapshotRefType.BRANCH, **kept
            ),
            update.SetPropertiesUpdate(updates={ledgers.KEY: ledger.statistics_path}),
        ]
        unmoved = update.AssertRefSnapshotId(snapshot_id=snapshot.parent_snapshot_id, ref=MAIN_BRANCH)
        requirements = [*self._requirements, unmoved]
        registration = update.SetStatisticsUpdate(statistics=ledger)
        try:
            committed = self.entry.commit(self.base, requirements, [*updates, registration])
        except BadRequestError:  # the catalog may take no statistics files
            committed = self.entry.commit(self.base, requirements, updates)
        if ledger.statistics_path not in (each.statistics_path for each in committed.statistics):
            log.warning(
                "%s: the catalog did not register the ledger as a statistics file. Do not remove this table's orphan "
                "files with another engine: that would delete the ledger, with its edits and retention cutoffs.",
                self.entry.name,
            )
