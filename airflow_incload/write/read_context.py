"""Reads the catalog and the ledger, and works out the ``Context`` of a load."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import starmap

from airflow_incload.core.batch import FILE, Header
from airflow_incload.core.conflicts import check_conflict
from airflow_incload.core.corrections import Correction
from airflow_incload.core.edits import SavedEdit
from airflow_incload.core.layout import Layout, choose_keys, plan_layout
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.core.ownership import Ownership
from airflow_incload.core.reading import FileIds, TransformResult
from airflow_incload.core.schema import TEXT, Column, ColumnType, Kind, Schema
from airflow_incload.core.stream_state import StreamState, last_read
from airflow_incload.engines import statements
from airflow_incload.engines.dialect import Dialect
from airflow_incload.ledger.edits import queue_decisions
from airflow_incload.ledger.ledger import TableState
from airflow_incload.ledger.rejects import ListedReject, queue_listed_rejects
from airflow_incload.write.blocked import without_blocked
from airflow_incload.write.column_rules import RuleCheck, keys_in
from airflow_incload.write.context import Context
from airflow_incload.write.renames import keys_after_renames, with_new_names
from airflow_incload.write.sentinels import SentinelCheck
from airflow_incload.write.target_table import TargetTable


@dataclass(frozen=True)
class TableRecords:
    """What the catalog and the ledger hold about a table and one of its streams."""

    existing: Schema | None
    states: dict[str, StreamState]
    table_state: TableState
    edits: list[SavedEdit]
    rejects: list[ListedReject]
    corrections: Sequence[Correction] = ()
    just_added: Sequence[str] = ()
    """The columns that this load has added already, and filled from its own batch."""

    @property
    def earlier_table(self) -> Schema | None:
        """The table without the columns in ``just_added``."""
        if self.existing is None or not self.just_added:
            return self.existing
        return replace(self.existing, columns=tuple(c for c in self.existing.columns if c.name not in self.just_added))


def read_records(target: TargetTable, stream: str, is_altered: bool = False) -> TableRecords:
    ledger = target.ledger
    catalog = target.ledger.db.catalog
    # These are all asked for before any answer is needed, so that they can take one round trip.
    states = ledger.queue_states()
    table_state = ledger.queue_table_state()
    decisions = queue_decisions(ledger, stream)
    rejects = queue_listed_rejects(ledger, stream)
    existing = catalog.describe_again(target.name) if is_altered else catalog.queue_describe(target.name).get()
    edits, corrections = decisions.get()
    return TableRecords(existing, states.get(), table_state.get(), edits, rejects.get(), corrections)


def read_context(
    target: TargetTable, header: Header, options: LoadOptions, records: TableRecords | None = None
) -> Context:
    ledger = target.ledger
    db = target.ledger.db
    stream = header.stream.name
    records = records or read_records(target, stream)
    existing = records.existing
    states = records.states
    renamed = {name: with_new_names(state, header, existing) for name, state in states.items()}
    target = replace(target, keys=keys_after_renames(header, target.keys))

    sentinels = SentinelCheck(db, target.name, existing)
    others = [state for name, state in renamed.items() if name != stream]
    state = renamed.get(stream)
    loss = None
    if state:
        state, loss = sentinels.check(state)
    # Check the other streams now. After this load, its rows could be mistaken for their sentinels.
    if loss or (others and sentinels.is_empty()):
        others = list(map(sentinels.rewound, others))
    transform = header.reading.transform
    if transform and transform.had_no_rows and state and state.transformed:
        header = _as_last_loaded(header, state)
    ownership = Ownership.of(header, db.run.caller, state, others)

    rules = RuleCheck(ledger, target.name, records.earlier_table, header, options.mode)
    if rules.applies(list(states.values())):
        before = [other for other in ownership.same_source if other.retired or not state]
        rules.check(state or last_read(before), others)
        target = replace(target, keys=keys_in(header, target.keys))
        if state:
            state = rules.carried_over(state)
        others = [rules.carried_over(other) if other in before else other for other in others]
        ownership = Ownership.of(header, db.run.caller, state, others)

    layout = _layout(target, header, options, existing, state, ownership)
    ctx = Context(
        target=target,
        header=header,
        options=options,
        existing=existing,
        layout=layout,
        states=states,
        state=state,
        loss=loss,
        others=tuple(others),
        ownership=ownership,
        conflict=check_conflict(header, state, loss, ownership.read_since),
        table_state=records.table_state,
        edits=records.edits,
        rejects=records.rejects,
        corrections=records.corrections,
        took_over=_took_over(records, sentinels),
    )
    if existing and layout.keys and not existing.unique_on(layout.keys):
        db.catalog.expect_joins(ctx.table, layout.keys)
    return ctx


def _took_over(records: TableRecords, sentinels: SentinelCheck) -> bool:
    if records.existing and records.states:
        return any(state.sharing.took_over for state in records.states.values())
    return not sentinels.is_empty()


def _as_last_loaded(header: Header, state: StreamState) -> Header:
    saved = state.schema
    cursor = saved.typed_cursor
    if cursor and header.reading.cursor:
        cursor = replace(header.reading.cursor, name=cursor.name)
    key = saved.keys if set(saved.keys) <= set(saved.columns) else ()
    schema = Schema(tuple(starmap(Column, saved.columns.items())), key)
    transform = TransformResult(state.transform.derived, had_no_rows=True)
    reading = replace(header.reading, cursor=cursor, transform=transform, renamed=saved.renamed)
    return replace(header, schema=schema, reading=reading)


def _previous_types(header: Header, state: StreamState | None, ownership: Ownership) -> dict[str, ColumnType]:
    """The types that the batch's columns were last loaded with, and those of the columns that it has lost."""
    latest = state or last_read(ownership.same_source)
    own = state.schema.columns if state else {}
    if latest is None or latest.source_table is None:
        return own
    dropped = {latest.stored_name(each.name): each.type for each in latest.source_table.dropped if each.type}
    earlier = {name: type_ for name, type_ in (dropped | latest.schema.columns).items() if header.schema.find(name)}
    return earlier | own


