"""Plans the loads of a table's child tables, which commit with it.

While the parent's rows are staged, their children are checked and buffered. Once the parent's plan is known, each child
table gets an upsert of the accepted records' lists, and the rows that those lists no longer have are deleted.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core.batch import Batch, Header
from airflow_incload.core.children import (
    INDEX,
    ChildTable,
    Nested,
    has_list_column,
    items_of,
    lengths_of,
    lists_column,
    owners_of,
    within_name_limit,
)
from airflow_incload.core.conflicts import Conflict
from airflow_incload.core.errors import DataError, RefusedError
from airflow_incload.core.facts import Loss
from airflow_incload.core.fit import fit, refused
from airflow_incload.core.lazy import np, pa
from airflow_incload.core.load_options import LoadOptions
from airflow_incload.core.reading import Reading
from airflow_incload.core.schema import BIGINT, Column, Schema
from airflow_incload.core.spool import Spool
from airflow_incload.engines.statements import Expr, Sql, flag
from airflow_incload.write import guards
from airflow_incload.write.child_tables import child_stream, child_stream_name, child_target
from airflow_incload.write.compare import Comparer, Rows
from airflow_incload.write.context import Context
from airflow_incload.write.deletes import deleting
from airflow_incload.write.modes.upsert import is_newer, upsert
from airflow_incload.write.plan import Deletes, Plan
from airflow_incload.write.predecessors import with_predecessors
from airflow_incload.write.read_context import read_context
from airflow_incload.write.stage import stage
from airflow_incload.write.stager import ROW, extra_columns


class ChildLoads:
    """Stages a table's batch, and adds the loads of its child tables, if it has any, to its plan."""

    _staged: Rows
    """All of the parent's rows that were not rejected."""

    def __init__(self, parent: Context) -> None:
        self.parent = parent
        tables = parent.header.reading.nested.children
        if tables and (refusal := _refusal(parent)):
            raise RefusedError(f"{parent.name} has child_tables, {refusal}; nothing was loaded.")
        self._children = [_Child(parent, table) for table in tables]
        self._rows = 0

    def stage(self, batch: Batch) -> Plan:
        if self._children:
            batch = replace(batch, chunks=map(self._set_children_aside, batch.chunks))
        plan = stage(self.parent, batch)
        self._staged = plan.rows
        return plan

    def _set_children_aside(self, chunk: pa.RecordBatch) -> pa.RecordBatch:
        """A record is loaded whole or not at all, so one with a child that does not fit is marked as refused."""
        layout = self.parent.layout.only(self.parent.layout.keys)
        keys, _ = fit(chunk, layout.pairs, self.parent.db.dialect)
        misfits: dict[int, str] = {}
        for child in self._children:
            has_list = np.zeros(len(chunk), bool)
            if lists_column(child.table.path) in chunk.schema.names:
                lists = chunk[lists_column(child.table.path)]
                misfits = child.add(lists, keys, self._rows) | misfits
                has_list = np.array(lists.is_valid())
            chunk = chunk.append_column(has_list_column(child.table.path), pa.array(has_list))
        if misfits:
            reasons = pa.array(map(misfits.get, range(len(chunk))), pa.string())
            chunk = chunk.append_column(refused(layout.pairs[0][0].name), reasons)
        self._rows += len(chunk)
        return chunk

    def added_to(self, parent: Context, plan: Plan) -> tuple[Context, Plan]:
        """The parent's finished plan, with those of its children."""
        if not self._children:
            return parent, plan
        self.parent = parent
        return self._after_losses(), replace(plan, children=tuple(self._plans(plan)))

    def _after_losses(self) -> Context:
        """If a child table has lost rows that this batch may lack, the next run must read everything."""
        parent = self.parent
        header = self.parent.header
        is_whole = header.start.at_beginning and not (header.is_one_off or parent.conflict.stale)
        if is_whole or parent.state is None or not any(child.ctx.loss for child in self._children):
            return parent
        note = "a child table has lost rows, so the next run reads them again"
        return replace(parent, conflict=Conflict(parent.conflict.stale, parent.state.position.after(Loss()), note))

    def _plans(self, plan: Plan) -> Iterator[tuple[Context, Plan]]:
        parent = self.parent
        if not parent.layout.pairs:
            for child in self._children:
                if plan.deletes and child.ctx.existing:
                    yield child.emptied()
            return
        if parent.options.mode.replaces_table:
            self._check_no_repeats(plan.rows)
        for child in self._children:
            parents = self._accepted_parents(child.table, plan)
            yield child.planned(parents, self._row_mask(parents), plan.deletes)

    def _check_no_repeats(self, rows: Rows) -> None:
        parent = self.parent
        if parent.db.sql.exists(parent.compare.repeated_keys(rows)):
            raise DataError(
                f"{parent.name}: several records have the same {', '.join(parent.layout.keys)}, so their children "
                "could not be told apart. Use upsert to keep the latest, or choose other keys; nothing was loaded."
            )

    def _accepted_parents(self, table: ChildTable, plan: Plan) -> Rows:
        """The records whose lists are loaded: each key's latest with the list, if the parent's mode accepts it."""
        parent = self.parent
        staged = self._staged
        compare = _by_keys_and_cursor(parent)
        has_list = staged.table.c[has_list_column(table.path)] == 1
        numbered = replace(staged, extra=extra_columns(parent.db, [ROW]))
        latest = compare.subset(numbered, has_list)
        if not parent.is_unique:
            latest = compare.latest(latest)

        def has_stored(*conditions: Expr) -> Expr:
            if parent.existing is None:
                return sa.false()
            matches = [compare.same_key(parent.table, latest.table), parent.matches, *conditions]
            return sa.exists(sa.select(Sql("1")).select_from(parent.table).where(*matches).correlate(latest.table))

        if parent.options.mode.replaces_table and parent.conflict.stale:
            return compare.none_of(latest)
        left_out = []
        if parent.options.mode.only_adds:
            left_out.append(has_stored())
        elif parent.options.mode.follows_changes:
            newer = is_newer(parent, latest.table)
            if newer is not sa.true():
                left_out.append(has_stored(flag(newer) == 0))
        if plan.left_out.skipped:  # retention has skipped some records, so skip their children too
            written = compare.derive(sa.select(*compare.values(plan.rows.table))).table
            parent.db.catalog.add_index(written, parent.layout.keys)
            is_missing = ~compare.has_key(written, latest.table)
            left_out.append(sa.and_(is_missing, ~has_stored(*_spared_by(plan.deletes))))
        return compare.without(latest, sa.or_(*left_out)) if left_out else latest

    def _row_mask(self, parents: Rows) -> np.ndarray:
        """A mask over the batch's rows, which is true for those in ``parents``."""
        is_among = np.full(self._rows, parents.count == self._rows)
        if 0 < parents.count < self._rows:
            for chunk in self.parent.db.bulk.read(sa.select(parents.table.c[ROW]), [Column(ROW, BIGINT)]):
                is_among[chunk[ROW].to_numpy()] = True
        return is_among


