"""What an engine can do. The write path asks this, and never the engine's name."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    transactional_ddl: bool = True
    """Creating or altering a table does not commit the open transaction."""
    temporary_tables: bool = True
    """Making a scratch table does not commit it either."""
    keys_after_load: bool = False
    """A key can be added to a filled table in the same transaction, which is faster."""
    direct_load: bool = True
    """Rows may stream into a new table while the source is being read."""
    locks: bool = True
    """Loads of one table can be made to take turns."""
    checksums: bool = True
    triggers: bool = True
    """A table may change or drop the rows that are written to it."""
    checks_keys_late: bool = False
    """Foreign keys are checked after each statement, so it may add a row along with its parent."""
    eager_keys: bool = False
    """A parent cannot go until its children's going has committed, and setting its foreign key counts as going."""
    runs_sql: bool = True
    """An author's own statements can be run on it."""
    times_are_text: bool = False
    reuses_ids: bool = False
    """A new row may get the id of a deleted one."""