def _layout(
    target: TargetTable,
    header: Header,
    options: LoadOptions,
    existing: Schema | None,
    state: StreamState | None,
    ownership: Ownership,
) -> Layout:
    schema = header.schema
    cursor = header.reading.cursor
    dialect = target.ledger.db.dialect
    if not schema.columns:
        return Layout()
    last_keys = state.schema.keys if state else ()
    is_settled = header.replays or ownership.other_sources or (existing and last_keys == existing.key)
    as_before = last_keys if is_settled and all(map(schema.find, last_keys)) else ()
    keys = choose_keys(target.name.name, target.keys or as_before, schema, existing)
    enums = target.ledger.db.catalog.enum_types(target.name, existing, schema.columns)
    layout = plan_layout(
        target.name.name,
        schema,
        existing,
        keys=schema.key if options.mode.appends else keys,
        keys_required=options.mode.needs_keys,
        cursor=cursor.name if cursor else None,
        previous=_previous_types(header, state, ownership) if existing and not header.replays else {},
        store=lambda type_, width: enums.get(type_) or dialect.store_type(type_, width),
        on_change=options.on_schema_change,
    )
    if existing and layout.widened:
        layout = without_blocked(layout, target.ledger.db.catalog, statements.table(target.name), existing)
    if existing is None:
        roomier = dialect.within_row_limit(layout.columns, {*layout.keys, layout.cursor})
        layout = replace(layout, pairs=[(source, new) for (source, _), new in zip(layout.pairs, roomier, strict=True)])
    if options.mode.appends and options.mode.stores_rows and header.reading.file_ids is not FileIds.NONE:
        layout = _with_file_column(layout, existing, dialect)
    return layout


def _with_file_column(layout: Layout, existing: Schema | None, dialect: Dialect) -> Layout:
    column = existing.find(FILE) if existing else None
    if column is None:
        column = Column(FILE, dialect.store_type(ColumnType(Kind.TEXT, 16)))
        if existing:
            layout = replace(layout, added=[*layout.added, column])
    return replace(layout, pairs=[*layout.pairs, (Column(FILE, TEXT), column)])
