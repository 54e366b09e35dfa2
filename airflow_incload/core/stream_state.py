"""What the ledger knows of a stream."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from airflow_incload.core import modes, stored
from airflow_incload.core.children import ChildTable
from airflow_incload.core.cursor import Cursor
from airflow_incload.core.facts import Delivered, Origin, Sentinel
from airflow_incload.core.run import Caller, TaskKey
from airflow_incload.core.schema import ColumnType, Kind
from airflow_incload.core.source_table import SourceColumn, SourceTable
from airflow_incload.core.stored import Value
from airflow_incload.core.stream import Stream
from airflow_incload.core.sweep import Aim, AuditState, FirstLoad, Progress, Sweep
from airflow_incload.core.treatments import Treatments
from airflow_incload.core.watermark import Position


@dataclass(frozen=True)
class SavedMode:
    """The mode of a stream's last load."""

    label: str
    fields: dict[str, Any] = field(default_factory=dict)
    stores_rows: bool = True

    @classmethod
    def of(cls, mode: modes.Mode) -> SavedMode:
        return cls(mode.label, modes.mode_fields(mode), mode.stores_rows)

    def recall(self) -> modes.Mode | None:
        return modes.recall_mode(self.label, self.fields)

    @property
    def end_column(self) -> str:
        mode = self.recall()
        return mode.end_column if mode else modes.DELETED_AT

    @property
    def updates_in_place(self) -> bool:
        mode = self.recall()
        return mode is not None and mode.updates_in_place


@dataclass(frozen=True)
class SavedSchema:
    """The columns of a stream's last batch that had any."""

    columns: dict[str, ColumnType] = field(default_factory=dict)
    """The source's types at the last load."""
    first_columns: tuple[str, ...] = ()
    """The columns that all of this stream's rows were loaded with."""
    keys: tuple[str, ...] = ()
    cursor: str | None = None
    cursor_kind: Kind | None = None
    renamed: dict[str, str] = field(default_factory=dict)
    """See ``Reading.renamed``."""
    children: tuple[ChildTable, ...] = ()
    """Its child tables, as the last load read them."""

    @property
    def typed_cursor(self) -> Cursor | None:
        return Cursor(self.cursor, self.cursor_kind) if self.cursor and self.cursor_kind else None


@dataclass(frozen=True)
class SavedDeletes:
    """What a stream does with the rows that its source no longer has, and which of them the table may still hold."""

    how: str | None = None
    """``hard`` or ``soft``, or None if the stream does not follow deletes."""
    keeps_rows: bool = False
    """The author wants the rows that are gone from the source to stay, so a repair leaves them too."""
    may_have_marked_rows: bool = True
    """False once a load with hard deletes has removed the rows that soft deletes had marked."""
    follows_filter: bool = False
    """False if the last load was by an older release, which kept rows that had left the filter."""
    has_one_filter: bool = True
    """False once the filter of a stream that its author named has changed."""


@dataclass(frozen=True)
class SavedTransform:
    """What transforms have done to a stream's rows."""

    is_used: bool = False
    """The last load had a transform."""
    derived: tuple[str, ...] = ()
    """The columns that a transform has ever made or changed."""
    knows_derived: bool = True
    """False if ``derived`` is incomplete because rows were loaded in format 1. A full read makes it true."""


@dataclass(frozen=True)
class Sharing:
    """How a stream shares its table with other sources, and with rows that no load wrote."""

    owner: str = ""
    """The ``_incload_stream`` value of its rows in a table with several sources. Empty in a state of format 1."""
    exclusive: bool = False
    """The target refuses a second source."""
    took_over: bool = False
    """The table had rows before any stream loaded it, so a person chose its column names and its key."""
    found_rows: bool = False
    """The table already had rows of no known source at this stream's first load."""
    shares_keys: bool = False
    """The stream has delivered a key that another source had."""
    knows_shared_keys: bool = False
    """Whether the table's state lists all shared keys.

    After loads that did not record them, it is False until a full read.
    """


