"""Stops a replace or a delete that the author did not ask for from removing rows that earlier loads kept."""

from __future__ import annotations

from airflow_incload.core.errors import RefusedError
from airflow_incload.core.stream_state import StreamState
from airflow_incload.core.words import counted
from airflow_incload.write.context import Context
from airflow_incload.write.plan import Plan

_INSTEAD_OF_A_REPLACE = (
    "To keep them, give the table an entry with the replication_key or primary_key that it has now. "
    "To let them go, give it load_method: replace"
)
_INSTEAD_OF_DELETES = "To keep them, set deletes: keep. To remove them, set deletes: hard"


def changed_mode(ctx: Context) -> str | None:
    """Why the load may not fall back to a replace: earlier loads kept the rows that the source had deleted."""
    fallback = ctx.options.fallback
    if not (fallback and ctx.options.mode.replaces_table and ctx.existing):
        return None
    for state in ctx.earlier_states:
        if not _removed_deleted_rows(state):
            return (
                f"{ctx.name} was loaded with {state.mode.label}, but now {fallback.reason}. A replace would remove "
                f"the rows that the source no longer has. {_INSTEAD_OF_A_REPLACE}"
            )
    return None


def check_no_kept_row_goes(ctx: Context, plan: Plan) -> None:
    fallback = ctx.options.fallback
    if not (fallback and plan.deletes and plan.deletes.count):
        return
    is_replace = ctx.options.mode.replaces_table
    overrules = fallback.overrules
    if fallback.missing_cursor and ctx.existing and ctx.existing.find(fallback.missing_cursor):
        overrules = f"replication_key: {fallback.missing_cursor}"
    removes_others = is_replace and bool(ctx.ownership.other_sources)
    if _was_exact_copy(ctx) and not (removes_others or overrules):
        return
    lost = _lost_by_replacing(ctx, plan) if is_replace else plan.deletes.count
    if not lost:
        return
    despite = f", in spite of {overrules}" if overrules else ""
    ways_out = _INSTEAD_OF_A_REPLACE if is_replace else _INSTEAD_OF_DELETES
    raise RefusedError(
        f"{ctx.name} has {counted(lost, 'row')} that the source lacks. Since {fallback.reason}, this load would "
        f"remove such rows{despite}. {ways_out}; nothing was loaded."
    )


def guards_kept_rows(ctx: Context) -> bool:
    """Whether this load's deletes would be refused, since earlier loads kept such rows."""
    return bool(ctx.options.fallback and ctx.options.deletes) and not _was_exact_copy(ctx)


def _was_exact_copy(ctx: Context) -> bool:
    """Whether every earlier load of this source removed deleted rows. Another query may have selected other rows."""
    source = ctx.header.stream.source
    earlier = ctx.states_of_source
    has_other_query = source.is_query and any(state.stream.source.scope != source.scope for state in earlier)
    return bool(earlier) and all(map(_removed_deleted_rows, earlier)) and not has_other_query


def _removed_deleted_rows(state: StreamState) -> bool:
    return state.mode_class.replaces_table or (state.mode.updates_in_place and state.deletes.how == "hard")


def _lost_by_replacing(ctx: Context, plan: Plan) -> int:
    """How many of the deleted rows are not written again, matching by key or else by value."""
    assert ctx.existing and plan.deletes
    if ctx.existing.unique_on(ctx.layout.keys):  # the rows that stay are updated in place
        return plan.deletes.count
    unstable = {*ctx.derived, *ctx.computed}
    names = ctx.layout.keys or [name for name in ctx.layout.names if name not in unstable]
    compared = [name for name in names if ctx.existing.find(name)]
    written_again = plan.rows.count - ctx.compare.surplus(plan.rows, compared).count
    return plan.deletes.count - written_again
