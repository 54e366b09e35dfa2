"""What the binlog does not say of a table: its columns' names, its key, and the cascades that reach it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from airflow_incload.core.errors import PermanentError, PrivilegeError
from airflow_incload.core.schema import Column, TableName
from airflow_incload.core.stream import digest
from airflow_incload.engines import statements
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.changes import LogTable
from airflow_incload.engines.database import Database
from airflow_incload.engines.mysql.log.keys import key_type
from airflow_incload.engines.statements import Sql

PLAIN_DEFINITIONS = (
    "SET sql_mode = '', sql_quote_show_create = 1 /*!80030 , show_gipk_in_create_table_and_information_schema = 1 */"
)
_NAME = "`(?:[^`]|``)+`"
_NAMES = rf"\(((?:{_NAME}(?:\(\d+\))?(?: DESC)?,? ?)+)\)"
_COLUMN = re.compile(rf"^  ({_NAME}) (.*)", re.MULTILINE)
# MariaDB keeps a unique key USING HASH in a hidden column, which identifies no row. A primary key ignores those words.
_UNIQUE = re.compile(rf"^  (?:PRIMARY KEY|UNIQUE KEY {_NAME}(?!.*\) USING HASH)) {_NAMES}", re.MULTILINE)
# SHOW CREATE TABLE lists foreign keys to a user who has only SELECT, and information_schema does not.
_FOREIGN = re.compile(
    rf"^  CONSTRAINT {_NAME} FOREIGN KEY {_NAMES} REFERENCES ((?:{_NAME}\.)?{_NAME}) {_NAMES}(.*)", re.MULTILINE
)
_LOGGED_ENGINES = ("innodb", "myisam", "aria", "rocksdb")


def _names(text: str) -> list[str]:
    return [name[1:-1].replace("``", "`") for name in re.findall(_NAME, text)]


class Cascade(NamedTuple):
    """A foreign key action. InnoDB applies it to the child rows without logging their changes."""

    parent: TableName
    on_delete: bool
    on_update_of: list[str]
    child: TableName
    first_pair: tuple[str, str]
    """The key's first column in the child, and the column of the parent that it refers to."""


@dataclass(frozen=True)
class MySQLTable:
    name: TableName
    definition: str = ""
    """The CREATE TABLE statement. Empty if the table is missing, or hidden from this user."""
    is_hidden: bool = False
    key: tuple[Column, ...] = ()

    @cached_property
    def columns(self) -> list[str]:
        return [_names(name)[0] for name, _ in _COLUMN.findall(self.definition)]

    @cached_property
    def column_texts(self) -> list[str]:
        return [text for _, text in _COLUMN.findall(self.definition)]

    def places(self, names: list[str]) -> list[int]:
        columns = list(map(str.lower, self.columns))
        return [columns.index(name.lower()) for name in names]

    @property
    def cascades(self) -> Iterator[Cascade]:
        for own_columns, parent, columns, actions in _FOREIGN.findall(self.definition):
            on_delete = bool(re.search("ON DELETE (CASCADE|SET)", actions))
            on_update = bool(re.search("ON UPDATE (CASCADE|SET)", actions))
            if not (on_delete or on_update):
                continue
            *schema, name = _names(parent)
            parent_name = TableName(name, schema[0] if schema else self.name.schema)
            referenced = _names(columns)
            first_pair = _names(own_columns)[0], referenced[0]
            yield Cascade(parent_name, on_delete, referenced if on_update else [], self.name, first_pair)

    @property
    def is_versioned(self) -> bool:
        """Whether the table is system-versioned, so that its deletes are logged as updates."""
        return bool(re.search(r"^\) ENGINE=.*WITH SYSTEM VERSIONING", self.definition, re.MULTILINE))

    @property
    def engine(self) -> str:
        """The storage engine. Empty for a view."""
        found = re.search(r"^\) ENGINE=(\w+)", self.definition, re.MULTILINE)
        return found[1] if found else ""

    @property
    def has_logged_engine(self) -> bool:
        return self.engine.lower() in _LOGGED_ENGINES

    @property
    def unsupported_reason(self) -> str | None:
        if self.is_hidden:
            return "the user has no table-level privilege on it, and so cannot see its definition"
        if not self.engine:
            return "it is missing, or is not a base table"
        if not self.has_logged_engine:
            return f"the rows of a {self.engine} table can change without being logged"
        if self.is_versioned:
            return "it is system-versioned"
        if not self.key:
            return "it has no primary key to identify its rows in the log"
        for column in self.key:
            if not key_type(column.type):
                return f"its key {column.name} is of type {column.type}, which is not read from the log"
        return None

    def as_log_table(self, unsupported_reason: str | None) -> LogTable:
        key = tuple(column.name for column in self.key)
        return LogTable(
            self.name,
            key,
            {"columns": digest(_COLUMN.findall(self.definition), key)},
            self.unsupported_reason or unsupported_reason,
        )


def described_together(db: Database, names: Sequence[TableName]) -> dict[TableName, MySQLTable]:
    asked = {name: _queue_definition(db, name) for name in names}
    with db.catalog.cached(names):
        return {name: _table(db, name, definition, with_key=True) for name, definition in asked.items()}


def described_without_key(db: Database, name: TableName) -> MySQLTable:
    return _table(db, name, _queue_definition(db, name), with_key=False)


def _queue_definition(db: Database, name: TableName) -> Answer[list[Any]]:
    query = Sql("SHOW CREATE TABLE ", statements.table(name))
    if db.sql.in_transaction:  # queue_read would run the query at once, and raise its error here
        return Answer.later(lambda: db.sql.rows(query))
    return db.sql.queue_read(query)


def _table(db: Database, name: TableName, asked: Answer[list[Any]], with_key: bool) -> MySQLTable:
    """The key is the first unique index without NULLs, which is also what a MINIMAL image holds."""
    try:
        definition = str(asked.get()[0][1])
    except PermanentError as error:
        return MySQLTable(name, is_hidden=isinstance(error, PrivilegeError))
    schema = db.catalog.describe(name) if with_key else None
    if schema is None:
        return MySQLTable(name, definition)
    for listing in _UNIQUE.findall(definition):
        columns = [schema.find(each) for each in _names(listing)]
        key = [column for column in columns if column and not column.nullable]
        if len(key) == len(columns):
            return MySQLTable(name, definition, key=tuple(key))
    return MySQLTable(name, definition)