def _refusal(parent: Context) -> str | None:
    mode = parent.options.mode
    layout = parent.layout
    if not mode.takes_child_tables:
        return f"which need one row for each key, and {mode.label} may keep several. Use upsert, append_new or replace"
    if parent.options.ignore_case:
        return "which match keys exactly. Leave out ignore_case"
    if mode.keeps_duplicates:
        return "which need one row for each key. Leave out keep_duplicates"
    if layout.pairs and not layout.keys:
        return "whose rows need its key. Set keys on the target (primaryKeys in a pipeline file)"
    for name in layout.source_names(layout.keys):
        if name in parent.derived:
            return f"and its transform changes the key {name}, by which children are matched. Leave the key as it is"
    return None


def _spared_by(deletes: Deletes | None) -> list[Expr]:
    return [flag(sa.and_(sa.true(), *deletes.condition)) == 0] if deletes else []


def _by_keys_and_cursor(parent: Context) -> Comparer:
    names = list(parent.layout.keys)
    if parent.layout.cursor:
        names.append(parent.layout.cursor)
    layout = parent.layout.only(list(dict.fromkeys(names)))
    pairs = [(replace(source, sparse=False), target) for source, target in layout.pairs]
    return replace(parent.compare, layout=replace(layout, pairs=pairs))


