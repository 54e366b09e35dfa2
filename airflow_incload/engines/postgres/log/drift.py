"""Tells the migrations that leave a table's rows alone from those that may change rows without logging them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

from airflow_incload.core.schema import TEXT, Column
from airflow_incload.engines import row_security
from airflow_incload.engines.changelog import SHAPE_CHANGES
from airflow_incload.engines.changes import Key
from airflow_incload.engines.database import Database
from airflow_incload.engines.postgres.connection import PostgresConnection
from airflow_incload.engines.postgres.log.tables import Attribute, PostgresTable, TreeMember
from airflow_incload.engines.postgres.row_versions import written_since
from airflow_incload.engines.statements import Query, Sql, quote

_TEXT_AND_VARCHAR = {25, 1043}
_SAMPLE_ROWS = 10_000
"""How many rows of a new data file are searched for a row that is older than the file."""
_ACCESS = """SELECT has_table_privilege(oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE')
        AND NOT relrowsecurity,
    has_table_privilege(%s::oid, 'SELECT'), coalesce(pg_get_partition_constraintdef(oid), 'true')
    FROM pg_class WHERE oid = %s"""


class Recorded(NamedTuple):
    """A table's catalog entries, as a log position stores them."""

    horizon: int
    """Any transaction whose change the catalog did not show yet has at least this id."""
    key: list[str]
    files: list[Any]
    """The oid and the data file of the table and of each partition."""
    columns: list[Any]

    @classmethod
    def of(cls, table: PostgresTable) -> Recorded:
        files = [[part.oid, part.file] for part in table.parts]
        return cls(table.parts[0].horizon, table.key, files, [list(column) for column in table.columns])


class Drift:
    """How a table's catalog differs from a recorded one."""

    def __init__(self, db: Database, table: PostgresTable, stored: dict[str, Any]) -> None:
        self.db = db
        self.table = table
        self.recorded = Recorded(**stored)
        files = dict(self.recorded.files)
        self.known = PostgresTable(table.name, [part for part in table.parts if part.oid in files], table.version)
        """The table without its new partitions."""
        self.new_leaves = [part for part in table.leaves if part.oid not in files]
        self.moved_leaves = [part for part in self.known.leaves if part.file != files[part.oid]]
        self._before = {column.number: column for column in map(Attribute._make, self.recorded.columns)}
        self.new_columns = [column for column in table.columns if column.number not in self._before]

    def column_change(self) -> str | None:
        """Why a change of columns may have changed the rows' values, or None. Rewrites are checked separately."""
        kept = [column for column in self.table.columns if column.number in self._before]
        has_same_values = all(_keeps_values(self._before[column.number], column) for column in kept)
        numbers = {column.name: column.number for column in self._before.values()}
        reuses_a_name = any(
            column.name in numbers and numbers[column.name] != column.number for column in self.table.columns
        )
        if self.table.key != self.recorded.key or reuses_a_name or not has_same_values:
            return SHAPE_CHANGES["columns"]
        if not all(map(self._is_null, self.new_columns)):
            return SHAPE_CHANGES["columns"]
        return None

    def _is_null(self, column: Attribute) -> bool:
        """Whether a new column is NULL in the older rows. A rewrite stores its default in them, and leaves no trace."""
        is_filled = any(column.name in part.filled or column.name in part.generated for part in self.known.leaves)
        return not (is_filled or self.moved_leaves)

    def was_only_copied(self) -> bool:
        """Whether each new file was made by VACUUM FULL, CLUSTER or SET TABLESPACE.

        Only those commands keep each row's xmin. TRUNCATE leaves no older row, and a rewrite by ALTER TABLE gives
        every row a new xmin. So one row with an older xmin proves that the file was only copied.
        """
        return all(map(self._has_older_row, self.moved_leaves))

    def _has_older_row(self, leaf: TreeMember) -> bool:
        rows = self._rows_of(leaf)
        if rows is None:
            return False
        sample = f"(SELECT xmin FROM {rows} LIMIT {_SAMPLE_ROWS}) sample"
        is_newer = written_since(self.recorded.horizon)
        return bool(self.db.sql.rows(Sql(f"SELECT FROM {sample} WHERE NOT ", is_newer, " LIMIT 1")))

    def keys_of_new_leaves(self, most: int) -> Iterator[Key | None]:
        """The keys in the new partitions, up to ``most``. A final None says that there may be more."""
        columns = [Column(name, TEXT) for name in self.table.key]
        for leaf in self.new_leaves:
            rows = self._rows_of(leaf)
            if rows is None:
                yield None
                return
            query = Sql(f"SELECT {quote(*self.table.key)} FROM {rows} LIMIT {most + 1}")
            for chunk in self.db.bulk.read(cast("Query", query), columns):
                most -= chunk.num_rows
                yield from zip(*(values.to_pylist() for values in chunk.columns), strict=True)
            if most < 0:
                yield None
                return

    def _rows_of(self, leaf: TreeMember) -> str | None:
        """SQL for one partition's rows, or None if the role cannot read them without scanning the others."""
        root = self.table.parts[0]
        access = cast("PostgresConnection", self.db.sql).ask(_ACCESS, root.oid, leaf.oid)
        if not access:
            return None
        [(is_readable, is_root_readable, bounds)] = access
        if is_readable:
            return leaf.quoted
        if is_root_readable and "satisfies_hash_partition" not in bounds:
            return f"{row_security.ACCEPTED}{root.quoted} WHERE tableoid = {leaf.oid} AND ({bounds})"
        return None


def _keeps_values(before: Attribute, now: Attribute) -> bool:
    """A new length or precision needs no check here. If it changes any value, it also rewrites the table."""
    has_same_form = before.type == now.type or {before.type, now.type} == _TEXT_AND_VARCHAR
    has_all_labels = set(before.labels) <= set(now.labels)
    return has_same_form and has_all_labels and before.makeup == now.makeup
