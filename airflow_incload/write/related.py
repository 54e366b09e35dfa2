"""Orders the writes of one commit. Where foreign keys join its tables, parents are written first and deleted last."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import sqlalchemy as sa

from airflow_incload.core.destination import Turn
from airflow_incload.core.errors import RefusedError
from airflow_incload.core.schema import ForeignKey, TableName
from airflow_incload.engines import statements
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Expr, Sql, Table
from airflow_incload.write.context import Context
from airflow_incload.write.guards import is_changed
from airflow_incload.write.swaps import values_for_deletes
from airflow_incload.write.writer import TableWriter


class OrderedWrites:
    """Runs the writes of several tables in an order that their foreign keys allow.

    :param writers: One for each table, parents first.
    """

    def __init__(self, db: Database, writers: Sequence[TableWriter], keys: Sequence[ForeignKey], turn_of: Turn) -> None:
        self.db = db
        self.writers = writers
        self.keys = keys
        self.turn_of = turn_of

    def write(self) -> int:
        """Run the writes. Returns how many deletes must wait for another commit."""
        is_eager = self.db.can.eager_keys and bool(self.keys)
        if len(self.writers) > 1:  # before the first write, since some engines commit on DDL
            self._each(lambda writer: writer.ctx.ledger.ensure(writer.pages))
        self._each(self._check_no_cascade)
        self._each(self._free_unique_values)
        self._each(TableWriter.prepare)
        if self.keys:
            self.db.survey().defer_constraints()
        # Delete unreferenced rows first, so that written rows can reuse their unique values.
        self._each(self._delete_unreferenced, children_first=not is_eager)
        self._each(self._write)
        postponed = 0
        if is_eager and any(writer.plan.counts.changed > writer.to_delete for writer in self.writers):
            postponed = sum(writer.postpone_deletes() for writer in self.writers)
        self._each(self._delete_the_rest, children_first=True)
        return postponed

    def _each(self, step: Callable[[TableWriter], object], children_first: bool = False) -> None:
        order = list(enumerate(self.writers))
        if children_first:
            order.reverse()
        for place, writer in order:
            with self.turn_of(place):
                step(writer)

    def _check_no_cascade(self, writer: TableWriter) -> None:
        """Refuse deletes that could cascade to a table whose rows must stay.

        A table with ``deletes: keep`` is protected from all deletes. Any table that keeps its rows is protected from
        deletes that the author did not ask for.
        """
        if not writer.to_delete or writer.plan.ended_at:
            return
        kept = {each.ctx.target.name for each in self.writers if each.ctx.options.keeps_deleted}
        if key := self._in_use(writer, [key for key in self._keys_to(writer) if key.table in kept]):
            raise RefusedError(
                f"{key.table.name} has deletes: keep, and refers to deleted rows of {key.parent.name}. Keep those too, "
                f"or drop the foreign key {key.name}; nothing was loaded."
            )
        if writer.ctx.options.fallback is None or not self.db.can.foreign_keys:
            return
        following = {each.ctx.target.name for each in self.writers if each.plan.deletes and not each.plan.ended_at}
        keys = [key for key in self.db.survey().foreign_keys() if key.parent == writer.ctx.target.name]
        if key := self._in_use(writer, [key for key in keys if key.columns and key.table not in following]):
            raise RefusedError(
                f"{key.table.name} refers to rows that are gone from the source of {key.parent.name}, and does not "
                f"follow deletes itself. Since {writer.ctx.options.fallback.reason}, this load would delete them. Set "
                f"deletes or load_method for {key.parent.name}, to say whether it should; nothing was loaded."
            )

    def _free_unique_values(self, writer: TableWriter) -> None:
        """Free the unique values of rows that cannot be deleted until their children have been updated."""
        keys = self._keys_to(writer)
        plan = writer.plan
        if keys and plan.deletes and writer.to_delete and plan.rows.count and writer.deletes_by_key:
            referred = {name for key in keys for name in key.parent_columns}
            writer.temporary_values += values_for_deletes(writer.ctx, plan.rows, plan.deletes.condition, referred)

    def _delete_unreferenced(self, writer: TableWriter) -> None:
        keys = self._keys_to(writer)
        if not (keys and writer.deletes_by_key):
            if not writer.plan.ended_at and (key := self._in_use(writer, keys)):
                raise RefusedError(
                    f"{key.table.name} refers to rows that this load would delete and insert again. Set the keys of "
                    f"{key.parent.name} to {', '.join(key.parent_columns)}, and upsert it; nothing was loaded."
                )
            writer.finish_deletes()
            return
        free = [~_has_row(key, key.table, key.columns, writer.table, key.parent_columns) for key in keys]
        can = self.db.can
        in_waves = not (can.checks_keys_late or can.eager_keys) and any(key.table == key.parent for key in keys)
        while writer.delete(*free) and in_waves:
            pass  # each round may leave more parents unreferenced

    def _delete_the_rest(self, writer: TableWriter) -> None:
        self._delete_unreferenced(writer)
        # A cascade may delete rows of a table that does not follow deletes. If it does follow them, its rows must stay.
        live = {each.ctx.target.name for each in self.writers if each.plan.deletes and not each.to_delete}
        if key := self._in_use(writer, [key for key in self._keys_to(writer) if key.table in live]):
            raise RefusedError(
                f"{key.table.name} has rows that refer to deleted rows of {key.parent.name}, and the source still has "
                f"them. If {', '.join(key.columns)} changed there without its cursor, reset {key.table.name}; "
                "nothing was loaded."
            )
        writer.finish_deletes()

    def _keys_to(self, writer: TableWriter) -> list[ForeignKey]:
        return [key for key in self.keys if key.parent == writer.ctx.target.name and key.columns]

    def _in_use(self, writer: TableWriter, keys: Sequence[ForeignKey]) -> ForeignKey | None:
        """A foreign key through which another table refers to a row that is still to be deleted."""
        if not writer.to_delete:
            return None
        for key in keys:
            assert writer.plan.deletes
            is_used = _has_row(key, key.table, key.columns, writer.table, key.parent_columns)
            if key.table != key.parent and self.db.sql.exists(writer.table, *writer.plan.deletes.condition, is_used):
                return key
        return None

    def _write(self, writer: TableWriter) -> None:
        own = [key for key in self.keys if key.table == key.parent == writer.ctx.target.name and not key.deferrable]
        own = [key for key in own if {*key.columns, *key.parent_columns} <= {*writer.ctx.layout.names}]
        if own and not writer.plan.keeps_versions:  # an updated row may refer to a new one
            if self.db.can.checks_keys_late:
                writer.insert()
            else:
                writer.insert(*(_has_parent(key, writer) for key in own))
        unchanged = self._unchanged_keys(writer) if self.db.can.eager_keys and self.keys else []
        writer.write(leaving=unchanged)

    def _unchanged_keys(self, writer: TableWriter) -> list[str]:
        ctx = writer.ctx
        if not writer.plan.rows.updates:
            return []
        indexes = self.db.catalog.unique_indexes(ctx.target.name, ctx.layout.names)
        named = {name for key in self.keys if key.table == ctx.target.name for name in key.columns}
        named |= {name for index in indexes for name in index.columns}
        return [name for name in named & {*ctx.layout.names} if not is_changed(ctx, writer.plan, name)]


def keys_to_itself(ctx: Context) -> list[ForeignKey]:
    keys = ctx.db.survey().foreign_keys() if ctx.db.can.foreign_keys else []
    return [key for key in keys if key.table == key.parent == ctx.target.name]


def unreferenced(ctx: Context) -> list[Expr]:
    """The conditions for the stored rows that no foreign key refers to."""
    keys = ctx.db.survey().foreign_keys() if ctx.db.can.foreign_keys else []
    ours = [key for key in keys if key.parent == ctx.target.name and key.columns]
    return [~_has_row(key, key.table, key.columns, ctx.table, key.parent_columns) for key in ours]


def _has_parent(key: ForeignKey, writer: TableWriter) -> Expr:
    rows = writer.plan.rows.table
    pairs = zip(key.columns, key.parent_columns, strict=True)
    is_its_own = sa.and_(*(rows.c[ours] == rows.c[theirs] for ours, theirs in pairs))
    needs_none = (rows.c[name].is_(None) for name in key.columns)
    return sa.or_(*needs_none, is_its_own, _has_row(key, key.parent, key.parent_columns, rows, key.columns))


def _has_row(key: ForeignKey, name: TableName, columns: Sequence[str], other: Table, theirs: Sequence[str]) -> Expr:
    table: sa.FromClause = statements.table(name, columns)
    if key.table == key.parent and other.name == name.name:  # a MySQL DELETE cannot query its own table, only a copy
        table = sa.select(table).distinct().subquery()
    table = table.alias("related")
    equal = (table.c[ours] == other.c[their] for ours, their in zip(columns, theirs, strict=True))
    return sa.exists(sa.select(Sql("1")).select_from(table).where(*equal).correlate(other))