class _Child:
    """One child table. Its rows have the parent's keys first, under the parent's names."""

    def __init__(self, parent: Context, table: ChildTable) -> None:
        self.parent = parent
        self.table = table
        taken = {name.lower() for name in parent.layout.keys}
        self._names = {
            name: within_name_limit(f"{table.name}__{name}") if name.lower() in taken else name
            for name in table.schema.names
        }
        """The table's name for each of the items' columns."""
        self._rows = Spool()

        target = child_target(parent.target, table)
        header = self._header()
        parent.db.catalog.check_target(target.name)
        target.queue_lock_too()
        options = LoadOptions(on_schema_change=parent.options.on_schema_change)
        ctx = read_context(replace(target, keys=header.schema.key), header, options)
        self.ctx = replace(ctx, conflict=Conflict())  # the parent's load decides which lists are too old
        guards.check_request(self.ctx)

    def _header(self) -> Header:
        header = self.parent.header
        table = self.table
        hidden = [replace(each, table="") for each in header.reading.nested.hidden if each.table == table.path]
        reading = Reading(
            header.reading.read_at,
            range=header.reading.range,
            current=True,
            rules=table.rules,
            renamed={new: old for old, new in self._names.items() if new != old},
            nested=Nested(hidden=tuple(hidden)),
        )
        return replace(
            header,
            stream=child_stream(header.stream, table),
            start=replace(header.start, note=None),
            schema=self._schema(),
            reading=reading,
            window=None,
            recognised=tuple(child_stream_name(name, table) for name in header.recognised),
        )

    def _schema(self) -> Schema:
        layout = self.parent.layout
        if not layout.pairs:
            return Schema(())
        keys = [Column(name, layout.column(name).type, nullable=False) for name in layout.keys]
        own = [replace(column, name=self._names[column.name]) for column in self.table.schema.columns]
        names = [column.name.lower() for column in own]
        for name in names:
            if names.count(name) > 1:
                raise DataError(
                    f"{self.parent.name}: two fields of {self.table.path} would be named {name}, since a field that is "
                    "named like the parent's key gets a prefix. Rename one of them; nothing was loaded."
                )
        return Schema((*keys, *own), (*layout.keys, *self.table.schema.key))

    def add(self, lists: pa.Array, keys: pa.RecordBatch, rows_before: int) -> dict[int, str]:
        """Buffer the items of one chunk. Returns a reason for each row that has a child that does not fit."""
        items = items_of(lists)
        owners = owners_of(lengths_of(lists))
        if not items.num_rows:
            return {}
        items = items.rename_columns([self._names[name] for name in items.schema.names])
        pairs = self.ctx.layout.pairs[keys.num_columns :]
        fitted, misfits = fit(items, pairs, self.ctx.db.dialect)
        arrays = dict(zip(keys.schema.names, keys.take(owners).columns, strict=True))
        arrays |= zip((source.name for source, _ in pairs), fitted.columns, strict=True)
        self._rows.add(pa.record_batch({**arrays, ROW: owners + rows_before}))
        reasons: dict[int, str] = {}
        for misfit in reversed(misfits):  # so that each row names its first
            field = f"{self.table.path}[{items[INDEX][misfit.row].as_py()}].{misfit.column}"
            reasons[int(owners[misfit.row])] = f"has a child that does not fit: {field}, where {misfit.reason}"
        return reasons

    def planned(self, parents: Rows, is_counted: np.ndarray, parents_gone: Deletes | None) -> tuple[Context, Plan]:
        ctx = self.ctx
        plan = stage(ctx, Batch(ctx.header, self._chunks(is_counted)))
        ctx = with_predecessors(ctx, plan.rows)
        staged = plan.rows.table
        plan = upsert(ctx, plan)
        if ctx.existing:
            ctx.db.catalog.add_index(staged, ctx.layout.keys)
            is_unlisted = ~ctx.compare.has_key(staged, ctx.table)
            plan = replace(plan, deletes=deleting(ctx, *self._of_parents(parents, parents_gone), is_unlisted))
        guards.check_plan(ctx, plan)
        return ctx, plan

    def emptied(self) -> tuple[Context, Plan]:
        plan = stage(self.ctx, Batch(self.ctx.header, ()))
        return self.ctx, replace(plan, deletes=deleting(self.ctx))

    def _chunks(self, is_counted: np.ndarray) -> Iterator[pa.RecordBatch]:
        for chunk in self._rows:
            kept = is_counted[chunk[ROW].to_numpy()]
            yield chunk if kept.all() else chunk.filter(kept)

    def _of_parents(self, parents: Rows, gone: Deletes | None) -> list[Expr]:
        """The conditions for the children of these parents, and of those that the load deletes."""
        ctx = self.ctx
        parent = self.parent
        if parent.replaces_all_rows or parent.existing is None:
            return []
        names = ctx.layout.keys[: len(parent.layout.keys)]
        by_parent = ctx.compare.only(names)
        keys = by_parent.derive(sa.select(*(parents.table.c[name] for name in parent.layout.keys))).table
        if gone and gone.count:
            deleted = sa.select(*(parent.table.c[name] for name in parent.layout.keys)).where(*gone.condition)
            ctx.db.bulk.insert_from(keys, names, deleted)
        ctx.db.catalog.add_index(keys, names)
        return by_parent.listed_in(keys, names)
