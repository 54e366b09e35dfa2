"""Partitions: the load mode that fills them, what is known of each, and which loads may go into one."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal

from airflow_incload.core.arguments import check_choice
from airflow_incload.core.batch import Header
from airflow_incload.core.errors import ConfigError, RefusedError, SchemaError
from airflow_incload.core.modes import Mode
from airflow_incload.core.schema import ColumnType
from airflow_incload.core.stored import Value

Action = Literal["new", "append", "overwrite"]
Level = Literal["managed", "registered", "addressed"]

PARTITION = "_incload_partition"
"""The column that holds a row's partition, unless partitions are ranges of one of its own columns."""
LONGEST_NAME = 180


@dataclass(frozen=True)
class Slice:
    """The rows in which a column has one value, or lies from ``start`` up to but not including ``end``."""

    column: str
    value: str | None = None
    start: str | None = None
    end: str | None = None

    def __post_init__(self) -> None:
        has_value = self.value is not None
        has_range = self.start is not None and self.end is not None
        if has_value == has_range:
            raise ConfigError(f"A partition by {self.column} needs either a value or a range with both its ends.")

    @classmethod
    def of(cls, column: str | None, value: Any, range_: Sequence[Any] | None) -> Slice | None:
        if column is None:
            if value is not None or range_ is not None:
                raise ConfigError("A partition's value or range needs its column.")
            return None
        if range_ is not None and (isinstance(range_, str) or len(range_) != 2):
            raise ConfigError(f"A partition's range is {range_!r}. Give (start, end).")
        start, end = range_ or (None, None)
        # As text, so that the same slice is equal however it was typed.
        return cls(column, *(None if given is None else str(given) for given in (value, start, end)))

    def __str__(self) -> str:
        if self.value is None:
            return f"{self.column}={self.start}..{self.end}"
        return f"{self.column}={self.value}"


@dataclass(frozen=True, kw_only=True)
class IntoPartition(Mode):
    """Load into a partition. This is ``PartitionLoadOperator``'s mode, for the one-task operator.

    :param action: ``"new"`` makes a partition, ``"append"`` adds to one and ``"overwrite"`` replaces one.
    :param partition: The partition's name. By default a new one is named for the run's time, and the other actions take
        the latest partition.
    :param level: ``"managed"`` stores rows and profile, ``"registered"`` only counts and profile, and ``"addressed"``
        only the schema.
    :param slice: The column and its value or range, as ``PartitionLoadOperator`` and pipeline files set them. It names
        the partition by default.
    :param allow_empty: Let a batch with no rows overwrite a partition.
    """

    needs_keys = False
    appends = True
    name = "partition"

    action: Action = "new"
    partition: str | None = None
    level: Level = "managed"
    slice: Slice | None = None
    allow_empty: bool = False

    def __post_init__(self) -> None:
        check_choice("The partition's mode", self.action, Action)
        check_choice("level", self.level, Level)
        if self.level == "addressed" and self.action != "new":
            raise ConfigError(f"An addressed partition has only a schema, so there is nothing to {self.action}.")
        if self.partition is not None and not 0 < len(self.partition) <= LONGEST_NAME:
            raise ConfigError(f"A partition's name has from 1 to {LONGEST_NAME} characters.")

    @property
    def reads_everything(self) -> bool:
        return self.action == "overwrite"

    @property
    def stores_rows(self) -> bool:
        return self.level == "managed"

    def rendered(self, render: Callable[[Any], Any]) -> IntoPartition:
        def text(template: str | None) -> str | None:
            return None if template is None else str(render(template))

        slice_ = self.slice
        if slice_:
            slice_ = Slice(slice_.column, text(slice_.value), text(slice_.start), text(slice_.end))
        return replace(self, partition=text(self.partition), slice=slice_)

    @property
    def label(self) -> str:
        return f"partition_{self.action}"


@dataclass(frozen=True)
class ColumnProfile:
    rows: int
    nulls: int
    min: Value
    max: Value
    distinct: int
    """An estimate of the number of distinct values."""
    sketch: str = field(repr=False)


@dataclass(frozen=True)
class Partition:
    name: str
    level: Level
    created_at: datetime
    updated_at: datetime
    idempotency_key: str
    """The idempotency key of the task that made the partition. That task's retries may load into it again."""
    columns: dict[str, ColumnType]
    read_at: datetime
    slice: Slice | None = None
    rows: int = 0
    lost: int = 0
    """How many of the rows that its loads brought were later found to be missing from the table."""
    bad: int = 0
    ugly: int = 0
    profile: dict[str, ColumnProfile] = field(default_factory=dict)
    sample: tuple[dict[str, Any], ...] = ()


def choose_name(mode: IntoPartition, run_time: datetime, latest: str | None) -> str:
    if mode.partition:
        return mode.partition[:LONGEST_NAME]
    if mode.slice:
        return str(mode.slice)[:LONGEST_NAME]
    if mode.action != "new" and latest:
        return latest
    return run_time.isoformat().replace("+00:00", "Z")


def check_entry(table: str, mode: IntoPartition, header: Header, existing: Partition | None) -> None:
    """Refuse a load that must not go into the partition."""
    has_all_rows = header.reading.complete and not header.reading.deduped
    if mode.action == "overwrite" and not (has_all_rows or header.window):
        raise RefusedError(
            f"{table}: this batch has only what changed ({header.reading.range}), so overwriting a partition with it "
            "would lose rows. Extract with full=True or a backfill range, and no dedupe; nothing was loaded."
        )
    if existing is None:
        return
    about = f"{table}: the partition {existing.name}"
    if mode.action == "new" and existing.idempotency_key != header.idempotency_key:
        raise RefusedError(f"{about} exists already. Append to it or overwrite it; nothing was loaded.")
    if existing.level != mode.level:
        raise RefusedError(f"{about} is {existing.level}, but this load is {mode.level}; nothing was loaded.")
    if existing.slice != mode.slice:
        raise RefusedError(f"{about} covers other rows ({existing.slice or 'by name'}); nothing was loaded.")
    if mode.action == "overwrite":
        return
    for column in header.schema.columns:
        had = existing.columns.get(column.name, column.type)
        if had != column.type and not (column.type.inferred and had.accepts(column.type)):
            raise SchemaError(
                f"{about} has {column.name} as {had}, but this batch has it as {column.type}. "
                "Load it into a new partition, or overwrite this one; nothing was loaded."
            )


def expired(partitions: Sequence[Partition], keep: int | datetime) -> list[Partition]:
    """The partitions to delete: all but the latest ``keep`` or, if ``keep`` is a time, those last loaded before it."""
    if isinstance(keep, datetime):
        return [partition for partition in partitions if partition.updated_at < keep]
    are_dated = all(re.match(r"\d{4}-\d\d-\d\d", _first_value(partition)) for partition in partitions)
    if are_dated:  # a backfilled day is still old
        return sorted(partitions, key=_first_value, reverse=True)[keep:]
    return sorted(partitions, key=lambda partition: partition.created_at, reverse=True)[keep:]


def _first_value(partition: Partition) -> str:
    """The start of the partition's range, or its one value. Empty if it has only a name."""
    if partition.slice is None:
        return ""
    return partition.slice.start or partition.slice.value or ""
