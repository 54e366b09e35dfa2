"""The facts that a load starts from. They are read once, under the table's lock, and never change."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property

import sqlalchemy as sa

from airflow_incload.core.batch import Header
from airflow_incload.core.conflicts import Conflict
from airflow_incload.core.corrections import Correction
from airflow_incload.core.edits import SavedEdit
from airflow_incload.core.facts import Loss
from airflow_incload.core.layout import Layout
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.core.modes import DELETED_AT, LOAD_NUMBER, LOADED_AT
from airflow_incload.core.ownership import STREAM, Ownership
from airflow_incload.core.partition import PARTITION, IntoPartition, choose_name
from airflow_incload.core.schema import Column, ColumnType, Kind, Schema, TableName
from airflow_incload.core.stream_state import StreamState
from airflow_incload.engines import statements
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Table, bind
from airflow_incload.ledger.ledger import Ledger, TableState
from airflow_incload.ledger.partitions import Partitions
from airflow_incload.ledger.rejects import ListedReject
from airflow_incload.write.compare import Comparer
from airflow_incload.write.renames import stored_name
from airflow_incload.write.target_table import TargetTable


@dataclass(frozen=True)
class Context:
    target: TargetTable
    header: Header
    options: LoadOptions
    existing: Schema | None
    """The table as it is now."""
    layout: Layout
    states: dict[str, StreamState]
    """The states of all the table's streams, as the ledger has them."""
    state: StreamState | None
    """This stream's state, without the sentinel rows that are gone."""
    loss: Loss | None
    others: tuple[StreamState, ...]
    """The other streams' states, rewound if they have lost rows too."""
    ownership: Ownership
    conflict: Conflict
    table_state: TableState
    edits: list[SavedEdit]
    rejects: list[ListedReject]
    """This stream's rejected rows, the earliest first."""
    corrections: Sequence[Correction] = ()
    """This stream's corrected and dismissed rows, the latest first."""
    took_over: bool = False
    """See ``Sharing.took_over``."""
    hidden: TableName | None = None
    """The hidden table that the rows go into, until a first load in ranges is complete."""
    began: float = field(default_factory=time.monotonic)

    @property
    def ledger(self) -> Ledger:
        return self.target.ledger

    @property
    def db(self) -> Database:
        return self.target.ledger.db

    @property
    def name(self) -> str:
        return self.target.name.name

    @cached_property
    def table(self) -> Table:
        """The table, with every column that it has or that this load may add."""
        own = [DELETED_AT, LOAD_NUMBER, LOADED_AT, PARTITION, STREAM, *self.options.mode.own_columns]
        names = [*(self.existing.names if self.existing else ()), *self.layout.names, *own]
        return statements.table(self.hidden or self.target.name, dict.fromkeys(names))

    @cached_property
    def compare(self) -> Comparer:
        return Comparer(self.db, self.layout, self.table, self.existing, self.header.reading.cursor)

    def has(self, name: str) -> bool:
        """Whether the table has this bookkeeping column.

        One of the same name that comes from the source does not count.
        """
        return bool(self.existing and self.existing.find(name) and not self.header.schema.find(name))

    def own_column(self, name: str, type_: ColumnType) -> Column:
        return (self.existing and self.existing.find(name)) or Column(name, self.db.dialect.store_type(type_))

    @property
    def states_of_source(self) -> list[StreamState]:
        """This stream's state, and those of the same source under another filter or name."""
        return [state for state in (self.state, *self.ownership.same_source) if state]

    @property
    def earlier_states(self) -> list[StreamState]:
        """This stream's state or, if it is new, those of the same source under another filter or name."""
        return [self.state] if self.state else list(self.ownership.same_source)

    @cached_property
    def computed(self) -> tuple[str, ...]:
        """The columns that the target is known to set by itself."""
        if self.existing is None:
            return ()
        states = [state for state in (self.state, *self.others) if state]
        return tuple(dict.fromkeys(name for state in states for name in state.computed))

    @property
    def cursor_kind(self) -> Kind | None:
        return self.header.reading.cursor.kind if self.header.reading.cursor else None

    @property
    def ordering_cursor(self) -> str | None:
        """The table's cursor column, if it holds the source's values."""
        return None if self.layout.cursor in self.computed else self.layout.cursor

    def live(self, ended_at: Column | None) -> list[Expr]:
        """The conditions that leave out soft-deleted rows and ended versions, if ``ended_at`` marks such rows."""
        if ended_at:
            return [self.compare.stored(ended_at.name).is_(None)]
        return [self.table.c[DELETED_AT].is_(None)] if self.removes_marked_rows else []

    @property
    def keeps_marked_rows(self) -> bool:
        """Whether this stream, or another filter on its source, wants the rows that soft deletes have marked."""
        is_hard = self.options.deletes == "hard" and not self.options.mode.keeps_history
        return not is_hard or any(other.deletes.how == "soft" for other in self.ownership.same_source)

    @property
    def removes_marked_rows(self) -> bool:
        """Whether ``deletes`` has changed from soft to hard, and the marked rows are still there."""
        may_have_some = self.has(DELETED_AT) and (self.state is None or self.state.deletes.may_have_marked_rows)
        return may_have_some and not (self.keeps_marked_rows or self.conflict.stale)

    def is_late(self, rows: Table) -> Expr:
        """Whether a staged row lies below the start of its read."""
        assert self.layout.cursor
        return self.compare.order(rows.c[self.layout.cursor]) < self.compare.order(bind(self.header.reading.start))

    @property
    def moment(self) -> datetime:
        """The time at which this load begins and ends versions. For a stale batch, it is the latest loaded read's."""
        times = [self.header.reading.read_at]
        if self.conflict.stale:
            times += [state.read_at for state in self.states.values()]
        return max(times)

    @property
    def max_delete_share(self) -> float:
        """The largest share of rows that this load may delete.

        By default, deletes that a change log lists have no limit. A repair keeps the limit, since it deletes rows that
        the log did not list.
        """
        if self.options.max_delete_share is not None:
            return self.options.max_delete_share
        is_shown_by_log = self.header.reading.log_has_no_gap and not self.header.repairs
        return 1 if is_shown_by_log else 0.5

    @cached_property
    def derived(self) -> tuple[str, ...]:
        """The batch's columns that a transform makes or changes, even if it left these rows' values alone."""
        earlier = self.state.transform.derived if self.state and self.header.reading.transformed else ()
        return tuple(dict.fromkeys([*earlier, *self.header.reading.derived]))

    @property
    def hides_more(self) -> bool:
        """Whether the column rules hide something that this stream's earlier loads let through."""
        before = self.states.get(self.header.stream.name)
        now = self.header.reading.rules
        if not (before and now):
            return False
        hidden_before = before.rules.hidden if before.rules else set()
        return bool(now.hidden - hidden_before)

    @property
    def may_hold_left_rows(self) -> bool:
        """See ``StreamState.may_hold_left_rows``. A new stream inherits that from the other filters on its source."""
        return any(state.may_hold_left_rows for state in self.earlier_states)

    @property
    def has_one_filter(self) -> bool:
        """Whether all of this stream's loads have had this batch's filter."""
        if self.state is None:
            return True
        return self.state.deletes.has_one_filter and self.state.stream.source.scope == self.header.stream.source.scope

    @property
    def lost_columns(self) -> list[str]:
        """The table's columns that the source has dropped. A row that the source updates holds NULL in them."""
        source_table = self.header.source_table
        state = self.state
        if not (source_table and state and self.existing):
            return []
        in_use = {name.lower() for name in (*self.layout.names, *(edit.column for edit in self.edits))}
        in_use |= {name.lower() for other in self.ownership.other_sources for name in other.schema.columns}
        found = (self.existing.find(state.stored_name(name)) for name in source_table.lost_names)
        columns = [each for each in found if each and each.nullable and not each.generated]
        return [each.name for each in columns if each.name.lower() not in in_use and each.name not in self.existing.key]

    @property
    def new_keys(self) -> list[str]:
        """The keys for which the table has no column yet."""
        return [column.name for column in self.layout.added if column.name in self.layout.keys]

    @property
    def is_unique(self) -> bool:
        """Whether the batch is known to have each key once."""
        return self.header.schema.unique_on(self.layout.source_names(self.layout.keys)) and not self.folds_case

    @property
    def folds_case(self) -> bool:
        return self.options.ignore_case and bool(self.layout.text_keys)

    @cached_property
    def first_columns(self) -> tuple[str, ...]:
        """The columns that all of this source's rows were loaded with.

        Older rows are NULL in any column added since.
        """
        if self.existing is None or self.options.mode.reads_everything:
            return tuple(self.header.schema.names)
        known = [state.schema.first_columns for state in self.states_of_source]
        names = [name for name in self.header.schema.names if all(name in each for each in known if each)]
        return tuple(name for name in names if name not in self._unmatchable_keys)

    @cached_property
    def _unmatchable_keys(self) -> set[str]:
        """The key columns of an append in which stored rows may have other values than the source has for them."""
        table = self.header.source_table
        if not (table and self.options.mode.appends):
            return set()
        earlier = [state.source_table for state in self.states_of_source if state.source_table]
        return {stored_name(self.header, name) for each in earlier for name in table.unmatchable_keys(each)}

    @cached_property
    def partition(self) -> str | None:
        mode = self.options.mode
        if not isinstance(mode, IntoPartition):
            return None
        latest = next((each.name for each in Partitions(self.ledger).list(limit=1)), None)
        return choose_name(mode, self.db.run.started_at, latest)

    @property
    def replaces_all_rows(self) -> bool:
        """Whether this load removes every stored row. A replace whose batch is stale changes nothing."""
        return self.options.mode.replaces_table and not self.conflict.stale

    @property
    def is_shared(self) -> bool:
        """Whether the table records each row's owner, or starts to with this load."""
        newcomer = bool(self.ownership.other_sources) and not self.options.mode.replaces_table
        return self.options.mode.stores_rows and (self.has(STREAM) or newcomer)

    @property
    def stored_owner(self) -> Expr:
        """The owner of a row that was in the table before this load."""
        if self.has(STREAM):
            return self.table.c[STREAM]
        return bind(self.ownership.first_owner) if self.ownership.first_owner else sa.null()

    @property
    def is_ours(self) -> Expr:
        return self.stored_owner == bind(self.ownership.owner) if self.is_shared else sa.true()

    @property
    def may_be_ours(self) -> Expr:
        """Like ``is_ours``, but also true for rows that no stream in the ledger claims."""
        owners = {other.owner_name for other in self.ownership.other_sources}
        if not (owners and self.is_shared):
            return sa.true()
        return sa.or_(self.stored_owner.is_(None), self.stored_owner.not_in(sorted(owners)))

    @property
    def matches(self) -> Expr:
        """The stored rows that an incoming key may match. Under a wider primary key, other sources can have it too."""
        primary = set(self.existing.key) if self.existing else set()
        return self.may_be_ours if set(self.layout.keys) < primary else sa.true()
