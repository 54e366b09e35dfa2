"""What people do with a stream's rejected rows: replay them, or correct, dismiss or reopen one."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from airflow_incload.core.batch import BROKEN, FILE, ORIGIN, RAW, Batch, Header, absent
from airflow_incload.core.children import ChildTable, Nested, as_lists, lists_column
from airflow_incload.core.corrections import Correction, Fields
from airflow_incload.core.cursor import now
from airflow_incload.core.edits import typed_array, typed_type
from airflow_incload.core.errors import ConfigError, DataError, RefusedError
from airflow_incload.core.lazy import pa
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.core.modes import Append, Mode
from airflow_incload.core.partition import IntoPartition
from airflow_incload.core.reading import FileIds, Reading
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import new_id
from airflow_incload.core.schema import Column, Schema, TableName
from airflow_incload.core.start import Start
from airflow_incload.core.stream import Stream
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.values import chunk_of, from_text, to_text
from airflow_incload.corrections.masks import Masks
from airflow_incload.corrections.typed_values import staged_as_typed
from airflow_incload.engines import statements
from airflow_incload.ledger.edits import (
    forget_corrections,
    forget_edits,
    saved_corrections,
    saved_edits,
    write_corrections,
)
from airflow_incload.ledger.ledger import Ledger
from airflow_incload.ledger.partitions import Partitions
from airflow_incload.ledger.rejects import ListedReject, add_rejects, as_chunk, listed_rejects
from airflow_incload.ledger.tables import REJECTS
from airflow_incload.write.commit import commit
from airflow_incload.write.corrections import listed
from airflow_incload.write.edits import Edits, StagedCells
from airflow_incload.write.load import plan_load
from airflow_incload.write.target_table import TargetTable


def correct(target: TargetTable, stream: Stream, reject_id: str, fields: Fields, by: str | None) -> LoadResult:
    """Load the row with these values, and record them for every later load that reads it."""
    state, entry = _lock_and_find(target, stream, reject_id)
    values = _new_values(target, state, entry, fields)
    corrected = replace(entry, row=replace(entry.row, record=json.dumps(entry.fields | values, ensure_ascii=False)))
    correction = _as_correction(state, entry, corrected.fields if entry.is_corrected(stream.name) else values, by)
    if schema := target.ledger.db.catalog.describe(target.name):
        _check_values(target, schema, values)
        _clear_conflicts(target, schema, state, correction)
    [(batch, options)] = replays(target.ledger, target.name, state, [corrected])
    ctx, plan = plan_load(target, batch, options, None)
    if again := [row for chunk in plan.staging.rejects.added for row in chunk.to_pylist()]:
        raise DataError(f"{again[0]['column_name']}: {again[0]['reason']}; nothing was changed.")
    changes = replace(plan.staging.rejects, corrected=(correction,))
    return commit(ctx, replace(plan, staging=replace(plan.staging, rejects=changes)))


def _new_values(target: TargetTable, state: StreamState, entry: ListedReject, fields: Fields) -> dict[str, str | None]:
    """The typed values that differ from the record's, masked as a load would mask them."""
    if unknown := next((name for name in fields if name not in state.schema.columns), None):
        raise ConfigError(f"{unknown} is not among the stream's columns; nothing was changed.")
    if entry.fields and not entry.is_whole:
        raise RefusedError("This row was too large to be kept whole, so it can only be fixed in its source.")
    if not (entry.fields or any(fields.values())):
        raise DataError("This record could not be parsed, so type its values, or dismiss it; nothing was changed.")
    masks = Masks(target.ledger.db.run, [state])
    typed = {name: masks.typed(name, text, entry.fields.get(name)) for name, text in fields.items()}
    return {name: text for name, text in typed.items() if (name, text) not in entry.fields.items()}


def _check_values(target: TargetTable, schema: Schema, values: Fields) -> None:
    without_keys = Edits(target.ledger.db, statements.table(target.name, schema.names), schema, (), ())
    for name, text in values.items():
        column = schema.find(name)
        if column and text is not None:  # the load itself checks whether NULL is allowed
            staged_as_typed(without_keys, column, {(): text})


