"""Numbers the rows of a table by the load that last changed them, for readers further downstream."""

from __future__ import annotations

import sqlalchemy as sa

from airflow_incload.core.modes import LOAD_NUMBER
from airflow_incload.engines.database import Database
from airflow_incload.engines.statements import Table


def next_number(db: Database, table: Table, has_column: bool) -> int:
    """Take it under the table's lock. Being a time in microseconds, it rises even if the table is made anew."""
    last = db.sql.scalar(sa.select(sa.func.max(table.c[LOAD_NUMBER]))) if has_column else None
    return max(int(db.sql.now().timestamp() * 1e6), (last or 0) + 1)
