"""A batch without columns: a source that knows them only from its records, and had none."""

from __future__ import annotations

import sqlalchemy as sa

from airflow_incload.core.errors import RefusedError
from airflow_incload.core.modes import Replace
from airflow_incload.targets.sql.load import Load


def load_nothing(load: Load) -> None:
    """No table is made until a record shows its columns."""
    mode = load.options.mode
    if isinstance(mode, Replace) and load.existing and not load.conflict.stale and load.db.sql.exists(load.target):
        if not mode.allow_empty or not load.header.reading.complete:
            raise RefusedError(
                f"{load.name.name}: the source has no rows. Set allow_empty to empty the table; nothing was loaded."
            )
        load.counts.deleted = load.db.sql.execute(sa.delete(load.target))
        load.witness = None
