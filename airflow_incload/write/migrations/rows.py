"""The rows of a table that is being migrated, beside those of the batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core.batch import Chunks
from airflow_incload.core.layout import Layout
from airflow_incload.core.schema import Column, Schema
from airflow_incload.core.spool import Spool
from airflow_incload.engines import statements
from airflow_incload.engines.statements import Expr, Table
from airflow_incload.ledger.edits import forget_edits, saved_edits
from airflow_incload.write.compare import Comparer, Rows
from airflow_incload.write.edits import Edits
from airflow_incload.write.migrations.pending import Pending
from airflow_incload.write.stager import Stager

_COPIES = "_incload_copies"
RESYNC = "run incload resync on this table, or reset its stream"


class TableRows:
    """A table's stored rows and its batch. The batch is kept in a temporary file, since the load needs it again."""

    def __init__(self, pending: Pending, chunks: Chunks) -> None:
        self.pending = pending
        self.ledger = pending.target.ledger
        self.db = pending.target.ledger.db
        self.name = pending.target.name.name
        self.chunks = Spool(chunks)
        self.refresh()

    def refresh(self) -> None:
        """Read the table's columns again. Call it after the table was altered."""
        self.schema = self.db.catalog.describe_again(self.pending.target.name) or Schema(())
        self.table = statements.table(self.pending.target.name, self.schema.names)

    def column(self, name: str) -> Column:
        return self.schema.get(name, f"{self.name}: the column")

    def add(self, column: Column, index_width: int = 0) -> None:
        if self.schema.find(column.name) is None:
            self.db.catalog.add_column(self.table, Column(column.name, self.pending.store_type(column, index_width)))
            self.refresh()

    def comparer(self, keys: Sequence[str], others: Sequence[str] = ()) -> Comparer:
        """A comparer that matches by ``keys``, for rows that have those columns and ``others``."""
        batch = self.pending.header.schema
        pairs = []
        for name in dict.fromkeys([*keys, *others]):
            stored = replace(self.column(name), nullable=True)
            incoming = batch.find(name) or stored
            if stored.type.inferred or not stored.type.holds(incoming.type):
                stored = self._able_to_hold(stored, incoming)
            pairs.append((incoming, stored))
        layout = Layout([self.column(name).name for name in keys], pairs=pairs)
        return Comparer(self.db, layout, self.table, self.schema, None)

    def _able_to_hold(self, stored: Column, incoming: Column) -> Column:
        """The stored column with the wider type that the load is about to give it, if any."""
        wanted = self.pending.store_type(incoming)
        return replace(stored, type=wanted) if stored.type.inferred or wanted.holds(stored.type) else stored

    def stage(self, compare: Comparer) -> Rows:
        rows = Rows(*Stager(self.db, compare.layout).scratch(self.chunks))
        self.db.catalog.add_index(rows.table, compare.layout.keys)
        return rows

    def fill(self, compare: Comparer, staged: Rows, names: Sequence[str], *conditions: Expr) -> None:
        """Copy the named columns from the staged rows to the table. A key that has several staged rows is skipped."""
        rows = staged.table
        layout = compare.layout
        key = [self.db.dialect.grouped(rows.c[name], layout.column(name).type) for name in layout.keys]
        counted = sa.select(*rows.c, sa.func.count().over(partition_by=key).label(_COPIES)).subquery("counted")
        single = compare.derive(sa.select(*compare.values(counted)).where(counted.c[_COPIES] == 1)).table
        self.db.catalog.add_index(single, layout.keys)
        kept = (self.table.c[name] for name in self.db.catalog.self_updating(self.pending.target.name))
        values: dict[Expr, Expr] = {column: column for column in kept}
        for column in map(self.column, names):
            values[self.table.c[column.name]] = single.c[column.name]
        matches = compare.same_key(self.table, single)
        self.db.sql.execute(sa.update(self.table).where(matches, *conditions).values(values))

    def count(self, *conditions: Expr) -> int:
        return int(self.db.sql.scalar(statements.count(self.table, *conditions)))

    @property
    def live(self) -> list[Expr]:
        """The conditions that leave out a history's ended versions."""
        mode = self.pending.options.mode
        valid_to = self.schema.find(mode.end_column) if mode.keeps_history else None
        return [self.table.c[valid_to.name].is_(None)] if valid_to else []

    @property
    def follows_deletes(self) -> bool:
        """Whether the load would remove, or end, every row that is not in the batch."""
        options = self.pending.options
        header = self.pending.header
        removes = options.deletes == "hard" or (options.deletes and options.mode.keeps_history)
        has_whole_source = header.reading.complete and not header.stream.source.scope and not self.pending.is_shared
        was_exact = self.pending.state.deletes.how == options.deletes and options.mode.follows_changes
        return bool(removes and has_whole_source and was_exact)

    def is_plausible_loss(self) -> bool:
        """Whether ``max_delete_share`` would let the table shrink to the size of the batch."""
        share = self.pending.options.max_delete_share
        stored = self.count(*self.live)
        return stored - self.chunks.rows <= stored * (0.5 if share is None else share)

    def edits(self, keys: Sequence[str]) -> Edits:
        """The edits that were saved with these keys."""
        saved = [edit for edit in saved_edits(self.ledger) if list(edit.key) == list(keys)]
        return Edits(self.db, self.table, self.schema, keys, saved)

    def remove(self, keys: Sequence[str], *conditions: Expr) -> None:
        """Delete these rows with their edits or, in a history, end them."""
        mode = self.pending.options.mode
        table = self.table
        if mode.keeps_history:
            ending = {table.c[self.column(mode.end_column).name]: statements.bind(self.pending.header.reading.read_at)}
            self.db.sql.execute(sa.update(table).where(*self.live, *conditions).values(ending))
            return
        edits = self.edits(keys)
        if edits.saved:
            forget_edits(self.ledger, edits.of_rows(*conditions))
        self.db.sql.execute(self.db.dialect.delete(table, *conditions))

    def is_in(self, compare: Comparer, rows: Table) -> Expr:
        return compare.has_key(rows, self.table)
