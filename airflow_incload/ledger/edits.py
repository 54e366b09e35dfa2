"""The list of a table's edited cells and corrected rows. A correction is an entry that names no column."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from airflow_incload.core.corrections import Correction
from airflow_incload.core.edits import SavedEdit
from airflow_incload.core.rejects import Rejected
from airflow_incload.core.stream import digest
from airflow_incload.engines.answers import Answer
from airflow_incload.ledger.ledger import Ledger
from airflow_incload.ledger.tables import EDITS


class Decisions(NamedTuple):
    """A table's saved edits and corrections, the latest first."""

    edits: list[SavedEdit]
    corrections: list[Correction]


def saved_edit(row: Mapping[str, Any]) -> SavedEdit:
    return SavedEdit(
        key=json.loads(row["row_key"]),
        column=row["column_name"],
        value=row["edited_value"],
        original=row["original_value"],
        source_value=row["source_value"],
        by=row["edited_by"],
        at=row["edited_at"],
        revision=row["revision"],
    )


def saved_correction(row: Mapping[str, Any]) -> Correction:
    listing = json.loads(row["source_value"])
    partition = listing.pop("partition")
    rejected = Rejected(record=row["original_value"] or "", **listing)
    values = json.loads(row["edited_value"] or "null")
    return Correction(row["row_key"], row["revision"], rejected, partition, values, row["edited_by"], row["edited_at"])


def saved_edits(ledger: Ledger) -> list[SavedEdit]:
    return queue_decisions(ledger).get().edits


def saved_corrections(ledger: Ledger, stream: str) -> list[Correction]:
    return queue_decisions(ledger, stream).get().corrections


def queue_decisions(ledger: Ledger, stream: str | None = None) -> Answer[Decisions]:
    """The table's edits, and the corrections of that one stream."""

    def sorted_out(rows: list[dict[str, Any]]) -> Decisions:
        edits = [saved_edit(row) for row in rows if row["column_name"] is not None]
        corrections = [saved_correction(row) for row in rows if row["column_name"] is None and row["row_key"] == stream]
        return Decisions(edits, corrections)

    return ledger.queue_select(EDITS, newest="edited_at", target_table=ledger.target_table).then(sorted_out)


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


def write_corrections(ledger: Ledger, corrections: Sequence[Correction]) -> None:
    forget_corrections(ledger, corrections)
    for correction in corrections:
        listing = {name: value for name, value in vars(correction.row).items() if name != "record"}
        ledger.insert(
            EDITS,
            edit_id=_id_of_correction(ledger, correction),
            target_table=ledger.target_table,
            revision=correction.reject_id,
            row_key=correction.stream,
            column_name=None,
            edited_value=None if correction.is_dismissal else json.dumps(correction.values, ensure_ascii=False),
            original_value=correction.row.record,
            source_value=json.dumps({**listing, "partition": correction.partition}, ensure_ascii=False),
            edited_by=correction.by,
            edited_at=correction.at,
        )


def forget_edits(ledger: Ledger, edits: Iterable[SavedEdit]) -> None:
    ledger.delete_each(EDITS, [_id(ledger, edit) for edit in edits])


def forget_corrections(ledger: Ledger, corrections: Iterable[Correction]) -> None:
    ledger.delete_each(EDITS, [_id_of_correction(ledger, correction) for correction in corrections])


def _id(ledger: Ledger, edit: SavedEdit) -> str:
    return digest(ledger.target_table, edit.key, edit.column, length=32)


def _id_of_correction(ledger: Ledger, correction: Correction) -> str:
    return digest(ledger.target_table, correction.stream, correction.reject_id, length=32)
