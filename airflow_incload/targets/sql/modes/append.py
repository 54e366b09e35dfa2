"""The modes that only add rows."""

from __future__ import annotations

import sqlalchemy as sa

from airflow_incload.core.errors import RefusedError, TransientError
from airflow_incload.core.modes import Append, AppendHigher, AppendNew
from airflow_incload.core.partition import IntoPartition
from airflow_incload.core.schema import Kind
from airflow_incload.core.watermark import Position, StreamState
from airflow_incload.engines.statements import Expr, bind
from airflow_incload.targets.sql.ledger_tables import RECEIPTS
from airflow_incload.targets.sql.load import Load
from airflow_incload.targets.sql.stager import Rows


def append(load: Load) -> None:
    index = [load.layout.cursor] if load.layout.cursor else []
    receipt = Receipt(load)
    if receipt.seen:
        load.counts.unchanged = load.stage().count
    elif not load.fill_new_table(index=index):
        rows = load.stage()
        fresh = not_yet_appended(load, rows)
        load.prepare(index=index)
        load.counts.inserted = load.insert(fresh)
    receipt.file()


def not_yet_appended(load: Load, rows: Rows) -> Rows:
    """Rows that were read again are found in the table itself, which also survives a replay."""
    trusted, reading, neighbours = load.trusted, load.header.reading, load.neighbours
    # A table that Replace or someone else filled may have any of the rows.
    taking_over = not any(state and _appends(state) for state in (trusted, *neighbours.live))
    if not (load.existing and rows.count and (reading.rereads or taking_over)):
        return rows
    if reading.by_row_version and not load.header.schema.key:
        raise RefusedError(
            f"{load.name.name}: a row read again by its version looks like an equal, new one. Append by a cursor "
            "column, or read the source's primary key too; nothing was loaded."
        )
    among = []
    if any(map(_appends, neighbours.strangers)):
        # Another source's rows may look the same. Only those up to this stream's highest cursor can be ours.
        if load.state is None and not neighbours.kin:
            return rows
        if load.layout.cursor and trusted and trusted.highest is not None and not neighbours.kin:
            stored, order = load.target.c[load.layout.cursor], load.compare.order
            among.append(sa.or_(stored.is_(None), order(stored) <= order(bind(trusted.highest))))
    fresh = load.compare.surplus(rows, load.appended_columns, *among)
    if reading.doubt and fresh.count < rows.count and not load.existing.key:
        raise RefusedError(f"{load.name.name} has rows equal to some that were read. {reading.doubt}")
    load.counts.unchanged += rows.count - fresh.count
    return fresh


def _appends(state: StreamState) -> bool:
    return state.mode == Append.name or state.mode.startswith(IntoPartition.name)


class Receipt:
    """Loads a batch once, when its rows cannot be told from equal ones that are rightly there."""

    def __init__(self, load: Load, needed: bool = True) -> None:
        self.load, header = load, load.header
        self.needed = needed and not header.reading.rereads and not header.replays
        # A source without a position gives all its rows again on a retry, in a new batch.
        self.id = header.receipt if header.reading.position == Position() else header.id
        self.seen = self.needed and load.trusted is not None and bool(load.ledger.count(RECEIPTS, receipt=self.id))
        if self.needed:
            load.reject_log.salt = self.id
        if self.seen:
            load.notes.append("these rows were already loaded")
        elif self.needed and self.id == header.id:
            self.refuse_if_overtaken()

    def refuse_if_overtaken(self) -> None:
        load = self.load
        if load.trusted and load.trusted.load_id != load.header.start.load_id:
            raise TransientError(
                f"{load.name.name}: another load of this source was committed after this batch was read, so some of "
                "its rows may be there already. Run the extraction again; nothing was loaded."
            )

    def file(self) -> None:
        if self.needed and not self.seen and self.load.counts.read:
            self.load.ledger.ensure()
            self.load.ledger.delete(RECEIPTS, receipt=self.id)
            self.load.ledger.insert(RECEIPTS, receipt=self.id, stream=self.load.header.stream.name)


def append_new(load: Load, mode: AppendNew) -> None:
    keys = load.layout.keys
    if mode.keep_duplicates and load.existing and load.existing.unique_on(keys):
        raise RefusedError(
            f"{load.name.name} has a primary key on {', '.join(keys)}, so it cannot keep duplicates; "
            "nothing was loaded."
        )
    key, index = ((), keys) if mode.keep_duplicates else (keys, ())
    if load.fill_new_table(key=key, index=index):
        return
    rows = load.compare.normalised(load.stage()) if mode.keep_duplicates else load.latest()
    unseen = load.compare.unseen(rows)
    load.counts.unchanged = rows.count - unseen.count
    load.prepare(key=key, index=index)
    load.counts.inserted = load.insert(unseen)


def append_higher(load: Load, mode: AppendHigher) -> None:
    fields = [load.header.schema.get(name, f"{load.name.name}: the field") for name in mode.fields]
    stored_as = {source.name: target.name for source, target in load.layout.pairs}
    index = [stored_as[fields[0].name]]
    if load.fill_new_table(index=index):
        return
    rows = load.stage()
    above = [_above_maximum(load, rows, stored_as[field.name], field.type.kind) for field in fields]
    higher = load.compare.derive(sa.select(*load.compare.values(rows.table)).where(*above))
    load.counts.skipped = rows.count - higher.count
    load.prepare(index=index)
    load.counts.inserted = load.insert(higher)


def _above_maximum(load: Load, rows: Rows, name: str, kind: Kind) -> Expr:
    db, column = load.db, load.layout.column(name)
    if not (load.existing and load.existing.find(name)):
        return sa.true()
    stored = load.target.c[name]
    if kind is Kind.TEXT:  # by code point, on every engine
        highest = sa.select(sa.func.max(db.dialect.exact(stored, column.type))).scalar_subquery()
        return sa.or_(highest.is_(None), db.dialect.exact(rows.table.c[name], column.type) > highest)
    if not (top := db.bulk.records(db.dialect.top(sa.select(stored), stored, column.type, kind), [column])):
        return sa.true()
    return db.dialect.ordered(rows.table.c[name], column.type, kind) > db.dialect.ordered(
        bind(top[0][name]), column.type, kind
    )
