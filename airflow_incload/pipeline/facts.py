"""What a table's settings depend on besides the pipeline file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from airflow_incload.core.naming import snake_case
from airflow_incload.core.schema import Schema, TableName
from airflow_incload.pipeline.model import TableBlock, TableOptions
from airflow_incload.sources.column_rules.rules import ColumnRules


@dataclass(frozen=True)
class Original:
    """A table with hidden, held or unselected columns, of which a new table may be a copy.

    All the names are the source's.
    """

    table: TableName
    copied: Sequence[str]
    """The columns that are copied as they are."""
    hidden: Sequence[str] = ()
    """The columns that a rule hides, or hid while the table had them."""
    held: Sequence[str] = ()
    unselected: Sequence[str] = ()
    """The columns that ``columns`` leaves out."""
    is_gone: bool = False


@dataclass(frozen=True)
class Hidden:
    """The column names and patterns that the pipeline file masks or excludes, each with where the file does so."""

    names: Mapping[str, str] = field(default_factory=dict)
    _places: dict[str, str | None] = field(default_factory=dict)

    def place_of(self, column: str) -> str | None:
        """Where the pipeline file hides a column of this name, or None if it does not."""
        if column not in self._places:
            places = (place for name, place in self.names.items() if ColumnRules().find_hidden(name, [column]))
            self._places[column] = next(places, None)
        return self._places[column]


class TableFacts:
    """What the source's catalog and the ledger say of one table.

    This base class has no facts, as when a DAG is parsed or a file is validated. A run gets them from ``Inspection``.

    :param patterns: The patterns that found the table in the catalog.
    """

    is_inspected = False

    def __init__(self, patterns: Sequence[TableBlock] = ()) -> None:
        self.patterns = patterns

    def hidden(self) -> Hidden:
        return Hidden()

    def originals(self) -> Sequence[Original]:
        return ()

    def schema(self) -> Schema | None:
        """The source table's columns and key. None for a query, a file, an API or a table that cannot be inspected."""
        return None

    def column_names(self) -> Sequence[str]:
        """The columns of the source's table or query."""
        return ()

    def earlier_column_names(self) -> Sequence[str]:
        """The columns that earlier loads have copied or hidden, in this table or in one that is gone."""
        return ()

    def parents(self) -> Sequence[TableName]:
        """The tables that it is a partition of or inherits from, the highest first."""
        return ()

    def unique_key(self, schema: Schema) -> list[str]:
        """The columns of a unique index that covers every row, if it has one."""
        return []

    def target_has_key(self, schema: Schema) -> bool:
        return False

    def target_schema(self) -> Schema:
        """The target table's columns, or none if it does not exist."""
        return Schema(())

    def has_copy(self) -> bool:
        """Whether the table seems to have been loaded. For a lake table this is quicker to check than ``is_new``."""
        return True

    def is_new(self) -> bool:
        """Whether the ledger shows that the table has never been loaded."""
        return False


def source_column(block: TableOptions, schema: Schema, name: str) -> str | None:
    """The source column that has this name, either in the source or after renaming."""
    if column := schema.find(name):
        return column.name
    renamed = (old for old, new in block.rename.items() if new == name)
    converted = (old for old in schema.names if block.naming and snake_case(old) == name)
    for old in (*renamed, *converted):
        if column := schema.find(old):
            return column.name
    return None