def _clear_conflicts(target: TargetTable, schema: Schema, state: StreamState, correction: Correction) -> None:
    """Refuse a corrected key that another row already has, and drop the edits that would override the correction."""
    fields = {name.lower(): text for name, text in correction.fields.items()}
    typed_key = tuple(fields.get(name.lower()) for name in state.schema.keys)
    if state.appends or not typed_key or None in typed_key:
        return
    table = statements.table(target.name, schema.names)
    edits = Edits(target.ledger.db, table, schema, state.schema.keys, saved_edits(target.ledger))
    [key] = edits.stored_keys([typed_key])
    source_keys = [name for name in state.schema.columns if name.lower() in map(str.lower, state.schema.keys)]
    if correction.changes_key(source_keys) and list(StagedCells(edits, None, {key: None}).found_in(table)):
        raise RefusedError(
            f"{target.name.name} has another row with {edits.show(key)}. Type this row's own key, or edit that row "
            "and dismiss this one; nothing was changed."
        )
    corrected = {name.lower() for name in correction.values or ()}
    hiding = [saved[key] for name, saved in edits.saved.items() if name.lower() in corrected and key in saved]
    forget_edits(target.ledger, hiding)


def dismiss(target: TargetTable, stream: Stream, reject_id: str, by: str) -> None:
    """Remove a rejected row from the list. It is listed again only if it changes in the source."""
    state, entry = _lock_and_find(target, stream, reject_id)
    target.ledger.delete(REJECTS, reject_id=reject_id)
    write_corrections(target.ledger, [_as_correction(state, entry, None, by)])
    _finish(target, state, entry.partition, "dismissal", by)


def reopen(target: TargetTable, stream: Stream, reject_id: str, by: str) -> None:
    """Take back a correction or a dismissal, and list its row again. The table stays as it is."""
    target.lock()
    ledger = target.ledger
    state = ledger.states().get(stream.name)
    corrections = saved_corrections(ledger, stream.name)
    correction = next((saved for saved in corrections if saved.reject_id == reject_id), None)
    if state is None or correction is None:
        raise RefusedError("This row has changed in the source, or was reopened already; nothing was changed.")
    if not can_reopen(state, correction):
        raise RefusedError("This row cannot be reopened, since another correction would add it to the table again.")
    forget_corrections(ledger, [correction])
    add_rejects(ledger, stream.name, state.load_id, [as_chunk([listed(correction)])])
    _finish(target, state, correction.partition, "reopening", by)


def can_reopen(state: StreamState, correction: Correction) -> bool:
    if not correction.row.record:
        return False
    return correction.is_dismissal or not state.appends


def _as_correction(
    state: StreamState, entry: ListedReject, values: dict[str, str | None] | None, by: str | None
) -> Correction:
    row = replace(entry.row, record="") if entry.is_corrected(state.stream.name) else entry.row
    return Correction(state.stream.name, entry.id, row, entry.partition, values, by, now())


def _finish(target: TargetTable, state: StreamState, partition_name: str | None, event: str, by: str) -> None:
    partitions = Partitions(target.ledger)
    if partition_name and (partition := partitions.find(partition_name)):
        partitions.save(partition)  # saving recounts its rejected rows
    target.ledger.event(event, state.stream.name, {"by": by})
    target.ledger.db.sql.commit()


def _lock_and_find(target: TargetTable, stream: Stream, reject_id: str) -> tuple[StreamState, ListedReject]:
    target.lock()
    state = target.ledger.states().get(stream.name)
    entries = listed_rejects(target.ledger, stream.name, reject_id)
    if state is None or not entries:
        raise RefusedError(
            "This row is no longer rejected, or a load has read a newer version of it; nothing was changed."
        )
    return state, entries[0]


def replays(
    ledger: Ledger, table: TableName, state: StreamState, only: Sequence[ListedReject] = ()
) -> Iterator[tuple[Batch, LoadOptions]]:
    """Batches that load rejected rows again, one for each partition. Rows that still do not fit are rejected again."""
    stored = ledger.db.catalog.describe(table)
    has_file_column = stored is not None and FILE in stored.names
    by_partition: dict[str | None, list[ListedReject]] = defaultdict(list)
    masks = Masks(ledger.db.run, [state])
    for reject in only or listed_rejects(ledger, state.stream.name):
        by_partition[reject.partition].append(_masked(reject, state, masks))
    for partition, rejects in by_partition.items():
        header = _replay_header(ledger, state, rejects, has_file_column)
        options = LoadOptions(mode=_mode(ledger, state, partition), max_rejects=len(rejects))
        chunk = _chunk(header.schema, rejects)
        for child in state.schema.children:
            chunk = chunk.append_column(lists_column(child.path), _children(child, rejects))
        yield Batch(header, [chunk]), options


