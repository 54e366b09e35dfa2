"""The streams' states once a plan has been applied."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core.ownership import follows
from airflow_incload.core.recheck import settled, with_full_recheck
from airflow_incload.core.schema import ColumnType
from airflow_incload.core.stream_state import SavedDeletes, SavedMode, SavedSchema, SavedTransform, Sharing, StreamState
from airflow_incload.core.watermark import Position
from airflow_incload.engines.statements import Sql
from airflow_incload.write.context import Context
from airflow_incload.write.plan import Plan


def next_state(ctx: Context, plan: Plan, load_id: str, computed: Sequence[str]) -> StreamState:
    before = ctx.state
    fixed = ctx.conflict.fixed
    if plan.holds_position:
        fixed = before.position if before else Position()
    position = fixed or _position_read(ctx, plan)
    state = _as_loaded(ctx, plan, load_id, position, computed)
    if before is None:
        return state
    if not ctx.header.schema.columns:
        mode = replace(before.mode, stores_rows=state.mode.stores_rows)
        state = replace(state, mode=mode, schema=before.schema, delivered=before.delivered)
    return state if fixed is None else _at_fixed_position(ctx, plan, before, state)


def _position_read(ctx: Context, plan: Plan) -> Position:
    reading = ctx.header.reading
    return replace(reading.position, watched=settled(reading, found_late=bool(plan.counts.late)))


def _as_loaded(ctx: Context, plan: Plan, load_id: str, position: Position, computed: Sequence[str]) -> StreamState:
    """The state after an ordinary load, which has columns and moves the position."""
    header = ctx.header
    before = ctx.state
    schema = _schema(ctx)
    has_same_cursor = before and before.schema.cursor == schema.cursor
    last_changed_by = before.changed_by if before else None
    return StreamState(
        stream=header.stream,
        definition=header.definition,
        revision=before.revision if before else "",
        load_id=load_id,
        position=position,
        read_at=header.reading.newest,
        mode=SavedMode.of(ctx.options.mode),
        deletes=_deletes(ctx),
        transform=_transform(ctx),
        rules=before.rules if before else header.reading.rules,
        loaded_by=ctx.db.run.caller.task_key,
        origin=header.origin,
        source_table=header.source_table,
        schema=schema,
        computed=tuple(dict.fromkeys([*ctx.computed, *computed])),
        blocked_changes=tuple(ctx.layout.blocked.values()),
        sharing=_sharing(ctx, plan),
        sentinels=before.sentinels if before else (),
        highest=before.highest if before and has_same_cursor else None,
        changed_by=load_id if plan.counts.changed else last_changed_by,
        delivered=plan.staging.delivered,
        corrected=before.corrected if before and not ctx.loss else (),
    )


def _at_fixed_position(ctx: Context, plan: Plan, before: StreamState, loaded: StreamState) -> StreamState:
    """The state after a load that does not move the position. The fields that depend on the position are kept too."""
    header = ctx.header
    state = replace(
        before,
        position=loaded.position,
        computed=loaded.computed,
        sharing=replace(before.sharing, owner=loaded.sharing.owner),
        changed_by=loaded.changed_by,
        corrected=loaded.corrected,
    )
    if ctx.loss:
        state = replace(state, load_id=loaded.load_id)
    if header.reading.transformed:
        state = replace(state, transform=replace(before.transform, derived=loaded.transform.derived))
    if not (ctx.conflict.stale or header.replays):
        schema = replace(before.schema, columns=loaded.schema.columns, children=loaded.schema.children)
        state = replace(state, schema=schema)
    if header.repairs:
        state = replace(state, deletes=replace(before.deletes, follows_filter=True))
    if before.mode.stores_rows and (plan.counts.inserted or ctx.loss):
        state = replace(state, delivered=None)  # the record of deliveries no longer matches the table
    if not header.replays:
        state = replace(state, read_at=max(before.read_at, loaded.read_at))
    return state


def _deletes(ctx: Context) -> SavedDeletes:
    return SavedDeletes(
        how=ctx.options.deletes,
        keeps_rows=ctx.options.keeps_deleted,
        may_have_marked_rows=ctx.keeps_marked_rows,
        follows_filter=True,
        has_one_filter=ctx.has_one_filter,
    )


def _transform(ctx: Context) -> SavedTransform:
    reading = ctx.header.reading
    knew_derived = ctx.state is None or ctx.state.transform.knows_derived
    return SavedTransform(reading.transformed, ctx.derived, knows_derived=knew_derived or reading.complete)


def _sharing(ctx: Context, plan: Plan) -> Sharing:
    before = ctx.state.sharing if ctx.state else None
    return Sharing(
        owner=ctx.ownership.owner,
        exclusive=ctx.target.exclusive,
        took_over=ctx.took_over,
        found_rows=before.found_rows if before else _has_other_rows(ctx, plan),
        shares_keys=bool(plan.counts.shared or (before and before.shares_keys)),
        knows_shared_keys=before is None or before.knows_shared_keys or ctx.header.reading.complete,
    )


def _schema(ctx: Context) -> SavedSchema:
    reading = ctx.header.reading
    return SavedSchema(
        columns=_followed_types(ctx),
        first_columns=ctx.first_columns,
        keys=tuple(ctx.layout.keys),
        cursor=reading.cursor.name if reading.cursor else None,
        cursor_kind=ctx.cursor_kind,
        renamed=reading.renamed,
        children=reading.nested.children,
    )


def _followed_types(ctx: Context) -> dict[str, ColumnType]:
    """The source's types. A column that could not be widened keeps its old one, so that each run tries again."""
    types = {column.name: column.type for column in ctx.header.schema.columns}
    return types | {name: ctx.layout.previous[name] for name in ctx.layout.blocked}


