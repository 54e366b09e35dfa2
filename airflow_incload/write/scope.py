"""Which stored rows are within a stream's filter, and which have changed in the source so as to leave it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core.batch import Chunks
from airflow_incload.core.errors import RefusedError
from airflow_incload.core.layout import Layout
from airflow_incload.core.lazy import pa
from airflow_incload.core.ports import Reader
from airflow_incload.core.rejects import Rejected
from airflow_incload.core.schema import Column, Schema
from airflow_incload.core.spool import Spool
from airflow_incload.core.words import counted
from airflow_incload.engines.statements import Expr, Table, bind, flag
from airflow_incload.write.compare import Rows
from airflow_incload.write.context import Context
from airflow_incload.write.plan import Plan
from airflow_incload.write.stager import Stager


def key_names(ctx: Context) -> list[str]:
    """The keys' names before any transform."""
    return [ctx.header.reading.renamed.get(name, name) for name in ctx.layout.source_names(ctx.layout.keys)]


def in_scope(ctx: Context, ended_at: Column | None, source: Reader) -> list[Expr]:
    """The conditions for the live rows at or above the stream's initial value."""
    conditions = ctx.live(ended_at)
    if not (ctx.ordering_cursor and ctx.cursor_kind):
        return conditions
    if (floor := source.scope.floor) is not None:
        stored = ctx.compare.stored(ctx.ordering_cursor)
        conditions.append(sa.or_(stored.is_(None), ctx.compare.order(stored) >= ctx.compare.order(bind(floor))))
    return conditions


def within_filter(ctx: Context, source: Reader, *conditions: Expr) -> tuple[Rows, int]:
    """The keys of the stored rows that meet the conditions and the filter, and how many met only the conditions.

    If the filter cannot be tested on stored rows, they all count as within it.
    """
    db = ctx.db
    tested = _testable_columns(ctx, source)
    compare = ctx.compare.only(list(dict.fromkeys([*ctx.layout.keys, *tested])))
    is_wanted = sa.and_(*conditions)  # if one is always false, this also drops the tables that the others name
    candidates = compare.derive(sa.select(*compare.values(ctx.table)).where(is_wanted))
    if not (candidates.count and tested):
        return candidates, 0
    layout = compare.layout
    columns = list(map(layout.column, tested))
    chunks = Spool(db.bulk.read(sa.select(*compare.values(candidates.table)), layout.columns))
    table = db.catalog.scratch(layout.columns)
    # Only the source knows how its filter compares text.
    passing = (chunk.filter(source.passes_filter(chunk.select(tested), columns)) for chunk in chunks)
    within = compare.rows(table, db.bulk.write(table, layout.columns, passing), ())
    return within, candidates.count - within.count


def _testable_columns(ctx: Context, source: Reader) -> Sequence[str]:
    """The table's names for the columns of the source's filter, if it has them all as the source gave them."""
    unchanged = _unchanged_columns(ctx)
    names = source.scope.filtered_by
    return [unchanged[name] for name in names] if unchanged.keys() >= set(names) else ()


def _unchanged_columns(ctx: Context) -> dict[str, str]:
    """The table's columns that hold the source's own values, by their names before any transform."""
    renamed = ctx.header.reading.renamed
    return {
        renamed.get(name, name): stored
        for name, stored in ctx.layout.stored_as.items()
        if name not in ctx.derived and stored not in ctx.computed and ctx.existing and ctx.existing.find(stored)
    }


