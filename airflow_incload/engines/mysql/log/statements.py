"""Works out which tables a statement in the binlog may have changed. A statement is logged without its rows."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

from airflow_incload.core.schema import TableName
from airflow_incload.engines.mysql.log import writes
from airflow_incload.engines.mysql.log.drift import Alterations
from airflow_incload.engines.mysql.log.events import COMPRESSED_QUERY, HEADER, inflated
from airflow_incload.engines.mysql.log.tokens import clear_tokens_of, may_be_same, outline, table_at, tokens_of

# Skips leading comments. A versioned comment, such as /*!50001 ... */, holds code, so only its markers go.
_LEAD = re.compile(r"(?:\s|/\*M?!\d*|\*/|/\*.*?\*/|(?:--\s|#)[^\n]*|SET\s+STATEMENT\s.*?\sFOR\s)*+", re.I | re.S)
_WRITE = r"(?:(?:INSERT|REPLACE)\s+INTO|DELETE\s+FROM|UPDATE)\s+"
_WRITE_TO_A_TABLE = re.compile(rf"{_WRITE}[`\w.]{{1,140}}", re.I)
_HARMLESS = re.compile(
    r"(BEGIN|COMMIT|ROLLBACK|SAVEPOINT|RELEASE|XA|ANALYZE\s+TABLES?|OPTIMIZE|FLUSH|GRANT|REVOKE|(UN)?INSTALL"
    r"|SET\s+(PASSWORD|DEFAULT\s+ROLE)|(CREATE|DROP)\s+(\w+\s+)?INDEX|(CREATE|ALTER|DROP|RENAME)\s+(USER|ROLE)"
    rf"|{_WRITE}`?mysql`?\.`?rds_\w+)\b",  # RDS logs its heartbeats as statements
    re.I,
)
_DEFINITION = re.compile(r"(CREATE|ALTER|DROP|RENAME|TRUNCATE|REPAIR)\b", re.I)
_NEW_TABLE = re.compile(r"CREATE\s[\w\s]*?TABLE\s(`[^`]*`|[^(])*+", re.I)
_OF_A_SCHEMA = re.compile(r"(DROP|CREATE\s+OR\s+REPLACE)\s+(DATABASE|SCHEMA)\b", re.I)
# These two patterns match the result of ``outline``, not the statement's text.
_OF_NO_TABLE = re.compile(
    r"(CREATE|ALTER|DROP) (OR REPLACE )?(ALGORITHM = \w+ )?(DEFINER = \S+ (@ \S+ )?)?(SQL SECURITY \w+ )?(AGGREGATE )?"
    r"(VIEW|TRIGGER|PROCEDURE|FUNCTION|EVENT|PACKAGE) |(CREATE|ALTER) (DATABASE|SCHEMA) "
)
_ALTER_TABLE = re.compile(r"ALTER (ONLINE )?TABLE (IF EXISTS )?(?=\S)")
_XA = re.compile(r"XA (END|COMMIT) (X'\w*',X'\w*',\d+)", re.I)


@dataclass(frozen=True)
class Statement:
    schema: str
    """The session's default schema."""
    text: str

    @classmethod
    def of(cls, event: bytes) -> Statement:
        start = HEADER + 13 + int.from_bytes(event[HEADER + 11 : HEADER + 13], "little")
        end = start + event[HEADER + 8]
        raw = inflated(event[end + 1 :]) if event[4] == COMPRESSED_QUERY else event[end + 1 :]
        text = raw.decode(errors="replace")
        lead = _LEAD.match(text[:10_000])
        return cls(event[start:end].decode(errors="replace"), text[lead.end() if lead else 0 :])

    @property
    def verb(self) -> str:
        return re.split(r"\W", self.text[:8])[0].upper()

    @property
    def opening(self) -> str:
        """The start of the statement, short enough that it cannot contain a value."""
        found = _WRITE_TO_A_TABLE.match(self.text)
        return " ".join(found[0].split()) if found else self.verb

    @property
    def xa(self) -> tuple[str, str] | None:
        """END or COMMIT, and the transaction's id."""
        found = _XA.match(self.text)
        return (found[1].upper(), found[2].lower()) if found else None

    @cached_property
    def is_harmless(self) -> bool:
        return bool(_HARMLESS.match(self.text) or _OF_NO_TABLE.match(outline(tokens_of(self.text[:1000]))))

    @cached_property
    def _tokens(self) -> list[str] | None:
        return clear_tokens_of(self.text)

    @cached_property
    def _altered(self) -> tuple[TableName, list[str]] | None:
        """For ALTER TABLE: that table, and the tokens after its name."""
        tokens = self._tokens or []
        head = _ALTER_TABLE.match(outline(tokens[:6]))
        if head is None:
            return None
        table, end = table_at(tokens, head[0].count(" "), self.schema)
        return table, tokens[end:]

    @cached_property
    def alterations(self) -> Alterations | None:
        """Set for an ALTER TABLE that can change rows only through the definitions of columns."""
        return Alterations.of(self._altered[1]) if self._altered else None

    @cached_property
    def _named(self) -> list[TableName] | None:
        """Every name that may be a table which the statement alters. None if its text cannot be split reliably."""
        if self._altered:
            table, rest = self._altered
            may_name_another = {"RENAME", "EXCHANGE", "CONVERT"}.intersection(outline(rest).split())
            if self.alterations or not may_name_another:
                return [table]
        new = _NEW_TABLE.match(self.text[:1000])
        tokens = clear_tokens_of(new[0]) if new else self._tokens
        if tokens is None:
            return None
        names = []
        place = 0
        while place < len(tokens):
            if new and tokens[place].upper() == "LIKE":
                break
            name, place = table_at(tokens, place, self.schema)
            names.append(name)
        return names

    @property
    def writes_rows(self) -> bool:
        """Whether the statement may write rows. Through triggers, views and functions, it could write to any table."""
        if _NEW_TABLE.match(self.text[:1000]):
            return _mentions(self.text, "SELECT")
        return not (self.is_harmless or self.is_definition)

    @property
    def is_definition(self) -> bool:
        return bool(_DEFINITION.match(self.text))

    @property
    def only_table(self) -> TableName | None:
        """The only table that the statement writes, provided that table has no triggers.

        None if it may write others.
        """
        return writes.only_table(self.text, self._tokens, self.schema) if self._tokens else None

    def may_alter(self, table: TableName) -> bool:
        if _OF_A_SCHEMA.match(self.text):
            return _mentions(self.text, table.schema or "")
        if self._named is not None:
            return any(may_be_same(name, table) for name in self._named)
        new = _NEW_TABLE.match(self.text[:1000])  # CREATE TABLE does not alter the tables that it references
        text = new[0] if new else self.text
        in_schema = self.schema.lower() == (table.schema or "").lower() or _mentions(text, table.schema or "")
        return in_schema and _mentions(text, table.name)


def _mentions(text: str, name: str) -> bool:
    """A name with quotes or non-ASCII letters always counts as mentioned, since the client's encoding is unknown."""
    is_plain = name.isascii() and "`" not in name and '"' not in name
    return not is_plain or bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text, re.IGNORECASE))
