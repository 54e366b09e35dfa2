"""Makes a table's partition spec, and divides rows by one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.partitioning import (
    PARTITION_FIELD_ID_START,
    PartitionField,
    PartitionFieldValue,
    PartitionKey,
    PartitionSpec,
    partition_record_value,
)
from pyiceberg.schema import Schema, index_by_id
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.transforms import TimeTransform, VoidTransform, parse_transform
from pyiceberg.typedef import Record
from pyiceberg.types import NestedField

from airflow_incload.core import partition_fields
from airflow_incload.core import schema as schemas
from airflow_incload.core.errors import ConfigError, RefusedError


def new_spec(
    table: schemas.TableName, schema: Schema, asked: Sequence[partition_fields.PartitionField], spec_id: int = 0
) -> PartitionSpec:
    def refusal(reason: str) -> ConfigError:
        return ConfigError(f"{table} cannot be partitioned as partition_by says: {reason}.")

    columns = schemas.Schema(tuple(schemas.Column(field.name, schemas.TEXT) for field in schema.fields))
    by_name = {field.name: field for field in schema.fields}
    fields: list[PartitionField] = []
    for field_id, (column, text) in enumerate(asked, PARTITION_FIELD_ID_START):
        source = by_name[columns.get(column, f"{table}: the partition_by column").name]
        transform = parse_transform(text)
        if not (source.field_type.is_primitive and transform.can_transform(source.field_type)):
            raise refusal(f"{text} does not apply to {source.name}, which is of type {source.field_type}")
        name = _field_name(source.name, text)
        names_another_column = name != source.name and name in by_name
        if names_another_column or any(field.name == name for field in fields):
            raise refusal(f"the name {name} is taken")
        earlier = [field.transform for field in fields if field.source_id == source.field_id]
        if isinstance(transform, TimeTransform) and any(isinstance(each, TimeTransform) for each in earlier):
            raise refusal(f"it divides {source.name} by two units of time")
        fields.append(PartitionField(source.field_id, field_id, transform, name))
    return PartitionSpec(*fields, spec_id=spec_id)


def _field_name(column: str, transform: str) -> str:
    """The partition field's name as Iceberg's own libraries make it, such as ``id_bucket_16``."""
    if transform == "identity":
        return column
    suffix = transform.replace("truncate", "trunc").replace("[", "_").removesuffix("]")
    return f"{column}_{suffix}"


def schema_for(metadata: TableMetadata, spec: PartitionSpec) -> Schema:
    """The current schema, plus any dropped columns that the spec uses. They give the partition values their types."""
    current = metadata.schema()
    dropped = {field.source_id for field in spec.fields} - index_by_id(current).keys()
    if not dropped:
        return current
    known: dict[int, NestedField] = {}
    for schema in sorted(metadata.schemas, key=lambda each: each.schema_id):
        known |= index_by_id(schema)
    if dropped - known.keys():
        raise RefusedError(
            f"The files of partition spec {spec.spec_id} are divided by a column that no schema of the table has. "
            "Rewrite them with another engine; nothing was changed."
        )
    restored = [NestedField(each, f"_dropped_{each}", known[each].field_type) for each in sorted(dropped)]
    return Schema(*current.fields, *restored, schema_id=current.schema_id)


@dataclass(frozen=True)
class _Key(PartitionKey):
    @cached_property
    def partition(self) -> Record:
        """pyiceberg's own version of this property refuses a spec with two fields on one column."""
        return Record(*(partition_record_value(each.field, each.value, self.schema) for each in self.field_values))


def divided(metadata: TableMetadata, rows: pa.Table) -> Iterator[tuple[PartitionKey, pa.Table]]:
    """The rows of each partition of the current spec."""
    spec = metadata.spec()
    schema = schema_for(metadata, spec)
    values = {str(field.field_id): _values(field, schema, rows) for field in spec.fields}
    places = pc.cumulative_sum(pa.repeat(1, rows.num_rows), start=-1)
    groups = pa.table({**values, "place": places}).group_by(list(values), use_threads=False)
    found = groups.aggregate([("place", "list")])
    rows = rows.combine_chunks()
    for key, members in zip(found.select(list(values)).to_pylist(), found["place_list"], strict=True):
        fields = [PartitionFieldValue(field, key[str(field.field_id)]) for field in spec.fields]
        yield _Key(fields, spec, schema), rows.take(members.values)


def _values(field: PartitionField, schema: Schema, rows: pa.Table) -> pa.ChunkedArray:
    if isinstance(field.transform, VoidTransform):  # format version 1 keeps a dropped field in this form
        return pa.nulls(rows.num_rows, pa.int8())
    name = schema.find_column_name(field.source_id) or ""
    if name in rows.column_names:
        source = rows[name]
    else:
        column, *path = name.split(".")
        source = pc.struct_field(rows[column], path)
    return field.transform.pyarrow_transform(schema.find_type(field.source_id))(source)
