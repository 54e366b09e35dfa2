"""Keeps a load's rejected rows in the ledger."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from airflow_incload.core import stored
from airflow_incload.core.batch import Header
from airflow_incload.core.cursor import now
from airflow_incload.core.rejects import Rejects
from airflow_incload.core.schema import BIGINT
from airflow_incload.core.values import arrow_type
from airflow_incload.core.watermark import digest
from airflow_incload.targets.sql.ledger import Ledger
from airflow_incload.targets.sql.ledger_tables import REJECTS


class RejectLog:
    def __init__(self, ledger: Ledger, header: Header, limit: float) -> None:
        self.ledger, self.stream, self.replayed = ledger, header.stream.name, header.replays
        known = ledger.count(REJECTS, stream=self.stream) if limit else 0
        self.rejects = Rejects(ledger.target_table, limit, known)
        self.salt = ""
        """Set it where an equal record in another load is another row, and not the same one read again."""
        self._found = ledger.db.scratch(ledger.columns(REJECTS)) if limit else None

    def keep(self, load_id: str, read: int, partition: str | None) -> int:
        """Returns how many of the rows no earlier load had rejected."""
        for reject_id in self.replayed:
            self.ledger.delete(REJECTS, reject_id=reject_id)
        if self._found is None or not self.rejects.spool.rows:
            return 0
        ledger, found = self.ledger, self._found
        ledger.ensure()
        kept = ledger.table(REJECTS)
        ledger.db.write(found, ledger.columns(REJECTS), self._rows(load_id=load_id, partition_name=partition))
        unknown = sa.select(*found.c).select_from(found.outerjoin(kept, kept.c.reject_id == found.c.reject_id))
        new = ledger.db.insert_from(kept, list(kept.c.keys()), unknown.where(kept.c.reject_id.is_(None)))
        self.rejects.check(new, read)
        return new

    def _rows(self, **same: Any) -> Iterator[pa.RecordBatch]:
        same |= {"stream": self.stream, "target_table": self.ledger.target_table, "format": stored.FORMAT}
        same["rejected_at"] = now().replace(tzinfo=None)
        schema = pa.schema({name: arrow_type(type_) for name, type_ in {**REJECTS.columns, "format": BIGINT}.items()})
        turns: Counter[str] = Counter()
        for chunk in self.rejects.spool:
            rows = chunk.to_pylist()
            for row in rows:  # a record is known by its content, and equal ones by their turn
                turns[content := digest(self.stream, self.salt, row["record"], length=24)] += 1
                row |= {"reject_id": f"{content}-{turns[content]}", **same}
            yield pa.RecordBatch.from_pylist(rows, schema)
