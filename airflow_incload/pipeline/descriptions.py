"""Copies a source table's comments and plain indexes after a load has committed. An error here is only a warning."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from airflow_incload.core.destination import Target
from airflow_incload.core.errors import IncloadError
from airflow_incload.core.ports import Source
from airflow_incload.core.results import LoadResult
from airflow_incload.core.run import Run, log
from airflow_incload.core.schema import Schema, TableName
from airflow_incload.core.treatments import Treatments
from airflow_incload.engines import statements
from airflow_incload.engines.database import Database
from airflow_incload.engines.survey import Comments, Index
from airflow_incload.sources.sql.source import SqlSource
from airflow_incload.targets.sql.target import SqlTarget


@dataclass
class Description:
    """What is to be copied for one table, by the source's names."""

    source: SqlSource
    target: SqlTarget
    rules: Treatments
    wants_comments: bool
    comments: Comments = field(default_factory=dict)
    indexes: Sequence[Index] = ()

    @classmethod
    def after(
        cls, source: Source | None, target: Target, result: LoadResult, is_new: bool = False
    ) -> Description | None:
        """What to copy after a load, or None if there is nothing.

        Comments are read only when the table or a column is new, so they add no cost to an ordinary run.
        """
        if not (isinstance(source, SqlSource) and source.table and isinstance(target, SqlTarget)):
            return None
        columns = result.state.schema.columns.keys()
        is_new = is_new or result.before is None or not columns <= result.before.schema.columns.keys()
        if not (is_new or target.indexes):
            return None
        return cls(source, target, result.state.rules or Treatments(), wants_comments=is_new)

    def column_in(self, schema: Schema, name: str) -> str | None:
        """What the target calls a source column, if it has it."""
        renamed = self.rules.of(name).name
        column = schema.find(renamed) if renamed else None
        return column.name if column else None

    def comments_for(self, schema: Schema) -> Comments:
        comments: Comments = {}
        for name, text in self.comments.items():
            if name is None:
                comments[None] = text
            elif column := self.column_in(schema, name):
                comments[column] = text
        return comments

    def indexes_for(self, schema: Schema) -> list[Index]:
        """The indexes to create. The longest first, since an index also serves for its leading columns."""
        indexes = []
        for index in sorted(self.indexes, key=len, reverse=True):
            columns = tuple(filter(None, (self.column_in(schema, name) for name in index)))
            if len(columns) == len(index):
                indexes.append(columns)
        return indexes


def read_sources(run: Run, tables: Sequence[Description]) -> None:
    """Read each table's comments and indexes from its source, in one round trip to each source."""
    by_source = defaultdict[Hashable, list[Description]](list)
    for table in tables:
        by_source[table.source.address].append(table)
    for group in by_source.values():
        with group[0].source.connect(run, writable=False) as db:
            survey = db.survey()
            comments = [(table, survey.queue_comments(_name(table.source))) for table in group if table.wants_comments]
            indexes = [(table, survey.queue_indexes(_name(table.source))) for table in group if table.target.indexes]
            for table, texts in comments:
                table.comments = texts.get()
            for table, listed in indexes:
                table.indexes = listed.get()
            db.sql.rollback()


def copy_descriptions(run: Run, tables: Sequence[Description]) -> None:
    with _only_warning(run, "the tables"):
        read_sources(run, tables)
    by_target = defaultdict[Hashable, list[Description]](list)
    for table in tables:
        if table.comments or table.indexes:
            by_target[table.target.address].append(table)
    for group in by_target.values():
        run.doing("copying comments and indexes")
        with _only_warning(run, "the tables"), group[0].target.connect(run, writable=True) as db:
            _copy_into(db, group)


def _copy_into(db: Database, tables: Sequence[Description]) -> None:
    names = [_name(table.target) for table in tables]
    survey = db.survey()
    with db.catalog.cached(names):
        schemas = [db.catalog.describe(name) for name in names]
        names = [db.catalog.resolve(name) for name in names]
    existing = [(table, name, schema) for table, name, schema in zip(tables, names, schemas, strict=True) if schema]
    asked = [(survey.queue_comments(name), survey.queue_indexes(name)) for _, name, _ in existing]
    present = [(comments.get(), indexes.get()) for comments, indexes in asked]
    for (table, name, schema), (has_comments, has_indexes) in zip(existing, present, strict=True):
        comments = {column: text for column, text in table.comments_for(schema).items() if column not in has_comments}
        indexes = _missing(table.indexes_for(schema), has_indexes)
        if comments and survey.takes_comments:
            with _changing(db, name):
                survey.set_comments(name, comments)
        if survey.takes_indexes:
            for index in indexes:
                with _changing(db, name):
                    log.info("%s: making an index on %s", name, ", ".join(index))
                    db.catalog.add_index(statements.table(name, schema.names), index)


def _missing(wanted: Sequence[Index], present: Sequence[Index]) -> list[Index]:
    missing: list[Index] = []
    for index in wanted:
        if not any(other[: len(index)] == index for other in (*present, *missing)):
            missing.append(index)
    return missing


def _name(end: SqlSource | SqlTarget) -> TableName:
    assert end.table_name
    return end.table_name


@contextmanager
def _changing(db: Database, name: TableName) -> Iterator[None]:
    with _only_warning(db.run, str(name)):
        try:
            db.sql.begin_write(name)
            yield
            db.sql.commit()
        finally:
            db.sql.rollback()


@contextmanager
def _only_warning(run: Run, what: str) -> Iterator[None]:
    try:
        yield
    except IncloadError as error:
        run.check()
        log.warning("Could not copy a comment or an index of %s: %s", what, error)
