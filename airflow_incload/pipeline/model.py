"""The keys of a pipeline file."""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import date, datetime, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, WrapValidator, model_validator

from airflow_incload.core.load_options import Deletes, OnSchemaChange
from airflow_incload.core.modes import BY_NAME, Mode
from airflow_incload.core.naming import Naming, is_pattern
from airflow_incload.core.partition import Action, Level
from airflow_incload.core.reading import OnRewrite
from airflow_incload.core.schema import TableName
from airflow_incload.core.treatments import WhenNew

MAX_TASKS = 8
NOT_SQL = frozenset({"http", "path", "type"})
"""A source with one of these keys is an API, files, or another package's."""
IMPORT_PATH = r"^\w+(\.\w+)*[.:]\w+$"


def _or_object(accepts: Callable[[Any], bool]) -> WrapValidator:
    """Accept an object, such as a mode or a function, that a Python author gives in place of the text."""
    return WrapValidator(lambda value, check: value if accepts(value) else check(value))


def _as_text(value: Any) -> Any:
    """Convert Python's durations, times and paths to the text that a pipeline file would have."""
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
    """Expand plain text into a block with a ``url`` or a ``conn_id``."""
    if not isinstance(value, str):
        return value
    return {"url": value} if "://" in value else {"conn_id": value}


def _flag_as_block(value: Any) -> Any:
    """``true`` is a block with the default options, and ``false`` is no block."""
    if not isinstance(value, bool):
        return value
    return {} if value else None


AnyCase = BeforeValidator(lambda value: value.strip().lower().replace("-", "_") if isinstance(value, str) else value)
Names = Annotated[
    list[str],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value, json_schema_input_type=list[str] | str),
]
if TYPE_CHECKING:  # a type checker takes only a Literal that is spelt out
    ModeName = str
else:
    ModeName = Literal[*BY_NAME]
LoadMethod = Annotated[ModeName, AnyCase, _or_object(lambda value: isinstance(value, Mode))]
Keys = Annotated[Names, Field(validation_alias=AliasChoices("primaryKeys", "primary_key", "keys"))]


def _also(*spellings: str, default: Any = None) -> Any:
    """A key with several spellings, one of which is the name of the Python argument."""
    return Field(default, validation_alias=AliasChoices(*spellings))


