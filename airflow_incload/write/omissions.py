"""Records as bits which fields a staged record omits. A column for each field would double the table's width."""

from __future__ import annotations

from collections.abc import Iterator

import sqlalchemy as sa

from airflow_incload.core.batch import absent
from airflow_incload.core.layout import Layout
from airflow_incload.core.lazy import np, pa
from airflow_incload.engines.statements import Expr, Sql

_BITS = 60


class Omissions:
    """Fields go by the target's column names. The cursor has the last bit."""

    def __init__(self, layout: Layout) -> None:
        self._flags = {target.name: absent(source.name) for source, target in layout.pairs if source.sparse}
        names = sorted(self._flags, key=lambda name: name == layout.cursor)
        self.words = {f"_incload_absent_{at}": names[at : at + _BITS] for at in range(0, len(names), _BITS)}
        """The name of each column of bits, with the fields that it covers."""
        self._places = {name: (word, 2**bit) for word, some in self.words.items() for bit, name in enumerate(some)}

    def covers(self, rows: sa.FromClause, name: str) -> bool:
        return name in self._places and self._places[name][0] in rows.c

    def of(self, rows: sa.FromClause, name: str) -> Expr:
        """The value of the field's bit, which is 0 where the record has the field."""
        word, bit = self._places[name]
        return Sql("(", rows.c[word], f" & {bit})")

    def given(self, rows: sa.FromClause, name: str) -> dict[Expr, Expr]:
        """The SET clause that marks the field as present."""
        word = rows.c[self._places[name][0]]
        return {word: word - self.of(rows, name)}

    def packed(self, chunk: pa.RecordBatch, word: str) -> pa.Array:
        bits = (np.array(chunk[self._flags[name]], "i8") * self._places[name][1] for name in self.words[word])
        return pa.array(sum(bits))

    def unpacked(self, rows: pa.RecordBatch) -> Iterator[tuple[str, pa.Array]]:
        """Rebuild the ``absent`` columns that the source's chunks had."""
        for name, (word, bit) in self._places.items():
            yield self._flags[name], pa.array(np.array(rows[word]) & bit > 0)
