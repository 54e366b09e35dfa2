"""Finds out whether a statement that was logged in place of its rows can have written only the table that it names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import pairwise

from airflow_incload.core.schema import TableName
from airflow_incload.engines.database import Database
from airflow_incload.engines.mysql.log.tables import described_without_key
from airflow_incload.engines.mysql.log.tokens import outline, table_at
from airflow_incload.engines.statements import Sql, bind

_HEADS = re.compile(r"(?:(INSERT|REPLACE) (?:IGNORE )?INTO|(UPDATE)(?: IGNORE)?|(DELETE) FROM) (?=\S)")
_AFTER_THE_NAME = {"UPDATE": ("SET ",), "DELETE": ("WHERE ", "ORDER ", "LIMIT ", "; ")}
_READS_TABLES = {"SELECT", "TABLE", "WITH"}
_NO_STORED_FUNCTIONS = {
    *("VALUES", "IN", "AND", "OR", "NOT", "WHERE", "IF", "IFNULL", "COALESCE", "CONCAT", "NAME_CONST"),
    *("NOW", "CURRENT_TIMESTAMP", "UTC_TIMESTAMP", "UNIX_TIMESTAMP"),
}
_NOW_AS_A_STORED_FUNCTION = re.compile(r"\bNOW[^\w(]+\(", re.IGNORECASE)
_GRANT = re.compile(r"GRANT (?:ALL PRIVILEGES|(?:[A-Z_ ]+, )*TRIGGER(?:, [A-Z_ ]+)*) ON (\S+) TO ")
_TRIGGERS = "SELECT 1 FROM information_schema.triggers WHERE event_object_schema = "


def only_table(text: str, tokens: Sequence[str], schema: str) -> TableName | None:
    """The table of a write that reads no other table, and calls no stored function. None for any other statement."""
    head = _HEADS.match(outline(tokens[:4]))
    if head is None or _NOW_AS_A_STORED_FUNCTION.search(text):
        return None
    table, end = table_at(tokens, head[0].count(" "), schema)
    rest = outline([*tokens[end:], ";"])
    verb = head[1] or head[2] or head[3]
    if verb in _AFTER_THE_NAME and not rest.startswith(_AFTER_THE_NAME[verb]):
        return None
    words = rest.split()
    if _READS_TABLES.intersection(words) or re.search(r"\. \S+ \(", rest):
        return None
    calls = [word for word, following in pairwise(words) if following == "(" and re.match(r"[\w$?]|[^ -~]", word)]
    return table if _NO_STORED_FUNCTIONS.issuperset(calls) else None


def has_no_triggers(db: Database, name: TableName) -> bool:
    """Whether the table is known to be a base table without triggers. Only a user with TRIGGER on it can tell."""
    grants = [grant.replace('"', "`") for (grant,) in db.sql.rows("SHOW GRANTS")]
    scopes = {found[1] for found in map(_GRANT.match, grants) if found}
    sees_triggers = scopes & {"*.*", f"`{name.schema}`.*", f"`{name.schema}`.`{name.name}`"}
    if not sees_triggers or any(grant.startswith("REVOKE") for grant in grants):
        return False
    if not described_without_key(db, name).has_logged_engine:
        return False
    return not db.sql.rows(Sql(_TRIGGERS, bind(name.schema), " AND event_object_table = ", bind(name.name)))
