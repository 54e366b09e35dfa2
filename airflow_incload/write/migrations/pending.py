"""Works out the changes that a table needs after a migration of its source. It writes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from airflow_incload.core.batch import Header
from airflow_incload.core.errors import RefusedError, TransientError
from airflow_incload.core.layout import refuse_changes
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.core.ownership import Ownership
from airflow_incload.core.schema import TEXT, Column, ColumnType, Kind, Schema
from airflow_incload.core.source_table import ChangeKind, SchemaChange, changes_between
from airflow_incload.core.stream_state import StreamState, last_read
from airflow_incload.engines import statements
from airflow_incload.write.blocked import to_run
from airflow_incload.write.read_context import TableRecords
from airflow_incload.write.renames import Rename, renames_since, stored_name
from airflow_incload.write.target_table import TargetTable

_INCOMPATIBLE = (ChangeKind.RENAMED, ChangeKind.REPLACED, ChangeKind.CONVERTED, ChangeKind.REKEYED)


@dataclass(frozen=True)
class Conversion:
    """A change of type that needs more than widening the table's column."""

    old: Column
    new: Column
    is_lossless: bool
    """The source has only widened the column, so a cast keeps every value."""


@dataclass(frozen=True)
class Pending:
    target: TargetTable
    header: Header
    options: LoadOptions
    records: TableRecords
    state: StreamState
    """The stream's own state or, for a new stream, the latest state of the same source."""
    existing: Schema
    changes: Sequence[SchemaChange]
    is_shared: bool
    """Another source has rows in the table."""

    @classmethod
    def of(cls, target: TargetTable, header: Header, options: LoadOptions, records: TableRecords) -> Pending | None:
        """The pending migration. None if the source has not changed since the last load, or this batch is older."""
        table = header.source_table
        states = records.states
        own = states.get(header.stream.name)
        if table is None or records.existing is None or not header.schema.columns or not options.mode.stores_rows:
            return None
        others = [state for state in states.values() if state is not own]
        ownership = Ownership.of(header, target.ledger.db.run.caller, own, others)
        state = own or last_read(ownership.same_source)
        if state is None or state.source_table == table:
            return None
        recorded = state.recorded_table(table)
        if state is own and state.revision != header.start.revision and state.read_at > header.reading.read_at:
            _refuse_outdated(target, changes_between(table, recorded))
            return None
        changes = changes_between(recorded, table)
        return cls(target, header, options, records, state, records.existing, changes, bool(ownership.other_sources))

    @property
    def is_resync(self) -> bool:
        return self.state.position.is_resync

    @property
    def has_all_rows(self) -> bool:
        return not self.header.is_one_off and (self.header.reading.complete or self.header.start.needs_all_rows)

    @cached_property
    def renames(self) -> list[Rename]:
        renames = renames_since(self.state, self.header, self.existing)
        return [each for each in renames if each.old_stored != each.new_stored]

    @cached_property
    def new_names(self) -> dict[str, str]:
        return {each.old_stored: each.new_stored for each in self.renames}

    @property
    def uncommitted_renames(self) -> str:
        """The statements for the renames, if a failed load undoes them. A person must run them before any others."""
        db = self.target.ledger.db
        table = statements.table(self.target.name)
        if not db.can.transactional_ddl:
            return ""
        columns = ((self.existing.find(old), new) for old, new in self.new_names.items())
        return to_run([db.catalog.rename_statement(table, column.name, new) for column, new in columns if column])

    @cached_property
    def renamed(self) -> Schema:
        """The table once its columns are renamed."""
        names = self.new_names
        columns = tuple(replace(each, name=names.get(each.name, each.name)) for each in self.existing.columns)
        return Schema(columns, tuple(names.get(name, name) for name in self.existing.key))

    @property
    def old_keys(self) -> list[str]:
        return [self.new_names.get(name, name) for name in self.state.schema.keys]

    def _changed(self, *events: ChangeKind) -> list[Column]:
        """The batch's columns that have had one of these changes."""
        names = (stored_name(self.header, each.column) for each in self.changes if each.event in events)
        return [column for name in names if (column := self.header.schema.find(name))]

    @property
    def replaced(self) -> set[str]:
        """The column names that the source has given to another column, while the table has the old column's values."""
        return {column.name for column in self._changed(ChangeKind.REPLACED)}

    def store_type(self, column: Column, index_width: int = 0) -> ColumnType:
        db = self.target.ledger.db
        enums = db.catalog.enum_types(self.target.name, self.renamed, [column])
        return enums.get(column.type) or db.dialect.store_type(column.type, index_width).without_limit

    @cached_property
    def conversions(self) -> list[Conversion]:
        found = map(self._conversion, self._changed(ChangeKind.WIDENED, ChangeKind.CONVERTED))
        return [each for each in found if each and (each.is_lossless or self.has_all_rows)]

    def _conversion(self, incoming: Column) -> Conversion | None:
        stored = self.renamed.find(incoming.name)
        if stored is None or stored.generated or stored.type.inferred or incoming.type.inferred:
            return None
        loaded = {self.new_names.get(name, name): type_ for name, type_ in self.state.schema.columns.items()}
        in_table = stored.type
        now = incoming.type
        before = loaded.get(incoming.name, stored.type)
        wanted = self.store_type(incoming, len(self.old_keys) if stored.name in self.old_keys else 0)
        if before == now or in_table.holds(wanted) or in_table.holds(now) or before.holds(now):
            return None
        is_owners_choice = in_table.kind is not self.target.ledger.db.dialect.store_type(before).kind
        if is_owners_choice and in_table.accepts(now):
            return None
        if not now.holds(before):
            return Conversion(stored, replace(stored, type=wanted), is_lossless=False)
        if in_table.holds(TEXT) and in_table.accepts(now):  # it keeps such values as text, whatever their size
            return None
        if wanted.holds(in_table):  # the load itself widens it
            return None
        return Conversion(stored, replace(stored, type=self._covering(in_table, wanted)), is_lossless=True)

    def _covering(self, in_table: ColumnType, wanted: ColumnType) -> ColumnType:
        """A type that holds both, for a column that is wider than the source's in one way and narrower in another."""
        if in_table.element and wanted.element and not wanted.element.holds(in_table.element):
            both = ColumnType(Kind.OTHER, element=self._covering(in_table.element, wanted.element))
            stored = self.target.ledger.db.dialect.store_type(both)
            return stored if stored.element else wanted
        if not (in_table.kind is wanted.kind is Kind.DECIMAL and in_table.size and wanted.size):
            return wanted
        scale = max(in_table.scale or 0, wanted.scale or 0)
        both = ColumnType(Kind.DECIMAL, max(in_table.whole_digits, wanted.whole_digits) + scale, scale)
        return self.target.ledger.db.dialect.store_type(both)

    @cached_property
    def new_keys(self) -> list[str]:
        """The batch's names for the key that the table must take. Empty if it keeps its own."""
        keys = list(self.header.schema.key)
        is_rekeyed = self.is_resync or any(each.event is ChangeKind.REKEYED for each in self.changes)
        if not (is_rekeyed and self.has_all_rows and self.options.mode.needs_keys and self.header.schema.unique):
            return []
        sharing = self.state.sharing
        if self.target.has_declared_keys or self.is_shared or sharing.took_over or sharing.found_rows:
            return []
        if not self.state.schema.keys or _folded(keys) == _folded(self.old_keys):
            return []
        has_owners_key = self.renamed.key and _folded(self.renamed.key) not in (_folded(self.old_keys), _folded(keys))
        return [] if has_owners_key else keys

    @cached_property
    def altered_keys(self) -> list[str]:
        """The key columns whose values may have changed, if the load would keep the rows with the old values."""
        is_kept = self.options.mode.follows_changes and not (self.options.deletes or self.is_shared)
        can_match = all(self.header.schema.find(name) and self.renamed.find(name) for name in self.old_keys)
        if not (is_kept and can_match and self.header.start.needs_all_rows and self.has_all_rows):
            return []
        if any(each.old.name in self.old_keys and not each.is_lossless for each in self.conversions):
            return []  # the conversion handles those rows
        altered = _folded([stored_name(self.header, each.column) for each in self.changes if each.may_change_values])
        return [name for name in self.old_keys if name.lower() in altered]

    @property
    def unchanged_cursor(self) -> str | None:
        """The cursor, if it is not a key and its stored values can be compared with the batch's."""
        cursor = self.header.reading.cursor
        changed = [column.name for column in self._changed(ChangeKind.CONVERTED, ChangeKind.REPLACED)]
        if cursor is None or cursor.name in (*self.old_keys, *changed):
            return None
        return cursor.name if self.renamed.find(cursor.name) and self.header.schema.find(cursor.name) else None

    @cached_property
    def unfilled(self) -> list[Column]:
        """The new columns of a table whose rows no load updates. They are filled where the source has the same row."""
        if self.is_shared or not self.options.mode.adds_every_row():
            return []
        if not (self.header.start.needs_all_rows and self.has_all_rows):
            return []
        if not (self.header.schema.key and all(map(self.renamed.find, self.version))):
            return []
        return [
            column for column in self._changed(ChangeKind.ADDED, ChangeKind.INCLUDED) if column.name not in self.version
        ]

    @property
    def version(self) -> list[str]:
        """The columns that identify an appended row. A plain append has a row for each version of a key."""
        cursor = self.header.reading.cursor
        keys = list(self.header.schema.key)
        if cursor and self.options.mode.appends:
            return list(dict.fromkeys([*keys, cursor.name]))
        return keys

    @cached_property
    def lines(self) -> list[str]:
        """The pending changes in words. Empty if an ordinary load can make every change."""
        lines = list(map(str, self.renames))
        lines += [f"{each.new.name} converted from {each.old.type} to {each.new.type}" for each in self.conversions]
        if self.new_keys:
            lines.append(f"key changed from {', '.join(self.old_keys)} to {', '.join(self.new_keys)}")
        return lines + [f"new column {each.name} ({self.store_type(each)}), filled" for each in self.unfilled]

    def check_allowed(self) -> None:
        """Refuse a migration that is unsafe, or that ``on_schema_change`` forbids.

        A rename that someone has already made in the table is allowed, since it changes only the ledger.
        """
        self._refuse_cursor_in_key()
        if self.options.on_schema_change != "fail":
            return
        made = {str(each) for each in self.renames if not self.existing.find(each.old_stored)}
        if lines := [line for line in self.lines if line not in made]:
            refuse_changes(self.target.name.name, lines)

    def _refuse_cursor_in_key(self) -> None:
        """Refuse a new key that includes the cursor, as when a table is partitioned by its cursor.

        There is no way to know whether the rest of the key is still unique.
        """
        cursor = self.header.reading.cursor
        options = self.options
        if not (cursor and cursor.name in self.new_keys) or cursor.name in self.old_keys:
            return
        rest = [name for name in self.new_keys if name != cursor.name]
        if rest and options.mode.follows_changes and not (options.deletes or options.keeps_deleted):
            raise RefusedError(
                f"{self.target.name.name}: the source's key now includes the cursor {cursor.name}, so each update "
                f"would add a row. Set keys to {', '.join(rest)} if that tells the rows apart. Otherwise set deletes "
                "to hard, or to keep if you want those rows; nothing was loaded."
            )

    def preview(self) -> list[str]:
        """For a dry run: ``lines``, followed by the source's changes that an ordinary load would handle."""
        self.check_allowed()
        simple = (ChangeKind.ADDED, ChangeKind.INCLUDED, ChangeKind.DROPPED, ChangeKind.WIDENED)
        return [*self.lines, *(str(change) for change in self.changes if change.event in simple)]


def _folded(names: Sequence[str]) -> set[str]:
    return {name.lower() for name in names}


def _refuse_outdated(target: TargetTable, since: Sequence[SchemaChange]) -> None:
    if any(change.event in _INCOMPATIBLE for change in since):
        raise TransientError(
            f"{target.name.name}: this batch was read before a migration that a later load has followed. That load "
            "had all of its rows. Run the extraction again; nothing was loaded."
        )
