"""The keys of a pipeline file."""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import date, datetime, timedelta
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, WrapValidator, model_validator

from airflow_incload.core.modes import Deletes, Mode, OnSchemaChange
from airflow_incload.core.naming import Naming
from airflow_incload.core.partition import Action, Level

MAX_TASKS = 8
IMPORT_PATH = r"^\w+(\.\w+)*[.:]\w+$"


def _or_object(accepts: Callable[[Any], bool]) -> WrapValidator:
    """Lets through what a Python author gives in place of the text."""
    return WrapValidator(lambda value, check: value if accepts(value) else check(value))


def _as_text(value: Any) -> Any:
    """Python's durations, times and paths, as a file spells them."""
    match value:
        case timedelta():
            return f"{value.total_seconds():f}s"
        case date():
            return str(value)
        case os.PathLike():
            return os.fspath(value)
        case list() | tuple():
            return list(map(_as_text, value))
    return value


def connection(value: Any) -> Any:
    """Text alone is a URL or a connection id."""
    return {"url" if "://" in value else "conn_id": value} if isinstance(value, str) else value


AnyCase = BeforeValidator(lambda value: value.strip().lower().replace("-", "_") if isinstance(value, str) else value)
Names = Annotated[
    list[str],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value, json_schema_input_type=list[str] | str),
]
LoadMethod = Annotated[
    Literal["upsert", "append", "append_new", "append_higher", "replace", "history"],
    AnyCase,
    _or_object(lambda value: isinstance(value, Mode)),
]
Keys = Annotated[Names, Field(validation_alias=AliasChoices("primaryKeys", "primary_key", "keys"))]


def _also(*spellings: str, default: Any = None) -> Any:
    """A key that has Python's name for it too."""
    return Field(default, validation_alias=AliasChoices(*spellings))


