"""What a load is going to do. Each step makes a new plan from the last, and none writes to the table."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_incload.core.edits import SavedEdit
from airflow_incload.core.facts import Delivered
from airflow_incload.core.partition import Partition
from airflow_incload.core.results import Counts
from airflow_incload.core.schema import Column
from airflow_incload.engines.statements import Expr, Table
from airflow_incload.write.compare import Rows
from airflow_incload.write.rejects import RejectChanges


@dataclass(frozen=True)
class StageResult:
    """What became known as the batch's rows went by."""

    counts: Counts
    rejects: RejectChanges = field(default_factory=RejectChanges)
    delivered: Delivered | None = None


@dataclass(frozen=True)
class Deletes:
    count: int
    condition: Sequence[Expr] = ()
    """Picks the stored rows."""
    among: int | None = None
    """How many rows the stream had, where the source's keys were compared with them."""
    source_is_empty: bool = False


@dataclass(frozen=True, kw_only=True)
class Plan:
    staging: StageResult
    rows: Rows
    """To insert or, where they say so, to update."""
    direct: Callable[[Table], StageResult] | None = None
    """For a first load, streams the batch into the new table. ``rows`` is then empty."""
    left_out: Counts = field(default_factory=Counts)
    """What became of the other staged rows."""
    set_aside: int = 0
    """How many of the rows a dedupe has counted as unchanged already."""
    among: Sequence[Expr] = ()
    """Picks the stored rows that an update can mean."""
    deletes: Deletes | None = None

    key: Sequence[str] = ()
    """A new table's primary key."""
    indexes: Sequence[Sequence[str]] = ()
    """And its indexes."""
    ended_at: Column | None = None
    """The column that marks a row as deleted, in place of removing it."""
    keeps_versions: bool = False
    """An update ends the stored row and inserts the new one."""
    constants: Mapping[Column, Any] = field(default_factory=dict)
    """The mode's own columns, with their values in each inserted row."""

    edits: Sequence[SavedEdit] = ()
    """Those for which the source has a new value."""
    dropped_edits: Sequence[SavedEdit] = ()
    partition: Partition | None = None
    lost_partitions: Sequence[Partition] = ()
    """Those that have lost rows, with the counts that are left."""
    idempotency_key: str | None = None
    """To file, where nothing else would tell that these rows were loaded."""
    holds_position: bool = False
    notes: Sequence[str] = ()

    @property
    def counts(self) -> Counts:
        written = {"inserted": self.rows.inserts, "updated": self.rows.updates}
        counts = self.staging.counts.plus(**vars(self.left_out))
        return counts.plus(**written, deleted=self.deletes.count if self.deletes else 0)

    def keeping(self, rows: Rows, rest: str) -> Plan:
        """The plan with only those of its rows. The others go to the count named ``rest``."""
        return replace(self, rows=rows, left_out=self.left_out.plus(**{rest: self.rows.count - rows.count}))

    def noting(self, note: str) -> Plan:
        return replace(self, notes=(*self.notes, note))
