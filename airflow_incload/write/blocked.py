"""Handles a column whose type cannot be changed because a view reads it. A load never drops a view."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from airflow_incload.core.errors import DataError
from airflow_incload.core.layout import Layout
from airflow_incload.core.schema import Column, Schema
from airflow_incload.engines.catalog import BlockingView, Catalog
from airflow_incload.engines.statements import Table


def statements_to_retype(catalog: Catalog, table: Table, column: Column, views: Sequence[BlockingView]) -> str:
    """The statements that change the column's type, on lines of their own, for a person to run."""
    statements = catalog.type_statements(table, column)
    if views:
        drops = [view.drop for view in reversed(views)]
        creates = [statement for view in views for statement in view.create]
        statements = ["BEGIN", *drops, *statements, *creates, "COMMIT"]
    return to_run(statements)


def to_run(statements: Sequence[str]) -> str:
    return "".join(f"\n    {statement};" for statement in statements)


def without_blocked(layout: Layout, catalog: Catalog, table: Table, existing: Schema) -> Layout:
    """Leave the columns that a view reads as they are. Each value is then checked against the narrower type."""
    for column in layout.widened:
        views = catalog.blocking_views(table, column.name)
        if not views:
            continue
        stored_type = existing.get(column.name, "The column").type
        notice = (
            f"{table.name}.{column.name} stays {stored_type}, since the view {views[0].name} reads it. Rows that fit "
            f"are loaded. To make it {column.type}, run:{statements_to_retype(catalog, table, column, views)}"
        )
        [source] = layout.source_names([column.name])
        pairs = []
        for incoming, stored in layout.pairs:
            if incoming.name == source:
                stored = replace(stored, type=stored_type)
            pairs.append((incoming, stored))
        layout = replace(
            layout,
            pairs=pairs,
            widened=[each for each in layout.widened if each is not column],
            changes=[line for line in layout.changes if not line.startswith(f"{source} widened from ")],
            blocked={**layout.blocked, source: notice},
        )
    return layout


@contextmanager
def explaining_misfits(layout: Layout) -> Iterator[None]:
    """If a row does not fit and a view has blocked a type change, add the statements for that change to the error."""
    try:
        yield
    except DataError as error:
        if not layout.blocked:
            raise
        lines = [str(error)]
        if layout.uncommitted_renames:
            lines.append(f"First follow the source's renames:{layout.uncommitted_renames}")
        raise type(error)("\n".join([*lines, *layout.blocked.values()])) from None