class Block(BaseModel):
    model_config = ConfigDict(
        extra="forbid", coerce_numbers_to_str=True, use_attribute_docstrings=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _from_python(cls, given: Any) -> Any:
        return {key: _as_text(value) for key, value in given.items()} if isinstance(given, dict) else given


class TargetBlock(Block):
    conn_id: str | None = None
    url: str | None = None
    """A SQLAlchemy URL, or duckdb:///file."""
    delta: str | None = None
    """The folder that holds the Delta tables."""
    iceberg: bool | dict[str, Any] = False
    """The properties of an Iceberg catalog, or true for those of conn_id."""
    schema_: str | None = Field(None, alias="schema")
    ledger_schema: str | None = None
    storage_options: dict[str, str] | None = None
    portable: bool = False


class PartitionBlock(Block):
    mode: Annotated[Action, AnyCase] = "new"
    name: str | None = None
    column: str | None = None
    value: str | None = None
    range: tuple[str, str] | None = None


class RetentionBlock(Block):
    column: str | None = None
    keep: str | None = None
    """A duration such as 365d, or the first date to keep."""
    keep_partitions: str | None = None
    """A count, or a duration."""
    keep_log: str | None = None
    allow_empty: bool = False


class CompactBlock(Block):
    min_interval: str | None = None
    full: bool = False


class MetadataBlock(Block):
    keys: Keys


class TableOptions(Block):
    """The keys that suit many tables."""

    replication_method: Annotated[Literal["incremental", "full_table", "log_based"], AnyCase] | None = None
    replication_key: str | None = _also("replication_key", "cursor")
    """The cursor."""
    replication_value: str | None = _also("replication_value", "initial_value")
    """Where the first run starts, inclusive."""
    keys: Keys = Field(default_factory=list)
    load_method: LoadMethod | None = _also("load_method", "mode")
    source: dict[str, Any] = Field(default_factory=dict)
    """Laid over the file's source, for this table."""
    where: str | None = None
    columns: Names | None = None
    exclude_columns: Names = Field(default_factory=list)
    rename: dict[str, str] = Field(default_factory=dict)
    types: dict[str, str] = Field(default_factory=dict)
    mask: dict[str, Annotated[Literal["hash", "redact"], AnyCase]] = Field(default_factory=dict)
    naming: Annotated[Naming, AnyCase] | None = None
    """For the target's columns, and for its table unless target_table is set."""
    loaded_at: bool = False
    """Add _incload_loaded_at, the time at which a row was last written."""
    transform: Annotated[str, Field(pattern=IMPORT_PATH), _or_object(callable)] | None = None
    """The import path of a function from DataFrame to DataFrame."""
    pre_sql: Names = Field(default_factory=list)
    post_sql: Names = Field(default_factory=list)
    lookback: str | None = None
    recheck: bool | str | None = None
    """How long late rows are looked for, such as 3d, or false."""
    cursor_timezone: str | None = None
    shards: int = Field(default=1, ge=1)
    ignore_case: bool = False
    keep_duplicates: bool = False
    higher_fields: Names = Field(default_factory=list)
    allow_empty: bool = False
    discard_edits: bool = False
    partition: PartitionBlock | None = None
    level: Annotated[Level, AnyCase] | None = None
    partition_by: Names = Field(default_factory=list)
    """A new Iceberg table's partition spec, such as day(updated_at)."""
    max_rejects: int | float = 0
    deletes: Annotated[Deletes, AnyCase] | None = None
    max_delete_share: float | None = None
    on_schema_change: Annotated[OnSchemaChange, AnyCase] = "evolve"
    track_changes: bool = False
    show_rows: bool = False
    retention: RetentionBlock | None = None
    compact: Annotated[
        CompactBlock | None,
        BeforeValidator(
            lambda value: ({} if value else None) if isinstance(value, bool) else value,
            json_schema_input_type=CompactBlock | bool,
        ),
    ] = None


class TableBlock(TableOptions):
    name: str
    """The source table or a pattern of names, and the target table unless target_table is set."""
    target_table: str | None = None
    query: str | None = None
    stream: str | None = None


class MatchedTable(TableBlock):
    """A table that a pattern found. Its name comes from the database, and is never a template."""


Entry = Annotated[
    TableBlock,
    BeforeValidator(
        lambda value: {"name": value} if isinstance(value, str | int) else value,
        json_schema_input_type=TableBlock | str,
    ),
]


class PipelineFile(Block):
    """A pipeline of airflow-incload."""

    name: str = Field(pattern=r"^[\w.-]{1,200}$")
    """The DAG id."""
    description: str | None = None
    owner: str | None = None
    tags: Names = Field(default_factory=list)
    schedule: str | None = None
    """A cron expression, or a preset such as @hourly."""
    timezone: str | None = None
    """Of the schedule and the start date, such as Europe/Paris."""
    start_date: datetime | None = None
    retries: int = Field(2, ge=0)
    retry_delay: str | None = None
    """A duration such as 5m."""
    timeout: str | None = _also("timeout", "execution_timeout")
    """The longest that one try of a task may take, such as 2h."""
    pool: str | None = None
    queue: str | None = None
    on_failure_callback: str | None = Field(None, pattern=IMPORT_PATH)
    """The import path of a function that takes the context of a failed task."""
    max_tasks: int = Field(MAX_TASKS, ge=1, le=1024)
    """The most tasks that the tables are shared among."""
    source: Annotated[dict[str, Any], BeforeValidator(connection, json_schema_input_type=dict[str, Any] | str)]
    """conn_id or url for a database, path for files, or http; and that source's other arguments."""
    target: Annotated[TargetBlock, BeforeValidator(connection, json_schema_input_type=TargetBlock | str)]
    mask_key: str | None = Field(None, repr=False)
    """The secret behind mask: hash."""
    mask_conn_id: str | None = None
    """A connection whose password is that secret."""
    load_method: LoadMethod = _also("load_method", "mode", default="upsert")
    defaults: TableOptions = Field(default_factory=TableOptions)
    tables: list[Entry] = Field(min_length=1)
    exclude_tables: Names = Field(default_factory=list)
    """Names or patterns that the patterns under tables leave out."""
    metadata: dict[str, MetadataBlock] = Field(default_factory=dict)
