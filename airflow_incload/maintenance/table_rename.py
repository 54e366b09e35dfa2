"""Renames a target table after its source was renamed, and moves its ledger records to the new name."""

from __future__ import annotations

from dataclasses import replace

from airflow_incload.core.schema import TableName
from airflow_incload.core.stream import Stream
from airflow_incload.engines import statements
from airflow_incload.ledger.edits import (
    forget_corrections,
    forget_edits,
    saved_corrections,
    saved_edits,
    write_corrections,
    write_edits,
)
from airflow_incload.ledger.ledger import Ledger
from airflow_incload.ledger.tables import (
    EVENTS,
    FRESHNESS,
    LOADS,
    PAGES,
    PARTITIONS,
    RECEIPTS,
    REJECTS,
    STREAMS,
    TABLES,
)
from airflow_incload.write.target_table import TargetTable


def rename_table(target: TargetTable, old_name: str, old_stream: str, stream: Stream) -> bool:
    """Rename the table and move its ledger records, in one commit.

    Returns False, and changes nothing, if another run has renamed the table or taken the new name.
    """
    db = target.ledger.db
    ledger = target.ledger
    old_table = db.catalog.resolve(TableName(old_name, target.name.schema))
    old = replace(target, name=old_table, ledger=Ledger(db, old_table, ledger.schema))
    first, second = sorted((old, target), key=lambda table: str(table.name))
    first.queue_lock()
    second.queue_lock_too()
    states = old.ledger.states()
    is_free = not (ledger.states() or db.catalog.has_table(target.name))
    state = states.get(old_stream)
    if not is_free or state is None or not (state.first_load or db.catalog.has_table(old_table)):
        db.sql.rollback()
        return False

    move_ledger(old.ledger, ledger, old_stream, stream)
    # The DDL comes last, since MySQL commits there.
    if state.first_load:  # the unfinished first load starts over under the new name
        db.catalog.drop_table(statements.table(old.hidden_name(old_stream)))
    else:
        db.catalog.rename_table(statements.table(old_table), target.name.name)
    db.sql.commit()
    return True


def move_ledger(old: Ledger, ledger: Ledger, old_stream: str, stream: Stream) -> None:
    """Move a table's records from its old name to its new one. Both ledgers must be in the same database."""
    states = old.states()
    edits = saved_edits(old)
    forget_edits(old, edits)
    write_edits(ledger, edits)
    for name in states:
        corrections = saved_corrections(old, name)
        new_name = stream.name if name == old_stream else name
        forget_corrections(old, corrections)
        write_corrections(ledger, [replace(correction, stream=new_name) for correction in corrections])
    # A rejected row's id includes the stream's name, so these are deleted. The stream's next read lists them again.
    ledger.delete(REJECTS, stream=old_stream)
    for which in filter(ledger.has, (STREAMS, LOADS, EVENTS, TABLES, REJECTS, PARTITIONS, PAGES, FRESHNESS)):
        ledger.update(which, {"target_table": ledger.target_table}, target_table=old.target_table)
    for which in filter(ledger.has, (STREAMS, LOADS, EVENTS, RECEIPTS, FRESHNESS)):
        ledger.update(which, {"stream": stream.name}, stream=old_stream)
    caller = ledger.db.run.caller  # a table's task is named after it
    for name, state in states.items():
        if name == old_stream:
            moved = replace(state, stream=stream, loaded_by=caller.task_key)
        else:
            moved = replace(state, stream=replace(state.stream, target=stream.target))
        ledger.save(moved, state)
    ledger.event("rename", stream.name, {"from": old.table_name, "to": ledger.table_name})