class OutsideRows:
    """Source rows that the filter keeps out, staged to be compared with their stored versions.

    :param schema: As ``Reader.read_outside`` gives it.
    :param from_log: A change log has listed each of them as changed.
    """

    def __init__(self, ctx: Context, source: Reader, schema: Schema, chunks: Chunks, from_log: bool = False) -> None:
        self.ctx = ctx
        self.source = source
        self.from_log = from_log
        self.evidence = self._evidence()
        """The columns whose change may have taken a row out of the filter, with the table's name for each."""
        self.table = self._stage(schema, chunks)

    def _evidence(self) -> dict[str, str]:
        ctx = self.ctx
        unchanged = _unchanged_columns(self.ctx)
        names = [name for name in self.source.scope.filter_columns if name in unchanged]
        if not _testable_columns(ctx, self.source):  # older rows are NULL in a newer column, which is no change
            always_loaded = {ctx.layout.stored_as.get(name) for name in ctx.first_columns}
            names = [name for name in names if unchanged[name] in always_loaded]
        # A history does not store a change of the cursor alone, so its stored cursor may lag.
        if self._counts_any_change and not ctx.options.mode.keeps_history:
            names += [name for name, stored in unchanged.items() if stored == ctx.ordering_cursor]
        return {name: unchanged[name] for name in names if unchanged[name] not in ctx.layout.keys}

    @property
    def _counts_any_change(self) -> bool:
        """Whether any change counts as leaving the filter, because the table lacks one of the filter's columns.

        This is False if the row may belong to another filter on the same source.
        """
        has_all_columns = _unchanged_columns(self.ctx).keys() >= set(self.source.scope.filter_columns)
        return not (has_all_columns or self.ctx.ownership.same_source)

    @property
    def _all_have_changed(self) -> bool:
        """Whether every one of these rows that the table has must have changed since it was loaded."""
        ctx = self.ctx
        state = self.ctx.state
        if self.from_log:
            return True
        if not (state and self.source.scope.is_timeless):
            return False
        has_other_rows = state.sharing.found_rows or any(other.owner_name == state.owner_name for other in ctx.others)
        return ctx.has_one_filter and not has_other_rows

    def _stage(self, schema: Schema, chunks: Chunks) -> Table:
        """Stage the rows. A value that the table cannot hold differs from the stored one, so it is staged as NULL."""
        ctx = self.ctx
        keys = key_names(self.ctx)
        misfits = Spool()
        stored_as = dict(zip(keys, ctx.layout.keys, strict=True)) | self.evidence
        pairs = [
            (schema.get(name, "The column"), replace(ctx.layout.column(stored), nullable=True))
            for name, stored in stored_as.items()
        ]

        def keep_keys(chunk: pa.RecordBatch, rejected: dict[int, Rejected]) -> None:
            if rejected:
                rows = chunk.take(list(rejected)).select(keys)
                for name in self.evidence:
                    rows = rows.append_column(name, pa.nulls(len(rows), chunk[name].type))
                misfits.add(rows)

        table, _ = Stager(ctx.db, Layout(pairs=pairs), keep_keys).scratch(chunks)
        if misfits.rows:
            Stager(ctx.db, Layout(pairs=pairs)).write(misfits, table)
        ctx.db.catalog.add_index(table, ctx.layout.keys)
        return table

    def that_left(self, plan: Plan) -> Rows:
        """The keys of the stored rows that were within the filter until they changed.

        A row that the plan writes changed after it was read, and is left to the next load.
        """
        ctx = self.ctx
        compare = ctx.compare.only(ctx.layout.keys)
        conditions = [compare.same_key(ctx.table, self.table), ctx.is_ours, *in_scope(ctx, plan.ended_at, self.source)]
        if not (self._counts_any_change and self._all_have_changed):
            conditions.append(self._differs(plan))
        if plan.rows.updates:
            conditions.append(~compare.has_key(plan.rows.table, self.table))
        return within_filter(ctx, self.source, *conditions)[0]

    def _differs(self, plan: Plan) -> Expr:
        """Whether a stored row differs from the source's or, if the source repeats its key, from all of them."""
        ctx = self.ctx
        compare = ctx.compare.only([*ctx.layout.keys, *self.evidence.values()])
        differs = compare.differs(self.table, but=ctx.layout.keys)
        if ctx.is_unique and not ctx.header.reading.deduped:  # a dedupe makes only the batch unique
            return differs
        keys = ctx.compare.only(ctx.layout.keys)
        is_same = [keys.same_key(ctx.table, self.table), flag(differs) == 0]
        unchanged = keys.derive(sa.select(*keys.values(self.table)).where(*is_same, *ctx.live(plan.ended_at))).table
        ctx.db.catalog.add_index(unchanged, ctx.layout.keys)
        return ~keys.has_key(unchanged, ctx.table)


def refusal_to_delete(ctx: Context, rows: int) -> RefusedError:
    """The error for a table that still has rows that left its filter, which earlier releases promised to keep."""
    if ctx.state and not ctx.state.transformed:
        delete = "run incload check --repair, or ReconcileOperator with repair=True"
    else:
        delete = "load it once with deletes set to keep, and then set deletes back"
    found = counted(rows, "row that no longer matches", "rows that no longer match")
    return RefusedError(
        f"{ctx.name} has {found} where in the source. Earlier releases kept such rows, and they now count as deleted. "
        f"To delete them, {delete}. To keep them, widen where to match them, or set deletes to keep, which follows no "
        "deletes at all; nothing was loaded."
    )
