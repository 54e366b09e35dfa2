"""The checks that can refuse a load. They run before the first write, so none of them relies on a rollback."""

from __future__ import annotations

import sqlalchemy as sa

from airflow_incload.core.batch import FILE
from airflow_incload.core.errors import DataError, RefusedError
from airflow_incload.core.modes import LOAD_NUMBER, LOADED_AT
from airflow_incload.core.ownership import STREAM
from airflow_incload.core.reading import FileIds
from airflow_incload.core.schema import MOMENTS, Schema
from airflow_incload.engines import statements
from airflow_incload.write import fallbacks
from airflow_incload.write.context import Context
from airflow_incload.write.modes.by_name import MODES
from airflow_incload.write.plan import Deletes, Plan


def check_request(ctx: Context) -> None:
    """The checks that can run before any row is read."""
    if not (ctx.layout.pairs or ctx.options.mode.replaces_table):
        return
    guards = (
        fallbacks.changed_mode,
        _mode,
        _edits,
        _mode_refusal,
        _own_columns,
        _redacted_key,
        _second_source,
        _taken_stream_name,
        _deletes,
    )
    for guard in guards:
        if refusal := guard(ctx):
            raise RefusedError(f"{refusal}; nothing was loaded.")


def _mode(ctx: Context) -> str | None:
    mode = ctx.options.mode
    reading = ctx.header.reading
    keys = ctx.layout.keys
    primary_key = ", ".join(ctx.existing.key) if ctx.existing and ctx.existing.unique_on(keys) else None
    if mode.replaces_table and (reading.deduped or not reading.complete):
        return (
            f"{ctx.name}: this batch is only a part of the source ({reading.range}), and replacing the table with it "
            "would lose the rest. Extract without a cursor or a dedupe, or use IncrementalLoadOperator"
        )
    if refusal := new_key(ctx):
        return refusal
    if mode.keeps_history and primary_key:
        return (
            f"{ctx.name} has a primary key on {primary_key}, so it cannot hold two versions of a row. "
            "Drop that key or load another table"
        )
    if mode.keeps_duplicates and primary_key:
        return f"{ctx.name} has a primary key on {primary_key}, so it cannot keep duplicates"
    if mode.appends and not mode.reads_everything and reading.by_row_version and not ctx.header.schema.key:
        return (
            f"{ctx.name}: when the cursor is a row version, an append needs a key to tell a row that is read again "
            "from a new one with the same values. Use a cursor column, or read the source's primary key too"
        )
    return None


def new_key(ctx: Context) -> str | None:
    if not (ctx.options.mode.needs_keys and ctx.new_keys):
        return None
    return (
        f"{ctx.name} has no column {ctx.new_keys[0]}, so its rows cannot be matched by that key. If it is the "
        "source's new primary key, run an ordinary load, which changes the table's key. "
        "Otherwise load the table once with replace, or drop it. Both "
        "remove its old versions and any rows that the source no longer has, so save those first"
    )


def _edits(ctx: Context) -> str | None:
    mode = ctx.options.mode
    if ctx.edits and not mode.keeps_edits:
        return f"{ctx.name} has edited cells, which {mode.name} cannot keep. Revert them first"
    return None


def _mode_refusal(ctx: Context) -> str | None:
    refusal = MODES[ctx.options.mode.name].refusal
    return refusal(ctx) if refusal else None


def _own_columns(ctx: Context) -> str | None:
    schema = ctx.header.schema
    stores_file_ids = ctx.header.reading.file_ids is not FileIds.NONE
    needed = {
        LOAD_NUMBER: ctx.target.track_changes,
        STREAM: ctx.is_shared,
        FILE: stores_file_ids,
        LOADED_AT: ctx.target.loaded_at,
    }
    for name, is_needed in needed.items():
        if is_needed and schema.find(name):
            return (
                f"{ctx.name} needs a column {name} of its own, but its source has one too. Leave that out of the source"
            )
    return None


def _redacted_key(ctx: Context) -> str | None:
    rules = ctx.header.reading.rules
    renamed = ctx.header.reading.renamed
    redacted = {each.name for each in rules.columns.values() if each.mask == "redact"} if rules else set()
    for name in ctx.layout.source_names(ctx.layout.keys):
        if renamed.get(name, name) in redacted:
            return f"{ctx.name}: the key {name} is redacted, so all rows would have the same key. Mask it with hash"
    return None


def _second_source(ctx: Context) -> str | None:
    if ctx.state:
        return None
    for other in ctx.ownership.other_sources:
        if other.sharing.exclusive or ctx.target.exclusive:
            return (
                f"{ctx.name} is loaded from {other.stream.source.label}, and this stream would merge "
                f"{ctx.header.stream.source.label} into it. Load another table or, to merge them, "
                "set this table as the target of both"
            )
    return None


def _taken_stream_name(ctx: Context) -> str | None:
    state = ctx.state
    header = ctx.header
    if not (state and state.origin and header.origin):
        return None
    if state.origin.overlaps(header.origin) or header.stream.name in header.recognised:
        return None
    if state.was_loaded_by(ctx.db.run.caller) or state.position.rewound:
        return None
    return (
        f"{ctx.name}: the task {state.loaded_by.task_id} loads the stream {state.stream.name} from another source. "
        "Give each source its own stream name or, if the source has moved, reset the stream"
    )