def _has_other_rows(ctx: Context, plan: Plan) -> bool:
    """Whether the table, after its first load, has rows that did not come from that load."""
    if ctx.existing is None or ctx.others or not ctx.options.mode.stores_rows:
        return False
    counts = plan.counts
    live = [ctx.table.c[plan.ended_at.name].is_(None)] if plan.ended_at else []
    ours = counts.inserted + counts.matched
    return bool(ctx.db.sql.rows(sa.select(Sql("1")).select_from(ctx.table).where(*live).offset(ours).limit(1)))


def has_changed(before: StreamState, after: StreamState, *, for_log: bool = False) -> bool:
    """Whether the state is worth a commit or, with ``for_log``, worth a log entry too."""
    after = replace(
        after,
        load_id=before.load_id,
        read_at=before.read_at,
        verified_at=before.verified_at,
        loaded_by=before.loaded_by,
    )
    if for_log:
        after = _with_bookkeeping_of(before, after)
    return after != before


def _with_bookkeeping_of(before: StreamState, after: StreamState) -> StreamState:
    """``after``, with the changes that do not deserve a log entry undone."""
    was = before.position
    log = was.log if was.log and after.position.log else after.position.log
    deletes = replace(
        after.deletes,
        may_have_marked_rows=before.deletes.may_have_marked_rows,
        follows_filter=before.deletes.follows_filter,
    )
    sharing = replace(
        after.sharing,
        owner=before.sharing.owner,
        exclusive=before.sharing.exclusive,
        knows_shared_keys=before.sharing.knows_shared_keys,
    )
    return replace(
        after,
        position=replace(after.position, watched=was.watched, log=log),
        deletes=deletes,
        origin=before.origin,
        source_table=before.source_table,
        sharing=sharing,
        sentinels=before.sentinels,
        delivered=before.delivered,
        sweep=before.sweep,
        audit=before.audit,
    )


def frees_no_log(before: StreamState, after: StreamState) -> bool:
    """Whether all that has changed is the place within one file of the change log."""
    was = before.position.log
    now = after.position.log
    if not (was and now and was.file == now.file):
        return False
    unmoved = replace(now, at=was.at, time=was.time, facts=was.facts)
    return not has_changed(before, replace(after, position=replace(after.position, log=unmoved)))


def _may_have_unrecorded_claims(ctx: Context, other: StreamState) -> bool:
    """Whether another source may still have a key that this load deletes, without the ledger saying so."""
    shares_keys = other.sharing.shares_keys or bool(ctx.state and ctx.state.sharing.shares_keys)
    return other in ctx.ownership.other_sources and shares_keys and not other.sharing.knows_shared_keys


def other_states(ctx: Context, plan: Plan, load_id: str) -> list[StreamState]:
    """The other streams' states that this load changes."""
    counts = plan.counts
    changed = []
    takes_over = _takes_over_rows(ctx, plan)
    for other in ctx.others:
        if ctx.replaces_all_rows and other.sentinels:
            other = replace(other, retired=True, sentinels=())
        elif takes_over and other in ctx.ownership.same_source and follows(ctx.header, ctx.db.run.caller, other):
            other = replace(other, retired=True)  # if an edited query is changed back, it must not resume
        elif other.owner_name in plan.handovers:  # the rows that it takes over still have this source's values
            other = replace(other, position=other.position.read_again())
        elif counts.deleted and _may_have_unrecorded_claims(ctx, other):
            position = other.position
            other = replace(other, position=position.read_again() if position.log else with_full_recheck(position))
        stored = ctx.states[other.stream.name]
        if other.position != stored.position:
            other = replace(other, load_id=load_id)
        if other != stored:
            changed.append(other)
    return changed


def _takes_over_rows(ctx: Context, plan: Plan) -> bool:
    """Whether this load reads from the beginning, and meets rows that an earlier stream has loaded."""
    if ctx.conflict.stale or not ctx.header.start.at_beginning:
        return False
    if plan.sweep or ctx.header.is_moved:
        return True
    if ctx.state is None:
        return bool(plan.counts.updated + plan.counts.unchanged)
    return bool(ctx.state.retired and plan.counts.updated)
