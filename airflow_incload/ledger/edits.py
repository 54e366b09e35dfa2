"""The list of a table's edited cells."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from airflow_incload.core.edits import SavedEdit
from airflow_incload.core.watermark import digest
from airflow_incload.engines.answers import Answer
from airflow_incload.ledger.ledger import Ledger
from airflow_incload.ledger.tables import EDITS


def saved_edit(row: Mapping[str, Any]) -> SavedEdit:
    values = (row["edited_value"], row["original_value"], row["source_value"])
    return SavedEdit(
        json.loads(row["row_key"]), row["column_name"], *values, row["edited_by"], row["edited_at"], row["revision"]
    )


def saved_edits(ledger: Ledger) -> list[SavedEdit]:
    return queue_saved_edits(ledger).get()


def queue_saved_edits(ledger: Ledger) -> Answer[list[SavedEdit]]:
    rows = ledger.queue_select(EDITS, newest="edited_at", target_table=ledger.target_table)
    return rows.then(lambda rows: list(map(saved_edit, rows)))


def write_edits(ledger: Ledger, edits: Sequence[SavedEdit]) -> None:
    forget_edits(ledger, edits)
    for edit in edits:
        ledger.insert(
            EDITS,
            edit_id=_id(ledger, edit),
            target_table=ledger.target_table,
            revision=edit.revision,
            row_key=json.dumps(edit.key),
            column_name=edit.column,
            edited_value=edit.value,
            original_value=edit.original,
            source_value=edit.source_value,
            edited_by=edit.by,
            edited_at=edit.at,
        )


def forget_edits(ledger: Ledger, edits: Iterable[SavedEdit]) -> None:
    ledger.delete_each(EDITS, [_id(ledger, edit) for edit in edits])


def _id(ledger: Ledger, edit: SavedEdit) -> str:
    return digest(ledger.target_table, edit.key, edit.column, length=32)