def _deletes(ctx: Context) -> str | None:
    if not ctx.options.deletes:
        return None
    for name in ctx.layout.source_names(ctx.layout.keys):
        if name in ctx.derived:
            return (
                f"{ctx.name}: the transform changes the key {name}, so deletes would not find the table's rows in the "
                "source. Change the key in the source's query instead"
            )
    if ctx.state and not (ctx.state.transform.knows_derived or ctx.header.reading.complete):
        return (
            f"{ctx.name}: the ledger does not record whether the transform changed the stored keys, so deletes might "
            "remove the wrong rows. Reset the stream once"
        )
    return None


def check_plan(ctx: Context, plan: Plan) -> None:
    fallbacks.check_no_kept_row_goes(ctx, plan)
    _check_delete_share(ctx, plan)
    if modes_check := MODES[ctx.options.mode.name].check_plan:
        modes_check(ctx, plan)
    _check_order_is_known(ctx, plan)
    if ctx.existing and plan.rows.count and (ctx.options.mode.needs_keys or plan.rows.updates):
        _check_fixed_columns(ctx, plan)
        _check_time_keys(ctx, plan)
    if ctx.existing and ctx.options.mode.needs_keys:
        _check_narrowed_key(ctx, plan, ctx.existing)


def _check_order_is_known(ctx: Context, plan: Plan) -> None:
    files = ctx.header.reading.files
    why = files.why_order_is_unknown if files else None
    if why and plan.rows.updates:
        raise RefusedError(f"{ctx.name}: the load would change {plan.rows.updates:,} of its rows. {why}")


def _check_delete_share(ctx: Context, plan: Plan) -> None:
    if plan.deletes and (refusal := delete_refusal(ctx, plan.deletes)):
        raise RefusedError(f"{refusal}; nothing was changed.")


def delete_refusal(ctx: Context, deletes: Deletes) -> str | None:
    share = ctx.max_delete_share
    if not (deletes.count and deletes.among) or share >= 1:
        return None
    if not deletes.source_is_empty and deletes.count <= share * deletes.among:
        return None
    found = "no rows at all" if deletes.source_is_empty else f"lost {deletes.count:,} of {deletes.among:,} rows"
    return (
        f"{ctx.name}: the source has {found}, and max_delete_share is {share}. "
        "If that is right, run once with max_delete_share=1, or give the command --max-delete-share 1"
    )


def is_changed(ctx: Context, plan: Plan, column: str) -> bool:
    """Whether the plan gives a stored row another value in that column."""
    differs = ctx.compare.differs(plan.rows.table, but=[name for name in ctx.layout.names if name != column])
    return bool(ctx.compare.count_matches(plan.rows, ctx.matches, differs))


def _check_fixed_columns(ctx: Context, plan: Plan) -> None:
    if plan.keeps_versions or not plan.rows.updates:
        return
    for column in ctx.layout.columns:
        if column.fixed and is_changed(ctx, plan, column.name):
            raise DataError(
                f"{ctx.name}.{column.name} is GENERATED ALWAYS AS IDENTITY, so it cannot take the source's new value. "
                "Make it GENERATED BY DEFAULT; nothing was loaded."
            )


def _check_narrowed_key(ctx: Context, plan: Plan, existing: Schema) -> None:
    """Refuse to guess the keys of a filled table whose primary key is wider than the source's.

    Its rows may come from another source, which the extra key columns tell apart.
    """
    keys = ctx.layout.keys
    if ctx.state or ctx.others or ctx.target.keys:
        return
    if not (keys and set(keys) < set(existing.key)):
        return
    unmatched = ctx.db.sql.scalar(statements.count(ctx.table)) > plan.counts.matched
    added_keys = [name for name in existing.key if name in ctx.layout.names and name not in keys]
    for name in added_keys:
        may_mark_a_source = unmatched and ctx.layout.column(name).type.kind not in MOMENTS
        if may_mark_a_source or is_changed(ctx, plan, name):
            raise RefusedError(
                f"{ctx.name} has rows already, and its primary key adds {name} to the source's. Set keys to "
                f"{', '.join(keys)} if a row may change its {name}, or to {', '.join(existing.key)} if that tells rows "
                "apart; nothing was loaded."
            )


def _check_time_keys(ctx: Context, plan: Plan) -> None:
    """Where times are stored as text, an existing key such as 10:00:00 would not match our 10:00:00.000000."""
    may_have_other_spellings = ctx.db.can.times_are_text and (ctx.state is None or ctx.loss)
    if not may_have_other_spellings:
        return
    for name in ctx.layout.keys:
        type_ = ctx.layout.column(name).type
        stored = ctx.compare.stored(name)
        incoming = plan.rows.table.c[name]
        if type_.kind in MOMENTS and not isinstance(stored, sa.Null):
            alike = ctx.db.dialect.among(stored, incoming, type_)
            spelt_otherwise = sa.select(stored).where(alike, stored.not_in(sa.select(incoming)))
            if other := ctx.db.sql.scalar(spelt_otherwise.limit(1)):
                raise DataError(
                    f"{ctx.name}.{name} is a key, and stores its times as {other!r}, which the source's would not "
                    "match. Convert them to the form that a load writes into a new table; nothing was loaded."
                )