class Block(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    def values(self, *keys: str) -> dict[str, Any]:
        """Like ``model_dump``, without the 25 ms that building a class's serializer adds to every run."""
        return {key: getattr(self, key) for key in keys or type(self).model_fields}

    @model_validator(mode="before")
    @classmethod
    def _from_python(cls, given: Any) -> Any:
        return {key: _as_text(value) for key, value in given.items()} if isinstance(given, dict) else given


class TargetBlock(Block):
    conn_id: str | None = None
    """The Airflow connection of a database, an Iceberg catalog or a Delta table's object store."""
    url: str | None = None
    """A SQLAlchemy URL, or `duckdb:///file`."""
    ssh_conn_id: str | None = None
    """The SSH connection of a bastion, through which the database is reached."""
    delta: str | None = None
    """The folder that holds the Delta tables."""
    iceberg: bool | dict[str, Any] = False
    """The properties of an Iceberg catalog, or true for those of `conn_id`."""
    schema_: str | None = Field(None, alias="schema")
    """The schema or namespace of the tables. It is made if it is missing."""
    ledger_schema: str | None = None
    """The schema of the ledger. By default it goes beside the tables."""
    storage_options: dict[str, str] | None = None
    """The options of a Delta table's object store, as `deltalake` takes them."""
    portable: bool = False
    """Use SQLAlchemy alone, even for a database that has a faster engine."""


class InstalledTargetBlock(TargetBlock):
    """Its other keys are the arguments of that type."""

    model_config = ConfigDict(extra="allow")

    type: str
    """The name under which an installed package declares its target."""


def _target(value: Any) -> Any:
    if isinstance(value, dict) and "type" in value:
        return InstalledTargetBlock.model_validate(value)
    return connection(value)


class PartitionBlock(Block):
    mode: Annotated[Action, AnyCase] = "new"
    """`new` makes a partition, `append` adds to one and `overwrite` replaces one."""
    name: str | None = None
    """The partition's name. By default the run's time for a new one, and otherwise the latest partition."""
    column: str | None = None
    """Partition by this column, with `value` or `range`."""
    value: str | None = None
    """The value that `column` has in this partition."""
    range: tuple[str, str] | None = None
    """The start and the end between which `column` lies in this partition."""


class RetentionBlock(Block):
    column: str | None = None
    """The date or timestamp that gives a row's age."""
    keep: str | None = None
    """A duration such as `365d`, or the first date to keep."""
    keep_partitions: str | None = None
    """How many partitions to keep, or for how long."""
    keep_log: str | None = None
    """How long to keep the table's load log and events."""
    allow_empty: bool = False
    """Go on even if no row would be left."""


class CompactBlock(Block):
    min_interval: str | None = None
    """Do nothing if the table was compacted more recently than this."""
    full: bool = False
    """Use the thorough form, which may block readers."""


class MetadataBlock(Block):
    keys: Keys


class TableOptions(Block):
    """The keys of a table that `defaults` may set too."""

    replication_method: Annotated[Literal["incremental", "full_table", "log_based"], AnyCase] | None = None
    """`INCREMENTAL` (the default if there is a cursor), `FULL_TABLE`, or `LOG_BASED` for the change log."""
    replication_key: str | None = _also("replication_key", "cursor")
    """The cursor: a column that grows with each change."""
    replication_value: str | None = _also("replication_value", "initial_value")
    """The cursor value at which the first run starts, inclusive."""
    keys: Keys = Field(default=[])
    """The columns that identify a row, by default its key. If they include the cursor, each version is a row."""
    load_method: LoadMethod | None = _also("load_method", "mode")
    """The table's mode. By default the file's."""
    source: dict[str, Any] = Field(default={})
    """Arguments that override the file's source for this table, such as its own `path`."""
    where: str | None = None
    """A condition on the rows, in the source's SQL."""
    columns: Names | None = None
    """The columns to read. The cursor is always read."""
    child_tables: Names = Field(default=[])
    """Fields of a file's or an API's records whose lists become tables of their own, such as `line_items`."""
    on_rewrite: Annotated[OnRewrite, AnyCase] | None = None
    """What an append does with a file that was rewritten: `replace` its rows, `append` them all or `add_new` ones."""
    exclude_columns: Names = Field(default=[])
    """Columns to leave out. Here and in `mask`, a name may be a pattern such as `*email*` or, in records, a path
    such as `billing.email`."""
    rename: dict[str, str] = Field(default={})
    """New names for columns, such as `{e_mail: email}`."""
    types: dict[str, str] = Field(default={})
    """Types for columns, such as `{zip: text}`."""
    mask: dict[str, Annotated[Literal["hash", "redact"], AnyCase]] = Field(default={})
    """For each column to mask, `hash` or `redact`."""
    new_columns: Annotated[WhenNew, AnyCase] | None = None
    """`hold` leaves out a new column until the file names it, and `add` copies it. By default a table that hides any
    column holds it."""
    allow_columns: Names = Field(default=[])
    """New columns to copy as they are."""
    naming: Annotated[Naming, AnyCase] | None = None
    """`snake_case` renames the columns, and the table unless `target_table` is set."""
    loaded_at: bool = False
    """Add `_incload_loaded_at`, the time at which a load last wrote each row."""
    transform: Annotated[str, Field(pattern=IMPORT_PATH), _or_object(callable)] | None = None
    """The import path of a function from DataFrame to DataFrame."""
    pre_sql: Names = Field(default=[])
    """Statements to run on the target in the load's transaction, before it looks at the table."""
    post_sql: Names = Field(default=[])
    """Statements to run in that transaction after its last write."""
    lookback: str | None = None
    """How far before the watermark each run starts. The default is one minute for times, and otherwise nothing."""
    recheck: bool | str | None = None
    """How long to go on looking for late rows, such as `3d`, or false. The default is a day."""
    audit: bool | str | None = None
    """How often each row is compared with the source and corrected, such as `7d`, or false.

    The default is a day, or a week in a warehouse.
    """
    audit_share: float | None = Field(default=None, ge=0, le=1)
    """The share of the time since the last run that a run may spend on the audit. The default is 0.01."""
    cursor_timezone: str | None = None
    """The zone of a cursor that stores local time."""
    shards: int = Field(default=1, ge=1)
    """Share a large first load among this many tasks. The command uses one."""
    ignore_case: bool = False
    """Match text keys in any letter case, in `upsert` and `append_new`."""
    keep_duplicates: bool = False
    """In `append_new`, add every row of a new key that the batch has more than once."""
    higher_fields: Names = Field(default=[])
    """The columns that `append_higher` compares."""
    allow_empty: bool = False
    """Let an empty source empty the table in `replace`, or overwrite a partition."""
    discard_edits: bool = False
    """Let `replace` drop the table's edits."""
    partition: PartitionBlock | None = None
    """Load into a partition, in place of a `load_method`."""
    level: Annotated[Level, AnyCase] | None = None
    """What a partition stores: `managed` (the default), `registered` or `addressed`."""
    partition_by: Names = Field(default=[])
    """The partitions of a new table in Iceberg or a warehouse, such as `[region, "day(updated_at)"]`."""
    cluster_by: Names = Field(default=[])
    """The columns by which a new table in a warehouse is sorted or clustered. By default its keys."""
    max_rejects: int | float = 0
    """How many rejected rows a load may set aside before it fails: a count, or a share such as 0.01."""
    deletes: Annotated[Deletes, AnyCase] | None = None
    """`hard` removes the rows that are gone from the source, `soft` marks them, and `keep` leaves them. The
    default is `hard` for a change log, and for a table that is read in full and has no `load_method`."""
    max_delete_share: float | None = None
    """The largest share of the table that one load may delete. By default a half, with no limit for a change log."""
    on_schema_change: Annotated[OnSchemaChange, AnyCase] = "evolve"
    """`evolve` follows the source's migrations, such as a new, renamed or retyped column. `fail` refuses any change."""
    track_changes: bool = False
    """Number the rows by load in `_incload_load`, so that other DAGs can read what changed."""
    indexes: bool = False
    """Give the table the plain indexes of its SQL source."""
    show_rows: bool = False
    """Let the DAG's readers see row values in Airflow's UI, and its editors edit them."""
    retention: RetentionBlock | None = None
    """Delete old rows after each load."""
    compact: Annotated[
        CompactBlock | None, BeforeValidator(_flag_as_block, json_schema_input_type=CompactBlock | bool)
    ] = None
    """Reclaim space after each load: true, or a block of options."""


class TableBlock(TableOptions):
    name: str
    """The source table, or a pattern of names."""
    target_table: str | None = None
    """The target table, if its name differs. Tables of two schemas share one only if each names it."""
    query: str | None = None
    """A SELECT statement to read in place of a table."""
    stream: str | None = None
    """A name for the stream. By default it is made from the source and the target."""

    @property
    def is_pattern(self) -> bool:
        return is_pattern(self.name)

    @property
    def source_table(self) -> TableName:
        return TableName.parse(self.source.get("table") or self.name, self.source.get("schema"))


class MatchedTable(TableBlock):
    """A table that a pattern found. Its name comes from the database, and is never a template."""

    @property
    def is_pattern(self) -> bool:
        return False


Entry = Annotated[
    TableBlock,
    BeforeValidator(
        lambda value: {"name": value} if isinstance(value, str | int) else value,
        json_schema_input_type=TableBlock | str,
    ),
]


class PipelineFile(Block):
    """A pipeline of airflow-incload."""

    name: str = Field(pattern=r"^[\w.-]+$", max_length=200)  # a count in the pattern takes 70 ms to compile
    """The DAG id."""
    description: str | None = None
    """The DAG's description in Airflow."""
    owner: str | None = None
    """The owner that Airflow shows."""
    tags: Names = Field(default=[])
    """The DAG's tags, beside `incload`."""
    schedule: str | None = None
    """A cron expression, or a preset such as `@hourly`. The DAG does not catch up, and has one active run."""
    timezone: str | None = None
    """The zone of the schedule and the start date, such as `Europe/Paris`. By default Airflow's."""
    start_date: datetime | None = None
    """The date before which nothing runs."""
    retries: int = Field(2, ge=0)
    """How many more times a failed task is tried."""
    retry_delay: str | None = None
    """The wait before a retry, such as `5m`."""
    timeout: str | None = _also("timeout", "execution_timeout")
    """The longest that one try of a task may take for all its tables, such as `2h`."""
    pool: str | None = None
    """The Airflow pool of each task."""
    queue: str | None = None
    """The Airflow queue of each task."""
    on_failure_callback: str | None = Field(None, pattern=IMPORT_PATH)
    """The import path of a function, which gets the context of each task that fails for good."""
    log_sql: bool = False
    """Log each statement that is sent, without its values."""
    max_tasks: int = Field(MAX_TASKS, ge=1, le=1024)
    """The most tasks that the tables are shared among."""
    source: Annotated[dict[str, Any], BeforeValidator(connection, json_schema_input_type=dict[str, Any] | str)]
    """A source's arguments: `conn_id` or `url` for a database, `path` for files, or `http` with an API's.
    With `type`, they are those of another package's source."""
    target: Annotated[
        TargetBlock, BeforeValidator(_target, json_schema_input_type=TargetBlock | InstalledTargetBlock | str)
    ]
    """Where the tables go. Here and in `source`, text alone is a connection id or a URL. With `type`, the keys are
    the arguments of another package's target."""
    mask_key: str | None = Field(None, repr=False)
    """The secret key of `hash` masks, usually as `${MASK_KEY}`."""
    mask_conn_id: str | None = None
    """A connection whose password is that key."""
    load_method: LoadMethod | None = _also("load_method", "mode")
    """The mode of the tables that set none. The default is `upsert`."""
    defaults: TableOptions = Field(default={}, validate_default=True)
    """A table's keys, for every table that they suit."""
    tables: list[Entry] = Field(min_length=1)
    """Names, patterns, and entries with a table's keys."""
    exclude_tables: Names = Field(default=[])
    """Names or patterns that the patterns under `tables` leave out."""
    new_tables: Annotated[WhenNew, AnyCase] | None = None
    """`hold` leaves out a table that a pattern finds until it has an entry, and `add` copies it. By default it is held
    if it has a column whose name the file hides elsewhere."""
    metadata: dict[str, MetadataBlock] = Field(default={})
    """Another place for keys, as `{<table>: {primary_key: ...}}`."""

    @cached_property
    def patterns(self) -> list[TableBlock]:
        return [entry for entry in self.tables if entry.is_pattern]

    def reads_a_table(self, entry: TableBlock) -> bool:
        """Whether the entry reads a database table. For a query, a file or an API, its name is only the target's."""
        return not (entry.query or NOT_SQL & {*self.source, *self.defaults.source, *entry.source})
