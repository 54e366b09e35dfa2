"""Finds names and words in SQL that an author or a catalog gives as text."""

from __future__ import annotations

import re
from collections.abc import Iterable

from airflow_incload.core.schema import TableName
from airflow_incload.engines.sql_syntax import Syntax

NAME = r"""(?:[A-Za-z_]\w*|"(?:[^"]|"")+"|`[^`]+`|\[[^\]]+\])"""
"""A pattern for one name, bare or in any dialect's quotes."""

_WORD = re.compile(r'"([^"]+)"|`([^`]+)`|\b([^\W\d]\w*)')
_FROM = re.compile(rf"\b(?:from|join)\s+(?:{NAME}\.)??(?:({NAME})\.)?({NAME})(?![\w.])", re.IGNORECASE)
_QUOTES = '"`[]'


def code_in(sql: str, syntax: Syntax) -> str:
    """The SQL without its strings and line comments.

    Whatever may be code stays: MySQL runs some block comments, and may read double quotes as a name's.
    """

    def kept(found: re.Match[str]) -> str:
        is_value = found["string"] and not found[0].startswith('"')
        return " " if is_value or found["line_comment"] else found[0]

    return re.sub(syntax.opaque, kept, sql)


def words_in(sql: str) -> set[str]:
    """The keywords and names in the SQL, in lower case and without their quotes."""
    return {"".join(spellings).lower() for spellings in _WORD.findall(sql)}


def names_in(sql: str, names: Iterable[str]) -> tuple[str, ...]:
    """Those of the names that the SQL mentions, in any letter case."""
    return tuple(name for name in names if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", sql, re.IGNORECASE))


def tables_in(sql: str) -> set[TableName]:
    """Each name that follows FROM or JOIN. It need not be a table.

    Strings and comments are searched too. Ledgers store origins that were found this way, which must still match.
    """
    return {TableName(table.strip(_QUOTES), schema.strip(_QUOTES) or None) for schema, table in _FROM.findall(sql)}
