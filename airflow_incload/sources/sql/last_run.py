"""``$LastRunDate`` and ``$LastRunTime`` in an author's SQL, which become bound parameters."""

from __future__ import annotations

import re
from datetime import UTC, datetime

from airflow_incload.core.cursor import Cursor
from airflow_incload.core.schema import Kind
from airflow_incload.engines.database import Database
from airflow_incload.engines.sql_text import NAME
from airflow_incload.engines.statements import Expr, Sql, bind

BEGINNING = datetime(1000, 1, 2, tzinfo=UTC)
"""The value of both variables until a load has succeeded. It is about the earliest time that every engine supports."""

_PLAIN_COMPARISON = rf"""
    (?P<lead>(?:^|\(|\b(?:where|and|or|on|having)\b)\s*)
    (?P<column>{NAME}(?:\.{NAME})*) \s*>=?\s* \$LastRun(?P<plain>Date|Time)
    (?=\s*(?:$|\)|--|[#]) | \s+(?!at\b)[A-Za-z])
"""
_ANY_OTHER_USE = r"(?P<above>(?<!<)>\s*)? \$LastRun(?P<unit>Date|Time)\b (?P<below>\s*<(?![=>]))?"


def _uses(db: Database, text: str) -> list[re.Match[str]]:
    """Each use of either variable that is not in a string or a comment."""
    pattern = f"{_PLAIN_COMPARISON}|{db.sql.syntax.opaque}|{_ANY_OTHER_USE}"
    matches = re.finditer(pattern, text, re.VERBOSE | re.IGNORECASE)
    return [match for match in matches if match["plain"] or match["unit"]]


def mentioned(db: Database, text: str | None) -> bool:
    return bool(text and _uses(db, text))


def _kind_of(unit: str, timezone: str | None) -> Kind:
    if unit.lower() == "date":
        return Kind.DATE
    return Kind.TIMESTAMP if timezone else Kind.TIMESTAMPTZ


def bound(db: Database, text: str, moment: datetime, timezone: str | None) -> Sql:
    """The SQL text, with each ``$LastRun...`` bound as a parameter.

    Comparisons with them are made inclusive. Otherwise ``modified > $LastRunDate`` would lose the rows that changed
    later on that day. A plain ``column > $LastRun...`` also matches NULL, as a cursor does.
    """
    text = text.strip().rstrip(";")
    parts: list[str | Expr] = []
    done = 0
    for match in _uses(db, text):
        unit = match["plain"] or match["unit"]
        kind = _kind_of(unit, timezone)
        value = Cursor(unit, kind, timezone=timezone).parse(moment, unit)
        parts.append(text[done : match.start()])
        if column := match["column"]:
            parts += [match["lead"], "(", db.dialect.at_least(Sql(column), kind, value), f" OR {column} IS NULL)"]
        else:
            parts += [">= " if match["above"] else "", bind(value), " <=" if match["below"] else ""]
        done = match.end()
    return Sql(*parts, text[done:])
