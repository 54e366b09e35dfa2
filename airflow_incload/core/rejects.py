"""Sorts incoming rows into good ones, bad ones (a broken record) and ugly ones (a value that does not fit)."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_incload.core.batch import BROKEN, ORIGIN, RAW
from airflow_incload.core.errors import DataError
from airflow_incload.core.fit import Reject
from airflow_incload.core.spool import Spool
from airflow_incload.core.values import cells_to_text

_SHOWN = 5


@dataclass(frozen=True)
class Rejected:
    kind: str
    origin: str
    column_name: str | None
    reason: str
    record: str
    """A bad row as it was read, or an ugly row as a JSON object of text values."""

    def __str__(self) -> str:
        return f"{self.origin}{f', column {self.column_name}' if self.column_name else ''}: {self.reason}"


_SCHEMA = pa.schema(dict.fromkeys(Rejected.__dataclass_fields__, pa.string()))


class Rejects:
    """Collects a load's rejected rows on disk, and fails it when they are too many."""

    def __init__(self, table: str, limit: float | None, known: int = 0) -> None:
        """``known`` rows were rejected by earlier loads. They may be read again, and do not count twice."""
        self.table, self.limit, self.known = table, limit or 0, known
        self._optional = limit is not None
        self.spool = Spool()
        self._first: list[Rejected] = []

    @property
    def _is_share(self) -> bool:
        return isinstance(self.limit, float) and 0 < self.limit <= 1

    def take(
        self, chunk: pa.RecordBatch, names: Sequence[str], ugly: Sequence[Reject], rows_before: int
    ) -> pa.Array | None:
        """Keep the chunk's rejected rows. Returns a mask of the good ones, or None if all are."""
        reasons = {reject.row: reject for reject in reversed(ugly)}
        broken = pc.indices_nonzero(chunk[BROKEN].is_valid()).to_pylist() if BROKEN in chunk.schema.names else []
        if not (rows := sorted({*reasons, *broken})):
            return None
        found = []
        for row, cells in zip(rows, cells_to_text(chunk.take(rows)).to_pylist(), strict=True):
            origin = cells.get(ORIGIN) or f"row {rows_before + row + 1:,}"
            if cells.get(BROKEN):
                found.append(Rejected("bad", origin, None, cells[BROKEN], cells[RAW] or ""))
            else:
                record = json.dumps({name: cells[name] for name in names}, ensure_ascii=False)
                found.append(Rejected("ugly", origin, reasons[row].column, reasons[row].reason, record))
        self._first = [*self._first, *found][:_SHOWN]
        # Some engines cannot store a NUL byte, which is one reason to be here.
        storable = [{k: v and v.replace("\0", r"\u0000") for k, v in asdict(one).items()} for one in found]
        self.spool.add(pa.RecordBatch.from_pylist(storable, _SCHEMA))
        if not self._is_share and self.spool.rows > self.limit + (self.known if self.limit else 0):
            raise self._refusal(self.spool.rows)
        return pc.invert(pc.is_in(pa.array(range(chunk.num_rows)), pa.array(rows)))

    def check(self, new: int, read: int) -> None:
        if new > (self.limit * read if self._is_share else self.limit):
            raise self._refusal(new)

    def _refusal(self, count: int) -> DataError:
        more = f"; and at least {count - _SHOWN:,} more" if count > _SHOWN else ""
        advice = f"raise max_rejects (now {self.limit})" if self.limit else "set max_rejects to set them aside"
        way_out = f" Fix them, change the target column or {advice}; nothing was loaded." * self._optional
        return DataError(f"{self.table} cannot take some rows: {'; '.join(map(str, self._first))}{more}.{way_out}")


def record_fields(record: str) -> dict[str, Any] | None:
    """A bad row stays bad until someone has rewritten it as a JSON object."""
    try:
        fields = json.loads(record, parse_float=str)
    except ValueError:
        return None
    return fields if isinstance(fields, dict) else None
