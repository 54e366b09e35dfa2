"""What Airflow's UI reads of a table and its ledger. Nothing here writes, or creates a missing database file."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import cast

import sqlalchemy as sa

from airflow_incload.core import stored
from airflow_incload.core.corrections import Correction
from airflow_incload.core.destination import Target
from airflow_incload.core.edits import SavedEdit
from airflow_incload.core.errors import ConfigError
from airflow_incload.core.partition import Partition
from airflow_incload.core.run import Run
from airflow_incload.core.schema import TEXT, Column, Kind, Schema
from airflow_incload.core.summary import Record
from airflow_incload.core.values import cells_to_text
from airflow_incload.corrections.edits import is_editable, row_key
from airflow_incload.corrections.masks import Masks
from airflow_incload.engines import statements
from airflow_incload.engines.statements import Expr, Query, Table, bind
from airflow_incload.ledger.edits import saved_correction, saved_edit
from airflow_incload.ledger.ledger import Ledger, as_stored
from airflow_incload.ledger.tables import EDITS, EVENTS, LOADS, PARTITIONS, REJECTS, LedgerTable
from airflow_incload.targets.sql.search import RowSearch
from airflow_incload.targets.sql.session import SqlSession

REJECT_FIELDS = (
    "rejected_at",
    "kind",
    "origin",
    "column_name",
    "reason",
    "record",
    "partition_name",
    "load_id",
    "reject_id",
)
UNSORTED = (Kind.JSON, Kind.OTHER, Kind.BINARY)


@dataclass(frozen=True)
class View:
    """Which rows of the table to show."""

    search: str = ""
    column: str = ""
    """The column to search. By default, text columns are searched for the text and others for an equal value."""
    sort: str = ""
    descending: bool = False


@dataclass(frozen=True)
class GridRow:
    cells: dict[str, str | None]
    key: dict[str, str | None]
    edits: dict[str, SavedEdit]


@dataclass(frozen=True)
class Grid:
    schema: Schema
    keys: Sequence[str]
    editable: set[str]
    masks: Masks
    rows: list[GridRow]


@contextmanager
def browse(run: Run, target: Target, stream: str) -> Iterator[Browser]:
    with target.open(run, writable=False) as session:
        yield Browser(cast("SqlSession", session), stream)


def records(ledger: Ledger, which: LedgerTable, query: Query) -> list[Record]:
    if not ledger.has(which):
        return []
    rows = [ledger.decode(which, row) for row in ledger.db.sql.rows(query)]
    return [{**row, "detail": json.loads(row["detail"])} if "detail" in row else row for row in rows]


class Browser:
    """One stream, and the table that it feeds."""

    def __init__(self, session: SqlSession, stream: str) -> None:
        self.session = session
        self.ledger = session.ledger
        self.db = session.db
        self.stream = stream

    def _select(self, which: LedgerTable, **equal: str | None) -> tuple[Table, Query]:
        table = self.ledger.table(which)
        equal["target_table"] = self.ledger.target_table
        return table, sa.select(table).where(*(table.c[name] == value for name, value in equal.items() if value))

    def _newest(
        self, which: LedgerTable, table: Table, query: Query, limit: int, before: datetime | None
    ) -> list[Record]:
        if before:
            query = query.where(table.c.finished_at < bind(as_stored(before)))
        return records(self.ledger, which, query.order_by(table.c.finished_at.desc()).limit(limit))

    def dags(self) -> set[str]:
        """The DAGs that have loaded the table, or tried to."""
        dag_ids = {state.loaded_by.dag_id for state in self.ledger.states().values()}
        for which in (LOADS, EVENTS):
            if not self.ledger.has(which):
                continue
            table, query = self._select(which)
            loading = query.where(table.c.stream.is_not(None)).with_only_columns(table.c.dag_id).distinct()
            dag_ids.update(dag_id for (dag_id,) in self.db.sql.rows(loading))
        return set(filter(None, dag_ids))

    def loads(self, limit: int, before: datetime | None = None, **equal: str | None) -> list[Record]:
        """The stream's loads, newest first. The other listings use the same order."""
        table, query = self._select(LOADS, stream=self.stream, **equal)
        return self._newest(LOADS, table, query, limit, before)

    def events(
        self, kinds: Sequence[str], limit: int, before: datetime | None = None, run_id: str | None = None
    ) -> list[Record]:
        """The stream's events, and those of the table as a whole."""
        table, query = self._select(EVENTS, run_id=run_id)
        query = query.where(table.c.kind.in_(kinds), sa.or_(table.c.stream == self.stream, table.c.stream.is_(None)))
        return self._newest(EVENTS, table, query, limit, before)

    def schema_changes(self, limit: int) -> list[Record]:
        table, query = self._select(LOADS, stream=self.stream)
        return self._newest(LOADS, table, query.where(table.c.detail.like(bind('%"schema_changes": ["%'))), limit, None)

    def counts(self) -> dict[str, int]:
        ours = {"target_table": self.ledger.target_table}
        return {
            "partitions": self.ledger.count(PARTITIONS, **ours),
            "rejects": self.ledger.count(REJECTS, stream=self.stream, **ours),
            "edits": self.ledger.count(EDITS, **ours),
        }

    def partitions(self, limit: int, offset: int = 0, name: str | None = None) -> list[Partition]:
        table, query = self._select(PARTITIONS, partition_name=name)
        query = query.order_by(table.c.created_at.desc(), table.c.partition_name).limit(limit).offset(offset)
        return [stored.parse(Partition, row["state"]) for row in records(self.ledger, PARTITIONS, query)]

    def loads_into(self, partitions: Sequence[str], limit: int) -> list[Record]:
        """The latest ``limit`` loads into each partition, by any stream."""
        table, query = self._select(LOADS)
        turn = sa.func.row_number().over(partition_by=table.c.partition_name, order_by=table.c.finished_at.desc())
        query = query.where(table.c.stream.in_(list(self.ledger.states())), table.c.partition_name.in_(partitions))
        ranked = query.add_columns(turn.label("turn")).subquery("ranked")
        latest = sa.select(*list(ranked.c)[:-1]).where(ranked.c.turn <= limit).order_by(ranked.c.turn)
        return records(self.ledger, LOADS, latest) if partitions else []

    def reject_counts(self) -> list[tuple[str, str | None, int]]:
        """The number of rejected rows by kind and column, largest first."""
        table, query = self._select(REJECTS, stream=self.stream)
        by = (table.c.kind, table.c.column_name)
        query = query.with_only_columns(*by, sa.func.count()).group_by(*by).order_by(sa.func.count().desc())
        return self.db.sql.rows(query) if self.ledger.has(REJECTS) else []

    def rejects(self, limit: int | None = None, offset: int | None = None) -> Iterator[Record]:
        """The rejected rows, with every field as text."""
        table, query = self._select(REJECTS, stream=self.stream)
        query = query.with_only_columns(*(table.c[name] for name in REJECT_FIELDS))
        query = query.order_by(table.c.rejected_at.desc(), table.c.reject_id).limit(limit).offset(offset)
        if self.ledger.has(REJECTS):
            columns = {column.name: column for column in self.ledger.columns(REJECTS)}
            yield from self._as_text(query, [columns[name] for name in REJECT_FIELDS])

    def edits(self, limit: int, offset: int = 0) -> list[SavedEdit]:
        """The table's edits, with those that conflict with the source first."""
        table, query = self._select(EDITS)
        values = (table.c.original_value, table.c.edited_value)
        conflict = sa.and_(*(self.db.dialect.differs(table.c.source_value, value, TEXT) for value in values))
        query = query.where(table.c.column_name.is_not(None))
        query = query.order_by(statements.flag(conflict).desc(), table.c.edited_at.desc(), table.c.edit_id)
        return [saved_edit(row) for row in records(self.ledger, EDITS, query.limit(limit).offset(offset))]

    def corrections(self, limit: int, offset: int = 0) -> list[Correction]:
        """The stream's corrected and dismissed rows."""
        table, query = self._select(EDITS, row_key=self.stream)
        query = query.where(table.c.column_name.is_(None)).order_by(table.c.edited_at.desc(), table.c.edit_id)
        return [saved_correction(row) for row in records(self.ledger, EDITS, query.limit(limit).offset(offset))]

    def grid(self, view: View, limit: int, offset: int = 0) -> Grid | None:
        """A page of the table's rows, or None if the stream has not loaded this table."""
        states = self.ledger.states()
        schema = self.db.catalog.describe(self.session.name)
        if self.stream not in states or schema is None:
            return None
        table = statements.table(self.session.name, schema.names)
        keys = [schema.get(name, "The key").name for name in row_key(self.session.table, schema, states.values())]
        order = self._order(table, schema, view, keys or [states[self.stream].schema.cursor])
        query = sa.select(table).order_by(*order)
        if view.search:
            search = RowSearch(self.db.dialect, view.search, view.column)
            query = query.where(search.condition(table, schema))
        page = self._as_text(query.limit(limit).offset(offset), schema.columns)
        rows = [GridRow(cells, {name: cells[name] for name in keys}, {}) for cells in page]
        self._mark_edits(rows)
        live = [state for state in states.values() if not state.retired]
        fixed = [*keys, *(state.schema.cursor for state in live if state.schema.cursor)]
        keeps_edits = keys and all(state.mode_class.keeps_edits for state in live)
        editable = {column.name for column in schema.columns if is_editable(column, fixed)}
        return Grid(schema, keys, editable if keeps_edits else set(), Masks(self.db.run, states.values()), rows)

    def masks(self) -> Masks:
        return Masks(self.db.run, self.ledger.states().values())

    def _as_text(self, query: Query, columns: Sequence[Column]) -> Iterator[Record]:
        for chunk in self.db.bulk.read(query, columns):
            yield from cells_to_text(chunk).to_pylist()

    def _order(self, table: Table, schema: Schema, view: View, then: Sequence[str | None]) -> list[Expr]:
        order: list[Expr] = []
        if view.sort:
            column = schema.get(view.sort, "The column to sort by")
            if column.type.kind in UNSORTED:
                raise ConfigError(f"{column.name} is {column.type}, which has no order.")
            value = table.c[column.name]
            order.append(self.db.dialect.ordered(value, column.type, column.type.kind))
        order += [table.c[name] for name in then if name and name in table.c and name != view.sort]
        return [each.desc() for each in order] if view.descending else order

    def _mark_edits(self, rows: Sequence[GridRow]) -> None:
        by_key = {json.dumps(row.key): row for row in rows if row.key}
        if not by_key:
            return
        table, query = self._select(EDITS)
        for edit in records(self.ledger, EDITS, query.where(table.c.row_key.in_(list(by_key)))):
            if row := by_key.get(edit["row_key"]):  # the ledger's collation may ignore case
                row.edits[edit["column_name"]] = saved_edit(edit)
