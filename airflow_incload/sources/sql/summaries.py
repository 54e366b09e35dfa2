"""The counts and checksums that a SQL source stores in its position, to tell later whether some rows have changed."""

from __future__ import annotations

from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from airflow_incload.core.fingerprints import fingerprints
from airflow_incload.core.schema import BIGINT, Kind
from airflow_incload.core.treatments import Mask
from airflow_incload.engines import checksums, statements
from airflow_incload.engines.answers import Answer
from airflow_incload.engines.statements import Expr, Query, Sql, case
from airflow_incload.sources.column_rules.checksums import keyed
from airflow_incload.sources.sql.relation import Relation

PARTS = 256
ROWS_TO_SPLIT = 10_000
"""With fewer rows than this, reading them all again is cheap, so no digests of parts are stored."""


class Summaries:
    """Computes the summaries without revealing hidden values.

    A redacted value counts only as NULL or not NULL. A summary that covers a hashed column is made with the mask key.
    """

    def __init__(self, relation: Relation) -> None:
        self.relation = relation
        self.db = relation.db
        self.rules = relation.request.column_rules

    @cached_property
    def _masks(self) -> dict[str, Mask | None]:
        treatments = self.rules.treatments(self.relation.available.names)
        return {name: treatment.mask for name, treatment in treatments.items()}

    @cached_property
    def _key(self) -> bytes:
        return self.rules.key(self.db.run)

    def of(self, names: Sequence[str], *conditions: Expr) -> str:
        """The count of the matching rows and, if the database can compute one, a checksum of the named columns."""
        return self.queue(names, *conditions).get()

    def queue(self, names: Sequence[str], *conditions: Expr) -> Answer[str]:
        rows = self.db.sql.queue_rows(self._query(self._totals(names), conditions))
        return rows.then(lambda rows: self._from_totals(rows[0], names))

    def queue_in_parts(self, names: Sequence[str], *conditions: Expr) -> Answer[tuple[str, list[str]]]:
        """Like ``queue``, with a digest of each of ``PARTS`` parts if there are many rows."""
        if not self.db.can.checksums:
            return self.queue(names, *conditions).then(lambda summary: (summary, []))
        # Without the limit, the server would compute each checksum twice.
        marks = self._query([self._checksum(names).label("mark")], conditions).limit(Sql(str(2**62))).subquery("marks")
        part = Sql(marks.c.mark, f" % {PARTS}")
        query = sa.select(part, sa.func.count(), sa.func.sum(marks.c.mark)).select_from(marks).group_by(Sql("1"))

        def summarised(rows: list[Any]) -> tuple[str, list[str]]:
            by_part = {int(number): (int(count), int(total)) for number, count, total in rows}
            count = sum(part_count for part_count, _ in by_part.values())
            total = sum(part_total for _, part_total in by_part.values())
            parts = []
            if count >= ROWS_TO_SPLIT:
                parts = [self._from_totals([number, *by_part.get(number, ())], names) for number in range(PARTS)]
            return self._from_totals([count, total], names), parts

        return self.db.sql.queue_rows(query).then(summarised)

    def in_parts(self, names: Sequence[str], parts: Sequence[int]) -> Expr:
        return Sql("(", self._checksum(names), f" % {PARTS} IN ({', '.join(map(str, parts))}))")

    def as_aggregates(self, names: Sequence[str], condition: Expr) -> list[Expr]:
        """The count and the checksum of the rows that meet the condition, for a query that selects others too."""
        return [self.total_of(Sql("1"), condition), self.total_of(self._checksum(names), condition)]

    def total_of(self, value: Expr, condition: Expr) -> Expr:
        return self.db.dialect.as_text(Sql("coalesce(sum(", case(condition, value, Sql("0")), "), 0)"), BIGINT)

    def _checksum(self, names: Sequence[str]) -> Expr:
        return checksums.checksum(self.db, list(map(self._cell, names)))

    def as_subquery(self, names: Sequence[str], *conditions: Expr) -> Expr:
        """The count and the checksum as one text, with ``|`` between them. ``from_texts`` makes them a summary."""
        dialect = self.db.dialect
        texts = [dialect.as_text(Sql("coalesce(", total, ", 0)"), BIGINT) for total in self._totals(names)]
        return Sql("(", self._query([dialect.joined(texts)], conditions), ")")

    def from_texts(self, totals: Sequence[str], names: Sequence[str]) -> str:
        return self._from_totals([Decimal(total) for total in totals], names)

    def _totals(self, names: Sequence[str]) -> list[Expr]:
        totals: list[Expr] = [Sql("count(*)")]
        if names and self.db.can.checksums:
            totals.append(Sql("sum(", self._checksum(names), ")"))
        return totals

    def _query(self, values: Sequence[Expr], conditions: Sequence[Expr]) -> Query:
        return sa.select(*values).select_from(self.relation.rows).where(*self.relation.filters, *conditions)

    def _from_totals(self, totals: Sequence[Any], names: Sequence[str]) -> str:
        return self._storable("/".join(str(int(total or 0)) for total in totals), names)

    def of_fetched(self, names: Sequence[str], *conditions: Expr) -> str:
        """A checksum of the named columns, computed here for a database that cannot."""
        names = [name for name in names if self._masks[name] != "redact"]
        schema, rows = self.relation.keys(names, *self.relation.filters, *conditions, last=False)
        checksum = sum(int(fingerprints(chunk, schema.columns).sum()) for chunk in rows) % 2**64
        return self._storable(str(checksum), names)

    def _cell(self, name: str) -> checksums.Cell:
        if self._masks[name] == "redact":
            return statements.flag(self.relation.rows.c[name].is_(None)), BIGINT, Kind.INTEGER
        [cell] = self.relation.cells([name])
        return cell

    def _storable(self, summary: str, names: Sequence[str]) -> str:
        covers_hash = any(self._masks[name] == "hash" for name in names)
        return keyed(summary, self._key) if covers_hash else summary
