"""Writes data files. pyiceberg's own writer records false statistics, and takes no options for Parquet."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.io import FileIO
from pyiceberg.io.pyarrow import parquet_path_to_id_mapping, schema_to_pyarrow
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.partitioning import PartitionKey
from pyiceberg.schema import Schema, sanitize_column_names
from pyiceberg.table import TableProperties
from pyiceberg.table.locations import load_location_provider
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.typedef import Record
from pyiceberg.utils.concurrent import ExecutorFactory
from pyiceberg.utils.properties import property_as_int

from airflow_incload.targets.iceberg import files, specs, statistics
from airflow_incload.targets.iceberg.catalog import CatalogEntry
from airflow_incload.targets.lake.commit import peak_row_bytes, row_group_size, varied_columns


def write(entry: CatalogEntry, metadata: TableMetadata, rows: pa.Table) -> list[DataFile]:
    """Write one file for each partition that the rows belong to."""
    group_size = row_group_size(peak_row_bytes(rows))

    def write_file(key: PartitionKey | None, part: pa.Table) -> DataFile:
        return entry.renewing(partial(_write_file, metadata, part, key, group_size))

    if not metadata.spec().fields:
        return [write_file(None, rows)]
    pool = ExecutorFactory.get_or_create()
    writes = [pool.submit(write_file, key, part) for key, part in specs.divided(metadata, rows)]
    return [each.result() for each in writes]


def _parquet_options(properties: Mapping[str, str]) -> dict[str, Any]:
    def number(name: str) -> int | None:
        return property_as_int(dict(properties), name)

    codec = properties.get(TableProperties.PARQUET_COMPRESSION, TableProperties.PARQUET_COMPRESSION_DEFAULT)
    return {
        "compression": "none" if codec == "uncompressed" else codec,
        "compression_level": number(TableProperties.PARQUET_COMPRESSION_LEVEL),
        "data_page_size": number(TableProperties.PARQUET_PAGE_SIZE_BYTES),
        "dictionary_pagesize_limit": number(TableProperties.PARQUET_DICT_SIZE_BYTES),
        "store_decimal_as_integer": True,  # Iceberg's specification requires it
        "data_page_version": "1.0",  # with version 2, booleans are run-length encoded
    }


def has_run_length_booleans(footer: pq.FileMetaData) -> bool:
    """Whether booleans are run-length encoded, which Spark's vectorised reader cannot read.

    Every column lists RLE for its NULL flags, so the test is that PLAIN is missing.
    """
    groups = map(footer.row_group, range(footer.num_row_groups))
    columns = (group.column(index) for group in groups for index in range(group.num_columns))
    return any(column.physical_type == "BOOLEAN" and "PLAIN" not in column.encodings for column in columns)


def _write_file(
    metadata: TableMetadata, rows: pa.Table, key: PartitionKey | None, group_size: int, io: FileIO
) -> DataFile:
    schema = sanitize_column_names(metadata.schema())
    rows = _with_field_ids(rows, schema)
    locations = load_location_provider(metadata.location, metadata.properties)
    output = io.new_output(locations.new_data_location(f"{files.new_id(metadata)}.parquet", key))
    options = _parquet_options(metadata.properties)
    options["write_statistics"] = statistics.boundable_paths(rows, schema)
    options["use_dictionary"] = list(parquet_path_to_id_mapping(schema).keys() - varied_columns(rows))
    with output.create(overwrite=True) as stream, pq.ParquetWriter(stream, rows.schema, **options) as writer:
        writer.write_table(rows, group_size)
    return DataFile.from_args(
        content=DataFileContent.DATA,
        file_path=output.location,
        file_format=FileFormat.PARQUET,
        partition=key.partition if key else Record(),
        file_size_in_bytes=len(output),
        **statistics.of_new_file(rows, writer.writer.metadata, schema, metadata.properties),
    )


def _with_field_ids(rows: pa.Table, schema: Schema) -> pa.Table:
    """Give the columns the schema's names and ids, without copying their values."""
    fields = []
    columns = []
    for field, values in zip(schema_to_pyarrow(schema), rows.columns, strict=True):
        if pa.types.is_nested(field.type):
            values = pa.chunked_array([chunk.view(field.type) for chunk in values.chunks], field.type)
        fields.append(field.with_type(values.type))
        columns.append(values)
    return pa.table(columns, schema=pa.schema(fields))
