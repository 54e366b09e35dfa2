"""Keeps a load's rejected rows in the ledger."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from airflow_incload.core import stored
from airflow_incload.core.batch import Header
from airflow_incload.core.cursor import now
from airflow_incload.core.modes import LoadOptions, Replace
from airflow_incload.core.rejects import Rejects, record_fields
from airflow_incload.core.schema import BIGINT
from airflow_incload.core.values import arrow_type, cells_to_text, to_text
from airflow_incload.core.watermark import digest
from airflow_incload.targets.sql.ledger import Ledger
from airflow_incload.targets.sql.ledger_tables import REJECTS


class RejectLog:
    """A rejected row is forgotten once a later version of it is loaded, so that a replay never undoes that."""

    def __init__(self, ledger: Ledger, header: Header, options: LoadOptions, keys: Sequence[str]) -> None:
        self.ledger, self.stream, self.keys = ledger, header.stream.name, keys
        known = ledger.count(REJECTS, stream=self.stream)
        self.rejects = Rejects(ledger.target_table, options.max_rejects, known)
        self.salt = ""
        """Set it where an equal record in another load is another row, and not the same one read again."""
        self._found = ledger.db.catalog.scratch(ledger.columns(REJECTS)) if options.max_rejects else None
        self._replayed = header.replays
        self._outdated: set[str] = set()
        self._by_key: dict[tuple[Any, ...], list[str]] = defaultdict(list)
        replaces = isinstance(options.mode, Replace)
        if known and not header.is_aside and (replaces or options.mode.needs_keys):
            for reject in ledger.select(REJECTS, stream=self.stream):
                if replaces:
                    self._outdated.add(reject["reject_id"])
                elif fields := record_fields(reject["record"]):
                    self._by_key[tuple(to_text(fields.get(name)) for name in keys)].append(reject["reject_id"])

    @property
    def awaits_keys(self) -> bool:
        return bool(self._by_key)

    def accepted(self, chunk: pa.RecordBatch) -> None:
        """Takes good rows, as the source gave them."""
        for key in zip(*(array.to_pylist() for array in cells_to_text(chunk.select(self.keys)).columns), strict=True):
            self._outdated.update(self._by_key.get(key, ()))

    def keep(self, load_id: str, read: int, partition: str | None) -> bool:
        """Returns whether the ledger changed."""
        self._forget(self._replayed)
        new = self._add(load_id, read, partition)
        self._forget(self._outdated)
        return bool(new or self._replayed or self._outdated)

    def _forget(self, reject_ids: Iterable[str]) -> None:
        for reject_id in reject_ids:
            self.ledger.delete(REJECTS, reject_id=reject_id)

    def _add(self, load_id: str, read: int, partition: str | None) -> int:
        """Returns how many of the rows no earlier load had rejected."""
        if self._found is None or not self.rejects.spool.rows:
            return 0
        ledger, found = self.ledger, self._found
        ledger.ensure()
        kept = ledger.table(REJECTS)
        ledger.db.bulk.write(found, ledger.columns(REJECTS), self._rows(load_id=load_id, partition_name=partition))
        unknown = sa.select(*found.c).select_from(found.outerjoin(kept, kept.c.reject_id == found.c.reject_id))
        new = ledger.db.bulk.insert_from(kept, list(kept.c.keys()), unknown.where(kept.c.reject_id.is_(None)))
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
                self._outdated.discard(row["reject_id"])
            yield pa.RecordBatch.from_pylist(rows, schema)