def _replay_header(
    ledger: Ledger, state: StreamState, rejects: Sequence[ListedReject], has_file_column: bool
) -> Header:
    columns = []
    for name, type_ in state.schema.columns.items():
        is_sparse = any(name not in reject.fields for reject in rejects)
        columns.append(Column(name, typed_type(type_), sparse=is_sparse))
    key = tuple(name for name in state.schema.keys if name in state.schema.columns)
    cursor = state.schema.typed_cursor
    is_from_files = any(reject.row.file for reject in rejects)
    reading = Reading(
        ledger.db.sql.now(),
        cursor=cursor,
        range="rejected rows",
        # Only a source with a cursor reads rows twice. For any other, a row that equals a stored one is a new row.
        rereads=cursor is not None and not is_from_files,
        file_ids=FileIds.ALL if has_file_column and is_from_files else FileIds.NONE,
        nested=Nested(state.schema.children),
    )
    return Header(
        id=new_id(),
        stream=state.stream,
        definition=state.definition,
        start=Start(state.position, state.revision),
        schema=Schema(tuple(columns), key, unique=False),
        reading=reading,
        idempotency_key=new_id(),
        replays=tuple(reject.id for reject in rejects),
        origin=state.origin,
    )


def _masked(reject: ListedReject, state: StreamState, masks: Masks) -> ListedReject:
    """Mask any unmasked values that someone has written directly into the ledger's copy of the row."""
    derived = state.transform.derived
    clear = [name for name, text in reject.fields.items() if masks.is_clear(name, text) and name not in derived]
    if not (clear and reject.is_whole):
        return reject
    fields = reject.fields | {name: masks.masked(name, reject.fields[name]) for name in clear}
    return replace(reject, row=replace(reject.row, record=json.dumps(fields, ensure_ascii=False)))


def _mode(ledger: Ledger, state: StreamState, name: str | None) -> Mode:
    if name is not None and (partition := Partitions(ledger).find(name)):
        return IntoPartition(action="append", partition=name, level=partition.level, slice=partition.slice)
    if mode := state.mode.recall():
        return mode
    if not state.mode_class.needs_keys:
        return Append()
    raise RefusedError(
        f"These rows cannot be replayed into a stream that is loaded with {state.mode.label}. "
        "Dismiss them, or reset the stream to read them again."
    )


def _children(child: ChildTable, rejects: Sequence[ListedReject]) -> pa.Array:
    lists = [json.loads(reject.fields.get(child.path) or "null") for reject in rejects]
    items = [item for children in lists for item in children or ()]
    columns = child.schema.columns
    arrays = [from_text([to_text(item.get(column.name)) for item in items], column.type) for column in columns]
    lengths = pa.array([None if children is None else len(children) for children in lists], pa.int32())
    return as_lists(chunk_of(columns, arrays), lengths)


def _chunk(schema: Schema, rejects: Sequence[ListedReject]) -> pa.RecordBatch:
    arrays = []
    for column in schema.columns:
        arrays.append(typed_array([reject.fields.get(column.name) for reject in rejects], column.type))
    chunk = chunk_of(schema.columns, arrays)
    for column in schema.columns:
        if column.sparse:
            chunk = chunk.append_column(absent(column.name), [column.name not in reject.fields for reject in rejects])
    notes = {
        ORIGIN: [reject.row.origin for reject in rejects],
        RAW: [reject.row.record for reject in rejects],
        FILE: [reject.row.file for reject in rejects],
        BROKEN: [None if reject.is_whole else reject.row.reason for reject in rejects],
    }
    for name, texts in notes.items():
        chunk = chunk.append_column(name, pa.array(texts, pa.string()))
    return chunk
