"""Deletes a table's expired rows and partitions."""

from __future__ import annotations

from dataclasses import replace

import sqlalchemy as sa

from airflow_incload.core.destination import Retention
from airflow_incload.core.errors import ConfigError, RefusedError
from airflow_incload.core.partition import Partition, expired
from airflow_incload.core.results import RetentionResult
from airflow_incload.core.run import log, new_id
from airflow_incload.core.schema import MOMENTS, Kind, Schema
from airflow_incload.engines import statements
from airflow_incload.engines.statements import Expr
from airflow_incload.ledger.edits import forget_edits, saved_edits
from airflow_incload.ledger.partitions import Partitions, member
from airflow_incload.maintenance.child_retention import expire_children
from airflow_incload.maintenance.tombstones import TombstoneWriter
from airflow_incload.write.edits import Edits
from airflow_incload.write.retention import older
from airflow_incload.write.sentinels import SentinelCheck
from airflow_incload.write.target_table import TargetTable


class Expiry:
    """One run of retention. The constructor takes the table's lock and finds what has expired, but writes nothing.

    :param schema: None if there is no table, as when the partitions store no rows.
    """

    def __init__(self, target: TargetTable, schema: Schema | None, retention: Retention) -> None:
        self.target = target
        self.ledger = target.ledger
        self.db = target.ledger.db
        self.schema = schema
        self.retention = retention
        self.partitions = Partitions(target.ledger)
        self.sentinels = SentinelCheck(self.db, target.name, schema)
        self.table = self.sentinels.table
        target.lock()
        listed = self.partitions.list()
        self.dropped = [] if retention.partitions is None else expired(listed, retention.partitions)
        self.aged_by, self.is_aged = self._aged()
        self.in_dropped = sa.or_(sa.false(), *map(self._member, self.dropped))
        self.is_expired = statements.flag(sa.or_(self.in_dropped, self.is_aged)) == 1
        self.empties = self._would_empty(listed)

    def _would_empty(self, partitions: list[Partition]) -> bool:
        if self.schema is None:
            return bool(self.dropped) and self.dropped == partitions
        if not self.db.sql.exists(self.table, self.is_expired):
            return False
        return not self.db.sql.exists(self.table, ~self.is_expired)

    def _member(self, partition: Partition) -> Expr:
        if self.schema and partition.level == "managed":
            return member(self.db, self.table, self.schema, partition)
        return sa.false()

    def _aged(self) -> tuple[str | None, Expr]:
        """The column that gives a row's age, and the condition for expiry. A current version never expires."""
        schema = self.schema
        if schema is None or self.retention.column is None or self.retention.cutoff is None:
            return None, sa.false()
        column = schema.get(self.retention.column, f"{self.table.name}: the retention column")
        value = self.table.c[column.name]
        kind = self.db.dialect.cursor_kind(self.table, column)
        # an empty text column may get times later
        if kind is Kind.TEXT and not self.db.sql.exists(self.table, value.is_not(None)):
            return None, sa.false()
        if kind not in MOMENTS:
            raise ConfigError(
                f"{self.table.name}.{column.name} is {column.type}, but retention needs a date or a timestamp."
            )
        states = self.ledger.states().values()
        histories = [state for state in states if state.mode_class.keeps_history and not state.retired]
        ends = filter(None, (schema.find(state.mode.end_column) for state in histories))
        is_old = older(self.db, value, column, self.retention.cutoff)
        return column.name, sa.and_(is_old, *(self.table.c[end.name].is_not(None) for end in ends))

    def run(self) -> RetentionResult:
        retention = self.retention
        db = self.db
        name = self.table.name
        if self.empties and not retention.allow_empty:
            raise RefusedError(
                f"{name}: deleting {retention} would empty the table. "
                "Set allow_empty=True if you intend that; nothing was deleted."
            )
        if retention.dry_run:
            rows = db.sql.scalar(statements.count(self.table, self.is_expired)) if self.schema else 0
            return self._result(rows)
        self.ledger.ensure()
        if self.schema:
            self._record(self.schema)
            expire_children(self.target, self.table, self.is_expired)
        db.run.doing(f"deleting expired rows of {name}")
        self._delete_partitions()
        if self.aged_by:
            self._delete_aged_rows(self.aged_by)
            if db.run.rows:
                self._recount_partitions()
        result = self._result(db.run.rows)
        self.ledger.event("retention", None, result.as_json())
        db.sql.commit()
        return result

    def _delete_partitions(self) -> None:
        """Delete each in one transaction, so that no reader sees a partial partition."""
        for partition in self.dropped:
            if self.schema:
                deleted = self.db.sql.execute(sa.delete(self.table).where(self._member(partition)))
                self.db.run.advance(deleted)
            self.partitions.forget(partition.name)
            self._commit_chunk()

    def _delete_aged_rows(self, column: str) -> None:
        limit = self.retention.chunk_rows
        while deleted := self.db.catalog.delete_some(self.table, self.table.c[column], self.is_aged, limit):
            self.db.run.advance(deleted)
            self._commit_chunk()

    def _recount_partitions(self) -> None:
        for partition, rows in self.partitions.miscounted(self.table, self.schema):
            if rows:
                self.partitions.save(replace(partition, rows=rows))
            else:
                self.partitions.forget(partition.name)

    def _result(self, rows: int) -> RetentionResult:
        retention = self.retention
        names = tuple(partition.name for partition in self.dropped)
        pruned = self.ledger.prune_log(retention.log_cutoff, retention.dry_run) if retention.log_cutoff else 0
        return RetentionResult(self.table.name, str(retention), retention.dry_run, rows, names, pruned)

    def _record(self, schema: Schema) -> None:
        """Record what expires before deleting it, so that no load between chunks or after a crash brings it back."""
        ledger = self.ledger
        orphans = []
        if edits := saved_edits(ledger):
            orphans = Edits(self.db, self.table, schema, list(edits[0].key), edits).of_rows(self.is_expired)
        tombstones = TombstoneWriter(ledger, self.table, schema)
        if self.aged_by and self.retention.cutoff:
            tombstones.expire(self.aged_by, self.retention.cutoff, self.is_aged)
        if self.dropped:
            tombstones.drop(sa.and_(self.in_dropped, statements.flag(self.is_aged) == 0))
        tombstones.save()
        forget_edits(ledger, orphans)
        # If the table lost rows earlier, rewind the stream now. Later, that loss would look like part of this deletion.
        for state in ledger.states().values():
            if (rewound := self.sentinels.rewound(state)) != state:
                log.warning(
                    "%s has lost rows of the stream %s. Its next run reads them again",
                    self.table.name,
                    state.stream.name,
                )
                ledger.save(replace(rewound, load_id=new_id()), state)

    def _commit_chunk(self) -> None:
        if self.schema:
            for state in self.ledger.states().values():
                if state.sentinels and (renewed := self.sentinels.renewed(state)) != state:
                    self.ledger.save(renewed, state)
        self.db.sql.commit()
        self.db.sql.begin_write(self.target.name)