@dataclass(frozen=True)
class StreamState:
    """What the ledger knows of a stream."""

    stream: Stream
    definition: str
    revision: str
    """Changes with every write to this state."""
    load_id: str
    """The load that last set the position."""
    position: Position
    read_at: datetime
    """When the latest read that was loaded began, by the source's clock."""

    # How it loads.
    mode: SavedMode
    deletes: SavedDeletes = SavedDeletes()
    transform: SavedTransform = SavedTransform()
    rules: Treatments | None = None
    """The column rules that the stream's rows were loaded with."""
    loaded_by: TaskKey = field(default_factory=TaskKey)

    # Its source and its table.
    origin: Origin | None = None
    source_table: SourceTable | None = None
    """A SQL source's table at the last load. None before format 3."""
    schema: SavedSchema = field(default_factory=SavedSchema)
    computed: tuple[str, ...] = ()
    """The columns that the target sets by itself, as in a trigger."""
    blocked_changes: tuple[str, ...] = ()
    """The schema changes that a view blocks, each with the statements that would make it."""
    sharing: Sharing = Sharing()
    retired: bool = False
    """Another filter or query on the same source has taken over this stream's rows."""

    # What it has loaded.
    sentinels: tuple[Sentinel, ...] = ()
    """The latest first. Empty if the stream has no rows in the table."""
    highest: Value = None
    """The highest cursor ever loaded."""
    changed_by: str | None = None
    """The load that last changed its rows, which an asset event must announce."""
    delivered: Delivered | None = None
    corrected: tuple[str, ...] = ()
    """The digests of rows that someone corrected or dismissed before format 3. Those formats kept only the digest."""

    # How far the table is known to agree with the source.
    first_load: FirstLoad | None = None
    """Set until a first load in ranges ends.

    Until then the table is hidden, and ``position`` is where the next ordinary load will start.
    """
    sweep: Sweep | None = None
    """The sweep that must finish before the table has everything up to ``position``."""
    audit: AuditState = field(default_factory=AuditState)
    verified_at: datetime | None = None
    """Since this time, every row has been loaded or found equal to the source's."""

    def was_loaded_by(self, caller: Caller) -> bool:
        return self.loaded_by == caller.task_key

    def stored_name(self, column: str) -> str:
        """The name under which a column of the source was loaded. Empty if the column rules left it out."""
        name = self.rules.of(column).name if self.rules else column
        return next((new for new, old in self.schema.renamed.items() if old == name), name or "")

    def recorded_table(self, current: SourceTable) -> SourceTable:
        """The source's table at the last load. A state that did not record it still knows the columns' types."""
        if self.source_table:
            return self.source_table
        if self.transformed or not self.schema.columns:
            return current
        rules = self.rules or Treatments()
        source_names = rules.source_names
        columns = []
        for stored_name, type_ in self.schema.columns.items():
            name = source_names.get(stored_name, stored_name)
            column = current.by_name.get(name) or SourceColumn(name)
            columns.append(replace(column, type=type_) if rules.of(name).keeps_values else column)
        return replace(current, columns=tuple(columns))

    @property
    def transformed(self) -> bool:
        return self.transform.is_used

    @property
    def catching_up(self) -> Progress | None:
        """The progress of the first load or catch-up that is under way, if any."""
        if self.first_load:
            return self.first_load
        if self.sweep and self.sweep.aim is Aim.CATCH_UP:
            return self.sweep
        return None

    @property
    def owner_name(self) -> str:
        """The owner, or the stream's own name for a state of format 1, which has none."""
        return self.sharing.owner or self.stream.name

    @property
    def may_hold_left_rows(self) -> bool:
        """Whether the stream follows deletes, but may have kept rows that have left its filter."""
        return bool(self.deletes.how and self.stream.source.scope) and not self.deletes.follows_filter

    @property
    def mode_class(self) -> type[modes.Mode]:
        """The class of the last load's mode.

        For a partition it is the base ``Mode``, so use ``StreamState.appends`` and not ``mode_class.appends``.
        """
        return modes.BY_NAME.get(self.mode.label, modes.Mode)

    @property
    def appends(self) -> bool:
        """Whether its mode adds rows without matching them on a key."""
        return self.mode_class.appends or self.mode.label.startswith("partition")

    @property
    def reads_whole_rows(self) -> bool:
        return self.origin.whole_rows if self.origin else not self.stream.source.is_query

    @property
    def watermark_kind(self) -> Kind | None:
        if tagged := stored.tag(self.position.watermark):
            return Kind(tagged["type"])
        return self.schema.cursor_kind


def last_read(states: Iterable[StreamState]) -> StreamState | None:
    """The state of the stream that has read its source most recently."""
    return max(states, key=lambda state: state.read_at, default=None)
