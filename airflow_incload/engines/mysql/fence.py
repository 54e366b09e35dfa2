"""Keeps the watermark behind InnoDB's uncommitted rows, with no privilege beyond SELECT.

A second connection reads at READ UNCOMMITTED after the snapshot was taken. The watermark stays at the lowest
cursor where it sees something that the snapshot does not. ``innodb_trx`` is cached, and misses transactions.
"""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.errors import LockTimeoutError
from airflow_incload.core.schema import TEXT, Column
from airflow_incload.engines.database import Database
from airflow_incload.engines.fence import Fence, Scan
from airflow_incload.engines.statements import Query, bind


def fence(db: Database, scan: Scan) -> Fence:
    db.sql.begin_read()
    candidate = scan.highest()
    cursors = scan.cursors
    if cursors is None or candidate in (None, scan.saved.watermark):
        return Fence(candidate)
    cursor = cursors.query.selected_columns[0]
    row = sa.func.concat_ws("|", *(sa.func.hex(sa.func.concat(part)) for part in cursors.key), cursor)
    mark = sa.func.concat(sa.func.count(), "/", sa.func.sum(sa.func.crc32(row)))
    passed = cursors.query.where(cursor <= bind(candidate))
    with db.second_connection(db.sql.endpoint) as dirty:
        dirty.sql.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")
        overall = passed.with_only_columns(mark)
        by_cursor = passed.with_only_columns(cursor, mark).group_by(cursor).order_by(cursor)
        try:
            with ThreadPoolExecutor(2) as pool:
                in_snapshot, uncommitted = pool.map(lambda side: side.sql.scalar(overall), (db, dirty))
            columns = [cursors.column, Column("_incload_mark", TEXT)]
            lowest = None if in_snapshot == uncommitted else _lowest_difference(db, dirty, by_cursor, columns)
        except LockTimeoutError:
            return Fence(scan.saved.watermark, "a change to the table's definition was waiting for this read")
    if lowest is None:
        return Fence(candidate)
    return Fence(cursors.cursor.parse(lowest, "A cursor"), f"rows from {lowest} on were not committed yet")


def _lowest_difference(db: Database, dirty: Database, query: Query, columns: list[Column]) -> Any:
    """The lowest cursor at which the uncommitted read differs from the snapshot, or None.

    Below that cursor, the uncommitted read has no row that the snapshot lacks.
    """

    def rows_of(side: Database) -> Iterator[dict[str, Any]]:
        for chunk in side.bulk.read(query, columns):
            yield from chunk.to_pylist()

    lowest = None
    for written, seen in zip_longest(rows_of(dirty), rows_of(db)):  # read both to the end, which frees the connections
        if lowest is None and written is not None and seen != written:
            lowest = written[columns[0].name]
    return lowest
